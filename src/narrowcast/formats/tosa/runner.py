"""Running a TOSA model and the plans for it in Arm's reference model, for the verifier."""

import json
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import NoReturn, Self

import numpy as np

from narrowcast.formats.tosa.emitter import Emitter
from narrowcast.formats.tosa.importer import Description
from narrowcast.formats.tosa.model import Block
from narrowcast.formats.tosa.schema import FORMATS, TYPE_NAMES, Table
from narrowcast.ir.graph import Value
from narrowcast.ir.traversal import is_float
from narrowcast.numeric.threads import core_count
from narrowcast.options import OutputKind
from narrowcast.planning.plan import Plan
from narrowcast.storage.stream import write
from narrowcast.storage.tensor import Array
from narrowcast.verify.runner import Call, Program, RunMode, Selection, finite_peak, work_of
from narrowcast.verify.workloads.episodes import CannotRun, Endless, Feeds, Input, Result
from narrowcast.verify.workloads.samples import as_type

REFERENCE_MODEL = "tosa_reference_model"
CAUSE_LENGTH = 160
SLOWNESS = 100  # of the reference model, against a runtime
SYNTHETIC_WORK = 1e10  # multiply-adds; each run in float16 takes most of a minute
# Time limits, which only stop a loop that would never end.
ORIGINAL_SECONDS = 120
PATIENCE = 50  # times the original's time; the reference model is far slower in float16
SAMPLES = 4096  # elements of each inner value that are compared

type Results = Callable[[str], Array]  # by name; they stay on disk until they are asked for
type Runnable = Callable[[Feeds, float | None], Results]  # takes a limit in seconds


class TosaRunner:
    """Its files go in `folder`. A graph that would take minutes is run only on given inputs."""

    method = "in the TOSA reference model"
    selections: Sequence[Selection] = ()

    def __init__(self, description: Description, folder: Path, has_inputs: bool) -> None:
        self._description, self._folder = description, folder
        self.graph, self.path = description.graph, description.model.path
        self.metadata: dict[str, str] = {}
        self.output_kinds: dict[str, OutputKind] = {}
        if len(description.model.entries) > 1:
            raise CannotRun("the file holds several graphs")
        [self._block] = description.model.entries
        self._interface = self._block.values
        self._inner = [
            value
            for operator in self._block.operators
            for value in operator.values
            if value.node and is_float(value) and not description.is_variable(value)
        ]
        self._sizes = {value.key: value.size for value in (*self._interface, *self._inner)}
        self._work = work_of(self.graph, self._sizes)
        if self._work > SYNTHETIC_WORK and not has_inputs:
            raise CannotRun("the reference model would take minutes; --inputs runs it all the same")
        self._limit, self._slowest = None if has_inputs else ORIGINAL_SECONDS, 0.0

    @cached_property
    def inputs(self) -> Sequence[Input]:
        return list(map(self._input, self._interface))

    def sibling(self, path: Path) -> NoReturn:
        raise CannotRun("a TOSA graph stands alone")

    def read_test_data(self, path: Path) -> None:
        return None

    def modes(self, plan: Plan) -> Sequence[RunMode]:
        return [RunMode.EMULATED]  # the reference model really rounds after every operator

    def on_provider(self, plan: Plan, feeds: Feeds, before: Self) -> None:
        return None

    def run(self, feeds: Feeds) -> Result:
        start = time.perf_counter()
        found = self._original(feeds, self._limit)
        self._slowest = max(self._slowest, time.perf_counter() - start)
        peaks = {value.key: finite_peak(found(value.name)) for value in self._inner}
        peaks |= {v.key: finite_peak(feeds[v.name]) for v in self._interface if is_float(v)}
        outputs = {name: found(name) for name in self._block.outputs}
        return Result(outputs, peaks=peaks, sizes=self._sizes, work=SLOWNESS * self._work)

    def load(self, plan: Plan, mode: RunMode, *, sampled: bool = False) -> Program:
        emitter, outputs = Emitter(self._description, plan), self._block.outputs
        inner = {value.key: emitter.versions[value].name for value in self._inner if sampled}
        formats = {value.name: plan.produced(value) for value in self._interface}
        dtypes = {name: format.dtype for name, format in formats.items() if format}
        seconds = PATIENCE * (self._slowest + 1) if self._slowest else self._limit

        def result(graph: Runnable, call: Call) -> Result:
            feeds = {
                name: as_type(x, dtypes.get(name, x.dtype), strict=False)
                for name, x in call.feeds.items()
            }
            found = graph(feeds, seconds)
            samples = {key: _sample(found(name)) for key, name in inner.items()}
            return Result({name: found(name) for name in outputs}, samples=samples)

        def program(calls: Sequence[Call]) -> list[Result]:
            with TemporaryDirectory(dir=self._folder) as folder:
                graph = self._written(Path(folder), emitter.tables, [*inner.values()])
                with ThreadPoolExecutor(core_count()) as pool:
                    return list(pool.map(lambda call: result(graph, call), calls))

        return program

    @cached_property
    def _original(self) -> Runnable:
        inner = [value.name for value in self._inner]
        return self._written(Path(mkdtemp(dir=self._folder)), {}, inner)

    def _written(self, folder: Path, tables: dict[Block, Table], inner: list[str]) -> Runnable:
        """The model with these blocks, and with the `inner` values as further outputs."""
        outputs = list(dict.fromkeys([*self._block.outputs, *inner]))
        main = tables.get(self._block, self._block.table) | {"outputs": outputs}
        write(folder / "graph.tosa", self._description.model.encoded(tables | {self._block: main}))
        return partial(_execute, folder, main)

    def _input(self, value: Value) -> Input:
        code = self._description.tables.get(value, {}).get("type", 0)
        if not value.format and TYPE_NAMES[code] != "bool":
            raise CannotRun(f"its input {value.name!r} has a type that NumPy lacks")
        sizes = ("" if size is None else size for size in value.shape or ())
        dtype = value.format.dtype if value.format else np.dtype(bool)
        return Input(value, dtype, None if value.shape is None else tuple(sizes))


def _sample(values: Array) -> Array:
    return values.ravel()[:: values.size // SAMPLES | 1].astype(np.float32)


def _execute(home: Path, block: Table, feeds: Feeds, limit: float | None) -> Results:
    """Run the graph in `home`, in a process of its own as the reference model may abort."""
    folder = Path(mkdtemp(dir=home))
    # Files go by number, as a tensor's name may be anything.
    given = {name: folder / f"in{index}.npy" for index, name in enumerate(feeds)}
    results = {name: folder / f"out{index}.npy" for index, name in enumerate(block["outputs"])}
    for name, path in given.items():
        np.save(path, np.asarray(feeds[name], order="C"))
    description = {
        "tosa_file": "../graph.tosa",
        "ifm_name": list(given),
        "ifm_file": [path.name for path in given.values()],
        "ofm_name": list(results),
        "ofm_file": [path.name for path in results.values()],
    }
    (folder / "desc.json").write_text(json.dumps(description))
    command = [REFERENCE_MODEL, "--test_desc", str(folder / "desc.json"), "--tosa_level", "NONE"]
    try:
        done = subprocess.run(command, input=b"", capture_output=True, timeout=limit)
    except subprocess.TimeoutExpired as error:
        raise Endless(f"the reference model takes more than {error.timeout:.0f} s") from None
    if done.returncode or not all(path.exists() for path in results.values()):
        # It says where an error arose on one line, and what it is on the next.
        lines = done.stderr.decode(errors="replace").splitlines() or ["no message"]
        causes = (what for where, what in pairwise(lines) if "ERROR" in where)
        raise CannotRun(f"the reference model fails: {next(causes, lines[-1])[:CAUSE_LENGTH]}")
    formats = {t.get("name"): FORMATS.get(t.get("type", 0)) for t in block.get("tensors", ())}

    def load(name: str) -> Array:
        values: Array = np.load(results[name])
        format = formats.get(name)
        return values.view(format.dtype) if format and values.dtype.kind == "V" else values

    return load
