"""How many values there are of each binary exponent."""

from collections import Counter

import numpy as np

from narrowcast.numeric.blocks import address
from narrowcast.numeric.buffers import Buffer
from narrowcast.numeric.formats import FLOAT64, Format
from narrowcast.numeric.kernels import tallier
from narrowcast.numeric.loop import TALLIES

FIELDS = 1 << (FLOAT64.bits - 1 - FLOAT64.mantissa_bits)


def count_exponents(data: Buffer, source: Format) -> Counter[int]:
    """Finite values other than zero, by `floor(log2(abs(x)))`. Float64's subnormals are -1023."""
    values, table = np.frombuffer(data, np.uint8), np.zeros(FIELDS * TALLIES, np.uint32)
    tallier(source).convert(address(values), address(table), values.size // source.itemsize, 0)
    cells = np.flatnonzero(table[:-TALLIES] > 0)
    counts = Counter[int]()
    for cell, count in zip(cells.tolist(), table[cells].tolist(), strict=True):
        counts[cell // TALLIES - FLOAT64.bias] += count
    return counts
