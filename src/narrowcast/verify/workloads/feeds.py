"""The inputs of one call: what is known already, and plausible values for all the rest."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, cached_property

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from narrowcast.ir.graph import Use
from narrowcast.storage.tensor import Array
from narrowcast.verify.workloads import graph_hints, pictures, sound
from narrowcast.verify.workloads.episodes import CannotRun, Feeds, Input, Original
from narrowcast.verify.workloads.interface import (
    SOUND,
    TEXT,
    InputKind,
    Interface,
    dims_of,
    is_foreign,
    named,
)
from narrowcast.verify.workloads.sizes import Shapes, Sizes, sequence_length, shapes
from narrowcast.verify.workloads.text import Text

type Shape = tuple[int, ...]

LARGEST_INPUT, LARGEST_GUESS = 1 << 28, 1 << 23  # elements, with fixed axes and with others
# Usual values of settings, by name.
SETTINGS: Mapping[str, tuple[float, ...]] = {
    r"^(speed|length_scale|temperature|repetition_penalty)$": (1,),
    r"^noise_(scale_)?w$": (0.8,),
    r"^noise_scale$": (0.667,),
    r"^f0?_?min$": (50,),
    r"^f0?_?max$": (2000,),
    r"^timesteps?$": (999, 500, 20),
}
VOICE_SCALES = {"noise_scale": 0.667, "length_scale": 1, "noise_w": 0.8}  # Piper's `scales`
# With a random style, Kokoro gives a screech hundreds of times too loud. These are the signs of the
# mean of its 54 voices, with which it speaks.
STYLE_SIGNS = bytes.fromhex("544e21de73136f99b886dc2ca2fbd152f72acbc6ffb46f83e78f669c06637513")
STYLE_SIZE = 0.13
MASKED = -10_000


class Recipe(Struct, frozen=True):
    """What one call is made from."""

    number: int = 0  # of the episode: the seed, and the choice among texts, sounds and pictures
    sizes: Sizes = Sizes()
    known: Feeds = {}  # inputs that are given
    lengths: tuple[int, ...] = ()  # of the rows of known tokens, without their padding
    shapes: Shapes = {}  # of inputs that are not given
    pools: Feeds = {}  # real values, for inputs of another shape
    tame: bool = False  # for models that refuse the usual values, or give NaN
    outlier: int | None = None  # which of the outlier tokens comes first
    step: int = 0
    seen: int = 0  # tokens that the state has taken in


class Feeder:
    def __init__(self, interface: Interface) -> None:
        self.interface = interface
        self.texts = {one.name: Text(interface, one) for one in interface.of(*TEXT)}
        self.notes: list[str] = []  # on what was given and not run
        self._signal = cache(self._signal_of)

    def shapes(self, recipe: Recipe) -> Shapes:
        known = recipe.shapes | {name: array.shape for name, array in recipe.known.items()}
        return shapes(self.interface, recipe.sizes, known)

    def feeds(self, recipe: Recipe) -> Feeds:
        chosen, feeds = self.shapes(recipe), {}
        for index, one in enumerate(self.interface.inputs):
            if one.name in recipe.known:
                feeds[one.name] = recipe.known[one.name]
                continue
            shape, guessed = chosen[one.name], any(isinstance(d, str) for d in dims_of(one)[1:])
            if math.prod(shape) > (LARGEST_GUESS if guessed else LARGEST_INPUT):
                raise CannotRun(f"its input {one.name!r} would be too large")
            varies = self.interface.kinds[one.name] is not InputKind.SETTING
            random = np.random.default_rng([recipe.number, index, recipe.step * varies])
            values = self._values(one, chosen, recipe, random) if all(shape) else 0
            feeds[one.name] = np.array(np.broadcast_to(values, shape), one.dtype, order="C")
        return feeds

    def from_ids(self, one: Input, ids: Array) -> Array:
        """Rows of token ids in the form that the input takes."""
        dims = dims_of(one)
        if self.interface.kinds[one.name] is InputKind.TOKENS:
            return ids.astype(one.dtype).reshape(
                (*ids.shape[:-1], *[1] * (len(dims) - 2), -1)[-len(dims) :]
            )
        if model := self._embedder:
            [lookup] = model.inputs
            [rows, *_] = model.run({lookup.name: ids.astype(lookup.dtype)}).outputs.values()
            return np.asarray(rows, one.dtype)
        size = dims[-1] if isinstance(dims[-1], int) else self.interface.near.number("hidden_size")
        rows = [np.random.default_rng(token).normal(0, 0.1, size or 1) for token in ids.flat]
        return np.asarray(rows, one.dtype).reshape(*ids.shape, -1)

    @cached_property
    def _embedder(self) -> Original | None:
        path = self.interface.near.sibling("decoder", "embed_tokens")
        model = path and self.interface.model.sibling(path)
        return model if model and len(model.inputs) == 1 else None

    def _values(
        self, one: Input, chosen: Shapes, recipe: Recipe, random: np.random.Generator
    ) -> Array | float | str:
        kind, shape = self.interface.kinds[one.name], chosen[one.name]
        if one.name in recipe.pools:
            return np.resize(recipe.pools[one.name], shape)
        match kind:
            case InputKind.STATE if one.name in self.interface.state or not is_foreign(one):
                return 0
            case InputKind.TOKENS:
                return self._tokens(one, shape, recipe, random)
            case InputKind.EMBEDDED:
                return self.from_ids(one, self._tokens(one, shape[:-1], recipe, random))
            case InputKind.PICTURE:
                return self._picture(one, shape, recipe)
            case _ if kind in SOUND:
                return self._sound(one, shape, recipe)
            case InputKind.MASK:
                return self._mask(one, chosen, recipe)
            case InputKind.POSITIONS | InputKind.LENGTH | InputKind.SEGMENTS:
                return self._counts(one, chosen, recipe)
            case InputKind.RATE:
                return sound.stated_rate(self.interface.near) or recipe.sizes.rate
            case InputKind.CACHE_SWITCH:
                return recipe.step > 0 or recipe.seen > 0
            case InputKind.SWITCH:
                return recipe.tame or recipe.number != 1  # both branches
            case InputKind.STRINGS:
                return "a sample"
            case InputKind.SETTING | InputKind.INTEGERS:
                return self._setting(one, shape, recipe, random)
        return self._features(one, shape, recipe, random)

    def _lengths(self, rows: int, count: int, recipe: Recipe) -> Array:
        """How much of each row is not padding. With a mask, the last of several has some."""
        lengths = np.resize(recipe.lengths or count, rows)
        masks = [] if self.interface.state or recipe.known else self.interface.of(InputKind.MASK)
        # Where the sizes are fixed, as in exports for phones, even a single text is padded.
        alone = recipe.number == 0 and any(dims_of(one)[:1] == (1,) for one in masks)
        if masks and (rows > 1 or alone) and not recipe.tame and recipe.outlier is None:
            lengths[-1] -= count // 4
        return lengths

    def _tokens(
        self, one: Input, shape: Shape, recipe: Recipe, random: np.random.Generator
    ) -> Array:
        text, count = self.texts[one.name], shape[-1]
        ids = np.full((math.prod(shape[:-1]), count), text.padding)
        if recipe.tame:
            return random.integers(0, min(text.rows or 2, 2), shape)
        for row, length in enumerate(self._lengths(len(ids), count, recipe)):
            start = recipe.seen if one is self.interface.driver else 0
            ids[row, :length] = text.sample(recipe.number + row, start + length, random)[start:]
            if recipe.outlier is not None and text.outliers:
                # The first token attends to nothing else, and makes the largest activations.
                first = len(text.frame[0]) if text.continues else 0
                places = ids[row, first::3][: len(text.outliers)]
                places[:] = np.roll(text.outliers, -recipe.outlier - row)[: len(places)]
        return ids.reshape(shape)

    def _mask(self, one: Input, chosen: Shapes, recipe: Recipe) -> Array:
        shape, subject = chosen[one.name], self.interface.subject(one)
        mask = np.ones(shape, bool)
        own = subject is self.interface.driver and self.interface.reads_text
        if own and subject and self.interface.state:
            count = sequence_length(self.interface, subject, chosen[subject.name])
            square = len(shape) > 2 and shape[-2] == count
            rows = np.arange(count)[:, None] if square else count - 1
            mask &= np.arange(shape[-1]) <= recipe.seen + rows  # causal, in a cache of any size
        elif len(shape) == 4 and subject in self.interface.of(InputKind.PICTURE):
            mask[..., : shape[-2] // 2, :] = False  # a region to paint over, or to keep
        elif len(shape) > 1:
            lengths = self._lengths(
                shape[0], shape[-1], recipe if own else replace(recipe, lengths=())
            )
            mask &= np.arange(shape[-1]) < lengths.reshape(-1, *[1] * (len(shape) - 1))
        if one.dtype.kind == "f" and graph_hints.is_additive(one.value):
            fused = any(port.use is Use.MASK for port in graph_hints.readers(one.value))
            return np.where(mask, 0, np.finfo(one.dtype).min if fused else MASKED)
        return ~mask if named("padding", one.name) else mask

    def _counts(self, one: Input, chosen: Shapes, recipe: Recipe) -> Array | int:
        kind, shape = self.interface.kinds[one.name], chosen[one.name]
        subject = self.interface.subject(one)
        seen = 0 if is_foreign(one) else recipe.seen
        along = np.arange(shape[-1]) if shape else np.array(0)
        if kind is InputKind.POSITIONS:
            return along + seen
        if kind is InputKind.SEGMENTS:  # a pair of texts
            paired = recipe.number == 1 and (graph_hints.table_rows(one.value) or 0) > 1
            return (along >= along.size // 2) * (paired and not recipe.known)
        count = sequence_length(self.interface, subject, chosen[subject.name]) if subject else 4
        if named("past", one.name):
            return seen
        if named("total|seqlens_k", one.name):
            return seen + count - named("seqlens_k", one.name)
        return np.resize(recipe.lengths or count, shape)

    def _setting(
        self, one: Input, shape: Shape, recipe: Recipe, random: np.random.Generator
    ) -> Array | float:
        if one.name == "scales" and shape == (3,) and self.interface.reads_text:
            stated = (
                (self.interface.near.setting(key), usual) for key, usual in VOICE_SCALES.items()
            )
            return np.array([s if isinstance(s, int | float) else usual for s, usual in stated])
        for pattern, values in SETTINGS.items():
            if named(pattern, one.name) and not recipe.tame:
                return values[recipe.number % len(values)]
        if one.dtype.kind not in "iu":
            return random.uniform(0.5, 1, shape) * (graph_hints.full_scale(one.value) or 1)
        if rows := graph_hints.table_rows(one.value):
            return random.integers(0, min(rows, 2) if recipe.tame else rows, shape)
        most = 1 if recipe.tame else 127 if one.dtype.itemsize == 1 else 4
        return random.integers(1, most, shape, endpoint=True)

    def _features(
        self, one: Input, shape: Shape, recipe: Recipe, random: np.random.Generator
    ) -> Array:
        if named("^style$|^ref_s$", one.name) and self.interface.reads_text:
            return self._style(shape, recipe)
        if recipe.tame:
            return random.uniform(0.5, 1, shape) * (graph_hints.full_scale(one.value) or 1)
        # A mean is what a running sum or a slow decay builds up.
        values = random.standard_normal(shape, np.float64 if one.dtype == float else np.float32)
        values += self.interface.streams and recipe.number == 0
        if scaling := one.scaling or graph_hints.standardization(one.value):
            mean, deviation = scaling
            if deviation is None:  # features often vary in proportion to their size
                deviation = np.where((mean != 0) & (recipe.number == 0), np.abs(mean) / 3, 1)
            with suppress(ValueError):  # they belong to other axes
                return np.broadcast_to(mean + deviation * values, shape)
        return np.multiply(values, graph_hints.full_scale(one.value) or 1, out=values)

    def _style(self, shape: Shape, recipe: Recipe) -> Array:
        """A voice file of Kokoro's is float32 vectors, one for each length of text."""
        near, size = self.interface.near, math.prod(shape)
        voice = near.file("voices/*.bin") or near.file("voices.bin")
        if voice and (rows := voice.stat().st_size // (4 * size)):
            start = 4 * size * min(recipe.sizes.length, rows - 1)
            style = np.fromfile(voice, "<f4", size, offset=start)
            if (np.abs(style) < 100 * STYLE_SIZE).all():  # else it is an archive of that name
                return style.reshape(shape)
        signs = np.unpackbits(np.frombuffer(STYLE_SIGNS, np.uint8)) * 2.0 - 1
        return np.resize(signs * STYLE_SIZE, shape)

    def _picture(self, one: Input, shape: Shape, recipe: Recipe) -> Array:
        from narrowcast.verify.workloads.scenes import scene

        rows = []
        for row in range(min(shape[0], 3) if len(shape) > 3 else 1):
            height, width = pictures.spatial(one, shape)
            line = width >= 3 * height or "trocr" in self.interface.near.text("config.json")
            pixels = scene(recipe.number + row, height, width, line)
            pixels = np.roll(pixels.clip(3 * recipe.tame), 2 * recipe.step, 1)  # a video pans
            usual = 1 if recipe.tame else recipe.number
            rows.append(
                pictures.arranged(pictures.synthetic(pixels, one, self.interface.near, usual), one)
            )
        return np.concatenate(rows).take(range(shape[0]), 0, mode="wrap")

    def _sound(self, one: Input, shape: Shape, recipe: Recipe) -> Array:
        count = sequence_length(self.interface, one, shape)
        rate, whole = recipe.sizes.rate, 0 if self.interface.streams else count
        preparation, features = self._signal(one, recipe.number, rate, whole, recipe.tame)
        start = recipe.step * preparation.advance(count)
        return preparation.arranged(features.take(range(start, start + count), 0, mode="wrap"))

    def _signal_of(
        self, one: Input, number: int, rate: int, count: int, tame: bool
    ) -> tuple[sound.Preparation, Array]:
        preparation = sound.Preparation(self.interface, one, rate)
        samples = sound.speech(0 if tame else number, preparation.rate).samples
        if number != 0 or tame:  # only the first is followed by silence
            samples = np.resize(samples, max(count * preparation.hop, len(samples)))
        features = preparation.frames(samples, count)
        unknown = preparation.kind is InputKind.WAVEFORM and preparation.missing
        if number == 2 and unknown and np.abs(features).max() < 1:
            features = sound.standardized(features)  # as wav2vec 2.0 and its kin take it
        return preparation, features
