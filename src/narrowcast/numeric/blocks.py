"""Runs a kernel over arrays of any layout, a block at a time and on all cores."""

import ctypes
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from narrowcast.numeric.operands import Array, patterns
from narrowcast.numeric.threads import SMALLEST_BLOCK, crew

if TYPE_CHECKING:
    from narrowcast.numeric.jit import Kernel

STAGED_BLOCK = 1 << 17  # values

# NumPy's C ABI puts the data pointer straight after the object's header.
DATA_OFFSET = object.__basicsize__
_pointer_at = ctypes.c_size_t.from_address


def address(array: Array) -> int:
    """`array.ctypes.data`, which takes longer than converting a thousand values."""
    return _pointer_at(id(array) + DATA_OFFSET).value


def convert_array(kernel: "Kernel", values: Array, out: Array, key: int) -> int:
    """Fill `out`, which has the shape of `values` and does not overlap it. Count the overflows."""
    if not (_is_plain(values) and _is_plain(out)):
        return _convert_staged(kernel, np.atleast_1d(values), np.atleast_1d(out), key)
    if values.nbytes + out.nbytes < 2 * SMALLEST_BLOCK:
        return kernel.convert(address(values), address(out), values.size, key)
    return crew().convert(kernel, address(values), address(out), values.size, key)


def _convert_staged(kernel: "Kernel", values: Array, out: Array, key: int) -> int:
    """Pass strided or byte-swapped data through blocks that stay in the cache."""
    values, out = patterns(values), patterns(out)

    def work(block: tuple[tuple[Any, ...], int]) -> int:
        index, start = block
        source, place = np.ascontiguousarray(values[index], f"u{values.itemsize}"), out[index]
        result = place if _is_plain(place) else np.empty(place.shape, f"u{place.itemsize}")
        overflowed = kernel.convert(address(source), address(result), source.size, key + start)
        if result is not place:
            place[...] = result
        return overflowed

    blocks = _blocks(values.shape, STAGED_BLOCK)
    return crew().summed(work, blocks) if len(blocks) > 2 else sum(map(work, blocks))


def _is_plain(array: Array) -> bool:
    return array.flags.c_contiguous and array.dtype.isnative


def _blocks(shape: tuple[int, ...], limit: int) -> list[tuple[tuple[Any, ...], int]]:
    """Indices of runs of at most `limit` values in C order, each with its first value's place."""
    if 0 in shape:
        return []
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= limit)
    row, length = math.prod(shape[axis + 1 :]), shape[axis]
    rows = limit // row
    return [
        ((*outer, slice(first, first + rows)), (number * length + first) * row)
        for number, outer in enumerate(np.ndindex(shape[:axis]))
        for first in range(0, length, rows)
    ]
