"""Spelled-out normalizations and GELUs, whether they become one operator or not."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support.onnx_models import build, converted, normal
from support.rewrites import assert_same, kinds, ops, pins, rewrites_of, rewritten

from narrowcast.reasons import Why
from narrowcast.results import Rewrite

CENTER = "m = MEAN(h) c = Sub(h, m)"
LAYER, RMS = "LayerNormalization", "RMSNormalization"
NORMS = {
    "layer": (
        f"""{CENTER} s = Pow(c, two) v = MEAN(s) e = Add(v, eps) d = Sqrt(e) n = Div(c, d)
        g = Mul(n, gain) y = Add(g, bias)""",
        LAYER,
    ),
    "layer, centered twice and bare": (
        f"""{CENTER} m2 = MEAN(h) c2 = Sub(h, m2) s = Mul(c2, c2) v = MEAN(s) e = Add(eps, v)
        d = Sqrt(e) y = Div(c, d)""",
        LAYER,
    ),
    "rms, as transformers has it": (
        """u = Cast <to = 1> (h) s = Pow(u, two) v = MEAN(s) e = Add(v, eps) d = Sqrt(e)
        i = Div(one, d) n = Mul(u, i) w = Cast <to = 1> (n) y = Mul(gain, w)""",
        RMS,
    ),
    "rms, with a computed gain": (
        """s = Mul(h, h) v = MEAN(s) e = Add(v, eps) d = Sqrt(e) i = Reciprocal(d) n = Mul(i, h)
        g = Add(one, gain) y = Mul(n, g)""",
        RMS,
    ),
    "rms, by a power": (
        """s = Pow(h, two) v = MEAN(s) e = Add(v, eps) i = Pow(e, less) n = Mul(h, i)
        y = Mul(n, gain)""",
        RMS,
    ),
}
GELUS = {
    "erf": "a = Div(h, root) t = Erf(a) u = Add(t, one) w = Mul(h, u) y = Mul(w, half)",
    "halved": "a = Div(h, root) t = Erf(a) u = Add(one, t) w = Mul(half, u) y = Mul(h, w)",
    "tanh": """w = Mul(h, half) c = Pow(h, three) d = Mul(c, cubic) e = Add(h, d) a = Mul(e, slope)
        t = Tanh(a) u = Add(t, one) y = Mul(w, u)""",
    "tanh, factored": """w = Mul(h, half) l = Mul(h, slope) c = Mul(h, cubic) d = Mul(c, h)
        e = Add(d, one) a = Mul(l, e) t = Tanh(a) u = Add(t, one) y = Mul(w, u)""",
}
NUMBERS = {"one": 1.0, "two": 2.0, "three": 3.0, "half": 0.5, "less": -0.5, "root": 2**0.5}
NUMBERS |= {"cubic": 0.044715, "slope": (2 / np.pi) ** 0.5}


def model_of(body, opset, eps=1e-5, axis=-1, outputs="", **arrays):
    mean = f"ReduceMean <axes = [{axis}]> (" if opset < 18 else "ReduceMean("
    for name in "hs":
        body = body.replace(f"MEAN({name})", f"{mean}{name}{', axes' * (opset >= 18)})")
    arrays = NUMBERS | {"gain": normal(32, seed=2), "bias": normal(32, seed=3)} | arrays
    arrays |= {"eps": eps, "axes": np.array([axis]), "W": np.eye(32, dtype=np.float32)}
    body = f"first = MatMul(x, W) h = MatMul(first, W) {body} z = MatMul(y, W)"
    text = f"g (float[B,N,32] x) => (float[B,N,32] z {outputs}) {{ {body} }}"
    return build(text, opset, **arrays)


def rows(seed):
    """From zeros, through rows that epsilon dominates, to float16's limit, and a lone outlier."""
    x = normal(2, 12, 32, seed=seed).clip(-4, 4)
    x *= np.float32([0, *10.0 ** np.arange(-6, 5)])[:, None]
    x[1, 7, 5] = -65504
    return {"x": x}


CALM = {"x": normal(1, 4, 32)}


@pytest.mark.parametrize("eps", [1e-5, 1e-12])
@pytest.mark.parametrize("opset", [11, 18, 23])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_becomes_an_operator_where_the_opset_has_it(name, opset, eps):
    body, op = NORMS[name]
    model = model_of(body, opset, eps)
    after, result = rewritten(model, CALM)
    fuses = opset >= {LAYER: 17, RMS: 23}[op]
    assert (op in kinds(result)) == fuses == ("ReduceMean" not in ops(after)) != bool(result.notes)
    for seed in range(3):
        assert_same(model, after, rows(seed))
    wide = pins(model, CALM, rewrites=True)
    assert set(wide.values()) <= {Why.INTERFACE, Why.CONSTANT} if fuses else {*"sve"} <= wide.keys()


def fused_by_onnxruntime(model, folder):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.optimized_model_filepath, options.log_severity_level = str(folder / "fused.onnx"), 3
    ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return ops(onnx.load(folder / "fused.onnx"))


def test_a_spelled_layer_norm_has_its_casts_where_the_fusion_allows_them(tmp_path):
    result = converted(model_of(NORMS["layer"][0], 13, 1e-12), CALM).model
    spelling = "ReduceMean Sub Cast Pow ReduceMean Add Sqrt Div Cast Mul Add"
    assert spelling in " ".join(ops(result))
    assert LAYER in fused_by_onnxruntime(result, tmp_path)


def test_a_spelled_rms_norm_stays_whole_with_its_residual_sum():
    body = NORMS["rms, as transformers has it"][0].replace("(h)", "(r)")
    model = model_of(f"r = Add(h, first) {body} size = Shape(y)", 17, outputs=", int64[3] size")
    result = converted(model, CALM).model
    assert "Add Pow ReduceMean Add Sqrt Div Mul Cast Mul Cast" in " ".join(ops(result))
    (gain,) = (node for node in result.graph.node if node.input == ["gain"])  # its only Cast inside
    assert gain.op_type == "Cast"
    assert [node.input for node in result.graph.node if node.op_type == "Shape"] == [["r"]]


def test_a_layer_norm_whose_variance_is_too_large_stays_wide_with_its_mean():
    model = model_of(NORMS["layer"][0], 13)
    assert not {"m", "c", "y"} & pins(model, CALM).keys()
    assert {"m", "c", "y"} <= pins(model, {"x": CALM["x"] * 300}).keys()


@pytest.mark.parametrize("name", NORMS)
def test_a_stored_plan_still_gets_its_rescaled_norm(name):
    model = model_of(NORMS[name][0], 13)
    subject = "y" if "bare" in name else "n"
    after, _ = rewritten(model, replay=(Rewrite("norm", subject),))
    assert "ReduceMax" in ops(after)
    assert_same(model, after, rows(0))


def test_a_gain_that_no_kernel_takes_stays_outside():
    model = model_of(NORMS["layer"][0], 17, gain=normal(12, 1))
    after, _ = rewritten(model)
    assert ops(after)[2:-1] == [LAYER, "Mul", "Add"]
    assert_same(model, after, rows(0))


def test_a_norm_whose_statistics_are_read_elsewhere_stays():
    model = model_of(NORMS["layer"][0], 17, outputs=", float[B,N,1] d")
    assert not rewrites_of(model)


def test_only_a_run_overrules_the_authors_cast():
    assert not rewrites_of(model_of(NORMS["rms, as transformers has it"][0], 23))


@pytest.mark.parametrize("name", GELUS)
def test_a_gelu_becomes_one_operator(name):
    model = model_of(GELUS[name], 20)
    after, _ = rewritten(model)
    assert ops(after)[2:-1] == ["Gelu"]
    for seed in range(3):
        assert_same(model, after, rows(seed))


@pytest.mark.parametrize("change", [{"cubic": 0.05}, {"half": 0.6}, {"three": 2.0}, {"one": 2.0}])
def test_another_function_is_no_gelu(change):
    assert not rewrites_of(model_of(GELUS["tanh"], 20, **change))


@pytest.mark.parametrize(("allowed", "raised"), [(None, 13), (16, 13), (19, 17), (23, 20)])
def test_the_opset_rises_only_as_far_as_allowed_and_needed(allowed, raised):
    gelu = GELUS["erf"].replace("(h,", "(o,")
    model = model_of(NORMS["layer"][0].replace("y =", "o = ") + f" {gelu}", 13)
    after, result = rewritten(model, opset=allowed)
    assert after.opset_import[0].version == raised
    assert (LAYER in ops(after), "Gelu" in ops(after)) == (raised >= 17, raised >= 20)
    assert any("--opset 20" in note for note in result.notes) == (raised < 20)
    assert_same(model, after, rows(0))
    assert rewritten(model, replay=result.rewrites)[0] == after
