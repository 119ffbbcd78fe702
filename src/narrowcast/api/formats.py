"""The table of file formats, and which one a path holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

from narrowcast.errors import FileError, InputError, MissingFileError, NarrowcastError
from narrowcast.options import Options
from narrowcast.results import Report
from narrowcast.storage.tensor import Tensor

LFS_POINTER = b"version https://git-lfs"


class FormatModule(Protocol):
    def convert(self, source: Path, destination: Path, options: Options) -> Report: ...
    def tensors(self, source: Path, options: Options) -> list[Tensor]: ...
    def files(self, source: Path) -> list[Path]: ...


@dataclass(frozen=True)
class Handler:
    title: str
    package: str
    suffixes: tuple[str, ...]
    options: frozenset[str] = frozenset()  # those it takes beyond what every format does

    @property
    def module(self) -> FormatModule:
        return cast(FormatModule, import_module(f"narrowcast.{self.package}"))


GRAPH_OPTIONS = frozenset({"inputs", "tolerance", "io", "keep_op", "plan"})
ONNX = Handler("ONNX models", "onnx", (".onnx",), GRAPH_OPTIONS | {"provider"})
TOSA = Handler("TOSA graphs", "tosa", (".tosa",), GRAPH_OPTIONS | {"accumulate"})
PNNX = Handler("pnnx models", "pnnx", (".pnnx.param", ".pnnx.bin"), frozenset({"io", "keep_op"}))
NCNN = Handler(
    "ncnn models", "ncnn", (".ncnn.param", ".ncnn.bin", ".param"), frozenset({"keep_op"})
)
TENSORS = Handler(
    "tensor files",
    "tensorfiles",
    (".safetensors", ".npy", ".npz"),
    frozenset({"layout", "dtype", "shape", "executor"}),
)
HANDLERS = (ONNX, TOSA, PNNX, NCNN, TENSORS)
PICKLES = (".pt", ".pth", ".ckpt", ".pkl")


def handler_named(path: Path) -> Handler | None:
    """The format that a file's name promises."""
    return next((h for h in HANDLERS if path.name.lower().endswith(h.suffixes)), None)


def handler_of(path: Path) -> Handler:
    """The format of an existing source. A name that says nothing means a raw buffer."""
    if not path.exists():
        raise MissingFileError(f"{path}: no such file or folder")
    if path.is_dir():
        return TENSORS
    if not path.is_file():
        raise InputError(f"{path}: not a regular file; save it to one first")
    with path.open("rb") as file:
        start = file.read(len(LFS_POINTER))
    if start == LFS_POINTER:
        raise InputError(f"{path}: a Git LFS pointer, not the data; run `git lfs pull`")
    if path.suffix.lower() in PICKLES:
        raise InputError(f"{path}: a pickle, which is never loaded; save it as safetensors")
    paired = path.suffix.lower() == ".bin" and path.with_suffix(".param").exists()
    handler = handler_named(path) or (NCNN if paired else TENSORS)
    if not start and path.suffix.lower() != ".bin":  # a model without weights has an empty .bin
        raise InputError(f"{path}: the file is empty")
    return handler


def default_destination(source: Path, handler: Handler, label: str) -> Path:
    """The source's name with `label` before its format's suffix."""
    if source.is_dir():
        folder = source if source.name not in ("", "..") else source.resolve()
        return folder.with_name(f"{folder.name}-{label}")
    known = (len(suffix) for suffix in handler.suffixes if source.name.lower().endswith(suffix))
    stem = len(source.name) - next(known, len(source.suffix))
    return source.with_name(f"{source.name[:stem]}.{label}{source.name[stem:]}")


@contextmanager
def file_errors(subject: object) -> Iterator[None]:
    """Turn the operating system's errors into ours."""
    try:
        yield
    except NarrowcastError:
        raise
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        failure = kind(f"{error.filename or subject}: {error.strerror or error}")
        failure.errno = error.errno
        raise failure from error
