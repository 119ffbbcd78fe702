"""Verifying a plan on runs of the model, and repairing it until it passes."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from msgspec.structs import replace

from narrowcast.errors import ToleranceError
from narrowcast.ir.graph import Graph, Value
from narrowcast.ir.traversal import is_float, touching
from narrowcast.options import Options
from narrowcast.planning.analysis import Measurer, Range
from narrowcast.planning.gain import why_no_gain
from narrowcast.planning.plan import Plan
from narrowcast.planning.traffic import traffic
from narrowcast.results import TracePoint, TradeOff, Verification
from narrowcast.verify.judge import Judge
from narrowcast.verify.layer_search import LayerSearch, Splits
from narrowcast.verify.outcome import Outcome, Rewriter, Variant
from narrowcast.verify.runner import RunMode, Runner
from narrowcast.verify.search import MARGIN, REASON
from narrowcast.verify.trials import Trial, Trials, trials_of
from narrowcast.verify.workloads.episodes import CannotRun
from narrowcast.verify.workloads.workload import Workload, gather

GROSS_ERROR = 0.5  # under 16-bit sums; an overflow inside a norm ends in zeros, not in NaN
OVERLAPPED_BYTES = 1 << 30  # of weights; with more, Ctrl-C would have to wait for the other thread
CAST_SHARE = 0.2  # of a step's traffic; if Casts of state take more, --io state is advised
COSTLY = 0.05  # of the original's size; what a tolerance may cost before the report says so


def verified(graph: Graph, options: Options, runner: Runner, rewriter: Rewriter) -> Outcome:
    measurer = Measurer()
    with ThreadPoolExecutor(1) as thread:
        if graph.stored_bytes <= OVERLAPPED_BYTES:  # if this fails, planning will say why
            thread.submit(measurer, graph)
        workload = gather(runner, options.checks, options.progress)
    original = Variant(graph, workload.ranges(graph))
    tolerance = options.checks.tolerance_for(options.policy.targets.values())
    wide = options.policy.io != "convert"
    judge = Judge(runner, workload.episodes, options.checks, tolerance, wide=wide)
    variant = rewriter(original.ranges)
    verifier = partial(_Verifier, options, runner, workload, judge, measurer)
    outcome = verifier(variant).outcome(original)
    if outcome.refusal and variant.rewrites and options.policy.overrides.plan is None:
        plainer = verifier(original).outcome(original)
        return outcome if plainer.refusal else plainer
    return outcome


class _Verifier:
    def __init__(
        self,
        options: Options,
        runner: Runner,
        workload: Workload,
        judge: Judge,
        measurer: Measurer,
        variant: Variant,
    ) -> None:
        self.options, self.runner, self.workload = options, runner, workload
        self.variant, self.planner = variant, variant.planner(options, measurer)
        self.trials = Trials(runner, judge, trials_of(workload, RunMode.EMULATED))
        self.search = LayerSearch(self.planner, self.trials, options.progress)
        if split := variant.split:
            self.search.splits = Splits(
                variant.parts, lambda p: split(p).planner(options, measurer)
            )
        ways = runner.ways(self.search.start)[1:]
        gross = math.inf if judge.measure else max(GROSS_ERROR / max(judge.tolerance, 1e-300), 1)
        # These take part in the search only if its result fails them.
        self.further = [trial for way in ways for trial in trials_of(workload, way, gross)]
        self._tried: set[Trial] = set()
        self.binding = [trial for trial in (*self.trials.active, *self.further) if trial.binding]

    def outcome(self, original: Variant) -> Outcome:
        self.options.progress("Verifying", 0, 1)
        real = [trial for trial in self.further if trial.way is RunMode.PROVIDER]
        if real and not self.trials.baseline(real[:1]):
            raise CannotRun(f"the provider does not run the original: {self.trials.failure}")
        replayed = self.options.policy.overrides.plan is not None
        self._measure_start()
        plan, notes = self.search.start if replayed else self._repaired(), list(self.variant.notes)
        guides = [trial for trial in self.trials.active if not trial.binding]
        if guides and self.workload.given and not replayed and why_no_gain(plan, verified=True):
            lenient = [replace(trial, allowance=math.inf) for trial in guides]
            self.trials.active = [t for t in self.trials.active if t.binding] + lenient
            plan = self._repaired()
            notes.append("The tolerance holds on the given inputs, but not on synthetic ones.")
        emulated = [trial for trial in self.binding if trial.way is RunMode.EMULATED]
        if self.trials.error(plan, emulated) > 1:  # the other ways could not mend that
            self.binding, self.further = emulated, []
        passed = self.trials.error(plan, self.binding) <= 1
        forced = not passed and bool(self.planner.forced) and self._passes_unforced()
        plan = self.search.start if forced else plan
        self.planner = self.search.planners[plan.graph]
        notes += [*self.workload.notes, *self._state_advice(plan)]
        outcome = Outcome(original, self.planner, plan, self._verification(plan, passed), notes)
        if passed:
            return outcome.if_it_gains()
        return outcome.refused(ToleranceError(self._miss(plan, forced)), writable=forced)

    def _measure_start(self) -> None:
        """The first plan mostly holds, so its plain run goes on beside the emulation."""
        start, trials = self.search.start, self.trials
        plain = [trial for trial in self.further if trial.way is RunMode.PLAIN]
        # The user's own measure may not be fit to be called from two threads.
        if plain and start.graph.stored_bytes <= OVERLAPPED_BYTES and not trials.judge.measure:
            with ThreadPoolExecutor(1) as thread:
                running = thread.submit(trials.measure, start, plain)
                if trials.error(start) <= MARGIN:
                    trials.measure(start, [t for t in self.further if t.way is RunMode.NARROW_SUMS])
                running.result()

    def _repaired(self) -> Plan:
        trials = self.trials
        while True:
            plan = self.search.repaired()
            if trials.error(plan) > 1:
                if all(trial.binding for trial in trials.active):
                    return plan
                # No pin helps, so the cause may be an input that the model was never meant for.
                trials.active = [
                    t for t in trials.active if t.binding or trials.error(plan, [t]) <= 1
                ]
                if trials.error(plan) > 1:
                    return plan
                continue
            trials.measure(plan, self.further)
            limits = ((t, MARGIN if t.way is RunMode.PROVIDER else 1) for t in self.further)
            missed = [trial for trial, limit in limits if trials.error(plan, [trial]) > limit]
            if not (missed := [trial for trial in missed if trial not in self._tried]):
                return plan
            self._tried.update(missed)
            trials.active += missed

    def _passes_unforced(self) -> bool:
        inner = (v.root for v in self.planner.graph.variables if v.kind in ("node", "tensor"))
        everything = dict.fromkeys(inner, REASON) | self.planner.pins
        return self.trials.error(replace(self.search.start, pins=everything), self.binding) <= 1

    def _verification(self, plan: Plan, passed: bool) -> Verification:
        trials, episodes = self.trials, self.workload.binding
        sums = [trial for trial in self.further if trial.way is RunMode.NARROW_SUMS]
        sums = [trial for trial in sums if trial.episode.origin != "stress"]
        worst = trials.worst(plan, [t for t in self.binding if t.way is RunMode.EMULATED])
        return Verification(
            "passed" if passed else "failed",
            inputs="given" if self.workload.given else "made-up",
            batches=len(episodes),
            tolerance=trials.judge.tolerance,
            outputs=trials.differences(plan, self.binding),
            trace=trace(plan, self.planner.analysis.ranges, trials.local_errors(plan, worst))
            if self.options.checks.trace
            else [],
            device=self.options.policy.device,
            steps=max(len(episode.steps) for episode in episodes),
            narrow_sum_error=max((d.error for d in trials.differences(plan, sums)), default=None),
            trade_off=self._trade_off(plan),
            provider=self.runner.on_provider(plan, worst.episode.steps[0].feeds, self.runner)
            if passed
            else None,
        )

    def _trade_off(self, plan: Plan) -> TradeOff | None:
        """Among the smallest plans that the search saw, the most accurate one."""
        tried = [(size, error) for size, error in self.search.tried if 0 < error < MARGIN]
        smallest = min((size for size, _ in tried), default=plan.size)
        if plan.size - smallest < COSTLY:
            return None
        error, size = min((error, size) for size, error in tried if size < smallest + COSTLY / 2)
        unit = 10.0 ** math.floor(math.log10(needed := error / MARGIN))
        return TradeOff(size, float(f"{math.ceil(needed / unit) * unit:.1g}"))

    def _state_advice(self, plan: Plan) -> list[str]:
        step = max(self.workload.episodes, key=lambda episode: len(episode.steps)).steps[-1]
        if plan.policy.io != "keep" or not step.fed_back:
            return []
        sizes = {v: step.result.sizes.get(v.key, 0) for v in plan.graph.values()}
        ends = (
            v
            for v in plan.graph.variables
            if v.value in self.planner.analysis.state and v.kind != "tensor"
        )
        inside = [v for v in ends if v.value and any(map(plan.converts, touching(v.value)))]
        casts = sum(
            sizes[v.value] * (v.source.itemsize + v.target.itemsize) for v in inside if v.value
        )
        if (share := casts / max(traffic(plan, sizes), 1)) < CAST_SHARE:
            return []
        return [f"Casts of the state are {share:.0%} of a step's traffic; --io state avoids them."]

    def _miss(self, plan: Plan, forced: bool) -> str:
        policy, judge = self.options.policy, self.trials.judge
        worst = max(self.trials.differences(plan, self.binding), key=judge.share)
        allowed = worst.allowed(judge.tolerance)
        how = worst.problem or f"error {worst.severity:.2g}"
        miss = f"output {worst.name!r} misses the tolerance of {allowed:g} ({how})"
        if forced:
            written = "the model was written all the same"
            return f"{miss} because of --force; {written}; force fewer nodes, or none"
        ways = (
            ("convert without --plan", policy.overrides.plan is not None),
            ("use --io keep", policy.io != "keep"),
            ("raise --tolerance", not worst.problem),
            ("use --weights-only or --no-verify", bool(worst.problem)),
        )
        advice = " or ".join(way for way, applies in ways if applies)
        return f"{miss}, so nothing was written; {advice}"


def trace(
    plan: Plan, ranges: Mapping[Value, Range], errors: Mapping[Value, float]
) -> list[TracePoint]:
    return [
        TracePoint(node.name, node.op, str(plan.produced(v)), ranges[v].peak, errors.get(v))
        for node in plan.graph.nodes
        for v in node.outputs
        if v in ranges and is_float(v)
    ]
