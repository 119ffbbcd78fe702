"""Finding the codes and scales of each weight, under the names that each tool gives them."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from copy import replace

from msgspec import Struct

from narrowcast.errors import InputError
from narrowcast.formats.checkpoints.config import Config
from narrowcast.formats.checkpoints.roles import CODES
from narrowcast.formats.checkpoints.scaled import config as configs
from narrowcast.formats.checkpoints.scaled.config import unknown_layout
from narrowcast.formats.checkpoints.scaled.decoding import Decoded
from narrowcast.formats.checkpoints.scaled.experts import restacked
from narrowcast.numeric.encodings import E4M3
from narrowcast.numeric.formats import BY_NAME, BYTE, E2M1, E8M0, FLOAT32, Format
from narrowcast.numeric.scaling import decode_scales
from narrowcast.storage.tensor import Tensor


class Layout(Struct, frozen=True):
    """Endings of a common stem. A byte of codes holds two e2m1 values, the low half first."""

    weight: str
    codes: str
    scales: str
    global_scale: str | None = None  # needed where the scales are 8-bit floats
    divides: bool = False  # the global scale does, instead of multiplying
    in_blocks: bool = False  # each block of codes has an axis of its own
    transposed: bool = False  # the last two axes


LAYOUTS = (
    Layout("", "_packed", "_scale", "_global_scale", divides=True),  # compressed-tensors, 4 bits
    Layout("", "", "_scale", "_scale_2"),  # compressed-tensors, ModelOpt and ComfyUI
    Layout("", "", "_scale_inv"),  # DeepSeek. It multiplies, whatever its name says
    Layout("weight", "weight", "scale"),  # DeepSeek's own inference code
    Layout("weight", "weight", "qscale_weight"),  # Mistral's own files
    Layout("weight", "weight", "scale_weight"),  # ComfyUI's first layout
    Layout("", "_blocks", "_scales", in_blocks=True, transposed=True),  # gpt-oss in transformers
    Layout("", ".blocks", ".scales", in_blocks=True),  # gpt-oss's own code
)
EVIDENT_BLOCKS = ((1, 0), (0, 0), (0, 1), (1, 16), (1, 32))  # rows and columns; 0 means all
COMMON_BLOCKS = ((128, 128), (1, 128))  # tried where no configuration gives the size

# These patterns match the last part of a name.
# What only a quantized model has: markers, and the scales of activations.
MARKERS = re.compile(
    r"input_global_scale|input_scale_ub|scale_input|qscale_act|(.*_)?activation_scale|weight_shape"
    r"|_amax|comfy_quant|scaled_fp8"
)
# Scales of activations and of the cache, whose names a learned tensor may have too.
ACTIVATION_SCALES = re.compile(r"(input|output|[qkv]|kv|prob)_scale")
# What would change a weight in a way that no layout here accounts for.
UNEXPLAINED = re.compile(
    r".*weight_(global_)?scale(_inv|_2)?|scale_weight|weight_(zero_point|g_idx)|pre_quant_scale"
    r"|absmax|bitmask"
)
MAX_MARKER_BYTES = 1 << 16


def has_codes(tensors: Sequence[Tensor]) -> bool:
    return any(map(_holds_codes, tensors))


def decoded(tensors: Sequence[Tensor], config: Config, metadata: Mapping[str, str]) -> list[Tensor]:
    """The tensors, with the codes and scales of each weight as one tensor of lazy float32 values.

    `tensors` are those of all shards, as a weight and its scales can lie in different files.
    Raises InputError where scales are missing, or the layout is unknown.
    """
    configs.refuse_unknown(config)
    if not has_codes(tensors):
        return list(tensors)
    by_name, blocks = {tensor.name: tensor for tensor in tensors}, configs.stated_blocks(config)
    byte_format = _comfy_format(tensors, metadata) or E2M1
    if any(stated.get("quant_method") == "fbgemm_fp8" for stated in configs.descriptions(config)):
        # Its stacks are (experts, inputs, outputs), and it has a scale for each output.
        grids = (t for t in tensors if t.name.endswith("_proj_scale") and len(t.shape) == 3)
        for grid in grids:
            by_name[grid.name] = replace(grid, shape=(grid.shape[0], 1, math.prod(grid.shape[1:])))
    weights, used = {}, set()
    for codes in (t for t in tensors if t.format and t.format.bits == 8 and t.count):
        for layout in LAYOUTS:
            stem = codes.name.removesuffix(layout.codes)
            if codes.name.endswith(layout.codes) and stem + layout.scales in by_name:
                weights[codes.name] = _weight(layout, stem, by_name, blocks, byte_format)
                used |= {stem + layout.scales, stem + (layout.global_scale or layout.scales)}
                break
    modules = {name.rpartition(".")[0] for name in weights}
    rest = [t for t in tensors if t.name not in used and not _is_leftover(t, modules)]
    found = [weights.get(tensor.name) or _unscaled(tensor) for tensor in rest]
    if len({tensor.name for tensor in found}) < len(found):
        raise unknown_layout("a weight is stored both quantized and wide")
    return restacked(found, config)


def _is_leftover(tensor: Tensor, scaled_modules: set[str]) -> bool:
    """A quantizer's scale lies beside codes, or is one number, or one for each head."""
    module, _, last = tensor.name.rpartition(".")
    is_scale = module in scaled_modules or tensor.count == 1 or tensor.shape[1:] == (1, 1)
    return bool(MARKERS.fullmatch(last) or (is_scale and ACTIVATION_SCALES.fullmatch(last)))


def _last(tensor: Tensor) -> str:
    return tensor.name.rpartition(".")[2]


def _is_float8(tensor: Tensor) -> bool:
    return bool(tensor.format and tensor.format.is_float and tensor.format.bits == 8)


def _holds_codes(tensor: Tensor) -> bool:
    if len(tensor.shape) < 2 or not tensor.count:
        return False
    if tensor.format is None:
        return tensor.type_name.startswith(("float4", "float6"))
    integers = not tensor.format.is_float and bool(CODES.search(_last(tensor)))
    return integers or _is_float8(tensor)


def _unscaled(tensor: Tensor) -> Tensor:
    """A tensor that belongs to no scaled weight, unless it should have."""
    if UNEXPLAINED.fullmatch(_last(tensor)):
        raise unknown_layout(f"{tensor.name!r} has no float codes that it simply scales")
    if not _holds_codes(tensor):
        if _is_float8(tensor) and tensor.format:  # ComfyUI stores some biases so
            ones = Tensor("", E4M3, (), b"\x38")
            stack = (1, 1, tensor.count)
            data = Decoded(tensor, tensor.format, stack, stack, ones, E4M3, (0, 0))
            return Tensor(tensor.name, FLOAT32, tensor.shape, data)
        return tensor
    if not (tensor.format is BYTE or _is_float8(tensor)):
        raise unknown_layout(f"{tensor.name!r} holds {tensor.stored_type} codes")
    advice = f", or use --to {tensor.format}:TYPE if it never had any" if _is_float8(tensor) else ""
    raise InputError(
        f"the scales of {tensor.name!r} are missing; give the folder with all shards{advice}"
    )


def _weight(
    layout: Layout,
    stem: str,
    tensors: Mapping[str, Tensor],
    blocks: Sequence[tuple[int, int]],
    byte_format: Format,
) -> Tensor:
    codes, scales = tensors[stem + layout.codes], tensors[stem + layout.scales]
    assert codes.format
    format = codes.format if codes.format.is_float else byte_format
    exponents = scales.format is BYTE or scales.type_name == E8M0.name
    scale_format = E8M0 if exponents else scales.format
    # Bytes with wide scales are integers, as in MLX and GPTQ, and not e2m1.
    if not (scale_format and scale_format.is_float) or (format is E2M1 and scale_format.bits > 8):
        raise unknown_layout(f"{codes.name!r} is {codes.format} with {scales.stored_type} scales")
    if not (codes.format.is_float or codes.format is BYTE or layout.scales == "scale"):
        raise unknown_layout(f"{codes.name!r} holds int8 codes")  # only DeepSeek's int8 are e2m1
    if not (codes.is_plain and scales.is_plain):
        raise InputError(
            f"{codes.name!r} or its scales are stored transposed or big-endian; "
            "first copy the file to safetensors with --to keep"
        )
    shape = codes.shape or (1,)
    cut = -2 if layout.in_blocks else -1
    shape = (*shape[:cut], math.prod(shape[cut:]) * 8 // format.bits)
    if scales.shape[1::2] == (1, 1) and len(shape) == 2:  # ModelOpt's (rows, 1, columns, 1)
        scales = replace(scales, shape=scales.shape[::2])
    stack, block = _blocks(shape, scales, blocks)
    if not block or (format is E2M1 and (block[1] or shape[-1]) % 2):
        raise unknown_layout(f"{scales.name!r} has shape {scales.shape} for a weight of {shape}")
    data = Decoded(codes, format, shape, stack, scales, scale_format, block)
    if scale_format is not E8M0 and scale_format.bits == 8:
        value = _global_scale(stem + (layout.global_scale or "_global_scale"), tensors)
        data.factor, data.divisor = (1.0, value) if layout.divides else (value, 1.0)
    weight = Tensor(stem + layout.weight, FLOAT32, shape if codes.shape else (), data)
    if layout.transposed and (rank := len(shape)) > 1:
        return weight.transposed([*range(rank - 2), rank - 1, rank - 2])
    return weight


def _global_scale(name: str, tensors: Mapping[str, Tensor]) -> float:
    if (tensor := tensors.get(name)) is None:
        raise InputError(f"the global scale {name!r} is missing; give the folder with all shards")
    if tensor.count != 1 or not (tensor.format and tensor.format.is_float):
        raise unknown_layout(f"{name!r} is not one float")
    if not 0 < (value := float(decode_scales(tensor.raw(), tensor.format)[0])) < math.inf:
        raise InputError(f"the global scale {name!r} is {value}; download the checkpoint again")
    return value


def _blocks(
    shape: tuple[int, ...], scales: Tensor, stated: Sequence[tuple[int, int]]
) -> tuple[tuple[int, int, int], tuple[int, int] | None]:
    """The weight as a stack of matrices, and the rows and columns that share a scale, or None."""
    rows, columns = math.prod(shape[:-1]), shape[-1]
    grid = scales.shape
    if len(grid) == len(shape) > 1 and grid[:-2] == shape[:-2]:
        stack = (math.prod(shape[:-2]), shape[-2], columns)
        blocks = [*stated, *EVIDENT_BLOCKS, *(() if stated else COMMON_BLOCKS)]
        if not stated and all(grid[axis] and shape[axis] % grid[axis] == 0 for axis in (-2, -1)):
            blocks.append((shape[-2] // grid[-2], columns // grid[-1]))
        for height, width in blocks:
            if grid[-2:] == (-(-shape[-2] // (height or rows)), -(-columns // (width or columns))):
                return stack, (height, width)
    elif scales.count == 1:
        return (1, rows, columns), (0, 0)
    elif len(shape) > 1 and scales.count == shape[0] == grid[0]:  # for each row, or each expert
        return (1, rows, columns), (rows // shape[0], 0)
    return (1, rows, columns), None


def _comfy_format(tensors: Sequence[Tensor], metadata: Mapping[str, str]) -> Format | None:
    """The float8 that ComfyUI's markers name. Its other formats have known names, and are refused.

    Its NVFP4, for one, looks like ModelOpt's, but has its scales and codes in another order.
    """
    markers = (t for t in tensors if _last(t) == "comfy_quant" and t.nbytes < MAX_MARKER_BYTES)
    try:
        layers = {marker.name: json.loads(marker.raw().tobytes()) for marker in markers}
        layers |= json.loads(metadata.get(configs.COMFY_KEY, "{}")).get("layers", {})
        names = {
            str(entry if isinstance(entry, str) else entry.get("format")): layer
            for layer, entry in layers.items()
        }
    except ValueError, TypeError, AttributeError, RecursionError:
        raise unknown_layout("ComfyUI's description of the layers is malformed") from None
    for name, layer in names.items():
        if not name.startswith("float8") or name not in BY_NAME:
            raise unknown_layout(f"{layer!r} is in ComfyUI's {name[:40]!r}")
    return BY_NAME[names.popitem()[0]] if len(names) == 1 else None
