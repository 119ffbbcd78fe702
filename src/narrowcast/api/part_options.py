"""The options of a job on a folder, divided so that each model gets those that concern it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict, replace

from narrowcast.errors import InputError
from narrowcast.options import Options, Sample, matching
from narrowcast.storage.names import Name, listing

if TYPE_CHECKING:
    from narrowcast.formats.onnx.folder import Part

CHECKPOINT = "checkpoint"  # the name of the part that all shards make up
# The fields that hold globs or are keyed by them: their option, and the field of `Part` to match
OVERRIDES = {
    "keep": ("--keep", "names"),
    "force": ("--force", "names"),
    "keep_op": ("--keep-op", "operators"),
}
CHECKS = {
    "tolerances": ("--tolerance", "outputs"),
    "output_kinds": ("--measure", "outputs"),
    "input_kinds": ("--input-kind", "inputs"),
    "input_shapes": ("--input-shape", "inputs"),
}


class PartOptions:
    """A name or a sample need suit only one of the models. One that suits none is a mistake."""

    def __init__(
        self, options: Options, parts: list[Part], tensors: set[str] | None = None
    ) -> None:
        """`tensors` are the names in a checkpoint that lies beside the ONNX models."""
        self._options, self._models = options, {str(part.name): asdict(part) for part in parts}
        if tensors is not None:
            self._models[CHECKPOINT] = {"names": tensors}
        # For each sample, why each of its files suits no model so far. None once one has used it.
        self._samples: dict[int, dict[str, InputError | None]] = defaultdict(dict)
        for group, table in ((options.policy.overrides, OVERRIDES), (options.checks, CHECKS)):
            for field, (flag, kind) in table.items():
                globs = getattr(group, field)
                used = {glob for each in self._models for glob in self._among(each, globs, kind)}
                matching((glob for glob in globs if glob not in used), (), flag)

    def of(self, model: str) -> Options:
        options, asked = self._options, self._options.policy.overrides
        own = self._own(model, asked, OVERRIDES)
        overrides = replace(asked.parts.get(model, asked), parts={}, **own)
        checks = replace(options.checks, **self._own(model, options.checks, CHECKS))
        return replace(
            options,
            policy=replace(options.policy, overrides=overrides),
            checks=replace(checks, on_sample=self._record if len(self._models) > 1 else None),
            progress=lambda stage, done, total: options.progress(f"{model}: {stage}", done, total),
        )

    def unused_samples(self) -> Iterator[str]:
        """Refuse a sample that no model took. Yields a note if that holds for some of its files."""
        for files in self._samples.values():
            refusals = {Name(file): error for file, error in files.items() if error}
            if len(refusals) == len(files):
                raise next(iter(refusals.values()))
            if refusals:
                yield f"Passed over, as they suit none of the models: {listing(refusals)}."

    def _record(self, sample: Sample, file: str, refusal: InputError | None) -> None:
        files = self._samples[id(sample)]
        files[file] = refusal and files.get(file, refusal)

    def _own(self, model: str, group: object, table: dict[str, tuple[str, str]]) -> dict[str, Any]:
        """The group's fields, with only the globs that match in this model."""
        fields: dict[str, Any] = {}
        for field, (_, kind) in table.items():
            spellings = self._among(model, given := getattr(group, field), kind)
            if isinstance(given, tuple):
                fields[field] = tuple(spellings.values())
            else:
                fields[field] = {own: given[glob] for glob, own in spellings.items()}
        return fields

    def _among(self, model: str, globs: Iterable[str], kind: str) -> dict[str, str]:
        """The globs that match, each without the model's path, which may come before any name."""
        names, found = self._models[model].get(kind, ()), {}
        for glob in globs:
            own = pattern = glob.removeprefix(f"{model}/")
            if kind == "operators":  # in any case, and with or without their domain
                names = [name.lower() for name in names]
                pattern = own.lower().replace("::", ".").rpartition(".")[2]
            if pattern in names or any(fnmatchcase(name, pattern) for name in names):
                found[glob] = own
        return found
