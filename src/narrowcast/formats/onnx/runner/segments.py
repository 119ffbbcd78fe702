"""Cutting the main graph where few values are live, so that it can run a piece at a time.

Memory then holds one piece's weights, and a further plan reruns only what follows its changes.
"""

from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate

from msgspec import Struct
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from narrowcast.formats.onnx.files.functions import key_of
from narrowcast.formats.onnx.files.model import OnnxModel, nested, stored_names
from narrowcast.formats.onnx.files.tidying import reads
from narrowcast.formats.onnx.importer.scopes import Description
from narrowcast.ir.graph import Role, Value

# A segment ends at about one of these.
SEGMENT_BYTES, SEGMENT_NODES, SEGMENT_PRODUCTS = 96 << 20, 600, 24
SEGMENTS = 8  # are enough for the allocator, however many products there are
SEPARATE_INITIALIZERS = 4  # the first IR version in which they need not be inputs too
# What NumPy can carry from one segment to the next.
PASSABLE = frozenset(range(TensorProto.FLOAT, TensorProto.UINT64 + 1))
# A runtime may fuse these into the product that follows them.
FUSED_FORWARD = (Role.MOVE, Role.CAST, Role.MULTIPLY, Role.DIVIDE, Role.DEQUANTIZE)


def cuts(description: Description) -> list[int]:
    """The positions in the main graph at which a new segment starts."""
    nodes = description.model.proto.graph.node
    main = {value.name: value for value, place in description.made.items() if not place.body}
    last_read: dict[Value, int] = {}
    loads = [1 / SEGMENT_NODES] * len(nodes)
    for position, node in enumerate(nodes):
        for value in filter(None, map(main.get, reads(node))):
            if value.tensor and value not in last_read:
                loads[position] += value.tensor.nbytes / SEGMENT_BYTES
            last_read[value] = position
    live, blocked = [0] * (len(nodes) + 1), [0] * (len(nodes) + 1)
    products, fused = set(), set()
    for value in main.values():
        if value.node:
            first, last = description.made[value].node + 1, last_read.get(value, -1) + 1
            passable = description.codes[value] in PASSABLE and value not in description.containers
            for changes, amount in ((live, value.size), (blocked, not passable)):
                changes[first] += amount * (first < last)
                changes[max(last, first)] -= amount * (first < last)
            products.update([first - 1] * (value.node.role is Role.PRODUCT))
            fused.update([last - 1] * (value.node.role in FUSED_FORWARD and len(value.uses) == 1))
    live, blocked = list(accumulate(live)), list(accumulate(blocked))
    most = max(SEGMENT_PRODUCTS, len(products) / SEGMENTS)
    found, options, load = [], list[tuple[bool, int, int]](), 0.0
    totals = [0, *accumulate(x + (at in products) / most for at, x in enumerate(loads))]
    for position in range(1, len(nodes)):
        if not blocked[position] and totals[position] - load >= 0.5:
            splits_a_pattern = position not in products or position in fused
            options.append((splits_a_pattern, live[position], position))
        if options and totals[position + 1] - load > 1.5 - 0.5 * (not min(options)[0]):
            found.append(min(options)[-1])
            options, load = [], totals[found[-1]]
    return found


class Segment(Struct):
    model: OnnxModel
    takes: list[str]  # from earlier segments; not yet declared, as their types are unknown


def split(model: OnnxModel, starts: Sequence[int]) -> list[Segment]:
    """The segments that begin at node 0 and at `starts`. Each has its own copy of the constants."""
    if not starts:
        return [Segment(model, [])]
    graph = model.proto.graph
    constants: dict[str, NodeProto] = {}
    spans: list[list[NodeProto]] = [[] for _ in range(len(starts) + 1)]
    for position, node in enumerate(graph.node):
        if node.op_type == "Constant" and len(node.output) == 1 and not node.input:
            constants[node.output[0]] = node
        else:
            spans[bisect(starts, position)].append(node)
    results = [dict.fromkeys(name for n in own for name in n.output[:] if name) for own in spans]
    stored: dict[str, TensorProto] = {tensor.name: tensor for tensor in graph.initializer}
    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    weights = set(stored_names(graph))
    inputs = {value.name: value for value in graph.input if value.name not in weights}
    outputs = {value.name: value for value in graph.output}
    made = set().union(*results)
    wanted, segments = set(outputs), list[Segment]()
    for own, defined in zip(spans[::-1], results[::-1], strict=True):
        # An output that is an input or a constant leaves from the last segment.
        passed = [] if segments else [name for name in outputs if name not in made]
        gives = [*(name for name in defined if name in wanted), *passed]
        if not gives:
            continue
        read = dict.fromkeys([*(name for node in own for name in reads(node)), *passed])
        needed = [name for name in read if name not in defined]
        part = GraphProto(
            name=graph.name,
            node=[*(constants[name] for name in needed if name in constants), *own],
            input=[inputs[name] for name in needed if name in inputs],
            output=[outputs.get(name) or ValueInfoProto(name=name) for name in gives],
            initializer=[stored[name] for name in needed if name in stored],
            sparse_initializer=[sparse[name] for name in needed if name in sparse],
        )
        takes = [name for name in needed if name in made]
        wanted.update(takes)
        segments.append(Segment(OnnxModel(_wrapped(model.proto, part), model.payloads), takes))
    return segments[::-1]


def _wrapped(whole: ModelProto, graph: GraphProto) -> ModelProto:
    version = max(whole.ir_version, SEPARATE_INITIALIZERS)
    proto = ModelProto(ir_version=version, opset_import=whole.opset_import, graph=graph)
    functions = {key_of(function): function for function in whole.functions}
    pending = list(nested(graph)) if functions else []
    for body in pending:
        for called in filter(None, (functions.pop(key_of(node), None) for node in body.node)):
            proto.functions.append(called)
            pending += nested(called)
    return proto
