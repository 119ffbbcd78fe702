"""A decision for every unit of a graph."""

from collections.abc import Mapping
from dataclasses import dataclass

from narrowcast.numeric.formats import Format
from narrowcast.numeric.modes import Mode
from narrowcast.precision.graph import Graph, Port, Role, Unit, Value
from narrowcast.precision.survival import mode_of
from narrowcast.results import Decision


@dataclass(frozen=True)
class Plan:
    graph: Graph
    kept: Mapping[Unit, str]  # the roots that keep their format, and why; all others convert
    saturated: frozenset[Value] = frozenset()  # stored tensors whose extremes mean "the end"
    forced: frozenset[Unit] = frozenset()

    def converts(self, unit: Unit | None) -> bool:
        return unit is not None and unit.root not in self.kept

    def produced(self, value: Value) -> Format | None:
        """The format that a value is computed or stored in."""
        return value.unit.target if value.unit and self.converts(value.unit) else value.format

    def consumed(self, port: Port) -> Format | None:
        """The format that a value must have at a port. If it is not the one produced, cast."""
        if port.unit is None:
            return self.produced(port.value)
        return port.unit.target if self.converts(port.unit) else port.unit.source

    def mode(self, value: Value) -> Mode:
        """How to round a stored tensor."""
        if value in self.saturated:
            return Mode(overflow="saturate")
        forced = value.unit is not None and value.unit.root in self.forced
        return mode_of(self.graph.options, forced=forced)

    def decisions(self) -> list[Decision]:
        return [self._decision(unit) for unit in self.graph.units]

    def _decision(self, unit: Unit) -> Decision:
        return Decision(
            unit.kind,
            unit.name,
            unit.source.name,
            (unit.target if self.converts(unit) else unit.source).name,
            self.kept.get(unit.root, "--force" if unit.root in self.forced else ""),
            op=unit.node.op if unit.node else "",
            variable=unit.variable,
            elements=unit.elements,
            heavy=is_heavy(unit),
        )


def is_heavy(unit: Unit) -> bool:
    """Whether this is the float type that a MatMul-like node multiplies in."""
    node = unit.node
    if node is None or node.role is not Role.PRODUCT or not unit.source.is_float:
        return False
    return node.inputs[0].unit is unit
