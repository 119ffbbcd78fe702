"""How far a result is from its reference, by each measure that an output may call for.

Every error is scaled so that one tolerance suits all measures, and grows in proportion to the
rounding errors behind it.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.lib.stride_tricks import sliding_window_view

from narrowcast.errors import InputError
from narrowcast.options import Measure
from narrowcast.results import CENTERED_ALLOWANCE, Difference
from narrowcast.storage.tensor import Array

CHUNK = 1 << 16  # elements compared at a time, in float64
DIVERGENCE_SCALE = 10  # a tolerance of 0.01 allows a divergence of 0.001
DIVERGENCE_ROWS = 48
FEWEST_FOR_A_LEVEL = 8  # values
STRAY_PEAKS, PLATEAU = 2, 1e-5  # near-ties add a few peaks, and float32's noise does on flat ground
SURE = 12  # log-odds past which a probability counts as 0 or 1
FRAME, HOP = 1024, 256  # samples, of a spectrum
FILL, FILL_GAP = 1000, 100  # the least size of a fill, and how many times the rest it is
MASKED = 1e30  # a value of this size is one that a mask rules out
NEW_NAN, LOST_NAN = "new NaN or infinity", "a NaN or infinity was lost"


def difference(
    name: str, got: Any, expected: Any, least: float = 0, *, exact: bool = True
) -> Difference:
    """The measure for values of no special kind, also in lists and dictionaries.

    A reference whose root mean square is below `least` counts as that large. If `exact`, integers
    are right or wrong.
    """
    if isinstance(expected, Mapping) and isinstance(got, Mapping) and got.keys() == expected.keys():
        return difference(name, np.array([*got.values()]), np.array([expected[k] for k in got]))
    if isinstance(expected, list) and isinstance(got, list) and len(got) == len(expected):
        parts = (difference(name, *pair) for pair in zip(got, expected, strict=True))
        return worst([Difference(name, 0.0), *parts])
    if got is None and expected is None:
        return Difference(name, 0.0)
    if not (isinstance(got, np.ndarray) and isinstance(expected, np.ndarray)):
        return Difference(name, math.inf, problem="its structure differs")
    if got.shape != expected.shape:
        return Difference(name, math.inf, problem=f"shape {got.shape}, not {expected.shape}")
    if not expected.size:
        return Difference(name, 0.0)
    if expected.dtype.kind in ("fV" if exact else "fViu"):
        return _numeric(name, got, expected, least)
    if expected.dtype.kind == "b":  # a mask's edge always moves a little
        return Difference(name, float(np.mean(got != expected)), measure="share of wrong values")
    return Difference(name, label_error(got, expected), measure="wrong labels")


def _numeric(name: str, got: Array, expected: Array, least: float) -> Difference:
    width = expected.shape[-1] if expected.ndim else 1
    got, expected = got.reshape(-1, width), expected.reshape(-1, width)
    norms, agreeing, step = [0.0] * 6, 0, max(CHUNK // width, 1)
    for start in range(0, len(expected), step):
        have, want = (side[start : start + step].astype(np.float64) for side in (got, expected))
        agreeing += int(np.count_nonzero(have.argmax(1) == want.argmax(1)))
        if not (finite := np.isfinite(want)).all():
            if not np.array_equal(have[~finite], want[~finite], equal_nan=True):
                return Difference(name, math.inf, problem=LOST_NAN)
            have[~finite] = want[~finite] = 0
        if not np.isfinite(have).all():
            return Difference(name, math.inf, problem=NEW_NAN)
        have -= want
        fills = have[filled := _fills(want)], want[filled]
        have[filled] = want[filled] = 0
        parts = (have, want, *(x - x.mean(1, keepdims=True) for x in (have, want)), *fills)
        norms = [math.hypot(so_far, norm(part)) for so_far, part in zip(norms, parts, strict=True)]
    least *= math.sqrt(expected.size)
    error = max(_ratio(norms[0], max(norms[1], least)), _ratio(norms[4], norms[5]))
    if width == 1 or norms[3] <= 1e-6 * norms[1]:  # rows without contrast have no centered error
        return Difference(name, error)
    return Difference(name, error, _ratio(norms[2], max(norms[3], least)), agreeing / len(expected))


def _fills(values: Array) -> Array | slice:
    """Where a mask has put huge negative values, which would swamp the others in a norm."""
    if values.min(initial=0) <= -FILL:
        filled = values <= -FILL
        if 0 < FILL_GAP * np.abs(values[~filled]).max(initial=0) < -values[filled].max():
            return filled
    return slice(0)


def without_fills(values: Array) -> Array:
    values = values.copy()
    values[_fills(values)] = 0
    return values


def own(measure: Measure, got: Mapping[str, Any], expected: Mapping[str, Any]) -> Difference:
    """Of all outputs, by the user's own measure."""
    figure = measure(expected, got)
    try:
        error = float(figure)
    except TypeError, ValueError:
        raise InputError(f"measure= must return one number, not {type(figure).__name__}") from None
    return Difference(
        "all outputs", math.inf if math.isnan(error) else error, measure="your measure"
    )


def relative_error(got: Array, expected: Array, least: float = 0) -> float:
    """L2, of finite values. A reference whose norm is below `least` counts as that large."""
    want = expected.astype(np.float64)
    return _ratio(norm(got.astype(np.float64) - want), max(norm(want), least))


def label_error(got: Array, expected: Array) -> float:
    """Labels and indices are right or wrong. The root lets hardly any be wrong."""
    return math.sqrt(np.mean(got != expected))


def level_of(values: Array) -> Array:
    """What the values have in common: the mean of each row, or of each column, or of all."""
    table = values.astype(np.float64).reshape(-1, values.shape[-1] if values.ndim else 1)
    axes = [axis for axis in (0, 1) if table.shape[axis] >= FEWEST_FOR_A_LEVEL]
    means = [table.mean(axis, keepdims=True) for axis in axes] or [table.mean(keepdims=True)]
    closest = min(means, key=lambda mean: norm(table - mean))
    return np.broadcast_to(closest, table.shape).reshape(values.shape)


def level_error(got: Array, expected: Array) -> float:
    """Relative to how much the values vary, and not to their common level."""
    level = level_of(expected)
    if not (change := norm(expected - level)):
        return 0.0
    return norm(got.astype(np.float64) - expected) / change / CENTERED_ALLOWANCE


def score_error(got: Array, expected: Array, *, ranked: bool) -> float:
    """Of probabilities. An answer with no score near 1 is empty, so it needs no relative accuracy.

    If they are `ranked`, their log-odds count too, which show ties near 0 and 1.
    """
    error = relative_error(got, expected, 1)
    if not ranked:
        return error
    return max(error, relative_error(_log_odds(got), _log_odds(expected), math.sqrt(got.size)))


def _log_odds(scores: Array) -> Array:
    edge = math.exp(-SURE)
    clipped = scores.astype(np.float64).clip(edge, 1 - edge)
    return np.asarray(np.log(clipped / (1 - clipped)))


def token_divergence(got: Array, expected: Array) -> float:
    """The mean Kullback-Leibler divergence of next-token distributions, given as logits."""
    rows = expected.size // expected.shape[-1]
    chosen = np.unique(np.linspace(0, rows - 1, DIVERGENCE_ROWS).astype(int))
    have, want = (log_softmax(side.reshape(rows, -1)[chosen]) for side in (got, expected))
    possible = np.isfinite(want)
    gaps = np.subtract(want, have, out=np.zeros_like(want), where=possible)
    return max(float((np.exp(want) * gaps).sum(1).mean()), 0.0)


def token_error(got: Array, expected: Array) -> float:
    return math.sqrt(token_divergence(got, expected) / DIVERGENCE_SCALE)


def log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def spectrum_error(got: Array, expected: Array, least: float = 0) -> float:
    """Of short-time magnitudes, as the ear does not hear a phase that drifts."""
    window = np.hanning(FRAME)
    frames = (sliding_window_view(side.ravel(), FRAME)[::HOP] for side in (got, expected))
    have, want = (np.abs(np.fft.rfft(side * window)) for side in frames)
    return relative_error(have, want, least * norm(window) * math.sqrt(want.size))


def flipped_share(got: Array, expected: Array, scores: Array, axis: int, near: float) -> float:
    """The share of picks, as indices along `axis`, that are worse by the reference's scores.

    A loss of less than `near` times the usual spread of the scores is a near-tie, and excused.
    """
    if got.ndim < scores.ndim:
        got, expected = np.expand_dims(got, axis), np.expand_dims(expected, axis)
    scores = scores.astype(np.float64)
    have, want = (np.sort(np.take_along_axis(scores, side, axis), axis) for side in (got, expected))
    usable = np.abs(scores) < MASKED
    spread = np.nanmean(scores.std(axis, where=usable | ~usable.any(axis, keepdims=True)))
    with np.errstate(invalid="ignore"):
        return float((np.abs(have - want) > near * spread).mean())


def extra_peaks(got: Array, expected: Array, first: Array, second: Array) -> float:
    """For each place where two maps are equal, how many more there are. A peak may move."""
    distinct = np.abs(first - second) > PLATEAU * np.abs(first).max()
    gained, lost = int((got & ~expected & distinct).sum()), int((expected & ~got).sum())
    return max(gained - lost - STRAY_PEAKS, 0) / max(int(expected.sum()), 1)


def norm(values: Array) -> float:
    """The L2 norm of float64 values, also of those whose squares leave its range."""
    flat = values.ravel()
    total = float(np.einsum("i,i", flat, flat))
    if 1e-280 < total < math.inf or not 0 < (peak := float(np.abs(flat).max(initial=0))) < math.inf:
        return math.sqrt(total)
    return peak * norm(flat / peak)


def rms(values: Array) -> float:
    return norm(values.astype(np.float64)) / math.sqrt(values.size or 1)


def _ratio(error: float, reference: float) -> float:
    return error / reference if reference else math.inf if error else 0.0


def worst(differences: Iterable[Difference]) -> Difference:
    """The worst figures among several measurements of one output."""
    differences = list(differences)
    centered = [d.centered_error for d in differences if d.centered_error is not None]
    agreement = [d.top1_agreement for d in differences if d.top1_agreement is not None]
    return replace(
        max(differences, key=lambda d: d.error),
        centered_error=max(centered, default=None),
        top1_agreement=min(agreement, default=None),
    )


def worst_by_name(differences: Iterable[Difference]) -> list[Difference]:
    groups: dict[str, list[Difference]] = {}
    for item in differences:
        groups.setdefault(item.name, []).append(item)
    return [worst(group) for group in groups.values()]
