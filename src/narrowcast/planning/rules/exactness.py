"""Static pins for values that rounding would change in kind, not just in their last digits."""

from collections.abc import Iterable, Iterator

from narrowcast.ir.graph import Node, Operation, Role, Use, Value
from narrowcast.ir.traversal import (
    CARRIERS,
    SCALING,
    consumers,
    downstream,
    is_float,
    is_plain,
    made_by,
    makers,
    results,
    upstream,
    with_weights,
)
from narrowcast.planning.analysis import Analysis, Origin, Pin, pin
from narrowcast.reasons import Why

EXACT_USES = {
    Use.SIZE: Why.INDEX,
    Use.INDEX: Why.INDEX,
    Use.BOUND: Why.INDEX,
    Use.COORDINATE: Why.COORDINATE,
    Use.SCALE: Why.SCALE,
}
PHASE_ARITHMETIC = CARRIERS | {Role.ADD, Role.MULTIPLY, Role.DIVIDE, Role.MODULO, Role.OTHER}
MIXER_WEIGHTS = 64  # a product with no more only mixes a few harmonics


def _making(analysis: Analysis, seeds: Iterable[Value]) -> list[Node | Value]:
    """The arithmetic that makes the seeds, with its constants and the model's inputs."""

    def through(node: Node) -> bool:
        return is_plain(node) or analysis.origin[node.outputs[0]] is Origin.POSITION

    found = upstream(filter(is_float, seeds), lambda node: through(node) and _reads_floats(node))
    return [value.node or value for value in found if not value.node or through(value.node)]


def _reads_floats(node: Node) -> bool:
    return any(map(is_float, node.data))


def rounds(node: Node) -> bool:
    to_integer = node.role is Role.CAST and any(v.format and not is_float(v) for v in node.outputs)
    return (node.role is Role.ROUND or to_integer) and _reads_floats(node)


def exact_operands(analysis: Analysis) -> Iterator[Pin]:
    """A scale of 1/3 in float16 turns a size of 4 into 3. Coordinates and indices fare alike."""
    nodes = analysis.graph.nodes
    ports = [port for node in nodes for port in node.inputs if port.use in EXACT_USES]
    yield from (found for p in ports for found in pin([p.variable], EXACT_USES[p.use]))
    for use, why in EXACT_USES.items():
        yield from pin(_making(analysis, (port.value for port in ports if port.use is use)), why)
    yield from pin(_making(analysis, analysis.graph.scales), Why.SCALE)
    stepping = [node for node in nodes if rounds(node) or node.role in (Role.RANGE, Role.MODULO)]
    yield from pin(stepping + _making(analysis, (v for n in stepping for v in n.data)), Why.INDEX)


def angles(analysis: Analysis) -> Iterator[Pin]:
    """An input that is only passed to Sin is as good in 16 bits as any other. A multiple is not."""
    computed = (value for value in analysis.data_of(Role.PERIODIC) if value.node)
    exact = [value for value in computed if analysis.origin[value] < Origin.ACTIVATION]
    waves = [node for node in consumers(exact) if node.role is Role.PERIODIC]
    return pin(waves + _making(analysis, exact), Why.ANGLE)


def predicted_lengths(analysis: Analysis) -> Iterator[Pin]:
    """A length that a network predicts and then rounds can flip on any error at all.

    Samples do not show that reliably, so everything that feeds such a length is left as it is.
    """
    sizes = analysis.used_as(Use.SIZE) + analysis.data_of(Role.RANGE)
    arithmetic = upstream(sizes, lambda node: is_plain(node) and node.role is not Role.COMPARE)
    rounded = [x for v in arithmetic if v.node and rounds(v.node) for x in v.node.data]
    predicted = [value for value in rounded if analysis.origin[value] is Origin.ACTIVATION]
    return pin(_whole_predictor(predicted), Why.LENGTH)


def predicted_pitches(analysis: Analysis) -> Iterator[Pin]:
    """A vocoder's oscillator sums a predicted frequency to a phase of thousands of radians.

    So its predictor is left as it is, and so is its signal until the first real layer reads it.
    """

    def is_light(node: Node) -> bool:
        return is_plain(node) or any(v.tensor and v.size <= MIXER_WEIGHTS for v in node.data[1:2])

    for total in results(analysis.graph.nodes_of(Operation.RUNNING_SUM)):
        if is_float(total) and analysis.origin[total] is Origin.ACTIVATION:
            phases = downstream([total], PHASE_ARITHMETIC)
            waves = results(node for node in consumers(phases) if node.role is Role.PERIODIC)
            signal = with_weights(makers(downstream(waves, is_light)))
            yield from pin([*_whole_predictor(waves), *signal], Why.PITCH)


def _whole_predictor(predictions: Iterable[Value]) -> list[Node | Value]:
    found = upstream(predictions, lambda node: node.role is not Role.SHAPE)
    return [value.node or value for value in found if value.node or value.tensor]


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
            yield from pin([node], Why.POSITION)
        elif Origin.CONSTANT in made and is_plain(node) and node.role not in CARRIERS:
            yield from pin([node], Why.CONSTANT)


def quantized_products(analysis: Analysis) -> Iterator[Pin]:
    scales: list[Value] = []
    for node in analysis.graph.nodes:
        data = node.data
        if node.role is Role.PRODUCT and all(made_by(v, Role.DEQUANTIZE) for v in data[:2]):
            # Runtimes fuse this pattern into an integer kernel, and a Cast would break it up.
            yield from pin([node, *(value for value in data if value.tensor)], Why.QUANTIZED)
        elif node.role is Role.MULTIPLY:
            sums = [x for v in data if v.node and v.node.role is Role.CAST for x in v.node.data]
            scales += data if any(made_by(x, Role.INTEGER_PRODUCT) for x in sums) else []
    yield from pin(_making(analysis, scales), Why.SCALE)


def deliberate_casts(analysis: Analysis) -> Iterator[Pin]:
    """Exporters cast up around fragile arithmetic. In a float32 export both Casts do nothing."""
    casts = [node for node in analysis.graph.nodes_of(Role.CAST) if _bits(node) != (0, 0)]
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
            yield from pin([node], Why.UPCAST)
        raised |= dict.fromkeys(filter(is_float, node.outputs), widened)


def _bits(cast: Node) -> tuple[int, int]:
    """The widths before and after a Cast between floats; zeros for any other Cast."""
    formats = [value.format for value in (*cast.data[:1], *cast.outputs)]
    widths = [format.bits for format in formats if format and format.is_float]
    return (widths[0], widths[1]) if len(widths) == 2 else (0, 0)


def _stored_narrow(analysis: Analysis, value: Value) -> bool:
    behind = upstream([value], CARRIERS)
    stored = [v.format for v in behind if v.tensor and v.format]
    constant = analysis.origin[value] is Origin.CONSTANT
    return constant and bool(stored) and all(format.bits <= 16 for format in stored)
