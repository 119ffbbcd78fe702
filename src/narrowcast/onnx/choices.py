"""Rankings and selections, which a near-tie can flip however small the error is.

Their scores are judged in place of their results, and the model under test goes on with the
reference's results, so that everything after them stays comparable.
"""

from narrowcast.onnx.description import Description
from narrowcast.precision.analysis import is_float, is_plain, upstream
from narrowcast.precision.graph import Node, Role, Use, Value


def choices(description: Description) -> list[Node]:
    """The nodes of the main graph that choose by comparing floats."""
    nodes = description.graph.nodes
    filters = [
        port.value
        for node in nodes
        for port in node.inputs
        if node.op == "NonZero" or (node.op == "Compress" and port.use is Use.SETTING)
    ]
    thresholded = upstream(filters, lambda node: is_plain(node) and node.role is not Role.COMPARE)
    return [
        node
        for node in nodes
        if node.role is Role.RANK or (node.role is Role.COMPARE and node.outputs[0] in thresholded)
        if scores(node) and results(node) and description.made[node.outputs[0]].body == 0
    ]


def scores(node: Node) -> list[Value]:
    operands = (port.value for port in node.inputs if port.use in (Use.DATA, Use.COORDINATE))
    return [value for value in operands if is_float(value) and not value.tensor]


def results(node: Node) -> list[Value]:
    return [value for value in node.outputs if node.op == "Hardmax" or not is_float(value)]
