"""Comparing the tensors of any two sources, a tile at a time."""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from narrowcast.errors import UsageError
from narrowcast.formats.checkpoints import roles
from narrowcast.formats.checkpoints.roles import Role
from narrowcast.numeric.formats import FLOAT16, FLOAT64
from narrowcast.numeric.kernels import convert_buffer
from narrowcast.numeric.modes import Mode
from narrowcast.options import Checks, Options
from narrowcast.planning.representability import ALLOWED_ROUNDOFFS
from narrowcast.reasons import ReasonKind
from narrowcast.results import Comparison, Difference
from narrowcast.storage.parts import Part, boxes, share
from narrowcast.storage.stream import measure
from narrowcast.storage.tensor import Array, Computed, Tensor
from narrowcast.storage.tiles import read_tile
from narrowcast.storage.workers import Workspace
from narrowcast.verify.measures import norm

WIDEN = Mode(overflow="ieee")
SAMPLE = 1 << 10  # values that show whether a tensor has both signs


class Gap(NamedTuple):
    """The size of one tile's error and of its reference."""

    error: float
    reference: float
    problem: str = ""


class Measure(NamedTuple):
    words: str
    of_tile: Callable[[Array, Array], Gap] | None = None  # from the reference and the errors
    total: Callable[..., float] = math.hypot  # of the tiles' figures
    tolerance: float | None = None  # its own default


def _worst_relative(reference: Array, error: Array) -> Gap:
    shares = np.abs(error[error != 0] / reference[error != 0])
    return Gap(min(float(shares.max(initial=0)), np.finfo(np.float64).max), 1)


def _centered(reference: Array, error: Array) -> Gap:
    spread = norm(reference - reference.mean())
    return Gap(norm(error), spread or norm(reference))


NOT_FINITE = Gap(0, 0, "NaNs or infinities differ")
L2 = Measure("relative L2 error")
EACH = Measure("worst relative error of one value", _worst_relative, max)
EXACT = EACH._replace(tolerance=1e-6)  # a few roundings in float32
SPREAD = Measure("error relative to the spread of the values", _centered)
MEASURES: dict[ReasonKind, Measure] = {
    **dict.fromkeys((Role.FREQUENCIES, Role.SCHEDULE, Role.TABLE, Role.DECAY), EXACT),
    **dict.fromkeys((Role.VARIANCE, Role.OPTIMIZER), EACH),
    **dict.fromkeys((Role.ROUTER_BIAS, Role.LEVEL), SPREAD),
}

type Pair = tuple[Tensor, Tensor]


def compare_tensors(
    first: list[Tensor], second: list[Tensor], options: Options, *, checkpoints: bool = False
) -> Comparison:
    """Pair the tensors by name, or one to one if each side has a single one.

    In `checkpoints`, a tensor that is no ordinary weight gets the measure that suits it.
    """
    if options.checks.inputs or options.checks.measure:
        raise UsageError("these are compared tensor by tensor, and not run; leave out --inputs")
    if len(first) == len(second) == 1:
        second, checkpoints = [replace(second[0], name=first[0].name)], False
    ours, theirs = _keyed(first), _keyed(second)
    problems = {key: _mismatch(ours.get(key), theirs.get(key)) for key in ours | theirs}
    pairs = {key: (ours[key], theirs[key]) for key, problem in problems.items() if not problem}
    special = _fitting_measures([*pairs.values()]) if checkpoints else {}
    gaps = dict(zip(pairs, _measure([*pairs.values()], special, options), strict=True))
    checks, differences = options.checks, []
    own = checks.tolerances_of(name for name, _ in problems)
    for key, problem in problems.items():
        name, chosen = key[0], special.get(key[0], L2)
        found = _difference(name, [Gap(0, 0, problem)] if problem else gaps[key], chosen)
        limit = own.get(name, None if problem else _default_limit(pairs[key], chosen, checks))
        differences.append(found if limit is None else replace(found, tolerance=limit))
    tolerance = checks.tolerance_for(tensor.format for tensor in first + second)
    passed = all(not d.problem and d.error <= d.allowed(tolerance) for d in differences)
    return Comparison(None, None, tolerance, differences, passed, "tensor by tensor")


def _default_limit(pair: Pair, chosen: Measure, checks: Checks) -> float | None:
    """A tensor's own tolerance, where the general default does not suit it."""
    if checks.tolerance is not None:
        return None
    limits = [t.data.encoding.tolerance for t in pair if isinstance(t.data, Computed)]
    for format in (tensor.format for tensor in pair):
        if format and format.is_float and format.bits == 8:
            limits.append(ALLOWED_ROUNDOFFS * format.roundoff)
    return chosen.tolerance or max(limits, default=None)


def _fitting_measures(pairs: list[Pair]) -> dict[str, Measure]:
    floats = [(a, b) for a, b in pairs if a.format and a.format.is_float and b.format]
    found = {tensor.name: reason for tensor, reason in roles.named([a for a, _ in floats])}
    # Values are judged as `convert` would have judged them, had it made the second side.
    candidates = [
        (a, b.format if b.format.is_float and b.format.bits < 32 else FLOAT16)
        for a, b in floats
        if b.format and a.name not in found
    ]
    starts = [(replace(a, shape=(min(a.count, SAMPLE),), order=()), to) for a, to in candidates]
    jobs = [
        job for job, s in zip(candidates, measure(starts), strict=True) if roles.is_one_signed(s)
    ]
    for (tensor, target), stats in zip(jobs, measure(jobs), strict=True):
        if reason := roles.by_values(tensor, stats, target):
            found[tensor.name] = reason
    return {name: MEASURES.get(reason.kind, L2) for name, reason in found.items()}


def _keyed(tensors: list[Tensor]) -> dict[tuple[str, int], Tensor]:
    """A model may use a name twice; those are paired in order."""
    seen = Counter[str]()
    keyed = {}
    for tensor in tensors:
        keyed[tensor.name, seen[tensor.name]] = tensor
        seen[tensor.name] += 1
    return keyed


def _mismatch(a: Tensor | None, b: Tensor | None) -> str:
    if a is None or b is None:
        return f"only in the {'first' if a else 'second'}"
    if a.shape != b.shape:
        return f"shape {b.shape}, not {a.shape}"
    if a.type_name != b.type_name and not (a.format and b.format):
        return f"type {b.format or b.type_name}, not {a.format or a.type_name}"
    return "" if a.format or a.nbytes == b.nbytes else "contents differ"


def _measure(pairs: list[Pair], special: dict[str, Measure], options: Options) -> list[list[Gap]]:
    pairs = [(_addressable(a), _addressable(b)) for a, b in pairs]
    gaps: list[list[Gap]] = [[] for _ in pairs]

    def work(space: Workspace, part: Part) -> None:
        a, b = pairs[part.item]
        if _is_discrete(a) and _is_discrete(b):
            differ = _codes(space, a, part).copy() != _codes(space, b, part)
            gap = Gap(math.sqrt(np.count_nonzero(differ)), math.sqrt(differ.size))
        else:
            sides = _numbers(space, a, part, "first"), _numbers(space, b, part, "second")
            gap = _gap(*sides, special.get(a.name, L2))
        gaps[part.item].append(gap)

    parts = (part for item, pair in enumerate(pairs) for part in boxes(item, *pair))
    share(parts, work, options.progress, "Comparing", (a for a, _ in pairs))
    return gaps


def _addressable(tensor: Tensor) -> Tensor:
    """Types of less than a byte are compared as the bytes that hold them."""
    whole = tensor.nbytes == tensor.count * tensor.itemsize
    return tensor if whole else replace(tensor, shape=(tensor.nbytes,))


def _is_discrete(tensor: Tensor) -> bool:
    """Labels, indices and flags are right or wrong. 8-bit integers are pixels or codes."""
    if tensor.format:
        return not tensor.format.is_float and tensor.format.bits > 8
    return not tensor.type_name.startswith("complex")


def _codes(space: Workspace, tensor: Tensor, part: Part) -> Array:
    data = read_tile(space, tensor, part.box or ())
    return np.frombuffer(data, tensor.format.dtype if tensor.format else f"V{tensor.itemsize}")


def _numbers(space: Workspace, tensor: Tensor, part: Part, role: str) -> Array:
    """A tile as float64."""
    data = read_tile(space, tensor, part.box or ())
    if tensor.format:
        wide = space.buffer(role, part.size * FLOAT64.itemsize)
        convert_buffer(data, tensor.format, wide, FLOAT64, WIDEN)
        return np.frombuffer(wide, np.float64)
    return np.frombuffer(data, f"f{tensor.itemsize // 2}").astype(np.float64)  # complex


def _gap(reference: Array, values: Array, chosen: Measure) -> Gap:
    with np.errstate(all="ignore"):
        size = norm(reference)
        if not math.isfinite(size) and not (finite := np.isfinite(reference)).all():
            if not np.array_equal(reference[~finite], values[~finite], equal_nan=True):
                return NOT_FINITE
            return _gap(reference[finite], values[finite], chosen)
        errors = np.subtract(values, reference, out=values)
        if not math.isfinite(error := norm(errors)):
            return NOT_FINITE
        if chosen.of_tile and errors.size:
            return chosen.of_tile(reference, errors)
        return Gap(error, size)


def _difference(name: str, gaps: list[Gap], chosen: Measure) -> Difference:
    if problem := max((gap.problem for gap in gaps), default=""):
        return Difference(name, math.inf, problem=problem)
    gaps.sort()  # threads finish in any order, and the result must not depend on it
    error, size = (chosen.total(0, 0, *(gap[side] for gap in gaps)) for side in (0, 1))
    if error and not size:
        return Difference(name, math.inf, problem="all zeros in the first only")
    return Difference(name, error and error / size, measure=chosen.words)
