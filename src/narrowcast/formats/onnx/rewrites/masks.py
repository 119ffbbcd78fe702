"""Attention scores and their Softmax stay in 16 bits, whatever mask is added to them.

Each of these gives the original's result, on fully masked rows too.

- A mask that is provably zero is dropped.
- A mask in a spelling that runtimes fuse only gets a smaller constant: see `clamping`.
- Another mask that is zero, or else so far below that float32 absorbs the scores, becomes
  `Where(masked, FILL, scores)`.
- Any other mask is computed in float32, shifted by its row maximum, which Softmax ignores, and
  clamped to FILL. Where that maximum would absorb the scores, a gate sets them to zero.
"""

import math
from contextlib import suppress

from onnx import TensorProto

from narrowcast.formats.onnx.emitter.builder import integers
from narrowcast.formats.onnx.rewrites import clamping
from narrowcast.formats.onnx.rewrites.draft import Draft, Insertion
from narrowcast.formats.onnx.rewrites.logits import (
    ABSORBING,
    FILL,
    Parts,
    Splitter,
    UnsuitableError,
    gated,
    total,
)
from narrowcast.ir.graph import Node, Operation, Port, Role, Use, Value
from narrowcast.ir.traversal import CARRIERS, consumers, downstream, is_float
from narrowcast.numeric.formats import FLOAT32
from narrowcast.planning.bounds import ZERO, Numbers, finite_peak, points
from narrowcast.planning.patterns import is_idle_cast

OLDEST_OPSET = 9  # has Where
LAST_AXIS_BY_DEFAULT = 13  # the opset from which that holds for Softmax
# The inputs that an attention operator may have, for its mask to be all that it adds.
ATTENTION_INPUTS = {
    ("", "Attention"): {0, 1, 2, 3, 4, 5},
    ("com.microsoft", "MultiHeadAttention"): {0, 1, 2, 5, 6, 7},
}
OWN_MASKING = ("is_causal", "unidirectional", "softcap")


def bring_into_range(draft: Draft) -> None:
    splitter = Splitter(draft)
    for node in draft.graph.nodes:
        if node.op == "Softmax" and node.data and _weighs_values(node):
            with suppress(UnsuitableError):
                _softmax(draft, splitter, node)
        for port in node.inputs if node.role is Role.PRODUCT else ():
            if port.use is Use.MASK and is_float(port.value) and splitter.is_masked(port.value):
                _attention(draft, node, port, splitter.bounds.of(port.value))


def _weighs_values(softmax: Node) -> bool:
    """Whether this is attention. A classifier's Softmax is small, and may as well stay wide."""
    weights = downstream(softmax.outputs, {*CARRIERS, Role.MULTIPLY, Operation.IDENTITY})
    return any(node.role is Role.PRODUCT for node in consumers(weights))


def _softmax(draft: Draft, splitter: Splitter, softmax: Node) -> None:
    logits, views = softmax.data[0], []
    while (maker := logits.node) and (maker.op in ("Reshape", "Flatten") or is_idle_cast(maker)):
        views.append(maker)
        logits = maker.data[0]
    if not (maker and logits in splitter.scores and splitter.is_masked(logits)):
        return
    path = [softmax, *views]
    shapes = [port for port in logits.uses if port.node and port.node.role is Role.SHAPE]
    exclusive = len(logits.uses) == len(shapes) + 1 and all(
        len(v.outputs[0].uses) == 1 for v in views
    )
    if not (exclusive and draft.is_free([*path, maker]) and draft.opset(maker) >= OLDEST_OPSET):
        return

    b, has_rows = draft.before(maker), _has_rows(draft, softmax, logits)
    simple = clamping.match(splitter, maker) if has_rows else None
    room = simple is not None and _leaves_room(draft, [simple.scores])
    if simple and draft.decide("clamped mask", softmax.outputs[0], wanted=room):
        name: Value | str = clamping.clamped(b, simple)
    else:
        parts = splitter.through(b, maker, last=True)
        scores = [value for value in parts.scores if isinstance(value, Value)]
        parts.biases = [
            v for v in parts.biases if splitter.bounds.of(v) != ZERO or _widens(v, scores)
        ]
        kind = _kind(parts, scores, has_rows)
        if not draft.decide(kind, softmax.outputs[0], wanted=_leaves_room(draft, scores)):
            return
        name = JOINS[kind](b, parts)
    for port in shapes:
        draft.redirect(port, name)
    for view in reversed(views):
        if not is_idle_cast(view):
            settings = {a.name: draft.attribute(view, a.name) for a in draft.proto(view).attribute}
            shape = (port.value for port in view.inputs[1:])
            name = draft.before(view).add(view.op, name, *shape, **settings)
    draft.redirect(softmax.inputs[0], name)


def _kind(parts: Parts, scores: list[Value], has_rows: bool) -> str:
    if parts.numbers == ZERO and isinstance(parts.mask, Value) and not _widens(parts.mask, scores):
        return "empty mask"
    levels = points(parts.numbers)
    far = (levels or set()) - {0, -math.inf}
    absorbs = levels and len(far) <= 1 and all(level <= -ABSORBING for level in far)
    # A Where after the sum with a bias is one more pass, unless it replaces the layer's own.
    if (parts.choice or absorbs) and not (parts.shared and parts.biases and has_rows):
        return "selected mask"
    if not has_rows or (isinstance(parts.mask, Value) and parts.mask.shape == ()):
        raise UnsuitableError
    return "shifted mask"


def _widens(term: Value, scores: list[Value]) -> bool:
    """Whether adding the term may give the scores another shape."""
    if term.shape in ((), (1,)):
        return False
    shape = scores[0].shape if scores else None
    if term.shape is None or shape is None or len(term.shape) > len(shape):
        return True
    return any(a not in (1, b) for a, b in zip(term.shape[::-1], shape[::-1], strict=False))


def _has_rows(draft: Draft, softmax: Node, logits: Value) -> bool:
    """Whether the Softmax is known to run along the last axis of the logits."""
    source = softmax.data[0]
    default = -1 if draft.opset(softmax) >= LAST_AXIS_BY_DEFAULT else 1
    axis = draft.attribute(softmax, "axis", default)
    if axis not in (-1, (draft.rank(source) or 0) - 1):
        return False
    while (node := source.node) and source is not logits:
        # ONNX's version converter puts a Flatten in front of an old Softmax.
        last = (-1, (draft.rank(node.data[0]) or 0) - 1)
        flattens = node.op == "Flatten" and draft.attribute(node, "axis", 1) in last
        if not (flattens or is_idle_cast(node)):
            break
        source = node.data[0]
    length = source.shape[-1] if source.shape else None
    return source is logits or bool(length and logits.shape and logits.shape[-1] == length)


def _leaves_room(draft: Draft, scores: list[Value]) -> bool:
    seen = (draft.ranges[value.key] for value in scores if value.key in draft.ranges)
    return sum(found.peak * found.headroom for found in seen) < -FILL / 2


def _unmasked(b: Insertion, parts: Parts) -> Value | str:
    return total(b, [*parts.scores, *parts.biases])


def _selected(b: Insertion, parts: Parts) -> str:
    assert parts.mask
    levels = (points(parts.numbers) or set()) - {0}
    level = max(levels, default=FILL)
    fill = b.constant(max(level, FILL) if level > -math.inf else level)
    if len(levels) > 1:  # where two masks overlap, their sum may be minus infinity
        fill = b.add("Mul", parts.mask, FILL / level, safe=True)
    condition, masks = parts.choice or (b.add("Less", parts.mask, -1.0), True)
    kept = _unmasked(b, parts)
    arms = (fill, kept) if masks else (kept, fill)
    return b.add("Where", condition, *arms)


def _shifted(b: Insertion, parts: Parts) -> str:
    assert parts.mask
    mask, gate = _shift(b, parts.mask, parts.numbers)
    for bias in parts.biases:
        mask = b.add("Add", b.add("Mul", bias, gate) if gate else bias, mask, safe=True)
    scores = [gated(b, term, "Mul", gate) if gate else term for term in parts.scores]
    return b.add("Add", total(b, scores), mask)


JOINS = {"empty mask": _unmasked, "selected mask": _selected, "shifted mask": _shifted}


def _shift(b: Insertion, mask: Value | str, numbers: Numbers) -> tuple[str, str | None]:
    """The shifted mask, and a gate that is 0 for rows whose scores it absorbs, if it can."""
    top = b.reduce("ReduceMax", mask, [-1])
    below = b.add("Sub", mask, top)
    # A row of minus infinity is NaN here, as in the original. Max and Clip may not pass that on.
    shifted = b.add("Where", b.add("Less", below, FILL), FILL, below, safe=True)
    if finite_peak(numbers) < ABSORBING:
        return shifted, None
    near = b.add("Less", b.add("Abs", top), ABSORBING)
    return shifted, b.add("Cast", near, to=TensorProto.FLOAT)


def _attention(draft: Draft, node: Node, mask: Port, numbers: Numbers) -> None:
    """The mask of a fused attention operator."""
    proto, query = draft.proto(node), node.inputs[0]
    given = {slot for slot, name in enumerate(proto.input) if name}
    heads = draft.attribute(node, "q_num_heads") or draft.attribute(node, "num_heads")
    rank = draft.rank(query.value) or (3 if proto.domain and 1 in given else 0)
    if (
        not given <= ATTENTION_INPUTS.get((proto.domain, node.op), set())
        or any(draft.attribute(node, name) for name in OWN_MASKING)
        or any(proto.output[3:])  # the scores themselves
        or not (rank == 4 or (rank == 3 and heads))
        or not (draft.opset(node) >= OLDEST_OPSET and draft.is_free([node]))
        or not draft.decide("shifted mask", node.outputs[0])
    ):
        return
    b = draft.before(node)
    shifted, gate = _shift(b, mask.value, numbers)
    if not proto.domain:  # onnxruntime gives zeros for rows at or below the lowest float32
        empty = b.add("LessOrEqual", b.reduce("ReduceMax", mask.value, [-1]), -FLOAT32.max)
        shifted = b.add("Where", empty, -math.inf, shifted, safe=True)
    draft.redirect(mask, shifted)
    if gate and rank == 4:
        draft.redirect(query, b.add("Mul", query.value, gate))
    elif gate:  # the query has its heads after its tokens, and the gate before them
        gate = b.add("Transpose", b.add("Expand", gate, integers(1, 1, 1, 1)), perm=[0, 2, 1, 3])
        by_head = b.add("Reshape", query.value, integers(0, 0, heads, -1))
        by_head = b.add("Mul", by_head, gate)
        draft.redirect(query, b.add("Reshape", by_head, integers(0, 0, -1)))
