"""A pin for a language model's last product, whose result is too large to cast."""

from collections.abc import Iterator

from narrowcast.ir.graph import Operation, Role
from narrowcast.ir.traversal import VIEWS
from narrowcast.planning.analysis import Analysis, Pin, pin_node
from narrowcast.planning.fusions import constants
from narrowcast.planning.patterns import is_idle_cast
from narrowcast.reasons import Why

FEWEST_PRODUCTS = 20  # in a smaller model, one product is much of the work
WIDENING = 8  # how many times larger than its input a head's result is, at least
OF_THE_WEIGHTS = 0.25  # the least size of that result; a batch of two then pays for wide weights


def large_outputs(analysis: Analysis) -> Iterator[Pin]:
    """Writing logits in 16 bits and casting them moves twice the bytes of writing them wide.

    A wide product reads wider weights, though. So it does not pay for a few tokens, nor in a model
    with a cache, which runs one token at a time.
    """
    graph = analysis.graph
    products = sum(node.role is Role.PRODUCT for node in graph.nodes)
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
                yield from pin_node(node, Why.FEWER_CASTS)
