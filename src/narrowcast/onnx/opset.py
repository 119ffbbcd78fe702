"""Raising a model's opset, where its own has no bfloat16 for the operators that matter."""

import onnx.inliner
from onnx import GraphProto, helper, version_converter

from narrowcast.numeric.formats import BFLOAT16
from narrowcast.onnx.inference import ONNX_ERRORS
from narrowcast.onnx.model import Model, bodies, domain_of, opsets
from narrowcast.onnx.operators import ROLES
from narrowcast.onnx.schemas import signature
from narrowcast.options import Options
from narrowcast.precision.graph import Role

STEPS = (13, 22)  # bfloat16 came to Cast, MatMul and most others first, then to the rest


def upgraded(model: Model, options: Options) -> tuple[Model, list[str]]:
    """The model at an opset that suits the targets, and what the user should know about that."""
    current = opsets(model.proto).get("", STEPS[-1])
    if BFLOAT16 not in options.targets.values():
        return model, []
    nodes = (node for body in bodies(model.proto) for node in body.node if not domain_of(node))
    heavy = {node.op_type for node in nodes if ROLES.get(node.op_type) is Role.PRODUCT}
    operators = {"Cast"} | (set() if options.weights_only else heavy)
    needed = max(_first_opset(op, current) for op in operators)
    if needed == current:
        return model, []
    try:
        return _converted(model, needed), [
            f"The opset went from {current} to {needed}, for bfloat16."
        ]
    except (version_converter.ConvertError, *ONNX_ERRORS) as error:
        cause = " ".join(str(error).split())[-200:]
        return model, [f"bfloat16 needs opset {needed}, and ONNX cannot upgrade the model: {cause}"]


def _first_opset(op: str, current: int) -> int:
    for opset in (current, *(step for step in STEPS if step > current)):
        if (known := signature("", op, opset)) and known.input(0).allows(BFLOAT16):
            return opset
    return current


def _converted(model: Model, opset: int) -> Model:
    result = model.copy()
    proto = result.proto
    if proto.functions:  # the converter does not look into them
        proto.CopyFrom(onnx.inliner.inline_local_functions(proto))
    graph = GraphProto()
    graph.CopyFrom(proto.graph)
    # It loses much of what it does not need, so only its nodes and new constants are taken.
    proto.graph.ClearField("value_info")
    proto.graph.ClearField("sparse_initializer")
    for sparse in graph.sparse_initializer:
        values = sparse.values
        proto.graph.input.append(
            helper.make_tensor_value_info(values.name, values.data_type, sparse.dims)
        )
    new = version_converter.convert_version(proto, opset).graph
    known = {tensor.name for tensor in graph.initializer}
    graph.initializer.extend(tensor for tensor in new.initializer if tensor.name not in known)
    metadata = {tuple(node.output): node.metadata_props for node in proto.graph.node}
    del graph.node[:]
    graph.node.extend(new.node)
    for node in graph.node:
        if not node.metadata_props:
            node.metadata_props.extend(metadata.get(tuple(node.output), ()))
    proto.graph.CopyFrom(graph)
    for entry in proto.opset_import:
        entry.version = opset if entry.domain in ("", "ai.onnx") else entry.version
    least = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    proto.ir_version = max(proto.ir_version, least)
    return result
