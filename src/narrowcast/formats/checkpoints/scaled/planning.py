"""Deciding which of a model's weights get scales."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from narrowcast.errors import InputError, UsageError
from narrowcast.formats.checkpoints.scaled import config as configs
from narrowcast.formats.checkpoints.scaled import experts, layouts
from narrowcast.formats.checkpoints.scaled.encoding import Encoded
from narrowcast.formats.checkpoints.scaled.layers import (
    SUFFIX,
    Unscaled,
    alike_group,
    fused_group,
    is_layer_weight,
    layer_of,
    not_linear,
)
from narrowcast.numeric.encodings import SCALED, Encoding
from narrowcast.numeric.formats import FLOAT32
from narrowcast.numeric.scaling import global_scale_for, largest_magnitude
from narrowcast.options import Policy
from narrowcast.reasons import Reason, Why
from narrowcast.storage.stream import scan
from narrowcast.storage.tensor import Computed, Extent, Tensor

MAX_COLUMNS = 1 << 17  # a thread holds whole rows of blocks
SMALLEST_PEAK = 2.0**-80  # below this, a scale could underflow float32
MAX_FUSED_RATIO = 2.0**12  # of two peaks under one global scale; e4m3 scales span little more

# transformers stacks experts as it loads them, and gets that right only in the other formats.
EXPERT_FAULTS = {
    "fp8-block": "cannot load",
    "mxfp8": "cannot load",
    "nvfp4": "ignores the global scale, and so gives wrong results, for",
}

type Map = Callable[..., Iterable[Any]]


class Encoder(Struct, frozen=True):
    """What was decided for a whole model. It can be sent to the worker of each shard."""

    name: str  # of the encoding
    pins: Mapping[str, Reason]  # every float tensor that stays
    global_scales: Mapping[str, float]  # for every weight that is encoded
    description: configs.Config
    transposed: bool  # whether stacks of experts are
    notes: Sequence[str]  # for the user

    def encode(self, tensor: Tensor) -> Encoded | None:
        if tensor.name not in self.global_scales:
            return None
        weight = experts.oriented(tensor, self.transposed)
        return Encoded(weight, SCALED[self.name], self.global_scales[tensor.name])

    def config(self, config: configs.Config) -> configs.Config:
        return config | {configs.KEY: self.description}


def encoder(
    tensors: Sequence[Tensor],
    config: configs.Config,
    policy: Policy,
    pins: Mapping[str, Reason],
    forced: Container[str],
    map: Map = map,
) -> Encoder:
    """Decide which weights to encode. This reads them, a shard in each call that `map` makes.

    `pins` and `forced` are the user's overrides, resolved against the rules of all checkpoints.
    """
    assert policy.scaled
    encoding, transposed = SCALED[policy.scaled], experts.is_llama4(config)
    if not policy.targets and (policy.rounding != "nearest-even" or policy.overflow):
        raise UsageError(
            f"{policy.scaled} always rounds to nearest; leave out --rounding and --overflow"
        )
    if not policy.dequantize and (any(configs.descriptions(config)) or layouts.has_codes(tensors)):
        raise InputError(f"quantized already; add --dequantize to make it {policy.scaled}")
    floats = {t.name: t for t in tensors if t.format and t.format.is_float and t.format.bits > 8}
    rules, wide = not_linear(floats, has_config=bool(config)), {}
    for name, tensor in floats.items():
        reason = pins.get(name) or _why_unfit(tensor, encoding, config)
        if reason := reason or (None if name in forced else rules.get(name)):
            wide[name] = reason
    stacks = [name for name, tensor in floats.items() if experts.is_stack(tensor)]
    if stuck := [name for name in stacks if name in wide and wide[name].kind is Unscaled.STACKED]:
        raise InputError(
            f"{stuck[0]!r} holds {wide[stuck[0]]}; add --keep '*{stuck[0].rsplit('.', 2)[1]}*' to "
            "convert the other layers, or choose a type without scales"
        )
    layers = [name for name, tensor in floats.items() if is_layer_weight(tensor)] + stacks
    peaks = _peaks_by_shard([floats[name] for name in layers if name not in wide], map)
    for name, peak in peaks.items():
        if reason := _why_unscalable(floats[name], peak, encoding):
            wide[name] = reason
    global_scales, faint = _global_scales({n: peaks[n] for n in peaks if n not in wide}, encoding)
    wide |= faint
    spoiled = {alike_group(name) for name in layers if name in wide}
    for name in layers:
        if alike_group(name) in spoiled:
            wide.setdefault(name, Reason(Unscaled.FUSED))
            global_scales.pop(name, None)
    if not global_scales:
        raise InputError(_nothing_to_encode(policy.scaled, [(n, wide[n]) for n in layers]))
    if transposed and (stuck := [name for name in stacks if name in wide]):
        raise InputError(
            f"Llama 4 loads only with all experts scaled, and {stuck[0]!r} would stay wide "
            f"({wide[stuck[0]]}); choose a type without scales"
        )
    weights = [experts.oriented(floats[name], transposed) for name in global_scales]
    widths = {layer_of(m.name): t.shape[-1] for t in weights for m in experts.matrices(t)}
    # Norms too: tools that read no model code take every `.weight` for a linear layer's.
    wide_layers = [layer_of(name) for name in wide if name.endswith(SUFFIX) or name in stacks]
    stacked = any(name in global_scales for name in stacks)
    description = configs.description(policy.scaled, widths, wide_layers, stacked=stacked)
    notes = []
    if policy.scaled in EXPERT_FAULTS and not transposed and any(".experts." in n for n in widths):
        notes.append(
            f"transformers 5.27 {EXPERT_FAULTS[policy.scaled]} experts in {policy.scaled}; "
            "for transformers, choose fp8-channel or mxfp4."
        )
    return Encoder(policy.scaled, wide, global_scales, description, transposed, notes)


def _global_scales(
    peaks: Mapping[str, float], encoding: Encoding
) -> tuple[dict[str, float], dict[str, Reason]]:
    """Each weight's global scale, and the weights too small for the one that they must share."""
    shared = defaultdict[object, float](float)
    for name, peak in peaks.items() if encoding.global_scale else ():
        shared[fused_group(name)] = max(shared[fused_group(name)], peak)
    scales = {name: global_scale_for(shared[fused_group(name)], encoding) for name in peaks}
    return scales, {
        name: Reason(Why.UNDERFLOW, encoding.name, peak)
        for name, peak in peaks.items()
        if 0 < peak < shared[fused_group(name)] / MAX_FUSED_RATIO
    }


def _why_unfit(tensor: Tensor, encoding: Encoding, config: configs.Config) -> Reason | None:
    """What the layout cannot hold, so that not even --force helps."""
    assert encoding.block
    if experts.is_stack(tensor) and not experts.is_separable(tensor, config):
        return Reason(Unscaled.STACKED)
    if not (is_layer_weight(tensor) or experts.is_stack(tensor)) or not tensor.count:
        return Reason(Unscaled.NORM if len(tensor.shape) == 1 else Unscaled.NOT_LINEAR)
    columns = experts.oriented(tensor, experts.is_llama4(config)).shape[-1]
    if columns > MAX_COLUMNS:
        return Reason(Unscaled.LONG_ROWS, f"{MAX_COLUMNS:,}")
    if encoding.scale and columns % encoding.block[1]:
        return Reason(Unscaled.RAGGED, str(encoding.block[1]))
    return None


def _why_unscalable(tensor: Tensor, peak: float, encoding: Encoding) -> Reason | None:
    assert tensor.format
    if not math.isfinite(peak):
        return Reason(Unscaled.NONFINITE)
    if peak > min(tensor.format.max, FLOAT32.max) / 2:  # it could round up past the loader's type
        return Reason(Why.OVERFLOW, encoding.name, peak)
    if 0 < peak < SMALLEST_PEAK:
        return Reason(Why.UNDERFLOW, encoding.name, peak)
    return None


def _peaks_by_shard(weights: Sequence[Tensor], map: Map) -> dict[str, float]:
    shards = defaultdict(list)
    for weight in weights:
        data = weight.data.origin.data if isinstance(weight.data, Computed) else weight.data
        shards[data.path if isinstance(data, Extent) else None].append(weight)
    return {name: peak for found in map(_peaks, shards.values()) for name, peak in found}


def _peaks(weights: Sequence[Tensor]) -> list[tuple[str, float]]:
    def visit(index: int, data: memoryview) -> float:
        format = weights[index].format
        assert format
        return largest_magnitude(data, format)

    found = scan(weights, visit)
    return [(w.name, float(np.max(peaks))) for w, peaks in zip(weights, found, strict=True)]


def _nothing_to_encode(encoding: str, layers: Sequence[tuple[str, Reason]]) -> str:
    cause = "no matrix has a name that ends in '.weight'"
    if layers:
        cause = f"all its matrices stay wide, such as {layers[-1][0]!r} ({layers[-1][1]})"
    return f"nothing can become {encoding}: {cause}; choose a type without scales, such as bfloat16"
