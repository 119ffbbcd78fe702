"""An ONNX model as a small skeleton, whose large tensors stay where they are until needed."""

import math
import os
from collections.abc import Callable, Iterator, MutableSequence
from pathlib import Path

from msgspec import Struct
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    helper,
    numpy_helper,
)

from narrowcast.errors import InputError
from narrowcast.numeric.formats import BY_NAME, Format
from narrowcast.numeric.modes import Mode
from narrowcast.storage.pieces import Converted, Piece, Reserved, as_tensor, size_of
from narrowcast.storage.tensor import Tensor

type Body = GraphProto | FunctionProto

INLINE_BYTES = 1024  # smaller tensors stay in the skeleton, where shape inference can read them
# ONNX takes a location that starts with "#" to be in memory. No file can guess the rest.
MARKER = f"#{os.urandom(8).hex()}:"
DATA_FIELDS = ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data")
TYPE_NAMES: dict[int, str] = {code: name.lower() for name, code in TensorProto.DataType.items()}
FORMATS = {code: BY_NAME[name] for code, name in TYPE_NAMES.items() if name in BY_NAME}
CODES = {format: code for code, format in FORMATS.items()}


class OnnxModel(Struct):
    """A tensor in `proto` may be a placeholder for one of the `payloads`."""

    proto: ModelProto
    payloads: list[Piece] = []
    files: list[Path] = []  # that it was read from, its own first
    overridable: frozenset[str] = frozenset()  # initializers that are only an input's default

    @property
    def name(self) -> str:
        return str(self.files[0]) if self.files else "the model"

    def malformed(self, cause: str) -> InputError:
        return InputError(f"{self.name}: {cause}; export the model again")

    def copy(self) -> OnnxModel:
        proto = ModelProto()
        proto.CopyFrom(self.proto)
        return OnnxModel(proto, list(self.payloads), self.files, self.overridable)

    def store(self, tensor: TensorProto, data: Piece) -> None:
        """Make `data` the little-endian contents of `tensor`."""
        if size_of(data) < INLINE_BYTES:
            inline(tensor, data)
            return
        _empty(tensor)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=f"{MARKER}{len(self.payloads)}")
        self.payloads.append(data)

    def payload(self, tensor: TensorProto) -> Piece | None:
        if tensor.external_data and (place := tensor.external_data[0].value).startswith(MARKER):
            return self.payloads[int(place.removeprefix(MARKER))]
        return None

    def placeholders(self) -> Iterator[tuple[TensorProto, Piece]]:
        for _, tensor in named_tensors(self.proto):
            if (payload := self.payload(tensor)) is not None:
                yield tensor, payload

    def tensor(self, proto: TensorProto, name: str) -> Tensor:
        format, shape = FORMATS.get(proto.data_type), tuple(proto.dims)
        data = self.payload(proto)
        if data is None:
            data = proto.raw_data or (self._typed_data(proto, name) if format else b"")
        if isinstance(data, Converted | Tensor | Reserved):
            data = as_buffer(data)
        size = size_of(data)
        if min(shape, default=0) < 0 or (format and math.prod(shape) * format.itemsize != size):
            cause = f"tensor {name!r} has {size} bytes, which does not suit its shape {list(shape)}"
            raise self.malformed(cause)
        return Tensor(
            name, format, shape, data, "" if format else TYPE_NAMES.get(proto.data_type, "?")
        )

    def convert(self, proto: TensorProto, tensor: Tensor, target: Format, mode: Mode) -> None:
        """Put the converted values of `tensor` into `proto`."""
        proto.data_type = CODES[target]
        self.store(proto, Converted(tensor, target, mode))

    def _typed_data(self, proto: TensorProto, name: str) -> bytes:
        try:
            return numpy_helper.to_array(proto).tobytes()
        except (ValueError, TypeError, OverflowError) as error:
            cause = f"tensor {name!r} has values that do not suit its type and shape"
            raise self.malformed(cause) from error


def as_buffer(piece: Piece) -> memoryview:
    if isinstance(piece, Converted | Tensor):
        return piece.read().reshape(-1).view("u1").data
    return as_tensor(piece).raw().data


def inline(tensor: TensorProto, data: Piece) -> None:
    contents = bytes(as_buffer(data))
    _empty(tensor)
    tensor.raw_data = contents


def _empty(tensor: TensorProto) -> None:
    for name in (*DATA_FIELDS, "external_data", "data_location"):
        tensor.ClearField(name)


def subgraphs(node: NodeProto) -> list[GraphProto]:
    found: list[GraphProto] = []
    for attribute in node.attribute:
        if attribute.HasField("g"):
            found.append(attribute.g)
        elif attribute.type == AttributeProto.GRAPHS:
            found += attribute.graphs
    return found


def nested(body: Body) -> Iterator[Body]:
    """The body, then every graph inside it, parents first."""
    yield body
    for node in body.node:
        for graph in subgraphs(node):
            yield from nested(graph)


def roots(proto: ModelProto) -> list[Body]:
    return [proto.graph, *proto.functions]


def bodies(proto: ModelProto) -> list[Body]:
    """All graphs and functions. A copy of the model gives them in the same order."""
    return [body for root in roots(proto) for body in nested(root)]


def named_tensors(proto: ModelProto) -> Iterator[tuple[str, TensorProto]]:
    """Every tensor in the model, with the name that it goes by."""
    training = (g for info in proto.training_info for g in (info.initialization, info.algorithm))
    for body in (*bodies(proto), *(body for graph in training for body in nested(graph))):
        if isinstance(body, GraphProto):
            yield from ((tensor.name, tensor) for tensor in body.initializer)
            for sparse in body.sparse_initializer:
                yield sparse.values.name, sparse.values
                yield f"{sparse.values.name}.indices", sparse.indices
        else:
            for attribute in body.attribute_proto:
                yield from _held(f"{body.name}.{attribute.name}", attribute)
        for node in body.node:
            for attribute in node.attribute:
                yield from _held(node.output[0] if node.output else node.name, attribute)


def _held(name: str, attribute: AttributeProto) -> Iterator[tuple[str, TensorProto]]:
    if attribute.HasField("t"):
        yield name, attribute.t
    elif attribute.HasField("sparse_tensor"):
        yield name, attribute.sparse_tensor.values
        yield f"{name}.indices", attribute.sparse_tensor.indices
    elif attribute.type == AttributeProto.TENSORS:
        yield from ((f"{name}.{index}", tensor) for index, tensor in enumerate(attribute.tensors))


def input_names(body: Body) -> list[str]:
    return [item if isinstance(item, str) else item.name for item in body.input]


def output_names(body: Body) -> list[str]:
    return [item if isinstance(item, str) else item.name for item in body.output]


def stored_tensors(body: Body) -> list[TensorProto]:
    """The initializers. Of a sparse one, its values."""
    if isinstance(body, FunctionProto):
        return []
    return [*body.initializer, *(sparse.values for sparse in body.sparse_initializer)]


def stored_names(body: Body) -> list[str]:
    return [tensor.name for tensor in stored_tensors(body)]


def defined_names(body: Body) -> set[str]:
    return {*input_names(body), *stored_names(body)}.union(*(node.output for node in body.node))


def drop[T](entries: MutableSequence[T], unwanted: Callable[[T], bool]) -> None:
    """Remove entries from a repeated field, last first. Refilling it would copy the others."""
    for index in reversed(range(len(entries))):
        if unwanted(entries[index]):
            del entries[index]


def domain_of(node: NodeProto) -> str:
    return "" if node.domain == "ai.onnx" else node.domain


def opsets(owner: ModelProto | FunctionProto) -> dict[str, int]:
    return {"" if o.domain == "ai.onnx" else o.domain: o.version for o in owner.opset_import}


def body_opsets(proto: ModelProto) -> list[int]:
    """The standard operators' opset in each of the `bodies`. A function may have its own."""
    return [
        (opsets(proto) | (opsets(root) if isinstance(root, FunctionProto) else {})).get("", 0)
        for root in roots(proto)
        for _ in nested(root)
    ]


def set_attributes(node: NodeProto, **values: float | str) -> None:
    drop(node.attribute, lambda attribute: attribute.name in values)
    node.attribute.extend(helper.make_attribute(*pair) for pair in values.items())


def cast_node(source: str, result: str, target: Format, name: str = "") -> NodeProto:
    return helper.make_node("Cast", [source], [result], name or None, to=CODES[target])
