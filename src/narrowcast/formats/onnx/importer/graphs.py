"""Describing a whole model. Subgraphs and functions join the one graph through their boundaries."""

import gc

from msgspec.structs import replace
from onnx import FunctionProto, GraphProto, NodeProto

from narrowcast.errors import InputError
from narrowcast.formats.onnx.files.functions import key_of
from narrowcast.formats.onnx.files.model import (
    MARKER,
    Body,
    OnnxModel,
    bodies,
    domain_of,
    input_names,
    nested,
    opsets,
    output_names,
    subgraphs,
)
from narrowcast.formats.onnx.importer.boundaries import Crossing, state_count
from narrowcast.formats.onnx.importer.inference import infer
from narrowcast.formats.onnx.importer.nodes import (
    UNKNOWN_OPERATOR,
    NodeDescriber,
    describe_constant,
    describe_opaque,
)
from narrowcast.formats.onnx.importer.operators import OPERATIONS, ROLES
from narrowcast.formats.onnx.importer.schemas import Signature, signature
from narrowcast.formats.onnx.importer.scopes import BOUNDARY, Description, Scope
from narrowcast.ir.graph import Graph, Operation, Role, TypeVariable, Value
from narrowcast.options import Targets
from narrowcast.reasons import Reason, Why

OLDEST_OPSET = 6  # Cast took the name of a type before, not its number


def describe(model: OnnxModel, targets: Targets) -> Description:
    """The model must be tidy, and its functions specialized."""
    # A graph is many small objects and no garbage, so collecting meanwhile only takes time.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return _Describer(model, targets).description
    finally:
        if collecting:
            gc.enable()


class _Describer:
    def __init__(self, model: OnnxModel, targets: Targets) -> None:
        self.graph = Graph(targets)
        self.description = Description(model, self.graph)
        self.bodies = bodies(model.proto)
        self.kinds = infer(model, self.bodies)
        self.indices = {id(body): index for index, body in enumerate(self.bodies)}
        self.functions = {key_of(function): function for function in model.proto.functions}
        versions = opsets(model.proto)
        if versions.get("", OLDEST_OPSET) < OLDEST_OPSET or not versions:
            cause = f"its opset is missing or below {OLDEST_OPSET}"
            raise InputError(f"{model.name}: {cause}; upgrade it with onnx.version_converter")
        self._main(Scope(self.description, 0, self.bodies[0], self.kinds[0], versions))
        self._pin_what_cannot_be_cast(versions.get("", 13))

    def _main(self, scope: Scope) -> None:
        self._initializers(scope)
        for slot, name in enumerate(input_names(scope.body)):
            if stored := scope.names.get(name):
                stored.overridable = name in self.description.model.overridable
            else:
                self.graph.add_input(scope.define(name, slot, scope.kinds[name]))
        ports: dict[Value, TypeVariable | None] = {}
        for slot, value in enumerate(self._nodes(scope)):
            if value is None:
                raise self.description.model.malformed("an output has no name")
            port = self.graph.add_output(value)
            scope.connect(port, slot, BOUNDARY)
            # One name has one type: that of an input which is passed on, or of a repeated output.
            self.graph.tie(ports.setdefault(value, port.variable), port.variable)
            if value.node is None and not value.holder:
                self.graph.tie(value.variable, port.variable)

    def _pin_what_cannot_be_cast(self, opset: int) -> None:
        proto = self.description.model.proto
        trained = {
            name
            for info in proto.training_info
            for body in nested(info.algorithm)
            for node in body.node
            for name in node.input
        } | {binding.key for info in proto.training_info for binding in info.initialization_binding}
        cast = signature("", "Cast", opset)
        for variable in self.graph.variables:
            if not (cast and cast.output(0).allows(variable.target)):
                variable.pin = Reason(Why.NO_CAST, variable.target.name)
        for value in self.graph.values() if trained else ():
            if value.variable and value.name in trained:
                value.variable.pin = Reason(Why.TRAINED)

    def _enter(self, parent: Scope, body: Body, label: str) -> Scope:
        index = self.indices[id(body)]
        scope = replace(parent, index=index, body=body, kinds=self.kinds[index], position=BOUNDARY)
        scope.names, scope.parent = {}, parent
        if isinstance(body, FunctionProto):
            scope.parent, scope.prefix = None, f"{label}/"
            scope.opsets = parent.opsets | opsets(body)
        self._initializers(scope)
        return scope

    def _initializers(self, scope: Scope) -> None:
        if isinstance(scope.body, GraphProto):
            for tensor in scope.body.initializer:
                scope.store(tensor.name, tensor, tuple(tensor.dims))
            for sparse in scope.body.sparse_initializer:
                scope.store(sparse.values.name, sparse.values, tuple(sparse.dims))

    def _nodes(self, scope: Scope) -> list[Value | None]:
        """Describe the body's nodes, and return its results."""
        for scope.position, proto in enumerate(scope.body.node):  # noqa: B020
            before = len(self.graph.nodes)
            self._node(scope, proto)
            if scope.index == 0 and (step := self.graph.nodes[before:]):
                self.description.steps.append(step)
        scope.position = len(scope.body.node)
        if isinstance(scope.body, GraphProto):
            for note in scope.body.quantization_annotation:
                for name in (entry.value for entry in note.quant_parameter_tensor_names):
                    if (owner := scope.owner(name)) and (value := owner.names[name]):
                        self.graph.scales.append(value)
        return [scope.lookup(name) for name in output_names(scope.body)]

    def _node(self, scope: Scope, proto: NodeProto) -> None:
        domain, op = domain_of(proto), proto.op_type
        if (domain, op) == ("", "Constant") and proto.output and describe_constant(scope, proto):
            return
        label = f"{scope.prefix}{proto.name or next(filter(None, proto.output), op)}"
        if function := self.functions.get(key_of(proto)):
            self._call(scope, proto, function, label)
            return
        known = signature(domain, op, scope.opsets.get(domain, 0))
        inner = subgraphs(proto)
        if known and not domain and inner and self._control_flow(scope, proto, known, label):
            return
        for graph in inner:
            self._unknown_subgraph(scope, graph, label, op)
        # A malformed node may have inputs where its schema has none, or no result.
        fits = known and (known.inputs or not proto.input) and known.outputs and any(proto.output)
        if known and fits and known.uniform and not inner and domain != "ai.onnx.ml":
            node = self.graph.add_node(label, op, _role(proto), OPERATIONS.get(op, Operation.OTHER))
            NodeDescriber(scope, proto, node, known).describe()
        else:
            reason = Reason(Why.TYPED_OPERATOR) if known else UNKNOWN_OPERATOR
            describe_opaque(scope, proto, self.graph.add_node(label, op, Role.OTHER), reason)

    def _unknown_subgraph(self, parent: Scope, graph: GraphProto, label: str, op: str) -> None:
        """What the node does with this subgraph is not known, so its interface keeps its types."""
        scope, node = self._enter(parent, graph, label), self.graph.add_node(label, op, Role.OTHER)
        node.opaque = True
        for slot, name in enumerate(input_names(graph)):
            if name not in scope.names:
                value = scope.define(name, slot, scope.kinds[name])
                node.write(value, scope.pinned(node, f"input {slot}", value, UNKNOWN_OPERATOR))
        for slot, result in enumerate(self._nodes(scope)):
            if result:
                variable = scope.pinned(node, f"output {slot}", result, UNKNOWN_OPERATOR)
                scope.connect(node.read(result, variable), slot, BOUNDARY)

    def _call(self, scope: Scope, proto: NodeProto, function: FunctionProto, label: str) -> None:
        inner, op = self._enter(scope, function, label), function.name.partition(MARKER)[0]
        inner.arguments = {a.name: a for a in function.attribute_proto} | scope.attributes(proto)
        crossing = Crossing(scope, proto, label, op, None)
        for slot, name in enumerate(function.input):
            if slot < len(proto.input) and scope.lookup(proto.input[slot]):
                crossing.inward(slot, inner, Role.MOVE)
            else:
                inner.names[name] = None
        for slot, result in enumerate(self._nodes(inner)):
            crossing.outward([(inner, slot, result)], slot)

    def _control_flow(self, scope: Scope, proto: NodeProto, known: Signature, label: str) -> bool:
        """Describe an If, a Loop or a Scan. False if the node is no well-formed one."""
        attributes = {attribute.name: attribute for attribute in proto.attribute}
        crossing = Crossing(scope, proto, label, proto.op_type, known.outputs[0])
        if proto.op_type == "If" and len(graphs := subgraphs(proto)) == 2:
            crossing.fixed_inputs(1)
            branches = [self._enter(scope, graph, label) for graph in graphs]
            results = [self._nodes(branch) for branch in branches]
            for slot, pair in enumerate(zip(*results, strict=False)):
                crossing.outward([(b, slot, r) for b, r in zip(branches, pair, strict=True)], slot)
            return True
        if (states := state_count(proto, attributes, known.schema.version)) is None:
            return False
        # A Loop starts with a trip count and a condition, and its body's results with a condition.
        skip_in, skip_out = (2, 1) if proto.op_type == "Loop" else (0, 0)
        body = self._enter(scope, attributes["body"].g, label)
        crossing.fixed_inputs(skip_in, body)
        entries = [
            crossing.inward(slot, body, Role.CARRY if slot < skip_in + states else Role.MOVE)
            for slot in range(skip_in, len(proto.input))
        ]
        for slot, result in enumerate(self._nodes(body)[skip_out:]):
            entry = entries[slot] if slot < states else None
            crossing.outward([(body, slot + skip_out, result)], slot, entry)
        return True


def _role(proto: NodeProto) -> Role:
    """The rules count on a role's usual operands, so a malformed node gets none."""
    role = ROLES.get(proto.op_type, Role.OTHER)
    needed = 2 if role in (Role.SUBTRACT, Role.MULTIPLY, Role.DIVIDE, Role.MODULO) else 1
    complete = sum(map(bool, proto.input[:needed])) == needed
    return role if complete or role is Role.MOVE else Role.OTHER
