"""How each kind of output is measured, and whether its values bear a guess at its kind out."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from narrowcast.errors import InputError
from narrowcast.options import OutputKind
from narrowcast.results import Difference
from narrowcast.storage.tensor import Array
from narrowcast.verify import measures
from narrowcast.verify.measures import label_error, relative_error, score_error
from narrowcast.verify.outputs import SHORTEST_SOUND, USER, OutputSpec

type Outputs = Mapping[str, Any]

# How many times the tolerance the plain error may be, where it is not what the user sees:
STATE_ALLOWANCE = 3  # its effect on the other outputs is judged too
GUESS_ALLOWANCE = 10  # unless the user said what the output is
FEWEST_CANDIDATES = 16  # rows of a detector
FOUND = 0.5  # a candidate with this score is a detection
MOST_RUNS_OF_COLUMNS = 8
FEW_COLUMNS = 16  # these are judged one by one


class Sides(NamedTuple):
    """One output of the judged model and of the original."""

    got: Array
    want: Array
    least: float  # a root mean square below which the output says nothing
    all_got: Outputs
    all_want: Outputs


class Metric(Struct, frozen=True):
    """An output's error is the larger of its own and the plain one, which is relative L2."""

    words: str
    error: Callable[[Sides], float] | None = None
    allowance: float = 1  # for the plain error
    classes: bool = False  # the last axis holds classes, so the top one means something

    def difference(self, name: str, got: Outputs, want: Outputs, least: float) -> Difference:
        plain = measures.difference(
            name, got[name], want[name], least, exact=self in (EXACT, PICKS)
        )
        found = replace(plain, top1_agreement=plain.top1_agreement if self.classes else None)
        if not (self.error or self.allowance > 1) or plain.problem or not want[name].size:
            return found
        try:
            own = self.error(Sides(got[name], want[name], least, got, want)) if self.error else 0
        except ValueError, IndexError:  # this call's outputs are not like the others
            return found
        if math.isnan(own):  # the reference itself holds NaN
            return found
        capped = plain.error / self.allowance if self.allowance < math.inf else 0
        words = self.words if own >= capped or self.allowance == 1 else self._capped_words
        return replace(found, error=max(own, capped), centered_error=None, measure=words)

    @property
    def _capped_words(self) -> str:
        return f"relative L2 error of {self.words.removeprefix('error of ')} / {self.allowance:g}"


class Seen(NamedTuple):
    """What the original gave for one output."""

    spec: OutputSpec
    arrays: list[Array]
    wide: bool  # whether results keep the output's type, so that near-ties need not become ties

    def all(self, test: Callable[[Array], Any]) -> bool:
        return all(np.all(test(x)) for x in self.arrays)

    def suggests(self, test: Callable[[Array], Any]) -> bool:
        return not self.spec.is_guess or self.all(test)


FEATURES = Metric("relative L2 error")
EXACT = Metric("wrong labels")  # for integers that are no quantities, also in lists and maps
# Some picks of a ranking are near-ties, and their scores are out of sight inside a loop.
PICKS = Metric("share of changed picks", lambda s: float(np.mean(s.got != s.want)), math.inf)


def metrics(
    specs: Sequence[OutputSpec], seen: Sequence[Outputs], *, wide: bool
) -> dict[str, Metric]:
    """For each output, that of the first of its kinds which the original's outputs bear out."""
    found: dict[str, Metric] = {}
    for spec in specs:
        if "boxes" in spec.kinds and spec.name not in found:
            found |= _detections(spec, specs, seen)
    for spec in (spec for spec in specs if spec.name not in found):
        arrays = [outputs[spec.name] for outputs in seen]
        numbers = "f" if "labels" in spec.kinds[-1:] else "fiu"
        if not (_are_arrays(arrays) and all(x.dtype.kind in numbers for x in arrays)):
            found[spec.name] = PICKS if spec.ranked and _are_arrays(arrays) else EXACT
            continue
        if not (arrays := [x for x in arrays if x.size]):
            found[spec.name] = FEATURES
            continue
        fits = (KINDS[kind](Seen(spec, arrays, wide)) for kind in spec.kinds)
        if not (metric := next(filter(None, fits), None)) and spec.source == USER:
            raise InputError(
                f"--measure: {spec.name!r} has no {spec.kinds[0]}, which takes "
                f"{NEEDS[spec.kinds[0]]}; choose another kind, or leave it out"
            )
        found[spec.name] = metric or FEATURES
    return {spec.name: found[spec.name] for spec in specs}


def _allowance(spec: OutputSpec) -> float:
    return math.inf if spec.source == USER else GUESS_ALLOWANCE


def _classes(seen: Seen) -> Metric | None:
    fits = seen.suggests(lambda x: x.ndim in (2, 3))
    return replace(FEATURES, classes=True) if fits else None


def _tokens(seen: Seen) -> Metric | None:
    if not seen.suggests(lambda x: x.ndim == 3 and x.shape[-1] >= seen.spec.vocabulary):
        return None
    words = "scaled root of the next-token divergence"
    return Metric(words, lambda s: measures.token_error(s.got, s.want), classes=True)


def _labels(seen: Seen) -> Metric | None:
    fits = seen.suggests(_is_whole)
    return Metric("wrong labels", lambda s: label_error(s.got, s.want)) if fits else None


def _scores(seen: Seen) -> Metric | None:
    """Their own error is the plain one, relative to at least one sure score, so it needs no cap."""
    if not seen.all(_is_unit):
        return None
    return Metric(
        "error of the scores",
        lambda s: score_error(s.got, s.want, ranked=seen.wide),
        math.inf,
        seen.spec.distribution,
    )


def _sound(seen: Seen) -> Metric | None:
    def is_wave(x: Array) -> bool:
        """One long axis, with values that swing round zero."""
        long = x.ndim and x.shape[-1] >= max(SHORTEST_SOUND, x.size / 16)
        return bool(long and abs(x.mean(dtype=np.float64)) <= measures.rms(x) / 2)

    if not (seen.suggests(is_wave) and seen.all(lambda x: x.size >= measures.FRAME)):
        return None
    return Metric(
        "error of the spectrum",
        lambda s: measures.spectrum_error(s.got, s.want, s.least),
        _allowance(seen.spec),
    )


def _level(seen: Seen) -> Metric | None:
    def is_flat(x: Array) -> bool:
        x = measures.without_fills(np.atleast_1d(x))
        return bool(0 < seen.spec.level * np.std(x - measures.level_of(x)) < measures.rms(x))

    if seen.spec.is_guess and not any(map(is_flat, seen.arrays)):
        return None
    return Metric("error of the change", lambda s: measures.level_error(s.got, s.want))


def _columns(seen: Seen) -> Metric | None:
    """Rows such as box, score and class id, in which large columns would drown the others."""
    for axis in (-1, -2, 1):
        if any(x.ndim < 2 or x.shape[axis] != seen.arrays[0].shape[axis] for x in seen.arrays):
            continue
        rows = np.concatenate([_rows(x, axis) for x in seen.arrays])
        labels = _is_whole(rows).all(0) & seen.spec.labelled
        scores = _is_unit(rows).all(0) & ~labels
        runs = 1 + np.count_nonzero(np.diff(labels + 2 * scores))
        if 1 < runs <= MOST_RUNS_OF_COLUMNS or not seen.spec.is_guess:
            break
    else:
        return None
    others = np.flatnonzero(~(labels | scores))
    groups = others[:, None] if len(others) <= FEW_COLUMNS or not seen.spec.is_guess else [others]

    def error(sides: Sides) -> float:
        got, want = _rows(sides.got, axis), _rows(sides.want, axis)
        errors = [relative_error(got[:, group], want[:, group]) for group in groups]
        if labels.any():
            errors.append(label_error(got[:, labels], want[:, labels]))
        if scores.any():
            errors.append(score_error(got[:, scores], want[:, scores], ranked=seen.wide))
        return max(errors)

    return Metric("error of the worst column", error)


KINDS: dict[OutputKind, Callable[[Seen], Metric | None]] = {
    "features": lambda _: FEATURES,
    "classes": _classes,
    "tokens": _tokens,
    "scores": _scores,
    "labels": _labels,
    "sound": _sound,
    "level": _level,
    "columns": _columns,
    "boxes": lambda _: None,  # found together with their scores
    "state": lambda _: Metric("state", allowance=STATE_ALLOWANCE),
}
NEEDS: dict[OutputKind, str] = {
    "scores": "values between 0 and 1",
    "sound": f"{measures.FRAME:,} samples or more",
    "columns": "two axes or more",
    "boxes": "four columns, and another output with class scores for the same rows",
}


def _detections(
    boxes: OutputSpec, specs: Sequence[OutputSpec], seen: Sequence[Outputs]
) -> dict[str, Metric]:
    """Boxes and class scores for the same candidates, most of which the user discards."""
    first = seen[0][boxes.name]
    if not (_is_float(first) and first.size and first.ndim in (2, 3) and first.shape[-1] == 4):
        return {}
    for scores in specs:
        x = seen[0][scores.name]
        if scores is boxes or not (_is_float(x) and x.size and x.shape[:-1] == first.shape[:-1]):
            continue
        rows = np.concatenate([_rows(outputs[scores.name], -1) for outputs in seen])
        confidence = _confidence(rows)
        discards = np.mean(confidence(rows).max(1) < FOUND) > 0.5
        if not boxes.is_guess or (discards and x.shape[-2] >= FEWEST_CANDIDATES):
            break
    else:
        return {}

    def metric(name: str) -> Metric:
        def error(sides: Sides) -> float:
            got, want = (confidence(_rows(s[scores.name], -1)) for s in sides[-2:])
            found = np.maximum(got, want).max(1) >= FOUND
            if name == scores.name:
                return relative_error(got[found], want[found], 1)
            return relative_error(_rows(sides.got, -1)[found], _rows(sides.want, -1)[found])

        return Metric("error of the detections", error, _allowance(boxes))

    return {s.name: metric(s.name) for s in (boxes, scores) if s is boxes or s.source != USER}


def _confidence(rows: Array) -> Callable[[Array], Array]:
    """How rows like these become the probability of each class of object."""
    usual = int(np.bincount(rows.argmax(1)).argmax())
    at_an_end = rows.shape[1] > 1 and usual in (0, rows.shape[1] - 1)
    background = at_an_end and np.median(rows[:, usual]) > (0.5 if _is_unit(rows).all() else 0)
    objects = np.arange(rows.shape[1]) != (usual if background else -1)
    if _is_unit(rows).all():
        return lambda x: x[:, objects]
    if background:
        return lambda x: np.exp(measures.log_softmax(x))[:, objects]
    return lambda x: (1 + np.tanh(x.astype(np.float64) / 2)) / 2


def _are_arrays(outputs: list[Any]) -> bool:
    return all(isinstance(output, np.ndarray) for output in outputs)


def _is_float(output: object) -> bool:
    return isinstance(output, np.ndarray) and output.dtype.kind == "f"


def _is_whole(values: Array) -> Array:
    return np.asarray(values == np.round(values))


def _is_unit(values: Array) -> Array:
    return np.asarray((values >= 0) & (values <= 1))


def _rows(values: Array, axis: int) -> Array:
    return np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])
