"""`narrowcast.image`."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageColor

from narrowcast.api.arguments import PathLike, is_remote, path_of, several
from narrowcast.api.formats import ONNX, Source, handler_named
from narrowcast.errors import InputError, UsageError
from narrowcast.formats.pictures import (
    CHANNELS,
    CHANNELS_BY_COUNT,
    LAYOUTS,
    Levels,
    PerChannel,
    Slot,
    batch_of,
    slot_of,
)
from narrowcast.numeric.formats import FLOAT16, Format, format_of
from narrowcast.storage.output import check_destinations, staged
from narrowcast.storage.paths import file_errors
from narrowcast.storage.pictures import Framing, Size
from narrowcast.storage.sources import watching

FITS = ("stretch", "crop", "pad")
FILTERS = tuple(name.lower() for name in Image.Resampling.__members__)


def image(
    pictures: PathLike | Image.Image | Iterable[PathLike | Image.Image],
    dst: PathLike | None = None,
    *,
    like: PathLike | None = None,
    to: object = None,
    size: int | str | Sequence[int] | None = None,
    layout: str | None = None,
    channels: str | None = None,
    scale: float | None = None,
    mean: PerChannel = 0.0,
    std: PerChannel = 1.0,
    fit: str = "stretch",
    resample: str = "bilinear",
    background: str = "white",
    overwrite: bool = False,
) -> npt.NDArray[Any]:
    """Make a batch of pictures for a model, and write it to `dst` if that is given.

    Each value is `(level * scale - mean) / std`, with levels from 0 to 255 whatever the picture's
    depth. By default that is RGB divided by 255, as float16 in NCHW, at the pictures' own size.
    `like` names an ONNX model whose input supplies `to`, `size` (height, width), `layout` and
    `channels` instead. A `dst` that ends in `.npy` gets a header; others get raw bytes.
    """
    given = [p if isinstance(p, Image.Image) else _picture(p) for p in several(pictures)]
    if not given:
        raise UsageError("no pictures were given; name at least one")
    destination = None if dst is None else path_of(dst, "dst")
    layout = layout and _choice(layout, LAYOUTS, "layout")
    with file_errors(destination or "the pictures"), watching():
        model = None if like is None else Source(like, "like")
        target, slot = _input_of(model, layout) if model else (FLOAT16, Slot(layout or "NCHW"))
        sources = [p for p in given if isinstance(p, Path)]
        if destination:
            if handler_named(destination) and destination.suffix.lower() != ".npy":
                raise UsageError(f"{dst}: name a .npy file, or one such as .bin for raw bytes")
            sources += model.files() if model else ()
            check_destinations([destination], sources, overwrite=overwrite)

        channels = channels or CHANNELS_BY_COUNT[slot.channels or 3]
        mode, order = CHANNELS[
            _choice(channels.upper().replace("GRAY", "GREY"), CHANNELS, "channels")
        ]
        framing = Framing(
            slot.size if size is None else _size(size),
            mode,
            _choice(fit, FITS, "fit"),
            Image.Resampling[_choice(resample, FILTERS, "resample").upper()],
            _colour(background),
        )
        _check_slot(slot, len(given), framing, like)
        levels = Levels(target if to is None else format_of(to), len(mode), scale, mean, std)
        batch = batch_of(given, framing, order, levels, slot.layout)
        if destination:
            with staged([destination], sources, overwrite=overwrite) as [temporary]:
                _write(temporary, batch)
    return batch


def _picture(given: object) -> Path:
    return Source(given, "a picture").data if is_remote(given) else path_of(given, "a picture")


def _input_of(source: Source, layout: str | None) -> tuple[Format, Slot]:
    if not (model := source.path) or source.handler is not ONNX:
        raise InputError(f"{model}: --like takes an ONNX model; use --size, --layout and --to")
    from narrowcast.formats.onnx import first_input

    format, shape = first_input(model)
    try:
        return format, slot_of(shape, layout)
    except InputError as error:
        raise InputError(f"{model}: {error}; use --size, --layout and --to") from None


def _check_slot(slot: Slot, count: int, framing: Framing, model: object) -> None:
    if count > 1 and "N" not in slot.layout:
        raise UsageError(
            f"the layout {slot.layout} holds one picture, not {count}; add N to --layout"
        )
    for name, fixed, ours in (
        ("batch size", slot.count, count),
        ("number of channels", slot.channels, len(framing.mode)),
        *zip(("height", "width"), slot.size, framing.size, strict=True),
    ):
        if fixed not in (None, ours):
            raise InputError(
                f"{model}: its {name} is {fixed}, not {ours}; match that, or leave out --like"
            )


def _write(path: Path, batch: npt.NDArray[Any]) -> None:
    if path.suffix.lower() == ".npy":
        from narrowcast.formats.checkpoints.arrays import save

        save(path, batch)
    else:
        path.write_bytes(batch.view(np.uint8).data)


def _choice(given: str, choices: Iterable[str], option: str) -> str:
    for choice in choices:
        if choice.lower() == given.lower():
            return choice
    raise UsageError(f"unknown {option} {given!r}; choose from {', '.join(choices)}")


def _size(given: int | str | Sequence[int]) -> Size:
    words = re.split("[xX,]", given) if isinstance(given, str) else several(given)
    sides = [int(word) if str(word).strip().isdecimal() else 0 for word in words]
    if len(sides) not in (1, 2) or min(sides) < 1:
        raise UsageError("--size takes a height and a width above zero, or one number for both")
    return sides[0], sides[-1]


def _colour(name: str) -> tuple[int, ...]:
    try:
        return ImageColor.getrgb(name)[:3]
    except ValueError:
        raise UsageError(f"unknown colour {name!r}; give a name or #rrggbb") from None
