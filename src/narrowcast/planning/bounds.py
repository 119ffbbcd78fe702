"""Which numbers a value can hold, as far as constants and plain arithmetic prove it."""

import math
from collections.abc import Callable, Iterable
from functools import reduce
from itertools import product

import numpy as np

from narrowcast.ir.graph import Node, Role, Value
from narrowcast.ir.traversal import is_float
from narrowcast.storage.stream import measure
from narrowcast.storage.tensor import Tensor

type Interval = tuple[float, float]
type Numbers = frozenset[Interval]  # their union. A mask is mostly two points: zero, and a far one.

ANY: Numbers = frozenset({(-math.inf, math.inf)})
ZERO: Numbers = frozenset({(0.0, 0.0)})
BOOLEAN: Numbers = ZERO | {(1.0, 1.0)}
MINUS_INFINITY: Numbers = frozenset({(-math.inf, -math.inf)})

SMALLEST_MASK = 1e3  # from here on, a term rounds away the fractions of 16-bit scores
MOST_INTERVALS = 8
MOST_READ = 1 << 22  # elements; of a larger tensor, only the extremes are taken
FILL_WITH_ZEROS = frozenset({"Pad", "Trilu", "CenterCropPad"})
ARITHMETIC: dict[Role, Callable[[float, float], float]] = {
    Role.ADD: lambda a, b: a + b,
    Role.SUBTRACT: lambda a, b: a - b,
    Role.MULTIPLY: lambda a, b: a * b,
    Role.DIVIDE: lambda a, b: a / b,
    Role.MINIMUM: min,
    Role.MAXIMUM: max,
}
FOLLOWED = frozenset({*ARITHMETIC, Role.MOVE, Role.LOOKUP, Role.CAST, Role.SIGN, Role.ROOT})


def points(numbers: Numbers) -> set[float] | None:
    """The numbers one by one, unless they span an interval."""
    return {low for low, _ in numbers} if all(low == high for low, high in numbers) else None


def finite_peak(numbers: Numbers) -> float:
    """The largest magnitude, apart from a minus infinity that stands alone."""
    return max((max(-low, high) for low, high in numbers - MINUS_INFINITY), default=0)


class Bounds:
    """Works backwards from the values that it is asked about, so it reads few tensors."""

    def __init__(self) -> None:
        self._numbers: dict[Value, Numbers] = {}
        self._large: set[Value] = set()

    def of(self, value: Value) -> Numbers:
        pending = [value]
        while pending:
            last = pending[-1]
            operands = last.node.data if last.node and last.node.role in FOLLOWED else []
            if unknown := [operand for operand in operands if operand not in self._numbers]:
                pending += unknown
            elif pending.pop() not in self._numbers:
                self._numbers[last] = numbers = self._derive(last)
                large = finite_peak(numbers) >= SMALLEST_MASK
                if is_float(last) and (large or not self._large.isdisjoint(operands)):
                    self._large.add(last)
        return self._numbers[value]

    def may_be_large(self, value: Value) -> bool:
        """Whether the value, or a float that it is made from, may be as large as a mask.

        Minus infinity does not count, as every format adds it exactly.
        """
        self.of(value)
        return value in self._large

    def _derive(self, value: Value) -> Numbers:
        node = value.node
        if value.tensor:
            return _stored(value.tensor)
        if node and node.role is Role.BOUNDED:
            return frozenset({(-math.pi, math.pi)})
        if node and node.role in FOLLOWED and node.data:
            return self._computed(node, value)
        return BOOLEAN if value.boolean else ANY

    def _computed(self, node: Node, value: Value) -> Numbers:
        operands = [self._numbers[operand] for operand in node.data]
        if node.role is Role.CAST:
            if value.boolean:
                found = points(operands[0])
                return frozenset((float(p != 0),) * 2 for p in found) if found else BOOLEAN
            exact = is_float(value) or operands[0] <= BOOLEAN
            return operands[0] if exact else ANY
        if node.op == "Where" and len(operands) == 2:
            return self._chosen(node, *operands)
        if node.role in (Role.MOVE, Role.LOOKUP):
            return merged(ZERO if node.op in FILL_WITH_ZEROS else (), *operands)
        if node.op == "Neg":
            return combined(Role.SUBTRACT, ZERO, operands[0])
        if node.role is Role.ROOT and min(operands[0])[0] >= 0:
            return frozenset((math.sqrt(low), math.sqrt(high)) for low, high in operands[0])
        if node.role in ARITHMETIC and (is_float(value) or node.role is not Role.DIVIDE):
            return reduce(lambda a, b: combined(node.role, a, b), operands)
        return ANY

    def _chosen(self, where: Node, first: Numbers, second: Numbers) -> Numbers:
        condition = tested = where.inputs[0].value
        while tested.node and tested.node.role is Role.CAST and tested.boolean:
            tested = tested.node.data[0]
        if tested is where.data[1]:  # Where(bool(x), k, x) takes x only where it is zero
            second = ZERO
        known = self.of(condition)
        return merged(first if known != ZERO else (), second if known >= ZERO else ())


def _stored(tensor: Tensor) -> Numbers:
    if not tensor.count or not (tensor.format or tensor.type_name == "bool"):
        return ANY
    if tensor.count > MOST_READ:
        if not tensor.format:
            return BOOLEAN
        (stats,) = measure([(tensor, tensor.format)])
        return merged({(stats.lowest, stats.highest)}, MINUS_INFINITY if stats.nonfinite else ())
    values = tensor.read().ravel()
    if not (finite := values[values != -math.inf]).size:
        return MINUS_INFINITY
    low, high = finite.min(), finite.max()
    if np.isnan(low):
        return ANY
    ends = float(low), float(high)
    two_valued = ((finite == low) | (finite == high)).all()
    found = {(end, end) for end in ends} if two_valued else {ends}
    return merged(found, MINUS_INFINITY if finite.size < values.size else ())


def combined(role: Role, first: Numbers, second: Numbers) -> Numbers:
    if role is Role.DIVIDE and any(low <= 0 <= high for low, high in second):
        return ANY
    found = set()
    for a, b in product(first, second):
        corners = [ARITHMETIC[role](x, y) for x, y in product(a, b)]
        if any(map(math.isnan, corners)):
            return ANY
        found.add((_in_float32(min(corners)), _in_float32(max(corners))))
    return merged(found)


def merged(*groups: Iterable[Interval]) -> Numbers:
    numbers = frozenset[Interval]().union(*groups)
    if numbers >= ANY:
        return ANY
    if len(numbers) <= MOST_INTERVALS:
        return numbers
    lows, highs = zip(*numbers - MINUS_INFINITY, strict=True)
    return (numbers & MINUS_INFINITY) | {(min(lows), max(highs))}


def _in_float32(number: float) -> float:
    """Twice the lowest float32, as where two masks overlap, is minus infinity."""
    with np.errstate(over="ignore"):
        return float(np.float32(number))
