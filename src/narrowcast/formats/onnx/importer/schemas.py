"""Operator signatures from their schemas: the types that each input and output may have."""

from collections import defaultdict
from functools import cache, cached_property
from typing import Any

from msgspec import Struct
from onnx import defs

from narrowcast.formats.onnx.files.model import CODES, TYPE_NAMES
from narrowcast.formats.onnx.importer.operators import use_of
from narrowcast.ir.graph import Schema, Use
from narrowcast.numeric.formats import Format

OPEN_END = (1 << 31) - 1


class Formal(Struct, frozen=True, eq=False, dict=True):
    """One input or output of a schema."""

    variable: str  # empty where the specification names one type
    types: frozenset[str]
    use: Use

    def allows(self, format: Format, container: bool = False) -> bool:
        """`container`: as the elements of a sequence, an optional or a map."""
        plain = f"tensor({TYPE_NAMES[CODES[format]]})"
        return any(plain in t != plain for t in self.types) if container else plain in self.types

    @cached_property
    def takes_tensors(self) -> bool:
        return any(name.startswith("tensor") for name in self.types)


class Signature(Struct, frozen=True):
    inputs: tuple[Formal, ...]
    outputs: tuple[Formal, ...]
    schema: Schema
    uniform: bool  # false if a variadic parameter may mix types

    def input(self, slot: int) -> Formal:
        return self.inputs[slot if slot < len(self.inputs) else -1]

    def output(self, slot: int) -> Formal:
        return self.outputs[slot if slot < len(self.outputs) else -1]


@cache
def signature(domain: str, op: str, opset: int) -> Signature | None:
    """None for an operator that nobody knows, and in an opset that is newer than the schemas."""
    if not 0 < opset <= (OPEN_END if domain else defs.onnx_opset_version()):
        return None
    if defs.has(op, opset, domain):
        return _signature(defs.get_schema(op, opset, domain), "type_str", "is_homogeneous")
    versions = [s for s in _contrib_schemas()[domain, op] if s.since_version <= opset]
    if not versions:
        return None
    return _signature(max(versions, key=lambda s: s.since_version), "typeStr", "isHomogeneous")


def _signature(schema: Any, type_field: str, uniform_field: str) -> Signature:
    allowed = {c.type_param_str: frozenset(c.allowed_type_strs) for c in schema.type_constraints}

    def formal(parameter: Any) -> Formal:
        name = getattr(parameter, type_field)
        types = allowed.get(name, frozenset([name]))
        return Formal(name if len(types) > 1 else "", types, use_of(schema.name, parameter.name))

    inputs, outputs = tuple(schema.inputs), tuple(schema.outputs)
    uniform = all(getattr(parameter, uniform_field) for parameter in inputs + outputs)
    reads, writes = (tuple(map(formal, side)) for side in (inputs, outputs))
    key = Schema(schema.domain, schema.name, schema.since_version)
    return Signature(reads, writes, key, uniform)


@cache
def _contrib_schemas() -> dict[tuple[str, str], list[Any]]:
    """Operators such as com.microsoft's are defined nowhere but in onnxruntime."""
    from onnxruntime.capi import onnxruntime_pybind11_state as state

    found = defaultdict(list)
    # The list is private to onnxruntime. Without it, these operators keep their types.
    for schema in getattr(state, "get_all_operator_schema", list)():
        found[schema.domain, schema.name].append(schema)
    return found
