"""Every number that onnxruntime computes in a random graph lies within the value's bounds."""

import numpy as np
import pytest
from onnx import helper, numpy_helper
from support.onnx_models import build, normal, run_unoptimized
from support.rewrites import LOWEST, described, policy_of

from narrowcast.planning.analysis import Analysis
from narrowcast.planning.bounds import ANY, Bounds
from narrowcast.planning.rules.integers import Integers

# Every value is 4x4. `f` and `g` are earlier floats, `i` and `j` integers, `b` and `c` booleans.
# `t` and `u` are names for inner values. Each step has the first and the last opset that it suits.
FLOATS = [
    *((f"{{o}} = {op}({{f}}, {{g}})", 9, 23) for op in ("Add", "Sub", "Mul", "Div", "Max", "Min")),
    *((f"{{o}} = {op}({{f}})", 9, 23) for op in ("Neg", "Abs", "Sign", "Sqrt", "Tanh", "Atan")),
    *((f"{{o}} = {op}({{f}})", 9, 23) for op in ("Acos", "Relu", "Transpose", "Softsign")),
    ("{o} = Sum({f}, {g}, {f})", 9, 23),
    ("{o} = Where({b}, {f}, {g})", 9, 23),
    ("{t} = Cast <to = 9> ({f}) {o} = Where({t}, {g}, {f})", 9, 23),
    ("{o} = Cast <to = 1> ({b})", 9, 23),
    ("{o} = Cast <to = 1> ({i})", 9, 23),
    ("{t} = Cast <to = 10> ({f}) {o} = Cast <to = 1> ({t})", 9, 23),
    ("{t} = Cast <to = 16> ({f}) {o} = Cast <to = 1> ({t})", 13, 23),
    ("{t} = Cast <to = 17> ({f}) {o} = Cast <to = 1> ({t})", 19, 23),
    ("{t} = Cast <to = 10> ({f}) {u} = Mul({t}, {t}) {o} = Cast <to = 1> ({u})", 9, 23),
    ("{t} = Cast <to = 11> ({f}) {u} = Mul({t}, {t}) {o} = Cast <to = 1> ({u})", 9, 23),
    ("{o} = Pad <pads = [0, 1, 0, -1]> ({f})", 9, 10),
    ("{o} = Pad <pads = [0, 1, 0, -1], value = 7.0> ({f})", 9, 10),
    ("{o} = Pad({f}, pads)", 11, 23),
    ("{o} = Pad({f}, pads, seven)", 11, 23),
    ("{o} = Trilu({f})", 14, 23),
    ("{o} = Gather({f}, order)", 9, 23),
    ("{o} = ScatterND({f}, rows, {g})", 11, 23),
    ('{o} = ScatterND <reduction = "add"> ({f}, rows, {g})', 16, 23),
    ("{o} = OneHot(order, four, levels)", 9, 23),
    ("{t} = Shape({f}) {o} = ConstantOfShape({t})", 9, 23),
    ("{t} = ReduceMax({f}) {o} = Sub({g}, {t})", 9, 23),
    ("{t} = Shape({f}) {u} = ReduceMin({g}) {o} = Expand({u}, {t})", 9, 23),
    ("{o} = Identity(sparse)", 11, 23),
]
INTEGERS = [
    *((f"{{o}} = {op}({{i}}, {{j}})", 9, 23) for op in ("Add", "Sub", "Mul")),
    *((f"{{o}} = {op}({{i}}, {{j}})", 12, 23) for op in ("Max", "Min")),
    *((f"{{o}} = {op}({{i}})", 9, 23) for op in ("Neg", "Abs", "Sign", "Transpose")),
    *((f"{{o}} = {op}({{i}}, divisors)", 10, 23) for op in ("Div", "Mod", "Mod <fmod = 1>")),
    ("{o} = Where({b}, {i}, {j})", 9, 23),
    ("{o} = Cast <to = 7> ({b})", 9, 23),
    ("{t} = Tanh({f}) {u} = Mul({t}, seven) {o} = Cast <to = 7> ({u})", 9, 23),
    *((f"{{t}} = Cast <to = {to}> ({{i}}) {{o}} = Cast <to = 7> ({{t}})", 9, 23) for to in (2, 6)),
    ("{t} = Cast <to = 2> ({i}) {u} = Sub({t}, byte) {o} = Cast <to = 7> ({u})", 14, 23),
    ('{o} = Clip({i}, "", four)', 12, 23),
    ("{o} = Clip({i}, four)", 12, 23),
    ("{o} = CumSum({i}, first)", 11, 23),
    ("{o} = Trilu({i})", 14, 23),
    ("{t} = ReduceSum({i}) {o} = Add({j}, {t})", 11, 23),
    ("{t} = Shape({i}) {u} = ReduceSum({t}) {o} = Mul({j}, {u})", 11, 23),
    ("{t} = Size({f}) {o} = Add({j}, {t})", 9, 23),
    ("{t} = ArgMax({f}) {o} = Add({j}, {t})", 9, 23),
    ("{o}, {t} = TopK({i}, all)", 11, 23),
    ("{t}, {o} = TopK({i}, all)", 11, 23),
    ("{t} = Range(four, first, back) {o} = Mul({j}, {t})", 11, 23),
]
BOOLEANS = [
    ("{o} = Cast <to = 9> ({f})", 9, 23),
    ("{o} = Cast <to = 9> ({i})", 9, 23),
    ("{o} = Less({f}, {g})", 9, 23),
    ("{o} = Not({b})", 9, 23),
    ("{o} = And({b}, {c})", 9, 23),
    ("{o} = Trilu({b})", 14, 23),
]
STORED = {
    "far": np.full((4, 4), LOWEST, np.float32),
    "causal": np.where(np.tri(4), np.float32(1), -np.inf),
    "bias": normal(4, 4),
    "zeros": np.zeros((4, 4), np.float32),
    "large": np.full((4, 4), 70_000.3, np.float32),
    "small": np.arange(-6, 10).reshape(4, 4),
    "huge": np.full((4, 4), 2**62 + 1),
    "odd": np.full((4, 4), 2**24 + 1),
    "true": np.ones((4, 4), bool),
    "false": np.zeros((4, 4), bool),
}
SETTINGS = {"pads": np.array([0, 1, 0, -1]), "seven": 7.0, "order": np.array([2, 0, 3, 1])}
SETTINGS |= {"rows": np.array([[3], [1], [0], [2]]), "levels": np.float32([-2, 5])}
SETTINGS |= {"four": np.int64(4), "first": np.int64(0), "back": np.int64(-1), "all": np.array([4])}
SETTINGS |= {"divisors": np.array([3, -5, 7, -2]), "byte": np.uint8(200)}
INPUTS = "float[4,4] x, int64[4,4] n, bool[4,4] keep"


def random_graph(random):
    opset = int(random.choice([9, 10, 11, 13, 14, 19, 21]))
    floats, integers = (
        ["x", "far", "causal", "bias", "zeros", "large"],
        ["n", "small", "huge", "odd"],
    )
    kinds = [(FLOATS, floats), (INTEGERS, integers), (BOOLEANS, ["keep", "true", "false"])]
    body = ""
    for step in range(12):
        names = {"o": f"v{step}", "t": f"t{step}", "u": f"u{step}"}
        for letters, (_, values) in zip(("fg", "ij", "bc"), kinds, strict=True):
            names |= dict(zip(letters, random.choice(values[-6:], 2), strict=True))
        steps, values = kinds[random.choice(3, p=[0.5, 0.35, 0.15])]
        body += " " + random.choice([text for text, a, b in steps if a <= opset <= b]).format(
            **names
        )
        values.append(names["o"])
    model = build(f"g ({INPUTS}) => () {{ {body} }}", opset, **STORED, **SETTINGS)
    values, places = numpy_helper.from_array(np.float32([3, 4]), "sparse"), np.array([1, 6])
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(places), [4, 4])
    model.graph.sparse_initializer.append(sparse)
    model.graph.output.extend(helper.make_empty_tensor_value_info(f"v{n}") for n in range(12))
    return model


@pytest.mark.parametrize("seed", range(80))
def test_every_number_that_a_run_gives_lies_within_the_bounds(seed):
    random = np.random.default_rng(seed)
    model, policy = random_graph(random), policy_of("int32")
    feeds = {"x": normal(4, 4, scale=10.0 ** random.integers(-2, 8), seed=seed)}
    feeds |= {"n": random.integers(-(2**40), 2**40, (4, 4)), "keep": random.random((4, 4)) < 0.5}
    graph = described(model, policy).graph
    bounds, whole = Bounds(), Integers(Analysis(graph, policy)).bounds
    for port, result in zip(graph.outputs, run_unoptimized(model, feeds), strict=True):
        for numbers in (bounds.of(port.value), whole.get(port.value, ANY)):
            for x in result.ravel().tolist():
                assert np.isnan(x) or any(low <= x <= high for low, high in numbers), (
                    port.value.name
                )


def test_the_bounds_are_not_idle():
    random = np.random.default_rng(0)
    graphs = [described(random_graph(random), policy_of()).graph for _ in range(10)]
    assert sum(Bounds().of(port.value) != ANY for g in graphs for port in g.outputs) > 50
