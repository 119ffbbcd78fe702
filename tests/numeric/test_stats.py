import math

import numpy as np
import pytest
from support.rounding import FLOATS, probes, rounded, wide

from narrowcast import cast
from narrowcast.numeric.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, format_of
from narrowcast.numeric.kernels import convert_buffer
from narrowcast.numeric.modes import Mode
from narrowcast.numeric.stats import RoundingStats, measure_buffer, measure_segments

pytestmark = pytest.mark.usefixtures("backend")


def stats_of(values, target):
    return measure_buffer(values.tobytes(), format_of(values.dtype), format_of(target))


@pytest.mark.parametrize("target", FLOATS[1:], ids=str)
@pytest.mark.parametrize("source", FLOATS[:5], ids=str)
def test_floats_agree_with_gfloat(source, target):
    values = probes(source, target)[:-3]
    exact, result = wide(values), rounded(values, target, "nearest-even")
    finite, fits = np.isfinite(exact), np.isfinite(result)
    lost = ~fits & (finite if target.specials == "ieee" else ~np.isnan(exact))
    fit = stats_of(values, target)
    assert (fit.count, fit.nonfinite, fit.overflowed) == (exact.size, (~finite).sum(), lost.sum())
    assert fit.vanished == ((exact != 0) & (result == 0)).sum()
    assert (fit.lowest, fit.highest) == (exact[finite].min(), exact[finite].max())
    assert fit.smallest == abs(exact[finite & (exact != 0)]).min()
    error = np.linalg.norm(exact[fits] - result[fits]) / np.linalg.norm(exact[fits])
    assert fit.relative_error == pytest.approx(error, rel=1e-7)
    out = bytearray(values.size * target.itemsize)
    assert convert_buffer(values, source, out, target, Mode()) == fit.overflowed


@pytest.mark.parametrize(
    ("scale", "source", "target", "error"),
    [
        (1e-30, FLOAT32, BFLOAT16, 0.0017),
        (1e30, FLOAT32, BFLOAT16, 0.0017),
        (1e-30, FLOAT32, FLOAT16, 1),
        (1e-300, FLOAT64, FLOAT32, 1),
        (1e300, FLOAT64, FLOAT64, 0),
    ],
)
def test_error_at_extreme_scales(scale, source, target, error):
    values = (np.random.default_rng(0).standard_normal(5000) * scale).astype(source.dtype)
    assert stats_of(values, target).relative_error == pytest.approx(error, rel=0.1)


def test_integers_are_exact():
    fit = stats_of(np.array([-(2**63), 0, 3, 2**62 + 1] * 11), "int32")
    assert (fit.lowest, fit.highest, fit.peak) == (-(2**63), 2**62 + 1, 2**63)
    assert (fit.smallest, fit.overflowed, fit.relative_error) == (3, 22, 0)
    assert stats_of(np.array([2**64 - 1], np.uint64), "float64").relative_error > 0
    assert stats_of(np.array([2**62 + 1]), "float32").relative_error > 0
    assert stats_of(np.array([-(2**62), 0, 255]), "bfloat16").relative_error == 0
    assert stats_of(np.array([-70000, 65519, 65520], np.int32), "float16").overflowed == 2
    assert stats_of(np.zeros(5, np.int8), "float16").smallest == math.inf


def test_parts_add_up_to_the_whole():
    values = np.array([np.nan, np.inf, 3, 1e9, 2.5], np.float32)
    parts = [values[:0], values[:2], values[2:3], values[3:]]
    assert sum((stats_of(part, "float16") for part in parts), RoundingStats()) == stats_of(
        values, "float16"
    )
    assert stats_of(values[:0], "float16") == RoundingStats()
    segments = measure_segments(values, [len(part) for part in parts], FLOAT32, FLOAT16)
    assert segments == [stats_of(part, "float16") for part in parts]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_runs_measure_as_each_does_alone(dtype):
    random = np.random.default_rng(1)
    counts = [0, *random.choice([0, 1, 7, 16, 100], 60).tolist(), 0]
    values = (random.standard_normal(sum(counts)) * 4e4).astype(dtype)
    found = measure_segments(values, counts, format_of(dtype), FLOAT16)
    for stats, part in zip(found, np.split(values, np.cumsum(counts)[:-1]), strict=True):
        assert stats == stats_of(part, "float16")
        assert (stats.count, stats.peak) == (part.size, np.abs(part).max(initial=0))


def test_unaligned_buffers_in_pieces_round_as_the_whole_does():
    values = np.random.default_rng(0).standard_normal(1000, np.float32)
    data, out = memoryview(b"x" + values.tobytes())[1:], memoryview(bytearray(2000))
    mode = Mode("stochastic", seed=5)
    convert_buffer(data[:148], FLOAT32, out, FLOAT16, mode)
    convert_buffer(data[148:], FLOAT32, out[74:], FLOAT16, mode, start=37)
    assert bytes(out) == cast(values, "float16", rounding="stochastic", seed=5).tobytes()
