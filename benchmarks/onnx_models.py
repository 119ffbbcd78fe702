"""ONNX conversion beside onnxconverter-common and ModelOpt's AutoCast."""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import narrowcast
from benchmarks.harness import CACHE, NARROWCAST, best, peer_python, process, table

EXAMPLE = Path(__file__).parent.parent / "examples" / "model.onnx"
COMMON = """
import sys, onnx
from onnxconverter_common import float16
onnx.save(float16.convert_float_to_float16(onnx.load(sys.argv[1]), keep_io_types=True), sys.argv[2])
"""
TARGETS = {
    "float16": [],
    "bfloat16": ["--to", "bfloat16"],
    "int32": ["--to", "int32"],
    "int64:float32": ["--to", "int64:float32"],
    "float16 and int32": ["--to", "float16", "--to", "int32"],
    "float16, weights only": ["--weights-only"],
}


def autocast(source: Path, out: Path) -> list[object]:
    python = peer_python("modelopt", "nvidia-modelopt[onnx]>=0.49")
    options = ["--onnx_path", source, "--output_path", out, "--keep_io_types"]
    return [python, "-m", "modelopt.onnx.autocast", *options]


def bert_base() -> Path:
    path = CACHE / "bert-base.onnx"
    if not path.exists():
        import torch
        import transformers

        class Encoder(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.bert = transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased")

            def forward(self, ids, mask):
                return self.bert(input_ids=ids, attention_mask=mask).last_hidden_state

        names, ones = ["input_ids", "attention_mask"], torch.ones(2, 16, dtype=torch.int64)
        axes = {name: {0: "batch", 1: "sequence"} for name in names}
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        settings = {"input_names": names, "dynamic_axes": axes, "opset_version": 17}
        torch.onnx.export(Encoder().eval(), (ones, ones), partial, dynamo=False, **settings)
        partial.rename(path)
    return path


def chain(path: Path, layers: int, width: int) -> Path:
    """MatMul, Add, Relu and LayerNormalization, `layers` times, with the weights in a data file."""
    block = np.random.default_rng(0).normal(0, width**-0.5, (width, width)).astype(np.float32)
    nodes, weights, data = [], [], path.with_suffix(".data")
    with data.open("wb") as file:
        for i in range(layers):
            weight = TensorProto(name=f"w{i}", dims=block.shape, data_type=TensorProto.FLOAT)
            weight.data_location = TensorProto.EXTERNAL
            for key, value in (("location", data.name), ("offset", file.tell())):
                weight.external_data.add(key=key, value=str(value))
            file.write(block)
            weights += weight, numpy_helper.from_array(np.ones(width, np.float32), f"g{i}")
            nodes += [
                helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"m{i}"]),
                helper.make_node("Add", [f"m{i}", f"x{i}"], [f"a{i}"]),
                helper.make_node("Relu", [f"a{i}"], [f"r{i}"]),
                helper.make_node("LayerNormalization", [f"r{i}", f"g{i}"], [f"x{i + 1}"]),
            ]
    first, last = (
        helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, ["n", width]) for i in (0, layers)
    )
    graph = helper.make_graph(nodes, "chain", [first], [last], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    path.write_bytes(model.SerializeToString())
    return path


def run(scratch: Path) -> None:
    out, bert = scratch / "out.onnx", bert_base()

    def clear() -> None:
        for path in scratch.glob("out.onnx*"):
            path.unlink()

    def timed(argv, repeats=3):
        result = process(argv, repeats, clear)
        return result.seconds, result.peak_mib

    def ours(source, *options, repeats=3):
        return timed([NARROWCAST, "convert", source, "-o", out, *options], repeats)

    rows = []
    for name, source in (("bert-base", bert), ("the example", EXAMPLE)):
        peers = {
            "onnxconverter-common": ([sys.executable, "-c", COMMON, source, out], 3),
            "AutoCast": (autocast(source, out), 1),
        }
        contenders = {
            "narrowcast --no-verify": lambda source=source: ours(source, "--no-verify"),
            "narrowcast": lambda source=source: ours(source),
            **{peer: lambda job=job: timed(*job) for peer, job in peers.items()},
        }
        for tool, measure in contenders.items():
            rows.append((name, tool, *measure(), out.stat().st_size / source.stat().st_size))
    table("ONNX to float16, whole process", ["Model", "Tool", "s", "MiB", "Size"], rows)

    half = narrowcast.convert(bert, scratch / "half.onnx", verify=False).destination
    jobs = {name: (bert, *options) for name, options in TARGETS.items()}
    jobs["float32, from float16"] = half, "--to", "float32"
    rows = [(n, ours(*job, "--no-verify")[0], ours(*job, repeats=1)[0]) for n, job in jobs.items()]
    table("Each target on bert-base, in seconds", ["Target", "--no-verify", "Verified"], rows)

    rows = []
    for name, source in (("bert-base", bert), ("the example", EXAMPLE)):
        converted = narrowcast.convert(source, scratch / "half.onnx", overwrite=True).destination
        calls = {
            "convert, unverified": lambda s=source: narrowcast.convert(s, out, verify=False),
            "convert": lambda s=source: narrowcast.convert(s, out),
            "inspect": lambda s=source: narrowcast.inspect(s),
            "compare": lambda s=source, c=converted: narrowcast.compare(s, c),
        }
        commands = (["inspect", source], ["compare", source, converted])
        rows.append(
            [name, *(best(call, 3, clear) for call in calls.values())]
            + [timed([NARROWCAST, *command])[0] for command in commands]
        )
    header = ["Model", *(f"API: {call}" for call in calls), "Command: inspect", "Command: compare"]
    table("The API and the other commands, in seconds", header, rows)

    sizes = {"10,000 nodes": (2_500, 16), "100,000 nodes": (25_000, 16), "5 GB": (75, 4096)}
    rows = [
        (name, *ours(chain(scratch / "chain.onnx", *size), "--no-verify", repeats=2))
        for name, size in sizes.items()
    ]
    table("Large models, with --no-verify", ["Model", "s", "MiB"], rows)
    onnx.checker.check_model(out)
