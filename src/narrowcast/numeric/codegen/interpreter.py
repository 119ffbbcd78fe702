"""Runs a step with NumPy, the whole buffer as one vector.

A small job takes less time this way than loading LLVM would.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from narrowcast.numeric.codegen.lanes import HISTOGRAM, TOTALS, Lanes, Loop, Operand, Step, unsigned
from narrowcast.numeric.operands import Array

FUNCTIONS: dict[str, np.ufunc] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide,
    "and_": np.bitwise_and, "or_": np.bitwise_or, "xor": np.bitwise_xor,
    "shl": np.left_shift, "lshr": np.right_shift, "minimum": np.minimum, "maximum": np.maximum,
    "<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal, "==": np.equal,
}  # fmt: skip


class Interpreted:
    """A step, with the methods and the results of `loop.Compiled`."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def convert(self, source: int, destination: int, count: int, key: int) -> int:
        overflowed = self._totals(ArrayLoop(source, destination, [count], key)).get("overflowed")
        return 0 if overflowed is None else int(overflowed[0])

    def measure(self, source: int, itemsize: int, counts: Sequence[int]) -> Array:
        totals = self._totals(ArrayLoop(source, 0, counts, 0))
        fields = [(name, totals[name].dtype if name in totals else np.uint64) for name in TOTALS]
        table = np.zeros(len(counts), fields)
        for name, column in totals.items():
            table[name] = column
        return table

    def _totals(self, loop: ArrayLoop) -> dict[str, Array]:
        with np.errstate(all="ignore"):
            self._step(loop)
        return loop.totals


class ArrayLoop(Loop):
    """Takes runs of values that lie back to back in one pass, and totals each run by itself."""

    converts_halves = True

    def __init__(self, source: int, destination: int, counts: Sequence[int], key: int) -> None:
        self._source, self._destination, self._key = source, destination, key
        self._counts, self._count = np.array(counts), sum(counts)
        self.totals: dict[str, Array] = {}

    def load(self, dtype: npt.DTypeLike) -> Lanes:
        return ArrayLanes(_array_at(self._source, self._count, dtype))

    def store(self, lanes: Lanes) -> None:
        _array_at(self._destination, self._count, lanes.dtype)[...] = lanes.value

    def histogram(self, bins: Lanes) -> None:
        counts = np.bincount(bins.value.astype(np.intp), minlength=HISTOGRAM[1])
        _array_at(self._destination, HISTOGRAM[1], np.uint32)[...] += counts.astype(np.uint32)

    def positions(self) -> Lanes:
        return ArrayLanes(np.arange(self._count, dtype=np.uint64)) + self._key

    def branch(self, mask: Lanes, rare: Callable[[], None], usual: Callable[[], None]) -> None:
        (rare if mask.value.any() else usual)()

    def total(self, name: str, lanes: Lanes, reduction: str, initial: float) -> None:
        counts, filled = self._counts, self._counts > 0  # `reduceat` has no result for an empty run
        self.totals[name] = totals = np.full(len(counts), initial, f"{lanes.dtype.kind}8")
        starts = (counts.cumsum() - counts)[filled]
        totals[filled] = FUNCTIONS[reduction].reduceat(lanes.value, starts, dtype=lanes.dtype)


class ArrayLanes(Lanes):
    def __init__(self, value: Array) -> None:
        self.value, self.dtype = value, value.dtype

    @property
    def width(self) -> int:
        return len(self.value)

    def like(self, operand: Operand) -> Lanes:
        return operand if isinstance(operand, Lanes) else self.constants([operand])

    def constants(self, numbers: Sequence[float]) -> Lanes:
        if self.dtype.kind in "fb":
            return ArrayLanes(np.array(numbers, self.dtype))
        wrapped = [number % (1 << self.bits) for number in numbers]
        return ArrayLanes(np.array(wrapped, unsigned(self.bits)).view(self.dtype))

    def view(self, dtype: npt.DTypeLike) -> Lanes:
        return ArrayLanes(self.value.view(dtype))

    def astype(self, dtype: npt.DTypeLike) -> Lanes:
        result = ArrayLanes(self.value.astype(dtype, copy=False))
        # Processors make a signalling NaN quiet as they widen it. NumPy's float16 needs a product.
        return result * 1 if self.dtype == np.float16 != result.dtype else result

    def replaced(self, mask: Lanes, other: Operand) -> Lanes:
        return ArrayLanes(np.where(mask.value, self._operand(other), self.value))

    def shuffled(self, positions: Sequence[int]) -> Lanes:
        return ArrayLanes(self.value[list(positions)])

    def _binary(self, operation: str, other: Operand) -> Lanes:
        assert operation != "lshr" or self.dtype.kind == "u"  # NumPy would extend the sign
        return ArrayLanes(FUNCTIONS[operation](self.value, self._operand(other)))

    def _operand(self, other: Operand) -> Any:
        return self.like(other).value.view(self.dtype)


def _array_at(address: int, count: int, dtype: npt.DTypeLike) -> Array:
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), dtype)
