"""Deciding which of a model's weights get scales."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from narrowcast.errors import InputError, UsageError
from narrowcast.formats.checkpoints.config import Config
from narrowcast.formats.checkpoints.roles import is_wide_float
from narrowcast.formats.checkpoints.scaled import config as configs
from narrowcast.formats.checkpoints.scaled import experts, layouts, loaders
from narrowcast.formats.checkpoints.scaled.encoding import Encoded
from narrowcast.formats.checkpoints.scaled.layers import (
    SUFFIX,
    KnownLayers,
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
MAX_SHARED_RATIO = 2.0**12  # of two peaks under one global scale; e4m3 scales span little more

type Map = Callable[..., Iterable[Any]]


class Encoder(Struct, frozen=True):
    """What was decided for a whole model. It can be sent to the worker of each shard."""

    pins: Mapping[str, Reason]  # every float tensor that stays
    encodings: Mapping[str, tuple[str, float]]  # of the others, each with its global scale
    config: Config  # of the result
    transposed: bool  # whether stacks of experts are

    def encode(self, tensor: Tensor) -> Encoded | None:
        if tensor.name not in self.encodings:
            return None
        name, global_scale = self.encodings[tensor.name]
        return Encoded(experts.oriented(tensor, self.transposed), SCALED[name], global_scale)


def encoder(
    tensors: Sequence[Tensor],
    config: Config,
    policy: Policy,
    pins: Mapping[str, Reason],
    forced: Container[str],
    known: KnownLayers,
    map: Map = map,
) -> Encoder:
    """Decide which weights to encode. This reads them, a shard in each call that `map` makes.

    `pins` and `forced` are the user's overrides, resolved against the rules of all checkpoints.
    """
    assert policy.scaled
    encoding, transposed = SCALED[policy.scaled], experts.are_transposed(config)
    if not policy.targets and (policy.rounding != "nearest-even" or policy.overflow):
        raise UsageError(
            f"{policy.scaled} always rounds to nearest; leave out --rounding and --overflow"
        )
    if not policy.dequantize and (any(configs.descriptions(config)) or layouts.has_codes(tensors)):
        raise InputError(f"quantized already; add --dequantize to make it {policy.scaled}")
    floats = {tensor.name: tensor for tensor in tensors if is_wide_float(tensor)}
    rules, wide = not_linear(floats, known, has_config=bool(config)), {}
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
    weights = {
        name: experts.oriented(tensor, transposed)
        for name, tensor in floats.items()
        if is_layer_weight(tensor) or name in stacks
    }
    peaks = _peaks_by_shard([floats[name] for name in weights if name not in wide], map)
    wide |= {n: why for n in peaks if (why := _why_unscalable(floats[n], peaks[n], encoding))}
    shared = _shared_peaks({n: peak for n, peak in peaks.items() if n not in wide}, weights)
    for name in shared if encoding.global_scale else ():
        if 0 < peaks[name] < shared[name] / MAX_SHARED_RATIO:
            wide[name] = Reason(Why.UNDERFLOW, encoding.name, peaks[name])
    spoiled = {alike_group(name) for name in weights if name in wide}
    wide = {name: Reason(Unscaled.FUSED) for name in weights if alike_group(name) in spoiled} | wide
    weights = {name: weight for name, weight in weights.items() if name not in wide}
    if weights and transposed and (stuck := [name for name in stacks if name in wide]):
        raise InputError(
            f"Llama 4 loads only with all experts scaled, and {stuck[0]!r} would stay wide "
            f"({wide[stuck[0]]}); choose a type without scales"
        )
    names = _encodings(weights, policy.scaled)
    layers: dict[str, dict[str, int]] = defaultdict(dict)  # their inputs, by encoding
    for name, weight in weights.items():
        own = [layer_of(matrix.name) for matrix in experts.matrices(weight)]
        own += filter(None, [known.of_weight.get(name)])
        layers[names[name]] |= dict.fromkeys(own, weight.shape[-1])
    # Norms too: tools that read no model code take every `.weight` for a linear layer's.
    others = [layer_of(name) for name in wide if name.endswith(SUFFIX) or name in stacks]
    others += (layer for layer in known.linear if not any(layer in own for own in layers.values()))
    if weights:
        config = configs.described(config, layers, others, stacked=bool(weights.keys() & stacks))
    encodings = {name: (names[name], global_scale_for(shared[name], encoding)) for name in weights}
    return Encoder(wide, encodings, config, transposed)


def _shared_peaks(peaks: Mapping[str, float], weights: Mapping[str, Tensor]) -> dict[str, float]:
    """The peak that sets each weight's global scale.

    A server keeps one such scale for the layers that it fuses. They may be any of one module with
    the same inputs, and sharing a power of two costs nothing.
    """
    groups = {name: (fused_group(name)[0], weights[name].shape[-1]) for name in peaks}
    largest = defaultdict[object, float](float)
    for name, group in groups.items():
        largest[group] = max(largest[group], peaks[name])
    return {name: largest[group] for name, group in groups.items()}


def _encodings(weights: Mapping[str, Tensor], asked: str) -> dict[str, str]:
    """The one that was asked for, unless its blocks would straddle two fused layers."""
    straddled, height = set(), (SCALED[asked].block or (1,))[0]
    for name in weights if asked in loaders.IF_BLOCKS_STRADDLE else ():
        module, layers = fused_group(name)
        present = [w for layer in layers if (w := weights.get(f"{module}.{layer}{SUFFIX}"))]
        if any(weight.shape[0] % height for weight in present[:-1]):
            straddled.add(alike_group(name))
    other = loaders.IF_BLOCKS_STRADDLE.get(asked, asked)
    return {name: other if alike_group(name) in straddled else asked for name in weights}


def _why_unfit(tensor: Tensor, encoding: Encoding, config: Config) -> Reason | None:
    """What the layout or its loader cannot hold, so that not even --force helps."""
    assert encoding.block
    if not (is_layer_weight(tensor) or experts.is_stack(tensor)) or not tensor.count:
        return Reason(Unscaled.NORM if len(tensor.shape) == 1 else Unscaled.NOT_LINEAR)
    for key in loaders.OTHER_LIBRARIES.keys() & config.keys() if "model_type" not in config else ():
        return Reason(Unscaled.LOADER, loaders.OTHER_LIBRARIES[key])
    if any(mark in tensor.name for mark in loaders.ADAPTER_MARKS):
        return Reason(Unscaled.LOADER, "PEFT")
    if experts.is_stack(tensor) and not experts.is_separable(tensor, config):
        return Reason(Unscaled.STACKED)
    columns = experts.oriented(tensor, experts.are_transposed(config)).shape[-1]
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
