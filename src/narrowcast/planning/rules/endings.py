"""Static pins at the end of a network, where rounding would show in the answer itself."""

from collections import deque
from collections.abc import Iterable, Iterator

from narrowcast.ir.graph import Node, Role, Value
from narrowcast.ir.traversal import (
    CARRIERS,
    SHIFTING,
    downstream,
    is_float,
    is_plain,
    made_by,
    upstream,
)
from narrowcast.planning.analysis import MOST_FEATURES, Analysis, Origin, Pin, is_half, pin_node
from narrowcast.reasons import Reason, Why

# What is nearly free to keep wide: a share of all values, or else a number of elements.
FREE_SHARE, FREE_ELEMENTS = 0.01, 1 << 18
DEEPEST = 12  # nodes
SATURATING = frozenset({Role.BOUNDED, Role.SOFTMAX, Role.EXP})


def last_nodes(analysis: Analysis) -> Iterator[Pin]:
    """Scores near 1 would tie, and a box far from the origin would move by pixels.

    So what follows the last sigmoid, offset or label before a wide output or a choice stays wide.
    """
    graph, state = analysis.graph, set(analysis.feedback.values())
    ends = analysis.data_of(Role.RANK, Role.COMPARE)
    if analysis.policy.io != "convert":
        ends += [port.value for port in graph.outputs if port.value not in state]
    budget = max(
        FREE_SHARE * sum(analysis.size(v) for n in graph.nodes for v in n.outputs), FREE_ELEMENTS
    )
    tail = _tail(analysis, ends, 2 * budget)
    delicate = [node for node in tail if _is_delicate(analysis, node)]
    made = downstream((v for node in delicate for v in node.outputs), tail.__contains__)
    nodes = [node for node in tail if node.outputs[0] in made]
    if sum(analysis.size(node.outputs[0]) for node in nodes) > budget:
        return
    operands = [v for node in nodes for v in node.data if analysis.origin[v] < Origin.ACTIVATION]
    most = max(MOST_FEATURES, FREE_SHARE * sum(v.tensor.count for v in graph.stored if v.tensor))
    for value in upstream(operands, lambda node: node.role in CARRIERS):
        if value.node and value.node.role in CARRIERS:
            nodes.append(value.node)
        elif (stats := analysis.stats.get(value)) and stats.relative_error and stats.count <= most:
            only_here = all(port.node and is_plain(port.node) for port in value.uses)
            if only_here and is_half(value.variable):
                yield value.variable, Reason(Why.LAST_NODES)
    yield from (pin for node in nodes for pin in pin_node(node, Why.LAST_NODES))


def _tail(analysis: Analysis, ends: Iterable[Value], budget: float) -> dict[Node, None]:
    """The light nodes before the ends, nearest first, as far as the budget goes."""
    found: dict[Node, None] = {}
    pending = deque((value, 0) for value in ends)
    while pending:
        value, depth = pending.popleft()
        node = value.node
        if (
            not node
            or node in found
            or depth >= DEEPEST
            or not (is_float(value) and _is_light(node))
        ):
            continue
        if analysis.origin[value] is Origin.ACTIVATION and analysis.size(value) <= budget:
            found[node], budget = None, budget - analysis.size(value)
            pending += ((operand, depth + 1) for operand in node.data)
    return found


def _is_light(node: Node) -> bool:
    return is_plain(node) or node.role is Role.SOFTMAX


def _is_delicate(analysis: Analysis, node: Node) -> bool:
    origins = [analysis.origin.get(value) for value in node.data]
    if node.role in SHIFTING:
        is_bias = Origin.CONSTANT in origins and any(made_by(v, Role.PRODUCT) for v in node.data)
        return not is_bias and set(origins) != {Origin.ACTIVATION}
    return node.role in SATURATING or (node.role is Role.MOVE and Origin.POSITION in origins)


def ties(analysis: Analysis) -> Iterator[Pin]:
    """A peak is where a map equals its own maximum. Rounded, its neighbours would too."""
    for node in (node for node in analysis.graph.nodes if node.role is Role.COMPARE):
        differences = (v.node for v in node.data if v.node and v.node.role is Role.SUBTRACT)
        for compared in (node, *differences):
            sides = [v for v in compared.data if is_float(v) and analysis.origin[v] >= Origin.INPUT]
            if len(set(sides)) != 2:
                continue
            first, second = (_tail_values(side) for side in sides)
            if not first.keys().isdisjoint(second):
                makers = (value.node for value in first | second if value.node)
                for pinned in (node, compared, *makers):
                    yield from pin_node(pinned, Why.TIE)


def _tail_values(end: Value) -> dict[Value, None]:
    """Back to the results of the last products, which are among them."""
    found, layer = {end: None}, [end]
    for _ in range(2 * DEEPEST):
        nodes = (value.node for value in layer if value.node and _is_light(value.node))
        layer = [
            v for node in nodes for v in node.data if is_float(v) and v.node and v not in found
        ]
        layer = layer[:DEEPEST]
        found |= dict.fromkeys(layer)
    return found
