"""One round of rewrites: they read a described model, and their changes go to a copy of it.

A rewrite only adds nodes and redirects reads. What is left without a reader goes by itself.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from narrowcast.devices import DEVICES
from narrowcast.errors import InputError
from narrowcast.formats.onnx.emitter.builder import Builder, Operand, name_of
from narrowcast.formats.onnx.emitter.editor import Editor
from narrowcast.formats.onnx.files.model import bodies, body_opsets, roots
from narrowcast.formats.onnx.files.tidying import prune
from narrowcast.formats.onnx.importer.graphs import describe
from narrowcast.formats.onnx.importer.scopes import BOUNDARY, Description
from narrowcast.ir.graph import Node, Port, TypeVariable, Value
from narrowcast.ir.traversal import MIXERS, downstream, is_float, is_plain, results
from narrowcast.numeric.formats import FLOAT16, FLOAT32, Format
from narrowcast.options import Overrides, Policy
from narrowcast.planning.analysis import Analysis, Range
from narrowcast.planning.fusions import constants
from narrowcast.planning.overrides import resolve
from narrowcast.planning.rules.exactness import predicted_lengths, predicted_pitches
from narrowcast.results import Rewrite

BROADCASTING = frozenset({"MatMul", "Add", "Sub", "Mul", "Div", "Max", "Where", "Cast"})
DEEPEST = 8  # nodes that a rewrite follows back from a value, which bounds its time
USUAL_ROW = 64  # elements, to guess the size of a reduction's result


class Draft:
    def __init__(
        self, description: Description, policy: Policy, ranges: Mapping[str, Range]
    ) -> None:
        self.description, self.graph, self.policy = description, description.graph, policy
        self.target: Format = policy.targets[FLOAT32]
        self.device = DEVICES[policy.device]
        self.ranges = dict(ranges)  # by `Value.key`; empty if the model was not run
        self.safe: set[str] = set()  # keys; see `Value.safe`
        self.rewrites: list[Rewrite] = []  # of all rounds so far
        self.taken: set[Node] = set()  # by an earlier rewrite of this round
        self.replays = policy.overrides.plan is not None
        self._recorded = {(r.kind, r.subject): r for r in policy.overrides.rewrites}
        self._bodies = bodies(description.model.proto)
        self._opsets = body_opsets(description.model.proto)

    @cached_property
    def editor(self) -> Editor:
        return Editor(self.description)

    @cached_property
    def constants(self) -> set[Value]:
        return constants(self.graph)

    @cached_property
    def activations(self) -> dict[Value, None]:
        """What is made from the results of products and normalizations, as an ordered set."""
        mixed = results(self.graph.nodes_of(*MIXERS))
        return downstream((value for value in mixed if value not in self.constants), is_plain)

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
    def _predicted(self) -> set[str]:
        """The keys of what predicts a length or a pitch, which float32's rounding can change."""
        analysis = Analysis(self.graph, self.policy, stats={})  # the structure tells, not weights
        pins = (*predicted_lengths(analysis), *predicted_pitches(analysis))
        return {value.key for v, _ in pins if v and v.node for value in v.node.outputs}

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
            self.is_operator(node) and node.outputs[0].format is FLOAT32 and not self._spared(node)
            for node in nodes
        )

    def _spared(self, node: Node) -> bool:
        if node in self.taken or self.replays:
            return node in self.taken
        return node in self._named or node.outputs[0].key in self._predicted

    def is_operator(self, node: Node) -> bool:
        """Whether it is an operator of its own, with known attributes, and no body's boundary."""
        place = self.description.made[node.outputs[0]] if node.outputs else None
        if node.opaque or not place or place.node == BOUNDARY:
            return False
        proto = self.proto(node)
        unknown = any(a.ref_attr_name or a.HasField("g") for a in proto.attribute)
        return proto.op_type == node.op and not unknown

    def figure(self, kind: str, subject: str) -> float:
        """Of such a rewrite in the plan that is replayed, or else zero."""
        recorded = self._recorded.get((kind, subject))
        return (recorded and recorded.figure) or 0

    def decide(
        self, kind: str, value: Value, figure: float | None = None, *, wanted: bool = True
    ) -> Rewrite | None:
        """The rewrite to make at a value, if any: the proposed one, or else that of the plan."""
        proposed = Rewrite(kind, value.key, figure) if wanted else None
        if rewrite := self._recorded.get((kind, value.key)) if self.replays else proposed:
            self.rewrites.append(rewrite)
        return rewrite

    def before(self, node: Node) -> Insertion:
        return Insertion(self, node)

    def redirect(self, port: Port, source: Value | str) -> None:
        self.editor.redirect(self.description.read[port], name_of(source))

    def finish(self) -> Draft:
        """The next round, with this one's changes made."""
        made = self.description.made
        # What had no reader before stays, as does what the user has named.
        kept = {value.name for value in made if not value.uses and value.node is None}
        for node in self.graph.nodes:
            if node in self._named or not any(value.uses for value in node.outputs):
                kept.update(value.name for value in node.outputs)
        model = self.editor.finish()
        for root in roots(model.proto):
            prune(root, kept)
        return self.next_round(describe(model, self.policy.targets))

    def next_round(self, description: Description) -> Draft:
        """A new value takes the range of its first operand that has one, unless it is `safe`."""
        draft = Draft(description, self.policy, self.ranges)
        draft.rewrites, draft.safe = self.rewrites.copy(), self.safe.copy()
        draft._predicted = set() if self.replays else self._predicted
        old, ranges = {value.key for value in self.graph.values()}, draft.ranges
        for value in draft.graph.values():
            value.safe, node = value.key in self.safe, value.node
            if not node or value.key in old or not is_float(value):
                continue
            operands = [value] if value.key in ranges else node.data
            if known := [ranges[operand.key] for operand in operands if operand.key in ranges]:
                peak, headroom, _ = known[0]
                size = max(seen.size or 0 for seen in known)
                if node.op.startswith("Reduce") and value.key not in ranges:
                    size = -(-size // USUAL_ROW)
                if value.safe:
                    peak, headroom = min(peak, FLOAT16.max), 1
                ranges[value.key] = Range(peak, headroom, size or None)
        return draft


class Insertion(Builder):
    """Adds nodes in front of `anchor`. Its operands may be values of the graph too."""

    def __init__(self, draft: Draft, anchor: Node) -> None:
        result = anchor.outputs[0]
        stem = draft.proto(anchor).name or result.name
        super().__init__(draft.editor, draft.description.made[result], stem)
        self.draft, self.anchor = draft, anchor

    def add(self, op: str, *operands: Value | Operand, safe: bool = False, **settings: Any) -> str:
        """The result is `safe` if it fits 16 bits on any input."""
        name = super().add(op, *operands, **settings)
        if safe:
            self.draft.safe.add(self.key(name))
        return name

    def constant(self, values: float | np.ndarray) -> str:
        """Each reader gets its own, which can then take that reader's format."""
        name = self.new_constant(values)
        self.draft.safe.add(self.key(name))
        return name

    def expect(self, name: str, like: Value, times: int = 1) -> None:
        """Give a new value the range of another, and so many times its size."""
        if seen := self.draft.ranges.get(like.key):
            self.draft.ranges[self.key(name)] = seen._replace(size=seen.size and seen.size * times)

    def move(self, node: Node) -> None:
        """Bring an earlier node here. Nothing in between may go on reading its results."""
        place = self.draft.description.made[node.outputs[0]]
        self.editor.remove(place)
        self.insert(self.editor.node(place))

    def key(self, name: str) -> str:
        return Value(name, None, scope=self.place.body).key
