"""Which integer values are known to fit their target, and which arithmetic stays the same there."""

import math
from collections.abc import Iterator
from itertools import product

from narrowcast.ir.graph import Node, Port, Role, TypeVariable, Use, Value
from narrowcast.ir.traversal import CARRIERS, is_float
from narrowcast.numeric.formats import Format
from narrowcast.planning.analysis import Analysis, Pin
from narrowcast.planning.bounds import Interval
from narrowcast.planning.representability import why_unrepresentable
from narrowcast.reasons import Reason, Why

UNKNOWN: Interval = (-math.inf, math.inf)
LONGEST_AXIS = 2**28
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
        self.variables = [
            variable for variable in self.graph.variables if not variable.source.is_float
        ]
        self.intervals: dict[Value, Interval] = {}
        self.wide: set[Value] = set()  # not just unknown: made from numbers that do not fit
        self.indices: set[Value] = set()  # valid only if they fit, whatever their interval
        self.ends: set[Value] = set()  # constants that may saturate: every reader clamps them
        self.shapes: set[Value] = set()  # read only where the format allows no other type
        if self.variables:
            self._forward()
            self._backward()

    def pins(self) -> Iterator[Pin]:
        for variable in self.variables:
            if reason := self._why_it_stays(variable):
                yield variable, reason

    def _why_it_stays(self, variable: TypeVariable) -> Reason | None:
        if variable.node:
            return self._why_node_stays(variable, variable.node)
        assert variable.value
        if variable.kind == "output":
            return (
                Reason(Why.WIDE_INTEGER, variable.source.name)
                if variable.value in self.wide
                else None
            )
        if variable.kind == "input" or variable.value in self.ends:
            return None
        if variable.value.uses and all(_is_fixed(port) for port in variable.value.uses):
            return Reason(Why.FEEDS_ONE_TYPE, variable.source.name)
        stats = self.analysis.stats[variable.value]
        return why_unrepresentable(stats, variable.source, variable.target, self.analysis.policy)

    def _why_node_stays(self, variable: TypeVariable, node: Node) -> Reason | None:
        ports = [port for port in node.inputs if port.variable is variable]
        if variable.target.is_float and node.role not in SAME_IN_FLOAT:
            return Reason(Why.INTEGER_RESULT, variable.target.name)
        unsafe = [port.value for port in ports if not self._can_read(port, variable.target)]
        unsafe += [
            v
            for v in node.outputs
            if v.variable is variable and not self._can_hold(v, variable.target)
        ]
        if any(value in self.wide for value in unsafe):
            return Reason(Why.WIDE_INTEGER, variable.source.name)
        return Reason(Why.UNBOUNDED_INTEGER, variable.target.name) if unsafe else None

    def _fits(self, value: Value, target: Format | None = None) -> bool:
        target = target or self.analysis.policy.target_of(value.format) or value.format
        low, high = self.intervals.get(value, UNKNOWN)
        return (
            target is not None and exact_range(target)[0] <= low <= high <= exact_range(target)[1]
        )

    def _can_hold(self, value: Value, target: Format) -> bool:
        return self._fits(value, target) or value in self.indices or value in self.ends

    def _can_read(self, port: Port, target: Format) -> bool:
        return self._can_hold(port.value, target) or self._reads_index(port)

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
            if not is_float(value):
                self.intervals[value] = stats.lowest, stats.highest
                self.wide.update([] if self._fits(value) else [value])
        for value in self.graph.inputs:
            if value.variable and not is_float(value) and self.analysis.policy.io == "convert":
                self.intervals[value] = exact_range(value.variable.target)
        for node in self.graph.nodes:
            for value in node.outputs:
                if value.format and not value.format.is_float:
                    self.intervals[value] = self._interval(node, value)
                    if not self._fits(value) and any(v in self.wide for v in node.data):
                        self.wide.add(value)

    def _backward(self) -> None:
        made = (value for node in reversed(self.graph.nodes) for value in node.outputs)
        for value in (*made, *self.graph.stored, *self.graph.inputs):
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

    def _interval(self, node: Node, output: Value) -> Interval:
        if node.role is Role.SHAPE or (node.role is Role.RANK and not self._is_score(node, output)):
            shape = node.data[0].shape if node.data else None
            known = shape is not None and None not in shape
            return 0, math.prod(size or 1 for size in shape or ()) if known else LONGEST_AXIS
        spans = [self.intervals.get(value) or _type_range(value) for value in node.data]
        if node.role is Role.CAST and node.data[0].boolean:
            return 0, 1
        low, high = _combine(node, spans) if spans else UNKNOWN
        least, most = _type_range(output)
        return (low, high) if least <= low and high <= most else (least, most)

    @staticmethod
    def _is_score(node: Node, output: Value) -> bool:
        return len(node.outputs) > 1 and output is node.outputs[0]


def _is_fixed(port: Port) -> bool:
    return port.variable is not None and port.variable.only_type


def _moves_into(port: Port, values: set[Value], role: Role | None) -> bool:
    node = port.node
    if node is None or port.use is not Use.DATA or role not in (None, node.role):
        return False
    return all(value in values for value in node.outputs)


def _type_range(value: Value) -> Interval:
    return (value.format.min, value.format.max) if value.format and not is_float(value) else UNKNOWN


def _combine(node: Node, spans: list[Interval]) -> Interval:
    lows, highs = zip(*spans, strict=True)
    peak = max(-min(lows), max(highs))
    match node.role:
        case Role.MOVE | Role.LOOKUP | Role.CAST | Role.CLIP | Role.RANK | Role.RANGE:
            return min(*lows, 0), max(*highs, 0)  # padding adds zeros
        case Role.ADD:
            return sum(lows), sum(highs)
        case Role.SUBTRACT:
            return lows[0] - highs[1], highs[0] - lows[1]
        case Role.MULTIPLY if peak < math.inf:
            corners = [a * b for a, b in product(spans[0], spans[1])]
            return min(corners), max(corners)
        case Role.DIVIDE:
            return (0, highs[0]) if min(lows) >= 0 else (-peak, peak)
        case Role.MODULO:
            return -max(-lows[1], highs[1]), max(-lows[1], highs[1])
        case Role.SIGN:
            return -peak, peak
        case Role.MINIMUM:
            return min(lows), min(highs)
        case Role.MAXIMUM:
            return max(lows), max(highs)
        case Role.SUM:
            terms = node.terms or LONGEST_AXIS
            return min(lows[0], 0) * terms, max(highs[0], 0) * terms
    return UNKNOWN
