"""Reports as JSON, and as plans."""

import json
import math

import numpy as np
import pytest
from support.onnx_models import dense, normal
from support.stored_plans import block, stored_report

import narrowcast
from narrowcast import InputError, UsageError
from narrowcast.report.document import document, read_plan
from narrowcast.results import Decision, Difference, Report, Rewrite, Verification


def masked():
    body = "h = MatMul(x, W) m = Add(h, lowest) p = Softmax(m) y = MatMul(p, W)"
    return dense(body, lowest=np.where(normal(32) > 0, -3e38, 0).astype("f4"))


def test_rewrites_and_parts_come_back(tmp_path):
    decision = Decision("tensor", "w", "float32", "float16")
    rewrite = Rewrite("scale", "h", 0.125)
    check = Verification("failed", outputs=[Difference("y", math.inf)])
    parts = [
        Report("onnx", None, None, 2, 1, [decision], check, rewrites=[rewrite], part="a.onnx"),
        Report("onnx", None, None, 2, 2, [], part="b.onnx", copied="quantized already"),
    ]
    (path := tmp_path / "r.json").write_text(
        document(Report("", None, None, 4, 3, [], parts=parts))
    )
    assert json.loads(path.read_text(), parse_constant=pytest.fail)["version"] == 2
    replay = read_plan(path)[1].parts
    assert (replay["a.onnx"].plan, replay["a.onnx"].rewrites) == ((decision,), (rewrite,))
    assert replay["b.onnx"].plan is None


def test_a_plan_keeps_its_device(tmp_path):
    narrowcast.convert(masked(), device="cpu", verify=False, report=(path := tmp_path / "r.json"))
    assert narrowcast.convert(masked(), plan=path, verify=False).settings["device"] == "cpu"
    with pytest.raises(UsageError, match="another --device"):
        narrowcast.convert(masked(), plan=path, device="webgpu")


@pytest.mark.parametrize(
    "damage",
    [
        {"version": 3},
        {"parts": [1]},
        {"rewrites": [{"kind": "scale", "subject": "h", "figure": "inf"}]},
        {"settings": {"opset": "20"}},
        {"settings": {"device": "abacus"}},
    ],
)
def test_a_damaged_plan_is_refused(tmp_path, damage):
    plan = json.loads(stored_report("block", 1).read_text()) | damage
    (tmp_path / "p.json").write_text(json.dumps(plan))
    with pytest.raises(InputError, match="not a plan"):
        narrowcast.convert(block(), plan=tmp_path / "p.json")
