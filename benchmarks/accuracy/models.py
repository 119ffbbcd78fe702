"""The public models, exported once into the cache folder, each with its two sets of inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort
from huggingface_hub import hf_hub_download

from benchmarks.accuracy import samples
from benchmarks.harness import CACHE

type Feeds = dict[str, np.ndarray]
PROMPT = 4  # tokens that are in the cache already


@dataclass(frozen=True)
class Model:
    repo: str
    source: str  # the transformers class to export, or an ONNX file of the repository
    inputs: Callable[[str, int], Feeds]
    encoder: bool = False  # only that half
    cached: bool = False  # takes and gives keys and values
    dynamo: bool = False  # torch's newer exporter


def _voice(file: str) -> Model:
    return Model(samples.VOICES, file, lambda _, which: samples.phonemes(file, which))


CLASSIFIER, CAUSAL, T5 = (
    "AutoModelForImageClassification",
    "AutoModelForCausalLM",
    "AutoModelForSeq2SeqLM",
)
MODELS = {
    "minilm": Model("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", samples.text),
    "resnet-50": Model("microsoft/resnet-50", CLASSIFIER, samples.pictures),
    "bert-base": Model("google-bert/bert-base-uncased", "AutoModel", samples.text),
    "distilgpt2": Model("distilbert/distilgpt2", CAUSAL, samples.text, dynamo=True),
    "t5-small": Model("google-t5/t5-small", T5, samples.text_pair),
    "wav2vec2-base": Model("facebook/wav2vec2-base-960h", "AutoModelForCTC", samples.speech),
    "piper-ljspeech": _voice(samples.LJSPEECH),
    "flan-t5-small-encoder": Model("google/flan-t5-small", T5, samples.text, encoder=True),
    "flan-t5-small": Model("google/flan-t5-small", T5, samples.text_pair),
    "dinov2-small": Model("facebook/dinov2-small", "AutoModel", samples.pictures, dynamo=True),
    "vit-base": Model("google/vit-base-patch16-224", CLASSIFIER, samples.pictures),
    "gpt2": Model("openai-community/gpt2", CAUSAL, samples.text),
    "whisper-tiny-encoder": Model("openai/whisper-tiny", "AutoModel", samples.speech, encoder=True),
    "distilgpt2-cached": Model("distilbert/distilgpt2", CAUSAL, samples.text, cached=True),
    "piper-john": _voice("en/en_US/john/medium/en_US-john-medium.onnx"),
}


def prepared(name: str) -> Path:
    """A folder with model.onnx, convert.npz and judge.npz, and no tokenizer or settings."""
    folder, partial, model = (
        CACHE / "accuracy" / name,
        CACHE / "accuracy" / f"{name}.partial",
        MODELS[name],
    )
    if not folder.exists():
        partial.mkdir(parents=True, exist_ok=True)
        path = partial / "model.onnx"
        sets = [model.inputs(model.repo, which) for which in (samples.CONVERT, samples.JUDGE)]
        if model.source.endswith(".onnx"):
            Path(hf_hub_download(model.repo, model.source)).copy(path)
        else:
            _export(model, sets[0], path)
        if model.cached:
            sets = [_after_prompt(path, feeds) for feeds in sets]
        for file, feeds in zip(("convert.npz", "judge.npz"), sets, strict=True):
            np.savez(partial / file, **feeds)
        partial.rename(folder)
    return folder


def _export(model: Model, feeds: Feeds, path: Path) -> None:
    import torch
    import transformers

    network = getattr(transformers, model.source).from_pretrained(model.repo, dtype="float32")
    network.config.use_cache = model.cached
    network = network.encoder if model.encoder else network
    config, state = network.config, []
    sequences = (name for name in feeds if name not in ("pixel_values", "input_features"))
    axes = {name: {0: "batch"} for name in feeds}
    axes |= {
        name: {0: "batch", 1: "target" if "decoder" in name else "length"} for name in sequences
    }
    if model.cached:
        state = [f"{layer}.{part}" for layer in range(config.n_layer) for part in ("key", "value")]
        shape = len(feeds["input_ids"]), config.n_head, PROMPT, config.n_embd // config.n_head
        feeds = feeds | {
            "attention_mask": np.pad(
                feeds["attention_mask"], ((0, 0), (PROMPT, 0)), constant_values=1
            )
        }
        feeds |= {f"past_key_values.{name}": np.zeros(shape, np.float32) for name in state}
        axes |= {name: {0: "batch", 2: "past"} for name in feeds if name.startswith("past")}
        axes["attention_mask"] = {0: "batch", 1: "total"}

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, *tensors):
            named = dict(zip(feeds, tensors, strict=True))
            if not model.cached:
                return self.network(**named)[0]
            past, cache = (
                [named.pop(f"past_key_values.{n}") for n in state],
                transformers.DynamicCache(),
            )
            for layer in range(config.n_layer):
                cache.update(*past[2 * layer : 2 * layer + 2], layer)
            logits = self.network(**named, past_key_values=cache).logits
            return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    first = "last_hidden_state" if model.encoder or model.source == "AutoModel" else "logits"
    names = {"input_names": list(feeds), "output_names": [first, *(f"present.{n}" for n in state)]}
    how = {"dynamic_axes": axes, "opset_version": 17}
    if model.dynamo:
        how = {"dynamic_shapes": (tuple(axes.values()),), "external_data": False}
    example = tuple(torch.from_numpy(x) for x in feeds.values())
    torch.onnx.export(Wrapper().eval(), example, path, dynamo=model.dynamo, **names, **how)


def _after_prompt(path: Path, feeds: Feeds) -> Feeds:
    """The rest of each text, with the cache that the model made of its start."""
    session = ort.InferenceSession(path)
    ids, past = feeds["input_ids"], session.get_inputs()[2:]
    empty = {p.name: np.zeros((len(ids), p.shape[1], 0, p.shape[3]), np.float32) for p in past}
    _, *state = session.run(None, {name: x[:, :PROMPT] for name, x in feeds.items()} | empty)
    return feeds | {"input_ids": ids[:, PROMPT:]} | dict(zip(empty, state, strict=True))
