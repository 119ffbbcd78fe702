"""Verification holds beyond the samples."""

import numpy as np
import pytest
from support.onnx_models import converted, dense, error, kept, normal, run, run_in_numpy

import narrowcast
from narrowcast.numeric.formats import BFLOAT16
from narrowcast.verify import trials
from narrowcast.verify.workloads import recording, stress
from narrowcast.verify.workloads.episodes import Result, Step

TOKENS = {"inputs": "float[1,seq,32] x", "outputs": "float[1,32,32] y"}
GRAM = """h = MatMul(x, W) r = Abs(h) t = Transpose <perm = [0, 2, 1]> (r) sums = MatMul(t, r)
    top = ReduceMax(sums) n = Div(sums, top) y = MatMul(n, W)"""


def test_a_sum_over_tokens_is_safe_at_a_length_that_was_never_run(monkeypatch):
    for module in (stress, trials):
        monkeypatch.setattr(module, "CHEAP_WORK", 0)
    model = dense(GRAM, W=normal(32, 32, scale=0.8), **TOKENS)
    report = narrowcast.convert(model, inputs=normal(1, 16, 32))
    long = {"x": normal(1, 4096, 32)}
    assert error(run_in_numpy(report.model, long), run(model, long)) < 1e-2
    assert "h" not in kept(report)


def test_an_error_that_only_length_brings_is_found():
    body = """h = MatMul(x, W) c = CumSum(h, one) up = Add(c, h) back = Sub(up, c)
        y = MatMul(back, W)"""
    model = dense(body, "float[1,seq,32] y", TOKENS["inputs"], one=np.int64(1))
    assert "back" in kept(narrowcast.convert(model, inputs=normal(1, 8, 32)))


def test_louder_inputs_are_tried():
    body = (
        "h = MatMul(x, V) g = MatMul(x, V) p = Mul(h, g) q = Mul(p, g) t = Tanh(q) y = MatMul(t, W)"
    )
    model = dense(body, "float[2,32] y", "float[2,32] x", V=normal(32, 32, scale=0.9))
    assert "measured" in kept(narrowcast.convert(model))["q"]


def test_quieter_inputs_are_tried():
    body = """h = MatMul(x, W) g = MatMul(x, V) p = Mul(h, g) q = Mul(p, p) a = Abs(q)
        top = ReduceMax(a) n = MatMul(q, W) y = Div(n, top)"""
    model = dense(body.replace("Mul(p, p)", "Mul(p, g)"), V=normal(32, 32, scale=5e-3))
    quiet = {"x": normal(4, 32, scale=1 / 16)}
    assert error(run_in_numpy(narrowcast.convert(model).model, quiet), run(model, quiet)) < 0.03


def test_samples_take_no_evidence_away():
    body = "a = MatMul(x, V) b = MatMul(a, V) t = Tanh(b) y = MatMul(t, W)"
    model = dense(body, V=normal(32, 32, scale=40))
    blind, given = (narrowcast.convert(model, inputs=x) for x in (None, normal(2, 32, scale=1e-3)))
    assert "b" in kept(blind) and kept(blind).keys() <= kept(given).keys()


def test_the_result_runs_on_its_own_state():
    """One step errs little, but the rounded rotation's errors add up over the steps."""
    turn = np.linalg.qr(normal(32, 32, dtype="f8"))[0].astype("f4")
    body = """d = MatMul(x, W) s = Mul(d, k) r = MatMul(state, R) a = Add(r, s)
        new_state = Clip(a, low, high) y = Identity(new_state)"""
    ends = "float[1,32] y, float[1,32] new_state", "float[1,32] x, float[1,32] state"
    model = dense(body, *ends, R=turn, k=0.5, low=-500.0, high=500.0)
    report = narrowcast.convert(model, tolerance=3e-3)
    assert report.verification.steps >= 100 and "R" in kept(report)


def test_a_result_stays_finite_where_sums_are_narrow():
    """Each half of the terms overflows float16, and their total is small."""
    weights = np.concatenate([np.full((512, 32), 30), np.full((512, 32), -30)]).astype("f4")
    body = "h = MatMul(x, U) t = Tanh(h) a = Add(t, k) s = MatMul(a, V) y = MatMul(s, W)"
    model = dense(body, U=normal(32, 1024, scale=1e-3), V=weights, k=9.0)
    report = converted(model, verify=True, tolerance=1e3)
    assert "s" in kept(report) and np.isfinite(report.verification.narrow_sum_error)


def test_samples_without_rows_verify_nothing():
    with pytest.raises(narrowcast.InputError, match="no rows"):
        narrowcast.convert(dense("y = MatMul(x, W)"), inputs=normal(0, 32))


def test_nan_is_seen_in_bfloat16_outputs():
    def step(value):
        return Step({}, Result({"y": np.array([1, value], BFLOAT16.dtype), "labels": ["a"]}))

    assert step(np.nan).has_nan and not step(2).has_nan


def test_a_comparison_on_given_inputs_runs_no_others(monkeypatch):
    monkeypatch.delattr(recording.Recorder, "synthetic")
    model = dense("y = MatMul(x, W)")
    assert narrowcast.compare(model, model, inputs=normal(4, 32)).passed
