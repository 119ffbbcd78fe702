"""What `inspect` finds, as plain data. `narrowcast.report` renders it."""

from pathlib import Path
from typing import Literal

from msgspec import Struct


class TensorFacts(Struct):
    """One stored tensor. Types such as bool are not read, and have no range."""

    name: str
    type: str
    shape: tuple[int, ...]
    elements: int
    bytes: int
    target: str | None = None  # None if no target applies to its type
    problem: str = ""  # why its values would keep it from the target
    lowest: float | None = None  # of the finite values
    highest: float | None = None
    smallest: float | None = None  # the least magnitude above zero
    nonfinite: int = 0
    overflowed: int = 0
    vanished: int = 0
    error: float = 0.0  # relative L2, of rounding the values that do not overflow
    exponents: dict[int, int] = {}  # values by floor(log2(abs(x)))


class TypeShare(Struct, frozen=True):
    """All tensors of one type."""

    type: str
    tensors: int
    elements: int
    bytes: int


class Guess(Struct, frozen=True):
    """What an input or an output of a model is taken to be."""

    name: str
    side: Literal["input", "output"]
    kind: str  # as --input-kind or --measure spells it
    shape: tuple[int | str, ...] | None  # a word stands for a size that varies; None if unknown
    source: str  # what the guess rests on, such as "its name"


class Inspection(Struct, frozen=True):
    """The result of `inspect`."""

    source: Path | None  # None for a state dict
    size: int  # bytes, all files together
    targets: list[str]
    bytes_before: int  # of the tensors
    bytes_after: int  # if every tensor without a problem were converted
    types: list[TypeShare]  # the largest first
    tensors: list[TensorFacts]  # the worst first
    guesses: list[Guess] = []  # of a model that can be run

    @property
    def problems(self) -> list[TensorFacts]:
        return [tensor for tensor in self.tensors if tensor.problem]
