"""Quantizing matrices to scaled encodings and back, on this thread and mostly without the GIL."""

import math
from collections.abc import Buffer
from typing import NamedTuple

import numpy as np

from narrowcast.numeric.codegen import blocks
from narrowcast.numeric.encodings import Encoding
from narrowcast.numeric.formats import E8M0, FLOAT32, Format
from narrowcast.numeric.kernels import block_kernel, convert_buffer
from narrowcast.numeric.modes import Mode
from narrowcast.numeric.operands import Array, address

MAX_GROUP = 64  # the most values that a kernel takes at once
HEADROOM = 1.5  # a block's best scale may be this much above the smallest that clips no value
MAX_GLOBAL_EXPONENT = 100  # keeps a block's scale over the global one normal in float32


class Quantized(NamedTuple):
    scales: Array  # their patterns, with a row for each row of blocks
    squared_norm: float  # not finite if any value is not
    squared_error: float


def largest_magnitude(data: Buffer, source: Format) -> float:
    """A NaN counts as larger than any."""
    values = np.frombuffer(data, np.uint8)
    count = values.size // source.itemsize
    if spare := -count % MAX_GROUP:
        values = np.concatenate([values, np.zeros(spare * source.itemsize, np.uint8)])
    return float(_peaks(values, source, count + spare, MAX_GROUP).max())


def global_scale_for(peak: float, encoding: Encoding) -> float:
    """The power of two that brings a tensor's block scales near the top of their format's range.

    Dividing by a power of two is exact, so every loader gets the same values in any float type.
    """
    if not (encoding.global_scale and encoding.scale and 0 < peak < math.inf):
        return 1.0
    room = encoding.scale.max * encoding.format.max / (HEADROOM * peak)
    return 2.0 ** min(math.floor(math.log2(room)), MAX_GLOBAL_EXPONENT)


def quantize(
    data: Buffer,
    source: Format,
    shape: tuple[int, int],
    out: Buffer,
    encoding: Encoding,
    global_scale: float = 1.0,
) -> Quantized:
    """Put a matrix's codes into `out`. Only encodings without candidates allow ragged blocks."""
    assert encoding.block
    values, codes = np.frombuffer(data, np.uint8), np.frombuffer(out, np.uint8)
    count = math.prod(shape)
    assert values.size == count * source.itemsize and codes.size * 8 == count * encoding.format.bits
    height, width = encoding.block[0], encoding.block[1] or shape[1]
    group, format = math.gcd(width, shape[1], MAX_GROUP), encoding.scale or source
    format = FLOAT32 if format.bits > 32 else format
    if encoding.candidates:
        assert group == width and height == 1
        scales = np.empty((shape[0], shape[1] // width), np.float32)
        factor = np.array([global_scale], np.float32)
        chooser = block_kernel(blocks.choose_scale, width, source, encoding).compiled()
        chooser.run(address(values), address(scales), count, address(factor))
        patterns = _encode_scales(scales, format, Mode())
        scales /= factor
    else:
        peaks = _peaks(values, source, count, group).reshape(shape[0], -1)
        if height > 1:
            peaks = np.stack(
                [peaks[row : row + height].max(0) for row in range(0, shape[0], height)]
            )
        peaks = np.maximum.reduceat(peaks, range(0, peaks.shape[1], width // group), axis=1)
        patterns = _scales_for(peaks, encoding.format, format)
        scales = decode_scales(patterns, format).reshape(peaks.shape)
        scales = _for_groups(scales, width, shape[1], group).repeat(height, 0)
    kernel = block_kernel(blocks.quantize, group, source, encoding.format).compiled()
    *_, squared_norm, squared_error = kernel.run(
        address(values), address(codes), count, address(scales)
    )
    return Quantized(patterns, squared_norm, squared_error)


def dequantize(
    data: Buffer, format: Format, columns: int, scales: Array, width: int, out: Buffer
) -> None:
    """Put rows of codes times their scales into `out`, as float32.

    `scales` has a row for each row of codes, and a column for each `width` columns.
    """
    codes, values = np.frombuffer(data, np.uint8), np.frombuffer(out, np.float32)
    assert values.size == len(scales) * columns == codes.size * 8 // format.bits
    assert scales.dtype == np.float32 and scales.shape[1] == -(-columns // width)
    group = math.gcd(width, columns, MAX_GROUP)
    scales = _for_groups(scales, width, columns, group)
    kernel = block_kernel(blocks.dequantize, group, format).compiled()
    kernel.run(address(codes), address(values), values.size, address(scales))


def decode_scales(data: Buffer, format: Format) -> Array:
    """Stored scales as a flat array of float32."""
    patterns = np.frombuffer(data, np.uint8)
    if format is E8M0:
        scales = (patterns.astype(np.uint32) << FLOAT32.mantissa_bits).view(np.float32)
        scales[patterns == 0], scales[patterns == 0xFF] = 2.0**-E8M0.bias, math.nan
        return scales
    scales = np.empty(patterns.size // format.itemsize, np.float32)
    convert_buffer(patterns, format, scales, FLOAT32, Mode(overflow="ieee"))
    return scales


def _encode_scales(scales: Array, format: Format, mode: Mode) -> Array:
    if format is E8M0:
        return (scales.view(np.uint32) >> FLOAT32.mantissa_bits).astype(np.uint8)
    patterns = np.empty(scales.shape, f"u{format.itemsize}")
    convert_buffer(scales, FLOAT32, patterns, format, mode)
    return patterns


def _scales_for(peaks: Array, codes: Format, format: Format) -> Array:
    """The patterns of the scales that take each peak to the largest code."""
    with np.errstate(all="ignore"):
        exact = np.maximum(peaks / np.float32(codes.max), np.float32(FLOAT32.smallest_normal))
    exact[peaks == 0] = 1
    patterns = _encode_scales(exact, format, Mode())
    # A subnormal scale has few bits. Rounding it down would clip the block's largest values.
    if (coarse := exact < format.smallest_normal).any():
        patterns[coarse] = _encode_scales(exact[coarse], format, Mode("up"))
    return patterns


def _peaks(values: Array, source: Format, count: int, group: int) -> Array:
    peaks = np.empty(count // group, np.float32)
    kernel = block_kernel(blocks.find_peak, group, source).compiled()
    kernel.run(address(values), address(peaks), count)
    return peaks


def _for_groups(scales: Array, width: int, columns: int, group: int) -> Array:
    """A scale for each group of a row's values, from one for each block."""
    if width > group:
        scales = scales.repeat(min(width, columns) // group, 1)[:, : columns // group]
    return np.ascontiguousarray(scales)
