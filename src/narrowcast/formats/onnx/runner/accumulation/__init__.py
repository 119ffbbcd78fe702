"""What a device's kernels do in float16 (see devices/effects.py), built from float32 nodes.

Rounding after each term of a sum would be a hundred times slower than the operator. Instead:

- Random error: a partial sum's own rounding error stands for the error of each step near it.
  n such errors add up to sqrt(n) times one of them. An overflow comes out as infinity.
- Stagnation: adding a term to a large sum rounds the term to the sum's spacing, so small terms
  are lost. The terms are rounded in that way before they are summed.
"""

from collections.abc import Callable

from narrowcast.devices.effects import Effect
from narrowcast.formats.onnx.emitter.editor import Editor
from narrowcast.formats.onnx.runner.accumulation import (
    activations,
    normalizations,
    products,
    reductions,
)
from narrowcast.formats.onnx.runner.accumulation.replacement import Replacement
from narrowcast.ir.graph import Node

# Gives the name of the node's new result, or None if the node stays.
type Emulation = Callable[[Replacement], str | None]

SUMS: dict[str, Emulation] = {
    "MatMul": products.matmul,
    "MatMulNBits": products.quantized_matmul,
    "Gemm": products.gemm,
    "Einsum": products.einsum,
    **dict.fromkeys(("Conv", "ConvTranspose", "FusedConv"), products.convolution),
    **dict.fromkeys(("Attention", "MultiHeadAttention", "GroupQueryAttention"), products.attention),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), products.recurrent),
    **dict.fromkeys(reductions.STEPS, reductions.reduction),
    "AveragePool": reductions.average_pool,
    "CumSum": reductions.cumulative_sum,
    "Softmax": reductions.softmax,
}
EMULATIONS: dict[Effect, Emulation] = {
    Effect.SUM: lambda new: SUMS[new.node.op_type](new),
    Effect.TOTAL: reductions.rounded_total,
    Effect.FORMULA: activations.formula,
    Effect.VARIANCE: normalizations.rounded_variance,
    Effect.MEAN_SQUARE: normalizations.rounded_mean_square,
    Effect.INVERSE: normalizations.rounded_inverse,
    Effect.ROUNDINGS: lambda new: new.with_error(new.again(*new.node.input), 4),
}


def emulate(editor: Editor, node: Node, effect: Effect) -> None:
    """The node's operands are float16 values in float32 tensors. The caller rounds its result."""
    new = Replacement(editor, node)
    if result := EMULATIONS[effect](new):
        new.replace("Identity", result)
