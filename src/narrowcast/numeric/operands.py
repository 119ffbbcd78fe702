"""What callers pass as values, as a NumPy array and its format. Nothing is copied needlessly."""

import ctypes
import sys
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from narrowcast.errors import InputError
from narrowcast.numeric.formats import BY_NAME, Format

type Array = npt.NDArray[Any]

# NumPy's C ABI puts the data pointer straight after the object's header.
DATA_OFFSET = object.__basicsize__
_pointer_at = ctypes.c_size_t.from_address


class Access(NamedTuple):
    """How a kernel reaches the values of a row."""

    strided: bool = False
    whole: bool = False  # the row is the whole array, so it pays to prefetch
    in_blocks: bool = False  # the count is a multiple of the vector's width
    in_runs: bool = False  # runs of values lie back to back, and each has its own totals


PLAIN = (Access(whole=True),) * 2  # for the source and the destination


def address(array: Array) -> int:
    """`array.ctypes.data`, which takes longer than converting a thousand values."""
    return _pointer_at(id(array) + DATA_OFFSET).value


def as_array(x: Any) -> Array:
    """An array, scalar, list, or another library's tensor in main memory."""
    if is_torch(x):
        return _from_torch(x)
    if isinstance(x, np.ndarray) and hasattr(x, "mask"):
        raise InputError("a masked array would lose its mask; pass `x.filled(...)` or `x.data`")
    try:
        only_dlpack = hasattr(x, "__dlpack__") and not hasattr(x, "__array__")
        array = np.from_dlpack(x) if only_dlpack else np.asarray(x)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"cannot read this {type(x).__name__} as an array: {error}") from error
    # An empty list has no type of its own, and uint8 converts to every other.
    return array.astype(np.uint8) if isinstance(x, list | tuple) and not array.size else array


def is_torch(x: object) -> bool:
    """Whoever has a torch tensor has imported torch, so this never does."""
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def to_torch(array: Array, format: Format) -> Any:
    torch = sys.modules["torch"]
    return torch.from_numpy(array.view(f"int{format.bits}")).view(getattr(torch, format.name))


def _from_torch(tensor: Any) -> Array:
    """torch will not export the types that NumPy lacks, so those travel as integers."""
    torch = sys.modules["torch"]
    format = BY_NAME.get(str(tensor.dtype).removeprefix("torch."))
    try:
        plain = tensor.detach().resolve_neg()
        if format is None:
            return np.asarray(plain.numpy())
        integers = plain.view(getattr(torch, f"int{format.bits}"))
        return np.asarray(integers.numpy()).view(format.dtype)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"cannot read this tensor as an array: {error}") from error


def format_of_values(dtype: np.dtype[Any]) -> Format:
    """The format that an array's values are read in. Booleans count as 0 and 1."""
    if format := BY_NAME.get("uint8" if dtype.kind == "b" else dtype.name):
        return format
    advice = {
        "V": "name the type of raw patterns with `from_bits` or `from_bytes`",
        "S": "read bytes with `from_bytes`",
    }.get(dtype.kind, "pass real numbers of at most 64 bits")
    raise InputError(f"cannot convert values of type {dtype}; {advice}")


def patterns(array: Array) -> Array:
    """The same memory as unsigned integers, which NumPy moves fastest and never alters."""
    return array.view(np.dtype(f"u{array.itemsize}").newbyteorder(array.dtype.byteorder))
