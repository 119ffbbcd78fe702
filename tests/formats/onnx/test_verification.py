"""Running, repairing, comparing and replaying."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support.onnx_models import (
    HALF,
    SINGLE,
    converted,
    dense,
    error,
    kept,
    normal,
    run,
    run_in_numpy,
    stored,
)

import narrowcast
from narrowcast.formats.onnx.runner import runner

X = {"x": normal(4, 32)}
GROWING = {"V": normal(32, 32, scale=200), "U": normal(32, 32, scale=1e-3)}
OVERFLOW = """a = MatMul({}, V) b = MatMul(a, V) unscalable = Elu(b) c = MatMul(unscalable, U)
    {} = MatMul(c, U)"""
NEAR_TIES = np.tile(normal(32, 2), 16) + normal(32, 32, scale=1e-4)
PLACES = {
    "main graph": OVERFLOW.format("h", "y"),
    "branch": f"""s = ReduceSum <keepdims=0> (x) yes = Equal(s, s)
        y = If (yes) <then_branch = t () => (float[N,32] r) {{ {OVERFLOW.format("h", "r")} }},
                      else_branch = e () => (float[N,32] q) {{ q = Identity(h) }}>""",
    "loop": f"""n = Constant <value_int = 2> () on = Constant <value = bool {{1}}> ()
        y = Loop (n, on, h) <body = b (int64 i, bool go, float[N,32] s)
            => (bool more, float[N,32] t) {{
            more = Identity(go) {OVERFLOW.format("s", "r")}
            k = Constant <value_float = 0.025> () t = Mul(r, k) }}>""",
}


def overflowing(place="main graph"):
    return dense(f"h = MatMul(x, W) {PLACES[place]}", **GROWING)


def cancelling(layers=12, at=5):
    """Ordinary layers, and one that adds and removes an offset that swallows the signal."""
    body, weights = "", {"offset": np.full(32, 900, "f4")}
    for layer in range(layers):
        source = f"t{layer - 1}" if layer else "x"
        weights[f"M{layer}"] = np.linalg.qr(normal(32, 32, seed=layer))[0]
        if layer == at:
            body += f"up = Add({source}, offset) down = Sub(up, offset) "
            source = "down"
        body += f"t{layer} = MatMul({source}, M{layer}) "
    return dense(f"{body} y = Identity(t{layers - 1})", **weights)


@pytest.mark.parametrize("inputs", [X, None], ids=["given", "made-up"])
@pytest.mark.parametrize("place", PLACES)
def test_measured_ranges_catch_an_overflow(place, inputs):
    report = converted(overflowing(place), X, verify=True, inputs=inputs)
    assert report.verified
    assert report.verification.inputs == ("given" if inputs else "made-up")
    assert "measured" in kept(report)["b"]
    assert stored(report.model)["V"] == HALF


def test_the_search_pins_only_what_is_needed():
    model = cancelling()
    assert error(run_in_numpy(converted(model).model, X), run(model, X)) > 0.05
    report = converted(model, X, verify=True, inputs=X)
    assert {"up", "down"} <= kept(report).keys()
    assert sum(d.converted for d in report.decisions if d.heavy) == 11  # one is fused with `up`
    assert narrowcast.convert(model, inputs=X).model == report.model
    assert narrowcast.convert(report.model, inputs=X).model == report.model


def test_the_search_finds_weights_that_must_stay_wide():
    weights = normal(32, 32)
    twins = {"A": weights * 1000, "B": weights * 1000 + normal(32, 32, seed=5)}
    model = dense("h = MatMul(x, W) d = Sub(A, B) e = MatMul(h, d) y = MatMul(e, W)", **twins)
    result = converted(model, X, verify=True, inputs=X).model
    assert stored(result) == {"A": SINGLE, "B": SINGLE, "W": HALF}


def test_what_the_user_keeps_wide_does_not_tighten_the_margin():
    model = cancelling(layers=20, at=None)
    free = narrowcast.convert(model, inputs=X, weights_only=True).verification.outputs[0].error
    report = narrowcast.convert(model, inputs=X, weights_only=True, tolerance=3 * free)
    assert set(stored(report.model).values()) == {HALF}


def test_a_common_offset_does_not_hide_an_error():
    model = dense("h = MatMul(x, W) y = Add(h, offset)", offset=np.full(32, 3000, "f4"))
    (got,) = run_in_numpy(converted(model, X, verify=True, inputs=X).model, X)
    assert error([got - 3000], [run(model, X)[0] - 3000]) < 0.03


def test_a_near_tie_in_a_ranking_is_judged_by_its_scores():
    body = "h = MatMul(x, W) best, i = TopK(h, k) y = Gather(V, i)"
    model = dense(body, "float[N,3,8] y", W=NEAR_TIES, V=normal(32, 8), k=np.array([3]))
    report = narrowcast.convert(model, inputs=X)
    assert report.verified and "h" not in kept(report)
    assert "best_node (scores)" in [output.name for output in report.verification.outputs]


def test_a_ranking_inside_a_branch_is_judged_by_its_scores():
    body = """h = MatMul(x, W) y = If (yes) <then_branch = t () => (int64[N,1] a) {
        a = ArgMax <axis = 1> (h) },
        else_branch = e () => (int64[N,1] b) { b = ArgMin <axis = 1> (h) }>"""
    report = narrowcast.convert(dense(body, "int64[N,1] y", W=NEAR_TIES, yes=True), inputs=X)
    assert report.verified and "h" not in kept(report)


def test_random_draws_do_not_depend_on_earlier_runs():
    noise = """y = If (yes) <then_branch = t () => (float[N,32] a) {
        n = RandomNormalLike(r) a = Add(r, n) },
        else_branch = e () => (float[N,32] b) { b = Identity(r) }>"""
    body = f"h = MatMul(x, W) up = Add(h, offset) r = Sub(up, offset) {noise}"
    model = dense(body, offset=np.full(32, 900, "f4"), yes=True)
    report = narrowcast.convert(model, inputs=[X, {"x": X["x"] / 10}])
    assert report.verified and stored(report.model)["W"] == HALF


def test_random_operators_draw_the_same_on_both_sides():
    report = narrowcast.convert(dense("h = MatMul(x, W) n = RandomNormalLike(h) y = Add(h, n)"))
    assert report.verified and "h" not in kept(report)
    assert not next(n for n in report.model.graph.node if n.output == ["n"]).attribute


def test_a_loop_that_never_ends_on_made_up_inputs(monkeypatch):
    monkeypatch.setattr(runner, "LOOP_SECONDS", 0.2)
    body = """h = MatMul(x, W) y = Loop ("", on, h) <body = b (int64 i, bool c, float[N,32] s)
        => (bool d, float[N,32] t) { d = Identity(c) t = Relu(s) }>"""
    with pytest.raises(narrowcast.UnverifiedError, match=r"no result.*--inputs"):
        narrowcast.convert(dense(body, on=True))


def test_nothing_but_nan_verifies_nothing():
    with pytest.raises(narrowcast.InputError, match="nothing but NaN"):
        narrowcast.convert(dense("y = MatMul(x, W)"), inputs=X["x"] * np.nan)


def test_a_miss_is_not_written(tmp_path):
    with pytest.raises(narrowcast.ToleranceError, match="nothing was written") as miss:
        narrowcast.convert(cancelling(), tmp_path / "m.onnx", io="convert", tolerance=1e-6)
    assert miss.value.report.verification.status == "failed"
    assert not list(tmp_path.iterdir())


def test_a_miss_that_force_caused_is_written(tmp_path):
    with pytest.raises(narrowcast.ToleranceError, match="because of --force"):
        narrowcast.convert(overflowing(), tmp_path / "m.onnx", force="b_node")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)


def test_a_tolerance_that_allows_nothing_is_refused_with_one_that_would_work(tmp_path):
    model = dense("y = MatMul(x, W)")
    with pytest.raises(narrowcast.NoGainError, match="would give 50%") as refusal:
        narrowcast.convert(model, tmp_path / "m.onnx", tolerance=1e-6)
    assert not list(tmp_path.iterdir())
    offer = refusal.value.report.verification.trade_off
    assert stored(narrowcast.convert(model, tolerance=offer.tolerance).model) == {"W": HALF}


@pytest.mark.parametrize("tolerance", [1e-5, 1e-4, 5e-4, 1e-3])
def test_an_offered_tolerance_is_larger_and_gives_the_size_that_it_says(tolerance):
    model = cancelling(at=None)
    try:
        first = narrowcast.convert(model, inputs=X, tolerance=tolerance)
    except narrowcast.NoGainError as refusal:
        first = refusal.report
    offer = first.verification.trade_off
    tensors = narrowcast.convert(model, inputs=X, tolerance=offer.tolerance).decisions
    tensors = [d for d in tensors if d.kind == "tensor"]
    kept = sum(d.elements * (0.5 if d.converted else 1) for d in tensors)
    assert offer.tolerance > tolerance
    assert offer.size == pytest.approx(kept / sum(d.elements for d in tensors))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"z": X["x"]}, r"holds \['z'\], but the model's inputs are \['x'\]"),
        ({"x": normal(4, 31)}, r"shape \(4, 31\), but the model takes \(N, 32\)"),
        ({"x": np.ones((4, 32), int)}, "is int64, but the model takes float32"),
    ],
)
def test_wrong_inputs_are_named(inputs, message):
    with pytest.raises(narrowcast.InputError, match=message):
        narrowcast.convert(dense("y = MatMul(x, W)"), inputs=inputs)


def test_inputs_come_from_every_kind_of_file(tmp_path):
    (tmp_path / "sets/test_data_set_0").mkdir(parents=True)
    (tmp_path / "sets/test_data_set_0/input_0.pb").write_bytes(
        numpy_helper.from_array(X["x"]).SerializeToString()
    )
    np.savez(tmp_path / "sets/a.npz", x=normal(2, 32, dtype="f8"))
    np.save(tmp_path / "b.npy", np.asfortranarray(normal(3, 32).astype(">f4")))
    model, files = dense("y = MatMul(x, W)"), [tmp_path / "sets", str(tmp_path / "b.npy")]
    assert narrowcast.convert(model, inputs=files).verification.batches == 3
    np.save(tmp_path / "pickle.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(narrowcast.InputError, match=r"pickle\.npy: not a readable"):
        narrowcast.convert(model, inputs=tmp_path / "pickle.npy")


@pytest.mark.parametrize(
    ("axes", "kernel", "stride", "rows"),
    [("c,h,w", (8, 1, 5, 5), "5, 5", 49), ("c,t", (8, 6, 2), "2", 75)],
)
def test_made_up_sizes_follow_the_position_table(axes, kernel, stride, rows):
    body = f"""p = Conv <strides = [{stride}]> (x, W) f = Reshape(p, flat)
        t = Transpose <perm = [0, 2, 1]> (f) y = Add(t, table)"""
    constants = {"W": normal(*kernel), "flat": np.array([0, 8, -1]), "table": normal(1, rows, 8)}
    assert narrowcast.convert(
        dense(body, "float[n,r,8] y", f"float[n,{axes}] x", **constants)
    ).verified


def test_an_error_that_no_pin_removes_is_not_chased():
    model = dense("h = MatMul(x, W) y = Add(h, offset)", offset=np.full(32, 200, "f4"))
    report = narrowcast.convert(model, inputs=X, io="convert", tolerance=0.012)
    assert report.verified and "h" not in kept(report)


def test_compare_shows_where_a_model_goes_wrong():
    model = overflowing()
    naive = narrowcast.convert(model, force="*", verify=False).model
    result = narrowcast.compare(model, naive, inputs=X)
    assert not result.passed
    assert result.first_divergence.name == "b_node"
    assert narrowcast.compare(model, naive, inputs=X, provider="cpu").differences[0].error > 0
    assert narrowcast.compare(model, narrowcast.convert(model).model).passed
    with pytest.raises(narrowcast.UsageError, match="no provider"):
        narrowcast.compare(model, naive, provider="abacus")


def test_emulation_agrees_with_real_rounding():
    model = cancelling()
    static = converted(model).model
    measured = narrowcast.compare(model, static, inputs=X).differences[0].error
    assert measured == pytest.approx(error(run_in_numpy(static, X), run(model, X)), rel=0.02)


def test_a_stored_plan_of_version_1_still_replays():
    here = Path(__file__).parent
    model = onnx.load(here.parents[2] / "examples" / "model.onnx")
    report = narrowcast.convert(model, plan=here / "plan_version_1.json")
    assert report.verified and stored(report.model)["embedding"] == HALF


def test_a_plan_replays_on_retrained_weights(tmp_path):
    path, model = tmp_path / "plan.json", cancelling()
    first = narrowcast.convert(model, inputs=X, report=path)
    assert narrowcast.convert(model, plan=path, verify=False).model == first.model

    plan = json.loads(path.read_text())
    next(d for d in plan["decisions"] if d["name"] == "M0")["after"] = "float32"
    path.write_text(json.dumps(plan), encoding="utf-8-sig")
    model.graph.initializer[2].CopyFrom(numpy_helper.from_array(normal(32, 32, scale=0.2), "M1"))
    replayed = narrowcast.convert(model, plan=path)
    assert replayed.verified and stored(replayed.model)["M0"] == SINGLE

    model.graph.initializer[2].CopyFrom(numpy_helper.from_array(normal(32, 32, scale=1e6), "M1"))
    with pytest.raises(OverflowError, match="'M1'"):
        narrowcast.convert(model, plan=path, verify=False)
    with pytest.raises(narrowcast.InputError, match="only the graph that it was made for"):
        narrowcast.convert(cancelling(layers=11), plan=path)
