"""gfloat as the oracle of rounding, and the values worth asking it about."""

from dataclasses import replace
from functools import cache

import gfloat
import numpy as np
from gfloat import RoundMode, formats

from narrowcast.numeric.formats import FORMATS

FLOATS = [row for row in FORMATS if row.is_float]
INTEGERS = [row for row in FORMATS if not row.is_float]
MODES = {
    "nearest-even": RoundMode.TiesToEven,
    "nearest-away": RoundMode.TiesToAway,
    "toward-zero": RoundMode.TowardZero,
    "up": RoundMode.TowardPositive,
    "down": RoundMode.TowardNegative,
}
FNUZ = {"domain": gfloat.Domain.Finite, "has_nz": False, "num_high_nans": 0}
ORACLE = {
    "float64": formats.format_info_binary64,
    "float32": formats.format_info_binary32,
    "float16": formats.format_info_binary16,
    "bfloat16": formats.format_info_bfloat16,
    "float8_e4m3fn": formats.format_info_ocp_e4m3,
    "float8_e4m3fnuz": replace(formats.format_info_ocp_e4m3, bias=8, **FNUZ),
    "float8_e5m2": formats.format_info_ocp_e5m2,
    "float8_e5m2fnuz": replace(formats.format_info_ocp_e5m2, bias=16, **FNUZ),
}


def wide(values):
    with np.errstate(invalid="ignore"):
        return values.astype(np.float64)


def every_pattern(format):
    return np.arange(1 << format.bits, dtype=f"uint{format.bits}").view(format.dtype)


@cache
def probes(source, target):
    """Every pattern of a small source; else the neighbours of each of the target's boundaries."""
    if source.bits <= 16:
        return every_pattern(source)
    unsigned, random = f"uint{source.bits}", np.random.default_rng(0)
    if target.bits <= 16:
        grid = wide(every_pattern(target))
    else:
        codes = random.integers(0, 0x7F7FFFFE, 3000, np.uint32)
        ends = [0, 1, 2, 0x7FFFFF, 0x800000, 0x7F7FFFFE, 0x7F7FFFFF]
        grid = wide(np.concatenate([codes, codes + 1, ends]).astype(np.uint32).view(np.float32))
    grid = np.unique(np.abs(grid[np.isfinite(grid)]))
    grid = np.append(grid, 2 * grid[-1] - grid[-2])
    with np.errstate(over="ignore"):
        marks = np.concatenate([grid, (grid[1:] + grid[:-1]) / 2, [np.inf]]).astype(source.dtype)
    marks = marks.view(unsigned)
    noise = random.integers(0, 1 << source.bits, 3000, unsigned)
    magnitudes = np.concatenate([marks - 1, marks, marks + 1, noise])
    return np.concatenate([magnitudes, magnitudes ^ (1 << source.bits - 1)]).view(source.dtype)


def rounded(values, target, rounding, *, saturate=False):
    """What the values should become, as float64."""
    exact = wide(values)
    if target.bits == 64:
        return exact
    with np.errstate(all="ignore"):
        result = gfloat.round_ndarray(ORACLE[target.name], exact, MODES[rounding], saturate)
    # gfloat also saturates infinities that the target holds. They do not overflow, so they stay.
    return np.where(np.isinf(exact), exact, result) if target.specials == "ieee" else result


def assert_same(actual, expected):
    """Equal values, NaN for NaN, and zeros of the same sign."""
    actual = wide(actual)
    same = (actual.view(np.uint64) == expected.view(np.uint64)) | (
        np.isnan(actual) & np.isnan(expected)
    )
    assert same.all(), (np.flatnonzero(~same)[:5], actual[~same][:5], expected[~same][:5])
