import numpy as np
import pytest
from onnx import numpy_helper
from support.onnx_models import build, converted, normal, run, run_in_numpy
from support.rewrites import LOWEST, assert_same, kinds, ops, pins, rewrites_of, rewritten

from narrowcast.reasons import Why

INPUTS = "float[B,2,S,8] q, float[B,2,8,S] k, float[B,2,S,8] v, bool[B,1,S,S] keep"
INPUTS += ", int64[B,1,1,S] ones, float[B,1,S,S] given"
CLAMPED, SELECTED, SHIFTED = "clamped mask", "selected mask", "shifted mask"
ADDED = "m = Where(keep, zero, far) a = Add(s, m)"
PADDING = "f = Cast <to = 1> (ones) drop = Sub(one, f) m = Mul(drop, far)"
BIAS = "i = Mul(ones, ones) bias = Gather(table, i)"
SPELLINGS = {
    "added": (ADDED, CLAMPED, SHIFTED),
    "filled in": ("a = Where(keep, s, far)", SELECTED, SELECTED),
    "filled in where true": ("n = Not(keep) a = Where(n, far, s)", SELECTED, SELECTED),
    "from integers": (f"{PADDING} a = Add(m, s)", CLAMPED, CLAMPED),
    "subtracted": (
        "f = Cast <to = 1> (keep) d = Sub(f, one) m = Mul(d, far) a = Sub(s, m)",
        SELECTED,
        SHIFTED,
    ),
    "filled into the inverted mask": (
        """f = Cast <to = 1> (ones) d = Sub(one, f) b = Cast <to = 9> (d) m = Where(b, far, d)
        a = Add(s, m)""",
        CLAMPED,
        SHIFTED,
    ),
    "filled in, then added": (f"c = Where(keep, s, far) {PADDING} a = Add(c, m)", SHIFTED, SHIFTED),
    "added twice": (
        """t = Transpose <perm = [0, 1, 3, 2]> (keep) m = Where(keep, zero, far)
        n = Where(t, zero, far) o = Add(m, n) a = Add(s, o)""",
        None,
        SHIFTED,
    ),
    "after one of minus infinity": (
        f"w = Where(keep, zero, never) u = Add(s, w) {PADDING} a = Add(u, m)",
        SHIFTED,
        SHIFTED,
    ),
    "clamped": (f"{PADDING} u = Add(s, m) a = Max(u, lowest)", SHIFTED, SHIFTED),
    "with a bias": (f"{BIAS} m = Where(keep, bias, far) a = Add(s, m)", SELECTED, SHIFTED),
    "with a bias that layers share": (
        f"{BIAS} m = Where(keep, bias, far) a = Add(s, m) n = Shape(m)",
        CLAMPED,
        SHIFTED,
    ),
    "with a shared bias": (
        f"{BIAS} w = Where(keep, zero, far) m = Add(bias, w) a = Add(s, m) n = Shape(m)",
        SHIFTED,
        SHIFTED,
    ),
    "behind idle Casts": (
        "m = Where(keep, zero, far) u = Add(s, m) a = Cast <to = 1> (u)",
        CLAMPED,
        SHIFTED,
    ),
}


def attention(
    masking, far=LOWEST, opset=17, after="", outputs="", softmax="Softmax <axis = 3> (a)"
):
    body = f"r = MatMul(q, k) s = Div(r, three) {masking} p = {softmax} y = MatMul(p, v) {after}"
    constants = {"zero": 0.0, "one": 1.0, "three": 3.0, "far": far, "lowest": LOWEST}
    constants |= {"table": np.float32([0.5, -2, 1]), "never": -np.inf}
    text = f"g ({INPUTS}) => (float[B,2,S,8] y {outputs}) {{ {body} }}"
    return build(text, opset, **constants)


def feeds(seed, far=LOWEST, length=6):
    """Batch 0 is masked altogether, batch 1 has fully masked rows, and batch 2 hides nothing."""
    random = np.random.default_rng(seed)
    keep, ones = (
        random.random((4, 1, length, length)) < 0.6,
        random.integers(0, 2, (4, 1, 1, length)),
    )
    keep[0], keep[1, 0, :2], keep[2], ones[0], ones[2] = False, False, True, 0, 1
    q, v = (normal(4, 2, length, 8, seed=seed + n) for n in (1, 2))
    given = np.where(keep, normal(*keep.shape, seed=seed), np.float32(far))
    k = normal(4, 2, 8, length, seed=seed)
    return {"q": q, "k": k, "v": v, "keep": keep, "ones": ones, "given": given}


@pytest.mark.parametrize("far", [LOWEST, -1e9, -1e4])
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_the_originals_result_with_a_narrow_softmax(name, far):
    masking, absorbing, keeping = SPELLINGS[name]
    model = attention(masking, far)
    after, result = rewritten(model)
    (kind,) = kinds(result)
    assert kind == ((keeping if far == -1e4 else absorbing) or kind)
    for seed in range(3):  # next to -10000, the original rounds its scores to 0.001
        assert_same(model, after, feeds(seed), 3e-3 if far == -1e4 else 1e-5)
    assert pins(model)["p"] is Why.MASK
    assert not {"r", "s", "p"} & pins(model, rewrites=True).keys()


@pytest.mark.parametrize("opset", [9, 13, 18])
@pytest.mark.parametrize("far", [LOWEST, -LOWEST, -1e9, -1e4, -np.inf, 0.0])
def test_a_callers_mask_may_hold_anything(far, opset):
    model = attention("a = Add(s, given)", opset=opset)
    after, result = rewritten(model)
    assert kinds(result) == [SHIFTED]
    assert_same(model, after, feeds(0, far), 3e-3 if far == -1e4 else 1e-5)
    wide = pins(model, rewrites=True, io="convert")
    assert "given" in wide
    assert "p" not in wide


def test_the_gate_goes_on_the_queries_and_layers_share_it():
    second = "r2 = MatMul(y, k) a2 = Add(r2, given) p2 = Softmax(a2) z = MatMul(p2, v)"
    model = attention("a = Add(s, given)", after=second, outputs=", float[B,2,S,8] z")
    after, _ = rewritten(model)
    assert_same(model, after, feeds(1))
    assert ops(after).count("ReduceMax") == 1
    assert [n.input[0] for n in after.graph.node if n.op_type == "Mul"] == ["q", "y"]


@pytest.mark.parametrize("masking", [ADDED, f"{PADDING} a = Add(s, m)"])
def test_a_clamped_mask_keeps_its_spelling_with_no_cast_up_to_the_softmax(masking):
    model = attention(masking)
    result = converted(model, feeds(0), runners=[run, run_in_numpy]).model
    makers = {node.output[0]: node for node in result.graph.node}
    (softmax,) = (node for node in result.graph.node if node.op_type == "Softmax")
    add = makers[softmax.input[0]]
    mask = "Where" if masking == ADDED else "Mul"
    assert [add.op_type, *(makers[name].op_type for name in add.input)] == ["Add", "Div", mask]


def test_a_padding_mask_may_hold_any_whole_numbers():
    model, inputs = attention(f"{PADDING} a = Add(s, m)", -1e9), feeds(0)
    inputs["ones"] = np.random.default_rng(0).integers(-1, 4, inputs["ones"].shape)
    assert_same(model, rewritten(model)[0], inputs)


def test_a_mask_that_is_computed_from_activations_is_no_score():
    padding = "t = ReduceSum(r, rows) e = Less(t, zero) f = Cast <to = 1> (e) m = Mul(f, far)"
    model = attention(f"{padding} u = Add(s, m) w = Where(keep, zero, lowest) a = Add(u, w)", -1e9)
    model.graph.initializer.append(numpy_helper.from_array(np.array([2]), "rows"))
    after, result = rewritten(model)
    assert kinds(result) == [SHIFTED]
    assert_same(model, after, feeds(0))


def test_minus_infinity_needs_no_rewrite():
    model = attention(ADDED, -np.inf)
    assert not rewrites_of(model)
    assert "p" not in pins(model)


def test_an_empty_mask_is_dropped():
    text = """g (float[2,6,8] q, float[2,8,6] k) => (float[2,6,8] y) { s = MatMul(q, k)
        drop = Sub(one, ones) m = Mul(drop, far) a = Add(s, m) p = Softmax(a) y = MatMul(p, q) }"""
    model = build(text, one=1.0, ones=np.ones((2, 1, 6), np.float32), far=LOWEST)
    after, _ = rewritten(model)
    assert ops(after) == ["MatMul", "Softmax", "MatMul"]
    assert not after.graph.initializer
    assert_same(model, after, {"q": normal(2, 6, 8), "k": normal(2, 8, 6)})


def test_a_slope_times_a_position_is_shifted():
    masking = "f = Cast <to = 1> (ones) m = Mul(f, three) u = Add(s, m) a = Where(keep, u, far)"
    model, inputs = attention(masking), feeds(2)
    inputs["ones"] = inputs["ones"] * 0 + np.arange(4000, 4006)
    after, result = rewritten(model)
    assert kinds(result) == [SHIFTED]
    assert_same(model, after, inputs, 3e-3)


def test_a_flatten_that_keeps_the_rows_is_passed():
    def flattened(axis):
        body = f"a = Add(s, given) n = Shape(a) f = Flatten <axis = {axis}> (a) w = Softmax(f)"
        return attention(body, softmax="Reshape(w, n)")

    after, result = rewritten(flattened(3))
    assert kinds(result) == [SHIFTED]
    assert_same(flattened(3), after, feeds(0))
    assert not rewrites_of(flattened(2))


def test_only_a_choice_passes_a_reshape_that_may_regroup_rows():
    def reshaped(masking):
        return attention(f"{masking.replace('a =', 'u =')} n = Shape(u) a = Reshape(u, n)")

    model = reshaped(ADDED)
    after, result = rewritten(model)
    assert kinds(result) == [SELECTED]
    assert "Add" not in ops(after)
    assert_same(model, after, feeds(0))
    assert not rewrites_of(reshaped("a = Add(s, given)"))


@pytest.mark.parametrize(
    "model",
    [
        attention("a = Add(s, given)", softmax="Softmax <axis = 2> (a)"),
        attention("a = Add(s, given)", softmax="Softmax(a)", opset=11),
        attention(ADDED, softmax="LogSoftmax(a)"),
        attention(ADDED, outputs=", float[B,2,S,S] a"),
    ],
    ids=["another axis", "several axes", "logarithms", "logits as an output"],
)
def test_what_a_rewrite_would_change_stays_wide(model):
    assert not rewrites_of(model)
    assert pins(model)["p"] is Why.MASK


def test_scores_near_the_fill_are_left_alone():
    inputs = feeds(0)
    inputs["q"] *= 3000
    assert not {CLAMPED, SELECTED, SHIFTED} & set(kinds(rewritten(attention(ADDED), inputs)[1]))


def random_masking(random):
    """A chain of masks and biases, each in one of the ways that exporters have."""
    body, last = f"{PADDING} {BIAS} n = Not(keep) t = Transpose <perm = [0, 1, 3, 2]> (keep)", "s"
    for step in range(random.integers(1, 5)):
        condition, term = random.choice(["keep", "t", "n"]), f"term{step}"
        terms = [f"Where({condition}, {kept}, far)" for kept in ("zero", "bias", "m")]
        terms += [
            "Identity(bias)",
            "Identity(m)",
            "Add(m, bias)",
            f"Where({condition}, never, zero)",
        ]
        steps = [f"Add({last}, {term})", f"Add({term}, {last})", f"Cast <to = 1> ({last})"]
        steps += [f"Where({condition}, {last}, far)", f"Where({condition}, far, {last})"]
        steps += [f"Max({last}, lowest)", f"Add({last}, {term})"]
        body += (
            f" {term} = {random.choice(terms)} {(last := f'step{step}')} = {random.choice(steps)}"
        )
    return body.replace(f"{last} =", "a =")


@pytest.mark.parametrize("far", [LOWEST, -1e9, -1e4])
def test_random_chains_of_masks(far):
    random, made = np.random.default_rng(0), 0
    for seed in range(40):
        model = attention(random_masking(random), far)
        after, result = rewritten(model)
        assert_same(model, after, feeds(seed), 2e-2 if far == -1e4 else 1e-5)
        made += len(result.rewrites)
    assert made >= 25


FUSED = {
    "four axes": ("y = Attention(q, v, v, given)", "q", 23),
    "three axes": (
        "y = Attention <q_num_heads = 2, kv_num_heads = 2> (x, x, x, given)",
        "x",
        23,
    ),
    "contributed": (
        'y = com.microsoft.MultiHeadAttention <num_heads = 2> (x, x, x, "", "", given)',
        "x",
        17,
    ),
}


def fused(body, like, opset):
    inputs = "float[B,2,S,8] q, float[B,2,S,8] v, float[B,S,16] x, float[B,1,S,S] given"
    output = "float[B,2,S,8] y" if like == "q" else "float[B,S,16] y"
    return build(f"g ({inputs}) => ({output}) {{ {body} }}", opset, ["com.microsoft"])


@pytest.mark.parametrize("far", [LOWEST, -1e9, -1e4, -np.inf])
@pytest.mark.parametrize("name", FUSED)
def test_the_mask_of_an_attention_operator(name, far):
    model = fused(*FUSED[name])
    after, result = rewritten(model)
    assert kinds(result) == [SHIFTED]
    inputs = {key: feeds(0, far)[key] for key in ("q", "v", "given")} | {"x": normal(4, 6, 16)}
    assert_same(model, after, inputs, 3e-3 if far == -1e4 else 1e-5)
    assert pins(model)["y"] is Why.MASK
    assert "y" not in pins(model, rewrites=True)


def test_an_operator_that_masks_by_itself_too_stays_wide():
    model = fused("y = Attention <is_causal = 1> (q, v, v, given)", "q", 23)
    assert pins(model, rewrites=True)["y"] is Why.MASK
