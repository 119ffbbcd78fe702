"""Converting one tensor file, mostly with a single read of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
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
    layout, tensors, encoder = job.layout, job.contents.tensors, job.encoder
    unmoved = [t.name for t in tensors if not layout.moves(t)] if layout.axes else []
    plain, contents = [*map(layout.apply, tensors)] if layout.axes else tensors, job.contents
    encoded = {t.name: e for t in tensors if (e := encoder.encode(t))} if encoder else {}
    if encoded:
        plain, contents = [t for t in plain if t.name not in encoded], replace(contents, listing=())
    added = (tensor for weight in encoded.values() for tensor in weight.tensors)
    contents = replace(contents, tensors=[*plain, *added])
    codes = [piece for weight in encoded.values() for piece in weight.pieces]

    def write(pieces: Sequence[Piece]) -> None:
        assert job.output
        kinds.write(job.kind, job.output, contents, [*pieces, *codes], writing)

    try:
        plan = _write_planned(job, plain, write, measuring)
    except RangeError as error:
        raise RangeError(f"{contents.path}: {error}") from None
    decisions, pieces = plan.decisions, [*plan.pieces, *codes]
    if encoder or job.constraints.policy.dequantize:
        decisions = [*_with_scaled(tensors, decisions, encoder.pins if encoder else {}, encoded)]
    notes = [*_notes(contents, pieces, job.kind)]
    return Outcome(decisions, notes, unmoved, contents.tensors, pieces)


def _with_scaled(
    tensors: Sequence[Tensor],
    planned: list[Decision],
    pins: Mapping[str, Reason],
    encoded: Mapping[str, Encoded],
) -> Iterator[Decision]:
    """Also the decisions on tensors that gained scales, lost them, or were denied them."""
    known = {decision.name: decision for decision in planned}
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


def _write_planned(
    job: Job,
    tensors: Sequence[Tensor],
    write: Callable[[Sequence[Piece]], None],
    progress: Progress,
) -> WeightPlan:
    """Decide each tensor's type and write them all.

    A large tensor whose first values look like ordinary weights is measured while it is written.
    Only if the rest of it then decides otherwise is the file written a second time.
    """
    constraints, ties = job.constraints, job.contents.ties if job.kind == PYTORCH else ()
    decide = partial(_plan_alone if job.alone else partial(_plan, ties), tensors, constraints)
    if not job.output:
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
    ties: Sequence[Sequence[int]], tensors: Sequence[Tensor], constraints: Constraints, stats: Stats
) -> WeightPlan:
    """Each group in `ties` gets one type."""
    revealed, policy = {}, constraints.policy
    for index, whole in stats.items():
        tensor = tensors[index]
        if roles.is_one_signed(whole) and whole.count == tensor.count and tensor.format:
            target = policy.targets[tensor.format]
            fits = not why_unrepresentable(whole, tensor.format, target, policy)
            if fits and (reason := roles.by_values(tensor, whole, target)):
                revealed[tensor.name] = reason
    plan = plan_weights(tensors, stats, constraints := constraints.pinning(revealed))
    tied: dict[str, Reason] = {}
    for tie in ties:
        if wide := [index for index in tie if not isinstance(plan.pieces[index], Converted)]:
            reason = Reason(Why.TIED, repr(tensors[wide[0]].name))
            tied |= {tensors[index].name: reason for index in set(tie).difference(wide)}
    if not tied:
        return plan
    forced = constraints.forced.difference(tied)
    return plan_weights(tensors, stats, replace(constraints, forced=forced).pinning(tied))


def _plan_alone(tensors: Sequence[Tensor], constraints: Constraints, stats: Stats) -> WeightPlan:
    """A lone tensor is the very thing to convert, so one that does not fit is an error."""
    plan, target = plan_weights(tensors, stats, constraints), constraints.wanted(tensors[0])
    if not target or plan.decisions[0].converted:
        return plan
    if overflows(stats[0], target, constraints.policy):
        cause = f"values overflow {target}, which ends at {target.max:g}"
        raise RangeError(f"{cause}; choose a wider type, or --overflow saturate or ieee")
    cause = plan.decisions[0].reason
    raise RangeError(f"{cause}; choose a wider type, or accept the loss with --force '*'")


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
