"""The bytes of activations that one call of a model moves, which bounds its speed on most devices.

Each node reads its float inputs and writes its float outputs once, as in a runtime that fuses
nothing. Weights, nodes that read only constants, and nodes that only rename a buffer are free.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

from narrowcast.ir.graph import Graph, Node, Role, TypeVariable, Value
from narrowcast.ir.traversal import VIEWS, is_float
from narrowcast.planning.plan import Plan

type Sizes = Mapping[
    Value, int
]  # elements at realistic sizes; `Value.size` stands in for the missing


def traffic(plan: Plan, sizes: Sizes) -> int:
    """With the Casts that the plan adds, and without those of the model that it makes needless."""
    graph, total = plan.graph, 0
    constant = constants(graph)
    for node in _moving(graph, constant):
        if node.role is not Role.CAST:
            ends = [(port.value, plan.consumed(port)) for port in node.inputs]
        elif node.data and node.outputs and not _is_dropped(plan, node):
            ends = [(node.data[0], plan.produced(node.data[0]))]
        else:
            continue
        ends += [(value, plan.produced(value)) for value in node.outputs]
        total += sum(
            sizes.get(value, value.size) * format.itemsize
            for value, format in ends
            if format and format.is_float and value not in constant
        )
    for value in graph.values():
        if is_float(value) and value not in constant and (made := plan.produced(value)):
            others = {plan.consumed(port) for port in value.uses} - {made}
            widths = sum(made.itemsize + format.itemsize for format in others if format)
            total += sizes.get(value, value.size) * widths
    return total


def variable_traffic(graph: Graph, sizes: Sizes) -> dict[TypeVariable, int]:
    """The bytes that each type variable of a node moves in its source format."""
    moved: Counter[TypeVariable] = Counter()
    constant = constants(graph)
    for node in _moving(graph, constant):
        ends = [(port.value, port.variable) for port in node.inputs]
        for value, variable in (*ends, *((value, value.variable) for value in node.outputs)):
            if variable and variable.source.is_float and value not in constant:
                moved[variable] += sizes.get(value, value.size) * variable.source.itemsize
    return dict(moved)


def constants(graph: Graph) -> set[Value]:
    """The stored tensors, and what a runtime computes from them once, as it loads the model."""
    found = set(graph.stored)
    for node in graph.nodes:
        if node.inputs and all(port.value in found for port in node.inputs):
            found.update(node.outputs)
    return found


def _moving(graph: Graph, constant: set[Value]) -> Iterator[Node]:
    for node in graph.nodes:
        if node.operation not in VIEWS and not (node.outputs and node.outputs[0] in constant):
            yield node


def _is_dropped(plan: Plan, cast: Node) -> bool:
    before, after = cast.data[0], cast.outputs[0]
    changed = plan.converts(before.variable) or plan.converts(after.variable)
    return changed and plan.produced(before) is plan.produced(after)
