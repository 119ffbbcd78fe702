import io
import random
import re
import struct
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save
from support.damage import convert_damaged
from support.tensor_files import npy_bytes, safetensors_bytes, tree, weights

import narrowcast
from narrowcast import InputError


def written(write, *arrays, **named):
    buffer = io.BytesIO()
    write(buffer, *arrays, **named)
    return buffer.getvalue()


def npy(descr="'<f4'", shape="(1,)", data=bytes(4)):
    return npy_bytes(f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}", data)


def entry(first, last, dtype="F32", shape=(1,)):
    return {"dtype": dtype, "shape": shape, "data_offsets": [first, last]}


def archive(members, method=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as file:
        for name, data in members.items():
            file.writestr(name, data)
    return buffer.getvalue()


def with_directory_field(data, offset, value):
    """An archive whose last directory entry states another size or place."""
    at = data.rindex(b"PK\x01\x02") + offset
    return data[:at] + struct.pack("<I", value) + data[at + 4 :]


NPY = written(np.save, weights(3, 4))
NPZ = written(np.savez, a=weights(30), b=weights(30))
PACKED = written(np.savez_compressed, a=weights(30), b=np.zeros(10_000))
SAFETENSORS = save({"a": weights(3), "b": np.arange(2)}, {"format": "pt"})
GOOD = [(".npy", NPY), (".npz", NPZ), (".npz", PACKED), (".safetensors", SAFETENSORS)]
SIZE_FIELD, PLACE_FIELD = 24, 42

BAD = [
    (".npy", NPY[:-1], "cut short"),
    (".npy", NPY[:20], "cut short"),
    (".npy", NPY + NPY, "several arrays"),
    (".npy", NPZ, "ZIP archive"),
    (".npy", b"\x93NUMPY\x04\x00" + NPY[8:], "version"),
    (".npy", b"\x93NUMPY\x02\x00" + struct.pack("<I", 70_000) + bytes(70_000), "limit"),
    (".npy", npy(shape="(1000000, 1000000)"), "promises 4,000,000,000,000"),
    (".npy", npy(shape="(-1,)"), "impossible shape"),
    (".npy", npy(shape=f"(0, {2**70})"), "impossible shape"),
    (".npy", npy(shape="(" * 9000), "malformed"),
    (".npy", npy(shape="-" * 9000 + "1"), "malformed"),
    (".npy", npy(descr="print(1)"), "malformed"),
    (".npy", npy(descr="'O'"), "pickled"),
    (".npz", NPZ[:-30], "not a whole ZIP"),
    (".npz", NPY, r"a \.npy file"),
    (".npz", NPZ.replace(weights(30).tobytes()[:4], b"flip"), "checksum"),
    (".npz", PACKED[:80] + bytes(20) + PACKED[100:], "checksum"),
    (".npz", with_directory_field(PACKED, SIZE_FIELD, 100), "checksum"),
    (".npz", with_directory_field(PACKED, SIZE_FIELD, 2**31), "cannot hold"),
    (".npz", with_directory_field(NPZ, PLACE_FIELD, 0), "overlaps"),
    (".npz", with_directory_field(NPZ, PLACE_FIELD, 2**31), "not where"),
    (".npz", NPZ.replace(b"b.npy", b"a.npy"), "same name"),
    (".npz", archive({"a.npy": NPY[:-1], "b.npy": NPY}), "'a.npy': cut short"),
    (".npz", archive({"a.npy": NPY}, zipfile.ZIP_BZIP2), "method"),
    (".npz", archive({"model/data.pkl": b"."}), r"without any \.npy"),
    (".safetensors", SAFETENSORS[:-1], "cut short"),
    (".safetensors", SAFETENSORS[:12], "cut short"),
    (".safetensors", b"\x01", "cut short"),
    (".safetensors", SAFETENSORS + b"x", "too long"),
    (".safetensors", NPZ, "PyTorch"),
    (".safetensors", b"<!DOCTYPE html>", "web page"),
    (".safetensors", struct.pack("<Q", 2**50) + b"{}", "not safetensors"),
    (".safetensors", safetensors_bytes(b"[" * 100_000), "not a JSON"),
    (".safetensors", safetensors_bytes({"__metadata__": {"a": 1}}), "metadata"),
    (".safetensors", safetensors_bytes({"__metadata__": []}), "metadata"),
    (".safetensors", safetensors_bytes({"\ud800": entry(0, 4)}, bytes(4)), "not a JSON"),
    (".safetensors", safetensors_bytes({"a": entry(0, 2**42, shape=[2**40])}), "promises"),
    (
        ".safetensors",
        safetensors_bytes({"a": entry(0, 4), "b": entry(2, 6)}, bytes(6)),
        "'b' overlaps",
    ),
    (".safetensors", safetensors_bytes({"a": entry(4, 8)}, bytes(8)), "gap"),
    (".safetensors", safetensors_bytes({"a": entry(0, 8)}, bytes(8)), "8 bytes for F32"),
    (".safetensors", safetensors_bytes({"a": entry(0, 4, "F33")}, bytes(4)), "unknown type"),
    (".safetensors", safetensors_bytes({"a": entry(0, 4.0)}, bytes(4)), "malformed"),
    (".safetensors", safetensors_bytes({"a\nb": None}), "malformed"),
    (".bin", NPZ, "PyTorch"),
    (".gguf", b"GGUF\x03", "GGUF"),
]


@pytest.mark.parametrize(("suffix", "data", "cause"), BAD, ids=[f"{s} {c}" for s, _, c in BAD])
def test_one_line_names_the_file_and_the_cause(tmp_path, suffix, data, cause):
    (path := tmp_path / f"bad{suffix}").write_bytes(data)
    with pytest.raises(InputError) as caught:
        narrowcast.convert(path)
    file, _, message = str(caught.value).partition(": ")
    assert file == str(path) and "\n" not in message
    assert re.search(cause, message)
    assert tree(tmp_path) == {path.name: data}


@pytest.mark.parametrize(("suffix", "good"), GOOD, ids=[suffix for suffix, _ in GOOD])
def test_random_damage_is_converted_or_refused_cleanly(tmp_path, suffix, good):
    rng, path, out = random.Random(0), tmp_path / f"bad{suffix}", tmp_path / f"out{suffix}"
    converted = 0
    for _ in range(200):
        data = bytearray(good)
        data[rng.randrange(len(data))] = rng.choice(b"\0\xff019-[{\"',")
        path.write_bytes(data)
        # bfloat16 has float32's range, so a damaged value is no cause for a refusal.
        if convert_damaged(path, out, to="bfloat16"):
            assert narrowcast.compare(path, out).passed
            out.unlink()
            converted += 1
        assert list(tree(tmp_path)) == [path.name]
    assert 0 < converted < 200
