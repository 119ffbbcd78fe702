"""Each kind of output is told from the graph and the values, and judged as that."""

import numpy as np
import onnx
import pytest
from support.onnx_models import dense, error, normal, run, run_in_numpy

import narrowcast

TIME = np.arange(8192) / 16_000
TONES = np.stack([np.sin(2 * np.pi * (100 + 20 * k) * TIME) for k in range(32)]).astype("f4")
TABLE = """h = MatMul(x, W) box = Mul(h, k) p = MatMul(x, V) s = Sigmoid(p)
    i = ArgMax <axis = 1> (p) label = Cast <to = 1> (i) y = Concat <axis = 1> (box, s, label)"""
KINDS = {
    "relative L2": ("h = MatMul(x, W) y = Relu(h)", {}),
    "scores": ("h = MatMul(x, W) y = Softmax(h)", {}),
    "spectrum": (
        "y = ConvTranspose(x, W)",
        {"W": TONES[:, None], "inputs": "float[1,32,1] x", "outputs": "float[1,1,8192] y"},
    ),
    "choices behind it": (
        "h = MatMul(x, W) i = ArgMax <axis = 1> (h) y = Cast <to = 1> (i)",
        {"outputs": "float[N,1] y"},
    ),
    "column": (
        TABLE,
        {"W": normal(32, 4), "V": normal(32, 3), "k": 100.0, "outputs": "float[N,8] y"},
    ),
    "change": ("up = Add(x, k) h = MatMul(x, W) y = Add(h, up)", {"k": 500.0}),
    "token": (
        "e = Gather(W, x) y = MatMul(e, V)",
        {"V": normal(32, 1000), "inputs": "int64[N,T] x", "outputs": "float[N,T,1000] y"},
    ),
}


@pytest.mark.parametrize("word", KINDS)
def test_the_report_names_the_measure(word):
    body, settings = KINDS[word]
    outputs = narrowcast.convert(dense(body, **settings)).verification.outputs
    assert word in next(output.measure for output in outputs if output.name == "y")


def test_logits_with_a_common_offset_are_still_tokens():
    body, settings = KINDS["token"]
    model = dense(body, **settings | {"V": 100 + settings["V"]})
    assert "token" in narrowcast.convert(model, tolerance=0.1).verification.outputs[0].measure


def test_large_columns_do_not_drown_the_scores():
    _, settings = KINDS["column"]
    model, other = (dense(TABLE, **settings | {"V": settings["V"] * gain}) for gain in (1, 1.2))
    assert not narrowcast.compare(model, other).passed
    assert narrowcast.compare(model, model).passed


def test_a_stored_level_does_not_hide_the_change():
    model = dense(
        "y = Gemm(x, W, level)",
        "float[N,1] y",
        W=normal(32, 1, scale=0.1),
        level=np.float32([1013.25]),
    )
    feeds = {"x": normal(64, 32)}
    (got,), (want,) = run_in_numpy(narrowcast.convert(model).model, feeds), run(model, feeds)
    assert error([got - 1013.25], [want - 1013.25]) < 0.02


def test_peaks_may_move_but_not_multiply():
    body = """h = Conv(x, W) m = MaxPool <kernel_shape = [3], pads = [1, 1]> (h)
        peak = GreaterOrEqual(h, m) f = Cast <to = 1> (peak) y = Mul(h, f)"""
    ends = "float[1,1,4033] y", "float[1,1,4096] x"
    model = dense(body, *ends, W=np.hanning(66)[None, None, 1:-1].astype("f4"))
    assert narrowcast.convert(model).verified
    forced = narrowcast.convert(model, force="*", verify=False).model
    assert not narrowcast.compare(model, forced).passed


def detector(noise):
    """Of 32 candidates, the first finds an object. `noise` moves the boxes of the rows it marks."""
    logits = np.tile(np.float32([0, 0, 6]), (1, 32, 1))
    logits[0, 0] = 6, 0, 0
    boxes = 0.5 + noise[None, :, None] * np.ones((1, 32, 4), "f4")
    body = """m = ReduceMean <keepdims = 0> (x) z = Mul(m, zero)
        logits = Add(z, L) boxes = Add(z, B)"""
    ends = "float[1,32,3] logits, float[1,32,4] boxes", "float[1,3,8,8] x"
    return dense(body, *ends, zero=0.0, L=logits, B=boxes.astype("f4"))


def test_detections_are_judged_and_discarded_candidates_are_not():
    first = np.eye(32)[0]
    assert narrowcast.compare(detector(0 * first), detector(0.03 * (1 - first))).passed
    assert not narrowcast.compare(detector(0 * first), detector(0.02 * first)).passed


def test_a_guess_at_boxes_keeps_a_cap_that_the_users_word_lifts():
    models = detector(np.zeros(32)), detector(0.125 * (1 - np.eye(32)[0]))
    assert not narrowcast.compare(*models).passed
    assert narrowcast.compare(*models, measure={"boxes": "boxes"}).passed


def test_a_guess_at_sound_keeps_a_cap_that_the_users_word_lifts():
    body, settings = KINDS["spectrum"]
    models = [dense(body, **settings | {"W": sign * settings["W"]}) for sign in (1, -1)]
    assert not narrowcast.compare(*models).passed
    assert narrowcast.compare(*models, measure={"y": "Sound"}).passed


def test_a_long_smooth_curve_is_no_sound():
    model = dense("y = MatMul(x, W)", "float[1,8192] y", "float[1,32] x", W=TONES)
    assert narrowcast.convert(model).verification.outputs[0].measure == "relative L2 error"


def test_sound_in_16_bit_integers_is_a_quantity():
    body = "h = MatMul(x, W) loud = Mul(h, k) y = Cast <to = 5> (loud)"
    report = narrowcast.convert(dense(body, "int16[N,32] y", k=500.0))
    assert report.verified and all(d.converted for d in report.decisions if d.heavy)


@pytest.mark.parametrize(
    ("measure", "message"),
    [
        ({"y": "smell"}, "unknown kind of output 'smell'; choose from features"),
        ({"z": "sound"}, "--measure 'z' matches nothing"),
        ({"y": "scores"}, "values between 0 and 1"),
        ({"y": "boxes"}, "four columns"),
        ("sound", "takes a function, or kinds"),
    ],
)
def test_a_wrong_word_on_an_output_is_named(measure, message):
    with pytest.raises(narrowcast.NarrowcastError, match=message):
        narrowcast.convert(dense("y = MatMul(x, W)"), measure=measure)


@pytest.mark.parametrize("fill", [-1e4, -1e8, -3e38])
def test_a_fill_does_not_swamp_the_other_values(fill):
    mask = np.where(np.arange(32) % 4, fill, 0).astype("f4")
    body = "h = MatMul(x, W) y = Add(h, mask)"
    model, other = (dense(body, W=normal(32, 32) * gain, mask=mask) for gain in (0.2, 0.21))
    assert narrowcast.compare(model, other).differences[0].error == pytest.approx(0.05, rel=0.01)


def test_one_changed_pick_among_many_counts_as_one():
    body = "h = MatMul(x, W) s = Add(h, bias) best, y = TopK(s, k)"
    ends = {"W": normal(32, 512, scale=1e-9), "k": np.array([300]), "outputs": "int64[N,300] y"}
    scores = np.float32([2] * 299 + [1, 0.99] + [0] * 211)
    swapped = scores[[*range(299), 300, 299, *range(301, 512)]]
    result = narrowcast.compare(*(dense(body, bias=bias, **ends) for bias in (scores, swapped)))
    errors = {d.name: d.error for d in result.differences}
    assert errors["best_node (choices)"] == pytest.approx(1 / 300)


def test_inspect_shows_each_outputs_kind_and_where_it_comes_from(tmp_path):
    body = "e = Gather(W, x) y = MatMul(e, W) h = Relu(e) p = Softmax(y)"
    ends = "float[N,T,32] y, float[N,T,32] h, float[N,T,32] p", "int64[N,T] x"
    onnx.save(dense(body, *ends), path := tmp_path / "m.onnx")
    (tmp_path / "config.json").write_text('{"vocab_size": 32}')
    guesses = narrowcast.inspect(path, measure={"p": "features"}).guesses
    assert [(g.name, g.kind, g.source) for g in guesses if g.side == "output"] == [
        ("y", "tokens, else classes", "config.json"),
        ("h", "features", "the graph"),
        ("p", "features", "--measure"),
    ]
    assert "token" in narrowcast.convert(path).verification.outputs[0].measure


def test_lucky_samples_do_not_hide_the_error_on_other_inputs():
    model = dense("y = MatMul(x, W)", W=np.round(normal(32, 32) * 8) / 8)
    exact = np.eye(32, dtype="f4")
    outputs = narrowcast.convert(model, inputs=exact, tolerance=5e-4).verification.outputs
    assert [(d.name, d.error > 0) for d in outputs] == [("y", False), ("y (made-up inputs)", True)]


def test_an_empty_answer_is_not_chased():
    model = dense("h = MatMul(x, W) a = Sub(h, k) y = Sigmoid(a)", k=19.0)
    report = narrowcast.convert(model, io="convert")
    assert report.verified and all(d.converted for d in report.decisions if d.heavy)


def test_flipped_choices_count_although_the_scores_are_close():
    body = "h = MatMul(x, W) s = Add(h, bias) best, y = TopK(s, k)"
    near = {"W": normal(32, 256, scale=0.02), "k": np.array([8]), "outputs": "int64[N,8] y"}
    model, other = (dense(body, bias=normal(256, scale=s), **near) for s in (0, 7e-4))
    errors = {d.name: d.error for d in narrowcast.compare(model, other).differences}
    assert errors["best_node (scores)"] < 0.01 < errors["best_node (choices)"]


def test_one_output_may_have_its_own_tolerance():
    ends = {"outputs": "float[N,32] y, float[N,32] z", "V": normal(32, 32)}
    model = dense("y = MatMul(x, W) z = MatMul(x, V)", **ends)
    report = narrowcast.convert(model, tolerance={"z": 1e-6})
    assert [d.name for d in report.decisions if d.heavy and d.converted] == ["y_node"]
    with pytest.raises(narrowcast.InputError, match="matches nothing"):
        narrowcast.convert(model, tolerance={"q": 0.1})


def test_the_users_measure_decides():
    model = dense(
        "y = MatMul(x, W) z = MatMul(x, V)", "float[N,32] y, float[N,32] z", V=normal(32, 32)
    )

    def measure(original, converted):
        assert original["y"].shape == (5, 32)  # only the user's own samples
        return 1000 * float(np.abs(original["y"] - converted["y"]).max())

    report = narrowcast.convert(model, inputs=normal(5, 32), measure=measure)
    assert [d.name for d in report.decisions if d.heavy and d.converted] == ["z_node"]
    assert [d.measure for d in report.verification.outputs] == ["your measure"]
