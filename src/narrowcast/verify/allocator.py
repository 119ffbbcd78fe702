"""Choosing an option for each unit, so that a plan passes its trials at little cost.

The errors of different units add up as squares, which are called energies here. So a group of
units is measured by running the worst trial with only that group narrow. The group with the most
at stake is divided and measured again, until the budget of runs is spent. Then the options that
remove the most energy for their cost are taken, until the rest is within the margin. The plan is
run on all trials, and if one misses, the next round goes on from there.
"""

import math
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, count, pairwise
from typing import NamedTuple

from msgspec import Struct

from narrowcast.ir.graph import Node
from narrowcast.planning.plan import Plan
from narrowcast.storage.progress import Progress
from narrowcast.verify.judge import Judge
from narrowcast.verify.trials import Trial
from narrowcast.verify.units import LEAST_COST, Levels, Unit, Units
from narrowcast.verify.workloads.costs import Costs

# Errors are shares of the tolerance. Unseen inputs do worse than the samples, hence the margins.
MARGIN = 0.7  # reached at any cost
AIM = 0.4  # reached by options that remove CHEAP times as much energy as they cost
CHEAP = 10
SLACK = 0.85  # takes the place of the margin once the measured errors are within the aim
GROSS = 100  # larger errors, and infinite ones, count as this
CAUTION = 0.85  # the share of the margin's energy that a choice may use

# The budget is in runs and not in seconds, so that the same input always gives the same result.
FEWEST_RUNS, MOST_RUNS, WORK = 16, 32, 4e11  # the last in multiply-adds
LOADING = 8  # calls on tiny inputs take as long as emitting and loading a plan
PRECISION = 0.1  # of what the choice costs; less than this at stake is not worth a run
SUSPECTS = 8


class Group(Struct, eq=False):
    units: list[Unit]
    even: int = 0  # how many divisions by depth in a row have found its error evenly spread
    periodic: bool = False  # its error repeats from block to block, so kinds may tell more
    inferred: bool = False  # its energy is what its twin left of their total, and was not measured


class Trade(NamedTuple):
    """From one option of a unit to the next."""

    worth: float  # energy removed for each unit of cost
    unit: Unit
    level: int
    energy: float
    cost: float


def allocate(units: Units, judge: Judge, trials: Sequence[Trial], progress: Progress) -> Plan:
    """A plan within the margin on all trials that any plan can pass. It may be the start."""
    return _Allocator(units, judge, trials, progress).plan()


class _Allocator:
    def __init__(
        self, units: Units, judge: Judge, trials: Sequence[Trial], progress: Progress
    ) -> None:
        self.units, self.judge, self.trials, self.progress = units, judge, trials, progress
        self.levels: Levels = {}
        self.densities: dict[Unit, float] = {}  # estimated energy at its narrowest, over its cost
        self.floors: dict[Trial, float] = {}  # errors that no option removes
        self.runs = 0

    def plan(self) -> Plan:
        plan, measurings, attempts = self.units.start, count(), Counter[Trial]()
        trial, margin = None, MARGIN
        while trial := self._worst(plan, trial, margin):
            if trial.binding and self._floor(trial) >= 1:
                return self.units.start
            if not (units := [u for u in self.units.all if self._share(u, self.levels)]):
                break
            error = self.judge.error(plan, [trial]) * trial.allowance * self.judge.scorer.tolerance
            self.status = f"Repairing: error {error:.2g} at {plan.size:.0%} of the size"
            energy, expected = self._energy(plan, trial), self._estimate(units, self.levels)
            # A near miss is mostly chance, and what was measured still ranks the units.
            if not expected or energy > max(2 * expected, 1) or attempts[trial] == 2:
                self._measure(units, energy, plan, trial, self._budget(trial) >> next(measurings))
            else:
                self._scale(units, energy / expected)
            attempts[trial] += 1
            levels, _, _ = self._choose(units, CAUTION ** (attempts[trial] ** 2))
            if levels == self.levels:  # the error shows only if several units are narrow together
                nodes = [unit for unit in units if not unit.is_weight] or units
                most = max(self.densities[unit] for unit in nodes)
                widened = (unit for unit in nodes if self.densities[unit] >= most / 2)
                levels = {**levels, **{unit: len(unit.options) - 1 for unit in widened}}
            self.levels = levels
            plan = self.units.plan(self.levels)
            # What no measurement accounts for is chance, and only a far wider plan would lower it.
            margin = SLACK if self._estimate(units, self.levels) <= AIM**2 else MARGIN
        return plan

    def _worst(self, plan: Plan, last: Trial | None, margin: float) -> Trial | None:
        """A trial that misses. Later modes run only once the earlier ones hold."""
        if last and self._energy(plan, last) > margin**2:
            return last
        for mode in dict.fromkeys(trial.mode for trial in self.trials):
            trials = [trial for trial in self.trials if trial.mode is mode]
            while trials and self.judge.error(plan, trials) > margin:
                worst = self.judge.worst(plan, trials)
                if self._energy(plan, worst) > margin**2:
                    return worst
                trials.remove(worst)
        return None

    def _floor(self, trial: Trial) -> float:
        """The error of the interface, and of what is forced or rewritten."""
        if trial not in self.floors:  # the first of these runs is needed anyway
            small = self.judge.error(self.units.weights_alone(), [trial]) < AIM / 2
            self.floors[trial] = 0 if small else self.judge.error(self.units.alone(()), [trial])
        return self.floors[trial]

    def _energy(self, plan: Plan, trial: Trial) -> float:
        """Above the floor, as a share of what the floor leaves of the tolerance."""
        error = min(self.judge.error(plan, [trial]), GROSS)
        if (floor := self._floor(trial)) > MARGIN and not trial.binding:
            return 0  # an input that the model was never meant for
        return max(error**2 - floor**2, 0) / (1 - floor**2) if floor < 1 else GROSS**2

    def _budget(self, trial: Trial) -> int:
        costs = Costs(self.units.start.graph)
        work = LOADING * costs.overhead + sum(map(costs.of, trial.episode.steps))
        return min(max(int(WORK / work), FEWEST_RUNS), MOST_RUNS)

    @staticmethod
    def _share(unit: Unit, levels: Levels) -> float:
        return unit.options[levels.get(unit, 0)].energy

    def _estimate(self, units: Sequence[Unit], levels: Levels) -> float:
        return sum(self.densities.get(u, 0) * u.cost * self._share(u, levels) for u in units)

    def _scale(self, units: Sequence[Unit], factor: float) -> None:
        for unit in units:
            self.densities[unit] *= factor

    def _choose(self, units: list[Unit], caution: float) -> tuple[Levels, float, float]:
        """The levels after the best trades, the worth of the last one, and the cost of all."""
        levels, left = dict(self.levels), self._estimate(units, self.levels)
        trades = [trade for unit in units for trade in self._trades(unit)]
        price, spent = float(CHEAP), 0.0
        for trade in sorted(trades, key=lambda trade: -trade.worth):
            if left <= caution * (AIM if trade.worth >= CHEAP else MARGIN) ** 2:
                break
            levels[trade.unit] = max(trade.level, levels.get(trade.unit, 0))
            levels |= {reader: len(reader.options) - 1 for reader in trade.unit.readers}
            left, spent, price = left - trade.energy, spent + trade.cost, min(price, trade.worth)
        return levels, price, spent

    def _trades(self, unit: Unit) -> Iterator[Trade]:
        density, level, worth = self.densities[unit], self.levels.get(unit, 0), math.inf
        # A wide weight helps only together with wide readers.
        burden = 1 + sum(r.cost for r in unit.readers if self._share(r, self.levels)) / unit.cost
        for before, after in pairwise(unit.options[level:]):
            energy, cost = before.energy - after.energy, burden * (after.cost - before.cost)
            worth, level = min(worth, density * energy / cost), level + 1
            yield Trade(worth, unit, level, density * unit.cost * energy, unit.cost * cost)

    def _measure(
        self, units: list[Unit], energy: float, plan: Plan, trial: Trial, budget: int
    ) -> None:
        """Find out which of the units the plan's energy comes from."""
        # Where long sums round all along, the error jumps everywhere.
        sudden = energy >= GROSS or all(unit.roundings == 1 for unit in units)
        self.suspects = self._suspects(units, plan, trial) if sudden else set()
        self.guesses = _guesses(units, self.suspects)
        guessed = sum(self.guesses[u] * u.cost * self._share(u, self.levels) for u in units)
        unexplained = (energy - self._estimate(units, self.levels)) / guessed
        self.densities |= {
            u: self.densities.get(u, 0) + unexplained * self.guesses[u] for u in units
        }
        groups, end = [Group(units)], self.runs + budget
        while self.runs < end:
            self.progress(self.status, self.runs, end)
            _, price, spent = self._choose(units, CAUTION)
            stakes = {group: self._stake(group, price, spent) for group in groups}
            if stakes[group := max(groups, key=stakes.__getitem__)] <= max(
                LEAST_COST, PRECISION * spent
            ):
                break
            groups.remove(group)
            groups += self._divided(group, trial)
        # Errors add up only roughly, so an inferred energy may not be there at all.
        for group in sorted(groups, key=lambda group: -sum(unit.cost for unit in group.units)):
            levels, _, spent = self._choose(units, CAUTION)
            costs = (unit.cost for unit in group.units if unit in levels)
            if group.inferred and sum(costs) > max(LEAST_COST, 2 * PRECISION * spent):
                measured = self._alone(group.units, trial)
                self._scale(group.units, measured / self._estimate(group.units, {}))

    def _stake(self, group: Group, price: float, spent: float) -> float:
        """The cost that knowing more about the group could save."""
        costs = [unit.cost for unit in group.units]
        energy = self._estimate(group.units, self.levels)
        return min(sum(costs) - min(costs), energy / price, spent) / 4.0**group.even

    def _divided(self, group: Group, trial: Trial) -> list[Group]:
        kinds: dict[Hashable, list[Unit]] = defaultdict(list)
        for unit in sorted(group.units, key=self.guesses.__getitem__):
            kinds[unit in self.suspects or unit.kind].append(unit)
        bundles = list(kinds.values())
        guesses = [self.guesses[alike[0]] for alike in bundles]
        chosen, by_depth = {unit for unit in group.units if unit.is_weight}, False
        if 0 < len(chosen) < len(group.units):
            pass  # weights come first, as a run of their readers shows their error too
        elif guesses[0] < guesses[-1]:  # where the guesses differ most
            cut = max(range(1, len(bundles)), key=lambda at: guesses[at] / guesses[at - 1])
            chosen = {unit for alike in bundles[:cut] for unit in alike}
        elif by_depth := not (group.periodic and bundles[1:]):
            chosen = _later_half([[unit] for unit in group.units])
        else:
            chosen = _later_half(bundles)
        parts = [[u for u in group.units if (u in chosen) == side] for side in (True, False)]
        total, energies = self._estimate(group.units, {}), [self._alone(parts[0], trial)]
        # Errors may also cancel or saturate, so only a small one can be subtracted.
        # Those of long sums are many and independent, and add up more closely.
        small = energies[0] < (0.8 if any(u.roundings > 1 for u in group.units) else 0.3) * total
        energies.append(total - energies[0] if small else self._alone(parts[1], trial))
        low, high = sorted(e / sum(u.cost for u in p) for e, p in zip(energies, parts, strict=True))
        # Halves of a few units may match by chance.
        even = (group.even + by_depth) * (high < 2 * low and len(group.units) > FEWEST_RUNS)
        if even and by_depth and bundles[1:]:
            return [Group(group.units, even, periodic=True, inferred=group.inferred)]
        for part, energy in zip(parts, energies, strict=True):
            self._scale(part, energy / self._estimate(part, {}))
        return [Group(parts[0], even, group.periodic), Group(parts[1], even, group.periodic, small)]

    def _alone(self, units: list[Unit], trial: Trial) -> float:
        """Their energy, without that of the weights that they round as they read them."""
        self.runs, inside = self.runs + 1, set(units)
        energy = self._energy(self.units.alone(units), trial)
        weights = [u for u in self.densities if u not in inside and inside.intersection(u.readers)]
        return max(energy - self._estimate(weights, {}), energy / 4, GROSS**-4)

    def _suspects(self, units: list[Unit], plan: Plan, trial: Trial) -> set[Unit]:
        """The nodes at which the error jumps most, and those that feed them."""
        errors = {v.key: error for v, error in self.judge.local_errors(plan, trial).items()}

        def jump(node: Node) -> float:
            before, after = (
                min(max((errors.get(value.key, 0.0) for value in values), default=0.0), GROSS)
                for values in (node.data, node.outputs)
            )
            return after - 2 * before

        nodes = {node: unit for unit in units if (node := unit.variables[0].node)}
        least = self.judge.scorer.tolerance * AIM / 2
        jumps = sorted((n for n in nodes if jump(n) > least), key=jump, reverse=True)[:SUSPECTS]
        feeding = (value.node for node in jumps for value in node.data)
        return {nodes[node] for node in (*jumps, *feeding) if node in nodes}


def _guesses(units: list[Unit], suspects: set[Unit]) -> dict[Unit, float]:
    """In proportion to each unit's energy over its cost. Units that err alike get one figure."""
    classes: dict[Hashable, list[Unit]] = defaultdict(list)
    for unit in units:
        classes[unit.kind if unit.roundings > 1 else unit.is_weight].append(unit)
    guesses: dict[Unit, float] = {}
    for alike in classes.values():
        density = sum(unit.roundings for unit in alike) / sum(unit.cost for unit in alike)
        guesses |= dict.fromkeys(alike, density)
    return guesses | dict.fromkeys(suspects, GROSS * max(guesses.values()))


def _later_half(bundles: list[list[Unit]]) -> set[Unit]:
    """By cost. A run of it need not repeat the wide segments before it."""
    costs = list(accumulate(sum(unit.cost for unit in bundle) for bundle in bundles))
    start = min(bisect(costs, costs[-1] / 2 * (1 - 1e-9)) + 1, len(bundles) - 1)
    return {unit for bundle in bundles[start:] for unit in bundle}
