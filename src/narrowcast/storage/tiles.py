"""Reading a tensor in boxes, so that its axes can be permuted in bounded memory."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from narrowcast.storage.tensor import Array, Computed, Tensor
from narrowcast.storage.workers import Workspace

type Box = tuple[slice, ...]

CHUNK = 1 << 18  # elements: a chunk and its result stay in the processor's cache
LARGEST_TILE = 1 << 20
LONG_RUN = 1 << 13  # elements that are worth a system call


def tiles(*tensors: Tensor) -> Iterator[Box]:
    """Cover tensors of one shape with boxes that lie in long runs, as stored and in C order.

    A box grows by doubling the side that ends its shortest run.
    """
    shape = tensors[0].shape
    orders = [range(len(shape)), *(tensor.order for tensor in tensors if tensor.order)]
    sides = [1] * len(shape)
    while (volume := math.prod(sides)) < math.prod(shape):
        length, axis = min(_run(shape, sides, order) for order in orders)
        if volume * 2 > (CHUNK if length >= min(volume, LONG_RUN) else LARGEST_TILE):
            break
        sides[axis] = min(sides[axis] * 2, shape[axis])
    cuts = (
        [slice(start, min(start + side, whole)) for start in range(0, whole, side)]
        for side, whole in zip(sides, shape, strict=True)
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


def split(data: memoryview, shape: Sequence[int], box: Box) -> Iterator[tuple[int, memoryview]]:
    """A box's data as its runs in an array of C order, each with the element that it starts at."""
    starts, _ = runs(shape, box)
    size = len(data) // len(starts)
    return ((start, data[n * size : (n + 1) * size]) for n, start in enumerate(starts))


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
    count, width = math.prod(sides_of(box)), tensor.itemsize
    if not tensor.order and len(starts := runs(tensor.shape, box)[0]) == 1:
        return read_run(space, tensor, starts[0], count)
    axes, data = tensor.stored_axes, space.buffer("in", count * width)
    stored_box = tuple(box[axis] for axis in axes)
    if isinstance(tensor.data, Computed):
        tensor.data.read_box(space, data, stored_box)
    else:
        for start, part in split(data, [tensor.shape[axis] for axis in axes], stored_box):
            space.read_into(part, tensor.data, start * width)
    values = _elements(data, width, stored_box).transpose(np.argsort(axes).tolist())
    if tensor.big_endian:
        values.byteswap(inplace=True)
    tile = space.buffer("tile", count * width)
    _gather(_elements(tile, width, box).squeeze(), values.squeeze())
    return tile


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
