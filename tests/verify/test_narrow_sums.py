"""Converting for WebGPU, where every product adds to the error."""

import numpy as np
import onnxruntime as ort
import pytest
from support.onnx_models import HALF, dense, error, normal, run, stored
from support.webgpu import webgpu

import narrowcast
from narrowcast.formats.onnx.runner.providers import fallbacks, open_session

TOLERANCE = 0.012
FEEDS = {"x": normal(16, 128)}


def blocks(count=5):
    """Each block's second product is long."""
    body, weights = ["h0 = Identity(x)"], {}
    for i in range(count):
        body += [f"a{i} = MatMul(h{i}, U{i}) h{i + 1} = MatMul(a{i}, D{i})"]
        weights[f"U{i}"] = normal(128, 2048, scale=128**-0.5, seed=2 * i + 1)
        weights[f"D{i}"] = normal(2048, 128, scale=2048**-0.5, seed=2 * i + 2)
    body += [f"y = Identity(h{count})"]
    return dense(" ".join(body), "float[N,128] y", "float[N,128] x", **weights)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    plan = tmp_path_factory.mktemp("plan") / "plan.json"
    settings = {"device": "webgpu", "inputs": FEEDS, "tolerance": TOLERANCE, "report": plan}
    return narrowcast.convert(blocks(), **settings), plan


def products(report):
    return [decision.converted for decision in report.decisions if decision.heavy]


def test_long_products_are_split_and_stay_narrow(converted):
    report, _ = converted
    assert report.verified and all(products(report))
    assert {r.subject[0] for r in report.rewrites if r.kind == "split"} == {"h"}


def test_the_plan_replays_with_its_splits(converted):
    report, plan = converted
    assert narrowcast.convert(blocks(), plan=plan, verify=False).model == report.model


def test_pinned_products_keep_narrow_weights():
    report = narrowcast.convert(blocks(), device="webgpu", inputs=FEEDS, tolerance=0.005)
    assert report.verified and 0 < sum(products(report)) < 10
    assert {stored(report.model)[tensor.name] for tensor in blocks().graph.initializer} == {HALF}


def test_a_single_long_product_is_split():
    model = dense("y = MatMul(x, W)", inputs="float[N,4096] x", W=normal(4096, 32))
    report = narrowcast.convert(model, device="webgpu", inputs={"x": normal(16, 4096)})
    assert products(report) == [True] and [r.kind for r in report.rewrites] == ["split"]


def test_the_real_provider_agrees(converted):
    report, _ = converted
    session = open_session(report.model.SerializeToString(), ort.SessionOptions(), webgpu())
    real = error(session.run(None, FEEDS), run(blocks(), FEEDS))
    assert not fallbacks(session) and real <= TOLERANCE
    np.testing.assert_allclose(report.verification.outputs[0].error, real, rtol=0.3)
