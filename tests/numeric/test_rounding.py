"""Kernels against gfloat and exact arithmetic, as built for this processor and for older ones."""

import math
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
from support.rounding import FLOATS, INTEGERS, MODES, assert_same, probes, rounded, wide

from narrowcast import RangeError, cast, to_bits
from narrowcast.numeric.codegen import cpu, loop, steps
from narrowcast.numeric.codegen.interpreter import Interpreted
from narrowcast.numeric.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT64, format_of
from narrowcast.numeric.modes import Mode

pytestmark = pytest.mark.usefixtures("backend")

HOST = cpu.host()
OLDER = {
    "baseline": cpu.Cpu(HOST.triple),
    "avx2": cpu.Cpu(HOST.triple, ("avx2", "f16c", "fma")),
}
E4M3 = format_of("e4m3fn")


def cast_on(processor, values, target, mode):
    """Without a processor, by the interpreter."""
    step = partial(steps.convert, format_of(values.dtype), target, mode)
    kernel = Interpreted(step)
    if processor:
        kernel = loop.Compiled(step, processor.register_bits // 16, processor)
    out = np.empty(values.shape, target.dtype)
    kernel.convert(values.ctypes.data, out.ctypes.data, values.size, 0)
    return out


@pytest.mark.parametrize("target", FLOATS, ids=str)
@pytest.mark.parametrize("source", FLOATS, ids=str)
def test_floats_agree_with_gfloat_on_every_processor(source, target, backend):
    values = probes(source, target)
    older = [p for p in OLDER.values() if p != HOST and {*p.features} <= {*HOST.features}]
    widening = target.bits >= max(source.bits, 32) or source is target
    for rounding in ["nearest-even"] if widening else MODES:
        expected = rounded(values, target, rounding)
        result = cast(values, target, rounding=rounding, overflow="ieee")
        assert_same(result, expected)
        # All 8-bit sources share the code that rounds, so one of them tries every mode.
        if source.bits > 8 or source is E4M3 or rounding == "nearest-even":
            for processor in [None, *older] if backend == "compiled" else []:
                other = cast_on(processor, values, target, Mode(rounding, "ieee"))
                assert other.tobytes() == result.tobytes()


@pytest.mark.parametrize("target", FLOATS[1:], ids=str)
@pytest.mark.parametrize("rounding", ["nearest-even", "up"])
def test_saturation_agrees_with_gfloat(target, rounding):
    values = np.random.default_rng(0).permutation(probes(FLOAT64, target))
    result = cast(values, target, rounding=rounding, overflow="saturate")
    assert_same(result, rounded(values, target, rounding, saturate=True))


def round_exactly(integer, target, rounding):
    step = 1 << max(abs(integer).bit_length() - 1 - target.mantissa_bits, 0)
    ratio = Fraction(integer, step)
    away = math.floor(abs(ratio) + Fraction(1, 2)) * (1 if integer > 0 else -1)
    choices = (round(ratio), away, math.trunc(ratio), math.ceil(ratio), math.floor(ratio))
    return dict(zip(MODES, choices, strict=True))[rounding] * step


def integers_near_ties(source, target):
    numbers = {
        sign * ((1 << top) + halves * (1 << max(top - target.mantissa_bits - 1, 0)) + nudge)
        for top in range(source.bits + 1)
        for halves in range(4)
        for nudge in (-1, 0, 1)
        for sign in (1, -1)
    }
    return sorted(n for n in numbers if source.min <= n <= source.max)


@pytest.mark.parametrize("source", INTEGERS, ids=str)
def test_integers_round_once(source):
    for target in FLOATS if source is INT64 else (FLOAT64, FLOAT32, BFLOAT16, E4M3):
        numbers = integers_near_ties(source, target)
        for rounding in MODES if source.bits == 64 else ("nearest-even", "down"):
            values = np.array(numbers, source.dtype)
            result = cast(values, target, rounding=rounding, overflow="saturate")
            exact = (round_exactly(n, target, rounding) for n in numbers)
            assert wide(result).tolist() == [max(min(n, target.max), target.min) for n in exact]


@pytest.mark.parametrize("source", INTEGERS, ids=str)
def test_integers_are_range_checked(source):
    ends = {end + nudge for row in INTEGERS for end in (row.min, row.max) for nudge in (-1, 0, 1)}
    numbers = sorted(n for n in ends if source.min <= n <= source.max) * 3
    values = np.array(numbers, source.dtype)
    for target in INTEGERS:
        clamped = [max(min(n, target.max), target.min) for n in numbers]
        assert cast(values, target, overflow="saturate").tolist() == clamped
        assert (cast(values, target, overflow="ieee") == values.astype(target.dtype)).all()
        if outside := sum(a != b for a, b in zip(numbers, clamped, strict=True)):
            with pytest.raises(RangeError, match=f"^{outside} of"):
                cast(values, target)


def test_flushing_toward_zero_is_what_a_shifting_converter_does():
    values = probes(FLOAT32, FLOAT16)
    values = values[np.abs(wide(values)) < 65536]
    bits = values.view(np.uint32).astype(np.int64)
    exponent = (bits >> 23 & 0xFF) - 112
    shifted = bits >> 31 << 15 | np.where(exponent > 0, exponent << 10 | bits >> 13 & 0x3FF, 0)
    ours = to_bits(values, "float16", rounding="toward-zero", flush_subnormals=True)
    assert (ours == shifted).all()


@pytest.mark.parametrize(
    ("source", "target"), [(FLOAT64, FLOAT32), (BFLOAT16, FLOAT32), (FLOAT16, FLOAT16)], ids=str
)
def test_flushing_follows_rounding(source, target):
    values = probes(source, target)
    expected = rounded(values, target, "nearest-even")
    expected = np.where(abs(expected) < target.smallest_normal, np.copysign(0, expected), expected)
    assert_same(cast(values, target, overflow="ieee", flush_subnormals=True), expected)


@pytest.mark.parametrize(
    ("target", "patterns"),
    [
        ("float16", [0, 0x8000, 0x7C00, 0xFC00, 0x7E00, 0xFE00]),
        ("bfloat16", [0, 0x8000, 0x7F80, 0xFF80, 0x7FC0, 0xFFC0]),
        ("e5m2", [0, 0x80, 0x7C, 0xFC, 0x7E, 0xFE]),
        ("e4m3fn", [0, 0x80, 0x7F, 0xFF, 0x7F, 0xFF]),
        ("e4m3fnuz", [0, 0, 0x80, 0x80, 0x80, 0x80]),
        ("e5m2fnuz", [0, 0, 0x80, 0x80, 0x80, 0x80]),
    ],
)
def test_special_values(target, patterns):
    specials = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan])
    assert to_bits(specials, target, overflow="ieee").tolist() == patterns
    if format_of(target).specials == "ieee":
        assert to_bits(specials, target).tolist() == patterns
    else:
        with pytest.raises(RangeError, match="2 of 6"):
            cast(specials, target)


@pytest.mark.parametrize(
    ("value", "source", "target", "low", "high"),
    [
        (1 + 2**-12, "float32", "float16", 1, 1 + 2**-10),
        (-1 - 2**-9, "float32", "bfloat16", -1, -1 - 2**-7),
        (2**-26, "float64", "float16", 0, 2**-24),
        (2**-14, "float32", "e4m3fn", 0, 2**-9),
        (1e-30, "float32", "float16", 0, 2**-24),
        (2049, "int64", "float16", 2048, 2050),
    ],
)
def test_stochastic_rounding_is_unbiased(value, source, target, low, high):
    count, chance = 200_000, (value - low) / (high - low)
    result = wide(cast(np.full(count, value, source), target, rounding="stochastic"))
    assert set(np.unique(result)) <= {low, high}
    assert abs((result == high).mean() - chance) < 5 * math.sqrt(chance / count)


@pytest.mark.parametrize(
    "processor",
    [
        cpu.Cpu("aarch64-unknown-linux-gnu"),
        cpu.Cpu("arm64-apple-darwin", ("neon", "fullfp16", "bf16")),
        cpu.Cpu("x86_64-pc-windows-msvc"),
    ],
    ids=lambda processor: processor.triple,
)
def test_other_platforms_need_no_library(processor):
    pairs = [(FLOAT64, FLOAT16), (FLOAT32, FLOAT16), (FLOAT16, E4M3), (INT64, BFLOAT16)]
    modes = [Mode(), Mode("stochastic", "saturate")]
    kinds = [partial(steps.convert, *pair, mode) for pair in pairs for mode in modes]
    kinds += [partial(steps.measure, *pair) for pair in pairs]
    for step in [*kinds, partial(steps.count_exponents, FLOAT16)]:
        module, _ = loop.build(step, 8, processor)
        assembly = processor.machine().emit_assembly(processor.optimize(module))
        instructions = {line.split()[0] for line in assembly.splitlines() if line.strip()}
        assert instructions & {"ret", "retq"}
        assert not instructions & {"bl", "blr", "br", "callq"}
