"""Carrying out a plan: types of tensors, attributes and declarations. Nothing is decided here."""

from onnx import AttributeProto, GraphProto, TensorProto, ValueInfoProto

from narrowcast.numeric.formats import Format
from narrowcast.onnx.description import BOUNDARY
from narrowcast.onnx.editor import Editor
from narrowcast.onnx.inference import tensor_type
from narrowcast.onnx.model import CODES
from narrowcast.onnx.naming import Names
from narrowcast.precision.graph import Value
from narrowcast.precision.plan import Plan


def apply(editor: Editor, plan: Plan, *, drop_casts: bool = True) -> None:
    _convert_attributes(editor, plan)
    names = Names(editor, plan, drop_casts)
    description = editor.description
    formats: list[dict[str, Format | None]] = [{} for _ in editor.bodies]
    stored: list[dict[str, Value]] = [{} for _ in editor.bodies]
    for value, place in description.made.items():
        names.produce(value)
        if plan.converts(value.unit):
            formats[place.body][value.name] = plan.produced(value)
            if value.tensor and place.node == BOUNDARY:
                stored[place.body][value.name] = value
    for port, place in description.read.items():
        row = plan.consumed(port)
        if (name := names.read_at(port)) != port.value.name:
            editor.redirect(place, name)
        body = editor.bodies[place.body]
        if place.node == BOUNDARY and isinstance(body, GraphProto):
            _declare(body.output[place.slot], row)
    for index, body in enumerate(editor.bodies):
        names.settle_declarations(index)
        for declared in (*body.value_info, *(body.input if isinstance(body, GraphProto) else ())):
            _declare(declared, formats[index].get(declared.name))
        if isinstance(body, GraphProto):
            for tensor in (*body.initializer, *(s.values for s in body.sparse_initializer)):
                if found := stored[index].get(tensor.name):
                    _convert(editor, plan, found, tensor)


def _declare(declared: ValueInfoProto, row: Format | None) -> None:
    if row and (tensor := tensor_type(declared.type)):
        tensor.elem_type = CODES[row]


def _convert(editor: Editor, plan: Plan, value: Value, proto: TensorProto) -> None:
    assert value.tensor and value.unit
    editor.model.convert(proto, value.tensor, value.unit.target, plan.mode(value))


def _convert_attributes(editor: Editor, plan: Plan) -> None:
    for value, (place, template) in editor.description.typed.items():
        if not (value.unit and plan.converts(value.unit)):
            continue
        attributes = editor.node(place).attribute
        is_constant = editor.node(place).op_type == "Constant"
        old = [a for a in attributes if is_constant or a.name == template.name]
        attribute = old[0] if old else attributes.add()
        attribute.CopyFrom(template)
        if value.tensor:
            sparse = attribute.type == AttributeProto.SPARSE_TENSOR
            _convert(editor, plan, value, attribute.sparse_tensor.values if sparse else attribute.t)
        elif tensor := tensor_type(attribute.tp):
            tensor.elem_type = CODES[value.unit.target]
        else:
            attribute.i = CODES[value.unit.target]
