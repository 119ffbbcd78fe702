"""Converting the models of a checkpoint folder, and keeping the files that describe them true."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from narrowcast.errors import InputError, UnverifiedError
from narrowcast.formats.checkpoints.config import Config, write_json
from narrowcast.formats.checkpoints.folder import Index, ShardedModel, read_folder
from narrowcast.formats.checkpoints.models import Result, convert_models, prepared
from narrowcast.formats.checkpoints.variants import (
    renamed,
    side_files,
    spare_variants,
    write_variant,
)
from narrowcast.formats.checkpoints.verification import WrittenModel, overall
from narrowcast.options import Options
from narrowcast.reasons import Reason
from narrowcast.results import Report, Verification
from narrowcast.storage.names import Name, copies, listing, plain_name
from narrowcast.storage.pieces import size_of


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
        others = (
            self._left_out | spare_variants(shards, options.policy) | side_files(shards, options)
        )
        shards = [name for name in shards if name not in others]
        self.folder = read_folder(source, names, shards, options, output.parent)
        self.models = [prepared(model, options.policy) for model in self.folder.models]
        self._pins: dict[str, Reason] = {}  # from repairs

        indexes = [index.name for index in self.folder.indexes]
        self.new_names = {name: renamed(name, options) for name in (*shards, *indexes)}
        # The files that the caller is to copy
        self.others = [name for name in names if name not in self.new_names]
        if options.policy.dequantize:
            from narrowcast.formats.checkpoints.scaled import SIDE_FILES

            self.others = [name for name in self.others if name.name not in SIDE_FILES]
        for name, uses in Counter([*self.new_names.values(), *self.others]).items():
            if uses > 1:
                raise InputError(f"{source}: two files would become {str(name)!r}; remove one")

    def write(self) -> Result:
        """The shards and their indexes, in place of any that were written before."""
        outputs = {name: self.output / new for name, new in self.new_names.items()}
        for path in outputs.values():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
        result = convert_models(self.models, outputs, self.options, self.output.parent, self._pins)
        for index in self.folder.indexes:
            write_json(outputs[index.name], self._updated(index, result))
        if self._left_out:
            result.notes.append(f"Left out, as vLLM would misread it: {listing(self._left_out)}.")
        return result

    def verify(self, result: Result) -> Verification:
        """Run the models that can be run, and give each configuration the type that is right."""
        verdicts = {}
        for model in self.folder.models:
            if not (name := model.config_name):
                continue
            decisions = [d for s in model.shards for d in result.outcomes[s.name].decisions]
            files = [self.output / self.new_names[shard.name] for shard in model.shards]
            written = WrittenModel(model, files, result.configs[name], decisions)
            verdicts[name] = written.verify(self.options, partial(self._rewrite, result, model))
            result.notes += written.notes
        verdict = overall(verdicts)
        checks, was_run = self.options.checks, any(v.inputs for v in verdicts.values())
        # Beside ONNX models, the options may be meant for those.
        if checks.verify and checks.is_specific and not (was_run or checks.on_sample):
            raise UnverifiedError(
                f"{self.source}: the model cannot be run ({verdict.reason}); "
                "leave out --inputs and --tolerance"
            )
        return verdict

    def add_variant(self, label: str, earlier: Collection[Name], report: Report) -> None:
        """Copy the result in place of an earlier variant, or under --variant move it there."""
        renewed, move = set(map(plain_name, earlier)), self.options.variant
        for old, new in self.new_names.items():
            if move or plain_name(old) in renewed:
                write_variant(self.output / new, label, move=move)
        if move:  # the source's weights stay, and so must its configs
            configs = tuple(str(model.config_name) for model in self.models if model.config_name)
            for config in configs:
                (self.output / config).unlink()
            report.notes = [note for note in report.notes if not note.startswith(configs)]
            report.notes.append(f'Load the result with from_pretrained(..., variant="{label}").')

    def _rewrite(self, result: Result, model: ShardedModel, pins: Mapping[str, Reason]) -> Config:
        """Write the weights again, with more of one model's tensors wide."""
        for shard in model.shards:
            own = (tensor.name for tensor in shard.contents.tensors if tensor.name in pins)
            self._pins |= {shard.prefix + name: pins[name] for name in own}
        again = self.write()
        result.decisions[:], result.outcomes = again.decisions, again.outcomes
        return again.configs[model.config_name]

    def _updated(self, index: Index, result: Result) -> dict[str, Any]:
        """With the new size, and the new names of files and tensors."""
        files = {file: str(renamed(Name(file), self.options)) for file in index.shards}
        before = {s.name: s.contents.tensors for m in self.folder.models for s in m.shards}
        places = {name: files[file] for name, file in index.document["weight_map"].items()}
        stored = {tensor.name for shard in index.shards.values() for tensor in before[shard]}
        outcomes = {file: result.outcomes[shard] for file, shard in index.shards.items()}
        written = {t.name: files[file] for file, done in outcomes.items() for t in done.tensors}
        places = {
            name: file for name, file in places.items() if name in written or name not in stored
        }
        places |= {name: file for name, file in written.items() if name not in stored}
        total = sum(size_of(piece) for done in outcomes.values() for piece in done.written)
        metadata = (index.document.get("metadata") or {}) | {"total_size": total}
        return index.document | {"metadata": metadata, "weight_map": places}
