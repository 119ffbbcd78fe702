"""A result keeps the kernels that its original had on the device."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto
from support.onnx_models import (
    HALF,
    SINGLE,
    build,
    converted,
    dense,
    error,
    kept,
    normal,
    run,
    stored,
)
from support.webgpu import webgpu

import narrowcast
from narrowcast.devices import Device
from narrowcast.formats.onnx.runner.providers import fallbacks, open_session
from narrowcast.planning.rules import devices

BFLOAT = TensorProto.BFLOAT16
CONTRIB = {"domains": ["com.microsoft"]}
PICTURES = "float[1,8,6,6] y", "float[1,8,6,6] x"


def operand_types(model, op):
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info)}
    types |= stored(model)
    return [types.get(name) for name in next(n for n in graph.node if n.op_type == op).input]


def between_convolutions(body, opset=17, **settings):
    text = f"a = Conv(x, W) {body} y = Conv(b, W)"
    return dense(text, *PICTURES, opset=opset, W=normal(8, 8, 1, 1, scale=0.3), **settings)


def recurrent(op):
    gates = {"LSTM": 4, "GRU": 3}[op]
    body = f"h = MatMul(x, W) y = {op} <hidden_size = 8> (h, I, R)"
    weights = {"I": normal(1, 8 * gates, 32, scale=0.2), "R": normal(1, 8 * gates, 8, scale=0.2)}
    return dense(body, "float[5,1,2,8] y", "float[5,2,32] x", **weights)


@pytest.mark.parametrize(
    ("op", "body"),
    [
        ("LeakyRelu", "b = LeakyRelu(a)"),
        ("ConvTranspose", "b = ConvTranspose(a, W)"),
        ("BatchNormalization", "b = BatchNormalization(a, s, s, s, s)"),
        ("Resize", 'b = Resize(a, "", ones)'),
        ("MaxPool", "b = MaxPool <kernel_shape = [1, 1]> (a)"),  # on the CPU at this opset
        ("Mish", "b = Mish(a)"),  # replaced by its definition
    ],
)
def test_bfloat16_goes_only_where_cuda_has_a_kernel(op, body):
    model = between_convolutions(body, 22, s=np.ones(8, "f4"), ones=np.ones(4, "f4"))
    report = converted(model, to="bfloat16", force="*")
    assert operand_types(report.model, "Conv")[0] == BFLOAT
    assert operand_types(report.model, op)[0] == SINGLE
    reason = next(d.reason for d in report.decisions if d.op == op)
    assert reason == "onnxruntime cannot run the operator in bfloat16 on cuda"


def test_the_opset_stays_where_cuda_would_lose_a_kernel():
    model = between_convolutions("b = MaxPool <kernel_shape = [1, 1]> (a)")
    report = converted(model, to="bfloat16")
    assert report.model.opset_import[0].version == 17
    assert "no MaxPool there for cuda" in report.notes[0]


@pytest.mark.parametrize("op", ["LSTM", "GRU"])
def test_recurrent_layers_stay_wide_for_webgpu_alone(op):
    assert operand_types(converted(recurrent(op)).model, op)[0] == HALF
    result = converted(recurrent(op), device="webgpu").model
    assert (operand_types(result, op)[0], operand_types(result, "MatMul")[0]) == (SINGLE, HALF)
    assert not fallbacks(open_session(result.SerializeToString(), ort.SessionOptions(), webgpu()))


def test_a_plan_replays_on_any_device(tmp_path):
    result = converted(recurrent("LSTM"), report=tmp_path / "plan.json").model
    plan = json.loads((tmp_path / "plan.json").read_text())
    for device in ("webgpu", "cpu"):
        plan["settings"]["device"] = device
        (tmp_path / "plan.json").write_text(json.dumps(plan))
        assert converted(recurrent("LSTM"), plan=tmp_path / "plan.json").model == result


def test_a_plan_keeps_the_opset_that_it_was_made_for(monkeypatch, tmp_path):
    model = between_convolutions("b = MaxPool <kernel_shape = [1, 1]> (a)")
    results = {"today.json": converted(model, to="bfloat16", report=tmp_path / "today.json")}
    with monkeypatch.context() as patch:  # as a release without device tables planned it
        patch.setattr(Device, "has_kernel", lambda *_: True)
        patch.setattr(devices, "_unsafe_changes", lambda *_: [])
        results["old.json"] = converted(model, to="bfloat16", report=tmp_path / "old.json")
    assert [report.model.opset_import[0].version for report in results.values()] == [17, 22]
    for name, report in results.items():
        assert converted(model, plan=tmp_path / name).model == report.model


@pytest.mark.parametrize(("device", "expected"), [("cuda", SINGLE), ("webgpu", HALF)])
def test_group_norm_keeps_float32_gamma_and_beta_for_cuda(device, expected):
    body = "b = com.microsoft.GroupNorm <groups = 2, activation = 0> (a, gamma, beta)"
    model = between_convolutions(body, gamma=normal(8), beta=normal(8), **CONTRIB)
    result = narrowcast.convert(model, verify=False, device=device, force="*").model
    assert operand_types(result, "GroupNorm") == [HALF, expected, expected]


def test_the_cpu_gets_float16_storage():
    model, feeds = dense("h = MatMul(x, W) y = Relu(h)"), {"x": normal(4, 32)}
    report = converted(model, feeds, device="cpu")
    assert report.model == converted(model, weights_only=True).model
    assert "no faster" in kept(report)["h"]


def test_the_cpu_still_gets_other_targets():
    model = dense("s = Add(ids, I) y = Gather(W, s)", inputs="int64[N] ids", I=np.array([1]))
    assert "s" not in kept(converted(model, to="int32", device="cpu"))


@pytest.mark.parametrize(
    "body", ["b = RandomUniformLike(a)", 'b = ScatterElements <reduction = "add"> (a, zeros, a)']
)
def test_every_result_loads_on_the_cpu(body):
    model = between_convolutions(body, zeros=np.zeros((1, 8, 6, 6), np.int64))
    report = converted(model, force="*")
    assert "fails on cpu" in kept(report)["b"]
    run(report.model, {"x": normal(1, 8, 6, 6)})


@pytest.mark.parametrize("device", ["cuda", "webgpu"])
@pytest.mark.parametrize(
    ("op", "body"),
    [
        ("ThresholdedRelu", "b = ThresholdedRelu(a)"),
        ("Resize", 'b = Resize <mode = "cubic"> (a, "", ones)'),
        ("Asinh", "b = Asinh(a)"),
    ],
)
def test_a_faulty_webgpu_kernel_is_avoided(device, op, body):
    model = between_convolutions(body, ones=np.ones(4, "f4"))
    feeds, result = {"x": normal(1, 8, 6, 6, scale=500)}, converted(model, device=device).model
    assert operand_types(result, op)[0] == SINGLE
    session = open_session(result.SerializeToString(), ort.SessionOptions(), webgpu())
    assert np.isfinite(session.run(None, feeds)).all()


@pytest.mark.parametrize(("length", "expected"), [(512, HALF), (1500, SINGLE), ("N", SINGLE)])
def test_a_transposed_convolution_converts_only_where_its_positions_fit(length, expected):
    body = "a = Conv(x, W) b = ConvTranspose <strides = [4]> (a, U) y = Conv(b, W)"
    weights = {"W": normal(8, 8, 1, scale=0.3), "U": normal(8, 8, 4, scale=0.3)}
    model = dense(body, "float[1,8,M] y", f"float[1,8,{length}] x", **weights)
    assert ("2,048" in " ".join(converted(model).notes)) is (expected == SINGLE)
    result = converted(model, device="webgpu").model
    assert (operand_types(result, "ConvTranspose")[0], stored(result)["U"]) == (expected, HALF)
    feeds = {"x": normal(1, 8, 20000 if length == "N" else length)}
    session = open_session(result.SerializeToString(), ort.SessionOptions(), webgpu())
    assert error(session.run(None, feeds), run(model, feeds)) < 3e-3


def test_attention_converts_with_its_mask():
    ends = "float[1,2,4,8] q, float[1,2,4,8] k, float[4,4] mask"
    text = f"g ({ends}) => (float[1,2,4,8] y) {{ m = Tanh(mask) y = Attention(q, k, k, m) }}"
    feeds = {"q": normal(1, 2, 4, 8), "k": normal(1, 2, 4, 8, seed=1), "mask": normal(4, 4)}
    report = converted(build(text, opset=23), feeds, runners=[run], force="y_node")
    assert operand_types(report.model, "Attention") == [HALF] * 4
    plain = converted(build(text.replace(", m)", ")"), opset=23), feeds, runners=[run])
    assert operand_types(plain.model, "Attention") == [HALF] * 3


@pytest.mark.parametrize("zero_points", [np.full(32, 0x88, np.uint8), np.full(32, 8, "f4")])
def test_block_quantized_weights_get_float16_scales(zero_points):
    body = """e = com.microsoft.GatherBlockQuantized <bits = 4, block_size = 32> (E, ids, table)
        y = com.microsoft.MatMulNBits <K = 32, N = 32, bits = 4, block_size = 32> (e, B, s, z)"""
    codes = np.random.default_rng(0).integers(0, 256, (32, 1, 16), np.uint8)
    scales = abs(normal(32, scale=0.05))
    arrays = {"E": codes[:, 0], "table": scales[:, None], "B": codes, "s": scales, "z": zero_points}
    model = dense(body, inputs="int64[N] ids", **arrays, **CONTRIB)
    report = converted(model, {"ids": np.arange(8)}, runners=[run], verify=True)
    assert report.verified and SINGLE not in stored(report.model).values()
    assert not [d for d in report.decisions if d.kind == "node" and not d.converted]


def test_a_kernel_whose_error_is_not_known_stays_wide_on_its_device():
    model = between_convolutions("p = ReduceProd <axes = [1]> (a) b = Add(a, p)")
    assert "is not known" in kept(converted(model, device="webgpu", force="*"))["p"]


def test_a_result_for_webgpu_says_what_it_needs():
    model = dense("h = MatMul(x, W) y = MatMul(h, W)")
    assert "shader-f16" in " ".join(converted(model, device="webgpu").notes)
    assert not converted(model, device="webgpu", weights_only=True).notes
