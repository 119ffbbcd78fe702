"""One round of rewrites: they read a described model, and their changes go to a copy of it.

A rewrite only adds nodes and redirects reads. What is left without a reader goes by itself.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt
from onnx import FunctionProto, GraphProto, NodeProto, TensorProto, helper, numpy_helper

from narrowcast.devices import DEVICES
from narrowcast.errors import InputError
from narrowcast.formats.onnx.emitter.editor import Editor
from narrowcast.formats.onnx.files.model import (
    Body,
    OnnxModel,
    bodies,
    input_names,
    nested,
    opsets,
    output_names,
    roots,
    subgraphs,
)
from narrowcast.formats.onnx.importer.scopes import BOUNDARY, Description
from narrowcast.ir.graph import Node, Port, TypeVariable, Value
from narrowcast.ir.traversal import MIXERS, downstream, is_plain
from narrowcast.numeric.formats import FLOAT32, Format
from narrowcast.options import Overrides, Policy
from narrowcast.planning.analysis import Analysis, Range
from narrowcast.planning.overrides import resolve
from narrowcast.planning.rules.exactness import predicted_lengths, predicted_pitches, rounds
from narrowcast.planning.traffic import constants
from narrowcast.results import Rewrite

AXES_AS_INPUT = 18  # the opset from which reductions take their axes as an input
BROADCASTING = frozenset({"MatMul", "Add", "Sub", "Mul", "Div", "Max", "Where", "Cast"})
DEEPEST = 8  # nodes to go back through for a rank
USUAL_ROW = 64  # elements, to guess the size of a reduction's result

type Operand = Value | str | float | np.ndarray[Any, Any]  # a name, or a number for a new constant


class Draft:
    def __init__(
        self, description: Description, policy: Policy, ranges: Mapping[str, Range]
    ) -> None:
        self.description, self.graph, self.policy = description, description.graph, policy
        self.target: Format = policy.targets[FLOAT32]
        self.device = DEVICES[policy.device]
        self.ranges = dict(ranges)  # by `Value.key`; empty if the model was not run
        self.safe = {value.key for value in self.graph.values() if value.safe}
        self.rewrites: list[Rewrite] = []
        self.taken: set[Node] = set()  # by an earlier rewrite of this round
        self.replays = policy.overrides.plan is not None
        self._recorded = {(r.kind, r.subject): r for r in policy.overrides.rewrites}
        self._builders: dict[int, Builder] = {}

    @cached_property
    def editor(self) -> Editor:
        return Editor(self.description)

    @cached_property
    def constants(self) -> set[Value]:
        return constants(self.graph)

    @cached_property
    def activations(self) -> dict[Value, None]:
        """What is made from the results of products and normalizations, as an ordered set."""
        mixed = (v for node in self.graph.nodes if node.role in MIXERS for v in node.outputs)
        return downstream((value for value in mixed if value not in self.constants), is_plain)

    @cached_property
    def _bodies(self) -> list[Body]:
        return bodies(self.description.model.proto)

    @cached_property
    def _opsets(self) -> list[int]:
        proto = self.description.model.proto
        return [
            (opsets(proto) | (opsets(root) if isinstance(root, FunctionProto) else {})).get("", 0)
            for root in roots(proto)
            for _ in nested(root)
        ]

    @cached_property
    def _named(self) -> set[Node]:
        """The nodes that the user's options name. A name may also be that of a rewrite's node."""
        given, named = self.policy.overrides, set[TypeVariable]()
        options: list[dict[str, Any]] = [{"keep": (glob,)} for glob in given.keep + given.force]
        for option in options + [{"keep_op": (glob,)} for glob in given.keep_op]:
            with suppress(InputError):
                named.update(resolve(self.graph, Overrides(**option), {}).pins)
        return {v.node for v in self.graph.variables if v.node and v.root in named}

    @cached_property
    def _predictors(self) -> set[Node]:
        """The nodes that predict a length or a pitch, which even float32's rounding can change."""
        nodes = (node for node in self.graph.nodes if node.op == "CumSum" or rounds(node))
        if not any(value in self.activations for node in nodes for value in node.data):
            return set()  # an analysis reads all weights
        analysis = Analysis(self.graph, self.policy)
        pins = (*predicted_lengths(analysis), *predicted_pitches(analysis))
        return {variable.node for variable, _ in pins if variable and variable.node}

    def proto(self, node: Node) -> NodeProto:
        place = self.description.made[node.outputs[0]]
        return self._bodies[place.body].node[place.node]

    def opset(self, node: Node) -> int:
        return self._opsets[node.outputs[0].scope]

    def attribute(self, node: Node, name: str, default: Any = None) -> Any:
        found = (a for a in self.proto(node).attribute if a.name == name)
        return next(map(helper.get_attribute_value, found), default)

    def rank(self, value: Value, depth: int = DEEPEST) -> int | None:
        """ONNX's inference loses it at a Reshape to a computed shape, in older opsets."""
        node = value.node
        if value.shape is not None or not (node and depth and self.is_operator(node)):
            return None if value.shape is None else len(value.shape)
        if node.op == "Transpose":
            return len(self.attribute(node, "perm", ())) or None
        if node.op == "Reshape" and len(node.inputs) > 1:
            return next(iter(node.inputs[1].value.shape or ()), None)
        if node.op not in BROADCASTING:
            return None
        ranks = [self.rank(port.value, depth - 1) for port in node.inputs]
        unknown = None in ranks or (node.op == "MatMul" and 1 in ranks)
        return None if unknown else max(rank or 0 for rank in ranks)

    def is_free(self, nodes: Iterable[Node]) -> bool:
        """Whether the nodes are plain float32 ones of one body, which the user has not named."""
        nodes = list(nodes)
        return len({value.scope for node in nodes for value in node.outputs}) == 1 and all(
            (self.replays or not (node in self._named or node in self._predictors))
            and node not in self.taken
            and self.is_operator(node)
            and node.outputs[0].format is FLOAT32
            for node in nodes
        )

    def is_operator(self, node: Node) -> bool:
        """Whether it is an operator of its own, with known attributes, and no body's boundary."""
        place = self.description.made[node.outputs[0]] if node.outputs else None
        if node.opaque or not place or place.node == BOUNDARY:
            return False
        proto = self.proto(node)
        unknown = any(a.ref_attr_name or a.HasField("g") for a in proto.attribute)
        return proto.op_type == node.op and not unknown

    def recorded(self, kind: str, subject: str) -> Rewrite | None:
        """What the plan that is replayed says."""
        return self._recorded.get((kind, subject))

    def decide(
        self, kind: str, value: Value, figure: float | None = None, *, wanted: bool = True
    ) -> Rewrite | None:
        """The rewrite to make at a value, if any: the proposed one, or else that of the plan."""
        proposed = Rewrite(kind, value.key, figure) if wanted else None
        if rewrite := self.recorded(kind, value.key) if self.replays else proposed:
            self.rewrites.append(rewrite)
        return rewrite

    def before(self, node: Node) -> Builder:
        """Adds nodes in front of this one. Within a body, go through the nodes in their order."""
        place = self.description.made[node.outputs[0]]
        if place.body not in self._builders:
            self._builders[place.body] = Builder(self, place.body)
        builder = self._builders[place.body]
        builder.position, builder.anchor = place.node, node
        return builder

    def redirect(self, port: Port, name: str) -> None:
        self.editor.redirect(self.description.read[port], name)

    def overwrite(self, initializer: Value, data: bytes) -> None:
        self.editor.model.store(self._initializers[initializer.scope, initializer.name], data)

    @cached_property
    def _initializers(self) -> dict[tuple[int, str], TensorProto]:
        return {
            (index, tensor.name): tensor
            for index, body in enumerate(self.editor.bodies)
            if isinstance(body, GraphProto)
            for tensor in (*body.initializer, *(s.values for s in body.sparse_initializer))
        }

    def finish(self) -> OnnxModel:
        made = self.description.made
        # What had no reader before stays, as does what the user has named.
        kept = {value.name for value in made if not value.uses and value.node is None}
        for node in self.graph.nodes:
            if node in self._named or not any(value.uses for value in node.outputs):
                kept.update(value.name for value in node.outputs)
        model = self.editor.finish()
        for root in roots(model.proto):
            _prune(root, kept)
        return model


class Builder:
    """Adds nodes to one body. The same node is not added twice, so layers share their masks."""

    position: int
    anchor: Node  # gives the new nodes their place, and the start of their names

    def __init__(self, draft: Draft, body: int) -> None:
        self.draft, self.body = draft, body
        self._added: dict[object, tuple[int, str]] = {}
        self._keys: dict[str, str] = {}  # of the values that may lie in an outer body

    def add(
        self,
        op: str,
        *operands: Operand,
        like: Value | None = None,
        peak: float | None = None,
        factor: float = 1,
        safe: bool = False,
        **attributes: Any,
    ) -> str:
        """Add a node, and return the name of its result.

        The result has the range of `like`, or else of its largest operand, times `factor`.
        A `peak` is a bound that holds on any input.
        If the result is `safe`, no static rule pins what reads it, nor the node for its own sake.
        """
        signature = op, *map(_identity, operands), repr(attributes)
        position, name = self._added.get(signature, (self.position + 1, ""))
        if position <= self.position:
            return name
        inputs = [self._name(operand, safe) for operand in operands]
        name = self._fresh(op)
        self._insert(helper.make_node(op, inputs, [name], self._fresh(f"{op}_node"), **attributes))
        self._added[signature] = self.position, name
        keys = [like.key] if like else map(self._key, inputs)
        if known := [self.draft.ranges[key] for key in keys if key in self.draft.ranges]:
            seen = max(known, key=lambda found: found.peak * found.headroom)
            size = max(found.size or 0 for found in known)
            size = -(-size // USUAL_ROW) if op.startswith("Reduce") and not like else size
            numbers = [abs(number) for number in operands if isinstance(number, float) and not like]
            seen = seen._replace(peak=max([seen.peak * factor, *numbers]))
            seen = seen if peak is None else seen._replace(peak=peak, headroom=1)
            self.draft.ranges[self._key(name)] = seen._replace(size=size or None)
        if safe:
            self.draft.safe.add(self._key(name))
        return name

    def reduce(self, op: str, operand: Operand, axes: list[int], **settings: Any) -> str:
        """A reduction that keeps its axes."""
        if self.draft.opset(self.anchor) >= AXES_AS_INPUT:
            return self.add(op, operand, np.array(axes, np.int64), **settings)
        return self.add(op, operand, axes=axes, **settings)

    def replace(self, value: Value, op: str, *operands: Operand, **attributes: Any) -> None:
        """Make the value by another node, which takes the place and the name of its own."""
        assert value.node is self.anchor
        inputs = [self._name(operand, safe=False) for operand in operands]
        name = self.draft.proto(self.anchor).name or None
        self.draft.editor.remove(self.draft.description.made[value])
        self._insert(helper.make_node(op, inputs, [value.name], name, **attributes))

    def move(self, node: Node) -> None:
        """Bring an earlier node here. Nothing in between may go on reading its results."""
        place = self.draft.description.made[node.outputs[0]]
        self.draft.editor.remove(place)
        self._insert(self.draft.editor.node(place))

    def constant(self, values: npt.ArrayLike, *, safe: bool = False) -> str:
        """Python's floats become float32."""
        array = values if isinstance(values, np.ndarray) else np.array(values, np.float32)
        name = self._fresh("constant")
        self._insert(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array)))
        if safe:
            self.draft.safe.add(self._key(name))
        return name

    def _name(self, operand: Operand, safe: bool) -> str:
        if isinstance(operand, str):
            return operand
        if isinstance(operand, Value):
            self._keys[operand.name] = operand.key
            return operand.name
        return self.constant(operand, safe=safe)

    def _key(self, name: str) -> str:
        return self._keys.get(name) or Value(name, None, scope=self.body).key

    def _fresh(self, suffix: str) -> str:
        stem = self.draft.proto(self.anchor).name or self.anchor.outputs[0].name
        return self.draft.editor.fresh(self.body, f"{stem}/{suffix}")

    def _insert(self, node: NodeProto) -> None:
        self.draft.editor.insert(self.body, self.position, [node])


def _identity(operand: Operand) -> object:
    if isinstance(operand, np.ndarray):
        return operand.shape, operand.dtype, operand.tobytes()
    return operand.name if isinstance(operand, Value) else operand


def _prune(body: Body, kept: set[str]) -> set[str]:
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
            read |= _prune(graph, kept)
    stored = body.initializer if isinstance(body, GraphProto) else []
    gone.update(t.name for t in stored if t.name not in read and t.name not in kept)
    for entries in (stored, body.value_info):
        for index in reversed(range(len(entries))):
            if entries[index].name in gone:
                del entries[index]
    return read
