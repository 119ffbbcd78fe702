"""Statistics of values: how they would round to another format, and their exponents."""

import math
from collections.abc import Buffer, Iterator, Sequence

import numpy as np
from msgspec import Struct

from narrowcast.numeric.codegen.lanes import HISTOGRAM
from narrowcast.numeric.formats import FLOAT64, Format
from narrowcast.numeric.kernels import exponent_counter, measurer
from narrowcast.numeric.operands import Array, address

ERROR_BITS = 24  # the precision that errors are reported in


class RoundingStats(Struct):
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
        # The last bits depend on the order of the sums, which must not show in a result.
        fraction, exponent = math.frexp(math.sqrt(self.squared_error / self.squared_norm))
        return math.ldexp(round(fraction * 2**ERROR_BITS), exponent - ERROR_BITS)

    def __add__(self, other: RoundingStats) -> RoundingStats:
        ranged = [stats for stats in (self, other) if stats.count > stats.nonfinite] or [self]
        return RoundingStats(
            self.count + other.count,
            self.overflowed + other.overflowed,
            self.vanished + other.vanished,
            self.nonfinite + other.nonfinite,
            min(stats.lowest for stats in ranged),
            max(stats.highest for stats in ranged),
            min(self.smallest, other.smallest),
            self.squared_norm + other.squared_norm,
            self.squared_error + other.squared_error,
        )


def measure_buffer(data: Buffer, source: Format, target: Format) -> RoundingStats:
    """Measure contiguous little-endian values, on this thread and without the GIL."""
    count = np.frombuffer(data, np.uint8).size // source.itemsize
    return measure_segments(data, [count], source, target)[0]


def measure_segments(
    data: Buffer, counts: Sequence[int], source: Format, target: Format
) -> list[RoundingStats]:
    """Measure runs of values that lie back to back. For many small ones, this costs far less."""
    totals = measure_table(data, counts, source, target).tolist()
    results = [RoundingStats(count, *fields) for count, fields in zip(counts, totals, strict=True)]
    for stats in results:  # where a kernel saw no value, its starting values remain
        if stats.count == stats.nonfinite:
            stats.lowest = stats.highest = 0
        if not (stats.lowest or stats.highest):
            stats.smallest = math.inf
    return results


def measure_table(data: Buffer, counts: Sequence[int], source: Format, target: Format) -> Array:
    """`measure_segments` as an array of records. Without finite values, a range is invalid."""
    values = np.frombuffer(data, np.uint8)
    assert sum(counts) * source.itemsize <= values.size
    return measurer(source, target).measure(address(values), source.itemsize, counts)


def count_exponents(
    data: Buffer, counts: Sequence[int], source: Format
) -> Iterator[dict[int, int]]:
    """For runs of values that lie back to back, how many have each `floor(log2(abs(x)))`.

    Zeros, infinities and NaNs are left out, and float64's subnormals all count as -1023.
    """
    values, tables = np.frombuffer(data, np.uint8), np.empty(HISTOGRAM, np.uint32)
    assert sum(counts) * source.itemsize <= values.size
    kernel, place = exponent_counter(source), address(values)
    for count in counts:
        tables.fill(0)
        kernel.convert(place, address(tables), count, 0)
        place += count * source.itemsize
        table = np.add.reduce(tables, dtype=np.uint32)[:-1]
        [fields] = table.astype(bool).nonzero()
        yield dict(zip((fields - FLOAT64.bias).tolist(), table[fields].tolist(), strict=True))
