"""A TOSA model as a graph for the planner, with the way back from each name to its value."""

from collections import ChainMap
from math import prod

from narrowcast.formats.tosa import operators
from narrowcast.formats.tosa.model import Block, Operator, TosaModel
from narrowcast.formats.tosa.operators import MATMULS, SIGNATURES, USES, accumulator, can_be_retyped
from narrowcast.formats.tosa.reader import malformed
from narrowcast.formats.tosa.schema import FORMATS, Table
from narrowcast.ir.graph import Graph, Node, Operation, Port, Role, TypeVariable, Use, Value
from narrowcast.ir.traversal import touching
from narrowcast.numeric.formats import FLOAT16, FLOAT64, Format
from narrowcast.numeric.modes import Mode
from narrowcast.options import Options
from narrowcast.reasons import Reason, Why
from narrowcast.storage.pieces import Converted

BOUNDS = {"min_val": -1, "max_val": 1}  # CLAMP's attributes, and which way each points
COUNTED_AXES = 8  # real graphs have up to 6; a damaged shape must not overflow a float
VARIABLE = Reason(Why.VARIABLE)
type Scope = ChainMap[str, Value]


class Description:
    def __init__(self, model: TosaModel, options: Options) -> None:
        self.model, self.options = model, options
        self.graph = Graph(options.policy.targets)
        self.graph.may_flush = True
        self._scopes = {block: number for number, block in enumerate(model.blocks, 1)}
        self._scopes[model.entries[0]] = 0  # the main graph
        self.tables: dict[Value, Table] = {}  # of the values that are tensors
        for block in model.entries:
            scope = self._enter(block, ChainMap())
            for value in block.values:
                self.graph.add_input(value)
            block.ports = list(map(self.graph.add_output, self._walk(block, scope)))
        for state in filter(self.is_variable, self.tables):
            for variable in touching(state):
                variable.pin = VARIABLE

    def _enter(self, block: Block, outer: Scope) -> Scope:
        scope = outer.new_child()
        for name, tensor in block.tensors.items():
            if tensor.get("variable"):
                scope[name] = self.graph.add_input(self._value(block, name))
        block.values = self._define(block, block.table.get("inputs", []), scope)
        return scope

    def _walk(self, block: Block, scope: Scope) -> list[Value]:
        """Describe the block's operators, and give its results."""
        for operator in block.operators:
            inputs = self._find(operator.inputs, scope)
            outputs = operator.values = self._define(block, operator.outputs, scope)
            if operator.bodies:
                self._control_flow(operator, inputs, scope)
            elif operator.op == "CONST" and not inputs and self.tables.keys() >= set(outputs):
                for value in outputs:
                    value.tensor = self.model.stored(self.tables[value])
                    self.graph.add_stored(value)
            else:
                self._operator(operator, inputs, outputs)
        return self._find(block.outputs, scope)

    def _value(self, block: Block, name: str) -> Value:
        if (tensor := block.tensors.get(name)) is None:
            return Value(name, None)  # a shape
        sizes = tensor.get("shape", ())
        shape = None if tensor.get("is_unranked") else tuple(n if n >= 0 else None for n in sizes)
        size = prod(n for n in sizes[:COUNTED_AXES] if n > 0)
        value = Value(name, FORMATS.get(tensor.get("type", 0)), size)
        value.shape, value.scope, self.tables[value] = shape, self._scopes[block], tensor
        return value

    def _define(self, block: Block, names: list[str], scope: Scope) -> list[Value]:
        values = [self._value(block, name) for name in names]
        for value in values:
            if self.is_variable(value):
                continue
            if value.name in scope.maps[0]:
                raise malformed(self.model.path, f"{value.name!r} is produced twice")
            scope[value.name] = value
        return values

    def _find(self, names: list[str], scope: Scope) -> list[Value]:
        try:
            return [scope[name] for name in names]
        except KeyError as missing:
            raise malformed(self.model.path, f"{missing} is used, but never produced") from None

    def is_variable(self, value: Value) -> bool:
        return value in self.tables and bool(self.tables[value].get("variable"))

    def _operator(self, operator: Operator, inputs: list[Value], outputs: list[Value]) -> None:
        name = outputs[0].name if outputs else operator.op
        fixed = None  # why it cannot change its types
        if any(map(self.is_variable, inputs + outputs)):
            fixed = VARIABLE
        elif not can_be_retyped(operator.op, inputs, outputs):
            fixed = Reason(Why.TYPED_OPERATOR)
        role, letters = (Role.OTHER, "") if fixed else SIGNATURES[operator.op]
        operation = operators.OPERATIONS.get(operator.op, Operation.OTHER)
        node = self.graph.add_node(name, operator.op, role, operation)
        takes_any_type = role in (Role.CAST, Role.SHAPE)
        typed = outputs if takes_any_type else inputs + outputs if fixed else inputs
        formats = list(dict.fromkeys(v.format for v in typed if v.format and v.format.is_float))
        variables: dict[Format | None, TypeVariable | None] = {
            format: self.graph.add_variable(
                node, format.name if len(formats) > 1 else "", format, fixed
            )
            for format in formats
        }
        for value, letter in zip(inputs, letters or "d" * len(inputs), strict=True):
            variable = None if takes_any_type else variables.get(value.format)
            operator.ports.append(node.read(value, variable, USES[letter]))
        for value in outputs or [Value(name, None)]:  # the planner expects a result of every node
            variable = variables.get(value.format)
            # A MATMUL that accumulates in float32 gives float32, whatever it multiplies in.
            if variable and not fixed and operator.op in MATMULS:
                gives = accumulator(variable.target, self.options.accumulate)
                variable = variable if gives is variable.target else None
            node.write(value, variable)
        self._add_details(operator, node)

    def _add_details(self, operator: Operator, node: Node) -> None:
        if node.role is Role.LOOKUP:
            node.terms = _size(node.data[0], axis=1)
        elif node.operation is Operation.MATMUL and node.role is Role.PRODUCT:
            node.terms = _size(node.data[0], axis=2)
        elif node.role is Role.PRODUCT:  # a weight for each term of each output channel
            node.terms = node.data[1].size // ((node.outputs[0].shape or (1,))[-1] or 1)
        elif node.role in (Role.SUM, Role.MEAN) and node.variables:
            node.terms = self._terms(operator, node)
        elif node.role is Role.CLIP and node.variables:
            self._clamp(operator, node)

    def _terms(self, operator: Operator, node: Node) -> int | None:
        """How many values are added in 16 bits. Unknown counts as many, so the node stays wide."""
        target = node.variables[0].target
        narrow = accumulator(target, self.options.accumulate) is FLOAT16
        if node.role is Role.MEAN:
            kernel = operator.attribute.get("kernel")
            return (prod(kernel[:2]) if kernel else None) if narrow else 1
        if target is FLOAT16 and not narrow:  # REDUCE_SUM has no acc_type: it must stay wide
            return None
        return _size(node.data[0], operator.attribute.get("axis", 0))

    def _clamp(self, operator: Operator, node: Node) -> None:
        """Show the planner the bounds that matter: not zero, and not one that means "no bound"."""
        [variable] = node.variables
        for key, side in BOUNDS.items():
            name = f"{node.name}.{key}"
            table = self.tables[node.data[0]] | {"name": name, "shape": []}
            bound = self.model.stored(table | {"data": operator.attribute.get(key, b"")})
            operator.bounds[key] = bound
            reach = side * float(Converted(bound, FLOAT64, Mode()).read())
            if reach and reach < min(variable.source.max, variable.target.max):
                value = self.graph.add_stored(Value(name, variable.source, tensor=bound))
                self.graph.tie(variable, value.variable)
                node.read(value, variable)

    def _control_flow(self, operator: Operator, inputs: list[Value], scope: Scope) -> None:
        """Each value that enters or leaves the bodies is a node, with one type on all sides."""
        first, second = operator.bodies
        scopes = [self._enter(body, scope) for body in operator.bodies]
        arguments = [body.values for body in operator.bodies]
        is_loop = operator.op == "WHILE_LOOP"
        condition, passed = ([], inputs) if is_loop else (inputs[:1], inputs[1:])
        entering = self._crossings(operator, [passed], arguments)
        operator.ports = [Port(v, None) for v in condition] + [node.inputs[0] for node in entering]
        results = list(map(self._walk, operator.bodies, scopes, strict=False))
        first.ports = [Port(value, None, Use.SETTING) for value in results[0]]
        leaving = self._crossings(operator, results[is_loop:], [operator.values])
        for index, body in enumerate([second] if is_loop else operator.bodies):
            body.ports = [node.inputs[index] for node in leaving]
        if is_loop:
            self._check_alike(operator, [passed, operator.values])
            for before, after in zip(entering, leaving, strict=True):
                self.graph.tie(before.inputs[0].variable, after.inputs[0].variable)

    def _crossings(
        self, operator: Operator, read: list[list[Value]], written: list[list[Value]]
    ) -> list[Node]:
        self._check_alike(operator, read + written)
        role = Role.CARRY if operator.op == "WHILE_LOOP" else Role.MOVE
        nodes = []
        for index, first in enumerate(written[0]):
            nodes.append(node := self.graph.add_node(first.name, operator.op, role))
            variable = self.graph.add_variable(node, "", first.format)
            for values in read:
                node.read(values[index], variable)
            for values in written:
                node.write(values[index], variable)
        return nodes

    def _check_alike(self, operator: Operator, sides: list[list[Value]]) -> None:
        if len({tuple(value.format for value in side) for side in sides}) > 1:
            body = operator.bodies[0].name
            raise malformed(self.model.path, f"the operands of {operator.op} do not suit {body!r}")


def _size(value: Value, axis: int) -> int | None:
    return value.shape[axis] if value.shape and 0 <= axis < len(value.shape) else None
