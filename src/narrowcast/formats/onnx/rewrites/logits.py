"""Takes the input of a Softmax apart into scores, small biases and one mask."""

import math
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from narrowcast.formats.onnx.rewrites.draft import DEEPEST, Draft, Insertion
from narrowcast.ir.graph import Node, Role, Value
from narrowcast.ir.traversal import MIXERS, SCALING, downstream, is_plain
from narrowcast.planning.bounds import (
    MINUS_INFINITY,
    ONE,
    SMALLEST_MASK,
    ZERO,
    Bounds,
    Numbers,
    combined,
    finite_peak,
    merged,
    points,
)
from narrowcast.planning.patterns import is_idle_cast, other_operand, scalar

ABSORBING = 2.0**26  # float32 has steps of 8 here, so little is left of a score that is added
ADDITIVE = frozenset({Role.ADD, Role.SUBTRACT, Role.MAXIMUM, Role.MOVE, Role.CAST})
FILL = -(2.0**15)  # far below any score, and leaves float16 room to add one


class UnsuitableError(Exception):
    """The logits cannot be rewritten, so the rules will keep them wide."""


class Parts(Struct):
    """logits = sum(scores) + sum(biases) + mask"""

    scores: list[Value | str] = []
    biases: list[Value] = []
    mask: Value | str | None = None
    numbers: Numbers = ZERO  # of the mask
    # A condition and the truth value at which the mask takes the place of the other terms.
    choice: tuple[Value, bool] | None = None
    shared: bool = False  # other layers read the sum of a bias and the mask too


def total(b: Insertion, terms: list[Value | str]) -> Value | str:
    result, *others = terms
    for term in others:
        result = b.add("Add", result, term)
    return result


def gated(b: Insertion, scores: Value | str, op: str, gate: str) -> str:
    """Multiply or divide rows of scores by a gate: on the queries if it can, which are fewer."""
    value, chain = scores, []
    while isinstance(value, Value) and (node := value.node) and len(value.uses) == 1:
        chain.append(node)
        if node.op == "MatMul" and b.draft.is_free([*chain, b.anchor]):
            if any(factor.shape is not None and len(factor.shape) < 2 for factor in node.data):
                break
            port, scale, stored = node.inputs[0], node.data[0].node, None
            is_scaled = scale and scale.op == "Mul" and len(port.value.uses) == 1
            if op == "Div" and scale and is_scaled and b.draft.is_free([scale, node]):
                # A stored scale of the queries takes the gate for nothing. A computed one must
                # stay last, or onnxruntime does not fuse the attention.
                chain.append(scale)
                stored = scalar(scale.data[1]) if scale.data[1].tensor else None
                port = scale.inputs[bool(stored)]
            b.draft.redirect(port, b.add(op, stored or port.value, gate, safe=bool(stored)))
            for moved in reversed(chain):  # the mask may be made after them
                b.move(moved)
            return chain[0].outputs[0].name
        if not (node.op in ("Mul", "Div") and scalar(node.data[1])):
            break
        value = node.data[0]
    return b.add(op, scores, gate)


class Splitter:
    def __init__(self, draft: Draft) -> None:
        self.draft, self.bounds = draft, Bounds()

    @cached_property
    def scores(self) -> dict[Value, None]:
        """Activations of ordinary size. One that a huge constant has scaled is a mask."""
        mixed = (v for v in self.draft.activations if v.node and v.node.role in MIXERS)
        return downstream(mixed, lambda node: is_plain(node) and not self._enlarges(node))

    def _enlarges(self, node: Node) -> bool:
        constants = self.draft.constants
        if node.role not in SCALING or constants.isdisjoint(node.data):
            return False
        operands = [self.bounds.of(v) if v in constants else ONE for v in node.data]
        return (
            SMALLEST_MASK <= finite_peak(combined(node.role, operands[0], operands[-1])) < math.inf
        )

    def is_masked(self, value: Value, *, infinite: bool = False, depth: int = DEEPEST) -> bool:
        """Whether the value is a mask or has one in it. One of minus infinity counts on request."""
        scores, node = self.scores, value.node
        if value not in scores:
            is_infinite = infinite and self.bounds.of(value) >= MINUS_INFINITY
            return is_infinite or self.bounds.may_be_large(value)
        if not (node and depth and node.role in ADDITIVE | SCALING):
            return False
        operands = (v for v in node.data if node.role in ADDITIVE or v in scores)
        return any(self.is_masked(v, infinite=infinite, depth=depth - 1) for v in operands)

    def _split(self, b: Insertion, value: Value, depth: int, last: bool = False) -> Parts:
        node = value.node
        is_score = value in self.scores
        if not self.is_masked(value, infinite=True):
            return Parts(scores=[value]) if is_score else Parts(biases=[value])
        if is_score:
            if not node or len(value.uses) > 1:
                raise UnsuitableError
            return self.through(b, node, depth, last)
        numbers = self.bounds.of(value)
        whole = Parts(mask=value, numbers=numbers)
        try:  # A bias is as large as the scores, so the mask is cheaper to handle without it.
            parts = self.through(b, node, depth) if node and numbers != ZERO else whole
        except UnsuitableError:
            return whole
        parts.shared = len(value.uses) > 1
        return parts if parts.biases and (parts.choice or not points(numbers)) else whole

    def through(self, b: Insertion, node: Node, depth: int = DEEPEST, last: bool = False) -> Parts:
        """The parts of the node's result. It is `last` if the Softmax reads it."""
        data = node.data
        if not (depth and data and self.draft.is_free([node])):
            raise UnsuitableError
        if is_idle_cast(node):
            return self._split(b, data[0], depth - 1, last)
        if node.op == "Add":
            return _sum(b, *(self._split(b, operand, depth - 1) for operand in data))
        if node.op == "Sub" and data[1] not in self.scores:
            numbers = combined(Role.SUBTRACT, ZERO, self.bounds.of(data[1]))
            negated = Parts(mask=b.add("Neg", data[1]), numbers=numbers)
            return _sum(b, self._split(b, data[0], depth - 1), negated)
        fill = next((v for v in data if (scalar(v) or 0) <= -SMALLEST_MASK), None)
        if not fill or len(data) != 2 or node.op not in ("Where", "Max"):
            raise UnsuitableError
        parts = self._split(b, other_operand(node, fill), depth - 1)
        if node.op == "Where":
            return self._filled(b, node, parts, fill, last)
        if parts.mask is None or (scalar(fill) or 0) > -ABSORBING:
            raise UnsuitableError
        numbers = combined(Role.MAXIMUM, parts.numbers, self.bounds.of(fill))
        return replace(parts, mask=b.add("Max", parts.mask, fill), numbers=numbers)

    def _filled(self, b: Insertion, where: Node, parts: Parts, fill: Value, last: bool) -> Parts:
        """Filling in a far number does what adding it does, if that absorbs the other terms."""
        condition, masks = where.inputs[0].value, where.data[0] is fill

        def chosen(masked: Value | float, kept: Value | str | float) -> str:
            return b.add("Where", condition, *((masked, kept) if masks else (kept, masked)))

        absorbs = (scalar(fill) or 0) <= -ABSORBING
        choice = (condition, masks) if parts.mask is None and (absorbs or last) else None
        if not (absorbs or choice):
            if not parts.scores:
                raise UnsuitableError
            scores = chosen(0.0, total(b, [*parts.scores, *parts.biases]))
            parts = replace(parts, scores=[scores], biases=[])
        numbers = merged(parts.numbers, self.bounds.of(fill))
        return replace(parts, mask=chosen(fill, parts.mask or 0.0), numbers=numbers, choice=choice)


def _sum(b: Insertion, first: Parts, second: Parts) -> Parts:
    masks = [parts.mask for parts in (first, second) if parts.mask]
    return Parts(
        first.scores + second.scores,
        first.biases + second.biases,
        total(b, masks) if masks else None,
        combined(Role.ADD, first.numbers, second.numbers),
        (first.choice or second.choice) if len(masks) == 1 else None,
        first.shared or second.shared,
    )
