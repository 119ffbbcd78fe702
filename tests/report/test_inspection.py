import json
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from safetensors.numpy import save_file

import narrowcast
from narrowcast.numeric.formats import FORMATS
from narrowcast.numeric.stats import count_exponents
from narrowcast.report.inspection import bars, text

RANDOM = np.random.default_rng(0)
TENSORS = {
    "fine": RANDOM.standard_normal((700, 500), np.float32),
    "huge": np.array([1e-9, 1e-6, 1, 2, 60000, 65520, -1e9, 0], np.float32),
    "tiny": np.full(4, 1e-7, np.float32),
    "broken\x1b[2J": np.array([np.nan, -np.inf], np.float32),
    "ids": np.array([-3, 2**40]),
    "half": np.ones(3, np.float16),
    "empty": np.zeros((0, 2), np.float32),
    "mask": np.ones(5, bool),
}


@pytest.fixture
def source(tmp_path):
    save_file(TENSORS, tmp_path / "m.safetensors")
    return tmp_path / "m.safetensors"


def exponents_of(values):
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float64).ravel()
    exponents = np.frexp(wide[np.isfinite(wide) & (wide != 0)])[1] - 1
    return Counter(exponents.clip(-1023).tolist())


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_exponents_agree_with_frexp(format):
    data = np.random.default_rng(1).bytes(5003 * format.itemsize) + bytes(8)
    parts = np.split(np.frombuffer(data, format.dtype), [13, 13])
    assert list(count_exponents(data, [*map(len, parts)], format)) == [*map(exponents_of, parts)]


def test_facts_the_worst_first(source):
    result = narrowcast.inspect(source)
    huge, tiny, broken, fine = result.tensors[:4]
    assert [tensor.name for tensor in result.problems] == ["huge", "tiny"]
    assert (huge.overflowed, huge.vanished, huge.lowest, huge.highest) == (2, 1, -1e9, 65520)
    assert "overflow" in huge.problem and "underflow" in tiny.problem
    assert (broken.nonfinite, broken.lowest, broken.smallest) == (2, None, None)
    exact = TENSORS["fine"].astype(float)
    error = np.linalg.norm(exact - exact.astype(np.float16)) / np.linalg.norm(exact)
    assert (fine.error, fine.exponents) == (pytest.approx(error), exponents_of(exact))
    assert [(share.type, share.tensors) for share in result.types] == [
        ("float32", 5),
        ("int64", 1),
        ("float16", 1),
        ("bool", 1),
    ]
    assert result.size == source.stat().st_size
    assert result.bytes_before - result.bytes_after == 2 * (700 * 500 + 2)
    assert bars(huge, parts=3, levels=2) == [1, 1, 0, 2, 1, 2]


def test_other_targets(source):
    result = narrowcast.inspect(source, to=["bf16", "int32"])
    assert [(t.name, t.target, t.highest) for t in result.problems] == [("ids", "int32", 2**40)]
    assert "1 of 7 tensors would not fit bfloat16 and int32" in text(result)


def test_the_command(source):
    command = [sys.executable, "-X", "utf8", "-m", "narrowcast", "inspect", source]
    shown = subprocess.check_output(command, encoding="utf-8")
    assert "2 of 5 tensors would not fit float16" in shown
    assert "broken\\x1b[2J  (2 infinite or NaN)" in shown and "\x1b" not in shown
    document = json.loads(subprocess.check_output([*command, "--json"]))
    assert {tensor["name"] for tensor in document["tensors"]} == set(TENSORS)
    assert document["tensors"][1]["exponents"] == {"-24": 4}


def test_thousands_of_tensors_fit_a_screen(tmp_path):
    tensors = {f"w{i}": RANDOM.standard_normal(8, np.float32) for i in range(4900)}
    tensors |= {f"epsilon{i:02}": np.array(1e-12, np.float32) for i in range(99)}
    save_file(tensors | {"outlier": np.array([1, 1e6], np.float32)}, tmp_path / "m.safetensors")
    result = narrowcast.inspect(tmp_path / "m.safetensors")
    shown = text(result)
    assert shown.count("\n") < 40
    assert (
        shown.index("outlier") < shown.index("epsilon00 and 98 like it") < shown.index("4,877 more")
    )
    assert text(result, everything=True).count("\n") > 5000


def test_a_file_without_tensors(tmp_path):
    save_file({}, tmp_path / "m.safetensors")
    result = narrowcast.inspect(tmp_path / "m.safetensors", report=tmp_path / "m.html")
    assert "No tensor would move" in text(result)
    assert "No tensor would move" in (tmp_path / "m.html").read_text(encoding="utf-8")
