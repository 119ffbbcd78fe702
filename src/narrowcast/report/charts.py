"""The geometry of a page's charts. Templates draw them as SVG."""

import math
from collections.abc import Iterable, Sequence

from msgspec import Struct

from narrowcast.numeric.formats import BY_NAME
from narrowcast.results import TracePoint

WIDTH, HEIGHT = 1000, 220  # of the plotting area
COLUMNS = 250  # a longer model shows the highest point of each type in each column
MOST_TICKS = 7
DECADES_BELOW, DECADES_ABOVE = 8, 3  # how far the axis may reach; outliers sit on its ends
JUMPS_SHOWN = 5
JUMP = 1.25  # the least factor by which the error must pass all earlier ones


class Dot(Struct, frozen=True):
    x: float
    y: float
    point: TracePoint
    value: float


class Chart(Struct, frozen=True):
    """Values along the model, on a logarithmic axis."""

    dots: list[Dot]
    ticks: list[tuple[float, int]]  # height and power of ten
    limits: list[tuple[float, str]]  # height and label
    count: int
    width: int = WIDTH
    height: int = HEIGHT


def is_narrow(type_name: str) -> bool:
    return type_name in BY_NAME and BY_NAME[type_name].bits <= 16


def range_chart(trace: Sequence[TracePoint], types: Iterable[str]) -> Chart | None:
    """Peaks against the limits of the narrow float types among `types` and in the trace."""
    names = sorted(filter(is_narrow, {*types, *(point.type for point in trace)}))
    limits = {}
    for format in (BY_NAME[name] for name in names if BY_NAME[name].is_float):
        limits[f"largest {format}"] = format.max
        limits[f"smallest normal {format}"] = format.smallest_normal
    # bfloat16's limits are so far away that showing them would flatten everything else.
    near = {label: limit for label, limit in limits.items() if 1e-10 < limit < 1e10}
    return _chart(trace, [point.peak for point in trace], near)


def error_chart(trace: Sequence[TracePoint], tolerance: float | None) -> Chart | None:
    limits = {"tolerance for outputs": tolerance} if tolerance else {}
    return _chart(trace, [point.error or 0 for point in trace], limits)


def jumps(trace: Sequence[TracePoint]) -> list[tuple[TracePoint, float]]:
    """Where the error most outgrows all before it, in order, each with the highest until then."""
    found, highest = [], 0.0
    for index, point in enumerate(trace):
        if point.error and point.error > highest:
            if point.error > JUMP * highest:
                found.append((point.error - highest, index, highest))
            highest = point.error
    largest = sorted(sorted(found)[-JUMPS_SHOWN:], key=lambda jump: jump[1])
    return [(trace[index], before) for _, index, before in largest]


def _chart(
    trace: Sequence[TracePoint], values: Sequence[float], limits: dict[str, float]
) -> Chart | None:
    highest: dict[tuple[int, str], int] = {}
    for index, value in enumerate(values):
        column = (index * COLUMNS // len(values), trace[index].type)
        if value > 0 and value >= values[highest.get(column, index)]:
            highest[column] = index
    if not highest:
        return None
    low, high = _decades([values[index] for index in highest.values()], list(limits.values()))

    def height(value: float) -> float:
        share = (math.log10(value) - low) / (high - low)
        return round(HEIGHT * (1 - min(max(share, 0), 1)), 1)

    step = math.ceil((high - low) / MOST_TICKS)
    return Chart(
        [
            Dot(round(WIDTH * (i + 0.5) / len(trace), 1), height(values[i]), trace[i], values[i])
            for i in highest.values()
        ],
        [(height(10.0**power), power) for power in range(low, high + 1) if power % step == 0],
        [(height(limit), label) for label, limit in limits.items()],
        len(trace),
    )


def _decades(values: list[float], limits: list[float]) -> tuple[int, int]:
    """The powers of ten at the ends of the axis. A mask of 1e38 must not flatten the rest."""
    powers = sorted(math.log10(value) for value in values if value < math.inf) or [0]
    marks = [math.log10(limit) for limit in limits]
    ceiling = max([powers[len(powers) * 3 // 4], *marks]) + DECADES_ABOVE
    floor = min([powers[len(powers) // 2] - DECADES_BELOW, *marks])
    low, high = max(min(powers + marks), floor), min(max(powers + marks), ceiling)
    return max(math.floor(low), -300), min(math.floor(high) + 1, 300)
