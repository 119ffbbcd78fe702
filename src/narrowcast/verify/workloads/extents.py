"""Values for the small inputs that decide a size, such as a Range's limit or a Reshape's shape.

Few values let such a model run, and they mostly give a size that the graph states elsewhere.
"""

import math
from collections.abc import Iterator
from itertools import islice, product

import numpy as np

from narrowcast.ir.graph import Graph, Port, Role, Use
from narrowcast.ir.traversal import CARRIERS
from narrowcast.storage.tensor import Array
from narrowcast.verify.workloads.episodes import Feeds, Input, Original
from narrowcast.verify.workloads.graph_hints import readers, small_constant

LONGEST = 8  # elements of such an input
MOST_VALUES, MOST_GUESSES = 12, 96  # for declared input, and for all together


def guesses(model: Original) -> Iterator[Feeds]:
    options = {
        declared.name: list(islice(values, MOST_VALUES))
        for declared in model.inputs
        if (values := _values(declared, model.graph))
    }
    if options:
        combinations = islice(product(*options.values()), MOST_GUESSES)
        yield from (dict(zip(options, chosen, strict=True)) for chosen in combinations)


def _values(declared: Input, graph: Graph) -> Iterator[Array] | None:
    shape = [dim for dim in declared.dims or () if isinstance(dim, int)]
    if (
        declared.dims is None
        or len(shape) < len(declared.dims)
        or not 0 < math.prod(shape) <= LONGEST
    ):
        return None
    ports = readers(declared.value, CARRIERS | {Role.ROUND})
    port = next((p for p in ports if p.use in (Use.SIZE, Use.BOUND) or _is_limit(p)), None)
    if port is None or declared.dtype.kind not in "fi":
        return None
    found = dict.fromkeys(_candidates(port, math.prod(shape), graph, declared.dtype.kind == "f"))
    return (np.reshape(values, shape).astype(declared.dtype) for values in found)


def _is_limit(port: Port) -> bool:
    return port.node is not None and port.node.role is Role.RANGE and port in port.node.inputs[1:2]


def _candidates(port: Port, count: int, graph: Graph, floats: bool) -> Iterator[tuple[float, ...]]:
    assert port.node
    near = (*port.node.outputs, *(p.value for p in graph.outputs), *graph.inputs, *graph.stored)
    shapes = [tuple(size or 1 for size in value.shape) for value in near if value.shape]
    sizes = [size for shape in shapes for size in reversed(shape) if size > 1]
    if _is_limit(port):
        start, _, step = (small_constant(p.value).sum() for p in port.node.inputs)
        # Half a step short, so that rounding cannot add an element.
        yield from ((start + (size - floats / 2) * (step or 1),) * count for size in sizes)
    elif floats:  # the scales of a Resize
        yield from ((1,) * (count - n) + (k,) * n for k in (1, 2, 4) for n in (min(count, 2), 1))
    else:
        yield from (shape for shape in shapes if len(shape) == count)
        yield from ((-1,) * (count > 1) + (1,) * (count - 2) + (size,) for size in sizes)
        yield (0,) * count
