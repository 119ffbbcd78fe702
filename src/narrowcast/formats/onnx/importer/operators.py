"""What ONNX's schemas do not say: each operator's role, and what its inputs are for."""

import re

from onnx import TensorProto

from narrowcast.ir.graph import Operation, Role, Use

_OPERATORS = {
    Role.PRODUCT: """MatMul Gemm Conv ConvTranspose Einsum LSTM GRU RNN Attention DeformConv
        GroupedMatMul LinearAttention CausalConvWithState FusedConv FusedGemm FusedMatMul
        FusedMatMulActivation TransposeMatMul GemmFastGelu NhwcConv NhwcFusedConv MoE
        ConvTransposeWithDynamicPads MultiHeadAttention GroupQueryAttention DecoderAttention
        DecoderMaskedMultiHeadAttention DecoderMaskedSelfAttention LongformerAttention
        PackedAttention PackedMultiHeadAttention PagedAttention SparseAttention AttnLSTM
        MatMulNBits MatMulBnb4 QAttention DynamicQuantizeMatMul DynamicQuantizeLSTM""",
    Role.MOVE: """Identity Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Concat Split
        Slice Pad Where Compress Trilu DepthToSpace SpaceToDepth ReverseSequence CenterCropPad
        Scatter ScatterElements ScatterND TensorScatter OneHot ConstantOfShape ExpandDims Optional
        OptionalGetElement SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert
        SplitToSequence ConcatFromSequence""",
    Role.LOOKUP: "Gather GatherElements GatherND",
    Role.CAST: "Cast CastLike",
    Role.SHAPE: "Shape Size NonZero SequenceLength",
    Role.RANGE: "Range",
    Role.ADD: "Add Sum",
    Role.SUBTRACT: "Sub",
    Role.MULTIPLY: "Mul",
    Role.DIVIDE: "Div",
    Role.MODULO: "Mod",
    Role.POWER: "Pow",
    Role.SIGN: "Neg Abs Sign",
    Role.MINIMUM: "Min ReduceMin",
    Role.MAXIMUM: "Max ReduceMax",
    Role.CLIP: "Clip Relu",
    Role.ROOT: "Sqrt",
    Role.RECIPROCAL: "Reciprocal",
    Role.EXP: "Exp Expm1 Sinh Cosh",
    Role.LOG: "Log Log1p Atanh Acosh",
    Role.SUM: "ReduceSum CumSum",
    Role.MEAN: "ReduceMean GlobalAveragePool",
    Role.GROWTH: """ReduceSumSquare ReduceL2 ReduceProd ReduceLogSumExp CumProd LogCumSumExp Det
        ReduceL1 ReduceLogSum LpPool GlobalLpPool DFT STFT Inverse""",
    Role.ROUND: "Floor Ceil Round",
    Role.PERIODIC: "Sin Cos Tan",
    Role.BOUNDED: "Tanh Sigmoid HardSigmoid Erf Softsign Atan Asin Acos",
    Role.COMPARE: "Equal Greater GreaterOrEqual Less LessOrEqual IsInf IsNaN",
    Role.RANK: "ArgMax ArgMin TopK NonMaxSuppression Hardmax",
    Role.SOFTMAX: "Softmax LogSoftmax BiasSoftmax",
    Role.NORMALIZE: """LayerNormalization RMSNormalization SimplifiedLayerNormalization GroupNorm
        SkipLayerNormalization SkipSimplifiedLayerNormalization EmbedLayerNormalization
        SkipGroupNorm InstanceNormalization""",
    Role.NORMALIZE_IN_PLACE: "GroupNormalization LpNormalization LRN MeanVarianceNormalization",
    Role.INTEGER_PRODUCT: "MatMulInteger ConvInteger MatMulInteger16",
    Role.QUANTIZE: "QuantizeLinear DynamicQuantizeLinear",
    Role.DEQUANTIZE: "DequantizeLinear",
}
ROLES = {op: role for role, ops in _OPERATORS.items() for op in ops.split()}
_OPERATIONS = {
    Operation.MATMUL: "MatMul Gemm Einsum FusedMatMul TransposeMatMul FusedGemm",
    Operation.CONVOLUTION: "Conv FusedConv",
    Operation.TRANSPOSED_CONVOLUTION: "ConvTranspose",
    Operation.DFT: "DFT",
    Operation.STFT: "STFT",
    Operation.IDENTITY: "Identity Dropout",
    Operation.VIEW: "Reshape Flatten Squeeze Unsqueeze ExpandDims Shape Size",
    Operation.TRANSPOSE: "Transpose",
    Operation.SELECT: "Where",
    Operation.FILL: "Pad Trilu CenterCropPad",
    Operation.FILTER: "NonZero Compress",
    Operation.NEGATE: "Neg",
    Operation.RUNNING_SUM: "CumSum",
    Operation.AXIS_MEAN: "ReduceMean",
    Operation.MAX_POOL: "MaxPool GlobalMaxPool",
    Operation.TIE_TEST: "Equal GreaterOrEqual LessOrEqual",
    Operation.BATCH_NORM: "BatchNormalization",
    Operation.LAYER_NORM: "LayerNormalization SimplifiedLayerNormalization",
    Operation.RAMP: "LeakyRelu HardSigmoid",
    Operation.TANH: "Tanh",
    Operation.SIGMOID: "Sigmoid",
    Operation.ERF: "Erf",
}
OPERATIONS = {op: operation for operation, ops in _OPERATIONS.items() for op in ops.split()}

# For each use, the schemas' names for the inputs, and the operators in which they have that use.
# An input that is not listed is data.
_INPUTS = {
    Use.INDEX: {
        "indices": """Gather GatherElements GatherND GatherBlockQuantized Scatter ScatterElements
            ScatterND TorchEmbedding""",
        "axes": """Slice DynamicSlice Pad Squeeze Unsqueeze ReduceL1 ReduceL2 ReduceLogSum
            ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare""",
        "axis": "CumProd CumSum DFT ExpandDims Tile",
        "position": "SequenceAt SequenceErase SequenceInsert",
        "position_ids": """RotaryEmbedding MRotaryEmbedding GroupQueryAttention
            EmbedLayerNormalization""",
        "input_ids": """EmbedLayerNormalization QEmbedLayerNormalization BeamSearch GreedySearch
            Sampling WhisperBeamSearch NGramRepeatBlock""",
        "segment_ids": "EmbedLayerNormalization QEmbedLayerNormalization",
        "batch_indices": "RoiAlign CropAndResize",
        "write_indices": "TensorScatter",
        "group_indices": "GroupedMatMul",
        "k": "Trilu",
        "I": "MaxUnpool",
    },
    Use.BOUND: {"starts ends": "Slice DynamicSlice", "steps": "Slice", "indices": "OneHot"},
    Use.SIZE: {
        "shape": "Reshape Expand CenterCropPad",
        "input": "ConstantOfShape",
        "scales": "Resize Upsample",
        "sizes": "Resize",
        "size": "AffineGrid BlackmanWindow HammingWindow HannWindow",
        "repeats tiles": "Tile",
        "split": "Split SplitToSequence",
        "pads": "Pad",
        "K": "TopK",
        "count": "Unpack",
        "depth": "OneHot",
        "sequence_lens": "LSTM GRU RNN AttnLSTM DynamicQuantizeLSTM ReverseSequence Scan",
        "output_shape": "MaxUnpool",
        "image_shape block_shape": "Col2Im",
        "dft_length": "DFT MelWeightMatrix",
        "frame_step frame_length": "STFT",
    },
    Use.COORDINATE: {
        "roi": "Resize",
        "rois": "RoiAlign MaxRoiPool CropAndResize",
        "grid Grid": "GridSample",
        "theta": "AffineGrid",
        "boxes": """NonMaxSuppression EfficientNMS_TRT MultilevelCropAndResize_TRT
            PyramidROIAlign_TRT""",
        "offset": "DeformConv",
    },
    Use.SETTING: {
        "condition": "Where Compress QLinearWhere",
        "ratio training_mode": "Dropout BiasDropout BitmaskDropout BitmaskBiasDropout",
        "target_type": "CastLike",
        "iou_threshold score_threshold": "NonMaxSuppression",
        "gamma beta": "GroupNorm SkipGroupNorm",  # these have a type of their own
    },
    Use.VARIANCE: {"var input_var": "BatchNormalization"},
    Use.MASK: {
        "attn_mask": "Attention",
        "attention_bias": """Attention MultiHeadAttention GroupQueryAttention PackedAttention
            PackedMultiHeadAttention DecoderMaskedMultiHeadAttention DecoderMaskedSelfAttention
            QOrderedAttention""",
    },
    # Block scales have the type of the activations, and round as harmlessly as any weight.
    Use.DATA: {
        "scales": "MatMulNBits GatherBlockQuantized",
        "zero_points": "MatMulNBits",
        "absmax": "MatMulBnb4",
    },
}
USES = {
    (op, name): use
    for use, inputs in _INPUTS.items()
    for names, ops in inputs.items()
    for name in names.split()
    for op in ops.split()
}
# Dozens of quantized operators name these alike. A wrong guess only keeps an input wide.
_QUANTIZATION = re.compile(r"_scales?$|^scales$|^absmax$|zero_points?$")

# The attribute that names the type of the output, and what applies without it (0: the input's).
TYPE_ATTRIBUTES = {
    "Cast": ("to", 0),
    "EyeLike": ("dtype", 0),
    "SequenceEmpty": ("dtype", TensorProto.FLOAT),
    "Optional": ("type", 0),
    **dict.fromkeys(("Bernoulli", "RandomNormalLike", "RandomUniformLike"), ("dtype", 0)),
    **dict.fromkeys(("RandomNormal", "RandomUniform"), ("dtype", TensorProto.FLOAT)),
    **dict.fromkeys(
        ("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"),
        ("output_datatype", TensorProto.FLOAT),
    ),
}
# Before opset 11, these operands are attributes.
ATTRIBUTE_OPERANDS = {"Clip": ("min", "max"), "Pad": ("value",)}
# Attributes that kernels use in float32, whatever the node's type (CUDA's attention_softmax.cu).
WIDE = frozenset({"mask_filter_value"})
RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli"}
    | {"Multinomial", "Dropout"}
)
# The first input may have any type, and a Cast in front of it would change nothing.
INDIFFERENT = frozenset({"Cast", "CastLike", "Shape", "Size"})
# The schemas allow int32 for these inputs, but ONNX's own inference or function body does not.
INT64_IN_PRACTICE = {"Pad": "Tind", "CenterCropPad": "Tind"}
# Their results depend on the bits of their operands.
BIT_EXACT = frozenset({"BitCast", "MurmurHash3", "Pack", "Unpack", "Unique"})


def use_of(op: str, formal: str) -> Use:
    return USES.get((op, formal), Use.SCALE if _QUANTIZATION.search(formal) else Use.DATA)
