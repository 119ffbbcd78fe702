import zipfile

import ml_dtypes
import numpy as np
import pytest
from support.damage import convert_damaged, damaged_copies
from support.pairs import write_pnnx
from support.pnnx_models import ALL_TYPES, LINEAR, WEIGHT, all_types, linear

import narrowcast
from narrowcast.errors import InputError


def members(param):
    with zipfile.ZipFile(param.with_suffix(".bin")) as archive:
        # pnnx's own reader takes neither compression nor data descriptors.
        assert not any(e.compress_type or e.flag_bits & 8 for e in archive.infolist())
        return {name: archive.read(name) for name in archive.namelist()}


def words(param):
    return param.with_suffix(".param").read_text("utf-8").split()


@pytest.mark.parametrize("suffix", [".param", ".bin"])
@pytest.mark.parametrize(("code", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_weights_and_operands_convert(tmp_path, suffix, code, dtype):
    source = linear(tmp_path)
    result = narrowcast.convert(source.with_suffix(suffix), to=code).destination
    assert members(result) == {"fc.weight": WEIGHT.astype(dtype).tobytes()}
    assert words(result) == [word.replace("f32", code) for word in words(source)]


def test_all_types_and_parameters_survive(tmp_path):
    source = all_types(tmp_path)
    copy = narrowcast.convert(source, to="keep").destination
    assert (members(copy), words(copy)) == (members(source), words(source))
    moved = {f"größe.w.{c}": ALL_TYPES[c].astype("f2").tobytes() for c in ("f32", "f64", "bf16")}
    result = narrowcast.convert(source).destination
    assert members(result) == members(source) | moved
    assert narrowcast.compare(source, result).passed


def test_crlf_gives_the_same_files(tmp_path):
    source = linear(tmp_path)
    clean = narrowcast.convert(source, tmp_path / "a.pnnx.param").destination
    source.write_bytes(source.read_text().replace("\n", "\r\n").encode())
    result = narrowcast.convert(source).destination
    assert (result.read_bytes(), members(result)) == (clean.read_bytes(), members(clean))


def test_an_operator_stays_wide_with_its_weight(tmp_path):
    report = narrowcast.convert(linear(tmp_path, WEIGHT * 1e6))
    assert {"@weight=(3,4)f32", "#0=(?,4)f16", "#1=(?,3)f32"} <= set(words(report.destination))
    assert {d.reason for d in report.decisions if not d.converted} == {"values overflow float16"}


def test_parameters_that_hold_types_and_numbers(tmp_path):
    lines = [
        "pnnx.Input in 0 1 0 #0=(4)i64",
        "Tensor.to to 1 1 0 1 dtype=torch.float #0=(4)i64 #1=(4)f32",
        "Tensor.slice cut 1 1 1 2 end=2147483647 #1=(4)f32 #2=(4)f32",
        "pnnx.Expression mask 1 1 2 3 expr=mul(@0,-1.000000e9) #2=(4)f32 #3=(4)f32",
    ]
    result = narrowcast.convert(write_pnnx(tmp_path, lines, {})).destination
    assert {"#0=(4)i64", "dtype=torch.half", "#2=(4)f16", "#3=(4)f32"} <= set(words(result))


def test_weights_only_leaves_operands(tmp_path):
    result = narrowcast.convert(linear(tmp_path), weights_only=True).destination
    assert [word for word in words(result) if "f16" in word] == ["@weight=(3,4)f16"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("(3,4)f32", "(3,4)f99", "no known shape and type"),
        ("(3,4)f32", "(3,?)f32", "impossible shape"),
        ("(3,4)f32", "(3000000,4000000)f32", "holds 48 bytes"),
        ("@weight", "@other", "'fc.other' is missing"),
        ("fc 1 1 0 1", "fc 1 1 2 1", "'2' is used before it is produced"),
        ("2 1 1 1 2", "2 1 1 1 0", "'0' is produced twice"),
    ],
)
def test_bad_text_is_refused(tmp_path, old, new, message):
    source = linear(tmp_path)
    source.write_text(source.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        narrowcast.convert(source)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-30], "not a whole ZIP"),
        (lambda data: b"", "is missing"),
        (lambda data: data.replace(WEIGHT.tobytes()[:4], bytes(4)), "fails its checksum"),
        (lambda data: b"XX" + data[2:], "not where the archive says"),
    ],
)
def test_bad_archives_are_refused(tmp_path, damage, message):
    archive = linear(tmp_path).with_suffix(".bin")
    archive.write_bytes(damage(archive.read_bytes()))
    with pytest.raises(InputError, match=message):
        narrowcast.convert(archive)


def test_overlapping_members_are_refused(tmp_path):
    source = linear(tmp_path)
    with zipfile.ZipFile(source.with_suffix(".bin"), "w") as archive:
        archive.writestr("fc.weight", WEIGHT.tobytes())
        archive.writestr("twin", WEIGHT.tobytes())
        archive.getinfo("twin").header_offset = 0
    with pytest.raises(InputError, match="overlaps"):
        narrowcast.convert(source)


def test_a_type_that_pnnx_lacks_is_refused(tmp_path):
    with pytest.raises(InputError, match="cannot go from float32 to float8"):
        narrowcast.convert(linear(tmp_path), to="e4m3")


def test_a_repacked_archive_comes_out_as_pnnx_reads_it(tmp_path):
    source = write_pnnx(tmp_path, LINEAR, {"fc.weight": WEIGHT}, zipfile.ZIP_DEFLATED)
    result = narrowcast.convert(source).destination
    assert members(result) == {"fc.weight": WEIGHT.astype("f2").tobytes()}


@pytest.mark.parametrize("suffix", [".param", ".bin"])
def test_damage_gives_our_errors_or_the_same_weights(tmp_path, suffix):
    file, readable = linear(tmp_path).with_suffix(suffix), 0
    for data in damaged_copies(file.read_bytes(), 200):
        file.write_bytes(data)
        if result := convert_damaged(file):
            [stored] = members(result).values()
            assert stored in (WEIGHT.tobytes(), WEIGHT.astype("f2").tobytes())
            readable += 1
    assert 0 < readable < 200
