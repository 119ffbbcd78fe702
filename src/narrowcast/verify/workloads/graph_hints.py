"""What the first nodes of a graph say about the sizes and values that an input should have."""

import math
from collections.abc import Collection, Iterator
from contextlib import closing

import numpy as np

from narrowcast.ir.graph import Node, Operation, Port, Role, Use, Value
from narrowcast.ir.traversal import CARRIERS, SCALING, downstream
from narrowcast.storage.tensor import Array, Tensor
from narrowcast.storage.tiles import read_run
from narrowcast.storage.workers import Workspace

SHAPE_KEEPING = SCALING | {Role.CAST, Role.SUBTRACT}
STRIDES = (1, 2, 3, 4, 8)
NORMALIZING = 100  # a divisor at least this large shows the range of the input
SMALL = 4096  # elements of a constant that is worth reading
BLOCK = 1 << 17  # elements of a table that are read at a time
OUTLIERS_OF_A_KIND = 2


def readers(value: Value, through: Collection[Role] = CARRIERS) -> Iterator[Port]:
    """The ports that read a value, or what plain rearranging makes of it."""
    return (port for v in downstream([value], lambda node: node.role in through) for port in v.uses)


def _nodes(value: Value, through: Collection[Role] = CARRIERS) -> Iterator[Node]:
    return (port.node for port in readers(value, through) if port.node)


def first_filter(value: Value) -> tuple[int, ...] | None:
    """The shape of the stored filter that is applied to an input as it comes."""
    found = _first_product(value)
    return found[1] if found and len(found[1]) == len(value.shape or ()) >= 3 else None


def width(value: Value) -> int | None:
    """The size of the last axis, if a stored matrix or vector fixes it."""
    for node in _nodes(value, ()):
        if node.role in (Role.ADD, *SHAPE_KEEPING):
            for shape in (v.tensor.shape for v in node.data if v.tensor):
                if shape and shape[-1] > 1:
                    return shape[-1]
    found = _first_product(value)
    return found[1][0] if found and len(found[1]) == 2 else None


def extents(value: Value) -> Iterator[int]:
    """Sides or lengths at which the first convolution may give one position for each stored one."""
    if not (first_filter(value) and (found := _first_product(value))):
        return
    convolution, (channels, _, *kernel) = found
    nodes = _nodes(convolution.outputs[0], set(Role) - {Role.SOFTMAX})
    for operand in (v for node in nodes if node.role is Role.ADD for v in node.data):
        looked_up = operand.node and operand.node.role is Role.LOOKUP and operand.node.data
        table = (looked_up[0] if looked_up else operand).tensor
        if table and table.count > channels > 0 and table.shape[-1] == channels:
            rows = table.count // channels
            # The graph does not hold strides. Patches have their kernel's, and the rest are tried.
            strides = dict.fromkeys((kernel[-1], *STRIDES))
            yield from ((math.isqrt(rows) if kernel[1:] else rows) * s for s in strides)


def table_rows(value: Value) -> int | None:
    """The length of the shortest table that the value indexes, less any offset on the way."""
    ports = [(p, p.node) for p in readers(value, CARRIERS | {Role.ADD, Role.CLIP}) if p.node]
    rows = [node.terms for port, node in ports if port.use is Use.INDEX and node.terms]
    # A comparison with 0, 1, 2, ... is a look-up that has been spelled out.
    compared = (
        small_constant(v) for _, node in ports if node.role is Role.COMPARE for v in node.data
    )
    rows += [c.size for c in compared if c.size > 2 and (c.ravel() == np.arange(c.size)).all()]
    added = (v for _, node in ports if node.role is Role.ADD for v in node.data)
    offset = sum(np.abs(small_constant(v)).max(initial=0) for v in added)
    return max(min(rows) - int(min(offset, min(rows))), 1) if rows else None


def outlier_tokens(value: Value) -> list[int]:
    """The ids whose embeddings are longest, hold the largest elements, or stand out in one."""
    nodes = (port.node for port in readers(value, CARRIERS | {Role.CLIP}) if port.use is Use.INDEX)
    for node in (node for node in nodes if node and node.data):
        source = node.data[0]
        # A table that is tied to the output layer may be stored with a column for each token.
        turned = bool(source.node and source.node.operation is Operation.TRANSPOSE)
        table = source.node.data[0].tensor if source.node and turned else source.tensor
        shape = table.shape if table and table.format and table.count else ()
        if table and len(shape) == 2 and shape[turned] == node.terms:
            ranked = np.argsort(-_scores(table, turned), kind="stable")[:, :OUTLIERS_OF_A_KIND]
            return list(dict.fromkeys(ranked.T.ravel().tolist()))
    return []


def _scores(table: Tensor, turned: bool) -> Array:
    (rows, size), scores = table.shape, np.zeros((3, table.shape[turned]), np.float32)
    block = max(BLOCK // size, 1 if turned else 64)

    def read(start: int) -> Array:
        """Magnitudes, with a row for each token."""
        assert table.format
        run = read_run(space, table, start * size, min(block, rows - start) * size)
        values = np.abs(np.frombuffer(run, table.format.dtype).astype(np.float32, copy=False))
        return values.reshape(-1, size).T if turned else values.reshape(-1, size)

    with closing(Workspace()) as space, np.errstate(all="ignore"):
        usual = read(max(rows - block, 0) // 2).mean(0)
        for start in range(0, rows, block):
            values, part = read(start), scores if turned else scores[:, start : start + block]
            usual = values.mean(0) if turned else usual
            part[0] += np.einsum("ij,ij->i", values, values)
            part[1] = np.maximum(part[1], values.max(1))
            values *= 1 / (usual + usual.mean() / 100)
            part[2] = np.maximum(part[2], values.max(1))
    return scores


def full_scale(value: Value) -> float | None:
    """A model that starts by dividing by 255 or 32768 expects values of that size."""
    for node in _nodes(value, CARRIERS | {Role.SUBTRACT}):
        for factor in node.data if node.role in SCALING else ():
            peak = float(np.abs(small_constant(factor)).max(initial=0))
            divisor = peak if node.role is Role.DIVIDE else 1 / (peak or 1)
            if NORMALIZING <= divisor <= 1e12:
                return divisor
    return None


def standardization(value: Value) -> tuple[Array, Array | None] | None:
    """The mean that a model takes off its input, and any deviation that it then divides by."""
    for first in _nodes(value, [Role.CAST]):
        if first.role is Role.SUBTRACT and (mean := small_constant(first.data[-1])).size:
            for second in _nodes(first.outputs[0], ()):
                factor = small_constant(second.data[-1]) if second.data else np.empty(0)
                if second.role in SCALING and factor.size and factor.all():
                    return mean, factor if second.role is Role.DIVIDE else 1 / factor
            return mean, None
    return None


def is_read_by(value: Value, *wanted: Role | Operation | Use) -> bool:
    ports = readers(value)
    return any(p.node and {p.use, p.node.role, p.node.operation} & {*wanted} for p in ports)


def small_constant(value: Value) -> Array:
    """The values of a small stored tensor. Empty for anything else."""
    tensor = value.tensor
    if not (tensor and tensor.format and tensor.count <= SMALL):
        return np.empty(0)
    values = tensor.read().astype(float)
    return values if np.isfinite(values).all() else np.empty(0)


def _first_product(value: Value) -> tuple[Node, tuple[int, ...]] | None:
    for node in _nodes(value, SHAPE_KEEPING):
        if node.role is Role.PRODUCT and node.data[1:] and (weight := node.data[1].tensor):
            return node, weight.shape
    return None
