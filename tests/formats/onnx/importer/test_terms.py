import numpy as np
import pytest
from support.onnx_models import dense, normal
from support.rewrites import described, policy_of

ARRAYS = {"A": normal(5, 7), "K": normal(6, 3, 4), "one": np.array([1])}


@pytest.mark.parametrize(
    ("body", "x", "expected"),
    [
        ("MatMul(x, A)", "N,M", 5),
        ("MatMul(x, x)", "N,N", None),
        ("Gemm <transB = 1> (x, A)", "N,M", 7),
        ("Gemm <transA = 1> (x, A)", "5,9", 5),
        ("Conv(x, K)", "N,3,M", 12),
        ("ConvTranspose <strides = [2], group = 2> (x, K)", "N,6,M", 6),
        ("Softmax(x)", "N,9", 9),
        ("Softmax <axis = 0> (x)", "N,9", None),
        ("ReduceSum(x, one)", "N,9,4", 9),
        ("ReduceMean(x)", "2,9", 18),
        ("GlobalAveragePool(x)", "N,3,4,5", 20),
        ("Gather <axis = 1> (x, one)", "N,9", 9),
    ],
)
def test_terms(body, x, expected):
    model = dense(f"y = {body}", "float[] y", f"float[{x}] x", **ARRAYS)
    assert described(model, policy_of()).graph.nodes[-1].terms == expected
