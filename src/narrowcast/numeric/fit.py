"""How well values would fit another format, found in one pass and without converting them."""

import math
from dataclasses import dataclass

import numpy as np

from narrowcast.numeric.buffers import Buffer
from narrowcast.numeric.formats import Format
from narrowcast.numeric.kernels import measurer


@dataclass(frozen=True, slots=True)
class Fit:
    """Values against a target, under rounding to nearest even. Adding two merges them."""

    count: int = 0
    overflowed: int = 0  # finite values that do not fit, and infinities if the target has none
    vanished: int = 0  # nonzero values that become zero
    nonfinite: int = 0
    lowest: float = 0  # of the finite values; exact ints for an integer source
    highest: float = 0
    smallest: float = math.inf  # the least finite magnitude above zero
    squared_norm: float = 0.0  # of the values that are rounded and do not overflow
    squared_error: float = 0.0

    @property
    def peak(self) -> float:
        """The largest finite magnitude."""
        return max(abs(self.lowest), abs(self.highest))

    @property
    def relative_error(self) -> float:
        """The relative L2 error of rounding, over the values that do not overflow."""
        if self.squared_norm == 0:  # values too small to square in float64 all vanish
            return float(self.vanished > 0)
        return math.sqrt(self.squared_error / self.squared_norm)

    def __add__(self, other: "Fit") -> "Fit":
        ranged = [fit for fit in (self, other) if fit.count > fit.nonfinite] or [self]
        return Fit(
            self.count + other.count,
            self.overflowed + other.overflowed,
            self.vanished + other.vanished,
            self.nonfinite + other.nonfinite,
            min(fit.lowest for fit in ranged),
            max(fit.highest for fit in ranged),
            min(self.smallest, other.smallest),
            self.squared_norm + other.squared_norm,
            self.squared_error + other.squared_error,
        )


def measure_buffer(data: Buffer, source: Format, target: Format) -> Fit:
    """Measure contiguous little-endian values, on this thread and without the GIL."""
    values = np.frombuffer(data, np.uint8)
    count = values.size // source.itemsize
    totals = measurer(source, target)(values.ctypes.data, 0, count)
    fields = {name: getattr(totals, name) for name, _ in totals._fields_}
    if (below := fields.pop("below_smallest", None)) is not None:
        fields["smallest"] = (below + 1) % 2**64 or math.inf
    if fields["lowest"] > fields["highest"]:  # no finite value was seen
        fields.update(lowest=0, highest=0)
    return Fit(count, **fields)
