"""What the kernels of scaled encodings do with one vector, whose values share a scale."""

from typing import TYPE_CHECKING

import numpy as np

from narrowcast.numeric.codegen.floats import decode, magnitude_of, sign_bit
from narrowcast.numeric.codegen.lanes import Lanes, unsigned
from narrowcast.numeric.codegen.rounding import round_by_adding
from narrowcast.numeric.encodings import Encoding
from narrowcast.numeric.formats import FLOAT32, Format

if TYPE_CHECKING:
    from narrowcast.numeric.codegen.loop import VectorLoop

SUM_LANES = 4  # float64 lanes that a vector's squares are folded into


def find_peak(source: Format, loop: VectorLoop) -> None:
    """Store the largest magnitude as a float32. A NaN counts as larger than any."""
    loop.store(magnitude_of(_load(source, loop)).fold(Lanes.maximum))


def choose_scale(source: Format, encoding: Encoding, loop: VectorLoop) -> None:
    """Store, as a float32, the candidate scale that gives the block the least error.

    The extra operand is the global scale.
    """
    size = magnitude_of(_load(source, loop) * loop.scale(shared=True).tile(loop.width))
    peak = size.fold(Lanes.maximum).view(np.float32)
    scales, count = _candidates(peak, encoding), len(encoding.candidates)
    if count == 1:
        loop.store(scales)
        return
    # One lane for each pair of a value and a candidate.
    inverses = scales.like(1) / scales
    scaled = size.view(np.float32).repeat(count) * inverses.tile(loop.width)
    _, rounded = round_by_adding(scaled.minimum(encoding.format.max), encoding.format)
    errors, units = _squared(scaled - rounded), _squared(scales * inverses.shuffled([0] * count))
    if encoding.power == 4:
        errors, units = _squared(errors), _squared(units)
    errors = errors.fold(Lanes.add, count) * units  # now all in the first candidate's unit
    # Pack each error above its scale in 64 bits: the minimum then carries the best scale with it.
    ranked = (_widened(errors) << 32) | _widened(scales)
    loop.store(ranked.view(np.int64).fold(Lanes.minimum).astype(np.uint32))


def _candidates(peak: Lanes, encoding: Encoding) -> Lanes:
    format, steps = encoding.scale, encoding.candidates
    assert format
    step = 1 << (FLOAT32.mantissa_bits - format.mantissa_bits)
    exact = (peak / encoding.format.max).minimum(format.max).maximum(format.smallest_subnormal)
    least = (exact.view(np.int32) + (step - 1)) & -step
    patterns = least.tile(len(steps)) + least.constants([step * offset for offset in steps])
    # As integers, so that a step past either end of float32 is clamped too.
    low, high = (
        np.array([format.smallest_subnormal, format.max], np.float32).view(np.int32).tolist()
    )
    scales = patterns.maximum(low).minimum(high).view(np.float32)
    return round_by_adding(scales, format)[1] if format.mantissa_bits else scales  # subnormals


def quantize(source: Format, format: Format, loop: VectorLoop) -> None:
    """Store the nearest codes, saturated, and total the squares of the values and the errors."""
    scale = loop.scale()
    scaled = _load(source, loop) / scale.tile(loop.width)
    size = magnitude_of(scaled).view(np.float32)
    code, rounded = round_by_adding(size.minimum(format.max), format)
    code = code | ((scaled.view(np.uint32) >> (32 - format.bits)) & sign_bit(format))
    if format.bits == 4:  # the first value of a pair goes into the low half of a byte
        first, second = (code.shuffled(range(start, loop.width, 2)) for start in (0, 1))
        code = first | (second << 4)
    loop.store(code.astype(np.uint8))
    for name, lanes in (("squared_norm", size), ("squared_error", size - rounded)):
        sums = _squared(lanes).fold(Lanes.add, SUM_LANES).astype(np.float64)
        loop.sum(name, sums * _squared(scale.astype(np.float64)).tile(sums.width))


def dequantize(format: Format, loop: VectorLoop) -> None:
    """Store the products of the codes and their scale, as float32."""
    code = loop.load(np.uint8, packed=8 // format.bits)
    if format.bits == 4:
        code = code.repeat(2).astype(np.uint32)
        code = (code >> code.constants([0, 4] * (loop.width // 2))) & 0xF
    loop.store(decode(code, format, loop) * loop.scale().tile(loop.width))


def _load(source: Format, loop: VectorLoop) -> Lanes:
    return decode(loop.load(unsigned(source.bits)), source, loop).astype(np.float32)


def _squared(lanes: Lanes) -> Lanes:
    return lanes * lanes


def _widened(lanes: Lanes) -> Lanes:
    return lanes.view(np.uint32).astype(np.uint64)
