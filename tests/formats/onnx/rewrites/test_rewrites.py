"""What all rewrites have in common, through `convert`."""

import numpy as np
import onnx
import pytest
from support.onnx_models import build, error, normal, run, run_in_numpy
from support.rewrites import LOWEST, assert_same, kinds, rewrites_of, rewritten

import narrowcast
from narrowcast.results import Rewrite

LAYER = """first = MatMul(x, W) h = MatMul(first, W) u = MatMul(h, U) o = MatMul(u, U) r = Add(h, o)
    mean = ReduceMean <axes = [-1]> (r) z = Sub(r, mean)
    s = Pow(z, two) v = ReduceMean <axes = [-1]> (s) e = Add(v, eps) d = Sqrt(e) q = Div(z, d)
    n = Mul(q, gain)
    t = Transpose(n) c = MatMul(n, t) m = Where(keep, zero, far) a = Add(c, m) p = Softmax(a)
    g = MatMul(p, n)"""
MASK, NORM = "clamped mask", "LayerNormalization"
INPUTS = "float[N,32] x, bool[N,N] keep"
ARRAYS = {"gain": np.ones(32, np.float32)}
ARRAYS |= {"U": normal(32, 32, scale=40), "two": 2.0, "eps": 1e-6, "zero": 0.0, "far": LOWEST}
MODEL = build(f"g ({INPUTS}) => (float[N,32] y) {{ {LAYER} y = MatMul(g, W) }}", **ARRAYS)
KEEP = np.tri(8, k=-1, dtype=bool)  # the first row is fully masked
FEEDS = {"x": normal(8, 32), "keep": KEEP}


def test_a_verified_result_is_right_in_real_float16_and_its_plan_replays(tmp_path):
    plan = tmp_path / "plan.json"
    report = narrowcast.convert(MODEL, inputs=FEEDS, report=plan)
    assert {rewrite.kind for rewrite in report.rewrites} == {"scale", NORM, MASK}
    assert report.traffic_after < 0.8 * report.traffic_before  # with the Casts at both ends
    onnx.checker.check_model(report.model, full_check=True)
    louder = FEEDS | {"x": normal(8, 32, seed=5) * np.float32([[8], [0], [1e-3], [1]] * 2)}
    assert error(run_in_numpy(report.model, louder), run(MODEL, louder)) < 1e-2
    assert narrowcast.convert(MODEL, plan=plan, verify=False).model == report.model


@pytest.mark.parametrize(
    "settings", [{"weights_only": True}, {"device": "cpu"}, {"replay": ()}, {"to": "float64"}]
)
def test_nothing_is_rewritten(settings):
    assert not rewrites_of(MODEL, FEEDS, **settings)


@pytest.mark.parametrize(
    ("settings", "spared"),
    [
        ({"keep": ("p_node",)}, MASK),
        ({"keep": ("a",)}, MASK),
        ({"keep_op": ("Sqrt",)}, NORM),
        ({"force": ("s_*",)}, NORM),
    ],
)
def test_what_the_user_names_is_left_as_it_is(settings, spared):
    assert {NORM, MASK} - set(kinds(rewritten(MODEL, **settings)[1])) == {spared}
    narrowcast.convert(MODEL, verify=False, **settings)


def test_a_kept_node_that_a_rewrite_would_orphan_stays():
    report = narrowcast.convert(MODEL, verify=False, keep="m_node")
    assert "m_node" in {decision.name for decision in report.decisions if not decision.converted}


def test_what_predicts_a_length_is_left_as_it_is():
    length = "b = Abs(g) i = Ceil(b) j = ReduceMax <keepdims = 0> (i) y = Range(zero, j, two)"
    assert not rewrites_of(build(f"g ({INPUTS}) => (float[M] y) {{ {LAYER} {length} }}", **ARRAYS))


def test_a_plan_for_another_graph_is_refused():
    with pytest.raises(narrowcast.InputError, match="'absent'"):
        rewritten(MODEL, replay=(Rewrite(NORM, "absent", 1.0),))


def test_both_branches_of_an_if_are_rewritten():
    branch = f"b () => (float[N,32] g) {{ {LAYER} }}"
    body = f"y = If (on) <then_branch = {branch}, else_branch = {branch}>"
    model = build(f"g ({INPUTS}, bool on) => (float[N,32] y) {{ {body} }}", **ARRAYS)
    after, result = rewritten(model)
    assert sorted(kinds(result)) == [NORM] * 2 + [MASK] * 2
    assert "far" not in {tensor.name for tensor in after.graph.initializer}
    for on in (False, True):
        assert_same(model, after, FEEDS | {"on": np.array(on)})


def test_the_body_of_a_function_is_rewritten():
    inner = "x, keep, W, U, gain, zero, far"
    constants = "two = Constant <value_float = 2.0> () eps = Constant <value_float = 1e-6> ()"
    text = f"""g ({INPUTS}) => (float[N,32] y) {{ y = local.Layer({inner}) }}
        <domain: "local", opset_import: ["" : 17]>
        Layer ({inner}) => (g) {{ {constants} {LAYER} }}"""
    model = build(text, domains=["local"], **ARRAYS)
    after, result = rewritten(model)
    assert kinds(result) == [NORM, MASK]
    assert_same(model, after, FEEDS)
