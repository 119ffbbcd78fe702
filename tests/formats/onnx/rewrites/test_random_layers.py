"""Every rewrite of a random transformer layer keeps its float32 function, and replays."""

import numpy as np
import pytest
from support.onnx_models import build, normal
from support.rewrites import LOWEST, assert_same, kinds, rewritten

INPUTS = "float[B,S,16] x, bool[B,1,S,S] keep, int64[B,1,1,S] ones, float[B,1,S,S] given"
# Each makes a `term` to add to the scores, and has the first and the last opset that it suits.
TERMS = [
    ("{term} = Where({shown}, zero, far)", 9, 23),
    ("{t} = Not({shown}) {term} = Where({t}, far, zero)", 9, 23),
    ("{term} = Where({shown}, bias, far)", 9, 23),
    ("{term} = Where({shown}, zero, never)", 9, 23),
    ("{t} = Cast <to = 1> (ones) {u} = Sub(one, {t}) {term} = Mul({u}, far)", 9, 23),
    ("{t} = Cast <to = 1> ({shown}) {u} = Sub(one, {t}) {term} = Mul(far, {u})", 9, 23),
    ("{t} = Cast <to = 1> ({shown}) {u} = Sub({t}, one) {term} = Div({u}, tiny)", 9, 23),
    (
        """{t} = Cast <to = 1> (ones) {u} = Sub(one, {t}) {v} = Cast <to = 9> ({u})
        {term} = Where({v}, far, {u})""",
        9,
        23,
    ),
    ("{t} = Pad <pads = [0, 0, 0, 2], value = 1.0> (blank) {term} = Mul({t}, far)", 9, 10),
    ("{t} = Pad(blank, pads, one) {term} = Mul({t}, far)", 11, 23),
    ("{t} = Expand(far, square) {term} = Trilu({t}, above)", 14, 23),
    ("{t} = Less(level, zero) {u} = Cast <to = 1> ({t}) {term} = Mul({u}, far)", 9, 23),
    ("{term} = Mul(bias, zero)", 9, 23),
    ("{term} = Identity(bias)", 9, 23),
    ("{term} = Identity(given)", 9, 23),
]
JOINS = [
    *["Add({scores}, {term})", "Add({term}, {scores})"] * 3,
    *["Where({shown}, {scores}, far)", "Max({scores}, lowest)", "Cast <to = 1> ({scores})"],
]
PRODUCTS = [
    "r = MatMul(q, k) scores = Div(r, three)",
    "r = Mul(q, half) scores = MatMul(r, k)",
    "c = Sqrt(half) r = Mul(q, c) rk = Mul(k, c) scores = MatMul(r, rk)",
    "r = Mul(half, q) scores = MatMul(r, k)",
]
NORMS = [
    """m = MEAN(sum) z = Sub(sum, m) s = Pow(z, two) w = MEAN(s) e = Add(w, eps) d = Sqrt(e)
    n = Div(z, d) ng = Mul(n, gain) normed = Add(ng, gain)""",
    """z = Cast <to = 1> (sum) s = Mul(z, z) w = MEAN(s) e = Add(w, eps) d = Sqrt(e)
    i = Reciprocal(d) n = Mul(z, i) normed = Mul(gain, n)""",
]
ENDS = [
    "a = Div(normed, root) b = Erf(a) f = Add(b, one) g = Mul(normed, f) end = Mul(g, half)",
    """a = Shape(normed) b = Gather(a, first) f = Concat <axis = 0> (b, rest)
    end = Reshape(normed, f)""",
]
ARRAYS = {"zero": 0.0, "one": 1.0, "two": 2.0, "three": 3.0, "half": 0.5, "root": 2**0.5}
ARRAYS |= {"never": -np.inf, "lowest": LOWEST, "tiny": 1e-9, "eps": 1e-5, "gain": normal(16)}
ARRAYS |= {"bias": normal(2, 6, 6), "blank": np.zeros((1, 4), "f4"), "pads": np.array([0, 0, 0, 2])}
ARRAYS |= {"square": np.array([6, 6]), "above": np.int64(1), "last": np.array([-1])}
ARRAYS |= {"heads": np.array([0, 0, 2, 8]), "flat": np.array([0, 0, 16]), "first": np.array([0])}
ARRAYS |= {"rest": np.array([6, 16]), "W": normal(16, 16, scale=0.25), "row": normal(1, 8)}


def random_layer(random):
    opset, scores = int(random.choice([9, 10, 11, 13, 14, 17, 18, 20, 23])), "scores"
    body = f"""h = MatMul(x, W) split = Reshape(h, heads)
        q = Transpose <perm = [0, 2, 1, 3]> (split)
        k = Transpose <perm = [0, 2, 3, 1]> (split) level = MatMul(row, k)
        present = Cast <to = 9> (ones) positive = Greater(level, zero) {random.choice(PRODUCTS)}"""
    for step in range(random.choice([1, 1, 2, 3])):
        names = {name: f"{name}{step}" for name in ("t", "u", "v", "term")}
        names |= {"shown": random.choice(["keep", "present", "positive"]), "scores": scores}
        term = random.choice([text for text, first, last in TERMS if first <= opset <= last])
        body += f" {term} joined{step} = {random.choice(JOINS)}".format(**names)
        scores = f"joined{step}"
    body += f""" p = Softmax <axis = 3> ({scores}) mixed = MatMul(p, q)
        back = Transpose <perm = [0, 2, 1, 3]> (mixed) whole = Reshape(back, flat)
        o = MatMul(whole, U) sum = Add(h, o) {random.choice(NORMS)} {random.choice(ENDS)}
        y = MatMul(end, W)"""
    for name in ("sum", "s"):
        mean = f"ReduceMean({name}, last)" if opset >= 18 else f"ReduceMean <axes = [-1]> ({name})"
        body = body.replace(f"MEAN({name})", mean)
    far, scale = random.choice([LOWEST, -1e9, -1e4]), random.choice([0.25, 1e4])
    text = f"g ({INPUTS}) => (float[B,S,16] y) {{ {body} }}"
    return build(text, opset, far=float(far), U=normal(16, 16, scale=scale), **ARRAYS), far


def random_inputs(random, far):
    """The first sequence is masked altogether, and the second has fully masked rows."""
    keep, ones = random.random((4, 1, 6, 6)) < 0.6, random.integers(0, 2, (4, 1, 1, 6))
    keep[0], keep[1, 0, :2], ones[0], ones[2] = False, False, 0, 1
    given = np.where(random.random(keep.shape) < 0.6, normal(*keep.shape), np.float32(far))
    x = normal(4, 6, 16, scale=0.5, seed=random.integers(100))
    return {"x": x, "keep": keep, "ones": ones, "given": given}


def rewritten_layer(seed):
    random = np.random.default_rng(seed)
    model, far = random_layer(random)
    settings = {"to": random.choice(["float16", "float16", "bfloat16"])}
    settings |= {"device": random.choice(["cuda", "webgpu"]), "opset": random.choice([None, 23])}
    samples = random_inputs(random, far) if random.random() < 0.5 else None
    return model, far, settings, *rewritten(model, samples, **settings)


@pytest.mark.parametrize("seed", range(60))
def test_a_random_layer_keeps_its_function(seed):
    model, far, settings, after, result = rewritten_layer(seed)
    # Next to -10000, the original rounds its scores to 0.001.
    assert_same(
        model, after, random_inputs(np.random.default_rng(seed), far), 2e-2 if far == -1e4 else 1e-4
    )
    assert rewritten(model, replay=result.rewrites, **settings)[0] == after


def test_the_random_layers_meet_the_rewrites():
    found = {kind for seed in range(40) for kind in kinds(rewritten_layer(seed)[-1])}
    assert found >= {"clamped mask", "selected mask", "shifted mask", "scale", "opset", "Gelu"}
    assert found >= {"LayerNormalization", "RMSNormalization", "isolated norm", "fixed shape"}
