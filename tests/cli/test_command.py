"""The command as users meet it: exit statuses, messages and default names."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from support.onnx_models import dense, normal

from narrowcast.cli import commands


def narrowcast(line):
    return CliRunner().invoke(commands, line.split(), catch_exceptions=False)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(dense("h = MatMul(x, W) y = MatMul(h, W)", W=normal(32, 32, scale=200)), "m.onnx")
    np.save("t.npy", normal(4))
    return tmp_path


def test_the_summary_says_what_was_done():
    result = narrowcast("convert m.onnx")
    assert (result.exit_code, result.stderr) == (0, "")
    for phrase in (
        "m.fp16.onnx",
        "1 of 2 MatMul-like",
        "measured values",
        "made-up inputs",
        "y: error",
    ):
        assert phrase in result.stdout
    assert "Not verified" in narrowcast("convert m.onnx --no-verify --overwrite").stdout


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ("--to BF16", "m.bf16.onnx"),
        ("-o .", "m.fp16.onnx"),
        ("-o new/", "new/m.fp16.onnx"),
        ("--to half --to int32", "m.fp16-int32.onnx"),
    ],
)
def test_default_names(folder, options, name):
    assert narrowcast(f"convert m.onnx {options}").exit_code == 0
    assert (folder / name).exists()


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("convert absent.onnx", 1, "absent.onnx: no such file"),
        ("convert m.onnx -o m.onnx --overwrite", 1, "is the source"),
        ("convert m.onnx --keep nothing", 1, "matches nothing"),
        ("convert m.onnx --inputs t.npy", 1, "t.npy: input 'x' has shape"),
        ("convert m.onnx --plan t.npy", 1, "not a plan"),
        ("convert m.onnx --to float13", 2, "unknown type"),
        ("convert m.onnx --to float16 --to bfloat16", 2, "two targets"),
        ("convert m.onnx --tolerance -1", 2, "tolerance"),
        ("convert m.onnx --device tpu", 2, "unknown device"),
        ("convert m.onnx --to fp8", 2, "for a checkpoint, fp8-block"),
        ("convert m.onnx --to nvfp4", 2, "does not apply to ONNX models; convert the model's"),
        ("convert t.npy --to nvfp4 --to mxfp4", 2, "one scaled format"),
        ("convert t.npy --opset 20", 2, "--opset does not apply"),
        ("convert m.onnx --layout NCHW:NHWC", 2, "does not apply to ONNX"),
        ("convert m.onnx -o m.npy", 2, "cannot be written as"),
        ("convert m.onnx --report r.txt", 2, ".json or .html"),
        ("convert t.npy --io convert", 2, "does not apply to tensor files"),
    ],
)
def test_a_refusal_is_one_line_and_leaves_nothing(folder, line, status, message):
    result = narrowcast(line)
    assert (result.exit_code, result.stderr.count("\n")) == (status, 1)
    assert message in result.stderr
    assert {path.name for path in folder.iterdir()} == {"m.onnx", "t.npy"}


def test_a_type_in_the_name_is_replaced(folder):
    assert narrowcast("convert t.npy").exit_code == 0
    assert narrowcast("convert t.fp16.npy --to bf16").exit_code == 0
    assert sorted(path.name for path in folder.glob("t.*")) == ["t.bf16.npy", "t.fp16.npy", "t.npy"]


def test_an_existing_destination_needs_overwrite(folder):
    (folder / "m.fp16.onnx").write_text("old")
    assert "--overwrite" in narrowcast("convert m.onnx").stderr
    assert (folder / "m.fp16.onnx").read_text() == "old"
    assert narrowcast("convert m.onnx --overwrite").exit_code == 0


def test_a_forced_miss_is_written_and_compare_fails_on_it(folder):
    result = narrowcast("convert m.onnx --force * --report r.json")
    assert result.exit_code == 1 and "--force" in result.stderr
    report = json.loads((folder / "r.json").read_text(), parse_constant=pytest.fail)
    assert (report["version"], report["verification"]["status"]) == (2, "failed")
    compared = narrowcast("compare m.onnx m.fp16.onnx")
    assert compared.exit_code == 1 and "First goes wrong at y_node" in compared.stdout
    assert narrowcast("compare m.onnx m.onnx").exit_code == 0


def test_names_cannot_steer_the_terminal():
    model = onnx.load("m.onnx")
    model.graph.node[1].name = "\x1b[2J[bold]evil\n"
    onnx.save(model, "m.onnx")
    assert r"\x1b[2J[bold]evil\n" in narrowcast("convert m.onnx").stdout


def test_nothing_is_recorded_elsewhere(folder):
    (home := folder / "home").mkdir()
    places = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(home))
    environment = {k: v for k, v in os.environ.items() if not k.startswith("ORT_") and k != "CI"}
    command = [sys.executable, "-m", "narrowcast", "convert", "m.onnx"]
    subprocess.run(command, check=True, env=environment | places)
    assert list(home.iterdir()) == []


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_progress_shows_on_a_terminal():
    reader, terminal = os.openpty()
    command = [sys.executable, "-m", "narrowcast", "convert", "m.onnx"]
    subprocess.run(command, stderr=terminal, check=True, env={**os.environ, "TERM": "xterm"})
    assert b"Writing" in os.read(reader, 1 << 16)
