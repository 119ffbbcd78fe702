"""A tensor as a place in a file, read only when its values are needed."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from narrowcast.errors import InputError
from narrowcast.numeric.formats import Format

Array = npt.NDArray[Any]


@dataclass(frozen=True, slots=True)
class Extent:
    """A run of bytes in a file."""

    path: Path
    offset: int
    size: int


def cut_short(path: Path) -> InputError:
    return InputError(f"{path}: the file is cut short; copy or download it again")


@dataclass(frozen=True, slots=True)
class Tensor:
    """Little-endian values in C order. Without a format, they can only pass through."""

    name: str
    format: Format | None
    shape: tuple[int, ...]
    data: Extent | bytes | memoryview
    type_name: str = ""  # of a type without a format, such as bool

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        if self.format:
            return self.count * self.format.itemsize
        return self.data.size if isinstance(self.data, Extent) else memoryview(self.data).nbytes

    def read(self) -> Array:
        """The values, as a new array."""
        return np.array(self.mapped())

    def mapped(self) -> Array:
        """The values, read-only and not copied. A type that NumPy lacks comes as flat bytes."""
        data, size = self.data, self.nbytes
        if not isinstance(data, Extent):
            raw = np.frombuffer(data, np.uint8, size)
        elif data.offset + size > data.path.stat().st_size:
            raise cut_short(data.path)
        elif size:
            raw = np.asarray(np.memmap(data.path, np.uint8, "r", data.offset, size))
        else:
            raw = np.empty(0, np.uint8)
        raw.flags.writeable = False
        if self.format is None and self.type_name not in np.sctypeDict:
            return raw
        return raw.view(self.format.dtype if self.format else self.type_name).reshape(self.shape)
