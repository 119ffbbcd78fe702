"""Writing a folder's result.

Each model is converted under its own name, one after another so that only one is in memory. Then
it gets its names as a variant, if any. What no result has replaced is copied.
"""

import gc
import shutil
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from narrowcast.api.folder_contents import Folder
from narrowcast.api.part_options import CHECKPOINT, PartOptions
from narrowcast.errors import InputError, NoGainError, ResultError, UsageError
from narrowcast.formats import checkpoints
from narrowcast.formats.checkpoints.checkpoint import CheckpointConversion
from narrowcast.numeric.formats import FLOAT32
from narrowcast.options import Options
from narrowcast.results import Report, Verification, combined
from narrowcast.storage.folders import list_folder, size_of_files
from narrowcast.storage.names import Name, copies, is_weights, listing, variant_of
from narrowcast.storage.permissions import copy_file

if TYPE_CHECKING:
    from narrowcast.formats.onnx.folder import Part

SMALL = 0.2  # of the models' bytes: so much may fail to convert, and is then copied


def is_for_checkpoints(options: Options) -> bool:
    """Whether the options are those that no ONNX model takes. These are then only copied."""
    policy, tensors = options.policy, options.tensors
    eight_bit = any(target.is_float and target.bits == 8 for target in policy.targets.values())
    return any((policy.scaled, policy.dequantize, eight_bit, tensors.safetensors, tensors.layout))


class FolderConversion:
    def __init__(self, source: Path, output: Path, options: Options) -> None:
        policy, asked = options.policy, options.policy.overrides
        self.folder = folder = Folder(source, asked.keep, graphs=not is_for_checkpoints(options))
        self.source, self.output, self.label = source, output, _variant_label(options)
        keep = tuple(glob for glob in asked.keep if glob not in folder.kept_by)
        policy = replace(policy, overrides=replace(asked, keep=keep))
        self.options = replace(options, policy=policy, overwrite=False)
        self.forced_miss: ResultError | None = None  # written all the same, as --force asks
        self._reports: dict[str, Report] = {}
        self._notes = ["The size includes the source's models, which stay."] * options.variant
        self._replaced: set[Name] = set()  # the source's files that the result does without
        self._renewed: list[Name] = []  # the earlier variants among those
        self._size = self._failed_size = 0  # of the models that are to be converted

    def write(self) -> None:
        folder = self.folder
        if folder.parts or folder.unreadable:
            self._convert_parts()
        else:
            self._check_the_rest(folder.shards)
            self._convert_checkpoint(self.options)
        self._copy(set(folder.files) - self._replaced)
        if self._renewed:
            self._notes.append(f"The result replaces an earlier one: {listing(self._renewed)}.")
        if folder.left_out:
            self._notes.append(f"Left out, as no part of a model: {listing(folder.left_out)}.")

    def report(self, destination: Path | None) -> Report:
        parts = [replace(report, part=name) for name, report in self._reports.items()]
        for part in parts:
            inner = part.destination.relative_to(self.output) if part.destination else None
            part.destination = destination and inner and destination / inner
        if list(self._reports) == [CHECKPOINT]:
            report = replace(parts[0], source=self.source, part="")
        else:
            converted = [part for part in parts if not part.copied]
            graphs = [part for part in converted if part.part != CHECKPOINT]
            counted = [part for part in graphs if part.traffic_before and part.traffic_after]
            report = Report("folder", self.source, None, 0, 0, [], _overall(graphs or converted))
            report.traffic_before = sum(part.traffic_before or 0 for part in counted) or None
            report.traffic_after = sum(part.traffic_after or 0 for part in counted) or None
            report.parts = sorted(parts, key=lambda part: part.part)
        report.destination, report.notes = destination, report.notes + self._notes
        report.size_before = report.size_after = self.folder.size(self.folder.files)
        if destination:
            report.size_after = size_of_files(self.output, list_folder(self.output).files)
        return report

    def _convert_parts(self) -> None:
        """The ONNX models, and the checkpoint beside them."""
        folder, policy = self.folder, self.options.policy
        # Integers matter in a graph, and a checkpoint has few.
        to_floats = any(target.is_float for target in policy.targets.values())
        shards, graphs = folder.shards if to_floats else [], self._wanted_graphs(to_floats)
        targets = set(policy.targets.values())
        is_done = any(part.is_narrow and targets & set(part.stored) for part in folder.parts)
        if not (shards or graphs) and not (is_done and policy.io == "keep"):
            raise NoGainError(
                f"{self.source}: every model would only be copied; convert one of them by its "
                "own name, which gives the result a new one"
            )
        stored = {t.name for t in checkpoints.tensors(self.source, Options())} if shards else None
        options = PartOptions(self.options, graphs, stored)
        self._check_the_rest(folder.files_of([*shards, *(part.name for part in graphs)]))
        if shards:
            own = options.of(CHECKPOINT)  # less what is for graphs
            overrides = replace(own.policy.overrides, plan=None, rewrites=())
            policy = replace(own.policy, io="keep", overrides=overrides)
            self._convert_checkpoint(replace(own, policy=policy))
        # The largest first: if that one fails, no time goes into the others.
        graphs.sort(key=lambda part: -folder.size(part.files))
        converted = [p for p in graphs if self._convert_graph(p, options.of(str(p.name)))]
        self._notes += options.unused_samples()
        self._finish_graphs(converted)

    def _wanted_graphs(self, to_floats: bool) -> list[Part]:
        """The others are reported as copied."""
        from narrowcast.formats.onnx.folder import why_copied

        folder, asked = self.folder, self.options.policy.overrides
        for name in folder.unreadable:
            self._report_copy(str(name), folder.size([name]), "not a readable model")
        for part in folder.parts:
            planned = asked.parts.get(str(part.name))
            if reason := (
                (part.name in folder.kept and "--keep")
                or (to_floats and why_copied(part, folder.parts))
                or (planned and planned.plan is None and "--plan")
            ):
                self._report_copy(str(part.name), folder.size(part.files), str(reason))
        graphs = [part for part in folder.parts if str(part.name) not in self._reports]
        # A plan leaves out the earlier variants that it replaced.
        planned_names, names = asked.parts.keys() - {CHECKPOINT}, {str(p.name) for p in graphs}
        if asked.plan is not None and not names <= planned_names <= names | self._reports.keys():
            raise InputError(f"{self.source}: --plan was made for other models; make one for these")
        return graphs

    def _check_the_rest(self, wanted: Iterable[Name]) -> None:
        """Name the weights that cannot be converted, and refuse if they are the main ones."""
        folder, self._size = self.folder, self.folder.size(wanted)
        known = folder.files_of(
            {*folder.shards, *folder.unreadable, *(p.name for p in folder.parts)}
        )
        others = {name for name in folder.files if is_weights(name.name)} - known
        for name in sorted(others - folder.kept - copies(folder.files)):
            if 0 < self._size < SMALL * folder.size([name]) and name.suffix not in (".npy", ".npz"):
                raise NoGainError(
                    f"{self.source}: {name} is its largest model, and could only be copied; save "
                    f"it as safetensors or ONNX, or pass --keep {name} to convert only the rest"
                )
        if others:
            self._notes.append(f"Copied but not converted: {listing(others)}.")

    def _attempt(self, name: str, size: int, job: Callable[[], Report]) -> bool:
        """Convert one model. If it fails and is small, it is to be copied, and this is False."""
        try:
            self._reports[name] = job()
        except ResultError as refusal:
            report = refusal.report or Report("onnx", self.source / name, None, size, size, [])
            self._reports[name] = report
            if report.destination:
                self.forced_miss = refusal
                return True
            self._failed_size += size
            if self._failed_size > SMALL * self._size or not self.folder.parts:
                is_one_of_many = name != CHECKPOINT and size < self._size
                advice = f"; --keep {name} copies that model" if is_one_of_many else ""
                raise type(refusal)(f"{refusal}{advice}", report) from refusal
            self._report_copy(name, size, str(refusal).removeprefix(f"{report.source}: "))
            return False
        return True

    def _report_copy(self, name: str, size: int, reason: str) -> None:
        format, inner = (CHECKPOINT, "") if name == CHECKPOINT else ("onnx", name)
        paths = self.source / inner, self.output / inner
        self._reports[name] = Report(format, *paths, size, size, [], copied=reason)

    def _convert_checkpoint(self, options: Options) -> None:
        folder = self.folder
        sources = {name for name in folder.shards if variant_of(name.name) != self.label}
        earlier = folder.earlier_variants(sources, self.label)
        earlier = [name for name in earlier if f".{self.label}" in name.name]  # as loaders spell it
        apart = folder.files_of({*earlier, *(part.name for part in folder.parts)})
        names, shards = (
            [n for n in each if n not in apart] for each in (folder.files, folder.shards)
        )
        source = self.source.absolute() if options.tensors.executor else self.source  # for workers
        job = CheckpointConversion(source, names, shards, self.output, options)
        self._copy(job.others)  # the written model is loaded with its tokenizer and settings
        if not self._attempt(CHECKPOINT, folder.size(shards), job.convert):
            shutil.rmtree(self.output)  # the checkpoint comes first, so no other model is there yet
            return
        job.add_variant(self.label, earlier, self._reports[CHECKPOINT])
        self._renewed += earlier
        self._replaced |= {*earlier, *(() if options.variant else set(names) - set(job.others))}

    def _convert_graph(self, part: Part, options: Options) -> bool:
        from narrowcast.formats import onnx
        from narrowcast.formats.onnx.folder import data_files

        gc.collect()  # the last model's graph is full of cycles
        places = data_files(part, self.folder.parts, self.folder.files)
        options = replace(options, data_files={self.source / f: to for f, to in places.items()})
        job = partial(onnx.convert, self.source / part.name, self.output / part.name, options)
        return self._attempt(str(part.name), self.folder.size(part.files), job)

    def _finish_graphs(self, converted: list[Part]) -> None:
        """Give the results their names as variants, and keep the folder in step with them."""
        from narrowcast.formats.onnx import loaders
        from narrowcast.formats.onnx.folder import part_at, refuse_mismatch

        folder, output, io = self.folder, self.output, self.options.policy.io
        if io != "keep":
            after = {part.name: part_at(output, part.name) for part in converted}
            refuse_mismatch(self.source, [(p, after.get(p.name, p)) for p in folder.parts])
        names = {part.name: self._add_graph_variants(part.name) for part in converted}
        copied = [Name(name) for name, report in self._reports.items() if report.copied]
        self._replaced |= folder.files_of(
            {*self._renewed, *(() if self.options.variant else names)}
        )
        self._replaced -= folder.files_of(copied)  # data that a copied model reads too
        self._copy(set(folder.files) - self._replaced)
        new = [name for old, own in names.items() for name in own if name != old or io != "keep"]
        self._notes += loaders.update_js_configs(output, [part_at(output, name) for name in new])
        if names:
            written = {old: own[-1] for old, own in names.items()}
            plain = [name for name in copied if name.suffix and not variant_of(str(name))]
            self._notes.append(loaders.how_to_load(output, written, plain, io))

    def _add_graph_variants(self, model: Name) -> list[Name]:
        """Write a result in place of any earlier one, or move it there. Gives its names."""
        from narrowcast.formats.onnx import loaders

        new = loaders.variant_name(self.source, model, self.label) if self.label else model
        earlier = self.folder.earlier_variants([model], variant_of(new.name) if self.label else "")
        planned = self.options.policy.overrides.parts  # a plan names only those that stayed
        earlier = [n for n in earlier if self._reports[str(n)].copied and str(n) not in planned]
        is_moved = self.options.variant and new != model
        if is_moved and (new in self.folder.kept or (self.output / new).exists()):
            raise UsageError(
                f"{self.source}: {new} is needed for a result, and for another model; "
                "leave out --variant, or move one of them away"
            )
        names = [*(name for name in earlier if name != new or not is_moved), *[new] * is_moved]
        loaders.write_variants(self.output, model, names, move=is_moved)
        if (settings := Name(f"{model}.json")) in self.folder.files:  # as a Piper voice has
            for name in names:
                copy_file(self.source / settings, self.output / f"{name}.json")
        for name in earlier:
            del self._reports[str(name)]
        self._renewed += earlier
        self._reports[str(model)].destination = self.output / (new if is_moved else model)
        return names if is_moved else [model, *names]

    def _copy(self, names: Iterable[Name]) -> None:
        """Those that the result does not have yet."""
        missing = sorted(name for name in names if not (self.output / name).exists())
        for done, name in enumerate(missing):
            self.options.progress("Copying", done, len(missing))
            copy_file(self.source / name, self.output / name)


def _variant_label(options: Options) -> str:
    """What sets the results' names apart as a variant. Empty if they cannot be one."""
    policy, target = options.policy, options.policy.targets.get(FLOAT32)
    if target and not (policy.scaled or policy.dequantize or options.tensors.layout):
        return target.short_name
    if options.variant:
        raise UsageError(
            "--variant shares the source's config, so it takes a plain float type, without "
            "--dequantize or --layout; leave it out"
        )
    return ""


def _overall(parts: list[Report]) -> Verification:
    unrun = Verification("skipped", "it was not run")
    checks = {part.part: part.verification or unrun for part in parts}
    return combined(checks) if checks else Verification("skipped", "no model changed")
