"""The emulation of float16 sums, against a sum in NumPy and against the real provider."""

from dataclasses import dataclass, field
from itertools import count

import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper
from support.webgpu import webgpu

from narrowcast.devices import CPU, DEVICES, WEBGPU
from narrowcast.formats.onnx.runner.accumulation import EMULATIONS, narrow_sum
from narrowcast.formats.onnx.runner.providers import fallbacks, open_session

RANDOM = np.random.default_rng(0)
CONTRIB = {"domain": "com.microsoft"}


def normal(*shape, mean=0, scale=1):
    return (RANDOM.standard_normal(shape) * scale + mean).astype(np.float16)


def uniform(*shape):
    return RANDOM.random(shape).astype(np.float16)


def full(value, *shape):
    return np.full(shape, value, np.float16)


def probabilities(*shape):
    weights = np.exp(normal(*shape, scale=2).astype(float))
    return (weights / weights.sum(-1, keepdims=True)).astype(np.float16)


def up_and_down(rows, length):
    return np.concatenate([full(200, rows, length // 2), full(-200, rows, length // 2)], 1)


@dataclass
class Case:
    op: str
    inputs: list
    attributes: dict = field(default_factory=dict)
    opset: int = 17
    outputs: tuple = ("y",)

    def run(self, dtype=np.float32, provider=CPU.provider, emulated=False, shapes=True):
        names = ["" if array is None else f"x{i}" for i, array in enumerate(self.inputs)]
        nodes = [helper.make_node(self.op, names, self.outputs, **self.attributes)]
        feeds = {
            name: array.astype(dtype) if array.dtype.kind == "f" else array
            for name, array in zip(names, self.inputs, strict=True)
            if name
        }
        if emulated:
            known = [feeds[name].shape if name and shapes else None for name in names]
            fresh = map("t{}".format, count()).__next__
            nodes = narrow_sum(nodes[0], known, self.opset, fresh, {}) or nodes
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in self.outputs]
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph(nodes, "case", declared, results)
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        options = ort.SessionOptions()
        if provider == CPU.provider:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = open_session(model.SerializeToString(), options, provider)
        assert not fallbacks(session)
        result = session.run(None, feeds)[0]
        with np.errstate(over="ignore"):
            return result.astype(np.float16) if emulated else result


def error(got, expected):
    assert got.shape == expected.shape
    distance = np.linalg.norm(got.astype(float) - expected) / (np.linalg.norm(expected) or 1)
    return distance if np.isfinite(distance) else np.inf


def one_by_one(a, b):
    total = np.zeros((len(a), b.shape[1]), np.float16)
    for column, row in zip(a.T, b, strict=True):
        total += column[:, None] * row
    return total


ROWS = normal(16, 1024)
PRODUCTS = {
    "short": (normal(32, 24), normal(24, 32)),
    "random": (normal(32, 3072), normal(3072, 32)),
    "sparse": (np.maximum(normal(32, 2048, mean=-1.5), 0), normal(2048, 32)),
    "positive": (uniform(16, 3000), uniform(3000, 16)),
    "constant": (full(0.1, 4, 1024), full(0.7, 1024, 4)),
    "squares": (ROWS, ROWS.T),
    "attention": (probabilities(32, 1500), normal(1500, 32, mean=1)),
}
AXIS = np.array([1])
LENGTHS = [np.array([255], np.int32), np.array([256], np.int32)]
ZEROS, ONES = full(0, 1, 2, 64), full(1, 64)
TINY, TINIER = {"epsilon": 1e-8}, {"epsilon": 1e-12}
CASES = {
    **{f"MatMul-{name}": Case("MatMul", list(pair)) for name, pair in PRODUCTS.items()},
    "MatMul-vector": Case("MatMul", [normal(64, 1000), normal(1000)]),
    "MatMul-overflow": Case("MatMul", [up_and_down(4, 1024), full(1, 1024, 8)]),
    "Gemm": Case("Gemm", [normal(32, 999), normal(32, 999), normal(32)], {"transB": 1}),
    "Gemm-scaled": Case(
        "Gemm", [normal(999, 32), normal(999, 32), normal(32)], {"transA": 1, "alpha": 0.5}
    ),
    "Einsum": Case("Einsum", [normal(32, 2000), normal(2000, 32)], {"equation": "ij,jk"}),
    "Einsum-sum": Case("Einsum", [uniform(2, 32, 40, 30)], {"equation": "...jk->..."}),
    "Conv": Case("Conv", [normal(1, 128, 6, 6), normal(32, 128, 3, 3), normal(32)]),
    "Conv-ones": Case("Conv", [full(1, 1, 512, 4, 4), full(1, 4, 512, 3, 3)]),
    "Conv-groups": Case("Conv", [normal(1, 8, 24, 24), normal(8, 1, 15, 15)], {"group": 8}),
    "FusedConv": Case(
        "FusedConv",
        [normal(1, 128, 6, 6), normal(32, 128, 3, 3), normal(32)],
        {"activation": "Relu", **CONTRIB},
    ),
    "ConvTranspose": Case(
        "ConvTranspose",
        [normal(1, 256, 6, 6), normal(256, 8, 4, 4), normal(16)],
        {"strides": [2, 2], "group": 2},
    ),
    "MatMulNBits": Case(
        "MatMulNBits",
        [normal(32, 2048), RANDOM.integers(0, 256, (32, 64, 16), np.uint8), normal(2048) / 8],
        {"K": 2048, "N": 32, "bits": 4, "block_size": 32, **CONTRIB},
    ),
    "Softmax": Case("Softmax", [normal(64, 1500)]),
    "Softmax-overflow": Case("Softmax", [full(0, 1, 70000)]),
    "Softmax-flattening": Case("Softmax", [normal(64, 30, 20)], opset=11),
    "CumSum": Case("CumSum", [uniform(16, 1000), np.array(1)]),
    "CumSum-overflow": Case("CumSum", [up_and_down(1, 1024), np.array(1)]),
    "ReduceSum": Case("ReduceSum", [normal(64, 4096), AXIS]),
    "ReduceSum-overflow": Case("ReduceSum", [np.tile(up_and_down(1, 2), 512), AXIS]),
    "ReduceMean-overflow": Case("ReduceMean", [full(100, 2, 4096), AXIS], opset=18),
    "ReduceMean-outlier": Case(
        "ReduceMean", [(normal(256, 384) + np.eye(1, 384, dtype="f2") * 60) ** 2], {"axes": [1]}
    ),
    "ReduceMean-constant": Case("ReduceMean", [full(0.3, 2, 4000)], {"axes": [1]}),
    **{
        op: Case(op, [normal(64, 4096, mean=1)], {"axes": [1], "keepdims": 0})
        for op in sorted(WEBGPU.narrow_sums)
        if op.startswith("Reduce") and op != "ReduceSum"
    },
    "GlobalAveragePool": Case("GlobalAveragePool", [uniform(1, 256, 7, 7)]),
    "GlobalAveragePool-overflow": Case("GlobalAveragePool", [full(100, 1, 8, 28, 28)]),
    "AveragePool": Case("AveragePool", [uniform(1, 64, 30, 30)], {"kernel_shape": [14, 14]}),
    **{op: Case(op, [normal(4096, scale=0.05)]) for op in ("Erf", "Tanh", "Elu", "Sinh")},
    "Erf-wide": Case("Erf", [normal(4096)]),
    "Softplus": Case("Softplus", [normal(4096, mean=-4)]),
    "Gelu": Case("Gelu", [normal(4096, mean=-2.5, scale=0.7)], opset=20),
    "Gelu-small": Case("Gelu", [normal(4096, scale=0.05)], opset=20),
    "BiasGelu": Case("BiasGelu", [normal(64, 64, scale=0.5), normal(64, mean=-3) * 0.8], CONTRIB),
    **{
        op: Case(op, [normal(4096, mean=-2.5, scale=0.7)], CONTRIB)
        for op in ("FastGelu", "QuickGelu")
    },
    "BatchNormalization-overflow": Case(
        "BatchNormalization", [normal(1, 4, 8) / 8, *[full(1, 4)] * 2, *[full(0, 4)] * 2], TINY
    ),
    "RMSNormalization-overflow": Case("RMSNormalization", [ZEROS, ONES], TINIER, opset=23),
    "SimplifiedLayerNormalization-overflow": Case(
        "SimplifiedLayerNormalization", [ZEROS, ONES], TINIER
    ),
    **{
        f"{op}-overflow": Case(op, [ZEROS, ZEROS, ONES], CONTRIB)
        for op in ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
    },
    "Attention": Case(
        "Attention",
        [normal(1, 64, 512), normal(512, 384, scale=0.05), normal(384)],
        {"num_heads": 2, **CONTRIB},
    ),
    "MultiHeadAttention": Case(
        "MultiHeadAttention",
        [normal(1, 64, 128), normal(1, 1024, 128), normal(1, 1024, 128, mean=1)],
        {"num_heads": 2, **CONTRIB},
    ),
    "GroupQueryAttention": Case(
        "GroupQueryAttention",
        [normal(1, 256, 128), normal(1, 256, 64), normal(1, 256, 64, mean=1), None, None, *LENGTHS],
        {"num_heads": 2, "kv_num_heads": 1, **CONTRIB},
        outputs=("y", "keys", "values"),
    ),
}
STAGNATING = {"Conv-ones", "MatMul-constant", "MatMul-positive"}
OVERFLOWS = [name for name in CASES if name.endswith("overflow")]


def test_each_accumulating_operator_has_an_emulation_and_a_case():
    listed = set().union(*(device.narrow_sums for device in DEVICES.values()))
    assert listed == set(EMULATIONS) == {case.op for case in CASES.values()}


@pytest.mark.parametrize("name", CASES)
def test_real_provider_errs_at_most_twice_as_much(name):
    case, provider = CASES[name], webgpu()
    # The provider's own float32 result is the reference, so a driver's faults do not count.
    real = error(case.run(np.float16, provider), case.run(np.float32, provider))
    emulated = error(case.run(emulated=True), case.run())
    assert real / 2 <= emulated <= real * 4


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("shapes", [True, False])
def test_products_err_like_a_sum_in_float16(name, shapes):
    case = CASES[f"MatMul-{name}"]
    real, exact = one_by_one(*case.inputs), case.run()
    ratio = error(case.run(emulated=True, shapes=shapes), exact) / error(real, exact)
    assert 0.75 <= ratio <= (2.5 if shapes else 5)


@pytest.mark.parametrize("length", [1024, 4096, 10000])
def test_a_sum_of_ones_stops_at_2048(length):
    result = Case("MatMul", [full(1, 2, length), full(1, length, 4)]).run(emulated=True)
    np.testing.assert_allclose(result, min(length, 2048), rtol=0.03)


@pytest.mark.parametrize("name", OVERFLOWS)
def test_partial_sums_overflow(name):
    exact = CASES[name].run()
    assert abs(exact.flat[-1]) < 65504
    assert error(CASES[name].run(emulated=True), exact) >= 1


@pytest.mark.parametrize("name", sorted(CASES.keys() - OVERFLOWS - STAGNATING))
@pytest.mark.parametrize("shapes", [True, False])
def test_emulation_adds_only_a_small_error(name, shapes):
    assert error(CASES[name].run(emulated=True, shapes=shapes), CASES[name].run()) < 0.03


@pytest.mark.parametrize("opset", [7, 9, 10, 11, 13, 21])
@pytest.mark.parametrize("shapes", [True, False])
@pytest.mark.parametrize("name", ["MatMul-random", "Gemm", "Conv", "Softmax", "GlobalAveragePool"])
def test_every_opset(name, opset, shapes):
    case = CASES[name]
    case = Case(case.op, case.inputs, case.attributes, opset)
    assert 4e-4 < error(case.run(emulated=True, shapes=shapes), case.run()) < 0.03


@pytest.mark.parametrize(
    "case",
    [
        Case("MatMul", [normal(0, 600), normal(600, 4)]),
        Case("MatMul", [normal(4, 0), normal(0, 4)]),
        Case("MatMul", [full(0, 4, 600), full(0, 600, 4)]),
        Case("MatMul", [normal(600), normal(600)]),
        Case("MatMul", [normal(3, 1), normal(2, 1, 4)]),
        Case("ReduceSum", [normal(4, 0), AXIS]),
        Case("ReduceSum", [np.array([[1, -np.inf], [1, 2]], np.float16), AXIS]),
        Case("ReduceLogSumExp", [np.array([[1, -np.inf]], np.float16)]),
        Case("Softmax", [np.array([[1, -np.inf, 2]], np.float16)]),
        Case("Softmax", [normal(0, 3)]),
    ],
    ids=lambda case: f"{case.op}{case.inputs[0].shape}",
)
@pytest.mark.parametrize("shapes", [True, False])
def test_empty_zero_and_infinite_operands(case, shapes):
    got, exact = case.run(emulated=True, shapes=shapes), case.run()
    assert got.shape == exact.shape
    np.testing.assert_allclose(got, exact, rtol=0.02, atol=0.2)
