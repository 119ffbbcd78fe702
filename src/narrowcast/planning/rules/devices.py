"""The limits of the device that a result is for. Not even --force lifts these pins.

1. A node never loses a kernel: what ran on the device stays there, and what ran at all still runs.
   Nor does it get one that is faulty.
2. Every result still loads on the CPU provider, on which all others fall back.
3. A device that gains nothing from computing in 16 bits only stores in them.
"""

from collections.abc import Iterator
from functools import cache
from itertools import product

from narrowcast.devices import CPU, Binding, Device
from narrowcast.devices.effects import Effect
from narrowcast.ir.graph import Graph, Node, Operation, Role, Schema, TypeVariable
from narrowcast.ir.traversal import SCALING, downstream, makers, results, upstream
from narrowcast.numeric.formats import BFLOAT16, FLOAT16, FLOAT32, HALVES, INT64
from narrowcast.planning.analysis import Analysis, Pin, is_half
from narrowcast.planning.fusions import constants
from narrowcast.reasons import Reason, Why

LAST_EXACT = 2 ** (FLOAT16.mantissa_bits + 1)  # of the whole numbers in float16
WHY_AVOIDED = {Effect.FAULTY: Why.FAULTY_KERNEL, Effect.UNEMULATED: Why.UNEMULATED_KERNEL}


def limits(analysis: Analysis) -> Iterator[Pin]:
    graph, device = analysis.graph, analysis.device
    yield from _lost_kernels(graph, None)
    yield from _avoided_kernels(graph, CPU, Effect.FAULTY)
    yield from _optimizer_faults(graph)
    if analysis.policy.overrides.plan is not None:
        return  # a plan has chosen for its own device already
    if not device.computes_narrow:
        narrowing = (v for v in graph.variables if is_half(v) and v.target.bits < v.source.bits)
        yield from ((v, Reason(Why.NO_FASTER, device.name)) for v in narrowing if v.node)
    yield from _lost_kernels(graph, device)
    yield from _avoided_kernels(graph, device, Effect.UNEMULATED)
    yield from long_axes(graph, device)
    for other in (device, *device.also):
        yield from _avoided_kernels(graph, other, Effect.FAULTY)


def long_axes(graph: Graph, device: Device) -> Iterator[Pin]:
    """The kernels that hold positions in float16, where an axis may be too long for that."""
    for node in graph.nodes:
        if Effect.POSITIONS in device.effects(node) and not _is_short(node):
            reason = Reason(Why.LONG_AXIS, device.name)
            yield from ((v, reason) for v in node.variables if v.target is FLOAT16)


def _avoided_kernels(graph: Graph, device: Device, effect: Effect) -> Iterator[Pin]:
    reason = Reason(WHY_AVOIDED[effect], device.name)
    for node in (node for node in graph.nodes if effect in device.effects(node)):
        yield from ((variable, reason) for variable in node.variables if is_half(variable))


def _is_short(convolution: Node) -> bool:
    """Whether float16 holds every position along its spatial axes, whatever the inputs are."""
    shapes = [value.shape for value in (convolution.data[0], convolution.outputs[0])]
    return all(
        shape and all(size is not None and size <= LAST_EXACT for size in shape[2:])
        for shape in shapes
    )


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
        return _runs_on_cpu(schema, after) or not _runs_on_cpu(schema, before)
    if device.has_kernel(*schema, after):
        return True
    if device.has_kernel(*schema, before):
        return False
    # The node goes to the CPU, or is replaced by its definition. Neither can do much in bfloat16.
    return CPU.has_kernel(*schema, after) or all(f is not BFLOAT16 for _, f in {*after} - {*before})


def _runs_on_cpu(schema: Schema, binding: Binding) -> bool:
    """It puts Casts around a float32 kernel for float16, and verification does so for bfloat16."""
    wide = tuple((name, FLOAT32 if format in HALVES else format) for name, format in binding)
    return CPU.has_kernel(*schema, binding) or CPU.has_kernel(*schema, wide)


def _optimizer_faults(graph: Graph) -> Iterator[Pin]:
    """Types that have a kernel, but on which onnxruntime's optimizer fails."""
    constant = constants(graph)

    def folds(node: Node) -> bool:
        """Whether the optimizer removes the node, or folds it into the MatMul that follows."""
        removable = node.is_a(Operation.TRANSPOSE, Operation.IDENTITY, Role.CAST, *SCALING)
        return removable and sum(value not in constant for value in node.data) == 1

    shapes = results(graph.nodes_of(Role.SHAPE))
    for node in makers(downstream(shapes, lambda node: node.role is not Role.PRODUCT)):
        if node.role is Role.RANGE:
            reason = Reason(Why.QUIRK, "fails to load a Range over a known size in any other type")
            yield from ((v, reason) for v in node.variables if v.source is INT64)
    reason = Reason(Why.QUIRK, "crashes when it fuses this with a 16-bit MatMul")
    for node in graph.nodes_of(Operation.MATMUL):
        for factor in node.data[:2] if node.schema and constant.intersection(node.data) else ():
            folded = filter(folds, makers(upstream([factor], folds)))
            transposes = [node for node in folded if node.operation is Operation.TRANSPOSE]
            if len(transposes) > 1 or any(_moves_the_batch(n.permutation) for n in transposes):
                yield from ((v, reason) for n in transposes for v in n.variables if is_half(v))


def _moves_the_batch(order: tuple[int, ...]) -> bool:
    """Whether the first axis goes into the matrices, as FusedMatMul's transBatch does it."""
    return len(order) > 2 and order[:-2] == tuple(range(1, len(order) - 1))
