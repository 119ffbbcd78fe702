"""Converting the models of a checkpoint folder, and keeping the files that describe them true."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from narrowcast.errors import InputError, ToleranceError, UnverifiedError
from narrowcast.formats.checkpoints import variants
from narrowcast.formats.checkpoints.config import write_json
from narrowcast.formats.checkpoints.folder import Index, read_folder
from narrowcast.formats.checkpoints.models import Conversion
from narrowcast.formats.checkpoints.verification import WrittenModel
from narrowcast.options import Options
from narrowcast.planning.representability import ALMOST_NOTHING
from narrowcast.results import Report, Verification, combined
from narrowcast.storage.folders import size_of_files
from narrowcast.storage.names import Name, copies, listing, plain_name

QUANTIZATION_FILES = ("hf_quant_config.json",)  # ModelOpt's description, which servers also read


class CheckpointConversion:
    """Writes the `shards` among a folder's `names` into `output`, and scratch files beside it."""

    def __init__(
        self,
        source: Path,
        names: Sequence[Name],
        shards: list[Name],
        output: Path,
        options: Options,
    ) -> None:
        self.source, self.output, self.options = source, output, options
        # vLLM prefers Mistral's own copy of the weights, and reorders its rows but not its scales.
        spare_copies = copies(names) if options.policy.scaled else ()
        self._left_out = {name for name in spare_copies if name.name.startswith("consolidated")}
        names = [name for name in names if name not in self._left_out]
        others = variants.spare(shards, options.policy) | variants.side_files(shards, options)
        shards = [name for name in shards if name not in others and name not in self._left_out]
        models, self._indexes = read_folder(source, names, shards, options, output.parent)
        self._conversion = Conversion(source, models, options)
        own = (*shards, *(index.name for index in self._indexes))
        self.new_names = {name: variants.renamed(name, options) for name in own}
        self._outputs = {source / name: output / new for name, new in self.new_names.items()}
        # The files that the caller is to copy
        dropped = QUANTIZATION_FILES if options.policy.dequantize else ()
        self.others = [n for n in names if n not in self.new_names and n.name not in dropped]
        for name, uses in Counter([*self.new_names.values(), *self.others]).items():
            if uses > 1:
                raise InputError(f"{source}: two files would become {str(name)!r}; remove one")

    def convert(self) -> Report:
        """Write and verify the weights. The sizes in the report are theirs alone."""
        policy, before = self.options.policy, size_of_files(self.source, self.new_names)
        report = Report("checkpoint", self.source, None, before, 0, [])
        self._write(report)
        self._conversion.conclude(report, reformatted=self.options.tensors.safetensors)
        if self._left_out:
            report.notes.append(f"Left out, as vLLM would misread it: {listing(self._left_out)}.")
        report.verification = verdict = self._verify(report)
        if verdict.status != "failed" or policy.overrides.force or policy.overflow:
            report.destination = self.output
        if verdict.status == "failed":
            end = "written as forced, but wrong" if report.destination else "nothing was written"
            raise ToleranceError(f"{self.source}: {end}, as {verdict.reason}", report)
        return report

    def add_variant(self, label: str, earlier: Collection[Name], report: Report) -> None:
        """Copy the result in place of an earlier variant, or under --variant move it there."""
        renewed, move = set(map(plain_name, earlier)), self.options.variant
        for old, new in self.new_names.items():
            if move or plain_name(old) in renewed:
                variants.write(self.output / new, label, move=move)
        if move:  # the source's weights stay, and so must its configs
            configs = tuple(str(name) for name in self._conversion.configs if name)
            for config in configs:
                (self.output / config).unlink()
            report.notes = [note for note in report.notes if not note.startswith(configs)]
            report.notes.append(f'Load the result with from_pretrained(..., variant="{label}").')

    def _write(self, report: Report) -> None:
        """The shards and their indexes, in place of any that were written before."""
        for path in self._outputs.values():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
        self._conversion.write(self._outputs, self.output.parent)
        for index in self._indexes:
            write_json(self._outputs[self.source / index.name], self._updated(index))
        report.decisions = self._conversion.decisions
        report.size_after = size_of_files(self.output, self.new_names.values())

    def _updated(self, index: Index) -> dict[str, Any]:
        """With the new size, and the new names of files and tensors."""
        outcomes = {file: self._conversion.outcomes[path] for file, path in index.shards.items()}
        written = {name: file for file, done in outcomes.items() for name in done.pieces}
        listed = index.document["weight_map"]
        kept = {name: listed[name] for name in listed if name in written or name in index.unstored}
        files = {file: str(variants.renamed(Name(file), self.options)) for file in index.shards}
        places = {name: files[file] for name, file in sorted((written | kept).items())}
        total = sum(done.nbytes for done in outcomes.values())
        metadata = (index.document.get("metadata") or {}) | {"total_size": total}
        return index.document | {"metadata": metadata, "weight_map": places}

    def _verify(self, report: Report) -> Verification:
        """Run the models that can be run, and give each configuration the type that is right."""
        verdicts, sizes = {}, {}
        for model in self._conversion.models:
            if model.config_name:
                home = "/".join(model.config_name.parent.parts)  # empty for the main model
                written = WrittenModel(self._conversion, model, self._outputs, report.notes)
                verdicts[home] = written.verify(partial(self._write, report))
                sizes[home] = sum(d.elements for d in written.decisions if d.converted)
        checks, was_run = self.options.checks, any(v.inputs for v in verdicts.values())
        # A small model below the main one, as a Dense module of sentence-transformers, is named.
        for home, size in sizes.items() if was_run else ():
            if verdicts[home].status == "skipped" and size < ALMOST_NOTHING * sizes.get("", 0):
                report.notes.append(f"The verdict leaves out {home}: {verdicts.pop(home).reason}.")
        verdict = combined(verdicts or {"": Verification("skipped", "it has no config.json")})
        # Beside ONNX models, the options may be meant for those.
        if checks.verify and checks.is_specific and not (was_run or checks.on_sample):
            raise UnverifiedError(
                f"{self.source}: the model cannot be run ({verdict.reason}); "
                "leave out --inputs and --tolerance"
            )
        return verdict
