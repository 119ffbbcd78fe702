"""The options of a job on a folder, divided so that each model gets those that concern it."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from narrowcast.errors import InputError
from narrowcast.options import Options, Sample, matching
from narrowcast.verify.workloads.samples import Unsuited


class Names(Struct, frozen=True):
    """What the user's options can name in one model."""

    model: str  # its path in the folder, which may come before any name, as in `m.onnx/weight`
    items: Collection[str]
    operators: Collection[str] = ()
    outputs: Collection[str] = ()

    def among(self, globs: Iterable[str], names: Collection[str]) -> dict[str, str]:
        """The globs that match, each with its spelling for this model."""
        found = {}
        for glob in globs:
            with suppress(InputError):
                matching([own := glob.removeprefix(f"{self.model}/")], names, "")
                found[glob] = own
        return found

    def matches(self, options: Options) -> dict[str, dict[str, str]]:
        asked, operators = options.policy.overrides, {op.lower() for op in self.operators}
        plain = {op: op.lower().replace("::", ".").rpartition(".")[2] for op in asked.keep_op}
        return {
            "--keep": self.among(asked.keep, self.items),
            "--force": self.among(asked.force, self.items),
            "--keep-op": {op: op for op in plain if self.among([plain[op]], operators)},
            "--tolerance": self.among(options.checks.tolerances, self.outputs),
            "--measure": self.among(options.checks.output_kinds, self.outputs),
        }


class PartOptions:
    """A name or a sample need suit only one of the models. One that suits none is a mistake."""

    def __init__(self, options: Options, models: list[Names]) -> None:
        self._options = options
        self._matches = {names.model: names.matches(options) for names in models}
        self._refusals: dict[int, InputError] = {}  # by the sample's position
        self._taken: set[int] = set()
        asked = options.policy.overrides
        for flag, globs in (
            ("--keep", asked.keep),
            ("--force", asked.force),
            ("--keep-op", asked.keep_op),
            ("--tolerance", tuple(options.checks.tolerances)),
            ("--measure", tuple(options.checks.output_kinds)),
        ):
            used = {glob for matches in self._matches.values() for glob in matches[flag]}
            matching((glob for glob in globs if glob not in used), (), flag)

    def run[Result](self, model: str, job: Callable[[Options], Result]) -> Result:
        """Do the job with the model's own options, less the samples that it refuses."""
        offered = dict(enumerate(self._options.checks.inputs))
        while True:
            refused: list[int] = []
            try:
                return job(self._options_of(model, tuple(offered.values())))
            except Unsuited as refusal:
                if not offered:
                    raise
                named = [i for i, sample in offered.items() if sample is refusal.sample]
                refused = named or [*offered]
                self._refusals |= dict.fromkeys(refused, refusal)
            finally:
                self._taken.update(() if refused else offered)
            offered = {i: sample for i, sample in offered.items() if i not in refused}

    def refuse_unused_samples(self) -> None:
        for index in self._refusals.keys() - self._taken:
            raise self._refusals[index]

    def _options_of(self, model: str, inputs: tuple[Sample, ...]) -> Options:
        options, matches = self._options, self._matches[model]
        overrides = options.policy.overrides
        overrides = replace(
            overrides.parts.get(model, overrides),
            keep=tuple(matches["--keep"].values()),
            force=tuple(matches["--force"].values()),
            keep_op=tuple(matches["--keep-op"]),
            parts={},
        )
        limits = {own: options.checks.tolerances[g] for g, own in matches["--tolerance"].items()}
        kinds = {own: options.checks.output_kinds[g] for g, own in matches["--measure"].items()}
        return replace(
            options,
            policy=replace(options.policy, overrides=overrides),
            checks=replace(
                options.checks, inputs=inputs, tolerances=limits, output_kinds=kinds, shared=True
            ),
            progress=lambda stage, done, total: options.progress(f"{model}: {stage}", done, total),
        )
