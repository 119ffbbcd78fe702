"""Extra nodes that reduce every inner value to a few numbers, which leave as more outputs."""

from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from narrowcast.formats.onnx.emitter.builder import Builder, integers
from narrowcast.formats.onnx.emitter.emitter import Emitter
from narrowcast.formats.onnx.files.functions import key_of
from narrowcast.formats.onnx.files.model import MARKER, domain_of, subgraphs
from narrowcast.formats.onnx.importer.boundaries import state_count
from narrowcast.formats.onnx.importer.scopes import BOUNDARY, Place
from narrowcast.ir.graph import Role, Value
from narrowcast.ir.traversal import is_float
from narrowcast.numeric.formats import FLOAT32
from narrowcast.storage.tensor import Array

SAMPLES = 64
SPOTS = np.random.default_rng(0).uniform(0, 0.999, SAMPLES).astype(np.float32)  # where they lie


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


class _Behind(Builder):
    """Adds nodes right behind the one at `place`, so that they stay in its segment."""

    def insert(self, node: NodeProto, signature: object = None) -> None:
        self.editor.insert_behind(self.place.body, self.place.node, [node])


class Probes:
    """Gives each value's size and largest magnitude and, if `sampled`, some of its elements.

    Inside a loop, each number is the largest over the iterations. The main graph gets one output
    for each segment, as `cuts` divide it.
    """

    def __init__(self, emitter: Emitter, cuts: Sequence[int], *, sampled: bool) -> None:
        self.emitter, self.editor, self.samples = emitter, emitter.editor, SAMPLES * sampled
        description = emitter.description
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

    def _behind(self, body: int, position: int | None = None) -> Builder:
        """By default, at the body's end."""
        last = len(self.editor.bodies[body].node) - 1
        return _Behind(self.editor, Place(body, last if position is None else position, 0), MARKER)

    def _zeros(self, body: int, blocks: list[Block]) -> str:
        length = sum(len(values) + (2 + self.samples) * len(more) for values, more in blocks)
        return self._behind(body, BOUNDARY).constant(np.zeros(length, np.float32))

    def _gather(self, body: int, segment: int = 0, span: range | None = None) -> Vector | None:
        """The numbers of a body, and of the bodies in it."""
        nodes = self.editor.bodies[body].node
        span = range(len(nodes)) if span is None else span
        parts = [vector for at in span for vector in self._through(body, nodes[at])]
        tail = self._behind(body, span.stop - 1)
        if values := self._own.get((body, segment)):
            parts.append(self._probe(values, tail))
        if not parts:
            return None
        name = tail.add("Concat", *(part.name for part in parts), axis=0)
        return Vector(name, [block for part in parts for block in part.blocks])

    def _probe(self, values: list[Value], tail: Builder) -> Vector:
        head = self._behind(tail.place.body, BOUNDARY)
        flat, zero, spots = head.names([integers(-1), np.zeros(1, np.float32), SPOTS])
        sizes, highs, lows, samples, measured = [], [], [], [], []
        for value in values:
            new = self._behind(tail.place.body, self.emitter.description.made[value].node)
            name = new.add("Reshape", self.emitter.name_of(value), flat)
            sizes.append(new.add("Shape", name))
            if only_rearranged(value):
                continue
            measured.append(value)
            if self.emitter.produced(value).carrier is not FLOAT32:
                name = new.add("Cast", name, to=TensorProto.FLOAT)
            if self.samples:
                name = new.add("Concat", name, zero, axis=0)  # it may be empty
                at = new.add("Mul", spots, new.add("Cast", sizes[-1], to=TensorProto.FLOAT))
                samples.append(new.add("Gather", name, new.add("Cast", at, to=TensorProto.INT64)))
            # Two reductions, as Abs would make a copy of the value.
            highs.append(new.add("ReduceMax", name))
            lows.append(new.add("ReduceMin", name))
        parts = [tail.add("Cast", tail.add("Concat", *sizes, axis=0), to=TensorProto.FLOAT), *highs]
        if lows:
            parts.append(tail.add("Neg", tail.add("Concat", *lows, axis=0)))
        return Vector(tail.add("Concat", *parts, *samples, axis=0), [Block(values, measured)])

    def _through(self, body: int, node: NodeProto) -> Iterator[Vector]:
        """Give a node one more output for each body that it runs."""

        def extended(position: int, inner: Vector) -> Vector:
            node.output.extend([""] * (position - len(node.output)))
            node.output.insert(position, name := self.editor.fresh(body, MARKER))
            return Vector(name, inner.blocks)

        if self._functions and (function := self._functions.get(key_of(node))):
            if inner := self._gather(self._indices[id(function)]):
                function.output.append(inner.name)
                yield extended(len(function.output) - 1, inner)
        elif node.op_type == "If" and not domain_of(node):
            for branch in (branches := subgraphs(node)):
                if inner := self._gather(self._indices[id(branch)]):
                    self._leave_branches(branches, branch, inner)
                    yield extended(len(branch.output) - 1, inner)
        elif node.op_type in ("Loop", "Scan") and not domain_of(node):
            attributes = {attribute.name: attribute for attribute in node.attribute}
            states = state_count(node, attributes, self.editor.opsets[body])
            loop = attributes["body"].g
            if states is not None and (inner := self._gather(index := self._indices[id(loop)])):
                skip_in, skip_out = (2, 1) if node.op_type == "Loop" else (0, 0)
                so_far = self.editor.fresh(index, MARKER)
                node.input.insert(skip_in + states, self._zeros(body, inner.blocks))
                loop.input.insert(skip_in + states, _declared(so_far))
                largest = self._behind(index).add("Max", so_far, inner.name)
                loop.output.insert(skip_out + states, _declared(largest))
                yield extended(states, inner)

    def _leave_branches(self, branches: list[GraphProto], taken: GraphProto, inner: Vector) -> None:
        for branch in branches:
            index = self._indices[id(branch)]
            result = inner.name if branch is taken else self._zeros(index, inner.blocks)
            branch.output.append(_declared(self._behind(index).add("Identity", result)))


def only_rearranged(value: Value) -> bool:
    """Whether the value has no larger element than the one value that it is made from."""
    node = value.node
    return node is not None and node.role is Role.MOVE and len(node.data) == len(node.outputs) == 1


def _declared(name: str) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [None])
