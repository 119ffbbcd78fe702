"""What a file is made of: bytes, runs of other files, and tensors to convert on the way."""

from collections.abc import Buffer, Callable
from pathlib import Path

import numpy as np
from msgspec import Struct

from narrowcast.errors import RangeError
from narrowcast.numeric.formats import BYTE, Format
from narrowcast.numeric.kernels import convert_buffer
from narrowcast.numeric.modes import Mode
from narrowcast.numeric.stats import RoundingStats, measure_buffer
from narrowcast.storage.tensor import Array, Computed, Extent, Tensor
from narrowcast.storage.tiles import CHUNK, Box, read_tile, split, tiles
from narrowcast.storage.workers import Workspace, run


class Converted(Struct):
    """A tensor's values in another format."""

    tensor: Tensor
    target: Format
    mode: Mode
    measured: list[RoundingStats] | None = None  # if given, gains an entry for each run converted

    @property
    def nbytes(self) -> int:
        return self.tensor.count * self.target.bits // 8

    def read(self) -> Array:
        tensor = self.tensor
        if tensor.count > CHUNK or not tensor.is_plain:
            return fill(np.empty(tensor.shape, self.target.dtype), self)
        out = np.empty(self.nbytes, np.uint8)
        self.convert(tensor.raw(), out, 0)
        return np.ndarray(tensor.shape, self.target.dtype, out)

    def convert(self, data: Buffer, out: Buffer, start: int) -> None:
        """Convert a run of the tensor's elements, which begins at `start` in C order."""
        assert self.tensor.format
        if self.measured is not None:
            self.measured.append(measure_buffer(data, self.tensor.format, self.target))
        overflowed = convert_buffer(data, self.tensor.format, out, self.target, self.mode, start)
        if overflowed and self.mode.overflow == "raise":
            raise overflow_error(self.tensor, self.target)

    def convert_tile(self, data: memoryview, out: memoryview, box: Box) -> None:
        if self.mode.rounding != "stochastic":  # only that depends on an element's place
            self.convert(data, out, 0)
            return
        runs = (split(each, self.tensor.shape, box) for each in (data, out))
        for (start, source), (_, result) in zip(*runs, strict=True):
            self.convert(source, result, start)


class Reserved(Struct, eq=False):
    """Room in a file, for outputs that are computed together, such as codes and their scales.

    `stream.write` sets `place` in all of a file's pieces, and then calls each distinct `fill` once.
    """

    size: int
    fill: Callable[[], None]
    place: Extent = Extent(Path(), 0, 0)


type Piece = bytes | memoryview | Extent | Tensor | Converted | Reserved


def overflow_error(tensor: Tensor, target: Format) -> RangeError:
    return RangeError(
        f"tensor {tensor.name!r} has values that overflow {target}; "
        "choose a wider type, or --overflow saturate or ieee"
    )


def size_of(piece: Piece) -> int:
    if isinstance(piece, bytes):
        return len(piece)
    return piece.size if isinstance(piece, (Extent, Reserved)) else piece.nbytes


def as_tensor(piece: Piece) -> Tensor:
    """The values that a piece is made from. Bare bytes are a tensor of those."""
    if isinstance(piece, Converted):
        return piece.tensor
    assert not isinstance(piece, Reserved)
    return piece if isinstance(piece, Tensor) else Tensor("", BYTE, (size_of(piece),), piece)


def unchanged(tensor: Tensor) -> Piece:
    """The tensor in its own format."""
    return tensor if isinstance(tensor.data, Computed) or not tensor.is_plain else tensor.data


def fill(out: Array, piece: Tensor | Converted) -> Array:
    """Put the values into an array of their shape and type. It may have any strides."""
    tensor = as_tensor(piece)

    def work(space: Workspace, box: Box) -> int:
        data, place = read_tile(space, tensor, box), out[box] if box else out
        if isinstance(piece, Converted):
            if place.flags.c_contiguous and place.dtype.isnative:
                piece.convert_tile(data, place.reshape(-1).view(np.uint8).data, box)
                return 0
            piece.convert_tile(data, data := space.buffer("out", place.nbytes), box)
        stored = place.dtype.newbyteorder("=") if tensor.format else place.dtype
        place[...] = np.frombuffer(data, stored).reshape(place.shape)
        return 0

    run(tiles(tensor) if out.nbytes else (), work)
    return out
