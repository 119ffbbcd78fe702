"""Running a checkpoint's tensors in one of transformers' own architectures, on the CPU.

transformers gets the weights as a state dict and the configuration without any entry that names
code, so nothing of the repository is imported, unpickled or fetched.
"""

import gc
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from huggingface_hub import constants
from msgspec import Struct

from narrowcast.errors import NarrowcastError
from narrowcast.formats.checkpoints.folder import ShardedModel
from narrowcast.formats.checkpoints.runner import NotRun, refuse_too_large
from narrowcast.formats.checkpoints.runner.batches import Batches
from narrowcast.formats.checkpoints.states import torch_of
from narrowcast.numeric.formats import FLOAT32, Format
from narrowcast.numeric.modes import Mode
from narrowcast.options import Sample
from narrowcast.storage.pieces import Converted
from narrowcast.storage.tensor import Array, Tensor

type Outputs = dict[str, Array]

NAMES_CODE = ("auto_map", "custom_pipelines", "_implementation", "trust_remote_code", "kernels")
HEADS = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM")  # tried where the configuration names no class
MOST_MISSING = 0.3  # of an architecture's weights, such as a head that is yet to be trained


class Run(Struct):
    outputs: list[Outputs] = []  # of each batch
    peaks: dict[str, float] = {}  # of each layer, as they finish


@contextmanager
def quiet() -> Iterator[None]:
    """Offline and silent, and with the caller's random state put back afterwards."""
    logging = transformers.logging
    with ExitStack() as stack:
        stack.enter_context(patch.object(constants, "HF_HUB_OFFLINE", True))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(logging.CRITICAL)
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


class Network:
    """An architecture with its samples, and the `reference` run of the source on them."""

    def __init__(self, source: ShardedModel, home: Path, inputs: Sequence[Sample]) -> None:
        self._settings = _without_code(source.config)
        kind = self._settings["model_type"]
        if kind not in transformers.CONFIG_MAPPING:
            raise NotRun(f"transformers has no {kind!r}, and a repository's own code is never run")
        if self._settings.get("quantization_config"):
            raise NotRun("it is quantized in a layout that narrowcast does not decode")
        with _failures("transformers cannot build it"):
            config = self._config()
            text = config.get_text_config(decoder=True)
            if (getattr(text, "num_hidden_layers", 0) or 0) > len(source.tensors):
                raise NotRun("its weights do not fit its config.json")
            self.vocabulary: int | None = getattr(text, "vocab_size", None)
            self._class = _class_of(config)
            with torch.device("meta"):
                weights = sum(p.numel() for p in self._class(config).parameters())
            refuse_too_large(weights)
        model = self._loaded(source, FLOAT32)
        with _failures("no samples can be made for it"):
            choices = Batches(model, home).choices(inputs)
        for self._batches in choices:
            try:
                self.reference = self._ran(model, FLOAT32)
                break
            except NotRun:
                if self._batches is choices[-1]:
                    raise
        if not self.reference.outputs[0]:
            raise NotRun("it has no output of floats")
        if any(math.isnan(x.sum()) for one in self.reference.outputs for x in one.values()):
            raise NotRun("the source itself gives NaN on the samples")
        self.uncovered = _uncovered(model, self.reference)

    def run(self, weights: ShardedModel, format: Format) -> Run:
        return self._ran(self._loaded(weights, format), format)

    def _config(self) -> Any:
        """A new one for each model, since loading changes it."""
        kind = transformers.CONFIG_MAPPING[self._settings["model_type"]]
        return kind.from_dict(_without_code(self._settings))

    def _loaded(self, weights: ShardedModel, format: Format) -> Any:
        gc.collect()  # the model before this one has cycles
        with _failures(f"transformers cannot load it in {format}"):
            state = {tensor.name: _values(tensor, format) for tensor in weights.tensors}
            torch.default_generator.manual_seed(0)  # missing weights get the same values each time
            model, loading = self._class.from_pretrained(
                None,
                config=self._config(),
                state_dict=state,
                dtype=getattr(torch, format.name),
                output_loading_info=True,
            )
        sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
        missing = sum(sizes.get(name, 0) for name in loading["missing_keys"])
        if missing > MOST_MISSING * sum(sizes.values()):
            raise NotRun("its weights do not fit its config.json")
        return model.eval()

    def _ran(self, model: Any, format: Format) -> Run:
        run, dtype = Run(), getattr(torch, format.name)
        with ExitStack() as hooks, _failures(f"it fails in {format}"), torch.inference_mode():
            for name, module in model.named_modules():
                hooks.enter_context(module.register_forward_hook(partial(_record, run.peaks, name)))
            for batch in self._batches:
                torch.default_generator.manual_seed(0)  # some models draw noise
                feeds = {k: x.to(dtype) if x.is_floating_point() else x for k, x in batch.items()}
                run.outputs.append(_outputs(model(**feeds, return_dict=True)))
        return run


@contextmanager
def _failures(what: str) -> Iterator[None]:
    try:
        yield
    except NotRun, NarrowcastError:
        raise
    except Exception as error:  # an architecture may raise anything
        cause = " ".join(str(error).split())[:160] or type(error).__name__
        raise NotRun(f"{what} ({cause})") from None


def _without_code(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_code(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = (key for key in value if not any(word in key for word in NAMES_CODE))
    return {key: _without_code(value[key]) for key in kept}


def _class_of(config: Any) -> Any:
    for name in config.architectures or ():
        found = getattr(transformers, str(name), None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    tables = [getattr(transformers, f"MODEL_FOR_{head}_MAPPING") for head in HEADS]
    # Encoders such as BERT are listed as causal models too.
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        tables = []
    found = next((t for t in tables if type(config) in t), transformers.MODEL_MAPPING)[type(config)]
    return found[0] if isinstance(found, tuple) else found


def _values(tensor: Tensor, format: Format) -> Any:
    """Under a 16-bit type, transformers decides which tensors to cast, as it does for a user."""
    own = tensor.format
    if own and own.is_float and own is not FLOAT32 and (format is FLOAT32 or own.bits == 8):
        return torch_of(Converted(tensor, FLOAT32, Mode(overflow="ieee")))
    return torch_of(tensor)


def _record(peaks: dict[str, float], name: str, module: Any, inputs: Any, output: Any) -> None:
    values = output[0] if isinstance(output, tuple) and output else output
    peak = 0.0
    if torch.is_tensor(values) and values.is_floating_point() and values.numel():
        lowest, highest = map(float, torch.aminmax(values))
        peak = math.inf if math.isnan(highest) else max(-lowest, highest)
    peaks[name] = max(peaks.get(name, 0), peak)


def _outputs(result: Any) -> Outputs:
    """The results that a user takes: beside logits, hidden states are only by-products."""
    found = {
        name: value.float().numpy()
        for name, value in result.items()
        if torch.is_tensor(value) and value.is_floating_point() and value.ndim and value.numel()
    }
    if any(name.endswith("logits") for name in found):
        return {name: values for name, values in found.items() if "hidden_state" not in name}
    return found


def _uncovered(model: Any, run: Run) -> str:
    """A run says nothing of a part that it does not reach, such as the tower for pictures."""
    for name, module in model.named_modules():
        is_part = name and isinstance(module, transformers.PreTrainedModel)
        if is_part and not any(f"{ran}.".startswith(f"{name}.") for ran in run.peaks):
            return f"the samples do not reach its part {name!r}"
    return ""
