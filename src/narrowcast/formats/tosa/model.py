"""A decoded TOSA graph as blocks, whose names, order and nesting have been checked."""

import re
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from math import prod
from pathlib import Path

from msgspec import Struct

from narrowcast.formats.tosa.reader import decode, malformed
from narrowcast.formats.tosa.schema import FORMATS, OPERATORS, TYPE_NAMES, Table
from narrowcast.formats.tosa.writer import encode
from narrowcast.ir.graph import Port, Value
from narrowcast.storage.pieces import Piece, size_of
from narrowcast.storage.tensor import Extent, Tensor, is_possible

MAX_NESTING = 64
COPY = re.compile(r"(.*)_(?:fp32|fp16|bf16)(?:_\d+)?", re.DOTALL)  # as the emitter names them
BODIES = {"COND_IF": ("then_graph", "else_graph"), "WHILE_LOOP": ("cond_graph", "body_graph")}


class Operator(Struct, eq=False):
    table: Table
    op: str
    inputs: list[str]
    outputs: list[str]
    bodies: list[Block] = []
    # The importer fills in what the inputs and the outputs stand for, and CLAMP's bounds.
    ports: list[Port] = []
    values: list[Value] = []
    bounds: dict[str, Tensor] = {}

    @property
    def attribute(self) -> Table:
        return self.table.get("attribute") or {}


class Block(Struct, eq=False):
    table: Table
    name: str
    outputs: list[str]
    tensors: dict[str, Table]
    operators: list[Operator]  # in the order of execution
    values: list[Value] = []  # its inputs, from the importer
    ports: list[Port] = []  # its outputs, from the importer


class TosaModel(Struct, frozen=True):
    path: Path
    table: Table
    blocks: list[Block]  # in the file's order
    entries: list[Block]  # those that are no operator's body

    def encoded(self, tables: Mapping[Block, Table]) -> list[Piece]:
        """The file, with these tables in place of its blocks' own."""
        blocks = (tables.get(block, block.table) for block in self.blocks)
        regions = [
            region | {"blocks": [next(blocks) for _ in region.get("blocks", ())]}
            for region in self.table["regions"]
        ]
        return encode(self.table | {"regions": regions})

    def constants(self) -> list[Tensor]:
        """The tensors with data, without copies. A repeated name is prefixed with its block's."""
        found: dict[str, Tensor] = {}
        for block in self.blocks:
            for name, table in block.tensors.items():
                if size_of(table.get("data", b"")) and not _is_copy(table, block):
                    name = f"{block.name}/{name}" if name in found else name
                    found[name] = self.stored(table | {"name": name})
        return list(found.values())

    def stored(self, tensor: Table) -> Tensor:
        """A tensor's data, without its padding."""
        name, shape = tensor.get("name", ""), tuple(tensor.get("shape", ()))
        data, format = tensor.get("data", b""), FORMATS.get(tensor.get("type", 0))
        if not is_possible(shape):
            raise malformed(self.path, f"constant {name!r} has an impossible shape")
        type_name = "" if format else TYPE_NAMES[tensor.get("type", 0)]
        if format or type_name == "bool":
            size = prod(shape) * (format.itemsize if format else 1)
            if (held := size_of(data)) < size:
                cause = f"constant {name!r} holds {held:,} bytes, and its shape needs {size:,}"
                raise malformed(self.path, cause)
            data = Extent(data.path, data.offset, size) if size else b""
        return Tensor(name, format, shape, data, type_name)


def _is_copy(tensor: Table, block: Block) -> bool:
    """Whether a conversion added it: a scalar is stored again in each type that it is read in."""
    named = COPY.fullmatch(tensor.get("name", ""))
    original = block.tensors.get(named[1], {}) if named else {}
    is_single = set(tensor.get("shape", ())) <= {1}
    return is_single and "data" in original and original.get("type") != tensor.get("type")


def read(path: Path) -> TosaModel:
    model = TosaModel(path, decode(path), [], [])
    by_region: dict[str, Block] = {}
    for region in model.table.get("regions", ()):
        blocks = [_block(model, table) for table in region.get("blocks", ())]
        model.blocks.extend(blocks)
        by_region.update({region.get("name", ""): block for block in blocks[:1]})
    if not model.blocks:
        raise malformed(model.path, "the graph has no blocks")
    _link_bodies(model, {block.name: block for block in model.blocks} | by_region)
    for block in model.blocks:
        _sort(model, block)
    return model


def _block(model: TosaModel, table: Table) -> Block:
    tensors = {tensor.get("name", ""): tensor for tensor in table.get("tensors", ())}
    if len(tensors) < len(table.get("tensors", ())):
        raise malformed(model.path, "two tensors of one block have the same name")
    operators = [
        Operator(op, OPERATORS[op.get("op", 0)], op.get("inputs", []), op.get("outputs", []))
        for op in table.get("operators", ())
    ]
    return Block(table, table.get("name", ""), table.get("outputs", []), tensors, operators)


def _link_bodies(model: TosaModel, by_name: dict[str, Block]) -> None:
    nested: set[Block] = set()
    for operator in (operator for block in model.blocks for operator in block.operators):
        for key in BODIES.get(operator.op, ()):
            body = by_name.get(name := operator.attribute.get(key, ""))
            if body is None or body in nested:
                fault = "does not exist" if body is None else "is the body of two operators"
                raise malformed(model.path, f"the graph {name!r} {fault}")
            nested.add(body)
            operator.bodies.append(body)
    model.entries.extend(block for block in model.blocks if block not in nested)
    level = model.entries
    for _ in range(MAX_NESTING):
        level = [body for block in level for op in block.operators for body in op.bodies]
        nested.difference_update(level)
    if nested:
        raise malformed(model.path, f"a graph is in itself, or more than {MAX_NESTING} deep")


def _sort(model: TosaModel, block: Block) -> None:
    """Put each operator after those whose results it reads. A sound order is left as it is."""
    places = {
        name: place
        for place, operator in enumerate(block.operators)
        for name in operator.outputs
        if not block.tensors.get(name, {}).get("variable")
    }
    needs = {
        place: [places[name] for name in _reads(operator) if name in places]
        for place, operator in enumerate(block.operators)
    }
    if any(need >= place for place in needs for need in needs[place]):
        try:
            block.operators = [block.operators[i] for i in TopologicalSorter(needs).static_order()]
        except CycleError as error:
            name = block.operators[error.args[1][0]].outputs[0]
            raise malformed(model.path, f"the graph has a cycle through {name!r}") from None


def _reads(operator: Operator) -> Iterator[str]:
    """Its inputs, and what its bodies take from around them, as older writers allow."""
    yield from operator.inputs
    for body in operator.bodies:
        inner = (name for op in body.operators for name in _reads(op))
        yield from (name for name in (*inner, *body.outputs) if name not in body.tensors)
