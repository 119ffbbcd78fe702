"""The error of summing in float16, as onnxruntime's WebGPU shaders do it, from float32 nodes.

Rounding after each term would be a hundred times slower than the operator itself. Instead:

- Random error: a partial sum's own rounding error stands for the error of each step near it.
  n such errors add up to sqrt(n) times one of them. An overflow comes out as infinity.
- Stagnation: adding a term to a large sum rounds the term to the sum's spacing, so small terms
  are lost. The terms are rounded in that way before they are summed.
"""

from collections.abc import Callable, Sequence

from onnx import NodeProto

from narrowcast.formats.onnx.runner.accumulation import (
    activations,
    normalizations,
    products,
    reductions,
)
from narrowcast.formats.onnx.runner.accumulation.replacement import Constants, Replacement, Shape

EMULATIONS: dict[str, Callable[[Replacement], str | None]] = {
    "MatMul": products.matmul,
    "MatMulNBits": products.quantized_matmul,
    "Gemm": products.gemm,
    "Einsum": products.einsum,
    **dict.fromkeys(("Conv", "ConvTranspose", "FusedConv"), products.convolution),
    **dict.fromkeys(("Attention", "MultiHeadAttention", "GroupQueryAttention"), products.attention),
    **dict.fromkeys(reductions.STEPS, reductions.reduction),
    "AveragePool": reductions.average_pool,
    "CumSum": reductions.cumulative_sum,
    "Softmax": reductions.softmax,
    **dict.fromkeys(activations.ROUNDINGS, activations.activation),
    **dict.fromkeys(activations.GATES, activations.gated),
    **dict.fromkeys(normalizations.LAYER_NORMS, normalizations.layer_norm),
    "BatchNormalization": normalizations.batch_norm,
}


def narrow_sum(
    node: NodeProto,
    shapes: Sequence[Shape | None],
    opset: int,
    fresh: Callable[[], str],
    constants: Constants,
) -> list[NodeProto] | None:
    """The nodes that replace `node`, or None to leave it alone. The caller rounds the result.

    The operands are float16 values in float32 tensors. `shapes` are theirs, as far as known, and
    `opset` is the standard domain's. `constants` are those that earlier nodes of the same body have
    defined, and gain the new ones.
    """
    replacement = Replacement(node, shapes, opset, fresh, constants)
    result = EMULATIONS[node.op_type](replacement)
    return None if result is None else replacement.finish(result)
