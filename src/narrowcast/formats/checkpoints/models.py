"""Converting whole models, whose shards share overrides, rules and scales."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from narrowcast.errors import InputError, NoGainError, UsageError
from narrowcast.formats.checkpoints import kinds, roles
from narrowcast.formats.checkpoints.config import Config
from narrowcast.formats.checkpoints.contents import SAFETENSORS, Contents
from narrowcast.formats.checkpoints.conversion import Job, Outcome
from narrowcast.formats.checkpoints.folder import ShardedModel
from narrowcast.formats.checkpoints.jobs import run_jobs
from narrowcast.formats.checkpoints.layout import Layout
from narrowcast.formats.checkpoints.runner import architecture_of
from narrowcast.numeric.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from narrowcast.options import Options
from narrowcast.planning.representability import ALMOST_NOTHING
from narrowcast.planning.weights import Constraints, constraints_for, damage_notes, listed
from narrowcast.reasons import Reason, Why
from narrowcast.results import Decision, Report
from narrowcast.storage.names import Name
from narrowcast.storage.tensor import Tensor
from narrowcast.verify.workloads.episodes import CannotRun

if TYPE_CHECKING:
    from narrowcast.formats.checkpoints.scaled.planning import Encoder


class Conversion:
    """Of the models in a file, a folder or a state dict. Each shard goes by its source's path."""

    def __init__(self, source: Path, models: list[ShardedModel], options: Options) -> None:
        self.source, self.options = source, options
        self._held = [tensor for model in models for tensor in model.tensors]
        kinds.refuse_needless(source, self._held, options)
        self._layout = Layout.parse(options.tensors.layout)
        self.models = [m.dequantized() for m in models] if options.policy.dequantize else models
        self.pins: dict[str, Reason] = {}  # further tensors to keep wide, by their full names
        self.outcomes: dict[Path, Outcome] = {}
        self.configs: dict[Name | None, Config] = {}  # as they describe the result's scales

    @property
    def decisions(self) -> list[Decision]:
        return [decision for outcome in self.outcomes.values() for decision in outcome.decisions]

    def write(self, outputs: Mapping[Path, Path | None], scratch: Path) -> None:
        policy, constraints, jobs = self.options.policy, self._constraints(), []
        shards = [shard for model in self.models for shard in model.shards]
        alone = len(shards) == len(shards[0].tensors) == 1 and not policy.scaled
        for model in self.models:
            encoder = self._encoder(model, constraints) if policy.scaled else None
            self.configs[model.config_name] = encoder.config if encoder else model.config
            for shard in model.shards:
                job = Job(shard, outputs[shard.path], constraints, self._layout, encoder, alone)
                if encoder and (self._layout.axes or job.kind != SAFETENSORS):
                    raise UsageError(
                        f"{policy.scaled} needs a .safetensors destination, and no --layout"
                    )
                jobs.append(job)
        outcomes = run_jobs(jobs, self.options, scratch)
        self.outcomes = {shard.path: done for shard, done in zip(shards, outcomes, strict=True)}

    def conclude(self, report: Report, *, reformatted: bool) -> None:
        """Fill in the report, and refuse a result in which almost nothing is as the user asked."""
        report.decisions = decisions = self.decisions
        report.notes = notes = damage_notes(decisions)
        notes += (note for outcome in self.outcomes.values() for note in outcome.notes)
        if layout := self.options.tensors.layout:
            every = (tensor for model in self.models for tensor in model.qualified)
            if unmoved := [tensor.name for tensor in every if not self._layout.moves(tensor)]:
                notes.append(f"Not permuted, having too few axes for {layout}: {listed(unmoved)}.")
        targets = set(self.options.policy.targets.values())
        if (reformatted or layout) and targets == {FLOAT16} and not decisions:
            return  # float16 is the default, so the user may have wanted only the other change
        if targets and (cause := _why_no_gain(decisions, self._held, targets)):
            raise NoGainError(f"{report.source or self.source}: {cause}", report)
        if any(d.cause and d.cause.kind is Why.SCALES for d in decisions):
            notes.append("Quantized weights stay as they are; --dequantize expands scaled floats.")
        elif targets and not any(decision.converted for decision in decisions):
            notes.append("Nothing was left to convert.")

    def _constraints(self) -> Constraints:
        """By the tensors' full names. A glob may give a name with its prefix or without."""
        policy, rules, aliases = self.options.policy, dict(self.pins), dict[str, str]()
        for model in self.models:
            names, found = model.names, roles.pins(model.tensors, policy)
            rules |= {full: found[name] for full, name in names.items() if name in found}
            aliases |= names
        return constraints_for(aliases, policy, rules, aliases=aliases)

    def _encoder(self, model: ShardedModel, constraints: Constraints) -> Encoder:
        from narrowcast.formats.checkpoints.scaled.layers import KnownLayers
        from narrowcast.formats.checkpoints.scaled.planning import Encoder

        known = KnownLayers()
        if self.options.checks.verify:
            with suppress(CannotRun):  # the verdict will say why
                known = architecture_of(model, self.options.policy).known_layers()
        try:
            encoder = Encoder(model.shards, model.config, constraints, known, self.options)
            if model is max(self.models, key=_rank):
                encoder.refuse_if_idle()
        except InputError as error:
            raise type(error)(f"{model.shards[0].path}: {error}") from None
        return encoder


def convert_alone(
    contents: Contents, output: Path | None, options: Options, report: Report
) -> Outcome:
    """Tensors that come without a model's folder. Without `output`, nothing is written."""
    if options.checks.is_specific:
        raise UsageError(
            "tensors alone cannot be run, so --inputs and --tolerance do not apply to them; "
            "convert the model's folder"
        )
    conversion = Conversion(contents.path, [ShardedModel([contents])], options)
    conversion.write({contents.path: output}, output.parent if output else Path())
    [outcome] = conversion.outcomes.values()
    report.size_after = output.stat().st_size if output else outcome.nbytes
    kind = kinds.kind_for(output, contents.kind) if output else contents.kind
    try:
        conversion.conclude(report, reformatted=kind != contents.kind)
    finally:
        report.decisions = [*contents.for_each_tensor(report.decisions)]
    if options.policy.scaled:
        report.notes.append("Loaders also need a quantization_config; converting a folder adds it.")
    return outcome


def _rank(model: ShardedModel) -> tuple[bool, int]:
    """A folder's main model has the highest. The others may get no scales."""
    return bool(model.config_name or not model.config), sum(t.count for t in model.tensors)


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
