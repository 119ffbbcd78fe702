"""How many values there are of each binary exponent."""

from collections.abc import Iterator, Sequence

import numpy as np

from narrowcast.numeric.buffers import Buffer
from narrowcast.numeric.formats import FLOAT64, Format
from narrowcast.numeric.kernels import tallier
from narrowcast.numeric.loop import TALLIES
from narrowcast.numeric.operands import address
from narrowcast.numeric.steps import EXPONENT_FIELDS


def count_exponents(
    data: Buffer, counts: Sequence[int], source: Format
) -> Iterator[dict[int, int]]:
    """For runs of values that lie back to back, how many have each `floor(log2(abs(x)))`.

    Zeros, infinities and NaNs are left out, and float64's subnormals all count as -1023.
    """
    values, tables = np.frombuffer(data, np.uint8), np.empty((TALLIES, EXPONENT_FIELDS), np.uint32)
    assert sum(counts) * source.itemsize <= values.size
    kernel, place = tallier(source), address(values)
    for count in counts:
        tables.fill(0)
        kernel.convert(place, address(tables), count, 0)
        place += count * source.itemsize
        table = np.add.reduce(tables, dtype=np.uint32)[:-1]
        [fields] = table.astype(bool).nonzero()
        yield dict(zip((fields - FLOAT64.bias).tolist(), table[fields].tolist(), strict=True))
