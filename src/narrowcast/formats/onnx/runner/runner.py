"""Running an ONNX model and the plans for it, for the verifier."""

import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from threading import Lock
from typing import Any, Self

import numpy as np

from narrowcast.devices import DEVICES
from narrowcast.formats.onnx.emitter.emitter import Type, emit
from narrowcast.formats.onnx.files import functions
from narrowcast.formats.onnx.files.model import OnnxModel
from narrowcast.formats.onnx.files.reader import read
from narrowcast.formats.onnx.files.tidying import tidy
from narrowcast.formats.onnx.importer.graphs import describe
from narrowcast.formats.onnx.importer.scopes import Description
from narrowcast.formats.onnx.runner import segments
from narrowcast.formats.onnx.runner.candidate import Candidate, Emulation
from narrowcast.formats.onnx.runner.inputs import model_inputs, read_test_data
from narrowcast.formats.onnx.runner.pipeline import Cache, Emulated, Pipeline, Real, Values
from narrowcast.formats.onnx.runner.probes import Probes, only_rearranged
from narrowcast.formats.onnx.runner.process import Process
from narrowcast.formats.onnx.runner.providers import provider_named
from narrowcast.formats.onnx.runner.selections import selections
from narrowcast.formats.onnx.runner.session import checked_libraries, release_memory
from narrowcast.formats.onnx.runner.weights import Payloads
from narrowcast.ir.graph import Graph
from narrowcast.numeric.formats import BFLOAT16, FLOAT16, HALVES, Format
from narrowcast.options import Options, OutputKind
from narrowcast.planning.plan import Plan, as_it_is
from narrowcast.results import ProviderRun
from narrowcast.storage.pieces import size_of
from narrowcast.storage.tensor import Array
from narrowcast.verify.runner import Call, Program, RunMode, Selection, finite_peak, work_of
from narrowcast.verify.workloads.episodes import CannotRun, Endless, Feeds, Input, Result
from narrowcast.verify.workloads.samples import as_type

# Time limits, which only stop a loop that would never end.
LOOP_SECONDS = 5
WEIGHTS_PER_SECOND = 1e6  # larger models get more time
PATIENCE, PROVIDER_PATIENCE = 20, 1000  # times the original's time
LOADED_WHOLE = 128 << 20  # bytes; a plain run takes a larger result a segment at a time
TIMED_RUNS = 3


class _Source:
    """A described model, with what all plans for it share."""

    def __init__(self, description: Description) -> None:
        self.description, self.payloads = description, Payloads(description.model)
        self.selections, self.cuts = selections(description), segments.cuts(description)


def open_runner(source: Any, options: Options | None = None) -> OnnxRunner:
    """For a model that is only to be run."""
    model = read(source)
    tidy(model)
    functions.specialize(model)
    return OnnxRunner(describe(model, {}), options or Options())


class OnnxRunner:
    """Close it after use. Plans may also be for rewritten copies of the model, in `described`."""

    method = "with 16-bit rounding emulated"

    def __init__(self, description: Description, options: Options) -> None:
        self.description, self.options, self.graph = description, options, description.graph
        self.path = next(iter(description.model.files), None)
        self.metadata = {entry.key: entry.value for entry in description.model.proto.metadata_props}
        self.output_kinds: dict[str, OutputKind] = {}
        self.device, checks = DEVICES[options.policy.device], options.checks
        self.provider = checks.provider and provider_named(checks.provider)
        self.described: Mapping[Graph, Description] = {self.graph: description}
        self._source = cache(lambda graph: _Source(self.described[graph]))
        libraries = checked_libraries(checks.libraries)
        self._cache, self._process = Cache(libraries), Process(libraries)
        self._loops = any(node.op == "Loop" for node in self.graph.nodes)
        self._building = Lock()  # candidates share their payloads, and two may run at once
        self._slowest = 0.0  # seconds, of the original's runs
        self._original: Program | None = None
        self._unprobed: Program | None = None

    def prepare(self) -> None:
        """Start what a later run needs, so that it need not wait."""
        self._process.start()

    def close(self) -> None:
        self._process.close()
        self._cache, self._original, self._unprobed = Cache(()), None, None
        release_memory()

    @cached_property
    def inputs(self) -> Sequence[Input]:
        return model_inputs(self.description)

    @property
    def selections(self) -> Sequence[Selection]:
        return self._source(self.graph).selections

    def sibling(self, path: Path) -> OnnxRunner:
        return open_runner(path, self.options)

    def read_test_data(self, path: Path) -> Mapping[str, Array] | None:
        return read_test_data(path, self.inputs)

    def run(self, feeds: Feeds) -> Result:
        self._original = self._original or self._load_original(probed=True)
        start = time.perf_counter()
        try:
            [result] = self._original([Call(feeds)])
        except CannotRun as error:
            if self._slowest or isinstance(error, Endless):
                raise
            # A model that trips over the probes may still run.
            self._unprobed = self._unprobed or self._load_original(probed=False)
            [result] = self._unprobed([Call(feeds)])
            self._original = self._unprobed
        self._slowest = max(self._slowest, time.perf_counter() - start)
        return result

    def modes(self, plan: Plan) -> Sequence[RunMode]:
        made = {plan.produced(v) for v in plan.graph.values() if not v.tensor}
        made |= {plan.consumed(port) for port in plan.graph.outputs}
        nodes = (n for other in self.device.also for n in plan.graph.nodes if other.emulated(n))
        narrow = any(plan.produced(node.outputs[0]) is FLOAT16 for node in nodes)
        applies = {
            RunMode.EMULATED: True,
            RunMode.NARROW_SUMS: narrow and not self.provider,
            RunMode.PLAIN: BFLOAT16 not in made,  # the CPU provider has hardly any kernels for it
            RunMode.PROVIDER: bool(self.provider),
        }
        return [mode for mode in RunMode if applies[mode]]

    def load(self, plan: Plan, mode: RunMode, *, sampled: bool = False) -> Program:
        self._original = self._unprobed = None  # their sessions are large, and their runs are over
        device = self.device.also[0] if mode is RunMode.NARROW_SUMS else self.device
        emulation = None if mode in (RunMode.PLAIN, RunMode.PROVIDER) else Emulation(HALVES, device)
        seconds = (
            LOOP_SECONDS
            + (PROVIDER_PATIENCE if mode is RunMode.PROVIDER else PATIENCE) * self._slowest
        )
        return _Loaded(self, plan, mode, emulation, seconds, probed=sampled, sampled=sampled)

    def on_provider(self, plan: Plan, feeds: Feeds, before: Self) -> ProviderRun | None:
        if not self.provider:
            return None
        seconds, fallbacks = list[float | None](), list[str]()
        for runner, side in ((before, as_it_is(before.graph)), (self, plan)):
            seconds.append(None)
            with suppress(CannotRun):
                model = emit(runner.described[side.graph], side)
                fallbacks = self._process.load(model, self.provider)
                types = {value.name: side.produced(value) for value in side.graph.inputs}
                fed = {name: _fed(feeds[name], Type(f, f)) for name, f in types.items()}
                seconds[-1] = self._process.ask("time", fed, TIMED_RUNS)
        return ProviderRun(self.provider, fallbacks, *seconds)

    def _load_original(self, *, probed: bool) -> Program:
        policy = self.options.policy
        storage_only = policy.weights_only or not self.device.computes_narrow
        # Rounding that the conversion does away with is no part of what the result should match.
        rounded: Collection[Format] = [
            format for format in HALVES if storage_only or not policy.target_of(format)
        ]
        weights = sum(value.tensor.count for value in self.graph.stored if value.tensor)
        seconds = LOOP_SECONDS + weights / WEIGHTS_PER_SECOND
        seconds *= PATIENCE if self.options.checks.inputs and not self._slowest else 1
        plan, mode = as_it_is(self.graph), RunMode.EMULATED
        return _Loaded(self, plan, mode, Emulation(rounded), seconds, probed=probed)


class _Loaded:
    """A `Program`. It is emitted when it is first called, as only calls say what to follow."""

    def __init__(
        self,
        runner: OnnxRunner,
        plan: Plan,
        mode: RunMode,
        emulation: Emulation | None,
        seconds: float,
        *,
        probed: bool,
        sampled: bool = False,
    ) -> None:
        self.runner, self.plan, self.mode, self.emulation = runner, plan, mode, emulation
        self.probed, self.sampled = probed, sampled
        self.seconds = seconds if runner._loops else None
        self._built: tuple[Candidate, Probes | None, Pipeline] | None = None

    def __call__(self, calls: Sequence[Call]) -> list[Result]:
        with self.runner._building:
            self._built = self._built or self._build(follow=calls[0].reference is not None)
        candidate, probes, pipeline = self._built
        fed = [(self._feeds(candidate, call), call.key) for call in calls]
        return [
            self._result(candidate, probes, call.feeds, found)
            for call, found in zip(calls, pipeline(fed), strict=True)
        ]

    def _build(self, *, follow: bool) -> tuple[Candidate, Probes | None, Pipeline]:
        runner, source = self.runner, self.runner._source(self.plan.graph)
        # The user's own measure gets the outputs that the user would get.
        own_selections = runner.options.checks.measure is not None
        followed = {
            value
            for selection in source.selections
            if follow and (selection.random or not own_selections)
            for value in selection.results
        }
        candidate = Candidate(
            source.description,
            self.plan,
            source.payloads,
            self.emulation,
            source.selections,
            followed,
        )
        if self.mode is not RunMode.PROVIDER:
            candidate.keep_activations_exact()
        editor = candidate.apply()
        probes = Probes(candidate, source.cuts, sampled=self.sampled) if self.probed else None
        model = editor.finish()
        outputs = [output.name for output in model.proto.graph.output]
        whole = self.mode is RunMode.PROVIDER or (
            self.mode is RunMode.PLAIN and _bytes(model) <= LOADED_WHOLE
        )
        parts = segments.split(model, [] if whole else [editor.starts[cut] for cut in source.cuts])
        if self.emulation:
            pipeline: Pipeline = Emulated(
                parts,
                outputs,
                runner._cache,
                self.seconds,
                reload=candidate.draws,
                probed=self.probed,
            )
        else:
            provider = runner.provider if self.mode is RunMode.PROVIDER else None
            pipeline = Real(
                parts, outputs, runner._process, provider, self.seconds, reload=candidate.draws
            )
        return candidate, probes, pipeline

    def _feeds(self, candidate: Candidate, call: Call) -> Values:
        feeds = {}
        for value in self.plan.graph.inputs:
            # The caller passes the declared type, also where the emulation does not round to it.
            declared = self.plan.produced(value)
            passed = _fed(call.feeds[value.name], Type(declared, declared))
            feeds[value.name] = _fed(passed, candidate.produced(value))
        for name, (key, value) in candidate.given.items():
            assert call.reference
            feeds[name] = _fed(call.reference.inner[key], candidate.produced(value))
        return feeds

    def _result(
        self, candidate: Candidate, probes: Probes | None, feeds: Feeds, found: Values
    ) -> Result:
        graph = self.plan.graph
        outputs = {port.value.name: found[port.value.name] for port in graph.outputs}
        inner = {key: found[name] for key, name in candidate.inner.items()}
        peaks, sizes, samples = probes.read(found) if probes else ({}, {}, {})
        if self.probed:
            _complete(graph, {**feeds, **outputs}, peaks, sizes)
        return Result(outputs, inner, peaks, sizes, samples, work_of(graph, sizes) if sizes else 0)


def _complete(graph: Graph, ends: Values, peaks: dict[str, float], sizes: dict[str, int]) -> None:
    """Add the values that have no probe: the interface, and those that are only rearranged."""
    for value in (*graph.inputs, *(port.value for port in graph.outputs)):
        if (
            value.format
            and value.key not in peaks
            and isinstance(x := ends[value.name], np.ndarray)
        ):
            peaks[value.key], sizes[value.key] = finite_peak(x), x.size
    for value in (value for node in graph.nodes for value in node.outputs):
        if value.node and only_rearranged(value) and (source := value.node.data[0].key) in peaks:
            peaks.setdefault(value.key, peaks[source])
            sizes.setdefault(value.key, sizes.get(source, 0))


def _fed(array: Array, wanted: Type) -> Array:
    for format in wanted:
        array = as_type(array, format.dtype, strict=False) if format else array
    return array


def _bytes(model: OnnxModel) -> int:
    return sum(size_of(piece) for _, piece in model.placeholders())
