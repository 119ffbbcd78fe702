"""Inputs beyond the samples: longer, larger, louder and quieter copies of a recorded call."""

import math
from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import numpy as np

from narrowcast.ir.graph import Graph, Node, Role
from narrowcast.ir.traversal import CARRIERS, NORMALIZERS, downstream, made_by, upstream
from narrowcast.verify.workloads import pictures
from narrowcast.verify.workloads.episodes import CannotRun, Episode, Feeds, Original, Result, Step
from narrowcast.verify.workloads.interface import Interface
from narrowcast.verify.workloads.specs import AxisRole, InputKind, InputSpec

GAINS = (4, 1 / 16)
ALLOWANCE = 3  # times the tolerance
STRETCH = 4  # how much longer or larger the second run is than the first
# What a result should be safe for, in positions along the dynamic axes.
TOKENS, PIXELS, SAMPLES = 4096, 1920 * 1080, 30 * 16_000
USUAL_TOKENS = 256  # at which traffic is counted
SHORTEST = 4  # positions along an axis that is cut down
# Budgets for one call: in multiply-adds, and in elements of its largest value.
PROBE_WORK, CHEAP_WORK, LARGEST_VALUE = 6e9, 5e8, 1 << 23

SETTLING = NORMALIZERS | {Role.BOUNDED, Role.PERIODIC, Role.COMPARE, Role.RANK}

type Axes = Mapping[str, list[int]]  # the dynamic axes of each input, without the batch
type Stress = tuple[list[Episode], Growth | None]


class Growth(NamedTuple):
    """Two runs, of which the second repeats the first's inputs to `STRETCH` times their extent."""

    short: Result
    long: Result
    to_longest: float  # from the second run's extent to the one that results should be safe for
    to_usual: float | None  # and to a usual one, if the samples' own extent is not

    def peaks(self, graph: Graph) -> dict[str, float]:
        """At the longest extent, for the values that follow a position or a sum along an axis.

        Other peaks differ between the two runs only by chance.
        """
        sources = (value for node in graph.nodes if self._adds_up(node) for value in node.outputs)
        growing = downstream(sources, lambda node: node.role not in SETTLING)
        short, long = self.short.peaks, self.long.peaks
        return {
            key: long[key] * self.to_longest ** self.exponent(short.get(key, 0), long[key])
            for key in (value.key for value in growing)
            if key in long
        }

    def _adds_up(self, node: Node) -> bool:
        if node.role in (Role.SHAPE, Role.RANGE, Role.CARRY, Role.SUM, Role.GROWTH):
            return True
        factors = node.data[:2]
        if node.role is not Role.PRODUCT or len(factors) < 2 or not node.outputs:
            return False
        averages = upstream(factors, lambda node: node.role in CARRIERS)
        if any(made_by(value, Role.SOFTMAX) for value in averages):
            return False
        short, long = (
            math.prod(run.sizes.get(value.key, 1) for value in factors)
            / max(run.sizes.get(node.outputs[0].key, 0), 1)
            for run in (self.short, self.long)
        )
        return long > 1.5 * short  # M*K times K*N elements, over M*N

    def exponent(self, short: float, long: float) -> float:
        """How a figure grows with the extent: 0 for a mean, 1/2 for a random walk, 1 for a sum."""
        if not (short > 0 and long > 0):
            return 0
        return min(max(math.floor(2 * math.log(long / short, STRETCH) + 0.3) / 2, 0), 2)


def stress(model: Original, interface: Interface, episodes: list[Episode]) -> Stress:
    """Whatever the model refuses, or answers with NaN, is past its own limits and left out."""
    # What another model has made has that model's level and length.
    own = (s for s in interface.specs if s.kind not in (InputKind.STATE, InputKind.ENCODED))
    axes = {s.name: found for s in own if not s.of_encoder and (found := _stretchable(s))}
    # A synthetic call, so that the user's samples take no evidence away.
    base = min(episodes, key=lambda e: (e.origin == "given", e.steps[0].result.work)).steps[0]
    steps, growth = [], None
    with suppress(CannotRun):
        base, long, growth = _stretched(model, axes, base)
        steps.append(long)
    given = [episode.steps[0] for episode in episodes if episode.origin == "given"]
    signals = _signals(interface)
    cheap = (step.feeds for step in (base, *given[:1]) if step.result.work <= PROBE_WORK)
    for feeds, gain in product(cheap, GAINS if signals else ()):
        with suppress(CannotRun), np.errstate(over="ignore"):
            louder = {name: (feeds[name] * gain).astype(feeds[name].dtype) for name in signals}
            steps.append(_run(model, feeds | louder))
    return [Episode("stress", [step], ALLOWANCE) for step in steps], growth


def _run(model: Original, feeds: Feeds) -> Step:
    if (step := Step(feeds, model.run(feeds))).has_nan:
        raise CannotRun("it gives NaN")
    return step


def _signals(interface: Interface) -> list[str]:
    """The inputs whose level is up to the caller."""
    found = interface.of(InputKind.WAVEFORM, InputKind.SPECTRUM)
    found += [] if interface.reads_text else interface.of(InputKind.FEATURES)
    for spec in interface.of(InputKind.PICTURE):
        found += [] if pictures.Preparation(spec, interface.picture_settings).is_known else [spec]
    return [spec.name for spec in found if spec.dtype.kind == "f"]


def _stretchable(spec: InputSpec) -> list[int]:
    varying = (i for i, axis in enumerate(spec.axes) if axis.size is None and spec.dims)
    return [i for i in varying if spec.axes[i].role is not AxisRole.BATCH]


def _stretched(model: Original, axes: Axes, base: Step) -> tuple[Step, Step, Growth]:
    """A call that is cheap enough, a long copy of it, and how values grow from one to the other."""
    if not axes:
        raise CannotRun("no axis is dynamic")
    lead = max(axes, key=lambda name: (base.feeds[name].dtype.kind == "f", base.feeds[name].size))
    planar = len(axes[lead]) > 1 and base.feeds[lead].dtype.kind in "fu"
    factor = math.isqrt(STRETCH) if planar else STRETCH

    def extent(step: Step) -> int:
        sizes = [step.feeds[lead].shape[axis] for axis in axes[lead]]
        return math.prod(sizes) if planar else max(sizes)

    def affordable(result: Result, times: float, work: float) -> bool:
        largest = max(result.sizes.values(), default=0)
        return result.work * times <= work and largest * times**2 <= LARGEST_VALUE * STRETCH**2

    shrink = 1
    shortest = min(base.feeds[lead].shape[axis] for axis in axes[lead])
    while shortest // (2 * shrink) >= SHORTEST:
        if affordable(base.result, STRETCH / shrink ** (1 + planar), PROBE_WORK):
            break
        shrink *= 2
    short = _run(model, _resized(base.feeds, axes, 1 / shrink)) if shrink > 1 else base
    long = _run(model, _resized(short.feeds, axes, factor))
    is_sound = not planar and base.feeds[lead].dtype.kind == "f" and extent(base) > TOKENS / 4
    longest = PIXELS if planar else SAMPLES if is_sound else TOKENS
    usual = None if planar or extent(base) >= USUAL_TOKENS else USUAL_TOKENS / max(extent(long), 1)
    growth = Growth(short.result, long.result, max(longest / max(extent(long), 1), 1), usual)
    # A small model can really be run that long, which also shows errors that are not overflows.
    with suppress(CannotRun):
        while 0 < extent(long) < longest and affordable(long.result, 2 * STRETCH, CHEAP_WORK):
            long = _run(model, _resized(long.feeds, axes, factor))
    return short, long, growth


def _resized(feeds: Feeds, axes: Axes, factor: float) -> Feeds:
    """Cut or repeat the inputs along the axes. Positions go on counting, and lengths follow."""
    resized, lengths = dict(feeds), {}
    for name, dynamic in axes.items():
        for axis in dynamic:
            values = resized[name]
            old = values.shape[axis]
            lengths[old] = new = max(int(old * factor), min(old, 1))
            positions = np.arange(new)
            resized[name] = values.take(positions % max(old, 1), axis)
            if values.dtype.kind == "i" and old > 2 and (np.diff(values, axis=axis) == 1).all():
                np.moveaxis(resized[name], axis, -1)[...] += positions - positions % old
    for name, values in feeds.items():
        counts = name not in axes and values.dtype.kind == "i" and values.ndim <= 1 and values.size
        if counts and (old := int(values.max())) in lengths and old > 1:
            resized[name] = np.asarray(np.maximum(values * lengths[old] // old, 1), values.dtype)
    return resized
