"""Describing one node without subgraphs. Each type parameter of its schema becomes a variable."""

import math

import numpy as np
from msgspec import Struct
from onnx import AttributeProto, NodeProto, TensorProto, helper, numpy_helper

from narrowcast.formats.onnx.files.model import FORMATS, TYPE_NAMES
from narrowcast.formats.onnx.importer import operators
from narrowcast.formats.onnx.importer.inference import UNKNOWN, ValueType, kind_of
from narrowcast.formats.onnx.importer.schemas import Formal, Signature
from narrowcast.formats.onnx.importer.scopes import Place, Scope
from narrowcast.formats.onnx.importer.terms import terms
from narrowcast.ir.graph import Node, Role, TypeVariable, Use, Value
from narrowcast.numeric.formats import FLOAT32, INT64, Format
from narrowcast.reasons import Reason, Why
from narrowcast.storage.tensor import Tensor

PLAIN_CONSTANTS = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}
TYPE_CODES = {f"tensor({name})": code for code, name in TYPE_NAMES.items()}
HALF_CODES = {TensorProto.FLOAT16, TensorProto.BFLOAT16}
UNKNOWN_OPERATOR = Reason(Why.UNKNOWN_OPERATOR)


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


def describe_opaque(scope: Scope, proto: NodeProto, node: Node, reason: Reason) -> None:
    """A node that keeps all its types."""
    node.opaque = True
    for slot, name in enumerate(proto.input):
        if value := scope.lookup(name):
            scope.connect(
                node.read(value, scope.pinned(node, f"input {slot}", value, reason)), slot
            )
    for slot, name in enumerate(proto.output):
        if name:
            value = scope.define(name, slot, scope.kinds.get(name, UNKNOWN))
            node.write(value, scope.pinned(node, f"output {slot}", value, reason))


class _Parameter(Struct):
    """One type parameter, such as T, or one input or output whose type the schema fixes."""

    formal: Formal  # the first input or output that has it
    kind: ValueType
    variable: TypeVariable | None
    data: bool = False  # carries the node's data, not a setting beside it
    containers: set[bool] = set()  # whether its values are containers


class NodeDescriber:
    def __init__(self, scope: Scope, proto: NodeProto, node: Node, signature: Signature) -> None:
        self.scope, self.proto, self.node, self.signature = scope, proto, node, signature
        self.attributes = scope.attributes(proto)
        self.parameters: dict[str, _Parameter] = {}
        # The types of outputs that nothing in the schema ties to an input. Each may still follow
        # an input of the same type, so such inputs must keep it.
        self.untied: set[int] = set()

    def describe(self) -> None:
        if (reduction := self.attributes.get("reduction")) and reduction.s != b"none":
            self.node.role = Role.OTHER
        self._inputs()
        self._attribute_operands()
        for slot, name in enumerate(self.proto.output):
            if name:
                self._output(slot, name)
        self.node.terms = terms(self.node, self.attributes, self.signature.schema.version)
        self.node.opaque = self.node.op in operators.BIT_EXACT or bool(self.untied & HALF_CODES)
        self.node.schema = self.signature.schema
        self.node.modes = tuple(
            a.s.decode(errors="replace") for a in self.attributes.values() if a.s
        )
        if self.node.op == "Transpose" and "perm" in self.attributes:
            self.node.permutation = tuple(self.attributes["perm"].ints)
        if self.node.variables:
            self._constrain()

    def _variable(
        self, key: str, formal: Formal, kind: ValueType, data: bool
    ) -> TypeVariable | None:
        if (parameter := self.parameters.get(key)) is None:
            variable = self.scope.graph.add_variable(self.node, key, FORMATS.get(kind.code))
            parameter = self.parameters[key] = _Parameter(formal, kind, variable)
        parameter.data |= data
        parameter.containers.add(kind.container)
        return parameter.variable

    def _inputs(self) -> None:
        scope, node, codes = self.scope, self.node, self.scope.description.codes
        values = [scope.lookup(name) for name in self.proto.input]
        for slot, value in enumerate(values):
            if value is None:
                continue
            formal, variable = self.signature.input(slot), None
            if not codes[value]:
                self._learn_type(value, formal, values)
            indifferent = slot == 0 and node.op in operators.INDIFFERENT
            if not indifferent or (value.variable and not formal.allows(value.variable.target)):
                # Kernels want a mask in the type of the data.
                data = formal.use is Use.DATA or formal.use is Use.MASK
                key = formal.variable or f"input {slot}"
                variable = self._variable(key, formal, scope.kind(value), data)
            scope.connect(node.read(value, variable, formal.use), slot)

    def _attribute_operands(self) -> None:
        """The rules must see such an operand at any opset."""
        for name in operators.ATTRIBUTE_OPERANDS.get(self.node.op, ()):
            if name in self.attributes:
                tensor = Tensor(name, FLOAT32, (), np.float32(self.attributes[name].f).tobytes())
                self.scope.graph.stored.append(value := Value(name, FLOAT32, tensor=tensor))
                self.node.read(value, None)

    def _learn_type(self, value: Value, formal: Formal, operands: list[Value | None]) -> None:
        """What an unknown operator made has the type that its reader demands."""
        alike = (
            self.scope.description.codes[other]
            for slot, other in enumerate(operands)
            if other and formal.variable and self.signature.input(slot).variable == formal.variable
        )
        code = next(filter(None, alike), _only_code(formal))
        if code and value.node:
            self.scope.description.codes[value], value.format = code, FORMATS.get(code)
            label = f"output {value.node.outputs.index(value)}"
            value.variable = self.scope.pinned(value.node, label, value, UNKNOWN_OPERATOR)

    def _output(self, slot: int, name: str) -> None:
        scope, node, formal = self.scope, self.node, self.signature.output(slot)
        inferred = scope.kinds.get(name, UNKNOWN)
        key = formal.variable or f"output {slot}"
        attribute = self._type_attribute()
        if attribute:
            key, code = f"{key}'" if key in self.parameters else key, _code_in(attribute)
        elif key in self.parameters:
            code = self.parameters[key].kind.code
        elif node.role is Role.MOVE and node.data:
            code = scope.description.codes[node.data[0]]
        else:
            code = _only_code(formal) or inferred.code
            if formal.variable:
                self.untied.add(code)
        container = inferred.container or not formal.takes_tensors
        if not inferred.code and key in self.parameters:
            container = self.parameters[key].kind.container
        kind = ValueType(code, container, inferred.shape)
        like = None
        if kind.shape is None:  # the result is taken to be as large as the largest activation
            activations = (value for value in node.data if not _is_weight(value))
            like = max(activations, key=lambda value: value.size, default=None)
        variable = self._variable(key, formal, kind, data=True)
        value = node.write(scope.define(name, slot, kind, like), variable)
        if attribute:
            self._record(value, attribute)

    def _type_attribute(self) -> AttributeProto | None:
        """The attribute that sets the output's type, spelled out if the node leaves it implied."""
        op = self.node.op
        if self.signature.schema.domain:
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
        """Note the attribute that the emitter must change if the value's type changes."""
        scope = self.scope
        if attribute.HasField("t"):  # the node repeats a stored tensor, and they share their type
            output, tensor = value, scope.description.model.tensor(attribute.t, value.name)
            value = Value(
                output.name, output.format, tensor=tensor, holder=(self.node.name, self.node.op)
            )
            scope.description.codes[value] = attribute.t.data_type
            scope.graph.tie(output.variable, scope.graph.add_stored(value).variable)
            self.node.read(value, output.variable)
        scope.description.typed[value] = Place(scope.index, scope.position, 0), attribute

    def _constrain(self) -> None:
        """Pin the variables that the schema does not let change, and tie those of the data."""
        node = self.node
        codes = ((key, parameter.kind.code) for key, parameter in self.parameters.items())
        node.binding = tuple([(key, FORMATS[code]) for key, code in codes if code in FORMATS])
        live = [(p, p.variable) for p in self.parameters.values() if p.variable]
        for parameter, variable in live:
            variable.only_type = self._has_one_type(parameter, variable)
            variable.pin = self._limit(parameter, variable)
        # Mixed types are legal in some operators, but few runtimes have kernels for them.
        leaders: dict[Format, TypeVariable] = {}
        for parameter, variable in live:
            joins = node.role is Role.MOVE or (variable.source.is_float and not variable.pin)
            if parameter.data and joins and node.op not in operators.INDIFFERENT:
                self.scope.graph.tie(leaders.setdefault(variable.source, variable), variable)

    def _has_one_type(self, parameter: _Parameter, variable: TypeVariable) -> bool:
        """Whether no target could ever apply, as for a shape, which is always int64."""
        if not parameter.formal.variable:
            return True
        in_practice = operators.INT64_IN_PRACTICE.get(self.node.op) == variable.parameter
        setting = not parameter.data and self.node.role is not Role.LOOKUP
        never_float = setting and variable.target.is_float and not parameter.formal.allows(FLOAT32)
        return variable.source is INT64 and (in_practice or never_float)

    def _limit(self, parameter: _Parameter, variable: TypeVariable) -> Reason | None:
        op, target, formal = self.node.op, variable.target, parameter.formal
        if variable.only_type:
            return Reason(Why.ONE_TYPE, variable.source.name)
        if not all(formal.allows(target, container) for container in parameter.containers):
            return Reason(Why.NO_FORM, target.name)
        unknown = parameter.data and self.node.role in (Role.OTHER, Role.GROWTH)
        unknown_arithmetic = unknown and not variable.source.is_float
        may_set_an_output = self.untied & {0, parameter.kind.code}
        if may_set_an_output or op in operators.BIT_EXACT or unknown_arithmetic:
            return Reason(Why.DEPENDS_ON_TYPE)
        floats = (abs(a.f) for name, a in self.attributes.items() if name not in operators.WIDE)
        # Clip's bounds are described as operands, and the rules judge them.
        if target.is_float and op != "Clip" and any(target.max < f < math.inf for f in floats):
            return Reason(Why.ATTRIBUTE, target.name)
        return None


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
