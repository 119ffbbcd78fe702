"""Deciding which of a model's weights get scales."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import batched, chain

import numpy as np

from narrowcast.errors import InputError, UsageError
from narrowcast.formats.checkpoints import roles
from narrowcast.formats.checkpoints.config import Config
from narrowcast.formats.checkpoints.contents import Contents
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
from narrowcast.options import Options
from narrowcast.planning.weights import Constraints
from narrowcast.reasons import Reason, Why
from narrowcast.storage.stream import scan
from narrowcast.storage.tensor import Tensor

MAX_COLUMNS = 1 << 17  # a thread holds whole rows of blocks
SMALLEST_PEAK = 2.0**-80  # below this, a scale could underflow float32
WEIGHTS_IN_A_TASK = 64
MAX_SHARED_RATIO = 2.0**12  # of two peaks under one global scale; e4m3 scales span little more


class Encoder:
    """Decides on a whole model, whose weights it reads. It can then be sent to each shard's worker.

    `pins` has every float tensor that stays, and `config` is that of the result.
    """

    def __init__(
        self,
        shards: list[Contents],
        config: Config,
        constraints: Constraints,
        known: KnownLayers,
        options: Options,
    ) -> None:
        policy, tensors = options.policy, [tensor for shard in shards for tensor in shard.tensors]
        assert policy.scaled
        self._asked = encoding = SCALED[policy.scaled]
        if not policy.targets and (policy.rounding != "nearest-even" or policy.overflow):
            raise UsageError(
                f"{policy.scaled} always rounds to nearest; leave out --rounding and --overflow"
            )
        if any(configs.descriptions(config)) or layouts.has_codes(tensors):
            raise InputError(f"quantized already; add --dequantize to make it {policy.scaled}")

        # What names and shapes say
        floats = {tensor.name: tensor for tensor in tensors if roles.is_wide_float(tensor)}
        full_names = {t.name: shard.prefix + t.name for shard in shards for t in shard.tensors}
        special = {tensor.name: reason for tensor, reason in roles.named(tensors)}
        unsuited, wide = not_linear(floats, known, has_config=bool(config)), {}
        for name, tensor in floats.items():
            reason = _why_unfit(tensor, encoding, config)
            if full_names[name] not in constraints.forced:
                reason = special.get(name) or reason or unsuited.get(name)
            if reason := constraints.pins.get(full_names[name]) or reason:
                wide[name] = reason
        stacks = [name for name, tensor in floats.items() if experts.is_stack(tensor)]
        if stuck := [name for name in stacks if wide.get(name) == Reason(Unscaled.STACKED)]:
            raise InputError(
                f"{stuck[0]!r} holds {wide[stuck[0]]}; add --keep '*{stuck[0].rsplit('.', 2)[1]}*' "
                "to convert the other layers, or choose a type without scales"
            )
        self._matrices = [n for n, tensor in floats.items() if is_layer_weight(tensor)] + stacks
        weights = {n: experts.oriented(floats[n], config) for n in self._matrices if n not in wide}

        # What the values say
        mapping = options.tensors.executor.map if options.tensors.executor else map
        batches = [*batched((floats[name] for name in weights), WEIGHTS_IN_A_TASK, strict=False)]
        peaks = dict(zip(weights, chain(*mapping(_peaks, batches)), strict=True))
        wide |= {n: why for n in peaks if (why := _why_unscalable(floats[n], peaks[n], encoding))}
        shared = _shared_peaks({n: peak for n, peak in peaks.items() if n not in wide}, weights)
        for name in shared if encoding.global_scale else ():
            if 0 < peaks[name] < shared[name] / MAX_SHARED_RATIO:
                wide[name] = Reason(Why.UNDERFLOW, encoding.name, peaks[name])

        # Layers that a server joins need one encoding.
        spoiled = {alike_group(name) for name in self._matrices if name in wide}
        wide = {n: Reason(Unscaled.FUSED) for n in weights if alike_group(n) in spoiled} | wide
        weights = {name: weight for name, weight in weights.items() if name not in wide}
        stuck = [name for name in stacks if name in wide]
        if weights and stuck and loaders.transposes_stacks(config):
            raise InputError(
                f"Llama 4 loads only with all experts scaled, and {stuck[0]!r} would stay wide "
                f"({wide[stuck[0]]}); choose a type without scales"
            )
        self.pins, self.config, self._encodings = wide, config, _encodings(weights, policy.scaled)
        self._global_scales = {name: global_scale_for(shared[name], encoding) for name in weights}
        if weights:
            self._describe(weights, stacks, known)

    def encode(self, tensor: Tensor) -> Encoded | None:
        if not (name := self._encodings.get(tensor.name)):
            return None
        weight = experts.oriented(tensor, self.config)
        return Encoded(weight, SCALED[name], self._global_scales[tensor.name])

    def refuse_if_idle(self) -> None:
        if self._encodings:
            return
        cause = "no matrix has a name that ends in '.weight'"
        for reason, _ in Counter(map(self.pins.get, self._matrices)).most_common(1):
            name = next(name for name in self._matrices if self.pins[name] == reason)
            cause = f"all its matrices stay wide, such as {name!r} ({reason})"
        advice = "choose a type without scales, such as bfloat16"
        raise InputError(f"nothing can become {self._asked.name}: {cause}; {advice}")

    def _describe(self, weights: dict[str, Tensor], stacks: list[str], known: KnownLayers) -> None:
        layers: dict[str, dict[str, int]] = defaultdict(dict)  # their inputs, by encoding
        for name, weight in weights.items():
            own = [layer_of(matrix.name) for matrix in experts.matrices(weight)]
            own += filter(None, [known.of_weight.get(name)])
            layers[self._encodings[name]] |= dict.fromkeys(own, weight.shape[-1])
        # Norms too: tools that read no model code take every `.weight` for a linear layer's.
        wide = [layer_of(name) for name in self.pins if name.endswith(SUFFIX) or name in stacks]
        wide += (name for name in known.linear if not any(name in own for own in layers.values()))
        stacked = bool(weights.keys() & stacks)
        self.config = configs.described(self.config, layers, wide, stacked=stacked)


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
    columns = experts.oriented(tensor, config).shape[-1]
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


def _peaks(weights: Sequence[Tensor]) -> list[float]:
    def visit(index: int, data: memoryview) -> float:
        format = weights[index].format
        assert format
        return largest_magnitude(data, format)

    return [float(np.max(peaks)) for peaks in scan(weights, visit)]
