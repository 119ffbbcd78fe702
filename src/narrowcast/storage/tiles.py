"""Reading and writing a tensor in boxes, so that its axes can be permuted in bounded memory."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from narrowcast.numeric.threads import core_count
from narrowcast.storage.tensor import Array, Computed, Extent, Tensor
from narrowcast.storage.workers import Workspace, run

type Box = tuple[slice, ...]

CHUNK = 1 << 18  # elements: a chunk and its result stay in the processor's cache
LARGEST_TILE = 1 << 20
IN_FLIGHT = 1 << 22  # elements in the tiles of all threads, for a transposition in two passes
LONG_RUN = 1 << 13  # elements that are worth a system call


def tiles(*tensors: Tensor) -> Iterator[Box]:
    """Cover tensors of one shape with boxes that lie in long runs, as stored and in C order."""
    shape = tensors[0].shape
    orders = [range(len(shape)), *(tensor.order for tensor in tensors if tensor.order)]
    return _grid(shape, _sides(shape, orders, CHUNK))


def _sides(shape: Sequence[int], orders: Sequence[Sequence[int]], enough: int) -> list[int]:
    """Double the side that ends the shortest run, up to `enough` elements if the runs are long."""
    sides = [1] * len(shape)
    while (volume := math.prod(sides)) < math.prod(shape):
        length, axis = min(_run(shape, sides, order) for order in orders)
        if volume * 2 > (enough if length >= min(volume, LONG_RUN) else LARGEST_TILE):
            break
        sides[axis] = min(sides[axis] * 2, shape[axis])
    return sides


def _grid(shape: Sequence[int], sides: Sequence[int], within: Box | None = None) -> Iterator[Box]:
    """The cells of a grid over the shape, or the parts of them that lie within a box."""
    cuts = (
        [
            slice(max(start, cut.start), min(start + side, cut.stop))
            for start in range(cut.start - cut.start % side, cut.stop, side)
        ]
        for side, cut in zip(sides, within or [slice(0, n) for n in shape], strict=True)
    )
    return product(*cuts)


def sides_of(box: Box) -> list[int]:
    return [cut.stop - cut.start for cut in box]


def runs(shape: Sequence[int], box: Box) -> tuple[list[int], int]:
    """Where a box lies in an array of C order: the start of each run, and their common length."""
    length, cut_axis = _run(shape, sides_of(box), range(len(shape)))
    starts = [0]
    for axis, (whole, cut) in enumerate(zip(shape, box, strict=True)):
        steps = range(cut.start, cut.stop) if axis < cut_axis else [cut.start]
        starts = [start * whole + step for start in starts for step in steps]
    return starts, length


def split(data: memoryview, count: int) -> list[memoryview]:
    """So many runs of one size."""
    size = len(data) // count
    return [data[start : start + size] for start in range(0, len(data), size)]


class TileWriter:
    """Writes a tensor of another stored order in C order, a box at a time and from any thread.

    A transposed box lies in many short runs, and a system call for each is slow. So a large tensor
    takes two passes. The first puts each box, in a few whole pieces, into the bands of the output
    that it crosses. `finish` then reads each band, puts it in order and writes it back.
    """

    def __init__(self, tensor: Tensor, place: Extent) -> None:
        self._shape, self._place, self._width = tensor.shape, place, place.size // tensor.count
        shape, in_order = tensor.shape, range(len(tensor.shape))
        self._tile, self._band = _sides(shape, [in_order, tensor.order], CHUNK), None
        size = max(IN_FLIGHT // core_count(), LARGEST_TILE)
        tile, band = _sides(shape, [tensor.order], size), _sides(shape, [in_order], 2 * size)
        direct = _run(shape, self._tile, in_order)[0]
        if direct < LONG_RUN and math.prod(map(min, tile, band, strict=False)) > 4 * direct:
            self._tile, self._band = tile, band

    def boxes(self) -> Iterator[Box]:
        return _grid(self._shape, self._tile)

    def write(self, space: Workspace, box: Box, data: memoryview) -> None:
        if not self._band:
            starts, _ = runs(self._shape, box)
            for part, start in zip(split(data, len(starts)), starts, strict=True):
                self._write(space, part, start)
            return
        values = _elements(data, self._width, box)
        for piece in _grid(self._shape, self._band, box):
            band = tuple(
                slice(start := cut.start - cut.start % side, min(start + side, whole))
                for cut, side, whole in zip(piece, self._band, self._shape, strict=True)
            )
            start = runs(self._shape, band)[0][0] + _blocked_start(piece, band)
            self._write(space, values[_inside(piece, box)].ravel().view(np.uint8).data, start)

    def finish(self) -> None:
        """Call this once all boxes are written."""
        if self._band:
            run(_grid(self._shape, self._band), self._put_in_order)

    def _put_in_order(self, space: Workspace, band: Box) -> int:
        [start], length = runs(self._shape, band)
        out = space.buffer("out", length * self._width)
        values = _elements(out, self._width, band)
        space.file(self._place.path, "r+b")  # the one handle must also write
        for piece in _grid(self._shape, self._tile, band):
            place = values[_inside(piece, band)]
            data = space.buffer("in", place.nbytes)
            space.read_into(data, self._place, (start + _blocked_start(piece, band)) * self._width)
            place[...] = _elements(data, self._width, piece)
        self._write(space, out, start)
        return 0

    def _write(self, space: Workspace, data: memoryview, start: int) -> None:
        space.write_at(self._place.path, data, self._place.offset + start * self._width)


def _blocked_start(piece: Box, band: Box) -> int:
    """How many elements come before a piece, if those of a band's grid lie one after another."""
    own, whole = sides_of(piece), sides_of(band)
    return sum(
        math.prod(own[:axis]) * cut.start * math.prod(whole[axis + 1 :])
        for axis, cut in enumerate(_inside(piece, band))
    )


def _inside(box: Box, outer: Box) -> Box:
    pairs = zip(box, outer, strict=True)
    return tuple(slice(cut.start - around.start, cut.stop - around.start) for cut, around in pairs)


def _elements(data: memoryview, width: int, box: Box) -> Array:
    """The front of the data as an array of the box's shape, in a type that is only moved."""
    return np.ndarray(sides_of(box), f"u{width}" if width in (1, 2, 4, 8) else f"V{width}", data)


def read_run(space: Workspace, tensor: Tensor, start: int, count: int) -> memoryview:
    """Elements in their stored order, little-endian. They last until the next read."""
    width = tensor.itemsize
    data = space.buffer("in", count * width)
    if isinstance(tensor.data, Computed):
        tensor.data.read_into(space, data, start * width)
    else:
        space.read_into(data, tensor.data, start * width)
    if tensor.big_endian:
        np.frombuffer(data, f"u{width}").byteswap(inplace=True)
    return data


def read_tile(space: Workspace, tensor: Tensor, box: Box) -> memoryview:
    """A box of elements in C order, little-endian. They last until the next read."""
    axes, width = tensor.stored_axes, tensor.itemsize
    stored_box, count = tuple(box[axis] for axis in axes), math.prod(sides_of(box))
    if not tensor.order and len(starts := runs(tensor.shape, box)[0]) == 1:
        return read_run(space, tensor, starts[0], count)
    tile = space.buffer("tile", count * width)
    out, back = _elements(tile, width, box), np.argsort(axes)
    shape, slabs = [tensor.shape[axis] for axis in axes], iter([stored_box])
    if count > LARGEST_TILE:  # a part at a time, which saves memory and stays in the cache
        sides = _sides(sides_of(stored_box), [range(len(axes))], count // 4)
        slabs = _grid(shape, sides, stored_box)
    for slab in slabs:
        place = _inside(slab, stored_box)
        values = _read_stored(space, tensor, shape, slab).transpose(back.tolist())
        _gather(out[tuple(place[axis] for axis in back)].squeeze(), values.squeeze())
    return tile


def _read_stored(space: Workspace, tensor: Tensor, shape: Sequence[int], box: Box) -> Array:
    """A box whose axes are in the stored order, as are those of `shape`."""
    (starts, length), width = runs(shape, box), tensor.itemsize
    data = space.buffer("in", len(starts) * length * width)
    if isinstance(tensor.data, Computed):
        tensor.data.read_box(space, data, box)
    else:
        for part, start in zip(split(data, len(starts)), starts, strict=True):
            space.read_into(part, tensor.data, start * width)
    values = _elements(data, width, box)
    return values.byteswap(inplace=True) if tensor.big_endian else values


def _run(shape: Sequence[int], sides: Sequence[int], order: Sequence[int]) -> tuple[int, int]:
    """The length of a box's runs under an order of the axes, and the axis that ends them."""
    length = 1
    for axis in reversed(order):
        length *= sides[axis]
        if sides[axis] < shape[axis]:
            return length, axis
    return length, 0


def _gather(out: Array, values: Array) -> None:
    """Copy. NumPy loops along the last axis, which is slow if it is short or thrashes the cache."""
    if values.ndim < 2 or (values.shape[-1] > 4 and values.strides[-1] % 256):
        out[...] = values
        return
    step = 1 if values.shape[-1] <= 4 else 8
    for start in range(0, values.shape[-1], step):
        out[..., start : start + step] = values[..., start : start + step]
