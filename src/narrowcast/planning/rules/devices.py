"""The limits of the device that a result is for. Not even --force lifts these pins.

1. A node never loses a kernel: what ran on the device stays there, and what ran at all still runs.
2. Every result still loads on the CPU provider, on which all others fall back.
3. A device that gains nothing from computing in 16 bits only stores in them.
"""

from collections.abc import Iterator
from functools import cache
from itertools import product

from narrowcast.devices import CPU, DEVICES, Device
from narrowcast.ir.graph import Graph, Node, Role, Schema, TypeVariable, Value
from narrowcast.numeric.formats import BFLOAT16, FLOAT32, HALVES, INT64, Format
from narrowcast.planning.analysis import Analysis, Pin, is_half
from narrowcast.reasons import Reason, Why

type Binding = tuple[tuple[str, Format], ...]

# The CPU provider has no 16-bit kernel for these, and cannot run its float32 kernel in its place,
# as an attribute names the type.
TYPED_BY_ATTRIBUTE = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli"}
    | {"Multinomial", "EyeLike", "BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"}
)
MATMULS = frozenset({"MatMul", "FusedMatMul", "TransposeMatMul"})
# onnxruntime's optimizer removes these, or folds them into the MatMul that follows.
FOLDED = frozenset({"Transpose", "Identity", "Dropout", "Cast", "Mul", "Div"})
MOST_FOLDED = 16


def limits(analysis: Analysis) -> Iterator[Pin]:
    graph, device = analysis.graph, DEVICES[analysis.policy.device]
    yield from _lost_kernels(graph, None)
    yield from _runtime_faults(graph)
    if analysis.policy.overrides.plan is not None:
        return  # a plan has chosen for its own device already
    if not device.computes_narrow:
        reason = Reason(Why.NO_FASTER, device.name)
        yield from ((v, reason) for v in graph.variables if v.node and _narrows(v))
    yield from _lost_kernels(graph, device)
    yield from _float32_operands(graph, device)
    for other in (device, *device.also):
        yield from _faulty_kernels(graph, other)


def _faulty_kernels(graph: Graph, device: Device) -> Iterator[Pin]:
    reason = Reason(Why.QUIRK, f"has a faulty 16-bit kernel for the operator on {device.name}")
    for node in graph.nodes if device.faulty else ():
        if node.op in device.faulty or any(f"{node.op}:{m}" in device.faulty for m in node.modes):
            yield from ((variable, reason) for variable in node.variables if is_half(variable))


def _narrows(variable: TypeVariable) -> bool:
    return is_half(variable) and variable.target.bits < variable.source.bits


def _lost_kernels(graph: Graph, device: Device | None) -> Iterator[Pin]:
    """Without a device, these are the kernels that the model needs in order to load."""
    for node in graph.nodes:
        if node.schema is None or not node.variables:
            continue
        groups: dict[TypeVariable, Binding] = {}  # what changes together, by root
        for variable in node.variables:
            if not variable.pin:
                root = variable.root
                groups[root] = (*groups.get(root, ()), (variable.parameter, variable.target))
        for index in _unsafe_changes(device, node.schema, node.binding, tuple(groups.values())):
            root = list(groups)[index]
            where = f" on {device.name}" if device else ""
            yield root, Reason(Why.NO_KERNEL, root.target.name + where)


@cache
def _unsafe_changes(
    device: Device | None, schema: Schema, before: Binding, changes: tuple[Binding, ...]
) -> list[int]:
    """The changes to refuse, so that any choice among the others keeps a kernel."""
    safe: list[Binding] = []
    unsafe = []
    for index, change in enumerate(changes):
        choices = product(*((other, ()) for other in safe))
        results = (tuple(dict(sum(chosen, before + change)).items()) for chosen in choices)
        if all(_keeps_kernel(device, schema, before, after) for after in results):
            safe.append(change)
        else:
            unsafe.append(index)
    return unsafe


def _keeps_kernel(device: Device | None, schema: Schema, before: Binding, after: Binding) -> bool:
    if device is None:
        return _still_loads(schema, before, after)
    if device.has_kernel(*schema, after):
        return True
    if device.has_kernel(*schema, before):
        return False
    # The node goes to the CPU, or is replaced by its definition. Neither can do much in bfloat16.
    return CPU.has_kernel(*schema, after) or all(f is not BFLOAT16 for _, f in {*after} - {*before})


def _still_loads(schema: Schema, before: Binding, after: Binding) -> bool:
    if schema.op in TYPED_BY_ATTRIBUTE and any(f in HALVES for _, f in {*after} - {*before}):
        return False
    return _runs_on_cpu(schema, after) or not _runs_on_cpu(schema, before)


def _runs_on_cpu(schema: Schema, binding: Binding) -> bool:
    """It puts Casts around a float32 kernel for float16, and verification does so for bfloat16."""
    wide = [(name, FLOAT32 if format in HALVES else format) for name, format in binding]
    return CPU.has_kernel(*schema, binding) or CPU.has_kernel(*schema, wide)


def _float32_operands(graph: Graph, device: Device) -> Iterator[Pin]:
    operators = {op for op, _ in device.float32_only}
    for node in (node for node in graph.nodes if node.op in operators):
        for port in node.inputs:
            variable = port.variable
            if variable and (node.op, variable.parameter) in device.float32_only:
                reason = Reason(Why.FLOAT32_ONLY, f"{node.op} on {device.name}")
                stored = port.value.variable if port.value.tensor else None
                yield from ((v, reason) for v in (variable, stored) if v and v.source is FLOAT32)


def _runtime_faults(graph: Graph) -> Iterator[Pin]:
    """Types that have a kernel, but on which onnxruntime fails all the same."""
    constant, from_shapes = set(graph.stored), set[Value]()
    for node in graph.nodes:
        data = node.data
        if data and constant.issuperset(data):
            constant.update(node.outputs)
        reads_sizes = not from_shapes.isdisjoint(data)
        if node.role is Role.SHAPE or (reads_sizes and node.role is not Role.PRODUCT):
            from_shapes.update(node.outputs)
        if node.schema is None:
            continue
        if node.op == "Range" and reads_sizes:
            reason = Reason(Why.QUIRK, "fails to load a Range over a known size in any other type")
            yield from ((v, reason) for v in node.variables if v.source is INT64)
        elif node.op.startswith("Scatter") and node.role is not Role.MOVE:
            reason = Reason(Why.QUIRK, "cannot scatter with a reduction in 16 bits")
            yield from ((v, reason) for v in node.variables if is_half(v))
        elif node.op in MATMULS and not constant.isdisjoint(data):
            for factor in (value for value in data if value not in constant):
                yield from _fused_transposes(factor, constant)


def _fused_transposes(factor: Value, constant: set[Value]) -> Iterator[Pin]:
    transposes = [node for node in _folded_nodes(factor, constant) if node.op == "Transpose"]
    if len(transposes) > 1 or any(_moves_the_batch(node.permutation) for node in transposes):
        reason = Reason(Why.QUIRK, "crashes when it fuses this with a 16-bit MatMul")
        yield from ((v, reason) for node in transposes for v in node.variables if is_half(v))


def _folded_nodes(value: Value, constant: set[Value]) -> Iterator[Node]:
    """The nodes before a value that the optimizer sees through, last first."""
    for _ in range(MOST_FOLDED):
        node = value.node
        # A node that moves a value and has no schema is the edge of a function, which is inlined.
        if node is None or not (node.op in FOLDED or (node.role is Role.MOVE and not node.schema)):
            return
        varying = [operand for operand in node.data if operand not in constant]
        if len(varying) != 1:
            return
        yield node
        value = varying[0]


def _moves_the_batch(order: tuple[int, ...]) -> bool:
    """Whether the first axis goes into the matrices, as FusedMatMul's transBatch does it."""
    return len(order) > 2 and order[:-2] == tuple(range(1, len(order) - 1))
