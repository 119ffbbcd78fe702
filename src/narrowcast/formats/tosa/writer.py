"""Encoding plain tables as a TOSA flatbuffer, as pieces to stream.

A flatbuffer is built from its end, and its references count from there. All data goes in a tail
after what the builder holds, so a reference to it is simply a negative distance from the end.
"""

from typing import Any

import numpy as np
from flatbuffers import Builder, packer

from narrowcast.formats.tosa import schema
from narrowcast.formats.tosa.schema import ALIGNMENT, OPERATORS, SCALARS, TABLES, WORD, Table
from narrowcast.storage.pieces import Piece, size_of
from narrowcast.storage.tensor import Extent

MAX_INLINE_BYTES = Builder.MAX_BUFFER_SIZE - 4 * schema.MAX_GRAPH_BYTES
SHARED = {"string", "[int]", "[string]", "Location"} | {
    op for op in OPERATORS if "data" not in TABLES[op].values()
}


def encode(graph: Table) -> list[Piece]:
    """Data stored by offset stays so, and all of it moves there if the buffer would pass 2 GB."""
    tensors = [
        tensor
        for region in graph.get("regions", ())
        for block in region.get("blocks", ())
        for tensor in block.get("tensors", ())
    ]
    size = sum(size_of(tensor.get(key, b"")) for tensor in tensors for key in schema.BY_OFFSET)
    return _Encoder(all_by_offset=size > MAX_INLINE_BYTES).graph(graph)


class _Tail:
    """Data that follows the builder's, padded with zeros to the alignment."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.size = 0

    def add(self, piece: Piece) -> int:
        start, size = self.size, size_of(piece)
        self.pieces += (piece, bytes(-size % ALIGNMENT))
        self.size += size + -size % ALIGNMENT
        return start


class _Encoder:
    def __init__(self, all_by_offset: bool) -> None:
        self._all_by_offset = all_by_offset
        self._builder = Builder()
        self._built: dict[tuple[str, str], int] = {}
        self._vectors, self._outside = _Tail(), _Tail()
        self._offsets: list[int] = []  # where the builder has put a position within `_outside`

    def graph(self, graph: Table) -> list[Piece]:
        self._builder.Prep(ALIGNMENT, 0)  # makes the head's length a multiple of it
        self._builder.Finish(self._table("Graph", graph), schema.IDENTIFIER)
        head = bytearray(self._builder.Output())
        for from_end in self._offsets:
            [position] = packer.uint64.unpack_from(head, len(head) - from_end)
            position += len(head) + self._vectors.size
            packer.uint64.pack_into(head, len(head) - from_end, position)
        return [bytes(head), *self._vectors.pieces, *self._outside.pieces]

    def _table(self, name: str, table: Table) -> int:
        builder, fields = self._builder, TABLES[name]
        table, moved = self._moved_outside(table) if name == "Tensor" else (table, [])
        attribute = OPERATORS[table.get("attribute_type", 0)]
        references = {
            field: self._reference(attribute if fields[field] == "union" else fields[field], value)
            for field, value in table.items()
            if fields[field] not in SCALARS
        }
        builder.StartObject(len(fields))
        for slot, (field, kind) in enumerate(fields.items()):
            if field in references:
                builder.PrependUOffsetTRelative(references[field])
            elif field in table:
                builder.Prepend(SCALARS[kind], table[field])
            else:
                continue
            builder.Slot(slot)
            if field in moved:
                self._offsets.append(builder.Offset())
        return int(builder.EndObject())

    def _moved_outside(self, tensor: Table) -> tuple[Table, list[str]]:
        """The tensor without its data by offset, and the offset fields that then need a base."""
        tensor, moved = dict(tensor), []
        for field, (offset, size) in schema.BY_OFFSET.items():
            data = tensor.get(field, b"")
            by_offset = tensor.get(offset, 0) > 1 and (tensor.get(size) or not size_of(data))
            if by_offset or (self._all_by_offset and size_of(data)):
                tensor.pop(field, None)
                tensor[offset], tensor[size] = self._outside.add(data), _length(data)
                moved.append(offset)
        return tensor, moved

    def _reference(self, kind: str, value: Any) -> int:
        """Shapes, attributes and locations repeat, and building is slow: equal ones are shared."""
        if kind not in SHARED:
            return self._build(kind, value)
        if (key := (kind, repr(value))) not in self._built:
            self._built[key] = self._build(kind, value)
        return self._built[key]

    def _build(self, kind: str, value: Any) -> int:
        builder = self._builder
        if kind in TABLES:
            return self._table(kind, value)
        if kind == "string":
            return int(builder.CreateString(value))
        if kind == "data":
            length = bytes(ALIGNMENT - WORD) + packer.uoffset.pack(_length(value))
            self._vectors.add(length)
            return int(WORD - self._vectors.add(value))
        if kind == "[int]":
            return int(builder.CreateNumpyVector(np.array(value, "<i4")))
        items = [self._reference(kind[1:-1], item) for item in value]
        builder.StartVector(WORD, len(items), WORD)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return int(builder.EndVector())


def _length(data: Piece) -> int:
    """Old data keeps its length. New data counts its padding, as in `tosa-translate`."""
    size = size_of(data)
    return size if isinstance(data, Extent) else size + -size % ALIGNMENT
