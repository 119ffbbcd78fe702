import ml_dtypes
import numpy as np
import pytest
from support.damage import convert_damaged, damaged_copies
from support.pairs import raw, run_ncnn, tagged, write_ncnn

import narrowcast
from narrowcast.errors import DestinationError, InputError, MissingFileError

HALF_TAG = bytes.fromhex("476b3001")
LINES = [
    "Input in 0 1 x",
    "InnerProduct first 1 1 x h 0=3 1=1 2=15 9=3 -23310=2,-6.0,6.0",
    "InnerProduct second 1 1 h y 0=2 2=6",
]
RNG = np.random.default_rng(0)
FIRST, BIAS, SECOND = (RNG.normal(size=size).astype("f4") for size in (15, 3, 6))
FIRST[0] = 3e-6  # a subnormal in float16


def halves(values):
    return HALF_TAG + values.astype("<f2").tobytes() + bytes(len(values) % 2 * 2)


CONVERTED = halves(FIRST) + raw(BIAS) + halves(SECOND)


@pytest.fixture
def model(tmp_path):
    return write_ncnn(tmp_path, LINES, tagged(FIRST) + raw(BIAS) + tagged(SECOND))


def weights_of(report):
    return report.destination.with_suffix(".bin").read_bytes()


@pytest.mark.parametrize("suffix", [".param", ".bin"])
def test_either_file_converts_the_pair(model, suffix):
    report = narrowcast.convert(model.with_suffix(suffix))
    assert report.destination.name == f"m.fp16.ncnn{suffix}"
    assert weights_of(report) == CONVERTED
    assert report.destination.with_suffix(".param").read_text() == model.read_text()


def test_bfloat16_is_written_and_read(model):
    first, second = (values.astype(ml_dtypes.bfloat16) for values in (FIRST, SECOND))
    tag = bytes.fromhex("838b3401")
    narrow = narrowcast.convert(model, to="bfloat16")
    assert (
        weights_of(narrow) == tag + first.tobytes() + bytes(2) + raw(BIAS) + tag + second.tobytes()
    )
    wide = narrowcast.convert(narrow.destination, to="float32")
    assert weights_of(wide) == tagged(first) + raw(BIAS) + tagged(second)
    inputs = {"x": np.linspace(-1, 1, 5, dtype="f4")}
    results = (run_ncnn(report.destination, inputs, "y") for report in (narrow, wide))
    np.testing.assert_array_equal(*results)


def test_ncnn_runs_the_result(model):
    inputs = {"x": np.linspace(-1, 1, 5, dtype="f4")}
    result = run_ncnn(narrowcast.convert(model).destination, inputs, "y")
    np.testing.assert_allclose(result, run_ncnn(model, inputs, "y"), rtol=1e-2)


def test_back_to_float32(model):
    report = narrowcast.convert(narrowcast.convert(model).destination, to="float32")
    assert weights_of(report) == tagged(FIRST.astype("f2")) + raw(BIAS) + tagged(
        SECOND.astype("f2")
    )


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace(" ", "\t").rstrip(),
        lambda text: text.replace("\n", " \n\n"),
        lambda text: text.replace(" 2=15", "\n  2=15"),
        lambda text: text.replace(" 0=2", ' 5="a 0=9 b" 0=2'),
        lambda text: text.replace("second", "first"),
        lambda text: text + "Leftover beyond the count\n",
    ],
)
def test_sloppy_text_gives_the_same_weights(model, respell):
    model.write_bytes(respell(model.read_text()).encode())
    assert weights_of(narrowcast.convert(model)) == CONVERTED


@pytest.mark.parametrize(
    "options",
    [{"keep": "second"}, {"keep": "sec*.weight"}, {"keep": "second", "force": "*"}],
)
def test_layers_and_weights_can_be_kept(model, options):
    report = narrowcast.convert(model, **options)
    assert weights_of(report) == halves(FIRST) + raw(BIAS) + tagged(SECOND)


@pytest.mark.parametrize("scale", [1e6, 1e-8])
def test_what_does_not_fit_stays_wide(tmp_path, scale):
    source = write_ncnn(tmp_path, LINES, tagged(FIRST) + raw(BIAS) + tagged(SECOND * scale))
    report = narrowcast.convert(source)
    assert weights_of(report) == halves(FIRST) + raw(BIAS) + tagged(SECOND * scale)
    assert "flow float16" in report.decisions[-1].reason


@pytest.mark.parametrize(
    "first", [bytes.fromhex("384b0d00") + bytes(range(16)), b"\1\0\0\0" + bytes(1024 + 16)]
)
def test_quantized_blobs_pass_through(tmp_path, first):
    source = write_ncnn(tmp_path, LINES, first + raw(BIAS) + tagged(SECOND))
    assert weights_of(narrowcast.convert(source)) == first + raw(BIAS) + halves(SECOND)


def test_compare_reads_both(model):
    comparison = narrowcast.compare(model, narrowcast.convert(model).destination)
    assert comparison.passed
    assert {d.name for d in comparison.differences} == {
        "first.weight",
        "first.bias",
        "second.weight",
    }


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("InnerProduct second", "Mystery second", "'second' of type 'Mystery'"),
        ("InnerProduct second 1 1 h y", "Gemm second 1 1 h y 18=400", "quantized in blocks"),
        ("2=6", "2=6.0", "parameter 2 is not an integer"),
        ("2=6", "2=-6", "size of -6"),
        ("2=6", "2=4000000000000", "ends inside the weights of layer 'second'"),
        ("2=6", "2=5", "4 bytes are left"),
        ("3 3\n", "999999999 3\n", "promises 999,999,999"),
        ("second 1 1", "second 9 1", "line 5"),
        ("7767517", "hello", "does not start with"),
    ],
)
def test_bad_text_is_refused(model, old, new, message):
    model.write_text(model.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        narrowcast.convert(model)
    assert len(list(model.parent.iterdir())) == 2


def test_other_refusals(model):
    with pytest.raises(InputError, match="cannot go from float32 to float64"):
        narrowcast.convert(model, to="float64")
    with pytest.raises(DestinationError, match="is the source"):
        narrowcast.convert(model, model.with_suffix(".bin"), overwrite=True)
    model.with_name("out.bin").write_bytes(b"mine")
    with pytest.raises(DestinationError, match="exists"):
        narrowcast.convert(model, model.with_name("out.param"))
    assert not model.with_name("out.param").exists()
    model.with_suffix(".bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="Git LFS"):
        narrowcast.convert(model)
    model.with_suffix(".bin").unlink()
    with pytest.raises(MissingFileError, match=r"m\.ncnn\.bin"):
        narrowcast.convert(model)


def test_damage_gives_our_errors_or_a_readable_result(model):
    readable = 0
    for text in damaged_copies(model.read_bytes(), 200):
        model.write_bytes(text)
        if result := convert_damaged(model):
            assert narrowcast.compare(model, result).passed
            readable += 1
    assert 0 < readable < 200
