"""Scaled formats beside llm-compressor: speed in both directions, and the quality of SmolLM2."""

import json
import math
import shutil
import statistics
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import narrowcast
from benchmarks.harness import NARROWCAST, peer_python, process, table

SCHEMES = {
    "fp8-block": "FP8_BLOCK",
    "fp8-channel": "FP8_DYNAMIC",
    "mxfp8": "MXFP8A16",
    "mxfp4": "MXFP4A16",
    "nvfp4": "NVFP4A16",
}
IGNORE = ["lm_head", "model.embed_tokens"]
QUANTIZE = f"""
import sys
from llmcompressor import model_free_ptq
model_free_ptq(*sys.argv[1:3], scheme=sys.argv[3], ignore={IGNORE}, device="cpu", max_workers=2)
"""
DEQUANTIZE = """
import sys
from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer, convert_checkpoint
source, output = sys.argv[1:]
convert_checkpoint(source, output, CompressedTensorsDequantizer(source), max_workers=2)
"""
HIDDEN, INNER, VOCABULARY, SHARDS, LAYERS_A_SHARD = 2048, 7168, 8192, 4, 2
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, TOKENS = 16, 512


def run(scratch: Path) -> None:
    speed(scratch)
    quality(scratch)


def llm_compressor(script: str, *arguments: object) -> list[object]:
    return [peer_python("llm-compressor", "llmcompressor>=0.16"), "-c", script, *arguments]


def llama(folder: Path) -> Path:
    """About 1 GiB of random bfloat16 weights."""
    shapes = {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"}
    shapes |= {"mlp.gate_proj": (INNER, HIDDEN), "mlp.up_proj": (INNER, HIDDEN)}
    shapes |= {"mlp.down_proj": (HIDDEN, INNER), "input_layernorm": (HIDDEN,)}
    values, places = (0.02 * torch.randn(VOCABULARY * HIDDEN)).bfloat16(), {}
    folder.mkdir()
    for shard in range(SHARDS):
        layers = range(shard * LAYERS_A_SHARD, (shard + 1) * LAYERS_A_SHARD)
        held = {f"model.layers.{n}.{name}": shapes[name] for n in layers for name in shapes}
        held |= dict.fromkeys(IGNORE[shard : shard + 1], (VOCABULARY, HIDDEN))
        tensors = {f"{n}.weight": values[: math.prod(s)].view(s).clone() for n, s in held.items()}
        save_file(tensors, folder / (file := f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors"))
        places |= dict.fromkeys(tensors, file)
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "dtype": "bfloat16"}))
    return folder


def speed(scratch: Path) -> None:
    source, small, out = llama(scratch / "llama"), scratch / "small", scratch / "out"
    rows = []

    def row(title: str, ours: list[object], theirs: list[object], made: Path) -> None:
        clear = partial(shutil.rmtree, made, ignore_errors=True)
        peer = process(llm_compressor(*theirs), 1, clear)
        own = process([NARROWCAST, "convert", *ours, "-o", made, "--no-verify"], 3, clear)
        figures = [own.seconds, own.peak_mib, peer.seconds, peer.peak_mib]
        rows.append([title, *figures, peer.seconds / own.seconds])

    for name, scheme in SCHEMES.items():
        row(f"to {name}", [source, "--to", name], [QUANTIZE, source, small, scheme], small)
        back = [small, "--dequantize", "--to", "bfloat16"]
        row(f"from {name}", back, [DEQUANTIZE, small, out], out)
    size = sum(file.stat().st_size for file in source.iterdir()) >> 20
    header = ["Direction", "narrowcast, s", "MiB", "llm-compressor, s", "MiB", "Speed-up"]
    table(f"A bfloat16 Llama of {size} MiB in {SHARDS} shards, whole process", header, rows)


@torch.inference_mode()
def quality(scratch: Path) -> None:
    source = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    tokens = AutoTokenizer.from_pretrained(source)(text, return_tensors="pt").input_ids[0]
    starts = torch.linspace(0, len(tokens) - TOKENS, WINDOWS).long()
    windows = [tokens[start : start + TOKENS] for start in starts]

    def logits(folder: str | Path) -> list[torch.Tensor]:
        model = AutoModelForCausalLM.from_pretrained(folder)
        return [model(window[None]).logits[0, :-1] for window in windows]

    def scores(found: list[torch.Tensor]) -> tuple[list[float], float]:
        """Each window's loss, and the mean divergence from the original's next tokens."""
        losses, divergence = [], 0.0
        for window, ours, theirs in zip(windows, found, original, strict=True):
            ours, theirs = ours.float().log_softmax(-1), theirs.float().log_softmax(-1)
            losses.append(-ours.gather(1, window[1:, None]).mean().item())
            divergence += (theirs.exp() * (theirs - ours)).sum(-1).mean().item() / WINDOWS
        return losses, divergence

    original, rows = logits(source), []
    for name, scheme in SCHEMES.items():
        folders = scratch / name, scratch / scheme
        narrowcast.convert(source, folders[0], to=name, verify=False)
        process(llm_compressor(QUANTIZE, source, folders[1], scheme), 1)
        if name == "fp8-block":  # as written, it cannot run: 576 inputs are not groups of 128
            config = json.loads((path := folders[1] / "config.json").read_text())
            config["quantization_config"]["config_groups"][scheme]["input_activations"] = None
            path.write_text(json.dumps(config))
        errors = [
            statistics.mean(d.error for d in narrowcast.compare(source, f).differences if d.error)
            for f in folders
        ]
        losses, divergences = zip(*(scores(logits(folder)) for folder in folders), strict=True)
        gaps = [100 * (ours - theirs) for ours, theirs in zip(*losses, strict=True)]
        doubt = statistics.stdev(gaps) / math.sqrt(WINDOWS)
        rows.append(
            [
                name,
                " / ".join(f"{error:.5f}" for error in errors),
                " / ".join(f"{divergence:.4f}" for divergence in divergences),
                " / ".join(f"{math.exp(statistics.mean(loss)):.2f}" for loss in losses),
                f"{statistics.mean(gaps):+.2f} ± {doubt:.2f}",
            ]
        )
    before = math.exp(statistics.mean(scores(original)[0]))
    header = ["Format", "Mean tensor error", "Divergence", "Perplexity", "Its difference, %"]
    table(f"{MODEL} (perplexity {before:.2f}): narrowcast / llm-compressor", header, rows)
