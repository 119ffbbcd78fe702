"""A picture as a model takes it, prepared as transformers' image processors do."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.errors import InputError
from narrowcast.storage.tensor import Array
from narrowcast.verify.workloads import graph_hints
from narrowcast.verify.workloads.episodes import Input
from narrowcast.verify.workloads.interface import channel_axis, dims_of, named
from narrowcast.verify.workloads.surroundings import PREPROCESSOR, Surroundings

type Size = tuple[int, int]  # height and width

SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm"})
SUFFIXES |= {".pgm", ".avif"}
# Means and deviations that are tried where nothing states them.
USUAL = (((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), (0, 1), (0.5, 0.5))
BY_SHORTEST_EDGE = "clip|convnext|detr|yolos|mobile|bit"  # read a bare `size` as that edge
UNCROPPED_FROM = 384  # ConvNeXt's processor squeezes pictures of this size, and crops smaller ones
FLIP = "do_flip_channel_order"  # MobileViT's, which does not normalise whatever its mean
STEPS = {FLIP, "do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_convert_rgb"}
STEPS |= {"do_pad", "do_convert_annotations", "do_reduce_labels"}
LONGEST_SIDE = 8192
MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError)


def exact_size(near: Surroundings) -> Size | None:
    """The size that every prepared picture has, if the settings give one."""
    try:
        wide, tall = (_geometry(near.preprocessor, size)[1] for size in ((600, 800), (800, 600)))
    except MALFORMED:
        wide, tall = (0, 0), (1, 1)
    side = near.number("image_size", most=LONGEST_SIDE)
    return wide if wide == tall else (side, side) if side else None


def given(path: Path, one: Input, near: Surroundings) -> Array:
    from narrowcast.storage.pictures import in_rgb

    settings = near.preprocessor
    if not is_known(one, near):
        raise InputError(
            f"{path}: how the model wants pictures prepared is not known: "
            f"{near.lacking(PREPROCESSOR)}, or make an array with `narrowcast image`"
        )
    picture = in_rgb(path)
    try:
        asked = {key for key, value in settings.items() if key.startswith("do_") and value}
        if unknown := asked - STEPS:
            raise ValueError(f"{min(unknown)!r} is not supported")
        (height, width), (rows, columns) = _geometry(settings, (picture.height, picture.width))
        picture = picture.resize((width, height), settings.get("resample", 2))
        top, left = (height - rows) // 2, (width - columns) // 2
        picture = picture.crop((left, top, left + columns, top + rows))
        frame = _pair((settings.get("do_pad") and settings.get("pad_size")) or (rows, columns))
        fixed = zip(spatial(one, dims_of(one)), frame, strict=True)
        wanted = [dim if isinstance(dim, int) else size for dim, size in fixed]
        if frame == (rows, columns):  # an export may have fixed what the settings leave open
            picture = picture.resize((wanted[1], wanted[0]), settings.get("resample", 2))
        levels = _stated_levels(np.asarray(picture), one, near)
        margins = [(0, whole - part) for whole, part in zip(wanted, levels.shape, strict=False)]
        return arranged(np.pad(levels, [*margins, (0, 0)]), one)
    except MALFORMED as error:
        raise InputError(
            f"{near.file(PREPROCESSOR)}: cannot be followed ({error}); "
            "make an array with `narrowcast image`"
        ) from error


def frame_count(path: Path) -> int:
    from PIL import Image

    with suppress(Exception), Image.open(path) as picture:  # `given` says what is wrong with it
        return getattr(picture, "n_frames", 1)
    return 1


def synthetic(pixels: Array, one: Input, near: Surroundings, number: int) -> Array:
    if is_known(one, near):
        try:
            return _stated_levels(pixels, one, near)
        except MALFORMED:
            pass
    mean, deviation = USUAL[number % len(USUAL)]
    return np.asarray((pixels / 255 - mean) / deviation)


def spatial(one: Input, shape: tuple[Any, ...]) -> tuple[Any, ...]:
    """The height and the width."""
    return shape[-3:-1] if channel_axis(one) == len(shape) - 1 else shape[-2:]


def arranged(levels: Array, one: Input) -> Array:
    """From (height, width, 3) to the input's axes, with one row."""
    dims, axis = dims_of(one), channel_axis(one) or 0
    channels = (
        dims[axis]
        if isinstance(dims[axis], int)
        else (graph_hints.first_filter(one.value) or (0, 3))[1]
    )
    if channels == 1:
        levels = levels @ np.array([[0.299], [0.587], [0.114]])
    elif channels != 3:
        levels = levels.take(range(int(channels)), -1, mode="wrap")
    levels = np.moveaxis(levels, -1, axis - len(dims))
    return levels.reshape((1,) * (len(dims) - 3) + levels.shape)


def is_known(one: Input, near: Surroundings) -> bool:
    stated = not near.preprocessor.keys().isdisjoint(
        {"image_mean", "crop_size", *STEPS} - {"do_normalize"}
    )
    return stated or one.dtype.kind in "iu" or _white(one) is not None


def _white(one: Input) -> float | None:
    """The level of white, for a model that scales its pictures itself."""
    if scale := graph_hints.full_scale(one.value):
        return 255 if scale < 257 else scale
    if (scaling := graph_hints.standardization(one.value)) and scaling[0].min() > 0.3:
        return 255 if scaling[0].max() > 2 else 1
    return None


def _stated_levels(pixels: Array, one: Input, near: Surroundings) -> Array:
    settings = near.preprocessor
    if one.dtype.kind in "iu":
        return np.asarray(pixels.astype(int) + np.iinfo(one.dtype).min)
    if white := _white(one):
        return pixels * (white / 255)
    levels = pixels * float(
        settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    )
    if settings.get("do_normalize", "image_mean" in settings and not settings.get(FLIP)):
        mean, deviation = (
            np.array(settings.get(key, 0.5), float) for key in ("image_mean", "image_std")
        )
        levels = (levels - mean) / deviation
    return levels[..., ::-1] if settings.get(FLIP) else levels


def _geometry(settings: dict[str, Any], size: Size) -> tuple[Size, Size]:
    """What a picture is resized to, and what is then cut from its centre."""
    kind = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    wanted = settings.get("size") if settings.get("do_resize", True) else None
    crop = settings.get("crop_size") if settings.get("do_center_crop", True) else None
    if isinstance(wanted, int) and named(BY_SHORTEST_EDGE, kind):
        wanted = {"shortest_edge": wanted, "longest_edge": settings.get("max_size")}
    if isinstance(wanted, dict) and not wanted.get("height"):
        shortest, longest = wanted.get("shortest_edge"), wanted.get("longest_edge")
        if shortest and (share := settings.get("crop_pct")) and not crop:
            if shortest >= UNCROPPED_FROM:
                return (shortest, shortest), (shortest, shortest)
            shortest, crop = int(shortest / share), shortest
        scale = min((shortest or np.inf) / min(size), (longest or np.inf) / max(size))
        wanted = [round(n * scale) if n == min(size) else int(n * scale + 1e-6) for n in size]
    resized = _pair(wanted or size)
    if settings.get("keep_aspect_ratio"):  # scaled as little as possible
        scale = min(resized[0] / size[0], resized[1] / size[1], key=lambda s: abs(1 - s))
        resized = _pair([round(side * scale) for side in size])
    if unit := settings.get("ensure_multiple_of"):
        resized = _pair([max(round(side / unit), 1) * unit for side in resized])
    if unit := settings.get("size_divisor") or named("yolos", kind) * 16:
        resized = _pair([max(side // unit, 1) * unit for side in resized])
    return resized, _pair(crop or resized)


def _pair(size: Any) -> Size:
    size = (size["height"], size["width"]) if isinstance(size, dict) else size
    height, width = map(int, np.broadcast_to(size, 2))
    if not 0 < min(height, width) <= max(height, width) <= LONGEST_SIDE:
        raise ValueError(f"a side must be from 1 to {LONGEST_SIDE} pixels")
    return height, width
