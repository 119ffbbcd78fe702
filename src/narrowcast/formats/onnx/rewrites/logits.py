"""Takes the input of a Softmax apart into scores, small biases and one mask."""

from msgspec import Struct
from msgspec.structs import replace

from narrowcast.formats.onnx.rewrites.draft import Builder, Draft
from narrowcast.ir.graph import Node, Role, Value
from narrowcast.ir.traversal import SCALING
from narrowcast.planning.bounds import (
    MINUS_INFINITY,
    SMALLEST_MASK,
    ZERO,
    Bounds,
    Numbers,
    combined,
    merged,
    points,
)
from narrowcast.planning.patterns import is_idle_cast, other_operand, scalar

ABSORBING = 2.0**26  # float32 has steps of 8 here, so little is left of a score that is added
ADDITIVE = frozenset({Role.ADD, Role.SUBTRACT, Role.MAXIMUM, Role.MOVE, Role.CAST})
DEEPEST = 8  # nodes between a mask and its Softmax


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


def total(b: Builder, terms: list[Value | str]) -> Value | str:
    result, *others = terms
    for term in others:
        result = b.add("Add", result, term)
    return result


class Splitter:
    def __init__(self, draft: Draft) -> None:
        self.draft, self.bounds = draft, Bounds()

    def is_masked(self, value: Value, *, infinite: bool = False, depth: int = DEEPEST) -> bool:
        """Whether the value is a mask or has one in it. One of minus infinity counts on request."""
        activations, node = self.draft.activations, value.node
        if value not in activations:
            is_infinite = infinite and self.bounds.of(value) >= MINUS_INFINITY
            return is_infinite or self.bounds.may_be_large(value)
        if not (node and depth and node.role in ADDITIVE | SCALING):
            return False
        operands = (v for v in node.data if node.role in ADDITIVE or v in activations)
        return any(self.is_masked(v, infinite=infinite, depth=depth - 1) for v in operands)

    def split(self, b: Builder, logits: Value) -> Parts:
        assert logits.node
        return self._through(b, logits.node, DEEPEST, last=True)

    def _split(self, b: Builder, value: Value, depth: int, last: bool = False) -> Parts:
        node = value.node
        is_score = value in self.draft.activations
        if not self.is_masked(value, infinite=True):
            return Parts(scores=[value]) if is_score else Parts(biases=[value])
        if is_score:
            if not node or len(value.uses) > 1:
                raise UnsuitableError
            return self._through(b, node, depth, last)
        numbers = self.bounds.of(value)
        whole = Parts(mask=value, numbers=numbers)
        try:  # A bias is as large as the scores, so the mask is cheaper to handle without it.
            parts = self._through(b, node, depth) if node and numbers != ZERO else whole
        except UnsuitableError:
            return whole
        parts.shared = len(value.uses) > 1
        return parts if parts.biases and (parts.choice or not points(numbers)) else whole

    def _through(self, b: Builder, node: Node, depth: int, last: bool = False) -> Parts:
        data = node.data
        if not (depth and data and self.draft.is_free([node])):
            raise UnsuitableError
        if is_idle_cast(node):
            return self._split(b, data[0], depth - 1, last)
        if node.op == "Add":
            return _sum(b, *(self._split(b, operand, depth - 1) for operand in data))
        if node.op == "Sub" and data[1] not in self.draft.activations:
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

    def _filled(self, b: Builder, where: Node, parts: Parts, fill: Value, last: bool) -> Parts:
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


def _sum(b: Builder, first: Parts, second: Parts) -> Parts:
    masks = [parts.mask for parts in (first, second) if parts.mask]
    return Parts(
        first.scores + second.scores,
        first.biases + second.biases,
        total(b, masks) if masks else None,
        combined(Role.ADD, first.numbers, second.numbers),
        (first.choice or second.choice) if len(masks) == 1 else None,
        first.shared or second.shared,
    )
