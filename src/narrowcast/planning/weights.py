"""Planning for models that are only stored tensors.

The overrides are resolved as for any graph. The pins are then kept by tensor name, so that each
shard of a checkpoint can be planned in a process of its own.
"""

import math
from collections.abc import Container, Iterable, Mapping, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from narrowcast.ir.graph import Graph, Role, Value
from narrowcast.numeric.formats import FLOAT16, FLOAT32, FLOAT64, Format
from narrowcast.numeric.kernels import convert_buffer
from narrowcast.numeric.modes import Mode
from narrowcast.numeric.stats import RoundingStats
from narrowcast.options import Overrides, Policy
from narrowcast.planning.overrides import resolve
from narrowcast.planning.representability import NEAREST, mode_of, overflows, why_unrepresentable
from narrowcast.reasons import Reason, ReasonKind, Why
from narrowcast.results import Decision
from narrowcast.storage.pieces import Converted, Piece, unchanged
from narrowcast.storage.progress import Progress
from narrowcast.storage.stream import measure, scan
from narrowcast.storage.tensor import Tensor

MAX_NAMES_IN_NOTE = 3
FORCED: dict[ReasonKind, ReasonKind] = {
    Why.UNDERFLOW: Why.FORCED_UNDERFLOW,
    Why.INEXACT: Why.FORCED_INEXACT,
}
DAMAGE = {*FORCED.values(), Why.FORCED_OVERFLOW, Why.ALLOWED_OVERFLOW, Why.CLAMPED}

type Operator = tuple[str, str, Sequence[str]]  # its name, its type, and the names of its weights


class WeightPlan(Struct, frozen=True):
    """What to write for each tensor, and why."""

    pieces: list[Piece]  # one for each tensor: a Converted, or its own data
    decisions: list[Decision]  # one for each tensor that a target applies to
    notes: list[str]


class Constraints(Struct, frozen=True):
    """All that is known before any value is read, by name."""

    policy: Policy
    pins: Mapping[str, Reason]
    forced: frozenset[str] = frozenset()
    pinned_operators: Mapping[str, Reason] = {}
    forced_operators: frozenset[str] = frozenset()

    def wanted(self, tensor: Tensor) -> Format | None:
        """The format that the tensor gets if its values allow."""
        return None if tensor.name in self.pins else self.policy.target_of(tensor.format)

    def pinning(self, rules: Mapping[str, Reason]) -> Constraints:
        """With the pins of further rules, which give way to --force as all rules do."""
        more = {name: reason for name, reason in rules.items() if name not in self.forced}
        return replace(self, pins={**more, **self.pins}) if more else self


def constraints_for(
    names: Iterable[str],
    policy: Policy,
    rules: Mapping[str, Reason],
    *,
    limits: Mapping[str, Reason] = {},
    operators: Iterable[Operator] = (),
    aliases: Mapping[str, str] = {},
) -> Constraints:
    """Resolve the overrides against the pins of `rules`, and the format's own `limits`.

    A glob may also match a tensor's second name in `aliases`.
    """
    if policy.overrides == Overrides():
        return Constraints(policy, {**rules, **limits})
    # Only names matter here, so any pair of formats serves.
    graph = Graph({FLOAT32: FLOAT16})
    values = {name: Value(name, FLOAT32, tensor=Tensor(name, None, (), b"")) for name in names}
    for name, value in values.items():
        value.holder = (aliases[name], "") if name in aliases else None
        graph.add_stored(value)
    for name, op, weights in operators:
        node = graph.add_node(name, op, Role.OTHER)
        graph.add_variable(node, "", FLOAT32)
        for weight in weights:
            node.read(values[weight], None)
    tensors = {variable.name: variable for variable in graph.variables if not variable.node}
    resolved = resolve(graph, policy.overrides, {tensors[n]: r for n, r in limits.items()})
    pins = resolved.over({tensors[name]: reason for name, reason in rules.items()})
    return Constraints(
        policy,
        {variable.name: reason for variable, reason in pins.items() if not variable.node},
        frozenset(variable.name for variable in resolved.forced if not variable.node),
        {variable.name: reason for variable, reason in pins.items() if variable.node},
        frozenset(variable.name for variable in resolved.forced if variable.node),
    )


def measure_wanted(
    tensors: Sequence[Tensor],
    constraints: Constraints,
    progress: Progress,
    skip: Container[int] = (),
) -> dict[int, RoundingStats]:
    """The statistics of every tensor that is to be converted, by its index."""
    jobs = {
        index: (tensor, target)
        for index, tensor in enumerate(tensors)
        if index not in skip and (target := constraints.wanted(tensor))
    }
    return dict(zip(jobs, measure([*jobs.values()], progress), strict=True))


def plan_weights(
    tensors: Sequence[Tensor], stats: Mapping[int, RoundingStats], constraints: Constraints
) -> WeightPlan:
    """The plan, given the statistics of `measure_wanted`."""
    policy = constraints.policy
    modes = {forced: mode_of(policy, forced=forced) for forced in (False, True)}
    pieces: list[Piece] = [unchanged(tensor) for tensor in tensors]
    decisions = []
    for index, tensor in enumerate(tensors):
        source, name = tensor.format, tensor.name
        if source is None or (target := policy.target_of(source)) is None:
            continue
        decision = Decision("tensor", name, tensor.stored_type, source.name, elements=tensor.count)
        decisions.append(decision)
        forced = name in constraints.forced
        decision.cause = cause = constraints.pins.get(name) or why_unrepresentable(
            stats[index], source, target, policy
        )
        if forced or not cause:
            pieces[index] = piece = Converted(tensor, target, modes[forced])
            decision.after, decision.error = target.name, _error(piece, stats[index])
            if cause or policy.overflow:
                decision.cause = _damage(stats[index], target, policy, piece.mode, cause)
    return WeightPlan(pieces, decisions, damage_notes(decisions))


def _error(piece: Converted, stats: RoundingStats) -> float:
    """The relative L2 error. Statistics cover only rounding to nearest, and without overflows."""
    source, target = piece.tensor.format, piece.target
    if not (source and stats.count) or (piece.mode.rounding in NEAREST and not stats.overflowed):
        return stats.relative_error
    lenient = piece.mode if piece.mode.overflow != "raise" else replace(piece.mode, overflow="ieee")

    def squares(_: int, data: memoryview) -> tuple[float, float]:
        count = len(data) // source.itemsize
        rounded, (before, after) = bytearray(count * target.itemsize), np.empty((2, count))
        convert_buffer(data, source, rounded, target, lenient)
        convert_buffer(data, source, before, FLOAT64, lenient)
        convert_buffer(rounded, target, after, FLOAT64, lenient)
        before, after = before[finite := np.isfinite(before)], after[finite]
        with np.errstate(all="ignore"):
            return float(np.square(after - before).sum()), float(np.square(before).sum())

    [chunks] = scan([piece.tensor], squares)
    error, norm = (sum(chunk[side] for chunk in chunks) for side in (0, 1))
    return math.sqrt(error / norm) if norm and math.isfinite(error) else math.inf if error else 0.0


def _damage(
    stats: RoundingStats, target: Format, policy: Policy, mode: Mode, overruled: Reason | None
) -> Reason | None:
    """What --force or --overflow does to a converted tensor, beyond rounding."""
    if not overflows(stats, target, policy):
        return overruled and Reason(FORCED[overruled.kind], target.name)
    if mode.overflow == "saturate":
        return Reason(Why.CLAMPED, target.name)
    return Reason(Why.ALLOWED_OVERFLOW if policy.overflow else Why.FORCED_OVERFLOW, target.name)


def damage_notes(decisions: Iterable[Decision]) -> list[str]:
    """A sentence for each way in which converted tensors changed beyond rounding."""
    damaged: dict[Reason, list[str]] = {}
    for decision in decisions:
        if decision.cause and decision.converted and decision.cause.kind in DAMAGE:
            damaged.setdefault(decision.cause, []).append(decision.name)
    return [f"In {listed(names)}, {reason}." for reason, names in damaged.items()]


def listed(names: Sequence[str]) -> str:
    """The first few names, for a sentence."""
    shown = ", ".join(map(repr, names[:MAX_NAMES_IN_NOTE]))
    more = len(names) - MAX_NAMES_IN_NOTE
    return f"{shown} and {more} more" if more > 0 else shown
