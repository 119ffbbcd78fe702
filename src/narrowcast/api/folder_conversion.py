"""Writing a folder's result: its models one after another, so that only one is in memory."""

import gc
import shutil
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from narrowcast.api.folder_contents import Folder
from narrowcast.api.part_options import Names, PartOptions, names_of
from narrowcast.errors import InputError, NoGainError, ResultError, UsageError
from narrowcast.formats import checkpoints
from narrowcast.formats.checkpoints.checkpoint import CheckpointConversion
from narrowcast.formats.checkpoints.variants import add_variant, earlier_variant
from narrowcast.numeric.formats import FLOAT32
from narrowcast.options import Options
from narrowcast.results import Report, Verification, worst_of
from narrowcast.storage.folders import list_folder, size_of_files
from narrowcast.storage.names import (
    Name,
    copies,
    is_weights,
    listing,
    model_of,
    variant_of,
    without_variant,
)
from narrowcast.storage.permissions import copy_file

if TYPE_CHECKING:
    from narrowcast.formats.onnx.folder import Part

CHECKPOINT = "checkpoint"  # the name of the part that all shards make up
FLOAT32_LABELS = (FLOAT32.name, *FLOAT32.aliases)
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
        self.source, self.output = source, output
        self.forced_miss: ResultError | None = None  # written all the same, as --force asks
        self._label = _variant_label(options)
        self._reports: list[Report] = []
        self._notes: list[str] = []
        self._replaced: set[Name] = set()  # the source's files that the result does without

        keep = tuple(glob for glob in asked.keep if glob not in folder.kept_by)
        policy = replace(policy, overrides=replace(asked, keep=keep))
        self._options = replace(options, policy=policy, overwrite=False)
        self._has_graphs = bool(folder.parts or folder.unreadable)
        self._to_floats = any(target.is_float for target in policy.targets.values())
        self._copied = dict.fromkeys(folder.unreadable, "not a readable model")
        self._copied |= {p.name: reason for p in folder.parts if (reason := self._why_copied(p))}
        self._wanted = [part for part in folder.parts if part.name not in self._copied]
        # Beside a graph, where integers matter, a checkpoint has too few to count.
        self._shards = folder.shards if self._to_floats or not self._has_graphs else []
        self._size = size_of_files(source, {*self._shards, *_files_of(self._wanted)})
        self._allowance = SMALL * self._size
        self._refuse_other_plan()

    def write(self) -> None:
        if self._has_graphs:
            self._convert_parts()
        else:
            self._note_unconverted()
            self._convert_checkpoint(self._options)
        self._copy(set(self.folder.files) - self._replaced)
        if self._options.variant:
            self._notes.insert(0, "The size includes the source's models, which stay.")
        if self.folder.left_out:
            self._notes.append(f"Left out, as no part of a model: {listing(self.folder.left_out)}.")

    def report(self, destination: Path | None) -> Report:
        """Of a checkpoint alone, its own. Otherwise one with a part for each model."""
        before = size_of_files(self.source, self.folder.files)
        after = (
            size_of_files(self.output, list_folder(self.output).files) if destination else before
        )
        if not self._has_graphs:
            [own] = self._reports
            own.part, own.notes = "", own.notes + self._notes
            own.size_after = after if destination else own.size_after + before - own.size_before
            return replace(own, source=self.source, destination=destination, size_before=before)
        for part in self._reports:
            inner = part.destination.relative_to(self.output) if part.destination else part.part
            part.destination = destination and destination / ("" if inner == CHECKPOINT else inner)
        converted = [part for part in self._reports if not part.copied]
        graphs = [part for part in converted if part.part != CHECKPOINT]
        counted = [part for part in graphs if part.traffic_before and part.traffic_after]
        return Report(
            "folder",
            self.source,
            destination,
            before,
            after,
            [],
            _overall(graphs or converted),
            self._notes,
            traffic_before=sum(part.traffic_before or 0 for part in counted) or None,
            traffic_after=sum(part.traffic_after or 0 for part in counted) or None,
            parts=sorted(self._reports, key=lambda part: part.part),
        )

    def _why_copied(self, part: Part) -> str:
        from narrowcast.formats.onnx.folder import why_copied

        planned = self._options.policy.overrides.parts.get(str(part.name))
        if part.name in self.folder.kept:
            return "--keep"
        if reason := self._to_floats and why_copied(part, self.folder.parts):
            return reason
        return "--plan" if planned and planned.plan is None else ""

    def _refuse_other_plan(self) -> None:
        asked = self._options.policy.overrides
        models = {str(name) for name in (*self._copied, *(part.name for part in self._wanted))}
        if asked.plan is not None and asked.parts.keys() - {CHECKPOINT} != models:
            raise InputError(f"{self.source}: --plan was made for other models; make one for these")

    def _note_unconverted(self) -> None:
        """Name the weights that no model converts, and refuse if these are the main ones."""
        folder = self.folder
        known = {*folder.shards, *folder.unreadable, *folder.kept, *_files_of(folder.parts)}
        others = {name for name in folder.files if is_weights(name.name)} - known
        models = others - copies(folder.files)
        if is_for_checkpoints(self._options):
            models = {name for name in models if ".onnx" not in name.name}
        for name in sorted(name for name in models if name.suffix not in (".npy", ".npz")):
            if 0 < self._size < SMALL * size_of_files(self.source, [name]):
                raise NoGainError(
                    f"{self.source}: {name} is its largest model, and could only be copied; save "
                    f"it as safetensors or ONNX, or pass --keep {name} to convert only the rest"
                )
        if others:
            self._notes.append(f"Copied but not converted: {listing(others)}.")

    def _convert_parts(self) -> None:
        """The ONNX models, and the checkpoint beside them."""
        models = [names_of(part) for part in self._wanted]
        if self._shards:
            stored = checkpoints.tensors(self.source, Options())
            models.append(Names(CHECKPOINT, {tensor.name for tensor in stored}))
        elif not self._wanted and not self._is_converted_already():
            raise NoGainError(
                f"{self.source}: every model would only be copied; convert one of them by its "
                "own name, which gives the result a new one"
            )
        options = PartOptions(self._options, models)
        self._note_unconverted()
        if self._shards:
            own = options.of(CHECKPOINT)
            overrides = replace(
                own.policy.overrides, plan=None, rewrites=()
            )  # these are for graphs
            self._convert_checkpoint(
                replace(own, policy=replace(own.policy, io="keep", overrides=overrides))
            )
        sizes = {part.name: size_of_files(self.source, part.files) for part in self.folder.parts}
        # The largest first: if that one fails, no time goes into the others.
        for part in sorted(self._wanted, key=lambda part: -sizes[part.name]):
            job = partial(self._convert_graph, part, options.of(str(part.name)))
            if cause := self._attempt(str(part.name), sizes[part.name], job):
                self._copied[part.name] = cause
        self._notes += options.unused_samples()
        self._finish_graphs([part for part in self._wanted if part.name not in self._copied])
        for name, reason in self._copied.items():
            size = sizes.get(name) or size_of_files(self.source, [name])
            copied = Report("onnx", self.source / name, None, size, size, [], part=str(name))
            self._reports.append(replace(copied, copied=reason))

    def _is_converted_already(self) -> bool:
        targets = set(self._options.policy.targets.values())
        done = any(part.is_narrow and targets & set(part.stored) for part in self.folder.parts)
        return done and self._options.policy.io == "keep"

    def _attempt(self, name: str, size: int, job: Callable[[], Report]) -> str:
        """Convert one part. If it fails and is small, return the cause, for it to be copied."""
        try:
            report = job()
        except ResultError as refusal:
            report = refusal.report or Report("onnx", self.source / name, None, size, size, [])
            if report.destination:
                self.forced_miss = refusal
            elif self._has_graphs and size <= self._allowance:
                self._allowance -= size
                return str(refusal).removeprefix(f"{report.source}: ")
            else:
                self._reports.append(replace(report, part=name))
                is_one_of_many = name != CHECKPOINT and size < self._size
                advice = f"; --keep {name} copies that model" if is_one_of_many else ""
                raise type(refusal)(f"{refusal}{advice}", report) from refusal
        self._reports.append(replace(report, part=name))
        if self._has_graphs:
            gc.collect()  # a graph is full of cycles
        return ""

    def _convert_checkpoint(self, options: Options) -> None:
        folder, output = self.folder, self.output
        earlier = earlier_variant(folder.files, folder.shards, self._label) - folder.kept
        names = sorted(set(folder.files) - _files_of(folder.parts) - {*folder.unreadable} - earlier)
        shards = [name for name in folder.shards if name not in earlier]
        source = self.source.absolute() if options.tensors.executor else self.source  # for workers
        job = CheckpointConversion(source, names, shards, output, options)
        self._copy(job.others)  # the written model is loaded with its tokenizer and settings
        size = size_of_files(self.source, shards)
        if cause := self._attempt(CHECKPOINT, size, partial(checkpoints.convert_folder, job)):
            shutil.rmtree(output)  # the checkpoint comes first, so no other model is there yet
            copied = Report(CHECKPOINT, self.source, None, size, size, [], part=CHECKPOINT)
            self._reports.append(replace(copied, copied=cause))
            return
        self._replaced |= earlier
        if options.variant:
            added = add_variant(output, job.new_names.values(), self._label, move=True)
            self._refuse_clash(added)
            # The source's weights stay, and so must its configs.
            configs = tuple(str(model.config_name) for model in job.models if model.config_name)
            for config in configs:
                (output / config).unlink()
            own = self._reports[-1]
            own.notes = [note for note in own.notes if not note.startswith(configs)]
            self._notes.append(
                f'Load the result with from_pretrained(..., variant="{self._label}").'
            )
        else:
            self._replaced |= set(names).difference(job.others)
            stale = set(map(model_of, earlier))
            plain = (
                n for n in job.new_names.values() if model_of(n) in stale and not variant_of(n.name)
            )
            self._note_renewed(add_variant(output, plain, self._label, move=False))

    def _convert_graph(self, part: Part, options: Options) -> Report:
        from narrowcast.formats import onnx
        from narrowcast.formats.onnx.folder import data_files

        places = data_files(part, self.folder.parts, self.folder.files)
        options = replace(options, data_files={self.source / f: to for f, to in places.items()})
        return onnx.convert(self.source / part.name, self.output / part.name, options)

    def _finish_graphs(self, converted: list[Part]) -> None:
        """Give the results their names as variants, and keep the folder in step with them."""
        from narrowcast.formats.onnx import loaders
        from narrowcast.formats.onnx.folder import part_at, refuse_mismatch

        output, options, results = self.output, self._options, []
        if options.policy.io != "keep":
            after = {part.name: part_at(output, part.name) for part in converted}
            refuse_mismatch(self.source, [(p, after.get(p.name, p)) for p in self.folder.parts])
            results = [] if options.variant else list(after.values())
        written = {}
        for part in converted:
            added = self._add_graph_variants(part) if self._label else []
            written[part.name] = added[0] if added else part.name
            results += (part_at(output, name) for name in added)
        # A data file goes only if no model that is copied reads it.
        staying = (part for part in self.folder.parts if part.name in self._copied)
        self._replaced |= set() if options.variant else _files_of(converted)
        self._replaced -= _files_of(staying)
        self._copy(set(self.folder.files) - self._replaced)
        self._notes += loaders.update_js_configs(output, results)
        if misnamed := [
            name for name in written.values() if variant_of(str(name)) in FLOAT32_LABELS
        ]:
            self._notes.append(
                f"Converted, though the name says float32: {listing(misnamed)}. Rename these if "
                "no config names them."
            )
        if written:
            left = [name for name in self._copied if not variant_of(str(name))]
            self._notes.append(loaders.how_to_load(output, written, left, options.policy.io))

    def _add_graph_variants(self, part: Part) -> list[Name]:
        """Under --variant, move a result to its new name. Any earlier result is replaced too."""
        from narrowcast.formats.onnx import loaders

        folder, output = self.folder, self.output
        new = loaders.variant_name(self.source, part.name, self._label)
        earlier = [name for name in self._copied if _is_same_variant(name, new)]
        earlier = [name for name in earlier if name not in folder.kept]
        is_moved = self._options.variant and new != part.name
        names = list(dict.fromkeys([new] * is_moved + earlier))
        for name in earlier:
            del self._copied[name]
        self._replaced |= {*earlier, *_files_of(p for p in folder.parts if p.name in earlier)}
        self._refuse_clash(names, output)
        for name in names:
            files = loaders.write_variant(output, part.name, name)
            if (settings := Name(f"{part.name}.json")) in folder.files:  # as a Piper voice has
                copy_file(self.source / settings, output / f"{name}.json")
        if is_moved:
            for file in files:
                file.unlink()
            next(r for r in self._reports if r.part == str(part.name)).destination = output / new
        self._note_renewed(earlier)
        return names

    def _refuse_clash(self, names: list[Name], taken: Path | None = None) -> None:
        for name in names:
            if name in self.folder.kept or (taken and (taken / name).exists()):
                raise UsageError(
                    f"{self.source}: {name} is needed for a result, and for another model; "
                    "leave out --variant, or move one of them away"
                )

    def _note_renewed(self, names: list[Name]) -> None:
        if names:
            self._notes.append(f"An earlier conversion is replaced by this one: {listing(names)}.")

    def _copy(self, names: Iterable[Name]) -> None:
        """Those that the result does not have yet."""
        missing = sorted(name for name in names if not (self.output / name).exists())
        for done, name in enumerate(missing):
            self._options.progress("Copying", done, len(missing))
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


def _is_same_variant(a: Name, b: Name) -> bool:
    """Loaders spell names in their own ways, as `model_fp16.onnx` and `model.fp16.onnx`."""
    return len({(n.parent, without_variant(n.name), variant_of(n.name)) for n in (a, b)}) == 1


def _files_of(parts: Iterable[Part]) -> set[Name]:
    return {file for part in parts for file in part.files}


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
        [replace(d, name=f"{part}/{d.name}") for part, c in checks.items() for d in c.outputs],
        device=worst.device,
        steps=max(check.steps for check in every),
        narrow_sum_error=max(filter(None, (c.narrow_sum_error for c in every)), default=None),
    )
