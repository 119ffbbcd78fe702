"""Carrying out a plan: the types of tensors, attributes and declarations, and the Casts between.

1. A value gets one Cast for each other type in which it is read.
2. A Cast of the model's own that changes nothing, before or after the plan, is dropped.
3. The model's inputs and outputs keep their names.
"""

from collections import defaultdict
from typing import NamedTuple

from onnx import AttributeProto, GraphProto, TensorProto, ValueInfoProto, helper, numpy_helper

from narrowcast.formats.onnx.emitter.editor import Editor
from narrowcast.formats.onnx.files.model import (
    CODES,
    INLINE_BYTES,
    OnnxModel,
    cast_node,
    drop,
    stored_tensors,
)
from narrowcast.formats.onnx.importer.inference import tensor_type
from narrowcast.formats.onnx.importer.operators import INDIFFERENT
from narrowcast.formats.onnx.importer.scopes import BOUNDARY, Description, Place
from narrowcast.ir.graph import Node, Port, Value
from narrowcast.numeric.formats import INT64, Format
from narrowcast.planning.plan import Plan

INTEGER_CONSTANTS = 9  # the first opset whose Constant may hold them


class Type(NamedTuple):
    """The two differ only in an emulation, where float32 tensors carry 16-bit values."""

    format: Format | None  # that the values are rounded to
    carrier: Format | None  # that the tensor is declared as


def emit(description: Description, plan: Plan) -> OnnxModel:
    return Emitter(description, plan).apply().finish()


class Emitter:
    def __init__(self, description: Description, plan: Plan) -> None:
        self.description, self.plan, self.editor = description, plan, Editor(description)
        self._types = {v: self.type_at(v.node, plan.produced(v)) for v in description.made}
        self._names: dict[tuple[Value, Type], str] = {}
        self._outputs = {port.value: self.consumed(port) for port in plan.graph.outputs}
        self._same_as: dict[Value, Value] = {}  # for the results of dropped Casts
        self._renamed_outputs: dict[Value, Value] = {}  # what takes over the name of such a result
        self._gone: dict[int, set[str]] = defaultdict(set)  # names, by body
        for value in description.typed:
            self._drop_if_needless(value)

    def type_at(self, node: Node | None, format: Format | None) -> Type:
        """The type of a value that a node, or else the interface, makes or reads in `format`."""
        return Type(format, format)

    def produced(self, value: Value) -> Type:
        return self._types.get(value) or self.type_at(value.node, self.plan.produced(value))

    def consumed(self, port: Port) -> Type:
        return self.type_at(port.node, self.plan.consumed(port))

    def name_of(self, value: Value) -> str:
        """Of the value as it is produced. Valid after `apply`."""
        value = self._same_as.get(value, value)
        return self._names[value, self.produced(value)]

    def apply(self) -> Editor:
        editor, description = self.editor, self.description
        self._retype_attributes()
        changed: list[dict[str, Value]] = [{} for _ in editor.bodies]
        for value, place in description.made.items():
            self._produce(value, place)
            if self._changes(value):
                changed[place.body][value.name] = value
        for port, place in description.read.items():
            if (name := self._read_at(port)) != port.value.name:
                editor.redirect(place, name)
            if place.node == BOUNDARY and isinstance(body := editor.bodies[place.body], GraphProto):
                _declare(body.output[place.slot], self.consumed(port).carrier)
        for index, values in enumerate(changed):
            self._retype_body(index, values)
        return editor

    def define(self, value: Value, place: Place, name: str) -> None:
        """Make the value's producer give it under `name`."""
        if name != value.name:
            self.editor.rename_output(place, name)

    def store(self, value: Value, proto: TensorProto) -> None:
        """Put a stored tensor into `proto`, in its new type."""
        format = self.produced(value).format
        assert value.tensor and format
        self.editor.model.convert(proto, value.tensor, format, self.plan.mode(value))

    def _changes(self, value: Value) -> bool:
        return self.produced(value) != (value.format, value.format)

    def _retype_attributes(self) -> None:
        for value, (place, template) in self.description.typed.items():
            if not (self._changes(value) and (carrier := self.produced(value).carrier)):
                continue
            node = self.editor.node(place)
            old = [
                a for a in node.attribute if node.op_type == "Constant" or a.name == template.name
            ]
            attribute = old[0] if old else node.attribute.add()
            attribute.CopyFrom(template)
            if value.tensor:
                sparse = attribute.type == AttributeProto.SPARSE_TENSOR
                self.store(value, attribute.sparse_tensor.values if sparse else attribute.t)
            elif tensor := tensor_type(attribute.tp):
                tensor.elem_type = CODES[carrier]
            else:
                attribute.i = CODES[carrier]

    def _retype_body(self, index: int, changed: dict[str, Value]) -> None:
        body, gone = self.editor.bodies[index], self._gone.get(index, ())
        drop(body.value_info, lambda declared: declared.name in gone)
        for declared in (*body.value_info, *(body.input if isinstance(body, GraphProto) else ())):
            if value := changed.get(declared.name):
                _declare(declared, self.produced(value).carrier)
        for tensor in stored_tensors(body):
            if value := changed.get(tensor.name):
                self.store(value, tensor)

    def _produce(self, value: Value, place: Place) -> None:
        made, name = self.produced(value), value.name
        if value in self._same_as:
            self.editor.remove(place)
            self._gone[place.body].add(name)
            return
        if value in self._renamed_outputs:
            name = self._renamed_outputs[value].name
        elif self._outputs.get(value, made) != made:  # the name belongs to a Cast's result
            name = self._fresh(value, made)
        self._names[value, made] = name
        self.define(value, place, name)
        if name != value.name:
            self._gone[place.body].add(value.name)
            if value in self._outputs:
                self._cast(value, self._outputs[value], value.name)

    def _read_at(self, port: Port) -> str:
        value = self._same_as.get(port.value, port.value)
        indifferent = port.variable is None and port.node and port.node.op in INDIFFERENT
        wanted = self.produced(value) if indifferent else self.consumed(port)
        if (value, wanted) not in self._names:
            name = self._names[value, wanted] = self._fresh(value, wanted)
            if value.tensor and wanted.format is INT64 and self._is_inferred(port, value):
                copy = numpy_helper.from_array(value.tensor.read())
                self.editor.insert_after(
                    value, [helper.make_node("Constant", [], [name], value=copy)]
                )
            else:
                self._cast(value, wanted, name)
        return self._names[value, wanted]

    def _is_inferred(self, port: Port, value: Value) -> bool:
        """Whether shape inference reads this constant. It cannot see through a Cast."""
        tensor, fixed = value.fixed, port.variable and port.variable.only_type
        if not (tensor and fixed and value.format is INT64 and tensor.shape == value.shape):
            return False
        return tensor.nbytes < INLINE_BYTES and self.editor.opsets[0] >= INTEGER_CONSTANTS

    def _fresh(self, value: Value, wanted: Type) -> str:
        assert wanted.format
        body = self.description.made[value].body
        return self.editor.fresh(body, f"{value.name}_{wanted.format.short_name}")

    def _cast(self, value: Value, wanted: Type, name: str) -> None:
        made, body = self.produced(value), self.description.made[value].body
        source, nodes = self._names[value, made], []
        assert wanted.format and wanted.carrier
        if wanted.format not in (wanted.carrier, made.format):
            nodes.append(cast_node(source, source := self.editor.fresh(body, name), wanted.format))
        if nodes or wanted.carrier is not made.carrier:
            label = self.editor.fresh(body, f"{name}_cast")
            nodes.append(cast_node(source, name, wanted.carrier, label))
        self.editor.insert_after(value, nodes or [helper.make_node("Identity", [source], [name])])
        self._names[value, wanted] = name

    def _drop_if_needless(self, value: Value) -> None:
        node, plan = value.node, self.plan
        if node is None or node.op != "Cast" or not node.data or value.format is None:
            return
        source = self._same_as.get(node.data[0], node.data[0])
        same_now = plan.produced(source) is plan.produced(value)
        changed = plan.converts(node.data[0].variable) or plan.converts(value.variable)
        if not changed or not (same_now or source.format is value.format):
            return
        if self._leaves(value):
            made = self.description.made[source]
            renamable = source.node and made.body == 0 and made.node != BOUNDARY
            free = renamable and not self._leaves(source) and source not in self._renamed_outputs
            if not (free and self._outputs.get(value) == self.produced(source)):
                return
            self._renamed_outputs[source] = value
        self._same_as[value] = source

    def _leaves(self, value: Value) -> bool:
        """Whether the value is a result of a graph or function."""
        read = self.description.read
        return any(port in read and read[port].node == BOUNDARY for port in value.uses)


def _declare(declared: ValueInfoProto, format: Format | None) -> None:
    if format and (tensor := tensor_type(declared.type)):
        tensor.elem_type = CODES[format]
