"""Reductions, pools and Softmax. Lanes each add every n-th term, and a tree joins their sums."""

import math

from narrowcast.formats.onnx.emitter.builder import Operand
from narrowcast.formats.onnx.runner.accumulation.replacement import Replacement
from narrowcast.numeric.formats import FLOAT16

LANES = 64  # the size of a workgroup
SMALL_WINDOW, MANY_WINDOWS = 127, 4096  # a pool with either gives each window one lane
# What is done to each term before it is added, and to the sum. "Div" divides by the count.
STEPS = {
    "ReduceSum": (None, None),
    "ReduceMean": (None, "Div"),
    "GlobalAveragePool": (None, "Div"),
    "ReduceL1": ("Abs", None),
    "ReduceSumSquare": ("Mul", None),
    "ReduceL2": ("Mul", "Sqrt"),
    "ReduceLogSum": (None, "Log"),
    "ReduceLogSumExp": ("Exp", "Log"),
}


def reduction(new: Replacement) -> str | None:
    op, x, axes = new.node.op_type, new.node.input[0], new.node.input[1:]
    if new.attributes.get("noop_with_empty_axes") and (not any(axes) or new.shape(1) == (0,)):
        return None
    before, after = STEPS[op]
    if before:
        x = new.rounded(new(before, x, x) if before == "Mul" else new(before, x))

    def reduced(terms: str, keepdims: int = 1) -> str:
        """The sum or the mean, whichever takes its axes as the node does."""
        if op == "GlobalAveragePool":
            return new(op, terms)
        settings = new.attributes | {"keepdims": keepdims}
        return new("ReduceSum" if op == "ReduceSum" else "ReduceMean", terms, *axes, **settings)

    def total(terms: str, keepdims: int = 1) -> str:
        result = reduced(terms, keepdims)
        return result if op == "ReduceSum" else new("Mul", result, count)

    keepdims = new.attributes.get("keepdims", 1)
    count = new.ratio_of_sizes(x, mean := reduced(x))
    # In the worst order, all terms of one sign come first.
    peak = new("Add", total(new("Abs", x), keepdims), new("Abs", total(x, keepdims)))
    lanes = _pool_lanes(new, count, mean) if op == "GlobalAveragePool" else LANES
    result = total(new.as_added_to(x, _as_sum(new, new("Div", total(x), lanes))), keepdims)
    # The sum of the squares of all partial sums, as far as they are a random walk: along each
    # lane, and through the tree's six levels.
    steps = new("Add", new("Div", count, new.times(lanes, 2)), 6)
    walk = new("Sqrt", new("Mul", total(new("Mul", x, x), keepdims), steps))
    error = new.rounding_error(new.clip(walk, 0, FLOAT16.max))
    # Counts and other exact sums stay exact.
    exact = new.clip(total(x, keepdims), -FLOAT16.max, FLOAT16.max)
    inexact = new.clip(new("Mul", new("Abs", new.rounding_error(exact)), 1e30), 0, 1)
    result = new("Add", result, new("Mul", error, inexact))
    result = new.unless_overflow(new.rounded(result), new("Mul", peak, 0.5))
    if after == "Div":
        return new("Div", result, new.rounded(count))
    return new(after, result) if after else result


def rounded_total(new: Replacement) -> str:
    mean = new.again(*new.node.input)
    count = new.ratio_of_sizes(new.input(0), mean)
    return new("Div", new.rounded(new("Mul", mean, count)), new.rounded(count))


def average_pool(new: Replacement) -> str:
    x, count = new.node.input[0], math.prod(new.attributes["kernel_shape"])
    peak = new("Mul", new.again(new("Abs", x)), count)
    # A term's neighbours are taken to be as large as itself.
    in_lane = new("Div", count, _pool_lanes(new, count, peak))
    x = new.as_added_to(x, x, new.clip(in_lane, count**0.5))
    return new.unless_overflow(new.again(x), new("Max", peak, float(count)))


def _pool_lanes(new: Replacement, count: Operand, result: str) -> str:
    few = new("Less", new.real(new("Size", result)), MANY_WINDOWS + 1)
    parallel = new("And", few, new("Greater", count, SMALL_WINDOW))
    return new.clip(new("Mul", new.real(parallel), LANES), 1)


def _as_sum(new: Replacement, x: str) -> str:
    """A finite float16 value, so that ties round to even as they do in the real sum."""
    return new.rounded(new.clip(x, -FLOAT16.max, FLOAT16.max))


def cumulative_sum(new: Replacement) -> str:
    x, axis = new.node.input
    reverse = new.attributes.get("reverse", 0)
    sums = new("CumSum", x, axis, reverse=reverse)
    x = new.as_added_to(x, _as_sum(new, new("Sub", sums, x)))
    # Once a sum has overflowed, it stays infinite.
    return new.again(new.unless_overflow(x, new("Abs", sums)), axis)


def softmax(new: Replacement) -> str:
    axis = new.attributes.get("axis", -1 if new.opset >= 13 else 1)
    one_axis = new.opset >= 13 or axis in (-1, len(new.shape(0) or ()) - 1)
    result = new.again(*new.node.input)
    rows = result if one_axis else new("Flatten", result, axis=axis)
    largest = new.reduce("ReduceMax", rows, [axis if one_axis else 1])
    total = new("Reciprocal", largest)  # of the exponentials, of which the largest is 1
    # The roundings of each difference, exponential and quotient are charged to the sum.
    # Where a lane adds many terms that are alike, their errors have one sign and add up.
    steps = new("Add", new("Div", new.ratio_of_sizes(rows, largest), 8 * LANES), 12)
    error = new("Add", new("Sqrt", steps), new("Div", total, 16 * LANES))
    summed = new.with_error(total, error)
    rows = new("Mul", rows, new("Div", total, summed))
    return rows if one_axis else new("Reshape", rows, new("Shape", result))
