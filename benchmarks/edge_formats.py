"""TOSA, pnnx and ncnn models beside a safetensors file of the same weights.

No other tool converts these files: pnnx writes float16 only while it exports from the source
model. So the peers are our own safetensors path, and NumPy reading, casting and writing as much.
"""

import sys
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import numpy.typing as npt
from safetensors.numpy import save_file

import narrowcast
from benchmarks.harness import NARROWCAST, best, process, table
from narrowcast.formats.tosa.schema import OPERATOR_CODES, TYPE_NAMES
from narrowcast.formats.tosa.writer import encode
from narrowcast.storage.stream import write

type Weights = list[npt.NDArray[np.float32]]  # a chain of square dense layers
SIZES = {"small": (4, 64), "large": (64, 1024), "deep": (2000, 64)}  # layers, width
NUMPY = "import sys, numpy as n; n.fromfile(sys.argv[1], 'f4').astype('f2').tofile(sys.argv[2])"


def run(scratch: Path) -> None:
    for label, (layers, width) in SIZES.items():
        rng = np.random.default_rng(0)
        weights = [
            rng.standard_normal((width, width), np.float32) / width**0.5 for _ in range(layers)
        ]
        rows = [_timed(name, make(scratch, weights), suffix) for name, make, suffix in CASES]
        plain = scratch / "weights.raw"
        np.stack(weights).tofile(plain)
        peer = process([sys.executable, "-c", NUMPY, plain, scratch / "out.raw"])
        rows.append(["NumPy, on bare bytes", peer.seconds, peer.peak_mib, ""])
        title = f"{label}: {layers:,} layers, {plain.stat().st_size / 2**20:.3g} MiB"
        table(title, ["Format", "Command, s", "Peak MiB", "API, s"], rows)


def _timed(name: str, source: Path, suffix: str) -> list[object]:
    destination = source.with_name(f"out{suffix}")

    def clear() -> None:
        for old in source.parent.glob("out.*"):
            old.unlink()

    command = process(
        [NARROWCAST, "convert", source, "-o", destination, "--no-verify"], before=clear
    )
    api = best(partial(narrowcast.convert, source, destination, verify=False), before=clear)
    return [name, command.seconds, command.peak_mib, api]


def _safetensors(folder: Path, weights: Weights) -> Path:
    save_file({f"fc{i}": weight for i, weight in enumerate(weights)}, folder / "m.safetensors")
    return folder / "m.safetensors"


def _param(path: Path, lines: list[str]) -> Path:
    path.write_text("\n".join(["7767517", f"{len(lines)} {len(lines)}", *lines, ""]))
    return path


def _ncnn(folder: Path, weights: Weights) -> Path:
    (folder / "m.ncnn.bin").write_bytes(b"".join(bytes(4) + w.tobytes() for w in weights))
    lines = [
        f"InnerProduct fc{i} 1 1 {i} {i + 1} 0={len(w)} 2={w.size}" for i, w in enumerate(weights)
    ]
    return _param(folder / "m.ncnn.param", ["Input in 0 1 0", *lines])


def _pnnx(folder: Path, weights: Weights) -> Path:
    width = len(weights[0])
    lines = [f"pnnx.Input in 0 1 0 #0=(1,{width})f32"]
    with zipfile.ZipFile(folder / "m.pnnx.bin", "w") as archive:
        for i, weight in enumerate(weights):
            archive.writestr(f"fc{i}.weight", weight.tobytes())
            types = f"@weight=({width},{width})f32 #{i}=(1,{width})f32 #{i + 1}=(1,{width})f32"
            lines.append(f"nn.Linear fc{i} 1 1 {i} {i + 1} bias=False {types}")
    return _param(folder / "m.pnnx.param", [*lines, f"pnnx.Output out 1 0 {len(weights)}"])


def _tosa(folder: Path, weights: Weights) -> Path:
    tensors, operators, row = [], [], [1, 1, len(weights[0])]

    def add(op: str, inputs: list[str], shape: list[int], data: bytes = b"") -> str:
        name, code = f"t{len(tensors)}", OPERATOR_CODES[op]
        tensors.append(
            {"name": name, "shape": shape, "type": TYPE_NAMES.index("float32"), "data": data}
        )
        operators.append(
            {
                "op": code,
                "attribute_type": code,
                "attribute": {},
                "inputs": inputs,
                "outputs": [name],
            }
        )
        return name

    x = first = add("CONST", [], row)
    operators.clear()  # it is the input
    zero = add("CONST", [], [1], bytes(4))
    for weight in weights:
        factor = add("CONST", [], [1, *weight.shape], weight.tobytes())
        x = add("TANH", [add("MATMUL", [x, factor, zero, zero], row)], row)
    block = {
        "name": "main",
        "operators": operators,
        "tensors": tensors,
        "inputs": [first],
        "outputs": [x],
    }
    version = {"major": 1, "minor": 0, "patch": 0, "draft": False}
    write(
        folder / "m.tosa",
        encode({"version": version, "regions": [{"name": "main", "blocks": [block]}]}),
    )
    return folder / "m.tosa"


CASES: list[tuple[str, Callable[[Path, Weights], Path], str]] = [
    ("TOSA, static rules", _tosa, ".tosa"),
    ("ncnn", _ncnn, ".ncnn.param"),
    ("pnnx", _pnnx, ".pnnx.param"),
    ("pnnx to ONNX", _pnnx, ".onnx"),
    ("safetensors", _safetensors, ".safetensors"),
]
