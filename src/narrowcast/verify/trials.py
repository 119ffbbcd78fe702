"""The runs that a plan must pass. They are fixed before any plan is tried."""

import math
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from narrowcast.verify.runner import RunMode
from narrowcast.verify.workloads.episodes import Episode
from narrowcast.verify.workloads.stress import CHEAP_WORK
from narrowcast.verify.workloads.workload import Workload

SPOT_WORK = 4e9  # multiply-adds for the spot checks of one mode, beyond its first episode
GROSS_ERROR = 0.5  # under 16-bit sums; an overflow inside a norm ends in zeros, not in NaN


class Trial(Struct, frozen=True, eq=False):
    """One episode, run in one mode."""

    episode: Episode
    mode: RunMode = RunMode.EMULATED
    allowance: float = 1  # times the tolerance; if infinite, results need only stay finite
    binding: bool = True  # false if it only guides the allocator, and is no part of the verdict


def trials_of(workload: Workload, modes: Sequence[RunMode], tolerance: float | None) -> list[Trial]:
    """The device gets every episode that is worth its time, and the other modes spot checks.

    `tolerance` is None if the measure is the user's own, whose scale is unknown.
    """
    episodes = [e for e in workload.episodes if e.origin != "stress" or e.work <= CHEAP_WORK]
    binding, trials = set(map(id, workload.binding)), list[Trial]()
    gross = max(GROSS_ERROR / tolerance, 1) if tolerance else math.inf
    for mode in modes:
        if mode is RunMode.PLAIN:
            trials += (Trial(e, mode) for e in _affordable(list(map(_ends, workload.binding))))
        elif mode is RunMode.NARROW_SUMS:
            for e in _affordable([replace(e, steps=e.steps[:2]) for e in episodes]):
                trials.append(Trial(e, mode, math.inf if e.origin == "stress" else gross, False))
        else:
            trials += (Trial(e, mode, e.allowance, id(e) in binding) for e in episodes)
    return trials


def lenient(trials: Sequence[Trial]) -> list[Trial]:
    """Those that are no part of the verdict need only stay finite."""
    return [trial if trial.binding else replace(trial, allowance=math.inf) for trial in trials]


def _affordable(episodes: list[Episode]) -> Iterator[Episode]:
    """The cheapest episodes that fit a spot check, and at least one."""
    work = 0.0
    for number, episode in enumerate(sorted(episodes, key=lambda e: (e.allowance, e.work))):
        if (work := work + episode.work) > SPOT_WORK and number:
            return
        yield episode


def _ends(episode: Episode) -> Episode:
    """The first and last steps, each on the original's state."""
    steps = [episode.steps[0], *episode.steps[1:][-1:]]
    return replace(episode, steps=[replace(step, fed_back={}) for step in steps])
