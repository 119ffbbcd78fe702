"""Adding nodes to a model, in the form that its opset has for them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from narrowcast.formats.onnx.emitter.editor import Editor
from narrowcast.formats.onnx.importer.scopes import Place
from narrowcast.ir.graph import Value

type Operand = str | float | np.ndarray  # a value's name, or a constant; a float is a float32


def integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


class Builder:
    """Adds nodes in front of the node at `place`. Their names start with `stem`.

    A node that the body has been given already is not added again, so layers share what they can.
    """

    def __init__(self, editor: Editor, place: Place, stem: str) -> None:
        self.editor, self.place, self.stem = editor, place, stem
        self.opset = editor.opsets[place.body]

    def add(self, op: str, *operands: Value | Operand, **attributes: Any) -> str:
        """Add a node, and return the name of its result. An attribute of None is left out."""
        signature = op, *map(_identity, operands), repr(attributes)
        if not (name := self._added(signature)):
            inputs, name = self.names(operands), self.fresh(op)
            label = self.fresh(f"{op}_node")
            self.insert(helper.make_node(op, inputs, [name], label, **attributes), signature)
        return name

    def replace(self, op: str, *operands: Value | Operand, **attributes: Any) -> None:
        """Put a node in the place of the one at `place`. It takes over its name and its result."""
        inputs, old = self.names(operands), self.editor.node(self.place)
        self.editor.remove(self.place)
        self.insert(helper.make_node(op, inputs, old.output[:1], old.name or None, **attributes))

    def constant(self, values: float | np.ndarray) -> str:
        return self._added(_identity(values)) or self.new_constant(values)

    def new_constant(self, values: float | np.ndarray) -> str:
        array = values if isinstance(values, np.ndarray) else np.array(values, np.float32)
        name, tensor = self.fresh("constant"), numpy_helper.from_array(array)
        self.insert(helper.make_node("Constant", [], [name], value=tensor), _identity(values))
        return name

    def names(self, operands: Sequence[Value | Operand]) -> list[str]:
        named = map(name_of, operands)
        return [item if isinstance(item, str) else self.constant(item) for item in named]

    def fresh(self, suffix: str) -> str:
        return self.editor.fresh(self.place.body, f"{self.stem}/{suffix}")

    def insert(self, node: NodeProto, signature: object = None) -> None:
        self.editor.insert(self.place.body, self.place.node, [node])
        if signature is not None:
            self.editor.added[self.place.body, signature] = self.place.node, node.output[0]

    def _added(self, signature: object) -> str | None:
        """The result of such a node, if there is one early enough to be read here."""
        position, name = self.editor.added.get((self.place.body, signature), (0, None))
        return name if position <= self.place.node else None

    # Operators whose settings moved from attributes to inputs

    def axes(self, op: str, axes: Sequence[int]) -> tuple[list[Operand], dict[str, Any]]:
        """The operands or the attributes that give a reduction its axes. No axes means all."""
        if axes and self.opset >= (13 if op == "ReduceSum" else 18):
            return [integers(*axes)], {}
        return [], {"axes": list(axes) or None}

    def reduce(self, op: str, x: Any, axes: Sequence[int] = (), **attributes: Any) -> str:
        """`x` is any operand that `add` takes."""
        operands, settings = self.axes(op, axes)
        return self.add(op, x, *operands, **settings, **attributes)

    def slice(self, x: str, axis: int, start: int | str, end: int | str) -> str:
        if self.opset < 10:
            return self.add("Slice", x, axes=[axis], starts=[start], ends=[end])
        bounds = (bound if isinstance(bound, str) else integers(bound) for bound in (start, end))
        return self.add("Slice", x, *bounds, integers(axis))

    def clip(self, x: str, low: float, high: float = np.inf) -> str:
        if self.opset < 11:
            return self.add("Clip", x, min=float(low), max=float(high))
        return self.add("Clip", x, low, high)


def name_of[T](operand: Value | T) -> str | T:
    return operand.name if isinstance(operand, Value) else operand


def _identity(operand: Value | Operand) -> object:
    if isinstance(operand, np.ndarray):
        return operand.shape, operand.dtype, operand.tobytes()
    return name_of(operand)
