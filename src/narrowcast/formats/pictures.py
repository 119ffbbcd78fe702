"""Pictures as the input tensors of models."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from narrowcast.errors import InputError, UsageError
from narrowcast.numeric.arrays import cast
from narrowcast.numeric.formats import Format
from narrowcast.storage.pictures import MAX_LEVEL, Framing, Picture, Size, name_of, pixels_of
from narrowcast.storage.tensor import Array
from narrowcast.storage.workers import Workspace, run

type PerChannel = float | Sequence[float]

LAYOUTS = ("NCHW", "NHWC", "CHW", "HWC")
# Pillow's mode, and the order in which its channels are taken.
CHANNELS = {
    "RGB": ("RGB", slice(None)),
    "BGR": ("RGB", slice(None, None, -1)),
    "GREY": ("L", slice(None)),
    "RGBA": ("RGBA", slice(None)),
}
CHANNELS_BY_COUNT = {3: "RGB", 1: "GREY", 4: "RGBA"}  # the likeliest first


class Slot(Struct, frozen=True):
    """What a model's input says about its pictures. None is a size that it leaves open."""

    layout: str = "NCHW"
    count: int | None = None
    channels: int | None = None
    size: Size = (None, None)


def slot_of(shape: Sequence[int | None], layout: str | None) -> Slot:
    """Read a shape in the given layout, or in the one whose channel axis is plausible."""
    slots = []
    for candidate in LAYOUTS if layout is None else [layout]:
        if len(candidate) == len(shape):
            sizes = dict(zip(candidate, shape, strict=True))
            slots.append(Slot(candidate, sizes.get("N"), sizes["C"], (sizes["H"], sizes["W"])))
    for channels in (*CHANNELS_BY_COUNT, None):
        for slot in slots:
            if slot.channels == channels:
                return slot
    raise InputError(
        f"its input of shape {tuple(shape)} is not {layout or 'pictures'} with 1, 3 or 4 channels"
    )


class Levels:
    """`(level * scale - mean) / std` for each channel, computed in float64 and rounded once."""

    def __init__(
        self, target: Format, channels: int, scale: float | None, mean: PerChannel, std: PerChannel
    ) -> None:
        self.target = target
        self._scale = (1 / MAX_LEVEL if target.is_float else 1) if scale is None else scale
        self._mean, self._std = _each(mean, channels, "mean"), _each(std, channels, "std")
        with np.errstate(all="ignore"):
            exact = self._normalised(np.arange(MAX_LEVEL + 1)[:, None]).T
        if not np.isfinite(exact).all():
            raise UsageError("--scale, --mean and --std must be finite, and --std not zero")
        whole = target.is_float or (exact == exact.round()).all()
        if not (whole and target.min <= exact.min() and exact.max() <= target.max):
            raise UsageError(
                f"pixels would become {exact.min():g} to {exact.max():g} in steps that {target} "
                "cannot hold; change --scale, --mean or --std, or the type"
            )
        self._tables = self._rounded(exact)

    def fill(self, out: Array, pixels: Array) -> None:
        """Both are (height, width, channels). 8-bit levels are looked up, not computed."""
        if pixels.dtype != np.uint8:
            levels = pixels if self.target.is_float else pixels.round()
            out[...] = self._rounded(self._normalised(levels))
            return
        for channel, table in enumerate(self._tables):
            table.take(pixels[..., channel], out=out[..., channel], mode="wrap")

    def _normalised(self, levels: Array) -> Array:
        return np.asarray((levels * self._scale - self._mean) / self._std)

    def _rounded(self, values: Array) -> Array:
        if hasattr(np, self.target.name):  # NumPy rounds once too, and LLVM need not be loaded
            return values.astype(self.target.dtype)
        return np.asarray(cast(values, self.target))


def _each(given: PerChannel, channels: int, name: str) -> Array:
    values = np.ravel(np.asarray(given, np.float64))
    if values.size not in (1, channels):
        raise UsageError(f"--{name} takes one number, or one for each of {channels} channels")
    return np.broadcast_to(values, channels)


def batch_of(
    pictures: Sequence[Picture], framing: Framing, order: slice, levels: Levels, layout: str
) -> Array:
    """Decode on all cores, holding one picture for each."""
    first = pixels_of(pictures[0], framing)
    sizes = dict(zip("NHWC", (len(pictures), *first.shape), strict=True))
    axes = "N" + layout.removeprefix("N")
    batch = np.empty([sizes[axis] for axis in axes], levels.target.dtype)
    slots = batch.transpose([axes.index(axis) for axis in "NHWC"])

    def fill(_: Workspace, index: int) -> int:
        pixels = pixels_of(pictures[index], framing) if index else first
        if pixels.shape != first.shape:
            raise InputError(
                f"{name_of(pictures[index])}: its height and width are {pixels.shape[:2]}, and the "
                f"first picture's {first.shape[:2]}; --size gives them one size"
            )
        levels.fill(slots[index], pixels[..., order])
        return 0

    run(range(len(pictures)), fill)
    return batch if "N" in layout else batch[0]
