"""Verifying a written checkpoint in transformers, and giving its config.json the right type.

The type in config.json is the one that transformers computes in. A result in 16 bits is first run
in its new type. If that fails, config.json keeps its type, and the weights are judged in float32.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from narrowcast.formats.checkpoints.config import CONFIG, Config, stated_type, with_type, write_json
from narrowcast.formats.checkpoints.folder import ShardedModel
from narrowcast.formats.checkpoints.roles import Role
from narrowcast.formats.checkpoints.runner import architecture_of, refuse_too_large
from narrowcast.numeric.encodings import SCALED
from narrowcast.numeric.formats import BY_NAME, FLOAT16, FLOAT32, Format
from narrowcast.options import Options
from narrowcast.planning.weights import listed
from narrowcast.reasons import Reason, Why
from narrowcast.results import Decision, Verification, worst_of
from narrowcast.storage.names import Name
from narrowcast.verify.workloads.episodes import CannotRun

if TYPE_CHECKING:
    from narrowcast.formats.checkpoints.runner.pipeline import Pipeline

EXPERTS_ADVICE = "for transformers to load its experts rightly, choose fp8-channel or mxfp4"

# Writes the model again with more tensors wide, and gives its new configuration.
type Rewrite = Callable[[Mapping[str, Reason]], Config]


class WrittenModel:
    """One model of the result. `config` is its configuration, still with the old type."""

    def __init__(
        self, source: ShardedModel, files: list[Path], config: Config, decisions: list[Decision]
    ) -> None:
        self.source, self.files, self.config, self.decisions = source, files, config, decisions
        self.notes: list[str] = []
        self._on_disk, self._target = source.config, _main_type(decisions, after=True)
        self._old = stated_type(config) or _main_type(decisions, after=False) or FLOAT32
        self._type = self._old

    def verify(self, options: Options, rewrite: Rewrite) -> Verification:
        try:
            pipeline = self._pipeline(options)
        except CannotRun as cause:
            self._state_unproven_type()
            if self._has_experts_in_doubt():
                self.notes.append(f"{EXPERTS_ADVICE.capitalize()}.")
            return Verification("skipped", str(cause))
        options.progress("Verifying", 1, 2)
        runner, target = pipeline.runner, self._target
        self.notes += runner.notes
        obstacle = runner.unreached and f"the samples do not reach {listed(runner.unreached)}"
        if pipeline.is_lossy or not target or target.bits > 16:
            self._state_unproven_type()
            self.notes += [f"The verdict is not on all parts: {obstacle}."] * bool(obstacle)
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
            self.config = rewrite(pins)
            self._state(self._type)
            verdict = pipeline.verdict()
        if verdict.status == "failed":
            return replace(verdict, reason=f"{verdict.reason}; {self._advice(verdict)}")
        if runner.dequantizes:
            argument = "quantization_config=CompressedTensorsConfig(dequantize=True)"
            self.notes.append(f"Load it with from_pretrained(folder, {argument}).")
        return verdict

    def _pipeline(self, options: Options) -> Pipeline:
        """Raises `CannotRun`."""
        if not any(decision.converted for decision in self.decisions):
            raise CannotRun("none of its weights changed")
        if not options.checks.verify:
            raise CannotRun("--no-verify")
        source = self.source.dequantized() if options.policy.dequantize else self.source
        refuse_too_large(sum(tensor.count for tensor in source.tensors))
        options.progress("Verifying", 0, 2)
        architecture = architecture_of(source, options.policy)
        from narrowcast.formats.checkpoints.runner.pipeline import Pipeline

        return Pipeline(architecture, source, self.files, self.decisions, options)

    def _advice(self, verdict: Verification) -> str:
        if not any(found.problem for found in verdict.outputs):
            return "choose a wider type, or raise --tolerance"
        other = EXPERTS_ADVICE if self._has_experts_in_doubt() else "choose a type without scales"
        other = other if any(d.after in SCALED for d in self.decisions) else "choose a wider type"
        return f"{other}, or pass --no-verify if the result is for another loader"

    def _has_experts_in_doubt(self) -> bool:
        if not any(".experts." in d.name and d.after in SCALED for d in self.decisions):
            return False
        from narrowcast.formats.checkpoints.scaled import experts, loaders

        is_wrong = any(decision.after in loaders.WRONG_FOR_EXPERTS for decision in self.decisions)
        return is_wrong and not experts.are_transposed(self.config)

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
        has_no_type = with_type(self.config, target) == self.config  # as other libraries' configs
        if target is old or has_no_type or target.bits > 16 or not (harmed or target is FLOAT16):
            self._state(target)
            return
        cause = f"no run has shown that the model can compute in {target}"
        cause = f"loading in {target} could damage {listed(harmed)}" if harmed else cause
        self._state(
            old,
            f'keeps {old}, as {cause}. To load it so all the same, pass dtype="{target}" to '
            "from_pretrained, and check its outputs.",
        )

    def _state(self, format: Format, note: str = "") -> None:
        """Without a stated type, loaders would take that of the first tensor."""
        self._type, config = format, self.config
        if format is not stated_type(config) and any(d.converted for d in self.decisions):
            config = with_type(config, format)
        if config != self._on_disk:
            (path := self.files[0].with_name(CONFIG)).unlink()  # the copy may be read-only
            write_json(path, config)
        self._on_disk = config
        self.notes += [f"{self.source.config_name} {note}"] * bool(note)


def overall(verdicts: Mapping[Name, Verification]) -> Verification:
    """The worst verdict among a folder's models."""
    if len(verdicts) < 2:
        return next(iter(verdicts.values()), Verification("skipped", "it has no config.json"))
    worst = verdicts[name := worst_of(verdicts)]
    outputs = [
        replace(d, name=str(n.parent / d.name)) for n, v in verdicts.items() for d in v.outputs
    ]
    return replace(worst, reason=worst.reason and f"{name.parent}: {worst.reason}", outputs=outputs)


def _main_type(decisions: Iterable[Decision], *, after: bool) -> Format | None:
    """The float format of 16 bits or more that most values had, or that most were converted to."""
    elements = Counter[Format]()
    for decision in decisions:
        format = BY_NAME.get(decision.after if after else decision.before)
        if format and format.is_float and format.bits > 8 and (decision.converted or not after):
            elements[format] += decision.elements
    return max(elements, key=lambda format: (elements[format], format.name), default=None)
