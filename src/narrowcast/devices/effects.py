"""What kernels do in float16 besides rounding their result, as read in onnxruntime's source.

An operator without a row is taken to compute in float32 and round once. Where releases differ, a
row holds the worse one. In a row, `Resize:cubic` is a Resize with that text as an attribute, and
`Add+LayerNormalization` is a LayerNormalization that reads an Add, which the optimizer fuses.
"""

from enum import Enum, auto
from typing import NamedTuple


class Effect(Enum):
    # The emulator reproduces these.
    SUM = auto()  # keeps a running sum, which gathers error, stagnates and overflows
    TOTAL = auto()  # sums in float32, but rounds the total before it divides
    FORMULA = auto()  # rounds each step of an activation, such as a difference from 1
    VARIANCE = auto()  # rounds the variance and epsilon
    MEAN_SQUARE = auto()  # rounds the mean square, the squared mean and epsilon
    INVERSE = auto()  # has float32 statistics, but rounds the inverse of the deviation
    ROUNDINGS = auto()  # rounds a few intermediate values, such as short partial sums

    # The planner avoids these.
    POSITIONS = auto()  # holds positions along the spatial axes, which are exact only to 2,048
    FAULTY = auto()  # does not load, or gives gross errors
    UNEMULATED = auto()  # does more than round, or has not been held against the provider


AVOIDED = frozenset({Effect.POSITIONS, Effect.FAULTY, Effect.UNEMULATED})


class Row(NamedTuple):
    effect: Effect
    operators: str
    source: str  # under core/providers/DEVICE, or contrib_ops/DEVICE for those marked `contrib`


WEBGPU = (
    Row(Effect.SUM, "MatMul Gemm", "math/gemm_utils.cc"),
    Row(Effect.SUM, "Einsum", "math/einsum.cc"),
    Row(Effect.SUM, "Conv FusedConv", "nn/conv2d_mm.cc, nn/grouped_conv.cc"),
    Row(Effect.SUM, "ConvTranspose", "nn/conv_backprop.cc"),
    Row(Effect.POSITIONS, "ConvTranspose", "nn/conv_backprop.cc"),
    Row(Effect.SUM, "Softmax", "math/softmax.cc"),
    Row(Effect.SUM, "CumSum", "math/cum_sum.cc"),
    Row(
        Effect.SUM,
        "ReduceSum ReduceMean ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp",
        "reduction/reduction_ops.cc",
    ),
    Row(Effect.SUM, "AveragePool GlobalAveragePool", "nn/pool.cc"),
    Row(Effect.SUM, "Attention MultiHeadAttention GroupQueryAttention", "contrib bert/"),
    Row(Effect.SUM, "MatMulNBits", "contrib quantization/"),
    Row(Effect.FORMULA, "Erf Tanh Elu Softplus Exp Sinh Cosh", "math/unary_elementwise_ops.cc"),
    Row(Effect.FORMULA, "Gelu BiasGelu FastGelu QuickGelu", "math/unary_elementwise_ops.h"),
    Row(Effect.VARIANCE, "BatchNormalization", "nn/batch_norm.cc"),
    Row(Effect.INVERSE, "InstanceNormalization", "nn/instance_norm.cc"),
    Row(Effect.INVERSE, "RMSNormalization SimplifiedLayerNormalization", "nn/layer_norm.cc"),
    Row(
        Effect.INVERSE,
        "SkipLayerNormalization SkipSimplifiedLayerNormalization",
        "contrib bert/skip_layer_norm.cc",
    ),
    # The first does not compile. The others overflow inside, or lose most digits.
    Row(Effect.FAULTY, "ThresholdedRelu Asinh Acosh Atanh", "math/unary_elementwise_ops.cc"),
    Row(Effect.FAULTY, "Resize:cubic Resize:tf_crop_and_resize", "tensor/resize_impl.cc"),
    Row(Effect.UNEMULATED, "ReduceProd", "reduction/reduction_ops.cc"),
    Row(
        Effect.UNEMULATED,
        """BiasSplitGelu BranchwiseRMSNorm CausalConvWithState DynamicSparseAttention EngramGate
        GatedAdd GatedDeltaNet GatedRMSNorm HyperConnectionPostMix HyperConnectionPreMix
        LinearAttention LinearAttentionGate MRotaryEmbedding MatMulBnb4 MatMulNBitsMlp
        MatMulNBitsQkv MoE PackedSparseAttentionIndexer PagedAttention QMoE ScaledSiLU
        SparseAttentionIndexer SparsePagedAttention VarlenCausalConvWithState""",
        "contrib",
    ),
)

# Matrix products, convolutions, pools and Softmax sum in float32 there.
CUDA = (
    Row(Effect.SUM, "CumSum", "math/cumsum_impl.cu"),
    Row(Effect.SUM, "LSTM GRU RNN", "rnn/cudnn_rnn_base.h"),
    Row(Effect.TOTAL, "ReduceMean", "reduction/reduction_ops.cc"),
    Row(Effect.VARIANCE, "InstanceNormalization", "nn/instance_norm_impl.cu"),
    Row(
        Effect.MEAN_SQUARE,
        "SkipLayerNormalization SkipSimplifiedLayerNormalization Add+LayerNormalization",
        "contrib bert/skip_layer_norm_impl.cu",
    ),
    Row(Effect.FORMULA, "Elu Selu Softplus", "activation/activations_impl.cu"),
    Row(Effect.FORMULA, "FastGelu Gelu:tanh", "tensor/gelu_approximate_impl.cu"),
    Row(Effect.FORMULA, "QuickGelu", "contrib activation/activations_impl.cu"),
    Row(Effect.ROUNDINGS, "Resize:linear", "tensor/resize_impl.cu"),
    Row(Effect.ROUNDINGS, "Upsample:linear", "tensor/upsample_impl.cu"),
    Row(Effect.ROUNDINGS, "EmbedLayerNormalization", "contrib bert/layer_norm.cuh"),
    # For one row of activations, these keep a few hundred partial sums for each result.
    Row(Effect.ROUNDINGS, "MatMulNBits", "contrib quantization/matmul_4bits.cu"),
    Row(Effect.ROUNDINGS, "QMoE", "contrib llm/moe_gemm/moe_gemv.cu"),
)

CPU = (
    # An attribute names the type, so a float32 kernel cannot stand in for the missing one.
    Row(
        Effect.FAULTY,
        "RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial",
        "generator/random.cc",
    ),
    Row(Effect.FAULTY, "EyeLike", "tensor/eye_like.cc"),
    Row(
        Effect.FAULTY,
        "BlackmanWindow HammingWindow HannWindow MelWeightMatrix",
        "signal/window_functions.cc",
    ),
    Row(
        Effect.FAULTY,
        """ScatterElements:add ScatterElements:mul ScatterElements:min ScatterElements:max
        ScatterND:add ScatterND:mul ScatterND:min ScatterND:max""",
        "tensor/scatter.cc, tensor/scatter_nd.cc",
    ),
)
