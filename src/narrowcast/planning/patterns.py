"""What exporters spell out in plain operators: normalizations, GELUs and searches for peaks.

Exporters also leave Casts from float32 to float32 among them, which the matching sees through.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from msgspec import Struct

from narrowcast.ir.graph import Graph, Node, Operation, Role, Value
from narrowcast.ir.traversal import CARRIERS, SCALING, Through, is_float, makers, upstream

type Polynomial = dict[tuple[int, int], float]  # coefficients, by the powers of two variables
type Terms = dict[Value, Polynomial]

DEEPEST = 8  # nodes in a row that one polynomial may take
KEEP_EXTREMES: Through = {Role.MAXIMUM, Role.MINIMUM, Role.MOVE, Operation.MAX_POOL}
POWERS = {Role.ROOT: 0.5, Role.RECIPROCAL: -1}
ARITHMETIC = (Role.ADD, *SCALING, Role.POWER)
GELU: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}  # in x and the result of Erf or Tanh
GELU_ARGUMENTS: dict[Operation, Polynomial] = {
    Operation.ERF: {(1, 0): math.sqrt(0.5)},
    Operation.TANH: {(1, 0): math.sqrt(2 / math.pi), (3, 0): 0.044715 * math.sqrt(2 / math.pi)},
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
        terms[value] = {(0, 1): 1}
        while (step := sole_reader(value, *ARITHMETIC)) and _expand(step.outputs[0], terms):
            if _close(terms[value := step.outputs[0]], GELU):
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
    for node in (node for node in graph.nodes if node.operation in GELU_ARGUMENTS and node.data):
        x = argument = node.data[0]
        for _ in range(DEEPEST):
            if not (x.node and x.node.is_a(*ARITHMETIC)):
                break
            x = uncast(next((v for v in x.node.data if scalar(v) is None), x))
            terms: Terms = {x: {(1, 0): 1}}
            if _close(_expand(argument, terms) or {}, GELU_ARGUMENTS[node.operation]):
                yield node, x, terms
                break


def _expand(value: Value, terms: Terms, depth: int = DEEPEST) -> Polynomial | None:
    """The value as a polynomial of the known terms, to which it is added unless it is constant."""
    if value in terms:
        return terms[value]
    if (number := scalar(value)) is not None:
        return {(0, 0): number}
    node = value.node
    if node and is_idle_cast(node):
        found = _expand(node.data[0], terms, depth)
    elif node and depth and node.is_a(*ARITHMETIC) and len(node.data) == 2:
        first, second = (_expand(operand, terms, depth - 1) for operand in node.data)
        found = first and second and _combined(node.role, first, second)
    else:
        return None
    return terms.setdefault(value, found) if found else None


def _combined(role: Role, first: Polynomial, second: Polynomial) -> Polynomial | None:
    number = second.get((0, 0)) if len(second) == 1 else None
    if role is Role.ADD:
        return {key: first.get(key, 0) + second.get(key, 0) for key in first | second}
    if role is Role.MULTIPLY:
        return _times(first, second)
    if role is Role.DIVIDE:
        return _times(first, {(0, 0): 1 / number}) if number else None
    if number in (2, 3):
        return _times(first, first if number == 2 else _times(first, first))
    return None


def _times(first: Polynomial, second: Polynomial) -> Polynomial:
    result: Polynomial = {}
    for ((i, j), a), ((k, m), b) in product(first.items(), second.items()):
        result[i + k, j + m] = result.get((i + k, j + m), 0) + a * b
    return result


def _close(found: Polynomial, wanted: Polynomial) -> bool:
    same = found.keys() == wanted.keys()
    return same and all(math.isclose(found[key], wanted[key], rel_tol=1e-5) for key in wanted)
