"""Running a graph in Arm's `tosa_reference_model`, in a process of its own as it may abort."""

import json
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from msgspec import Struct

from narrowcast.formats.tosa.model import format_of_tensor
from narrowcast.formats.tosa.reader import Table
from narrowcast.formats.tosa.writer import encode
from narrowcast.numeric.formats import Format
from narrowcast.storage.stream import write
from narrowcast.storage.tensor import Array
from narrowcast.verify.workloads.episodes import CannotRun, Endless

CAUSE_LENGTH = 160


class Results(Struct, frozen=True):
    """One run's outputs. They stay on disk until they are asked for."""

    files: Mapping[str, Path]
    formats: Mapping[str, Format | None]

    def __getitem__(self, name: str) -> Array:
        values: Array = np.load(self.files[name])
        format = self.formats.get(name)
        return values.view(format.dtype) if format and values.dtype.kind == "V" else values


class Runnable:
    """A graph, written into a new folder, in which the block `entry` gives `outputs`."""

    def __init__(
        self, executable: str, folder: Path, graph: Table, entry: str, outputs: Sequence[str]
    ) -> None:
        self._executable, self._folder = executable, folder
        self._outputs = list(dict.fromkeys(outputs))
        regions = [r | {"blocks": list(map(dict, r.get("blocks", ())))} for r in graph["regions"]]
        block = next(b for r in regions for b in r["blocks"] if b.get("name", "") == entry)
        block["outputs"] = self._outputs
        self._formats = {t.get("name"): format_of_tensor(t) for t in block.get("tensors", ())}
        folder.mkdir()
        write(folder / "graph.tosa", encode(graph | {"regions": regions}))

    def run(self, inputs: Mapping[str, Array], seconds: float | None) -> Results:
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        # Files go by number, as a tensor's name may be anything.
        given = {name: folder / f"in{index}.npy" for index, name in enumerate(inputs)}
        results = {name: folder / f"out{index}.npy" for index, name in enumerate(self._outputs)}
        for name, path in given.items():
            np.save(path, np.asarray(inputs[name], order="C"))
        description = {
            "tosa_file": "../graph.tosa",
            "ifm_name": list(given),
            "ifm_file": [path.name for path in given.values()],
            "ofm_name": list(results),
            "ofm_file": [path.name for path in results.values()],
        }
        (folder / "desc.json").write_text(json.dumps(description))
        log = self._execute(folder / "desc.json", seconds)
        if not all(path.exists() for path in results.values()):
            raise _failure(log)
        return Results(results, self._formats)

    def _execute(self, description: Path, seconds: float | None) -> str:
        command = [self._executable, "--test_desc", str(description), "--tosa_level", "NONE"]
        try:
            done = subprocess.run(command, input=b"", capture_output=True, timeout=seconds)
        except subprocess.TimeoutExpired as error:
            raise Endless(f"the reference model takes more than {error.timeout:.0f} s") from None
        log = done.stderr.decode(errors="replace")
        if done.returncode:
            raise _failure(log)
        return log


def _failure(log: str) -> CannotRun:
    """The program says where an error arose on one line, and what it is on the next."""
    lines = log.splitlines() or ["no message"]
    causes = (what for where, what in pairwise(lines) if "ERROR" in where)
    return CannotRun(f"the reference model fails: {next(causes, lines[-1])[:CAUSE_LENGTH]}")
