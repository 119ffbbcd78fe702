"""A picture as a model takes it, prepared as transformers' image processors do."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.errors import InputError
from narrowcast.storage.tensor import Array
from narrowcast.verify.workloads import graph_hints
from narrowcast.verify.workloads.folder import PREPROCESSOR, ModelFolder
from narrowcast.verify.workloads.profiles import Profile
from narrowcast.verify.workloads.specs import AxisRole, InputSpec, Shape

type Size = tuple[int, int]  # height and width

# Means and deviations that are tried where nothing states them.
USUAL = (((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), (0, 1), (0.5, 0.5))
LUMA = np.array([[0.299], [0.587], [0.114]])
# The steps that are followed, or that leave a picture as it is.
STEPS = {"do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_pad", "do_grayscale"}
STEPS |= {"do_flip_channel_order", "do_flip_channels", "do_convert_rgb", "do_reduce_labels"}
STEPS |= {"do_convert_annotations"}
# Settings of processors that cut a picture into tiles or patches, or pad it in a way of their own.
OTHER_STEPS = {
    "pad_mode",
    "patch_size",
    "crop_to_patches",
    "image_grid_pinpoints",
    "split_resolutions",
}
LONGEST_SIDE = 8192
MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError)


class Settings:
    """The folder's, over the defaults of its kind of processor."""

    def __init__(self, folder: ModelFolder, profile: Profile) -> None:
        self.folder, self.profile = folder, profile
        stated = {key: value for key, value in folder.preprocessor.items() if value is not None}
        self.are_stated = bool(
            stated.keys() & {"image_mean", "crop_size", *STEPS - {"do_normalize"}}
        )
        self.values = {**profile.pictures, **stated}
        self.get = self.values.get

    def refuse_other_steps(self) -> None:
        asked = {key for key, value in self.values.items() if value}
        other = {key for key in asked if key.startswith("do_")} - STEPS | (asked & OTHER_STEPS)
        if "do_pad" in asked and not asked & {"pad_size", "padding"}:  # each pads in its own way
            other.add("do_pad")
        if other:
            raise ValueError(f"{min(other)!r} is not supported")

    def exact_size(self) -> dict[str, int]:
        """The size that every prepared picture has, if the settings give one."""
        with suppress(*MALFORMED):
            wide, tall = (self.geometry(size)[2] for size in ((600, 800), (800, 600)))
            if wide == tall:
                return {"height": wide[0], "width": wide[1]}
        side = self.folder.number("image_size", most=LONGEST_SIDE)
        return {"height": side, "width": side} if side else {}

    def geometry(self, size: Size) -> tuple[Size, Size, Size]:
        """What a picture is resized to, what is cut from its centre, and what that is padded to."""
        get = self.get
        wanted = get("size") if get("do_resize", True) else None
        crop = get("crop_size") if get("do_center_crop", True) else None
        if isinstance(wanted, int) and not get("default_to_square", True):
            wanted = {"shortest_edge": wanted, "longest_edge": get("max_size")}
        if isinstance(wanted, dict) and not wanted.get("height"):
            shortest, longest = wanted.get("shortest_edge"), wanted.get("longest_edge")
            limits = [wanted.get(key) or math.inf for key in ("max_height", "max_width")]
            if shortest and shortest >= get("uncropped_from", math.inf):
                return (_pair(shortest),) * 3
            if shortest and (share := get("crop_pct")):
                shortest, crop = int(shortest / share), crop or shortest
            scale = min((shortest or math.inf) / min(size), (longest or math.inf) / max(size))
            scale = min(scale, limits[0] / size[0], limits[1] / size[1])
            # By its shortest edge a picture has that edge rounded, and by its longest, both.
            rounded = (min(size),) if shortest else size if longest else ()
            wanted = [int(n * scale + (0.5 if n in rounded else 1e-6)) for n in size]
        resized = _pair(wanted or size)
        if get("keep_aspect_ratio"):  # scaled as little as possible
            scale = min(resized[0] / size[0], resized[1] / size[1], key=lambda s: abs(1 - s))
            resized = _pair([round(side * scale) for side in size])
        unit, rounding = get("ensure_multiple_of"), round
        if not unit and get("do_resize", wanted is not None):
            unit, rounding = get("size_divisor"), get("size_rounding", math.floor)
        if unit:
            resized = _pair([max(rounding(side / unit), 1) * unit for side in resized])
        cropped = _pair(crop or resized)
        padded = get("do_pad") and get("pad_size")
        if get("do_pad") and get("padding") == "symmetric":  # always some, up to a multiple
            unit = get("pad_size") or self.values["size_divisor"]
            padded = [(side // unit + 1) * unit for side in cropped]
        return resized, cropped, _pair(padded or cropped)

    def levels(self, pixels: Array) -> Array:
        get = self.get
        levels = pixels * float(get("rescale_factor", 1 / 255) if get("do_rescale", True) else 1)
        levels = levels - bool(get("rescale_offset"))
        mean, deviation = (np.array(get(key, 0.5), float) for key in ("image_mean", "image_std"))
        if get("do_normalize", "image_mean" in self.values):
            levels = (levels - mean) / deviation
        if get("include_top"):  # EfficientNet's divides twice
            levels = levels / deviation
        if get("do_grayscale"):
            levels = (levels @ LUMA).repeat(3, -1)
        return np.flip(levels, -1) if get("do_flip_channel_order") else np.asarray(levels)


class Preparation:
    """How one input is made from pictures."""

    def __init__(self, spec: InputSpec, settings: Settings) -> None:
        self.spec, self.settings = spec, settings
        roles = (AxisRole.HEIGHT, AxisRole.WIDTH, AxisRole.CHANNELS)
        self.places = [max(i for i, a in enumerate(spec.axes) if a.role is r) for r in roles]
        self.white = _white(spec)
        self.is_known = settings.are_stated or spec.dtype.kind in "iu" or self.white is not None

    def given(self, path: Path, notes: list[str]) -> Array:
        from PIL import Image

        from narrowcast.storage.pictures import in_rgb

        settings, folder = self.settings, self.settings.folder
        if not self.is_known:
            raise InputError(
                f"{path}: how the model wants pictures prepared is not known: "
                f"{folder.lacking(PREPROCESSOR)}, or make an array with `narrowcast image`"
            )
        picture, resample = in_rgb(path), settings.get("resample", 2)
        with Image.open(path) as whole:
            if (count := getattr(whole, "n_frames", 1)) > 1:
                notes.append(f"Of the {count} frames of {path}, only the first was run.")
        try:
            settings.refuse_other_steps()
            (height, width), (rows, columns), frame = settings.geometry(picture.size[::-1])
            top, left = (height - rows) // 2, (width - columns) // 2
            picture = picture.resize((width, height), resample)
            picture = picture.crop((left, top, left + columns, top + rows))
            wanted = [self.spec.axes[i].size or n for i, n in zip(self.places, frame, strict=False)]
            if frame == (rows, columns):  # an export may have fixed what the settings leave open
                picture = picture.resize((wanted[1], wanted[0]), resample)
            levels = self._levels(np.asarray(picture))
            margins = [(0, whole - part) for whole, part in zip(wanted, levels.shape, strict=False)]
            levels = np.pad(levels, [*margins, (0, 0)], settings.get("padding", "constant"))
        except MALFORMED as error:
            raise InputError(
                f"{folder.file(PREPROCESSOR)}: cannot be followed ({error}); "
                "make an array with `narrowcast image`"
            ) from error
        one_row = self._arranged(levels, self.spec.axes[self.places[2]].size or 3)
        shape = [axis.size or n for axis, n in zip(self.spec.axes, one_row.shape, strict=True)]
        return np.broadcast_to(one_row, shape)

    def synthetic(self, shape: Shape, number: int, step: int, positive: bool) -> Array:
        from narrowcast.verify.workloads.scenes import scene

        height, width, channels = (shape[axis] for axis in self.places)
        line, rows = width >= 3 * height or self.settings.profile.reads_print, []
        mean, deviation = USUAL[1 if positive else number % len(USUAL)]
        for row in range(min(shape[0], 3) if len(shape) > 3 else 1):
            pixels = scene(number + row, height, width, line).clip(3 * positive)
            pixels = np.roll(pixels, 2 * step, 1)  # a video pans
            levels = (pixels / 255 - mean) / deviation
            with suppress(*MALFORMED):
                levels = self._levels(pixels) if self.is_known else levels
            rows.append(self._arranged(levels, channels))
        return np.concatenate(rows).take(range(shape[0]), 0, mode="wrap")

    def _levels(self, pixels: Array) -> Array:
        if self.spec.dtype.kind in "iu":
            return np.asarray(pixels.astype(int) - 128 * (self.spec.dtype == np.int8))
        return pixels * (self.white / 255) if self.white else self.settings.levels(pixels)

    def _arranged(self, levels: Array, channels: int) -> Array:
        """From (height, width, 3) to the input's axes, with one row."""
        rank = len(self.spec.axes)
        levels = levels @ LUMA if channels == 1 else levels.take(range(channels), -1, mode="wrap")
        return np.moveaxis(levels.reshape(levels.shape + (1,) * (rank - 3)), range(3), self.places)


def _white(spec: InputSpec) -> float | None:
    """The level of white, for a model that scales its pictures itself."""
    if scale := graph_hints.full_scale(spec.value):
        return 255 if scale < 257 else scale
    if (scaling := graph_hints.standardization(spec.value)) and scaling[0].min() > 0.3:
        return 255 if scaling[0].max() > 2 else 1
    return None


def _pair(size: Any) -> Size:
    size = (size["height"], size["width"]) if isinstance(size, dict) else size
    height, width = map(int, np.broadcast_to(size, 2))
    if not 0 < min(height, width) <= max(height, width) <= LONGEST_SIDE:
        raise ValueError(f"a side must be from 1 to {LONGEST_SIDE} pixels")
    return height, width
