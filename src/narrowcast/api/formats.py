"""The table of file formats, and which one a path holds."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, cast

from msgspec import Struct

from narrowcast.errors import InputError, MissingFileError
from narrowcast.formats import FormatModule
from narrowcast.numeric.formats import BY_NAME
from narrowcast.options import Options
from narrowcast.storage.folders import list_folder
from narrowcast.storage.parampair import existing_pair, pair_of
from narrowcast.storage.paths import exists, hub_repository, refuse_pointer
from narrowcast.storage.tensor import Tensor

if TYPE_CHECKING:  # for mypy to check that each fits the protocol
    from narrowcast.api import folders
    from narrowcast.formats import checkpoints, ncnn, onnx, pnnx, tosa

    _: list[FormatModule] = [onnx, tosa, pnnx, ncnn, checkpoints, folders]


class Handler(Struct, frozen=True):
    title: str
    package: str  # below narrowcast; imported on first use
    suffixes: tuple[str, ...]
    options: frozenset[str] = frozenset()  # those it takes beyond what every format does

    def is_named(self, path: PurePath) -> bool:
        return path.name.lower().endswith(self.suffixes)

    @property
    def module(self) -> FormatModule:
        return cast(FormatModule, import_module(f"narrowcast.{self.package}"))


RUN_OPTIONS = frozenset({"inputs", "tolerance", "tolerances", "measure", "output_kinds"})
GRAPH_OPTIONS = RUN_OPTIONS | {"io", "keep_op", "plan", "input_kinds", "input_shapes"}
ONNX_OPTIONS = GRAPH_OPTIONS | {"device", "provider", "libraries", "opset"}
ONNX = Handler("ONNX models", "formats.onnx", (".onnx",), ONNX_OPTIONS)
FOLDER = Handler(
    "folders of ONNX models", "api.folders", (), ONNX_OPTIONS | {"executor", "variant"}
)
TOSA = Handler("TOSA graphs", "formats.tosa", (".tosa",), GRAPH_OPTIONS | {"accumulate"})
PNNX = Handler(
    "pnnx models", "formats.pnnx", (".pnnx.param", ".pnnx.bin"), frozenset({"io", "keep_op"})
)
NCNN = Handler("ncnn models", "formats.ncnn", (".ncnn.param", ".ncnn.bin"), frozenset({"keep_op"}))
TENSORS = Handler(
    "tensor files",
    "formats.checkpoints",
    (".safetensors", ".npy", ".npz", ".pt", ".pth", ".ckpt"),
    RUN_OPTIONS | {"layout", "dtype", "shape", "executor", "safetensors", "scaled", "dequantize"},
)
HANDLERS = (ONNX, TOSA, PNNX, NCNN, TENSORS)


def handler_named(path: Path) -> Handler | None:
    """The format that a file's name promises."""
    return next((handler for handler in HANDLERS if handler.is_named(path)), None)


def handler_of(path: Path) -> Handler:
    """The format of an existing source. A name that says nothing means a raw buffer."""
    if not exists(path):
        raise MissingFileError(f"{path}: no such file or folder; check the path")
    if path.is_dir():
        return FOLDER if any(map(ONNX.is_named, list_folder(path).files)) else TENSORS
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


def tensors_of(
    source: Path | Mapping[Any, Any], handler: Handler, options: Options
) -> list[Tensor]:
    """The tensors of a file or folder in any format, or of a state dict."""
    if isinstance(source, Path):
        return handler.module.tensors(source, options)
    from narrowcast.formats.checkpoints import states

    return states.seen_through(source)


def default_destination(source: Path, handler: Handler, label: str) -> Path:
    """The source's name with `label` before its format's suffix.

    That is beside the source, unless it lies in the hub's cache, where pruning would delete it.
    """
    source = source if source.name not in ("", "..") else source.resolve()
    home = source.parent.resolve()
    repository = hub_repository(home)
    if source.is_dir():
        name = source.name
        if repository:  # snapshots/COMMIT[/.cache/VIEW]/PATH
            inner = (home / name).relative_to(repository).parts[2:]
            inner = inner[2:] if inner[:1] == (".cache",) else inner
            name = "-".join([repository.name.rpartition("--")[2], *inner])
        name = f"{name}-{label}"
    else:
        known = (len(suffix) for suffix in handler.suffixes if source.name.lower().endswith(suffix))
        end = len(source.name) - next(known, len(source.suffix))
        stem, suffix = source.name[:end], source.name[end:]
        base, _, last = stem.rpartition(".")
        old = BY_NAME.get(last.lower())
        if base and old and old.is_float and old.short_name == last.lower() != label:
            stem = base  # loaders take model.fp16.bf16.safetensors for neither variant
        name = f"{stem}.{label}{suffix}"
    return Path(name) if repository else source.with_name(name)
