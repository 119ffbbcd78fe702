"""A picture file as upright pixels of a given size and channels."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from msgspec import Struct
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from narrowcast.errors import InputError, NarrowcastError

type Picture = Path | Image.Image
type Size = tuple[int | None, int | None]  # height and width; None keeps the picture's own

MAX_LEVEL = 255
DEEP_WHITE = {"I": 65535, "F": 1}  # by the first letter of the modes that have more than 8 bits
MAX_PIXELS = 1 << 28  # of a resized picture
# What makes a picture upright, by its EXIF orientation.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
WHITE_IS_ZERO = 0  # a TIFF's photometric interpretation


class Framing(Struct, frozen=True):
    size: Size
    mode: str  # Pillow's: L, RGB or RGBA
    fit: str
    resample: Image.Resampling
    background: tuple[int, ...]


def pixels_of(picture: Picture, framing: Framing) -> npt.NDArray[Any]:
    """Levels from 0 to 255 as (height, width, channels): uint8, or floats for deep pictures."""
    try:
        loaded = _loaded(picture)
        upright = _upright(loaded)
        if upright.mode[0] in DEEP_WHITE:
            return _deep_pixels(upright, framing, getattr(loaded, "tag_v2", {}))
        return np.atleast_3d(_framed(_in_mode(upright, framing), framing, _blank(framing)))
    except NarrowcastError as error:
        raise InputError(f"{name_of(picture)}: {error}") from None
    except UnidentifiedImageError:
        raise InputError(f"{picture}: not a picture that Pillow reads; save it as PNG") from None
    except Image.DecompressionBombError as error:
        raise InputError(f"{name_of(picture)}: too many pixels; scale it down first") from error
    except Exception as error:  # Pillow's decoders raise many kinds
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise InputError(
            f"{name_of(picture)}: a damaged picture ({error}); save it again"
        ) from error


def in_rgb(path: Path) -> Image.Image:
    """The upright picture at its own size, over white."""
    whole = Framing((None, None), "RGB", "stretch", Image.Resampling.BILINEAR, (MAX_LEVEL,) * 3)
    return Image.fromarray(pixels_of(path, whole).round().astype(np.uint8))


def name_of(picture: Picture) -> str:
    return str(picture) if isinstance(picture, Path) else "a picture in memory"


def _loaded(picture: Picture) -> Image.Image:
    if isinstance(picture, Image.Image):
        picture.load()
        return picture
    with picture.open("rb") as file:
        opened = Image.open(file)
        if opened.format == "EPS":
            raise InputError("PostScript is a program, and is never run; save it as PNG")
        opened.load()
        return opened


def _upright(picture: Image.Image) -> Image.Image:
    """Not `ImageOps.exif_transpose`, which writes all other tags again and fails on odd ones."""
    turn = None
    with suppress(Exception):  # viewers too show a picture as it is if they cannot read its EXIF
        turn = TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    return picture if turn is None else picture.transpose(turn)


def _in_mode(picture: Image.Image, framing: Framing) -> Image.Image:
    """What lies under a transparent pixel is arbitrary, so the background shows there instead."""
    if picture.has_transparency_data and framing.mode != "RGBA":
        canvas = Image.new("RGBA", picture.size, framing.background)
        picture = Image.alpha_composite(canvas, picture.convert("RGBA"))
    return picture if picture.mode == framing.mode else picture.convert(framing.mode)


def _blank(framing: Framing) -> Any:
    return Image.new("RGB", (1, 1), framing.background).convert(framing.mode).getpixel((0, 0))


def _deep_pixels(
    picture: Image.Image, framing: Framing, tiff: Mapping[int, Any]
) -> npt.NDArray[Any]:
    """Pillow's own conversion would clip these greys at 255, and not scale them."""
    grey, white = np.asarray(picture).astype(np.float32), DEEP_WHITE[picture.mode[0]]
    if (bits := tiff.get(ExifTags.Base.BitsPerSample, [16])[0]) < 16:
        white = 2**bits - 1
    if not 0 <= grey.min() <= grey.max() <= white:
        raise InputError(f"its values are not between 0 and {white}; scale them to that range")
    if tiff.get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO:
        grey = white - grey  # Pillow does this itself only up to 8 bits

    def plane(values: npt.NDArray[Any], blank: float) -> npt.NDArray[Any]:
        framed = _framed(Image.fromarray(values.astype(np.float32)), framing, blank)
        return np.asarray(framed.clip(0, white).astype(np.float64) * MAX_LEVEL / white)

    clear = grey == picture.info.get("transparency", -1)
    blanks = np.atleast_1d(_blank(framing)) * white / MAX_LEVEL
    if framing.mode == "RGBA":
        planes = [plane(grey, blank) for blank in blanks[:3]] + [plane(~clear * white, white)]
    else:
        planes = [plane(np.where(clear, blank, grey), blank) for blank in blanks]
    return np.dstack(planes)


def _framed(picture: Image.Image, framing: Framing, blank: Any) -> npt.NDArray[Any]:
    size = (framing.size[1] or picture.width, framing.size[0] or picture.height)
    if size[0] * size[1] > MAX_PIXELS:
        raise InputError(f"past the limit of {MAX_PIXELS:,} pixels; choose a smaller --size")
    if size == picture.size:
        return np.asarray(picture)
    if framing.fit == "crop":
        return np.asarray(ImageOps.fit(picture, size, framing.resample))
    if framing.fit == "pad":
        return np.asarray(ImageOps.pad(picture, size, framing.resample, blank))
    return np.asarray(picture.resize(size, framing.resample))
