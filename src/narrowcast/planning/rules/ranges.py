"""Pins for values that runs of the original showed to be too large or too small."""

from collections.abc import Iterator

from narrowcast.ir.graph import TypeVariable
from narrowcast.ir.traversal import touching
from narrowcast.numeric.formats import FLOAT16
from narrowcast.planning.analysis import Analysis, Pin
from narrowcast.planning.rules.integers import exact_range
from narrowcast.reasons import Reason, Why

FOOTROOM = 8  # at most, below a value; its headroom is larger if it grows with the input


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
