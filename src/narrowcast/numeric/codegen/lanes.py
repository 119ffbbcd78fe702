"""What steps are written in: vectors that read like NumPy arrays, inside a loop over a buffer.

There are two implementations. One emits LLVM instructions, and one computes with NumPy at once.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

type Operand = Lanes | float
type Combine = Callable[[Lanes, Lanes], Lanes]
type Step = Callable[[Any], None]  # what a kernel does with one vector; it takes a Loop

# What a step can total, in the order of RoundingStats.
TOTALS = (
    *("overflowed", "vanished", "nonfinite", "lowest", "highest", "smallest"),
    *("squared_norm", "squared_error"),
)
# A bin for each exponent of float64, four times over: neighbouring values often share a bin, and
# would wait for each other on one counter.
HISTOGRAM = (4, 2048)


def unsigned(bits: int) -> np.dtype[Any]:
    return np.dtype(f"u{bits // 8}")


def _operator(operation: str) -> Callable[[Lanes, Operand], Lanes]:
    return lambda lanes, other: lanes._binary(operation, other)


class Lanes(ABC):
    """One vector. A Python number as an operand takes its type, and is broadcast."""

    dtype: np.dtype[Any]
    value: Any

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize

    @property
    @abstractmethod
    def width(self) -> int: ...

    @abstractmethod
    def like(self, operand: Operand) -> Lanes: ...

    @abstractmethod
    def constants(self, numbers: Sequence[float]) -> Lanes:
        """A vector of these numbers, of the same element type."""

    @abstractmethod
    def view(self, dtype: npt.DTypeLike) -> Lanes: ...

    @abstractmethod
    def astype(self, dtype: npt.DTypeLike) -> Lanes: ...

    @abstractmethod
    def replaced(self, mask: Lanes, other: Operand) -> Lanes:
        """These lanes, with `other` wherever the mask is set."""

    @abstractmethod
    def shuffled(self, positions: Sequence[int]) -> Lanes: ...

    @abstractmethod
    def _binary(self, operation: str, other: Operand) -> Lanes:
        """`operation` is a relation such as "<", or the name of an instruction in llvmlite."""

    add = __add__ = _operator("add")
    __sub__ = _operator("sub")
    __mul__ = _operator("mul")
    __truediv__ = _operator("div")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    __lt__ = _operator("<")
    __le__ = _operator("<=")
    __gt__ = _operator(">")
    __ge__ = _operator(">=")
    equals = _operator("==")

    def __rsub__(self, other: float) -> Lanes:
        return self.like(other) - self

    def __invert__(self) -> Lanes:
        return self ^ -1

    def minimum(self, other: Operand) -> Lanes:
        return self.replaced(self > other, other)

    def maximum(self, other: Operand) -> Lanes:
        return self.replaced(self < other, other)

    def tile(self, times: int) -> Lanes:
        return self.shuffled([*range(self.width)] * times)

    def repeat(self, times: int) -> Lanes:
        return self.shuffled([lane // times for lane in range(self.width * times)])

    def fold(self, combine: Combine, width: int = 1) -> Lanes:
        """Combine the two halves of the vector until at most `width` lanes remain."""
        if self.width <= width:
            return self
        low, high = range(self.width // 2), range(self.width // 2, self.width)
        return combine(self.shuffled(low), self.shuffled(high)).fold(combine, width)


class Loop(ABC):
    """What a step can do in one iteration of the loop."""

    converts_halves: bool  # whether `astype` can take and give float16

    @abstractmethod
    def load(self, dtype: npt.DTypeLike) -> Lanes: ...

    @abstractmethod
    def store(self, lanes: Lanes) -> None: ...

    @abstractmethod
    def histogram(self, bins: Lanes) -> None:
        """Add one to each lane's bin in the destination, a HISTOGRAM of uint32."""

    @abstractmethod
    def positions(self) -> Lanes:
        """Each lane's index, plus the kernel's key."""

    @abstractmethod
    def branch(self, mask: Lanes, rare: Callable[[], None], usual: Callable[[], None]) -> None:
        """Run `rare` if any lane of the mask is set, and `usual` otherwise."""

    @abstractmethod
    def total(self, name: str, lanes: Lanes, reduction: str, initial: float) -> None:
        """Reduce all iterations to this field of TOTALS, by the method `reduction` of Lanes."""

    def sum(self, name: str, lanes: Lanes) -> None:
        self.total(name, lanes, "add", 0)

    def count(self, name: str, mask: Lanes) -> None:
        self.sum(name, mask.astype(np.uint32))
