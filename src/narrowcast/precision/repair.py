"""Find the few nodes and weights that cost a model its accuracy, in few runs.

Rounding errors from different places add up roughly as squares. So a group of nodes is measured
alone, with the rest of the model wide, and the groups that matter are halved until keeping the
worst ones wide is cheap.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from narrowcast.precision.analysis import Origin
from narrowcast.precision.graph import Node, Unit, Value
from narrowcast.precision.plan import Plan, is_heavy
from narrowcast.precision.planner import Planner
from narrowcast.precision.wishes import with_weights

# Errors as shares of the tolerance. Unseen inputs do worse than the samples, hence the margin.
MARGIN = 0.6
AIM = 0.4  # reached where that is cheap
CHEAP = 0.02  # of the stored bytes and MatMul-like nodes, the two shares added
LIGHT_COST = 0.02  # of keeping every other node wide, on the same scale
SEARCH_RUNS = 22
RELEASE_RUNS = 6
SUSPECTS = 8
REASON = "needed to meet the tolerance"


@dataclass(eq=False)
class Group:
    nodes: list[Node]
    cost: float
    energy: float  # its squared error when it alone is converted


class Search:
    """`error` runs a plan, and returns its error as a share of the tolerance."""

    def __init__(self, planner: Planner, start: Plan, error: Callable[[Plan], float]) -> None:
        self.planner, self.start, self._error = planner, start, error
        self.runs = 0
        graph, origin = planner.graph, planner.analysis.origin
        self.open = {
            unit.root
            for unit in graph.units
            if unit.kind in ("node", "tensor") and start.converts(unit)
        } - planner.forced
        # A node that only rearranges a weight goes with the node that reads it.
        candidates = (
            node
            for node in graph.nodes
            if any(origin[v] > Origin.CONSTANT or not _read_by_nodes(v) for v in node.outputs)
        )
        owned = ((node, self.open.intersection(with_weights([node]))) for node in candidates)
        self.units = {node: units for node, units in owned if units}
        self._bytes = sum(map(_elements, graph.units)) or 1
        self._heavy = sum(map(is_heavy, graph.units)) or 1

    def run(self, error: float, local_errors: Mapping[Value, float]) -> tuple[Plan, float]:
        """The cheapest plan found that is within the margin, or else the most accurate one."""
        groups = [self._group(list(self.units), error**2)]
        if suspects := self._suspects(local_errors):
            groups = self._split(groups[0], suspects)
        while self.runs < SEARCH_RUNS:
            chosen = self._choose(groups)
            divisible = [group for group in chosen or groups if len(group.nodes) > 1]
            if not divisible or (chosen and sum(group.cost for group in chosen) < CHEAP / 4):
                break
            group = max(divisible, key=lambda group: group.cost * min(group.energy, 1))
            groups.remove(group)
            groups += self._split(group, self._half(group.nodes))
        return self._settle(groups, error)

    def all_wide(self) -> Plan:
        return self._pinning(self.open)

    def _measure(self, plan: Plan) -> float:
        self.runs += 1
        self.planner.graph.options.progress("Repairing", self.runs, SEARCH_RUNS + RELEASE_RUNS + 2)
        return self._error(plan)

    def _pinning(self, units: Iterable[Unit]) -> Plan:
        return self.planner.plan(dict.fromkeys(units, REASON))

    def _units_of(self, nodes: Iterable[Node]) -> set[Unit]:
        return {unit for node in nodes for unit in self.units[node]}

    def _cost(self, units: Iterable[Unit]) -> float:
        light = LIGHT_COST / len(self.open)
        return sum(_elements(u) / self._bytes + is_heavy(u) / self._heavy + light for u in units)

    def _group(self, nodes: list[Node], energy: float | None = None) -> Group:
        units = self._units_of(nodes)
        if energy is None:
            others = dict.fromkeys(self.open - units, REASON)
            energy = self._measure(replace(self.start, kept={**self.start.kept, **others})) ** 2
        return Group(nodes, self._cost(units), energy)

    def _split(self, group: Group, part: set[Node]) -> list[Group]:
        first = self._group([node for node in group.nodes if node in part])
        rest = [node for node in group.nodes if node not in part]
        # If the first part explains little, the rest explains the remainder, and needs no run.
        inferred = group.energy - first.energy if first.energy < group.energy / 3 else None
        return [first, self._group(rest, inferred)] if rest else [first]

    def _half(self, nodes: list[Node]) -> set[Node]:
        costs = [self._cost(self.units[node]) for node in nodes]
        remaining, taken = sum(costs) / 2, set()
        for node, cost in zip(nodes[:-1], costs, strict=False):
            taken.add(node)
            if (remaining := remaining - cost) <= 0:
                break
        return taken

    def _suspects(self, errors: Mapping[Value, float]) -> set[Node]:
        """The nodes where the error jumps most, and those that feed them."""

        def jump(node: Node) -> float:
            before = max((errors.get(value, 0.0) for value in node.data), default=0.0)
            after = max(errors.get(value, 0.0) for value in node.outputs)
            return min(after, 1e3) - 2 * min(before, 1e3)

        floor = self.planner.graph.options.allowed_error * AIM / 2
        jumps = sorted((n for n in self.units if jump(n) > floor), key=jump, reverse=True)
        feeding = [value.node for node in jumps[:SUSPECTS] for value in node.data if value.node]
        return {node for node in (*jumps[:SUSPECTS], *feeding) if node in self.units}

    @staticmethod
    def _ranked(groups: list[Group]) -> list[Group]:
        return sorted(groups, key=lambda group: -group.energy / group.cost)

    def _choose(self, groups: list[Group]) -> list[Group]:
        """Enough groups to get within the margin, and then those that are cheap."""
        chosen: list[Group] = []
        left = self._ranked(groups)
        while sum(group.energy for group in left) > MARGIN**2:
            chosen.append(left.pop(0))
        for group in chosen[::-1]:
            if sum(other.energy for other in left) + group.energy <= MARGIN**2:
                chosen.remove(group)
                left.append(group)
        for group in self._ranked(left):
            affordable = sum(other.cost for other in chosen) + group.cost <= CHEAP
            if affordable and group.energy and sum(other.energy for other in left) > AIM**2:
                left.remove(group)
                chosen.append(group)
        return chosen

    def _settle(self, groups: list[Group], unpinned_error: float) -> tuple[Plan, float]:
        """Try the choice for real, and widen it until it holds."""
        chosen = self._choose(groups)
        left = [group for group in self._ranked(groups) if group not in chosen]
        best, step = (self.start, unpinned_error), 1
        while True:
            pins = self._units_of(node for group in chosen for node in group.nodes)
            plan = self._pinning(pins if left else self.open)
            error = self._measure(plan) if chosen else unpinned_error
            if error <= MARGIN:
                return self._release(pins if left else self.open, plan, error)
            # What no pin removes, such as a narrow interface, is no reason to keep all wide.
            if error < best[1] * 0.8 or error <= 1 < best[1]:
                best = plan, error
            if not left:
                return best
            chosen, left, step = chosen + left[:step], left[step:], step * 2

    def _release(self, pins: set[Unit], plan: Plan, error: float) -> tuple[Plan, float]:
        """Take back the pins that were not needed: weights first, as they cost the most."""
        ordered = [unit for unit in self.planner.graph.units if unit in pins]
        pending = [[u for u in ordered if u.kind == "tensor"], [u for u in ordered if is_heavy(u)]]
        for _ in range(RELEASE_RUNS):
            if not (pending := [units for units in pending if units]):
                break
            units = pending.pop(0)
            trial = self._pinning(pins.difference(units))
            if (trial_error := self._measure(trial)) <= max(AIM, min(error * 1.1, MARGIN)):
                pins, plan, error = pins.difference(units), trial, trial_error
            elif len(units) > 1:
                pending += units[: len(units) // 2], units[len(units) // 2 :]
        return plan, error


def _elements(unit: Unit) -> int:
    tensor = unit.value.tensor if unit.value and unit.kind == "tensor" else None
    return tensor.count if tensor else 0


def _read_by_nodes(value: Value) -> bool:
    return all(port.node for port in value.uses)
