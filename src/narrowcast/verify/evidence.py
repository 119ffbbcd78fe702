"""What runs of the original show: the ranges of its values, and the trials for its conversions."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from narrowcast.ir.graph import Graph
from narrowcast.options import Sample
from narrowcast.planning.analysis import Range
from narrowcast.storage.progress import Progress
from narrowcast.verify.runner import RunMode, Runner
from narrowcast.verify.trials import Trial
from narrowcast.verify.workloads.episodes import CannotRun, Episode, holds_floats
from narrowcast.verify.workloads.recording import record
from narrowcast.verify.workloads.stress import CHEAP_WORK, Growth, stress

# How many times larger a value may get on other inputs than it was on these.
HEADROOM = {"given": 4, "synthetic": 8, "stress": 2}
SPOT_WORK = 4e9  # multiply-adds for each further way of running a plan, beyond its first episode


class Evidence(Struct, frozen=True):
    episodes: list[Episode]
    growth: Growth | None = None

    @property
    def given(self) -> bool:
        return self.episodes[0].origin == "given"

    @property
    def binding(self) -> list[Episode]:
        """Those that the verdict rests on: the user's, or else the synthetic ones."""
        return [
            e for e in self.episodes if e.origin == self.episodes[0].origin and e.allowance == 1
        ]

    def ranges(self, graph: Graph) -> dict[str, Range]:
        peaks: dict[str, float] = {}
        limits: dict[str, float] = {}
        for episode in self.episodes:
            for key, peak in (item for step in episode.steps for item in step.result.peaks.items()):
                peaks[key] = max(peaks.get(key, 0), peak * (episode.origin != "stress"))
                limits[key] = max(limits.get(key, 0), peak * HEADROOM[episode.origin])
        for key, peak in self.growth.peaks(graph).items() if self.growth else ():
            limits[key] = max(limits.get(key, 0), peak * HEADROOM["stress"])
        sizes = self._sizes()
        for key, limit in limits.items():
            peaks[key] = peaks.get(key) or limit / HEADROOM["stress"]
        return {
            key: Range(peak, limits[key] / peak if peak else 1, sizes.get(key))
            for key, peak in peaks.items()
        }

    def _sizes(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        steps = (step for episode in self.binding for step in episode.steps)
        for step in sorted(steps, key=lambda step: step.result.work):
            sizes |= {key: size for key, size in step.result.sizes.items() if size}
        if (growth := self.growth) and growth.to_usual:
            for key, size in growth.long.sizes.items():
                exponent = growth.exponent(growth.short.sizes.get(key, 0), size)
                sizes[key] = round(size * growth.to_usual**exponent) or sizes.get(key, 0)
        return sizes

    def trials(self, way: RunMode, gross: float = math.inf) -> list[Trial]:
        """Emulation gets every episode that is worth its time. The other ways get spot checks.

        Under 16-bit sums, only an error of `gross` times the tolerance counts.
        """
        episodes = [e for e in self.episodes if e.origin != "stress" or e.work <= CHEAP_WORK]
        if way is RunMode.PLAIN:
            return [Trial(e, way) for e in _within(SPOT_WORK, list(map(_ends, self.binding)))]
        if way is RunMode.NARROW_SUMS:
            episodes = _within(SPOT_WORK, [replace(e, steps=e.steps[:2]) for e in episodes])
            return [
                Trial(e, way, math.inf if e.origin == "stress" else gross, False) for e in episodes
            ]
        binding = self.binding
        return [Trial(e, way, e.allowance, any(e is one for one in binding)) for e in episodes]


def gather(
    runner: Runner, samples: Sequence[Sample], progress: Progress, *, beyond: bool = True
) -> Evidence:
    """Raises `CannotRun` if runs show nothing. `beyond` adds inputs to the user's own."""
    episodes = record(runner, samples, progress, beyond=beyond)
    evidence = Evidence(episodes)
    results = (step.result for episode in evidence.binding for step in episode.steps)
    outputs = (output for result in results for output in result.outputs.values())
    if all(holds_floats(output) and np.isnan(output).all() for output in outputs):
        inputs = "given" if samples else "synthetic"
        raise CannotRun(f"it gives nothing but NaN or empty outputs on the {inputs} inputs")
    if not beyond:
        return Evidence(evidence.binding)
    more = stress(runner, episodes)
    return Evidence([*episodes, *more.episodes], more.growth)


def _within(work: float, episodes: list[Episode]) -> list[Episode]:
    """The cheapest episodes that fit, and at least one."""
    chosen: list[Episode] = []
    for episode in sorted(episodes, key=lambda e: (e.allowance, e.work)):
        if (work := work - episode.work) < 0 and chosen:
            break
        chosen.append(episode)
    return chosen


def _ends(episode: Episode) -> Episode:
    """The first and last steps, each on the original's state."""
    steps = [episode.steps[0], *episode.steps[1:][-1:]]
    return replace(episode, steps=[replace(step, fed_back={}) for step in steps])
