"""Finding the rankings, selections and random draws of the main graph."""

from collections.abc import Iterator, Sequence

from narrowcast.formats.onnx.importer.operators import RANDOM
from narrowcast.formats.onnx.importer.scopes import Description
from narrowcast.ir.graph import Node, Operation, Role, Use, Value
from narrowcast.ir.traversal import is_float, is_plain, upstream
from narrowcast.planning.patterns import tests_for_peaks
from narrowcast.verify.runner import Selection

DRAWS_BY_SCORE = ("Bernoulli", "Multinomial")
DEFAULT_AXES = {"ArgMax": 0, "ArgMin": 0, "TopK": -1}


def selections(description: Description) -> list[Selection]:
    graph = description.graph
    filters = [
        port.value
        for node in graph.nodes
        for port in node.inputs
        if node.op == "NonZero" or (node.op == "Compress" and port.use is Use.SETTING)
    ]
    thresholded = upstream(filters, lambda node: is_plain(node) and node.role is not Role.COMPARE)
    found = []
    for nodes in description.steps:
        first = nodes[0]
        peaks = first.operation is Operation.TIE_TEST and tests_for_peaks(first)
        made = [v for node in nodes for v in node.outputs if description.made[v].body == 0]
        scores, results = list(_scores(nodes)), [value for value in made if not is_float(value)]
        if len(nodes) > 1:  # a branch, loop or function counts if all that it gives is a ranking
            roles = {node.role for node in nodes}
            chooses = Role.RANK in roles and Role.PRODUCT not in roles and results == made
        elif first.op in RANDOM - {"Dropout"}:
            chooses, scores, results = True, scores * (first.op in DRAWS_BY_SCORE), made
        else:
            selects = first.role is Role.COMPARE and not thresholded.keys().isdisjoint(made)
            chooses = bool(scores) and (first.role is Role.RANK or selects or peaks)
            results = made if first.op == "Hardmax" else results
        if chooses and results:
            axis = _axis(description, first) if len(nodes) == 1 else None
            peaks, random = peaks and len(scores) == 2, first.op in RANDOM
            found.append(Selection(first.name, scores, results, axis, peaks, random))
    return found


def _axis(description: Description, node: Node) -> int | None:
    if node.op not in DEFAULT_AXES:
        return None
    proto = description.model.proto.graph.node[description.made[node.outputs[0]].node]
    return next((a.i for a in proto.attribute if a.name == "axis"), DEFAULT_AXES[node.op])


def _scores(nodes: Sequence[Node]) -> Iterator[Value]:
    inside = set(nodes)
    ports = (p for node in nodes for p in node.inputs if p.use in (Use.DATA, Use.COORDINATE))
    for value in dict.fromkeys(port.value for port in ports):
        if is_float(value) and not value.tensor and value.node not in inside:
            yield value
