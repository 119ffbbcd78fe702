"""What the static rules share: where values come from, where they go, and what constants hold."""

import math
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from narrowcast.devices import DEVICES
from narrowcast.ir.feedback import feedback
from narrowcast.ir.graph import Graph, Node, Role, TypeVariable, Use, Value
from narrowcast.ir.traversal import (
    CARRIERS,
    LINEAR,
    MIXERS,
    SCALING,
    downstream,
    is_float,
    results,
    upstream,
)
from narrowcast.numeric.formats import Format
from narrowcast.numeric.stats import RoundingStats
from narrowcast.options import Policy
from narrowcast.planning.patterns import POWERS, norms, saturating
from narrowcast.planning.representability import why_unrepresentable
from narrowcast.reasons import Reason, Why
from narrowcast.storage.progress import Progress, silent
from narrowcast.storage.stream import measure
from narrowcast.storage.tensor import Tensor

type Pin = tuple[TypeVariable | None, Reason]

HIGH_FREQUENCY = 16  # from here on, rounding an input moves the angle that it is turned into
HIGHEST_POWER = 4  # of a headroom, for a value that is raised to a power
MOST_FEATURES = 4096  # a longer constant is a weight, not one number for each feature
BOUNDING = frozenset({Role.PERIODIC, Role.BOUNDED, Role.COMPARE})


class Origin(IntEnum):
    """A node's result has the highest origin among its data."""

    CONSTANT = 0
    POSITION = 1  # made from shapes or integers: possibly large, and exact
    INPUT = 2  # plain arithmetic on the model's inputs, or something bounded
    ACTIVATION = 3


def is_half(variable: TypeVariable | None) -> bool:
    """Whether the variable narrows floats so far that rounding and range need care."""
    return variable is not None and variable.source.is_float and variable.target.bits <= 16


def pin(things: Iterable[Node | Value | TypeVariable | None], why: Why) -> Iterator[Pin]:
    """Keep things out of 16 bits: a value's own type, or all those of a node that is not safe."""
    for thing in things:
        variables: Iterable[TypeVariable | None]
        if isinstance(thing, Node):
            variables = () if is_safe(thing) else thing.variables
        else:
            variables = [thing.variable if isinstance(thing, Value) else thing]
        yield from ((variable, Reason(why)) for variable in variables if is_half(variable))


def is_safe(node: Node) -> bool:
    """Whether a rewrite has made all the floats that the node reads and writes fit 16 bits."""
    floats = [value for value in (*node.data, *node.outputs) if is_float(value)]
    return bool(floats) and all(value.safe for value in floats)


class Range(NamedTuple):
    """What runs of the original showed of one value."""

    peak: float  # the largest magnitude
    headroom: float = 1  # how many times larger it may get on other inputs
    size: int | None = None  # elements, at realistic sizes of the dynamic axes


class Measurer:
    """Measures a graph's stored tensors. Those that a rewritten graph shares are read once."""

    def __init__(self) -> None:
        self._known: dict[tuple[Tensor, Format], RoundingStats] = {}

    def __call__(self, graph: Graph, progress: Progress = silent) -> dict[Value, RoundingStats]:
        jobs = {
            value: (value.tensor, value.variable.target if value.variable else value.format)
            for value in graph.stored
            if value.tensor and value.format
            # Small constants matter to the rules even where they are not to be converted.
            if value.variable or value.tensor.count <= MOST_FEATURES
        }
        new = [job for job in jobs.values() if job not in self._known]
        new.sort(key=lambda job: job[0].stored_type)  # small ones of a type are measured together
        self._known.update(zip(new, measure(new, progress), strict=True))
        return {value: self._known[job] for value, job in jobs.items()}


class Analysis:
    """`ranges` is empty if the model was not run. Without `stats`, it reads the weights."""

    def __init__(
        self,
        graph: Graph,
        policy: Policy,
        ranges: Mapping[Value, Range] | None = None,
        stats: Mapping[Value, RoundingStats] | None = None,
    ) -> None:
        self.graph, self.policy, self.device = graph, policy, DEVICES[policy.device]
        self.sizes = {value: seen.size for value, seen in (ranges or {}).items() if seen.size}
        self.saturating = set(saturating(graph))  # their ranges do not matter
        self.feedback = feedback(graph)
        self.stats = Measurer()(graph) if stats is None else stats
        # The stored tensor that a value only repeats or rearranges.
        self.constant: dict[Value, Value] = {value: value for value in graph.stored}
        self.origin: dict[Value, Origin] = dict.fromkeys(graph.stored, Origin.CONSTANT)
        self.origin |= {value: _typed(value, Origin.INPUT) for value in graph.inputs}
        self.angles = upstream(self.data_of(Role.PERIODIC), CARRIERS | SCALING)
        for node in graph.nodes:
            data = node.data
            self.origin |= dict.fromkeys(node.outputs, self._origin(node, data))
            if node.role in CARRIERS and len(data) == 1 and data[0] in self.constant:
                self.constant |= dict.fromkeys(node.outputs, self.constant[data[0]])
        self.ranges = {
            value: self._with_growth(value, seen)
            for value, seen in (ranges or {}).items()
            if value not in self.saturating
        }

    def _with_growth(self, value: Value, seen: Range) -> Range:
        """An input that is twice as large makes a square four times as large."""
        power = min(self.power(value.node), HIGHEST_POWER) if value.node and is_float(value) else 1
        return seen._replace(headroom=seen.headroom**power) if power > 1 else seen

    def data_of(self, *roles: Role) -> list[Value]:
        return [value for node in self.graph.nodes if node.role in roles for value in node.data]

    def used_as(self, *uses: Use) -> list[Value]:
        return [p.value for node in self.graph.nodes for p in node.inputs if p.use in uses]

    def size(self, value: Value) -> int:
        return self.sizes.get(value, value.size)

    @cached_property
    def centering(self) -> dict[Node, Value]:
        """The means that spelled-out normalizations take off their inputs, with their variances."""
        found = norms(self.graph)
        return {mean: norm.means[0].outputs[0] for norm in found for mean in norm.means[1:]}

    @cached_property
    def state(self) -> set[Value]:
        """The inputs and outputs that the caller only hands on, also between an export's files."""
        ends = (*self.graph.inputs, *(port.value for port in self.graph.outputs))
        named = (v for v in ends if v.name.lower().startswith(("past", "present")))
        cached = (v for v in named if not v.shape or len(v.shape) > 2)
        return {*self.feedback, *self.feedback.values(), *cached}

    @cached_property
    def raw(self) -> dict[Value, None]:
        """The float inputs, and what linear arithmetic with constants makes of them."""
        inputs = self.graph.inputs if self.policy.io != "convert" else []
        raw = dict.fromkeys(v for v in inputs if is_float(v) and v not in self.state)
        for node in self.graph.nodes if raw else ():
            if node.role in LINEAR or node.role is Role.MEAN:
                varying = [value for value in node.data if value not in self.constant]
                if varying and all(value in raw for value in varying):
                    raw |= dict.fromkeys(filter(is_float, node.outputs))
        return raw

    def stats_of(self, value: Value) -> RoundingStats | None:
        return self.stats.get(self.constant.get(value, value))

    def power(self, node: Node) -> float:
        """To which the node raises its operand: 1 for most nodes, and 2 if that is not stored."""
        if node.role is Role.MULTIPLY:
            return 2 if node.data[0] is node.data[-1] else 1
        if node.role is Role.POWER:
            return stats.highest if (stats := self.stats_of(node.inputs[-1].value)) else 2
        return POWERS.get(node.role, 1)

    @cached_property
    def unrepresentable(self) -> dict[Value, Reason]:
        """The stored floats that their target cannot hold, and why."""
        divisors = [node.data[-1] for node in self.graph.nodes_of(Role.DIVIDE)]
        divisors += self.data_of(Role.RECIPROCAL, Role.LOG) + self.used_as(Use.VARIANCE)
        # One small divisor ruins its own results, however small the tensor's overall error is.
        judged_singly = upstream(divisors, CARRIERS | {Role.ADD, Role.ROOT})
        found = {}
        for value, stats in self.stats.items():
            if (variable := value.variable) and is_float(value):
                target = variable.target
                reason = why_unrepresentable(stats, variable.source, target, self.policy)
                if value in judged_singly and stats.smallest < target.smallest_normal / 4:
                    reason = reason or Reason(Why.DIVISOR, target.name)
                if self.graph.may_flush and _is_mostly_subnormal(stats, target):
                    reason = reason or Reason(Why.SUBNORMAL, target.name)
                if reason:
                    found[value] = reason
        return found

    @cached_property
    def rooted(self) -> dict[Value, None]:
        """Roots of sizes, such as attention's scale. They fit 16 bits, and need not be exact."""

        def keeps_it_so(node: Node) -> bool:
            varying = [v for v in node.data if self.origin.get(v) is not Origin.CONSTANT]
            passes = node.role in CARRIERS or node.role in (Role.DIVIDE, Role.RECIPROCAL)
            return passes and len(varying) == 1

        roots = results(node for node in self.graph.nodes if 0 < abs(self.power(node)) <= 0.5)
        return downstream((v for v in roots if self.origin[v] is Origin.POSITION), keeps_it_so)

    def _origin(self, node: Node, data: list[Value]) -> Origin:
        if node.role in (Role.SHAPE, Role.RANGE):
            return Origin.POSITION
        known = [self.origin[value] for value in data if value in self.origin]
        origin = max(known, default=Origin.INPUT)
        is_angle = any(value in self.angles for value in node.outputs)
        if node.role is Role.PRODUCT and is_angle and self._gives_phases(origin, data):
            return Origin.POSITION
        if node.role in MIXERS:
            return Origin.ACTIVATION
        if origin is Origin.CONSTANT:
            return self._origin_from_constants(node, is_angle)
        if node.role is Role.ROUND:
            return Origin.POSITION
        if node.role is Role.CAST and data and not is_float(data[0]):
            return _typed(data[0], Origin.INPUT)
        return max(origin, Origin.INPUT) if node.role in BOUNDING else origin

    def _gives_phases(self, origin: Origin, factors: list[Value]) -> bool:
        """Positions times frequencies, or inputs times high ones, as one product."""
        high = any(stats.peak > HIGH_FREQUENCY for stats in map(self.stats_of, factors) if stats)
        return origin <= Origin.POSITION or (origin is Origin.INPUT and high)

    def _origin_from_constants(self, node: Node, is_angle: bool) -> Origin:
        """All data are constant, but an index or the next iteration may still choose among them."""
        chosen = any(self.origin.get(port.value) is not Origin.CONSTANT for port in node.inputs)
        if not chosen or node.role not in (Role.LOOKUP, Role.CARRY, Role.OTHER):
            return Origin.CONSTANT
        if node.role is Role.CARRY or not any(map(is_float, node.outputs)):
            return _typed(node.data[0], Origin.INPUT)
        return Origin.POSITION if is_angle else Origin.ACTIVATION


def _is_mostly_subnormal(stats: RoundingStats, target: Format) -> bool:
    """Whether flushing would cost a bell-shaped tensor about ten times what rounding does."""
    typical = math.sqrt(stats.squared_norm / max(stats.count, 1))
    return stats.smallest < target.smallest_normal and typical < 32 * target.smallest_normal


def _typed(value: Value, otherwise: Origin) -> Origin:
    wide_integer = value.format and not value.format.is_float and value.format.bits > 8
    return Origin.POSITION if wide_integer else otherwise
