"""Whether a plan gives the user what they came for: a model that is smaller."""

from collections import Counter

from narrowcast.ir.graph import TypeVariable, Value
from narrowcast.planning.plan import Plan, is_heavy
from narrowcast.planning.planner import SMALL_INLINE
from narrowcast.planning.representability import ALMOST_NOTHING
from narrowcast.reasons import Reason, ReasonKind, Why

# With fewer weights there is no size to lose, and only a verdict of "verified" could mislead.
FEWEST_WEIGHTS = 1 << 16
ASKED_FOR = (Why.KEEP, Why.KEEP_OP)
ADVICE: dict[ReasonKind, str] = {
    Why.OVERFLOW: "try --to bfloat16, which has more range",
    Why.UNDERFLOW: "try --to bfloat16, which has more range",
    Why.TOLERANCE: "raise --tolerance",
}


def why_no_gain(plan: Plan, *, verified: bool) -> tuple[str, str] | None:
    """What keeps the model as large as it was, and what to try. None if it is small enough."""
    graph, policy = plan.graph, plan.policy
    targets = set(graph.targets.values())
    counts = {value: value.tensor.count for value in graph.stored if value.tensor and value.format}
    if policy.overrides.plan is not None or not targets:
        return None
    if not any(target.is_float for target in targets):
        meant_to_shrink = policy.weights_only or any(target.bits < 16 for target in targets)
        floats = sum(n for v, n in counts.items() if v.format and v.format.is_float)
        if meant_to_shrink and floats > max(
            (1 - ALMOST_NOTHING) * sum(counts.values()), SMALL_INLINE
        ):
            return (
                "its weights are floats, and integers would need quantization",
                "use --to float16",
            )
        return None
    narrowest = min(target.bits for target in targets if target.is_float)
    reasons: Counter[Reason] = Counter()
    narrow = 0
    for value, count in counts.items():
        if reason := _why_wide(plan, value):
            reasons[reason._replace(figure=None)] += count
        elif value.format and (value.variable or value.format.bits <= narrowest):
            narrow += count
    heavy = [variable for variable in graph.variables if is_heavy(variable)]
    computes_narrow = sum(map(plan.converts, heavy)) > len(heavy) / 2
    wide = reasons.total()
    if computes_narrow or narrow >= ALMOST_NOTHING * (narrow + wide):
        return None
    if wide < (SMALL_INLINE + 1 if verified else FEWEST_WEIGHTS):
        return None
    main = reasons.most_common(1)[0][0]
    return f"the main reason: {main}", ADVICE.get(main.kind, "keep it as it is, or use --force")


def _why_wide(plan: Plan, value: Value) -> Reason | None:
    """Why a weight that could shrink does not, unless that is the user's wish."""
    variable: TypeVariable | None = value.variable
    if not (variable and variable.source.is_float and variable.target.bits < variable.source.bits):
        return None
    reason = None if plan.converts(variable) else plan.reason(variable)
    return reason if reason and reason.kind not in ASKED_FOR else None
