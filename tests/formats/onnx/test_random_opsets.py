"""Raising the opset of a random graph keeps what onnxruntime computes, or is refused."""

import numpy as np
import pytest
from support.onnx_models import build, normal, run_unoptimized

from narrowcast.formats.onnx.files import reader, writer
from narrowcast.formats.onnx.opset import raised

# Steps whose operators changed between opsets, each with the first and the last opset that it
# suits. Each takes `x`, which is 2x4x6x6, to a float `o`. A list in braces is a random choice.
STEPS = [
    ("o = {Softmax|LogSoftmax|Hardmax} {|<axis = 0>|<axis = 2>|<axis = 3>} (x)", 7, 21),
    ("o = {Softmax|LogSoftmax} <axis = {-1|-2}> (x)", 11, 21),
    ("s = Shape(x) r = Reshape(x, s) o = {Softmax|LogSoftmax} {|<axis = 2>|<axis = 3>} (r)", 7, 21),
    ("o = Clip {|<min = -0.5>|<max = 0.5>|<min = 0.0, max = 1.0>} (x)", 7, 10),
    ('o = Clip(x, {half|""}, {one|""})', 11, 21),
    ('o = Pad <pads = [0, 0, 1, 2, 0, 0, 2, 1] {|, value = 3.0|, mode = "reflect"}> (x)', 7, 10),
    ("o = Pad(x, pads {|, half})", 11, 21),
    ('o = Upsample <scales = [1.0, 1.0, 1.5, 2.0], mode = "{nearest|linear}"> (x)', 7, 8),
    ('o = Upsample <mode = "{nearest|linear}"> (x, grow)', 9, 9),
    ("s = Mul(grow, one) o = Upsample(x, s)", 9, 9),
    ('o = Resize {|<mode = "linear">|<mode = "nearest">} (x, {grow|shrink|mixed})', 10, 10),
    ("s = Mul({grow|shrink|mixed}, one) o = Resize(x, s)", 10, 10),
    (
        """o = Resize <mode = "{nearest|linear|cubic}", coordinate_transformation_mode =
        "{half_pixel|asymmetric|align_corners|tf_half_pixel_for_nn}"> (x, none, {grow|mixed})""",
        11,
        12,
    ),
    ("o = Resize(x, none, none, sizes)", 11, 12),
    ('o = Resize(x, "", mixed)', 13, 21),
    ("o = Slice <starts = [1, -4], ends = [3, 99] {|, axes = [2, 3]}> (x)", 7, 9),
    ("o, i = TopK <k = 2 {|, axis = 1}> (x)", 7, 9),
    ("o = Dropout {|<ratio = 0.3>} (x)", 7, 11),
    ("o, p = Split {|<axis = 1>|<axis = 1, split = [1, 3]>} (x)", 7, 12),
    ("o, p = Split {|<axis = 2>} (x)", 13, 17),
    ("u = Unsqueeze <axes = [0, 3]> (x) o = Squeeze {|<axes = [3]>} (u)", 7, 12),
    (
        "o = Reduce{Sum|Mean|Max|L2|LogSumExp|Prod} {|<axes = [1]>|<keepdims = 0, axes = [3]>} (x)",
        7,
        12,
    ),
    ("o = Reduce{Mean|Min|L1|SumSquare} {|<axes = [-1]>|<keepdims = 0>} (x)", 13, 17),
    ("o = Scatter <axis = 3> (x, places, x)", 9, 10),
    ("o = BatchNormalization {|<epsilon = 0.5>} (x, v, v, v, positive)", 7, 21),
    ("o = {InstanceNormalization(x, v, v)|LRN <size = 3> (x)|PRelu(x, half)}", 7, 21),
    ("o = GroupNormalization <num_groups = 2> (x, pair, pair)", 18, 20),
    (
        """o = {Max|Average|Lp}Pool <kernel_shape = [3, 3], strides = [2, 2]
        {|, auto_pad = "SAME_UPPER"|, pads = [1, 1, 1, 1]}> (x)""",
        7,
        21,
    ),
    (
        """o = {Max|Average}Pool <kernel_shape = [2, 2], strides = [{2, 2|3, 3}], ceil_mode = 1,
        pads = [1, 1, 1, 1]> (x)""",
        10,
        21,
    ),
    ('o = Conv{|Transpose} <strides = [2, 2] {|, auto_pad = "SAME_UPPER"}> (x, K)', 7, 21),
    ("f = Flatten <axis = 3> (x) o = Gemm <transB = 1, beta = 0.5> (f, f, half)", 7, 21),
    ("o = RoiAlign <output_height = 2, output_width = 2> (x, boxes, images)", 10, 21),
    ('o = GridSample {|<mode = "bilinear">|<mode = "bicubic">} (x, grid)', 16, 19),
    ("u = Unsqueeze(x, last) o = DFT {|<axis = 2>|<onesided = 1>} (u)", 17, 19),
    ("q = QuantizeLinear(x, half) o = DequantizeLinear(q, half)", 10, 21),
    ("i = ArgMax {|<axis = 2>} (x) o = Cast <to = 1> (i)", 7, 21),
    ("o = {DepthToSpace|SpaceToDepth} <blocksize = 2> (x)", 7, 21),
    ("o = {Max|Min|Sum|Mean}(x, x)", 7, 21),
]
ARRAYS = {"half": 0.5, "one": 1.0, "pads": np.array([0, 0, 1, 2] * 2), "last": np.array([-1])}
ARRAYS |= {"grow": np.float32([1, 1, 1.5, 2.4]), "shrink": np.float32([1, 1, 0.7, 0.45])}
ARRAYS |= {"mixed": np.float32([1, 1, 0.7, 1.5]), "none": np.float32([]), "v": normal(4)}
ARRAYS |= {"sizes": np.array([2, 4, 5, 9]), "places": np.zeros((2, 4, 6, 6), int) + np.arange(6)}
ARRAYS |= {"positive": 1 + normal(4) ** 2, "pair": normal(2), "K": normal(4, 4, 3, 3)}
ARRAYS |= {"boxes": np.float32([[0.5, 1, 4, 4.5]]), "images": np.array([1])}
ARRAYS |= {"grid": normal(2, 3, 3, 2, scale=0.5)}
REFUSED = ("GroupNormalization", "Hardmax", "RoiAlign", "tf_half_pixel_for_nn")


def chosen(text, random):
    while "{" in text:
        before, _, rest = text.partition("{")
        choices, _, after = rest.partition("}")
        text = before + random.choice(choices.split("|")) + after
    return text


def random_model(random):
    """One step, in the main graph or in both branches of an If."""
    text, first, last = STEPS[random.integers(len(STEPS))]
    body = f"{chosen(text, random)} y = Identity(o)"
    if random.random() < 0.3:
        branch = f"b () => (float[] t) {{ {body.replace('y = Id', 't = Id')} }}"
        body = f"y = If (yes) <then_branch = {branch}, else_branch = {branch}>"
    shape = random.choice(["[2,4,6,6]", "[N,4,H,V]"])
    text = f"g (float{shape} x, bool yes) => (float[] y) {{ {body} }}"
    return build(text, int(random.integers(first, last + 1)), **ARRAYS)


@pytest.mark.parametrize("seed", range(150))
def test_a_raised_model_computes_the_same(seed):
    random = np.random.default_rng(seed)
    model, feeds = random_model(random), {"x": normal(2, 4, 6, 6), "yes": np.array(True)}
    (want,) = run_unoptimized(model, feeds)
    target = int(
        random.choice([n for n in (13, 17, 20, 22, 23) if n > model.opset_import[0].version])
    )
    try:
        result = writer.to_proto(raised(reader.read(model), target))
    except ValueError as refusal:
        assert any(name in str(refusal) for name in REFUSED)
        return
    (got,) = run_unoptimized(result, feeds)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)
