"""`.npy`, `.npz`, raw buffers, safetensors, PyTorch's files and checkpoint folders."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from narrowcast.errors import NoGainError, ToleranceError, UsageError
from narrowcast.formats.checkpoints import kinds
from narrowcast.formats.checkpoints.checkpoint import CheckpointConversion
from narrowcast.formats.checkpoints.contents import SAFETENSORS
from narrowcast.formats.checkpoints.folder import Shard, ShardedModel, read_folder, weight_files
from narrowcast.formats.checkpoints.layout import Layout
from narrowcast.formats.checkpoints.models import Result, convert_models, prepared
from narrowcast.numeric.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from narrowcast.options import Checks, Options
from narrowcast.planning.representability import ALMOST_NOTHING
from narrowcast.planning.weights import damage_notes, listed
from narrowcast.reasons import Why
from narrowcast.results import Decision, Report
from narrowcast.storage.folders import list_folder, size_of_files
from narrowcast.storage.names import Name
from narrowcast.storage.output import staged
from narrowcast.storage.tensor import Tensor


def convert(source: Path, destination: Path, options: Options) -> Report:
    """One file. `api.folders` stages a folder, and calls `convert_folder`."""
    Layout.parse(options.tensors.layout)
    report = Report(kinds.kind_of(source), source, None, source.stat().st_size, 0, [])
    with staged([destination], [source], overwrite=options.overwrite) as [output]:
        seen = source.absolute() if options.tensors.executor else source  # by other processes
        _convert_file(seen, output, options, report)
    report.destination = destination
    return report


def convert_folder(job: CheckpointConversion) -> Report:
    """Write and verify the weights. The sizes in the report are theirs alone."""
    options, names = job.options, job.new_names
    report = Report("checkpoint", job.source, None, size_of_files(job.source, names), 0, [])
    held = [tensor for model in job.folder.models for tensor in model.tensors]
    kinds.refuse_needless(job.source, held, options)
    result = job.write()
    report.size_after = size_of_files(job.output, names.values())
    conclude(report, result, held, options, reformatted=options.tensors.safetensors)
    report.verification = job.verify(result)
    report.size_after = size_of_files(job.output, names.values())  # a repair writes them again
    if report.verification.status == "failed":
        forced = options.policy.overrides.force or options.policy.overflow
        report.destination = job.output if forced else None
        outcome = "written as forced, but wrong" if forced else "nothing was written"
        raise ToleranceError(f"{job.source}: {outcome}, as {report.verification.reason}", report)
    report.destination = job.output
    return report


def tensors(source: Path, options: Options) -> list[Tensor]:
    """The values that a loader gets: each scaled weight is one tensor."""
    return _qualified(model.seen_through() for model in _models(source, options))


def stored_tensors(source: Path, options: Options) -> list[Tensor]:
    return _qualified(_models(source, options))


def files(source: Path) -> list[Path]:
    return [source / name for name in list_folder(source).files] if source.is_dir() else [source]


def _models(source: Path, options: Options) -> list[ShardedModel]:
    if source.is_dir():
        names = list_folder(source).files
        return read_folder(source, names, weight_files(source, names), options).models
    return [ShardedModel([Shard(Name(), kinds.read(source, options))])]


def _qualified(models: Iterable[ShardedModel]) -> list[Tensor]:
    shards = (shard for model in models for shard in model.shards)
    return [tensor for shard in shards for tensor in shard.qualified(shard.contents.tensors)]


def _convert_file(source: Path, output: Path, options: Options, report: Report) -> None:
    refuse_checks(options.checks)
    kind = kinds.kind_for(output, report.format)
    contents = kinds.read(source, options, output.parent, bundle=kind == SAFETENSORS)
    model, held = ShardedModel([Shard(Name(), contents)]), contents.tensors
    kinds.refuse_needless(source, held, options)
    model = prepared(model, options.policy)
    result = convert_models([model], {Name(): output}, options, output.parent)
    if options.policy.scaled:
        result.notes.append("Loaders also need a quantization_config; converting a folder adds it.")
    report.size_after = output.stat().st_size
    try:
        conclude(report, result, held, options, reformatted=kind != report.format)
    finally:
        report.decisions = [*contents.for_each_tensor(result.decisions)]


def refuse_checks(checks: Checks) -> None:
    if checks.is_specific:
        raise UsageError(
            "tensors alone cannot be run, so --inputs and --tolerance do not apply to them; "
            "convert the model's folder"
        )


def conclude(
    report: Report, result: Result, held: Sequence[Tensor], options: Options, *, reformatted: bool
) -> None:
    """Complete the report, and refuse a result in which almost nothing is as the user asked."""
    report.decisions, report.notes = result.decisions, result.notes
    report.notes[:0] = damage_notes(result.decisions)
    if result.unmoved:
        layout = options.tensors.layout
        report.notes.append(
            f"Not permuted, having too few axes for {layout}: {listed(result.unmoved)}."
        )
    targets = set(options.policy.targets.values())
    if (reformatted or options.tensors.layout) and targets == {FLOAT16} and not result.decisions:
        return  # float16 is the default, so the user may have wanted only the other change
    if targets and (cause := _why_no_gain(result.decisions, held, targets)):
        raise NoGainError(f"{report.source or 'the state dict'}: {cause}", report)
    if any(decision.cause and decision.cause.kind is Why.SCALES for decision in result.decisions):
        report.notes.append(
            "Quantized weights stay as they are; --dequantize expands scaled floats."
        )
    elif targets and not any(decision.converted for decision in result.decisions):
        report.notes.append("Nothing was left to convert.")


def _why_no_gain(decisions: list[Decision], held: Sequence[Tensor], targets: set[Format]) -> str:
    counts = Counter[Format | None]()
    for tensor in held:
        counts[tensor.format] += tensor.count
    done = sum(counts[target] for target in targets)
    done += sum(d.elements for d in decisions if d.converted)
    wide = [d for d in decisions if not d.converted and d.cause and d.cause.kind is not Why.KEEP]
    pinned = sum(decision.elements for decision in wide)
    floats = sum(count for format, count in counts.items() if format and format.is_float)
    names = " or ".join(sorted(target.name for target in targets))
    # Whoever asks for 8-bit integers means the weights, and not a few indices beside them.
    enough = ALMOST_NOTHING * floats if all(t.bits == 8 for t in targets) else not decisions
    if floats and done < enough and not any(target.is_float for target in targets):
        return (
            f"--to {names} narrows integers only, and these weights are floats; choose float16 or "
            "bfloat16, or for a checkpoint's linear layers fp8-channel or nvfp4"
        )
    if done < ALMOST_NOTHING * (done + pinned):
        largest = max(wide, key=lambda decision: decision.elements)
        cause = largest.cause
        assert cause
        # bfloat16 has the range of float32, and no more.
        is_range = cause.kind in (Why.OVERFLOW, Why.UNDERFLOW) and largest.before == FLOAT32.name
        other = "--to bfloat16, or " if is_range and BFLOAT16 not in targets else ""
        return (
            f"almost nothing can become {names} ({cause}), so nothing was written; "
            f"try {other}--force GLOB to accept the loss"
        )
    if not done and not decisions and counts.total():
        return f"no tensor has a type that --to {names} changes; --to FROM:TYPE names any other"
    return ""
