"""The shape of a batch of pictures, and filling one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from msgspec import Struct

from narrowcast.errors import InputError
from narrowcast.formats.pictures.levels import Levels
from narrowcast.storage.pictures import Framing, Picture, Size, name_of, pixels_of
from narrowcast.storage.workers import Workspace, run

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


def batch_of(
    pictures: Sequence[Picture], framing: Framing, order: slice, levels: Levels, layout: str
) -> npt.NDArray[Any]:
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
