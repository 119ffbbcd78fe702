"""Segments, and the plain run in its own process."""

import os
import signal
import sys
from contextlib import closing
from unittest.mock import create_autospec

import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from support.onnx_models import dense, error, kept, normal, run

import narrowcast
from narrowcast.formats.onnx.files.reader import read
from narrowcast.formats.onnx.importer.graphs import describe
from narrowcast.formats.onnx.runner import process, runner, segments, session, weights
from narrowcast.numeric.formats import FLOAT16, FLOAT32
from narrowcast.options import Options, Policy
from narrowcast.planning.analysis import Analysis
from narrowcast.planning.planner import Planner
from narrowcast.verify.runner import Call, RunMode

X = {"x": normal(4, 32)}


def residual(layers=12):
    """With a weight that all layers share, a sequence that lives on, and a constant output."""
    body = "t0 = MatMul(x, W) list = SequenceConstruct(t0) c = Constant <value_float = 0.5> () "
    for layer in range(layers):
        body += f"m{layer} = MatMul(t{layer}, M{layer}) r{layer} = Tanh(m{layer}) "
        body += f"s{layer} = Mul(r{layer}, c) t{layer + 1} = Add(t{layer}, s{layer}) "
        body += "z = SequenceAt(list, zero) " * (layer == 2)
    matrices = {f"M{layer}": normal(32, 32, scale=0.1, seed=layer) for layer in range(layers)}
    outputs = "float[N,32] y, float[N,32] z, float c"
    return dense(f"{body} y = MatMul(t{layers}, W)", outputs, zero=np.int64(0), **matrices)


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_PRODUCTS", 2)
    monkeypatch.setattr(runner, "LOADED_WHOLE", 0)
    monkeypatch.setattr(weights, "KEPT_BYTES", 9000)


def test_segments_give_what_the_whole_model_gives(small_segments):
    model = residual()
    with closing(runner.open_runner(model)) as original:
        assert len(segments.cuts(original.description)) >= 3
        result = original.run(X)
    assert error(result.outputs.values(), run(model, X)) < 1e-6
    assert result.sizes["m7"] == 4 * 32
    assert result.peaks["z"] == pytest.approx(np.abs(result.outputs["z"]).max())


def test_a_verdict_does_not_depend_on_the_segments(request):
    whole = narrowcast.convert(residual(), inputs=X, tolerance=6e-4)
    request.getfixturevalue("small_segments")
    cut = narrowcast.convert(residual(), inputs=X, tolerance=6e-4)
    assert "needed to meet the tolerance" in kept(whole).values()
    assert cut.model == whole.model


def test_a_further_plan_loads_only_the_segments_that_change(small_segments, monkeypatch):
    load = session.Session.__init__
    monkeypatch.setattr(
        session.Session, "__init__", counted := create_autospec(load, side_effect=load)
    )
    description = describe(read(residual(24)), {FLOAT32: FLOAT16})
    first = Planner(Analysis(description.graph, Policy(targets={FLOAT32: FLOAT16}))).plan()
    second = first.pinning(v for v in description.graph.variables if v.name == "r12_node")
    loads = []
    with closing(runner.OnnxRunner(description, Options())) as model:
        for plan in first, second:
            model.load(plan, RunMode.EMULATED)([Call(X)])
            loads.append(counted.call_count - sum(loads))
    assert loads[0] >= 6 and loads[1] == 1


@pytest.mark.parametrize("cut", [False, True])
def test_what_onnxruntime_folds_while_loading_is_verified(cut, request, monkeypatch):
    """It folds the normalisation into the weights in float16, where the epsilon is zero."""
    # So that no other way of running finds the fault.
    monkeypatch.setitem(runner.DEVICES, "cuda", replace(runner.DEVICES["cuda"], also=()))
    if cut:
        request.getfixturevalue("small_segments")
    variance = np.float32([0] + [1] * 15)
    filters = normal(16, 16, 3, 3, scale=0.1) * variance[:, None, None, None]
    body = """c = Conv <pads = [1, 1, 1, 1]> (x, W)
        n = BatchNormalization <epsilon = 1e-8> (c, ones, zeros, zeros, variance) r = Relu(n)
        y = Conv <pads = [1, 1, 1, 1]> (r, V)"""
    constants = {"ones": np.ones(16, "f4"), "zeros": np.zeros(16, "f4"), "variance": variance}
    ends = "float[1,16,8,8] y", "float[1,16,8,8] x"
    model = dense(body, *ends, V=normal(16, 16, 3, 3, scale=0.1), W=filters, **constants)
    feeds = {"x": normal(1, 16, 8, 8)}
    assert error(run(narrowcast.convert(model).model, feeds), run(model, feeds)) < 1e-2
    forced = narrowcast.convert(model, force="*", verify=False).model
    assert narrowcast.compare(model, forced).passed
    assert not narrowcast.compare(model, forced, provider="cpu").passed


def test_a_frozen_application_is_not_started_again(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(process, "Popen", None)
    assert narrowcast.convert(dense("y = MatMul(x, W)")).verified


def test_a_crash_of_onnxruntime_is_an_error_and_the_next_load_works():
    model = runner.open_runner(dense("y = MatMul(x, W)")).description.model
    with closing(process.Process(())) as worker:
        worker.load(model, None)
        os.kill(worker._child.pid, signal.SIGTERM)
        with pytest.raises(runner.CannotRun, match="crashes"):
            worker.ask("run", X)
        worker.load(model, None)
        assert worker.ask("run", X)["y"].shape == (4, 32)


def test_sharding_specs_follow_the_names():
    model = dense("y = MatMul(x, W)", opset=23)
    model.ir_version = 11
    model.configuration.add(name="two", num_devices=2)
    configuration = model.graph.node[0].device_configurations.add(configuration_id="two")
    configuration.sharding_spec.extend(onnx.ShardingSpecProto(tensor_name=name) for name in "xWy")
    result = narrowcast.convert(model, verify=False).model
    (node,) = [node for node in result.graph.node if node.op_type == "MatMul"]
    names = [spec.tensor_name for spec in node.device_configurations[0].sharding_spec]
    assert names == [*node.input, *node.output] != list("xWy")


def test_a_library_that_does_not_load_is_named(tmp_path):
    (library := tmp_path / "ops.so").write_bytes(b"not a library")
    with pytest.raises(narrowcast.InputError, match=r"ops\.so: not a library of custom operators"):
        narrowcast.convert(dense("y = MatMul(x, W)"), custom_ops=library)


def test_a_provider_that_cannot_run_the_original_is_blamed(monkeypatch):
    monkeypatch.setattr(runner, "provider_named", lambda name: "AbsentExecutionProvider")
    with pytest.raises(narrowcast.UnverifiedError, match="provider does not run the original"):
        narrowcast.convert(dense("y = MatMul(x, W)"), provider="absent")
