"""Integers, bfloat16, widening and weights only."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.onnx_models import (
    DOUBLE,
    HALF,
    SINGLE,
    build,
    casts,
    converted,
    dense,
    error,
    interface,
    kept,
    normal,
    run,
    run_in_numpy,
    stored,
)

import narrowcast

INT32, INT64, BFLOAT = TensorProto.INT32, TensorProto.INT64, TensorProto.BFLOAT16
X = {"x": normal(4, 32)}
TOKENS = {"ids": np.array([3, 0, 29, 7])}


def exactly(model, feeds, to="int32", **options):
    report = converted(model, feeds, within=0, runners=[run], to=to, **options)
    assert narrowcast.convert(report.model, to=to, verify=False, **options).model == report.model
    return report


def test_an_index_is_narrowed_inside_the_model():
    model = dense("s = Add(ids, I) y = Gather(W, s)", inputs="int64[N] ids", I=np.array([1]))
    report = exactly(model, TOKENS)
    assert (kept(report).keys(), stored(report.model)["I"]) == ({"ids"}, INT32)
    narrow = converted(model, to="int32", io="convert", verify=True).model
    assert (interface(narrow), casts(narrow)) == ([INT32, SINGLE], 0)


def test_an_id_of_unknown_size_never_wraps():
    model = dense("y = Add(t, I)", "int64[N] y", "int64[N] t", I=np.array([5]))
    report = exactly(model, {"t": np.array([1_700_000_000_000])})
    assert "not known to fit" in kept(report)["y"]
    assert stored(report.model)["I"] == INT32


def test_wide_values_stay_but_what_they_index_does_not():
    body = "h = Mul(ids, big) b = Mod(h, n) r = Gather(I, b) y = Gather(W, r)"
    constants = {"big": np.int64(6_000_000_011), "n": np.int64(31), "I": np.arange(31)}
    report = exactly(dense(body, inputs="int64[N] ids", **constants), TOKENS)
    assert stored(report.model) == {"big": INT64, "n": INT32, "I": INT32, "W": SINGLE}
    assert kept(report)["h"] == kept(report)["b"] == "values need int64"


def test_slice_sentinels_saturate():
    limits = {"last": np.array([2**63 - 1]), "first": np.array([-(2**63)])}
    steps = {"one": np.array([1]), "back": np.array([-1])}
    body = "a = Slice(x, one, last, one, one) y = Slice(a, back, first, one, back)"
    result = exactly(dense(body, "float[N,31] y", **limits, **steps), X).model
    values = [numpy_helper.to_array(tensor).item() for tensor in result.graph.initializer]
    assert (values, casts(result)) == ([2**31 - 1, -(2**31), 1, -1], 0)


def test_shapes_that_must_be_int64_need_no_cast():
    body = """s = Shape <end = 1> (x) tail = Constant <value_ints = [4, 8]> ()
        shape = Concat <axis = 0> (s, tail) r = Reshape(x, shape) y = Unsqueeze(r, axes)"""
    report = exactly(dense(body, "float[1,N,4,8] y", axes=np.array([0])), X)
    assert casts(report.model) == 0
    assert "must be int64" in kept(report)["axes"]


@pytest.mark.parametrize("to", ["float32", "float16"])
@pytest.mark.parametrize("raw", [True, False])
def test_integers_become_floats_only_where_exact(to, raw):
    body = """s = Add(I, I) q = Div(s, three) big = Add(q, odd)
        f = Cast <to = 1> (big) y = Mul(x, f)"""
    model = dense(body, three=np.int64(3), odd=np.int64(2**24 + 1))
    data = np.arange(-16, 16)
    model.graph.initializer.append(
        helper.make_tensor("I", INT64, [32], data if not raw else data.tobytes(), raw)
    )
    report = exactly(model, X, to=f"int64:{to}")
    np.testing.assert_array_equal(numpy_helper.to_array(report.model.graph.initializer[-1]), data)
    assert stored(report.model)["I"] == helper.np_dtype_to_tensor_dtype(np.dtype(to))
    assert "s" not in kept(report)
    assert {"q", "big", "odd"} <= kept(report).keys()


def test_a_loop_counter_does_not_become_float16():
    body = """y = Loop (n, on) <body = b (int64 i, bool c) => (bool d, int64 j) {
        d = Identity(c) j = Add(i, one) }>"""
    model = dense(body, "int64[M] y", n=np.int64(3000), on=True, one=np.int64(1))
    assert "j" in kept(exactly(model, X, to="int64:float16"))


def test_a_length_does_not_become_float16():
    model = dense(
        "s = Shape(x) n = Add(s, one) y = Cast <to = 1> (n)", "float[2] y", one=np.int64(1)
    )
    assert "n" in kept(exactly(model, {"x": np.zeros((4098, 32), "f4")}, to="int64:float16"))


@pytest.mark.parametrize("source", ["float16", "bfloat16", "double"])
def test_widening_leaves_no_trace_of_the_source(source):
    code = {"float16": HALF, "bfloat16": BFLOAT, "double": DOUBLE}[source]
    dtype = helper.tensor_dtype_to_np_dtype(code)
    body = f"""h = MatMul(x, W) up = Cast <to = 1> (h) p = Softmax(up) down = Cast <to = {code}> (p)
        y = Add(down, half)"""
    weights = normal(32, 32, scale=0.2).astype(dtype)
    ends = f"{source}[N,32] y", f"{source}[N,32] x"
    model = dense(body, *ends, W=weights, half=np.array(0.5, dtype))
    report = converted(model, to="float32", io="convert", verify=True)
    assert report.verified
    assert {*stored(report.model).values(), *interface(report.model)} == {SINGLE}
    assert all(n.attribute[0].i == SINGLE for n in report.model.graph.node if n.op_type == "Cast")
    expected = run_in_numpy(model, {"x": X["x"].astype(dtype)})
    assert error(run(report.model, X), expected) < 1e-2


def test_bfloat16_raises_the_opset_for_a_convolution():
    ends = "float[1,8,6,6] y", "float[1,4,8,8] x"
    model = dense("c = Conv(x, W) y = Relu(c)", *ends, opset=11, W=normal(8, 4, 3, 3))
    helper.set_model_props(model, {"key": "value"})
    report = converted(model, to="bf16", verify=True)
    assert report.verified
    assert (stored(report.model), report.model.opset_import[0].version) == ({"W": BFLOAT}, 22)
    assert report.model.metadata_props == model.metadata_props
    assert "from 11 to 22" in report.notes[0] and "CPU provider" in report.notes[1]
    feeds = {"x": normal(1, 4, 8, 8)}
    assert error(run_in_numpy(report.model, feeds), run(model, feeds)) < 5e-2


def test_raising_the_opset_keeps_the_meaning():
    upsampling = dense(
        "h = MatMul(x, W) y = Upsample(h, s)", "float[M,32] y", opset=9, s=np.float32([1.5, 1])
    )
    text = """g (float[N,32] x) => (float[N,32] y) { h = MatMul(x, W) y = local.F(h) }
        <domain: "local", opset_import: ["" : 12]>
        F <k: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @k> (a) }"""
    for model in (upsampling, build(text, opset=12, domains=["local"])):
        converted(model, X, runners=[run], to="bf16", weights_only=True)


def test_the_opset_stays_where_an_operator_would_be_lost():
    ends = "float[1,8,6,6] y", "float[1,4,8,8] x"
    body = "c = Conv(x, W) n = RandomNormalLike(c) y = Add(c, n)"
    report = converted(dense(body, *ends, opset=11, W=normal(8, 4, 3, 3)), to="bf16", verify=True)
    assert report.verified and report.model.opset_import[0].version == 13
    assert "no RandomNormalLike" in report.notes[1]


def test_axes_stay_readable_for_shape_inference():
    body = "s = Slice(x, zero, one, zero) y = Unsqueeze(s, zero)"
    model = dense(body, "float[1,1,32] y", zero=np.array([0]), one=np.array([1]))
    result = exactly(model, X).model
    assert (stored(result)["zero"], casts(result)) == (INT32, 0)


def test_widening_undoes_narrowing():
    half = converted(dense("h = MatMul(x, W) y = Relu(h)")).model
    wide = converted(half, X, to="float32").model
    assert [node.op_type for node in wide.graph.node] == ["MatMul", "Relu"]


def test_bfloat16_needs_no_pin_for_range():
    model = dense("h = MatMul(x, W) y = Mul(h, h)", W=normal(32, 32, scale=1e6))
    assert stored(converted(model, to="bfloat16", verify=True).model) == {"W": BFLOAT}


@pytest.mark.parametrize(("to", "code"), [("float16", HALF), ("bfloat16", BFLOAT)])
def test_weights_only_runs_where_the_original_does(to, code):
    model = dense("h = MatMul(x, W) y = Relu(h)", opset=11)
    report = converted(model, X, runners=[run], to=to, weights_only=True, verify=True)
    assert (stored(report.model), casts(report.model)) == ({"W": code}, 1)
    inferred = onnx.shape_inference.infer_shapes(report.model).graph.value_info
    assert {value.type.tensor_type.elem_type for value in inferred} == {SINGLE}


def test_a_weights_only_model_can_still_be_converted_whole():
    model = dense("e = Gather(W, ids) h = MatMul(e, W) y = Relu(h)", inputs="int64[N] ids")
    report = converted(converted(model, weights_only=True).model, TOKENS)
    assert casts(report.model) == 1


def test_targets_combine():
    model = dense(
        "s = Add(ids, I) e = Gather(W, s) y = MatMul(e, W)", inputs="int64[N] ids", I=np.array([1])
    )
    report = converted(model, TOKENS, to=["float16", "int32"], verify=True)
    assert stored(report.model) == {"I": INT32, "W": HALF}
