"""The names of a checkpoint's variants, such as `model.fp16.safetensors`.

transformers and diffusers load these under `variant="fp16"`.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from narrowcast.errors import UsageError
from narrowcast.formats.checkpoints.config import read_json, write_json
from narrowcast.numeric.formats import BY_NAME, Format
from narrowcast.options import Options, Policy
from narrowcast.storage.names import INDEX, Name, model_of, variant_of

LABEL_PLACE = re.compile(r"(?=(-\d+-of-\d+)?\.\w+$)")  # before the shard's number, or the suffix


def renamed(name: Name, options: Options) -> Name:
    """A converted file's name, which must stay true of its format and of its type."""
    policy, text = options.policy, name.name
    if old := _stated_type(name):
        label = f".{variant_of(text)}"
        if policy.scaled:
            text = text.replace(label, "")
        elif target := policy.target_of(old):
            text = text.replace(label, f".{target.short_name}")
    if policy.scaled or options.tensors.safetensors:
        text = re.sub(r"\.(bin|pt|pth|ckpt|npy|npz)(?=$|\.index\.)", ".safetensors", text)
        text = re.sub(r"^pytorch_model", "model", text) if text != name.name else text
    return name.with_name(text)


def spare(names: Iterable[Name], policy: Policy) -> set[Name]:
    """Variants whose type would change, where the folder has a better source for the result."""
    models = defaultdict(list)
    for name in names:
        models[model_of(name)].append(name)

    def changes(variant: Format | None) -> bool:
        return bool(variant and (policy.scaled or policy.target_of(variant)))

    found = set()
    for files in models.values():
        best = max(
            map(_stated_type, files), key=lambda f: (not changes(f), f.mantissa_bits if f else 0)
        )
        found |= {n for n in files if changes(stated := _stated_type(n)) and stated is not best}
    return found


def side_files(names: Collection[Name], options: Options) -> set[Name]:
    """Files that would be renamed, though loaders open them by name beside the main weights."""
    homes = {name.parent for name in names if model_of(name).name == "model"}
    beside = (name for name in names if name.parent in homes and model_of(name).name != "model")
    return {name for name in beside if renamed(name, options).suffix != name.suffix}


def write(path: Path, label: str, *, move: bool) -> None:
    """Give a shard or an index a name with the label: instead of its own, or as a copy."""
    if (new := path.with_name(_labelled(path.name, label))) == path:
        return
    if new.exists():
        raise UsageError(
            f"{new.name}: --variant needs that name, so it cannot be kept; move it away"
        )
    (path.move if move else path.copy)(new)
    if INDEX.search(new.name):
        index = read_json(new)
        places = {key: _labelled(file, label) for key, file in index["weight_map"].items()}
        write_json(new, index | {"weight_map": places})


def _labelled(name: str, label: str) -> str:
    return name if variant_of(name) == label else LABEL_PLACE.sub(f".{label}", name, count=1)


def _stated_type(name: Name) -> Format | None:
    """Only a label after a dot counts. `model_fp32.safetensors` is a name like any other."""
    format = BY_NAME.get(label := variant_of(name.name))
    return format if format and format.is_float and f".{label}" in name.name else None
