"""Carrying out a plan. Nothing is decided here.

1. Every stored tensor, type attribute and declaration gets its planned format.
2. A value gets one Cast for each other format in which it is read.
3. A Cast of the model's own that no longer changes anything is dropped.
4. The model's inputs and outputs keep their names.
"""

from onnx import AttributeProto, GraphProto, TensorProto, ValueInfoProto

from narrowcast.numeric.formats import Format
from narrowcast.onnx.description import BOUNDARY
from narrowcast.onnx.editor import Editor
from narrowcast.onnx.inference import tensor_type
from narrowcast.onnx.model import CODES, cast_node
from narrowcast.precision.graph import Value
from narrowcast.precision.plan import Plan


def apply(editor: Editor, plan: Plan, *, drop_casts: bool = True) -> None:
    _convert_attributes(editor, plan)
    names = _Names(editor, plan, drop_casts)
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
        if (name := names.of(port.value, row)) != port.value.name:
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


class _Names:
    """The name of each value in each format that it is needed in."""

    def __init__(self, editor: Editor, plan: Plan, drop_casts: bool) -> None:
        self.editor, self.plan, self.drop_casts = editor, plan, drop_casts
        self.description = editor.description
        self.versions: dict[tuple[Value, Format | None], str] = {}
        self.same_as: dict[Value, Value] = {}
        self.outputs = {port.value: plan.consumed(port) for port in plan.graph.outputs}
        self.gone: dict[int, set[str]] = {}

    def produce(self, value: Value) -> None:
        place, row = self.description.made[value], self.plan.produced(value)
        self.versions[value, row] = value.name
        if self.outputs.get(value, row) is not row:  # the name belongs to the Cast's result
            self.versions[value, row] = name = self._fresh(value, row)
            self.editor.rename_output(place, name)
            self._cast(value, self.outputs[value], value.name)
        elif self.drop_casts and (source := self._needless_cast_of(value)):
            self.same_as[value] = self.same_as.get(source, source)
            self.editor.remove(place)
        else:
            return
        self.gone.setdefault(place.body, set()).add(value.name)

    def of(self, value: Value, row: Format | None) -> str:
        value = self.same_as.get(value, value)
        if (value, row) not in self.versions:
            self._cast(value, row, self._fresh(value, row))
        return self.versions[value, row]

    def settle_declarations(self, index: int) -> None:
        """Forget what was declared about names that went away or now belong to an output."""
        declared = self.editor.bodies[index].value_info
        for position in reversed(range(len(declared) if index in self.gone else 0)):
            if declared[position].name in self.gone[index]:
                del declared[position]

    def _fresh(self, value: Value, row: Format | None) -> str:
        assert row
        return self.editor.fresh(
            self.description.made[value].body, f"{value.name}_{row.short_name}"
        )

    def _cast(self, value: Value, row: Format | None, name: str) -> None:
        assert row
        source = self.versions[value, self.plan.produced(value)]
        label = self.editor.fresh(self.description.made[value].body, f"{name}_cast")
        self.editor.insert_after(value, [cast_node(source, name, row, label)])
        self.versions[value, row] = name

    def _needless_cast_of(self, value: Value) -> Value | None:
        node, plan = value.node, self.plan
        if (
            node is None
            or node.op != "Cast"
            or value not in self.description.typed
            or not node.data
        ):
            return None
        source, read = node.data[0], self.description.read
        changed = plan.converts(source.unit) or plan.converts(value.unit)
        leaves = any(port in read and read[port].node == BOUNDARY for port in value.uses)
        same = value.format and plan.produced(source) is plan.produced(value)
        return source if changed and same and not leaves else None
