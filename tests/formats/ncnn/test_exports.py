"""Networks that pnnx itself exports, against its own float16 files."""

import shutil
import subprocess
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser
from support.pairs import run_ncnn

import narrowcast

# Each is the shape of its input, its body, and the shapes of its weights.
NETWORKS = {
    "residual": (
        [1, 3, 8, 8],
        """
        a = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
        b = Relu (a)
        c = Conv <pads = [1, 1, 1, 1], group = 5> (b, w2)
        d = Add (a, c)
        e = GlobalAveragePool (d)
        f = Flatten (e)
        y = Gemm <transB = 1> (f, w3, b3)
        """,
        {"w1": (5, 3, 3, 3), "b1": (5,), "w2": (5, 1, 3, 3), "w3": (7, 5), "b3": (7,)},
    ),
    "attention": (
        [1, 6, 8],
        """
        n = LayerNormalization (x, gain, shift)
        q = MatMul (n, wq)
        k = MatMul (n, wk)
        t = Transpose <perm = [0, 2, 1]> (k)
        s = MatMul (q, t)
        p = Softmax <axis = -1> (s)
        y = MatMul (p, n)
        """,
        {"gain": (8,), "shift": (8,), "wq": (8, 8), "wk": (8, 8)},
    ),
    "lstm": (
        [1, 6, 8],
        """
        t = Transpose <perm = [1, 0, 2]> (x)
        h = LSTM <hidden_size = 5> (t, w, r, b)
        axes = Constant <value = int64[1] {1}> ()
        s = Squeeze (h, axes)
        y = Transpose <perm = [1, 0, 2]> (s)
        """,
        {"w": (1, 20, 8), "r": (1, 20, 5), "b": (1, 40)},
    ),
}


def export(folder, network):
    """With pnnx's program alone: its Python package needs torch."""
    if not (package := find_spec("pnnx")):
        pytest.skip("pnnx is not installed")
    program = shutil.which("pnnx", path=package.submodule_search_locations[0])
    (shape, body, weights), rng = NETWORKS[network], np.random.default_rng(0)
    header = f'<ir_version: 8, opset_import: ["": 17]> net (float{shape} x) => (float[] y)'
    model = parser.parse_model(f"{header} {{{body}}}")
    for name, size in weights.items():
        values = rng.normal(0, 0.3, size).astype("f4")
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    onnx.save(onnx.shape_inference.infer_shapes(model), folder / "m.onnx")
    for options in (["fp16=1", "ncnnbin=theirs.bin"], ["fp16=0"]):
        subprocess.run([program, "m.onnx", *options], cwd=folder, check=True, capture_output=True)
    return {"in0": rng.normal(size=shape[1:]).astype("f4")}


@pytest.mark.parametrize("network", NETWORKS)
def test_close_and_no_larger_than_pnnx_makes_it(tmp_path, network):
    inputs, source = export(tmp_path, network), tmp_path / "m.ncnn.param"
    result = narrowcast.convert(source).destination
    got, expected = (run_ncnn(param, inputs, "out0") for param in (result, source))
    assert 0 < np.linalg.norm(got - expected) < 1e-2 * np.linalg.norm(expected)
    assert result.with_suffix(".bin").stat().st_size <= (tmp_path / "theirs.bin").stat().st_size

    pair = tmp_path / "m.pnnx.param"
    converted = narrowcast.convert(pair).destination
    assert converted.read_text() == pair.read_text().replace(")f32", ")f16")
    onnx.checker.check_model(narrowcast.convert(pair, tmp_path / "graph.onnx").destination)
