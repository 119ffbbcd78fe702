"""Values that are too large for float16 are scaled by a power of two, which is exact.

A factor passes through sums, products and ReLU, and vanishes in a normalization whose epsilon is
scaled by its square. So a residual stream can be scaled from where it grows large to its end.
`_Regions` chooses a factor for each value, and `_Scaler` makes any such choice hold.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from narrowcast.formats.onnx.files.model import set_attributes, stored_tensors
from narrowcast.formats.onnx.rewrites.draft import DEEPEST, Draft
from narrowcast.ir.graph import Node, Port, Role, Use, Value
from narrowcast.numeric.formats import FLOAT16, FLOAT32
from narrowcast.planning.patterns import is_idle_cast, norms, readers, scalar, uncast

MOST_FOLDED = 1 << 16  # elements of a constant that is scaled in memory


HOMOGENEOUS = {
    *("Add", "Sum", "Sub", "Neg", "Abs", "Max", "Min", "Relu", "LeakyRelu", "Where", "Identity"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Concat"),
    *("Slice", "Pad", "Trilu", "Gather", "GatherElements", "GatherND"),
    *("CumSum", "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"),
    *("AveragePool", "GlobalAveragePool", "MaxPool", "GlobalMaxPool"),
}
PRODUCTS = ("Mul", "MatMul", "Gemm", "Conv", "ConvTranspose")  # a third input is added
# The inputs that are summed and normalized. The others are the gain and the bias of the result.
NORMS = {
    **dict.fromkeys(("LayerNormalization", "SimplifiedLayerNormalization"), (0,)),
    **dict.fromkeys(("RMSNormalization", "InstanceNormalization", "GroupNormalization"), (0,)),
    "SkipLayerNormalization": (0, 1, 4),
    "SkipSimplifiedLayerNormalization": (0, 1, 3),
}
SUM_OUTPUT = 3  # where those with a skip input give the sum
# Both come on top of a range's own headroom, as scaling costs little.
NEAR = 2  # a value that is this close to the limit is scaled
MARGIN = 4  # to this far below it
SMALLEST_PEAK = 2.0**-5  # of a value that takes a factor only to pass it on

# The elements that a Mul must pass over, and the values to scale
type Pulled = tuple[float, list[Value]]
KIND = "scale"
DEFAULT_EPSILON = {"": 1e-5, "com.microsoft": 1e-12}


def scale(draft: Draft) -> None:
    if draft.target is not FLOAT16 or not (draft.ranges or draft.policy.overrides.rewrites):
        return
    linearity = Linearity(draft)
    proposed = {} if draft.replays else _Regions(draft, linearity).factors
    factors = {}
    for value in draft.graph.values():
        factor = proposed.get(value) or draft.figure(KIND, value.key)
        if FLOAT16.smallest_normal / 2 <= factor <= 1 and linearity.is_scalable(value):
            draft.decide(KIND, value, factor)
            factors[value] = factor
    if factors:
        _Scaler(draft, linearity, factors).apply()


class Form(NamedTuple):
    terms: Sequence[Port] = ()  # each has the factor of the result
    factors: Sequence[Port] = ()  # together they have it
    divisor: Port | None = None
    normalized: Sequence[Port] = ()  # share any factor


class Linearity:
    """How a positive factor on its operands passes through each operator."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.norms = [norm for norm in norms(draft.graph) if draft.is_free(norm.nodes)]
        self.norm_of = {node: norm for norm in self.norms for node in norm.nodes}

    def of(self, node: Node) -> Form | None:
        """None if no factor passes, or the node is part of a spelled-out normalization."""
        draft = self.draft
        known = node.op in HOMOGENEOUS or node.op in PRODUCTS or node.op in (*NORMS, "Div")
        if not (known and node.outputs and node not in self.norm_of and draft.is_free([node])):
            return None
        ports = [p for p in node.inputs if p.use is Use.DATA and p.value.format is FLOAT32]
        extra = [draft.description.made[value].slot for value in node.outputs[1:]]
        if node.op in NORMS and extra in ([], [SUM_OUTPUT]):
            inner = [p for p in ports if draft.description.read[p].slot in NORMS[node.op]]
            return Form([p for p in ports if p not in inner], normalized=inner) if inner else None
        pads_with_a_number = node.op == "Pad" and draft.attribute(node, "value")
        if extra or draft.proto(node).domain or pads_with_a_number:
            return None
        if node.op in HOMOGENEOUS:
            return Form(ports)
        if len(ports) < 2 or uncast(ports[0].value) is uncast(ports[1].value):
            return None
        return Form((), ports[:1], ports[1]) if node.op == "Div" else Form(ports[2:], ports[:2])

    def is_scalable(self, value: Value) -> bool:
        """Outputs keep their meaning, and so do the scores that a choice is made by."""
        made = self.draft.description.made
        return bool(value.node and self.of(value.node)) and all(
            node
            and node.outputs
            and node.role not in (Role.RANK, Role.COMPARE)
            and made[node.outputs[0]].body == value.scope
            and self.draft.is_operator(node)
            for node in readers(value)
        )

    def is_foldable(self, value: Value) -> bool:
        return value in self.draft.constants and value.size <= MOST_FOLDED


class _Regions:
    """Which values to scale, and by how much, from the ranges that runs of the original showed."""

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


class _Scaler:
    def __init__(self, draft: Draft, linearity: Linearity, factors: dict[Value, float]) -> None:
        self.draft, self.linearity, self.factors = draft, linearity, factors

    def factor(self, value: Value) -> float:
        return self.factors.get(uncast(value), 1)

    def apply(self) -> None:
        draft, actual = self.draft, {v: self.factor(v) for v in self.draft.graph.values()}
        for norm in self.linearity.norms:
            actual |= {v: self.factor(norm.x) ** power for v, power in norm.powers.items()}
        for value, factor in actual.items():
            if factor != 1 and (seen := draft.ranges.get(value.key)):
                draft.ranges[value.key] = seen._replace(peak=seen.peak * factor)
        for node in draft.graph.nodes:
            if node in self.linearity.norm_of:
                norm = self.linearity.norm_of[node]
                for port in node.inputs if node is norm.guard else ():
                    if scalar(port.value):
                        self._read(node, port, self.factor(norm.x) ** 2)
            elif not is_idle_cast(node):
                wanted = self._wanted(node)
                for port in node.inputs:
                    self._read(node, port, wanted.get(port, 1))

    def _wanted(self, node: Node) -> dict[Port, float]:
        """The factor that each operand must have, for the results to have theirs."""
        touched = (*node.outputs, *(port.value for port in node.inputs))
        if all(self.factor(value) == 1 for value in touched) or not (
            form := self.linearity.of(node)
        ):
            return {}
        result = self.factor(node.outputs[0])
        wanted = dict.fromkeys(form.terms, result)
        if form.factors:
            wanted |= {port: self.factor(port.value) for port in form.factors}
            missing = result / math.prod(wanted[port] for port in form.factors)
            if form.divisor and self.linearity.is_foldable(form.divisor.value):
                wanted[form.divisor] = 1 / missing
            else:
                wanted[min(form.factors, key=lambda port: self._cost(port.value))] *= missing
        if node.op in NORMS:
            inner = min(self.factor(port.value) for port in form.normalized)
            inner = self.factor(node.outputs[-1]) if len(node.outputs) > 1 else inner
            wanted |= dict.fromkeys(form.normalized, inner)
            self._scale_epsilon(node, inner**2)
        return wanted

    def _cost(self, value: Value) -> int:
        """A small constant takes a factor for nothing. A large one would be stored twice."""
        return 0 if self.linearity.is_foldable(value) else 1 + (value in self.draft.constants)

    def _read(self, node: Node, port: Port, wanted: float) -> None:
        draft, value = self.draft, port.value
        if (change := wanted / self.factor(value)) == 1:
            return
        b = draft.before(node)
        if value.fixed and value.fixed.shape == value.shape and self.linearity.is_foldable(value):
            values = np.asarray(value.fixed.read() * change, "<f4")
            if len(value.uses) == 1 and not value.holder:
                draft.editor.model.store(self._initializers[value.key], values.tobytes())
            else:
                draft.redirect(port, b.constant(values))
        else:
            draft.redirect(port, b.add("Mul", value, change, safe=True))

    @cached_property
    def _initializers(self) -> dict[str, TensorProto]:
        return {
            Value(tensor.name, None, scope=index).key: tensor
            for index, body in enumerate(self.draft.editor.bodies)
            for tensor in stored_tensors(body)
        }

    def _scale_epsilon(self, node: Node, factor: float) -> None:
        proto = self.draft.editor.node(self.draft.description.made[node.outputs[0]])
        epsilon = self.draft.attribute(node, "epsilon", DEFAULT_EPSILON[proto.domain])
        set_attributes(proto, epsilon=epsilon * factor)
