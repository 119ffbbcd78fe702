"""What exporters spell out in plain operators: normalizations, GELUs and searches for peaks.

Exporters also leave Casts from float32 to float32 among them, which the matching sees through.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from narrowcast.ir.graph import Graph, Node, Operation, Role, Value
from narrowcast.ir.traversal import CARRIERS, SCALING, Through, is_float, makers, upstream

type Terms = dict[Value, np.ndarray]  # what each value comes to at the sample points

DEEPEST = 8  # nodes in a row that one polynomial may take
KEEP_EXTREMES: Through = {Role.MAXIMUM, Role.MINIMUM, Role.MOVE, Operation.MAX_POOL}
POWERS = {Role.ROOT: 0.5, Role.RECIPROCAL: -1}
ARITHMETIC: dict[Role, np.ufunc] = {
    Role.ADD: np.add,
    Role.MULTIPLY: np.multiply,
    Role.DIVIDE: np.divide,
    Role.POWER: np.power,
}
# Exporters spell a GELU's polynomials in many ways, so they are compared by their values. These
# are sample points for x, and for the result of the Erf or Tanh.
X = np.array([0.01, -0.3, 0.7, -1.1, 2.3, -4.7, 13, -41])
GATE = np.array([0.9, -0.2, 0.4, 0.1, -0.6, 0.7, -0.4, 0.3])
GELU = X * (1 + GATE) / 2
GELU_ARGUMENTS = {
    Operation.ERF: X / math.sqrt(2),
    Operation.TANH: math.sqrt(2 / math.pi) * (X + 0.044715 * X**3),
}


def is_idle_cast(node: Node | None) -> bool:
    if node is None or node.role is not Role.CAST or not (node.data and node.outputs):
        return False
    return node.data[0].format is node.outputs[0].format is not None


def uncast(value: Value) -> Value:
    while value.node and is_idle_cast(value.node):
        value = value.node.data[0]
    return value


def readers(value: Value) -> list[Node | None]:
    """The nodes that read the value, behind any idle Casts. None stands for a model's output."""
    found = list(dict.fromkeys(port.node for port in value.uses))
    for node in found:
        if node and is_idle_cast(node):
            found += dict.fromkeys(port.node for port in node.outputs[0].uses)
    return [node for node in found if not is_idle_cast(node)]


def sole_reader(value: Value, *kinds: Role | Operation) -> Node | None:
    found = readers(value)
    return found[0] if len(found) == 1 and found[0] and found[0].is_a(*kinds) else None


def scalar(value: Value) -> float | None:
    """The number that a constant of one element holds."""
    if value.shape not in ((), (1,)):
        return None
    while (node := value.node) and node.role in CARRIERS and len(node.data) == 1:
        if node.role is Role.CAST and not (value.format and value.format.is_float):
            return None
        value = node.data[0]
    if node and node.role is Role.ROOT and (square := scalar(node.data[0])) and square > 0:
        return math.sqrt(square)
    tensor = value.fixed
    return float(tensor.read().item()) if tensor and tensor.format and tensor.count == 1 else None


def other_operand(node: Node, value: Value) -> Value:
    """Of a node with two operands, the one that is not `value`."""
    return node.data[-1] if uncast(node.data[0]) is uncast(value) else node.data[0]


def tests_for_peaks(node: Node) -> bool:
    """Whether the node's two operands are a map and that map's own maximum or minimum."""
    sides = set(filter(is_float, node.data))
    return len(sides) == 2 and any(sides <= upstream([v], KEEP_EXTREMES).keys() for v in sides)


class Norm(Struct):
    """x / sqrt(mean(x²) + epsilon), where x may first have its mean taken off."""

    x: Value
    result: Value  # before any gain
    epsilon: float
    guard: Node  # adds the epsilon
    means: list[Node]  # the mean of the squares, then any of x
    powers: dict[Value, int]  # of a factor on x that each inner value has, if epsilon is scaled too

    @property
    def centered(self) -> bool:
        return len(self.means) > 1

    @property
    def nodes(self) -> list[Node]:
        return makers((*self.powers, self.result))

    def affine(self, constant: set[Value]) -> list[Node]:
        """The Mul by a gain that follows, if any, and then the Add of a bias, if any."""
        found, value = [], self.result
        for role in (Role.MULTIPLY, Role.ADD):
            node = sole_reader(value, role)
            if not node or other_operand(node, value) not in constant:
                break
            found.append(node)
            value = node.outputs[0]
        return found


def norms(graph: Graph) -> Iterator[Norm]:
    return filter(None, (_norm(mean) for mean in graph.nodes_of(Operation.AXIS_MEAN) if mean.data))


def _norm(mean: Node) -> Norm | None:
    square = uncast(mean.data[0])
    if not (square.node and _power(square.node) == 2 and sole_reader(square, Role.MEAN)):
        return None
    guard = sole_reader(mean.outputs[0], Role.ADD)
    epsilon = guard and len(guard.data) == 2 and scalar(other_operand(guard, mean.outputs[0]))
    if not (guard and epsilon and epsilon > 0):
        return None
    powers = {square: 2, mean.outputs[0]: 2, guard.outputs[0]: 2}
    value = guard.outputs[0]
    steps = Role.ROOT, Role.RECIPROCAL, Role.POWER, *SCALING
    while (node := sole_reader(value, *steps)) and (power := _power(node)):
        if abs(power := power * powers[value]) != 1:
            return None
        powers[value := node.outputs[0]] = int(power)
    last = {1: Role.DIVIDE, -1: Role.MULTIPLY}.get(powers[value])
    if not (node and node.role is last and (powers[value] < 0 or uncast(node.data[1]) is value)):
        return None
    squared, scaled = uncast(square.node.data[0]), uncast(other_operand(node, value))
    norm = Norm(scaled, node.outputs[0], epsilon, guard, [mean], powers)
    return norm if _center(norm, {squared, scaled}) or squared is scaled else None


def _power(node: Node) -> float | None:
    """The exponent, if the node raises one value to a constant power."""
    data = node.data
    if node.role is Role.POWER and len(data) == 2:
        return scalar(data[1])
    if node.role is Role.MULTIPLY:
        return 2 if uncast(data[0]) is uncast(data[-1]) else None
    if node.role is Role.DIVIDE:
        return -1 if scalar(data[0]) == 1 else None
    return POWERS.get(node.role)


def _center(norm: Norm, differences: set[Value]) -> bool:
    """Take in x - mean(x), which some exporters compute twice, if nothing else reads it."""
    subtractions = [node for node in makers(differences) if node.role is Role.SUBTRACT]
    if len(subtractions) < len(differences):
        return False
    x, means = uncast(subtractions[0].data[0]), {uncast(n.data[1]) for n in subtractions}
    reductions = [node for node in makers(means) if node.operation is Operation.AXIS_MEAN]
    inside = {*norm.nodes, *subtractions}
    if (
        len(reductions) < len(means)
        or any(uncast(node.data[0]) is not x for node in (*subtractions, *reductions))
        or not all(inside.issuperset(readers(value)) for value in differences | means)
    ):
        return False
    norm.x = x
    norm.means += reductions
    norm.powers |= dict.fromkeys(differences | means, 1)
    return True


class Gelu(NamedTuple):
    x: Value
    result: Value
    approximate: bool  # by Tanh
    nodes: list[Node]


def gelus(graph: Graph) -> Iterator[Gelu]:
    for node, x, terms in _gelu_arguments(graph):
        value = node.outputs[0]
        terms[value] = GATE
        while value in terms and (step := sole_reader(value, *ARITHMETIC)):
            if _comes_to(value := step.outputs[0], terms, GELU):
                inner = [v for v in terms if v is not value and uncast(v) is not x]
                if _read_only_by(inner, nodes := makers((*inner, value))):
                    yield Gelu(x, value, node.operation is Operation.TANH, nodes)
                break


def saturating(graph: Graph) -> Iterator[Value]:
    """The terms of a GELU's cubic, which may overflow without harm.

    Tanh is at its limit long before they do, and an infinity of the right sign gives the same.
    """
    for node, x, terms in _gelu_arguments(graph):
        inner = [value for value in terms if uncast(value) is not x]
        if node.operation is Operation.TANH and _read_only_by(inner, [node, *makers(inner)]):
            yield from inner


def _read_only_by(values: list[Value], nodes: list[Node]) -> bool:
    return all(reader in nodes for value in values for reader in readers(value))


def _gelu_arguments(graph: Graph) -> Iterator[tuple[Node, Value, Terms]]:
    """Each Erf or Tanh that reads a GELU's polynomial of some x, with the terms on the way."""
    for node in (node for node in graph.nodes_of(*GELU_ARGUMENTS) if node.data):
        x = argument = node.data[0]
        for _ in range(DEEPEST):
            if not (x.node and x.node.is_a(*ARITHMETIC)):
                break
            x = uncast(next((v for v in x.node.data if scalar(v) is None), x))
            terms: Terms = {x: X}
            if _comes_to(argument, terms, GELU_ARGUMENTS[node.operation]):
                yield node, x, terms
                break


def _comes_to(value: Value, terms: Terms, wanted: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        found = _evaluate(value, terms)
    return found is not None and np.allclose(found, wanted, rtol=1e-5, atol=0)


def _evaluate(value: Value, terms: Terms, depth: int = DEEPEST) -> np.ndarray | None:
    """The value as a polynomial of the known terms, to which it is added unless it is constant."""
    if value in terms:
        return terms[value]
    if (number := scalar(value)) is not None:
        return np.array(number)
    node, found = value.node, None
    if node and is_idle_cast(node):
        found = _evaluate(node.data[0], terms, depth)
    elif node and depth and node.role in ARITHMETIC and len(node.data) == 2:
        a, b = (_evaluate(operand, terms, depth - 1) for operand in node.data)
        if a is not None and b is not None and (b.ndim == 0 or node.is_a(Role.ADD, Role.MULTIPLY)):
            found = ARITHMETIC[node.role](a, b)
    return None if found is None else terms.setdefault(value, found)
