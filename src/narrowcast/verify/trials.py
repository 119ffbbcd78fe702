"""Replaying the original's episodes on plans, each at most once."""

import math
from collections.abc import Iterable, Sequence
from itertools import count

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from narrowcast.ir.graph import TypeVariable, Value
from narrowcast.planning.plan import Plan, as_it_is
from narrowcast.results import Difference
from narrowcast.storage.tensor import Array
from narrowcast.verify.judge import Judge
from narrowcast.verify.measures import difference, worst_by_name
from narrowcast.verify.runner import Call, Program, RunMode, Runner
from narrowcast.verify.workloads.episodes import CannotRun, Episode, Result
from narrowcast.verify.workloads.stress import CHEAP_WORK
from narrowcast.verify.workloads.workload import Workload

REAL = (RunMode.PLAIN, RunMode.PROVIDER)  # not emulated
SPOT_WORK = 4e9  # multiply-adds for each further way of running a plan, beyond its first episode


class Trial(Struct, frozen=True, eq=False):
    """One episode, run in one way."""

    episode: Episode
    way: RunMode = RunMode.EMULATED
    allowance: float = 1  # times the tolerance; if infinite, results need only stay finite
    binding: bool = True  # false if it only guides the search, and is no part of the verdict


def trials_of(workload: Workload, way: RunMode, gross: float = math.inf) -> list[Trial]:
    """Emulation gets every episode that is worth its time. The other ways get spot checks.

    Under 16-bit sums, only an error of `gross` times the tolerance counts.
    """
    episodes = [e for e in workload.episodes if e.origin != "stress" or e.work <= CHEAP_WORK]
    if way is RunMode.PLAIN:
        return [Trial(e, way) for e in _within(SPOT_WORK, list(map(_ends, workload.binding)))]
    if way is RunMode.NARROW_SUMS:
        episodes = _within(SPOT_WORK, [replace(e, steps=e.steps[:2]) for e in episodes])
        return [Trial(e, way, math.inf if e.origin == "stress" else gross, False) for e in episodes]
    binding = workload.binding
    return [Trial(e, way, e.allowance, any(e is one for one in binding)) for e in episodes]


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


def replay(program: Program, episodes: Sequence[Episode]) -> list[list[Result]]:
    """Run episodes on the program's own state. Calls that are ready together go together."""
    results: list[dict[int, Result]] = [{} for _ in episodes]
    waves: dict[int, list[tuple[int, int]]] = {}
    for number, episode in enumerate(episodes):
        depths: list[int] = []
        for index, step in enumerate(episode.steps):
            depths.append(
                max((depths[source] + 1 for source, _ in step.fed_back.values()), default=0)
            )
            waves.setdefault(depths[-1], []).append((number, index))
    for depth in sorted(waves):
        calls = []
        for number, index in waves[depth]:
            step, earlier = episodes[number].steps[index], results[number]
            state = {name: earlier[at].outputs[out] for name, (at, out) in step.fed_back.items()}
            calls.append(Call(step.feeds | state, step.result, None if state else id(step.feeds)))
        for (number, index), result in zip(waves[depth], program(calls), strict=True):
            results[number][index] = result
    return [[found[index] for index in sorted(found)] for found in results]


class Trials:
    """Errors are shares of what is allowed, so 1 is the limit."""

    def __init__(self, runner: Runner, judge: Judge, trials: Iterable[Trial]) -> None:
        self.runner, self.judge = runner, judge
        self.active = list(trials)  # those that the search must satisfy
        self.failure = ""  # why the original does not run in a real way, if it does not
        self._known: dict[
            tuple[object, frozenset[TypeVariable]], dict[Trial, list[Difference]]
        ] = {}
        self._baselines: dict[Trial, Episode | None] = {}

    def error(self, plan: Plan, trials: Sequence[Trial] | None = None) -> float:
        trials = self.active if trials is None else trials
        measured = self.measure(plan, trials)
        return max((self._share(trial, measured[trial]) for trial in trials), default=0.0)

    def worst(self, plan: Plan, trials: Sequence[Trial] | None = None) -> Trial:
        """The trial with the largest error, or a cheaper one whose error is nearly as large."""
        trials = self.active if trials is None else trials
        most = self.error(plan, trials)
        near = (trial for trial in trials if self.error(plan, [trial]) >= 0.9 * most)
        return min(near, key=lambda trial: trial.episode.work)

    def differences(self, plan: Plan, trials: Sequence[Trial]) -> list[Difference]:
        """The worst figures of each output."""
        measured = self.measure(plan, trials)
        return worst_by_name(found for trial in trials for found in measured[trial])

    def measure(self, plan: Plan, trials: Sequence[Trial]) -> dict[Trial, list[Difference]]:
        known = self._known.setdefault((plan.graph, frozenset(plan.pins)), {})
        for way in RunMode:
            if missing := [t for t in trials if t.way is way and t not in known]:
                known.update(zip(missing, self._run(plan, way, missing), strict=True))
        return known

    def local_errors(self, plan: Plan, trial: Trial) -> dict[Value, float]:
        """The relative error of inner values on the trial's last step, as far as they show."""
        step, way = trial.episode.steps[-1], RunMode.EMULATED if trial.way in REAL else trial.way
        call = Call(step.feeds, step.result)
        try:
            want, got = (
                self.runner.load(side, way, sampled=True)([call])[0].samples
                for side in (as_it_is(plan.graph), plan)
            )
        except CannotRun:
            return {}
        values = (v for v in plan.graph.values() if v.key in got and v.key in want)
        return {value: local_error(got[value.key], want[value.key]) for value in values}

    def _share(self, trial: Trial, differences: list[Difference]) -> float:
        if any(found.problem for found in differences):
            return math.inf
        most = max(map(self.judge.share, differences), default=0.0)
        return most / trial.allowance if trial.allowance < math.inf else 0.0

    def _run(self, plan: Plan, way: RunMode, trials: list[Trial]) -> list[list[Difference]]:
        try:
            runs = replay(self.runner.load(plan, way), [trial.episode for trial in trials])
        except CannotRun as error:
            if len(trials) > 1 and way not in REAL:  # perhaps only one of them fails
                return [self._run(plan, way, [trial])[0] for trial in trials]
            if way is RunMode.PLAIN and not self.baseline(trials):
                return [[] for _ in trials]  # the original does not run that way either
            name = plan.graph.outputs[0].value.name
            return [[Difference(name, math.inf, problem=f"does not run: {error}")]] * len(trials)
        found = [self.judge(trial.episode, run) for trial, run in zip(trials, runs, strict=True)]
        # The original's own run in that way may stray as far from the reference.
        if (
            way in REAL
            and max(map(self._share, trials, found, strict=False)) > 0.5
            and self.baseline(trials)
        ):
            for index, trial, run in zip(count(), trials, runs):
                again = self.judge(self._baselines[trial] or trial.episode, run)
                found[index] = min(found[index], again, key=lambda d: self._share(trial, d))
        return found

    def baseline(self, trials: list[Trial]) -> bool:
        """Run the original as these trials do. False if it does not run that way."""
        if missing := [trial for trial in trials if trial not in self._baselines]:
            self._baselines |= dict.fromkeys(missing)
            try:
                program = self.runner.load(as_it_is(self.runner.graph), missing[0].way)
                runs = replay(program, [trial.episode for trial in missing])
            except CannotRun as error:
                self.failure = str(error)
                return False
            for trial, run in zip(missing, runs, strict=True):
                steps = zip(trial.episode.steps, run, strict=True)
                own = [replace(s, result=replace(s.result, outputs=r.outputs)) for s, r in steps]
                self._baselines[trial] = replace(trial.episode, steps=own)
        return all(self._baselines[trial] for trial in trials)


def local_error(got: Array, expected: Array) -> float:
    if got.shape != expected.shape:
        return math.inf
    usable = np.abs(expected.astype(np.float64)) < 1e30  # not where a mask has been added
    error = difference("", got[usable], expected[usable]).error
    return error if np.any(expected[usable]) or np.isnan(got[usable]).any() else 0.0
