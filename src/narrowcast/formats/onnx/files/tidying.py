"""Mending what sloppy exporters leave, so that the result is valid if the source only ran."""

from collections import Counter
from graphlib import CycleError, TopologicalSorter
from itertools import chain

from onnx import GraphProto, NodeProto

from narrowcast.formats.onnx.files.model import (
    Body,
    OnnxModel,
    bodies,
    defined_names,
    drop,
    input_names,
    output_names,
    subgraphs,
)


def tidy(model: OnnxModel) -> None:
    for body in reversed(bodies(model.proto)):  # children first, as sorting copies them
        _tidy(model, body)


def _tidy(model: OnnxModel, body: Body) -> None:
    nodes, defined = list(body.node), defined_names(body)
    read = list(map(reads, nodes))
    labels = (label for node in nodes for label in (node.name, node.op_type, node.domain))
    texts = chain(defined, labels, output_names(body), [body.name], *read)
    if bytes in map(type, texts):  # protobuf gives bytes for text that is not UTF-8
        raise model.malformed("has a name that is not UTF-8 text")
    _rename_repeated(nodes)
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = {i: [makers[name] for name in names if name in makers] for i, names in enumerate(read)}
    if any(maker >= index for index, found in needs.items() for maker in found):
        try:
            order = list(TopologicalSorter(needs).static_order())
        except CycleError as error:
            output = nodes[error.args[1][0]].output[0]
            raise model.malformed(f"the graph has a cycle, through {output!r}") from error
        del body.node[:]
        body.node.extend(nodes[index] for index in order)
    drop(body.value_info, lambda declared: declared.name not in defined)
    if isinstance(body, GraphProto):
        body.name = body.name or "graph"
        last = {tensor.name: tensor for tensor in body.initializer}  # counts, as in onnxruntime
        drop(body.initializer, lambda tensor: tensor is not last[tensor.name])


def reads(node: NodeProto) -> list[str]:
    """The names that a node or its subgraphs read."""
    names = node.input[:]
    for graph in subgraphs(node):
        own, used = defined_names(graph), chain(*map(reads, graph.node), output_names(graph))
        names += [name for name in used if name not in own]
    return names


def _rename_repeated(nodes: list[NodeProto]) -> None:
    taken, repeats = {node.name for node in nodes}, Counter[str]()
    for node in nodes:
        repeats[name := node.name] += 1
        if name and repeats[name] > 1:
            while (fresh := f"{name}#{repeats[name]}") in taken:
                repeats[name] += 1
            node.name = fresh


def prune(body: Body, kept: set[str]) -> set[str]:
    """Remove what nothing reads, and return the names that are read."""
    read = {*output_names(body), *input_names(body)}

    def is_dead(node: NodeProto) -> bool:
        """Asked of the last node first, so all of its readers are known."""
        if node.output and read.isdisjoint(node.output) and kept.isdisjoint(node.output):
            return True
        read.update(filter(None, node.input), *(prune(graph, kept) for graph in subgraphs(node)))
        return False

    drop(body.node, is_dead)
    if isinstance(body, GraphProto):
        drop(body.initializer, lambda tensor: tensor.name not in read and tensor.name not in kept)
    defined = defined_names(body)
    drop(body.value_info, lambda declared: declared.name not in defined)
    return read
