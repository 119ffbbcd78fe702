"""The ONNX models in a folder: which are there to be converted, and how they fit together."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import permutations
from math import prod
from pathlib import Path

from msgspec import Struct
from onnx import ValueInfoProto

from narrowcast.errors import InputError
from narrowcast.formats.onnx.files.model import FORMATS, TYPE_NAMES, bodies, named_tensors
from narrowcast.formats.onnx.files.reader import read
from narrowcast.ir.feedback import stem
from narrowcast.numeric.formats import Format
from narrowcast.storage.names import Name, variant_of

FOUR_BIT = frozenset({"MatMulNBits", "GatherBlockQuantized"})
QUANTIZED = re.compile(r"[Qq]uantize|Integer|Bnb4|^Q(Linear|Gemm|Attention|Ordered|MoE|Embed)")
# optimum's and diffusers' encoders give their result under another name than it is taken.
SYNONYMS = {"encoder_hidden_states": "last_hidden_state"}


class Part(Struct, frozen=True):
    """What is known of one model without holding it in memory."""

    name: Name
    files: tuple[Name, ...]  # its own, then those of its external data
    inputs: dict[str, str]  # the name of each one's type
    outputs: dict[str, str]
    names: frozenset[str]  # of its nodes, tensors and values
    operators: frozenset[str]
    stored: Counter[Format]  # bytes

    @property
    def is_four_bit(self) -> bool:
        return not FOUR_BIT.isdisjoint(self.operators)

    @property
    def is_narrow(self) -> bool:
        floats = [(format.bits, size) for format, size in self.stored.items() if format.is_float]
        return sum(size if bits <= 16 else -size for bits, size in floats) > 0

    @property
    def is_plain(self) -> bool:
        quantized = self.is_four_bit or any(map(QUANTIZED.search, self.operators))
        return not (quantized or self.is_narrow)


def part_at(folder: Path, name: Name) -> Part:
    model = read(folder / name)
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
        tuple(Name(file.relative_to(folder)) for file in model.files),
        {value.name: _type_name(value) for value in graph.input},
        {value.name: _type_name(value) for value in graph.output},
        frozenset(names),
        frozenset(node.op_type for node in nodes),
        stored,
    )


def _type_name(value: ValueInfoProto) -> str:
    code = value.type.tensor_type.elem_type
    return str(FORMATS.get(code) or TYPE_NAMES.get(code))


def why_copied(part: Part, parts: Sequence[Part]) -> str:
    """Why a model is a variant that a float target leaves alone. Empty if it is to be converted."""
    if part.is_plain:
        return ""
    plain = [other for other in parts if other.is_plain]
    is_marked = bool(variant_of(str(part.name)))
    if part.is_narrow:
        return "converted already" if plain or is_marked else ""
    has_twin = any(
        (other.inputs.keys(), other.outputs.keys()) == (part.inputs.keys(), part.outputs.keys())
        for other in plain
    )
    # A 4-bit decoder beside a float32 encoder is no variant, but one stage of a pipeline.
    is_stage = part.is_four_bit and not (is_marked or has_twin)
    return "quantized already" if plain and not is_stage else ""


def data_files(part: Part, parts: Sequence[Part], taken: Collection[Name]) -> dict[Name, str]:
    """Where the converted tensors of each external file go, relative to the model.

    Loaders fetch these files by name, so names stay, unless another model reads the file too.
    """
    shared = {file for other in parts if other is not part for file in other.files}
    own = part.name.with_name(f"{part.name.name}.data")
    while own in taken:
        own = own.with_name(f"{own.name}_")
    return {
        file: str((own if file in shared else file).relative_to(part.name.parent))
        for file in part.files[1:]
    }


def refuse_mismatch(folder: Path, changes: Sequence[tuple[Part, Part]]) -> None:
    """What one model hands to another must keep one type. A change is a before and an after."""
    for (giver, new_giver), (taker, new_taker) in permutations(changes, 2):
        if variant_of(str(giver.name)) != variant_of(str(taker.name)):
            continue
        given = {_shared_name(name): name for name in giver.outputs}
        for name, before in taker.inputs.items():
            output = given.get(_shared_name(name))
            if output is None or giver.outputs[output] != before or name not in new_taker.inputs:
                continue
            if (gives := new_giver.outputs[output]) != (takes := new_taker.inputs[name]):
                raise InputError(
                    f"{folder}: {giver.name} would give {output!r} as {gives}, and {taker.name} "
                    f"take it as {takes}; leave out --io"
                )


def _shared_name(name: str) -> object:
    """What an output's name has in common with that of the input which takes it."""
    return stem(name) if name.startswith(("past", "present")) else SYNONYMS.get(name, name)
