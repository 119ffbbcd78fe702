"""The inputs of one call: what is known already, and plausible values for all the rest."""

import math
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict, replace

from narrowcast.ir.graph import Role, Use
from narrowcast.storage.tensor import Array
from narrowcast.verify.workloads import graph_hints, pictures, sound
from narrowcast.verify.workloads.episodes import CannotRun, Feeds, Original, Step
from narrowcast.verify.workloads.interface import Interface
from narrowcast.verify.workloads.specs import DATA, MASKS, SOUND, TEXT, InputKind, InputSpec, Shape
from narrowcast.verify.workloads.text import Text

LARGEST_INPUT, LARGEST_GUESS = 1 << 28, 1 << 23  # elements, with fixed axes and with others
# With a random style, Kokoro gives a screech hundreds of times too loud. These are the signs of the
# mean of its 54 voices, with which it speaks.
STYLE_SIGNS = bytes.fromhex("544e21de73136f99b886dc2ca2fbd152f72acbc6ffb46f83e78f669c06637513")
STYLE_SIZE = 0.13
MASKED = -10_000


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


class CallSpec(Struct, frozen=True):
    """What one call is made from."""

    number: int = 0  # of the episode: the seed, and the choice among texts, sounds and pictures
    sizes: Sizes = Sizes()
    rate: int = sound.SPEECH_RATE
    known: Feeds = {}  # inputs that are given
    lengths: tuple[int, ...] = ()  # of the rows of known tokens, without their padding
    shapes: dict[str, Shape] = {}  # of inputs that are not given
    pools: Feeds = {}  # real values, for inputs of another shape
    small_positive: bool = False  # for models that refuse the usual values, or give NaN
    outlier: int | None = None  # which of the outlier tokens comes first
    step: int = 0
    seen: int = 0  # tokens that the state has taken in

    def sized(self, **sizes: int) -> CallSpec:
        return replace(self, sizes=replace(self.sizes, **sizes))


class Attempt(NamedTuple):
    """A first call that ran."""

    call: CallSpec
    step: Step


class Feeder:
    def __init__(self, model: Original, interface: Interface) -> None:
        self.model, self.interface = model, interface
        self.texts = {spec.name: Text(interface, spec) for spec in interface.of(*TEXT)}
        self._preparation = cache(partial(sound.Preparation, interface))
        self._speech = cache(sound.Preparation.synthetic)

    def shapes(self, call: CallSpec) -> dict[str, Shape]:
        """Of every input, so that they agree with each other and with those that are known."""
        interface, batches = self.interface, []
        found = call.shapes | {name: array.shape for name, array in call.known.items()}
        labelled = {a.label: a.size for spec in interface.specs for a in spec.axes if a.size}
        for spec in interface.of(*DATA, *[InputKind.STATE] * interface.reads_text):
            settled = found.get(spec.name) or [axis.size or 0 for axis in spec.axes]
            for index, (axis, size) in enumerate(zip(spec.axes, settled, strict=False)):
                labelled[axis.label] = size or labelled.get(axis.label, 0)
                if size and axis.role == "batch" and spec.is_open(index):
                    batches.append(size // axis.times)
        labelled.pop("", None)
        # Data come first and state next, as what follows takes its sizes from them.
        unknown = [spec for spec in interface.specs if spec.name not in found]
        for spec in sorted(unknown, key=lambda s: (s.kind not in DATA, s.kind != InputKind.STATE)):
            by_role = asdict(call.sizes)
            if batches and spec.kind not in (InputKind.PICTURE, *SOUND):  # too costly to multiply
                by_role["batch"] = batches[0]
            if subject := spec.subject:
                theirs = found[subject.name]
                by_role |= zip((axis.role for axis in subject.axes), theirs, strict=False)
                by_role["length"] = subject.length(theirs)
            by_role["total"] = interface.past_length(found) + by_role["length"]
            shape = []
            for axis in spec.axes:
                size = labelled.get(axis.label) or by_role.get(axis.role, 1) * axis.times
                shape.append(size if axis.size is None else axis.size)
                if axis.label:
                    labelled[axis.label] = shape[-1]
            found[spec.name] = tuple(shape)
        return found

    def volume(self, call: CallSpec) -> int:
        shapes = self.shapes(call)
        return max(sum(math.prod(shapes[spec.name]) for spec in self.interface.of(*DATA)), 1)

    def feeds(self, call: CallSpec) -> Feeds:
        chosen, feeds = self.shapes(call), {}
        past = self.interface.past_length({name: chosen[name] for name in call.known})
        call = replace(call, seen=call.seen or past)
        for index, spec in enumerate(self.interface.specs):
            if spec.name in call.known:
                feeds[spec.name] = call.known[spec.name]
                continue
            shape, guessed = chosen[spec.name], any(axis.size is None for axis in spec.axes[1:])
            if math.prod(shape) > (LARGEST_GUESS if guessed else LARGEST_INPUT):
                raise CannotRun(f"its input {spec.name!r} would be too large")
            random = np.random.default_rng([call.number, index, call.step])
            values = self._values(spec, chosen, call, random) if all(shape) else 0
            feeds[spec.name] = np.array(np.broadcast_to(values, shape), spec.dtype, order="C")
        return feeds

    def from_ids(self, spec: InputSpec, ids: Array) -> Array:
        """Rows of token ids in the form that the input takes."""
        if spec.kind is InputKind.TOKENS:
            shape = (*ids.shape[:-1], *[1] * (len(spec.axes) - 2), -1)
            return ids.astype(spec.dtype).reshape(shape[-len(spec.axes) :])
        if model := self._embedder:
            [lookup] = model.inputs
            [rows, *_] = model.run({lookup.name: ids.astype(lookup.dtype)}).outputs.values()
            return np.asarray(rows, spec.dtype)
        size = spec.axes[-1].size or self.interface.folder.number("hidden_size") or 1
        rows = [np.random.default_rng(token).normal(0, 0.1, size) for token in ids.flat]
        return np.asarray(rows, spec.dtype).reshape(*ids.shape, -1)

    @cached_property
    def _embedder(self) -> Original | None:
        path = self.interface.folder.sibling("decoder", "embed_tokens")
        model = path and self.model.sibling(path)
        return model if model and len(model.inputs) == 1 else None

    def _values(
        self, spec: InputSpec, chosen: dict[str, Shape], call: CallSpec, random: np.random.Generator
    ) -> Array | float | str:
        shape, subject = chosen[spec.name], spec.subject
        count = subject.length(chosen[subject.name]) if subject else 4
        seen = 0 if spec.of_encoder else call.seen
        along = np.arange(shape[-1]) if shape else np.array(0)
        if spec.name in call.pools:
            return np.resize(call.pools[spec.name], shape)
        match spec.kind:
            case InputKind.STATE if spec.fed_from or not spec.of_encoder:
                return 0
            case InputKind.TOKENS:
                return self._tokens(spec, shape, call, random)
            case InputKind.EMBEDDINGS:
                return self.from_ids(spec, self._tokens(spec, shape[:-1], call, random))
            case InputKind.PICTURE:
                preparation = pictures.Preparation(spec, self.interface.picture_settings)
                return preparation.synthetic(shape, call.number, call.step, call.small_positive)
            case kind if kind in SOUND:
                return self._sound(spec, shape, call)
            case kind if kind in MASKS:
                return self._mask(spec, shape, count, call)
            case InputKind.POSITIONS:
                return along + seen
            case InputKind.SEGMENTS:  # one sample is a pair of texts
                paired = call.number == 1 and (graph_hints.table_rows(spec.value) or 0) > 1
                return (along >= along.size // 2) * (paired and not call.known)
            case InputKind.LENGTH:
                return np.resize(call.lengths or count, shape)
            case InputKind.PAST_LENGTH:
                return seen
            case InputKind.TOTAL_LENGTH | InputKind.LAST_POSITION:
                return seen + count - (spec.kind is InputKind.LAST_POSITION)
            case InputKind.RATE:
                return sound.stated_rate(self.interface.folder) or call.rate
            case InputKind.CACHE_SWITCH:
                return call.step > 0 or call.seen > 0
            case InputKind.SWITCH:
                return call.small_positive or call.number != 1  # both branches
            case InputKind.STRINGS:
                return "a sample"
            case InputKind.STYLE:
                return self._style(shape, call)
        return self._numbers(spec, shape, call, random)

    def _lengths(self, rows: int, count: int, call: CallSpec) -> Array:
        """How much of each row is not padding. With a mask, the last of several has some."""
        lengths = np.resize(call.lengths or count, rows)
        masks = [] if self.interface.state or call.known else self.interface.of(*MASKS)
        # Where the sizes are fixed, as in exports for phones, even a single text is padded.
        alone = call.number == 0 and any(a.size == 1 for mask in masks for a in mask.axes[:1])
        if masks and (rows > 1 or alone) and not call.small_positive and call.outlier is None:
            lengths[-1] -= count // 4
        return lengths

    def _tokens(
        self, spec: InputSpec, shape: Shape, call: CallSpec, random: np.random.Generator
    ) -> Array:
        text, count = self.texts[spec.name], shape[-1]
        if call.small_positive:
            return random.integers(0, min(text.rows or 2, 2), shape)
        ids = np.full((math.prod(shape[:-1]), count), text.padding)
        start = call.seen if spec is self.interface.driver else 0
        for row, length in enumerate(self._lengths(len(ids), count, call)):
            ids[row, :length] = text.sample(call.number + row, start, length, random)
            if call.outlier is not None and text.outliers:
                # The first token attends to nothing else, and makes the largest activations.
                first = len(text.frame[0]) if spec is self.interface.answer else 0
                places = ids[row, first::3][: len(text.outliers)]
                places[:] = np.roll(text.outliers, -call.outlier - row)[: len(places)]
        return ids.reshape(shape)

    def _mask(self, spec: InputSpec, shape: Shape, count: int, call: CallSpec) -> Array:
        mask, subject = np.ones(shape, bool), spec.subject
        of_text = subject is self.interface.driver and self.interface.reads_text
        if of_text and self.interface.state:
            square = len(shape) > 2 and shape[-2] == count
            rows = np.arange(count)[:, None] if square else count - 1
            mask &= np.arange(shape[-1]) <= call.seen + rows  # causal, in a cache of any size
        elif len(shape) == 4 and subject and subject.kind is InputKind.PICTURE:
            mask[..., : shape[-2] // 2, :] = False  # a region to paint over, or to keep
        elif len(shape) > 1:
            own = call if of_text else replace(call, lengths=())
            lengths = self._lengths(shape[0], shape[-1], own)
            mask &= np.arange(shape[-1]) < lengths.reshape(-1, *[1] * (len(shape) - 1))
        if spec.dtype.kind == "f" and graph_hints.is_read_by(spec.value, Use.MASK, Role.ADD):
            fused = graph_hints.is_read_by(spec.value, Use.MASK)
            return np.where(mask, 0, np.finfo(spec.dtype).min if fused else MASKED)
        return ~mask if spec.kind is InputKind.PADDING else mask

    def _numbers(
        self, spec: InputSpec, shape: Shape, call: CallSpec, random: np.random.Generator
    ) -> Array:
        small, scale = call.small_positive, graph_hints.full_scale(spec.value) or 1
        if spec.usual and not small:
            return np.array(spec.usual[call.number % len(spec.usual)])
        if spec.dtype.kind in "iu":
            if rows := graph_hints.table_rows(spec.value):
                return random.integers(0, min(rows, 2) if small else rows, shape)
            most = 1 if small else 127 if spec.dtype.itemsize == 1 else 4
            return random.integers(1, most, shape, endpoint=True)
        if small or spec.kind is InputKind.SETTING:
            return random.uniform(0.5, 1, shape) * scale
        values = random.standard_normal(shape, np.float64 if spec.dtype == float else np.float32)
        # A mean is what a running sum or a slow decay builds up.
        values += self.interface.streams and call.number == 0
        if scaling := spec.scaling or graph_hints.standardization(spec.value):
            mean, deviation = scaling
            if deviation is None:  # features often vary in proportion to their size
                deviation = np.where((mean != 0) & (call.number == 0), np.abs(mean) / 3, 1)
            with suppress(ValueError):  # they belong to other axes
                return np.broadcast_to(mean + deviation * values, shape)
        return np.multiply(values, scale, out=values)

    def _style(self, shape: Shape, call: CallSpec) -> Array:
        """A voice file of Kokoro's is float32 vectors, one for each length of text."""
        folder, size = self.interface.folder, math.prod(shape)
        voice = folder.file("voices/*.bin") or folder.file("voices.bin")
        if voice and (rows := voice.stat().st_size // (4 * size)):
            start = 4 * size * min(call.sizes.length, rows - 1)
            style = np.fromfile(voice, "<f4", size, offset=start)
            if (np.abs(style) < 100 * STYLE_SIZE).all():  # else it is an archive of that name
                return style.reshape(shape)
        signs = np.unpackbits(np.frombuffer(STYLE_SIGNS, np.uint8)) * 2.0 - 1
        return np.resize(signs * STYLE_SIZE, shape)

    def _sound(self, spec: InputSpec, shape: Shape, call: CallSpec) -> Array:
        count, preparation = spec.length(shape), self._preparation(spec, call.rate)
        features = self._speech(preparation, call.number, 0 if self.interface.streams else count)
        start = call.step * preparation.advance(count)
        return preparation.arranged(features.take(range(start, start + count), 0, mode="wrap"))
