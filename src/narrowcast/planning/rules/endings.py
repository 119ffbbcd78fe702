"""Pins at the end of a network, where rounding would show in the answer, or a Cast is dear."""

import math
from collections import deque
from collections.abc import Iterable, Iterator

from narrowcast.ir.graph import Node, Operation, Role, Value
from narrowcast.ir.traversal import (
    CARRIERS,
    SHIFTING,
    VIEWS,
    downstream,
    is_float,
    is_plain,
    made_by,
    makers,
    results,
    upstream,
)
from narrowcast.planning.analysis import MOST_FEATURES, Analysis, Origin, Pin, pin
from narrowcast.planning.fusions import constants
from narrowcast.planning.patterns import is_idle_cast, tests_for_peaks
from narrowcast.reasons import Why

# What is nearly free to keep wide: a share of all values, or else a number of elements.
FREE_SHARE, FREE_ELEMENTS = 0.01, 1 << 18
DEEPEST = 12  # nodes; without a limit, an ending would follow residual sums to the first layer
SATURATING = frozenset({Role.BOUNDED, Role.SOFTMAX, Role.EXP})
FEWEST_PRODUCTS = 20  # in a smaller model, one product is much of the work
WIDENING = 8  # how many times larger than its input a head's result is, at least
OF_THE_WEIGHTS = 0.25  # the least size of that result; a batch of two then pays for wide weights


def last_nodes(analysis: Analysis) -> Iterator[Pin]:
    """Scores near 1 would tie, and a box far from the origin would move by pixels.

    So what follows the last sigmoid, offset or label before a wide output or a choice stays wide.
    """
    graph, state = analysis.graph, set(analysis.feedback.values())
    ends = analysis.data_of(Role.RANK, Role.COMPARE)
    if analysis.policy.io != "convert":
        ends += [port.value for port in graph.outputs if port.value not in state]
    budget = max(FREE_SHARE * sum(map(analysis.size, results(graph.nodes))), FREE_ELEMENTS)
    tail = _tail(analysis, ends, 2 * budget)
    delicate = [node for node in tail if _is_delicate(analysis, node)]
    made = downstream(results(delicate), tail.__contains__)
    nodes = [node for node in tail if node.outputs[0] in made]
    if sum(analysis.size(node.outputs[0]) for node in nodes) > budget:
        return
    operands = [v for node in nodes for v in node.data if analysis.origin[v] < Origin.ACTIVATION]
    most = max(MOST_FEATURES, FREE_SHARE * sum(v.tensor.count for v in graph.stored if v.tensor))
    for value in upstream(operands, CARRIERS):
        if value.node and value.node.role in CARRIERS:
            nodes.append(value.node)
        elif (stats := analysis.stats.get(value)) and stats.relative_error and stats.count <= most:
            only_here = all(port.node and is_plain(port.node) for port in value.uses)
            yield from pin([value] if only_here else [], Why.LAST_NODES)
    yield from pin(nodes, Why.LAST_NODES)


def _tail(analysis: Analysis, ends: Iterable[Value], budget: float) -> dict[Node, None]:
    """The light nodes before the ends, nearest first, as far as the budget goes."""
    found: dict[Node, None] = {}
    pending = deque((value, 0) for value in ends)
    while pending:
        value, depth = pending.popleft()
        node = value.node
        if not (node and node not in found and depth < DEEPEST and is_float(value)):
            continue
        if not (is_plain(node) or node.role is Role.SOFTMAX):
            continue
        if analysis.origin[value] is Origin.ACTIVATION and analysis.size(value) <= budget:
            found[node], budget = None, budget - analysis.size(value)
            pending += ((operand, depth + 1) for operand in node.data)
    return found


def _is_delicate(analysis: Analysis, node: Node) -> bool:
    origins = [analysis.origin.get(value) for value in node.data]
    if node.role in SHIFTING:
        is_bias = Origin.CONSTANT in origins and any(made_by(v, Role.PRODUCT) for v in node.data)
        return not is_bias and set(origins) != {Origin.ACTIVATION}
    return node.role in SATURATING or (node.role is Role.MOVE and Origin.POSITION in origins)


def ties(analysis: Analysis) -> Iterator[Pin]:
    """A peak is where a map equals its own maximum. Rounded, its neighbours would too."""
    for node in analysis.graph.nodes_of(Role.COMPARE):
        differences = (maker for maker in makers(node.data) if maker.role is Role.SUBTRACT)
        for test in filter(tests_for_peaks, (node, *differences)):
            tail = [test, *_tail(analysis, test.data, math.inf)]
            last_products = makers(v for n in tail for v in n.data if is_float(v))
            yield from pin([node, *tail, *last_products], Why.TIE)


def large_outputs(analysis: Analysis) -> Iterator[Pin]:
    """Writing logits in 16 bits and casting them moves twice the bytes of writing them wide.

    A wide product reads wider weights, though. So it does not pay for a few tokens, nor in a model
    with a cache, which runs one token at a time.
    """
    graph = analysis.graph
    products = len(graph.nodes_of(Role.PRODUCT))
    if analysis.policy.io == "convert" or products < FEWEST_PRODUCTS or analysis.state:
        return
    constant = constants(graph)
    for port in graph.outputs:
        value = port.value
        while (node := value.node) and (node.operation in VIEWS or is_idle_cast(node)):
            if len(node.data) != 1:
                break
            value = node.data[0]
        if node and node.operation is Operation.MATMUL and constant.intersection(node.data[1:2]):
            logits, states = (analysis.sizes.get(v, 0) for v in (value, node.data[0]))
            pays = logits > WIDENING * states and logits >= OF_THE_WEIGHTS * node.data[1].size
            if pays and len(value.uses) == 1:
                yield from pin([node], Why.FEWER_CASTS)
