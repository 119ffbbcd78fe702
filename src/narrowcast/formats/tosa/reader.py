"""Decoding a TOSA flatbuffer into plain tables. Tensor data stays in the file."""

import os
import struct
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

from flatbuffers import packer, util

from narrowcast.errors import InputError
from narrowcast.formats.tosa import schema
from narrowcast.formats.tosa.schema import OPERATORS, SCALARS, TABLES, WORD, Table
from narrowcast.storage.tensor import Extent

PAGE, KEPT_PAGES = 4096, 1024
MAX_SHARING = 8  # tables may be shared, but a small file must not unfold into a large graph
TABLE_BYTES = 16  # what even an empty table counts as
ENUMERATIONS = {"op": OPERATORS, "attribute_type": OPERATORS, "type": schema.TYPE_NAMES}
TOO_NEW = "is not in the TOSA 1.1 schema, so the file is damaged or needs a newer narrowcast"


def decode(path: Path) -> Table:
    with path.open("rb") as file:
        if not util.BufferHasIdentifier(file.read(2 * WORD), 0, schema.IDENTIFIER):
            raise InputError(f"{path}: not a TOSA flatbuffer; write one with `tosa-translate`")
        try:
            return _Decoder(path, file).graph()
        except struct.error, UnicodeDecodeError:
            raise malformed(path, "cut short or damaged") from None


def malformed(path: Path, cause: str) -> InputError:
    return InputError(f"{path}: {cause}; copy or export the graph again")


class _Decoder:
    """`flatbuffers.Table` checks no bounds, so this walks the file with the library's packers."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file, self._size = path, file, file.seek(0, os.SEEK_END)
        self._page = lru_cache(KEPT_PAGES)(lambda number: self._read(number * PAGE, 2 * PAGE))
        self._budget = min(schema.MAX_GRAPH_BYTES, MAX_SHARING * self._size)
        self._layouts: dict[tuple[str, int], list[tuple[str, str, int]]] = {}
        self._strings: dict[int, str] = {}
        self._extents: list[Extent] = []

    def graph(self) -> Table:
        graph = self._table("Graph", self._follow(0))
        if "version" not in graph:
            raise malformed(self._path, "it has no version")
        self._extents.sort(key=lambda extent: extent.offset)
        if any(a.offset + a.size > b.offset for a, b in pairwise(self._extents)):
            raise malformed(self._path, "the data of two tensors overlaps")
        return graph

    def _check_version(self, version: Table) -> None:
        """It is the graph's first field, so no table that other versions lay out anew is read."""
        # Writers of 0.x left out a major version of zero.
        major, minor = version.get("major", 0), version.get("minor", 0)
        if major != 1 or minor not in (0, 1):
            raise InputError(
                f"{self._path}: TOSA version {major}.{minor} is not read, as its type codes may "
                "mean other things; export the graph as TOSA 1.0 or 1.1"
            )

    def _table(self, name: str, position: int) -> Table:
        layout = self._layout(name, position)
        self._spend(TABLE_BYTES + WORD * len(layout))
        table: Table = {}
        for field, kind, offset in layout:
            kind = OPERATORS[table.get("attribute_type", 0)] if kind == "union" else kind
            table[field] = value = self._value(kind, position + offset)
            if field in ENUMERATIONS and value >= len(ENUMERATIONS[field]):
                raise malformed(self._path, f"the {field} {value} {TOO_NEW}")
        if name == "Version":
            self._check_version(table)
        elif name == "Tensor":
            for field, (start, size) in schema.BY_OFFSET.items():
                if table.get(start, 0) > 1 and table.get(size):
                    table[field] = self._extent(table[start], table[size])
        return table

    def _layout(self, name: str, position: int) -> list[tuple[str, str, int]]:
        """The name, kind and offset of each field that a table has."""
        vtable = position - self._unpack(packer.soffset, position)[0]
        if (layout := self._layouts.get((name, vtable))) is None:
            if vtable < 0:
                raise malformed(self._path, "a table lies outside the file")
            self._spend(size := self._unpack(packer.voffset, vtable)[0])
            offsets = self._unpack(struct.Struct(f"<{size // 2}H"), vtable)[2:]
            if any(offsets[len(TABLES[name]) :]):
                raise malformed(self._path, f"a field of {name} {TOO_NEW}")
            fields = zip(TABLES[name].items(), offsets, strict=False)
            layout = [(field, kind, offset) for (field, kind), offset in fields if offset]
            self._layouts[name, vtable] = layout
        return layout

    def _value(self, kind: str, position: int) -> Any:
        if scalar := SCALARS.get(kind):
            return self._unpack(scalar.packer_type, position)[0]
        position = self._follow(position)
        if kind in TABLES:
            return self._table(kind, position)
        length, start = self._unpack(packer.uoffset, position)[0], position + WORD
        if kind == "string":
            return self._string(start, length)
        if kind == "data":
            return self._extent(start, length)
        self._spend(WORD * length)
        if kind == "[int]":
            return list(self._unpack(struct.Struct(f"<{length}i"), start))
        return [self._value(kind[1:-1], start + WORD * index) for index in range(length)]

    def _string(self, start: int, length: int) -> str:
        if start not in self._strings:
            self._spend(length)
            self._strings[start] = self._unpack(struct.Struct(f"{length}s"), start)[0].decode()
        return self._strings[start]

    def _extent(self, start: int, size: int) -> Extent:
        if start + size > self._size:
            raise malformed(self._path, "a tensor's data lies past the end of the file")
        extent = Extent(self._path, start, size)
        if size:
            self._extents.append(extent)
        return extent

    def _unpack(self, layout: struct.Struct, position: int) -> tuple[Any, ...]:
        """The file is read and not mapped, as a mapping kills the process if the file shrinks."""
        if layout.size > PAGE:
            return layout.unpack(self._read(position, layout.size))
        return layout.unpack_from(self._page(position // PAGE), position % PAGE)

    def _read(self, position: int, size: int) -> bytes:
        self._file.seek(position)
        return self._file.read(size)

    def _follow(self, position: int) -> int:
        return position + int(self._unpack(packer.uoffset, position)[0])

    def _spend(self, size: int) -> None:
        self._budget -= size
        if self._budget < 0:
            limit = f"the limit of {schema.MAX_GRAPH_BYTES >> 20} MiB without data"
            raise malformed(self._path, f"the graph is damaged, or past {limit}")
