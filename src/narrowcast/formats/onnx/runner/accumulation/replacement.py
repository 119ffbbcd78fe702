"""Building the nodes that replace one node, at any opset."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from narrowcast.numeric.formats import FLOAT16

type Shape = tuple[int | None, ...]
type Operand = str | float | np.ndarray  # a value's name, or a constant
type Constants = dict[tuple[object, ...], str]  # their names, by their type, shape and bytes
# At this many times a number, float32 has the spacing that float16 has at the number itself.
SPACING_RATIO = 2.0**13
END = (1 << 63) - 1


class Replacement:
    def __init__(
        self,
        node: NodeProto,
        shapes: Sequence[Shape | None],
        opset: int,
        fresh: Callable[[], str],
        constants: Constants,
    ) -> None:
        self.node, self.opset, self._constants = node, opset, constants
        self.attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        self._shapes, self._fresh = shapes, fresh
        self._nodes: list[NodeProto] = []
        self._names: dict[tuple[object, ...], str] = {}

    def input(self, slot: int) -> str:
        return self.node.input[slot] if slot < len(self.node.input) else ""

    def shape(self, slot: int) -> Shape | None:
        return self._shapes[slot] if slot < len(self._shapes) else None

    def length(self, slot: int, axis: int) -> int | None:
        shape = self.shape(slot)
        return shape[axis] if shape and -len(shape) <= axis < len(shape) else None

    def finish(self, result: str) -> list[NodeProto]:
        """`result` must come from the last node."""
        assert self._nodes[-1].output[0] == result
        self._nodes[-1].output[0] = self.node.output[0]
        return self._nodes

    def __call__(self, op: str, *operands: Operand, **attributes: Any) -> str:
        """Add a node, unless there is one like it, and return the name of its result."""
        inputs = [self._named(operand) for operand in operands]
        if (key := (op, *inputs, repr(attributes))) not in self._names:
            self._names[key] = self._fresh()
            self._nodes.append(helper.make_node(op, inputs, [self._names[key]], **attributes))
        return self._names[key]

    def again(self, *inputs: str) -> str:
        """The node itself on other inputs. Any further outputs keep their names."""
        self._nodes.append(copy := NodeProto())
        copy.CopyFrom(self.node)
        copy.name, copy.input[:], copy.output[0] = "", inputs, self._fresh()
        return copy.output[0]

    def _named(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        array = operand if isinstance(operand, np.ndarray) else np.array(operand, np.float32)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            name = self._constants[key] = self._fresh()
            value = numpy_helper.from_array(array)
            self._nodes.append(helper.make_node("Constant", [], [name], value=value))
        return self._constants[key]

    # Operators whose settings moved from attributes to inputs

    def reduce(self, op: str, x: str, axes: Sequence[int] = (), keepdims: int = 1) -> str:
        if axes and self.opset >= (13 if op == "ReduceSum" else 18):
            return self(op, x, integers(*axes), keepdims=keepdims)
        return self(op, x, axes=list(axes) or None, keepdims=keepdims)

    def slice(self, x: str, axis: int, start: int | str, end: int | str) -> str:
        if self.opset < 10:
            return self("Slice", x, axes=[axis], starts=[start], ends=[end])
        bounds = (bound if isinstance(bound, str) else integers(bound) for bound in (start, end))
        return self("Slice", x, *bounds, integers(axis))

    def clip(self, x: str, low: float, high: float = np.inf) -> str:
        if self.opset < 11:
            return self("Clip", x, min=float(low), max=float(high))
        return self("Clip", x, low, high)

    # Sizes, at run time

    def dimension(self, x: str, axis: int) -> str:
        """A list of one integer."""
        return self.slice(self("Shape", x), 0, axis, axis + 1 or END)

    def terms(self, x: str, axis: int) -> str:
        """The length of an axis, as a float."""
        return self.reduce("ReduceMax", self.real(self.dimension(x, axis)), keepdims=0)

    def real(self, x: str) -> str:
        return self("Cast", x, to=TensorProto.FLOAT)

    def ratio_of_sizes(self, x: str, reduced: str) -> str:
        whole, part = (self.real(self("Size", value)) for value in (x, reduced))
        return self("Div", whole, self.clip(part, 1))

    # float16's effects

    def rounded(self, x: str) -> str:
        return self.real(self("Cast", x, to=TensorProto.FLOAT16))

    def rounding_error(self, x: str) -> str:
        return self("Sub", self.rounded(x), x)

    def with_error(self, x: str, times: Operand) -> str:
        """`x` with so many times its rounding error."""
        return self("Add", x, self("Mul", self.rounding_error(x), times))

    def as_added_to(self, terms: str, sums: Operand, scale: Operand = 1.0) -> str:
        """What is left of each term once it is added to a float16 sum of `sums * scale`."""
        large = self("Mul", sums, self.times(scale, SPACING_RATIO))
        return self("Sub", self("Add", terms, large), large)

    def times(self, x: Operand, y: Operand) -> Operand:
        return self("Mul", x, y) if isinstance(x, str) or isinstance(y, str) else x * y

    def root(self, x: Operand) -> Operand:
        return self("Sqrt", x) if isinstance(x, str) else x**0.5

    def unless_overflow(self, x: str, sums: str) -> str:
        """`x`, but not finite where `sums`, which are not negative, overflow."""
        return self("Mul", x, self.clip(self("Div", self.rounded(sums), FLOAT16.max), 1))


def integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)
