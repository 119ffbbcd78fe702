"""Values as bit patterns and as bytes, for runtimes and files that hold them so."""

import math
from collections.abc import Buffer, Sequence
from typing import Any

import numpy as np

from narrowcast.errors import InputError, UsageError
from narrowcast.numeric.arrays import cast
from narrowcast.numeric.formats import format_of
from narrowcast.numeric.operands import Array, as_array, format_of_values, patterns


def to_bits(x: object, to: object = None, **how: Any) -> Array:
    """The patterns of `cast(x, to, **how)`, as unsigned integers of the same width.

    Without `to`, the patterns of the values as they are.
    """
    values = as_array(x)
    return patterns(cast(values, format_of_values(values.dtype) if to is None else to, **how))


def from_bits(bits: object, dtype: object) -> Array:
    """The values of type `dtype` that have these patterns, as a new array.

    Integers of the same width are taken bit for bit, signed or not. Others must lie between zero
    and the largest pattern.
    """
    format, array = format_of(dtype), as_array(bits)
    raw = array.dtype.kind == "V" and array.dtype.name == f"void{format.bits}"
    if not raw and array.dtype.kind not in "iu":
        raise InputError(
            f"bit patterns must be integers, not {array.dtype}; `cast` converts values"
        )
    if array.itemsize == format.itemsize:
        array = patterns(array)
    return np.asarray(cast(array, f"uint{format.bits}")).view(format.dtype)


def to_bytes(x: object, to: object, *, align: int = 1, **how: Any) -> bytes:
    """`cast(x, to, **how)` as little-endian bytes in C order, zero-padded to fit `align`."""
    if align < 1:
        raise UsageError(f"`align` must be 1 or more, not {align}")
    values = as_array(x)
    format = format_of(to)
    size = values.size * format.itemsize
    data = np.zeros(size + -size % align, np.uint8)
    cast(values, format, out=data[:size].view(format.dtype).reshape(values.shape), **how)
    return data.tobytes()


def from_bytes(
    data: Buffer, dtype: object, shape: int | Sequence[int] | None = None, *, to: object = None
) -> Array:
    """Read little-endian values of type `dtype` into a new array, cast to `to` if that is given.

    With a `shape`, bytes past its last value are padding. Without one, all bytes are values.
    """
    format, raw = format_of(dtype), np.frombuffer(data, np.uint8)
    if shape is None:
        if raw.size % format.itemsize:
            raise InputError(
                f"{raw.size} bytes are not a whole number of {format} values, which take "
                f"{format.itemsize} each; pass `shape` if the rest is padding"
            )
        shape = raw.size // format.itemsize
    sizes = tuple(map(int, np.atleast_1d(shape)))
    if min(sizes, default=0) < 0:
        raise UsageError(f"shape {sizes} has a negative size")
    needed = math.prod(sizes) * format.itemsize
    if raw.size < needed:
        raise InputError(
            f"the buffer is too short: {format} of shape {sizes} needs {needed} bytes, "
            f"and it has {raw.size}"
        )
    values = raw[:needed].view(format.dtype).reshape(sizes)
    return np.asarray(cast(values, format if to is None else to))
