"""A decision for every type variable of a graph."""

from collections.abc import Mapping
from functools import cached_property

from msgspec import Struct

from narrowcast.ir.graph import Graph, Port, Role, TypeVariable, Value
from narrowcast.numeric.encodings import Encoding
from narrowcast.numeric.formats import Format
from narrowcast.numeric.modes import Mode
from narrowcast.options import Policy
from narrowcast.planning.representability import mode_of
from narrowcast.reasons import Reason, Why
from narrowcast.results import Decision, Rewrite


class Plan(Struct, frozen=True, dict=True):
    graph: Graph  # with the rewrites made
    policy: Policy
    pins: Mapping[TypeVariable, Reason]  # the roots that keep their format; all others convert
    saturated: frozenset[Value] = frozenset()  # stored tensors whose extremes mean "the end"
    forced: frozenset[TypeVariable] = frozenset()
    rewrites: tuple[Rewrite, ...] = ()

    @cached_property
    def encodings(self) -> Mapping[TypeVariable, Encoding]:
        """What emitters read."""
        formats = {v: v.source if v.root in self.pins else v.target for v in self.graph.variables}
        plain = {format: Encoding(format) for format in set(formats.values())}
        return {variable: plain[format] for variable, format in formats.items()}

    def converts(self, variable: TypeVariable | None) -> bool:
        return variable is not None and variable.root not in self.pins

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
        before = after = 0
        for value in self.graph.stored:
            if tensor := value.tensor:
                made = self.produced(value)
                before += tensor.nbytes
                after += tensor.count * made.itemsize if made else tensor.nbytes
        return after / (before or 1)

    def decisions(self, traffic: Mapping[TypeVariable, int]) -> list[Decision]:
        return [self._decision(v, traffic.get(v, 0)) for v in self.graph.variables]

    def _decision(self, variable: TypeVariable, traffic: int) -> Decision:
        forced = Reason(Why.FORCE) if variable.root in self.forced else None
        return Decision(
            variable.kind,
            variable.name,
            variable.source.name,
            self.encodings[variable].format.name,
            self.pins.get(variable.root, forced),
            op=variable.node.op if variable.node else "",
            variable=variable.parameter,
            elements=variable.elements,
            heavy=is_heavy(variable),
            traffic=traffic,
        )


def as_it_is(graph: Graph) -> Plan:
    """The plan that changes nothing."""
    return Plan(graph, Policy(), dict.fromkeys((v.root for v in graph.variables), Reason(Why.KEEP)))


def is_heavy(variable: TypeVariable) -> bool:
    """Whether this is the float type that a MatMul-like node multiplies in."""
    node = variable.node
    if node is None or node.role is not Role.PRODUCT or not variable.source.is_float:
        return False
    return node.inputs[0].variable is variable
