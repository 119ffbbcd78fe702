"""The jobs whose reports are kept in tests/report/stored/, and a readable listing of a result.

The reports and listings were written by the release of each format version, so never edit a job.
To add one, or a version, run from the root of the repository:

    PYTHONPATH=src:tests python -m support.stored_plans VERSION THAT_RELEASE/src
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper
from support import tosa_graphs
from support.onnx_models import build, dense, normal

STORED = Path(__file__).parents[1] / "report" / "stored"
LOWEST = float(np.finfo(np.float32).min)
NUMBERS = {"zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "root": 2**0.5, "eps": 1e-5}


def convolution():
    body = "c = Conv(x, K) r = LeakyRelu(c) y = MaxPool<kernel_shape=[2, 2]>(r)"
    text = f"g (float[1,4,8,8] x) => (float[1,4,5,5] y) {{ {body} }}"
    return build(text, opset=22, K=normal(4, 4, 3, 3))


def lookup():
    return dense("e = Gather(W, i) y = MatMul(e, W)", inputs="int64[N] i")


def block():
    """A transformer's block as old exporters spell it: a mask, a layer norm, GELU, an RMS norm."""
    body = """h = MatMul(x, W) t = Transpose<perm=[0, 2, 1]>(h) s = MatMul(h, t)
        mask = Where(keep, zero, lowest) a = Add(s, mask) p = Softmax<axis=-1>(a) o = MatMul(p, h)
        mean = ReduceMean<axes=[-1]>(o) c = Sub(o, mean) c2 = Pow(c, two)
        v = ReduceMean<axes=[-1]>(c2) e = Add(v, eps) d = Sqrt(e) n = Div(c, d) g = Mul(n, gain)
        u = MatMul(g, W) i = Div(u, root) f = Erf(i) j = Add(f, one) k = Mul(u, j) l = Mul(k, half)
        r = MatMul(l, W) r2 = Pow(r, two) rv = ReduceMean<axes=[-1]>(r2) re = Add(rv, eps)
        rd = Sqrt(re) rn = Div(r, rd) rg = Mul(rn, gain) y = MatMul(rg, W)"""
    arrays = NUMBERS | {"lowest": LOWEST, "gain": 1 + normal(32, scale=0.1)}
    arrays["W"] = normal(32, 32, scale=0.1, seed=1)
    inputs = "float[B,S,32] x, bool[B,1,S] keep"
    return dense(body, "float[B,S,32] y", inputs, opset=14, **arrays)


def padded():
    """One mask from integers, as BERT's is, and one that is zero."""
    body = """h = MatMul(x, W) t = Transpose<perm=[0, 2, 1]>(h) s = MatMul(h, t)
        f = Cast<to=1>(attention_mask) drop = Sub(one, f) mask = Mul(drop, far) a = Add(s, mask)
        p = Softmax<axis=-1>(a) o = MatMul(p, h) z = MatMul(o, t)
        idle = Sub(one, ones) none = Mul(idle, far) b = Add(z, none)
        q = Softmax<axis=-1>(b) y = MatMul(q, h)"""
    inputs = "float[2,6,32] x, int64[2,1,6] attention_mask"
    arrays = {"W": normal(32, 32, scale=0.1, seed=1), "ones": np.ones((2, 1, 6), np.float32)}
    return dense(body, "float[2,6,32] y", inputs, one=1.0, far=-10000.0, **arrays)


def loud_stream():
    """Its residual stream passes float16's limit."""
    body = """first = MatMul(x, W) h = MatMul(first, W) a = LayerNormalization(h, gain)
        u = MatMul(a, U) p = Relu(u) o = MatMul(p, V) r = Add(h, o)
        b = LayerNormalization(r, gain) y = MatMul(b, W)"""
    large = {"U": normal(32, 32, scale=20, seed=2), "V": normal(32, 32, scale=90, seed=3)}
    return dense(body, gain=4 + normal(32, scale=0.1), **large)


def long_product():
    return dense("y = MatMul(x, W)", inputs="float[N,4096] x", W=normal(4096, 32))


def sizes_read():
    body = """h = MatMul(x, W) s = Shape(h) n = Gather(s, first) u = Unsqueeze(n, axes)
        shape = Concat<axis=0>(u, rest) r = Reshape(h, shape) t = Transpose<perm=[0, 2, 1]>(r)
        ts = Shape(t) m = Gather(ts, last) f = Cast<to=1>(m) y = Div(t, f)"""
    integers = {"first": 0, "last": 2, "axes": [0], "rest": [-1, 4]}
    return dense(body, "float[N,4,8] y", **{k: np.array(v) for k, v in integers.items()})


def branches():
    body = """h = MatMul(x, W) y = If(flag) <
        then_branch = t () => (float[N,32] a) { e = Exp(h) a = MatMul(e, W) },
        else_branch = f () => (float[N,32] b) { b = Mul(h, huge) } >"""
    return dense(body, inputs="float[N,32] x, bool flag", huge=1e9)


def saved(make_model):
    def save(folder):
        onnx.save(make_model(), folder / "model.onnx")
        return folder / "model.onnx"

    return save


def onnx_folder(folder):
    """One model with external data, one with rewrites, and one that is only copied."""
    (folder := folder / "export").mkdir()
    body = "w = DequantizeLinear(q, s) h = MatMul(x, w) y = MatMul(h, W)"
    onnx.save(dense(body, q=np.ones((32, 32), np.int8), s=0.1), folder / "head_int8.onnx")
    onnx.save(block(), folder / "text_model.onnx")
    external = {"save_as_external_data": True, "location": "head.onnx_data"}
    onnx.save(dense("y = MatMul(x, W)"), folder / "head.onnx", **external)
    return folder


def tosa_graph(folder):
    return tosa_graphs.attention()[0].save(folder / "model.tosa", "y")


class Job(NamedTuple):
    make_source: Callable[[Path], Path]
    options: str = ""
    since: int = 1  # the first format version whose release could do it


JOBS = {
    "block": Job(saved(block)),
    "block at a newer opset": Job(saved(block), "--opset 23", since=2),
    "block for webgpu": Job(saved(block), "--device webgpu", since=2),
    "block for the cpu": Job(saved(block), "--device cpu", since=2),
    "block with overrides": Job(saved(block), "--keep u_node --force rv_node --io convert"),
    "weights only": Job(saved(block), "--weights-only --rounding toward-zero"),
    "padded": Job(saved(padded)),
    "loud stream": Job(saved(loud_stream)),
    "long product": Job(saved(long_product), "--device webgpu", since=2),
    "sizes read": Job(saved(sizes_read), "--device webgpu", since=2),
    "branches": Job(saved(branches)),
    "convolution": Job(saved(convolution), "--to bfloat16"),
    "lookup": Job(saved(lookup), "--to float16 --to int32 --io convert --keep y_node"),
    "onnx folder": Job(onnx_folder, since=2),
    "tosa": Job(tosa_graph),
}


def listing(folder):
    """The models below a folder, as lines. The order of nodes is left out."""
    lines = [f"{path.name}: {_digest(path.read_bytes())}" for path in folder.rglob("*.tosa")]
    for path in folder.rglob("*.onnx"):
        lines += (f"{path.name}: {line}" for line in _model_lines(onnx.load(path)))
    return sorted(lines)


def _model_lines(model):
    yield from (f"opset {entry.domain!r} {entry.version}" for entry in model.opset_import)
    yield from _graph_lines(model.graph)
    for function in model.functions:
        yield from (f"{function.name}: {line}" for line in _node_lines(function.node))


def _graph_lines(graph):
    for side, values in (("input", graph.input), ("output", graph.output)):
        for place, value in enumerate(values):
            yield f"{side} {place} {value.name} {onnx.helper.printable_type(value.type)}"
    yield from (f"{t.name} {_array(numpy_helper.to_array(t))}" for t in graph.initializer)
    yield from _node_lines(graph.node)


def _node_lines(nodes):
    for node in nodes:
        outputs, settings = ", ".join(node.output), []
        for attribute in node.attribute:
            value = attribute.ref_attr_name or onnx.helper.get_attribute_value(attribute)
            if isinstance(value, onnx.GraphProto):
                yield from (f"{outputs} {attribute.name}: {line}" for line in _graph_lines(value))
            elif isinstance(value, onnx.TensorProto):
                settings.append(f"{attribute.name}={_array(numpy_helper.to_array(value))}")
            else:
                settings.append(f"{attribute.name}={value}")
        yield f"{outputs} = {node.op_type}({', '.join([*node.input, *sorted(settings)])})"


def _array(array):
    values = array.tolist() if array.size <= 4 else _digest(array.tobytes())
    return f"{array.dtype}{list(array.shape)} {values}"


def _digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def store(name, version, release):
    report = stored_report(name, version)
    report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        source = JOBS[name].make_source(Path(scratch)).name
        (results := Path(scratch, "results")).mkdir()
        command = [sys.executable, "-m", "narrowcast", "convert", source, "-o", f"results/{source}"]
        command += ["--report", "report.json", *JOBS[name].options.split()]
        subprocess.run(command, cwd=scratch, env=os.environ | {"PYTHONPATH": release}, check=True)
        Path(scratch, "report.json").copy(report)
        assert json.loads(report.read_text())["version"] == version
        report.with_suffix(".txt").write_text("".join(f"{line}\n" for line in listing(results)))


def stored_report(name, version):
    return STORED / f"version_{version}" / f"{name.replace(' ', '_')}.json"


if __name__ == "__main__":
    version, release = int(sys.argv[1]), str(Path(sys.argv[2]).resolve())
    for name, job in JOBS.items():
        if job.since <= version and not stored_report(name, version).exists():
            store(name, version, release)
