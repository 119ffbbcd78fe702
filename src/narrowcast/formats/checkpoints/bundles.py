"""Treating runs of small, ordinary tensors as one, where a safetensors file has thousands.

For such a file, the objects that stand for each tensor cost more than its values do. So the values
are screened in arrays first, and only the tensors that might be pinned are planned one by one.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from narrowcast.formats.checkpoints import roles
from narrowcast.formats.checkpoints.contents import Bundle, Contents
from narrowcast.formats.checkpoints.safetensors import CODES, Header
from narrowcast.numeric.formats import FLOAT32, FLOAT64, Format
from narrowcast.numeric.stats import measure_table
from narrowcast.options import Options, Overrides
from narrowcast.planning.representability import ALLOWED_ROUNDOFFS, NEAREST
from narrowcast.storage.parts import SMALL
from narrowcast.storage.tensor import Array, Tensor
from narrowcast.storage.workers import Workspace, run

FEWEST_TENSORS = 1000
READ_AT_ONCE = 1 << 21  # bytes


def read(path: Path, options: Options) -> Contents:
    """The file's contents, with one flat tensor for each bundle."""
    header, policy = Header(path), options.policy
    names, entries = header.names, header.entries
    special = policy.scaled or policy.dequantize or options.tensors.layout
    alike = not special and policy.rounding in NEAREST and policy.overrides == Overrides()
    if len(names) < FEWEST_TENSORS or not alike:
        return header.contents()
    shapes = [entry.shape for entry in entries]
    elements = {shape: min(math.prod(shape), SMALL) for shape in set(shapes)}
    counts = np.array([elements[shape] for shape in shapes])
    edges = np.array([0, *(entry.data_offsets[1] for entry in entries)])
    codes, sizes = np.array([entry.dtype for entry in entries], "U4"), np.diff(edges)
    errors, widths = np.full(len(names), np.nan), np.zeros(len(names), int)
    for source in (FLOAT32, FLOAT64):
        if (target := options.policy.target_of(source)) and target.bits == 16:
            small = (codes == CODES[source]) & (sizes < SMALL) & (counts * source.itemsize == sizes)
            errors[small] = _screened(header, edges, small, source, target)[small]
            widths[small] = source.itemsize
    errors[roles.suspects(names)] = np.nan
    widths[np.isnan(errors)] = 0
    tensors, bundles = list[Tensor](), {}
    for first, end in _runs(widths):
        if not widths[first]:
            tensors += map(header.tensor, range(first, end))
            continue
        source = FLOAT32 if widths[first] == FLOAT32.itemsize else FLOAT64
        data = header.extent(first, end)
        tensors.append(Tensor(names[first], source, (data.size // source.itemsize,), data))
        part = slice(first, end)
        bundles[names[first]] = Bundle(names[part], shapes[part], counts[part], errors[part])
    if roles.codes(tensors):  # the scales beside them are found by name
        return header.contents()
    return replace(header.contents(tensors), bundles=bundles)


def _screened(header: Header, edges: Array, chosen: Array, source: Format, target: Format) -> Array:
    """The relative error of each chosen tensor, or NaN if a rule might pin it."""
    errors = np.full(len(chosen), np.nan)

    def screen(space: Workspace, span: tuple[int, int]) -> int:
        first, end = span
        place = header.extent(first, end)
        space.read_into(data := space.buffer("in", place.size), place, 0)
        counts = np.diff(edges[first : end + 1]) // source.itemsize
        stats = measure_table(data, counts.tolist(), source, target)
        with np.errstate(all="ignore"):
            error = np.sqrt(stats["squared_error"] / stats["squared_norm"])
        fine = (stats["lowest"] < 0) & (stats["highest"] > 0) & (stats["overflowed"] == 0)
        fine &= error <= ALLOWED_ROUNDOFFS * target.roundoff
        errors[first:end] = np.where(fine, error, np.nan)
        return 0

    spans = _runs(chosen * (1 + edges[:-1] // READ_AT_ONCE))
    run((span for span in spans if chosen[span[0]]), screen)
    return errors


def _runs(values: Array) -> Iterator[tuple[int, int]]:
    """Where each run of equal values starts and ends."""
    return pairwise([0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)])
