"""Folders of any models: ONNX files, a checkpoint, or both. This module fits `FormatModule`."""

import filecmp
import math
from pathlib import Path

from msgspec.structs import replace

from narrowcast.api.folder_contents import Folder
from narrowcast.api.folder_conversion import FolderConversion
from narrowcast.api.part_options import CHECKPOINT, PartOptions
from narrowcast.errors import ResultError, UsageError
from narrowcast.formats import checkpoints
from narrowcast.inspection import Guess
from narrowcast.numeric.formats import HALVES
from narrowcast.options import Checks, Options
from narrowcast.results import Comparison, Difference, Report
from narrowcast.storage.folders import list_folder
from narrowcast.storage.names import Name, is_weights
from narrowcast.storage.output import staged
from narrowcast.storage.tensor import Tensor

files = checkpoints.files


def convert(source: Path, destination: Path, options: Options) -> Report:
    if is_weights(destination.name) and not destination.is_dir():
        raise UsageError(f"{destination}: a folder converts to a folder; name one of its files")
    with staged([destination], [source, *files(source)], overwrite=options.overwrite) as [output]:
        job = FolderConversion(source, output, options)
        try:
            job.write()
        except ResultError as refusal:
            refusal.report = refusal.report and job.report(None)
            raise
        report = job.report(destination)
    if job.forced_miss:
        job.forced_miss.report = report
        raise job.forced_miss
    return report


def tensors(source: Path, options: Options) -> list[Tensor]:
    from narrowcast.formats import onnx

    folder = Folder(source)
    found = [
        replace(tensor, name=f"{part.name}/{tensor.name}")
        for part in folder.parts
        for tensor in onnx.tensors(source / part.name, options)
    ]
    return found + (checkpoints.tensors(source, options) if folder.shards else [])


def guesses(source: Path, options: Options) -> list[Guess]:
    from narrowcast.formats import onnx

    parts = Folder(source).parts
    part_options = PartOptions(options, parts)
    return [
        replace(guess, name=f"{part.name}/{guess.name}")
        for part in parts
        for guess in onnx.guesses(source / part.name, part_options.of(str(part.name)))
    ]


def compare(first: Path, second: Path, options: Options) -> Comparison:
    """Run each model of `first` against the one of the same name in `second`, or its variant."""
    from narrowcast.api.tensor_comparison import compare_tensors
    from narrowcast.formats.onnx.comparison import compare_models
    from narrowcast.formats.onnx.folder import Part, why_copied
    from narrowcast.formats.onnx.loaders import variant_name

    ours, theirs = Folder(first), set(list_folder(second).files)
    part_options = PartOptions(options, ours.parts)
    results, same, missing = [], [], []

    def is_same(name: Name) -> bool:
        in_both = name in theirs and (first / name).exists()
        return in_both and filecmp.cmp(first / name, second / name, shallow=False)

    def counterpart(part: Part) -> Name | None:
        if not all(map(is_same, part.files)):
            return part.name
        names = sorted(variant_name(first, part.name, half.short_name) for half in HALVES)
        new = (name for name in names if name in theirs and not is_same(name))
        return None if why_copied(part, ours.parts) else next(new, None)

    for part in ours.parts:
        name = str(part.name)
        if part.name not in theirs:
            missing.append(Difference(name, math.inf, problem="only in the first folder"))
        elif not (other := counterpart(part)):
            same.append(name)
        else:
            pair = first / name, second / other
            result = compare_models(*pair, part_options.of(name))
            results.append(replace(result, first=pair[0], second=pair[1], part=name))
    notes = [f"The same in both folders: {', '.join(same)}."] * bool(same)
    notes += part_options.unused_samples()
    if ours.shards:
        stored = checkpoints.tensors(first, options)
        others = checkpoints.tensors(second, options) if Folder(second).shards else []
        plain = replace(options, checks=Checks(tolerance=options.checks.tolerance))
        result = compare_tensors(stored, others, plain, checkpoints=True)
        results.append(replace(result, part=CHECKPOINT))
    return Comparison(
        first,
        second,
        max((result.tolerance for result in results), default=options.checks.tolerance_for(())),
        missing + [replace(d, name=f"{r.part}/{d.name}") for r in results for d in r.differences],
        not missing and all(result.passed for result in results),
        notes=notes,
        parts=results,
    )
