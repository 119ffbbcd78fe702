"""Which operators a provider runs, and for which types. scripts/kernel_tables.py writes the tables.

A line is an operator, a tab, and its kernels, separated by `;`. A kernel is a range of schema
versions, then the types that each type variable may take:

    Pow	12-12 T=fp16,fp32 T1=fp16,fp32;13- T=fp32 T1=fp32,int64
"""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from msgspec import Struct

from narrowcast.numeric.formats import Format

type Binding = Iterable[tuple[str, Format]]  # a format for each of the schema's type variables


class Kernel(Struct, frozen=True):
    first: int
    last: int | None
    types: dict[str, list[str]]

    def serves(self, version: int) -> bool:
        """A kernel without a last version serves only the schema that it was written for."""
        return self.first <= version <= (self.last or self.first)

    def accepts(self, variable: str, format: Format) -> bool:
        return variable not in self.types or format.short_name in self.types[variable]


def qualified(domain: str, op: str) -> str:
    return f"{domain}.{op}" if domain else op


@cache
def kernels(table: str, domain: str, op: str) -> list[Kernel]:
    line = _lines(table).get(qualified(domain, op))
    return [_parse(entry) for entry in line.split(";")] if line else []


@cache
def _lines(table: str) -> dict[str, str]:
    text = (Path(__file__).with_name("kernels") / f"{table}.tsv").read_text("ascii")
    return dict(line.split("\t") for line in text.splitlines() if not line.startswith("#"))


def _parse(entry: str) -> Kernel:
    versions, *constraints = entry.split()
    first, last = versions.split("-")
    pairs = (constraint.split("=") for constraint in constraints)
    types = {variable: names.split(",") for variable, names in pairs}
    return Kernel(int(first), int(last) if last else None, types)
