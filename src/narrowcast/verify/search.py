"""Find the few nodes and weights that cost a model its accuracy, in few runs.

Rounding errors from different places add up roughly as squares. So a group of nodes is measured
alone, with the rest of the model wide, and the groups that matter are halved until pinning the
worst ones is cheap. Groups are measured on the worst trial, and the choice on all.
"""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from narrowcast.ir.graph import Node, TypeVariable, Value
from narrowcast.ir.traversal import CARRIERS, with_weights
from narrowcast.planning.analysis import Origin
from narrowcast.planning.plan import Plan, is_heavy
from narrowcast.planning.planner import Planner
from narrowcast.planning.traffic import variable_traffic
from narrowcast.reasons import Reason, Why
from narrowcast.storage.progress import Progress
from narrowcast.verify.trials import Trial, Trials
from narrowcast.verify.workloads.costs import Costs

# Errors are shares of the tolerance. Unseen inputs do worse than the samples, hence the margins.
MARGIN = 0.7  # reached at any cost
GOOD_ENOUGH = 0.55  # not worth a search
AIM = 0.4  # reached if that is cheap
CHEAP = 0.03  # a cost is the sum of the shares of weights, MatMul-like nodes and traffic pinned

# The budget is in runs and not in seconds, so that the same input always gives the same result.
FEWEST_RUNS, MOST_RUNS, SEARCH_WORK = 8, 32, 4e11
LOADING = 8  # calls on tiny inputs take as long as emitting and loading a plan
ROUNDS, RELEASE_RUNS = 3, 4
SUSPECTS = 8
REASON = Reason(Why.TOLERANCE)


class Group(Struct, eq=False):
    nodes: list[Node]
    cost: float
    energy: float  # its squared error when it alone is converted
    even: int = 0  # how many splits in a row have found its error evenly spread


class Search:
    """Starts from the plan of the rules, and only ever adds pins to it."""

    def __init__(self, planner: Planner, trials: Trials, progress: Progress) -> None:
        self.planner, self.trials, self.progress = planner, trials, progress
        self.start, self.runs = planner.plan(), 0
        self.planners = {planner.graph: planner}  # a result may be for a rewritten graph
        self.tried: list[tuple[float, float]] = []  # the size and error of each whole plan
        self._plans = {frozenset[TypeVariable](): self.start}
        self._inner = [v for v in planner.graph.variables if v.kind in ("node", "tensor")]
        ends = {v.root for v in planner.graph.variables if v.kind in ("input", "output")}
        self.open = {v.root for v in self._inner if self.start.converts(v)} - planner.forced - ends

    @cached_property
    def widest(self) -> Plan:
        """All that the search may pin, pinned."""
        return self._pinning(self.open)

    def repaired(self) -> Plan:
        """The cheapest plan found that is within the margin, or else the most accurate one."""
        trials = self.trials
        if trials.error(self.start) <= GOOD_ENOUGH or not self._variables:
            return self.start
        self._floor = self._measure_floor()
        if self._floor >= 1 or self._excess(self.start) <= GOOD_ENOUGH:
            return self.start
        self.runs = self._budget = 0
        self._record(self.start)
        return self._searched()

    def _searched(self) -> Plan:
        pins: set[TypeVariable] = set()
        # Trials can fail for different causes, so each round takes the worst one that is left.
        for number in range(1, ROUNDS + 1):
            groups = self._groups(pins, number)
            chosen = _choose(groups, needed=self._excess(self._base) > MARGIN)
            pins = pins | self._variables_of(node for group in chosen for node in group.nodes)
            self._measure(plan := self._pinning(pins))
            if self._excess(plan) <= MARGIN or self._excess(plan, self._focus) > MARGIN:
                break
        return self._widened(pins, [group for group in _ranked(groups) if group not in chosen])

    def _begin_round(self, base: Plan, number: int) -> None:
        self._base = base
        self._focus, costs = self.trials.worst(base), Costs(self.planner.graph)
        work = LOADING * costs.overhead + sum(map(costs.of, self._focus.episode.steps))
        self._budget = (
            self.runs + min(max(int(SEARCH_WORK / work), FEWEST_RUNS), MOST_RUNS) // number
        )

    def _groups(self, pins: set[TypeVariable], number: int) -> list[Group]:
        """Divide the nodes that are not pinned yet, within the budget of this round."""
        self._begin_round(base := self._pinning(pins), number)
        nodes = [node for node, variables in self._variables.items() if not variables <= pins]
        if not nodes:
            return []
        groups = [self._group(nodes, _squared(self._excess(base, self._focus)))]
        if suspects := self._suspects().intersection(nodes):
            groups = self._split(groups[0], suspects)
        while self.runs < self._budget:
            divisible = list(filter(self._worth_splitting, _enough(groups, AIM)))
            if not divisible:
                break
            group = max(divisible, key=lambda group: group.cost * min(group.energy, 1))
            groups.remove(group)
            groups += self._split(group, self._half(group.nodes))
        return groups

    @cached_property
    def _costs(self) -> dict[TypeVariable, float]:
        moved = variable_traffic(self.planner.graph, self.planner.analysis.sizes)
        amounts = np.array(
            [(v.elements, is_heavy(v), moved.get(v, 0), 1) for v in self._inner], float
        )
        # The last column makes no pin quite free.
        shares = (amounts / np.maximum(amounts.sum(0), 1) * (1, 1, 1, CHEAP / 8)).sum(1)
        costs: dict[TypeVariable, float] = defaultdict(float)
        for variable, share in zip(self._inner, shares.tolist(), strict=True):
            costs[variable.root] += share
        return costs

    @cached_property
    def _variables(self) -> dict[Node, set[TypeVariable]]:
        """What pinning each node means. One that only rearranges a weight goes with its reader."""
        origin = self.planner.analysis.origin
        nodes = (
            node
            for node in self.planner.graph.nodes
            if node.role not in CARRIERS
            or any(origin[v] > Origin.CONSTANT or not _read_by_nodes(v) for v in node.outputs)
        )
        owned = ((node, self.open.intersection(with_weights([node]))) for node in nodes)
        return {node: variables for node, variables in owned if variables}

    def _measure_floor(self) -> float:
        """The error that no pin removes: of what is forced or rewritten, or of the interface.

        A trial that cannot be passed for such a cause is given up, unless it is binding.
        """
        planner = self.planner
        # Some models are chaotic even in float32, so that a rewrite alone makes them miss.
        suspect = planner.rewrites and self.trials.error(self.start) > 1
        if not (planner.forced or planner.policy.io != "keep" or suspect):
            return 0
        trials = self.trials
        trials.measure(self.widest, trials.active)
        trials.active = [
            trial
            for trial in trials.active
            if trial.binding or trials.error(self.widest, [trial]) <= GOOD_ENOUGH
        ]
        return trials.error(self.widest)

    def _excess(self, plan: Plan, trial: Trial | None = None) -> float:
        """The error above the floor, as a share of what the floor leaves of the tolerance."""
        above = _squared(self.trials.error(plan, [trial] if trial else None)) - self._floor**2
        return math.sqrt(max(above, 0) / (1 - self._floor**2))

    def _measure(self, plan: Plan, trial: Trial | None = None) -> float:
        self.runs += 1
        self.progress(self._status, self.runs, max(self._budget + RELEASE_RUNS + 2, self.runs))
        if not trial:
            self._record(plan)
        return self._excess(plan, trial)

    def _record(self, plan: Plan) -> None:
        error = self.trials.error(plan) * self.trials.judge.tolerance
        self.tried.append((plan.size, error))
        self._status = f"Repairing: error {error:.2g} at {plan.size:.0%} of the size"

    def _pinning(self, variables: Iterable[TypeVariable]) -> Plan:
        if (key := frozenset(variables)) not in self._plans:
            self._plans[key] = self.planner.plan(dict.fromkeys(key, REASON))
        return self._plans[key]

    def _variables_of(self, nodes: Iterable[Node]) -> set[TypeVariable]:
        return {variable for node in nodes for variable in self._variables[node]}

    def _cost(self, variables: Iterable[TypeVariable]) -> float:
        # fsum is exact, so the order of a set does not matter.
        return math.fsum(self._costs.get(variable, 0) for variable in variables)

    def _group(self, nodes: list[Node], energy: float | None = None) -> Group:
        variables = self._variables_of(nodes)
        if energy is None:
            others = dict.fromkeys(self.open - variables, REASON)
            alone = replace(self._base, pins={**self._base.pins, **others})
            energy = _squared(self._measure(alone, self._focus))
        return Group(nodes, self._cost(variables), energy)

    def _split(self, group: Group, part: set[Node]) -> list[Group]:
        rest = [node for node in group.nodes if node not in part]
        if not rest:
            return [group]
        first = self._group([node for node in group.nodes if node in part])
        # If the first part explains little, the rest explains the remainder, and needs no run.
        inferred = group.energy - first.energy if first.energy < group.energy / 3 else None
        parts = [first, self._group(rest, inferred)]
        low, high = sorted(part.energy / part.cost for part in parts)
        return [replace(part, even=(group.even + 1) * (high < 2 * low)) for part in parts]

    def _worth_splitting(self, group: Group) -> bool:
        dearest = max(self._cost(self._variables[node]) for node in group.nodes)
        # An error that is spread evenly has no cheap cure, only a dose to be measured out.
        patience = 2 if self._excess(self._base) <= MARGIN else 4
        return group.cost - dearest > CHEAP / 8 and group.even < patience

    def _half(self, nodes: list[Node]) -> set[Node]:
        """The later half, as a run need not repeat the wide segments before it."""
        costs = list(accumulate(self._cost(self._variables[node]) for node in nodes))
        return set(nodes[min(bisect(costs, costs[-1] / 2) + 1, len(nodes) - 1) :])

    def _suspects(self) -> set[Node]:
        """The nodes where the error jumps most, and those that feed them."""
        errors = self.trials.local_errors(self._base, self._focus)

        def jump(node: Node) -> float:
            before = max((errors.get(value, 0.0) for value in node.data), default=0.0)
            after = max((errors.get(value, 0.0) for value in node.outputs), default=0.0)
            return min(after, 1e3) - 2 * min(before, 1e3)

        least = self.trials.judge.tolerance * AIM / 2
        jumps = sorted((n for n in self._variables if jump(n) > least), key=jump, reverse=True)
        feeding = [value.node for node in jumps[:SUSPECTS] for value in node.data if value.node]
        return {node for node in (*jumps[:SUSPECTS], *feeding) if node in self._variables}

    def _widened(self, pins: set[TypeVariable], left: list[Group]) -> Plan:
        """Pin ever more of the groups that are left, until all trials hold."""
        best, least, step = self.start, self._excess(self.start), 1
        while (error := self._excess(plan := self._pinning(pins))) > MARGIN:
            if error < least * 0.8 or error <= 1 < least:
                best, least = plan, error
            if pins >= self.open:
                return best
            added, left, step = left[:step], left[step:], step * 2
            nodes = (node for group in added for node in group.nodes)
            pins = pins | self._variables_of(nodes) if left else self.open
            self._measure(self._pinning(pins))
        return self._release(pins, min(max(AIM, error * 1.1), MARGIN))

    def _release(self, pins: set[TypeVariable], allowed: float) -> Plan:
        """Take back the pins that were not needed: weights first, as they cost the most.

        Only cheap ones are kept to hold the error below `allowed`.
        """
        ordered = [variable for variable in self.planner.graph.variables if variable in pins]
        pending = [[v for v in ordered if v.kind == "tensor"], [v for v in ordered if is_heavy(v)]]
        for _ in range(RELEASE_RUNS):
            pending = [variables for variables in pending if self._cost(variables) > CHEAP / 30]
            if not pending:
                break
            variables = pending.pop(0)
            plan = self._pinning(pins.difference(variables))
            limit = allowed if self._cost(variables) <= CHEAP else MARGIN
            if self._measure(plan, self._focus) <= limit and self._excess(plan) <= limit:
                pins = pins.difference(variables)
                self._record(plan)
            elif len(variables) > 1:
                pending += variables[: len(variables) // 2], variables[len(variables) // 2 :]
        return self._pinning(pins)


def _enough(groups: list[Group], margin: float) -> list[Group]:
    """Groups to pin so that the others stay within the margin: the best value first."""
    chosen, left = [], _ranked(groups)
    while _energy(left) > margin**2:
        chosen.append(left.pop(0))
    for group in sorted(chosen, key=lambda group: -group.cost):
        if _energy(left) + group.energy <= margin**2:
            chosen.remove(group)
            left.append(group)
    return chosen


def _choose(groups: list[Group], *, needed: bool) -> list[Group]:
    """Unless pins are `needed`, only cheap ones: the groups' errors may overstate the whole."""
    chosen = _enough(groups, MARGIN) if needed else []
    left = [group for group in groups if group not in chosen]
    for group in _ranked(left):
        affordable = sum(other.cost for other in chosen) + group.cost <= CHEAP
        if affordable and group.energy and _energy(left) > AIM**2:
            left.remove(group)
            chosen.append(group)
    return chosen


def _squared(error: float) -> float:
    return error * error  # unlike a power, this overflows to infinity


def _ranked(groups: list[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: -group.energy / group.cost)


def _energy(groups: list[Group]) -> float:
    return sum(group.energy for group in groups)


def _read_by_nodes(value: Value) -> bool:
    return all(port.node for port in value.uses)
