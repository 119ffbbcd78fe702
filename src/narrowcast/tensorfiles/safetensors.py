"""safetensors: the length of a JSON header, the header, and the tensors' bytes without gaps."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from narrowcast.errors import InputError
from narrowcast.numeric.fit import Fit
from narrowcast.numeric.formats import BY_NAME, Format
from narrowcast.options import Options
from narrowcast.storage import stream
from narrowcast.storage.pieces import Piece, size_of
from narrowcast.storage.progress import Progress
from narrowcast.storage.tensor import Extent, Tensor
from narrowcast.tensorfiles import npy
from narrowcast.tensorfiles.contents import FOREIGN, Contents, is_shape, written_type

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


def read(path: Path, options: Options, scratch: Path | None = None) -> Contents:
    header, start = _header(path)
    placed = [
        _tensor(path, start, name, entry) for name, entry in header.items() if name != METADATA
    ]
    placed.sort(key=lambda item: item[:2])
    end, size = start, path.stat().st_size
    for first, last, tensor in placed:
        if first != end:
            fault = "overlaps another" if first < end else "follows a gap in the data"
            raise _damaged(path, f"tensor {tensor.name!r} {fault}")
        end = last
    if end != size:
        fault = "cut short" if end > size else "too long"
        raise _damaged(
            path, f"{fault}: the header promises {end:,} bytes and the file has {size:,}"
        )
    order = dict.fromkeys(header) | ({METADATA: header[METADATA]} if METADATA in header else {})
    return Contents(path, [tensor for _, _, tensor in placed], order)


def write(
    path: Path, contents: Contents, pieces: Sequence[Piece], progress: Progress
) -> dict[str, Fit]:
    codes = [
        _code(t, piece, contents.path) for t, piece in zip(contents.tensors, pieces, strict=True)
    ]
    sizes = [size_of(piece) for piece in pieces]
    order = _aligned_order(sizes, [max(TYPES[code][1] // 8, 1) for code in codes])
    header, end = dict(contents.header or {}), 0
    for index in order:
        tensor, start, end = contents.tensors[index], end, end + sizes[index]
        header[tensor.name] = {
            "dtype": codes[index],
            "shape": tensor.shape,
            "data_offsets": (start, end),
        }
    text = json.dumps(
        header, separators=(",", ":"), ensure_ascii=False, check_circular=False
    ).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    if len(text) > MAX_HEADER_BYTES:
        raise InputError(f"{contents.path}: too many tensors for one .safetensors file; write .npz")
    front = len(text).to_bytes(LENGTH_BYTES, "little") + text
    return stream.write(path, [front, *(pieces[index] for index in order)], progress)


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """The header, and where the data starts."""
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
        header = json.loads(text.decode())
        metadata = {} if header.get(METADATA) is None else header[METADATA]
        "".join([*header, *metadata, *metadata.values()]).encode()  # all must be proper text
    except (ValueError, RecursionError, AttributeError, TypeError):
        raise _damaged(path, "its header is not JSON of names, tensors and text metadata") from None
    return header, LENGTH_BYTES + length


def _tensor(path: Path, start: int, name: str, entry: Any) -> tuple[int, int, Tensor]:
    try:
        code, shape, (first, last) = entry["dtype"], entry["shape"], entry["data_offsets"]
        known = TYPES.get(code)
    except (TypeError, KeyError, ValueError):
        raise _damaged(path, f"tensor {name!r} lacks a type, a shape or offsets") from None
    if known is None:
        raise _damaged(path, f"tensor {name!r} has the unknown type {str(code)[:40]!r}")
    if not (is_shape(shape) and type(first) is type(last) is int and 0 <= first <= last < 2**64):
        raise _damaged(path, f"tensor {name!r} has an impossible shape or offsets")
    type_name, bits = known
    if math.prod(shape) * bits != (last - first) * 8:
        raise _damaged(
            path, f"tensor {name!r} has {last - first:,} bytes for {code} of shape {shape}"
        )
    row, data = BY_NAME.get(type_name), Extent(path, start + first, last - first)
    return (
        start + first,
        start + last,
        Tensor(name, row, tuple(shape), data, "" if row else type_name),
    )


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
    raise InputError(f"{source}: safetensors cannot hold the {what} {tensor.name!r}; write .npz")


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
