"""An encoding for every type variable of a graph."""

from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from narrowcast.ir.graph import Graph, Port, Role, TypeVariable, Value
from narrowcast.numeric.encodings import Encoding
from narrowcast.numeric.formats import Format
from narrowcast.numeric.modes import Mode
from narrowcast.options import Policy
from narrowcast.planning.representability import mode_of
from narrowcast.reasons import Reason, Why
from narrowcast.results import Decision, Rewrite


class Choice(NamedTuple):
    """One of a type variable's encodings, and why it is not the narrowest."""

    encoding: Encoding
    reason: Reason


type Choices = Mapping[TypeVariable, Choice]  # by root


class Plan(Struct, frozen=True, dict=True):
    graph: Graph  # with the rewrites made
    policy: Policy
    choices: Choices  # a root that is not among them takes its narrowest encoding
    saturated: frozenset[Value] = frozenset()  # stored tensors whose extremes mean "the end"
    forced: frozenset[TypeVariable] = frozenset()
    rewrites: tuple[Rewrite, ...] = ()

    @cached_property
    def encodings(self) -> Mapping[TypeVariable, Encoding]:
        """What emitters read."""
        chosen = ((v, self.choices.get(v.root)) for v in self.graph.variables)
        return {v: choice.encoding if choice else v.encodings[0] for v, choice in chosen}

    @cached_property
    def key(self) -> Hashable:
        """Equal for plans that give the same model."""
        return self.graph, frozenset((v, choice.encoding) for v, choice in self.choices.items())

    def pinning(self, variables: Iterable[TypeVariable]) -> Plan:
        pins = pinned({variable.root: Reason(Why.TOLERANCE) for variable in variables})
        return replace(self, choices={**self.choices, **pins})

    def reason(self, variable: TypeVariable) -> Reason | None:
        """Why the variable does not take its narrowest encoding."""
        return choice.reason if (choice := self.choices.get(variable.root)) else None

    def converts(self, variable: TypeVariable | None) -> bool:
        return variable is not None and self.encodings[variable] != variable.encodings[-1]

    def produced(self, value: Value) -> Format | None:
        """The format that a value is computed or stored in."""
        return self.encodings[value.variable].format if value.variable else value.format

    def consumed(self, port: Port) -> Format | None:
        """The format that a value must have at a port. If it is not the one produced, cast."""
        return self.encodings[port.variable].format if port.variable else self.produced(port.value)

    def mode(self, value: Value) -> Mode:
        """How to round a stored tensor."""
        if value in self.saturated:
            return Mode(overflow="saturate")
        forced = value.variable is not None and value.variable.root in self.forced
        return mode_of(self.policy, forced=forced)

    @cached_property
    def size(self) -> float:
        """Of the stored tensors, as a share of the original's."""
        before = after = 0.0
        for value in self.graph.stored:
            if tensor := value.tensor:
                encoding = value.variable and self.encodings[value.variable]
                before += tensor.nbytes
                after += tensor.count * encoding.bits / 8 if encoding else tensor.nbytes
        return after / (before or 1)

    def decisions(self, traffic: Mapping[TypeVariable, int]) -> list[Decision]:
        return [self._decision(v, traffic.get(v, 0)) for v in self.graph.variables]

    def _decision(self, variable: TypeVariable, traffic: int) -> Decision:
        forced = Reason(Why.FORCE) if variable.root in self.forced else None
        return Decision(
            variable.kind,
            variable.name,
            variable.source.name,
            self.encodings[variable].name,
            self.reason(variable) or forced,
            op=variable.node.op if variable.node else "",
            variable=variable.parameter,
            elements=variable.elements,
            heavy=is_heavy(variable),
            traffic=traffic,
        )


def pinned(pins: Mapping[TypeVariable, Reason]) -> dict[TypeVariable, Choice]:
    """To pin a variable is to choose its source's encoding."""
    return {root: Choice(root.encodings[-1], reason) for root, reason in pins.items()}


def as_it_is(graph: Graph) -> Plan:
    """The plan that changes nothing."""
    return Plan(graph, Policy(), pinned({v.root: Reason(Why.KEEP) for v in graph.variables}))


def is_heavy(variable: TypeVariable) -> bool:
    """Whether this is the float type that a MatMul-like node multiplies in."""
    node = variable.node
    if node is None or node.role is not Role.PRODUCT or not variable.source.is_float:
        return False
    return node.inputs[0].variable is variable
