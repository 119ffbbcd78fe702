"""The rounding modes and overflow policies."""

from typing import Literal, get_args

from msgspec import Struct

from narrowcast.errors import UsageError

Rounding = Literal["nearest-even", "nearest-away", "toward-zero", "up", "down", "stochastic"]
Overflow = Literal["raise", "saturate", "ieee"]


class Mode(Struct, frozen=True):
    """How a value that the target cannot hold exactly is converted."""

    rounding: Rounding = "nearest-even"
    overflow: Overflow = "raise"
    flush_subnormals: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for name, choices in (("rounding", get_args(Rounding)), ("overflow", get_args(Overflow))):
            if (value := getattr(self, name)) not in choices:
                raise UsageError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")
        if not hasattr(self.seed, "__index__"):
            raise UsageError(f"the seed must be an integer, not {self.seed!r}")
