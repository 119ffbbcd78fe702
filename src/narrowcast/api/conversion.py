"""`narrowcast.convert`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from narrowcast.api import arguments
from narrowcast.api.arguments import PathLike, options_of, path_of, several
from narrowcast.api.formats import FOLDER, ONNX, PNNX, TENSORS, Source, handler_named
from narrowcast.api.reporting import report_writer
from narrowcast.errors import ResultError, UsageError
from narrowcast.numeric.encodings import SCALED
from narrowcast.numeric.formats import BY_NAME, format_of
from narrowcast.numeric.modes import Overflow, Rounding
from narrowcast.options import Io, Options, Overrides
from narrowcast.report.document import read_plan
from narrowcast.results import Report
from narrowcast.storage.names import listing
from narrowcast.storage.paths import file_errors, hub_repository
from narrowcast.storage.progress import Progress, silent
from narrowcast.storage.sources import note, watching

if TYPE_CHECKING:
    from concurrent.futures import Executor

    import onnx

# What a plan records beside its decisions
SETTINGS = ("to", "io", "weights_only", "rounding", "overflow", "device", "opset")


def convert(
    src: PathLike | onnx.ModelProto | Mapping[Any, Any],
    dst: PathLike | None = None,
    *,
    to: object = "float16",
    dequantize: bool = False,
    device: str = "cuda",
    inputs: arguments.Inputs = None,
    input_kind: arguments.InputKinds = None,
    input_shape: arguments.InputShapes = None,
    tolerance: arguments.Tolerance = None,
    measure: arguments.Measures = None,
    provider: str | None = None,
    custom_ops: arguments.Libraries = None,
    verify: bool = True,
    io: Io = "keep",
    opset: int | None = None,
    weights_only: bool = False,
    keep: arguments.Names = None,
    keep_op: arguments.Names = None,
    force: arguments.Names = None,
    rounding: Rounding = "nearest-even",
    overflow: Overflow | None = None,
    seed: int = 0,
    layout: str | None = None,
    dtype: object = None,
    shape: Sequence[int] | None = None,
    safetensors: bool = False,
    variant: bool = False,
    accumulate: object = None,
    plan: PathLike | None = None,
    report: PathLike | None = None,
    overwrite: bool = False,
    executor: Executor | None = None,
    progress: Progress = silent,
) -> Report:
    """Convert a model, a tensor file or a checkpoint folder. Keywords mirror the command's options.

    The source is never changed, and the output appears whole or not at all. An `onnx.ModelProto`
    or a state dict comes back as `Report.model`, and is written only if `dst` is given.

    Raises `ToleranceError`, with the report on it, if the result misses the tolerance. It is then
    written only if `force` caused the miss.
    """
    keywords: dict[str, Any] = locals() | {"device": str(device).lower()}
    keywords["to"] = [x if isinstance(x, str) else format_of(x).name for x in several(to)]
    with file_errors(dst or (src if isinstance(src, str | Path) else "the model")), watching():
        replay = None if plan is None else _replay(path_of(plan, "the plan"), keywords)
        options = options_of(keywords | _split_scaled(keywords["to"]), replay)
        source = _source(src, options)
        destination = _destination(source, dst, options)
        if report and destination:
            _refuse_report_in_result(Path(report), source.path, destination)
        write_report = report_writer(report, source.files(), overwrite)
        miss = None
        try:
            result = _run(source, destination, options)
        except ResultError as error:
            if error.report is None:
                raise
            result, miss = error.report, error
            result.refusal = str(error)
        result.settings = {name: keywords[name] for name in SETTINGS}
        if left := source.not_fetched:
            result.notes.append(f"Not fetched, as copies or training state: {listing(left)}.")
        write_report(result)
        if miss:
            raise miss
    return result


def _replay(plan: Path, keywords: dict[str, Any]) -> Overrides:
    """Read a plan, whose settings replace those keywords that have their defaults."""
    note([plan])
    planned, decisions = read_plan(plan)
    defaults = (convert.__kwdefaults__ or {}) | {"to": ["float16"]}
    for name in filter(planned.__contains__, SETTINGS):
        if keywords[name] not in (defaults[name], planned[name]):
            flag = name.replace("_", "-")
            raise UsageError(f"{plan}: made with another --{flag}; leave that option out")
        keywords[name] = planned[name]
    return decisions


def _split_scaled(specs: list[str]) -> dict[str, Any]:
    """The plain types among the targets, and the scaled encoding if one is named."""
    types, scaled = list[object](), set()
    for spec in map(str, specs):
        if (spelled := spec.lower().replace("_", "-")) in SCALED:
            scaled.add(spelled)
            continue
        try:
            types.append(spec if ":" in spec or spelled == "keep" else format_of(spec))
        except UsageError as error:
            raise UsageError(f"{error}; or for a checkpoint, {', '.join(SCALED)}") from None
    if len(scaled) > 1:
        raise UsageError(f"--to takes one scaled format, not {' and '.join(sorted(scaled))}")
    return {"to": types, "scaled": next(iter(scaled), None)}


def _source(given: object, options: Options) -> Source:
    source = Source(given, "the source")
    if source.path and source.path.is_dir():
        from narrowcast.api.folder_conversion import is_for_checkpoints

        handler = TENSORS if is_for_checkpoints(options) else source.handler
        handler.refuse_foreign(options, allowed=["variant"])
        source.handler = FOLDER
    else:
        source.handler.refuse_foreign(options)
    return source


def _run(source: Source, destination: Path | None, options: Options) -> Report:
    if source.handler is TENSORS and not source.path:
        from narrowcast.formats.checkpoints import states

        return states.convert(source.data, destination, options)
    # Only a model in memory has no destination, and ONNX's module takes that too.
    return source.handler.module.convert(source.data, cast(Path, destination), options)


def _destination(source: Source, named: PathLike | None, options: Options) -> Path | None:
    path, handler = None if named is None else path_of(named, "the destination"), source.handler
    is_folder = str(named).replace(os.sep, "/").rpartition("/")[2] in ("", ".", "..")  # as `DIR/`
    if source.path and (not path or is_folder):
        targets = dict.fromkeys(target.short_name for target in options.policy.targets.values())
        label = options.policy.scaled or "-".join(targets) or "copy"
        default = _default_destination(source.path, handler.suffixes, label)
        if not path and hub_repository(default.resolve()):
            raise UsageError(f"{Path.cwd()}: the hub's cache is no place for a result; pass -o")
        path = path / default.name if path else default
    other = path and handler_named(path)
    if other and handler not in (other, FOLDER) and (handler, other) != (PNNX, ONNX):
        raise UsageError(
            f"{path}: {handler.title} cannot be written as {other.title}; keep the source's suffix"
        )
    return path


def _default_destination(source: Path, suffixes: Iterable[str], label: str) -> Path:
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
        known = (len(suffix) for suffix in suffixes if source.name.lower().endswith(suffix))
        end = len(source.name) - next(known, len(source.suffix))
        stem, suffix = source.name[:end], source.name[end:]
        base, _, last = stem.rpartition(".")
        old = BY_NAME.get(last.lower())
        if base and old and old.is_float and old.short_name == last.lower() != label:
            stem = base  # loaders take model.fp16.bf16.safetensors for neither variant
        name = f"{stem}.{label}{suffix}"
    return Path(name) if repository else source.with_name(name)


def _refuse_report_in_result(report: Path, source: Path | None, destination: Path) -> None:
    place, result = report.resolve(), destination.resolve()
    if place == result:
        raise UsageError(f"{destination}: named both as the output and as the report; rename one")
    if source and place.is_relative_to(result) and (source / place.relative_to(result)).exists():
        raise UsageError(f"{report}: is a file of the result; give the report another name")
