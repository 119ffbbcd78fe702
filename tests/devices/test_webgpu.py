"""Every operator in WebGPU's table, on the real provider, along axes past 2,048 and 65,504.

A float16 kernel must err no more than its emulation says, unless the planner avoids it.
"""

import numpy as np
import pytest
from onnx import defs
from support.kernels import CONTRIB, RANDOM, Case, error, full, normal, uniform
from support.webgpu import webgpu

from narrowcast.devices import WEBGPU, kernel_table
from narrowcast.devices.effects import AVOIDED

LENGTHS = (5000, 70000)
OPSET = 21
FUNCTION_ERROR = 1e-3  # a few roundings, which the driver's own exp or sin may add
NARROW = {
    name.rpartition(".")[2]
    for name, kernels in kernel_table._lines("webgpu").items()
    if "fp16" in kernels
}
# They move whole buffers, or no elements at all.
UNCOMPUTED = {"Cast", "Flatten", "Identity", "If", "Reshape", "Shape", "Squeeze", "Unsqueeze"}
UNCOMPUTED |= {"MemcpyFromHost", "MemcpyToHost"}
POSITIVE = {"Acos", "Asin", "Log", "Pow", "ReduceLogSum", "Sqrt", "Tan"}


def ints(*values):
    return np.array(values, np.int64)


def codes(*shape):
    return RANDOM.integers(0, 256, shape, np.uint8)


def attention(n):
    return [normal(1, 2, 16), normal(1, n, 16), normal(1, n, 16, mean=1)]


def norm(n):
    return [normal(1, 2, n), uniform(n)]


def skip_norm(n):
    return [normal(1, 2, n), *norm(n)], CONTRIB


def group_norm(n):
    inputs = [normal(1, 1, n, 8), *(uniform(8).astype(np.float32) for _ in range(2))]
    return inputs, {"groups": 2, "activation": 1, **CONTRIB}


def rotary(n):
    return normal(1, 2, n, 8), uniform(n, 4), uniform(n, 4), np.arange(n)[None]


# The operands and attributes of each operator that is not simply elementwise, for a length n
OPERANDS = {
    "ArgMax": lambda n: ([(np.arange(n) == n - 3).astype(np.float16)], {}),
    "ArgMin": lambda n: ([(np.arange(n) != n - 3).astype(np.float16)], {}),
    "Attention": lambda n: (
        [normal(1, n // 30, 8), normal(8, 24, scale=0.3), normal(24)],
        {"num_heads": 1, **CONTRIB},
    ),
    "AveragePool": lambda n: ([uniform(1, 4, n + 3)], {"kernel_shape": [n]}),
    "BatchNormalization": lambda n: ([normal(1, 4, n), *(1 + uniform(4) for _ in range(4))], {}),
    "BiasAdd": lambda n: ([normal(1, n // 99, 320), normal(320), normal(1, n // 99, 320)], CONTRIB),
    "BiasGelu": lambda n: ([normal(2, n), normal(n)], CONTRIB),
    "Concat": lambda n: ([normal(n), normal(n)], {"axis": 0}),
    "Conv": lambda n: ([normal(1, 4, n), normal(4, 4, 3)], {"strides": [2]}),
    "CumSum": lambda n: ([uniform(min(n, 9000)), np.array(0)], {}),  # it takes quadratic time
    "DFT": lambda n: ([normal(1, 1 << min(n.bit_length() - 1, 12), 1)], {}),
    "DepthToSpace": lambda n: ([normal(1, 4, 1, n)], {"blocksize": 2}),
    "DequantizeLinear": lambda n: ([codes(n), uniform(n)], {"axis": 0}),
    "Div": lambda n: ([normal(n), 1 + uniform(n)], {}),
    "Einsum": lambda n: ([normal(8, n // 2), normal(n // 2, 8)], {"equation": "ij,jk"}),
    "Expand": lambda n: ([normal(1, n), ints(2, 1)], {}),
    "FastGelu": lambda n: ([normal(n, scale=3)], CONTRIB),
    "FusedConv": lambda n: (
        [normal(1, 4, 1, n), normal(4, 4, 1, 3)], {"activation": "Relu", **CONTRIB}
    ),
    "Gather": lambda n: ([normal(n), RANDOM.permutation(n)], {}),
    "GatherBlockQuantized": lambda n: (
        [codes(n, 16), RANDOM.permutation(n), uniform(n, 1)],
        {"bits": 4, "block_size": 32, **CONTRIB},
    ),
    "GatherElements": lambda n: ([normal(n), RANDOM.permutation(n)], {}),
    "GatherND": lambda n: ([normal(n), RANDOM.permutation(n)[:, None]], {}),
    "Gemm": lambda n: ([normal(8, n), normal(n, 8), normal(8)], {}),
    "GlobalAveragePool": lambda n: ([uniform(1, 8, n)], {}),
    "GlobalMaxPool": lambda n: ([normal(1, 8, n)], {}),
    "GridSample": lambda n: ([normal(1, 1, 2, n), 2 * uniform(1, 9, 99, 2) - 1], {}, 16),
    "GroupNorm": group_norm,
    "GroupQueryAttention": lambda n: (
        [normal(1, 1, 16), normal(1, 1, 16), normal(1, 1, 16), normal(1, 1, n, 16),
         normal(1, 1, n, 16, mean=1), np.int32([n]), np.int32([n + 1])],
        {"num_heads": 1, "kv_num_heads": 1, **CONTRIB}, OPSET, ("y", "keys", "values"),
    ),
    "InstanceNormalization": lambda n: ([normal(2, 4, n, scale=400), uniform(4), normal(4)], {}),
    "LayerNormalization": lambda n: (norm(n), {}),
    "MatMul": lambda n: ([normal(8, n), normal(n, 8)], {}),
    "MatMulNBits": lambda n: (
        [normal(8, n // 32 * 32), codes(8, n // 32, 16), normal(n // 32 * 8) / 8],
        {"K": n // 32 * 32, "N": 8, "bits": 4, "block_size": 32, **CONTRIB},
    ),
    "MaxPool": lambda n: ([normal(1, 2, n)], {"kernel_shape": [3]}),
    "MultiHeadAttention": lambda n: (attention(n), {"num_heads": 1, **CONTRIB}),
    "Pad": lambda n: ([normal(n), ints(3, 3)], {"mode": "reflect"}),
    "QuickGelu": lambda n: ([normal(n, scale=3)], CONTRIB),
    "RMSNormalization": lambda n: (norm(n), {}, 23),
    "Reciprocal": lambda n: ([1 + uniform(n)], {}),
    "Resize": lambda n: ([normal(1, 1, 2, n), None, np.float32([1, 1, 1, 2])], {"mode": "linear"}),
    "RotaryEmbedding": lambda n: (list(rotary(n)), {}, 23),
    "ScatterElements": lambda n: ([normal(n), RANDOM.permutation(n), normal(n)], {}),
    "ScatterND": lambda n: ([normal(n), RANDOM.permutation(n)[:, None], normal(n)], {}),
    "SimplifiedLayerNormalization": lambda n: (norm(n), {}),
    "SkipGroupNorm": lambda n: ([*group_norm(n)[0], normal(1, 1, n, 8)], group_norm(n)[1]),
    "SkipLayerNormalization": skip_norm,
    "SkipSimplifiedLayerNormalization": skip_norm,
    "Slice": lambda n: ([normal(n), ints(3), ints(n - 1)], {}),
    "Softmax": lambda n: ([normal(8, n)], {}),
    "Split": lambda n: ([normal(2 * n), ints(n, n)], {}, OPSET, ("y", "z")),
    "Tile": lambda n: ([normal(n), ints(2)], {}),
    "TopK": lambda n: ([normal(n), ints(9)], {}, OPSET, ("y", "z")),
    "Transpose": lambda n: ([normal(2, n)], {}),
    "Trilu": lambda n: ([normal(2, n), np.array(n - 9)], {}),
    "Where": lambda n: ([normal(n) > 0, normal(n), normal(n)], {}),
}  # fmt: skip
AVOIDED_OPERATORS = {
    op for row in WEBGPU.rows if row.effect in AVOIDED for op in row.operators.split()
}
NOT_ON_CPU = {"BiasAdd", "GroupNorm", "SkipGroupNorm"}


@pytest.fixture(autouse=True)
def same_operands_in_any_order():
    RANDOM.bit_generator.state = np.random.default_rng(0).bit_generator.state


def case_of(op, n):
    if op in OPERANDS:
        inputs, attributes, *rest = OPERANDS[op](n)
        return Case(op, inputs, attributes, *(rest or [OPSET]))
    shape = (8, n)
    x = uniform(*shape) / 2 + np.float16(0.1) if op in POSITIVE else normal(*shape, scale=2)
    if op.startswith("Reduce"):
        return Case(op, [x, ints(1)], opset=OPSET)
    count = 2 if op in ("Max", "Min") else defs.get_schema(op, OPSET).min_input
    return Case(op, [x, normal(n)][:count], opset=OPSET)


@pytest.mark.parametrize("n", LENGTHS)
@pytest.mark.parametrize("op", sorted(NARROW - UNCOMPUTED - AVOIDED_OPERATORS))
def test_a_kernel_errs_as_its_row_says(op, n):
    case, provider = case_of(op, n), webgpu()
    exact = case.on(provider, np.float32) if op in NOT_ON_CPU else case.exact()
    emulated = error(case.emulated(WEBGPU), exact) if case.effects(WEBGPU) else 0
    assert error(case.on(provider, np.float16), exact) <= max(2 * emulated, FUNCTION_ERROR)


@pytest.mark.parametrize(
    "case",
    [
        Case("LayerNormalization", [full(0, 2, 64), uniform(64), normal(64)], {"epsilon": 1e-12}),
        Case(
            "InstanceNormalization", [full(0, 1, 4, 64), uniform(4), normal(4)], {"epsilon": 1e-12}
        ),
        Case("LayerNormalization", [normal(2, 64, scale=9000), uniform(64), normal(64)]),
        Case("LpNormalization", [normal(2, 64, scale=9000)]),
    ],
    ids=lambda case: case.op,
)
def test_a_norm_without_variance_or_with_much_of_it(case):
    real = error(case.on(webgpu(), np.float16), exact := case.exact())
    assert real <= max(2 * error(case.emulated(WEBGPU), exact), FUNCTION_ERROR)
