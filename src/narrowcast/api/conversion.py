"""`narrowcast.convert`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from narrowcast.api.arguments import (
    InputKinds,
    Inputs,
    InputShapes,
    Libraries,
    Measures,
    Names,
    PathLike,
    Tolerance,
    checks,
    device_named,
    input_words,
    is_remote,
    path_of,
    refuse_foreign,
    several,
    tensor_options,
)
from narrowcast.api.formats import (
    FOLDER,
    ONNX,
    PNNX,
    TENSORS,
    Handler,
    default_destination,
    handler_named,
    handler_of,
)
from narrowcast.api.reporting import ReportFile
from narrowcast.errors import ResultError, UsageError
from narrowcast.numeric.encodings import SCALED
from narrowcast.numeric.formats import format_of
from narrowcast.numeric.modes import Overflow, Rounding
from narrowcast.options import Io, Options, Overrides, Policy, Targets, parse_targets
from narrowcast.report.document import read_plan
from narrowcast.results import Report
from narrowcast.storage.names import Name, listing
from narrowcast.storage.paths import file_errors, hub_repository
from narrowcast.storage.progress import Progress, silent
from narrowcast.storage.sources import note, watching

if TYPE_CHECKING:
    from concurrent.futures import Executor

    import onnx

# What a plan records beside its decisions, with the defaults that give way to it.
SETTINGS = {
    "to": ["float16"],
    "io": "keep",
    "weights_only": False,
    "rounding": "nearest-even",
    "overflow": None,
    "device": "cuda",
    "opset": None,
}


def convert(
    src: PathLike | onnx.ModelProto | Mapping[Any, Any],
    dst: PathLike | None = None,
    *,
    to: object = "float16",
    dequantize: bool = False,
    device: str = "cuda",
    inputs: Inputs = None,
    input_kind: InputKinds = None,
    input_shape: InputShapes = None,
    tolerance: Tolerance = None,
    measure: Measures = None,
    provider: str | None = None,
    custom_ops: Libraries = None,
    verify: bool = True,
    io: Io = "keep",
    opset: int | None = None,
    weights_only: bool = False,
    keep: Names = None,
    keep_op: Names = None,
    force: Names = None,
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
    names = [spec if isinstance(spec, str) else format_of(spec).name for spec in several(to)]
    asked: list[Any] = [names, io, weights_only, rounding, overflow, device_named(device), opset]
    settings = dict(zip(SETTINGS, asked, strict=True))
    with (
        file_errors(dst or (src if isinstance(src, str | os.PathLike) else "the model")),
        watching(),
    ):
        replay = Overrides()
        if plan is not None:
            note([path_of(plan, "the plan")])
            planned, replay = read_plan(Path(plan))
            settings = _replayed(settings, planned, Path(plan))
        overrides = replace(
            replay, keep=several(keep), keep_op=several(keep_op), force=several(force)
        )
        types, scaled = _split_scaled(settings["to"])
        policy = Policy(
            targets=_targets(types),
            scaled=scaled,
            dequantize=dequantize,
            **{name: value for name, value in settings.items() if name != "to"},
            seed=seed,
            overrides=overrides,
        )
        options = Options(
            policy=policy,
            checks=checks(
                inputs,
                tolerance,
                measure,
                custom_ops,
                verify=verify,
                provider=provider,
                **input_words(input_kind, input_shape),
            ),
            tensors=tensor_options(
                dtype, shape, layout=layout, executor=executor, safetensors=safetensors
            ),
            accumulate=None if accumulate is None else format_of(accumulate),
            variant=variant,
            overwrite=overwrite,
            progress=progress,
        )
        return _run(src, dst, options, settings, report)


def _split_scaled(specs: list[str]) -> tuple[list[str], str | None]:
    """The plain types among the targets, and the scaled encoding if one is named."""
    spelled = {spec: str(spec).lower().replace("_", "-") for spec in specs}
    scaled = sorted(set(spelled.values()).intersection(SCALED))
    if scaled[1:]:
        raise UsageError(f"--to takes one scaled format, not {' and '.join(scaled)}")
    return [spec for spec in specs if spelled[spec] not in scaled], next(iter(scaled), None)


def _targets(types: list[str]) -> Targets:
    for spec in map(str, types):
        if not (":" in spec or spec.lower() == "keep"):
            try:
                format_of(spec)
            except UsageError as error:
                raise UsageError(f"{error}; or for a checkpoint, {', '.join(SCALED)}") from None
    return parse_targets(types)


def _replayed(asked: dict[str, Any], planned: dict[str, Any], plan: Path) -> dict[str, Any]:
    for name, default in SETTINGS.items():
        if asked[name] not in (default, planned.get(name, asked[name])):
            flag = name.replace("_", "-")
            raise UsageError(f"{plan}: made with another --{flag}; leave that option out")
    return {name: planned.get(name, asked[name]) for name in SETTINGS}


def _run(
    src: Any,
    named: PathLike | None,
    options: Options,
    settings: dict[str, Any],
    path: PathLike | None,
) -> Report:
    source, not_fetched = None, list[Name]()
    if is_remote(src):
        from narrowcast.api import hub

        source, not_fetched = hub.fetch(src)
    elif isinstance(src, str | os.PathLike):
        source = path_of(src, "the source")
    handler = handler_of(source) if source else TENSORS if isinstance(src, Mapping) else ONNX
    if source and source.is_dir():
        from narrowcast.api.folder_conversion import is_for_checkpoints

        refuse_foreign(options, TENSORS if is_for_checkpoints(options) else handler, ["variant"])
        handler = FOLDER
    else:
        refuse_foreign(options, handler)
    dst = None if named is None else path_of(named, "the destination")
    if source and (not dst or _names_a_folder(named)):
        default = default_destination(source, handler, _label(options))
        if not dst and hub_repository(default.resolve()):
            raise UsageError(f"{Path.cwd()}: the hub's cache is no place for a result; pass -o")
        dst = dst / default.name if dst else default
    if dst and handler is not FOLDER:
        _refuse_other_format(handler, dst)
    report_file = ReportFile.at(path, _protected(handler, source, dst, path), options.overwrite)
    options = replace(options, checks=replace(options.checks, trace=report_file.is_page))
    miss = None
    try:
        if source and dst:
            result = handler.module.convert(source, dst, options)
        elif handler is TENSORS:
            from narrowcast.formats.checkpoints import states

            result = states.convert(src, dst, options)
        else:
            from narrowcast.formats import onnx

            result = onnx.convert(src, dst, options)
    except ResultError as error:
        if error.report is None:
            raise
        result, miss = error.report, error
        result.refusal = str(error)
    result.settings = settings
    if not_fetched:
        result.notes.append(f"Not fetched, as copies or training state: {listing(not_fetched)}.")
    report_file.write(result)
    if miss:
        raise miss
    return result


def _names_a_folder(destination: PathLike | None) -> bool:
    """As `DIR/` and `.` do. The result then goes inside."""
    return str(destination).replace(os.sep, "/").rpartition("/")[2] in ("", ".", "..")


def _label(options: Options) -> str:
    targets = dict.fromkeys(target.short_name for target in options.policy.targets.values())
    return options.policy.scaled or "-".join(targets) or "copy"


def _refuse_other_format(handler: Handler, destination: Path) -> None:
    named = handler_named(destination)
    if named and named is not handler and (handler, named) != (PNNX, ONNX):
        raise UsageError(
            f"{destination}: {handler.title} cannot be written as {named.title}; "
            "keep the source's suffix"
        )


def _protected(
    handler: Handler, source: Path | None, destination: Path | None, report: PathLike | None
) -> Iterable[Path]:
    if report is not None and destination and Path(report).resolve() == destination.resolve():
        raise UsageError(f"{destination}: named both as the output and as the report; rename one")
    if (
        source
        and destination
        and report
        and (inner := Path(report).resolve()).is_relative_to(destination.resolve())
        and (source / inner.relative_to(destination.resolve())).exists()
    ):
        raise UsageError(f"{report}: is a file of the result; give the report another name")
    if source:
        yield from (source, *handler.module.files(source))
