"""How a `.pnnx.param` file spells types, shapes and parameters."""

import re
from typing import NamedTuple

from narrowcast.numeric.formats import BY_NAME, Format
from narrowcast.storage.tensor import MAX_RANK


class ElementType(NamedTuple):
    code: str
    name: str
    size: int  # in bytes
    torch_name: str

    @property
    def format(self) -> Format | None:
        return BY_NAME.get(self.name)


TYPES = {
    row.code: row
    for row in (
        ElementType("null", "null", 0, ""),
        ElementType("f32", "float32", 4, "torch.float"),
        ElementType("f64", "float64", 8, "torch.double"),
        ElementType("f16", "float16", 2, "torch.half"),
        ElementType("i32", "int32", 4, "torch.int"),
        ElementType("i64", "int64", 8, "torch.long"),
        ElementType("i16", "int16", 2, "torch.short"),
        ElementType("i8", "int8", 1, "torch.int8"),
        ElementType("u8", "uint8", 1, "torch.uint8"),
        ElementType("bool", "bool", 1, "torch.bool"),
        ElementType("c64", "complex64", 8, "torch.complex64"),
        ElementType("c128", "complex128", 16, "torch.complex128"),
        ElementType("c32", "complex32", 4, "torch.complex32"),
        ElementType("bf16", "bfloat16", 2, "torch.bfloat16"),
    )
}
TYPE_OF_FORMAT = {row.format: row for row in TYPES.values() if row.format}

DIMENSION = r"(?:\d{1,18}|\?|-1|%\w+)"
TYPED_SHAPE = re.compile(rf"\(({DIMENSION}(?:,{DIMENSION}){{0,{MAX_RANK - 1}}})?\)(\w+)", re.ASCII)
INTEGER = re.compile(r"-?\d{1,19}", re.ASCII)
REAL = r"-?(?:\d+(?:\.\d*)?(?:[eE][-+]?\d+)?|inf|nan)"
FLOAT = re.compile(REAL, re.ASCII)
COMPLEX = re.compile(rf"({REAL})\+({REAL})j", re.ASCII)  # a negative imaginary part reads `+-`

type Scalar = int | float | complex | str
type Parameter = bool | Scalar | list[int] | list[float] | list[complex] | list[str] | None


class TypedShape(NamedTuple):
    """Such as `(1,?,16)f32`. A dimension that is not a number is dynamic."""

    dimensions: tuple[str, ...]
    type: ElementType

    def __str__(self) -> str:
        return f"({','.join(self.dimensions)}){self.type.code}"


def typed_shape(text: str) -> TypedShape | None:
    match = TYPED_SHAPE.fullmatch(text)
    if not match or match[2] not in TYPES:
        return None
    return TypedShape(tuple(match[1].split(",")) if match[1] else (), TYPES[match[2]])


def parameter(text: str) -> Parameter:
    if text in ("None", "()", "[]"):
        return None
    if text in ("True", "False"):
        return text == "True"
    if text[:1] + text[-1:] not in ("()", "[]"):
        return _scalar(text)
    words = text[1:-1].split(",")
    values = [_scalar(word) for word in words]
    kinds = set(map(type, values))
    if str in kinds:
        return words
    widest: type = next(kind for kind in (complex, float, int) if kind in kinds)
    return [widest(value) for value in values]


def _scalar(text: str) -> Scalar:
    if INTEGER.fullmatch(text) and -(2**63) <= int(text) < 2**63:
        return int(text)
    if FLOAT.fullmatch(text):
        return float(text)
    if match := COMPLEX.fullmatch(text):
        return complex(float(match[1]), float(match[2]))
    return text
