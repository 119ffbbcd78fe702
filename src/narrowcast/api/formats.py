"""The table of file formats, and which one a source is in."""

from collections.abc import Iterable, Iterator, Mapping
from importlib import import_module
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, cast

from msgspec import Struct

from narrowcast.api.arguments import is_remote, path_of
from narrowcast.errors import InputError, MissingFileError, UsageError
from narrowcast.formats import FormatModule
from narrowcast.options import Options
from narrowcast.storage.folders import list_folder
from narrowcast.storage.names import Name
from narrowcast.storage.parampair import existing_pair, pair_of
from narrowcast.storage.paths import exists, refuse_pointer
from narrowcast.storage.tensor import Tensor

if TYPE_CHECKING:  # for mypy to check that each fits the protocol
    from narrowcast.api import folders
    from narrowcast.formats import checkpoints, ncnn, onnx, pnnx, tosa

    _: list[FormatModule] = [onnx, tosa, pnnx, ncnn, checkpoints, folders]

# How the command spells the options whose fields have other names.
FLAGS = {
    "executor": "--scheduler",
    "input_kinds": "--input-kind",
    "input_shapes": "--input-shape",
    "libraries": "--custom-ops",
    "measure": "measure=",
    "output_kinds": "--measure",
    "scaled": "--to with a scaled format",
    "tolerances": "--tolerance",
}
ADVICE = {
    "scaled": "convert the model's checkpoint",
    "variant": "give a folder of ONNX models or a checkpoint",
}


class Handler(Struct, frozen=True):
    title: str
    package: str  # below narrowcast; imported on first use
    suffixes: tuple[str, ...]
    options: frozenset[str] = frozenset()  # those it takes beyond what every format does

    @property
    def module(self) -> FormatModule:
        return cast(FormatModule, import_module(f"narrowcast.{self.package}"))

    def refuse_foreign(self, options: Options, allowed: Iterable[str] = ()) -> None:
        """An option that the format would ignore is a misunderstanding, so say so."""
        foreign = {name for other in (*HANDLERS, FOLDER) for name in other.options}
        foreign -= {*self.options, *allowed}
        policy = options.policy
        for group in (options, policy, policy.overrides, options.checks, options.tensors):
            for name in sorted(foreign.intersection(group.__struct_fields__)):
                if getattr(group, name) != getattr(type(group)(), name):
                    flag = FLAGS.get(name, "--" + name.replace("_", "-"))
                    advice = ADVICE.get(name, "leave it out")
                    raise UsageError(f"{flag} does not apply to {self.title}; {advice}")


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


def handler_named(path: PurePath) -> Handler | None:
    """The format that a file's name promises."""
    return next((each for each in HANDLERS if path.name.lower().endswith(each.suffixes)), None)


def handler_of(path: Path) -> Handler:
    """The format of an existing source. A name that says nothing means a raw buffer."""
    if not exists(path):
        raise MissingFileError(f"{path}: no such file or folder; check the path")
    if path.is_dir():
        return FOLDER if ONNX in map(handler_named, list_folder(path).files) else TENSORS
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


class Source:
    """A file, a folder, what is fetched from the hub, an ONNX model in memory or a state dict."""

    def __init__(self, given: Any, role: str) -> None:
        self.not_fetched: list[Name] = []
        if is_remote(given):
            from narrowcast.api import hub

            given, self.not_fetched = hub.fetch(given)
        is_model = hasattr(given, "graph") or isinstance(given, Mapping)
        self.path = None if is_model else path_of(given, role)
        self.data: Any = self.path or given
        in_memory = TENSORS if isinstance(given, Mapping) else ONNX
        self.handler = handler_of(self.path) if self.path else in_memory

    def files(self) -> Iterator[Path]:
        """What no output may replace."""
        if self.path:
            yield from (self.path, *self.handler.module.files(self.path))

    def tensors(self, options: Options) -> list[Tensor]:
        if self.path:
            return self.handler.module.tensors(self.path, options)
        if self.handler is ONNX:
            raise UsageError("a model in memory can only be converted, or compared with another")
        from narrowcast.formats.checkpoints import states

        return states.seen_through(self.data)
