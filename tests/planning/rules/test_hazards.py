"""Each case names the nodes that one rule must pin, and some that it must leave narrow."""

import numpy as np
import pytest
from support.onnx_models import build, normal
from support.rewrites import LOWEST, pins

from narrowcast.reasons import Why

INPUTS = "float[N,32] x, float[N,32] given, int64[N,32] ids, bool[N,32] keep"
NUMBERS = {"one": 1.0, "two": 2.0, "three": 3.0, "slope": 0.5, "eps": 1e-6, "tiny": 1e-12}
NUMBERS |= {"lowest": LOWEST, "far": -1e4, "never": -np.inf, "zero": 0.0, "cubic": 0.044715}
NUMBERS |= {"root": 0.79788456}
NUMBERS |= {"many": np.array([1, 16]), "last": np.array([1]), "count": np.int64(100), "on": True}
NUMBERS |= {"ones": np.ones(32, np.float32), "column": np.array([0, 32, 1])}
FEEDS = {"x": normal(4, 32), "given": normal(4, 32), "ids": np.ones((4, 32), np.int64)}
FEEDS["keep"] = np.ones((4, 32), bool)


def wide(body, feeds=None, **settings):
    """`body` leads from the activation h to o."""
    body = f"first = MatMul(x, W) h = MatMul(first, W) {body} y = MatMul(o, W)"
    model = build(f"g ({INPUTS}) => (float[N,32] y) {{ {body} }}", **NUMBERS)
    return pins(model, feeds, **settings)


MEAN = "t = Tile(h, many) m = ReduceMean <axes = [1]> (t) o = Mul(h, m)"
SUM = "t = Tile(h, many) m = ReduceSum(t, last) o = Div(h, m)"
INSTANCE = "c = Reshape(h, column) n = InstanceNormalization(c, ones, ones) o = Flatten(n)"
CUBE = (
    "c = Pow(h, three) d = Mul(c, cubic) e = Add(h, d) f = Mul(e, root) t = Tanh(f) o = Mul(h, t)"
)
PINNED = {
    "a constant mask": ("m = Where(keep, zero, far) a = Add(h, m) o = Softmax(a)", "a o", Why.MASK),
    "a caller's mask": ("m = Neg(given) a = Add(h, m) o = Softmax(a)", "m a o", Why.MASK),
    "a slope times a position": (
        "f = Cast <to = 1> (ids) m = Mul(f, slope) a = Add(h, m) o = Softmax(a)",
        "a o",
        Why.MASK,
    ),
    "a square, up to its division": (
        "s = Mul(h, h) d = Add(s, one) o = Div(h, d)",
        "s d o",
        Why.SQUARE,
    ),
    "a square, up to the product with its reciprocal": (
        "s = Pow(h, two) r = Sqrt(s) i = Reciprocal(r) o = Mul(h, i)",
        "s r i o",
        Why.SQUARE,
    ),
    "a square, up to its mean": (
        "s = Pow(h, two) m = ReduceMean <axes = [0]> (s) p = MatMul(m, W) o = Mul(h, p)",
        "s m",
        Why.SQUARE,
    ),
    "an exponential": ("e = Exp(h) d = Add(e, one) o = Div(h, d)", "e d o", Why.SQUARE),
    "an epsilon": ("r = Relu(h) e = Add(r, eps) o = Log(e)", "e o", Why.SQUARE),
    "a norm inside one node": ("o = LpNormalization(h)", "o", Why.SQUARE),
    "a cube whose terms may cancel": (CUBE.replace("Add", "Sub"), "c d e t", Why.SQUARE),
    "a cube that is read elsewhere": (CUBE.replace("Mul(h, t)", "Mul(c, t)"), "c t", Why.SQUARE),
    "a long sum that no run has measured": (SUM, "m o", Why.LONG_SUM),
    "a logged probability": ("p = Sigmoid(h) o = Log(p)", "p o", Why.PROBABILITY),
    "a loop's sum": (
        """o = Loop (count, on, h) <body = b (int64 i, bool c, float[N,32] s)
        => (bool d, float[N,32] t) { d = Identity(c) t = Add(s, h) }>""",
        "t",
        Why.LOOP,
    ),
}


@pytest.mark.parametrize("name", PINNED)
def test_a_hazard_is_pinned_and_the_products_are_not(name):
    body, names, why = PINNED[name]
    found = wide(body)
    assert {name: found.get(name) for name in names.split()} == dict.fromkeys(names.split(), why)
    assert not {"first", "h", "y"} & found.keys()


@pytest.mark.parametrize(
    "body",
    [
        "m = Where(keep, zero, never) a = Add(h, m) o = Softmax(a)",
        "m = Cast <to = 1> (keep) a = Add(h, m) o = Softmax(a)",
        CUBE,
    ],
    ids=["minus infinity", "a small term", "a cube into Tanh"],
)
def test_a_rule_yields_where_it_is_needless(body):
    assert wide(body).keys() == {"x", "given"}


def test_the_root_of_a_size_scales_activations_in_16_bits():
    body = "n = Size(h) f = Cast <to = 1> (n) r = Sqrt(f) i = Div(one, r) o = Mul(h, i)"
    assert wide(body).keys() == {"x", "given", "f", "r", "i"}
    assert wide(body.replace("Sqrt", "Identity"))["o"] is Why.POSITION


def test_a_cube_into_tanh_may_overflow_in_a_run():
    assert wide(CUBE, FEEDS | {"x": FEEDS["x"] * 100}).keys() == {"x", "given"}


def test_a_long_sum_depends_on_the_device_and_on_a_run():
    assert "m" not in wide(SUM, FEEDS)
    assert "m" in wide(SUM, FEEDS, device="webgpu")
    assert "m" not in wide(MEAN, FEEDS)
    assert "m" in wide(MEAN, FEEDS | {"x": FEEDS["x"] * 1000})


def test_a_variance_must_be_seen_to_fit_where_the_kernel_rounds_it():
    assert wide(INSTANCE)["n"] is Why.VARIANCE
    assert wide(INSTANCE, FEEDS | {"x": FEEDS["x"] * 300})["n"] is Why.VARIANCE
    assert "n" not in wide(INSTANCE, FEEDS)
    assert "n" not in wide(INSTANCE, device="webgpu")


def test_a_softmax_over_a_dynamic_axis_stays_wide_where_it_sums_narrowly():
    assert wide("o = Softmax <axis = 0> (h)", device="webgpu")["o"] is Why.LONG_SUM
    assert "o" not in wide("o = Softmax <axis = 0> (h)")
    assert "o" not in wide("o = Softmax(h)", device="webgpu")
    attention = "t = Transpose(h) s = MatMul(h, t) p = Softmax(s) o = MatMul(p, h)"
    assert "p" not in wide(attention, device="webgpu")


def test_a_square_needs_its_headroom_squared():
    body, loud = "o = Mul(h, h)", FEEDS | {"x": FEEDS["x"] * 20}
    assert "o" not in wide(body, FEEDS)
    assert wide(body, loud)["o"] is Why.MEASURED_LARGE  # a peak of about 6,000


def test_bfloat16_has_the_range_for_squares_but_not_the_digits_for_masks():
    assert "s" not in wide(PINNED["a square, up to its division"][0], to="bfloat16")
    assert wide(PINNED["a constant mask"][0], to="bfloat16")["a"] is Why.MASK


def test_a_callers_mask_stays_wide_in_a_narrow_interface():
    assert wide(PINNED["a caller's mask"][0], io="convert")["given"] is Why.MASK
