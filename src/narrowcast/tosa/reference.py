"""Running a graph in Arm's `tosa_reference_model`, in a process of its own as it may abort."""

import json
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from narrowcast.numeric.formats import Format
from narrowcast.precision.verification import CannotRun
from narrowcast.storage.tensor import Array

PROGRAM = "tosa_reference_model"
CAUSE_LENGTH = 160


class Output(NamedTuple):
    name: str
    format: Format | None


def run(
    program: str, graph: Path, inputs: Mapping[str, Array], outputs: Sequence[Output], limit: float
) -> list[Path]:
    """The `.npy` file of each output, in a new folder beside the graph. `limit` is in seconds."""
    folder = Path(tempfile.mkdtemp(dir=graph.parent))
    # Files go by number, as a tensor's name may be anything.
    given = [folder / f"in{index}.npy" for index in range(len(inputs))]
    results = [folder / f"out{index}.npy" for index in range(len(outputs))]
    for path, values in zip(given, inputs.values(), strict=True):
        np.save(path, np.asarray(values, order="C"))
    description = {
        "tosa_file": f"../{graph.name}",
        "ifm_name": list(inputs),
        "ifm_file": [path.name for path in given],
        "ofm_name": [output.name for output in outputs],
        "ofm_file": [path.name for path in results],
    }
    (folder / "desc.json").write_text(json.dumps(description))
    command = [program, "--test_desc", str(folder / "desc.json"), "--tosa_level", "NONE"]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=limit)
    except subprocess.TimeoutExpired:
        raise CannotRun(f"{PROGRAM} did not finish in {limit:.0f} s") from None
    if done.returncode or not all(path.exists() for path in results):
        raise CannotRun(f"{PROGRAM} fails on it: {_cause(done.stderr.decode(errors='replace'))}")
    return results


def load(path: Path, output: Output) -> Array:
    values: Array = np.load(path)
    return (
        values.view(output.format.dtype) if output.format and values.dtype.kind == "V" else values
    )


def _cause(log: str) -> str:
    """The program puts where an error arose on one line, and what it is on the next."""
    lines = log.splitlines()
    causes = (what for where, what in pairwise(lines) if "ERROR" in where)
    return next(causes, lines[-1] if lines else "no message")[:CAUSE_LENGTH]
