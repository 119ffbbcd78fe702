"""A tensor as a place in a file, read only when its values are needed."""

import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from msgspec import Struct
from msgspec.structs import replace

from narrowcast.errors import InputError
from narrowcast.numeric.encodings import Encoding
from narrowcast.numeric.formats import Format
from narrowcast.storage.workers import Extent as Extent
from narrowcast.storage.workers import Workspace

type Array = npt.NDArray[Any]
MAX_RANK = 64  # NumPy's limit

NUMPY_TYPES = ("bool", "complex64", "complex128")  # without a format, but readable


def cut_short(path: Path) -> InputError:
    return InputError(f"{path}: the file is cut short; copy or download it again")


def is_possible(shape: Sequence[int]) -> bool:
    """Whether NumPy could make an array of this shape. An empty one is limited too."""
    is_sound = len(shape) <= MAX_RANK and min(shape, default=0) >= 0
    return is_sound and math.prod(filter(None, shape)) < 2**56


class Computed:  # not an ABC, whose `isinstance` is slow for files of 100,000 tensors
    """Float32 values that are decoded from codes and scales whenever they are read."""

    origin: Tensor  # the codes
    encoding: Encoding
    size: int  # bytes, once decoded
    stored_bytes: int  # of the codes and their scales

    def read_into(self, space: Workspace, out: memoryview, start: int) -> None:
        """Fill `out` with the bytes from `start` on."""
        raise NotImplementedError

    def read_box(self, space: Workspace, out: memoryview, box: tuple[slice, ...]) -> None:
        """Fill `out` with a box of the values, whose axes are given as they are stored."""
        raise NotImplementedError


class Tensor(Struct, frozen=True):
    """Stored values. Without a format, they can only pass through."""

    name: str
    format: Format | None
    shape: tuple[int, ...]
    data: Extent | bytes | memoryview | Computed
    type_name: str = ""  # of a type without a format, such as bool
    big_endian: bool = False
    order: tuple[int, ...] = ()  # the axes as they are stored, outermost first; empty for C order

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        if self.format:
            return self.count * self.format.bits // 8
        data = self.data
        return data.size if isinstance(data, Extent | Computed) else memoryview(data).nbytes

    @property
    def stored_bytes(self) -> int:
        return self.data.stored_bytes if isinstance(self.data, Computed) else self.nbytes

    @property
    def stored_type(self) -> str:
        """The name of its format, of its scaled encoding, or of a type that passes through."""
        if isinstance(self.data, Computed):
            return self.data.encoding.name
        return self.format.name if self.format else self.type_name

    @property
    def itemsize(self) -> int:
        return self.format.itemsize if self.format else self.nbytes // max(self.count, 1)

    @property
    def is_plain(self) -> bool:
        """Whether `data` is stored little-endian and in C order, as all outputs are."""
        return not (self.big_endian or self.order or isinstance(self.data, Computed))

    @property
    def stored_axes(self) -> Sequence[int]:
        return self.order or range(len(self.shape))

    def transposed(self, axes: Sequence[int]) -> Tensor:
        """The same data seen with permuted axes, as by `np.transpose`."""
        shape = tuple(self.shape[axis] for axis in axes)
        order = tuple(axes.index(axis) for axis in self.stored_axes)
        long_axes = [axis for axis in order if shape[axis] > 1]
        unmoved = long_axes == sorted(long_axes) or not self.nbytes
        return replace(self, shape=shape, order=() if unmoved else order)

    def read(self) -> Array:
        """The values, as a new array. A type that NumPy lacks comes as flat bytes."""
        raw = np.require(self.raw(), requirements="W")  # bytes in memory are shared, so copy those
        if self.format is None and self.type_name not in NUMPY_TYPES:
            return raw
        values = raw.view(self.format.dtype if self.format else np.dtype(self.type_name))
        if self.big_endian:
            values.byteswap(inplace=True)
        stored = values.reshape([self.shape[axis] for axis in self.stored_axes])
        return stored.transpose(np.argsort(self.order).tolist()).copy() if self.order else stored

    def raw(self) -> Array:
        """The bytes in their stored order.

        A file is read and never mapped: a mapping kills the process if the file shrinks.
        """
        data, size = self.data, self.nbytes
        if not isinstance(data, Extent | Computed):
            return np.frombuffer(memoryview(data).toreadonly(), np.uint8, size)
        out = np.empty(size, np.uint8)
        with closing(Workspace()) as space:
            if isinstance(data, Computed):
                data.read_into(space, out.data, 0)
            else:
                space.read_into(out.data, data, 0)
        return out
