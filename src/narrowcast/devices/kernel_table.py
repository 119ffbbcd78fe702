"""Which operators a provider runs, and for which types. scripts/kernel_tables.py writes the tables.

A line is an operator, a tab, and its kernels, separated by `;`. A kernel is a range of schema
versions, then the types that each type variable may take:

    Pow	12-12 T=fp16,fp32 T1=fp16,fp32;13- T=fp32 T1=fp32,int64
"""

from functools import cache
from pathlib import Path


def qualified(domain: str, op: str) -> str:
    return f"{domain}.{op}" if domain else op


@cache
def kernels(table: str, domain: str, op: str, version: int) -> list[dict[str, list[str]]]:
    """For each kernel of that version of the schema, the types that its variables may take."""
    found = []
    for kernel in filter(None, _lines(table).get(qualified(domain, op), "").split(";")):
        versions, *constraints = kernel.split()
        first, last = versions.split("-")
        # A kernel without a last version serves only the schema that it was written for.
        if int(first) <= version <= int(last or first):
            pairs = (constraint.split("=") for constraint in constraints)
            found.append({variable: names.split(",") for variable, names in pairs})
    return found


@cache
def _lines(table: str) -> dict[str, str]:
    text = (Path(__file__).with_name("kernels") / f"{table}.tsv").read_text("ascii")
    return dict(line.split("\t") for line in text.splitlines() if not line.startswith("#"))
