import numpy as np
from support.onnx_models import build, normal
from support.rewrites import pins

from narrowcast.reasons import Why


def convolution(shift):
    body = """h = Conv(x, K) p = Relu(h) c = Conv(p, K) a = Add(c, shift) r = Relu(a)
        m = MaxPool <kernel_shape = [1]> (r) y = Conv(m, K)"""
    text = f"g (float[1,4,9] x) => (float[1,4,9] y) {{ {body} }}"
    return build(text, K=normal(4, 4, 1), shift=np.full((4, 1), shift, np.float32))


def test_a_convolution_follows_the_nodes_that_fold_into_it():
    assert not {"c", "a", "r"} & pins(convolution(1)).keys()
    wide = pins(convolution(2000.3))
    assert (wide["c"], wide["a"]) == (Why.FUSED, Why.EXTREME)
    assert "h" not in wide


def test_a_convolution_does_not_follow_what_the_user_keeps():
    wide = pins(convolution(1), keep_op=("Relu",))
    assert wide["a"] is Why.FUSED
    assert not {"h", "c"} & wide.keys()


def test_a_gelu_stays_whole():
    body = """h = MatMul(x, W) a = Div(h, root) t = Erf(a) u = Add(t, one) w = Mul(h, u)
        g = Mul(w, half) y = MatMul(g, W)"""
    text = f"g (float[N,32] x) => (float[N,32] y) {{ {body} }}"
    model = build(text, root=2**0.5, one=1.0, half=0.5)
    assert pins(model, keep_op=("Erf",)).keys() == {"x", *"atuwg"}


def test_a_fused_attention_converts_whatever_its_mask_filter_value():
    text = """g (float[B,S,8] x, int32[B,S] mask) => (float[B,S,8] y) { h = MatMul(x, U)
        a = com.microsoft.Attention <num_heads = 2, mask_filter_value = -3.4e38> (h, Q, b, mask)
        y = MatMul(a, U) }"""
    model = build(text, domains=["com.microsoft"], U=normal(8, 8), Q=normal(8, 24), b=normal(24))
    assert "a" not in pins(model)
