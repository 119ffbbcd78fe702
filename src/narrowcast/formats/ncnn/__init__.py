"""ncnn models: a `.param` file of layers, and a `.bin` file of their weights."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from narrowcast.errors import InputError
from narrowcast.formats import refuse_other_targets
from narrowcast.formats.ncnn.layers import Blob, UnsizableError, blobs_of
from narrowcast.numeric.formats import BFLOAT16, FLOAT16, FLOAT32, format_of
from narrowcast.options import Options
from narrowcast.planning.weights import constraints_for, measure_wanted, plan_weights
from narrowcast.reasons import Reason, Why
from narrowcast.results import Report
from narrowcast.storage import parampair
from narrowcast.storage.output import staged
from narrowcast.storage.parampair import Line, Pair, existing_pair, pair_of, read_param
from narrowcast.storage.pieces import Converted, Piece
from narrowcast.storage.stream import write
from narrowcast.storage.tensor import Extent, Tensor

WORD = 4  # bytes in a tag, and what every blob is padded to
TAGS = {FLOAT32: 0, FLOAT16: 0x01306B47, BFLOAT16: 0x01348B83, format_of("int8"): 0x000D4B38}
FORMATS = {tag: format for format, tag in TAGS.items()} | {0x0002C056: FLOAT32}
PALETTE_BYTES = 256 * FLOAT32.itemsize  # any other tag: 256 floats, then a byte for each value
UNTAGGED = Reason(Why.FLOAT32_ONLY, "ncnn")
NEEDS_RECENT = "Older releases of ncnn do not know bfloat16 weights, and misread them: test yours."


class Weight(NamedTuple):
    layer: Line
    tensor: Tensor
    tagged: bool
    stored: Extent  # with its tag and padding


def convert(source: Path, destination: Path, options: Options) -> Report:
    refuse_other_targets(source, options, TAGS, (FLOAT32, FLOAT16, BFLOAT16))
    pair, outputs = existing_pair(source), pair_of(destination)
    text, layers = read_param(pair.param)
    found = list(_weights(pair, layers))
    weights = [weight.tensor for weight in found]
    constraints = constraints_for(
        (tensor.name for tensor in weights),
        options.policy,
        {},
        limits={weight.tensor.name: UNTAGGED for weight in found if not weight.tagged},
        operators=parampair.with_weights(layers, [(w.layer, w.tensor) for w in found]),
    )
    with staged(outputs, pair, overwrite=options.overwrite) as (param, data):
        plan = plan_weights(
            weights, measure_wanted(weights, constraints, options.progress), constraints
        )
        write(data, _pieces(found, plan.pieces), options.progress)
        parampair.write_param(param, text)
    notes = list(plan.notes)
    if any(d.converted and d.after == BFLOAT16.name for d in plan.decisions):
        notes.append(NEEDS_RECENT)
    return Report("ncnn", source, destination, pair.size, outputs.size, plan.decisions, notes=notes)


def tensors(source: Path, options: Options) -> list[Tensor]:
    pair = existing_pair(source)
    return [weight.tensor for weight in _weights(pair, read_param(pair.param)[1])]


def files(source: Path) -> list[Path]:
    return list(existing_pair(source))


def _weights(pair: Pair, layers: list[Line]) -> Iterator[Weight]:
    """Find each blob in the `.bin` file, by following the layers."""
    wanted = [(layer, blob) for layer in layers for blob in _blobs(pair.param, layer)]
    left = pair.bin.stat().st_size
    seen: Counter[str] = Counter()  # ncnn does not mind layers that share a name
    with pair.bin.open("rb", buffering=0) as file:
        for layer, blob in wanted:
            seen[name := f"{layer.name}.{blob.name}"] += 1
            name += f"#{seen[name]}" if seen[name] > 1 else ""
            start, tag_size = file.tell(), WORD * blob.tagged
            format = FORMATS.get(int.from_bytes(file.read(tag_size), "little"))  # no tag reads as 0
            size = blob.size * format.itemsize if format else PALETTE_BYTES + blob.size
            stored = Extent(pair.bin, start, tag_size + size + -size % WORD)
            if (left := left - stored.size) < 0:
                raise InputError(
                    f"{pair.bin}: ends inside the weights of layer {layer.name!r}; "
                    f"it is cut short, or does not belong to {pair.param.name}"
                )
            file.seek(start + stored.size)
            data = Extent(pair.bin, start + tag_size, size)
            tensor = Tensor(name, format, (blob.size,), data, "" if format else "palette")
            yield Weight(layer, tensor, blob.tagged, stored)
    if left:
        raise InputError(
            f"{pair.bin}: {left:,} bytes are left after the last layer's weights; "
            f"check that it belongs to {pair.param.name}"
        )


def _blobs(param: Path, layer: Line) -> list[Blob]:
    try:
        return blobs_of(layer.type, layer.values)
    except UnsizableError as cause:
        raise InputError(
            f"{param}, line {layer.number}: cannot find the weights of layer {layer.name!r} of "
            f"type {layer.type!r}, as {cause}; export the model with plain built-in layers"
        ) from None


def _pieces(weights: list[Weight], planned: list[Piece]) -> Iterator[Piece]:
    for weight, piece in zip(weights, planned, strict=True):
        if isinstance(piece, Converted):
            yield TAGS[piece.target].to_bytes(WORD, "little")
            yield piece
            yield bytes(-piece.nbytes % WORD)
        else:
            yield weight.stored
