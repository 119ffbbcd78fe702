"""Describing one plain node: its type variables, from its schema, become units."""

import math
from dataclasses import dataclass, field
from itertools import product

import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto, helper, numpy_helper

from narrowcast.numeric.formats import FLOAT32, INT64, Format
from narrowcast.onnx import operators
from narrowcast.onnx.description import Place, Scope
from narrowcast.onnx.inference import Kind, kind_of
from narrowcast.onnx.model import FORMATS, TYPE_NAMES, domain_of
from narrowcast.onnx.schemas import Formal, Signature, keeps_running
from narrowcast.precision.graph import Node, Role, Unit, Use, Value
from narrowcast.storage.tensor import Tensor

PLAIN_CONSTANTS = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}
TYPE_CODES = {f"tensor({name})": code for code, name in TYPE_NAMES.items()}
UNKNOWN_OPERATOR = "nothing is known of the operator"


def describe_constant(scope: Scope, proto: NodeProto) -> bool:
    """A Constant is a stored tensor. False for one that holds none, such as a string."""
    for name, attribute in scope.attributes(proto).items():
        if name in PLAIN_CONSTANTS and attribute.type:
            array = np.array(helper.get_attribute_value(attribute), PLAIN_CONSTANTS[name])
            attribute = helper.make_attribute("value", numpy_helper.from_array(array))
        if attribute.HasField("t"):
            tensor, shape = attribute.t, attribute.t.dims
        elif attribute.HasField("sparse_tensor"):
            tensor, shape = attribute.sparse_tensor.values, attribute.sparse_tensor.dims
        else:
            continue
        value = scope.store(proto.output[0], tensor, tuple(shape))
        value.holder = proto.name or value.name, "Constant"
        scope.description.typed[value] = scope.description.made[value], attribute
        return True
    return False


def describe_opaque(scope: Scope, proto: NodeProto, node: Node, reason: str) -> None:
    """A node that keeps all its types."""
    for slot, name in enumerate(proto.input):
        if value := scope.lookup(name):
            scope.connect(node.read(value, scope.fixed(node, f"input {slot}", value, reason)), slot)
    for slot, name in enumerate(proto.output):
        if name:
            value = scope.define(name, slot, scope.kinds.get(name, Kind()))
            node.write(value, scope.fixed(node, f"output {slot}", value, reason))


@dataclass
class _Variable:
    formal: Formal
    kind: Kind
    unit: Unit | None
    data: bool = False  # carries the node's data, not a setting beside it
    containers: set[bool] = field(default_factory=set)


class NodeDescriber:
    def __init__(self, scope: Scope, proto: NodeProto, node: Node, signature: Signature) -> None:
        self.scope, self.proto, self.node, self.signature = scope, proto, node, signature
        self.attributes = scope.attributes(proto)
        self.variables: dict[str, _Variable] = {}
        self.unexplained: set[int] = set()  # output types that may follow any input of their type

    def describe(self) -> None:
        if (reduction := self.attributes.get("reduction")) and reduction.s != b"none":
            self.node.role = Role.OTHER
        self._inputs()
        if self.node.role is Role.CLIP:
            self._bounds()
        for slot, name in enumerate(self.proto.output):
            if name:
                self._output(slot, name)
        self.node.terms = self._terms()
        if self.node.units:
            self._constrain()

    def _variable(self, key: str, formal: Formal, kind: Kind) -> _Variable:
        if key not in self.variables:
            unit = self.scope.graph.add_unit(self.node, key, FORMATS.get(kind.code))
            self.variables[key] = _Variable(formal, kind, unit)
        variable = self.variables[key]
        variable.data |= formal.use is Use.DATA
        variable.containers.add(kind.container)
        return variable

    def _inputs(self) -> None:
        scope, node = self.scope, self.node
        found = ((slot, scope.lookup(name)) for slot, name in enumerate(self.proto.input))
        given = [(slot, value, self.signature.input(slot)) for slot, value in found if value]
        codes = scope.description.codes
        bound = {f.variable: codes[value] for _, value, f in given if f.variable and codes[value]}
        for slot, value, formal in given:
            if not codes[value]:
                self._learn(value, bound.get(formal.variable) or _only_code(formal))
            unit = None
            if slot or node.op not in operators.INDIFFERENT or not self._takes_any(formal, value):
                key = formal.variable or f"input {slot}"
                unit = self._variable(key, formal, scope.kind(value)).unit
            scope.connect(node.read(value, unit, formal.use), slot)

    def _bounds(self) -> None:
        """Before opset 11, Clip's bounds are attributes. The rules must see them all the same."""
        for name in ("min", "max"):
            if name in self.attributes:
                tensor = Tensor(name, FLOAT32, (), np.float32(self.attributes[name].f).tobytes())
                self.scope.graph.stored.append(value := Value(name, FLOAT32, tensor=tensor))
                self.node.read(value, None)

    def _takes_any(self, formal: Formal, value: Value) -> bool:
        return value.unit is None or formal.allows(value.unit.target)

    def _learn(self, value: Value, code: int) -> None:
        """What an unknown operator made has the type that its reader demands."""
        if code and value.node:
            self.scope.description.codes[value], value.format = code, FORMATS.get(code)
            label = f"output {value.node.outputs.index(value)}"
            value.unit = self.scope.fixed(value.node, label, value, UNKNOWN_OPERATOR)

    def _output(self, slot: int, name: str) -> None:
        scope, node, formal = self.scope, self.node, self.signature.output(slot)
        inferred = scope.kinds.get(name, Kind())
        key = formal.variable or f"output {slot}"
        attribute = self._type_attribute()
        if attribute:
            key, code = f"{key}'" if key in self.variables else key, _code_in(attribute)
        elif key in self.variables:
            code = self.variables[key].kind.code
        elif node.role is Role.MOVE and node.data:
            code = scope.description.codes[node.data[0]]
        else:
            code = _only_code(formal) or inferred.code
            if formal.variable:
                self.unexplained.add(code)
        container = inferred.container or not any(t.startswith("tensor") for t in formal.types)
        if not inferred.code and key in self.variables:
            container = self.variables[key].kind.container
        kind = Kind(code, container, inferred.shape)
        like = max((v for v in node.data if not _is_weight(v)), key=lambda v: v.size, default=None)
        unit = self._variable(key, Formal(formal.variable, formal.types, Use.DATA), kind).unit
        value = node.write(scope.define(name, slot, kind, like), unit)
        if attribute:
            self._record(value, attribute)

    def _type_attribute(self) -> AttributeProto | None:
        """The attribute that sets the output's type, spelled out if the node leaves it implied."""
        op = self.node.op
        if domain_of(self.proto):
            return None
        if op == "ConstantOfShape":
            zero = helper.make_tensor("", TensorProto.FLOAT, [1], [0])
            return self.attributes.get("value") or helper.make_attribute("value", zero)
        if op not in operators.TYPE_ATTRIBUTES:
            return None
        name, default = operators.TYPE_ATTRIBUTES[op]
        if op == "Optional":
            return None if self.node.inputs else self.attributes.get(name)
        codes = self.scope.description.codes
        default = default or (codes[self.node.data[0]] if self.node.data else 0)
        return self.attributes.get(name) or helper.make_attribute(name, default)

    def _record(self, value: Value, attribute: AttributeProto) -> None:
        scope = self.scope
        if attribute.HasField("t"):  # the node repeats a stored tensor, and they share their type
            output, tensor = value, scope.description.model.tensor(attribute.t, value.name)
            value = Value(
                output.name, output.format, tensor=tensor, holder=(self.node.name, self.node.op)
            )
            scope.description.codes[value] = attribute.t.data_type
            scope.graph.tie(output.unit, scope.graph.add_stored(value).unit)
            self.node.read(value, output.unit)
        scope.description.typed[value] = Place(scope.index, scope.position, 0), attribute

    def _terms(self) -> int | None:
        node = self.node
        if node.role not in (Role.SUM, Role.MEAN, Role.LOOKUP) or not (node.data and node.outputs):
            return None
        before, after = node.data[0].shape, node.outputs[0].shape
        if before is None:
            return None
        if node.op == "GlobalAveragePool":
            axes = list(range(2, len(before)))
        elif node.role is Role.LOOKUP:
            axes = [self.attributes["axis"].i if "axis" in self.attributes else 0]
        elif "axes" in self.attributes:
            axes = list(self.attributes["axes"].ints)
        elif len(node.inputs) > 1 and after is not None:
            tensor = node.inputs[1].value.tensor
            axes = tensor.read().ravel().tolist() if tensor and tensor.format else []
        else:
            axes = []
        valid = axes and all(isinstance(a, int) and -len(before) <= a < len(before) for a in axes)
        sizes = [before[axis] for axis in axes] if valid else list(before)
        return None if None in sizes else math.prod(size or 0 for size in sizes)

    def _constrain(self) -> None:
        node = self.node
        live = [(variable, variable.unit) for variable in self.variables.values() if variable.unit]
        for variable, unit in live:
            unit.only_type = self._has_one_type(variable, unit)
            unit.fixed = self._objection(variable, unit)
        # Mixed types are legal in some operators, but few runtimes have kernels for them.
        leaders: dict[Format, Unit] = {}
        for variable, unit in live:
            joins = node.role is Role.MOVE or (unit.source.is_float and not unit.fixed)
            if variable.data and joins and node.op not in operators.INDIFFERENT:
                self.scope.graph.tie(leaders.setdefault(unit.source, unit), unit)
        self._require_kernels()

    def _has_one_type(self, variable: _Variable, unit: Unit) -> bool:
        if not variable.formal.variable:
            return True
        in_practice = operators.INT64_IN_PRACTICE.get(self.node.op) == unit.variable
        setting = not variable.data and self.node.role is not Role.LOOKUP
        never_float = setting and unit.target.is_float and not variable.formal.allows(FLOAT32)
        return unit.source is INT64 and (in_practice or never_float)

    def _objection(self, variable: _Variable, unit: Unit) -> str:
        op, target, formal = self.node.op, unit.target, variable.formal
        if unit.only_type:
            return f"the specification fixes it as {unit.source}"
        if not all(formal.allows(target, container) for container in variable.containers):
            return f"the operator has no {target} form at this opset"
        plain_data = variable.data and self.node.role in (Role.OTHER, Role.GROWTH)
        unexplained = self.unexplained & {0, variable.kind.code}
        if unexplained or op in operators.BIT_EXACT or (plain_data and not unit.source.is_float):
            return "its result depends on the type"
        if op in operators.NO_HALF_KERNEL and target.is_float and target.bits == 16:
            return f"onnxruntime cannot run the operator in {target}"
        floats = (abs(attribute.f) for attribute in self.attributes.values())
        if target.is_float and op != "Clip" and any(target.max < f < math.inf for f in floats):
            return f"an attribute overflows {target}"
        return ""

    def _require_kernels(self) -> None:
        """Free units only as long as onnxruntime has a kernel for every mix that may result."""
        known = {key: v for key, v in self.variables.items() if v.kind.code in FORMATS}
        before = tuple((key, FORMATS[variable.kind.code]) for key, variable in known.items())
        operator = domain_of(self.proto), self.node.op, self.signature.version
        free: list[Unit] = []
        for root in dict.fromkeys(unit.root for unit in self.node.units if not unit.fixed):
            for others in product((False, True), repeat=len(free)):
                moved = {root, *(unit for unit, moves in zip(free, others, strict=True) if moves)}
                after = tuple(
                    (key, v.unit.target if v.unit and v.unit.root in moved else row)
                    for (key, row), v in zip(before, known.values(), strict=True)
                )
                if not keeps_running(*operator, before, after):
                    for unit in (unit for unit in self.node.units if unit.root is root):
                        unit.fixed = f"onnxruntime cannot run the operator in {unit.target}"
                    break
            else:
                free.append(root)


def _is_weight(value: Value) -> bool:
    """Stored, perhaps behind a Cast. Its size says nothing of the size of a result."""
    if value.node and value.node.role is Role.CAST:
        return any(operand.tensor for operand in value.node.data)
    return value.tensor is not None


def _only_code(formal: Formal) -> int:
    return TYPE_CODES.get(next(iter(formal.types)), 0) if len(formal.types) == 1 else 0


def _code_in(attribute: AttributeProto) -> int:
    if attribute.HasField("t"):
        return attribute.t.data_type
    return kind_of(attribute.tp).code if attribute.HasField("tp") else attribute.i
