"""Matrix products, convolutions and attention. Each output has one accumulator for all its terms.

A sum is sampled halfway and at its end. By Simpson's rule, the squares of all n partial sums add
up to n/6 * (4 * halfway**2 + end**2).
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from narrowcast.formats.onnx.emitter.builder import Operand, integers
from narrowcast.formats.onnx.runner.accumulation.replacement import END, Replacement

SHORT = 32  # a sum of up to this many terms does not stagnate
LONG = 512  # nor does one of up to this many lose a share of its small terms
LOSS_SCALE = 5200  # terms; fitted to sums of uniform products and of squares
SAMPLED_COLUMNS = 32  # of the second factor, which show its typical size and its bias
QUANTIZED_STEP = 8  # MatMulNBits adds this many products to its accumulator at a time
TENSOR_CORE_STEP = 16  # and so do tensor cores
FEW_CHANNELS = 4  # as a picture has
TINY = 1e-30  # keeps a size that is divided by above zero

type Product = Callable[[str, str], str]


def matmul(new: Replacement) -> str:
    a, b = new.node.input
    if len(new.shape(1) or ()) >= 2:
        rank = len(new.shape(0) or ())
        return _matrix_product(new, new.again, -1, -2, [rank - 1] if rank >= 2 else [])
    # The second factor may be a vector, so its axes cannot be named.
    a, loss = _stagnating(new, a, -1, new.length(0, -1), b, [])
    middle = _middle(new, 0, -1, new.length(0, -1))
    halfway = new.again(_first_part(new, a, -1, middle), b)
    return _accumulated(new, [halfway], new.again(a, b), new.root(_terms(new, 0, -1)), loss)


def gemm(new: Replacement) -> str:
    flags = {name: new.attributes.get(name, 0) for name in ("transA", "transB")}

    def product(a: str, b: str) -> str:
        return new("Gemm", a, b, *([0.0] if new.opset < 11 else []), **flags)

    axes = -2 if flags["transA"] else -1, -1 if flags["transB"] else -2
    result = _matrix_product(new, product, *axes, [] if flags["transA"] else [1])
    if (alpha := new.attributes.get("alpha", 1)) != 1:
        result = new("Mul", result, alpha)
    if new.input(2) and (beta := new.attributes.get("beta", 1)):
        result = new("Add", result, new("Mul", new.input(2), beta))
    return result


def _matrix_product(
    new: Replacement, product: Product, a_axis: int, b_axis: int, rows: Sequence[int]
) -> str:
    """`rows` is the first factor's last axis, if each of its rows makes one of the result."""
    a, b = new.node.input[:2]
    length = new.length(0, a_axis) or new.length(1, b_axis)
    # A zero adds no error, and after a ReLU most terms are zero.
    counted = rows and new.opset >= 9
    spread: Operand = new.reduce("ReduceL2", new("Sign", a), rows) if counted else ""
    loss = None
    if (length or math.inf) > SHORT:
        sample = new.slice(b, -3 - b_axis, 0, SAMPLED_COLUMNS)
        a, loss = _stagnating(new, a, a_axis, length, sample, [b_axis], rows=rows)
    middle = _middle(new, 0, a_axis, length)
    if middle == 0:
        halfway = total = product(a, b)
    else:
        halfway = product(new.slice(a, a_axis, 0, middle), new.slice(b, b_axis, 0, middle))
        rest = product(new.slice(a, a_axis, middle, END), new.slice(b, b_axis, middle, END))
        total = new("Add", halfway, rest)
    spread = spread or new.root(length or _terms(new, 0, a_axis))
    return _accumulated(new, [halfway], total, spread, loss)


def quantized_matmul(new: Replacement) -> str:
    """MatMulNBits. Its weights are centred on zero, so its sums do not stagnate."""
    a, *others = new.node.input[:5]
    length = new.attributes["K"]
    halfway = new.again(_first_part(new, a, -1, length // 2), *others)
    result = _accumulated(new, [halfway], new.again(a, *others), new.root(length / QUANTIZED_STEP))
    return new("Add", result, new.input(5)) if new.input(5) else result


def einsum(new: Replacement) -> str | None:
    sources, arrow, output = new.attributes["equation"].decode().replace(" ", "").partition("->")
    operands, letters = sources.split(","), [c for c in sources if c.isalpha()]
    kept = set(output) if arrow else {c for c in letters if letters.count(c) == 1}
    # The slot and axis where each summed letter first stands
    places: dict[str, tuple[int, int]] = {}
    for slot, operand in enumerate(operands):
        for letter in (c for c in operand if c.isalpha() and c not in kept):
            places.setdefault(letter, (slot, _axis(operand, letter)))
    if not places:
        return None
    inputs = list(new.node.input)
    count: Operand = 1.0
    for place in places.values():
        count = new.times(count, _terms(new, *place))
    letter, (slot, axis) = max(places.items(), key=lambda item: new.length(*item[1]) or math.inf)
    other, axes = new("Identity", 1.0), []
    for index, operand in enumerate(operands):
        if index != slot and letter in operand:
            other, axes = inputs[index], [_axis(operand, letter)]
    inputs[slot], loss = _stagnating(new, inputs[slot], axis, new.length(slot, axis), other, axes)
    total = new.again(*inputs)
    middle = _middle(new, slot, axis, new.length(slot, axis))
    inputs[slot] = _first_part(new, inputs[slot], axis, middle)
    return _accumulated(new, [new.again(*inputs)], total, new.root(count), loss)


def _axis(operand: str, letter: str) -> int:
    before, _, after = operand.partition(letter)
    return -1 - len(after) if "." in before else len(before)


def convolution(new: Replacement) -> str:
    x, w = new.node.input[:2]
    shape = [size or 0 for size in new.shape(1) or ()]
    if len(shape) < 3 or not all(shape):  # weights that the model computes
        total = new.again(*new.node.input)
        terms = new.terms(new("Flatten", w), 1)
        return _accumulated(new, [total], total, new.root(terms))
    transposed, groups = new.node.op_type == "ConvTranspose", new.attributes.get("group", 1)
    channels, taps = shape[0] // groups if transposed else shape[1], math.prod(shape[2:])
    length = channels * taps / math.prod(new.attributes.get("strides", []) if transposed else [])
    spread = new.root(length)
    if length > SHORT and new.opset >= 9:  # a zero adds no error
        share = new.reduce("ReduceMean", new("Abs", new("Sign", x)), keepdims=0)
        spread = new.root(new("Mul", share, length))
    summed = [0 if transposed else 1, *range(2, len(shape))]
    axis, repeats = (1, length / channels) if groups == 1 else (None, length)
    x, loss = _stagnating(new, x, axis, length, w, summed, repeats=repeats)
    attributes = {k: v for k, v in new.attributes.items() if not k.startswith("activation")}

    def plain(weights: str) -> str:
        return new("ConvTranspose" if transposed else "Conv", x, weights, **attributes)

    # The shaders go through the kernel's positions, and at each through all channels.
    order = np.arange(taps * channels).reshape(taps, channels).T.reshape(channels, *shape[2:])
    order = np.concatenate([order] * groups)[:, None] if transposed else order
    # A picture's filters are often symmetric, and then cancel halfway as they do at the end.
    shares = (0.25, 0.5, 0.75) if channels <= FEW_CHANNELS and length > SHORT else (0.5,)
    masks = ((order < share * order.max() + 0.5).astype(np.float32) for share in shares)
    partials = [plain(new("Mul", w, mask)) for mask in masks]
    if new.node.op_type == "FusedConv":
        return _accumulated(new, partials, new.again(x, *new.node.input[1:]), spread, loss)
    result = _accumulated(new, partials, plain(w), spread, loss)
    if new.input(2):
        bias = new("Reshape", new.input(2), integers(-1, *[1] * (len(shape) - 2)))
        return new("Add", result, bias)
    return result


def attention(new: Replacement) -> str:
    """The scores are summed in float32, and the weighted values, which are bounded, in float16."""
    inputs = list(new.node.input)
    outputs = [name for name in new.node.output[1:2] if name]
    if new.node.op_type == "GroupQueryAttention":  # its cache may be longer than what it holds
        total = new.real(new("Reshape", inputs[6], integers(1)))
        keys = new("Sub", total, new.times(_terms(new, 0, 1), 0.5))  # a query sees no later key
    elif new.node.op_type == "Attention" and new.node.domain:  # it projects its input first
        spread = new.root(new.times(_terms(new, 0, -1), 1 / 2))
        inputs[0] = new.as_added_to(inputs[0], inputs[0], spread)
        keys = new.terms(inputs[0], -2)
    else:
        keys = new.terms(new.input(1) or inputs[0], -2)
    result = new.again(*inputs)
    if outputs and new.node.op_type != "GroupQueryAttention":  # the keys, earlier ones included
        keys = new.terms(outputs[0], -2)
    # A few large weights bring the sum to its size early, so every key rounds it at that size.
    return new.with_error(result, new.root(new("Add", keys, 16.0)))


def recurrent(new: Replacement) -> None:
    """The error of the gates' sums is put on the input. That of the state is not emulated."""
    x, length = new.input(0), new("Add", _terms(new, 0, -1), _terms(new, 2, -1))
    new.node.input[0] = new.as_added_to(x, x, new.root(new("Div", length, 2 * TENSOR_CORE_STEP)))


def _accumulated(
    new: Replacement, partials: Sequence[str], total: str, spread: Operand, loss: str | None = None
) -> str:
    """The total with the error of `spread**2` additions, from evenly spaced partial sums.

    A total loses the share `(total * loss)**2` of itself.
    """
    errors = [new.rounding_error(partial) for partial in partials]
    # The errors are independent, so each is weighted by the root of its weight in Simpson's rule.
    weight = new.times(spread, math.sqrt(1 / 6))
    if len(errors) == 1:
        errors *= 2
    else:
        errors = [new("Mul", new("Sum", *errors), math.sqrt(5 / len(errors)))]
    error = new("Sum", *errors, new.rounding_error(total))
    if loss:
        root = new("Mul", total, loss)
        total = new("Div", total, new("Add", new("Mul", root, root), 1.0))
    return new("Add", total, new("Mul", error, weight))


def _stagnating(
    new: Replacement,
    a: str,
    axis: int | None,
    length: float | None,
    b: str,
    b_axes: Sequence[int],
    *,
    repeats: Operand = 1,
    rows: Sequence[int] = (),
) -> tuple[str, str | None]:
    """The first factor, rounded as its products are when they are added to their running sum.

    The sum runs along `axis`, and has `repeats` terms for each element there. The second factor
    counts by its typical size and its bias alone. Its spread makes further small terms, so the
    second result is `_accumulated`'s `loss`.
    """
    if (length or math.inf) <= SHORT:
        return a, None
    # The typical size is made a little smaller, so that a term of half a step is lost.
    size = new("Mul", _root_mean_square(new, b), 1 - 2**-20)
    bias = _root_mean_square(new, new.reduce("ReduceMean", b, b_axes))
    loss = None
    if (length or math.inf) > LONG:
        mean = new.reduce("ReduceMean", new("Abs", a), rows, keepdims=int(bool(rows)))
        typical = _root_mean_square(new, a, rows)
        evenness = new("Div", mean, typical)  # near 0 if a few terms make up the sum
        alike = new("Mul", evenness, new("Div", bias, size))  # 1 if all terms are equal
        varied = new("Sqrt", new.clip(new("Sub", 1.0, new("Mul", alike, alike)), 0))
        share = new("Mul", new("Mul", evenness, evenness), varied)
        loss = new("Div", share, new("Mul", new("Mul", typical, size), LOSS_SCALE))
    sums: Operand
    if axis == -1 and (length or new.opset >= 11):  # CumSum is slow there: grow evenly instead
        sums = _counting(new, a, length)
        bias = new("Mul", bias, new.reduce("ReduceMean", a, rows or [-1]))
    elif axis is not None and new.opset >= 11:
        sums = new("CumSum", a, np.array(axis, np.int64))
    else:  # each element's neighbours are taken to be like itself
        sums, repeats = a, new.times(length or new.terms(a, axis or 0), 0.99)
    terms = new.as_added_to(new("Mul", a, size), sums, new("Mul", bias, repeats))
    return new("Div", terms, size), loss


def _counting(new: Replacement, a: str, length: float | None) -> Operand:
    if length:
        return np.arange(1, length + 1, dtype=np.float32)
    return new("Range", 1.0, new("Add", new.terms(a, -1), 1.0), 1.0)


def _root_mean_square(new: Replacement, x: str, axes: Sequence[int] = ()) -> str:
    mean = new.reduce("ReduceMean", new("Mul", x, x), axes, keepdims=int(bool(axes)))
    return new("Sqrt", new("Add", mean, TINY))


def _terms(new: Replacement, slot: int, axis: int) -> Operand:
    return new.length(slot, axis) or new.terms(new.input(slot), axis)


def _middle(new: Replacement, slot: int, axis: int, length: int | None) -> int | str:
    """The index halfway along an axis, or 0 if this opset cannot slice there."""
    if length or new.opset < 10:
        return (length or 0) // 2
    return new("Div", new.dimension(new.input(slot), axis), integers(2))


def _first_part(new: Replacement, x: str, axis: int, end: int | str) -> str:
    """`x` with zeros from `end` on."""
    if end == 0:
        return x
    zeros = new("Mul", new.slice(x, axis, end, END), 0.0)
    return new("Concat", new.slice(x, axis, 0, end), zeros, axis=axis)
