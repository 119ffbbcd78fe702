import math

import numpy as np
import pytest
from support.onnx_models import build, normal
from support.rewrites import assert_same, kinds, measured, ops, pins, rewrites_of, rewritten

from narrowcast.formats.onnx.rewrites import scales
from narrowcast.reasons import Why
from narrowcast.results import Rewrite


def spelled(x, y):
    return f"""{y}s = Pow({x}, two) {y}v = ReduceMean <axes = [-1]> ({y}s) {y}e = Add({y}v, eps)
        {y}d = Sqrt({y}e) {y}n = Div({x}, {y}d) {y} = Mul({y}n, gain)"""


def fused(x, y):
    return f"{y} = LayerNormalization <epsilon = 0.01> ({x}, gain, bias)"


def stream(norm, block):
    return f"""first = MatMul(x, W) h = MatMul(first, W)
        {norm("h", "a")} {block} r = Add(h, o) {norm("r", "b")}
        f = MatMul(b, W) t = Add(r, f) {norm("t", "c")} y = MatMul(c, W)"""


RELU = "u = MatMul(a, U) p = Relu(u) o = MatMul(p, V)"
GATED = "u = MatMul(a, U) w = MatMul(a, V) g = Sigmoid(w) p = Mul(g, u) o = Gemm(p, V, bias)"
SKIP = "com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 0.01>"
MODELS = {
    "a stream with spelled-out norms": stream(spelled, RELU),
    "a stream with fused norms": stream(fused, RELU),
    "a gated block with a bias": stream(fused, GATED),
    "a norm with a large gain": stream(fused, "o = LayerNormalization(a, huge, bias)"),
    "norms with a skip input": f"""first = MatMul(x, W) h = MatMul(first, W) a = Relu(h) {RELU}
        b, "", "", r = {SKIP} (h, o, gain) f = MatMul(b, W) y = {SKIP} (r, f, gain)""",
    "a long sum": """h = MatMul(x, U) p = Abs(h) t = Tile(p, many) s = ReduceSum(t, last)
        m = Div(s, count) y = Add(m, h)""",
}


def model_of(body, outputs=""):
    arrays = {"U": normal(32, 32, scale=20, seed=2), "V": normal(32, 32, scale=90, seed=3)}
    arrays |= {"gain": 4 + normal(32, scale=0.1), "bias": normal(32, seed=4), "eps": 0.01}
    arrays |= {"two": 2.0, "huge": normal(32, scale=3e4), "count": 960.0}
    arrays |= {"many": np.array([1, 30]), "last": np.array([-1])}
    text = f"g (float[N,32] x) => (float[N,32] y {outputs}) {{ {body} }}"
    return build(text, 17, ["com.microsoft"], **arrays)


def inputs(seed):
    return {"x": normal(6, 32, seed=seed) * np.float32([[0], [1e-6], [1e-3], [1], [1], [1]])}


@pytest.mark.parametrize("most_folded", [32, 1024], ids=["vectors fold", "matrices fold too"])
@pytest.mark.parametrize("name", MODELS)
def test_scaling_changes_no_result_and_makes_everything_fit(name, most_folded, monkeypatch):
    monkeypatch.setattr(scales, "MOST_FOLDED", most_folded)
    model = model_of(MODELS[name])
    after, result = rewritten(model, inputs(0))
    factors = {rewrite.figure for rewrite in result.rewrites if rewrite.kind == "scale"}
    assert factors and all(math.log2(factor).is_integer() for factor in factors)
    for seed in range(4):
        assert_same(model, after, inputs(seed))
    assert max(seen.peak for seen in measured(model, inputs(0)).values()) > 65504
    spelled_out = "spelled" in name  # then the squares stay wide
    for key, seen in measured(after, inputs(0)).items():
        assert seen.peak < 65504 / 4 or (spelled_out and key[-1] in "sve")
        if key in result.ranges:  # a range that is carried over or supplied must hold
            assert seen.peak <= result.ranges[key].peak * 1.001
    wide = pins(model, inputs(0), rewrites=True)
    assert not {*"uopf"} & wide.keys() if spelled_out else set(wide.values()) == {Why.INTERFACE}
    assert rewritten(model, replay=result.rewrites)[0] == after


def test_the_factor_folds_into_a_gain_where_it_can(monkeypatch):
    monkeypatch.setattr(scales, "MOST_FOLDED", 32)
    after, result = rewritten(model_of(stream(fused, RELU)), inputs(0))
    assert {"a", "u", "p", "o"} <= {rewrite.subject for rewrite in result.rewrites}
    assert ops(after).count("Mul") == 1  # on the stream, where it grows large


@pytest.mark.parametrize(
    "model",
    [
        model_of(stream(fused, RELU), ", float[N,32] r"),
        model_of(f"a = MatMul(x, W) {RELU} y = Softmax(o)"),
        model_of(f"a = MatMul(x, W) {RELU} i = ArgMax(o) z = Cast <to = 1> (i) y = Add(z, x)"),
    ],
    ids=["an output", "a Softmax", "a choice"],
)
def test_nothing_is_scaled_if_a_large_value_is_needed_as_it_is(model):
    scaled = {rewrite.subject for rewrite in rewritten(model, inputs(0))[1].rewrites}
    assert not scaled & {"o", "r"}


def test_a_large_divisor_is_left_alone():
    body = f"a = MatMul(x, W) {RELU} e = Abs(o) f = Add(e, two) q = Div(a, f) y = MatMul(q, W)"
    assert not rewrites_of(model_of(body), inputs(0))


def test_nothing_is_scaled_without_a_run_or_for_bfloat16():
    model = model_of(stream(fused, RELU))
    assert not kinds(rewritten(model)[1]) + kinds(rewritten(model, inputs(0), to="bfloat16")[1])


STEPS = ["Add({0}, {1})", "Sub({0}, {1})", "Max({0}, {1})", "Mul({0}, {1})", "Relu({0})"]
STEPS += ["MatMul({0}, U)", "Gemm({0}, W, {1})", "Add({0}, bias)", "Mul(gain, {0})"]
STEPS += ["Div({0}, count)", "Tanh({0})", "Cast <to = 1> ({0})", "LeakyRelu({0})"]
STEPS += ["LayerNormalization({0}, gain, bias)", "Div({0}, positive)", "Div(gain, positive)"]


def test_any_factors_on_a_random_graph_give_exactly_the_same_result():
    """A plan may hold any factors, so this covers whatever the choice of regions comes to."""
    random = np.random.default_rng(0)
    for seed in range(40):
        names, body = ["h", "positive"], "h = MatMul(x, W) e = Elu(h) positive = Add(e, two)"
        factors = []
        for step in range(12):
            first, second = random.choice(names[-4:], 2, replace=False)
            text = random.choice(STEPS).format(first, second)
            names.append(f"v{step}")
            body += f" v{step} = {text}"
            takes_factor = not text.startswith(("Tanh", "Cast", "Div(positive, positive)"))
            if random.random() < 0.6 and takes_factor:
                factors.append(Rewrite("scale", names[-1], 2.0 ** -random.integers(1, 6)))
        model = model_of(f"{body} y = Sum({', '.join(names)})")
        assert_same(model, rewritten(model, replay=tuple(factors))[0], inputs(seed), 1e-6)
