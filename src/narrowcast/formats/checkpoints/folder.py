"""Reading a checkpoint folder: which of its files are weights, and which models they make up."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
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


class Shard(Struct, frozen=True):
    """A file of tensors."""

    name: Name
    contents: Contents
    prefix: str = ""  # sets its tensors' names apart from those of other models in the folder

    def qualified(self, tensors: list[Tensor]) -> list[Tensor]:
        return [replace(t, name=self.prefix + t.name) for t in tensors] if self.prefix else tensors


class Index(Struct, frozen=True):
    name: Name
    document: dict[str, Any]
    shards: dict[str, Name]  # by the index's own spelling


class ShardedModel(Struct, frozen=True):
    """The shards that are loaded together."""

    shards: list[Shard]
    config: Config = {}
    config_name: Name | None = None  # only in the one model that the configuration is loaded with

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for shard in self.shards for tensor in shard.contents.tensors]

    def dequantized(self) -> ShardedModel:
        """With each scaled weight as lazy float32 values, in the shard that holds its codes."""
        from narrowcast.formats.checkpoints import scaled

        files = [shard.contents for shard in self.shards]
        metadata = {key: text for file in files for key, text in (file.metadata or {}).items()}
        places = {t.name: number for number, file in enumerate(files) for t in file.tensors}
        held: list[list[Tensor]] = [[] for _ in files]
        try:
            for tensor in scaled.decoded(self.tensors, self.config, metadata):
                stored = tensor.data.origin if isinstance(tensor.data, Computed) else tensor
                held[places[stored.name]].append(tensor)
        except InputError as error:
            raise InputError(
                f"{files[0].path.parent if files[1:] else files[0].path}: {error}"
            ) from None
        shards = [
            shard
            if [*map(id, own)] == [*map(id, file.tensors)]
            else replace(
                shard,
                contents=Contents(file.path, file.kind, own, scaled.plain({}, file.metadata)[1]),
            )
            for shard, file, own in zip(self.shards, files, held, strict=True)
        ]
        return ShardedModel(shards, scaled.plain(self.config, None)[0], self.config_name)

    def seen_through(self) -> ShardedModel:
        """Dequantized if its layout is known, and otherwise as it is stored."""
        if all(tensor.format and tensor.format.bits > 8 for tensor in self.tensors):
            return self
        try:
            return self.dequantized()
        except InputError:
            return self


class Folder(Struct, frozen=True):
    models: list[ShardedModel]
    indexes: list[Index]


def weight_files(path: Path, names: Collection[Name]) -> list[Name]:
    """The files to convert: all safetensors, and any others that hold a model's main weights.

    The rest, such as voices or samples beside a model, are data that keep their type.
    """
    found = defaultdict(list)
    for name in filter(lambda name: is_weights(name.name) or name.suffix == ".safetensors", names):
        kind = kinds.BY_SUFFIX.get(name.suffix.lower(), name.suffix.lower())
        found[kinds.kind_for(name, kinds.kind_of(path / name)) if kind == RAW else kind].append(
            name
        )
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
) -> Folder:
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
    _refuse_missing_shards(path, held.keys() - {s for i in indexes for s in i.shards.values()})
    return Folder(_models(held, indexes, configs), indexes)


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
    held: Mapping[Name, Contents], indexes: list[Index], configs: Mapping[Name, Config]
) -> list[ShardedModel]:
    """The files of one folder are one model, unless an index or repeated names tell them apart."""
    uses = Counter((name.parent, t.name) for name, file in held.items() for t in file.tensors)
    indexed = {shard: index.name.name for index in indexes for shard in index.shards.values()}
    groups = defaultdict(list)
    for name, contents in held.items():
        repeats = any(uses[name.parent, tensor.name] > 1 for tensor in contents.tensors)
        prefix = f"{name}/" if repeats else f"{name.parent}/" if name.parent.name else ""
        family = indexed.get(name) or (unsharded(name.name) if repeats else "")
        groups[name.parent, family].append(Shard(name, contents, prefix))

    def remoteness(shards: list[Shard]) -> tuple[bool, bool, int]:
        """The config belongs to the weights that transformers loads. A variant has more dots."""
        name = shards[0].name
        return (
            model_of(name).name != "model",
            name.name.startswith("consolidated"),
            name.name.count("."),
        )

    models, configured = [], set()
    for (home, _), shards in sorted(groups.items(), key=lambda group: remoteness(group[1])):
        owns = home in configs and home not in configured
        models.append(ShardedModel(shards, configs.get(home, {}), home / CONFIG if owns else None))
        configured.add(home)
    return sorted(models, key=lambda model: model.shards[0].name)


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
    present = {
        file: {*(t.name for t in held[shard].tensors), *(held[shard].metadata or ())}
        for file, shard in shards.items()
        if shard in held
    }
    for tensor, file in places.items():
        tied = TIED.search(tensor) and config.get("tie_word_embeddings") is not False
        if file not in present or not (tensor in present[file] or tied):
            raise InputError(
                f"{path}: tensor {tensor!r} is not in {file!r}; download the checkpoint again"
            )
    return Index(name, document, shards)
