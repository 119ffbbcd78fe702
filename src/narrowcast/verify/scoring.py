"""How far a model's run of an episode is from the original's."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from narrowcast.ir.traversal import downstream
from narrowcast.options import Checks
from narrowcast.results import TAKEN_OVER, Difference
from narrowcast.verify import measures
from narrowcast.verify.metrics import Outputs, metrics
from narrowcast.verify.outputs import output_specs
from narrowcast.verify.runner import Runner, result_key, score_key
from narrowcast.verify.workloads.episodes import Episode, Result
from narrowcast.verify.workloads.interface import Interface

LONG_EPISODE = 32  # steps; the last quarter of these is judged alone too, to show drift
EMPTY = 0.1  # of an output's usual level; below it, an answer to a synthetic input says nothing
NEAR_TIE = 0.5  # times the tolerance, in standard deviations of the scores

type Pair = tuple[Outputs, Outputs]  # of the judged model and of the original


class Scorer:
    """`wide` says that the judged model keeps the types of its outputs."""

    def __init__(
        self,
        runner: Runner,
        episodes: Sequence[Episode],
        checks: Checks,
        tolerance: float,
        *,
        wide: bool,
        interface: Interface | None = None,
    ) -> None:
        self.selections, self.measure, self.tolerance = runner.selections, checks.measure, tolerance
        self.given = any(episode.origin == "given" for episode in episodes)
        usual = [episode for episode in episodes if episode.origin != "stress"]
        seen = [episode.steps[-1].result.outputs for episode in usual]
        steps = (step for episode in usual for step in episode.steps)
        self.state = {name for step in steps for _, name in step.fed_back.values()}
        specs = output_specs(runner.graph, interface, self.state, checks, runner.output_kinds)
        with np.errstate(all="ignore"):
            self.metrics = metrics(specs, seen, wide=wide)
            self.levels = {name: max(_level(x[name]) for x in seen) for name in self.metrics}
        results = [value for each in self.selections if not each.random for value in each.results]
        self.taken_over = {value.key for value in downstream(results, lambda node: True)}
        self.tolerances = checks.tolerances_of(self.metrics)

    def miss(self, differences: Sequence[Difference]) -> str:
        """Says which output is furthest past its tolerance."""
        worst = max(differences, key=self.share)
        allowed, how = worst.allowed(self.tolerance), worst.problem or f"error {worst.severity:.2g}"
        return f"output {worst.name!r} misses the tolerance of {allowed:g} ({how})"

    def share(self, difference: Difference) -> float:
        """The error as a share of its tolerance."""
        return difference.severity / max(difference.allowed(self.tolerance), 1e-300)

    def __call__(self, episode: Episode, results: Sequence[Result]) -> list[Difference]:
        pairs = [(got, step.result) for got, step in zip(results, episode.steps, strict=True)]
        windows = [pairs, pairs[-len(pairs) // 4 :]][: 1 + (len(pairs) >= LONG_EPISODE)]
        with np.errstate(all="ignore"):
            found = [d for window in windows for d in self._differences(window, episode)]
        if self.measure:
            # The user's measure may rest on their own samples, as one with labels does.
            applies = episode.origin == ("given" if self.given else "synthetic")
            found = [d for d in found if d.problem in (measures.NEW_NAN, measures.LOST_NAN)]
            found += [measures.own(self.measure, a.outputs, b.outputs) for a, b in pairs if applies]
        return measures.worst_by_name(found)

    def _differences(
        self, pairs: list[tuple[Result, Result]], episode: Episode
    ) -> Iterator[Difference]:
        visible = [name for name in self.metrics if name not in self.state]
        last = pairs[-1][0].outputs, pairs[-1][1].outputs
        for names, sides in (
            (visible, _pooled([(a.outputs, b.outputs) for a, b in pairs], visible)),
            ([name for name in self.metrics if name in self.state], [last]),
        ):
            for got, expected in sides:
                for name in names:
                    least = 0 if episode.origin == "given" else EMPTY * self.levels[name]
                    found = self.metrics[name].difference(name, got, expected, least)
                    if name in self.taken_over and not found.error:
                        found = replace(found, measure=TAKEN_OVER)
                    yield replace(found, tolerance=self.tolerances.get(name))
        keys = [key for key in pairs[0][1].inner if key in pairs[0][0].inner]
        for got, expected in _pooled([(a.inner, b.inner) for a, b in pairs], keys) if keys else ():
            yield from self._scores(got, expected)
        yield from self._flips(pairs) if keys else ()

    def _scores(self, got: Mapping[str, Any], expected: Mapping[str, Any]) -> Iterator[Difference]:
        for number, selection in enumerate(self.selections):
            for key in (score_key(number, slot) for slot in range(len(selection.scores))):
                name, have, want = f"{selection.name} (scores)", got[key], expected[key]
                # Probabilities that are all tiny leave nothing to choose.
                is_unit = want.size and want.min() >= 0 and want.max() <= 1
                least = 1 / math.sqrt(want.size) if is_unit else 0
                yield replace(measures.difference(name, have, want, least), top1_agreement=None)

    def _flips(self, pairs: list[tuple[Result, Result]]) -> Iterator[Difference]:
        for number, selection in enumerate(self.selections):
            key, shares = result_key(number, 0), []
            for got, expected in ((a.inner, b.inner) for a, b in pairs):
                have, want = got.get(key), expected[key]
                if have is None or have.shape != want.shape or not want.size:
                    continue
                if selection.peaks:
                    sides = (expected[score_key(number, slot)] for slot in (0, 1))
                    shares.append(measures.extra_peaks(have, want, *sides))
                elif selection.axis is not None:
                    scores, near = expected[score_key(number, 0)], NEAR_TIE * self.tolerance
                    shares.append(measures.flipped_share(have, want, scores, selection.axis, near))
            if shares:
                name = f"{selection.name} (choices)"
                yield Difference(name, float(np.mean(shares)), measure="share of flipped choices")


def _level(output: object) -> float:
    """The root mean square of the finite values."""
    if not (isinstance(output, np.ndarray) and output.dtype.kind in "fiu" and output.size):
        return 0.0
    some = output.ravel()[:: output.size // measures.CHUNK | 1].astype(np.float64)
    return measures.rms(measures.without_fills(some[np.abs(some) < measures.MASKED]))


def _pooled(pairs: list[Pair], names: list[str]) -> list[Pair]:
    """The steps joined into one if their shapes allow, since a single one may hold little."""
    got: dict[str, Any] = {}
    expected: dict[str, Any] = {}
    for name in names if len(pairs) > 1 else ():
        have, want = ([pair[side][name] for pair in pairs] for side in (0, 1))
        arrays = all(isinstance(x, np.ndarray) for x in (*have, *want))
        shapes = [x.shape for x in want] if arrays else []
        if len(set(map(len, shapes))) != 1 or shapes != [x.shape for x in have]:
            return pairs
        varying = [
            axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len({*sizes}) > 1
        ]
        if len(varying) > 1:
            return pairs
        for joined, parts in ((got, have), (expected, want)):
            joined[name] = np.concatenate(
                [np.atleast_1d(x) for x in parts], max(varying, default=0)
            )
    return [(got, expected)] if got else pairs
