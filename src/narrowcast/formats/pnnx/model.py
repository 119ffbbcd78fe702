"""A pnnx model: operators, the types of their operands, and where their weights are."""

from math import prod
from pathlib import Path

from msgspec import Struct

from narrowcast.errors import InputError
from narrowcast.formats.pnnx.values import TypedShape, typed_shape
from narrowcast.storage.archive import read_members, unpacked
from narrowcast.storage.parampair import Line, Pair, existing_pair, read_param
from narrowcast.storage.pieces import Converted
from narrowcast.storage.tensor import Extent, Tensor, is_possible

WEIGHT, OPERAND, ROLE = "@", "#", "$"  # how an item's key starts, unless it is a parameter
INPUT, OUTPUT = "pnnx.Input", "pnnx.Output"


class PnnxModel(Struct, frozen=True):
    files: Pair
    operators: list[Line]
    members: dict[str, Extent]  # of the archive, in its order
    operands: dict[str, TypedShape] = {}  # shapeless ones are absent
    weights: dict[str, tuple[Line, Tensor]] = {}
    converted: dict[str, Converted] = {}  # the weights that `retype` changed


def weight_name(operator: Line, key: str) -> str:
    return f"{operator.name}.{key.removeprefix(WEIGHT)}"


def read(path: Path) -> PnnxModel:
    files = existing_pair(path)
    _, operators = read_param(files.param)
    members = unpacked(read_members(files.bin)) if files.bin.stat().st_size else {}
    model = PnnxModel(files, operators, members)
    produced: set[str] = set()
    for operator in operators:
        _connect(model, operator, produced)
        for key, text in operator.values.items():
            if not key.startswith((WEIGHT, OPERAND)):
                continue
            if not (declared := typed_shape(text)):
                raise _malformed(model, operator, f"{key!r} has no known shape and type")
            if key.startswith(OPERAND):
                model.operands[key[1:]] = declared
            else:
                _add_weight(model, operator, weight_name(operator, key), declared)
    return model


def _connect(model: PnnxModel, operator: Line, produced: set[str]) -> None:
    for name in operator.inputs:
        if name not in produced:
            raise _malformed(model, operator, f"operand {name!r} is used before it is produced")
    for name in operator.outputs:
        if name in produced:
            raise _malformed(model, operator, f"operand {name!r} is produced twice")
        produced.add(name)


def _add_weight(model: PnnxModel, operator: Line, name: str, declared: TypedShape) -> None:
    member, row = model.members.get(name), declared.type
    stored = member.size if member else 0
    if not row.size or not (declared.dimensions or stored):  # a placeholder without values
        return
    if name in model.weights:
        raise _malformed(model, operator, f"two weights are called {name!r}")
    shape = tuple(int(size) if size.isdigit() else -1 for size in declared.dimensions)
    if not is_possible(shape):
        raise _malformed(model, operator, f"weight {name!r} has an impossible shape")
    if stored != prod(shape) * row.size:
        held = f"holds {stored:,} bytes" if member else "is missing"
        raise InputError(
            f"{model.files.bin}: weight {name!r} {held}, but is declared as {declared}; "
            f"check that the file belongs to {model.files.param.name}"
        )
    type_name = "" if row.format else row.name
    model.weights[name] = operator, Tensor(name, row.format, shape, member or b"", type_name)


def _malformed(model: PnnxModel, operator: Line, cause: str) -> InputError:
    return InputError(
        f"{model.files.param}, line {operator.number}: {cause}; export the model again"
    )
