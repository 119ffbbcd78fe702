"""Runs of a checkpoint in transformers, on the CPU: of the source, and of the written folder."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from torch.nn import functional

from narrowcast.errors import InputError
from narrowcast.formats.checkpoints.in_memory import tensor_of, torch_of
from narrowcast.formats.checkpoints.runner import refuse_too_large
from narrowcast.formats.checkpoints.runner.architecture import MISFIT, Architecture, contained
from narrowcast.formats.checkpoints.runner.processor import Processor, record
from narrowcast.ir.graph import Graph, Value
from narrowcast.numeric.formats import FLOAT32, Format
from narrowcast.options import Checks, OutputKind
from narrowcast.planning.plan import Plan
from narrowcast.planning.weights import listed
from narrowcast.storage.tensor import Array, Tensor
from narrowcast.verify.runner import Call, Program, RunMode
from narrowcast.verify.workloads.episodes import CannotRun, Feeds, Result

# By the end of an output's name in transformers. Logits as wide as the vocabulary are tokens.
OUTPUT_KINDS: dict[str, OutputKind] = {
    "logits": "classes",
    "pred_boxes": "boxes",
    "waveform": "sound",
    "audio_values": "sound",
}


class TransformersRunner:
    """A `Runner`. Opening it records the `episodes` of the source, which computes in float32.

    `graph` has the source's tensors. `weights` is one file of the written folder, which the plain
    mode opens whatever the plan, so the caller writes a plan before it runs it so.
    """

    selections = ()

    def __init__(
        self, architecture: Architecture, graph: Graph, home: Path, weights: Path, checks: Checks
    ) -> None:
        self.graph, self.architecture, self._weights = graph, architecture, weights
        self.decoded: Mapping[str, Tensor] = {}  # the written values, for the emulated mode
        self.computes_in: Format | None = None  # in the plain mode; None leaves it to config.json
        self.dequantizes = False  # whether loading needs `dequantize=True`
        self.overflow = ""  # names the first layer that the last plain run made infinite
        refuse_too_large(architecture.skeleton.num_parameters())
        model, account = architecture.from_tensors([v.tensor for v in graph.stored if v.tensor])
        missing = _poisoned(model, account["missing_keys"])
        self._fingerprints = _fingerprints(model)
        processor = Processor(architecture, home)
        self.episodes, self.notes = record(processor, partial(_run, model), checks)
        results = [episode.steps[0].result for episode in self.episodes]
        common = [name for name in results[0].outputs if all(name in r.outputs for r in results)]
        outputs = [n for n in common if not any(np.isnan(r.outputs[n].max()) for r in results)]
        if missing and not outputs:
            if account["unexpected_keys"] or not architecture.config.architectures:
                raise CannotRun(f"{MISFIT}: transformers lacks {listed(missing)}")
            raise InputError(
                f"{home}: lacks the weights {listed(missing)}; download the checkpoint again, or "
                "convert it as it is with --no-verify"
            )
        if not outputs or (outputs != common and not missing):
            raise CannotRun("the source itself gives NaN on the samples, or no floats")
        if missing:
            self.notes.append(f"It lacks {listed(missing)}, which the outputs here do not need.")
        for name in outputs:
            graph.add_output(Value(name, FLOAT32))
        self.output_kinds = dict(self._kinds({name: results[0].outputs[name] for name in outputs}))
        reached = {layer for result in results for layer in result.peaks}
        self.unreached = [
            name
            for name, module in model.named_modules()
            if name and isinstance(module, transformers.PreTrainedModel)
            if not any(f"{layer}.".startswith(f"{name}.") for layer in reached)
        ]

    def load(self, plan: Plan, mode: RunMode, *, sampled: bool = False) -> Program:
        converted = {v.name for v in plan.graph.variables if plan.converts(v)}
        # There are no inner values to sample, and the source has been run already.
        if sampled or (plan.choices and not converted):
            return lambda calls: [call.reference or Result({}) for call in calls]
        if mode is RunMode.PLAIN:
            return partial(self._run_written, plan)
        stored = (value.tensor for value in self.graph.stored if value.tensor)
        tensors = [self.decoded[t.name] if t.name in converted else t for t in stored]
        model, _ = self.architecture.from_tensors(tensors)
        return lambda calls: [_run(model, call.feeds) for call in calls]

    def _run_written(self, plan: Plan, calls: Sequence[Call]) -> list[Result]:
        scaled = [encoding for encoding in plan.encodings.values() if encoding.block]
        try:
            model = self.architecture.from_folder(self._weights, self.computes_in, self.dequantizes)
            results = [_run(model, call.feeds) for call in calls]
        except CannotRun:
            if self.dequantizes or not scaled:
                raise
            # Some models look at a layer's weight before compressed-tensors has unpacked it.
            self.dequantizes = True
            return self._run_written(plan, calls)
        if scaled and (wrong := self._misread(model, 2 * scaled[0].tolerance)):
            raise CannotRun(f"transformers gets wrong values for {listed(wrong)}")
        self.overflow = next(_overflows(calls, results, model.dtype), "")
        return results

    def _misread(self, model: Any, limit: float) -> list[str]:
        """The weights whose relative error is more than their encoding can explain."""
        return [
            name
            for name, (sums, _) in _fingerprints(model).items()
            if (known := self._fingerprints.get(name)) and math.isfinite(known[1])
            if sums.shape == known[0].shape and not (sums - known[0]).norm() <= limit * known[1]
        ]

    def _kinds(self, outputs: Mapping[str, Array]) -> Iterator[tuple[str, OutputKind]]:
        vocabulary = self.architecture.setting("vocab_size")
        for name, values in outputs.items():
            for kind in (kind for end, kind in OUTPUT_KINDS.items() if name.endswith(end)):
                is_tokens = kind == "classes" and values.shape[2:] == (vocabulary,)
                yield name, "tokens" if is_tokens else kind


def _poisoned(model: Any, missing: set[str]) -> list[str]:
    """Fill the weights that transformers made up with NaN, to show which outputs need them."""
    weights = {name: x for name, x in model.named_parameters() if name in missing}
    for weight in weights.values():
        weight.data.fill_(math.nan)
    return list(weights)


def _fingerprints(model: Any) -> dict[str, tuple[Any, float]]:
    """Each matrix times a fixed random vector, and its norm: enough to compare it with later."""
    found = {}
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            probe = torch.randn(weight.shape[-1], generator=torch.Generator().manual_seed(0))
            values = weight.detach().float()
            found[name] = values @ probe, float(values.norm())
    return found


def _run(model: Any, feeds: Feeds) -> Result:
    peaks: dict[str, float] = {}  # of each layer, in the order in which they finish
    arguments = {name: torch_of(tensor_of(name, values)) for name, values in feeds.items()}
    arguments = {k: x.to(model.dtype) if x.is_floating_point() else x for k, x in arguments.items()}
    failure = f"it fails in transformers, in {_name_of(model.dtype)}"
    # Not inference_mode: compressed-tensors makes the weights in the first call.
    with ExitStack() as hooks, contained(failure), torch.no_grad():
        for name in ("linear", "conv1d", "conv2d"):
            kernel = partial(_widened, getattr(functional, name))
            hooks.enter_context(patch.object(functional, name, kernel))
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(_note_peak, peaks, name)))
        outputs = _outputs(model(**arguments, return_dict=True))
    rows = max((values.size // values.shape[-1] for values in outputs.values()), default=1)
    return Result(outputs, peaks=peaks, work=rows * model.num_parameters())


def _widened(
    kernel: Any, input: Any, weight: Any, bias: Any = None, *settings: Any, **named: Any
) -> Any:
    """16-bit kernels sum in float32 and round once. This does too, far faster on most CPUs."""
    if input.dtype != weight.dtype or (bias is not None and bias.dtype != input.dtype):
        return kernel(input, weight, bias, *settings, **named)  # to fail as it would for the user
    wide = [x if x is None else x.float() for x in (input, weight, bias)]
    return kernel(*wide, *settings, **named).to(input.dtype)


def _note_peak(peaks: dict[str, float], name: str, module: Any, inputs: Any, output: Any) -> None:
    values = output[0] if isinstance(output, tuple) and output else output
    peak = 0.0
    if torch.is_tensor(values) and values.is_floating_point() and values.numel():
        lowest, highest = map(float, torch.aminmax(values))
        peak = math.inf if math.isnan(highest) else max(-lowest, highest)
    peaks[name] = max(peaks.get(name, 0), peak)


def _overflows(calls: Sequence[Call], results: Sequence[Result], dtype: Any) -> Iterator[str]:
    for call, result in zip(calls, results, strict=True):
        before = call.reference.peaks if call.reference else {}
        for name, peak in result.peaks.items():
            if peak == math.inf > before.get(name, math.inf):
                too_large = before[name] > torch.finfo(dtype).max
                how = f"with values up to {before[name]:.3g}" if too_large else "or its input does"
                yield f"the layer {name!r} overflows {_name_of(dtype)}, {how}"


def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _outputs(result: Any) -> dict[str, Array]:
    """The results that a user takes: beside logits, hidden states are only by-products."""
    found = {
        name: value.float().numpy()
        for name, value in result.items()
        if torch.is_tensor(value) and value.is_floating_point() and value.ndim and value.numel()
    }
    if any(name.endswith("logits") for name in found):
        return {name: values for name, values in found.items() if "hidden_state" not in name}
    return found
