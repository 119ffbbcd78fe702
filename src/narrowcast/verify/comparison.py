"""How far one model's outputs are from another's, for every graph format."""

from collections.abc import Sequence

from msgspec.structs import replace

from narrowcast.errors import InputError
from narrowcast.ir.traversal import is_float
from narrowcast.options import Options
from narrowcast.planning.plan import as_it_is
from narrowcast.results import Comparison, TracePoint
from narrowcast.verify.judge import inner_errors, replay
from narrowcast.verify.measures import worst_by_name
from narrowcast.verify.runner import Call, GraphRunner, RunMode
from narrowcast.verify.scoring import Scorer
from narrowcast.verify.workloads.episodes import CannotRun, Result, Step
from narrowcast.verify.workloads.workload import Workload, gather


def compare(first: GraphRunner, second: GraphRunner, options: Options) -> Comparison:
    """`first` is the reference. Outputs are paired by name if they can be, and else in order."""
    checks, names = options.checks, _paired_outputs(first, second)
    try:
        workload = gather(first, checks, options.progress, beyond=False)
    except CannotRun as cause:
        raise InputError(f"{_name(first)}: {cause}; give --inputs that it runs on") from cause
    formats = [value.format for side in (first, second) for value in side.graph.values()]
    wide = all(p.value.format.bits > 16 for p in second.graph.outputs if p.value.format)
    scorer = Scorer(
        first,
        workload.episodes,
        checks,
        checks.tolerance_for(formats),
        wide=wide,
        interface=workload.interface,
    )
    plan, mode = as_it_is(second.graph), RunMode.PROVIDER if checks.provider else RunMode.EMULATED
    followed = _outline(first) == _outline(second)

    def program(calls: Sequence[Call]) -> list[Result]:
        results = loaded([call if followed else Call(call.feeds) for call in calls])
        return [replace(r, outputs={a: r.outputs[b] for a, b in names.items()}) for r in results]

    try:
        loaded = second.load(plan, mode)
        runs = list(
            map(scorer, workload.episodes, replay(program, workload.episodes), strict=False)
        )
    except CannotRun as cause:
        raise InputError(
            f"{_name(second)} does not run: {cause}; "
            "convert the original again with `narrowcast convert`"
        ) from cause
    shares = [max(map(scorer.share, run), default=0.0) for run in runs]
    differences = worst_by_name(found for run in runs for found in run)
    result = Comparison(None, None, scorer.tolerance, differences, max(shares) <= 1)
    result.notes += workload.notes
    step = workload.episodes[shares.index(max(shares))].steps[-1]
    result.provider = second.on_provider(plan, step.feeds, first)
    how = f"on {result.provider.name}" if result.provider else second.method
    result.method = f"{how}, on {'given' if workload.given else 'made-up'} inputs"
    if checks.trace or not result.passed:
        result.trace = _trace(first, second, workload, step, followed)
    if not result.passed:
        result.first_divergence = _first_divergence(result.trace, scorer.tolerance)
    return result


def _name(runner: GraphRunner) -> object:
    return runner.path or "the model"


def _outline(runner: GraphRunner) -> list[tuple[int, int]]:
    return [(len(each.scores), len(each.results)) for each in runner.selections]


def _paired_outputs(first: GraphRunner, second: GraphRunner) -> dict[str, str]:
    inputs = [sorted(one.name for one in side.inputs) for side in (first, second)]
    ours, theirs = ([port.value.name for port in side.graph.outputs] for side in (first, second))
    if inputs[0] != inputs[1]:
        raise InputError(
            f"{_name(second)}: takes {inputs[1]}, and the other model {inputs[0]}; "
            "compare a model with its own conversion"
        )
    if len(theirs) < len(ours):
        raise InputError(
            f"{_name(second)}: has {len(theirs)} outputs, the other {len(ours)}; "
            "compare a model with its own conversion"
        )
    return dict(zip(ours, ours if {*ours} <= {*theirs} else theirs, strict=False))


def _trace(
    first: GraphRunner, second: GraphRunner, workload: Workload, step: Step, followed: bool
) -> list[TracePoint]:
    """Inner values are paired by name."""
    call = Call(step.feeds, step.result if followed else None)
    sides = [(side, as_it_is(side.graph)) for side in (first, second)]
    errors = inner_errors(sides, RunMode.EMULATED, call)
    ranges = workload.ranges(first.graph)
    theirs = {value.key: value for value in second.graph.values()}
    return [
        TracePoint(
            node.name,
            node.op,
            str(theirs.get(key, value).format),
            ranges[key].peak,
            errors.get(key),
        )
        for node in first.graph.nodes
        for value in filter(is_float, node.outputs)
        if (key := value.key) in ranges
    ]


def _first_divergence(trace: list[TracePoint], tolerance: float) -> TracePoint | None:
    """Inner errors come and go, so look for the first that is of the order of the worst."""
    errors = [min(point.error or 0, 1) for point in trace]
    threshold = max(tolerance, max(errors, default=0) / 10)
    return next((p for p, error in zip(trace, errors, strict=True) if error > threshold), None)
