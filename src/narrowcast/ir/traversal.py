"""Walks over a graph, and the sets of roles that they pass through."""

from collections.abc import Callable, Iterable, Iterator, Set

from narrowcast.ir.graph import Node, Operation, Role, TypeVariable, Use, Value

# The nodes that a walk passes: those that a test accepts, or those of some roles and operations
type Through = Callable[[Node], bool] | Set[Role | Operation]

# These hand values on without computing anything.
CARRIERS = frozenset({Role.MOVE, Role.LOOKUP, Role.CARRY, Role.CAST})
SCALING = frozenset({Role.MULTIPLY, Role.DIVIDE})
SHIFTING = frozenset({Role.ADD, Role.SUBTRACT})
LINEAR = CARRIERS | SCALING | SHIFTING
NORMALIZERS = frozenset({Role.SOFTMAX, Role.NORMALIZE, Role.NORMALIZE_IN_PLACE})
# These mix many elements into new activations. Chains of plain arithmetic end at them.
MIXERS = NORMALIZERS | {
    Role.PRODUCT,
    Role.INTEGER_PRODUCT,
    Role.QUANTIZE,
    Role.DEQUANTIZE,
    Role.RANK,
}
VIEWS = frozenset({Operation.IDENTITY, Operation.VIEW})  # these move no bytes


def is_plain(node: Node) -> bool:
    """Whether the node is plain arithmetic, or only moves values."""
    return node.role not in MIXERS and node.role is not Role.SHAPE


def is_float(value: Value) -> bool:
    return value.format is not None and value.format.is_float


def made_by(value: Value, role: Role) -> bool:
    return value.node is not None and value.node.role is role


def passes(node: Node, through: Through) -> bool:
    return through(node) if callable(through) else node.role in through or node.operation in through


def upstream(seeds: Iterable[Value], through: Through) -> dict[Value, None]:
    """The seeds and the data that they are made from, as an ordered set."""
    found = dict.fromkeys(seeds)
    pending = list(found)
    while pending:
        node = pending.pop().node
        if node and passes(node, through):
            fresh = [value for value in node.data if value not in found]
            found.update(dict.fromkeys(fresh))
            pending += fresh
    return found


def downstream(seeds: Iterable[Value], through: Through) -> dict[Value, None]:
    """The seeds and what is made from them as data, as an ordered set."""
    found = dict.fromkeys(seeds)
    pending = list(found)
    while pending:
        for port in pending.pop().uses:
            if port.node and port.use is Use.DATA and passes(port.node, through):
                fresh = [value for value in port.node.outputs if value not in found]
                found.update(dict.fromkeys(fresh))
                pending += fresh
    return found


def between(starts: Iterable[Value], ends: Iterable[Value], through: Through) -> list[Node]:
    """The nodes on the paths from the starts to the ends."""
    before = upstream(ends, through)

    def leads_there(node: Node) -> bool:
        return passes(node, through) and any(value in before for value in node.outputs)

    reached = downstream(starts, leads_there)
    readers = (port.node for value in reached for port in value.uses if port.use is Use.DATA)
    return [node for node in dict.fromkeys(readers) if node and leads_there(node)]


def makers(values: Iterable[Value]) -> list[Node]:
    return [value.node for value in values if value.node]


def results(nodes: Iterable[Node]) -> list[Value]:
    return [value for node in nodes for value in node.outputs]


def consumers(values: Iterable[Value]) -> list[Node]:
    return [port.node for value in values for port in value.uses if port.node]


def touching(value: Value) -> list[TypeVariable]:
    """The type variables that produce or read a value."""
    return [v for v in (value.variable, *(port.variable for port in value.uses)) if v]


def with_weights(nodes: Iterable[Node]) -> Iterator[TypeVariable]:
    """The roots of the nodes' type variables, and of the stored tensors that the nodes read."""
    nodes = list(nodes)
    yield from (variable.root for node in nodes for variable in node.variables)
    operands = (port.value for node in nodes for port in node.inputs)
    for value in upstream(operands, repeats_a_weight):
        if value.variable and (value.tensor or (value.node and repeats_a_weight(value.node))):
            yield value.variable.root


def repeats_a_weight(node: Node) -> bool:
    """Whether the node's result is one stored tensor, rearranged or cast."""
    while node.role in CARRIERS and len(data := node.data) == 1:
        if data[0].node is None:
            return data[0].tensor is not None
        node = data[0].node
    return False
