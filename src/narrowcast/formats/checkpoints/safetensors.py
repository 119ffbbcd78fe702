"""safetensors: the length of a JSON header, the header, and the tensors' bytes without gaps."""

from collections.abc import Sequence
from itertools import chain, pairwise, repeat
from operator import attrgetter
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from narrowcast.errors import InputError
from narrowcast.formats.checkpoints import npy
from narrowcast.formats.checkpoints.contents import (
    FOREIGN,
    MAX_ELEMENTS,
    SAFETENSORS,
    Contents,
    is_shape,
    written_type,
)
from narrowcast.numeric.formats import BY_NAME, Format
from narrowcast.options import Options
from narrowcast.storage import stream
from narrowcast.storage.pieces import Piece, size_of
from narrowcast.storage.progress import Progress
from narrowcast.storage.tensor import MAX_RANK, Extent, Tensor

METADATA = "__metadata__"
LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # the format's own limit

TYPES = {  # the name of our format or of a type that passes through, and its bits
    "F64": ("float64", 64),
    "F32": ("float32", 32),
    "F16": ("float16", 16),
    "BF16": ("bfloat16", 16),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "F6_E2M3": ("float6_e2m3fn", 6),
    "F6_E3M2": ("float6_e3m2fn", 6),
    "F4": ("float4_e2m1fn", 4),
    "C64": ("complex64", 64),
    "BOOL": ("bool", 8),
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
}
CODES: dict[Format | str, str] = {
    BY_NAME.get(name, name): code for code, (name, _) in TYPES.items()
}


Size = Annotated[int, msgspec.Meta(ge=0, le=MAX_ELEMENTS)]


class Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: Annotated[tuple[Size, ...], msgspec.Meta(max_length=MAX_RANK)]
    data_offsets: tuple[Size, Size]


ENTRY = msgspec.json.Decoder(Entry)
METADATA_VALUES: msgspec.json.Decoder[dict[str, str] | None] = msgspec.json.Decoder(
    dict[str, str] | None
)
MALFORMED = (msgspec.DecodeError, UnicodeError, RecursionError)


class Header:
    """A file's entries in the order of their data, which is checked to have no gap or overlap."""

    def __init__(self, path: Path) -> None:
        listed, self._start = _listed(path)
        self._path, self._listing = path, tuple(listed)
        self._metadata = _metadata(path, listed.pop(METADATA, b"null"))
        self.names, self.entries = list(listed), _entries(path, listed)
        pairs = chain.from_iterable(map(attrgetter("data_offsets"), self.entries))
        starts, ends = np.fromiter(pairs, np.int64).reshape(-1, 2).T
        if (np.diff(order := np.lexsort((ends, starts))) != 1).any():
            self.names = [self.names[i] for i in order.tolist()]
            self.entries = [self.entries[i] for i in order.tolist()]
        self.edges = np.append(0, ends[order])  # where each tensor starts, and the last one ends
        for index in np.flatnonzero(starts[order] != self.edges[:-1])[:1]:
            fault = (
                "overlaps another" if starts[order[index]] < self.edges[index] else "follows a gap"
            )
            raise _damaged(path, f"tensor {self.names[index]!r} {fault}")
        if (promised := self._start + int(self.edges[-1])) != (size := path.stat().st_size):
            fault = "cut short" if promised > size else "too long"
            raise _damaged(path, f"{fault}: the header promises {promised:,} bytes, not {size:,}")

    def tensor(self, index: int) -> Tensor:
        return _tensor(self._path, self._start, self.names[index], self.entries[index])

    def extent(self, first: int, end: int) -> Extent:
        """The data of a run of tensors."""
        start, stop = int(self.edges[first]), int(self.edges[end])
        return Extent(self._path, self._start + start, stop - start)

    def contents(self, tensors: list[Tensor] | None = None) -> Contents:
        tensors = tensors or [*map(self.tensor, range(len(self.names)))]
        return Contents(self._path, SAFETENSORS, tensors, self._metadata, self._listing)


def read(path: Path, options: Options, scratch: Path | None = None) -> Contents:
    return Header(path).contents()


def write(path: Path, contents: Contents, pieces: Sequence[Piece], progress: Progress) -> None:
    tensors = contents.tensors
    codes = [_code(t, piece, contents.path) for t, piece in zip(tensors, pieces, strict=True)]
    sizes, widths = [*map(size_of, pieces)], [TYPES[code][1] // 8 or 1 for code in codes]
    order = _aligned_order(sizes, widths)
    # Listing the names first keeps their order. Of those values, only the metadata's remains.
    listing = contents.listing or [METADATA] * bool(contents.metadata)
    header: dict[str, object] = dict.fromkeys(listing, contents.metadata)
    end = 0
    for index in order:
        start, end, name = end, end + sizes[index], tensors[index].name
        if bundle := contents.bundles.get(name):
            edges = [start, *(start + np.cumsum(bundle.counts) * widths[index]).tolist()]
            entries = map(Entry, repeat(codes[index]), bundle.shapes, pairwise(edges))
            header.update(zip(bundle.names, entries, strict=True))
        else:
            header[name] = Entry(codes[index], tensors[index].shape, (start, end))
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % LENGTH_BYTES)
    if len(text) > MAX_HEADER_BYTES:
        raise InputError(f"{contents.path}: too many tensors for one .safetensors file; write .npz")
    front = len(text).to_bytes(LENGTH_BYTES, "little") + text
    stream.write(path, [front, *(pieces[index] for index in order)], progress)


def _listed(path: Path) -> tuple[dict[str, msgspec.Raw], int]:
    """The header's entries, each still as text, and where the data starts."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(LENGTH_BYTES), "little")
        if length > MAX_HEADER_BYTES:
            raise _damaged(
                path, f"not safetensors, or its header passes {MAX_HEADER_BYTES:,} bytes"
            )
        if LENGTH_BYTES + length > path.stat().st_size:
            raise _damaged(path, "cut short within its header")
        text = file.read(length)
    try:
        return msgspec.json.decode(text, type=dict[str, msgspec.Raw]), LENGTH_BYTES + length
    except MALFORMED:
        raise _damaged(path, "its header is not a JSON object") from None


def _metadata(path: Path, text: msgspec.Raw | bytes) -> dict[str, str] | None:
    try:
        return METADATA_VALUES.decode(text)
    except MALFORMED:
        raise _damaged(path, "its metadata is not a map from text to text") from None


def _entries(path: Path, listed: dict[str, msgspec.Raw]) -> list[Entry]:
    entries: list[Entry] = []
    try:
        entries += map(ENTRY.decode, listed.values())
    except MALFORMED as error:
        name = list(listed)[len(entries)]
        raise _damaged(path, f"tensor {name!r} is malformed ({error})") from None
    return entries


def _tensor(path: Path, start: int, name: str, entry: Entry) -> Tensor:
    code, shape, (first, last) = entry.dtype, entry.shape, entry.data_offsets
    if code not in TYPES:
        raise _damaged(path, f"tensor {name!r} has the unknown type {code[:40]!r}")
    type_name, bits = TYPES[code]
    format, data = BY_NAME.get(type_name), Extent(path, start + first, last - first)
    tensor = Tensor(name, format, shape, data, "" if format else type_name)
    if tensor.count * bits != data.size * 8 or not (tensor.count or is_shape(shape)):
        raise _damaged(path, f"tensor {name!r} has {data.size:,} bytes for {code} of shape {shape}")
    return tensor


def _code(tensor: Tensor, piece: Piece, source: Path) -> str:
    code = CODES.get(written_type(tensor, piece))
    if code and tensor.name != METADATA:
        return code
    if tensor.type_name == npy.AMBIGUOUS:
        raise InputError(f"{source}: tensor {tensor.name!r} holds {npy.AMBIGUITY}")
    what = (
        "member"
        if tensor.type_name == FOREIGN
        else f"{tensor.format or tensor.type_name[:40]} tensor"
    )
    other = ".npz" if source.suffix.lower() in (".npy", ".npz") else "the source's format"
    raise InputError(f"{source}: safetensors cannot hold the {what} {tensor.name!r}; write {other}")


def _aligned_order(sizes: Sequence[int], widths: Sequence[int]) -> Sequence[int]:
    """The order as it is, or the widest types first if a tensor would start within an element.

    Readers map tensors in place, and the format allows no padding.
    """
    offset = 0
    for size, width in zip(sizes, widths, strict=True):
        if size and offset % width:
            return sorted(range(len(sizes)), key=lambda index: -widths[index])
        offset += size
    return range(len(sizes))


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path}: {cause}; download or save it again")
