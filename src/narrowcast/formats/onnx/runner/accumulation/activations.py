"""Activations whose formulas kernels work out step by step in float16.

A difference from 1 costs small results their digits, and a rounded exponent costs large ones.
"""

import math

from narrowcast.formats.onnx.runner.accumulation.replacement import Replacement

EXPONENTIALS = ("Exp", "Sinh", "Cosh")
# The error of a difference from 1, in roundings. Erf's is that of a polynomial of five terms.
ROUNDINGS = {"Erf": 8, "Tanh": 1.5, "Elu": 1.5, "Selu": 2.5, "Softplus": 2, "Sinh": 3.5}
# These are x * (1 + s) / 2. Each has its s, which runs from -1 to 1, and its roundings near -1.
GATES = {
    "Gelu": ("Erf", 1),
    "BiasGelu": ("Erf", 1),
    "FastGelu": ("Tanh", 2),
    "QuickGelu": ("Tanh", 4),
}


def formula(new: Replacement) -> str:
    op, result = new.node.op_type, new.again(*new.node.input)
    if op in EXPONENTIALS:  # e**x is taken as 2**(x / ln 2)
        shift = new.rounding_error(new("Div", new.clip(new.input(0), -20, 20), math.log(2)))
        result = new("Mul", result, new("Add", new("Mul", shift, 1.5), 1.0))
    if op not in GATES:
        return new("Add", result, _error_near_zero(new, result, op)) if op in ROUNDINGS else result
    op, roundings = GATES["FastGelu" if new.attributes.get("approximate") == b"tanh" else op]
    x = new("Add", *new.node.input) if new.input(1) else new.input(0)
    gate = new(op, new("Mul", x, 0.75))  # near enough to the operator's own to size its error
    near_ends = new("Mul", new.rounding_error(gate), roundings)
    error = new("Mul", new("Add", near_ends, _error_near_zero(new, gate, op)), x)
    return new("Add", result, new("Mul", error, 0.5))


def _error_near_zero(new: Replacement, y: str, op: str) -> str:
    from_one = new("Sub", 1.0, new.clip(new("Abs", y), 0, 1))
    return new("Mul", new.rounding_error(from_one), ROUNDINGS[op])
