"""safetensors: the length of a JSON header, the header, and the tensors' bytes without gaps."""

from collections.abc import Buffer, Sequence
from itertools import pairwise, repeat
from pathlib import Path
from typing import Annotated, NoReturn

import msgspec
import numpy as np
from msgspec.json import Decoder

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


ENTRIES, ENTRY = Decoder(dict[str, msgspec.Raw]), Decoder(Entry)
METADATA_VALUES: Decoder[dict[str, str] | None] = Decoder(dict[str, str] | None)


class Header:
    """A file's entries in the order of their data, which is checked to have no gap or overlap."""

    def __init__(self, path: Path) -> None:
        self._path, size = path, path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(LENGTH_BYTES), "little")
            if length > MAX_HEADER_BYTES:
                self._refuse(f"not safetensors, or its header passes {MAX_HEADER_BYTES:,} bytes")
            if LENGTH_BYTES + length > size:
                self._refuse("cut short within its header")
            listed = self._decoded(ENTRIES, file.read(length))
        self._start, self._listing = LENGTH_BYTES + length, tuple(listed)
        self._metadata = self._decoded(METADATA_VALUES, listed.pop(METADATA, b"null"), METADATA)
        names = list(listed)
        entries = [self._decoded(ENTRY, text, name) for name, text in listed.items()]
        offsets, end = [entry.data_offsets for entry in entries], 0
        order = sorted(range(len(names)), key=offsets.__getitem__)
        self.names, self.entries = [names[i] for i in order], [entries[i] for i in order]
        for index in order:
            if (start := offsets[index][0]) != end:
                fault = "overlaps another" if start < end else "follows a gap"
                self._refuse(f"tensor {names[index]!r} {fault}")
            end = offsets[index][1]
        if (promised := self._start + end) != size:
            fault = "cut short" if promised > size else "too long"
            self._refuse(f"{fault}: the header promises {promised:,} bytes, not {size:,}")

    def tensor(self, index: int) -> Tensor:
        name, code, shape = self.names[index], self.entries[index].dtype, self.entries[index].shape
        if code not in TYPES:
            self._refuse(f"tensor {name!r} has the unknown type {code[:40]!r}")
        type_name, bits = TYPES[code]
        format, data = BY_NAME.get(type_name), self.extent(index, index + 1)
        tensor = Tensor(name, format, shape, data, "" if format else type_name)
        if tensor.count * bits != data.size * 8 or not (tensor.count or is_shape(shape)):
            self._refuse(f"tensor {name!r} has {data.size:,} bytes for {code} of shape {shape}")
        return tensor

    def extent(self, first: int, end: int) -> Extent:
        """The data of a run of tensors."""
        start, stop = self.entries[first].data_offsets[0], self.entries[end - 1].data_offsets[1]
        return Extent(self._path, self._start + start, stop - start)

    def contents(self, tensors: list[Tensor] | None = None) -> Contents:
        tensors = tensors or [*map(self.tensor, range(len(self.names)))]
        return Contents(self._path, SAFETENSORS, tensors, self._metadata, self._listing)

    def _decoded[T](self, decoder: Decoder[T], text: Buffer, key: str | None = None) -> T:
        try:
            return decoder.decode(text)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            if key is None:
                self._refuse("its header is not a JSON object")
            self._refuse(f"its entry {key!r} is malformed ({error})")

    def _refuse(self, cause: str) -> NoReturn:
        raise InputError(f"{self._path}: {cause}; download or save it again") from None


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


def _code(tensor: Tensor, piece: Piece, source: Path) -> str:
    code = CODES.get(written_type(tensor, piece))
    if code and tensor.name != METADATA:
        return code
    if tensor.type_name == npy.AMBIGUOUS:
        raise InputError(f"{source}: tensor {tensor.name!r} holds {npy.AMBIGUITY}")
    type_name = str(tensor.format or tensor.type_name[:40])
    what = "member" if type_name == FOREIGN else f"{type_name} tensor"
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
