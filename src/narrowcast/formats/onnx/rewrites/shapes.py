"""Keeping Casts from adding arithmetic on shapes, which WebGPU leaves to the CPU.

onnxruntime's optimizer treats two patterns differently once a Cast stands in them:

1. It no longer sees that a Reshape only repeats sizes of its own input, and so computes them.
2. It moves a Transpose whose shape is read, and adds a Gather to reorder that shape.
"""

from narrowcast.formats.onnx.emitter.builder import integers
from narrowcast.formats.onnx.rewrites.draft import Draft
from narrowcast.ir.graph import Node, Value
from narrowcast.ir.traversal import consumers

FIXED_SHAPE, EARLIER_SIZE = "fixed shape", "size before transpose"


def simplify(draft: Draft) -> None:
    for node in draft.graph.nodes if draft.device.shapes_on_cpu or draft.replays else ():
        if node.op == "Reshape":
            _fix_shape(draft, node)
        elif node.op == "Gather":
            _read_earlier(draft, node)


def _fix_shape(draft: Draft, reshape: Node) -> None:
    """In a Reshape, 0 stands for the input's own size at that axis."""
    concat = reshape.inputs[-1].value.node
    if not (concat and concat.op == "Concat" and draft.is_free([reshape])):
        return
    sizes: list[int] = []
    for part in concat.data:
        unsqueezed = part.node.data[0] if part.node and part.node.op == "Unsqueeze" else part
        if stored := _stored_integers(unsqueezed):
            sizes += stored
        elif _size(draft, unsqueezed.node) == (reshape.data[0], len(sizes)):
            sizes.append(0)
        else:
            return
    if not draft.attribute(reshape, "allowzero") and draft.decide(FIXED_SHAPE, reshape.outputs[0]):
        draft.before(reshape).replace("Reshape", reshape.data[0], integers(*sizes))


def _read_earlier(draft: Draft, gather: Node) -> None:
    size = _size(draft, gather)
    if not (size and (transpose := size[0].node) and (order := transpose.permutation)):
        return
    value, axis = size
    reshaped = any(node.op == "Reshape" for node in consumers([value]))
    if reshaped or not (-len(order) <= axis < len(order) and draft.is_free([transpose])):
        return  # the optimizer moves no Transpose past a Reshape
    if draft.decide(EARLIER_SIZE, gather.outputs[0]):
        new, index = draft.before(gather), gather.inputs[1].value
        earlier = integers(order[axis]).reshape([1] * len(index.shape or ()))
        new.replace("Gather", new.add("Shape", transpose.data[0]), earlier)


def _size(draft: Draft, gather: Node | None) -> tuple[Value, int] | None:
    """The value and the axis whose size the node reads, if it picks one entry of a whole shape."""
    if not (gather and gather.op == "Gather" and gather.inputs[1:] and draft.is_operator(gather)):
        return None
    shape, axes = gather.inputs[0].value.node, _stored_integers(gather.inputs[1].value)
    if not (shape and shape.op == "Shape" and len(axes) == 1 and draft.is_operator(shape)):
        return None
    return None if draft.proto(shape).attribute else (shape.inputs[0].value, axes[0])


def _stored_integers(value: Value) -> list[int]:
    stored = value.fixed and value.format and not value.format.is_float and value.size <= 64
    return value.tensor.read().ravel().tolist() if value.tensor and stored else []
