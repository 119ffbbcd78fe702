"""The user's say: --keep, --keep-op, --force and --plan, as units."""

import re
from collections.abc import Iterable, Iterator

from narrowcast.errors import InputError
from narrowcast.numeric.formats import BY_NAME
from narrowcast.options import matching
from narrowcast.precision.analysis import CARRIERS, upstream
from narrowcast.precision.graph import Graph, Node, Unit, Value
from narrowcast.results import Decision


def wishes(graph: Graph) -> tuple[dict[Unit, str], set[Unit]]:
    """The roots to keep, with reasons, and the roots to convert. Keeping wins."""
    options = graph.options
    kept = dict.fromkeys(_named(graph, options.keep, "--keep"), "--keep")
    kept |= dict.fromkeys(_of_operators(graph, options.keep_op), "--keep-op")
    return kept, set(_named(graph, options.force, "--force")) - kept.keys()


def with_weights(nodes: Iterable[Node]) -> Iterator[Unit]:
    """The roots of the nodes' units, and of the stored tensors that the nodes read."""
    nodes = list(nodes)
    yield from (unit.root for node in nodes for unit in node.units)
    operands = (port.value for node in nodes for port in node.inputs)
    for value in upstream(operands, _repeats_a_weight):
        if value.unit and (value.tensor or (value.node and _repeats_a_weight(value.node))):
            yield value.unit.root


def _repeats_a_weight(node: Node) -> bool:
    while node.role in CARRIERS and len(data := node.data) == 1:
        if data[0].node is None:
            return data[0].tensor is not None
        node = data[0].node
    return False


def _named(graph: Graph, globs: tuple[str, ...], option: str) -> Iterator[Unit]:
    if not globs:
        return
    # A repeated name gets a number behind it, which a glob need not spell out.
    labels = {node: {node.name, node.name.rpartition("#")[0] or node.name} for node in graph.nodes}
    aliases = {value: {value.name, *(value.holder or ())[:1]} for value in graph.values()}
    names = matching(globs, set().union(*labels.values(), *aliases.values()), option)
    yield from with_weights(node for node in graph.nodes if labels[node] & names)
    yield from _around(value for value in aliases if aliases[value] & names)


def _of_operators(graph: Graph, globs: tuple[str, ...]) -> Iterator[Unit]:
    if not globs:
        return
    held = {value: value.holder[1].lower() for value in graph.stored if value.holder}
    known = [*held.values(), *(node.op.lower() for node in graph.nodes)]
    without_domain = (re.split(r"\.|::", glob.lower())[-1] for glob in globs)
    ops = matching(without_domain, known, "--keep-op")
    yield from with_weights(node for node in graph.nodes if node.op.lower() in ops)
    yield from _around(value for value in held if held[value] in ops)


def _around(values: Iterable[Value]) -> Iterator[Unit]:
    return (unit.root for value in values for unit in touching(value))


def touching(value: Value) -> list[Unit]:
    """The units that produce or read a value."""
    return [unit for unit in (value.unit, *(port.unit for port in value.uses)) if unit]


def replayed(graph: Graph, decisions: Iterable[Decision]) -> tuple[dict[Unit, str], set[Unit]]:
    """The same pair from a plan, which must decide exactly the units of this graph."""
    planned = {(d.kind, d.name, d.variable): d for d in decisions}
    kept: dict[Unit, str] = {}
    converted: set[Unit] = set()
    advice = "a plan fits only the graph that it was made for"
    for unit in graph.units:
        decision = planned.pop((unit.kind, unit.name, unit.variable), None)
        if decision is None or decision.before != unit.source.name:
            raise InputError(f"--plan has no {unit.source} {unit.kind} {unit.name!r}; {advice}")
        after = BY_NAME.get(decision.after.lower())
        if after is unit.source:
            kept.setdefault(unit.root, decision.reason or "--plan")
        elif after is not unit.target:
            choices = f"{unit.source} or {unit.target}"
            raise InputError(f"--plan makes {unit.name!r} {decision.after}; choose {choices}")
        elif unit.fixed:
            raise InputError(f"--plan converts {unit.name!r}, which cannot be: {unit.fixed}")
        else:
            converted.add(unit.root)
    for kind, name, _ in planned:
        raise InputError(f"--plan names the {kind} {name!r}, which the model lacks; {advice}")
    return kept, converted - kept.keys()
