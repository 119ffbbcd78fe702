"""Static pins for values that may leave the target's range."""

import math
from collections.abc import Iterator, Mapping

from narrowcast.numeric.formats import FLOAT16
from narrowcast.precision.analysis import (
    BOUNDING,
    CARRIERS,
    NORMALIZERS,
    Analysis,
    Origin,
    Pin,
    is_float,
    is_half,
    is_plain,
    pin_node,
    upstream,
)
from narrowcast.precision.graph import Node, Role, Use, Value
from narrowcast.precision.survival import objection

ACTIVATION_SPREAD = 64  # how far from 1 ordinary activations are taken to lie
LARGEST_EPSILON = 1e-3
SMALLEST_MASK = 1e3
LONG_SUM = 256
RESETTING = BOUNDING | NORMALIZERS | {Role.LOG, Role.EXP, Role.RANK, Role.SHAPE}
SETTLING = (RESETTING | {Role.ROOT, Role.RECIPROCAL}) - {Role.EXP, Role.SHAPE}
SUM, GROWN, INVERTED = "long sum", "square, exponential or epsilon", "inverted"


def misfits(analysis: Analysis) -> dict[Value, str]:
    """The stored floats that do not survive, and why."""
    options = analysis.graph.options
    divisors = [node.data[-1] for node in analysis.graph.nodes if node.role is Role.DIVIDE]
    divisors += analysis.data_of(Role.RECIPROCAL, Role.LOG) + analysis.used_as(Use.VARIANCE)
    judged_singly = upstream(divisors, lambda n: n.role in CARRIERS | {Role.ADD, Role.ROOT})
    found = {}
    for value, fit in analysis.fits.items():
        if (unit := value.unit) and is_float(value):
            reason = objection(fit, unit.source, unit.target, options)
            if value in judged_singly and fit.smallest < unit.target.smallest_normal / 4:
                reason = reason or f"a divisor underflows {unit.target}"
            if reason:
                found[value] = reason
    return found


def range_pins(analysis: Analysis, misfit: Mapping[Value, str], measured: bool) -> Iterator[Pin]:
    yield from ((value.unit, reason) for value, reason in misfit.items())
    yield from _masks(analysis)
    yield from _until_division(analysis)
    yield from _until_in_range(analysis, misfit, measured)


def _until_in_range(
    analysis: Analysis, misfit: Mapping[Value, str], measured: bool
) -> Iterator[Pin]:
    """Follow the magnitude of extreme constants, taking ordinary activations to be about 1."""
    wild = {value: analysis.fits[value].peak for value in misfit}
    proven = set(misfit)  # the others stem from constants that are large, but fit

    def magnitude(value: Value) -> float:
        fit = analysis.fit(value)
        return wild.get(value) or (fit.peak if fit else 0) or 1.0

    for node in analysis.graph.nodes:
        units = [unit for unit in node.units if unit.source.is_float]
        operands = [port.value for port in node.inputs]
        tainted = [value for value in operands if value in wild]
        scaled = node.role in (Role.MULTIPLY, Role.DIVIDE) and any(map(analysis.fit, operands))
        if not units or not (tainted or scaled) or node.role is Role.SHAPE:
            continue
        certain = any(value in proven for value in tainted)
        stored = any(analysis.constant.get(value) in misfit for value in tainted)
        doubtful = not certain or (measured and all(wild[value] < 1 for value in tainted))
        if node.role is Role.PRODUCT and doubtful and not stored:
            continue
        target = units[0].target
        result = _magnitude(analysis, node, [magnitude(value) for value in node.data])
        too_large = result > target.max / ACTIVATION_SPREAD
        too_small = result < target.smallest_normal * ACTIVATION_SPREAD / 4
        if tainted or too_large or (too_small and node.role is Role.DIVIDE):
            yield from ((unit, "follows a constant of extreme size") for unit in units)
        copies_misfit = certain and node.role in CARRIERS and node.outputs[0] in analysis.constant
        # A measurement shows what leaves a product better than this estimate does.
        leaves_product = measured and node.role is Role.PRODUCT
        if copies_misfit or ((too_large or (too_small and certain)) and not leaves_product):
            floats = list(filter(is_float, node.outputs))
            wild |= dict.fromkeys(floats, result)
            proven.update(floats if certain else ())


def _magnitude(analysis: Analysis, node: Node, sizes: list[float]) -> float:
    if node.role in RESETTING or not sizes:
        return 1.0
    if node.role in (Role.MULTIPLY, Role.PRODUCT):
        return max([math.prod(sizes[:2]), *sizes[2:]])
    if node.role is Role.DIVIDE:
        return sizes[0] / sizes[-1]
    if node.role is Role.MINIMUM or (node.role is Role.CLIP and len(sizes) > 1):
        return sizes[0]  # an extreme bound stands for no bound
    powers = {Role.ROOT: 0.5, Role.RECIPROCAL: -1.0, Role.POWER: _exponent(analysis, node)}
    if node.role in powers:
        return math.exp(min(max(math.log(sizes[0]) * powers[node.role], -700), 700))
    return max(sizes)


def _exponent(analysis: Analysis, node: Node) -> float:
    fit = analysis.fit(node.inputs[-1].value) if node.role is Role.POWER else None
    return fit.highest if fit else 2.0


def _masks(analysis: Analysis) -> Iterator[Pin]:
    """A large mask swallows the scores that it is added to, and a fully masked row turns NaN."""
    linear = CARRIERS | {Role.ADD, Role.SUBTRACT, Role.MULTIPLY, Role.DIVIDE, Role.MAXIMUM}
    logits = analysis.data_of(Role.SOFTMAX, Role.EXP) + analysis.used_as(Use.MASK)
    before_softmax = upstream(logits, lambda node: node.role in linear)
    masked = {
        value
        for value in before_softmax
        if (fit := analysis.fit(value)) and is_float(value) and fit.peak >= SMALLEST_MASK
    }
    for node in analysis.graph.nodes:
        ends = node.role is Role.SOFTMAX
        if not (ends or (node.role in linear and any(v in before_softmax for v in node.outputs))):
            continue
        origins = {analysis.origin.get(value) for value in node.data}
        from_caller = node.role is Role.ADD and {Origin.INPUT, Origin.ACTIVATION} <= origins
        if from_caller or any(value in masked for value in node.data):
            yield from pin_node(node, "additive mask")
            masked.update(() if ends else node.outputs)


def _until_division(analysis: Analysis) -> Iterator[Pin]:
    """Squares, exponentials, epsilons and long sums stay wide up to what makes them small again."""
    graph = analysis.graph

    def settles(node: Node) -> bool:
        return node.role in SETTLING or node.role is Role.DIVIDE or _inverts(analysis, node)

    seeds = [value for node in graph.nodes if settles(node) for value in node.data]
    unsettled = upstream(seeds + [port.value for port in graph.outputs], is_plain)
    states: dict[Value, str] = {}
    for node in graph.nodes:
        if not any(map(is_float, node.data)):
            continue
        incoming = {states[value] for value in node.data if value in states}
        own = _hazard(analysis, node)
        leads_on = any(value in unsettled for value in node.outputs)
        carried = incoming and (settles(node) or INVERTED in incoming or leads_on)
        inside = node.role in (Role.SUM, Role.MEAN, Role.GROWTH, Role.NORMALIZE_IN_PLACE)
        if node.role in (Role.PRODUCT, Role.SHAPE) or not (
            carried or (own and (leads_on or inside))
        ):
            continue
        kinds = incoming | {own}
        kind = SUM if kinds <= {SUM, ""} else GROWN
        # Only sums trouble a target that has float32's range.
        for unit in filter(is_half, node.units):
            if kind is SUM or unit.target.max <= FLOAT16.max:
                yield unit, f"{kind}, up to its division"
        if state := _next_state(analysis, node, kind, INVERTED in incoming):
            states |= dict.fromkeys(filter(is_float, node.outputs), state)


def _hazard(analysis: Analysis, node: Node) -> str:
    data = node.data
    if node.role in (Role.SUM, Role.MEAN):
        return SUM if node.terms is None or node.terms > LONG_SUM else ""
    if node.role in (Role.ADD, Role.MAXIMUM, Role.CLIP):
        fits = filter(None, map(analysis.fit, data))
        grows = any(0 < fit.lowest == fit.highest <= LARGEST_EPSILON for fit in fits)
    elif node.role is Role.POWER:
        grows = _exponent(analysis, node) > 1
    elif node.role is Role.MULTIPLY:
        grows = data[0] is data[-1]
    else:
        grows = node.role in (Role.EXP, Role.GROWTH, Role.NORMALIZE_IN_PLACE)
    return GROWN if grows else ""


def _inverts(analysis: Analysis, node: Node) -> bool:
    if node.role is Role.DIVIDE:
        return analysis.origin.get(node.data[0]) is Origin.CONSTANT
    return node.role is Role.RECIPROCAL or _exponent(analysis, node) < 0


def _next_state(analysis: Analysis, node: Node, kind: str, inverted: bool) -> str:
    if _inverts(analysis, node):
        return INVERTED  # the division is complete only at the product that follows
    if inverted:
        return INVERTED if node.role in CARRIERS or node.role is Role.ROOT else ""
    if node.role is Role.DIVIDE:
        by_count = analysis.origin[node.data[-1]] <= Origin.POSITION
        return GROWN if kind is GROWN and by_count else ""
    if node.role is Role.MEAN and kind is SUM:
        return ""
    return "" if node.role in SETTLING and node.role is not Role.ROOT else kind
