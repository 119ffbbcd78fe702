"""Activations that the shaders compute as a difference from 1, which costs small results digits."""

from narrowcast.formats.onnx.runner.accumulation.replacement import Replacement

# The error of that difference, in roundings. Erf's is that of a polynomial of five terms.
ROUNDINGS = {"Erf": 8, "Tanh": 1.5, "Elu": 1.5, "Softplus": 2, "Sinh": 3.5}
# These are x * (1 + s) / 2. Each has its s, which runs from -1 to 1, and its roundings near -1.
GATES = {
    "Gelu": ("Erf", 1),
    "BiasGelu": ("Erf", 1),
    "FastGelu": ("Tanh", 2),
    "QuickGelu": ("Tanh", 4),
}


def activation(new: Replacement) -> str:
    result = new.again(*new.node.input)
    return new("Add", result, _error_near_zero(new, result, new.node.op_type))


def gated(new: Replacement) -> str:
    approximate = new.attributes.get("approximate") == b"tanh"
    op, roundings = GATES["FastGelu" if approximate else new.node.op_type]
    x = new("Add", *new.node.input) if new.input(1) else new.input(0)
    gate = new(op, new("Mul", x, 0.75))  # near enough to the operator's own to size its error
    near_ends = new("Mul", new.rounding_error(gate), roundings)
    error = new("Mul", new("Add", near_ends, _error_near_zero(new, gate, op)), x)
    return new("Add", new.again(*new.node.input), new("Mul", error, 0.5))


def _error_near_zero(new: Replacement, y: str, op: str) -> str:
    from_one = new("Sub", 1.0, new.clip(new("Abs", y), 0, 1))
    return new("Mul", new.rounding_error(from_one), ROUNDINGS[op])
