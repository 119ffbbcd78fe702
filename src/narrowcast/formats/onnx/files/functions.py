"""Local functions: a private copy for each call while deciding, merged again where they agree."""

from onnx import FunctionProto, ModelProto, NodeProto

from narrowcast.errors import InputError
from narrowcast.formats.onnx.files.model import (
    MARKER,
    Body,
    OnnxModel,
    named_tensors,
    nested,
    roots,
)
from narrowcast.storage.pieces import Converted

MAX_CALL_DEPTH = 64
MAX_EXPANDED_NODES = 2_000_000

type Key = tuple[str, str, str]


def key_of(item: FunctionProto | NodeProto) -> Key:
    return item.domain, item.op_type if isinstance(item, NodeProto) else item.name, item.overload


def _calls(body: Body, functions: dict[Key, FunctionProto]) -> list[NodeProto]:
    return [node for inner in nested(body) for node in inner.node if key_of(node) in functions]


def specialize(model: OnnxModel) -> None:
    """Make every call refer to a copy of its function that no other call shares."""
    proto = model.proto
    originals = {key_of(function): function for function in proto.functions}
    if not originals:
        return
    _refuse_explosion(model, originals)
    pending = _calls(proto.graph, originals)
    for call in pending:
        copy = proto.functions.add()
        copy.CopyFrom(originals[key_of(call)])
        call.op_type = copy.name = f"{copy.name}{MARKER}{len(proto.functions)}"
        pending += _calls(copy, originals)


def spell_out_defaults(model: OnnxModel) -> None:
    """Give each call the attributes that it leaves to its function. ONNX's inliner drops those."""
    functions = {key_of(function): function for function in model.proto.functions}
    _refuse_explosion(model, functions)
    for call in (call for root in roots(model.proto) for call in _calls(root, functions)):
        given = {attribute.name for attribute in call.attribute}
        defaults = functions[key_of(call)].attribute_proto
        call.attribute.extend(default for default in defaults if default.name not in given)


def _refuse_explosion(model: OnnxModel, functions: dict[Key, FunctionProto]) -> None:
    known: dict[Key, tuple[int, int]] = {}

    def extent(body: Body, depth: int) -> tuple[int, int]:
        """Nodes when every call is expanded, and levels of calls."""
        nodes, levels = sum(len(inner.node) for inner in nested(body)), 0
        for key in map(key_of, _calls(body, functions)):
            if key not in known and depth < MAX_CALL_DEPTH:
                known[key] = extent(functions[key], depth + 1)
            if key not in known or depth + known[key][1] >= MAX_CALL_DEPTH:
                cause = f"its functions call themselves, or nest more than {MAX_CALL_DEPTH} deep"
                raise InputError(f"{model.name}: {cause}; export it without functions")
            nodes, levels = nodes + known[key][0], max(levels, known[key][1] + 1)
        return nodes, levels

    if extent(model.proto.graph, 0)[0] > MAX_EXPANDED_NODES:
        raise InputError(
            f"{model.name}: its functions expand past {MAX_EXPANDED_NODES:,} nodes; "
            "export the model in parts"
        )


def merge(model: OnnxModel) -> None:
    """Undo `specialize`. Copies that came to differ stay apart, under numbered names."""
    proto = model.proto
    copies = {key_of(function): function for function in proto.functions if MARKER in function.name}
    if not copies:
        return
    _share_payloads(model)
    originals = [function for function in proto.functions if MARKER not in function.name]
    taken = set(map(key_of, originals))
    variants: dict[Key, dict[bytes, FunctionProto]] = {}
    names: dict[Key, str] = {}
    for key, copy in reversed(copies.items()):  # a copy is made after the one that calls it
        for call in _calls(copy, copies):
            call.op_type = names[key_of(call)]
        copy.name = base = copy.name.partition(MARKER)[0]
        group = variants.setdefault(key_of(copy), {})
        if group.setdefault(contents := copy.SerializeToString(), copy) is copy and len(group) > 1:
            while key_of(copy) in taken:
                copy.name = f"{base}_{len(group) - 1}" if copy.name == base else f"{copy.name}_"
            taken.add(key_of(copy))
        names[key] = group[contents].name
    for call in _calls(proto.graph, copies):
        call.op_type = names[key_of(call)]
    merged = [f for old in originals for f in variants.get(key_of(old), {b"": old}).values()]
    del proto.functions[:]
    proto.functions.extend(merged)


def _share_payloads(model: OnnxModel) -> None:
    """Let equal payloads have one placeholder, so that equal functions have equal bytes."""
    places: dict[object, str] = {}
    functions_only = ModelProto(functions=model.proto.functions)
    for _, tensor in named_tensors(functions_only):
        if isinstance(payload := model.payload(tensor), Converted):
            entry, data = tensor.external_data[0], payload.tensor.data
            key = data if isinstance(data, bytes) else id(data), payload.target, payload.mode
            entry.value = places.setdefault(key, entry.value)
    for function, shared in zip(model.proto.functions, functions_only.functions, strict=True):
        function.CopyFrom(shared)
