"""Pins for values that are too large or too small, by their constants or by a run."""

from collections.abc import Iterator

from narrowcast.ir.graph import Node, Role, TypeVariable, Value
from narrowcast.ir.traversal import NORMALIZERS, SCALING, SHIFTING, is_float, touching
from narrowcast.numeric.formats import FLOAT16, FLOAT64
from narrowcast.planning.analysis import BOUNDING, Analysis, Pin, is_safe
from narrowcast.planning.bounds import between, combined, finite_peak, merged, raised
from narrowcast.planning.rules.integers import exact_range
from narrowcast.reasons import Reason, Why

ACTIVATION_SPREAD = 64  # how far from 1 ordinary activations are taken to lie
RESETTING = BOUNDING | NORMALIZERS | {Role.LOG, Role.EXP, Role.RANK, Role.SHAPE}
EXTREME = Reason(Why.EXTREME)
FOOTROOM = 8  # at most, below a value; its headroom is larger if it grows with the input


def unrepresentable_tensors(analysis: Analysis) -> Iterator[Pin]:
    return ((value.variable, reason) for value, reason in analysis.unrepresentable.items())


def extreme_constants(analysis: Analysis) -> Iterator[Pin]:
    """What a very large or small constant feeds stays wide, until the range is back.

    The sizes are estimates, for activations of about 1.
    """
    constant, unfit, measured = analysis.constant, analysis.unrepresentable, bool(analysis.ranges)
    sizes = {value: analysis.stats[value].peak for value in unfit}
    # What is out of range: for certain, or else only as it stems from large constants that fit
    extreme = dict.fromkeys(unfit, True)

    def size(value: Value) -> float:
        stats = analysis.stats_of(value)
        return sizes.get(value) or (stats.peak if stats else 0) or 1.0

    for node in analysis.graph.nodes:
        variables = [variable for variable in node.variables if variable.source.is_float]
        if not variables or node.role is Role.SHAPE or is_safe(node):
            continue
        target, operands = variables[0].target, [port.value for port in node.inputs]
        tainted = [value for value in operands if value in extreme]
        stored = [constant[value] for value in operands if value in constant]
        whole = 2.0**target.mantissa_bits  # from here on, the format has no fractions
        offsets = [value for value in stored if node.role in SHIFTING and size(value) >= whole]
        if not (tainted or offsets or (stored and node.role in SCALING)):
            continue
        certain = any(map(extreme.get, tainted))
        if node.role is Role.PRODUCT and not any(value in unfit for value in stored):
            faint = all(size(value) < 1 for value in tainted)
            if not certain or (measured and faint):
                continue
        result = _estimate(analysis, node, list(map(size, node.data)))
        too_large = result > target.max / ACTIVATION_SPREAD or bool(offsets)
        too_small = result < target.smallest_normal * ACTIVATION_SPREAD / 4
        if tainted or too_large or (too_small and node.role is Role.DIVIDE):
            yield from ((variable, EXTREME) for variable in variables)
        inexact = (v.variable for v in offsets if v.variable and analysis.stats[v].relative_error)
        yield from ((variable, EXTREME) for variable in inexact)
        if measured and node.role is Role.PRODUCT:
            continue  # a run shows what leaves a product better than this estimate does
        floats = [value for value in node.outputs if is_float(value) and not value.safe]
        if too_large or (certain and (too_small or all(value in constant for value in floats))):
            extreme |= dict.fromkeys(floats, certain)
        elif result < 1 or node.role not in SCALING:
            continue
        sizes |= dict.fromkeys(floats, result)


def _estimate(analysis: Analysis, node: Node, sizes: list[float]) -> float:
    """The size of the node's result: what the bounds give for operands of just these sizes."""
    if node.role in RESETTING or not sizes:
        return 1.0
    if node.role is Role.MINIMUM or (node.role is Role.CLIP and len(sizes) > 1):
        return sizes[0]  # an extreme bound stands for no bound
    operands = [between(size, size) for size in sizes]
    if (node.role in SCALING or node.role is Role.PRODUCT) and len(sizes) > 1:
        role = Role.DIVIDE if node.role is Role.DIVIDE else Role.MULTIPLY
        return finite_peak(merged(combined(role, operands[0], operands[1], FLOAT64), *operands[2:]))
    power = analysis.power(node)
    return max(sizes) if power == 1 else finite_peak(raised(operands[0], power, FLOAT64))


def measured_ranges(analysis: Analysis) -> Iterator[Pin]:
    for value, seen in analysis.ranges.items():
        for variable in touching(value):
            # The caller's own values need no margin: what is not computed cannot grow.
            headroom = seen.headroom if variable.node else 1
            if reason := _out_of_range(variable, seen.peak, headroom):
                yield variable, reason
    # A fused norm may hold its variance in the format of its input.
    for mean, variance in analysis.centering.items():
        if (held := analysis.ranges.get(variance)) and held.peak * held.headroom > FLOAT16.max:
            reason = Reason(Why.MEASURED_LARGE, FLOAT16.name, held.peak)
            yield from ((v, reason) for v in mean.variables if v.target is FLOAT16)


def _out_of_range(variable: TypeVariable, peak: float, headroom: float) -> Reason | None:
    source, target = variable.source, variable.target
    if not source.is_float:
        return Reason(Why.WIDE_INTEGER, source.name) if peak > exact_range(target)[1] else None
    if peak * headroom > target.max and target.max < source.max:
        return Reason(Why.MEASURED_LARGE, target.name, peak)
    if 0 < peak < target.smallest_normal * min(headroom, FOOTROOM):
        return Reason(Why.MEASURED_SMALL, target.name, peak)
    return None
