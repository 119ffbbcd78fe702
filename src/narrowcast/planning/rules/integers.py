"""Which integer values are known to fit their target, and which arithmetic stays the same there."""

import math
from collections.abc import Iterator

from narrowcast.ir.graph import Node, Port, Role, TypeVariable, Use, Value
from narrowcast.ir.traversal import CARRIERS, is_float, results
from narrowcast.numeric.formats import Format
from narrowcast.planning.analysis import Analysis, Pin
from narrowcast.planning.bounds import (
    ANY,
    BOOLEAN,
    LONGEST_AXIS,
    Interval,
    Numbers,
    between,
    hull,
    propagate,
)
from narrowcast.planning.representability import why_unrepresentable
from narrowcast.reasons import Reason, Why

# On whole numbers that fit, these give the same result in floating point.
SAME_IN_FLOAT = CARRIERS | {
    *(Role.ADD, Role.SUBTRACT, Role.MULTIPLY, Role.SIGN, Role.SUM, Role.RANGE),
    *(Role.MINIMUM, Role.MAXIMUM, Role.CLIP, Role.COMPARE, Role.RANK),
}


def exact_range(target: Format) -> Interval:
    limit = 2 ** (target.mantissa_bits + 1)
    return (-limit, limit) if target.is_float else (target.min, target.max)


def unfit_integers(analysis: Analysis) -> Iterator[Pin]:
    return Integers(analysis).pins()


class Integers:
    def __init__(self, analysis: Analysis) -> None:
        self.analysis, self.graph = analysis, analysis.graph
        self.variables = [v for v in self.graph.variables if not v.source.is_float]
        self.bounds: dict[Value, Numbers] = {}
        self.wide: set[Value] = set()  # not just unknown: made from numbers that do not fit
        self.indices: set[Value] = set()  # valid only if they fit, whatever their interval
        self.ends: set[Value] = set()  # constants that may saturate: every reader clamps them
        self.shapes: set[Value] = set()  # read only where the format allows no other type
        if self.variables:
            self._forward()
            self._backward()

    def pins(self) -> Iterator[Pin]:
        return ((v, reason) for v in self.variables if (reason := self._why_it_stays(v)))

    def _why_it_stays(self, variable: TypeVariable) -> Reason | None:
        if variable.node:
            return self._why_node_stays(variable, variable.node)
        assert variable.value
        if variable.kind == "output" and variable.value in self.wide:
            return Reason(Why.WIDE_INTEGER, variable.source.name)
        if variable.kind != "tensor" or variable.value in self.ends:
            return None
        if variable.value.uses and all(_is_fixed(port) for port in variable.value.uses):
            return Reason(Why.FEEDS_ONE_TYPE, variable.source.name)
        stats = self.analysis.stats[variable.value]
        return why_unrepresentable(stats, variable.source, variable.target, self.analysis.policy)

    def _why_node_stays(self, variable: TypeVariable, node: Node) -> Reason | None:
        target = variable.target
        if target.is_float and node.role not in SAME_IN_FLOAT:
            return Reason(Why.INTEGER_RESULT, target.name)
        values = [
            p.value for p in node.inputs if p.variable is variable and not self._reads_index(p)
        ]
        values += [value for value in node.outputs if value.variable is variable]
        unproven = (value for value in values if not self._fits(value, target))
        unsafe = [
            value for value in unproven if value not in self.indices and value not in self.ends
        ]
        if any(value in self.wide for value in unsafe):
            return Reason(Why.WIDE_INTEGER, variable.source.name)
        return Reason(Why.UNBOUNDED_INTEGER, target.name) if unsafe else None

    def _fits(self, value: Value, target: Format | None = None) -> bool:
        target = target or self.analysis.policy.target_of(value.format) or value.format
        low, high = hull(self.bounds.get(value, ANY))
        return (
            target is not None and exact_range(target)[0] <= low <= high <= exact_range(target)[1]
        )

    def _reads_index(self, port: Port) -> bool:
        """Whether this read can give a valid result only from a number that fits."""
        target, node = self.analysis.policy.target_of(port.value.format), port.node
        if not (node and target) or target.is_float or target.bits < 32 or port.value in self.wide:
            return False
        if port.use in (Use.INDEX, Use.SIZE):
            return True
        if port.use is not Use.DATA or not all(value in self.indices for value in node.outputs):
            return False
        if node.role in (Role.ADD, Role.SUBTRACT, Role.MULTIPLY):
            return all(self._fits(value) for value in node.data if value is not port.value)
        return node.role in (Role.MOVE, Role.LOOKUP, Role.RANGE)

    def _forward(self) -> None:
        for value, stats in self.analysis.stats.items():
            if not is_float(value):  # with zero, which a sparse tensor does not store
                self.bounds[value] = between(min(stats.lowest, 0), max(stats.highest, 0))
                self.wide.update([] if self._fits(value) else [value])
                if value.overridable:
                    del self.bounds[value]
        for value in self.graph.inputs:
            if value.variable and not is_float(value) and self.analysis.policy.io == "convert":
                self.bounds[value] = between(*exact_range(value.variable.target))
        for node in self.graph.nodes:
            for value in node.outputs:
                if value.format and not value.format.is_float:
                    self.bounds[value] = self._bounds(node, value)
                    if not self._fits(value) and any(v in self.wide for v in node.data):
                        self.wide.add(value)

    def _backward(self) -> None:
        for value in (*results(reversed(self.graph.nodes)), *self.graph.stored, *self.graph.inputs):
            if not (value.variable and value.uses) or is_float(value):
                continue
            if all(map(self._reads_index, value.uses)):
                self.indices.add(value)
            if all(_is_fixed(p) or _moves_into(p, self.shapes, None) for p in value.uses):
                self.shapes.add(value)
            clamped = (
                p.use is Use.BOUND or _moves_into(p, self.ends, Role.MOVE) for p in value.uses
            )
            roomy = not value.variable.target.is_float and value.variable.target.bits >= 32
            if roomy and value in self.analysis.constant and all(clamped):
                self.ends.add(value)

    def _bounds(self, node: Node, output: Value) -> Numbers:
        is_score = len(node.outputs) > 1 and output is node.outputs[0]  # TopK's values
        if node.role is Role.SHAPE or (node.role is Role.RANK and not is_score):
            shape = node.data[0].shape if node.data else None
            if shape is None or None in shape:
                return between(0, LONGEST_AXIS)
            return between(0, math.prod(size or 1 for size in shape))
        numbers = propagate(output, [self.bounds.get(v) or _type_range(v) for v in node.data])
        return _type_range(output) if numbers == ANY else numbers


def _is_fixed(port: Port) -> bool:
    return port.variable is not None and port.variable.only_type


def _moves_into(port: Port, values: set[Value], role: Role | None) -> bool:
    node = port.node
    if node is None or port.use is not Use.DATA or role not in (None, node.role):
        return False
    return all(value in values for value in node.outputs)


def _type_range(value: Value) -> Numbers:
    if value.format and not value.format.is_float:
        return between(value.format.min, value.format.max)
    return BOOLEAN if value.boolean else ANY
