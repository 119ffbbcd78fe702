"""The blobs that each ncnn layer reads from the `.bin` file, which has no names and no lengths."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from math import prod
from typing import NamedTuple


class Blob(NamedTuple):
    name: str
    size: int  # in elements
    tagged: bool = False  # a tag gives its type; without one it is always float32


class UnsizableError(Exception):
    """A layer's parameters do not tell how many bytes it owns."""


def _parameter(items: Mapping[str, str], key: int, default: int = 0) -> int:
    try:
        return int(items.get(str(key), default))
    except ValueError:
        raise UnsizableError(f"parameter {key} is not an integer") from None


type Parameters = Callable[..., int]  # a layer's `_parameter`, by id
type Blobs = Iterator[Blob]
tagged = partial(Blob, tagged=True)


def _raw(*names: str, size: int) -> Blobs:
    return (Blob(name, size) for name in names)


def _weighted(p: Parameters, weights: int, has_bias: int) -> Blobs:
    yield tagged("weight", p(weights))
    if p(has_bias):
        yield Blob("bias", p(0))


def _convolution(p: Parameters, dynamic: int | None = None) -> Blobs:
    if dynamic is None or not p(dynamic):
        yield from _weighted(p, weights=6, has_bias=5)


def _int8_convolution(p: Parameters, depthwise: bool = False) -> Blobs:
    if p(19):
        return
    yield from _convolution(p)
    term = p(8)
    scales = {1: p(7, 1), 101: p(7, 1), 2: 1, 102: 1}.get(term) if depthwise else term and p(0)
    if scales:
        yield from (Blob("weight_scales", scales), Blob("input_scale", 1))
    if term > 100:
        yield Blob("output_scale", 1)


def _inner_product(p: Parameters) -> Blobs:
    yield from _weighted(p, weights=2, has_bias=1)
    if p(8):
        yield from (Blob("weight_scales", p(0)), Blob("input_scale", 1))


def _embed(p: Parameters) -> Blobs:
    yield from _weighted(p, weights=3, has_bias=2)
    if p(18):
        yield Blob("weight_scale", 1)


def _is_int8(p: Parameters) -> bool:
    """Gemm and MultiHeadAttention: terms past 3 select packed blocks of other sizes."""
    if not 0 <= p(18) <= 3:
        raise UnsizableError("its weights are quantized in blocks")
    return p(18) > 0


def _gemm(p: Parameters) -> Blobs:
    m, n, k, int8 = p(7), p(8), p(9), _is_int8(p)
    if p(4) == 1:
        yield tagged("A", m * k)
    if p(5) == 1:
        yield tagged("B", n * k)
    if p(6) == 1 and p(10) != -1:
        if not 0 <= p(10) <= 4:
            raise UnsizableError("parameter 10 is not a known broadcast type")
        yield tagged("C", (1, m, m, m * n, n)[p(10)])
    if int8 and p(4) == 1:
        yield Blob("A_scales", m)
    if int8 and p(5) == 1:
        yield Blob("B_scale", 1)


def _attention(p: Parameters) -> Blobs:
    embed, int8 = p(0), _is_int8(p)
    query = p(2) // embed
    for name, width in (("q", query), ("k", p(3, embed)), ("v", p(4, embed))):
        yield from (tagged(f"{name}_weight", embed * width), Blob(f"{name}_bias", embed))
    yield from (tagged("out_weight", embed * query), Blob("out_bias", query))
    if int8:
        yield from _raw("q_scales", "k_scales", "v_scales", size=embed)
        yield Blob("out_scale", 1)


def _recurrent(p: Parameters, gates: int, biases: int, projects: bool = False) -> Blobs:
    outputs = p(0)
    hidden = p(3, outputs) if projects else outputs
    units = hidden * (2 if p(2) == 2 else 1)  # over both directions
    yield tagged("weight_xc", p(1) // (units * gates) * units * gates)
    yield tagged("bias_c", units * biases)
    yield tagged("weight_hc", units * gates * outputs)
    if hidden != outputs:
        yield tagged("weight_hr", units * outputs)
    if p(8):
        yield from _raw("weight_xc_scales", "weight_hc_scales", size=units * gates)


def _memory_data(p: Parameters) -> Blobs:
    if p(21, 1) not in (0, 1):
        raise UnsizableError("parameter 21 is not a known load type")
    if sizes := [size for size in (p(0), p(1), p(11), p(2)) if size]:
        yield Blob("data", prod(sizes), tagged=p(21, 1) == 0)


def _scale(p: Parameters) -> Blobs:
    if p(0) != -233:  # the scale is a second input
        yield from (Blob("scale", p(0)), Blob("bias", p(0) if p(1) else 0))


def _norm(p: Parameters, *names: str, size: int = 0, affine: int = 2) -> Blobs:
    return _raw(*names, size=p(size) if p(affine, 1) else 0)


WEIGHTED: dict[str, Callable[[Parameters], Blobs]] = {
    "Convolution": _int8_convolution,
    "ConvolutionDepthWise": partial(_int8_convolution, depthwise=True),
    "Convolution1D": partial(_convolution, dynamic=19),
    "ConvolutionDepthWise1D": partial(_convolution, dynamic=19),
    "Deconvolution": partial(_convolution, dynamic=28),
    "DeconvolutionDepthWise": partial(_convolution, dynamic=28),
    "Deconvolution1D": partial(_convolution, dynamic=28),
    "DeconvolutionDepthWise1D": partial(_convolution, dynamic=28),
    "Convolution3D": _convolution,
    "ConvolutionDepthWise3D": _convolution,
    "Deconvolution3D": _convolution,
    "DeconvolutionDepthWise3D": _convolution,
    "DeformableConv2D": _convolution,
    "InnerProduct": _inner_product,
    "Embed": _embed,
    "Gemm": _gemm,
    "MultiHeadAttention": _attention,
    "RNN": partial(_recurrent, gates=1, biases=1),
    "GRU": partial(_recurrent, gates=3, biases=4),
    "LSTM": partial(_recurrent, gates=4, biases=4, projects=True),
    "MemoryData": _memory_data,
    "BatchNorm": lambda p: _raw("slope", "mean", "var", "bias", size=p(0)),
    "PReLU": lambda p: _raw("slope", size=p(0)),
    "LayerNorm": lambda p: _norm(p, "gamma", "beta"),
    "InstanceNorm": lambda p: _norm(p, "gamma", "beta"),
    "RMSNorm": lambda p: _norm(p, "gamma"),
    "GroupNorm": lambda p: _norm(p, "gamma", "beta", size=1, affine=3),
    "Scale": _scale,
    "Bias": lambda p: _raw("bias", size=p(0)),
    "Normalize": lambda p: _raw("scale", size=p(3)),
    "Padding": lambda p: _raw("per_channel_pad", size=p(6)),
    "Quantize": lambda p: _raw("scale", size=p(0, 1)),
    "Dequantize": lambda p: map(Blob, ("scale", "bias"), (p(0, 1), p(1)), strict=False),
    "Requantize": lambda p: map(
        Blob, ("scale_in", "scale_out", "bias"), (p(0, 1), p(1, 1), p(2)), strict=False
    ),
}

WEIGHTLESS = frozenset(
    """
    AbsVal ArgMax BNLL BinaryOp CELU Cast Clip Concat CopyTo Crop CumulativeSum DeepCopy
    DetectionOutput Diag Dropout ELU Einsum Eltwise Erf Exp ExpandDims Flatten Flip Fold GELU GLU
    GridSample HardSigmoid HardSwish Input Interp InverseSpectrogram LRN Log MVN MatMul Mish Noop
    PSROIPooling Packing Permute PixelShuffle Pooling Pooling1D Pooling3D Power PriorBox Proposal
    ROIAlign ROIPooling ReLU Reduction Reorg Reshape RotaryEmbed SDPA SELU SPP Shrink ShuffleChannel
    Sigmoid Slice Softmax Softplus Spectrogram Split Squeeze StatisticsPooling Swish TanH Threshold
    Tile UnaryOp Unfold YoloDetectionOutput Yolov3DetectionOutput
    """.split()  # noqa: SIM905
)


def blobs_of(layer_type: str, items: Mapping[str, str]) -> list[Blob]:
    """A layer's blobs, in file order."""
    if layer_type in WEIGHTLESS:
        return []
    if layer_type not in WEIGHTED:
        raise UnsizableError("it is not one of ncnn's built-in layers")
    by_id = {key.lstrip("+0") or "0": value for key, value in items.items()}
    try:
        blobs = list(WEIGHTED[layer_type](partial(_parameter, by_id)))
    except ZeroDivisionError:
        raise UnsizableError("its size is zero") from None
    # An absent optional blob has a size of zero; ncnn cannot load a tagged one of that size.
    if wrong := next((blob for blob in blobs if blob.size < blob.tagged), None):
        raise UnsizableError(f"its {wrong.name} has a size of {wrong.size}")
    return [blob for blob in blobs if blob.size]
