"""The emulation of float16 kernels, against NumPy and against the real WebGPU provider."""

import numpy as np
import pytest
from support.kernels import CONTRIB, RANDOM, Case, error, full, normal, uniform
from support.webgpu import webgpu

from narrowcast.devices import CUDA, DEVICES, WEBGPU
from narrowcast.devices.effects import AVOIDED, Effect
from narrowcast.formats.onnx.runner.accumulation import EMULATIONS, SUMS


def probabilities(*shape):
    weights = np.exp(normal(*shape, scale=2).astype(float))
    return (weights / weights.sum(-1, keepdims=True)).astype(np.float16)


def up_and_down(rows, length):
    return np.concatenate([full(200, rows, length // 2), full(-200, rows, length // 2)], 1)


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
        for op in sorted(SUMS)
        if op.startswith("Reduce") and op != "ReduceSum"
    },
    "GlobalAveragePool": Case("GlobalAveragePool", [uniform(1, 256, 7, 7)]),
    "GlobalAveragePool-overflow": Case("GlobalAveragePool", [full(100, 1, 8, 28, 28)]),
    "AveragePool": Case("AveragePool", [uniform(1, 64, 30, 30)], {"kernel_shape": [14, 14]}),
    **{op: Case(op, [normal(4096, scale=0.05)]) for op in ("Erf", "Tanh", "Elu", "Sinh")},
    **{f"{op}-wide": Case(op, [normal(4096, scale=2)]) for op in ("Exp", "Sinh", "Cosh")},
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
    "InstanceNormalization-overflow": Case(
        "InstanceNormalization", [ZEROS, *[ONES[:2]] * 2], TINIER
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


def operators(rows):
    names = (name for row in rows for name in row.operators.split())
    return {name.rpartition("+")[2].partition(":")[0] for name in names}


def test_each_row_has_an_emulation_and_a_case():
    rows = [row for device in DEVICES.values() for row in device.rows if row.effect not in AVOIDED]
    assert {row.effect for row in rows} == set(EMULATIONS)
    assert operators(row for row in rows if row.effect is Effect.SUM) == set(SUMS)
    emulated = operators(row for row in WEBGPU.rows if row.effect not in AVOIDED)
    assert emulated == {case.op for case in CASES.values()}


@pytest.mark.parametrize("name", CASES)
def test_real_provider_errs_at_most_twice_as_much(name):
    case, provider = CASES[name], webgpu()
    # The provider's own float32 result is the reference, so a driver's faults do not count.
    real = error(case.on(provider, np.float16), case.on(provider, np.float32))
    emulated = error(case.emulated(WEBGPU), case.exact())
    assert real / 2 <= emulated <= real * 4


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("shapes", [True, False])
def test_products_err_like_a_sum_in_float16(name, shapes):
    case = CASES[f"MatMul-{name}"]
    real, exact = one_by_one(*case.inputs), case.exact()
    ratio = error(case.emulated(WEBGPU, shapes), exact) / error(real, exact)
    assert 0.75 <= ratio <= (2.5 if shapes else 5)


@pytest.mark.parametrize("length", [1024, 4096, 10000])
def test_a_sum_of_ones_stops_at_2048(length):
    result = Case("MatMul", [full(1, 2, length), full(1, length, 4)]).emulated(WEBGPU)
    np.testing.assert_allclose(result, min(length, 2048), rtol=0.03)


@pytest.mark.parametrize("name", OVERFLOWS)
def test_partial_sums_overflow(name):
    exact = CASES[name].exact()
    assert abs(exact.flat[-1]) < 65504
    assert error(CASES[name].emulated(WEBGPU), exact) >= 1


@pytest.mark.parametrize("name", sorted(CASES.keys() - OVERFLOWS - STAGNATING))
@pytest.mark.parametrize("shapes", [True, False])
def test_emulation_adds_only_a_small_error(name, shapes):
    assert error(CASES[name].emulated(WEBGPU, shapes), CASES[name].exact()) < 0.03


@pytest.mark.parametrize("opset", [7, 9, 10, 11, 13, 21])
@pytest.mark.parametrize("shapes", [True, False])
@pytest.mark.parametrize("name", ["MatMul-random", "Gemm", "Conv", "Softmax", "GlobalAveragePool"])
def test_every_opset(name, opset, shapes):
    case = CASES[name]
    case = Case(case.op, case.inputs, case.attributes, opset)
    assert 4e-4 < error(case.emulated(WEBGPU, shapes), case.exact()) < 0.03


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
    got, exact = case.emulated(WEBGPU, shapes), case.exact()
    assert got.shape == exact.shape
    np.testing.assert_allclose(got, exact, rtol=0.02, atol=0.2)


def instance_norm(x, gain, bias):
    """In float16 from the variance on, as CUDA's kernel is for a batch."""
    wide = x.astype(np.float32)
    variance = wide.var(-1, keepdims=True).astype(np.float16)
    return (x - wide.mean(-1, keepdims=True).astype(np.float16)) / np.sqrt(variance + 1e-5)


def skip_norm(x, skip, gain):
    rows = (x + skip).astype(np.float32)
    mean, square = (y.mean(-1, keepdims=True).astype(np.float16) for y in (rows, rows**2))
    return (x + skip - mean) / np.sqrt(square - mean * mean)


def skip_case(x):
    return Case("SkipLayerNormalization", [x, 0 * x, ONES], CONTRIB)


CHANNELS = [full(1, 8), full(0, 8)]
ON_CUDA = {
    "variance": (Case("InstanceNormalization", [normal(2, 8, 99), *CHANNELS]), instance_norm),
    "variance overflows": (
        Case("InstanceNormalization", [normal(2, 8, 99, scale=400), *CHANNELS]),
        instance_norm,
    ),
    "mean square overflows": (skip_case(normal(1, 50, 64, scale=400)), skip_norm),
    "mean square cancels": (skip_case(normal(1, 200, 64, mean=12)), skip_norm),
    "total overflows": (
        Case("ReduceMean", [full(100, 2, 4096)], {"axes": [1]}),
        lambda x: x.sum(1, np.float32, keepdims=True).astype(np.float16) / 4096,
    ),
    "Selu": (
        Case("Selu", [-uniform(4096) / 16]),
        lambda x: np.float16(1.0507 * 1.6733) * (np.exp(x) - 1),
    ),
}


@pytest.mark.parametrize("name", ON_CUDA)
def test_cuda_errs_like_its_formula_in_numpy(name):
    case, formula = ON_CUDA[name]
    with np.errstate(over="ignore"):
        real = error(formula(*case.inputs), case.exact())
    assert real / 2 <= error(case.emulated(CUDA), case.exact()) <= real * 4


@pytest.mark.parametrize(
    "case",
    [
        Case("Resize", [normal(1, 2, 9, 9), None, np.float32([1, 1, 3, 3])], {"mode": "linear"}),
        Case("Gelu", [normal(4096, mean=-2.5, scale=0.7)], {"approximate": "tanh"}, opset=20),
        Case(
            "LSTM",
            [normal(5, 2, 512), normal(1, 256, 512, scale=0.04), normal(1, 256, 64, scale=0.1)],
            {"hidden_size": 64},
            outputs=("", "last"),
        ),
        CASES["MatMulNBits"],
    ],
    ids=lambda case: case.op,
)
def test_other_cuda_kernels_err_by_a_few_roundings(case):
    exact = case.exact()
    assert 1.5 < error(case.emulated(CUDA), exact) / error(exact.astype(np.float16), exact) < 100
