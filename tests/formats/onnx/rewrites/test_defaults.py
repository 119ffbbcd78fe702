"""An initializer that is also an input is only a default, so no rewrite may rely on its values."""

import json

import numpy as np
import pytest
from onnx import helper
from support.onnx_models import build, converted, normal, run
from support.rewrites import LOWEST, assert_same, kinds, rewritten

import narrowcast
from narrowcast.results import Rewrite

ATTENTION = """h = MatMul(x, W) t = Transpose(h) s = MatMul(h, t) m = Mul(d, far) a = Add(s, m)
    p = Softmax(a) y = MatMul(p, h)"""
NORM = """h = MatMul(x, W) s = Mul(h, h) v = ReduceMean(s, last) e = Add(v, d) r = Sqrt(e)
    y = Div(h, r)"""
BIASED = "h = MatMul(x, W) b = Add(h, d) y = Relu(b)"
NO_MASK, DIAGONAL = np.zeros((4, 4), np.float32), np.eye(4, dtype=np.float32)
CASES = {
    "mask": (ATTENTION, "float[4,4]", NO_MASK, DIAGONAL, None),
    "epsilon": (NORM, "float[1]", np.float32([1e-6]), np.float32([3]), None),
    "bias": (BIASED, "float[32]", normal(32), normal(32, seed=1), (Rewrite("scale", "b", 0.25),)),
}


def model_of(body, declared, default):
    text = f"g (float[4,32] x, {declared} d) => (float[4,32] y) {{ {body} }}"
    return build(text, 23, d=default, far=LOWEST, last=np.array([-1]))


@pytest.mark.parametrize("name", CASES)
def test_the_callers_value_still_counts(name):
    body, declared, default, given, replay = CASES[name]
    model = model_of(body, declared, default)
    after, _ = rewritten(model, replay=replay)
    assert_same(model, after, {"x": normal(4, 32), "d": given})


def test_before_ir_version_4_it_is_a_constant():
    model = model_of(ATTENTION, "float[4,4]", NO_MASK)
    model.ir_version = 3
    others = (tensor for tensor in model.graph.initializer if tensor.name != "d")
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in others
    )
    assert kinds(rewritten(model)[1]) == ["empty mask"]


def test_a_default_bounds_no_integer():
    model = build("g (int64 d) => (int64 y) { y = Mul(d, k) }", d=np.array(1), k=np.array(10**9))
    result = converted(model, to="int32").model
    assert run(result, {"d": np.array(7, np.int32)})[0] == 7 * 10**9


def test_a_plan_replays_whether_or_not_it_relied_on_the_default(tmp_path):
    model, plan = model_of(ATTENTION, "float[4,4]", NO_MASK), tmp_path / "plan.json"
    report = narrowcast.convert(model, verify=False, report=plan)
    assert (kinds(report), report.overridable) == (["shifted mask"], ["d"])
    assert narrowcast.convert(model, plan=plan, verify=False).model == report.model

    # Earlier releases planned as if it were no input, and did not write that field.
    unlisted = model_of(ATTENTION, "float[4,4]", NO_MASK)
    del unlisted.graph.input[1]
    old = narrowcast.convert(unlisted, verify=False, report=plan, overwrite=True)
    stored = json.loads(plan.read_text())
    del stored["overridable"]
    stored["decisions"].append(
        {"kind": "tensor", "name": "d", "before": "float32", "after": "float16"}
    )
    plan.write_text(json.dumps(stored))
    replayed = narrowcast.convert(model, plan=plan, verify=False)
    assert (kinds(replayed), replayed.overridable) == (["empty mask"], [])
    assert replayed.model.graph.node == old.model.graph.node
