"""Normalizations that hold a statistic in float16, where it can overflow or lose its epsilon."""

import numpy as np

from narrowcast.formats.onnx.runner.accumulation.replacement import Replacement
from narrowcast.numeric.formats import FLOAT16


def rounded_variance(new: Replacement) -> str | None:
    if new.node.op_type == "InstanceNormalization":
        variance = _variance(new)
        return _rescaled(new, variance, new.rounded(variance))
    if len(new.node.output) > 1:  # it is being trained, and ignores its stored variance
        return None
    *others, variance = new.node.input
    held = _with_epsilon(new, variance)
    return new("BatchNormalization", *others, held, **new.attributes | {"epsilon": 0.0})


def rounded_mean_square(new: Replacement) -> str | None:
    if new.node.op_type == "LayerNormalization" and (shape := new.shape(0)) and len(shape) != 3:
        return None  # the optimizer makes a Skip norm only of a batch of sequences
    mean_square, squared_mean = _moments(new)
    held = new.rounded(new("Sub", new.rounded(mean_square), new.rounded(squared_mean)))
    return _rescaled(new, _variance(new), held)


def rounded_inverse(new: Replacement) -> str | None:
    """It overflows for a row without variance, if epsilon is tiny."""
    if _epsilon(new) >= FLOAT16.max**-2:
        return None
    variance = new("Add", _variance(new), _epsilon(new))
    return new.unless_overflow(new.again(*new.node.input), new("Reciprocal", new("Sqrt", variance)))


def _variance(new: Replacement) -> str:
    return new.clip(new("Sub", *_moments(new)), 0)


def _moments(new: Replacement) -> tuple[str, str]:
    """The mean square of each row or channel, and the square of the mean that is taken off it."""
    op, x = new.node.op_type, new.input(0)
    if op.startswith("Skip"):
        x = new("Add", x, new.input(1))

    def mean(y: str) -> str:
        over_space = op == "InstanceNormalization"
        return new("GlobalAveragePool", y) if over_space else new.reduce("ReduceMean", y, [-1])

    level = 0.0 if "Simplified" in op or op == "RMSNormalization" else mean(x)
    return mean(new("Mul", x, x)), new("Mul", level, level)


def _rescaled(new: Replacement, variance: str, held: str) -> str:
    """The result, off by as much as the deviation is if the kernel holds that for the variance."""
    ratio = new("Div", new("Add", variance, _epsilon(new)), _with_epsilon(new, held))
    return new("Mul", new.again(*new.node.input), new("Sqrt", ratio))


def _with_epsilon(new: Replacement, variance: str) -> str:
    return new.rounded(new("Add", variance, float(np.float16(_epsilon(new)))))


def _epsilon(new: Replacement) -> float:
    default = 1e-12 if new.node.op_type.startswith("Skip") else 1e-5
    return float(new.attributes.get("epsilon", default))
