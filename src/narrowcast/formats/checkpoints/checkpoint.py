"""Converting the models of a checkpoint folder, and keeping the files that describe them true."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from narrowcast.errors import InputError, UnverifiedError
from narrowcast.formats.checkpoints.config import Config, write_json
from narrowcast.formats.checkpoints.folder import (
    SHARD_NUMBER,
    Index,
    Name,
    ShardedModel,
    read_folder,
    weight_files,
)
from narrowcast.formats.checkpoints.models import Result, convert_models, prepared
from narrowcast.formats.checkpoints.verification import WrittenModel, overall
from narrowcast.numeric.formats import BY_NAME, Format
from narrowcast.options import Options, Policy
from narrowcast.reasons import Reason
from narrowcast.results import Verification
from narrowcast.storage.folders import is_weights, list_files
from narrowcast.storage.permissions import copy_file
from narrowcast.storage.pieces import size_of

if TYPE_CHECKING:
    pass

# The type in a name such as `model.fp16.safetensors`, by which loaders choose a variant.
VARIANT = re.compile(r"\.(fp16|bf16|fp32|fp64|b?float16|float32|(fp8|float8)?_?e\dm\d\w*)(?=[.-])")


class FolderConversion:
    """Writes the new folder `output`, and leaves scratch files beside it for the caller."""

    def __init__(self, source: Path, output: Path, options: Options) -> None:
        self.source, self.output, self.options = source, output, options
        spare = _spare_variants(weight_files(source, list_files(source)), options.policy)
        self.folder = read_folder(source, options, output.parent, spare)
        self._pins: dict[str, Reason] = {}  # from repairs
        self.models = [prepared(model, options.policy) for model in self.folder.models]

    def write(self) -> Result:
        """All files, but with the configurations as they were."""
        folder, output = self.folder, self.output
        shards = [shard.name for model in self.models for shard in model.shards]
        names = {name: self._renamed(name) for name in (*shards, *(i.name for i in folder.indexes))}
        for name, uses in Counter([*names.values(), *folder.others]).items():
            if uses > 1:
                raise InputError(f"{self.source}: two files would become {str(name)!r}; remove one")
            (output / name.parent).mkdir(parents=True, exist_ok=True)
        outputs = {name: output / names[name] for name in shards}
        result = convert_models(self.models, outputs, self.options, output.parent)
        others = folder.others
        if self.options.policy.dequantize:
            from narrowcast.formats.checkpoints.scaled import SIDE_FILES

            others = [name for name in others if name.name not in SIDE_FILES]
        for name in others:
            copy_file(self.source / name, output / name)
        for index in folder.indexes:
            write_json(output / names[index.name], self._updated(index, result))
        if foreign := [str(name) for name in folder.others if is_weights(name.name)]:
            result.notes.append(
                f"Copied but not converted, being in other formats: {', '.join(foreign)}."
            )
        return result

    def verify(self, result: Result) -> Verification:
        """Run the models that can be run, and give each configuration the type that is right."""
        verdicts = {}
        for model in self.folder.models:
            if not (name := model.config_name):
                continue
            decisions = [d for s in model.shards for d in result.outcomes[s.name].decisions]
            files = [self.output / self._renamed(shard.name) for shard in model.shards]
            written = WrittenModel(model, files, result.configs[name], decisions)
            verdicts[name] = written.verify(self.options, partial(self._rewrite, result, model))
            result.notes += written.notes
        verdict = overall(verdicts)
        checks, was_run = self.options.checks, any(v.inputs for v in verdicts.values())
        if checks.verify and checks.is_specific and not was_run:
            raise UnverifiedError(
                f"{self.source}: the model cannot be run ({verdict.reason}); "
                "leave out --inputs and --tolerance"
            )
        return verdict

    def _rewrite(self, result: Result, model: ShardedModel, pins: Mapping[str, Reason]) -> Config:
        """Write the weights again, with more of one model's tensors wide."""
        for shard in model.shards:
            own = (tensor.name for tensor in shard.contents.tensors if tensor.name in pins)
            self._pins |= {shard.prefix + name: pins[name] for name in own}
        outputs = {name: self.output / self._renamed(name) for name in result.outcomes}
        for path in outputs.values():
            path.unlink()
        again = convert_models(self.models, outputs, self.options, self.output.parent, self._pins)
        result.decisions[:], result.outcomes = again.decisions, again.outcomes
        for index in self.folder.indexes:
            write_json(self.output / self._renamed(index.name), self._updated(index, result))
        return again.configs[model.config_name]

    def _renamed(self, name: Name) -> Name:
        """A file's name must stay true of its format and of its type."""
        policy, text = self.options.policy, name.name
        if (match := VARIANT.search(text)) and policy.scaled:
            text = text.replace(match[0], "")
        elif match and (target := policy.target_of(BY_NAME.get(match[1]))):
            text = text.replace(match[0], f".{target.short_name}")
        if policy.scaled or self.options.tensors.safetensors:
            text = re.sub(r"\.(bin|pt|pth|ckpt|npy|npz)(?=$|\.index\.)", ".safetensors", text)
            text = re.sub(r"^pytorch_model", "model", text) if text != name.name else text
        return name.with_name(text)

    def _updated(self, index: Index, result: Result) -> dict[str, Any]:
        """With the new size, and the new names of files and tensors."""
        files = {file: str(self._renamed(Name(file))) for file in index.shards}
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


def _spare_variants(names: Iterable[Name], policy: Policy) -> set[Name]:
    """Variants whose type would change, where the folder has a better source for the result."""
    groups = defaultdict(list)
    for name in names:
        match = VARIANT.search(name.name)
        stem = name.with_name(SHARD_NUMBER.sub("", VARIANT.sub("", name.name)))
        groups[stem].append((name, BY_NAME.get(match[1]) if match else None))

    def changes(variant: Format | None) -> bool:
        return bool(variant and (policy.scaled or policy.target_of(variant)))

    spare = set()
    for files in groups.values():
        best = max(files, key=lambda f: (not changes(f[1]), f[1].mantissa_bits if f[1] else 0))[1]
        spare |= {name for name, variant in files if changes(variant) and variant is not best}
    return spare
