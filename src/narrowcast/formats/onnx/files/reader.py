"""Reading a model without its weights."""

import math
from itertools import islice, pairwise
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from narrowcast.errors import InputError, UsageError
from narrowcast.formats.onnx.files import wire
from narrowcast.formats.onnx.files.model import (
    FORMATS,
    INLINE_BYTES,
    OnnxModel,
    input_names,
    named_tensors,
    stored_names,
)
from narrowcast.storage.paths import member, refuse_pointer
from narrowcast.storage.pieces import Piece
from narrowcast.storage.tensor import Extent, cut_short

# Packed, these fields hold the same bytes as raw_data would.
PLAIN_FIELDS = (
    TensorProto.RAW_DATA_FIELD_NUMBER,
    TensorProto.FLOAT_DATA_FIELD_NUMBER,
    TensorProto.DOUBLE_DATA_FIELD_NUMBER,
)
MOST_FIELDS = 256  # a tensor with more has its values unpacked, one to a field
OVERRIDABLE_FROM = 4  # the IR version; before it, every weight had to be listed as an input


def read(source: Path | ModelProto) -> OnnxModel:
    """The skeleton of a file, or of a model in memory, which is left unchanged."""
    if not isinstance(source, Path | ModelProto):
        raise UsageError(f"expected a path or an onnx.ModelProto, not {type(source).__name__}")
    model = _from_file(source) if isinstance(source, Path) else _from_proto(source)
    if not (model.proto.HasField("graph") and model.proto.graph.output):
        raise InputError(
            f"{model.name}: not an ONNX model, as it has no graph with outputs; export it again"
        )
    if model.proto.ir_version >= OVERRIDABLE_FROM:
        graph = model.proto.graph
        model.overridable = frozenset(input_names(graph)).intersection(stored_names(graph))
    data_files: dict[str, Extent] = {}
    places: dict[str, Extent] = {}
    for name, tensor in named_tensors(model.proto):
        if tensor.data_location == TensorProto.EXTERNAL and model.payload(tensor) is None:
            places[name] = _external(model, name, tensor, data_files)
            model.store(tensor, places[name])
    _refuse_overlaps(model, places)
    model.files += dict.fromkeys(file.path for file in data_files.values())
    return model


def _from_file(path: Path) -> OnnxModel:
    model = OnnxModel(ModelProto(), files=[path])
    try:
        with path.open("rb") as file:
            pieces = wire.splice(
                file,
                path.stat().st_size,
                lambda field: field.end - field.body >= INLINE_BYTES,
                lambda field: [_without_data(model, file, field)],
            )
        model.proto.ParseFromString(b"".join(pieces))  # type: ignore[arg-type]
    except (DecodeError, UnicodeDecodeError) as error:
        cause = "is cut short, damaged or of another format; download or export it again"
        if "deep" in str(error) or "Depth" in str(error):
            cause = "nests graphs more than 30 deep; export it with fewer nested branches"
        raise InputError(f"{path}: not a readable ONNX model, as it {cause}") from error
    return model


def _without_data(model: OnnxModel, file: BinaryIO, whole: wire.Field) -> Piece:
    parts = list(islice(wire.fields(file, whole.body, whole.end), MOST_FIELDS))
    plain = [part for part in parts if part.number in PLAIN_FIELDS]
    if len(plain) != 1 or len(parts) == MOST_FIELDS or plain[0].body == plain[0].end:
        return wire.read(file, whole.body, whole.end)
    (data,) = plain
    rest = wire.read(file, whole.body, data.start) + wire.read(file, data.end, whole.end)
    tensor = TensorProto.FromString(rest)
    if tensor.data_location != TensorProto.EXTERNAL:
        model.store(tensor, Extent(model.files[0], data.body, data.end - data.body))
    return tensor.SerializeToString()


def _from_proto(proto: ModelProto) -> OnnxModel:
    model = OnnxModel(proto).copy()
    for _, tensor in named_tensors(model.proto):
        if tensor.HasField("raw_data") and tensor.data_location != TensorProto.EXTERNAL:
            model.store(tensor, tensor.raw_data)
    return model.copy()  # protobuf frees cleared fields only with the whole message


def _refuse_overlaps(model: OnnxModel, places: dict[str, Extent]) -> None:
    """Tied weights may share all their bytes, but nothing shares some of them."""
    spans = sorted(
        (e.path, e.offset, e.offset + e.size, name) for name, e in places.items() if e.size
    )
    for first, second in pairwise(spans):
        if first[0] == second[0] and second[1] < first[2] and first[:3] != second[:3]:
            raise model.malformed(f"the data of {first[3]!r} and {second[3]!r} overlap")


def _external(model: OnnxModel, name: str, tensor: TensorProto, known: dict[str, Extent]) -> Extent:
    if not model.files:
        advice = "pass its path, or load it with its data"
        raise InputError(f"{model.name}: tensor {name!r} is in an external file; {advice}")
    source, entries = model.files[0], {entry.key: entry.value for entry in tensor.external_data}
    location = str(entries.get("location", ""))
    if location not in known:
        path = member(source.parent, location, source)
        refuse_pointer(path)
        known[location] = Extent(path, 0, path.stat().st_size)
    file = known[location]
    numbers = [str(entries.get(key) or 0).strip() for key in ("offset", "length")]
    if not all(number.isdecimal() and len(number) < 20 for number in numbers):
        raise model.malformed(f"tensor {name!r} has a malformed place in {location!r}")
    offset, size = map(int, numbers)
    if not size:
        format = FORMATS.get(tensor.data_type)
        size = math.prod(tensor.dims) * format.itemsize if format else file.size - offset
    if size < 0 or offset + size > file.size:
        raise cut_short(file.path)
    return Extent(file.path, offset, size)
