"""Finding each blob in an ncnn `.bin` file, by following the layers of its `.param` file."""

from collections import Counter
from pathlib import Path
from typing import BinaryIO, NamedTuple

from msgspec import Struct

from narrowcast.errors import InputError
from narrowcast.formats.ncnn.layers import Blob, UnsizableError, blobs_of
from narrowcast.numeric.formats import BFLOAT16, FLOAT16, FLOAT32, Format, format_of
from narrowcast.storage.parampair import Line, Pair, existing_pair, read_param
from narrowcast.storage.tensor import Extent, Tensor

WORD = 4  # bytes in a tag, and what every blob is padded to
TAGS = {FLOAT32: 0, FLOAT16: 0x01306B47, BFLOAT16: 0x01348B83, format_of("int8"): 0x000D4B38}
FORMATS = {tag: format for format, tag in TAGS.items()} | {0x0002C056: FLOAT32}
PALETTE_BYTES = 256 * FLOAT32.itemsize  # any other tag: 256 floats, then a byte for each value


class Weight(NamedTuple):
    layer: Line
    tensor: Tensor
    tagged: bool
    stored: Extent  # with its tag and padding


class NcnnModel(Struct, frozen=True):
    files: Pair
    text: str
    layers: list[Line]
    weights: list[Weight]


def read(path: Path) -> NcnnModel:
    files = existing_pair(path)
    text, layers = read_param(files.param)
    wanted = [(layer, blob) for layer in layers for blob in _blobs(files.param, layer)]
    size, end, weights = files.bin.stat().st_size, 0, []
    seen: Counter[str] = Counter()  # ncnn does not mind layers that share a name
    with files.bin.open("rb", buffering=0) as file:
        for layer, blob in wanted:
            seen[name := f"{layer.name}.{blob.name}"] += 1
            name += f"#{seen[name]}" if seen[name] > 1 else ""
            tensor = _locate(file, files.bin, end, blob, name)
            length = WORD * blob.tagged + tensor.nbytes + -tensor.nbytes % WORD
            weights.append(Weight(layer, tensor, blob.tagged, Extent(files.bin, end, length)))
            if (end := end + length) > size:
                raise InputError(
                    f"{files.bin}: ends inside the weights of layer {layer.name!r}; "
                    f"it is cut short, or does not belong to {files.param.name}"
                )
    if end < size:
        raise InputError(
            f"{files.bin}: {size - end:,} bytes are left after the last layer's weights; "
            f"check that it belongs to {files.param.name}"
        )
    return NcnnModel(files, text, layers, weights)


def _blobs(param: Path, layer: Line) -> list[Blob]:
    try:
        return blobs_of(layer.type, layer.values)
    except UnsizableError as cause:
        raise InputError(
            f"{param}, line {layer.number}: cannot find the weights of layer {layer.name!r} of "
            f"type {layer.type!r}, as {cause}; export the model with plain built-in layers"
        ) from None


def _locate(file: BinaryIO, path: Path, start: int, blob: Blob, name: str) -> Tensor:
    format: Format | None = FLOAT32
    if blob.tagged:
        file.seek(start)
        format = FORMATS.get(int.from_bytes(file.read(WORD), "little"))
        start += WORD
    size = blob.size * format.itemsize if format else PALETTE_BYTES + blob.size
    return Tensor(
        name, format, (blob.size,), Extent(path, start, size), "" if format else "palette"
    )
