"""Public models converted to float16, and judged on other inputs than they were converted with."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnxruntime as ort

from benchmarks.accuracy.judge import Emulation, error
from benchmarks.accuracy.models import MODELS, Feeds, prepared
from benchmarks.harness import NARROWCAST, best, process, table
from benchmarks.onnx_models import autocast
from narrowcast.errors import UsageError
from narrowcast.formats.onnx.runner.providers import open_session, provider_named

TOKENS = 256  # a length at which attention counts in the traffic
REAL_PROVIDERS = ("cuda", "webgpu", "directml", "coreml")
ONNXRUNTIME = """
import sys, onnx
from onnxruntime.transformers.float16 import convert_float_to_float16 as convert
from onnxruntime.transformers.onnx_model import OnnxModel
converted = OnnxModel(convert(onnx.load(sys.argv[1]), keep_io_types=True))
converted.topological_sort()
onnx.save(converted.model, sys.argv[2])
"""


def run(scratch: Path, *names: str) -> None:
    if unknown := set(names) - MODELS.keys():
        sys.exit(f"unknown model {min(unknown)!r}; choose from {', '.join(MODELS)}")
    provider = _real_provider()
    results = [_measure(name, scratch, provider) for name in names or MODELS]
    titles = ["Accuracy", "Traffic and error beside the peers", f"Latency with {provider}"]
    for title, rows in zip(titles, zip(*results, strict=True), strict=True):
        if rows[0]:
            table(title, list(rows[0]), (row.values() for row in rows))


def _measure(name: str, scratch: Path, provider: str | None) -> tuple[dict, dict, dict]:
    print(name, file=sys.stderr, flush=True)
    folder, out = prepared(name), scratch / "out.onnx"
    source, feeds = folder / "model.onnx", dict(np.load(folder / "judge.npz"))
    original, sound = Emulation(source), "scales" in feeds
    expected, moved = original.run(feeds), original.traffic(_long(feeds))
    del original

    def converted(*argv: object) -> dict[str, object]:
        """The figures of a converter's result, or what went wrong."""
        found = dict.fromkeys(("error", "traffic", "size", "share", "s"), "fails")
        for path in scratch.glob("out.onnx*"):
            path.unlink()
        try:
            found["s"] = process(argv, 1).seconds
            size = sum(path.stat().st_size for path in scratch.glob("out.onnx*"))
            found["size"] = f"{size / source.stat().st_size:.2f}"
            result = Emulation(out)
            found["share"] = f"{result.share:.0%}"
            found["error"] = f"{error(result.run(feeds), expected, sound):.2g}"
            found["traffic"] = f"{result.traffic(_long(feeds)) / moved:.2f}"
        except Exception as failure:  # onnxruntime's errors have no common base
            print(f"{name}: {str(failure)[-300:]}", file=sys.stderr)
        return found

    command = NARROWCAST, "convert", source, "-o", out
    blind = converted(*command)
    ours = converted(*command, "--inputs", folder / "convert.npz")
    accuracy = {
        "Model": name,
        "Error": ours["error"],
        "Size": ours["size"],
        "Traffic": ours["traffic"],
        "MatMul-like nodes in float16": ours["share"],
        "s": ours["s"],
        "Error, converted without inputs": blind["error"],
        "s, without inputs": blind["s"],
    }
    latency = {}
    if provider:
        device = ["--device", "webgpu"] * ("WebGpu" in provider)
        converted(*command, "--inputs", folder / "convert.npz", *device)
        (before, _), (after, got) = (_timed(path, provider, feeds) for path in (source, out))
        latency = {"Model": name, "float32, ms": before, "float16, ms": after}
        latency["Error there"] = f"{error(got, expected, sound):.2g}" if got else "fails"
    tools = {"narrowcast": ours} | {tool: converted(*argv) for tool, argv in _peers(folder, out)}
    peers = {"Model": name} | {f"Traffic: {tool}": f["traffic"] for tool, f in tools.items()}
    return accuracy, peers | {f"Error: {tool}": f["error"] for tool, f in tools.items()}, latency


def _peers(folder: Path, out: Path) -> Iterator[tuple[str, list[object]]]:
    source = folder / "model.onnx"
    yield "AutoCast", [*autocast(source, out), "--calibration_data", folder / "convert.npz"]
    yield "onnxruntime", [sys.executable, "-c", ONNXRUNTIME, source, out]


def _long(feeds: Feeds) -> Feeds:
    """One row of text, repeated. Other inputs, and those with a cache, stay as they are."""
    if "input_ids" not in feeds or any(x.ndim != 2 for x in feeds.values()):
        return feeds
    return {name: np.resize(x[0], (1, TOKENS)) for name, x in feeds.items()}


def _real_provider() -> str | None:
    """The first at hand that computes in 16 bits."""
    for name in REAL_PROVIDERS:
        with suppress(UsageError):
            return provider_named(name)
    return None


def _timed(path: Path, provider: str, feeds: Feeds) -> tuple[object, list[np.ndarray]]:
    if not path.exists():
        return "fails", []
    session, long = open_session(path, ort.SessionOptions(), provider), _long(feeds)
    return 1e3 * best(lambda: session.run(None, long), 3), session.run(None, feeds)
