"""The pipeline: record a workload, plan, allocate, and give the judge's verdict."""

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from msgspec.structs import replace

from narrowcast.errors import NoGainError, ToleranceError
from narrowcast.ir.graph import Graph, Value
from narrowcast.ir.traversal import is_float, touching
from narrowcast.options import Options
from narrowcast.planning.analysis import Measurer, Range
from narrowcast.planning.plan import Choices, Plan
from narrowcast.planning.planner import Planner
from narrowcast.planning.traffic import traffic
from narrowcast.results import TracePoint, TradeOff, Verification
from narrowcast.verify.allocator import AIM, MARGIN, allocate
from narrowcast.verify.judge import Judge
from narrowcast.verify.outcome import Outcome, Rewriter, Subject
from narrowcast.verify.runner import GraphRunner, RunMode
from narrowcast.verify.scoring import Scorer
from narrowcast.verify.trials import Trial, lenient, trials_of
from narrowcast.verify.units import Splits, Units
from narrowcast.verify.workloads.episodes import CannotRun
from narrowcast.verify.workloads.workload import Workload, gather

OVERLAPPED_BYTES = 1 << 30  # of weights; with more, Ctrl-C would have to wait for the other thread
CAST_SHARE = 0.2  # of a step's traffic; if Casts of state take more, --io state is advised
COSTLY = 0.05  # of the original's size; what a tolerance may cost before the report says so
LENIENT = "The tolerance holds on the given inputs, but not on synthetic ones."


def verified(graph: Graph, options: Options, runner: GraphRunner, rewriter: Rewriter) -> Outcome:
    """The first attempt that gives the user what they asked for, or else the first refusal."""
    measurer = Measurer()
    with ThreadPoolExecutor(1) as thread:
        if graph.stored_bytes <= OVERLAPPED_BYTES:  # if this fails, planning will say why
            thread.submit(measurer, graph)
        workload = gather(runner, options.checks, options.progress)
    original = Subject(graph, workload.ranges(graph))
    tolerance = options.checks.tolerance_for(options.policy.targets.values())
    wide = options.policy.io != "convert"
    episodes, interface = workload.episodes, workload.interface
    scorer = Scorer(runner, episodes, options.checks, tolerance, wide=wide, interface=interface)
    judge = Judge(runner, scorer)
    subjects = [rewriter(original.ranges)]
    # Some models are chaotic even in float32, so that a rewrite alone makes them miss.
    if subjects[0].rewrites and options.policy.overrides.plan is None:
        subjects.append(original)
    refused = []
    for subject in subjects:
        attempt = _Attempt(options, runner, workload, judge, measurer, subject)
        outcome = attempt.outcome(original, attempt.trials)
        if isinstance(outcome.refusal, NoGainError) and workload.given:
            outcome = attempt.outcome(original, lenient(attempt.trials), LENIENT)
        if not outcome.refusal:
            return outcome
        refused.append(outcome)
    return refused[0]


def verdict(judge: Judge, plan: Plan, trials: Sequence[Trial]) -> Verification:
    """What the binding trials say. Once the first mode misses, the others are not run."""
    binding = [trial for trial in trials if trial.binding]
    first = [trial for trial in binding if trial.mode is binding[0].mode]
    held = first if judge.error(plan, first) > 1 else binding
    passed = judge.error(plan, held) <= 1
    sums = [t for t in trials if t.mode is RunMode.NARROW_SUMS and t.episode.origin != "stress"]
    narrow_sums = judge.differences(plan, sums if passed else [])
    differences = judge.differences(plan, held)
    # Lucky samples must not hide that other ordinary inputs come near the tolerance.
    usual = [t for t in trials if t.mode is first[0].mode and t.allowance == 1 and not t.binding]
    if passed and max(AIM, 1.5 * judge.error(plan, held)) < judge.error(plan, usual) <= 1:
        worst = max(judge.differences(plan, usual), key=judge.scorer.share)
        differences.append(replace(worst, name=f"{worst.name} (made-up inputs)"))
    return Verification(
        "passed" if passed else "failed",
        "" if passed else judge.scorer.miss(differences),
        inputs="given" if first[0].episode.origin == "given" else "made-up",
        batches=len(first),
        tolerance=judge.scorer.tolerance,
        outputs=differences,
        steps=max(len(trial.episode.steps) for trial in first),
        narrow_sum_error=max((found.error for found in narrow_sums), default=None),
    )


class _Attempt:
    """The conversion of one form of the graph."""

    def __init__(
        self,
        options: Options,
        runner: GraphRunner,
        workload: Workload,
        judge: Judge,
        measurer: Measurer,
        subject: Subject,
    ) -> None:
        self.options, self.workload, self.judge, self.subject = options, workload, judge, subject
        self.runner, self._measurer, planner = runner, measurer, subject.planner(options, measurer)
        self._planners = {planner.graph: planner}
        self._split = cache(self._planner_with)
        self.units = Units(planner.plan(), planner.analysis.sizes, self._complete, subject.parts)
        self.trials = self._trials(judge)
        options.progress("Verifying", 0, 1)
        self._measure_start()

    def outcome(self, original: Subject, trials: list[Trial], *notes: str) -> Outcome:
        judge, policy = self.judge, self.options.policy
        plan = self._allocated(judge, trials)
        verification = verdict(judge, plan, trials)
        passed, planner = verification.status == "passed", self._planners[plan.graph]
        first = [trial for trial in trials if trial.binding and trial.mode is RunMode.EMULATED]
        worst = judge.worst(plan, first)
        verification.device = policy.device
        if self.options.checks.trace:
            errors = judge.local_errors(plan, worst)
            verification.trace = _trace(plan, planner.analysis.ranges, errors)
        said = [*self.subject.notes, *self.workload.notes, *notes]
        said += self._state_advice(plan, planner)
        outcome = Outcome(original, planner, plan, verification, said)
        if not passed:
            return self._refused(outcome, trials)
        verification.trade_off = self._trade_off(plan, trials)
        feeds = worst.episode.steps[0].feeds
        verification.provider = self.runner.on_provider(plan, feeds, self.runner)
        return outcome.if_it_gains()

    def _trials(self, judge: Judge) -> list[Trial]:
        tolerance = None if judge.scorer.measure else judge.scorer.tolerance
        return trials_of(self.workload, self.runner.modes(self.units.start), tolerance)

    def _allocated(self, judge: Judge, trials: list[Trial]) -> Plan:
        if self.options.policy.overrides.plan is not None:
            return self.units.start
        return allocate(self.units, judge, trials, self.options.progress)

    def _complete(self, choices: Choices, splits: Splits) -> Plan:
        if not splits:
            return self._planners[self.subject.graph].plan(choices)
        planner = self._split(tuple(sorted(splits.items())))
        roots = {(v.kind, v.name, v.parameter): v.root for v in planner.graph.variables}
        same = ((roots.get((v.kind, v.name, v.parameter)), c) for v, c in choices.items())
        return planner.plan({root: choice for root, choice in same if root})

    def _planner_with(self, splits: tuple[tuple[str, int], ...]) -> Planner:
        assert self.subject.split
        planner = self.subject.split(dict(splits)).planner(self.options, self._measurer)
        return self._planners.setdefault(planner.graph, planner)

    def _measure_start(self) -> None:
        """The first plan mostly holds, so its plain run goes on beside the emulation."""
        start, judge = self.units.start, self.judge
        of = {mode: [trial for trial in self.trials if trial.mode is mode] for mode in RunMode}
        for trial in of[RunMode.PROVIDER][:1]:
            if isinstance(failure := judge.original(trial), CannotRun):
                raise CannotRun(f"the provider does not run the original: {failure}")
        # The user's own measure may not be fit to be called from two threads.
        if start.graph.stored_bytes <= OVERLAPPED_BYTES and not judge.scorer.measure:
            with ThreadPoolExecutor(1) as thread:
                plain = thread.submit(judge.measure, start, of[RunMode.PLAIN])
                if judge.error(start, of[RunMode.EMULATED]) <= MARGIN:
                    judge.measure(start, of[RunMode.NARROW_SUMS])
                plain.result()

    def _trade_off(self, plan: Plan, trials: list[Trial]) -> TradeOff | None:
        """What the tolerance costs in size, found by converting again with a larger one."""
        start, judge = self.units.start, self.judge
        if plan.size - start.size < COSTLY:
            return None
        emulated = [trial for trial in trials if trial.mode is RunMode.EMULATED]
        error = judge.error(self.units.weights_alone(), emulated)
        if not 0 < (needed := max(error, MARGIN) * judge.scorer.tolerance / MARGIN**2) < 1:
            return None
        step = 10.0 ** math.floor(math.log10(needed))
        tolerance = float(f"{math.ceil(needed / step) * step:.1g}")
        judge = judge.with_tolerance(tolerance)
        smaller = self._allocated(judge, trials := self._trials(judge))
        holds = verdict(judge, smaller, trials).status == "passed"
        gains = plan.size - smaller.size >= COSTLY
        return TradeOff(smaller.size, tolerance) if holds and gains else None

    def _state_advice(self, plan: Plan, planner: Planner) -> Iterator[str]:
        step = max(self.workload.episodes, key=lambda episode: len(episode.steps)).steps[-1]
        if plan.policy.io != "keep" or not step.fed_back:
            return
        sizes = {v: step.result.sizes.get(v.key, 0) for v in plan.graph.values()}
        casts = sum(
            sizes[v.value] * (v.source.itemsize + v.target.itemsize)
            for v in plan.graph.variables
            if v.value and v.value in planner.analysis.state and v.kind != "tensor"
            if any(map(plan.converts, touching(v.value)))
        )
        if (share := casts / max(traffic(plan, sizes), 1)) >= CAST_SHARE:
            yield f"Casts of the state are {share:.0%} of a step's traffic; --io state avoids them."

    def _refused(self, outcome: Outcome, trials: list[Trial]) -> Outcome:
        policy, miss = self.options.policy, outcome.verification.reason
        if outcome.plan.forced:
            inner = (v for v in outcome.plan.graph.variables if v.kind in ("node", "tensor"))
            unforced = outcome.plan.pinning(inner)
            if verdict(self.judge, unforced, trials).status == "passed":
                advice = "the model was written all the same; force fewer nodes, or none"
                error = ToleranceError(f"{miss} because of --force; {advice}")
                return outcome.refused(error, writable=True)
        finite = not any(found.problem for found in outcome.verification.outputs)
        ways = (
            ("convert without --plan", policy.overrides.plan is not None),
            ("use --io keep", policy.io != "keep"),
            ("raise --tolerance", finite),
            ("use --weights-only or --no-verify", not finite),
        )
        advice = " or ".join(way for way, applies in ways if applies)
        return outcome.refused(ToleranceError(f"{miss}, so nothing was written; {advice}"))


def _trace(
    plan: Plan, ranges: Mapping[Value, Range], errors: Mapping[Value, float]
) -> list[TracePoint]:
    return [
        TracePoint(node.name, node.op, str(plan.produced(v)), ranges[v].peak, errors.get(v))
        for node in plan.graph.nodes
        for v in node.outputs
        if v in ranges and is_float(v)
    ]
