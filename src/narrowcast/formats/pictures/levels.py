"""From a pixel's level to the number that a model takes."""

from collections.abc import Sequence

import numpy as np

from narrowcast.errors import UsageError
from narrowcast.numeric.arrays import cast
from narrowcast.numeric.formats import Format
from narrowcast.storage.pictures import MAX_LEVEL
from narrowcast.storage.tensor import Array

type PerChannel = float | Sequence[float]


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
            out[...] = self._rounded(
                self._normalised(pixels if self.target.is_float else pixels.round())
            )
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
