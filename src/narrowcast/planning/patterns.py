"""Normalizations and GELUs that exporters spell out in plain operators, in any of their ways.

Exporters also leave Casts from float32 to float32 among them, which the matching sees through.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import product
from typing import NamedTuple

from msgspec import Struct

from narrowcast.ir.graph import Graph, Node, Role, Value
from narrowcast.ir.traversal import CARRIERS
from narrowcast.numeric.formats import FLOAT16

type Polynomial = dict[tuple[int, int], float]  # coefficients, by the powers of two variables

DEEPEST = 8  # nodes in a row that one polynomial may take
SATURATED = 20  # from here on, Tanh, Sigmoid and Erf are at their limits in float32
SQUASHING = frozenset({"Tanh", "Sigmoid", "Erf"})
GELU: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}  # in x and the result of Erf or Tanh
GELU_ARGUMENTS: dict[str, Polynomial] = {
    "Erf": {(1, 0): math.sqrt(0.5)},
    "Tanh": {(1, 0): math.sqrt(2 / math.pi), (3, 0): 0.044715 * math.sqrt(2 / math.pi)},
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


def sole_reader(value: Value, *ops: str) -> Node | None:
    found = readers(value)
    return found[0] if len(found) == 1 and found[0] and found[0].op in ops else None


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
    tensor = value.tensor
    return float(tensor.read().item()) if tensor and tensor.format and tensor.count == 1 else None


def other_operand(node: Node, value: Value) -> Value:
    """Of a node with two operands, the one that is not `value`."""
    return node.data[-1] if uncast(node.data[0]) is uncast(value) else node.data[0]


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
        return [value.node for value in (*self.powers, self.result) if value.node]

    def affine(self, constant: set[Value]) -> list[Node]:
        """The Mul by a gain that follows, if any, and then the Add of a bias, if any."""
        found, value = [], self.result
        for op in ("Mul", "Add"):
            node = sole_reader(value, op)
            if not node or other_operand(node, value) not in constant:
                break
            found.append(node)
            value = node.outputs[0]
        return found


def norms(graph: Graph) -> Iterator[Norm]:
    for node in graph.nodes:
        if node.op == "ReduceMean" and node.data and (norm := _norm(node)):
            yield norm


def _norm(mean: Node) -> Norm | None:
    square = uncast(mean.data[0])
    if not (square.node and _power(square.node) == 2 and sole_reader(square, mean.op)):
        return None
    guard = sole_reader(mean.outputs[0], "Add")
    epsilon = guard and scalar(other_operand(guard, mean.outputs[0]))
    if not (guard and epsilon and epsilon > 0):
        return None
    powers = {square: 2, mean.outputs[0]: 2, guard.outputs[0]: 2}
    value = guard.outputs[0]
    while (node := sole_reader(value, "Sqrt", "Reciprocal", "Pow", "Div", "Mul")) and (
        power := _power(node)
    ):
        if abs(power := power * powers[value]) != 1:
            return None
        powers[value := node.outputs[0]] = int(power)
    divides = node and node.op == "Div" and powers[value] == 1 and uncast(node.data[1]) is value
    if not (node and (divides or (node.op == "Mul" and powers[value] == -1))):
        return None
    squared, scaled = uncast(square.node.data[0]), uncast(other_operand(node, value))
    norm = Norm(scaled, node.outputs[0], epsilon, guard, [mean], powers)
    return norm if _center(norm, {squared, scaled}) or squared is scaled else None


def _power(node: Node) -> float | None:
    """The exponent, if the node raises one value to a constant power."""
    data = node.data
    if node.role is Role.POWER and len(data) == 2:
        return scalar(data[1])
    if node.op == "Mul":
        return 2 if uncast(data[0]) is uncast(data[-1]) else None
    if node.op == "Div":
        return -1 if scalar(data[0]) == 1 else None
    return {"Sqrt": 0.5, "Reciprocal": -1}.get(node.op)


def _center(norm: Norm, differences: set[Value]) -> bool:
    """Take in x - mean(x), which some exporters compute twice, if nothing else reads it."""
    subtractions = [value.node for value in differences if value.node and value.node.op == "Sub"]
    if len(subtractions) < len(differences) or any(len(n.data) != 2 for n in subtractions):
        return False
    x, means = uncast(subtractions[0].data[0]), {uncast(n.data[1]) for n in subtractions}
    reductions = [mean.node for mean in means if mean.node and mean.node.op == "ReduceMean"]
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
    for node in graph.nodes:
        if node.op in GELU_ARGUMENTS and node.data:
            for x, terms in _polynomials(node.data[0]):
                if _close(terms[node.data[0]], GELU_ARGUMENTS[node.op]):
                    yield from _gelu(x, node, terms)
                    break


def _gelu(x: Value, squashing: Node, terms: dict[Value, Polynomial]) -> Iterator[Gelu]:
    value = squashing.outputs[0]
    terms[value] = {(0, 1): 1}
    while (node := sole_reader(value, "Add", "Mul", "Div")) and (
        found := _polynomial(value := node.outputs[0], terms)
    ):
        if _close(found, GELU):
            inner = [v for v in terms if v is not value and uncast(v) is not x]
            nodes = [v.node for v in (*inner, value) if v.node]
            if all(set(nodes).issuperset(readers(v)) for v in inner):
                yield Gelu(x, value, squashing.op == "Tanh", nodes)
            return


def saturating(graph: Graph) -> set[Value]:
    """The values that may overflow without harm, such as the cube in a GELU.

    They are terms of a polynomial that only Tanh or the like reads. It is at its limit long before
    they overflow, and an infinity of the right sign gives the same limit.
    """
    found = set[Value]()
    for node in graph.nodes:
        for x, terms in _polynomials(node.data[0]) if node.op in SQUASHING and node.data else ():
            whole, inner = terms[node.data[0]], [v for v in terms if uncast(v) is not x]
            if any(power > 1 for power, _ in whole) and all(map(_one_sign, terms.values())):
                edge = min(
                    (SATURATED / c) ** (1 / power) for (power, _), c in whole.items() if power
                )
                peak = max(sum(c * edge**i for (i, _), c in p.items()) for p in terms.values())
                inside = {node, *(value.node for value in inner)} - {None}
                if peak < FLOAT16.max and all(inside.issuperset(readers(v)) for v in inner):
                    found.update(inner)
    return found


def _one_sign(polynomial: Polynomial) -> bool:
    """Whether all terms have the same sign for any x, so that no two infinities cancel."""
    return min(polynomial.values()) > 0 and len({power % 2 for power, _ in polynomial}) == 1


def _polynomials(value: Value) -> Iterator[tuple[Value, dict[Value, Polynomial]]]:
    """Each x of which the value is a polynomial, nearest first, with all the terms on the way."""
    x = value
    for _ in range(DEEPEST):
        if not (x.node and x.node.op in ("Add", "Mul", "Div", "Pow")):
            return
        x = uncast(next((v for v in x.node.data if scalar(v) is None), x))
        terms: dict[Value, Polynomial] = {x: {(1, 0): 1}}
        if _polynomial(value, terms) and value in terms:
            yield x, terms


def _polynomial(
    value: Value, terms: dict[Value, Polynomial], depth: int = DEEPEST
) -> Polynomial | None:
    """The value in terms of those known, to which it is added unless it is a constant."""
    if value in terms:
        return terms[value]
    if (number := scalar(value)) is not None:
        return {(0, 0): number}
    node = value.node
    if not (node and depth and (node.op in ("Add", "Mul", "Div", "Pow") or is_idle_cast(node))):
        return None
    operands = []
    for operand in node.data:
        if not (found := _polynomial(operand, terms, depth - 1)):
            return None
        operands.append(found)
    first, last = operands[0], operands[-1]
    number = last.get((0, 0)) if len(last) == 1 else None
    if node.role is Role.CAST:
        terms[value] = first
    elif node.op == "Add":
        terms[value] = {key: first.get(key, 0) + last.get(key, 0) for key in first | last}
    elif node.op == "Mul":
        terms[value] = _times(first, last)
    elif node.op == "Div" and number:
        terms[value] = _times(first, {(0, 0): 1 / number})
    elif node.op == "Pow" and number in (2, 3):
        terms[value] = _times(first, first if number == 2 else _times(first, first))
    return terms.get(value)


def _times(first: Polynomial, second: Polynomial) -> Polynomial:
    result: Polynomial = {}
    for ((i, j), a), ((k, m), b) in product(first.items(), second.items()):
        result[i + k, j + m] = result.get((i + k, j + m), 0) + a * b
    return result


def _close(found: Mapping[tuple[int, int], float], wanted: Polynomial) -> bool:
    same = found.keys() == wanted.keys()
    return same and all(math.isclose(found[key], wanted[key], rel_tol=1e-5) for key in wanted)
