"""Running plans on trials, each at most once, and measuring them against the original."""

import math
from collections.abc import Hashable, Sequence
from copy import copy

import numpy as np
from msgspec.structs import replace

from narrowcast.ir.graph import Value
from narrowcast.planning.plan import Plan, as_it_is
from narrowcast.results import Difference
from narrowcast.storage.tensor import Array
from narrowcast.verify.measures import MASKED, difference, worst_by_name
from narrowcast.verify.runner import Call, Program, RunMode, Runner
from narrowcast.verify.scoring import Scorer
from narrowcast.verify.trials import Trial
from narrowcast.verify.workloads.episodes import CannotRun, Episode, Result

REAL = (RunMode.PLAIN, RunMode.PROVIDER)  # not emulated


class Judge:
    """Errors are shares of what a trial allows, so 1 is the limit."""

    def __init__(self, runner: Runner, scorer: Scorer) -> None:
        self.runner, self.scorer = runner, scorer
        self._known: dict[Hashable, dict[Hashable, list[Difference]]] = {}  # by plan and trial
        self._originals: dict[Hashable, Episode | CannotRun] = {}

    def with_tolerance(self, tolerance: float) -> Judge:
        """Another judge, who shares this one's runs."""
        other = copy(self)
        other.scorer = copy(self.scorer)
        other.scorer.tolerance = tolerance
        return other

    def error(self, plan: Plan, trials: Sequence[Trial]) -> float:
        return max(map(self._share, trials, self.measure(plan, trials), strict=True), default=0.0)

    def worst(self, plan: Plan, trials: Sequence[Trial]) -> Trial:
        """The trial with the largest error, or a cheaper one whose error is nearly as large."""
        errors = list(map(self._share, trials, self.measure(plan, trials), strict=True))
        near = (t for t, error in zip(trials, errors, strict=True) if error >= 0.9 * max(errors))
        return min(near, key=lambda trial: trial.episode.work)

    def differences(self, plan: Plan, trials: Sequence[Trial]) -> list[Difference]:
        """The worst figures of each output."""
        return worst_by_name(d for found in self.measure(plan, trials) for d in found)

    def measure(self, plan: Plan, trials: Sequence[Trial]) -> list[list[Difference]]:
        known = self._known.setdefault(plan.key, {})
        for mode in RunMode:
            if missing := [t for t in trials if t.mode is mode and _key(t) not in known]:
                known.update(zip(map(_key, missing), self._run(plan, missing), strict=True))
        return [known[_key(trial)] for trial in trials]

    def local_errors(self, plan: Plan, trial: Trial) -> dict[Value, float]:
        """The relative error of inner values on the trial's last step, as far as they show."""
        step, mode = trial.episode.steps[-1], RunMode.EMULATED if trial.mode in REAL else trial.mode
        sides = (self.runner, as_it_is(plan.graph)), (self.runner, plan)
        errors = inner_errors(sides, mode, Call(step.feeds, step.result))
        return {value: errors[value.key] for value in plan.graph.values() if value.key in errors}

    def original(self, trial: Trial) -> Episode | CannotRun:
        """The trial's episode as the original gives it in that mode, or why it does not."""
        self._run_original([trial])
        return self._originals[_key(trial)]

    def _share(self, trial: Trial, differences: list[Difference]) -> float:
        if any(found.problem for found in differences):
            return math.inf
        most = max(map(self.scorer.share, differences), default=0.0)
        return most / trial.allowance if trial.allowance < math.inf else 0.0

    def _run(self, plan: Plan, trials: list[Trial]) -> list[list[Difference]]:
        mode = trials[0].mode
        try:
            runs = replay(self.runner.load(plan, mode), [trial.episode for trial in trials])
        except CannotRun as error:
            if len(trials) > 1 and mode not in REAL:  # perhaps only one of them fails
                return [self._run(plan, [trial])[0] for trial in trials]
            if mode is RunMode.PLAIN and isinstance(self.original(trials[0]), CannotRun):
                return [[] for _ in trials]
            name = plan.graph.outputs[0].value.name
            return [[Difference(name, math.inf, problem=f"does not run: {error}")]] * len(trials)
        found = [self.scorer(trial.episode, run) for trial, run in zip(trials, runs, strict=True)]
        # A runtime's own run of the original may stray as far from the reference.
        if mode in REAL and max(map(self._share, trials, found, strict=True)) > 0.5:
            self._run_original(trials)
            for index, (trial, run) in enumerate(zip(trials, runs, strict=True)):
                if isinstance(original := self.original(trial), Episode):
                    both = found[index], self.scorer(original, run)
                    found[index] = min(both, key=lambda d: self._share(trial, d))
        return found

    def _run_original(self, trials: list[Trial]) -> None:
        if not (trials := [trial for trial in trials if _key(trial) not in self._originals]):
            return
        try:
            program = self.runner.load(as_it_is(self.runner.graph), trials[0].mode)
            runs = replay(program, [trial.episode for trial in trials])
        except CannotRun as error:
            self._originals |= dict.fromkeys(map(_key, trials), error)
            return
        for trial, run in zip(trials, runs, strict=True):
            steps = zip(trial.episode.steps, run, strict=True)
            own = [replace(s, result=replace(s.result, outputs=r.outputs)) for s, r in steps]
            self._originals[_key(trial)] = replace(trial.episode, steps=own)


def _key(trial: Trial) -> Hashable:
    """Trials that differ only in their limits share a run."""
    return id(trial.episode), trial.mode


def replay(program: Program, episodes: Sequence[Episode]) -> list[list[Result]]:
    """Run episodes on the program's own state. Calls that are ready together go together."""
    results: list[dict[int, Result]] = [{} for _ in episodes]
    waves: dict[int, list[tuple[int, int]]] = {}
    for number, episode in enumerate(episodes):
        depths: list[int] = []
        for index, step in enumerate(episode.steps):
            depths.append(max((depths[at] + 1 for at, _ in step.fed_back.values()), default=0))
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


def inner_errors(
    sides: Sequence[tuple[Runner, Plan]], mode: RunMode, call: Call
) -> dict[str, float]:
    """Of the second side against the first, by `Value.key`, from a few elements of each value."""
    try:
        want, got = (run.load(plan, mode, sampled=True)([call])[0].samples for run, plan in sides)
    except CannotRun:
        return {}
    return {key: _inner_error(got[key], want[key]) for key in want if key in got}


def _inner_error(got: Array, expected: Array) -> float:
    if got.shape != expected.shape:
        return math.inf
    usable = np.abs(expected.astype(np.float64)) < MASKED
    error = difference("", got[usable], expected[usable]).error
    return error if np.any(expected[usable]) or np.isnan(got[usable]).any() else 0.0
