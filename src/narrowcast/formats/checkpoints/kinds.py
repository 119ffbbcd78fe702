"""The kinds of tensor file. Each but the raw buffer has a module with `read` and `write`."""

import math
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path, PurePath
from typing import cast

from narrowcast.errors import InputError, UsageError
from narrowcast.formats.checkpoints.contents import (
    NPY,
    NPZ,
    PYTORCH,
    RAW,
    SAFETENSORS,
    Contents,
    is_shape,
    only_tensor,
)
from narrowcast.options import Options, TensorOptions
from narrowcast.storage import stream
from narrowcast.storage.paths import refuse_pointer
from narrowcast.storage.pieces import Piece
from narrowcast.storage.progress import Progress
from narrowcast.storage.tensor import Extent, Tensor

BY_SUFFIX = {
    ".safetensors": SAFETENSORS,
    ".pt": PYTORCH,
    ".pth": PYTORCH,
    ".ckpt": PYTORCH,
    ".npy": NPY,
    ".npz": NPZ,
    ".bin": RAW,  # or PyTorch's
    ".raw": RAW,
}

ZIP = b"PK\x03\x04"
OLD_PYTORCH = (
    "a pickle, or PyTorch's format from before 1.6; if you trust the file, open it with "
    "torch.load and write its state dict with torch.save"
)
SIGNATURES = (  # offset, bytes, kinds, and what to tell a user who named the file otherwise
    (0, b"\x93NUMPY", (NPY,), "a .npy file; rename it"),
    (0, ZIP, (NPZ, PYTORCH), "a ZIP archive; name it .npz if it is NumPy's, or .pt if PyTorch's"),
    (8, b'{"', (SAFETENSORS,), "a .safetensors file; rename it"),
    *((0, bytes([0x80, protocol]), (), OLD_PYTORCH) for protocol in (2, 3, 4, 5)),
    (0, b"GGUF", (), "a GGUF file, which is not supported; convert the checkpoint it came from"),
    (0, b"<!DOCTYPE", (), "a web page; download the file itself"),
)


def kind_of(source: Path) -> str:
    """The kind of an existing file. PyTorch's go by many names, such as `.bin` and `.pth.tar`."""
    if (kind := BY_SUFFIX.get(source.suffix.lower(), RAW)) != RAW:
        return kind
    with source.open("rb") as file:
        return PYTORCH if file.read(len(ZIP)) == ZIP else RAW


def kind_for(destination: PurePath, default: str = "") -> str:
    """The kind that a name asks for. `default` is the source's."""
    name = destination.name.lower()
    if name.endswith(".bin") and (default == PYTORCH or "pytorch_model" in name):
        return PYTORCH
    return BY_SUFFIX.get(destination.suffix.lower(), default)


def kind_named(destination: Path) -> str:
    """For a destination without a source file, whose kind it could keep."""
    if not (kind := kind_for(destination)):
        raise UsageError(f"{destination}: the name must end in one of {', '.join(BY_SUFFIX)}")
    return kind


def read(
    path: Path, options: Options, scratch: Path | None = None, *, bundle: bool = False
) -> Contents:
    """Read a file's header.

    A conversion gives a folder as `scratch`. A compressed archive is then unpacked there.
    `bundle` says that safetensors will be written.
    """
    refuse_pointer(path)
    kind = kind_of(path)
    if path.name.lower().endswith(".index.json"):
        raise InputError(f"{path}: the index of a sharded checkpoint; give its folder")
    try:
        if kind == RAW:
            return _read_raw(path, options.tensors)
        if kind == SAFETENSORS and bundle:
            from narrowcast.formats.checkpoints import bundles

            return bundles.read(path, options)
        return cast(Contents, import_module(f"{__package__}.{kind}").read(path, options, scratch))
    except InputError:
        if kind != RAW or options.tensors.dtype is None:
            _refuse_mislabelled(path, kind)
        raise


def write(
    kind: str, path: Path, contents: Contents, pieces: Sequence[Piece], progress: Progress
) -> None:
    """Write a file with one piece for each tensor."""
    if kind == RAW:
        only_tensor(contents, "a raw buffer")
        stream.write(path, pieces, progress)
    else:
        import_module(f"{__package__}.{kind}").write(path, contents, pieces, progress)


def refuse_needless(path: Path, tensors: list[Tensor], options: Options) -> None:
    """A type or shape given for a file that states its own is a misunderstanding."""
    if options.tensors.shape is not None and not (path.is_file() and kind_of(path) == RAW):
        raise UsageError(f"{path}: states its own shapes; --shape is for raw buffers")
    if options.tensors.dtype and options.tensors.dtype not in (tensor.format for tensor in tensors):
        raise UsageError(
            f"{path}: states its own types; --dtype is for raw and void data, and --to converts"
        )


def _read_raw(path: Path, options: TensorOptions) -> Contents:
    """Little-endian values, whose type and shape the user gives."""
    if options.dtype is None:
        raise InputError(f"{path}: not a known format; if it is a raw buffer, give its --dtype")
    asked = (-1,) if options.shape is None else tuple(map(int, options.shape))
    given = [size for size in asked if size != -1]
    if not is_shape(given) or len(asked) - len(given) > 1:
        raise UsageError(f"--shape {asked} is no shape; give sizes, and at most one -1")
    size = path.stat().st_size
    rest = size // options.dtype.itemsize // max(math.prod(given), 1)
    shape = tuple(rest if length == -1 else length for length in asked)
    tensor = Tensor(path.stem, options.dtype, shape, Extent(path, 0, size))
    if tensor.nbytes != size:
        raise InputError(
            f"{path}: holds {size:,} bytes, but {options.dtype} of shape {shape} takes "
            f"{tensor.nbytes:,}; check --dtype and --shape"
        )
    return Contents(path, RAW, [tensor])


def _refuse_mislabelled(path: Path, named: str) -> None:
    with path.open("rb") as file:
        start = file.read(16)
    if not start:
        raise InputError(f"{path}: the file is empty; copy or download it again") from None
    for offset, signature, kinds, advice in SIGNATURES:
        if start.startswith(signature, offset):
            if named in kinds:
                return
            raise InputError(f"{path}: this looks like {advice}") from None
