"""Folders of ONNX models, which may hold a checkpoint too. This module fits `FormatModule`."""

import filecmp
import gc
import math
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from narrowcast.api.part_options import Names, PartOptions
from narrowcast.errors import InputError, NoGainError, ResultError, UsageError
from narrowcast.formats import onnx
from narrowcast.formats.onnx.folder import VARIANT, Part, data_files, part_at, why_copied
from narrowcast.options import Checks, Options, Overrides
from narrowcast.results import Comparison, Difference, Report, Verification, worst_of
from narrowcast.storage.folders import is_weights, list_files, onnx_names
from narrowcast.storage.output import staged
from narrowcast.storage.permissions import copy_file
from narrowcast.storage.tensor import Tensor

CHECKPOINT = "checkpoint"  # the name of the part that all shards make up
SHARD = re.compile(r"\.safetensors$|pytorch_model.*\.bin$", re.IGNORECASE)
FLOAT32 = re.compile(r"(?<![a-z])f(p|loat)?32", re.IGNORECASE)
SMALL = 0.2  # of the models' bytes: so much may fail to convert, and is then copied


def convert(source: Path, destination: Path, options: Options) -> Report:
    if is_weights(destination.name) and not destination.is_dir():
        raise UsageError(f"{destination}: a folder converts to a folder; name one of its files")
    with staged([destination], [source, *files(source)], overwrite=options.overwrite) as [output]:
        job = _Conversion(source, options)
        try:
            job.write(output)
        except ResultError as refusal:
            refusal.report = job.report(None)
            raise
    report = job.report(destination)
    if job.forced_miss:
        job.forced_miss.report = report
        raise job.forced_miss
    return report


def tensors(source: Path, options: Options) -> list[Tensor]:
    names = list_files(source)
    found = [
        replace(tensor, name=f"{part.name}/{tensor.name}")
        for part in _parts(source, names)
        if part.is_readable
        for tensor in onnx.tensors(source / part.name, options)
    ]
    return found + _checkpoint_tensors(source, names, options)


def files(source: Path) -> list[Path]:
    return [source / name for name in list_files(source)]


def compare(first: Path, second: Path, options: Options) -> Comparison:
    """Run each model of `first` against the one of the same name in `second`."""
    from narrowcast.api.tensor_comparison import compare_tensors
    from narrowcast.formats.onnx.comparison import compare_models

    names, theirs = list_files(first), list_files(second)
    parts = [part for part in _parts(first, names) if part.is_readable]
    part_options = PartOptions(options, [_names(part) for part in parts])
    results, same, missing = [], [], []
    for part in parts:
        if part.name not in theirs:
            missing.append(Difference(str(part.name), math.inf, problem="only in the first folder"))
        elif all(n in theirs and filecmp.cmp(first / n, second / n, False) for n in part.files):
            same.append(str(part.name))
        else:
            pair = first / part.name, second / part.name
            result = part_options.run(str(part.name), partial(compare_models, *pair))
            results.append(replace(result, first=pair[0], second=pair[1], part=str(part.name)))
    part_options.refuse_unused_samples()
    if stored := _checkpoint_tensors(first, names, options):
        others = _checkpoint_tensors(second, theirs, options)
        plain = replace(options, checks=Checks(tolerance=options.checks.tolerance))
        result = compare_tensors(stored, others, plain, checkpoints=True)
        results.append(replace(result, part=CHECKPOINT))
    return Comparison(
        first,
        second,
        max((result.tolerance for result in results), default=options.checks.tolerance_for(())),
        missing + [d for result in results for d in _qualified(result.part, result.differences)],
        not missing and all(result.passed for result in results),
        notes=[f"The same in both folders: {', '.join(same)}."] if same else [],
        parts=results,
    )


class _Conversion:
    """Converts a folder's models one after another, so that only one is in memory."""

    def __init__(self, source: Path, options: Options) -> None:
        self._source, self._files = source, list_files(source)
        self._parts, self._shards = _parts(source, self._files), _shards(self._files)
        self._reports: list[Report] = []
        self._notes: list[str] = []
        self._size_after = 0
        self.forced_miss: ResultError | None = None  # written all the same, as --force asks
        asked = options.policy.overrides
        self._copied = {
            part.name: reason
            for part in self._parts
            if (reason := _why_left(part, asked) or why_copied(part, self._parts, options.policy))
        }
        _refuse_other_plan(source, asked, self._parts)
        keep = (g for g in asked.keep if not any(_names_file(g, part) for part in self._parts))
        policy = replace(options.policy, overrides=replace(asked, keep=tuple(keep)))
        self._options = replace(options, policy=policy, overwrite=False)
        wanted = [part for part in self._parts if part.name not in self._copied]
        if not any(target.is_float for target in policy.targets.values()):
            self._shards = []  # integers matter in a graph, and a checkpoint has few
        self._allowance = SMALL * self._size([*self._shards, *(f for p in wanted for f in p.files)])
        stored = [tensor.name for tensor in _checkpoint_tensors(source, self._shards, Options())]
        self._part_options = PartOptions(
            self._options, [*map(_names, wanted), Names(CHECKPOINT, stored)]
        )

    def write(self, output: Path) -> None:
        owned = {file for part in self._parts for file in part.files}
        if not (self._shards and self._convert_checkpoint(output, owned)):
            self._copy(output, set(self._files) - owned)
        self._convert_models(output)
        self._part_options.refuse_unused_samples()
        left = (part for part in self._parts if part.name in self._copied)
        self._copy(output, {file for part in left for file in part.files})
        if self._options.policy.io != "keep":
            from narrowcast.formats.onnx.folder_state import refuse_mismatch, update_configs

            changes = [
                (part, part_at(output, part.name)) for part in self._parts if part.is_readable
            ]
            refuse_mismatch(self._source, changes)
            self._notes += update_configs(output, changes)
        if named := [r.part for r in self._reports if not r.copied and FLOAT32.search(r.part)]:
            self._notes.append(
                f"Converted, though the name says float32: {', '.join(named)}. Names stay, as "
                "loaders and configs rely on them; rename these if nothing does."
            )
        self._size_after = sum(file.stat().st_size for file in output.rglob("*") if file.is_file())

    def report(self, destination: Path | None) -> Report:
        size = self._size(self._files)
        for report in self._reports:
            inner = "" if report.part == CHECKPOINT else report.part
            report.destination = destination and destination / inner
        models = [r for r in self._reports if r.part != CHECKPOINT and not r.copied]
        counted = [(r.traffic_before, r.traffic_after) for r in models]
        traffic = [(before, after) for before, after in counted if before and after]
        return Report(
            "folder",
            self._source,
            destination,
            size,
            self._size_after or size,
            [],
            _overall(models or [r for r in self._reports if not r.copied]),
            self._notes,
            traffic_before=sum(before for before, _ in traffic) or None,
            traffic_after=sum(after for _, after in traffic) or None,
            parts=sorted(self._reports, key=lambda report: report.part),
        )

    def _attempt(self, name: str, size: int, job: Callable[[Options], Report]) -> str:
        """Convert one part. If it fails and is small, return the cause, for it to be copied."""
        try:
            report = self._part_options.run(name, job)
        except ResultError as refusal:
            report = refusal.report or Report("onnx", self._source / name, None, size, size, [])
            if report.destination:
                self.forced_miss = refusal
            elif size <= self._allowance:
                self._allowance -= size
                return str(refusal).removeprefix(f"{report.source}: ")
            else:
                self._reports.append(replace(report, part=name))
                is_one_of_many = name != CHECKPOINT and (self._parts[1:] or self._shards)
                advice = f"; --keep {name} copies that model" if is_one_of_many else ""
                raise type(refusal)(f"{refusal}{advice}") from refusal
        self._reports.append(replace(report, part=name))
        gc.collect()  # a graph is full of cycles
        return ""

    def _convert_models(self, output: Path) -> None:
        wanted = [part for part in self._parts if part.name not in self._copied]
        # The largest first: if that one fails, no time goes into the others.
        for part in sorted(wanted, key=lambda part: -self._size(part.files)):
            job = partial(self._convert, part, output)
            if cause := self._attempt(str(part.name), self._size(part.files), job):
                self._copied[part.name] = cause
        self._reports += [
            self._as_copied(part, self._copied[part.name])
            for part in self._parts
            if part.name in self._copied
        ]
        if not (wanted or self._shards or self._is_converted_already()):
            raise NoGainError(
                f"{self._source}: every model would only be copied; convert one of them by its "
                "own name, which gives the result a new one"
            )

    def _is_converted_already(self) -> bool:
        targets = set(self._options.policy.targets.values())
        narrow = [part for part in self._parts if part.is_narrow]
        return self._options.policy.io == "keep" and any(targets & set(p.stored) for p in narrow)

    def _convert(self, part: Part, output: Path, options: Options) -> Report:
        places = data_files(part, self._parts, self._files)
        options = replace(options, data_files={self._source / f: to for f, to in places.items()})
        return onnx.convert(self._source / part.name, output / part.name, options)

    def _convert_checkpoint(self, output: Path, owned: set[PurePosixPath]) -> bool:
        from narrowcast.formats import checkpoints

        def job(options: Options) -> Report:
            overrides = replace(options.policy.overrides, plan=None, rewrites=())
            options = replace(
                options,
                policy=replace(options.policy, io="keep", overrides=overrides),
                tensors=replace(options.tensors, leave=frozenset(map(str, owned))),
            )
            return checkpoints.convert(self._source, output, options)

        size = self._size(self._shards)
        if cause := self._attempt(CHECKPOINT, size, job):
            copied = Report(CHECKPOINT, self._source, None, size, size, [], part=CHECKPOINT)
            self._reports.append(replace(copied, copied=cause))
            return False
        self._reports[-1].size_before = size
        self._reports[-1].size_after = sum(
            (output / name).stat().st_size for name in _shards(list_files(output))
        )
        return True

    def _copy(self, output: Path, names: set[PurePosixPath]) -> None:
        for done, name in enumerate(sorted(names)):
            self._options.progress("Copying", done, len(names))
            (output / name).parent.mkdir(parents=True, exist_ok=True)
            copy_file(self._source / name, output / name)

    def _as_copied(self, part: Part, reason: str) -> Report:
        size, path = self._size(part.files), self._source / part.name
        return Report("onnx", path, None, size, size, [], part=str(part.name), copied=reason)

    def _size(self, names: Iterable[PurePosixPath]) -> int:
        return sum((self._source / name).stat().st_size for name in names)


def _names(part: Part) -> Names:
    return Names(str(part.name), part.names, part.operators, part.outputs)


def _names_file(glob: str, part: Part) -> bool:
    spellings = (str(part.name), part.name.name)
    return glob.lower().endswith(".onnx") and any(
        n == glob or fnmatchcase(n, glob) for n in spellings
    )


def _why_left(part: Part, overrides: Overrides) -> str:
    if any(_names_file(glob, part) for glob in overrides.keep):
        return "--keep"
    planned = overrides.parts.get(str(part.name))
    return "--plan" if planned and planned.plan is None else ""


def _refuse_other_plan(source: Path, overrides: Overrides, parts: list[Part]) -> None:
    planned = set(overrides.parts) - {CHECKPOINT}
    if overrides.plan is not None and planned != {str(part.name) for part in parts}:
        raise InputError(f"{source}: --plan was made for other models; make one for this folder")


def _parts(folder: Path, names: list[PurePosixPath]) -> list[Part]:
    """People fetch only the weights that they use, and Git leaves stand-ins for the others."""
    has_checkpoint = bool(_shards(names))
    return [
        part_at(folder, name, optional=has_checkpoint or bool(VARIANT.search(str(name))))
        for name in onnx_names(names)
    ]


def _shards(names: list[PurePosixPath]) -> list[PurePosixPath]:
    """Beside ONNX models, other tensor files are data such as voices or samples, not weights."""
    return [name for name in names if SHARD.search(name.name) and is_weights(name.name)]


def _checkpoint_tensors(folder: Path, names: list[PurePosixPath], options: Options) -> list[Tensor]:
    if not _shards(names):
        return []
    from narrowcast.formats import checkpoints

    return checkpoints.tensors(folder, options)


def _qualified(part: str, differences: list[Difference]) -> list[Difference]:
    return [replace(difference, name=f"{part}/{difference.name}") for difference in differences]


def _overall(reports: list[Report]) -> Verification:
    """The verdict on the whole is the worst of its parts'."""
    checks = {r.part: r.verification or Verification("skipped", "it was not run") for r in reports}
    if not checks:
        return Verification("skipped", "no model changed")
    name = worst_of(checks)
    worst, every = checks[name], checks.values()
    reasons = {check.reason for check in every}
    return Verification(
        worst.status,
        worst.reason and (f"{name}: {worst.reason}" if len(reasons) > 1 else worst.reason),
        "made-up" if any(check.inputs == "made-up" for check in every) else worst.inputs,
        max(check.batches for check in every),
        worst.tolerance,
        [d for part, check in checks.items() for d in _qualified(part, check.outputs)],
        device=worst.device,
        steps=max(check.steps for check in every),
        narrow_sum_error=max(filter(None, (c.narrow_sum_error for c in every)), default=None),
    )
