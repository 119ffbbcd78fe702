"""Sizes for the axes that may vary, which are plausible and agree with each other."""

import math
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import asdict, replace

from narrowcast.verify.workloads import graph_hints
from narrowcast.verify.workloads.interface import Interface
from narrowcast.verify.workloads.specs import DATA, SOUND, AxisRole, InputKind, Shape

type Shapes = dict[str, Shape]

SHARES = (1, 0.75, 0.5, 0.35, 0.25, 0.15, 0.1, 0.05, 0.02)  # of the sizes wanted


class Sizes(Struct, frozen=True):
    """By `AxisRole`. The defaults are small: what larger ones cost is known only after a run."""

    batch: int = 1
    length: int = 24
    height: int = 32
    width: int = 32
    depth: int = 16
    samples: int = 4096
    frames: int = 64
    past: int = 0
    head_size: int = 64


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


def stated(interface: Interface) -> list[Sizes]:
    """The sizes that the settings or the graph ask for."""
    found = [Sizes(**interface.stated_sizes)] if interface.stated_sizes else []
    extents = (n for spec in interface.of(*DATA) for n in graph_hints.extents(spec.value))
    return found + [_square(n, length=n, frames=n, samples=n) for n in extents]


def ladder(interface: Interface) -> list[Sizes]:
    chunk = Sizes(length=1, samples=interface.profile.chunk, frames=1)
    return [chunk, replace(chunk, past=1), *LADDER] if interface.streams else list(LADDER)


def towards(start: Sizes, wanted: Sizes) -> list[list[Sizes]]:
    """The forms in which sizes that have run may grow, each from its largest down."""

    def scaled(share: float) -> Sizes:
        """In multiples of the sizes that have run, since many models halve them again and again."""
        chosen = {"batch": max(int(wanted.batch * share), 1) if wanted.batch > 8 else wanted.batch}
        for name in ("length", "height", "width", "samples", "frames"):
            unit, size = getattr(start, name), getattr(wanted, name)
            if size != unit:
                unit = min(unit, size, 8) if name == "length" else unit
                size *= math.sqrt(share) if name in ("height", "width") else share
                chosen[name] = max(int(size // unit), 1) * unit
        return replace(start, **chosen)

    whole = [scaled(share) for share in SHARES]
    return [
        whole,
        [replace(sizes, batch=start.batch, width=sizes.height) for sizes in whole],
        [replace(sizes, height=start.height) for sizes in whole],  # a line of text, to be read
        [replace(start, batch=sizes.batch) for sizes in whole],
    ]


def shapes(interface: Interface, sizes: Sizes, known: Mapping[str, Shape]) -> Shapes:
    """The shape of every input, given those that are known."""
    found, batches = dict(known), []
    labelled = {a.label: a.size for spec in interface.specs for a in spec.axes if a.size}
    for spec in interface.of(*DATA, *[InputKind.STATE] * interface.reads_text):
        settled = known.get(spec.name) or [axis.size or 0 for axis in spec.axes]
        for index, (axis, size) in enumerate(zip(spec.axes, settled, strict=False)):
            labelled[axis.label] = size or labelled.get(axis.label, 0)
            if size and axis.role is AxisRole.BATCH and spec.is_open(index):
                batches.append(size // axis.times)
    labelled.pop("", None)
    # Data come first and state next, as what follows takes its sizes from them.
    for spec in sorted(
        interface.specs, key=lambda s: (s.kind not in DATA, s.kind is not InputKind.STATE)
    ):
        if spec.name in known:
            continue
        by_role = asdict(sizes)
        if batches and spec.kind not in (InputKind.PICTURE, *SOUND):  # too costly to multiply
            by_role["batch"] = batches[0]
        if subject := interface.subjects.get(spec.name):
            theirs = found[subject.name]
            by_role |= zip((axis.role for axis in subject.axes), theirs, strict=False)
            by_role["length"] = subject.length(theirs)
        by_role["total"] = past_length(interface, found) + by_role["length"]
        shape = []
        for axis in spec.axes:
            size = labelled.get(axis.label) or by_role.get(axis.role, 1) * axis.times
            shape.append(size if axis.size is None else axis.size)
            if axis.label:
                labelled[axis.label] = shape[-1]
        found[spec.name] = tuple(shape)
    return found


def growing_axis(interface: Interface) -> tuple[str, int] | None:
    """An input that is a key/value cache of the model's own tokens, and its axis of those."""
    caches = (spec for spec in interface.of(InputKind.STATE) if not spec.of_encoder)
    pasts = ((s, i) for s in caches for i, a in enumerate(s.axes) if a.role is AxisRole.PAST)
    return next(((spec.name, axis) for spec, axis in pasts if spec.is_open(axis)), None)


def past_length(interface: Interface, shapes: Mapping[str, Shape]) -> int:
    """How many tokens a key/value cache of these shapes holds."""
    name, axis = growing_axis(interface) or ("", 0)
    return shapes[name][axis] if name in shapes else 0
