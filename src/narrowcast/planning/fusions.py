"""Patterns that onnxruntime runs as one kernel, and where a Cast may stand in them.

A Cast anywhere else breaks the pattern up, so the nodes between such places share one format.
"""

from collections.abc import Iterator, Mapping
from weakref import WeakKeyDictionary

from narrowcast.ir.graph import Graph, Node, Operation, Role, TypeVariable, Value
from narrowcast.planning.analysis import is_half
from narrowcast.planning.patterns import Norm, gelus, norms, readers, sole_reader, uncast
from narrowcast.planning.plan import is_heavy
from narrowcast.reasons import Reason, Why

BIASES = (Operation.BATCH_NORM, Role.ADD)  # folded into a product's weights, if theirs are constant
ACTIVATIONS = (Role.CLIP, Operation.RAMP, Operation.SIGMOID, Operation.TANH)

type Kernel = list[list[Node]]  # its nodes, in groups that must each have one format

_MATCHED: WeakKeyDictionary[Graph, list[Kernel]] = WeakKeyDictionary()  # a search asks many times


def followers(
    graph: Graph, pins: Mapping[TypeVariable, Reason], hard_pins: Mapping[TypeVariable, Reason]
) -> dict[TypeVariable, Reason]:
    """The roots that stay wide because another node of their pattern does.

    A MatMul or Conv does not follow what the user or the device pins: `--keep-op Relu` would then
    convert nothing.
    """
    found: dict[TypeVariable, Reason] = {}
    for group in (data_types(nodes) for kernel in kernels(graph) for nodes in kernel):
        if pinned := [variable.root for variable in group if variable.root in pins]:
            all_hard = all(root in hard_pins for root in pinned)
            follow = (v.root for v in group if not (all_hard and is_heavy(v)))
            found |= dict.fromkeys(follow, Reason(Why.FUSED))
    return found


def data_types(nodes: list[Node]) -> list[TypeVariable]:
    """The types of the nodes' results, and not those of an exponent or a statistic."""
    variables = (node.outputs[0].variable for node in nodes)
    return [variable for variable in variables if variable and is_half(variable)]


def constants(graph: Graph) -> set[Value]:
    """The stored tensors, and what a runtime computes from them once, as it loads the model."""
    found = set(graph.stored)
    for node in graph.nodes:
        if node.inputs and all(port.value in found for port in node.inputs):
            found.update(node.outputs)
    return found


def kernels(graph: Graph) -> list[Kernel]:
    if graph not in _MATCHED:
        _MATCHED[graph] = list(_match(graph))
    return _MATCHED[graph]


def _match(graph: Graph) -> Iterator[Kernel]:
    constant = constants(graph)
    yield from (_norm(norm, constant) for norm in norms(graph) if norm.affine(constant))
    yield from ([gelu.nodes] for gelu in gelus(graph))
    for node in graph.nodes:
        if node.schema and node.data and len(nodes := _around(node, constant)) > 1:
            yield [nodes]


def _norm(norm: Norm, constant: set[Value]) -> Kernel:
    """It is fused only with its gain. The residual sum in front joins it, as a Skip norm."""
    ends = _residual(norm.x, constant) + norm.affine(constant)[: 1 + norm.centered]
    if not norm.centered:
        return [norm.nodes + ends]
    # As under PyTorch's autocast, a Cast may follow the Sub, and another may precede the gain.
    centering = [n for n in norm.nodes if n in norm.means[1:] or n.role is Role.SUBTRACT]
    return [[node for node in norm.nodes if node not in centering], centering + ends]


def _residual(x: Value, constant: set[Value]) -> list[Node]:
    add = uncast(x).node
    return [add] if add and add.role is Role.ADD and constant.isdisjoint(add.data) else []


def _around(node: Node, constant: set[Value]) -> list[Node]:
    """The nodes of the kernel that this node is the core of."""
    result, nodes = node.outputs[0], [node]
    if node.operation is Operation.CONVOLUTION and constant.issuperset(node.data[1:]):
        while not nodes[-1].is_a(*ACTIVATIONS) and (
            after := _folds(nodes[-1].outputs[0], constant, *BIASES, Role.MULTIPLY, *ACTIVATIONS)
        ):
            nodes.append(after)
    elif node.operation is Operation.MATMUL and len(node.data) == 2:
        # With a bias it becomes a Gemm, if it has two axes or a fixed shape.
        fixed = result.shape is not None and (len(result.shape) == 2 or None not in result.shape)
        if fixed and (bias := _folds(result, constant, *BIASES)):
            nodes.append(bias)
    elif node.operation is Operation.SIGMOID:  # x * Sigmoid(x)
        if (product := sole_reader(result, Role.MULTIPLY)) and product in readers(node.data[0]):
            nodes.append(product)
    elif node.operation is Operation.LAYER_NORM:
        nodes += _residual(node.data[0], constant)
    return nodes


def _folds(value: Value, constant: set[Value], *kinds: Role | Operation) -> Node | None:
    node = sole_reader(value, *kinds)
    return node if node and sum(v not in constant for v in node.data) == 1 else None
