"""The synthetic calls that are tried on a model: first ones, larger ones, and their variety."""

import math
from collections.abc import Iterator
from itertools import islice, product

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from narrowcast.ir.graph import Graph, Role, Use
from narrowcast.ir.traversal import CARRIERS
from narrowcast.storage.tensor import Array
from narrowcast.verify.workloads import graph_hints
from narrowcast.verify.workloads.feeds import CallSpec, Feeder, Sizes
from narrowcast.verify.workloads.interface import Interface
from narrowcast.verify.workloads.specs import DATA, SOUND, AxisRole, InputKind, InputSpec


def _square(side: int, **others: int) -> Sizes:
    return Sizes(height=side, width=side, **others)


# Tried in order, until the model accepts one.
LADDER = (
    Sizes(),
    _square(48, length=32, samples=16_000, frames=100, head_size=128),
    _square(64, length=1, samples=512, frames=1, past=1),
    _square(128, length=8, samples=48_000, frames=256, head_size=32),
    _square(224, length=1, samples=1024, frames=1000, head_size=96),
    _square(256, length=128, samples=480_000, frames=3000, head_size=80),
    _square(384, length=16, samples=8, frames=16, head_size=256),
    _square(512, length=64, samples=1536, past=8, head_size=16),
    _square(640, length=512, samples=320, head_size=8),
    _square(4, batch=4, length=4, samples=4, past=4),
    _square(2, batch=2, length=2, samples=2, past=2),
)
# What calls grow towards, and the shares of that to which they may shrink.
LARGE = (
    {"height": 320, "width": 320, "samples": 65_536, "frames": 384},
    {"height": 288, "width": 384, "samples": 49_152, "frames": 256},
    {"height": 256, "width": 256, "samples": 32_768, "frames": 192},
)
SHARES = (1, 0.75, 0.5, 0.35, 0.25, 0.15, 0.1, 0.05, 0.02)
LONGEST_EXTENT = 8  # elements of an input that decides a size
MOST_VALUES, MOST_GUESSES = 12, 96  # for one such input, and for all together


def stated(interface: Interface) -> list[Sizes]:
    """The sizes that the settings or the graph ask for."""
    found = [Sizes(**interface.stated_sizes)] if interface.stated_sizes else []
    extents = (n for spec in interface.of(*DATA) for n in graph_hints.extents(spec.value))
    return found + [_square(n, length=n, frames=n, samples=n) for n in extents]


def at_all_sizes(feeder: Feeder, call: CallSpec) -> Iterator[CallSpec]:
    """The call in each of the shapes that the model may want, the likeliest first."""
    interface, tried = feeder.interface, []
    own = [call.sizes] * (call.sizes != Sizes())
    chunk = Sizes(length=1, samples=interface.profile.chunk, frames=1)
    chunks = [chunk, replace(chunk, past=1)] * interface.streams
    for sizes in (*own, *stated(interface), *chunks, *LADDER):
        if (shapes := feeder.shapes(sized := replace(call, sizes=sizes))) not in tried:
            tried.append(shapes)
            yield sized


def with_extents(feeder: Feeder) -> Iterator[CallSpec]:
    """Calls with values for the inputs that decide a size, such as a Range's limit."""
    found = {spec.name: _extents(spec, feeder.model.graph) for spec in feeder.interface.specs}
    if options := {name: values for name, values in found.items() if values}:
        for chosen in islice(product(*options.values()), MOST_GUESSES):
            yield CallSpec(known=dict(zip(options, chosen, strict=True)))


def _extents(spec: InputSpec, graph: Graph) -> list[Array]:
    """Few values let such a model run. They mostly give a size that the graph states elsewhere."""
    shape, floats = [axis.size or 0 for axis in spec.axes], spec.dtype.kind == "f"
    if not (0 < (count := math.prod(shape)) <= LONGEST_EXTENT and spec.dtype.kind in "fi"):
        return []
    for port in graph_hints.readers(spec.value, CARRIERS | {Role.ROUND}):
        if not (node := port.node):
            continue
        near = (*node.outputs, *(p.value for p in graph.outputs), *graph.inputs, *graph.stored)
        shapes = [tuple(size or 1 for size in value.shape) for value in near if value.shape]
        sizes = [size for shape in shapes for size in reversed(shape) if size > 1]
        if node.role is Role.RANGE and port is node.inputs[1]:
            start, _, step = (graph_hints.small_constant(p.value).sum() for p in node.inputs)
            # Half a step short, so that rounding cannot add an element.
            values = [(start + (size - floats / 2) * (step or 1),) * count for size in sizes]
        elif port.use not in (Use.SIZE, Use.BOUND):
            continue
        elif floats:  # the scales of a Resize
            values = [(1,) * (count - n) + (k,) * n for k in (1, 2, 4) for n in (min(count, 2), 1)]
        else:
            values = [shape for shape in shapes if len(shape) == count]
            values += [(-1,) * (count > 1) + (1,) * (count - 2) + (size,) for size in sizes]
            values += [(0,) * count]
        return [np.array(v, spec.dtype).reshape(shape) for v in dict.fromkeys(values)][:MOST_VALUES]
    return []


def towards(call: CallSpec, wanted: Sizes) -> list[list[CallSpec]]:
    """The forms in which a call that has run may grow, each from its largest down."""
    start = call.sizes

    def scaled(share: float) -> CallSpec:
        """In multiples of the sizes that have run, since many models halve them again and again."""
        chosen = {"batch": max(int(wanted.batch * share), 1) if wanted.batch > 8 else wanted.batch}
        for name in ("length", "height", "width", "samples", "frames"):
            unit, size = getattr(start, name), getattr(wanted, name)
            if size != unit:
                unit = min(unit, size, 8) if name == "length" else unit
                size *= math.sqrt(share) if name in ("height", "width") else share
                chosen[name] = max(int(size // unit), 1) * unit
        return call.sized(**chosen)

    whole = [scaled(share) for share in SHARES]
    return [
        whole,
        [larger.sized(batch=start.batch, width=larger.sizes.height) for larger in whole],
        [larger.sized(height=start.height) for larger in whole],  # a line of text, to be read
        [call.sized(batch=larger.sizes.batch) for larger in whole],
    ]


class Variation(Struct, frozen=True):
    """One synthetic episode."""

    share: float  # of the budget; without one it is a single call, of the very sizes wanted
    sizes: dict[str, int] = {}  # wanted, by their names in `Sizes`
    outlier: int | None = None
    rate: int | None = None


def variations(feeder: Feeder) -> list[Variation]:
    interface, driver = feeder.interface, feeder.interface.driver
    has_media = interface.of(InputKind.PICTURE, *SOUND)
    if not interface.specs:
        return [Variation(1)]
    if interface.streams:
        # A model that branches on the sample rate has a second network for telephone speech.
        rates = interface.of(InputKind.RATE)
        branches = any(graph_hints.is_read_by(spec.value, Role.COMPARE) for spec in rates)
        return [Variation(0.55), Variation(0.3), *[Variation(0.15, rate=8000)] * branches]
    if not (driver and interface.reads_text):
        if has_media:
            return list(map(Variation, (0.4, 0.35, 0.25), LARGE, strict=True))
        if any(len(spec.axes) > 2 for spec in interface.specs):
            return [Variation(0.1, {"batch": 2})] * 3
        # Near-ties and rare values show only among many rows.
        batched = any(spec.axis(AxisRole.BATCH) == 0 for spec in interface.specs)
        return [Variation(0.1, {"batch" if batched else "length": n}) for n in (256, 32, 2)]
    if feeder.texts[driver.name].is_phonetic:
        return [Variation(0.5, {"length": 96}), Variation(0.5, {"length": 64})]
    count = max(len(text.outliers) for text in feeder.texts.values())
    if interface.has_encoder:  # first on its own, and then after words that are put in its mouth
        words = {"length": Sizes().length}
        outliers = count > 0 and not interface.is_later_decoder
        return [Variation(0.4), Variation(0.3, words), *[Variation(0, words, 0)] * outliers]
    short, long = LARGE[0], LARGE[1] | {"length": 128}
    found = [Variation(0.45, short), Variation(0.35, long)]
    if not interface.state:
        found = [Variation(0.3, short | {"batch": 2}), Variation(0.25, long)]
    if driver.axes[1:] and driver.axes[0].size is None and not has_media:
        return found + [Variation(0, {"batch": count, "length": 6}, 0)] * bool(count)
    return found + [Variation(0, outlier=first) for first in range(count)]
