"""The table of file formats, and which one a path holds."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from narrowcast.errors import InputError, MissingFileError
from narrowcast.formats import FormatModule
from narrowcast.numeric.formats import FORMATS
from narrowcast.options import Options
from narrowcast.storage.folders import list_files, onnx_names
from narrowcast.storage.parampair import existing_pair, pair_of
from narrowcast.storage.paths import exists, refuse_pointer
from narrowcast.storage.tensor import Tensor


class Handler(Struct, frozen=True):
    title: str
    load: Callable[[], FormatModule]
    suffixes: tuple[str, ...]
    options: frozenset[str] = frozenset()  # those it takes beyond what every format does

    @property
    def module(self) -> FormatModule:
        return self.load()


# Each format is imported on first use. mypy checks here that it fits the protocol.
def _onnx() -> FormatModule:
    from narrowcast.formats import onnx

    return onnx


def _tosa() -> FormatModule:
    from narrowcast.formats import tosa

    return tosa


def _pnnx() -> FormatModule:
    from narrowcast.formats import pnnx

    return pnnx


def _ncnn() -> FormatModule:
    from narrowcast.formats import ncnn

    return ncnn


def _checkpoints() -> FormatModule:
    from narrowcast.formats import checkpoints

    return checkpoints


def _folders() -> FormatModule:
    from narrowcast.api import folders

    return folders


RUN_OPTIONS = frozenset({"inputs", "tolerance", "tolerances", "measure", "output_kinds"})
GRAPH_OPTIONS = RUN_OPTIONS | {"io", "keep_op", "plan"}
ONNX_OPTIONS = GRAPH_OPTIONS | {"device", "provider", "libraries", "opset"}
ONNX = Handler("ONNX models", _onnx, (".onnx",), ONNX_OPTIONS)
FOLDER = Handler("folders of ONNX models", _folders, (), ONNX_OPTIONS | {"executor"})
TOSA = Handler("TOSA graphs", _tosa, (".tosa",), GRAPH_OPTIONS | {"accumulate"})
PNNX = Handler("pnnx models", _pnnx, (".pnnx.param", ".pnnx.bin"), frozenset({"io", "keep_op"}))
NCNN = Handler("ncnn models", _ncnn, (".ncnn.param", ".ncnn.bin"), frozenset({"keep_op"}))
TENSORS = Handler(
    "tensor files",
    _checkpoints,
    (".safetensors", ".npy", ".npz", ".pt", ".pth", ".ckpt"),
    RUN_OPTIONS | {"layout", "dtype", "shape", "executor", "safetensors", "scaled", "dequantize"},
)
TYPE_LABELS = {format.short_name for format in FORMATS if format.is_float}
HANDLERS = (ONNX, TOSA, PNNX, NCNN, TENSORS)


def handler_named(path: Path) -> Handler | None:
    """The format that a file's name promises."""
    return next((h for h in HANDLERS if path.name.lower().endswith(h.suffixes)), None)


def handler_of(path: Path) -> Handler:
    """The format of an existing source. A name that says nothing means a raw buffer."""
    if not exists(path):
        raise MissingFileError(f"{path}: no such file or folder; check the path")
    if path.is_dir():
        return FOLDER if onnx_names(list_files(path)) else TENSORS
    if not path.is_file():
        raise InputError(f"{path}: not a regular file; save it to one first")
    refuse_pointer(path)
    # A model without weights has an empty .bin.
    if not path.stat().st_size and path.suffix.lower() != ".bin":
        raise InputError(f"{path}: the file is empty; copy or download it again")
    return handler_named(path) or _handler_of_pair(path) or TENSORS


def _handler_of_pair(path: Path) -> Handler | None:
    """A plain `m.param` with `m.bin` may be either format. pnnx keeps its weights in a ZIP."""
    suffix = path.suffix.lower()
    if suffix != ".param" and not (suffix == ".bin" and pair_of(path).param.exists()):
        return None
    with existing_pair(path).bin.open("rb") as file:
        return PNNX if file.read(4) == b"PK\x03\x04" else NCNN


def tensors_of(source: Path | Mapping[Any, Any], options: Options) -> list[Tensor]:
    """The tensors of a file or folder in any format, or of a state dict."""
    if isinstance(source, Path):
        return handler_of(source).module.tensors(source, options)
    from narrowcast.formats.checkpoints import states

    return states.seen_through(source)


def default_destination(source: Path, handler: Handler, label: str) -> Path:
    """The source's name with `label` before its format's suffix."""
    if source.is_dir():
        folder = source if source.name not in ("", "..") else source.resolve()
        return folder.with_name(f"{folder.name}-{label}")
    known = (len(suffix) for suffix in handler.suffixes if source.name.lower().endswith(suffix))
    stem = len(source.name) - next(known, len(source.suffix))
    name, suffix = source.name[:stem], source.name[stem:]
    base, _, last = name.rpartition(".")
    if base and last.lower() != label and last.lower() in TYPE_LABELS:
        name = base  # loaders take model.fp16.bf16.safetensors for neither variant
    return source.with_name(f"{name}.{label}{suffix}")
