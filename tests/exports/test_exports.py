"""What real exporters write converts with no options, and is right where people run it.

Nothing of narrowcast's judges here. Results are used as an application would, on inputs that the
conversion never saw, and held against the original in onnxruntime.
"""

import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from support.onnx_models import HALF, error, normal, run

import narrowcast

TESTS = Path(__file__).parents[1]
TOLERANCE = 0.01
BATCH, PROMPT, STEPS = 3, 9, 6
TOKENS = np.random.default_rng(0).integers(3, 256, (BATCH, PROMPT + STEPS))
PADDED = (np.arange(PROMPT) < [[PROMPT], [4], [1]]).astype(np.int64)
TEXT = {"input_ids": TOKENS[:, :PROMPT], "attention_mask": PADDED, "token_type_ids": 0 * PADDED}


class Call(NamedTuple):
    file: str
    feeds: dict
    outputs: list


class Application:
    """Runs the models of a folder, and keeps each call."""

    def __init__(self, folder, runner):
        self.folder, self.runner, self.calls = folder, runner, []
        self.models = {path.name: onnx.load(path) for path in folder.glob("*.onnx")}

    def call(self, file, offered):
        model = self.models[file]
        feeds = {value.name: offered[value.name] for value in model.graph.input}
        self.calls.append(Call(file, feeds, outputs := self.runner(model, feeds)))
        return {value.name: x for value, x in zip(model.graph.output, outputs, strict=True)}

    def decode(self, first, later, context, heads):
        """A prompt and then single tokens, each with the cache that the model itself made."""
        names = [value.name for value in self.models[later].graph.input]
        empty = np.zeros((BATCH, heads, 0, 16), np.float32)
        past, seen = {name: empty for name in names if name.startswith("past")}, 0
        for total in range(PROMPT, PROMPT + STEPS):
            feeds = {
                "input_ids": TOKENS[:, seen:total],
                "attention_mask": np.ones((BATCH, total), np.int64),
                "position_ids": np.tile(np.arange(seen, total), (BATCH, 1)),
                "use_cache_branch": np.array([seen > 0]),
            }
            for name, x in self.call(later if seen else first, feeds | context | past).items():
                if not (seen and ".encoder." in name):  # only the first call computes those
                    past[name.replace("present", "past_key_values")] = x
            seen = total

    def translate(self, source):
        hidden = self.call("encoder_model.onnx", source)["last_hidden_state"]
        context = {"encoder_hidden_states": hidden, "encoder_attention_mask": PADDED}
        self.decode("decoder_model.onnx", "decoder_with_past_model.onnx", context, heads=4)
        self.decode("decoder_model_merged.onnx", "decoder_model_merged.onnx", context, heads=4)


USES = {
    "bert": lambda app: app.call("model.onnx", TEXT),
    "llama": lambda app: app.decode("model.onnx", "model.onnx", {}, heads=2),
    "resnet": lambda app: app.call("model.onnx", {"pixel_values": normal(BATCH, 3, 64, 64)}),
    "wav2vec2": lambda app: app.call("model.onnx", {"input_values": normal(BATCH, 3000)}),
    "t5": lambda app: app.translate(TEXT),
    "whisper": lambda app: app.translate({"input_features": normal(BATCH, 80, 100, scale=0.5)}),
}
EXPORTERS = {
    "torchscript": ["bert", "llama", "resnet", "wav2vec2"],
    "dynamo": ["bert", "llama", "resnet", "wav2vec2"],
    "optimum": ["bert", "llama", "t5", "whisper"],
}
# A group runs in one process of pytest-xdist, so each model is exported once.
EXPORTS = [
    pytest.param((exporter, name), id=f"{exporter}-{name}", marks=pytest.mark.xdist_group(exporter))
    for exporter, names in EXPORTERS.items()
    for name in names
]


def run_in(environment, module, *arguments):
    """Run a module of tests/support in an environment that .ci/oracles makes."""
    if not (python := shutil.which(f"python-{environment}")):
        pytest.skip(f"needs python-{environment}")
    command, variables = [python, "-m", f"support.{module}", *arguments], {"PYTHONPATH": str(TESTS)}
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        pytest.fail(done.stderr[-2000:], pytrace=False)


@pytest.fixture(scope="module")
def optimum_exports(tmp_path_factory):
    run_in("optimum", "optimum_export", folder := tmp_path_factory.mktemp("optimum"))
    return folder


class Export(NamedTuple):
    name: str
    original: Path
    result: Path

    def calls(self, folder, runner=run):
        USES[self.name](application := Application(folder, runner))
        return application.calls


@pytest.fixture(scope="module", params=EXPORTS)
def export(request, tmp_path_factory):
    """optimum's folders are converted as folders, and torch's files as files."""
    exporter, name = request.param
    result = tmp_path_factory.mktemp("result") / name
    if exporter == "optimum":
        original = request.getfixturevalue("optimum_exports") / name
        report = narrowcast.convert(original, result)
    else:
        for library in ("torch", "transformers", "onnxscript"):
            pytest.importorskip(library)
        from support import torch_export

        original = tmp_path_factory.mktemp(name)
        torch_export.export(name, original / "model.onnx", dynamo=exporter == "dynamo")
        result.mkdir()
        report = narrowcast.convert(original / "model.onnx", result / "model.onnx")
    assert report.verified
    return Export(name, original, result)


def filled(outputs):
    """A merged decoder gives empty placeholders for what it does not compute."""
    return [x for x in outputs if x.size]


def in_float16(model, feeds):
    """ONNX's reference evaluator computes in 16 bits, which onnxruntime's CPU mostly does not."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feeds)


@pytest.mark.parametrize("runner", [run, in_float16], ids=["onnxruntime", "float16"])
def test_the_result_is_right(export, runner):
    expected, got = export.calls(export.original), export.calls(export.result, runner)
    for ours, theirs in zip(got, expected, strict=True):
        assert error(filled(ours.outputs), filled(theirs.outputs)) <= TOLERANCE, ours.file


def graphs(graph):
    yield graph
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        yield from graphs(attribute.g)


def weight_bytes(model):
    return sum(len(tensor.raw_data) for g in graphs(model.graph) for tensor in g.initializer)


def narrow_products(model):
    """Whether each MatMul-like node computes in float16."""
    nested = list(graphs(onnx.shape_inference.infer_shapes(model).graph))
    values = [value for graph in nested for value in (*graph.value_info, *graph.output)]
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    nodes = [n for graph in nested for n in graph.node if n.op_type in ("MatMul", "Gemm", "Conv")]
    return [types[node.output[0]] == HALF for node in nodes]


def test_the_result_is_valid_and_narrow(export):
    for path in export.original.glob("*.onnx"):
        before, after = onnx.load(path), onnx.load(export.result / path.name)
        onnx.checker.check_model(after, full_check=True)
        assert (after.graph.input, after.graph.output) == (before.graph.input, before.graph.output)
        assert weight_bytes(after) <= 0.52 * weight_bytes(before), path.name
        assert np.mean(narrow_products(after)) >= 0.8, path.name


@pytest.mark.parametrize("runtime", ["onnxruntime-1.18", "onnxruntime-1.24", "openvino"])
def test_the_result_is_right_in_other_runtimes(export, runtime, tmp_path):
    last_calls = {call.file: call for call in export.calls(export.original)}
    if runtime == "openvino":  # it cannot load the original, whose If has outputs of no fixed rank
        last_calls.pop("decoder_model_merged.onnx", None)
    arguments = [runtime.partition("-")[0]]
    for file, feeds, _ in last_calls.values():
        np.savez(inputs := tmp_path / f"{file}.inputs.npz", **feeds)
        arguments += export.result / file, inputs, tmp_path / f"{file}.npz"
    run_in(runtime, "other_runtime", *arguments)
    for file, _, expected in last_calls.values():
        got = np.load(tmp_path / f"{file}.npz").values()
        assert error(filled(got), filled(expected)) <= TOLERANCE, file
