import onnx
import pytest
from support.onnx_models import dense, normal, run
from support.rewrites import assert_same, ops, rewritten

import narrowcast
from narrowcast.errors import InputError
from narrowcast.results import Rewrite

SPLIT = (Rewrite("split", "y", 4),)


def product(body, x, y, opset=17, **weights):
    ends = (f"float[{shape}] {name}" for name, shape in (("y", y), ("x", x)))
    return dense(body, *ends, opset=opset, **({"W": normal(512, 8)} | weights))


MODELS = {
    "matrix": (("y = MatMul(x, W)", "N,512", "N,8"), (3, 512)),
    "no rows": (("y = MatMul(x, W)", "N,512", "N,8"), (0, 512)),
    "batch": (("y = MatMul(x, W)", "N,T,512", "N,T,8"), (2, 3, 512)),
    "old opset": (("y = MatMul(x, W)", "N,T,512", "N,T,8", 9), (2, 3, 512)),
    "bias": (("b = ReduceMax <axes = [0]> (W) y = Gemm(x, W, b)", "N,512", "N,8"), (3, 512)),
    "transposed": (("t = Transpose(W) y = Gemm <transB = 1> (x, t)", "N,512", "N,8"), (3, 512)),
    "activations": (
        ("t = Transpose <perm = [0, 1, 3, 2]> (x) y = MatMul(x, t)", "N,2,T,512", "N,2,T,T"),
        (2, 2, 3, 512),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_split_keeps_the_function_and_runs_in_float16(name):
    settings, shape = MODELS[name]
    model, feeds = product(*settings), {"x": normal(*shape)}
    after, _ = rewritten(model, replay=SPLIT, device="webgpu")
    assert ops(after).count("MatMul") == ops(after).count("ReduceSum") == 1
    assert_same(model, after, feeds)
    half = narrowcast.convert(after, verify=False, device="webgpu", force="*").model
    onnx.checker.check_model(half, full_check=True)
    assert run(half, feeds)[0].shape == run(model, feeds)[0].shape


@pytest.mark.parametrize(
    ("length", "columns", "parts"),
    [(1536, 384, 6), (384, 384, 3), (384, 1536, 2), (1024, 4, 16), (96, 96, None), (202, 8, None)],
)
def test_a_split_moves_no_more_than_float32_would(length, columns, parts):
    model = product("h = Neg(x) y = MatMul(h, W)", f"N,{length}", "N,M", W=normal(length, columns))
    made = rewritten(model, {"x": normal(4, length)}, device="webgpu")[1]
    assert not made.rewrites  # only the search asks for a split
    assert made.parts().get("y") == parts


@pytest.mark.parametrize(
    "model",
    [
        product("t = Transpose(x) y = MatMul(x, t)", "N,K", "N,N"),
        product("y = Gemm <alpha = 2.0> (x, W)", "N,512", "N,8"),
        product("y = MatMul(x, W)", "N,510", "N,8", W=normal(510, 8)),
    ],
)
def test_a_plan_cannot_split_what_does_not_divide(model):
    with pytest.raises(InputError, match="does not apply"):
        rewritten(model, replay=SPLIT)
