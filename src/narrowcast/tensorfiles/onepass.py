"""Deciding and writing with one read of the source, where the tensors survive as they mostly do.

A large tensor is judged by its first values, and measured whole while it is written. Only if that
changes a decision is the file written again.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from narrowcast.errors import RangeError
from narrowcast.numeric.fit import Fit
from narrowcast.precision.survival import objection, overflows
from narrowcast.precision.weights import Plan, Rules, judge
from narrowcast.storage.pieces import Converted, Piece
from narrowcast.storage.stream import measure
from narrowcast.storage.tensor import Tensor

SAMPLE = 1 << 14  # elements
LARGE = 8 * SAMPLE


def write_survivors(
    tensors: Sequence[Tensor],
    rules: Rules,
    write: Callable[[Sequence[Piece]], dict[str, Fit]],
    *,
    alone: bool,
) -> Plan:
    """Write the tensors, with those that survive converted. One that is `alone` must survive."""

    def plan_for(fits: dict[int, Fit]) -> Plan:
        plan = judge(tensors, fits, rules)
        if alone and fits and not plan.decisions[0].converted:
            raise _misfit(tensors[0], fits[0], rules)
        return plan

    fits, sampled = _first_look(tensors, rules)
    plan = plan_for(fits)
    pieces = list(plan.pieces)
    for index in sampled:
        pieces[index] = _on_trial(pieces[index], rules)
    found = write(pieces)
    if sampled:
        plan = plan_for(fits | {index: found[tensors[index].name] for index in sampled})
        if not all(isinstance(plan.pieces[index], Converted) for index in sampled):
            write(plan.pieces)
    return plan


def _first_look(tensors: Sequence[Tensor], rules: Rules) -> tuple[dict[int, Fit], set[int]]:
    """A Fit for each tensor to convert, and which of them come from a sample that survives."""
    options = rules.options
    jobs = {
        i: (tensor, target) for i, tensor in enumerate(tensors) if (target := rules.wanted(tensor))
    }
    samples = {
        index: (replace(tensor, shape=(SAMPLE,), order=()), target)
        for index, (tensor, target) in jobs.items()
        if tensor.count > LARGE
    }
    fits = {
        index: fit
        for (index, (tensor, target)), fit in zip(
            samples.items(), measure(list(samples.values())), strict=True
        )
        if tensor.format and not objection(fit, tensor.format, target, options)
    }
    rest = {index: job for index, job in jobs.items() if index not in fits}
    whole = measure(list(rest.values()), options.progress)
    return fits | dict(zip(rest, whole, strict=True)), set(fits)


def _on_trial(piece: Piece, rules: Rules) -> Converted:
    assert isinstance(piece, Converted)
    mode = replace(piece.mode, overflow=rules.options.overflow or "ieee")
    return replace(piece, mode=mode, measured=True)


def _misfit(tensor: Tensor, fit: Fit, rules: Rules) -> RangeError:
    target = rules.wanted(tensor)
    assert target and tensor.format
    if overflows(fit, target, rules.options):
        cause = f"values overflow {target}, which ends at {target.max:g}"
        return RangeError(f"{cause}; choose a wider type, or --overflow saturate or ieee")
    cause = objection(fit, tensor.format, target, rules.options)
    return RangeError(f"{cause}; choose a wider type, or accept the loss with --force '*'")
