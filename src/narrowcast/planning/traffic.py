"""The bytes of activations that one call of a model moves, which bounds its speed on most devices.

They are counted on the graph that onnxruntime runs. Each kernel reads its float inputs and writes
its float outputs once, and a fused pattern is one kernel. Weights, nodes that read only constants,
nodes that only rename a buffer, and Casts that change nothing are free.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from narrowcast.ir.graph import Graph, Node, Port, Role, TypeVariable, Value
from narrowcast.ir.traversal import VIEWS, is_float
from narrowcast.planning.fusions import Kernel, constants, data_types, kernels
from narrowcast.planning.patterns import readers, uncast
from narrowcast.planning.plan import Plan

# Elements at realistic sizes. `Value.size` stands in for the missing.
type Sizes = Mapping[Value, int]


def traffic(plan: Plan, sizes: Sizes) -> int:
    """With the Casts that the plan adds, and without the fusions that they break up."""
    whole = (k for k in kernels(plan.graph) if all(_agree(plan, nodes) for nodes in k))
    run, total = _Run(plan.graph, whole), 0
    for value, port in run.accesses():
        format = plan.consumed(port) if port else plan.produced(value)
        total += sizes.get(value, value.size) * (format.itemsize if format else 0)
    for value in filter(run.is_buffer, plan.graph.values()):
        made = plan.produced(value)
        casts = (p.node for p in value.uses if p.node and p.node.role is Role.CAST)
        own = [plan.produced(result) for node in casts for result in node.outputs]
        for format in {*own, *map(plan.consumed, value.uses)} - {made}:
            widths = (end.itemsize for end in (made, format) if end and end.is_float)
            total += sizes.get(value, value.size) * sum(widths)
    return total


def variable_traffic(graph: Graph, sizes: Sizes) -> dict[TypeVariable, int]:
    """The bytes that each type variable of a node moves in its source format."""
    moved: Counter[TypeVariable] = Counter()
    for value, port in _Run(graph, kernels(graph)).accesses():
        if variable := port.variable if port else value.variable:
            moved[variable] += sizes.get(value, value.size) * variable.source.itemsize
    return dict(moved)


def _agree(plan: Plan, nodes: list[Node]) -> bool:
    return len(set(map(plan.converts, data_types(nodes)))) < 2


class _Run:
    """A graph in which the given patterns are fused."""

    def __init__(self, graph: Graph, fused: Iterable[Kernel]) -> None:
        self.graph, self.constant = graph, constants(graph)
        # Each node of a pattern stands for the pattern by its first node.
        self.first = {node: k[0][0] for k in fused for nodes in k for node in nodes}

    def is_buffer(self, value: Value) -> bool:
        """Whether the value is an activation that reaches memory."""
        kernel = self.first.get(maker) if (maker := uncast(value).node) else None
        inner = kernel and all(node and self.first.get(node) is kernel for node in readers(value))
        return not inner and value not in self.constant

    def accesses(self) -> Iterator[tuple[Value, Port | None]]:
        """Each read of floats with its port, and each write. Casts are left out."""
        held: set[tuple[Node, Value]] = set()  # what a kernel has read or made already
        for node in self.graph.nodes:
            if node.operation in VIEWS or node.role is Role.CAST:
                continue
            ends: list[tuple[Value, Port | None]] = [(port.value, port) for port in node.inputs]
            for value, port in (*ends, *((value, None) for value in node.outputs)):
                if (
                    is_float(value)
                    and (key := (self.first.get(node, node), uncast(value))) not in held
                ):
                    held.add(key)
                    if self.is_buffer(value):
                        yield value, port
