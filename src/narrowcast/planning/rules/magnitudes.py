"""Static pins that follow from the size of constants."""

import math
from collections.abc import Iterator

from narrowcast.ir.graph import Node, Role, Value
from narrowcast.ir.traversal import NORMALIZERS, SCALING, SHIFTING, is_float
from narrowcast.numeric.formats import Format
from narrowcast.planning.analysis import BOUNDING, Analysis, Pin, is_safe
from narrowcast.reasons import Reason, Why

ACTIVATION_SPREAD = 64  # how far from 1 ordinary activations are taken to lie
RESETTING = BOUNDING | NORMALIZERS | {Role.LOG, Role.EXP, Role.RANK, Role.SHAPE}
EXTREME = Reason(Why.EXTREME)


def unrepresentable_tensors(analysis: Analysis) -> Iterator[Pin]:
    return ((value.variable, reason) for value, reason in analysis.unrepresentable.items())


def extreme_constants(analysis: Analysis) -> Iterator[Pin]:
    """What a very large or small constant feeds stays wide, until the range is back."""
    magnitudes = _Magnitudes(analysis)
    for node in analysis.graph.nodes:
        yield from magnitudes.visit(node)


class _Magnitudes:
    """Estimates the size of results, taking activations to be about 1."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis, self.measured = analysis, bool(analysis.ranges)
        self.unrepresentable = analysis.unrepresentable
        self.sizes = {value: analysis.stats[value].peak for value in self.unrepresentable}
        self.out_of_range = set(self.unrepresentable)
        self.proven = set(self.unrepresentable)  # the others stem from large constants that fit

    def size(self, value: Value) -> float:
        stats = self.analysis.stats_of(value)
        return self.sizes.get(value) or (stats.peak if stats else 0) or 1.0

    def visit(self, node: Node) -> Iterator[Pin]:
        variables = [variable for variable in node.variables if variable.source.is_float]
        if not variables or node.role is Role.SHAPE or is_safe(node):
            return
        constant, target = self.analysis.constant, variables[0].target
        operands = [port.value for port in node.inputs]
        tainted = [value for value in operands if value in self.out_of_range]
        stored = [constant[value] for value in operands if value in constant]
        offsets = [v for v in stored if node.role in SHIFTING and self.size(v) >= _coarse(target)]
        if not (tainted or offsets or (stored and node.role in SCALING)):
            return
        certain = any(value in self.proven for value in tainted)
        if node.role is Role.PRODUCT and not any(value in self.unrepresentable for value in stored):
            faint = all(self.size(value) < 1 for value in tainted)
            if not certain or (self.measured and faint):
                return
        result = _magnitude(self.analysis, node, [self.size(value) for value in node.data])
        too_large = result > target.max / ACTIVATION_SPREAD or bool(offsets)
        too_small = result < target.smallest_normal * ACTIVATION_SPREAD / 4
        if tainted or too_large or (too_small and node.role is Role.DIVIDE):
            yield from ((variable, EXTREME) for variable in variables)
        yield from (
            (v.variable, EXTREME)
            for v in offsets
            if v.variable and self.analysis.stats[v].relative_error
        )
        # A measurement shows what leaves a product better than this estimate does.
        if self.measured and node.role is Role.PRODUCT:
            return
        floats = [value for value in node.outputs if is_float(value) and not value.safe]
        copies = certain and all(value in constant for value in floats)
        if copies or too_large or (too_small and certain):
            self.out_of_range.update(floats)
            self.proven.update(floats if certain else ())
        elif result < 1 or node.role not in SCALING:
            return
        self.sizes |= dict.fromkeys(floats, result)


def _coarse(target: Format) -> float:
    """From this size on, the format has no fractions."""
    return 2.0**target.mantissa_bits


def _magnitude(analysis: Analysis, node: Node, sizes: list[float]) -> float:
    if node.role in RESETTING or not sizes:
        return 1.0
    if node.role in (Role.MULTIPLY, Role.PRODUCT):
        return max([math.prod(sizes[:2]), *sizes[2:]])
    if node.role is Role.DIVIDE:
        return sizes[0] / sizes[-1]
    if node.role is Role.MINIMUM or (node.role is Role.CLIP and len(sizes) > 1):
        return sizes[0]  # an extreme bound stands for no bound
    powers = {Role.ROOT: 0.5, Role.RECIPROCAL: -1.0, Role.POWER: analysis.exponent(node)}
    if node.role in powers:
        return math.exp(min(max(math.log(sizes[0]) * powers[node.role], -700), 700))
    return max(sizes)
