"""Conversion of raw little-endian buffers, for callers that stream files."""

from collections.abc import Buffer

import numpy as np

from narrowcast.numeric.formats import Format
from narrowcast.numeric.kernels import converter, stream_key
from narrowcast.numeric.modes import Mode
from narrowcast.numeric.operands import address


def convert_buffer(
    data: Buffer, source: Format, out: Buffer, target: Format, mode: Mode, start: int = 0
) -> int:
    """Convert `data` into the front of `out`, on this thread and without the GIL.

    Returns the number of overflows, and never raises for them. `start` is the index of the first
    value in its tensor, which makes stochastic rounding the same however that is cut up.
    """
    values, results = np.frombuffer(data, np.uint8), np.frombuffer(out, np.uint8)
    count = values.size // source.itemsize
    assert results.flags.writeable and results.size >= count * target.itemsize
    kernel = converter(source, target, mode)
    key = stream_key(mode.seed) + start if mode.rounding == "stochastic" else 0
    return kernel.convert(address(values), address(results), count, key)
