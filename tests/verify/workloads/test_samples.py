"""Every part of what the user gives is run, or named."""

import numpy as np
import onnx
import pytest
import soundfile
from PIL import Image
from support.onnx_models import dense, normal
from support.workloads import first_feeds, passing, saved

import narrowcast
from narrowcast.verify.workloads import sound


@pytest.fixture
def listener(tmp_path):
    body = "u = Unsqueeze(audio, axis) y = Conv <strides = [160]> (u, W)"
    ends = "float[b,32,m] y", "float[b,n] audio"
    model = dense(body, *ends, axis=np.array([1]), W=normal(32, 1, 320))
    (tmp_path / "clips/speaker/chapter").mkdir(parents=True)
    soundfile.write(tmp_path / "clips/a.wav", normal(4000, scale=0.1), 16_000)
    return saved(tmp_path, model, preprocessor_config={"sampling_rate": 16_000})


@pytest.mark.parametrize(
    "tag", [b"", b"ID3\3\0\0\0\x20\0\0" + bytes(1 << 19)], ids=["bare", "cover"]
)
@pytest.mark.parametrize("mode", ["CONSTANT", "VARIABLE"])
def test_an_mp3_without_a_length_header_is_read_to_its_end_and_no_further(tmp_path, tag, mode):
    wave = np.concatenate([normal(8000, scale=0.2), np.zeros(64_000), normal(8000, scale=0.2)])
    soundfile.write(
        path := tmp_path / "a.mp3", wave, 16_000, bitrate_mode=mode, compression_level=0
    )
    assert len(sound.read(path).samples) == len(wave)
    data = path.read_bytes()
    path.write_bytes(tag + data[data.index(data[:2], 40) :])
    heard = sound.read(path).samples
    assert 0 <= len(heard) - len(wave) < 2500  # the codec's delay
    assert heard[12_000:70_000].std() < 1e-3 and heard[-6000:-3000].std() > 0.1


def test_a_folder_is_run_to_any_depth_and_the_rest_is_named(tmp_path, listener):
    clips = tmp_path / "clips"
    soundfile.write(clips / "speaker/chapter/b.wav", normal(5000, scale=0.1), 16_000)
    (clips / "speaker/loop").symlink_to(clips)
    for name in ("memo.m4a", "labels.txt", ".DS_Store"):
        (clips / name).write_text("a")
    report = narrowcast.convert(listener, tmp_path / "out.onnx", inputs=clips)
    compared = narrowcast.compare(listener, tmp_path / "out.onnx", inputs=clips)
    assert report.verification.batches == 2
    for notes in (" ".join(report.notes), " ".join(compared.notes)):
        assert "memo.m4a" in notes and "labels.txt" in notes and "DS_Store" not in notes


def test_a_clip_that_is_too_short_is_named(tmp_path, listener):
    soundfile.write(tmp_path / "clips/blip.wav", normal(100, scale=0.1), 16_000)
    with pytest.raises(narrowcast.InputError, match=r"blip\.wav.*\(1, 100\)"):
        narrowcast.convert(listener, tmp_path / "out.onnx", inputs=tmp_path / "clips")


def test_sound_past_a_feature_extractors_window_is_run_too(tmp_path):
    settings = {"feature_extractor_type": "ASTFeatureExtractor", "sampling_rate": 16_000}
    model = passing("float[b,t,128] input_values")
    path = saved(tmp_path, model, preprocessor_config=settings | {"max_length": 100})
    soundfile.write(tmp_path / "a.wav", normal(40_000, scale=0.1), 16_000)
    assert len(first_feeds(path, tmp_path / "a.wav")) == 3


def test_later_frames_of_a_picture_are_named(tmp_path):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    first.save(tmp_path / "a.tif", save_all=True, append_images=[second])
    body = "s = Div(x, k) y = Conv(s, W)"
    model = dense(body, "float[b,64,h,w] y", "float[b,3,h,w] x", k=255.0, W=normal(64, 3, 1, 1))
    assert "2 frames" in " ".join(narrowcast.convert(model, inputs=tmp_path / "a.tif").notes)


@pytest.mark.parametrize("name", ["x", "z"])
def test_each_model_of_a_folder_takes_the_arrays_that_suit_it(tmp_path, name):
    saved(tmp_path, dense("y = MatMul(x, W)"), "m/a.onnx")
    other = dense(f"y = MatMul({name}, W)", inputs=f"float[N,64] {name}", W=normal(64, 32))
    saved(tmp_path, other, "m/b.onnx")
    (samples := tmp_path / "samples").mkdir()
    np.savez(samples / "a.npz", x=normal(4, 32))
    np.savez(samples / "b.npz", **{name: normal(4, 64)})
    parts = narrowcast.convert(tmp_path / "m", inputs=samples).parts
    assert [part.verification.inputs for part in parts] == ["given", "given"]
    with pytest.raises(narrowcast.InputError, match=r"b\.npz"):
        narrowcast.convert(tmp_path / "m/a.onnx", inputs=samples)


def test_settings_may_have_a_decimal_point_and_damaged_ones_are_named(tmp_path, listener):
    (tmp_path / "preprocessor_config.json").write_text('{"sampling_rate": 8000.0}')
    assert first_feeds(listener, tmp_path / "clips")[0]["audio"].shape == (1, 2000)
    (tmp_path / "config.json").write_text('{"model_type": "a",}')
    [note] = narrowcast.convert(listener, tmp_path / "out.onnx").notes
    assert "config.json cannot be read" in note


@pytest.mark.parametrize("source", ["m", "m/a.onnx"])
def test_what_lies_beside_arrays_or_test_data_is_named(tmp_path, source):
    for name in "ab":
        saved(tmp_path, dense("y = MatMul(x, W)"), f"m/{name}.onnx")
    (samples := tmp_path / "samples").mkdir()
    for name in ("input_0.pb", "output_0.pb"):
        onnx.save_tensor(onnx.numpy_helper.from_array(normal(4, 32)), samples / name)
    (samples / "notes.txt").write_text("Four rows.")
    notes = " ".join(narrowcast.convert(tmp_path / source, inputs=samples).notes)
    assert "notes.txt" in notes and ".pb" not in notes
