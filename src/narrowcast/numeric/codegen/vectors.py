"""Lanes whose operators emit LLVM instructions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
from llvmlite import ir

from narrowcast.numeric.codegen.lanes import Lanes, Operand

FLOAT_TYPES = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}
INDEX = ir.IntType(32)
# Instructions by the kinds of their operand and result. LLVM's integers carry no sign.
WIDENING = {"f": "fpext", "i": "sext", "u": "zext", "b": "zext"}
TO_FLOAT = {"i": "sitofp", "u": "uitofp"}
COMPARISON = {"f": "fcmp_ordered", "i": "icmp_signed", "u": "icmp_unsigned"}


def vector_type(dtype: np.dtype[Any], width: int) -> ir.VectorType:
    if dtype.kind == "f":
        return ir.VectorType(FLOAT_TYPES[dtype.itemsize], width)
    return ir.VectorType(ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize), width)


@dataclass(frozen=True)
class Splat(ir.Value):  # type: ignore[misc]
    """A constant vector. llvmlite's own spells out every lane, which slows each build."""

    type: ir.VectorType
    number: float

    def get_reference(self) -> str:
        return f"splat ({self.type.element(self.number)})"


@dataclass(frozen=True, eq=False)
class Vector(Lanes):
    builder: ir.IRBuilder
    value: ir.Value
    dtype: np.dtype[Any]

    @property
    def width(self) -> int:
        return int(self.value.type.count)

    def like(self, operand: Operand) -> Lanes:
        if isinstance(operand, Lanes):
            return operand
        return self._holding(Splat(self.value.type, operand))

    def view(self, dtype: npt.DTypeLike) -> Lanes:
        return self._retyped("bitcast", np.dtype(dtype))

    def astype(self, dtype: npt.DTypeLike) -> Lanes:
        new = np.dtype(dtype)
        if new.kind == "f" and self.dtype.kind != "f":
            return self._retyped(TO_FLOAT[self.dtype.kind], new)
        if new.itemsize < self.dtype.itemsize:
            return self._retyped("fptrunc" if new.kind == "f" else "trunc", new)
        return self._retyped(WIDENING[self.dtype.kind], new)

    def replaced(self, mask: Lanes, other: Operand) -> Lanes:
        return self._holding(self.builder.select(mask.value, self.like(other).value, self.value))

    def shuffled(self, positions: Sequence[int]) -> Lanes:
        order = ir.Constant(ir.VectorType(INDEX, len(positions)), list(positions))
        return self._holding(self.builder.shuffle_vector(self.value, self.value, order))

    def constants(self, numbers: Sequence[float]) -> Lanes:
        return self._holding(vector_type(self.dtype, len(numbers))(list(numbers)))

    def _holding(self, value: ir.Value) -> Lanes:
        return Vector(self.builder, value, self.dtype)

    def _retyped(self, instruction: str, dtype: np.dtype[Any]) -> Lanes:
        emit = getattr(self.builder, instruction)
        return Vector(self.builder, emit(self.value, vector_type(dtype, self.width)), dtype)

    def _binary(self, operation: str, other: Operand) -> Lanes:
        operands, kind = (self.value, self.like(other).value), self.dtype.kind
        if operation.isidentifier():
            emit = getattr(self.builder, f"f{operation}" if kind == "f" else operation)
            return self._holding(emit(*operands))
        mask = getattr(self.builder, COMPARISON[kind])(operation, *operands)
        return Vector(self.builder, mask, np.dtype(bool))
