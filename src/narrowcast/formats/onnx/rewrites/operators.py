"""Spelled-out normalizations and GELUs become one operator, where the opset and the device have it.

One kernel keeps its squares in float32, and reads and writes each element once.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from narrowcast.formats.onnx.importer.graphs import describe
from narrowcast.formats.onnx.opset import highest
from narrowcast.formats.onnx.rewrites.draft import Draft
from narrowcast.ir.graph import Node, Value
from narrowcast.ir.traversal import downstream
from narrowcast.numeric.formats import FLOAT16
from narrowcast.planning.patterns import Norm, gelus, is_idle_cast, norms, other_operand, uncast
from narrowcast.results import Rewrite

FIRST_OPSETS = {"LayerNormalization": 17, "Gelu": 20, "RMSNormalization": 23}
EPSILON = FLOAT16.smallest_normal


class Candidate(NamedTuple):
    op: str
    operands: list[Value | np.ndarray]
    attributes: dict[str, Any]
    result: Value
    nodes: list[Node]
    wanted: bool = True


def candidates(draft: Draft) -> Iterator[Candidate]:
    """What could be fused at a recent opset."""
    found = [_norm(draft, norm) for norm in norms(draft.graph)]
    for x, result, approximate, nodes in gelus(draft.graph):
        attributes = {"approximate": "tanh"} if approximate else {}
        found.append(Candidate("Gelu", [x], attributes, result, nodes))
    for candidate in filter(None, found):
        schema, binding = ("", candidate.op, FIRST_OPSETS[candidate.op]), (("T", draft.target),)
        if draft.is_free(candidate.nodes) and draft.device.has_kernel(*schema, binding):
            yield candidate


def raise_opset(draft: Draft) -> tuple[Draft, list[str]]:
    """As far as --opset allows and a fused operator needs. The notes say what more would help."""
    found = candidates(draft)
    waiting = Counter(c.op for c in found if draft.opset(c.nodes[0]) < FIRST_OPSETS[c.op])
    needed = {FIRST_OPSETS[op] for op in waiting}
    limit = draft.figure("opset", "") if draft.replays else draft.policy.opset or 0
    allowed = {opset: draft.device for opset in needed if opset <= limit}
    model, opset, causes = highest(draft.description.model, allowed)
    notes = [f"The opset went up to {opset}, for fused operators."] if opset else []
    if later := [op for op in waiting if FIRST_OPSETS[op] > limit and not draft.replays]:
        fused = ", ".join(f"{op} ({waiting[op]})" for op in later)
        notes.append(
            f"With --opset {max(needed)}, single operators could replace patterns: {fused}."
        )
    notes += [f"The opset could not be raised to {n}: {cause}." for n, cause in causes.items()]
    if not opset:
        return draft, notes
    draft.rewrites.append(Rewrite("opset", "", opset))
    return draft.next_round(describe(model, draft.policy.targets)), notes


def fuse(draft: Draft) -> None:
    for op, operands, attributes, result, nodes, wanted in candidates(draft):
        assert result.node
        if draft.opset(nodes[0]) < FIRST_OPSETS[op]:
            if op == "RMSNormalization":
                _isolate(draft, nodes, result)
        elif draft.decide(op, result, wanted=wanted):
            draft.taken.update(nodes)
            _drop_casts(draft, nodes)
            draft.before(result.node).replace(op, *operands, **attributes)


def _isolate(draft: Draft, nodes: list[Node], result: Value) -> None:
    """This norm stays wide as a whole, so leave its wide values no readers that need none."""
    x = uncast(nodes[0].data[0])  # the first node squares it
    shapes = [port for port in result.uses if port.node and port.node.op == "Shape"]
    casts = [value for node in nodes for value in node.data if is_idle_cast(value.node)]
    if draft.decide("isolated norm", result, wanted=bool(shapes or casts)):
        _drop_casts(draft, nodes)
        for port in shapes:
            draft.redirect(port, x)


def _norm(draft: Draft, norm: Norm) -> Candidate | None:
    axes, shape = _axes_of(draft, norm), norm.x.shape
    if not axes or axes != list(range(-len(axes), 0)):
        return None
    sizes = shape[-len(axes) :] if shape else (None,) * len(axes)
    operands: list[Value | np.ndarray] = [norm.x]
    nodes, result = norm.nodes, norm.result
    for node in norm.affine(draft.constants)[: 1 + norm.centered]:
        weights = other_operand(node, result)
        if not _covers(weights, sizes):
            break
        operands.append(weights)
        nodes.append(node)
        result = node.outputs[0]
    if len(operands) == 1:
        if None in sizes:
            return None
        operands.append(np.ones([size or 0 for size in sizes], np.float32))
    op = "LayerNormalization" if norm.centered else "RMSNormalization"
    attributes = {"axis": axes[0], "epsilon": norm.epsilon}
    # Where the author casts to float32, only a run can show that there is no need.
    wanted = bool(draft.ranges) or not any(is_idle_cast(port.node) for port in norm.x.uses)
    return Candidate(op, operands, attributes, result, nodes, wanted)


def _covers(weights: Value, sizes: tuple[int | None, ...]) -> bool:
    """Whether there is one weight for each element of a row, as the kernels require."""
    shape = weights.shape
    if shape is None or len(shape) != len(sizes):
        return False
    return all(
        n and (n == size or (size is None and n > 1)) for n, size in zip(shape, sizes, strict=True)
    )


def _axes_of(draft: Draft, norm: Norm) -> list[int] | None:
    """The axes that all its means take, counted from the end where the rank is known."""
    found = set()
    for mean in norm.means:
        axes = draft.attribute(mean, "axes")
        if len(mean.inputs) > 1 and (tensor := mean.inputs[1].value.fixed):
            axes = tensor.read().ravel().tolist()
        if not (axes and draft.attribute(mean, "keepdims", 1)):
            return None
        rank = draft.rank(norm.x) or 0
        found.add(tuple(sorted(axis - rank if axis >= 0 else axis for axis in axes)))
    return list(found.pop()) if len(found) == 1 else None


def _drop_casts(draft: Draft, nodes: Iterable[Node]) -> None:
    """Bypass the idle Casts around the nodes, which would have the rules keep float32 there."""
    ends = (v for node in nodes for v in (*node.data, *node.outputs) if not v.tensor)
    for value in downstream(map(uncast, ends), is_idle_cast):
        if value.node and is_idle_cast(value.node) and draft.is_free([value.node]):
            for port in value.uses:
                if port.node and port in draft.description.read:
                    draft.redirect(port, uncast(value))


def replay_rescaling(draft: Draft) -> None:
    """The `norm` rewrite, which only a stored plan asks for: a norm's input is made safe to square.

    Runtimes trip on the result. onnxruntime 1.23 to 1.27 cannot load it, and MNN gets it wrong. So
    new plans keep the squares wide, between Casts that runtimes fuse (see `planning/fusions.py`).
    """
    for norm in norms(draft.graph) if draft.replays else ():
        affine = norm.affine(draft.constants)
        # Where inference has lost the shape, the gain tells the length of a row.
        gain = affine and other_operand(affine[0], norm.result).shape
        axes, length = _axes_of(draft, norm), norm.means[0].terms or (gain[-1] if gain else None)
        if axes and length and draft.is_free(norm.nodes) and draft.decide("norm", norm.result):
            _drop_casts(draft, norm.nodes + affine)
            _rescale(draft, norm, axes, length)


def _rescale(draft: Draft, norm: Norm, axes: list[int], length: int) -> None:
    """Each row goes to one peak, or by a fixed factor that brings epsilon into float16's range:

    c = max(max|x| / peak, sqrt(epsilon / EPSILON))      norm(x, epsilon) = norm(x / c, EPSILON)
    """
    summable = min(math.sqrt(60_000 / length), 120.0)  # so each square and their sum fit float16
    exact = math.sqrt(length * EPSILON / 2 / 2.0**-12)  # so EPSILON counts less than rounding does
    peak, floor = max(summable, exact), math.sqrt(norm.epsilon / EPSILON)
    assert norm.result.node
    b, x = draft.before(norm.result.node), norm.x
    highest, lowest = b.reduce("ReduceMax", x, axes), b.reduce("ReduceMin", x, axes)
    largest = b.add("Max", highest, b.add("Neg", lowest), floor * peak)
    row = b.add("Div", x, b.add("Mul", largest, 1 / peak))
    if norm.centered:
        row = b.add("Sub", row, b.reduce("ReduceMean", row, axes))
    mean = b.reduce("ReduceMean", b.add("Pow", row, 2.0), axes)
    b.replace("Div", row, b.add("Sqrt", b.add("Add", mean, EPSILON)))
