"""The table of number formats. Everything else derives its facts from these rows."""

from functools import cached_property
from importlib import import_module
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from narrowcast.errors import UsageError

# ieee: infinities and NaNs. fn: no infinity, all ones is NaN. fnuz: negative zero is the NaN.
# finite: every pattern is a number.
type Specials = Literal["ieee", "fn", "fnuz", "finite"]


class Format(Struct, frozen=True, eq=False, dict=True):
    """A number format. Rows are unique, so compare them with `is`."""

    name: str
    kind: Literal["float", "int", "uint"]
    bits: int
    mantissa_bits: int = 0  # stored ones, without the leading 1
    bias: int = 0
    specials: Specials = "ieee"
    aliases: tuple[str, ...] = ()  # the first one goes into default file names

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def itemsize(self) -> int:
        return self.bits // 8

    @property
    def short_name(self) -> str:
        return self.aliases[0] if self.aliases else self.name

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type. Converting a file never asks for it, which saves importing ml_dtypes."""
        home = np if hasattr(np, self.name) else import_module("ml_dtypes")
        scalar: type[np.generic] = getattr(home, self.name)
        return np.dtype(scalar)

    @cached_property
    def max(self) -> float:
        """The largest finite value; an exact `int` for integer formats."""
        if not self.is_float:
            return (1 << (self.bits - (self.kind == "int"))) - 1
        reserved = {"ieee": 1 << self.mantissa_bits, "fn": 1}.get(self.specials, 0)
        codes = 1 << (self.bits - (self is not E8M0))
        exponent, fraction = divmod(codes - 1 - reserved, 1 << self.mantissa_bits)
        return (1 + fraction / 2.0**self.mantissa_bits) * 2.0 ** (exponent - self.bias)

    @cached_property
    def min(self) -> float:
        """The most negative finite value."""
        return {"float": -self.max, "int": -self.max - 1, "uint": 0}[self.kind]

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def smallest_subnormal(self) -> float:
        return 2.0 ** (1 - self.bias - self.mantissa_bits)

    @property
    def roundoff(self) -> float:
        """The largest relative error of rounding a value in the normal range to nearest."""
        return 2.0 ** -(self.mantissa_bits + 1)


def _float8(name: str, mantissa_bits: int, bias: int, specials: Specials, *more: str) -> Format:
    aliases = (*(prefix + name for prefix in ("", "float8", "fp8_", "f8_")), *more)
    return Format(f"float8_{name}", "float", 8, mantissa_bits, bias, specials, aliases)


FLOAT64 = Format("float64", "float", 64, 52, 1023, aliases=("fp64", "f64", "double"))
FLOAT32 = Format("float32", "float", 32, 23, 127, aliases=("fp32", "f32", "single", "float"))
FLOAT16 = Format("float16", "float", 16, 10, 15, aliases=("fp16", "f16", "half"))
BFLOAT16 = Format("bfloat16", "float", 16, 7, 127, aliases=("bf16",))
INT64 = Format("int64", "int", 64, aliases=("int64", "i64", "long"))
INT32 = Format("int32", "int", 32, aliases=("int32", "i32"))
BYTE = Format("uint8", "uint", 8)
HALVES = frozenset({FLOAT16, BFLOAT16})

FORMATS = (
    FLOAT64,
    FLOAT32,
    FLOAT16,
    BFLOAT16,
    _float8("e4m3fn", 3, 7, "fn", "e4m3", "fp8_e4m3", "f8_e4m3"),
    _float8("e4m3fnuz", 3, 8, "fnuz"),
    _float8("e5m2", 2, 15, "ieee"),
    _float8("e5m2fnuz", 2, 16, "fnuz"),
    INT64,
    INT32,
    Format("int16", "int", 16, aliases=("int16", "i16")),
    Format("int8", "int", 8),
    Format("uint64", "uint", 64),
    Format("uint32", "uint", 32),
    Format("uint16", "uint", 16),
    BYTE,
)
BY_NAME = {name: format for format in FORMATS for name in (format.name, *format.aliases)}

# Formats that occur only in scaled encodings. E8M0 has no sign, and its patterns are 2^(n - 127).
E2M1 = Format("float4_e2m1fn", "float", 4, 1, 1, "finite")
E8M0 = Format("float8_e8m0fnu", "float", 8, 0, 127, "fn")


def _named(name: str) -> Format:
    return next(format for format in (*FORMATS, E2M1, E8M0) if format.name == name)


def format_of(spec: object) -> Format:
    """Look up a format by any of its names, in any case, or by a NumPy or ml_dtypes type."""
    if isinstance(spec, Format):
        return spec
    name = np.dtype(spec).name if isinstance(spec, type | np.dtype) else str(spec)
    if found := BY_NAME.get(name.strip().lower().removeprefix("torch.")):
        return found
    raise UsageError(f"unknown type {name!r}; choose from {', '.join(f.name for f in FORMATS)}")


def refuse_quantization(source: Format, target: Format) -> None:
    if source.is_float and not target.is_float:
        raise UsageError(
            f"{source} to {target} is quantization, which is not supported; choose a float type"
        )
