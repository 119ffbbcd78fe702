"""How `config.json` and a file's metadata describe a quantized model."""

import re
from collections.abc import Collection, Container, Iterable, Iterator, Mapping

from narrowcast.errors import InputError
from narrowcast.formats.checkpoints.config import Config
from narrowcast.formats.checkpoints.scaled.loaders import UNSEEN_LAYERS
from narrowcast.numeric.encodings import SCALED
from narrowcast.numeric.formats import E8M0

KEY = "quantization_config"
KEYS = (KEY, "compression_config")  # the second is what early compressed-tensors wrote
STACKED_GROUP = "from_stacked_experts"  # a group's name is free, so it can record this
COMFY_KEY = "_quantization_metadata"
METHODS = ("compressed-tensors", "fp8", "fbgemm_fp8", "mxfp4", "mxfp8", "modelopt")
# With these entries, codes times scales are not the model's weights.
UNKNOWN_ENTRIES = {"transform_config": "rotated weights", "sparsity_config": "sparse weights"}

# compressed-tensors' name of the format, its strategy for weights, and how a server quantizes
# activations as it runs, which needs no calibration.
SCHEMES: dict[str, tuple[str, Config, Config | None]] = {
    "fp8-block": (
        "float-quantized",
        {"strategy": "block"},
        {"strategy": "group", "group_size": 128},
    ),
    "fp8-channel": ("float-quantized", {"strategy": "channel"}, {"strategy": "token"}),
    "mxfp8": ("mxfp8-quantized", {"strategy": "group"}, None),
    "mxfp4": ("mxfp4-pack-quantized", {"strategy": "group"}, None),
    "nvfp4": ("nvfp4-pack-quantized", {"strategy": "tensor_group"}, None),
}


def described(
    config: Config, layers: Mapping[str, Mapping[str, int]], wide: Iterable[str], *, stacked: bool
) -> Config:
    """With a `quantization_config`.

    `layers` has each encoding's layers with their numbers of inputs, and `wide` names the others.
    """
    main, *others = sorted(layers, key=list(SCHEMES).index)
    groups = {
        f"group_{number}": _group(name, layers[name], _patterns(layers[name], layers[main]))
        for number, name in enumerate(others, 1)
    }
    groups[STACKED_GROUP if stacked else "group_0"] = _group(main, layers[main], ["Linear"])
    encoded = [layer for own in layers.values() for layer in own]
    taken = {ending for layer in encoded for ending in _endings(layer)}
    unseen = [layer for layer in UNSEEN_LAYERS if layer not in taken]
    description = {
        "quant_method": "compressed-tensors",
        "format": SCHEMES[main][0],
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ["lm_head"] * ("lm_head" in unseen) + _patterns([*wide, *unseen], encoded),
        "kv_cache_scheme": None,
    }
    return config | {KEY: description}


def _group(name: str, widths: Mapping[str, int], targets: list[str]) -> Config:
    (format, weights, activations), encoding = SCHEMES[name], SCALED[name]
    if activations and any(n % activations.get("group_size", 1) for n in widths.values()):
        activations = None  # compressed-tensors cannot run with a ragged group of activations
    assert encoding.block
    common = {"num_bits": encoding.format.bits, "type": "float", "symmetric": True}
    weights = common | weights | {"dynamic": False}
    if encoding.scale:
        stored = "uint8" if encoding.scale is E8M0 else encoding.scale.name
        weights |= {"group_size": encoding.block[1], "scale_dtype": f"torch.{stored}"}
    elif encoding.block[1]:
        weights |= {"block_structure": list(encoding.block)}
    return {
        "targets": targets,
        "format": format,
        "weights": weights,
        "input_activations": activations and common | activations | {"dynamic": True},
        "output_activations": None,
    }


def _patterns(layers: Iterable[str], others: Collection[str]) -> list[str]:
    """For each layer, one of the shortest ending that none of the others has.

    Loaders add, drop and rename the first parts of a layer's name, so a whole name may not match.
    All experts of a block get one pattern, since loaders name those as they like.
    """
    blocks = {f"{name.partition('.experts.')[0]}.experts" for name in others if ".experts." in name}
    taken, patterns = {ending for name in (*others, *blocks) for ending in _endings(name)}, []
    for layer in layers:
        block, is_expert, _ = layer.partition(".experts.")
        if is_expert and (ending := _shortest(f"{block}.experts", taken)):
            patterns.append(rf"re:(.*\.)?{re.escape(ending)}(\..*)?$")
        elif ending := _shortest(layer, taken):
            patterns.append(rf"re:(.*\.)?{re.escape(ending)}$")
        else:
            patterns.append(layer)
    return list(dict.fromkeys(patterns))


def _shortest(layer: str, taken: Container[str]) -> str | None:
    return next((ending for ending in _endings(layer) if ending not in taken), None)


def _endings(layer: str) -> list[str]:
    parts = layer.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]


def plain(config: Config) -> Config:
    """Without what describes quantization, also in the configurations of a model's parts."""
    kept = {key: value for key, value in config.items() if key not in KEYS}
    return {key: plain(value) if isinstance(value, dict) else value for key, value in kept.items()}


def descriptions(config: Config) -> Iterator[Config]:
    """The quantization entries of a model and of its parts."""
    for key, value in config.items():
        if value and isinstance(value, dict):
            yield from [value] if key in KEYS else descriptions(value)


def was_stacked(config: Config) -> bool:
    groups = (stated.get("config_groups") for stated in descriptions(config))
    return any(isinstance(named, dict) and STACKED_GROUP in named for named in groups)


def refuse_unknown(config: Config) -> None:
    for stated in descriptions(config):
        method = str(stated.get("quant_method") or METHODS[0]).lower()
        if method not in METHODS:
            raise unknown_layout(f"config.json says that {method!r} quantized it")
        for key, what in UNKNOWN_ENTRIES.items():
            entry = stated.get(key)
            if entry and not (isinstance(entry, dict) and entry.get("format") == "dense"):
                raise unknown_layout(f"config.json has {what} ({key})")


def unknown_layout(cause: str) -> InputError:
    return InputError(
        f"{cause}, which is no layout of scaled floats that narrowcast knows; "
        "start from the unquantized model, or dequantize with the tool that made this one"
    )


def stated_blocks(config: Config) -> list[tuple[int, int]]:
    """The rows and columns that the configuration says share a scale. Layers may differ in this."""
    found = []
    for stated in descriptions(config):
        found.append(stated.get("weight_block_size"))
        groups = stated.get("config_groups")
        for group in groups.values() if isinstance(groups, dict) else ():
            if isinstance(group, dict) and isinstance(weights := group.get("weights"), dict):
                found += [weights.get("block_structure"), [1, weights.get("group_size")]]
    return [
        (block[0], block[1])
        for block in found
        if isinstance(block, list)
        and len(block) == 2
        and all(type(side) is int and side > 0 for side in block)
    ]
