"""Types that the specification allows, but on which onnxruntime fails."""

from narrowcast.numeric.formats import INT64
from narrowcast.onnx.description import Description
from narrowcast.onnx.model import Body
from narrowcast.precision.analysis import is_half, is_plain, upstream
from narrowcast.precision.graph import Node, Role


def avoid_quirks(description: Description, bodies: list[Body]) -> None:
    for node in description.graph.nodes:
        for unit in node.units:
            if node.op == "Range" and unit.source is INT64 and _reads_a_shape(node):
                unit.fixed = "onnxruntime fails to load a Range over a known size in any other type"
            elif node.op == "Transpose" and is_half(unit) and _meets_a_weight(node):
                place = description.made[node.outputs[0]]
                attributes = bodies[place.body].node[place.node].attribute
                if any(_moves_the_batch(list(attribute.ints)) for attribute in attributes):
                    unit.fixed = "onnxruntime crashes when it fuses this in 16 bits with the MatMul"


def _reads_a_shape(node: Node) -> bool:
    return any(v.node and v.node.role is Role.SHAPE for v in upstream(node.data, is_plain))


def _meets_a_weight(node: Node) -> bool:
    readers = (port.node for value in node.outputs for port in value.uses if port.node)
    return any(
        _meets_a_weight(n) if n.op == "Cast" else n.op == "MatMul" and any(v.tensor for v in n.data)
        for n in readers
    )


def _moves_the_batch(order: list[int]) -> bool:
    """Whether the first axis goes into the matrices, as FusedMatMul's transBatch does it."""
    return len(order) > 2 and order[:-2] == list(range(1, len(order) - 1))
