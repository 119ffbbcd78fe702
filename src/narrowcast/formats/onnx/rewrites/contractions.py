"""Splitting a long contraction, for devices that sum in 16 bits.

A MatMul over K terms becomes one batched MatMul over c parts of K/c terms, and a ReduceSum of the
parts. Its squared error is then c times smaller. It moves more bytes, so only the search asks for
it, and only where that is cheaper than computing in float32.
"""

from collections.abc import Iterator, Mapping

from narrowcast.formats.onnx.emitter.builder import integers
from narrowcast.formats.onnx.rewrites.draft import Draft
from narrowcast.ir.graph import Node, Value

KIND = "split"
SHORTEST_PART = 64
VECTOR = 4  # the shaders are fastest if a part's length is a multiple of this


def possible_parts(draft: Draft) -> dict[str, int]:
    """The most parts worth having, by the key of each product's result."""
    found = {}
    for node, length in _contractions(draft):
        sizes = [draft.ranges.get(value.key) for value in (node.data[0], node.outputs[0])]
        a, result = (seen.size if seen and seen.size else 0 for seen in sizes)
        # In 16-bit elements, Casts and a float32 product move 5 * (a + result).
        # A Transpose, the parts and their sum move 3 * a + (2 * parts + 1) * result.
        most = min(2 + a // result if result else 2, length // SHORTEST_PART)
        if fitting := [parts for parts in range(2, most + 1) if length % (parts * VECTOR) == 0]:
            found[node.outputs[0].key] = fitting[-1]
    return found


def split(draft: Draft, wanted: Mapping[str, int] | None = None) -> None:
    """Split the wanted products into so many parts, or else those that a replayed plan split."""
    for node, length in _contractions(draft) if wanted or draft.replays else ():
        result = node.outputs[0]
        count = int((wanted or {}).get(result.key) or draft.figure(KIND, result.key))
        if count > 1 and length % count == 0 and draft.decide(KIND, result, count):
            _split(draft, node, count, length // count)


def _contractions(draft: Draft) -> Iterator[tuple[Node, int]]:
    """The products whose length is the same on any input, with that length."""
    for node in draft.graph.nodes:
        if node.op not in ("MatMul", "Gemm") or not draft.is_free([node]):
            continue
        a, b = node.data[:2]
        rank, other_rank = draft.rank(a) or 0, draft.rank(b) or 0
        usual = {"transA": 0, "alpha": 1, "beta": 1}
        if any(draft.attribute(node, name, value) != value for name, value in usual.items()):
            continue
        axis = -1 if draft.attribute(node, "transB") else -2
        length = _length(a, -1) or _length(b, axis)
        if length and rank >= 2 and other_rank in (2, rank) and a not in draft.constants:
            yield node, length


def _length(value: Value, axis: int) -> int | None:
    return value.shape[axis] if value.shape and len(value.shape) >= 2 else None


def _split(draft: Draft, node: Node, parts: int, length: int) -> None:
    (a, b, *bias), result, new = node.data, node.outputs[0], draft.before(node)
    rank, other_rank = draft.rank(a) or 0, draft.rank(b) or 0
    # In a Reshape, 0 keeps an axis. A matrix gets a batch axis, as onnxruntime crashes on a 16-bit
    # MatMul after a Transpose that moves the first axis.
    rows = [1, -1] if rank == 2 else [0] * (rank - 1)
    first = new.add("Reshape", a, integers(*rows, parts, length))
    axis = len(rows) - 1
    first = new.add("Transpose", first, perm=[*range(axis), axis + 1, axis, axis + 2])
    second = new.add("Transpose", b) if draft.attribute(node, "transB") else b
    columns = _length(b, -2 if draft.attribute(node, "transB") else -1) or -1
    shape = integers(*[0] * (other_rank - 2), parts, length, columns)
    sums = new.add("MatMul", first, new.add("Reshape", second, shape))
    new.expect(sums, result, parts)
    axes = [0, 1] if rank == 2 else [axis]
    if bias:
        total = new.reduce("ReduceSum", sums, axes, safe=True, keepdims=0)
        new.expect(total, result)
        new.replace("Add", total, *bias)
    else:
        operands, settings = new.axes("ReduceSum", axes)
        new.replace("ReduceSum", sums, *operands, keepdims=0, **settings)
        draft.safe.add(result.key)  # it is no long sum
