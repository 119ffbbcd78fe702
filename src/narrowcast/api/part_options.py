"""The options of a job on a folder, divided so that each model gets those that concern it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from narrowcast.errors import InputError
from narrowcast.options import Checks, Options, Overrides, Sample, matching
from narrowcast.storage.names import Name, listing

if TYPE_CHECKING:
    from narrowcast.formats.onnx.folder import Part

# The fields that hold globs or are keyed by them: their option, and the field of `Names` to match
OVERRIDES = {
    "keep": ("--keep", "items"),
    "force": ("--force", "items"),
    "keep_op": ("--keep-op", "operators"),
}
CHECKS = {
    "tolerances": ("--tolerance", "outputs"),
    "output_kinds": ("--measure", "outputs"),
    "input_kinds": ("--input-kind", "inputs"),
    "input_shapes": ("--input-shape", "inputs"),
}


class Names(Struct, frozen=True):
    """What the user's options can name in one model."""

    model: str  # its path in the folder, which may come before any name, as in `m.onnx/weight`
    items: Collection[str]
    operators: Collection[str] = ()
    inputs: Collection[str] = ()
    outputs: Collection[str] = ()

    def among(self, globs: Iterable[str], field: str) -> dict[str, str]:
        """The globs that match, each with its spelling for this model."""
        names, found = getattr(self, field), {}
        for glob in globs:
            own = pattern = glob.removeprefix(f"{self.model}/")
            if field == "operators":  # in any case, and with or without their domain
                names = [name.lower() for name in names]
                pattern = own.lower().replace("::", ".").rpartition(".")[2]
            if pattern in names or any(fnmatchcase(name, pattern) for name in names):
                found[glob] = own
        return found


class PartOptions:
    """A name or a sample need suit only one of the models. One that suits none is a mistake."""

    def __init__(self, options: Options, models: list[Names]) -> None:
        self._options, self._models = options, {names.model: names for names in models}
        # For each sample, why each of its files suits no model so far. None once one has used it.
        self._samples: dict[int, dict[str, InputError | None]] = defaultdict(dict)
        for group, table in ((options.policy.overrides, OVERRIDES), (options.checks, CHECKS)):
            for field, (flag, kind) in table.items():
                globs = getattr(group, field)
                used = {glob for names in models for glob in names.among(globs, kind)}
                matching((glob for glob in globs if glob not in used), (), flag)

    def of(self, model: str) -> Options:
        options, names = self._options, self._models[model]
        asked = options.policy.overrides
        overrides = replace(
            asked.parts.get(model, asked), parts={}, **_own(asked, OVERRIDES, names)
        )
        checks = replace(options.checks, **_own(options.checks, CHECKS, names))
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


def _own(
    group: Overrides | Checks, table: dict[str, tuple[str, str]], names: Names
) -> dict[str, Any]:
    """The group's fields, with only the globs that match in this model."""
    fields: dict[str, Any] = {}
    for field, (_, kind) in table.items():
        spellings = names.among(given := getattr(group, field), kind)
        if isinstance(given, tuple):
            fields[field] = tuple(spellings.values())
        else:
            fields[field] = {own: given[glob] for glob, own in spellings.items()}
    return fields


def names_of(part: Part) -> Names:
    return Names(str(part.name), part.names, part.operators, part.inputs, part.outputs)
