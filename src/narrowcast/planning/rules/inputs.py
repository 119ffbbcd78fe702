"""Static pins at the start of a network, where values may have any scale, or come back as state."""

from collections.abc import Iterator

from narrowcast.ir.graph import Node, Operation, Role, Value
from narrowcast.ir.traversal import (
    CARRIERS,
    LINEAR,
    NORMALIZERS,
    SCALING,
    SHIFTING,
    between,
    consumers,
    downstream,
    made_by,
    makers,
    results,
    upstream,
    with_weights,
)
from narrowcast.planning.analysis import MOST_FEATURES, Analysis, Origin, Pin, pin
from narrowcast.planning.rules.ranges import ACTIVATION_SPREAD
from narrowcast.reasons import Why

SCALE_FREE = {Role.GROWTH, Role.POWER, Role.LOG, Role.NORMALIZE, Role.NORMALIZE_IN_PLACE}
GATING = LINEAR | {Role.EXP, Role.BOUNDED}  # what makes the factor by which a state decays


def raw_inputs(analysis: Analysis) -> Iterator[Pin]:
    """An input may have any scale until it is normalised. Casting it after that costs no more."""
    raw, pinned = analysis.raw, []
    for node in analysis.graph.nodes:
        data = node.data
        stored = [analysis.constant[value] for value in data if value in analysis.constant]
        if not any(v in raw for v in data) or len(stored) + sum(v in raw for v in data) < len(data):
            continue
        prepares = node.role in SHIFTING or (stored and node.role in {*SCALING, Role.COMPARE})
        if prepares or node.role in NORMALIZERS:
            pinned.append(node)
            sensitive = (value for value in stored if _is_sensitive(analysis, value, node))
            yield from pin(sensitive, Why.RAW_INPUT)
    yield from pin(_with_lead_up(pinned, raw), Why.RAW_INPUT)


def first_products(analysis: Analysis) -> Iterator[Pin]:
    """A product that is squared, logged or normalised works at any scale of its input."""
    raw = analysis.raw

    def keeps_the_scale(node: Node) -> bool:
        is_bias = node.role is Role.ADD and any(
            len(v.shape or ()) == 1 and v.tensor for v in node.data
        )
        return is_bias or node.role is Role.SIGN or (node.role in CARRIERS and len(node.data) == 1)

    for node in analysis.graph.nodes_of(Role.PRODUCT):
        if any(value in raw for value in node.data):
            reach = downstream(node.outputs, keeps_the_scale)
            if ends := [
                n for n in consumers(reach) if n.role in SCALE_FREE or analysis.power(n) > 1
            ]:
                yield from pin(_with_lead_up([node, *ends], raw | reach), Why.RAW_INPUT)


def _with_lead_up(nodes: list[Node], within: dict[Value, None]) -> list[Node]:
    """The nodes, and those that make their operands among `within`."""
    operands = (value for node in nodes for value in node.data if value in within)
    before = upstream(operands, lambda n: n.role is not Role.PRODUCT and n.outputs[0] in within)
    return nodes + makers(value for value in before if value in within)


def _is_sensitive(analysis: Analysis, constant: Value, reader: Node) -> bool:
    """Whether rounding a constant harms some feature, although its overall error is small."""
    if not constant.variable or reader.role in NORMALIZERS:
        return False
    if (stats := analysis.stats[constant]).count > MOST_FEATURES:
        return False
    if reader.role in SCALING:
        return stats.smallest < constant.variable.target.smallest_subnormal * 16
    return stats.peak > ACTIVATION_SPREAD / 4 and stats.relative_error > 0


def distances(analysis: Analysis) -> Iterator[Pin]:
    """In x*x - 2xc + c*c, large terms cancel. With c rounded, the sum can even be negative."""
    sums_up = LINEAR | {Role.SUM}
    for square in analysis.graph.nodes:
        if not (square.data and (square.role is Role.GROWTH or analysis.power(square) > 1)):
            continue
        x = square.data[0]
        for product in (node for node in consumers([x]) if node.operation is Operation.MATMUL):
            first, second = (downstream(node.outputs, sums_up) for node in (square, product))
            sums = [v for v in first if v in second and v.node and v.node.role in SHIFTING]
            guarded = downstream(sums, {Role.MAXIMUM, Role.CLIP, Role.ROOT})
            if sums and (x in analysis.raw or any(made_by(v, Role.ROOT) for v in guarded)):
                terms = [v for v in upstream(sums, sums_up) if v in first or v in second]
                yield from pin(with_weights(makers(terms)), Why.DISTANCE)


def recurrences(analysis: Analysis) -> Iterator[Pin]:
    """State that is only scaled and added to is a sum over all steps, and so are its errors.

    A decay of 0.9999 is 1 in float16.
    """
    outputs = {port.value: port.variable for port in analysis.graph.outputs}
    for state, update in analysis.feedback.items():
        nodes = between([state], [update], {*LINEAR, Operation.MATMUL})
        if all(node.role in CARRIERS for node in nodes):
            continue
        cycle = {state, *results(nodes)}
        decays = (v for node in nodes if node.role in SCALING for v in node.data if v not in cycle)
        for gate in makers(upstream(decays, GATING)):
            if gate.role in GATING or analysis.origin[gate.outputs[0]] is Origin.CONSTANT:
                nodes.append(gate)
        yield from pin([*with_weights(nodes), state, outputs[update]], Why.RECURRENCE)
