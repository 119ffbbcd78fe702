"""Extra nodes that reduce every inner value to a few numbers, which leave as more outputs."""

from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import (
    FunctionProto,
    GraphProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

from narrowcast.formats.onnx.emitter.emitter import Emitter
from narrowcast.formats.onnx.files.functions import key_of
from narrowcast.formats.onnx.files.model import MARKER, cast_node, domain_of, opsets, subgraphs
from narrowcast.formats.onnx.importer.boundaries import state_count
from narrowcast.formats.onnx.importer.scopes import BOUNDARY
from narrowcast.ir.graph import Role, Value
from narrowcast.ir.traversal import is_float
from narrowcast.numeric.formats import FLOAT32, INT64, Format
from narrowcast.storage.tensor import Array

SAMPLES = 64


class Block(NamedTuple):
    """A run of a vector: all sizes, then the largest values, negated least values and samples."""

    values: list[Value]
    measured: list[Value]


class Vector(NamedTuple):
    name: str
    blocks: list[Block]


class Readings(NamedTuple):
    peaks: dict[str, float]
    sizes: dict[str, int]
    samples: dict[str, Array]


class Probes:
    """Gives each value's size and largest magnitude and, if `sampled`, some of its elements.

    Inside a loop, each number is the largest over the iterations. The main graph gets one output
    for each segment, as `cuts` divide it.
    """

    def __init__(self, emitter: Emitter, cuts: Sequence[int], *, sampled: bool) -> None:
        self.emitter, self.editor, self.samples = emitter, emitter.editor, SAMPLES * sampled
        self._count, description = 0, emitter.description
        self._indices = {id(body): index for index, body in enumerate(self.editor.bodies)}
        self._functions = {key_of(f): f for f in self.editor.model.proto.functions}
        self._own: dict[tuple[int, int], list[Value]] = {}  # by body and segment
        for value, place in description.made.items():
            made = value.node and place.node != BOUNDARY
            if made and is_float(value) and value not in description.containers:
                segment = 0 if place.body else bisect(cuts, place.node)
                self._own.setdefault((place.body, segment), []).append(value)
        main = self.editor.model.proto.graph
        spans = enumerate(map(range, (0, *cuts), (*cuts, len(main.node)), strict=False))
        self._vectors = [v for number, span in spans if (v := self._gather(0, number, span))]
        main.output.extend(_declared(vector.name) for vector in self._vectors)

    def read(self, outputs: Mapping[str, Array]) -> Readings:
        found = Readings({}, {}, {})
        for vector in self._vectors:
            rest = outputs[vector.name]
            for values, measured in vector.blocks:
                ends = np.cumsum([len(values), 2 * len(measured), self.samples * len(measured)])
                sizes, extremes, samples, rest = np.split(rest, ends)
                keys = [value.key for value in measured]
                peaks = (
                    np.where(np.isfinite(extremes), extremes, 0).reshape(2, -1).max(0, initial=0)
                )
                found.peaks.update(zip(keys, peaks.tolist(), strict=True))
                found.sizes.update(zip((v.key for v in values), map(int, sizes), strict=True))
                if self.samples:
                    rows = np.column_stack([peaks, samples.reshape(len(keys), self.samples)])
                    rows[~np.isfinite(extremes).reshape(2, -1).all(0), 0] = np.inf
                    found.samples.update(zip(keys, rows, strict=True))
        return found

    def _name(self) -> str:
        self._count += 1
        return f"{MARKER}probe{self._count}"

    def _add(self, nodes: list[NodeProto], op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [name := self._name()], **attributes))
        return name

    def _cast(self, nodes: list[NodeProto], name: str, format: Format) -> str:
        nodes.append(cast_node(name, result := self._name(), format))
        return result

    def _constant(self, body: int, array: Array) -> str:
        nodes: list[NodeProto] = []
        name = self._add(nodes, "Constant", value=numpy_helper.from_array(array))
        self.editor.insert_behind(body, BOUNDARY, nodes)
        return name

    def _zeros(self, body: int, blocks: list[Block]) -> str:
        length = sum(len(values) + (2 + self.samples) * len(more) for values, more in blocks)
        return self._constant(body, np.zeros(length, np.float32))

    def _gather(self, body: int, segment: int = 0, span: range | None = None) -> Vector | None:
        """The numbers of a body, and of the bodies in it."""
        nodes, tail = self.editor.bodies[body].node, list[NodeProto]()
        span = range(len(nodes)) if span is None else span
        parts = [vector for at in span for vector in self._through(body, nodes[at])]
        if values := self._own.get((body, segment)):
            parts.append(self._probe(body, values, tail))
        if not parts:
            return None
        name = self._add(tail, "Concat", *(part.name for part in parts), axis=0)
        self.editor.insert_behind(body, span.stop - 1, tail)
        return Vector(name, [block for part in parts for block in part.blocks])

    def _probe(self, body: int, values: list[Value], tail: list[NodeProto]) -> Vector:
        flat = self._constant(body, np.array([-1], np.int64))
        if self.samples:
            spots = np.random.default_rng(0).uniform(0, 0.999, self.samples).astype(np.float32)
            places, zero = (self._constant(body, x) for x in (spots, np.zeros(1, np.float32)))
        sizes, highs, lows, samples, measured = [], [], [], [], []
        for value in values:
            nodes: list[NodeProto] = []
            name = self._add(nodes, "Reshape", self.emitter.name_of(value), flat)
            sizes.append(self._add(nodes, "Shape", name))
            if not only_rearranged(value):
                measured.append(value)
                if self.emitter.produced(value).carrier is not FLOAT32:
                    name = self._cast(nodes, name, FLOAT32)
                if self.samples:
                    name = self._add(nodes, "Concat", name, zero, axis=0)  # it may be empty
                    spread = self._add(nodes, "Mul", places, self._cast(nodes, sizes[-1], FLOAT32))
                    samples.append(
                        self._add(nodes, "Gather", name, self._cast(nodes, spread, INT64))
                    )
                # Two reductions, as Abs would make a copy of the value.
                highs.append(self._add(nodes, "ReduceMax", name))
                lows.append(self._add(nodes, "ReduceMin", name))
            self.editor.insert_after(value, nodes)
        parts = [self._cast(tail, self._add(tail, "Concat", *sizes, axis=0), FLOAT32), *highs]
        if lows:
            parts.append(self._add(tail, "Neg", self._add(tail, "Concat", *lows, axis=0)))
        name = self._add(tail, "Concat", *parts, *samples, axis=0)
        return Vector(name, [Block(values, measured)])

    def _through(self, body: int, node: NodeProto) -> Iterator[Vector]:
        """Give a node one more output for each body that it runs."""
        if self._functions and (function := self._functions.get(key_of(node))):
            yield from self._through_call(node, function)
        elif node.op_type == "If" and not domain_of(node):
            yield from self._through_branches(node)
        elif node.op_type in ("Loop", "Scan") and not domain_of(node):
            attributes = {attribute.name: attribute for attribute in node.attribute}
            states = state_count(node, attributes, opsets(self.editor.model.proto).get("", 0))
            if states is not None:
                yield from self._through_loop(body, node, attributes["body"].g, states)

    def _extend(self, node: NodeProto, position: int, inner: Vector) -> Vector:
        node.output.extend([""] * (position - len(node.output)))
        node.output.insert(position, name := self._name())
        return Vector(name, inner.blocks)

    def _through_call(self, node: NodeProto, function: FunctionProto) -> Iterator[Vector]:
        if inner := self._gather(self._indices[id(function)]):
            function.output.append(inner.name)
            yield self._extend(node, len(function.output) - 1, inner)

    def _through_branches(self, node: NodeProto) -> Iterator[Vector]:
        branches = subgraphs(node)
        for branch in branches:
            if inner := self._gather(self._indices[id(branch)]):
                for other in branches:
                    index, tail = self._indices[id(other)], list[NodeProto]()
                    result = inner.name if other is branch else self._zeros(index, inner.blocks)
                    other.output.append(_declared(self._add(tail, "Identity", result)))
                    self.editor.insert(index, len(other.node), tail)
                yield self._extend(node, len(branch.output) - 1, inner)

    def _through_loop(
        self, outer: int, node: NodeProto, body: GraphProto, states: int
    ) -> Iterator[Vector]:
        index, tail = self._indices[id(body)], list[NodeProto]()
        if inner := self._gather(index):
            skip_in, skip_out = (2, 1) if node.op_type == "Loop" else (0, 0)
            node.input.insert(skip_in + states, self._zeros(outer, inner.blocks))
            body.input.insert(skip_in + states, _declared(so_far := self._name()))
            largest = self._add(tail, "Max", so_far, inner.name)
            body.output.insert(skip_out + states, _declared(largest))
            self.editor.insert(index, len(body.node), tail)
            yield self._extend(node, states, inner)


def only_rearranged(value: Value) -> bool:
    """Whether the value has no larger element than the one value that it is made from."""
    node = value.node
    return node is not None and node.role is Role.MOVE and len(node.data) == len(node.outputs) == 1


def _declared(name: str) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [None])
