"""Reading a checkpoint folder: which of its files are weights, and which models they make up."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from narrowcast.errors import InputError, MissingFileError
from narrowcast.formats.checkpoints import kinds
from narrowcast.formats.checkpoints.config import CONFIG, Config, read_json
from narrowcast.formats.checkpoints.contents import NPY, NPZ, PYTORCH, RAW, SAFETENSORS, Contents
from narrowcast.options import Options
from narrowcast.planning.weights import listed
from narrowcast.storage.folders import size_of_files
from narrowcast.storage.names import (
    INDEX,
    SHARD_NUMBER,
    Name,
    copies,
    is_weights,
    model_of,
    unsharded,
)
from narrowcast.storage.paths import member
from narrowcast.storage.tensor import Computed, Tensor

# An index may list these although only the tensor that they are tied to is stored.
TIED = re.compile(
    r"(^|\.)(lm_head|embed_out|proj_out|output|output_projection|decoder|embed_tokens|shared|wte)"
    r"\.(weight|bias)$"
)


class Index(Struct, frozen=True):
    name: Name
    document: dict[str, Any]
    shards: dict[str, Path]  # by the index's own spelling
    unstored: set[str]  # the tensors that it lists and no shard has


class ShardedModel(Struct, frozen=True):
    """The files that are loaded together."""

    shards: list[Contents]
    config: Config = {}
    config_name: Name | None = None  # only in the one model that the configuration is loaded with

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for shard in self.shards for tensor in shard.tensors]

    @property
    def qualified(self) -> list[Tensor]:
        return [tensor for shard in self.shards for tensor in shard.qualified]

    @property
    def names(self) -> dict[str, str]:
        """Each tensor's name in its file, by its full name."""
        return {shard.prefix + t.name: t.name for shard in self.shards for t in shard.tensors}

    def dequantized(self) -> ShardedModel:
        """With each scaled weight as lazy float32 values, in the shard that holds its codes."""
        from narrowcast.formats.checkpoints.scaled import config, layouts

        metadata = {key: text for s in self.shards for key, text in (s.metadata or {}).items()}
        places = {tensor.name: shard.path for shard in self.shards for tensor in shard.tensors}
        held = defaultdict(list)
        try:
            for tensor in layouts.decoded(self.tensors, self.config, metadata):
                stored = tensor.data.origin if isinstance(tensor.data, Computed) else tensor
                held[places[stored.name]].append(tensor)
        except InputError as error:
            first = self.shards[0].path
            raise InputError(f"{first.parent if self.shards[1:] else first}: {error}") from None
        shards = []
        for shard in self.shards:
            if (own := held[shard.path]) != shard.tensors:
                kept = {k: v for k, v in (shard.metadata or {}).items() if k != config.COMFY_KEY}
                shard = Contents(shard.path, shard.kind, own, kept, prefix=shard.prefix)
            shards.append(shard)
        return ShardedModel(shards, config.plain(self.config), self.config_name)

    def seen_through(self) -> ShardedModel:
        """Dequantized if its layout is known, and otherwise as it is stored."""
        if not all(tensor.format and tensor.format.bits > 8 for tensor in self.tensors):
            with suppress(InputError):
                return self.dequantized()
        return self


def weight_files(path: Path, names: Collection[Name]) -> list[Name]:
    """The files to convert: all safetensors, and any others that hold a model's main weights.

    The rest, such as voices or samples beside a model, are data that keep their type.
    """
    found = defaultdict(list)
    for name in filter(lambda name: is_weights(name.name) or name.suffix == ".safetensors", names):
        kind = kinds.BY_SUFFIX.get(name.suffix.lower(), name.suffix.lower())
        kind = kinds.kind_for(name, kinds.kind_of(path / name)) if kind == RAW else kind
        found[kind].append(name)
    if not (models := found[SAFETENSORS] + found[".onnx"]):
        return sorted(found[PYTORCH] or found[NPY] + found[NPZ])
    as_safetensors, spare = set(map(model_of, found[SAFETENSORS])), copies(names)
    others = defaultdict(list)
    for name in found[PYTORCH]:
        others[model_of(name)].append(name)
    size = size_of_files(path, models)
    main = (
        own
        for model, own in others.items()
        if model not in as_safetensors
        if "pytorch_model" in own[0].name
        or (spare.isdisjoint(own) and size_of_files(path, own) > size)
    )
    return sorted(chain(found[SAFETENSORS], *main))


def read_folder(
    path: Path,
    names: Collection[Name],
    shards: Collection[Name],
    options: Options,
    scratch: Path | None = None,
) -> tuple[list[ShardedModel], list[Index]]:
    """The models that the `shards` among the `names` make up. `scratch` is as in `kinds.read`."""
    held = {name: kinds.read(path / name, options, scratch) for name in shards}
    homes = {name.parent for name in held}
    configs = {
        n.parent: read_json(path / n) for n in names if n.name == CONFIG and n.parent in homes
    }
    indexes = [
        index
        for name in names
        if INDEX.search(name.name)
        if (index := _read_index(path, name, held, configs.get(name.parent, {})))
    ]
    if not held:
        foreign = [str(name) for name in names if is_weights(name.name)]
        advice = f"save {listed(foreign)} as safetensors, or " if foreign else ""
        raise InputError(
            f"{path}: holds no safetensors, PyTorch, .npy or .npz file; {advice}name a model file"
        )
    indexed = {shard: index.name.name for index in indexes for shard in index.shards.values()}
    _refuse_missing_shards(path, [name for name in held if path / name not in indexed])
    return _models(held, indexed, configs), indexes


def _refuse_missing_shards(folder: Path, names: Collection[Name]) -> None:
    """Without an index, only their names say how many shards there are."""
    numbers = defaultdict(set)
    for name in names:
        if match := SHARD_NUMBER.search(name.name):
            numbers[name.parent / unsharded(name.name), int(match[2])].add(int(match[1]))
    for (model, count), present in numbers.items():
        if len(present) < count:
            missing = next(n for n in range(min(1, *present), count + 1) if n not in present)
            raise MissingFileError(
                f"{folder / model}: shard {missing} of {count} is missing; download it"
            )


def _models(
    held: Mapping[Name, Contents], indexed: Mapping[Path, str], configs: Mapping[Name, Config]
) -> list[ShardedModel]:
    """The files of one folder are one model, unless an index or repeated names tell them apart."""
    uses = Counter((name.parent, t.name) for name, file in held.items() for t in file.tensors)
    groups = defaultdict(list)
    for name, contents in held.items():
        repeats = any(uses[name.parent, tensor.name] > 1 for tensor in contents.tensors)
        prefix = f"{name}/" if repeats else f"{name.parent}/" if name.parent.name else ""
        family = indexed.get(contents.path) or (unsharded(name.name) if repeats else "")
        groups[name.parent, family].append(replace(contents, prefix=prefix))

    def remoteness(shards: list[Contents]) -> tuple[bool, bool, int]:
        """The config belongs to the weights that transformers loads. A variant has more dots."""
        name = shards[0].path.name
        is_other = model_of(Name(name)).name != "model"
        return is_other, name.startswith("consolidated"), name.count(".")

    models, unowned = [], {home: home / CONFIG for home in configs}
    for (home, _), shards in sorted(groups.items(), key=lambda group: remoteness(group[1])):
        models.append(ShardedModel(shards, configs.get(home, {}), unowned.pop(home, None)))
    return sorted(models, key=lambda model: model.shards[0].path)


def _read_index(
    folder: Path, name: Name, held: Mapping[Name, Contents], config: Config
) -> Index | None:
    """An index, checked against its shards. None if those are all absent or not converted."""
    path = folder / name
    document = read_json(path)
    places = document.get("weight_map")
    if not (
        isinstance(places, dict)
        and all(isinstance(file, str) for file in places.values())
        and isinstance(document.get("metadata") or {}, dict)
    ):
        raise InputError(f"{path}: not a map from tensors to files; repair or download it again")
    shards, missing = {}, []
    for file in dict.fromkeys(places.values()):
        try:
            shards[file] = Name(member(path.parent, file, path).relative_to(folder).as_posix())
        except MissingFileError as error:
            missing.append(error)
    converted = any(shard in held for shard in shards.values())
    if missing and (converted or model_of(name) not in map(model_of, held)):
        raise missing[0]
    if not converted:
        return None
    files = {file: held[shard] for file, shard in shards.items() if shard in held}
    unstored = set(places).difference(t.name for file in files.values() for t in file.tensors)
    present = {f: {*(t.name for t in c.tensors), *(c.metadata or ())} for f, c in files.items()}
    for tensor, file in places.items():
        tied = TIED.search(tensor) and config.get("tie_word_embeddings") is not False
        if file not in present or not (tensor in present[file] or tied):
            raise InputError(
                f"{path}: tensor {tensor!r} is not in {file!r}; download the checkpoint again"
            )
    return Index(name, document, {file: own.path for file, own in files.items()}, unstored)
