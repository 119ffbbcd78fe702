"""Types and shapes by ONNX's own inference. Exporters' declarations may be stale, so it starts
without them."""

from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from onnx import GraphProto, TypeProto, checker, defs, shape_inference

from narrowcast.formats.onnx.files.model import Body, OnnxModel, bodies, domain_of, drop

ONNX_ERRORS = (shape_inference.InferenceError, checker.ValidationError, ValueError, RuntimeError)
# Bodies times nodes. ONNX copies all that it knows for each subgraph, which takes quadratic time.
MOST_COPYING = 10**8
type Shape = tuple[int | None, ...]


class ValueType(NamedTuple):
    """What is known of a value's type."""

    code: int = 0  # of its elements; 0 if unknown
    container: bool = False  # a sequence, optional or map: there is no Cast for those
    shape: Shape | None = None


UNKNOWN = ValueType()


def tensor_type(declared: TypeProto) -> TypeProto.Tensor | TypeProto.SparseTensor | None:
    """The tensor at the bottom of a type."""
    match declared.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type" as which:
            return getattr(declared, which)  # type: ignore[no-any-return]
        case "sequence_type" | "optional_type" as which:
            return tensor_type(getattr(declared, which).elem_type)
    return None


def kind_of(declared: TypeProto) -> ValueType:
    tensor = tensor_type(declared)
    container = declared.WhichOneof("value") not in ("tensor_type", "sparse_tensor_type", None)
    if tensor is None:
        return ValueType(0, container)
    shape = None
    if tensor.HasField("shape"):
        sizes = (d.dim_value if d.HasField("dim_value") else -1 for d in tensor.shape.dim)
        shape = tuple(size if size >= 0 else None for size in sizes)
    return ValueType(tensor.elem_type, container, shape)


def infer(model: OnnxModel, originals: list[Body]) -> list[dict[str, ValueType]]:
    """What is known of the values in each of the model's bodies. Wrong declarations are mended."""
    blank = model.copy().proto
    for body in (parts := bodies(blank)):
        _forget_declarations(body)
    # Without inference, the schemas alone give the types that matter.
    if len(parts) * sum(len(body.node) for body in parts) <= MOST_COPYING:
        with suppress(*ONNX_ERRORS):
            blank = shape_inference.infer_shapes(blank)
    found = []
    for body, inferred in zip(originals, bodies(blank), strict=True):
        ends = (*inferred.output, *inferred.input) if isinstance(inferred, GraphProto) else ()
        kinds = {v.name: _parsed(v.type.SerializeToString()) for v in (*inferred.value_info, *ends)}
        for value in body.value_info:
            if value.name in kinds:
                _mend(value.type, kinds[value.name])
        found.append(kinds)
    return found


def _forget_declarations(body: Body) -> None:
    """All but those of what comes out of an operator that ONNX does not know."""
    foreign = {o for n in body.node if not defs.has(n.op_type, domain_of(n)) for o in n.output}
    drop(body.value_info, lambda declared: declared.name not in foreign)
    for output in body.output if isinstance(body, GraphProto) else ():
        if output.name not in foreign and (tensor := tensor_type(output.type)):
            tensor.ClearField("shape")


@lru_cache(1024)
def _parsed(declared: bytes) -> ValueType:
    """Most values share their type with many others, and bytes compare faster than they parse."""
    return kind_of(TypeProto.FromString(declared))


def _mend(declared: TypeProto, inferred: ValueType) -> None:
    tensor, stated = tensor_type(declared), kind_of(declared).shape
    if tensor is None:
        return
    tensor.elem_type = inferred.code or tensor.elem_type
    if stated is not None and inferred.shape is not None:
        pairs = zip(stated, inferred.shape, strict=False)
        clash = any(None not in pair and pair[0] != pair[1] for pair in pairs)
        if clash or len(stated) != len(inferred.shape):
            tensor.ClearField("shape")
