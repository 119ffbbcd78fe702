"""What each output of a model is: by the user's word, its loader, its files, or the graph."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property

from msgspec import Struct

from narrowcast.errors import InputError
from narrowcast.inspection import Guess
from narrowcast.ir.graph import Graph, Node, Operation, Role, Value
from narrowcast.ir.traversal import (
    CARRIERS,
    SHIFTING,
    downstream,
    is_float,
    is_plain,
    made_by,
    upstream,
)
from narrowcast.options import Checks, OutputKind, matching
from narrowcast.verify.workloads.episodes import CannotRun, Original
from narrowcast.verify.workloads.interface import Interface
from narrowcast.verify.workloads.specs import InputKind

USER, LOADER, GRAPH = "--measure", "its loader", "the graph"
SMALLEST_VOCABULARY = 1000
SHORTEST_SOUND = 4096  # samples
# How many times the change on it a level must be, if it comes from an input or from a last bias
INPUT_LEVEL, STORED_LEVEL = 4, 32
VOCODING = frozenset({Operation.TRANSPOSED_CONVOLUTION, Operation.DFT})


class OutputSpec(Struct, frozen=True):
    """A guess holds only if the original's values bear it out, so it has others to fall back on."""

    name: str
    kinds: tuple[OutputKind, ...]  # the likeliest first
    source: str  # or the name of a file beside the model
    vocabulary: int = SMALLEST_VOCABULARY  # the least width of logits that are tokens
    level: float = 0  # INPUT_LEVEL or STORED_LEVEL
    labelled: bool = False  # some of its values were integers
    ranked: bool = False  # they are the picks of a ranking
    distribution: bool = False  # it comes from a Softmax

    @property
    def is_guess(self) -> bool:
        return self.source not in (USER, LOADER)


def output_specs(
    graph: Graph,
    interface: Interface | None,
    state: Collection[str],
    checks: Checks,
    loader: Mapping[str, OutputKind],
) -> list[OutputSpec]:
    names = [port.value.name for port in graph.outputs]
    told = {name: ((kind,), LOADER) for name, kind in loader.items()}
    for glob, kind in checks.output_kinds.items():
        told |= dict.fromkeys(matching([glob], names, USER), ((kind,), USER))
    guesser, specs = _Guesser(graph, interface, state), []
    for value in (port.value for port in graph.outputs):
        behind = upstream([value], lambda node: node.role in CARRIERS)
        nodes = [v.node for v in behind if v.node]
        labelled, level = any(_is_integer(v) for v in behind), guesser.level(nodes)
        guessed = tuple(guesser.kinds(value, nodes, labelled, level))
        file = interface.folder.file_of("vocab_size") if interface and "tokens" in guessed else ""
        kinds, source = told.get(value.name, (guessed, file or GRAPH))
        roles = [any(node.role is role for node in nodes) for role in (Role.RANK, Role.SOFTMAX)]
        specs.append(
            OutputSpec(value.name, kinds, source, guesser.vocabulary, level, labelled, *roles)
        )
    return specs


def guesses_for(opened: Callable[[], Original], checks: Checks) -> list[Guess]:
    """Of inputs and outputs. A model that cannot be run has none, and can still be inspected."""
    try:
        interface = Interface(model := opened(), checks)
        specs = output_specs(model.graph, interface, interface.state.values(), checks, {})
    except (CannotRun, InputError) as error:
        if checks.input_kinds or checks.input_shapes or checks.output_kinds:
            raise InputError(str(error)) from error
        return []
    guesses = interface.guesses()
    for spec, port in zip(specs, model.graph.outputs, strict=True):
        # Only values show a level or columns, and both only make the measure stricter.
        kinds = [kind for kind in spec.kinds if kind not in ("level", "columns")] or spec.kinds
        shape = None if (sizes := port.value.shape) is None else tuple(n or "?" for n in sizes)
        guesses.append(Guess(spec.name, "output", ", else ".join(kinds[:2]), shape, spec.source))
    return guesses


class _Guesser:
    def __init__(self, graph: Graph, interface: Interface | None, state: Collection[str]) -> None:
        self.graph, self.state, self.vocabulary = graph, state, SMALLEST_VOCABULARY
        self.reads_tokens = any(map(_is_integer, graph.inputs))
        self.reads_pictures = any(len(value.shape or ()) >= 4 for value in graph.inputs)
        self.makes_sound = any(node.operation in VOCODING for node in graph.nodes)
        if interface:
            self.reads_pictures = bool(interface.of(InputKind.PICTURE))
            stated = interface.folder.number("vocab_size", most=SMALLEST_VOCABULARY)
            self.vocabulary = stated or SMALLEST_VOCABULARY

    def kinds(
        self, value: Value, nodes: list[Node], labelled: bool, level: float
    ) -> Iterator[OutputKind]:
        """`nodes` are the last that compute the output, and those that only move it after them."""
        roles, rank = {node.role for node in nodes}, len(value.shape or ()) or None
        width = value.shape[-1] if value.shape else None
        if value.name in self.state:
            yield "state"
            return
        if not (is_float(value) or _is_quantity(value, nodes)):
            yield "labels"
            return
        if self.reads_pictures and width in (4, None) and rank in (2, 3, None):
            yield "boxes"
        if any(node.role is Role.MOVE and len(node.data) > 1 for node in nodes):
            yield "columns"
        if labelled and is_float(value):
            yield "labels"
        if roles & {Role.BOUNDED, Role.SOFTMAX}:
            yield "scores"
        if self.makes_sound and (width or SHORTEST_SOUND) >= SHORTEST_SOUND:
            yield "sound"
        operands = _shifted(nodes)
        biased = any(v.tensor for v in operands) and any(made_by(v, Role.PRODUCT) for v in operands)
        classes = (biased or roles & {Role.PRODUCT, Role.SOFTMAX}) and rank in (2, 3, None)
        wide = (width or self.vocabulary) >= self.vocabulary
        if classes and self.reads_tokens and wide and rank != 2:
            yield "tokens"
        if level:
            yield "level"
        yield "classes" if classes else "features"

    def level(self, nodes: list[Node]) -> float:
        operands = _shifted(nodes)
        if any(value in self._raw for value in operands):
            return INPUT_LEVEL
        biases = [*operands, *(v for n in nodes if n.role is Role.PRODUCT for v in n.data[2:])]
        return STORED_LEVEL if any(value.tensor for value in biases) else 0

    @cached_property
    def _raw(self) -> Collection[Value]:
        return downstream(filter(is_float, self.graph.inputs), is_plain)


def _shifted(nodes: list[Node]) -> list[Value]:
    return [operand for node in nodes if node.role in SHIFTING for operand in node.data]


def _is_quantity(value: Value, nodes: list[Node]) -> bool:
    """Whether an output of integers holds the levels of a picture or of 16-bit sound."""
    bits = value.format.bits if value.format else 0
    rounded = any(node.role is Role.CAST and any(map(is_float, node.data)) for node in nodes)
    return bits == 8 or (bits == 16 and rounded)


def _is_integer(value: Value) -> bool:
    return value.format is not None and not value.format.is_float
