"""Static pins for patterns of operators whose inner values leave the target's range."""

from collections.abc import Iterator, Mapping
from enum import IntEnum

from narrowcast.devices.effects import Effect
from narrowcast.ir.graph import Node, Operation, Role, Use, Value
from narrowcast.ir.traversal import (
    CARRIERS,
    LINEAR,
    NORMALIZERS,
    SCALING,
    SHIFTING,
    between,
    is_float,
    is_plain,
    makers,
    upstream,
)
from narrowcast.numeric.formats import FLOAT16
from narrowcast.planning.analysis import BOUNDING, Analysis, Origin, Pin, is_half, pin
from narrowcast.planning.bounds import SMALLEST_MASK, Bounds
from narrowcast.reasons import Reason, Why

LARGEST_EPSILON = 1e-3  # a larger constant in a sum or a bound is an ordinary number
LONG_SUM = 256  # terms; bfloat16 counts exactly up to here
GUARDS = frozenset({Role.ADD, Role.MAXIMUM, Role.MINIMUM, Role.CLIP})  # keep a value off a pole
SETTLING = BOUNDING | NORMALIZERS | {Role.LOG, Role.RANK, Role.ROOT, Role.RECIPROCAL}
# These can overflow inside the node, whatever becomes of their result.
REDUCING = frozenset({Role.SUM, Role.MEAN, Role.GROWTH, Role.NORMALIZE_IN_PLACE})


class Hazard(IntEnum):
    """Why a value needs a wide format. Each kind affects more targets than the one before it."""

    NONE = 0
    SHORT_RANGE = 1  # only formats with a range like float16's
    LONG_SUM = 2  # all 16-bit formats
    VANISHING = 3  # an epsilon that is zero in the target, even if that is float32

    def pins(self, node: Node, reason: Reason) -> Iterator[Pin]:
        for variable in node.variables:
            half = is_half(variable) and (
                self is Hazard.LONG_SUM or variable.target.max <= FLOAT16.max
            )
            if half or (self is Hazard.VANISHING and variable.source.is_float):
                yield variable, reason


def _logged(analysis: Analysis) -> Mapping[Value, None]:
    """The values on their way into a logarithm."""
    return upstream(analysis.data_of(Role.LOG), CARRIERS | GUARDS)


def masks(analysis: Analysis) -> Iterator[Pin]:
    """In 16 bits, a large term rounds away the scores that it is added to, or overflows.

    Such a term is a mask, a position times a slope, or anything that the caller passes in. It stays
    wide from where it is made to the Softmax, or to the attention operator that reads it.
    """
    bounds, linear = Bounds(), LINEAR | {Role.MAXIMUM}
    logits = analysis.data_of(Role.SOFTMAX, Role.EXP) + analysis.used_as(Use.MASK)
    on_the_way = upstream(logits, linear)
    nodes = [
        node
        for node in analysis.graph.nodes
        if node.role is Role.SOFTMAX
        or any(port.use is Use.MASK for port in node.inputs)
        or (node.role in linear and any(value in on_the_way for value in node.outputs))
    ]
    terms = [v for node in nodes for v in _added_terms(analysis, node) if bounds.may_be_large(v)]
    made = upstream(terms, lambda node: is_plain(node) and bounds.may_be_large(node.outputs[0]))
    yield from pin((n for n in makers(filter(bounds.may_be_large, made)) if is_plain(n)), Why.MASK)
    given = upstream(terms, linear - SCALING | {Role.SIGN})
    yield from pin((value for value in analysis.graph.inputs if value in given), Why.MASK)

    stats = {value: analysis.stats_of(value) for value in on_the_way if is_float(value)}
    large = {value for value, found in stats.items() if found and found.peak >= SMALLEST_MASK}
    large.update(terms)
    for node in nodes:
        operands = [port.value for port in node.inputs if port.use in (Use.DATA, Use.MASK)]
        if any(value in large and not value.safe for value in operands):
            yield from pin([node], Why.MASK)
            large.update(node.outputs if node.role in linear else ())


def _added_terms(analysis: Analysis, node: Node) -> list[Value]:
    """What the node adds to activations, other than activations and constants."""
    terms = [port.value for port in node.inputs if port.use is Use.MASK]
    if node.role in SHIFTING and Origin.ACTIVATION in map(analysis.origin.get, node.data):
        terms += node.data
    return [v for v in terms if analysis.origin.get(v) in (Origin.INPUT, Origin.POSITION)]


def until_division(analysis: Analysis) -> Iterator[Pin]:
    """Squares, exponentials, epsilons and long sums stay wide up to what makes them small again."""
    graph, logged = analysis.graph, _logged(analysis)

    def settles(node: Node) -> bool:
        return node.role in SETTLING or node.role is Role.DIVIDE or _inverts(analysis, node)

    def passes_on(node: Node) -> bool:
        # A product does only on the way to a logarithm, as a mel filter bank does.
        return is_plain(node) or (node.role is Role.PRODUCT and node.outputs[0] in logged)

    # A hazard is followed only towards a place where staying wide helps: a node that makes it
    # small again, as even a mean may, or an output.
    ends = (node for node in graph.nodes if settles(node) or node.role is Role.MEAN)
    seeds = [value for node in ends for value in node.data]
    unsettled = upstream(seeds + [port.value for port in graph.outputs], passes_on)
    hazards: dict[Value, Hazard] = {}
    grown: set[Value] = set()  # squares or exponentials, which a mean does not bring back
    inverted: set[Value] = set()  # the division is complete only at the product that follows
    for node in graph.nodes:
        data = node.data
        if not any(map(is_float, data)) or not (passes_on(node) or settles(node)):
            continue
        safe = all(value.safe or value in analysis.saturating for value in node.outputs)
        own = Hazard.NONE if safe else _hazard(analysis, node)
        incoming = [hazards[value] for value in data if value in hazards]
        leads_on = node.role in REDUCING or any(value in unsettled for value in node.outputs)
        completes = any(value in inverted for value in data)
        if not (((own or incoming) and leads_on) or (incoming and (settles(node) or completes))):
            continue
        hazard = max([own, *incoming])
        grows = own not in (Hazard.NONE, Hazard.LONG_SUM) or any(v in grown for v in data)
        yield from hazard.pins(node, Reason(Why.SQUARE if grows else Why.LONG_SUM))
        results = list(filter(is_float, node.outputs))
        if _inverts(analysis, node) or (completes and node.role in CARRIERS | {Role.ROOT}):
            inverted.update(results)
        elif completes or _ends(analysis, node, grows):
            continue
        hazards |= dict.fromkeys(results, hazard)
        grown.update(results if grows else ())


def variances(analysis: Analysis) -> Iterator[Pin]:
    """A kernel that rounds the variance needs a run to show that the largest square would fit.

    The largest element lies several deviations out, which leaves a margin for other inputs.
    """
    for node in analysis.graph.nodes_of(Role.NORMALIZE):
        if Effect.VARIANCE in analysis.device.effects(node):
            seen = analysis.ranges.get(node.data[0])
            if not seen or seen.peak**2 > FLOAT16.max:
                yield from Hazard.SHORT_RANGE.pins(node, Reason(Why.VARIANCE, analysis.device.name))


def long_softmaxes(analysis: Analysis) -> Iterator[Pin]:
    """Over a dynamic axis, such as a picture's pixels, a float16 sum of weights can overflow.

    Attention is exempt: no context is both so long and so evenly weighted.
    """
    for node in analysis.graph.nodes_of(Role.SOFTMAX):
        if node.terms is None and Effect.SUM in analysis.device.effects(node):
            before = makers(upstream(node.data, LINEAR | {Role.BOUNDED}))
            factors = (maker.data[:2] for maker in before if maker.operation is Operation.MATMUL)
            if all(Origin.CONSTANT in map(analysis.origin.get, pair) for pair in factors):
                yield from pin([node], Why.LONG_SUM)


def _is_long_sum(analysis: Analysis, node: Node) -> bool:
    """A device that sums in float32 needs only the result to fit, which a run can show.

    For a mean the whole sum and the count must fit too, as kernels round both before they divide.
    """
    sums_wide = node.schema and Effect.SUM not in analysis.device.effects(node)
    if sums_wide and node in analysis.centering:
        return False  # runtimes fuse it into a norm, as `fusions` has it
    if node.terms is None or node.terms <= LONG_SUM:
        return node.terms is None
    seen = analysis.ranges.get(node.outputs[0])
    count = node.terms if node.role is Role.MEAN else 1
    fits = seen and max(seen.peak * seen.headroom, 1) * count <= FLOAT16.max
    return not (fits and sums_wide and analysis.origin[node.data[0]] is Origin.ACTIVATION)


def _hazard(analysis: Analysis, node: Node) -> Hazard:
    data = node.data
    if node.role in (Role.SUM, Role.MEAN):
        return Hazard.LONG_SUM if _is_long_sum(analysis, node) else Hazard.NONE
    if node.role in GUARDS:
        numbers = {v: f.peak for v in data if (f := analysis.stats_of(v)) and f.lowest == f.highest}
        if any(
            peak < 1 and analysis.constant[v] in analysis.unrepresentable
            for v, peak in numbers.items()
        ):
            return Hazard.VANISHING
        gaps = (gap for peak in numbers.values() for gap in (peak, 1 - peak))
        grows = any(0 < gap <= LARGEST_EPSILON for gap in gaps)
    else:
        inside = node.role in (Role.EXP, Role.GROWTH, Role.NORMALIZE_IN_PLACE)
        grows = inside or analysis.power(node) > 1
    return Hazard.SHORT_RANGE if grows else Hazard.NONE


def _inverts(analysis: Analysis, node: Node) -> bool:
    """Whether the node takes a reciprocal, which is the first half of a division."""
    if node.role is Role.DIVIDE:
        return analysis.origin.get(node.data[0]) is Origin.CONSTANT
    return analysis.power(node) < 0


def _ends(analysis: Analysis, node: Node, grown: bool) -> bool:
    """Whether the result is of ordinary size again. Squares divided by a count are not."""
    if node.role is Role.DIVIDE:
        return not grown or analysis.origin[node.data[-1]] > Origin.POSITION
    if node.role is Role.MEAN:
        return not grown
    return node.role in SETTLING and node.role is not Role.ROOT


def logged_probabilities(analysis: Analysis) -> Iterator[Pin]:
    """A small probability is zero in float16, and its logarithm infinite."""
    logged, small = _logged(analysis), set[Value]()
    for node in analysis.graph.nodes:
        on_the_way = any(value in logged for value in node.outputs)
        starts = on_the_way and node.role in (Role.SOFTMAX, Role.BOUNDED)
        if starts or ((on_the_way or node.role is Role.LOG) and not small.isdisjoint(node.data)):
            yield from Hazard.SHORT_RANGE.pins(node, Reason(Why.PROBABILITY))
            small.update(node.outputs if node.role is not Role.LOG else ())


def loop_accumulators(analysis: Analysis) -> Iterator[Pin]:
    """A loop's state that plain arithmetic updates is a long sum, or a counter that gets stuck."""
    for entry in analysis.graph.nodes_of(Role.CARRY):
        cycle = between(filter(is_float, entry.outputs), entry.data[1:], LINEAR - {Role.CARRY})
        if any(node.role not in CARRIERS for node in cycle):
            yield from pin([entry, *cycle], Why.LOOP)
