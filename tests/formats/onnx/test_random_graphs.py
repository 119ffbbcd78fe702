"""Seeded random graphs must stay valid and close, under every target."""

import numpy as np
import pytest
from support.onnx_models import converted, dense, normal, run, run_unoptimized

import narrowcast

# Every value is [N,32]. `a` and `b` are earlier values, `o` the new one, `w` and `v` fresh weights.
STEPS = [
    "{o} = MatMul({a}, {w})",
    "{o} = Gemm({a}, {w}, {v})",
    "{o} = Add({a}, {b})",
    "{o} = Mul({a}, {v})",
    "{o} = Mul({a}, {b})",
    "{o} = Tanh({a})",
    "{o} = Relu({a})",
    "{o} = Softmax({a})",
    "{o} = Identity({a})",
    "{o} = LayerNormalization({a}, {v})",
    "{o} = Cast <to = 1> ({a})",
    "{o}d = Cast <to = 11> ({a}) {o}n = Neg({o}d) {o} = Cast <to = 1> ({o}n)",
    "{o}h = Cast <to = 10> ({a}) {o}r = Relu({o}h) {o} = Cast <to = 1> ({o}r)",
    "{o}s = Shape({b}) {o} = Reshape({a}, {o}s)",
    "{o}s = Shape <start = 1> ({b}) {o}f = Cast <to = 1> ({o}s) {o} = Div({a}, {o}f)",
    "{o}k = Constant <value_float = 1e6> () {o}m = Mul({a}, {o}k) {o} = Div({o}m, {o}k)",
    "{o}c = Greater({a}, {b}) {o} = Where({o}c, {a}, {b})",
    "{o}n = Add(order, zero) {o} = Gather <axis = 1> ({a}, {o}n)",
    "{o}q = SequenceConstruct({a}, {b}) {o} = SequenceAt({o}q, zero)",
    """{o} = If (yes) <then_branch = t () => (float[N,32] {o}t) {{ {o}t = MatMul({a}, {w}) }},
        else_branch = e () => (float[N,32] {o}e) {{ {o}e = Identity({b}) }}>""",
    """{o} = Loop (two, yes, {a}) <body = l (int64 {o}i, bool {o}c, float[N,32] {o}s)
        => (bool {o}g, float[N,32] {o}t) {{ {o}g = Identity({o}c) {o}t = Add({o}s, {b}) }}>""",
]


def random_model(seed):
    random, values, body = np.random.default_rng(seed), ["x"], []
    constants = {"order": np.arange(32)[::-1], "zero": np.int64(0), "two": np.int64(2), "yes": True}
    for index in range(random.integers(3, 16)):
        a, b = random.choice(values[-4:], 2)
        names = {"o": f"t{index}", "w": f"w{index}", "v": f"v{index}"}
        body.append(random.choice(STEPS).format(a=a, b=b, **names))
        constants[names["w"]] = normal(32, 32, scale=0.2, seed=index)
        constants[names["v"]] = normal(32, seed=index)
        values.append(names["o"])
    outputs = ", ".join(f"float[N,32] {name}" for name in {values[-1]: 0, random.choice(values): 0})
    return dense(" ".join(body), outputs, **constants)


@pytest.mark.parametrize("seed", range(60))
def test_random_graph(seed):
    model, feeds = random_model(seed), {"x": normal(4, 32, seed=seed)}
    to = [["float16"], ["float16", "int32"], ["int64:float32"]][seed % 3]
    assert converted(
        model, feeds, runners=[run, run_unoptimized], to=to, verify=True, inputs=feeds
    ).verified
    once = converted(model, to=to, io=["keep", "convert"][seed % 2])
    again = narrowcast.convert(once.model, to=to, io=once.settings["io"], verify=False)
    assert again.model == once.model
    assert converted(model, to="bfloat16", verify=True, inputs=feeds).verified
