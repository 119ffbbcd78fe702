"""Building one of transformers' own architectures, from tensors or from a folder.

transformers gets the configuration without any entry that names code, so nothing of a repository
is imported or fetched.
"""

import gc
import io
import threading
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from huggingface_hub import constants
from tqdm import tqdm  # type: ignore[import-untyped]
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from narrowcast.errors import NarrowcastError
from narrowcast.formats.checkpoints.config import CONFIG, Config, read_json
from narrowcast.formats.checkpoints.in_memory import torch_of
from narrowcast.formats.checkpoints.scaled.layers import KnownLayers, layer_of
from narrowcast.numeric.formats import FLOAT32, Format
from narrowcast.numeric.modes import Mode
from narrowcast.storage.names import variant_of
from narrowcast.storage.pieces import Converted
from narrowcast.storage.tensor import Tensor
from narrowcast.verify.workloads.episodes import CannotRun

NAMES_CODE = ("auto_map", "custom_pipelines", "_implementation", "trust_remote_code", "kernels")
MISFIT = "its weights do not fit its config.json"

tqdm.set_lock(threading.RLock())  # its own lock for progress bars would start another process


@contextmanager
def contained(failure: str) -> Iterator[None]:
    """Offline, silent and seeded, since some models draw noise. An error starts with `failure`."""
    logging = transformers.logging
    with ExitStack() as stack:
        stack.enter_context(patch.object(constants, "HF_HUB_OFFLINE", True))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(redirect_stderr(io.StringIO()))  # progress bars
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(0)
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(logging.CRITICAL)
        try:
            yield
        except CannotRun, NarrowcastError:
            raise
        except Exception as error:  # an architecture may raise anything
            cause = " ".join(str(error).split()).partition(". ")[0][:160] or type(error).__name__
            raise CannotRun(f"{failure} ({cause})") from None


class Architecture:
    """`skeleton` is the model on the meta device, where it has shapes but takes no memory."""

    def __init__(self, settings: Config, tensors: Sequence[Tensor]) -> None:
        self._settings, self._tensors, kind = settings, tensors, settings["model_type"]
        if kind not in transformers.CONFIG_MAPPING:
            raise CannotRun(f"transformers has no {kind!r}, and a repository's code is never run")
        if settings.get("quantization_config"):
            raise CannotRun("it is quantized, and stays so without --dequantize")
        with contained("transformers cannot build it"):
            self.config = _parsed(settings)
            if (self.setting("num_hidden_layers") or 0) > len(tensors):  # building would be slow
                raise CannotRun(MISFIT)
            with torch.device("meta"):
                self.skeleton = _class_of(self.config)(self.config)

    def setting(self, name: str) -> int | None:
        """Of the text decoder, or else of the whole model."""
        parts = (self.config.get_text_config(decoder=True), self.config)
        return next((v for part in parts if type(v := getattr(part, name, None)) is int), None)

    def known_layers(self) -> KnownLayers:
        model, of_weight = self.skeleton, dict[str, str | None]()
        linear = {n for n, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
        weights = dict(model.named_parameters(remove_duplicate=False))
        uses = Counter(map(id, weights.values()))
        with contained("transformers cannot name its layers"):
            steps = get_model_conversion_mapping(model)
            renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
            converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
            for name in (tensor.name for tensor in self._tensors):
                loaded, is_reshaped = loading.rename_source_key(
                    name, renamings, converters, model.base_model_prefix, weights
                )
                if loaded not in weights:
                    loaded, is_reshaped = name, None
                # Experts are stacked by code that also reads their scales.
                if loaded in weights and not (is_reshaped and weights[loaded].ndim == 3):
                    layer, is_own = layer_of(loaded), uses[id(weights[loaded])] == 1
                    fits = layer in linear and is_own and not is_reshaped
                    of_weight[name] = layer if fits else None
        return KnownLayers(sorted(linear), of_weight)

    def from_tensors(self, tensors: Sequence[Tensor]) -> tuple[Any, dict[str, Any]]:
        """The model in float32, and transformers' account of missing and unexpected keys."""
        gc.collect()  # the model before this one has cycles
        state = {tensor.name: _in_float32(tensor) for tensor in tensors}
        with contained("transformers cannot load it"):
            return self._load(None, self._settings, state_dict=state, dtype=torch.float32)

    def from_folder(self, weights: Path, format: Format | None, dequantize: bool) -> Any:
        """The model as its user opens it. `weights` is one of its files."""
        gc.collect()
        with contained("transformers cannot load the result"):
            unpack = transformers.CompressedTensorsConfig(dequantize=True) if dequantize else None
            return self._load(
                weights.parent,
                read_json(weights.with_name(CONFIG)),
                use_safetensors=weights.suffix == ".safetensors",
                variant=variant_of(weights.name) or None,
                dtype=format and format.name,
                quantization_config=unpack,
            )[0]

    def _load(self, folder: Path | None, settings: Config, **arguments: Any) -> tuple[Any, Any]:
        model, account = type(self.skeleton).from_pretrained(
            folder,
            config=_parsed(settings),
            local_files_only=True,
            trust_remote_code=False,
            use_kernels=False,
            output_loading_info=True,
            **arguments,
        )
        return model, account


def _parsed(settings: Config) -> Any:
    return transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(_without_code(settings))


def _without_code(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_code(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = (key for key in value if not any(word in key for word in NAMES_CODE))
    return {key: _without_code(value[key]) for key in kept}


def _class_of(config: Any) -> Any:
    """The class that the configuration names, or else the one that generates text, if any."""
    for name in config.architectures or ():
        found = getattr(transformers, str(name), None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    tables = [transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING]
    if type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING:  # BERT is listed as causal too
        tables.append(transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
    found = next((t for t in tables if type(config) in t), transformers.MODEL_MAPPING)[type(config)]
    return found[0] if isinstance(found, tuple) else found


def _in_float32(tensor: Tensor) -> Any:
    is_other_float = tensor.format and tensor.format.is_float and tensor.format is not FLOAT32
    return torch_of(Converted(tensor, FLOAT32, Mode(overflow="ieee")) if is_other_float else tensor)
