"""Which values to scale, and by how much, from the ranges that runs of the original showed."""

import math
from collections.abc import Iterator

from narrowcast.formats.onnx.rewrites.draft import DEEPEST, Draft
from narrowcast.formats.onnx.rewrites.linearity import Form, Linearity
from narrowcast.ir.graph import Node, Role, Value
from narrowcast.numeric.formats import FLOAT16
from narrowcast.planning.patterns import readers, uncast

# Both come on top of a range's own headroom, as scaling costs little.
NEAR = 2  # a value that is this close to the limit is scaled
MARGIN = 4  # to this far below it
SMALLEST_PEAK = 2.0**-5  # of a value that takes a factor only to pass it on

# The elements that a Mul must pass over, and the values to scale
type Pulled = tuple[float, list[Value]]


def choose(draft: Draft, linearity: Linearity) -> dict[Value, float]:
    return _Regions(draft, linearity).factors


class _Regions:
    def __init__(self, draft: Draft, linearity: Linearity) -> None:
        self.draft, self.linearity = draft, linearity
        self.large = {
            value: reach
            for value in draft.activations
            if (seen := draft.ranges.get(value.key))
            and (reach := seen.peak * seen.headroom) * NEAR > FLOAT16.max
            and linearity.is_scalable(value)
        }
        self.factors: dict[Value, float] = {}
        for region in self._regions():
            peak = max(self.large.get(value, 0) for value in region)
            if not 0 < peak * MARGIN * FLOAT16.smallest_normal <= FLOAT16.max:
                continue
            if all(
                self._takes(n, v, region) for v in region if v in self.large for n in readers(v)
            ):
                factor = 2.0 ** -math.ceil(math.log2(peak * MARGIN / FLOAT16.max))
                self.factors |= dict.fromkeys(region, factor)
                for value in region:
                    self.factors |= dict.fromkeys(self._through(value, factor, DEEPEST)[1], factor)

    def _regions(self) -> Iterator[dict[Value, None]]:
        """Large values and their direct results, joined where one is an operand of another."""
        members = dict.fromkeys(self.large)
        for value in self.large:
            for node in filter(None, readers(value)):
                if (form := self.linearity.of(node)) and not self._folds(form):
                    results = node.outputs[bool(form.normalized) :]
                    members |= dict.fromkeys(filter(self.linearity.is_scalable, results))
        neighbours: dict[Value, list[Value]] = {value: [] for value in members}
        for value in members:
            for operand in self._operands(value):
                if operand in members:
                    neighbours[value].append(operand)
                    neighbours[operand].append(value)
        while members:
            queue = [members.popitem()[0]]
            for value in queue:
                queue += [v for v in neighbours[value] if members.pop(v, True) is None]
            yield dict.fromkeys(queue)

    def _takes(self, node: Node | None, value: Value, region: dict[Value, None]) -> bool:
        """Whether the node can read the scaled value. Scaled back, it would be too large again."""
        assert node
        if node.role is Role.SHAPE or node in self.linearity.norm_of:
            return True
        form = self.linearity.of(node)
        if form is None or (form.divisor and uncast(form.divisor.value) is value):
            return False
        return bool(form.normalized) or self._folds(form) or node.outputs[0] in region

    def _folds(self, form: Form) -> bool:
        ports = filter(None, (*form.factors, form.divisor))
        return not form.terms and any(self.linearity.is_foldable(port.value) for port in ports)

    def _form(self, value: Value) -> Form:
        """How the value follows from its operands. The sum that a norm gives is a plain one."""
        form = value.node and self.linearity.of(value.node)
        assert value.node and form
        return form if value is value.node.outputs[0] else Form(form.normalized)

    def _operands(self, value: Value) -> list[Value]:
        form = self._form(value)
        return [uncast(port.value) for port in (*form.terms, *form.factors)]

    def _through(self, value: Value, factor: float, depth: int) -> Pulled:
        """The cheapest way for the value's operands to give it the factor."""
        form = self._form(value)
        ways = [self._pull(uncast(port.value), factor, depth) for port in form.terms]
        if form.factors and not self._folds(form._replace(terms=())):
            options = (self._pull(uncast(port.value), factor, depth) for port in form.factors)
            ways.append(min(options, key=lambda way: (way[0], len(way[1]))))
        return sum(cost for cost, _ in ways), [value for _, values in ways for value in values]

    def _pull(self, value: Value, factor: float, depth: int) -> Pulled:
        if value in self.factors or self.linearity.is_foldable(value):
            return 0, []
        if value in self.draft.constants:
            return math.inf, []
        seen = self.draft.ranges.get(value.key)
        size = (seen and seen.size) or value.size
        roomy = seen and seen.peak * factor >= SMALLEST_PEAK
        if depth and roomy and len(readers(value)) == 1 and self.linearity.is_scalable(value):
            cost, values = self._through(value, factor, depth - 1)
            if cost < size:
                return cost, [value, *values]
        return size, []
