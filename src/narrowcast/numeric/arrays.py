"""`cast`: arrays from one number format to another."""

import os
import struct
from functools import lru_cache
from typing import Any

import numpy as np
from msgspec import Struct
from numpy import empty, ndarray  # `np.` lookups would be a measurable part of a small cast

from narrowcast.errors import InputError, RangeError, UsageError
from narrowcast.numeric import operands
from narrowcast.numeric.formats import Format, format_of
from narrowcast.numeric.kernels import Kernel, building, converter, stream_key
from narrowcast.numeric.modes import Mode, Overflow, Rounding
from narrowcast.numeric.operands import Access, Array, address, as_array, is_torch, patterns
from narrowcast.numeric.threads import SMALLEST_BLOCK, thread_pool

SMALL = 2 * SMALLEST_BLOCK  # bytes read and written; less is converted on the calling thread
SHORT_ROW = 8  # values; too few for a kernel call
GAPS_EFFORT = 4  # values with gaps between them take about this many times as long
_pack_flat_job = struct.Struct("8Q").pack  # see codegen.work_queue for a job's layout


def cast(
    x: object,
    to: object,
    *,
    rounding: Rounding = "nearest-even",
    overflow: Overflow = "raise",
    flush_subnormals: bool = False,
    seed: int | None = 0,
    out: Any = None,
) -> Any:
    """Convert values to the type `to`, each with one rounding, into a new array or `out`.

    `x` is an array of any layout, a scalar, a list, or another library's tensor in main memory.
    A torch tensor gives a torch tensor, without a gradient, and all else a NumPy array.
    Floats convert to floats, and integers to floats and integers.

    A finite value that rounds past the end of the range raises `RangeError` by default. With
    `overflow="saturate"` it becomes the nearest end. With `"ieee"` it becomes what IEEE 754
    says, NaN standing in where the type has no infinity, and an integer wraps round.

    Zeros, infinities and NaNs keep their kind and sign as far as the type has them. An infinity
    overflows a type that has none. `flush_subnormals` turns subnormal results into zeros.
    Stochastic rounding depends only on `seed` and each value's index in C order. A `seed` of
    None draws a new one.

    `out` may be strided, and may overlap `x`. After an error `x` is intact, and what else `out`
    holds is unspecified.
    """
    values = x if type(x) is ndarray else as_array(x)
    conversion = _prepare(values.dtype, to, rounding, overflow, flush_subnormals)
    key = _key(seed) if rounding == "stochastic" else 0
    if not conversion.native:  # kernels know only this machine's byte order
        values = patterns(values).astype(f"u{values.itemsize}").view(conversion.source.dtype)
    if out is not None:
        _cast_into(_writable(out, values, conversion.target), values, conversion, key)
        return out
    if values.flags.c_contiguous:
        result = empty(values.shape, conversion.dtype)
        overflowed = conversion.flat(values, result, key)
    else:
        result = np.empty_like(values, conversion.dtype)
        overflowed = conversion.strided(values, result, key)
    if overflowed and overflow == "raise":
        raise _range_error(conversion, values, key, overflowed)
    if values is x or not is_torch(x):
        return result
    return operands.to_torch(result, conversion.target)


def _cast_into(out: Array, values: Array, conversion: Conversion, key: int) -> None:
    # Values in the other byte order were copied, so whether `out` overlaps them does not show.
    is_direct = conversion.native and out.dtype.isnative and not np.may_share_memory(values, out)
    result = out if is_direct else np.empty_like(values, conversion.dtype)
    plain = values.flags.c_contiguous and result.flags.c_contiguous
    run = conversion.flat if plain else conversion.strided
    if (overflowed := run(values, result, key)) and conversion.mode.overflow == "raise":
        raise _range_error(conversion, values, key, overflowed)
    if result is not out:
        patterns(out)[...] = patterns(result)


class Conversion(Struct, frozen=True):
    """Each method fills `out`, which does not overlap `values`, and counts the overflows."""

    source: Format
    target: Format
    mode: Mode
    dtype: np.dtype[Any]  # the target's
    native: bool  # whether the values are in this machine's byte order
    kernel: Kernel  # for contiguous values

    def flat(self, values: Array, out: Array, key: int) -> int:
        """For arrays that suit `kernel`."""
        count, size = values.size, values.nbytes + out.nbytes
        if size < SMALL:
            return self.kernel.convert(address(values), address(out), count, key)
        job = _pack_flat_job(
            self.kernel.address or self.kernel.compiled().address, id(values), id(out), key, count,
            count, values.itemsize, out.itemsize,
        )  # fmt: skip
        return thread_pool().convert(job, count, size)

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
        access = (Access(a.strides[-1] != a.itemsize, whole=a.ndim == 1) for a in (values, out))
        kernel = converter(self.source, self.target, self.mode, tuple(access))
        head = [kernel.compiled().address, id(values), id(out), key, values.size]
        axes = np.array([values.shape, values.strides, out.strides], np.int64).T[::-1]
        job = struct.pack("5Q", *head) + axes.tobytes()
        return thread_pool().convert(
            job, values.size, size if values.flags.forc else size * GAPS_EFFORT
        )

    def _in_rows(self, values: Array, out: Array) -> tuple[Array, Array]:
        """Views with long rows, which follow the memory unless the rounding needs C order."""
        in_order = self.mode.rounding == "stochastic"
        values, out = np.nditer([values, out], order="C" if in_order else "K").itviews
        if values.ndim > 1 and values.shape[-1] < min(SHORT_ROW, values.shape[-2]) and not in_order:
            return values.swapaxes(-1, -2), out.swapaxes(-1, -2)
        return values, out


@lru_cache(maxsize=1024)
def _prepare(
    dtype: np.dtype[Any], to: object, rounding: Rounding, overflow: Overflow, flush: bool
) -> Conversion:
    target, source = format_of(to), operands.format_of_values(dtype)
    mode = Mode(rounding, overflow, flush)
    with building:  # this may import ml_dtypes, and a fork during an import would hang the child
        result_type = target.dtype
    kernel = converter(source, target, mode)
    return Conversion(source, target, mode, result_type, dtype.isnative, kernel)


def _key(seed: int | None) -> int:
    return stream_key(int.from_bytes(os.urandom(8)) if seed is None else Mode(seed=seed).seed)


def _writable(out: Any, values: Array, target: Format) -> Array:
    if is_torch(out) and not out.is_neg():  # a lazily negated tensor would be copied
        out = as_array(out)
    if not isinstance(out, np.ndarray) or not out.flags.writeable:
        raise UsageError("`out` must be a writable NumPy array or torch tensor")
    if out.dtype != target.dtype and out.dtype.name != target.name:
        raise UsageError(f"`out` holds {out.dtype}; pass an array of {target}, or a view as one")
    if out.shape != values.shape:
        raise InputError(f"`out` has shape {out.shape}, and the values have shape {values.shape}")
    return out


def _range_error(conversion: Conversion, values: Array, key: int, count: int) -> RangeError:
    """Kernels only count, so the first value that does not fit is found by bisection."""
    kernel, target = conversion.kernel, conversion.target
    flat = values.ravel()
    scratch = np.empty(flat.size // 2, target.dtype)
    first, size = 0, flat.size
    while half := size // 2:
        if kernel.convert(address(flat[first:]), address(scratch), half, key + first):
            size = half
        else:
            first, size = first + half, size - half
    index = tuple(map(int, np.unravel_index(first, values.shape)))
    return RangeError(
        f"{count} of {flat.size} values {'does' if count == 1 else 'do'} not fit {target} "
        f"({target.min!r} to {target.max!r}); the first is {flat[first]!s} at index "
        f"{index[0] if len(index) == 1 else index}; "
        "choose a wider type, or overflow 'saturate' or 'ieee'"
    )
