"""A tensor's exponents as a few bars, against the range of the type that it would move to."""

import math

from narrowcast.inspection import TensorFacts
from narrowcast.numeric.formats import format_of

BELOW = 2  # bars before the normal range: values that vanish, and subnormals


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
