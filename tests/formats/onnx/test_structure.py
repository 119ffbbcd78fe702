"""Every way that ONNX lets a graph be put together must come through valid and close."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.onnx_models import (
    DOUBLE,
    HALF,
    SINGLE,
    build,
    casts,
    converted,
    dense,
    interface,
    kept,
    normal,
    run,
    stored,
)

import narrowcast
from narrowcast.planning.rules import devices

X = {"x": normal(4, 32)}
FUNCTIONS = """
g (float[N,32] x) => (float[N,32] y) {{ {} }}
<domain: "local", opset_import: ["" : 17]>
Layer <gain> (a, w) => (r) {{
    k = Constant <value_float: float = @gain> ()
    p = MatMul(a, w)
    r = Mul(p, k)
}}
<domain: "local", opset_import: ["local" : 1]>
Twice (a, w) => (r) {{ b = local.Layer <gain = 0.5> (a, w)  r = local.Layer <gain = 2.0> (b, w) }}
"""
GRAPHS = {
    "if with captures": """h = MatMul(x, W) s = ReduceSum <keepdims=0> (x) c = Less(s, s)
        y = If (c) <then_branch = t () => (float[N,32] a) { a = Add(h, x) },
                    else_branch = e () => (float[N,32] b) { b = MatMul(h, W) }>""",
    "loop": """n = Constant <value_int = 3> () on = Constant <value = bool {1}> ()
        y, all = Loop (n, on, x) <body = b (int64 i, bool c, float[N,32] s)
            => (bool d, float[N,32] t, float[N,32] u) {
            d = Identity(c) h = MatMul(s, W) t = Tanh(h) u = Identity(h) }>""",
    "scan": """z = ReduceMax <axes = [0], keepdims = 0> (x)
        last, y = Scan <num_scan_inputs = 1, body = b (float[32] s, float[32] row)
            => (float[32] t, float[32] u) {
            h = MatMul(s, W) k = Constant <value_float = 0.5> () d = Mul(h, k)
            t = Add(d, row) u = Tanh(t) }> (z, x)""",
    "sequences": """h = MatMul(x, W) e = SequenceEmpty() one = SequenceInsert(e, h)
        two = SequenceInsert(one, x) i = Constant <value_int = 0> () y = SequenceAt(two, i)""",
    "optionals": "h = MatMul(x, W) o = Optional(h) g = OptionalGetElement(o) y = MatMul(g, W)",
    "constant of shape": "h = MatMul(x, W) s = Shape(h) z = ConstantOfShape(s) y = Add(h, z)",
    "plain constants": "h = MatMul(x, W) k = Constant <value_floats = [1.5]> () y = Mul(h, k)",
    "cast like": """h = MatMul(x, W) i = Constant <value_int = 3> () k = CastLike(i, h)
        m = Mul(h, k) y = MatMul(m, W)""",
    "existing casts": "h = MatMul(x, W) d = Cast <to = 11> (h) r = Relu(d) y = Cast <to = 1> (r)",
    "scatter with a sum": """h = MatMul(x, W) i = Constant <value = int64[4,1] {0, 0, 1, 3}> ()
        s = ScatterND <reduction = "add"> (h, i, h) y = MatMul(s, W)""",
    "skipped inputs": "h = MatMul(x, W) top = Constant <value_float = 0.5> () y = Clip(h, , top)",
}


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("name", GRAPHS)
def test_graph_is_valid_close_and_final(name, verify):
    report = converted(dense(GRAPHS[name]), X, verify=verify, runners=[run])
    assert stored(report.model)["W"] == HALF
    assert all(d.converted for d in report.decisions if d.heavy)
    assert report.verified == verify
    assert narrowcast.convert(report.model, verify=verify).model == report.model


@pytest.mark.parametrize("verify", [False, True])
def test_functions_survive_and_equal_copies_merge(verify):
    model = build(
        FUNCTIONS.format("h = local.Twice(x, W) y = local.Twice(h, W)"), domains=["local"]
    )
    report = converted(model, X, verify=verify)
    assert sum(d.converted for d in report.decisions if d.heavy) == 4
    assert {"Layer", "Twice"} <= {function.name for function in report.model.functions}
    assert len(report.model.functions) <= 3


def test_calls_of_one_function_may_differ():
    calls = "h = local.Layer <gain = 1.0> (x, V) y = local.Layer <gain = 1e-6> (h, W)"
    model = build(FUNCTIONS.format(calls), domains=["local"], V=normal(32, 32, scale=1e6))
    result = converted(model, X, keep="h_node/*").model
    assert stored(result) == {"V": SINGLE, "W": HALF}


def test_function_with_one_plan_keeps_its_attribute_references():
    text = """g (float[N,32] x) => (float[N,32] y) {
        h = local.F <slope = 0.1> (x, W)  y = local.F <slope = 0.2> (h, W) }
        <domain: "local", opset_import: ["" : 17]>
        F <slope> (a, w) => (r) { p = MatMul(a, w) r = LeakyRelu <alpha: float = @slope> (p) }"""
    model = build(text, domains=["local"])
    assert converted(model, X, runners=[run]).model.functions == model.functions


def test_a_chain_has_casts_only_at_its_ends():
    model = dense("a = MatMul(x, W) b = Relu(a) c = Add(b, a) d = MatMul(c, W) y = Tanh(d)")
    assert casts(converted(model, X).model) == 2
    narrow = converted(model, io="convert").model
    assert (casts(narrow), interface(narrow)) == (0, [HALF, HALF])


def test_the_cast_goes_where_the_tensor_is_smallest():
    body = "h = MatMul(x, W) t = Tile(h, many) r = Identity(t) y = Identity(r)"
    report = converted(dense(body, "float[M,32] y", many=np.array([64, 1])), X)
    model = dense(body, "float[256,32] y", "float[4,32] x", many=np.array([64, 1]))
    assert "h" not in kept(report)
    assert {"t", "r"} <= kept(converted(model, X)).keys()


def test_values_that_are_inputs_weights_and_outputs_keep_their_names():
    outputs = "float[N,32] y, float[N,32] h, float[N,32] x, float[32,32] W"
    model = dense("h = MatMul(x, W) y = MatMul(h, W)", outputs)
    result = converted(model, X).model
    assert result.graph.output == model.graph.output
    assert interface(converted(model, io="convert").model) == [HALF] * 5


def test_weights_listed_as_inputs():
    model = dense("y = MatMul(x, W)", inputs="float[N,32] x, float[32,32] W", opset=8)
    model.ir_version = 3
    assert interface(converted(model, X).model) == [SINGLE, HALF, SINGLE]


def test_a_shared_weight_is_stored_once():
    result = converted(dense("h = MatMul(x, W) y = MatMul(h, W)"), X)
    assert stored(result.model) == {"W": HALF}
    mixed = dense(
        "h = MatMul(x, W) a = CumSum(W, axis) y = MatMul(h, a)", opset=11, axis=np.int64(0)
    )
    assert stored(converted(mixed, X).model) == {"axis": onnx.TensorProto.INT64, "W": HALF}


def test_float64_model():
    model = dense(
        "y = MatMul(x, W)", "double[N,32] y", "double[N,32] x", W=normal(32, 32, dtype="f8")
    )
    result = converted(model, {"x": normal(4, 32, dtype="f8")}, verify=True).model
    assert (stored(result), interface(result)) == ({"W": HALF}, [DOUBLE, DOUBLE])


def test_partly_converted_model_loses_its_inner_casts():
    body = "l = Cast <to = 10> (x) h = MatMul(l, V) u = Cast <to = 1> (h) y = MatMul(u, W)"
    result = converted(dense(body, V=normal(32, 32, scale=0.2, dtype="f2")), X).model
    assert (casts(result), stored(result)["W"]) == (2, HALF)


def test_sparse_initializer():
    model = dense("h = MatMul(x, W) y = Add(h, bias)")
    values = numpy_helper.from_array(np.float32([1, 2, 3]), "bias")
    indices = numpy_helper.from_array(np.array([0, 5, 9]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [32]))
    result = narrowcast.convert(model).model
    assert result.graph.sparse_initializer[0].values.data_type == HALF
    np.testing.assert_allclose(run(result, X)[0], run(model, X)[0], atol=0.01)


def test_contrib_and_ml_operators():
    body = """s = ai.onnx.ml.Scaler <offset = [0.0], scale = [0.5]> (x) h = MatMul(s, W)
        g = com.microsoft.Gelu(h) m = MatMul(g, W)
        y = com.microsoft.CDist <metric = "euclidean"> (m, W)"""
    report = converted(dense(body, domains=["ai.onnx.ml", "com.microsoft"]), X, runners=[run])
    assert {"s", "y"} <= kept(report).keys()
    assert not {"h", "g", "m"} & kept(report).keys()


def test_unknown_operator_keeps_its_types_and_is_not_verified():
    model = dense("h = MatMul(x, W) c = custom.Op(h, W) y = MatMul(c, W)", domains=["custom"])
    with pytest.raises(narrowcast.UnverifiedError, match=r"custom.*--weights-only"):
        narrowcast.convert(model)
    assert narrowcast.convert(model, weights_only=True).verification.status == "skipped"
    report = converted(model)
    made_by = {node.output[0]: node for node in report.model.graph.node}
    assert [made_by[name].attribute[0].i for name in made_by["c"].input] == [SINGLE, SINGLE]
    assert (stored(report.model), report.verification.status) == ({"W": HALF}, "skipped")
    with pytest.raises(narrowcast.InputError, match="custom"):
        narrowcast.convert(model, inputs=X)


@pytest.mark.parametrize(
    "product", ["y = MatMul(t, W)", "i = Identity(t) w = Transpose(W) y = MatMul(i, w)"]
)
def test_a_batch_first_product_loads_with_optimizations(product, monkeypatch):
    ends, feeds = ("float[4,2,32] y", "float[2,4,32] x"), {"x": normal(2, 4, 32)}
    model = dense(f"t = Transpose <perm = [1, 0, 2]> (x) {product}", *ends)
    assert "crashes" in kept(converted(model, feeds))["t"]
    # Verification also survives, and repairs, a crash that no rule knows of.
    monkeypatch.setattr(devices, "_optimizer_faults", lambda graph: ())
    assert converted(model, feeds, verify=True).verified


def test_sloppy_exports_become_valid():
    clean = dense("h = MatMul(x, W) r = Relu(h) y = MatMul(r, W)")
    model = onnx.ModelProto.FromString(clean.SerializeToString())
    model.graph.node.reverse()
    for node in model.graph.node:
        node.name = "same"
    model.graph.value_info.append(helper.make_tensor_value_info("h", DOUBLE, [7, 7, 7]))
    model.graph.value_info.append(helper.make_tensor_value_info("deleted", SINGLE, [1]))
    result = converted(model, verify=True).model
    np.testing.assert_array_equal(run(result, X), run(converted(clean).model, X))


def test_names_metadata_and_unknown_fields_survive(tmp_path):
    model = dense("y = MatMul(x, W)")
    helper.set_model_props(model, {"labels": "cat,dog"})
    model.doc_string = model.graph.node[0].doc_string = model.graph.initializer[0].doc_string = (
        "doc"
    )
    unknown = b"\xfa\x3e\x05later"
    for part in (model, model.graph.node[0], model.graph.initializer[0]):
        part.MergeFromString(unknown)
    onnx.save(model, tmp_path / "m.onnx")
    path = narrowcast.convert(tmp_path / "m.onnx").destination
    assert path.read_bytes().count(unknown) == 3
    result = onnx.load(path)
    assert result.metadata_props == model.metadata_props
    assert result.graph.initializer[0].doc_string == result.graph.node[1].doc_string == "doc"


def test_a_model_in_memory_is_left_unchanged():
    model = dense("y = MatMul(x, W)")
    before = model.SerializeToString()
    assert narrowcast.convert(model).destination is None
    assert model.SerializeToString() == before
