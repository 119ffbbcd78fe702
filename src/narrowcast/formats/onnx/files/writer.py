"""Writing a skeleton and its payloads, in bounded memory."""

import io
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from onnx import ModelProto, TensorProto

from narrowcast.formats.onnx.files import wire
from narrowcast.formats.onnx.files.model import MARKER, OnnxModel, inline
from narrowcast.options import Options
from narrowcast.storage import stream
from narrowcast.storage.output import staged
from narrowcast.storage.pieces import Piece, as_tensor, size_of
from narrowcast.storage.tensor import Extent

LARGEST_FILE = (1 << 31) - (1 << 20)  # protobuf stops at 2 GiB
ALIGNMENT = 4096  # of external tensors, so that runtimes can map them
MAPPED = 1 << 16  # smaller ones are not worth the padding


def write(model: OnnxModel, destination: Path, sources: Iterable[Path], options: Options) -> int:
    """Write one file if it fits, and else the weights in `<destination>.data`. Returns the size.

    `options.data_files` keeps external data external. On any failure nothing is left, and what
    was there before stays.
    """
    if options.data_files:
        files = _with_external_data(model, destination, partial(_location, model, options))
    else:
        files = {destination: _inline_pieces(model)}
    if sum(map(size_of, files[destination])) > LARGEST_FILE:
        files = _with_external_data(model, destination, lambda _: f"{destination.name}.data")
    with staged(list(files), sources, overwrite=options.overwrite) as temporaries:
        for temporary, pieces in zip(temporaries, files.values(), strict=True):
            stream.write(temporary, pieces, options.progress)
    return sum(size_of(piece) for pieces in files.values() for piece in pieces)


def size(model: OnnxModel) -> int:
    """The size as one file."""
    return sum(map(size_of, _inline_pieces(model)))


def to_proto(model: OnnxModel) -> ModelProto:
    """The whole model in memory."""
    model = model.copy()
    for tensor, payload in model.placeholders():
        inline(tensor, payload)
    return model.proto


def _inline_pieces(model: OnnxModel) -> list[Piece]:
    skeleton, marker = model.proto.SerializeToString(), MARKER.encode()

    def filled(field: wire.Field) -> list[Piece]:
        tensor = TensorProto.FromString(skeleton[field.body : field.end])
        payload = model.payload(tensor)
        assert payload is not None
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        header = wire.header(TensorProto.RAW_DATA_FIELD_NUMBER, size_of(payload))
        return [tensor.SerializeToString() + header, payload]

    def holds_placeholder(field: wire.Field) -> bool:
        return skeleton.find(marker, field.body, field.end) >= 0

    return wire.splice(io.BytesIO(skeleton), len(skeleton), holds_placeholder, filled)


def _location(model: OnnxModel, options: Options, payload: Piece) -> str | None:
    """A tensor goes where its values came from. One that was computed goes to the first file."""
    data = as_tensor(payload).data
    if isinstance(data, Extent) and data.path in model.files:
        return options.data_files.get(data.path)
    return next(iter(options.data_files.values()))


def _with_external_data(
    model: OnnxModel, destination: Path, locate: Callable[[Piece], str | None]
) -> dict[Path, list[Piece]]:
    """The pieces of each file. A tensor without a location stays in the model's own."""
    model, sizes = model.copy(), Counter[str]()
    files: dict[Path, list[Piece]] = defaultdict(list)
    for tensor, payload in model.placeholders():
        if (location := locate(payload)) is None:
            continue
        padding = bytes(-sizes[location] % (ALIGNMENT if size_of(payload) >= MAPPED else 64))
        offset, length = sizes[location] + len(padding), size_of(payload)
        tensor.ClearField("external_data")
        for key, value in (("location", location), ("offset", offset), ("length", length)):
            tensor.external_data.add(key=key, value=str(value))
        files[destination.parent / location] += padding, payload
        sizes[location] = offset + length
    return {destination: _inline_pieces(model), **files}
