"""Runs a conversion over arrays of any layout: small ones at once, large ones on all cores."""

import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from narrowcast.numeric.formats import Format
from narrowcast.numeric.kernels import converter
from narrowcast.numeric.modes import Mode
from narrowcast.numeric.operands import Access, Array, address, patterns
from narrowcast.numeric.threads import SMALLEST_BLOCK, crew

if TYPE_CHECKING:
    from narrowcast.numeric.jit import Kernel

SMALL = 2 * SMALLEST_BLOCK  # bytes read and written
SHORT_ROW = 8  # values; too few for a kernel call
GAPS_EFFORT = 4  # values with gaps between them take about this many times as long
_pack_flat_job = struct.Struct("8Q").pack


@dataclass(frozen=True, slots=True)
class Conversion:
    """Each method fills `out`, which does not overlap `values`, and counts the overflows."""

    source: Format
    target: Format
    mode: Mode
    dtype: np.dtype[Any]  # the target's
    kernel: "Kernel"  # for contiguous values in this machine's byte order

    def flat(self, values: Array, out: Array, key: int) -> int:
        """For arrays that suit `kernel`."""
        count, size = values.size, values.nbytes + out.nbytes
        if size < SMALL:
            return self.kernel.convert(address(values), address(out), count, key)
        job = _pack_flat_job(
            self.kernel.address, address(values), address(out), key, count,
            count, values.itemsize, out.itemsize,
        )  # fmt: skip
        return crew().convert(job, count, size)

    def strided(self, values: Array, out: Array, key: int) -> int:
        """For any arrays of one shape."""
        size = values.nbytes + out.nbytes
        if size < SMALL:  # copies cost less than compiling another kernel
            plain = np.ascontiguousarray(patterns(values), f"u{values.itemsize}")
            result = np.empty(out.shape, f"u{out.itemsize}")
            overflowed = self.flat(plain, result, key)
            patterns(out)[...] = result
            return overflowed
        values, out = self._in_rows(patterns(values), patterns(out))
        access = (
            Access(side.strides[-1] != side.itemsize, not side.dtype.isnative, side.ndim == 1)
            for side in (values, out)
        )
        kernel = converter(self.source, self.target, self.mode, tuple(access))
        head = [kernel.address, address(values), address(out), key, values.size]
        axes = np.array([values.shape, values.strides, out.strides], np.int64).T[::-1]
        job = struct.pack("5Q", *head) + axes.tobytes()
        return crew().convert(job, values.size, size if values.flags.forc else size * GAPS_EFFORT)

    def _in_rows(self, values: Array, out: Array) -> tuple[Array, Array]:
        """Views with long rows, which follow the memory unless the rounding needs C order."""
        in_order = self.mode.rounding == "stochastic"
        values, out = np.nditer([values, out], order="C" if in_order else "K").itviews
        if values.ndim > 1 and values.shape[-1] < min(SHORT_ROW, values.shape[-2]) and not in_order:
            return values.swapaxes(-1, -2), out.swapaxes(-1, -2)
        return values, out
