"""How values cross into and out of subgraphs and functions."""

from collections.abc import Sequence

from onnx import AttributeProto, NodeProto, TensorProto

from narrowcast.formats.onnx.files.model import input_names
from narrowcast.formats.onnx.importer.inference import ValueType
from narrowcast.formats.onnx.importer.nodes import UNKNOWN_OPERATOR
from narrowcast.formats.onnx.importer.schemas import Formal
from narrowcast.formats.onnx.importer.scopes import BOUNDARY, Scope
from narrowcast.ir.graph import Node, Operation, Role, TypeVariable, Use, Value
from narrowcast.reasons import Reason, Why


def state_count(
    proto: NodeProto, attributes: dict[str, AttributeProto], version: int
) -> int | None:
    """How many values a Loop or Scan carries between iterations. None for anything else."""
    if "body" not in attributes or len(attributes["body"].g.input) != max(len(proto.input), 1):
        return None
    if proto.op_type == "Loop" and len(proto.input) >= 2 and all(proto.input[2:]):
        return len(proto.input) - 2
    scanned = attributes.get("num_scan_inputs")
    if proto.op_type == "Scan" and version > 8 and scanned and all(proto.input):
        return len(proto.input) - scanned.i if 0 < scanned.i <= len(proto.input) else None
    return None


class Crossing:
    """A function call or a control-flow node. Each value that enters or leaves its bodies gets a
    node of its own in the graph, which passes the value on, so that rules see through it."""

    def __init__(
        self, scope: Scope, proto: NodeProto, label: str, op: str, formal: Formal | None
    ) -> None:
        self.scope, self.proto, self.label, self.op, self.formal = scope, proto, label, op, formal

    def _passing_node(
        self, role: Role, name: str, value: Value
    ) -> tuple[Node, TypeVariable | None]:
        node = self.scope.graph.add_node(self.label, self.op, role, Operation.IDENTITY)
        variable = self.scope.graph.add_variable(node, name, value.format)
        container = self.scope.kind(value).container
        if variable and self.formal and not self.formal.allows(variable.target, container):
            variable.pin = Reason(Why.NO_FORM, variable.target.name)
        return node, variable

    def fixed_inputs(self, count: int, body: Scope | None = None) -> None:
        """The first inputs are a condition or a trip count, whose types cannot change."""
        scope = self.scope
        node = scope.graph.add_node(self.label, self.op, Role.SHAPE, Operation.VIEW)
        reason = Reason(Why.ONE_TYPE, "int64")
        for slot, name in enumerate(self.proto.input[:count]):
            if value := scope.lookup(name):
                if variable := scope.pinned(node, f"input {slot}", value, reason):
                    variable.only_type = True
                scope.connect(node.read(value, variable, Use.SETTING), slot)
        for slot, name in enumerate(input_names(body.body)[:count] if body else ()):
            assert body
            value = body.define(
                name, slot, ValueType((TensorProto.INT64, TensorProto.BOOL)[slot], shape=())
            )
            node.write(value, scope.pinned(node, f"counter {slot}", value, reason))

    def inward(self, slot: int, inner: Scope, role: Role) -> Node:
        """Pass one of the node's inputs to the body's input at the same slot."""
        value = self.scope.lookup(self.proto.input[slot])
        assert value
        node, variable = self._passing_node(role, f"input {slot}", value)
        self.scope.connect(node.read(value, variable), slot)
        name = input_names(inner.body)[slot]
        shape = value.shape if self.formal is None else inner.kinds.get(name, ValueType()).shape
        kind = self.scope.kind(value)._replace(shape=shape)
        node.write(inner.define(name, slot, kind, value), variable)
        return node

    def outward(
        self,
        results: Sequence[tuple[Scope, int, Value | None]],
        slot: int,
        entry: Node | None = None,
    ) -> None:
        """Make one of the node's outputs from a result of each body.

        `entry` is the node by which a loop's state went in, if this output is that state.
        """
        scope = self.scope
        name = self.proto.output[slot] if slot < len(self.proto.output) else ""
        present = [(inner, index, value) for inner, index, value in results if value]
        if not present:
            scope.names[name] = None
            return
        values = [*(entry.outputs if entry else ()), *(value for _, _, value in present)]
        known = max(values, key=lambda value: bool(scope.kind(value).code))
        node, variable = self._passing_node(Role.MOVE, f"output {slot}", known)
        for inner, index, value in present:
            inner.connect(node.read(value, variable), index, BOUNDARY)
            if variable and value.format is not variable.source:
                variable.pin = UNKNOWN_OPERATOR
        if entry:  # the result is the next iteration's state, and the first state may be the result
            scope.graph.tie(entry.outputs[0].variable, variable)
            entry.read(present[0][2], None)
            node.read(entry.outputs[0], None)
        if name:
            kind = scope.kind(known)._replace(shape=scope.kinds.get(name, ValueType()).shape)
            node.write(scope.define(name, slot, kind, known), variable)
