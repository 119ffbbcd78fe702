"""Cutting large tensors and joining small ones, so that every job is worth a thread's time."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from math import prod
from typing import NamedTuple

from narrowcast.storage.progress import Progress
from narrowcast.storage.tensor import Extent, Tensor
from narrowcast.storage.tiles import CHUNK, Box, sides_of, tiles
from narrowcast.storage.workers import Workspace, run

MANY_PARTS = 16  # a batch of more is mostly Python's work, which threads would only fight over
SMALL = 1 << 16  # bytes


class Part(NamedTuple):
    """A run of one tensor's stored elements, or a box of them."""

    item: int
    start: int  # of a box, its number
    size: int
    box: Box | None = None


def cut(tensors: Iterable[Tensor], *, in_c_order: bool = False) -> Iterator[Part]:
    """Runs in the stored order. For C order, tensors that are stored in another give boxes."""
    for item, tensor in enumerate(tensors):
        if in_c_order and tensor.order:
            yield from boxes(item, tensor)
        else:
            count = tensor.count
            for start in range(0, count, CHUNK):
                yield Part(item, start, min(CHUNK, count - start))


def boxes(item: int, *tensors: Tensor) -> Iterator[Part]:
    """Parts that suit all of these tensors, which have one shape."""
    for number, box in enumerate(tiles(*tensors) if tensors[0].nbytes else ()):
        yield Part(item, number, prod(sides_of(box)), box)


def neighbours(tensors: Sequence[Tensor], kinds: Iterable[object]) -> Iterator[range]:
    """Group small tensors of one format and kind that lie back to back, or in memory.

    Kind None stands alone, and no group is larger than a chunk.
    """
    first, origin, end, shared = 0, 0, 0, None
    for index, (tensor, kind) in enumerate(zip(tensors, kinds, strict=True)):
        data, traits, start, stop = tensor.data, None, 0, 0
        if kind and tensor.is_plain and (size := tensor.nbytes) < SMALL:
            path, start = (data.path, data.offset) if isinstance(data, Extent) else (None, end)
            traits, stop = (path, tensor.format, kind), start + size
        if not traits or traits != shared or start != end or stop - origin > CHUNK:
            if index:
                yield range(first, index)
            first, origin, shared = index, start, traits
        end = stop
    if tensors:
        yield range(first, len(tensors))


def joined(tensors: Sequence[Tensor], group: range) -> Tensor:
    """A group of neighbours as one flat tensor."""
    first, last = tensors[group[0]], tensors[group[-1]]
    if len(group) == 1:
        return first
    assert first.format
    data: Extent | bytes
    if isinstance(first.data, Extent) and isinstance(last.data, Extent):
        size = last.data.offset + last.nbytes - first.data.offset
        data = Extent(first.data.path, first.data.offset, size)
    else:
        data = b"".join(tensors[index].raw().data for index in group)
        size = len(data)
    return Tensor(f"{first.name} to {last.name}", first.format, (size // first.itemsize,), data)


def share(
    parts: Iterable[Part],
    work: Callable[[Workspace, Part], None],
    progress: Progress,
    stage: str,
    tensors: Iterable[Tensor],
) -> None:
    """Do the work for every part of the tensors, on all cores."""
    one_at_a_time = threading.Lock()

    def work_all(space: Workspace, batch: list[Part]) -> int:
        with one_at_a_time if len(batch) > MANY_PARTS else nullcontext():
            for part in batch:
                work(space, part)
        return sum(part.size for part in batch)

    total = sum(tensor.count for tensor in tensors)
    run(_batches(parts), work_all, lambda done: progress(stage, done, total))


def _batches(parts: Iterable[Part]) -> Iterator[list[Part]]:
    batch: list[Part] = []
    held = 0
    for part in parts:
        batch.append(part)
        held += part.size
        if held >= CHUNK:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch
