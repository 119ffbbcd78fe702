"""Measuring and writing tensors a chunk at a time, on all cores."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from narrowcast.errors import RangeError
from narrowcast.numeric.buffers import convert_buffer
from narrowcast.numeric.fit import Fit, measure_buffer
from narrowcast.numeric.formats import Format
from narrowcast.numeric.modes import Mode
from narrowcast.storage.progress import Progress, silent
from narrowcast.storage.tensor import Array, Extent, Tensor
from narrowcast.storage.workers import Workspace, run

CHUNK = 1 << 18  # elements: a chunk and its result stay in the processor's cache

Span = tuple[int, int, int]  # which item, its first element, and how many


@dataclass(frozen=True, slots=True)
class Converted:
    """A tensor's values in another format."""

    tensor: Tensor
    target: Format
    mode: Mode

    @property
    def nbytes(self) -> int:
        return self.tensor.count * self.target.itemsize

    def read(self) -> Array:
        out = np.empty(self.nbytes, np.uint8)
        width = self.target.itemsize

        def work(space: Workspace, spans: list[Span]) -> int:
            [(_, start, count)] = spans
            _convert(space, self, start, out.data[start * width : (start + count) * width])
            return count

        run(_batches([self.tensor.count]), work)
        return out.view(self.target.dtype).reshape(self.tensor.shape)


Piece = bytes | memoryview | Extent | Converted


def size_of(piece: Piece) -> int:
    if isinstance(piece, Extent):
        return piece.size
    return len(piece) if isinstance(piece, bytes) else piece.nbytes


def measure(jobs: Sequence[tuple[Tensor, Format]], progress: Progress = silent) -> list[Fit]:
    """How each tensor fits its target."""
    counts = [tensor.count for tensor, _ in jobs]
    parts: dict[tuple[int, int], Fit] = {}

    def work(space: Workspace, spans: list[Span]) -> int:
        for index, start, count in spans:
            tensor, target = jobs[index]
            assert tensor.format
            data = _read(space, tensor, start, count)
            parts[index, start] = measure_buffer(data, tensor.format, target)
        return sum(count for _, _, count in spans)

    total = sum(counts)
    run(_batches(counts), work, lambda done: progress("Measuring", done, total))
    fits = [Fit()] * len(jobs)
    for (index, start), fit in sorted(parts.items()):
        fits[index] = fits[index] + fit if start else fit
    return fits


def write(path: Path, pieces: Iterable[Piece], progress: Progress = silent) -> None:
    """Create a file of the pieces, back to back."""
    items = list(pieces)
    widths = [item.target.itemsize if isinstance(item, Converted) else 1 for item in items]
    sizes = [size_of(item) for item in items]

    def placed() -> Iterator[tuple[int, int, list[Span]]]:
        offset = 0
        for spans in _batches(size // width for size, width in zip(sizes, widths, strict=True)):
            size = sum(count * widths[index] for index, _, count in spans)
            yield offset, size, spans
            offset += size

    def work(space: Workspace, job: tuple[int, int, list[Span]]) -> int:
        offset, size, spans = job
        out, end = space.buffer("out", size), 0
        for index, start, count in spans:
            item, begin, end = items[index], end, end + count * widths[index]
            if isinstance(item, Converted):
                _convert(space, item, start, out[begin:end])
            else:
                space.read_into(out[begin:end], item, start)
        space.write_at(path, offset, out)
        return size

    path.write_bytes(b"")
    total = sum(sizes)
    run(placed(), work, lambda done: progress("Writing", done, total))


def _batches(counts: Iterable[int]) -> Iterator[list[Span]]:
    """Cut large items and join small ones, into batches of up to two chunks."""
    spans: list[Span] = []
    held = 0
    for index, count in enumerate(counts):
        for start in range(0, count, CHUNK):
            spans.append((index, start, min(CHUNK, count - start)))
            held += spans[-1][2]
            if held >= CHUNK:
                yield spans
                spans, held = [], 0
    if spans:
        yield spans


def _read(space: Workspace, tensor: Tensor, start: int, count: int) -> memoryview:
    assert tensor.format
    data = space.buffer("in", count * tensor.format.itemsize)
    space.read_into(data, tensor.data, start * tensor.format.itemsize)
    return data


def _convert(space: Workspace, piece: Converted, start: int, out: memoryview) -> None:
    tensor, target = piece.tensor, piece.target
    assert tensor.format
    data = _read(space, tensor, start, len(out) // target.itemsize)
    counts = convert_buffer(data, tensor.format, out, target, piece.mode, start)
    if counts.overflowed and piece.mode.overflow == "raise":
        raise RangeError(
            f"tensor {tensor.name!r} has values that overflow {target}; "
            "choose a wider type, or --overflow saturate or ieee"
        )
