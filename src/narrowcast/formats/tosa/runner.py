"""Running a TOSA model and the plans for it, for the verifier."""

import shutil
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import NoReturn, Self

import numpy as np

from narrowcast.formats.tosa.emitter import Emitter
from narrowcast.formats.tosa.importer import Description
from narrowcast.formats.tosa.reference import Results, Runnable
from narrowcast.formats.tosa.schema import TYPE_NAMES
from narrowcast.ir.graph import Value
from narrowcast.ir.traversal import is_float
from narrowcast.numeric.threads import core_count
from narrowcast.options import OutputKind
from narrowcast.planning.plan import Plan
from narrowcast.storage.tensor import Array
from narrowcast.verify.runner import Call, Program, RunMode, Selection, finite_peak, work_of
from narrowcast.verify.workloads.episodes import CannotRun, Feeds, Input, Result
from narrowcast.verify.workloads.samples import as_type

SLOWNESS = 100  # of the reference model, against a runtime
SYNTHETIC_WORK = 1e10  # multiply-adds; each run in float16 takes most of a minute
# Time limits, which only stop a loop that would never end.
ORIGINAL_SECONDS = 120
PATIENCE = 50  # times the original's time; the reference model is far slower in float16
SAMPLES = 4096  # elements of each inner value that are compared


class TosaRunner:
    """Its files go in `folder`. A graph that would take minutes is run only on given inputs."""

    method = "in the TOSA reference model"
    selections: Sequence[Selection] = ()

    def __init__(
        self, description: Description, program: str, folder: Path, has_inputs: bool
    ) -> None:
        self._description, self._executable, self._folder = description, program, folder
        self.graph, self.path = description.graph, description.model.path
        self.metadata: dict[str, str] = {}
        self.output_kinds: dict[str, OutputKind] = {}
        if len(description.model.entries) > 1:
            raise CannotRun("the file holds several graphs")
        [self._block] = description.model.entries
        self._interface = description.wiring[self._block].values
        self._inner = [
            value
            for operator in self._block.operators
            for value in description.wiring[operator].values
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
        found = self._original.run(feeds, self._limit)
        self._slowest = max(self._slowest, time.perf_counter() - start)
        peaks = {value.key: finite_peak(found[value.name]) for value in self._inner}
        peaks |= {v.key: finite_peak(feeds[v.name]) for v in self._interface if is_float(v)}
        outputs = {name: found[name] for name in self._block.outputs}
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
            found = graph.run(feeds, seconds)
            return Result({name: found[name] for name in outputs}, samples=_samples(found, inner))

        def program(calls: Sequence[Call]) -> list[Result]:
            shutil.rmtree(folder := self._folder / "trial", ignore_errors=True)
            names = [*outputs, *inner.values()]
            graph = Runnable(self._executable, folder, emitter.graph(), self._block.name, names)
            with ThreadPoolExecutor(core_count()) as pool:
                return list(pool.map(lambda call: result(graph, call), calls))

        return program

    @cached_property
    def _original(self) -> Runnable:
        names = [*self._block.outputs, *(value.name for value in self._inner)]
        table = self._description.model.table
        return Runnable(self._executable, self._folder / "original", table, self._block.name, names)

    def _input(self, value: Value) -> Input:
        code = self._description.tables.get(value, {}).get("type", 0)
        if not value.format and TYPE_NAMES[code] != "bool":
            raise CannotRun(f"its input {value.name!r} has a type that NumPy lacks")
        sizes = ("" if size is None else size for size in value.shape or ())
        dtype = value.format.dtype if value.format else np.dtype(bool)
        return Input(value, dtype, None if value.shape is None else tuple(sizes))


def _samples(found: Results, names: Mapping[str, str]) -> dict[str, Array]:
    flat = ((key, found[name].ravel()) for key, name in names.items())
    return {key: values[:: values.size // SAMPLES | 1].astype(np.float32) for key, values in flat}
