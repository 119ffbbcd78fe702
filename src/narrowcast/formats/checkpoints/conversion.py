"""Converting one tensor file, mostly with a single read of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from narrowcast.errors import RangeError
from narrowcast.formats.checkpoints import kinds, roles
from narrowcast.formats.checkpoints.contents import (
    FOR_PYTORCH,
    NPY,
    NPZ,
    PYTORCH,
    SAFETENSORS,
    Contents,
    written_type,
)
from narrowcast.formats.checkpoints.layout import Layout
from narrowcast.formats.checkpoints.npy import AMBIGUITY, AMBIGUOUS, descr_of
from narrowcast.numeric.stats import RoundingStats
from narrowcast.planning.representability import overflows, why_unrepresentable
from narrowcast.planning.weights import (
    Constraints,
    WeightPlan,
    listed,
    measure_wanted,
    plan_weights,
)
from narrowcast.reasons import Reason, Why
from narrowcast.results import Decision
from narrowcast.storage.pieces import Converted, Piece
from narrowcast.storage.progress import Progress
from narrowcast.storage.stream import measure
from narrowcast.storage.tensor import Tensor

if TYPE_CHECKING:
    from narrowcast.formats.checkpoints.scaled import Encoded, Encoder

SAMPLE = 1 << 14  # elements
LARGE = 8 * SAMPLE

type Stats = dict[int, RoundingStats]  # by the index of a tensor


class Job(Struct, frozen=True):
    """All that another process needs to convert a file."""

    contents: Contents
    output: Path | None  # None: only decide, for tensors in memory
    kind: str  # of the output
    constraints: Constraints
    layout: Layout
    encoder: Encoder | None = None  # for a scaled format
    alone: bool = False  # its one tensor is all that there is to convert


class Outcome(Struct, frozen=True):
    decisions: list[Decision]
    notes: list[str]
    unmoved: list[str]  # the tensors with too few axes for the layout
    tensors: Sequence[Tensor]  # those that were written,
    written: Sequence[Piece]  # and their data

    @property
    def pieces(self) -> dict[str, Tensor | Converted]:
        pairs = zip(self.tensors, self.written, strict=True)
        return {t.name: piece if isinstance(piece, Converted) else t for t, piece in pairs}


def convert_file(job: Job, measuring: Progress, writing: Progress) -> Outcome:
    contents, layout, tensors = job.contents, job.layout, job.contents.tensors
    unmoved = [t.name for t in tensors if not layout.moves(t)] if layout.axes else []
    encoded = {t.name: e for t in tensors if (e := job.encoder.encode(t))} if job.encoder else {}
    plain = (
        [layout.apply(t) for t in tensors if t.name not in encoded]
        if encoded or layout.axes
        else tensors
    )
    contents = replace(
        contents, tensors=[*plain, *(t for e in encoded.values() for t in e.tensors)]
    )
    contents = replace(contents, listing=()) if encoded else contents
    codes = [piece for one in encoded.values() for piece in one.pieces]

    def write(pieces: Sequence[Piece]) -> None:
        assert job.output
        kinds.write(job.kind, job.output, contents, [*pieces, *codes], writing)

    ties = contents.ties if job.kind == PYTORCH else ()
    try:
        writer = write if job.output else None
        plan = write_planned(plain, job.constraints, writer, measuring, ties=ties, alone=job.alone)
    except RangeError as error:
        raise RangeError(f"{contents.path}: {error}") from None
    decisions, pieces = plan.decisions, [*plan.pieces, *codes]
    if job.encoder or job.constraints.policy.dequantize:
        decisions = [*_with_scaled(tensors, decisions, job.encoder, encoded)]
    return Outcome(
        decisions, [*_notes(contents, pieces, job.kind)], unmoved, contents.tensors, pieces
    )


def _with_scaled(
    tensors: Sequence[Tensor],
    planned: list[Decision],
    encoder: Encoder | None,
    encoded: Mapping[str, Encoded],
) -> Iterator[Decision]:
    """Also the decisions on tensors that gained scales, lost them, or were denied them."""
    known, pins = {decision.name: decision for decision in planned}, encoder.pins if encoder else {}
    for tensor in tensors:
        name, before = tensor.name, tensor.stored_type
        if name in known:
            yield known[name]
        elif codes := encoded.get(name):
            after, error = codes.encoding.name, codes.error
            yield Decision("tensor", name, before, after, elements=tensor.count, error=error)
        elif tensor.format and (name in pins or before != tensor.format.name):
            after = tensor.format.name
            yield Decision("tensor", name, before, after, pins.get(name), elements=tensor.count)


def write_planned(
    tensors: Sequence[Tensor],
    constraints: Constraints,
    write: Callable[[Sequence[Piece]], None] | None,
    progress: Progress,
    *,
    ties: Sequence[Sequence[int]] = (),
    alone: bool = False,
) -> WeightPlan:
    """Decide each tensor's type and write them all. Each group in `ties` gets one type.

    A large tensor whose first values look like ordinary weights is measured while it is written.
    Only if the rest of it then decides otherwise is the file written a second time.
    """

    def decide(stats: Stats) -> WeightPlan:
        if not alone:
            return _plan(tensors, stats, constraints, ties)
        plan = plan_weights(tensors, stats, constraints)
        if stats and not plan.decisions[0].converted:
            raise _misfit(tensors[0], stats[0], constraints)
        return plan

    if write is None:
        return decide(measure_wanted(tensors, constraints, progress))
    samples = _ordinary_samples(tensors, constraints, {index for tie in ties for index in tie})
    stats = measure_wanted(tensors, constraints, progress, skip=samples)
    plan = decide(stats | samples)
    trials = {index: _on_trial(plan.pieces[index], constraints) for index in samples}
    write([trials.get(i, piece) for i, piece in enumerate(plan.pieces)] if trials else plan.pieces)
    if trials:
        for index, trial in trials.items():
            # Threads finish in any order, and the sum must not depend on it.
            runs = sorted(trial.measured or (), key=lambda s: (s.squared_norm, s.squared_error))
            stats[index] = sum(runs, RoundingStats())
        plan = decide(stats)
        if not all(isinstance(plan.pieces[index], Converted) for index in trials):
            write(plan.pieces)
    return plan


def _ordinary_samples(tensors: Sequence[Tensor], constraints: Constraints, skip: set[int]) -> Stats:
    jobs = {
        index: (replace(tensor, shape=(SAMPLE,), order=()), target)
        for index, tensor in enumerate(tensors)
        if tensor.count > LARGE and index not in skip and (target := constraints.wanted(tensor))
    }
    samples = zip(jobs.items(), measure([*jobs.values()]), strict=True)
    return {
        index: stats
        for (index, (head, target)), stats in samples
        if head.format
        and not why_unrepresentable(stats, head.format, target, constraints.policy)
        and not roles.by_values(head, stats, target)
    }


def _on_trial(piece: Piece, constraints: Constraints) -> Converted:
    """An overflow does not stop the trial, unless the user asked for that."""
    assert isinstance(piece, Converted)
    mode = replace(piece.mode, overflow=constraints.policy.overflow or "ieee")
    return replace(piece, mode=mode, measured=[])


def _plan(
    tensors: Sequence[Tensor], stats: Stats, constraints: Constraints, ties: Sequence[Sequence[int]]
) -> WeightPlan:
    constraints = constraints.pinning(_pins_by_values(tensors, stats, constraints))
    plan = plan_weights(tensors, stats, constraints)
    tied: dict[str, Reason] = {}
    for tie in ties:
        if wide := [index for index in tie if not isinstance(plan.pieces[index], Converted)]:
            reason = Reason(Why.TIED, repr(tensors[wide[0]].name))
            tied |= {tensors[index].name: reason for index in set(tie).difference(wide)}
    if not tied:
        return plan
    forced = constraints.forced.difference(tied)
    return plan_weights(tensors, stats, replace(constraints, forced=forced).pinning(tied))


def _pins_by_values(
    tensors: Sequence[Tensor], stats: Stats, constraints: Constraints
) -> Mapping[str, Reason]:
    found, policy = {}, constraints.policy
    for index, whole in stats.items():
        tensor = tensors[index]
        if roles.is_one_signed(whole) and whole.count == tensor.count and tensor.format:
            target = policy.targets[tensor.format]
            if not why_unrepresentable(whole, tensor.format, target, policy) and (
                reason := roles.by_values(tensor, whole, target)
            ):
                found[tensor.name] = reason
    return found


def _misfit(tensor: Tensor, stats: RoundingStats, constraints: Constraints) -> RangeError:
    target = constraints.wanted(tensor)
    assert target and tensor.format
    if overflows(stats, target, constraints.policy):
        cause = f"values overflow {target}, which ends at {target.max:g}"
        return RangeError(f"{cause}; choose a wider type, or --overflow saturate or ieee")
    reason = why_unrepresentable(stats, tensor.format, target, constraints.policy)
    return RangeError(f"{reason}; choose a wider type, or accept the loss with --force '*'")


def _notes(contents: Contents, pieces: list[Piece], kind: str) -> Iterator[str]:
    if voids := [tensor.name for tensor in contents.tensors if tensor.type_name == AMBIGUOUS]:
        yield f"Copied as they are: {listed(voids)}, with {AMBIGUITY}."
    if kind in (NPY, NPZ):
        written = set(map(written_type, contents.tensors, pieces, strict=False)) - {AMBIGUOUS}
        for name in sorted(str(type) for type in written if descr_of(type) == descr_of(AMBIGUOUS)):
            yield f"NumPy's files store {name} as void; read it back with --dtype {name}."
    if kind != SAFETENSORS and contents.metadata and contents.metadata != FOR_PYTORCH:
        yield f"Only safetensors has metadata, so {listed(list(contents.metadata))} is left out."
    if kind != PYTORCH and contents.pickled and (others := contents.pickled.others):
        yield f"Left out, as they are not tensors: {listed(others)}."
