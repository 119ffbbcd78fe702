"""Sizes for a model's dynamic axes that are plausible and agree with each other."""

import math
import re
from collections.abc import Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from narrowcast.verify.workloads import graph_hints, pictures, sound
from narrowcast.verify.workloads.episodes import Input
from narrowcast.verify.workloads.interface import (
    DATA,
    SOUND,
    InputKind,
    Interface,
    channel_axis,
    dims_of,
    is_foreign,
    named,
    time_axis,
)

type Shapes = dict[str, tuple[int, ...]]

VIDEO_FRAMES = 16
SAMPLE_RATE = 16_000
HEADS = ("num_key_value_heads", "num_attention_heads", "n_head", "num_heads")
SHARES = (1, 0.75, 0.5, 0.35, 0.25, 0.15, 0.1, 0.05, 0.02)  # of the sizes wanted


class Sizes(Struct, frozen=True):
    """The defaults are small: what larger ones cost is known only after a run."""

    batch: int = 1
    length: int = 24  # of a sequence
    height: int = 32
    width: int = 32
    samples: int = 4096  # of a waveform
    frames: int = 64  # of a spectrogram
    past: int = 0  # of a state that grows
    head: int = 64  # the width of an attention head, if nothing states it
    rate: int = SAMPLE_RATE


def _square(side: int, **others: int) -> Sizes:
    return Sizes(height=side, width=side, **others)


# Tried in order, until the model accepts one.
LADDER = (
    Sizes(),
    _square(48, length=32, samples=16_000, frames=100, head=128),
    _square(64, length=1, samples=512, frames=1, past=1),
    _square(128, length=8, samples=48_000, frames=256, head=32),
    _square(224, length=1, samples=1024, frames=1000, head=96),
    _square(256, length=128, samples=480_000, frames=3000, head=80),
    _square(384, length=16, samples=8, frames=16, head=256),
    _square(512, length=64, samples=1536, past=8, head=16),
    _square(640, length=512, samples=320, head=8),
    _square(4, batch=4, length=4, samples=4, past=4),
    _square(2, batch=2, length=2, samples=2, past=2),
)


def stated(interface: Interface) -> list[Sizes]:
    """The sizes that the settings or the graph ask for."""
    found = []
    if interface.of(InputKind.PICTURE) and (size := pictures.exact_size(interface.near)):
        found.append(Sizes(height=size[0], width=size[1]))
    if interface.of(InputKind.MEL) and (frames := interface.near.number("nb_max_frames")):
        found.append(Sizes(frames=frames))
    for one in interface.of(*DATA):
        found += [_square(n, length=n, frames=n, samples=n) for n in graph_hints.extents(one.value)]
    return found


def ladder(interface: Interface) -> list[Sizes]:
    if not interface.streams:
        return list(LADDER)
    silero = interface.of(InputKind.RATE) and len(interface.state) == 1
    chunk = Sizes(length=1, samples=sound.SILERO_CHUNK if silero else 512, frames=1)
    return [chunk, replace(chunk, past=1), *LADDER]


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


def shapes(interface: Interface, sizes: Sizes, known: Mapping[str, tuple[int, ...]]) -> Shapes:
    """The shape of every input, given those that are known."""
    found: Shapes = {}
    by_name: dict[int | str, int] = {}
    # Masks and positions take their sizes from the data, so they come last.
    order = {
        one.name: (one.name not in known, interface.kinds[one.name] not in (*DATA, InputKind.STATE))
        for one in interface.inputs
    }
    for one in sorted(interface.inputs, key=lambda one: order[one.name]):
        dims, kind = dims_of(one), interface.kinds[one.name]
        shape = list(known.get(one.name, ()))
        for axis, dim in enumerate(() if one.name in known else dims):
            if isinstance(dim, int):
                size = dim
            elif kind is InputKind.STATE:
                size = _state_size(interface, one, axis, sizes)
            elif kind is InputKind.PICTURE and axis == channel_axis(one):
                size = _data_size(one, kind, axis, sizes)
            elif kind in DATA:
                size = by_name.get(dim) or _data_size(one, kind, axis, sizes)
            else:
                size = _following_size(interface, one, axis, found, sizes)
                covers_past = (
                    kind is InputKind.MASK and axis == len(dims) - 1 and not is_foreign(one)
                )
                if covers_past and interface.state:
                    size += past_length(interface, found)
                else:
                    size = by_name.get(dim, size)
            shape.append(size)
        found[one.name] = tuple(shape)
        if kind in DATA:
            by_name |= {d: n for d, n in zip(dims, shape, strict=False) if d and d not in by_name}
    return found


def past_length(interface: Interface, shapes: Mapping[str, tuple[int, ...]]) -> int:
    """How many tokens a key/value cache of these shapes holds."""
    axes = growing_axes(interface)
    return next((shapes[name][axis] for name, axis in axes if name in shapes), 0)


def growing_axes(interface: Interface) -> Iterator[tuple[str, int]]:
    marked = Sizes(past=-1)
    for one in interface.of(InputKind.STATE):
        for axis, dim in enumerate(() if is_foreign(one) else dims_of(one)):
            if isinstance(dim, str) and _state_size(interface, one, axis, marked) == marked.past:
                yield one.name, axis


def _is_batch(axis: int, dim: int | str) -> bool:
    return named("batch|n_audio", dim) if axis else not named("seq|time|len", dim)


def _data_size(one: Input, kind: InputKind, axis: int, sizes: Sizes) -> int:
    dims = dims_of(one)
    dim, rank = dims[axis], len(dims)
    if kind in SOUND and axis == time_axis(one, kind):
        return sizes.samples if kind is InputKind.WAVEFORM else sizes.frames
    if kind is InputKind.TOKENS and rank == 1 and not named("batch", dim):
        return sizes.length
    colours = channel_axis(one) if kind is InputKind.PICTURE else None
    if _is_batch(axis, dim) and (axis or rank > 3 or colours is None):
        return sizes.batch
    if axis == 1 and (filters := graph_hints.first_filter(one.value)):
        return filters[1]
    if axis == colours or (rank > 3 and named("chan", dim)):
        return 3
    if rank > 4 and (named("frames|depth", dim) or axis == 1):
        return VIDEO_FRAMES
    if colours is not None or (rank > 3 and axis > 1):
        last = rank - 1 - (colours == rank - 1)
        return sizes.width if axis == last else sizes.height
    return (axis == rank - 1 and graph_hints.width(one.value)) or sizes.length


def _state_size(interface: Interface, one: Input, axis: int, sizes: Sizes) -> int:
    dims, near = dims_of(one), interface.near
    dim = str(dims[axis])
    if named("seq|past|len|time", dim):
        # Without an encoder beside the model, its cache is made up.
        return sizes.length if is_foreign(one) and one.name not in interface.state else sizes.past
    if re.search(r"batch.*head", dim):
        return sizes.batch * (near.number(*HEADS) or 1)
    if _is_batch(axis, dim) or dim in ("N", "B") or not interface.reads_text or len(dims) < 4:
        return sizes.batch
    if axis == len(dims) - 1:
        hidden = near.number("hidden_size", "n_embd", "d_model") or 0
        derived = hidden // (near.number(*HEADS[1:]) or hidden + 1)
        return near.number("head_size", "head_dim", "d_kv") or derived or sizes.head
    return sizes.past if axis == len(dims) - 2 else near.number(*HEADS) or 1


def _following_size(
    interface: Interface, one: Input, axis: int, found: Shapes, sizes: Sizes
) -> int:
    """A dynamic axis of a mask or the like, from the shape of the data that it describes."""
    dims, data = dims_of(one), interface.subject(one)
    subject = found.get(data.name) if data else None
    along = interface.kinds[one.name] is InputKind.POSITIONS and len(dims) == 1
    if not (subject and data):
        return sizes.batch if _is_batch(axis, dims[axis]) and not along else sizes.length
    if _is_batch(axis, dims[axis]) and not along:
        return subject[0] if len(subject) > 1 else sizes.batch
    if interface.kinds[data.name] is InputKind.PICTURE:
        return subject[max(axis - len(dims), -len(subject))]
    return sequence_length(interface, data, subject)


def sequence_length(interface: Interface, one: Input, shape: tuple[int, ...]) -> int:
    kind = interface.kinds[one.name]
    if kind in SOUND:
        return shape[time_axis(one, kind)]
    dynamic = (
        size for size, dim in zip(shape[1:], dims_of(one)[1:], strict=False) if isinstance(dim, str)
    )
    return next(dynamic, shape[min(1, len(shape) - 1)] if shape else 1)
