"""The search for a device that sums in 16 bits, where every product adds to the error.

Halving groups cannot find the many layers that may stay narrow. So each layer's error is
estimated, and each layer is converted, split or pinned, whichever buys accuracy at the least
cost. A pinned layer keeps its 16-bit weights.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from narrowcast.devices import DEVICES
from narrowcast.ir.graph import Node, Role
from narrowcast.ir.traversal import CARRIERS, made_by
from narrowcast.planning.analysis import Origin
from narrowcast.planning.plan import Plan, is_heavy
from narrowcast.planning.planner import Planner
from narrowcast.verify.estimates import Estimates, Vector
from narrowcast.verify.runner import RunMode
from narrowcast.verify.search import GOOD_ENOUGH, MARGIN, REASON, Search

FEW_LAYERS, MOST_LAYERS = 5, 3000
GROSS = 50  # times the tolerance; such an error has one cause, which halving finds sooner
ATTEMPTS = 5
PROBES = 6  # at most, for each multiple of the allowed energy
CAUTION = 0.85  # the share of the allowed energy that a choice may use
SPLIT_COST = 0.4  # of the cost of pinning
UNSPLITTABLE = 0.05  # the share of a layer's energy that is not its product's
CONVERTED, SPLIT, PINNED = range(3)
type Choices = npt.NDArray[np.intp]  # one of those for each layer


class Splits(NamedTuple):
    """The contractions that can be split, by the key of their results."""

    parts: Callable[[], Mapping[str, int]]
    planner: Callable[[Mapping[str, int]], Planner]  # for the graph with these ones split


class LayerSearch(Search):
    """A layer is a product with the nodes that follow it. Elsewhere this is the plain search."""

    splits: Splits | None = None

    def _searched(self) -> Plan:
        self._begin_round(self.start, 1)
        sums = "MatMul" in DEVICES[self.planner.policy.device].narrow_sums
        layers = self._layers() if sums or self._focus.way is RunMode.PROVIDER else []
        total = self._excess(self.start, self._focus)
        if not 0 < len(layers) <= MOST_LAYERS or total > GROSS:
            return super()._searched()
        if sums and self._excess(self.start) <= MARGIN:  # an even error has no cheap cure
            return self.start
        widest = self._plan(layers, np.full(len(layers), PINNED), {})
        base = self._measure(widest, self._focus)
        if base > GOOD_ENOUGH:  # the layers are not the cause
            return super()._searched()
        best = self._chosen(layers, total**2, base**2) or widest
        return best if self._measure(best) <= MARGIN else super()._searched()

    def _layers(self) -> list[list[Node]]:
        layers: list[list[Node]] = [[]]
        for node in self.planner.graph.nodes:
            variables = [variable for variable in node.variables if variable.root in self.open]
            if any(map(is_heavy, variables)):
                layers.append([node])
            elif variables and node.role not in CARRIERS:  # the solver places those
                layers[-1].append(node)
        leading = layers.pop(0)
        if len(layers) <= FEW_LAYERS:  # if other nodes matter, the plain search can name them
            return [layer[:1] for layer in layers]
        layers[0] += leading
        return layers

    def _chosen(self, layers: list[list[Node]], total: float, base: float) -> Plan | None:
        kinds, terms = zip(*(self._kind(layer[0]) for layer in layers), strict=True)
        estimates = Estimates(kinds, np.sqrt(terms), max(total - base, base))
        parts = self.splits.parts() if self.splits else {}
        counts = np.array([parts.get(layer[0].outputs[0].key, 1) for layer in layers])
        # What each choice leaves of each layer's energy, and what it costs
        shares = np.stack([counts**0, np.minimum(1 / counts + UNSPLITTABLE, 1), counts * 0])
        pinning = [self._cost({v.root for n in layer for v in n.variables}) for layer in layers]
        costs = np.outer([0, SPLIT_COST, 1], pinning)
        allowed = CAUTION * (MARGIN**2 - base)

        def observe(plan: Plan, weights: Vector) -> float:
            error = self._measure(plan, self._focus)
            estimates.observe(weights, min(error, GROSS) ** 2 - base)
            return error

        # A small excess needs fewer probes, as any few of the worse layers will do.
        probes = min(self._budget - self.runs - 2, 2 * len(layers), PROBES * total / allowed)
        for _ in range(int(probes)):
            price, _ = _cheapest(shares * estimates.energies, costs, allowed)
            probe = estimates.best_probe(costs[PINNED] / price)
            observe(self._plan(layers, np.where(probe, CONVERTED, PINNED), {}), probe)
        best, least, columns = None, math.inf, np.arange(len(layers))
        for attempt in range(ATTEMPTS):
            _, choices = _cheapest(shares * estimates.energies, costs, allowed)
            if (choices == PINNED).all() or (cost := costs[choices, columns].sum()) >= least:
                break
            plan = self._plan(layers, choices, parts)
            seen = min(observe(plan, shares[choices, columns]), GROSS)
            error = self._excess(plan) if seen <= MARGIN else seen
            if error > MARGIN:  # the estimates have learned from the focus, but not from the others
                allowed *= CAUTION ** (1 if best else 1 + 2 * attempt) * (seen / error) ** 2
                continue
            best, least = plan, cost
            if error > GOOD_ENOUGH:
                break
            allowed /= CAUTION**2
        return best

    def _kind(self, product: Node) -> tuple[Hashable, float]:
        """What the product shares with its like in other blocks, and a guess at its terms."""
        origin = self.planner.analysis.origin
        for weight in product.data:
            if origin[weight] is Origin.CONSTANT and weight.shape and len(weight.shape) > 1:
                shape = [size or 1 for size in weight.shape]
                terms = shape[0] if product.op == "MatMul" else math.prod(shape[1:])
                return (product.op, weight.shape), terms
        averages = any(made_by(value, Role.SOFTMAX) for value in product.data)
        return (product.op, averages), 1024 if averages else 64

    def _plan(self, layers: list[list[Node]], choices: Choices, parts: Mapping[str, int]) -> Plan:
        planner, pairs = self.planner, list(zip(layers, choices, strict=True))
        keys = [layer[0].outputs[0].key for layer, choice in pairs if choice == SPLIT]
        if keys and self.splits:
            planner = self.splits.planner({key: parts[key] for key in keys})
            self.planners[planner.graph] = planner
        nodes = (node for layer, choice in pairs if choice == PINNED for node in layer)
        names = {(v.name, v.parameter) for n in nodes for v in n.variables if v.root in self.open}
        pinned = (v for v in planner.graph.variables if v.node and (v.name, v.parameter) in names)
        return planner.plan({variable.root: REASON for variable in pinned})


def _cheapest(energies: Vector, costs: Vector, allowed: float) -> tuple[float, Choices]:
    """The lowest price on energy at which the cheapest choices stay within `allowed`, and those."""
    low, high, columns = -30.0, 30.0, np.arange(costs.shape[1])
    for _ in range(40):
        middle = (low + high) / 2
        choices = np.argmin(costs + math.exp(middle) * energies, 0)
        low, high = (low, middle) if energies[choices, columns].sum() <= allowed else (middle, high)
    return math.exp(high), np.argmin(costs + math.exp(high) * energies, 0)
