"""Verifying a written checkpoint in transformers, and giving its config.json the right type.

The type in config.json is the one that transformers computes in. A result in 16 bits is first run
in its new type. If that fails, config.json keeps its type, and the weights are judged in float32.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from narrowcast.formats.checkpoints import config as configs
from narrowcast.formats.checkpoints.folder import ShardedModel
from narrowcast.formats.checkpoints.models import Conversion
from narrowcast.formats.checkpoints.roles import Role
from narrowcast.formats.checkpoints.runner import architecture_of, refuse_too_large
from narrowcast.formats.checkpoints.scaled.loaders import WRONG_FOR_EXPERTS, transposes_stacks
from narrowcast.numeric.encodings import SCALED
from narrowcast.numeric.formats import BY_NAME, FLOAT16, FLOAT32, Format
from narrowcast.options import Options
from narrowcast.planning.weights import listed
from narrowcast.reasons import Why
from narrowcast.results import Verification
from narrowcast.verify.workloads.episodes import CannotRun

if TYPE_CHECKING:
    from narrowcast.formats.checkpoints.runner.pipeline import Pipeline

EXPERTS_ADVICE = "for transformers to load its experts rightly, choose fp8-channel or mxfp4"


class WrittenModel:
    """One model of the result, whose shards are among `outputs`. It adds to `notes`."""

    def __init__(
        self,
        conversion: Conversion,
        model: ShardedModel,
        outputs: Mapping[Path, Path],
        notes: list[str],
    ) -> None:
        self._conversion, self._model, self._notes = conversion, model, notes
        self._files = [outputs[shard.path] for shard in model.shards]
        self.decisions = [d for s in model.shards for d in conversion.outcomes[s.path].decisions]
        self._converted = [decision for decision in self.decisions if decision.converted]
        self._target = _main_type((d.after, d.elements) for d in self._converted)
        stored = _main_type((d.before, d.elements) for d in self.decisions)
        self._type = self._old = configs.stated_type(self._config) or stored or FLOAT32

    @property
    def _config(self) -> configs.Config:
        """With the result's scales, but still with the old type."""
        return self._conversion.configs[self._model.config_name]

    def verify(self, write_again: Callable[[], None]) -> Verification:
        options, target = self._conversion.options, self._target
        try:
            pipeline = self._pipeline(options)
        except CannotRun as cause:
            self._state_unproven_type()
            if self._has_experts_in_doubt():
                self._notes.append(f"{EXPERTS_ADVICE.capitalize()}.")
            return Verification("skipped", str(cause))
        options.progress("Verifying", 1, 2)
        runner = pipeline.runner
        self._notes += runner.notes
        obstacle = runner.unreached and f"the samples do not reach {listed(runner.unreached)}"
        if pipeline.is_lossy or not target or target.bits > 16:
            self._state_unproven_type()
            self._notes += [f"The verdict is not on all parts: {obstacle}."] * bool(obstacle)
        else:
            if not obstacle:
                self._state(target)
                if (verdict := pipeline.verdict()).status == "passed":
                    self._state_proven_type(target)
                    return verdict
                obstacle = runner.overflow or f"computing in {target}, {verdict.reason}"
            alone = "The verdict is on the stored weights alone."
            self._state(self._old, f"keeps {self._old}: {obstacle}. {alone}")
            runner.computes_in = FLOAT32
        verdict = pipeline.verdict()
        is_forced = options.policy.overrides.force or options.policy.overflow
        if verdict.status == "failed" and not is_forced and (pins := pipeline.repair()):
            names = self._model.names.items()
            self._conversion.pins |= {full: pins[name] for full, name in names if name in pins}
            write_again()
            self._state(self._type)
            verdict = pipeline.verdict()
        if verdict.status == "failed":
            return replace(verdict, reason=f"{verdict.reason}; {self._advice(verdict)}")
        if runner.dequantizes:
            argument = "quantization_config=CompressedTensorsConfig(dequantize=True)"
            self._notes.append(f"Load it with from_pretrained(folder, {argument}).")
        return verdict

    def _pipeline(self, options: Options) -> Pipeline:
        """Raises `CannotRun`."""
        if not self._converted:
            raise CannotRun("none of its weights changed")
        if not options.checks.verify:
            raise CannotRun("--no-verify")
        refuse_too_large(sum(tensor.count for tensor in self._model.tensors))
        options.progress("Verifying", 0, 2)
        architecture = architecture_of(self._model, options.policy)
        from narrowcast.formats.checkpoints.runner.pipeline import Pipeline

        return Pipeline(architecture, self._model, self._files, self._converted, options)

    def _advice(self, verdict: Verification) -> str:
        if not any(found.problem for found in verdict.outputs):
            return "choose a wider type, or raise --tolerance"
        other = EXPERTS_ADVICE if self._has_experts_in_doubt() else "choose a type without scales"
        other = other if any(d.after in SCALED for d in self.decisions) else "choose a wider type"
        return f"{other}, or pass --no-verify if the result is for another loader"

    def _has_experts_in_doubt(self) -> bool:
        found = any(".experts." in d.name and d.after in WRONG_FOR_EXPERTS for d in self._converted)
        return found and not transposes_stacks(self._config)

    def _state_proven_type(self, target: Format) -> None:
        # A run may never touch a value that loading made infinite, as in a row of an embedding.
        if any(d.cause and d.cause.kind is Why.OVERFLOW for d in self.decisions):
            self._state_unproven_type()
        elif target is not self._old:
            self._state(target, f"now says {target}, which the run computed in.")

    def _state_unproven_type(self) -> None:
        """The new type only if it is safe without a run that computed in it."""
        old, target = self._old, self._target or self._old
        harmless = (Why.KEEP, Role.VARIANCE, *[Why.UNDERFLOW] * (target is not FLOAT16))
        wide = (d for d in self.decisions if not d.converted)
        harmed = [d.name for d in wide if d.cause and d.cause.kind not in harmless]
        has_no_type = configs.with_type(self._config, target) == self._config  # another library's
        if target is old or has_no_type or target.bits > 16 or not (harmed or target is FLOAT16):
            self._state(target)
            return
        cause = f"no run has shown that the model can compute in {target}"
        cause = f"loading in {target} could damage {listed(harmed)}" if harmed else cause
        advice = f"To compute in {target} all the same, put that there, and check the outputs."
        self._state(old, f"keeps {old}, as {cause}. {advice}")

    def _state(self, format: Format, note: str = "") -> None:
        """Without a stated type, loaders would take that of the first tensor."""
        self._type, config, path = format, self._config, self._files[0].with_name(configs.CONFIG)
        if format is not configs.stated_type(config) and self._converted:
            config = configs.with_type(config, format)
        if config != configs.read_json(path):
            path.unlink()  # the copy may be read-only
            configs.write_json(path, config)
        self._notes += [f"{self._model.config_name} {note}"] * bool(note)


def _main_type(counts: Iterable[tuple[str, int]]) -> Format | None:
    """Of the float types of 16 bits or more, the one with the most values."""
    elements = Counter[Format]()
    for name, count in counts:
        if (format := BY_NAME.get(name)) and format.is_float and format.bits > 8:
            elements[format] += count
    return max(elements, key=lambda format: (elements[format], format.name), default=None)
