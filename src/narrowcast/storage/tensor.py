"""A tensor as a place in a file, read only when its values are needed."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from narrowcast.errors import InputError
from narrowcast.numeric.formats import Format

Array = npt.NDArray[Any]

NUMPY_TYPES = ("bool", "complex64", "complex128")  # without a format, but readable
WORTH_MAPPING = 1 << 18  # bytes


# Never changed, yet not frozen: that is four times as slow to build, and files hold 100,000.
@dataclass(slots=True, unsafe_hash=True)
class Extent:
    """A run of bytes in a file."""

    path: Path
    offset: int
    size: int
    owner: object = field(default=None, compare=False, repr=False)  # keeps a scratch file alive


def cut_short(path: Path) -> InputError:
    return InputError(f"{path}: the file is cut short; copy or download it again")


@dataclass(slots=True, unsafe_hash=True)
class Tensor:
    """Stored values. Without a format, they can only pass through."""

    name: str
    format: Format | None
    shape: tuple[int, ...]
    data: Extent | bytes | memoryview
    type_name: str = ""  # of a type without a format, such as bool
    big_endian: bool = False
    order: tuple[int, ...] = ()  # the axes as they are stored, outermost first; empty for C order
    count: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.count = math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        if self.format:
            return self.count * self.format.bits // 8
        return self.data.size if isinstance(self.data, Extent) else memoryview(self.data).nbytes

    @property
    def itemsize(self) -> int:
        return self.format.itemsize if self.format else self.nbytes // max(self.count, 1)

    @property
    def is_plain(self) -> bool:
        """Whether `data` is little-endian and in C order, as all outputs are."""
        return not (self.big_endian or self.order)

    @property
    def stored_axes(self) -> Sequence[int]:
        return self.order or range(len(self.shape))

    def transposed(self, axes: Sequence[int]) -> "Tensor":
        """The same data seen with permuted axes, as by `np.transpose`."""
        shape = tuple(self.shape[axis] for axis in axes)
        order = tuple(axes.index(axis) for axis in self.stored_axes)
        long_axes = [axis for axis in order if shape[axis] > 1]
        unmoved = long_axes == sorted(long_axes) or not self.nbytes
        return replace(self, shape=shape, order=() if unmoved else order)

    def read(self) -> Array:
        """The values, as a new array."""
        values = self.mapped()
        return values.astype(values.dtype.newbyteorder("="), order="C")

    def raw(self) -> Array:
        """The stored bytes, read-only. A large run of a file is mapped, and not copied."""
        data, size = self.data, self.nbytes
        if not isinstance(data, Extent):
            return np.frombuffer(memoryview(data).toreadonly(), np.uint8, size)
        with data.path.open("rb") as file:
            if data.offset + size > file.seek(0, os.SEEK_END):
                raise cut_short(data.path)
            if size >= WORTH_MAPPING:
                return np.asarray(np.memmap(file, np.uint8, "r", data.offset, size))
            file.seek(data.offset)
            return np.frombuffer(file.read(size), np.uint8)

    def mapped(self) -> Array:
        """The values of `raw`. A type that NumPy lacks comes as flat bytes."""
        raw = self.raw()
        if self.format is None and self.type_name not in NUMPY_TYPES:
            return raw
        dtype = self.format.dtype if self.format else np.dtype(self.type_name)
        values = raw.view(dtype.newbyteorder() if self.big_endian else dtype)
        stored = values.reshape([self.shape[axis] for axis in self.stored_axes])
        return stored.transpose(np.argsort(self.order)) if self.order else stored
