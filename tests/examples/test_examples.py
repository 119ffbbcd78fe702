import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from support.rounding import assert_same, every_pattern, probes, wide

import narrowcast
from narrowcast.numeric.formats import FLOAT16, FLOAT32

EXAMPLES = Path(__file__).parents[2] / "examples"
STRONGEST_CHANNEL = """
<ir_version: 8, opset_import: ["": 17]>
strongest (float16[1, 3, 8, 8] x) => (float16[1, 3, 1, 1] y) { y = GlobalAveragePool(x) }
"""


def test_classify(tmp_path):
    onnx.save(onnx.parser.parse_model(STRONGEST_CHANNEL), tmp_path / "m.onnx")
    Image.new("RGB", (40, 30), "lime").save(tmp_path / "p.jpg")
    (tmp_path / "labels").write_text("red\ngreen\nblue\n")
    command = [sys.executable, EXAMPLES / "classify.py", "m.onnx", "p.jpg", "--labels", "labels"]
    lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert [line.split()[1] for line in lines] == ["green", "blue", "red"]


@pytest.mark.skipif(not shutil.which("dotnet"), reason="needs the .NET SDK")
def test_system_half_has_our_bits(tmp_path):
    shutil.copytree(EXAMPLES / "half_tensor", tmp_path, dirs_exist_ok=True)
    offline = {"DOTNET_CLI_TELEMETRY_OPTOUT": "1", "DOTNET_CLI_WORKLOAD_UPDATE_NOTIFY_DISABLE": "1"}

    def dotnet(*arguments):
        subprocess.run(["dotnet", *arguments], cwd=tmp_path, env=os.environ | offline, check=True)

    dotnet("build", "--output", "out", "--source", ".", "--disable-build-servers")
    noise = np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8)
    picture = narrowcast.image(Image.fromarray(noise), tmp_path / "picture")
    inputs = {"halves": every_pattern(FLOAT16), "floats": probes(FLOAT32, FLOAT16)}
    for name, values in inputs.items():
        (tmp_path / name).write_bytes(narrowcast.to_bytes(values, values.dtype))

    for name, values in (inputs | {"picture": picture.ravel()}).items():
        verb, to = ("narrow", "float16") if name == "floats" else ("widen", "float32")
        dotnet("out/HalfTensor.dll", verb, name, "result")
        theirs = narrowcast.from_bytes((tmp_path / "result").read_bytes(), to)
        assert_same(theirs, wide(narrowcast.cast(values, to, overflow="ieee")))
