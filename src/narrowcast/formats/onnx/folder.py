"""The ONNX models in a folder, and which of them are there to be converted."""

import re
from collections import Counter
from math import prod
from pathlib import Path, PurePosixPath

from msgspec import Struct
from onnx import ValueInfoProto

from narrowcast.errors import InputError, MissingFileError
from narrowcast.formats.onnx.files.model import FORMATS, TYPE_NAMES, bodies, named_tensors
from narrowcast.formats.onnx.files.reader import read
from narrowcast.numeric.formats import Format
from narrowcast.options import Policy

FOUR_BIT = frozenset({"MatMulNBits", "GatherBlockQuantized"})
QUANTIZED = re.compile(r"[Qq]uantize|Integer|Bnb4|^Q(Linear|Gemm|Attention|Ordered|MoE|Embed)")
# How exporters mark a variant, in its own name or its folder's.
VARIANT = re.compile(
    r"(?<![a-z0-9])(b?fp?16|fp8|[qu]{0,2}int[48]|q[1248](f16)?|bnb4|quant(ized)?)(?![a-z0-9])",
    re.IGNORECASE,
)


class Part(Struct, frozen=True):
    """What is known of one model without holding it in memory."""

    name: PurePosixPath  # in the folder
    files: tuple[PurePosixPath, ...]  # its own, then those of its external data
    inputs: dict[str, str]  # the name of each one's type
    outputs: dict[str, str]
    names: frozenset[str]  # of its nodes, tensors and values
    operators: frozenset[str]
    stored: Counter[Format]  # bytes

    @property
    def is_readable(self) -> bool:
        return bool(self.outputs)

    @property
    def is_four_bit(self) -> bool:
        return not FOUR_BIT.isdisjoint(self.operators)

    @property
    def is_quantized(self) -> bool:
        return self.is_four_bit or any(map(QUANTIZED.search, self.operators))

    @property
    def is_narrow(self) -> bool:
        floats = [(format.bits, size) for format, size in self.stored.items() if format.is_float]
        return sum(size if bits <= 16 else -size for bits, size in floats) > 0

    @property
    def is_plain(self) -> bool:
        return self.is_readable and not (self.is_quantized or self.is_narrow)


def part_at(folder: Path, name: PurePosixPath, *, optional: bool = False) -> Part:
    """An `optional` model that cannot be read is no error, but a part without outputs."""
    try:
        model = read(folder / name)
    except InputError, MissingFileError:
        if not optional:
            raise
        return Part(name, (name,), {}, {}, frozenset(), frozenset(), Counter())
    stored, names, graph = Counter[Format](), set(), model.proto.graph
    for label, tensor in named_tensors(model.proto):
        names.add(label)
        if format := FORMATS.get(tensor.data_type):
            stored[format] += prod(tensor.dims) * format.itemsize
    nodes = [node for body in bodies(model.proto) for node in body.node]
    for node in nodes:
        names.update((node.name, *node.input, *node.output))
    return Part(
        name,
        tuple(PurePosixPath(file.relative_to(folder).as_posix()) for file in model.files),
        {value.name: _type_name(value) for value in graph.input},
        {value.name: _type_name(value) for value in graph.output},
        frozenset(names),
        frozenset(node.op_type for node in nodes),
        stored,
    )


def _type_name(value: ValueInfoProto) -> str:
    code = value.type.tensor_type.elem_type
    return str(FORMATS.get(code) or TYPE_NAMES.get(code))


def why_copied(part: Part, parts: list[Part], policy: Policy) -> str:
    """Why a model is a variant that stays as it is. Empty if it is to be converted."""
    if not part.is_readable:
        return "not a readable model"
    if part.is_plain or not any(target.is_float for target in policy.targets.values()):
        return ""
    plain = [other for other in parts if other.is_plain]
    is_marked = bool(VARIANT.search(str(part.name)))
    if part.is_narrow:
        return "converted already" if plain or is_marked else ""
    has_twin = any(
        (other.inputs.keys(), other.outputs.keys()) == (part.inputs.keys(), part.outputs.keys())
        for other in plain
    )
    # A 4-bit decoder beside a float32 encoder is no variant, but one stage of a pipeline.
    is_stage = part.is_four_bit and not (is_marked or has_twin)
    return "quantized already" if plain and not is_stage else ""


def data_files(
    part: Part, parts: list[Part], names: list[PurePosixPath]
) -> dict[PurePosixPath, str]:
    """Where the converted tensors of each external file go, relative to the model.

    Loaders fetch these files by name, so names stay, unless another model reads the file too.
    """
    shared = {file for other in parts if other is not part for file in other.files}
    own = part.name.with_name(f"{part.name.name}.data")
    while own in names:
        own = own.with_name(f"{own.name}_")
    return {
        file: str((own if file in shared else file).relative_to(part.name.parent))
        for file in part.files[1:]
    }
