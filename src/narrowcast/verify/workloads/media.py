"""A user's arrays, text, sound or picture as the inputs of one call after another."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from narrowcast.errors import InputError
from narrowcast.planning.weights import listed
from narrowcast.verify.workloads import pictures, sound
from narrowcast.verify.workloads.episodes import Input
from narrowcast.verify.workloads.feeds import Feeder, Recipe
from narrowcast.verify.workloads.interface import DATA, SOUND, TEXT, InputKind, Interface, dims_of
from narrowcast.verify.workloads.samples import MEDIA, Given, Unsuited, checked
from narrowcast.verify.workloads.siblings import FIRST_DECODER
from narrowcast.verify.workloads.sizes import SAMPLE_RATE, Sizes, past_length, sequence_length
from narrowcast.verify.workloads.surroundings import read_text

type Calls = list[Recipe]  # of one episode

KINDS = {"text": TEXT, "sound": SOUND, "pictures": (InputKind.PICTURE,)}
BATCH_TOKENS = 512  # short texts share a call


def prepared(feeder: Feeder, sample: Given, accepted: Callable[[], Sizes]) -> list[Calls]:
    """`accepted` gives sizes that the model runs on, for the chunks of a stream."""
    if not isinstance(path := sample.content, Path):
        return [[_arrays(feeder.interface, sample)]]
    interface, medium = feeder.interface, MEDIA[path.suffix.lower()]
    takers = interface.of(*KINDS[medium])
    if medium == "text":  # the tokens of an encoder's decoder are not the user's text
        takers = [one for one in takers if not feeder.texts[one.name].continues]
    if not takers or (interface.is_later_decoder and interface.near.sibling(*FIRST_DECODER)):
        names = [one.name for one in interface.of(*DATA)]
        advice = "put its encoder beside it, or " * interface.has_encoder
        raise Unsuited(
            f"{path}: none of the model's inputs {names} is known to take {medium}; "
            f"{advice}give arrays in a .npz file"
        )
    one = takers[0]
    if medium == "text":
        return _texts(feeder, one, path)
    if medium == "pictures":
        if (count := pictures.frame_count(path)) > 1:
            feeder.notes.append(f"Of the {count} frames of {path}, only the first was run.")
        pixels = pictures.given(path, one, interface.near)
        if pixels.ndim > 3 and isinstance(rows := dims_of(one)[0], int):
            pixels = pixels.repeat(rows, 0)
        return [[Recipe(known={one.name: np.array(pixels, one.dtype, order="C")})]]
    sizes, chunk = Sizes(), None
    if interface.streams:
        sizes = accepted()
        chunk = sequence_length(interface, one, feeder.shapes(Recipe(sizes=sizes))[one.name])
    pieces = sound.Preparation(interface, one, SAMPLE_RATE).given(sound.read(path), path, chunk)
    calls = [
        Recipe(sizes=sizes, known={one.name: np.array(piece, one.dtype, order="C")})
        for piece in pieces
    ]
    return [calls] if chunk else [[call] for call in calls]


def _arrays(interface: Interface, sample: Given) -> Recipe:
    optional = [one.name for one in interface.of(InputKind.STATE, InputKind.CACHE_SWITCH)]
    known = checked(sample, interface.inputs, optional)
    data = [known[one.name] for one in interface.of(*DATA)]
    if data and not data[0].size:
        raise InputError(
            f"{sample.origin}: has no rows, so it would verify nothing; give a sample with data"
        )
    sizes = Sizes(batch=next((len(array) for array in data if array.ndim > 1), 1))
    seen = past_length(interface, {name: array.shape for name, array in known.items()})
    return Recipe(sizes=sizes, known=known, seen=seen)


def _texts(feeder: Feeder, one: Input, path: Path) -> list[Calls]:
    """A sample for each paragraph or, in a file without blank lines, for each line."""
    interface, text = feeder.interface, feeder.texts[one.name]
    content = "\n".join(read_text(path).strip().splitlines())
    paragraphs = re.split(r"\n\s*\n", content)
    parts = paragraphs if len(paragraphs) > 1 else content.splitlines()
    rows = [ids for part in parts for ids in text.given(part.strip(), path)]
    if text.tokenizer and text.tokenizer.phonetic:
        encode = text.tokenizer.encode
        if lost := [s for s in dict.fromkeys(content) if s.strip() and not encode(s, False)]:
            feeder.notes.append(f"The voice has no id for {listed(lost)}, in {path}.")
    if not rows:
        raise InputError(
            f"{path}: holds no text, so it would verify nothing; give a file with some"
        )
    dims = dims_of(one)[:-1] if interface.kinds[one.name] is InputKind.EMBEDDED else dims_of(one)
    batch, length = (dim if isinstance(dim, int) else 0 for dim in (1, *dims)[-2:])

    def call(group: list[list[int]]) -> Recipe:
        group = [group[row % len(group)] for row in range(batch or len(group))]
        size = length or max(map(len, group))
        ids = np.array([row + [text.padding] * (size - len(row)) for row in group])
        return Recipe(known={one.name: feeder.from_ids(one, ids)}, lengths=tuple(map(len, group)))

    if length == 1 and interface.state:
        return [[call([[token]]) for token in row] for row in rows]
    # Padding changes the result of a model that has no mask, and is no part of a generation.
    together = batch or (len(rows) if interface.of(InputKind.MASK) and not interface.state else 1)
    groups: list[list[list[int]]] = []
    for row in sorted(rows, key=len):
        count = len(groups[-1]) if groups else together
        if count >= together or (not batch and (count + 1) * len(row) > BATCH_TOKENS):
            groups.append([])
        groups[-1].append(row)
    return [[call(group)] for group in groups]
