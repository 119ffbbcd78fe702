"""Judging a result in 8 or 4 bits, whose loss is too large for the usual tolerance."""

import math
from collections.abc import Iterator, Sequence
from itertools import batched, groupby
from operator import attrgetter

import numpy as np

from narrowcast.numeric.encodings import SCALED, Encoding
from narrowcast.options import Checks, Policy
from narrowcast.results import Difference
from narrowcast.storage.tensor import Array
from narrowcast.verify import measures
from narrowcast.verify.metrics import Metric, Sides
from narrowcast.verify.runner import Runner
from narrowcast.verify.scoring import LONG_EPISODE, Scorer
from narrowcast.verify.workloads.episodes import Episode, Result

DIVERGENCE = "Kullback-Leibler divergence"
CONSTANT = "no better than a constant"
ALLOWANCE = 3  # an output may err this many times as much as a tensor may
UNSCALED = 4  # times the divergence: without scales, small weights are subnormal in 8 bits
UNEXPLAINED = 0.9  # of an output's variation; a constant leaves all of it unexplained
FEWEST_VALUES = 16  # with fewer, noise can outweigh the variation by chance


def encoding_of(policy: Policy) -> Encoding | None:
    """The target that is below 16 bits, if there is one."""
    plain = (Encoding(t) for t in policy.targets.values() if t.is_float and t.bits == 8)
    return SCALED[policy.scaled] if policy.scaled else next(plain, None)


def pooled(episodes: Sequence[Episode]) -> list[Episode]:
    """Calls joined into episodes, since a loss is an average, and one call may hold a few rows."""
    return [
        Episode(origin, steps)
        for origin, alike in groupby(episodes, attrgetter("origin"))
        for steps in batched((s for e in alike for s in e.steps), LONG_EPISODE - 1, strict=False)
    ]


class LossyScorer(Scorer):
    """The default limits are the encoding's, and the figure for tokens is their divergence."""

    def __init__(
        self, runner: Runner, episodes: Sequence[Episode], checks: Checks, encoding: Encoding
    ) -> None:
        usual = ALLOWANCE * encoding.tolerance
        super().__init__(runner, episodes, checks, usual, wide=True)
        tokens = [name for name, metric in self.metrics.items() if "divergence" in metric.words]
        self.metrics |= dict.fromkeys(tokens, Metric(DIVERGENCE, _divergence, math.inf, True))
        if checks.tolerance is not None:
            self.tolerance = checks.tolerance
        elif tokens:
            self.tolerance = encoding.divergence * (1 if encoding.block else UNSCALED)
            self.tolerances = dict.fromkeys(self.metrics.keys() - tokens, usual) | self.tolerances

    def share(self, difference: Difference) -> float:
        """A divergence grows with the square of the errors, and the allocator squares shares."""
        return math.pow(super().share(difference), 0.5 if difference.measure == DIVERGENCE else 1)

    def __call__(self, episode: Episode, results: Sequence[Result]) -> list[Difference]:
        found = super().__call__(episode, results)
        # The user's samples may all be alike, but the built-in ones are known to differ.
        if episode.origin == "given" or any(difference.problem for difference in found):
            return found
        sides = results, [step.result for step in episode.steps]
        constant = [
            Difference(name, math.inf, problem=CONSTANT)
            for name in self.metrics
            if _is_constant(*(_rows([result.outputs[name] for result in side]) for side in sides))
        ]
        return constant or found


def _divergence(sides: Sides) -> float:
    """Over every position."""
    got, want = _rows([sides.got]), _rows([sides.want])
    return sum(len(a) * measures.token_divergence(a, b) for a, b in _chunks(got, want)) / len(want)


def _is_constant(got: Array, want: Array) -> bool:
    """Whether the result says next to nothing of how the output varies from row to row."""
    means, squares = (got.mean(0, np.float64), want.mean(0, np.float64)), np.zeros(3)
    for chunk in _chunks(got, want):
        with np.errstate(invalid="ignore"):
            a, b = (side - mean for side, mean in zip(chunk, means, strict=True))
        squares += [np.square(x[np.isfinite(x)]).sum() for x in (a, b, a - b)]
    varies, should_vary, error = map(math.sqrt, squares)
    if want[1:].size < FEWEST_VALUES:
        return varies < (1 - UNEXPLAINED) * should_vary
    return 0 < UNEXPLAINED * should_vary < error


def _rows(arrays: list[Array]) -> Array:
    """Along the last axis. If its length varies, as that of sound does, each value is a row."""
    width = arrays[0].shape[-1] if len({x.shape[-1] for x in arrays}) == 1 else 1
    rows = [x.reshape(-1, width) for x in arrays]
    return np.concatenate(rows) if rows[1:] else rows[0]


def _chunks(got: Array, want: Array) -> Iterator[tuple[Array, Array]]:
    step = measures.DIVERGENCE_ROWS
    return ((got[at : at + step], want[at : at + step]) for at in range(0, len(want), step))
