"""Masks in the spellings that runtimes fuse into an attention kernel keep their spelling.

    scores + Where(condition, far, bias)      scores + (1 - whole numbers) * far

Only `far` changes, to FILL. That would show the scores of a row in which everything is masked,
where float32 absorbs them. So the queries of such a row are divided by infinity.
"""

import math
from typing import NamedTuple

from onnx import TensorProto

from narrowcast.formats.onnx.rewrites.draft import Insertion
from narrowcast.formats.onnx.rewrites.logits import ABSORBING, FILL, Splitter, gated
from narrowcast.ir.graph import Node, Role, Value
from narrowcast.ir.traversal import is_float
from narrowcast.planning.bounds import SMALLEST_MASK, ZERO, hull
from narrowcast.planning.patterns import other_operand, scalar, uncast


class Masking(NamedTuple):
    scores: Value
    mask: Node  # a Where or a Mul
    far: Value
    kept: list[Value]  # for a Mul: the whole numbers, and each value back to their Cast


def match(splitter: Splitter, add: Node) -> Masking | None:
    scores = next((value for value in add.data if value in splitter.scores), None)
    if add.op != "Add" or not scores or splitter.is_masked(scores, infinite=True):
        return None
    mask = uncast(other_operand(add, scores))
    node = mask.node
    if not (node and node.op in ("Where", "Mul") and splitter.draft.is_free([node])):
        return None
    far = next((v for v in node.data if -math.inf < (scalar(v) or 0) <= -SMALLEST_MASK), None)
    if not far or splitter.bounds.of(mask) == ZERO or mask.shape == ():
        return None
    if node.op == "Where":
        return Masking(scores, node, far, []) if _is_plain_choice(splitter, node, far) else None
    kept = _whole_numbers(uncast(other_operand(node, far)))
    return Masking(scores, node, far, kept) if kept else None


def _is_plain_choice(splitter: Splitter, where: Node, far: Value) -> bool:
    """Whether it takes an absorbing number or a small one, for each element of a row."""
    bias = splitter.bounds.arms(where)[where.data[0] is far]
    if not bias or (scalar(far) or 0) > -ABSORBING or where.inputs[0].value.shape == ():
        return False
    # No runtime fuses a layer's own choice of a bias, and a `selected mask` does that for less.
    shared = len(where.outputs[0].uses) > 1
    return bias == ZERO or (shared and max(map(abs, hull(bias))) < SMALLEST_MASK)


def _whole_numbers(inverted: Value) -> list[Value]:
    """The x of 1 - x, and each value back to its Cast from integers or booleans, if it has one."""
    node = inverted.node
    if not (node and node.op == "Sub" and scalar(node.data[0]) == 1):
        return []
    values = [node.data[1]]
    while (node := values[-1].node) and node.role in (Role.MOVE, Role.CAST) and len(node.data) == 1:
        if not is_float(node.data[0]):
            return values
        values.append(node.data[0])
    return []


def clamped(b: Insertion, masking: Masking) -> str:
    """The logits, with the mask in range."""
    scores, node, constant, kept = masking
    far = scalar(constant) or FILL
    if kept:
        b.draft.safe.update(value.key for value in kept)
        # Softmax ignores a shift, and with this one each row has a term of zero.
        top = b.reduce("ReduceMax", kept[0], [-1], safe=True)
        hidden = b.add("Sub", top, kept[0], safe=True)
        mask = b.add("Mul", hidden, max(far, FILL), safe=True)
        absorbed = b.add("Cast", b.add("Sub", 1.0, top, safe=True), to=TensorProto.BOOL)
        gate = b.add("Where", absorbed, math.inf, 1.0, safe=True)
    else:
        condition, order = node.inputs[0].value, 1 if node.data[0] is constant else -1
        bias = other_operand(node, constant)
        b.draft.safe.add(bias.key)
        arms: list[Value | float] = [FILL, bias]
        mask = b.add("Where", condition, *arms[::order], safe=True)
        # Not a ReduceMax, on which onnxruntime's optimizer loses all shapes from opset 18 on.
        shown = b.add("Where", condition, *[0.0, 1.0][::order], safe=True)
        b.expect(mask, node.outputs[0])
        b.expect(shown, node.outputs[0])
        count = b.reduce("ReduceSum", shown, [-1], safe=True)
        gate = b.add("Where", b.add("Cast", count, to=TensorProto.BOOL), 1.0, math.inf, safe=True)
    rows = gated(b, scores, "Div", gate) if far <= -ABSORBING else scores
    return b.add("Add", rows, mask)
