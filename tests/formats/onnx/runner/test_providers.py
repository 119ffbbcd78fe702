import subprocess

import numpy as np
import onnxruntime as ort
import pytest
from onnx import numpy_helper, parser
from support.onnx_models import HALF, dense, error, normal, run, stored
from support.webgpu import webgpu

import narrowcast
from narrowcast.errors import UnverifiedError, UsageError
from narrowcast.formats.onnx.runner.providers import fallbacks, open_session, provider_named
from narrowcast.verify.workloads.episodes import CannotRun

MODEL = parser.parse_model(
    """<ir_version: 10, opset_import: ["": 17]>
    g (float[2, 2] x) => (float y) { [double] s = Add(x, x)  [volume] y = Det(s) }"""
).SerializeToString()


@pytest.mark.parametrize("name", ["cpu", "CPU", "CPUExecutionProvider"])
def test_names(name):
    assert provider_named(name) == "CPUExecutionProvider"


def test_a_missing_provider_is_refused():
    with pytest.raises(UsageError, match=r"no provider 'abacus'.*cpu"):
        provider_named("abacus")
    with pytest.raises(CannotRun, match="no device"):
        open_session(MODEL, ort.SessionOptions(), "AbacusExecutionProvider")


def test_nothing_falls_back_from_the_cpu():
    assert fallbacks(open_session(MODEL, ort.SessionOptions(), provider_named("cpu"))) == []


def test_a_plugin_runs_and_names_what_fell_back(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(MODEL)
    session = open_session(path, ort.SessionOptions(), webgpu())
    assert session.run(None, {"x": np.eye(2, dtype=np.float32)}) == [4]
    assert fallbacks(session) == ["volume (Det)"]


def long_sum():
    body = "h = Tanh(x) g = MatMul(h, W) c = Celu(g) y = MatMul(c, V)"
    weights = {"W": normal(8192, 32, scale=0.02), "V": normal(32, 32, scale=0.2)}
    return dense(body, inputs="float[N,8192] x", **weights), {"x": normal(8, 8192)}


def test_convert_repairs_what_only_the_provider_shows():
    (model, feeds), provider = long_sum(), webgpu()
    checks = {"inputs": feeds, "tolerance": 0.005}

    def real_error(report):
        session = open_session(report.model.SerializeToString(), ort.SessionOptions(), provider)
        return error(session.run(None, feeds), run(model, feeds))

    assert real_error(narrowcast.convert(model, **checks)) > 0.005
    report = narrowcast.convert(model, **checks, provider="webgpu")
    assert report.verified and real_error(report) < 0.005
    assert report.verification.provider.fallbacks == ["c_node (Celu)"]


def test_compare_sees_the_providers_error():
    (model, feeds), provider = long_sum(), webgpu()
    checks = {"inputs": feeds, "tolerance": 0.005}
    half = narrowcast.convert(model, **checks).model
    assert narrowcast.compare(model, half, **checks).passed
    comparison = narrowcast.compare(model, half, **checks, provider=provider)
    assert not comparison.passed and comparison.provider.name == provider


def test_a_library_of_custom_operators_lets_a_model_be_verified(tmp_path, pytestconfig):
    code, library = pytestconfig.rootpath / "tests/support/custom_operator.c", tmp_path / "ops.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, code], check=True)
    model = dense("h = MatMul(x, W) r = tests.Reverse(h) y = MatMul(r, W)", domains=["tests"])
    with pytest.raises(UnverifiedError, match="Reverse"):
        narrowcast.convert(model)
    report = narrowcast.convert(model, custom_ops=library)
    assert report.verified and narrowcast.compare(model, report.model, custom_ops=library).passed

    options, x = ort.SessionOptions(), normal(3, 32)
    options.register_custom_ops_library(str(library))
    got = ort.InferenceSession(report.model.SerializeToString(), options).run(None, {"x": x})
    weight = numpy_helper.to_array(model.graph.initializer[0])
    assert stored(report.model)["W"] == HALF
    assert error(got, [(x @ weight)[:, ::-1] @ weight]) < 0.01
