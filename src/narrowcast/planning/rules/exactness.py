"""Static pins for values that rounding would change in kind, not just in their last digits."""

from collections.abc import Iterable, Iterator

from narrowcast.ir.graph import Node, Operation, Role, Use, Value
from narrowcast.ir.traversal import (
    CARRIERS,
    SCALING,
    downstream,
    is_float,
    is_plain,
    made_by,
    makers,
    upstream,
)
from narrowcast.planning.analysis import Analysis, Origin, Pin, is_half, pin_node, pin_with_weights
from narrowcast.reasons import Reason, Why

EXACT_USES = {
    Use.SIZE: Why.INDEX,
    Use.INDEX: Why.INDEX,
    Use.BOUND: Why.INDEX,
    Use.COORDINATE: Why.COORDINATE,
    Use.SCALE: Why.SCALE,
}
PHASE_ARITHMETIC = CARRIERS | {Role.ADD, Role.MULTIPLY, Role.DIVIDE, Role.MODULO, Role.OTHER}
MIXER_WEIGHTS = 64  # a product with no more only mixes a few harmonics


def _exact(analysis: Analysis, seeds: Iterable[Value], why: Why) -> Iterator[Pin]:
    """Pin the arithmetic that makes the seeds, with its constants and the model's inputs."""

    def through(node: Node) -> bool:
        return is_plain(node) or analysis.origin[node.outputs[0]] is Origin.POSITION

    for value in upstream(filter(is_float, seeds), lambda n: through(n) and _reads_floats(n)):
        if value.node is None:
            yield value.variable if is_half(value.variable) else None, Reason(why)
        elif through(value.node):
            yield from pin_node(value.node, why)


def _reads_floats(node: Node) -> bool:
    return any(map(is_float, node.data))


def rounds(node: Node) -> bool:
    to_integer = node.role is Role.CAST and any(v.format and not is_float(v) for v in node.outputs)
    return (node.role is Role.ROUND or to_integer) and _reads_floats(node)


def exact_operands(analysis: Analysis) -> Iterator[Pin]:
    """A scale of 1/3 in float16 turns a size of 4 into 3. Coordinates and indices fare alike."""
    nodes = analysis.graph.nodes
    ports = [port for node in nodes for port in node.inputs if port.use in EXACT_USES]
    yield from (
        (port.variable, Reason(EXACT_USES[port.use])) for port in ports if is_half(port.variable)
    )
    for use, why in EXACT_USES.items():
        yield from _exact(analysis, (port.value for port in ports if port.use is use), why)
    yield from _exact(analysis, analysis.graph.scales, Why.SCALE)

    stepping = [node for node in nodes if rounds(node) or node.role in (Role.RANGE, Role.MODULO)]
    for node in stepping:
        yield from pin_node(node, Why.INDEX)
    yield from _exact(analysis, (v for node in stepping for v in node.data), Why.INDEX)


def angles(analysis: Analysis) -> Iterator[Pin]:
    """An input that is only passed to Sin is as good in 16 bits as any other. A multiple is not."""
    for node in (node for node in analysis.graph.nodes if node.role is Role.PERIODIC):
        if any(v.node and analysis.origin[v] < Origin.ACTIVATION for v in node.data):
            yield from pin_node(node, Why.ANGLE)
    exact = (v for v in analysis.data_of(Role.PERIODIC) if analysis.origin[v] < Origin.ACTIVATION)
    yield from _exact(analysis, (angle for angle in exact if angle.node), Why.ANGLE)


def predicted_lengths(analysis: Analysis) -> Iterator[Pin]:
    """A length that a network predicts and then rounds can flip on any error at all.

    Samples do not show that reliably, so everything that feeds such a length is left as it is.
    """
    sizes = analysis.used_as(Use.SIZE) + analysis.data_of(Role.RANGE)
    arithmetic = upstream(sizes, lambda node: is_plain(node) and node.role is not Role.COMPARE)
    rounded = [x for v in arithmetic if v.node and rounds(v.node) for x in v.node.data]
    predicted = [value for value in rounded if analysis.origin[value] is Origin.ACTIVATION]
    yield from _whole_predictor(predicted, Why.LENGTH)


def predicted_pitches(analysis: Analysis) -> Iterator[Pin]:
    """A vocoder's oscillator sums a predicted frequency to a phase of thousands of radians.

    So its predictor is left as it is, and so is its signal until the first real layer reads it.
    """

    def is_light(node: Node) -> bool:
        return is_plain(node) or any(v.tensor and v.size <= MIXER_WEIGHTS for v in node.data[1:2])

    for total in (node for node in analysis.graph.nodes if node.operation is Operation.RUNNING_SUM):
        if is_float(total.outputs[0]) and analysis.origin[total.outputs[0]] is Origin.ACTIVATION:
            phases = downstream(total.outputs, lambda node: node.role in PHASE_ARITHMETIC)
            waves = [
                p.node for v in phases for p in v.uses if p.node and p.node.role is Role.PERIODIC
            ]
            signal = downstream((value for node in waves for value in node.outputs), is_light)
            yield from _whole_predictor([v for node in waves for v in node.outputs], Why.PITCH)
            yield from pin_with_weights(makers(signal), Why.PITCH)


def _whole_predictor(results: Iterable[Value], why: Why) -> Iterator[Pin]:
    for value in upstream(results, lambda node: node.role is not Role.SHAPE):
        if value.node:
            yield from pin_node(value.node, why)
        elif value.tensor and is_half(value.variable):
            yield value.variable, Reason(why)


def positions(analysis: Analysis) -> Iterator[Pin]:
    """float16 counts exactly only to 2,048. Arithmetic on constants is folded, so it is free."""
    for node in analysis.graph.nodes:
        origins = [analysis.origin.get(value, Origin.CONSTANT) for value in node.data]
        highest = max(origins, default=Origin.CONSTANT)
        made = [analysis.origin[value] for value in node.outputs]
        # The product or quotient with an activation is what brings a position back into range.
        scaled = node.role in SCALING and Origin.POSITION in origins
        scaled = scaled and not any(value in analysis.rooted for value in node.data)
        if Origin.POSITION in made or scaled or (highest is Origin.POSITION and is_plain(node)):
            yield from pin_node(node, Why.POSITION)
        elif Origin.CONSTANT in made and is_plain(node) and node.role not in CARRIERS:
            yield from pin_node(node, Why.CONSTANT)


def quantized_products(analysis: Analysis) -> Iterator[Pin]:
    scales: list[Value] = []
    for node in analysis.graph.nodes:
        data = node.data
        if node.role is Role.PRODUCT and all(made_by(v, Role.DEQUANTIZE) for v in data[:2]):
            # Runtimes fuse this pattern into an integer kernel, and a Cast would break it up.
            yield from pin_node(node, Why.QUANTIZED)
            reason = Reason(Why.QUANTIZED)
            yield from ((v.variable, reason) for v in data if v.tensor and is_half(v.variable))
        elif node.role is Role.MULTIPLY:
            sums = [x for v in data if v.node and v.node.role is Role.CAST for x in v.node.data]
            scales += data if any(made_by(x, Role.INTEGER_PRODUCT) for x in sums) else []
    yield from _exact(analysis, scales, Why.SCALE)


def deliberate_casts(analysis: Analysis) -> Iterator[Pin]:
    """Exporters cast up around fragile arithmetic. In a float32 export both Casts do nothing."""
    casts = [n for n in analysis.graph.nodes if n.role is Role.CAST and _bits(n) != (0, 0)]
    opening = {node for node in casts if analysis.origin[node.outputs[0]] > Origin.POSITION}
    bracketed = upstream((node.data[0] for node in casts), lambda n: n.role is not Role.PRODUCT)
    raised: dict[Value, bool] = {}  # whether it was really narrower before
    for node in analysis.graph.nodes:
        data = node.data
        if node in opening:
            before, after = _bits(node)
            opens = before == after and data[0] not in raised and node.outputs[0] in bracketed
            if before < after or opens:
                raised[node.outputs[0]] = before < after
            continue
        widened = any(map(raised.get, data))
        if node.role is Role.PRODUCT:
            if not (widened and all(raised.get(v) or _stored_narrow(analysis, v) for v in data)):
                continue
        elif not (widened or (any(v in raised for v in data) and node.outputs[0] in bracketed)):
            continue
        if node.role not in CARRIERS:
            yield from pin_node(node, Why.UPCAST)
        raised |= dict.fromkeys(filter(is_float, node.outputs), widened)


def _bits(cast: Node) -> tuple[int, int]:
    """The widths before and after a Cast between floats; zeros for any other Cast."""
    formats = [value.format for value in (*cast.data[:1], *cast.outputs)]
    widths = [format.bits for format in formats if format and format.is_float]
    return (widths[0], widths[1]) if len(widths) == 2 else (0, 0)


def _stored_narrow(analysis: Analysis, value: Value) -> bool:
    behind = upstream([value], lambda node: node.role in CARRIERS)
    stored = [v.format for v in behind if v.tensor and v.format]
    constant = analysis.origin[value] is Origin.CONSTANT
    return constant and bool(stored) and all(format.bits <= 16 for format in stored)
