"""An inspection in words and bars, and as text for the terminal."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter

from narrowcast.inspection import Guess, Inspection, TensorFacts
from narrowcast.numeric.formats import format_of
from narrowcast.report.text import counted, printable, size

ROWS_SHOWN = 25
BLOCKS = "·▁▂▃▄▅▆▇█"
PARTS = 10
BELOW = 2  # bars before the normal range: values that vanish, and subnormals
HEADER = ("Type", "Shape", "Lowest", "Highest", "Exponents", "Overflow", "Vanish", "Error", "Name")
GUESS_HEADER = ("Side", "Taken as", "Shape", "From", "Name")
LEGEND = "Exponents: values that vanish, subnormals [the normal range] values that overflow."


def text(inspection: Inspection, *, everything: bool = False) -> str:
    tensors = inspection.tensors
    whole = everything or len(tensors) <= ROWS_SHOWN
    groups = [[tensor] for tensor in tensors] if whole else _folded(tensors)
    shown = groups if whole else groups[:ROWS_SHOWN]
    types = [
        (t.type, counted(t.tensors, "tensor"), counted(t.elements, "value"), size(t.bytes))
        for t in inspection.types
    ]
    lines = [
        f"{inspection.source}: {counted(len(tensors), 'tensor')}, {size(inspection.size)}",
        *(f"  {line}" for line in _aligned(types, "<>>>")),
        verdict(inspection) + ".",
        *findings(inspection),
    ]
    if guesses := inspection.guesses:
        lines += ["", *_aligned([GUESS_HEADER, *_guess_rows(guesses, everything)], "<<<<<")]
    if shown:
        lines += ["", *_aligned([HEADER, *map(_row, shown)], "<<>><>>><")]
        if rest := [tensor for group in groups[len(shown) :] for tensor in group]:
            unfit = sum(bool(tensor.problem) for tensor in rest)
            lines.append(
                f"and {len(rest):,} more, of which {unfit or 'none'} would not fit; "
                "--all lists them"
            )
        lines += ["", LEGEND]
    return "\n".join(map(printable, lines))


def _folded(tensors: list[TensorFacts]) -> list[list[TensorFacts]]:
    """Models repeat their constants in every layer, which would fill the list."""
    facts = attrgetter("type", "shape", "lowest", "highest", "nonfinite", "error", "exponents")
    return [list(group) for _, group in groupby(tensors, facts)]


def _guess_rows(guesses: list[Guess], everything: bool) -> Iterator[tuple[str, ...]]:
    """A decoder has the same state in every layer, which would fill the list."""
    groups: dict[object, list[Guess]] = defaultdict(list)
    for guess in guesses:
        name = guess.name if everything else re.sub(r"\d+", "0", guess.name)
        groups[name, guess.side, guess.kind, guess.shape, guess.source].append(guess)
    for guess, *others in groups.values():
        name = f"{guess.name} and {len(others):,} like it" if others else guess.name
        yield guess.side, guess.kind, axes(guess), guess.source, name


def axes(guess: Guess) -> str:
    """As --input-shape takes them."""
    return "?" if guess.shape is None else ",".join(map(str, guess.shape)) or "scalar"


def verdict(inspection: Inspection) -> str:
    targets = " and ".join(inspection.targets) or "another type"
    candidates = sum(tensor.target is not None for tensor in inspection.tensors)
    if not candidates:
        return f"No tensor would move to {targets}"
    if problems := inspection.problems:
        return f"{len(problems):,} of {counted(candidates, 'tensor')} would not fit {targets}"
    return f"{candidates:,} of {counted(candidates, 'tensor')} would fit {targets}"


def findings(inspection: Inspection) -> Iterator[str]:
    """A sentence for each thing that is worth knowing beyond the verdict."""
    for field, fate in (
        ("overflowed", "would overflow"),
        ("vanished", "would become zero"),
        ("nonfinite", "already infinite or NaN"),
    ):
        if counts := [n for tensor in inspection.tensors if (n := getattr(tensor, field))]:
            yield f"{counted(sum(counts), 'value')} in {counted(len(counts), 'tensor')} {fate}."
    if inspection.bytes_after != inspection.bytes_before:
        before, after = size(inspection.bytes_before), size(inspection.bytes_after)
        yield f"Converting those that fit would take the tensors from {before} to {after}."


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return str(value) if isinstance(value, int) and abs(value) < 10**10 else f"{value:.4g}"


def shape(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes)) or "scalar"


def remark(tensor: TensorFacts) -> str:
    nonfinite = tensor.nonfinite and f"{tensor.nonfinite:,} infinite or NaN"
    return ", ".join(part for part in (tensor.problem, nonfinite) if part)


def _row(alike: list[TensorFacts]) -> tuple[str, ...]:
    tensor = alike[0]
    name = f"{tensor.name} and {len(alike) - 1:,} like it" if alike[1:] else tensor.name
    costs = (f"{tensor.overflowed:,}", f"{tensor.vanished:,}", f"{tensor.error:.2g}")
    return (
        tensor.type,
        shape(tensor.shape),
        number(tensor.lowest),
        number(tensor.highest),
        _sparkline(tensor) if tensor.exponents else "",
        *(costs if tensor.target else "---"),
        f"{name}  ({note})" if (note := remark(tensor)) else name,
    )


def bars(tensor: TensorFacts, parts: int, levels: int) -> list[int]:
    """Heights for what vanishes, subnormals, `parts` of the normal range, and what overflows.

    The tallest is `levels`, and a bar with any value at all is at least 1. Without a target, the
    range is that of the tensor's own type.
    """
    format = format_of(tensor.target or tensor.type)
    lowest = 1 - format.bias if format.is_float else 0
    span = math.frexp(format.max)[1] - lowest
    counts = [0] * (BELOW + parts + 1)
    for exponent, count in tensor.exponents.items():
        part = min((exponent - lowest) * parts // span, parts - 1)
        counts[BELOW + max(part, -1)] += count
    counts[0], counts[-1] = tensor.vanished, tensor.overflowed
    counts[1] -= tensor.vanished
    counts[-2] = max(counts[-2] - tensor.overflowed, 0)
    tallest = max(counts)
    return [-(-count * levels // tallest) for count in counts]


def _sparkline(tensor: TensorFacts) -> str:
    blocks = "".join(BLOCKS[height] for height in bars(tensor, PARTS, len(BLOCKS) - 1))
    return f"{blocks[:BELOW]}[{blocks[BELOW:-1]}]{blocks[-1]}"


def _aligned(rows: Sequence[Sequence[str]], sides: str) -> Iterator[str]:
    """A last column on the left is not padded, so that one long name costs no other row."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    if sides.endswith("<"):
        widths[-1] = 1
    for row in rows:
        cells = zip(row, sides, widths, strict=True)
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells)
