"""Which inputs of a model are state: what the caller takes from an output and feeds back.

An input and an output are a candidate pair if their types and shapes agree. A pair is state if

1. their names are those of one state before and after a call (`past.0.key`, `present.0.key`), or
2. the output is an update of the input: it is made from it directly, takes in another input, and
   the model has another output that the state goes into.

Some input always remains, to drive the model.
"""

import re
from collections.abc import Iterator

from narrowcast.ir.graph import Graph, Role, Value

# An update keeps the old state, or passes it through a recurrent matrix and a projection.
MOST_PRODUCTS = 2
BEFORE = frozenset({"past", "prev", "previous", "old", "initial", "init"})
AFTER = frozenset({"present", "new", "next", "updated"})
SIDES = frozenset({"in", "input", "out", "output", "n", "final"})
STATE = BEFORE | {"state", "states", "cache", "cached", "caches", "mem", "mems", "memory", "kv"}
STATE |= {"h", "c", "hx", "cx", "hidden", "cell", "carry"}
# These look like state, and are a model's data.
DATA = re.compile(r"hidden_states|last_hidden|mask|image|pixel", re.IGNORECASE)


def feedback(graph: Graph) -> dict[Value, Value]:
    """From each input that is state to the output that it comes from, in the inputs' order."""
    if len(graph.inputs) < 2:
        return {}
    outputs = [value for value in dict.fromkeys(p.value for p in graph.outputs) if value.node]
    pairs = dict(_by_name(graph.inputs, outputs))
    taken = set(pairs.values())
    inputs = [value for value in graph.inputs if value not in pairs]
    pairs |= _by_dependence(graph, inputs, [value for value in outputs if value not in taken])
    if len(pairs) == len(graph.inputs):
        del pairs[graph.inputs[0]]
    return {value: pairs[value] for value in graph.inputs if value in pairs}


def stem(name: str) -> tuple[str, ...]:
    """What a state's name has in common as an input and as an output."""
    words = _words(re.sub(r"key_values|(?<=^[hc])_?[0n]$", "", name))
    return tuple(word for word in words if word not in BEFORE | AFTER | SIDES)


def is_named_as_state(name: str) -> bool:
    return not DATA.search(name) and (
        not STATE.isdisjoint(_words(name)) or stem(name) in (("h",), ("c",))
    )


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]


def agree(before: Value, after: Value) -> bool:
    """Whether an output can be fed to an input."""
    if before.format is not after.format:
        return False
    if before.shape is None or after.shape is None:
        return True
    sizes = zip(before.shape, after.shape, strict=False)
    return len(before.shape) == len(after.shape) and all(None in s or s[0] == s[1] for s in sizes)


def _by_name(inputs: list[Value], outputs: list[Value]) -> Iterator[tuple[Value, Value]]:
    by_stem: dict[tuple[str, ...], list[Value]] = {}
    for value in outputs:
        by_stem.setdefault(stem(value.name), []).append(value)
    for before in inputs:
        alike = by_stem.get(stem(before.name), [])
        for after in alike:
            renewed = bool(stem(after.name)) and not AFTER.isdisjoint(_words(after.name))
            if (renewed or is_named_as_state(before.name)) and agree(before, after):
                alike.remove(after)
                yield before, after
                break


def _by_dependence(graph: Graph, inputs: list[Value], outputs: list[Value]) -> dict[Value, Value]:
    named = [is_named_as_state(value.name) for value in inputs]
    if len(inputs) < 2 or not outputs:
        return {}
    sources = _sources(graph, inputs)
    nothing = (0,) * (MOST_PRODUCTS + 3)
    # By convention the data come first. That input is state only if it is purely accumulated.
    first = named.index(False) if False in named else 0
    free = sum(
        1 << index
        for index, value in enumerate(inputs)
        if value.format and value.format.is_float and not DATA.search(value.name)
    )
    found: dict[int, Value] = {}
    # Outputs that are named as state choose first.
    outputs = sorted(outputs, key=lambda value: not is_named_as_state(value.name))
    for products in range(MOST_PRODUCTS + 1):
        taken = set(found.values())
        for after in (value for value in outputs if value not in taken):
            *near, anywhere, mixed = sources.get(after, nothing)
            for index in _bits(near[products] & free):
                before, bit = inputs[index], 1 << index
                evident = named[index] or _same_shape(before, after) or _is_expanded(before)
                leads = index == first and (mixed & bit or not mixed)
                # The last output is the result, although it may look like an update of the data.
                evident &= named[index] or len(found) + 1 < len(outputs)
                if evident and not leads and anywhere & ~bit and agree(before, after):
                    found[index], free = after, free & ~bit
                    break
    if first in found and len(found) == len(inputs):
        del found[first]
    taken, read = set(found.values()), 0
    for value in outputs:
        read |= 0 if value in taken else sources.get(value, nothing)[-2]
    return {inputs[i]: after for i, after in found.items() if named[i] or read >> i & 1}


def _same_shape(before: Value, after: Value) -> bool:
    """Whether enough is known of the two shapes to call them equal."""
    sizes = zip(before.shape or (), after.shape or (), strict=False)
    return any(size == other and (size or 0) > 1 for size, other in sizes)


def _is_expanded(value: Value) -> bool:
    """State whose shape follows the data starts as a single zero, which the model expands."""
    return all(port.node and port.node.op == "Expand" for port in value.uses)


def _sources(graph: Graph, inputs: list[Value]) -> dict[Value, tuple[int, ...]]:
    """The inputs that each value is made from, as bit sets.

    The sets are of those that arrive through at most 0, 1, ... `MOST_PRODUCTS` products, of all,
    and of those that have some way through a product.
    """
    found = {v: (1 << i,) * (MOST_PRODUCTS + 2) + (0,) for i, v in enumerate(inputs)}
    for node in graph.nodes:
        known = [found[port.value] for port in node.inputs if port.value in found]
        if not known or node.role is Role.SHAPE:
            continue
        sets = known[0]
        for other in known[1:]:
            sets = tuple(a | b for a, b in zip(sets, other, strict=True))
        if node.role in (Role.PRODUCT, Role.INTEGER_PRODUCT):
            sets = (0, *sets[:MOST_PRODUCTS], sets[-2], sets[-2])
        found |= dict.fromkeys(node.outputs, sets)
    return found


def _bits(mask: int) -> Iterator[int]:
    while mask:
        yield (lowest := mask & -mask).bit_length() - 1
        mask ^= lowest
