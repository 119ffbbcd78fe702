"""The `norm` rewrite, which only a stored plan asks for: a norm's input is made safe to square.

Runtimes trip on the result. onnxruntime 1.23 to 1.27 cannot load it, and MNN gets it wrong. So new
plans keep the squares wide, between Casts that runtimes fuse (see `planning/fusions.py`).

Each row is scaled to one peak, or by a fixed factor that brings epsilon into float16's range:

    c = max(max|x| / peak, sqrt(epsilon / EPSILON))      norm(x, epsilon) = norm(x / c, EPSILON)
"""

import math

from narrowcast.formats.onnx.rewrites.draft import Draft
from narrowcast.formats.onnx.rewrites.operators import axes_of, drop_casts
from narrowcast.numeric.formats import FLOAT16
from narrowcast.planning.patterns import Norm, norms, other_operand

EPSILON = FLOAT16.smallest_normal


def replay_rescaling(draft: Draft) -> None:
    for norm in norms(draft.graph) if draft.replays else ():
        affine = norm.affine(draft.constants)
        # Where inference has lost the shape, the gain tells the length of a row.
        gain = affine and other_operand(affine[0], norm.result).shape
        axes, length = axes_of(draft, norm), norm.means[0].terms or (gain[-1] if gain else None)
        if axes and length and draft.is_free(norm.nodes) and draft.decide("norm", norm.result):
            drop_casts(draft, norm.nodes + affine)
            _rescale(draft, norm, axes, length)


def _rescale(draft: Draft, norm: Norm, axes: list[int], length: int) -> None:
    summable = min(math.sqrt(60_000 / length), 120.0)  # so each square and their sum fit float16
    exact = math.sqrt(length * EPSILON / 2 / 2.0**-12)  # so EPSILON counts less than rounding does
    peak, floor = max(summable, exact), math.sqrt(norm.epsilon / EPSILON)
    assert norm.result.node
    b, x = draft.before(norm.result.node), norm.x
    highest, lowest = b.reduce("ReduceMax", x, axes), b.reduce("ReduceMin", x, axes)
    largest = b.add("Max", highest, b.add("Neg", lowest), floor * peak)
    row = b.add("Div", x, b.add("Mul", largest, 1 / peak))
    if norm.centered:
        row = b.add("Sub", row, b.reduce("ReduceMean", row, axes))
    mean = b.reduce("ReduceMean", b.add("Pow", row, 2.0), axes)
    b.replace("Div", row, b.add("Sqrt", b.add("Add", mean, EPSILON)))
