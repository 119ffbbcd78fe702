"""A user's arrays, text, sound or picture as the inputs of one call after another."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from narrowcast.verify.workloads import pictures, sound
from narrowcast.verify.workloads.feeds import CallSpec, Feeder
from narrowcast.verify.workloads.samples import MEDIA, Given, Unsuited, checked
from narrowcast.verify.workloads.specs import DATA, MASKS, SOUND, TEXT, InputKind, InputSpec

type Calls = list[CallSpec]  # of one episode

KINDS = {"text": TEXT, "sound": SOUND, "pictures": (InputKind.PICTURE,)}
BATCH_TOKENS = 512  # short texts share a call


def prepared(
    feeder: Feeder, sample: Given, accepted: Callable[[], CallSpec], notes: list[str]
) -> list[Calls]:
    """`accepted` gives a call that the model takes, for the size of a stream's chunks."""
    interface = feeder.interface
    if not isinstance(path := sample.content, Path):
        return [[CallSpec(known=checked(sample, interface.specs))]]
    medium = MEDIA[path.suffix.lower()]
    spec = next((s for s in interface.of(*KINDS[medium]) if s is not interface.answer), None)
    if not spec or (interface.is_later_decoder and interface.earlier_model()):
        names = [spec.name for spec in interface.of(*DATA)]
        advice = "put its encoder beside it" if interface.has_encoder else "use --input-kind"
        raise Unsuited(
            f"{path}: none of the model's inputs {names} is known to take {medium}; "
            f"{advice}, or give arrays in a .npz file"
        )
    if any(axis.size == 0 for axis in spec.axes):
        raise Unsuited(f"{path}: the model's {spec.name!r} has an axis of size 0")
    if medium == "text":
        return _texts(feeder, spec, feeder.texts[spec.name].given(path, notes))

    if medium == "pictures":
        picture = pictures.Preparation(spec, interface.picture_settings).given(path, notes)
        return [[CallSpec(known={spec.name: np.array(picture, spec.dtype, order="C")})]]
    base = CallSpec(sizes=accepted().sizes) if interface.streams else CallSpec()
    chunk = spec.length(feeder.shapes(base)[spec.name]) if interface.streams else None
    pieces = sound.Preparation(interface, spec).given(path, chunk)
    calls = [replace(base, known={spec.name: np.array(x, spec.dtype, order="C")}) for x in pieces]
    return [calls] if interface.streams else [[call] for call in calls]


def _texts(feeder: Feeder, spec: InputSpec, rows: list[list[int]]) -> list[Calls]:
    interface, padding = feeder.interface, feeder.texts[spec.name].padding
    axes = spec.axes[:-1] if spec.kind is InputKind.EMBEDDINGS else spec.axes
    batch, length = (1, *(axis.size or 0 for axis in axes))[-2:]

    def call(group: list[list[int]]) -> CallSpec:
        group = [group[row % len(group)] for row in range(batch or len(group))]
        size = length or max(map(len, group))
        ids = np.array([row + [padding] * (size - len(row)) for row in group])
        known = {spec.name: feeder.from_ids(spec, ids)}
        return CallSpec(known=known, lengths=tuple(map(len, group)))

    if length == 1 and interface.state:
        return [[call([[token]]) for token in row] for row in rows]
    # Padding changes the result of a model that has no mask, and is no part of a generation.
    together = batch or (len(rows) if interface.of(*MASKS) and not interface.state else 1)
    groups: list[list[list[int]]] = []
    for row in sorted(rows, key=len):
        count = len(groups[-1]) if groups else together
        if count >= together or (not batch and (count + 1) * len(row) > BATCH_TOKENS):
            groups.append([])
        groups[-1].append(row)
    return [[call(group)] for group in groups]
