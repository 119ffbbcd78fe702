"""Values that are too large for float16 are scaled by a power of two, which is exact.

A factor passes through sums, products and ReLU, and vanishes in a normalization whose epsilon is
scaled by its square. So a residual stream can be scaled from where it grows large to its end.
`regions` chooses a factor for each value, and this module makes any such choice hold.
"""

import math
from functools import cached_property

import numpy as np
from onnx import TensorProto

from narrowcast.formats.onnx.files.model import set_attributes, stored_tensors
from narrowcast.formats.onnx.rewrites.draft import Draft
from narrowcast.formats.onnx.rewrites.linearity import NORMS, Linearity
from narrowcast.formats.onnx.rewrites.regions import choose
from narrowcast.ir.graph import Node, Port, Value
from narrowcast.numeric.formats import FLOAT16
from narrowcast.planning.patterns import is_idle_cast, scalar, uncast

KIND = "scale"
DEFAULT_EPSILON = {"": 1e-5, "com.microsoft": 1e-12}


def scale(draft: Draft) -> None:
    if draft.target is not FLOAT16 or not (draft.ranges or draft.policy.overrides.rewrites):
        return
    linearity = Linearity(draft)
    proposed = {} if draft.replays else choose(draft, linearity)
    factors = {}
    for value in draft.graph.values():
        factor = proposed.get(value) or draft.figure(KIND, value.key)
        if FLOAT16.smallest_normal / 2 <= factor <= 1 and linearity.is_scalable(value):
            draft.decide(KIND, value, factor)
            factors[value] = factor
    if factors:
        _Scaler(draft, linearity, factors).apply()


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
                wanted[min(form.factors, key=self._cost)] *= missing
        if node.op in NORMS:
            inner = min(self.factor(port.value) for port in form.normalized)
            inner = self.factor(node.outputs[-1]) if len(node.outputs) > 1 else inner
            wanted |= dict.fromkeys(form.normalized, inner)
            self._scale_epsilon(node, inner**2)
        return wanted

    def _cost(self, port: Port) -> int:
        """A small constant takes a factor for nothing. A large one would be stored twice."""
        return (
            0
            if self.linearity.is_foldable(port.value)
            else 1 + (port.value in self.draft.constants)
        )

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
