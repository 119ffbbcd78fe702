"""NumPy's `.npy`. Its own reader rejects what ml_dtypes saves, and loads the data as well."""

import ast
import re
import warnings
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from msgspec.structs import replace

from narrowcast.errors import InputError
from narrowcast.formats.checkpoints.contents import (
    FOREIGN,
    NPY,
    Contents,
    is_shape,
    only_tensor,
    written_type,
)
from narrowcast.numeric.formats import BFLOAT16, BY_NAME, Format
from narrowcast.options import Options
from narrowcast.storage import stream
from narrowcast.storage.pieces import Piece
from narrowcast.storage.progress import Progress
from narrowcast.storage.tensor import NUMPY_TYPES, Extent, Tensor

MAGIC = b"\x93NUMPY"
VERSIONS = {1: (2, "latin-1"), 2: (4, "latin-1"), 3: (4, "utf-8")}  # bytes of the length, encoding
MAX_HEADER_BYTES = 0xFFFF  # all that version 1.0 can hold; NumPy itself stops at 10,000
ALIGNMENT = 64
PYTHON_2_LONG = re.compile(r"(?<=\d)L(?=\s*[,)])")

# ml_dtypes saves its types as voids, with one exception that NumPy cannot load.
VOIDS = {"V2": BFLOAT16, "f1": BY_NAME["float8_e5m2"]}
AMBIGUOUS = "void8"  # any of the 8-bit floats
AMBIGUITY = "1-byte void values, which could be any 8-bit float; name the type with --dtype"


def read(path: Path, options: Options, scratch: Path | None = None) -> Contents:
    with path.open("rb") as file:
        whole = Extent(path, 0, path.stat().st_size)
        tensor = read_tensor(file, whole, path.stem, options.tensors.dtype, str(path))
    if tensor.type_name == FOREIGN:
        raise InputError(f"{path}: holds pickled objects, which are never loaded; save numbers")
    if tensor.type_name == AMBIGUOUS:
        raise InputError(f"{path}: holds {AMBIGUITY}")
    return Contents(path, NPY, [tensor])


def read_tensor(
    file: BinaryIO, whole: Extent, name: str, void: Format | None, where: str
) -> Tensor:
    """The array saved in `whole`. One of objects comes back as FOREIGN bytes, header and all."""
    try:
        start, text = _header_text(file, whole)
        blank, itemsize = _parse(text, void)
    except ValueError as error:
        raise InputError(f"{where}: {error}; copy or save it again") from None
    if blank.type_name == FOREIGN:
        return Tensor(name, None, (whole.size,), whole, FOREIGN)
    size, held = blank.count * itemsize, whole.size - start
    if size > held:
        raise InputError(
            f"{where}: cut short: the header promises {size:,} bytes and {held:,} follow; "
            "copy or save it again"
        )
    data = replace(whole, offset=whole.offset + start, size=size)
    if size < held and file.seek(data.offset + size) and file.read(len(MAGIC)) == MAGIC:
        raise InputError(f"{where}: holds several arrays in a row; save them as one .npz")
    tensor = replace(blank, name=name, data=data)
    return tensor.transposed(range(len(tensor.shape))) if tensor.order else tensor


def write(path: Path, contents: Contents, pieces: Sequence[Piece], progress: Progress) -> None:
    tensor = only_tensor(contents, "a .npy file")
    stream.write(path, [header(tensor, pieces[0], contents.path), *pieces], progress)


def header(tensor: Tensor, piece: Piece, source: Path) -> bytes:
    if text := _header(written_type(tensor, piece), tensor.shape):
        return text
    raise InputError(
        f"{source}: NumPy's files cannot hold the type of tensor {tensor.name!r}, "
        f"{tensor.type_name[:40]}; keep the source's file format"
    )


@lru_cache(maxsize=256)
def _header(type: Format | str, shape: tuple[int, ...]) -> bytes | None:
    """Version 1.0, with NumPy's order and spacing: readers in C++ accept nothing else."""
    text = f"{{'descr': {(descr := descr_of(type))!a}, 'fortran_order': False, 'shape': {shape}, }}"
    text += " " * (-(len(MAGIC) + 5 + len(text)) % ALIGNMENT) + "\n"
    if descr is None or len(text) > MAX_HEADER_BYTES:
        return None
    return MAGIC + b"\x01\x00" + len(text).to_bytes(2, "little") + text.encode()


def descr_of(kind: Format | str) -> Any:
    """How a header spells a format or a type name, or None if it cannot."""
    if isinstance(kind, Format):
        return np.dtype(kind.name).str if hasattr(np, kind.name) else f"<V{kind.itemsize}"
    if kind in NUMPY_TYPES:
        return np.dtype(kind).str
    if kind == AMBIGUOUS:
        return "<V1"
    return ast.literal_eval(kind) if kind[0] in "'\"[" else None


def type_of(dtype: np.dtype[Any]) -> tuple[Format | None, str]:
    """A Tensor's format and type name. Types that only pass through are named by their descr."""
    if dtype.name in BY_NAME:
        return BY_NAME[dtype.name], ""
    if dtype.hasobject:
        return None, FOREIGN
    if dtype.name in NUMPY_TYPES and dtype.isnative:
        return None, dtype.name
    return None, AMBIGUOUS if dtype == "V1" else repr(np.lib.format.dtype_to_descr(dtype))


def _header_text(file: BinaryIO, whole: Extent) -> tuple[int, str]:
    """Where the data starts, and the text before it."""
    file.seek(whole.offset)
    if file.read(len(MAGIC)) != MAGIC:
        raise ValueError("not a .npy file")
    if (major := int.from_bytes(file.read(2), "little")) not in VERSIONS:
        raise ValueError("not of .npy version 1.0, 2.0 or 3.0")
    width, encoding = VERSIONS[major]
    length = int.from_bytes(file.read(width), "little")
    if (start := len(MAGIC) + 2 + width + length) > whole.size:
        raise ValueError("cut short within its header")
    if length > MAX_HEADER_BYTES:
        raise ValueError(f"its header is past the limit of {MAX_HEADER_BYTES:,} bytes")
    return start, file.read(length).decode(encoding)


@lru_cache(maxsize=256)  # the members of an archive share few headers
def _parse(text: str, void: Format | None) -> tuple[Tensor, int]:
    """A tensor without name and data, and the size of its elements."""
    try:
        with warnings.catch_warnings(action="ignore"):
            fields = ast.literal_eval(PYTHON_2_LONG.sub("", text).strip("\0 \t\r\n"))
            descr, fortran, shape = fields["descr"], fields["fortran_order"], fields["shape"]
            code = descr.lstrip("<>|=") if isinstance(descr, str) else ""
            dtype = np.dtype("V1") if code == "f1" else np.lib.format.descr_to_dtype(descr)
    except ValueError, TypeError, LookupError, SyntaxError, RecursionError, MemoryError:
        raise ValueError("its header is malformed, or names an unknown type") from None
    if not is_shape(shape) or not isinstance(fortran, bool) or dtype.subdtype:
        raise ValueError("its header states an impossible shape or order")
    known, type_name = type_of(dtype)
    if code == f"V{dtype.itemsize}" and void and void.itemsize == dtype.itemsize:
        known = void
    known = known or VOIDS.get(code)
    big_endian = bool(known) and str(descr).startswith(">")
    order = tuple(reversed(range(len(shape)))) if fortran else ()
    blank = Tensor("", known, tuple(shape), b"", "" if known else type_name, big_endian, order)
    return blank, dtype.itemsize
