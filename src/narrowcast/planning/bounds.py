"""Which numbers a value can hold, as far as constants and plain arithmetic prove it.

The bounds say nothing of NaN. `propagate` is the one place that takes them across a node.
"""

import math
import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from itertools import product

import numpy as np

from narrowcast.ir.graph import Node, Operation, Role, Value
from narrowcast.ir.traversal import is_float
from narrowcast.numeric.formats import FLOAT32, Format
from narrowcast.storage.stream import measure

type Interval = tuple[float, float]
type Numbers = frozenset[Interval]  # their union. A mask is mostly two points: zero, and a far one.


def between(low: float, high: float) -> Numbers:
    return frozenset({(low, high)})


ANY, MINUS_INFINITY = between(-math.inf, math.inf), between(-math.inf, -math.inf)
ZERO, ONE = between(0, 0), between(1, 1)
BOOLEAN = ZERO | ONE

SMALLEST_MASK = 1e3  # from here on, a term rounds away the fractions of 16-bit scores
MOST_INTERVALS = 8  # more are joined into one, as each operation multiplies their number
MOST_READ = 1 << 22  # elements; of a larger tensor, only the extremes are taken
LONGEST_AXIS = 2**28  # assumed where a shape is not known; a few of them still add up in int32
ARITHMETIC: dict[Role, Callable[[float, float], float]] = {
    Role.ADD: operator.add,
    Role.SUBTRACT: operator.sub,
    Role.MULTIPLY: operator.mul,
    Role.DIVIDE: operator.truediv,
    Role.MINIMUM: min,
    Role.MAXIMUM: max,
}
# Masks are made by these. Following others would read more tensors, for nothing.
FOLLOWED = frozenset({*ARITHMETIC, Role.MOVE, Role.LOOKUP, Role.CAST, Role.SIGN, Role.ROOT})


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
                self._numbers[last] = numbers = self._derive(last, operands)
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

    def arms(self, where: Node) -> list[Numbers]:
        """What a Where can take from each of its two values."""
        condition = tested = where.inputs[0].value
        while tested.node and tested.node.role is Role.CAST and tested.boolean:
            tested = tested.node.data[0]
        first, second = map(self.of, where.data)
        if tested is where.data[1]:  # Where(bool(x), k, x) takes x only where it is zero
            second = ZERO
        known = self.of(condition)
        return [frozenset() if known == ZERO else first, frozenset() if known == ONE else second]

    def _derive(self, value: Value, operands: list[Value]) -> Numbers:
        if value.tensor:
            return _stored(value)
        if value.node and value.node.operation is Operation.SELECT and len(operands) == 2:
            return merged(*self.arms(value.node))
        return propagate(value, [self._numbers[operand] for operand in operands])


def propagate(value: Value, operands: list[Numbers]) -> Numbers:
    """The numbers that a node's result can hold, given those of its data."""
    node, format = value.node, value.format
    if node and node.role is Role.BOUNDED:
        return between(-3.1416, 3.1416)  # the widest of them, Acos, reaches pi
    if not (node and operands and (format or value.boolean)):
        return BOOLEAN if value.boolean else ANY
    if node.role in (Role.MOVE, Role.LOOKUP):
        return merged(ZERO if node.operation is Operation.FILL else (), *operands)
    if format is None:
        found = points(operands[0]) if node.role is Role.CAST else None
        return merged(*(ONE if point else ZERO for point in found)) if found else BOOLEAN
    if node.operation is Operation.NEGATE:
        return combined(Role.SUBTRACT, ZERO, operands[0], format)
    if node.role in ARITHMETIC and (format.is_float or node.role is not Role.DIVIDE):
        return reduce(partial(combined, node.role, format=format), operands)
    if not format.is_float:
        return _held(_whole_numbers(node, operands), format)
    if node.role is Role.ROOT:
        return raised(operands[0], 0.5, format)
    return _held(operands[0], format) if node.role is Role.CAST else ANY


def _whole_numbers(node: Node, operands: list[Numbers]) -> Numbers:
    """For the operators that exporters use on shapes and positions."""
    (low, high), peak = hull(merged(*operands)), _peak(operands[0])
    match node.role:
        case Role.CAST if not is_float(node.data[0]) or operands[0] <= BOOLEAN:
            return operands[0]
        case Role.CLIP | Role.RANK | Role.RANGE:  # the result lies among the operands
            return between(min(low, 0), max(high, 0))
        case Role.DIVIDE | Role.SIGN:
            return between(0 if low >= 0 else -peak, peak)
        case Role.MODULO:
            return between(-_peak(operands[1]), _peak(operands[1]))
        case Role.SUM if peak < math.inf:
            terms = node.terms or LONGEST_AXIS
            return between(min(low, 0) * terms, max(high, 0) * terms)
    return ANY


def combined(role: Role, first: Numbers, second: Numbers, format: Format = FLOAT32) -> Numbers:
    if role is Role.DIVIDE and any(low <= 0 <= high for low, high in second):
        return ANY
    found = set()
    for a, b in product(first, second):
        corners = [ARITHMETIC[role](x, y) for x, y in product(a, b)]
        if any(map(math.isnan, corners)):
            return ANY
        found.add((min(corners), max(corners)))
    return _held(found, format)


def raised(numbers: Numbers, exponent: float, format: Format = FLOAT32) -> Numbers:
    if hull(numbers)[0] < 0:
        return ANY
    with np.errstate(over="ignore", divide="ignore"):
        ends = np.sort(np.array(list(numbers), np.float64) ** exponent)
    return _held(((low, high) for low, high in ends.tolist()), format)


def _held(exact: Iterable[Interval], format: Format) -> Numbers:
    """What becomes of exact results in a format. Twice the lowest float32 is minus infinity."""
    numbers = merged(exact)
    if not format.is_float:  # they wrap around
        return numbers if format.min <= hull(numbers)[0] <= hull(numbers)[1] <= format.max else ANY
    if format.bits < 16:  # these have ways of their own to overflow
        return ANY
    with np.errstate(over="ignore"):
        ends = np.array(list(numbers), np.float64).astype(format.dtype).astype(np.float64)
    # Runtimes may skip the rounding to 16 bits, and stay in float32.
    unrounded = _held(numbers, FLOAT32) if format.bits == 16 else ()
    return merged(((low, high) for low, high in ends.tolist()), unrounded)


def _stored(value: Value) -> Numbers:
    tensor = value.fixed
    if not (tensor and tensor.count and (tensor.format or value.boolean)):
        return ANY
    implied = ZERO if value.shape not in (None, tensor.shape) else ()  # by a sparse tensor
    if tensor.format and tensor.count > MOST_READ:
        (stats,) = measure([(tensor, tensor.format)])
        if not stats.nonfinite:
            return merged(between(stats.lowest, stats.highest), implied)
    values = tensor.read().ravel()
    if not (finite := values[values != -math.inf]).size:
        return merged(MINUS_INFINITY, implied)
    low, high = finite.min(), finite.max()
    if np.isnan(low):
        return ANY
    ends = low.item(), high.item()
    two_valued = tensor.count <= MOST_READ and ((finite == low) | (finite == high)).all()
    found = {(end, end) for end in ends} if two_valued or value.boolean else {ends}
    return merged(found, MINUS_INFINITY if finite.size < values.size else (), implied)


def merged(*groups: Iterable[Interval]) -> Numbers:
    numbers = frozenset[Interval]().union(*groups)
    if numbers >= ANY:
        return ANY
    if len(numbers) <= MOST_INTERVALS:
        return numbers
    return (numbers & MINUS_INFINITY) | {hull(numbers - MINUS_INFINITY)}


def hull(numbers: Numbers) -> Interval:
    lows, highs = zip(*numbers, strict=True)
    return min(lows), max(highs)


def points(numbers: Numbers) -> set[float] | None:
    """The numbers one by one, unless they span an interval."""
    return {low for low, _ in numbers} if all(low == high for low, high in numbers) else None


def finite_peak(numbers: Numbers) -> float:
    """The largest magnitude, apart from a minus infinity that stands alone."""
    return _peak(numbers - MINUS_INFINITY)


def _peak(numbers: Numbers) -> float:
    return max((max(-low, high) for low, high in numbers), default=0)
