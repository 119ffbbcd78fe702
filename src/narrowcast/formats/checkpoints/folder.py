"""Reading a checkpoint folder: which of its files are weights, and which models they make up."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from narrowcast.errors import InputError, MissingFileError
from narrowcast.formats.checkpoints import kinds
from narrowcast.formats.checkpoints.config import CONFIG, Config, read_json
from narrowcast.formats.checkpoints.contents import NPY, NPZ, PYTORCH, RAW, SAFETENSORS, Contents
from narrowcast.options import Options
from narrowcast.planning.weights import listed
from narrowcast.storage.folders import MAC_FORK, is_weights, list_files
from narrowcast.storage.paths import member
from narrowcast.storage.tensor import Computed, Tensor

Name = PurePosixPath  # of a file in the folder

INDEX = re.compile(r"\.(safetensors|bin)\.index(\.\w+)?\.json$", re.IGNORECASE)
SHARD_NUMBER = re.compile(r"-\d+-of-\d+")
LOADED_BY_DEFAULT = re.compile(r"(diffusion_)?(pytorch_)?model[-.]")
PREFERRED = ((SAFETENSORS,), (PYTORCH,), (NPY, NPZ))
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
    others: list[Name]  # all files but the shards and their indexes


def weight_files(path: Path, names: Collection[Name]) -> list[Name]:
    """The safetensors files; without any, PyTorch's; and without those, NumPy's."""
    found = defaultdict(list)
    for name in names:
        kind = kinds.BY_SUFFIX.get(name.suffix.lower())
        if kind in (RAW, PYTORCH):
            is_model = is_weights(name.name) and not name.name.startswith("optimizer")
            kind = kinds.kind_for(path / name, kinds.kind_of(path / name)) if is_model else None
        if not name.name.startswith(MAC_FORK):
            found[kind].append(name)
    return next(
        filter(None, (sorted(n for k in wanted for n in found[k]) for wanted in PREFERRED)), []
    )


def read_folder(
    path: Path, options: Options, scratch: Path | None = None, skip: Collection[Name] = ()
) -> Folder:
    """`skip` are files of weights to take for other files. `scratch` is as in `kinds.read`."""
    names = [name for name in list_files(path) if str(name) not in options.tensors.leave]
    held = {
        name: kinds.read(path / name, options, scratch)
        for name in weight_files(path, names)
        if name not in skip
    }
    homes = {name.parent for name in held}
    configs = {
        n.parent: read_json(path / n) for n in names if n.name == CONFIG and n.parent in homes
    }
    indexes = [
        index
        for name in names
        if INDEX.search(name.name) and not name.name.startswith(MAC_FORK)
        if (index := _read_index(path, name, held, configs.get(name.parent, {})))
    ]
    if not held:
        foreign = [str(name) for name in names if is_weights(name.name)]
        advice = f"save {listed(foreign)} as safetensors, or " if foreign else ""
        raise InputError(
            f"{path}: holds no safetensors, PyTorch, .npy or .npz file; {advice}name a model file"
        )
    taken = {*held, *(index.name for index in indexes)}
    return Folder(_models(held, indexes, configs), indexes, [n for n in names if n not in taken])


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
        family = indexed.get(name) or (SHARD_NUMBER.sub("", name.name) if repeats else "")
        groups[name.parent, family].append(Shard(name, contents, prefix))

    def remoteness(shards: list[Shard]) -> tuple[bool, int]:
        name = shards[0].name.name
        return not LOADED_BY_DEFAULT.match(name), name.count(".")  # a variant has one more dot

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
    if missing and (converted or not any(other.parent == name.parent for other in held)):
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
