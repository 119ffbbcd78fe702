"""Mending what sloppy exporters leave, so that the result is valid if the source only ran."""

from graphlib import CycleError, TopologicalSorter
from itertools import chain

from onnx import GraphProto, NodeProto

from narrowcast.errors import InputError
from narrowcast.formats.onnx.files.model import (
    Body,
    OnnxModel,
    bodies,
    input_names,
    nested,
    output_names,
    stored_names,
    subgraphs,
)


def tidy(model: OnnxModel) -> None:
    parts = bodies(model.proto)
    for body in reversed(parts):  # children first, as sorting copies them
        # Reading from protobuf is slow, so each node is read once.
        nodes = list(body.node)
        names, made = [node.name for node in nodes], [node.output[:] for node in nodes]
        read = [reads(node) if len(parts) > 1 else node.input[:] for node in nodes]
        defined = {*input_names(body), *stored_names(body), *chain(*made)}
        operators = {node.op_type for node in nodes} | {node.domain for node in nodes}
        texts = chain(defined, names, operators, output_names(body), [body.name], *read)
        if bytes in set(map(type, texts)):  # protobuf gives bytes for text that is not UTF-8
            cause = "has a name that is not UTF-8 text"
            raise InputError(f"{model.name}: {cause}; export the model again")
        _rename_repeated_nodes(nodes, names)
        _sort(body, read, made, model.name)
        for index in reversed(range(len(body.value_info))):
            if body.value_info[index].name not in defined:
                del body.value_info[index]
        if isinstance(body, GraphProto):
            body.name = body.name or "graph"
            _drop_shadowed_initializers(body)


def reads(node: NodeProto) -> list[str]:
    """The names that a node or its subgraphs read."""
    names = node.input[:]
    for graph in subgraphs(node) if node.attribute else ():
        inside = list(nested(graph))
        own = {name for body in inside for name in (*input_names(body), *stored_names(body))}
        own.update(name for body in inside for inner in body.node for name in inner.output)
        used = [name for body in inside for inner in body.node for name in inner.input]
        used += [name for body in inside for name in output_names(body)]
        names += [name for name in used if name not in own]
    return names


def _rename_repeated_nodes(nodes: list[NodeProto], names: list[str]) -> None:
    names = list(filter(None, names))
    taken = set(names)
    if len(taken) == len(names):
        return
    repeats: dict[str, int] = {}
    for node in nodes:
        name = node.name
        repeats[name] = repeats.get(name, 0) + 1
        if name and repeats[name] > 1:
            while (fresh := f"{name}#{repeats[name]}") in taken:
                repeats[name] += 1
            node.name = fresh


def _sort(body: Body, read: list[list[str]], made: list[list[str]], source: str) -> None:
    """Put each node after those whose results it reads."""
    makers = {name: index for index, names in enumerate(made) for name in names if name}
    if all(makers.get(name, -1) < index for index, names in enumerate(read) for name in names):
        return
    nodes = list(body.node)
    needs = {i: [makers[name] for name in names if name in makers] for i, names in enumerate(read)}
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        output = nodes[error.args[1][0]].output[0]
        raise InputError(
            f"{source}: the graph has a cycle, through {output!r}; export the model again"
        ) from error
    del body.node[:]
    body.node.extend(nodes[index] for index in order)


def _drop_shadowed_initializers(graph: GraphProto) -> None:
    seen = set()
    for index in reversed(range(len(graph.initializer))):  # as in onnxruntime, the last one counts
        if (name := graph.initializer[index].name) in seen:
            del graph.initializer[index]
        seen.add(name)


def prune(body: Body, kept: set[str]) -> set[str]:
    """Remove what nothing reads, and return the names that are read."""
    read = {*output_names(body), *input_names(body)}
    gone = set[str]()
    for index in reversed(range(len(body.node))):
        node = body.node[index]
        if node.output and read.isdisjoint(node.output) and kept.isdisjoint(node.output):
            gone.update(node.output)
            del body.node[index]
            continue
        read.update(filter(None, node.input))
        for graph in subgraphs(node) if node.attribute else ():
            read |= prune(graph, kept)
    stored = body.initializer if isinstance(body, GraphProto) else []
    gone.update(t.name for t in stored if t.name not in read and t.name not in kept)
    for entries in (stored, body.value_info):
        for index in reversed(range(len(entries))):
            if entries[index].name in gone:
                del entries[index]
    return read
