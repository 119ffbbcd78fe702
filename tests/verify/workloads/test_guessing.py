"""What inputs are taken for, and the user's words in place of a guess."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from support.onnx_models import build, dense, normal
from support.workloads import decoder, episodes, first_feeds, passing, saved, text_model

import narrowcast
from narrowcast.cli import inspect_command


def guesses(path, **words):
    found = narrowcast.inspect(path, **words).guesses
    return {g.name: (g.kind, g.shape, g.source) for g in found if g.side == "input"}


def reshaping():
    """Only 77 columns run."""
    ends = "float[b,11,32] y", "float[b,n] x"
    body = "r = Reshape(x, to) y = MatMul(r, W)"
    return dense(body, *ends, to=np.array([0, 11, 7]), W=normal(7, 640)[:, :32])


@pytest.mark.parametrize(
    ("declared", "kind", "shape"),
    [
        ("float[b,3,h,w] x", "picture", ("batch", 3, "height", "width")),
        ("uint8[b,h,w,3] x", "picture", ("batch", "height", "width", 3)),
        ("float[b,4,h,w] sample", "features", ("batch", 4, "height", "width")),
        ("float[b,t] audio", "waveform", ("batch", "samples")),
        ("float[b,80,t] input_features", "mel", ("batch", 80, "frames")),
        ("float[1,257,t,2] x", "spectrum", (1, 257, "frames", 2)),
        ("int64[n] tokens", "tokens", ("length",)),
        ("float[1] speed", "setting", (1,)),
        ("bool[b,s] src_key_padding_mask", "padding", ("batch", "length")),
        ("int32[b,1] seqlens_k", "last-position", ("batch", 1)),
    ],
)
def test_kinds_and_axes(tmp_path, declared, kind, shape):
    [(*found, _)] = guesses(saved(tmp_path, passing(declared))).values()
    assert found == [kind, shape]


def test_each_guess_names_its_source(tmp_path):
    found = guesses(saved(tmp_path, decoder()), input_kind={"position_ids": "Segments"})
    assert [source for *_, source in found.values()] == [
        "its name",
        "its name",
        "--input-kind",
        "the output that feeds it",
    ]
    settings = {"do_resize": True, "size": {"height": 48, "width": 64}}
    path = saved(tmp_path, passing("float[b,3,h,w] x"), preprocessor_config=settings)
    source = "its shape; sizes: preprocessor_config.json"
    assert guesses(path) == {"x": ("picture", ("batch", 3, 48, 64), source)}


def test_the_command_shows_guesses_in_every_form(tmp_path):
    arguments = [str(saved(tmp_path, passing("float[a,b,c,d] x"))), "--input-shape", "x=1,3,H,W"]
    page = tmp_path / "page.html"
    text = CliRunner().invoke(inspect_command, [*arguments, "--report", str(page)]).output
    document = json.loads(CliRunner().invoke(inspect_command, [*arguments, "--json"]).output)
    assert document["guesses"][0]["shape"] == [1, 3, "height", "width"]
    for shown in (text, page.read_text()):
        assert "picture" in shown and "1,3,height,width" in shown and "--input-shape" in shown


def test_a_stated_kind_gives_its_values():
    model = passing("float[b,n] x")
    noise, sound = (first_feeds(model, input_kinds=k)[0]["x"] for k in ({}, {"x": "waveform"}))
    assert noise.std() > 0.9 and sound.shape == (1, 65_536) and np.abs(sound).max() < 0.6


def test_following_the_advice_on_a_shape_gives_a_verified_model():
    with pytest.raises(narrowcast.UnverifiedError, match=r"'x' of \(1, 24\).*--input-shape"):
        narrowcast.convert(reshaping())
    for shape in ("N,77", (None, 77), [-1, 77]):
        report = narrowcast.convert(reshaping(), input_shape={"x": shape})
        assert report.verified
    assert narrowcast.compare(reshaping(), report.model, input_shape={"x": "2,77"}).passed


def test_other_inputs_follow_a_stated_shape():
    for name in ("input_ids", "attention_mask"):
        for feeds in first_feeds(text_model(), input_shapes={name: (3, 10)}):
            assert feeds["input_ids"].shape == feeds["attention_mask"].shape == (3, 10)
    *_, last = episodes(decoder(), input_shapes={"input_ids": (2, "length")})[0]
    assert {len(array) for array in last.feeds.values()} == {2}


def test_axes_of_one_word_have_one_size():
    found = first_feeds(passing("float[a,b,c,d] x"), input_shapes={"x": (1, 3, "S", "S")})
    assert all(feeds["x"].shape[2] == feeds["x"].shape[3] > 32 for feeds in found)


def test_a_label_that_every_axis_has_binds_none():
    assert first_feeds(passing("float[any,3,any,any] x"))[0]["x"].shape == (1, 3, 320, 320)


def test_stated_state_is_fed_back_and_other_kinds_are_not():
    body = "s = Add(x, u) a = MatMul(s, W) b = MatMul(a, W) c = MatMul(b, W) v = MatMul(c, W)"
    model = dense(body, "float[1,32] c, float[1,32] v", "float[1,32] x, float[1,32] u")
    assert len(episodes(model)[0]) == 1
    assert episodes(model, input_kinds={"u": "state"})[0][1].fed_back == {"u": (0, "v")}
    assert len(episodes(decoder(), input_kinds={"past*": "features"})[0]) == 1


def test_state_that_the_model_expands_starts_as_one_zero():
    picture, state = "float[b,3,h,w]", "float[b,c,h,w]"
    model = build(f"""g ({picture} x, {state} r) => (float y, {state} s)
        {{ shape = Shape(x) old = Expand(r, shape) s = Add(old, x)
        y = ReduceMax <keepdims = 0> (s) }}""")
    first, second, *_ = episodes(model)[0]
    assert first.feeds["r"].tolist() == [[[[0]]]] and second.fed_back == {"r": (0, "s")}


def test_a_name_need_suit_only_one_model_of_a_folder(tmp_path):
    saved(tmp_path, reshaping(), "m/a.onnx")
    saved(tmp_path, dense("y = MatMul(x, W)"), "m/b.onnx")
    shapes = {"a.onnx/x": "N,77"}
    assert guesses(tmp_path / "m", input_shape=shapes)["a.onnx/x"][1] == ("batch", 77)
    assert all(
        part.verified for part in narrowcast.convert(tmp_path / "m", input_shape=shapes).parts
    )


@pytest.mark.parametrize("job", ["convert", "compare", "inspect"])
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ({"input_kind": {"z": "tokens"}}, "no input is named 'z'; the model has 'x', 'u'"),
        ({"input_shape": {"z": "1"}}, "no input is named 'z'"),
        ({"input_kind": {"x": "photo"}}, "unknown kind 'photo'; 'x' can be waveform, "),
        ({"input_kind": {"x": "picture"}}, "'x' is float32 with 2 axes, so it can only be"),
        ({"input_kind": {"u": "mel"}}, "no number of frequencies"),
        ({"input_kind": {"u": "state"}}, "no output is left"),
        ({"input_kind": "picture"}, "input_kind= takes a mapping"),
        ({"input_shape": {"x": "1,33"}}, r"takes 'x' as \(N,32\), and not as \(1,33\)"),
        ({"input_shape": {"x": "1,1,32"}}, "keep its axes"),
        ({"input_shape": {"x": "0,32"}}, "would be empty"),
        ({"input_shape": {"x": "1.5,32"}}, "'1.5' is neither a size nor a word"),
        ({"input_shape": {"x": (-2, 32)}}, "'-2' is neither"),
    ],
)
def test_words_that_cannot_hold_are_refused(tmp_path, job, words, message):
    path = saved(tmp_path, dense("y = MatMul(x, W)", inputs="float[N,32] x, float[a,b,c] u"))
    with pytest.raises(narrowcast.NarrowcastError, match=message):
        getattr(narrowcast, job)(*[path] * (1 + (job == "compare")), **words)
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]


def test_tensor_files_have_no_inputs(tmp_path):
    np.save(tmp_path / "w.npy", normal(4, 4))
    with pytest.raises(narrowcast.UsageError, match="--input-kind does not apply"):
        narrowcast.inspect(tmp_path / "w.npy", input_kind={"x": "tokens"})
