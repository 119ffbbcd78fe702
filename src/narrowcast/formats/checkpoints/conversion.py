"""Converting one tensor file, mostly with a single read of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, cast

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
from narrowcast.planning.representability import mode_of, overflows, why_unrepresentable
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
from narrowcast.storage.tensor import Tensor

if TYPE_CHECKING:
    from narrowcast.formats.checkpoints.scaled.encoding import Encoded
    from narrowcast.formats.checkpoints.scaled.planning import Encoder

LARGE = 1 << 17  # elements

type Stats = dict[int, RoundingStats]  # by the index of a tensor


class Job(Struct, frozen=True):
    """All that another process needs to convert a file."""

    contents: Contents
    output: Path | None  # None: only decide, for tensors in memory
    constraints: Constraints
    layout: Layout
    encoder: Encoder | None  # for a scaled format
    alone: bool  # its one tensor is all that there is to convert

    @property
    def kind(self) -> str:
        return kinds.kind_for(self.output, self.contents.kind) if self.output else ""


class Outcome(Struct, frozen=True):
    decisions: list[Decision]
    notes: list[str]
    pieces: dict[str, Tensor | Converted]  # what was written, by name

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces.values())


def convert_file(job: Job, measuring: Progress, writing: Progress) -> Outcome:
    source, encoder = job.contents, job.encoder
    encoded = {t.name: e for t in source.tensors if encoder and (e := encoder.encode(t))}
    plain = replace(
        source, tensors=[job.layout.apply(t) for t in source.tensors if t.name not in encoded]
    )
    added = [tensor for weight in encoded.values() for tensor in weight.tensors]
    codes = [piece for weight in encoded.values() for piece in weight.pieces]
    contents = replace(plain, tensors=plain.tensors + added, listing=()) if encoded else plain

    def write(pieces: Sequence[Piece]) -> None:
        if job.output:
            kinds.write(job.kind, job.output, contents, [*pieces, *codes], writing)

    try:
        plan = _write_planned(job, plain.qualified, write, measuring)
    except RangeError as error:
        raise RangeError(f"{source.path}: {error}") from None
    decisions, pieces = plan.decisions, [*plan.pieces, *codes]
    if encoder or job.constraints.policy.dequantize:
        decisions = [*_with_scaled(source, decisions, encoder.pins if encoder else {}, encoded)]
    pairs = zip(contents.tensors, pieces, strict=True)
    written = {t.name: piece if isinstance(piece, Converted) else t for t, piece in pairs}
    return Outcome(decisions, [*_notes(contents, pieces, job.kind)], written)


def _with_scaled(
    source: Contents,
    planned: list[Decision],
    pins: Mapping[str, Reason],
    encoded: Mapping[str, Encoded],
) -> Iterator[Decision]:
    """Also the decisions on tensors that gained scales, lost them, or were denied them."""
    known = {decision.name: decision for decision in planned}
    for tensor in source.tensors:
        name, before, pin = source.prefix + tensor.name, tensor.stored_type, pins.get(tensor.name)
        if name in known:
            yield known[name]
        elif codes := encoded.get(tensor.name):
            after, error = codes.encoding.name, codes.error
            yield Decision("tensor", name, before, after, elements=tensor.count, error=error)
        elif tensor.format and (pin or before != tensor.format.name):
            yield Decision("tensor", name, before, tensor.format.name, pin, elements=tensor.count)


def _write_planned(
    job: Job, tensors: list[Tensor], write: Callable[[Sequence[Piece]], None], progress: Progress
) -> WeightPlan:
    """Decide each tensor's type and write them all.

    Large tensors nearly always fit, so they are measured while they are written. Only if one then
    must stay wide is the file written a second time.
    """
    constraints, ties = job.constraints, job.contents.ties if job.kind == PYTORCH else ()
    decide = partial(_plan_alone if job.alone else partial(_plan, ties), tensors, constraints)
    tied = set(chain(*ties))
    runs: dict[int, list[RoundingStats]] = {
        index: []
        for index, tensor in enumerate(tensors if job.output else ())
        if tensor.count > LARGE and index not in tied and constraints.wanted(tensor)
    }
    stats = measure_wanted(tensors, constraints, progress, skip=runs)
    plan = decide(stats | dict.fromkeys(runs, RoundingStats()))
    trial = mode_of(constraints.policy, forced=True)  # which an overflow does not stop
    pieces = list(plan.pieces)
    for index, own in runs.items():
        pieces[index] = replace(cast(Converted, pieces[index]), mode=trial, measured=own)
    write(pieces)
    # Threads finish in any order, and the sum must not depend on it.
    in_order = partial(sorted, key=attrgetter("squared_norm", "squared_error"))
    if runs:
        plan = decide(stats | {i: sum(in_order(own), RoundingStats()) for i, own in runs.items()})
    if not all(isinstance(plan.pieces[index], Converted) for index in runs):
        write(plan.pieces)
    return plan


def _plan(
    ties: Sequence[Sequence[int]], tensors: Sequence[Tensor], constraints: Constraints, stats: Stats
) -> WeightPlan:
    """Each group in `ties` gets one type."""
    revealed, policy = {}, constraints.policy
    for index, found in stats.items():
        tensor = tensors[index]
        if roles.is_one_signed(found) and tensor.format:
            target = policy.targets[tensor.format]
            fits = not why_unrepresentable(found, tensor.format, target, policy)
            if fits and (reason := roles.by_values(tensor, found, target)):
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
