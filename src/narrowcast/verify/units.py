"""What the allocator chooses among: a model's units, and the options of each."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from narrowcast.devices import DEVICES
from narrowcast.devices.effects import Effect
from narrowcast.ir.graph import Node, TypeVariable, Value
from narrowcast.ir.traversal import is_float, repeats_a_weight, with_weights
from narrowcast.numeric.encodings import Encoding
from narrowcast.planning.fusions import constants
from narrowcast.planning.plan import Choice, Choices, Plan, is_heavy
from narrowcast.planning.traffic import Sizes
from narrowcast.reasons import Reason, Why
from narrowcast.verify.runner import terms_of

REASON = Reason(Why.TOLERANCE)
# A unit's cost is its share of the stored bytes, of the MatMul-like nodes and of the traffic, plus
# its share of this, so that none is quite free.
LEAST_COST = 0.004
SPLIT_COST = 0.4  # of a split product, which still multiplies in 16 bits, against a wide one
UNSPLITTABLE = 0.05  # the share of a product's energy that comes from rounding its operands

type Splits = Mapping[str, int]  # parts, by the key of a product's result
type Levels = Mapping[Unit, int]  # the index of each unit's option; 0 for those left out


class Option(NamedTuple):
    """Energy is squared error. Both figures are shares of the most that the unit can have."""

    encoding: Encoding
    energy: float
    cost: float
    parts: int = 1  # into which a product's sum is split


class Unit(Struct, eq=False):
    """A weight, or a node with those that only rearrange its weights for it."""

    variables: list[TypeVariable]  # roots; the first is its own
    options: list[Option]  # the narrowest first
    cost: float
    kind: Hashable  # the same for its like in the model's other blocks
    roundings: float  # about how many its narrowest option makes in a row
    readers: list[Unit] = []  # of a weight; a narrow one rounds it, however it is stored

    __repr__ = object.__repr__

    @property
    def is_weight(self) -> bool:
        return self.variables[0].kind == "tensor"


class Units:
    """Those that the `start` plan leaves open, in the order of execution.

    `complete` makes a whole plan of some choices, for the graph with some products split.
    `splits` says into how many parts each product can be split.
    """

    def __init__(
        self,
        start: Plan,
        sizes: Sizes,
        complete: Callable[[Choices, Splits], Plan],
        splits: Callable[[], Splits] = dict,
    ) -> None:
        self.start, self._sizes, self._complete, self._splits = start, sizes, complete, splits
        self._device = DEVICES[start.policy.device]

    def plan(self, levels: Levels) -> Plan:
        options = ((unit, unit.options[level]) for unit, level in levels.items())
        splits = {_result(unit).key: option.parts for unit, option in options if option.parts > 1}
        return self._complete(_choices(levels), splits) if levels else self.start

    def weights_alone(self) -> Plan:
        return self.alone(unit for unit in self.all if unit.is_weight)

    def alone(self, narrow: Iterable[Unit]) -> Plan:
        """All other units at their widest, and no regard for Casts: a plan only to measure."""
        spared = set(narrow)
        others = {unit: len(unit.options) - 1 for unit in self.all if unit not in spared}
        return replace(self.start, choices={**self.start.choices, **_choices(others)})

    @cached_property
    def all(self) -> list[Unit]:
        start, graph = self.start, self.start.graph
        ends = {v.root for v in graph.variables if v.kind in ("input", "output")}
        free = {v.root for v in graph.variables if start.converts(v)} - start.forced - ends
        units: dict[TypeVariable, Unit] = {}
        for node in (node for node in graph.nodes if not _only_hands_on_a_weight(node)):
            own = (v for v in node.variables if v.root in free)
            readers = [units.setdefault(v.root, self._unit(v)) for v in own]
            for root in dict.fromkeys(root for root in with_weights([node]) if root in free):
                if root.tensor:
                    units.setdefault(root, self._unit(root)).readers += readers
                elif readers and root not in units:
                    units[root] = readers[0]
                    readers[0].variables.append(root)
        for variable in (v for v in graph.variables if v.root in free and v.root not in units):
            units[variable.root] = self._unit(variable)
        return list(dict.fromkeys(units.values()))

    def _unit(self, variable: TypeVariable) -> Unit:
        root, node = variable.root, variable.node
        first, last = root.encodings[0], root.encodings[-1]
        options = [
            Option(
                encoding,
                (encoding.tolerance / first.tolerance) ** 2 if encoding.format.is_float else 1,
                (encoding.bits - first.bits) / (last.bits - first.bits or 1),
            )
            for encoding in root.encodings[:-1]
        ]
        kind: Hashable = variable.tensor and variable.tensor.shape
        roundings = 1.0
        if node:
            kind = node.op, *(v.shape for v in node.data if v.tensor)
        if node and is_heavy(variable) and Effect.SUM in self._device.effects(node):
            roundings = terms_of(node, lambda value: self._sizes.get(value, value.size)) / 4
            kind = kind, round(math.log2(roundings))
            if (parts := self._parts.get(node.outputs[0].key, 1)) > 1:
                options.append(Option(first, 1 / parts + UNSPLITTABLE, SPLIT_COST, parts))
        return Unit([root], [*options, Option(last, 0, 1)], self._costs[root], kind, roundings)

    @cached_property
    def _parts(self) -> Splits:
        return self._splits()

    @cached_property
    def _costs(self) -> dict[TypeVariable, float]:
        graph = self.start.graph
        # A node that only renames a buffer moves nothing, but the Casts round it would.
        moved, constant = Counter[TypeVariable](), constants(graph)
        for value in (v for v in graph.values() if is_float(v) and v not in constant):
            for variable in (value.variable, *(port.variable for port in value.uses)):
                if variable and variable.node:
                    moved[variable] += self._sizes.get(value, value.size)
        costs: dict[TypeVariable, float] = defaultdict(float)
        for weight, amounts in (
            (1, {v: v.elements for v in graph.variables}),
            (1, {v: int(is_heavy(v)) for v in graph.variables}),
            (1, moved),
            (LEAST_COST, dict.fromkeys(graph.variables, 1)),
        ):
            total = sum(amounts.values()) or 1
            for variable, amount in amounts.items():
                costs[variable.root] += weight * amount / total
        return costs


def _choices(levels: Levels) -> Choices:
    """A variable that several units share is as wide as the widest of them."""
    choices: dict[TypeVariable, Choice] = {}
    for unit, level in sorted(levels.items(), key=lambda item: item[0].options[item[1]].cost):
        encoding = unit.options[level].encoding
        if encoding != unit.options[0].encoding:
            choices |= {root: Choice(root.encodings[-1], REASON) for root in unit.variables}
            choices[unit.variables[0]] = Choice(encoding, REASON)
    return choices


def _result(unit: Unit) -> Value:
    node = unit.variables[0].node
    assert node
    return node.outputs[0]


def _only_hands_on_a_weight(node: Node) -> bool:
    return repeats_a_weight(node) and all(port.node for v in node.outputs for port in v.uses)
