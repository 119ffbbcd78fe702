"""How many terms a node adds for each result, from its shapes and attributes."""

import math
from collections.abc import Iterable, Mapping

from onnx import AttributeProto

from narrowcast.ir.graph import Node, Operation, Role, Value

type Attributes = Mapping[str, AttributeProto]


def terms(node: Node, attributes: Attributes, version: int) -> int | None:
    """See `Node.terms`. `version` is that of the operator's schema."""
    if node.role is Role.PRODUCT:
        return _product(node, attributes) if len(node.data) > 1 else None
    if node.role not in (Role.SUM, Role.MEAN, Role.SOFTMAX, Role.LOOKUP) or not node.data:
        return None
    x, axis = node.data[0], attributes.get("axis")
    every = range(len(x.shape or ()))
    if node.role is Role.LOOKUP:
        return _size(x, [axis.i if axis else 0])
    if node.role is Role.SOFTMAX and version < 13:  # it flattens the axes from this one on
        return _size(x, every[axis.i if axis else 1 :])
    if node.role is Role.SOFTMAX:
        return _size(x, [axis.i if axis else -1])
    if node.op == "GlobalAveragePool":
        return _size(x, every[2:])
    if "axes" in attributes:
        return _size(x, attributes["axes"].ints or every)
    stored = node.inputs[1].value.fixed if len(node.inputs) > 1 else None
    axes = stored.read().ravel().tolist() if stored and stored.format else []
    return _size(x, map(int, axes or every))  # all, where the axes are computed


def _product(node: Node, attributes: Attributes) -> int | None:
    def setting(name: str, default: int = 0) -> int:
        return attributes[name].i if name in attributes else default

    a, b = node.data[:2]
    axes = range(len(b.shape or ()))
    if node.operation is Operation.CONVOLUTION:
        return _size(b, axes[1:])
    if node.operation is Operation.TRANSPOSED_CONVOLUTION and (size := _size(b, [0, *axes[2:]])):
        strides = attributes["strides"].ints if "strides" in attributes else []
        return max(size // max(math.prod(strides) * setting("group", 1), 1), 1)
    if node.operation is Operation.MATMUL and "equation" not in attributes:
        first = _size(a, [-2 if setting("transA") else -1])
        return first or _size(b, [-1 if setting("transB") else -2])
    return setting("K") or None  # products with quantized weights state it


def _size(value: Value, axes: Iterable[int]) -> int | None:
    shape = value.shape
    if shape is None:
        return None
    sizes = [shape[axis] if -len(shape) <= axis < len(shape) else None for axis in axes]
    return None if None in sizes else math.prod(size or 0 for size in sizes)
