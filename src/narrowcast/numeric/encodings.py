"""How values are stored: a number format, and perhaps a scale for each block of them."""

import math
from typing import Literal

from msgspec import Struct

from narrowcast.numeric.formats import BY_NAME, E2M1, E8M0, FLOAT32, Format

E4M3 = BY_NAME["float8_e4m3fn"]


class Encoding(Struct, frozen=True):
    """A value is its code times its block's scale, over the global scale if there is one."""

    format: Format
    block: tuple[int, int] | None = None  # rows and columns that share a scale; 0 means all
    scale: Format | None = None  # None: that of the weights
    global_scale: bool = False
    # The scales to try, as steps of their format from the least that clips no value. The one with
    # the least error wins. Without any, a block's largest value becomes the largest code.
    candidates: range = range(0)
    # The error is a sum of squares, or of fourth powers, which spare a block's largest values.
    power: Literal[2, 4] = 2
    max_divergence: float | None = None  # a few times what it costs a small language model

    @property
    def name(self) -> str:
        """Its name in SCALED. Other tools write more kinds, which are named by their parts."""
        for name, known in SCALED.items():
            if (known.format, known.block) == (self.format, self.block):
                return name
        return f"scaled {self.format.short_name}" if self.block else self.format.name

    @property
    def bits(self) -> float:
        """For each value, with its share of a block's scale. A whole row's scale is not counted."""
        values = math.prod(self.block or (0,))
        return self.format.bits + ((self.scale or FLOAT32).bits / values if values else 0)

    @property
    def tolerance(self) -> float:
        """The default limit of a tensor's relative L2 error. Typical weights have 0.4 of it."""
        return self.format.roundoff

    @property
    def divergence(self) -> float:
        """The default limit of a model's next-token Kullback-Leibler divergence."""
        return self.max_divergence or 16 * self.tolerance**2


SCALED = {
    "fp8-block": Encoding(E4M3, (128, 128), max_divergence=0.15),
    "fp8-channel": Encoding(E4M3, (1, 0), max_divergence=0.15),
    "mxfp8": Encoding(E4M3, (1, 32), E8M0, candidates=range(1), max_divergence=0.15),
    "mxfp4": Encoding(E2M1, (1, 32), E8M0, candidates=range(-1, 1), power=4, max_divergence=2),
    "nvfp4": Encoding(
        E2M1, (1, 16), E4M3, global_scale=True, candidates=range(-2, 6), max_divergence=0.6
    ),
}
