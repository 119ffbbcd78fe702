"""Measuring and writing tensors a chunk at a time, on all cores."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

from msgspec.structs import replace

from narrowcast.numeric.formats import Format
from narrowcast.numeric.stats import RoundingStats, measure_buffer, measure_segments
from narrowcast.storage.output import NO_ROOM
from narrowcast.storage.parts import Part, cut, joined, neighbours, share
from narrowcast.storage.pieces import Converted, Piece, Reserved, as_tensor, size_of
from narrowcast.storage.progress import Progress, silent
from narrowcast.storage.tensor import Extent, Tensor
from narrowcast.storage.tiles import read_run, read_tile, split
from narrowcast.storage.workers import Workspace


def scan[Result](
    tensors: Sequence[Tensor],
    visit: Callable[[int, memoryview], Result],
    progress: Progress = silent,
) -> list[list[Result]]:
    """For each tensor, what `visit(index, chunk)` gives for its little-endian chunks."""
    found: dict[Part, Result] = {}

    def work(space: Workspace, part: Part) -> None:
        found[part] = visit(part.item, read_run(space, tensors[part.item], part.start, part.size))

    share(cut(tensors), work, progress, "Measuring", tensors)
    results: list[list[Result]] = [[] for _ in tensors]
    for part in sorted(found):
        results[part.item].append(found[part])
    return results


def scan_joined[Result](
    tensors: Sequence[Tensor],
    kinds: Iterable[object],
    visit: Callable[[int, memoryview, list[int]], Sequence[Result]],
    progress: Progress,
) -> Iterator[Sequence[Result]]:
    """Like `scan`, but a chunk may hold many small tensors of one kind.

    `visit` gets the index of the first and how many elements each has, and gives a result for each.
    """
    groups = list(neighbours(tensors, kinds))

    def visit_group(index: int, data: memoryview) -> Sequence[Result]:
        first, *others = group = groups[index]
        counts = [tensors[i].count for i in group] if others else None
        return visit(first, data, counts or [len(data) // tensors[first].itemsize])

    scanned = scan([joined(tensors, group) for group in groups], visit_group, progress)
    for group, chunks in zip(groups, scanned, strict=True):
        yield from zip(*chunks, strict=True) if chunks else [()] * len(group)


def measure(
    jobs: Sequence[tuple[Tensor, Format]], progress: Progress = silent
) -> list[RoundingStats]:
    """How each tensor fits its target."""

    def visit(index: int, data: memoryview, counts: list[int]) -> list[RoundingStats]:
        tensor, target = jobs[index]
        assert tensor.format
        if len(counts) == 1:
            return [measure_buffer(data, tensor.format, target)]
        return measure_segments(data, counts, tensor.format, target)

    found = scan_joined([tensor for tensor, _ in jobs], (to for _, to in jobs), visit, progress)
    return [sum(fits[1:], fits[0]) if fits else RoundingStats() for fits in found]


def write(path: Path, pieces: Iterable[Piece], progress: Progress = silent) -> None:
    """Create a file of the pieces, back to back."""
    items, offsets, size = [], [], 0
    fills: dict[Callable[[], None], None] = {}
    for is_reserved, run in groupby(pieces, lambda piece: isinstance(piece, Reserved)):
        for piece in run if is_reserved else _fused(run):
            if isinstance(piece, Reserved):
                piece.place, fills[piece.fill] = Extent(path, size, piece.size), None
            elif isinstance(piece, (Tensor, Converted)):
                items.append(piece)
                offsets.append(size)
            size += size_of(piece)
    tensors = list(map(as_tensor, items))

    def work(space: Workspace, part: Part) -> None:
        index, start, size, box = part
        item, tensor = items[index], tensors[index]
        out = data = read_tile(space, tensor, box) if box else read_run(space, tensor, start, size)
        if isinstance(item, Converted):
            out = space.buffer("out", size * item.target.itemsize)
            if box:
                item.convert_tile(data, out, box)
            else:
                item.convert(data, out, start)
        for first, data in split(out, tensor.shape, box) if box else [(start, out)]:
            space.write_at(path, data, offsets[index] + first * len(out) // size)

    _create(path, size)
    share(cut(tensors, in_c_order=True), work, silent if fills else progress, "Writing", tensors)
    for done, fill in enumerate(fills, 1):
        fill()
        progress("Writing", done, len(fills))


def _create(path: Path, size: int) -> None:
    """Reserve the room on Linux: a full disk shows at once, and replacing a file is faster."""
    with path.open("wb") as file:
        if sys.platform == "linux":
            # Not os.posix_fallocate, which falls back on writing to every block.
            reserve = ctypes.CDLL(None, use_errno=True).fallocate
            failed = reserve(file.fileno(), 0, ctypes.c_long(0), ctypes.c_long(size))
            if failed and (code := ctypes.get_errno()) in NO_ROOM:
                raise OSError(code, os.strerror(code), str(path))


def _fused(pieces: Iterable[Piece]) -> Iterator[Tensor | Converted]:
    """The pieces as tensors, with small neighbours joined where they are treated alike."""
    items = [piece if isinstance(piece, Converted) else as_tensor(piece) for piece in pieces]
    tensors = list(map(as_tensor, items))
    for group in neighbours(tensors, map(_treatment, items)):
        item = items[group[0]]
        if len(group) == 1:
            yield item
        elif isinstance(item, Converted):
            yield replace(item, tensor=joined(tensors, group))
        else:
            yield joined(tensors, group)


def _treatment(item: Tensor | Converted) -> object:
    if not isinstance(as_tensor(item).data, Extent):  # joining would hold a second copy
        return None
    if isinstance(item, Tensor):
        return item.format
    return None if item.mode.rounding == "stochastic" else (item.target, item.mode)
