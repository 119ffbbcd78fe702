"""Raising a model's opset, where its own has no bfloat16 for the operators that matter."""

import onnx.inliner
from onnx import GraphProto, NodeProto, helper, version_converter

from narrowcast.devices import CPU, DEVICES, Device
from narrowcast.errors import InputError
from narrowcast.formats.onnx.files import functions
from narrowcast.formats.onnx.files.model import (
    OnnxModel,
    bodies,
    domain_of,
    named_tensors,
    opsets,
    set_attributes,
)
from narrowcast.formats.onnx.importer.inference import ONNX_ERRORS
from narrowcast.formats.onnx.importer.operators import ROLES
from narrowcast.formats.onnx.importer.schemas import signature
from narrowcast.ir.graph import Role
from narrowcast.numeric.formats import BFLOAT16
from narrowcast.options import Policy

STEPS = (13, 22)  # bfloat16 came to Cast, MatMul and most others first, then to the rest
# ONNX's converter carries these across the given opset with a different meaning.
MISCONVERTED = {"GroupNormalization": 21, "Hardmax": 13, "Scan": 9}
OLD_RESIZING = 11  # before it, Resize and Upsample had what are now other settings than the default


def upgraded(model: OnnxModel, policy: Policy) -> tuple[OnnxModel, list[str]]:
    """The model at an opset that suits the targets, and what the user should know about that."""
    current, device = opsets(model.proto).get("", STEPS[-1]), DEVICES[policy.device]
    if BFLOAT16 not in policy.targets.values():
        return model, []
    computes = not policy.weights_only and (device.computes_narrow or bool(policy.overrides.plan))
    operators = {node.op_type for node in _standard_nodes(model)}
    heavy = {op for op in operators if ROLES.get(op) is Role.PRODUCT and computes}
    needed = {_first_opset(op, current) for op in {"Cast", *heavy}} - {current}
    # A plan that converts an operator was made at that operator's opset, whatever its device.
    planned = {d.op for d in policy.overrides.plan or () if d.op and d.after == BFLOAT16.name}
    reached = max((_first_opset(op, current) for op in planned), default=current)
    devices = {opset: CPU if opset <= reached else device for opset in needed}
    result, opset, causes = highest(model, devices)
    notes = [f"Some operators need opset {n} for bfloat16, but {why}." for n, why in causes.items()]
    if opset:
        return result, [f"The opset went from {current} to {opset}, for bfloat16.", *notes]
    if current < STEPS[0]:
        cause = f"bfloat16 needs opset {STEPS[0]}, but {causes[min(causes)]}"
        raise InputError(f"{model.name}: {cause}; export it at that opset, or use float16")
    return model, notes


def highest(model: OnnxModel, wanted: dict[int, Device]) -> tuple[OnnxModel, int, dict[int, str]]:
    """The model at the highest of these opsets that it and the device can take, that opset or
    else zero, and what stood in the way of each higher one."""
    causes: dict[int, str] = {}
    for opset in sorted(wanted, reverse=True):
        try:
            return raised(model, opset, wanted[opset]), opset, causes
        except InputError:
            raise
        except (version_converter.ConvertError, *ONNX_ERRORS) as error:
            causes[opset] = " ".join(str(error).split())[-200:]
    return model, 0, causes


def _standard_nodes(model: OnnxModel) -> list[NodeProto]:
    return [node for body in bodies(model.proto) for node in body.node if not domain_of(node)]


def _first_opset(op: str, current: int) -> int:
    for opset in (current, *(step for step in STEPS if step > current)):
        known = signature("", op, opset)
        if known and (known.inputs or known.outputs)[0].allows(BFLOAT16):
            return opset
    return current


def _refuse_losses(operators: set[str], current: int, opset: int, device: Device) -> None:
    for op in sorted(operators - {"Upsample", "Scatter"}):  # those two become other operators
        if current < MISCONVERTED.get(op, 0) <= opset:
            raise ValueError(f"ONNX's converter would change what {op} does")
        for provider in (CPU, device):
            if _has_kernel(provider, op, current) and not _has_kernel(provider, op, opset):
                raise ValueError(f"onnxruntime has no {op} there for {provider.name}")


def _has_kernel(device: Device, op: str, opset: int) -> bool:
    known = signature("", op, opset)
    return known is not None and device.has_kernel(*known.schema)


def raised(model: OnnxModel, opset: int, device: Device = CPU) -> OnnxModel:
    """A copy at a higher opset, with the same names for its values.

    Raises ValueError with the cause if that would change its meaning, or cost it a kernel.
    """
    result, current = model.copy(), opsets(model.proto).get("", opset)
    _refuse_losses({node.op_type for node in _standard_nodes(model)}, current, opset, device)
    proto = result.proto
    if proto.functions:  # the converter does not look into them
        functions.spell_out_defaults(result)
        proto.CopyFrom(onnx.inliner.inline_local_functions(proto))
    original, graph = result.copy(), result.copy().proto.graph
    # It loses much of what it does not need, so only its nodes and new constants are taken.
    proto.graph.ClearField("value_info")
    proto.graph.ClearField("sparse_initializer")
    for sparse in graph.sparse_initializer:
        name, code = sparse.values.name, sparse.values.data_type
        proto.graph.input.append(helper.make_tensor_value_info(name, code, sparse.dims))
    new = version_converter.convert_version(proto, opset).graph
    known = {tensor.name for tensor in graph.initializer}
    graph.initializer.extend(tensor for tensor in new.initializer if tensor.name not in known)
    _restore_annotations(graph, new)
    del graph.node[:]
    graph.node.extend(new.node)
    proto.graph.CopyFrom(graph)
    for entry in proto.opset_import:
        entry.version = opset if entry.domain in ("", "ai.onnx") else entry.version
    least = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    proto.ir_version = max(proto.ir_version, least)
    if current < OLD_RESIZING:
        _keep_old_resizing(result, original)
    return result


def _restore_annotations(old: GraphProto, new: GraphProto) -> None:
    """Give the converter's nodes, at any depth, what it dropped from the originals."""
    originals = {tuple(node.output): node for node in old.node}
    for node in new.node:
        if (original := originals.get(tuple(node.output))) is None:
            continue
        if not node.metadata_props:
            node.metadata_props.extend(original.metadata_props)
        if not node.device_configurations:
            node.device_configurations.extend(original.device_configurations)
        for configuration in node.device_configurations:  # the node may have other operands now
            operands = {*node.input, *node.output}
            specs = [spec for spec in configuration.sharding_spec if spec.tensor_name in operands]
            del configuration.sharding_spec[:]
            configuration.sharding_spec.extend(specs)
        inner = {a.name: a.g for a in node.attribute if a.HasField("g")}
        for attribute in (a for a in original.attribute if a.name in inner):
            _restore_annotations(attribute.g, inner[attribute.name])
    if not new.quantization_annotation:
        new.quantization_annotation.extend(old.quantization_annotation)
    if not new.metadata_props:
        new.metadata_props.extend(old.metadata_props)


def _keep_old_resizing(model: OnnxModel, original: OnnxModel) -> None:
    """Old resizing is asymmetric. The nearest element is the next on an axis that shrinks."""
    tensors = [pair for pair in named_tensors(original.proto) if pair[0] not in model.overridable]
    only_grows = {n.output[0] for n in _standard_nodes(original) if n.op_type == "Upsample"}
    for body in bodies(model.proto):
        for index, node in reversed(list(enumerate(body.node))):
            if node.op_type != "Resize" or domain_of(node):
                continue
            stored = (original.tensor(t, name) for name, t in tensors if name == node.input[2])
            scales = [scale for tensor in stored for scale in tensor.read().ravel()]
            shrinks = node.output[0] not in only_grows and min(scales, default=0) < 1
            nearest = all(a.s == b"nearest" for a in node.attribute if a.name == "mode")
            set_attributes(node, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
            if shrinks and nearest and max(scales, default=2) > 1:
                for added in reversed(_shrinking_first(node)):
                    body.node.insert(index, added)
            elif shrinks:
                set_attributes(node, nearest_mode="ceil")


def _shrinking_first(resize: NodeProto) -> list[NodeProto]:
    """The nodes that take over a Resize's shrinking, and leave it the growing."""
    x, region, scales = resize.input
    one, down, up, small = (f"{resize.output[0]}/{n}" for n in ("one", "down", "up", "shrunk"))
    first = helper.make_node("Resize", [x, region, down], [small])
    set_attributes(first, coordinate_transformation_mode="asymmetric", nearest_mode="ceil")
    resize.input[:] = small, region, up
    return [
        helper.make_node("Constant", [], [one], value_float=1.0),
        helper.make_node("Min", [scales, one], [down]),
        helper.make_node("Max", [scales, one], [up]),
        first,
    ]
