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
from narrowcast.formats.onnx.emitter.builder import Builder, Operand
from narrowcast.formats.onnx.emitter.editor import Editor
from narrowcast.formats.onnx.files.model import OnnxModel, bodies, body_opsets, roots
from narrowcast.formats.onnx.files.tidying import prune
from narrowcast.formats.onnx.importer.graphs import describe
from narrowcast.formats.onnx.importer.scopes import BOUNDARY, Description
from narrowcast.ir.graph import Node, Port, TypeVariable, Value
from narrowcast.ir.traversal import MIXERS, downstream, is_plain
from narrowcast.numeric.formats import FLOAT32, Format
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
        self.safe = {value.key for value in self.graph.values() if value.safe}
        self.rewrites: list[Rewrite] = []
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
        mixed = (v for node in self.graph.nodes if node.role in MIXERS for v in node.outputs)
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
            node not in self.taken
            and self.is_operator(node)
            and node.outputs[0].format is FLOAT32
            and (
                self.replays or not (node in self._named or node.outputs[0].key in self._predicted)
            )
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

    def before(self, node: Node) -> Insertion:
        return Insertion(self, node)

    def redirect(self, port: Port, name: str) -> None:
        self.editor.redirect(self.description.read[port], name)

    def finish(self) -> OnnxModel:
        made = self.description.made
        # What had no reader before stays, as does what the user has named.
        kept = {value.name for value in made if not value.uses and value.node is None}
        for node in self.graph.nodes:
            if node in self._named or not any(value.uses for value in node.outputs):
                kept.update(value.name for value in node.outputs)
        model = self.editor.finish()
        for root in roots(model.proto):
            prune(root, kept)
        return model

    def followed_by(self, model: OnnxModel) -> Draft:
        """The next round, on a changed copy of this round's model."""
        description, keys = describe(model, self.policy.targets), set()
        for value in description.graph.values():
            keys.add(value.key)
            value.safe = value.key in self.safe
        ranges = {key: seen for key, seen in self.ranges.items() if key in keys}
        draft = Draft(description, self.policy, ranges)
        if not self.replays:
            draft._predicted = self._predicted
        return draft


class Insertion(Builder):
    """Adds nodes in front of `anchor`, and tells the planner what to expect of their results."""

    def __init__(self, draft: Draft, anchor: Node) -> None:
        result = anchor.outputs[0]
        stem = draft.proto(anchor).name or result.name
        super().__init__(draft.editor, draft.description.made[result], stem)
        self.draft, self.anchor = draft, anchor

    def add(
        self,
        op: str,
        *operands: Value | Operand,
        like: Value | None = None,
        peak: float | None = None,
        factor: float = 1,
        safe: bool = False,
        **attributes: Any,
    ) -> str:
        """The result has the range of `like`, or else of its largest operand, times `factor`.

        A `peak` is a bound that holds on any input. For `safe`, see `Value.safe`.
        """
        name, ranges = super().add(op, *map(name_of, operands), **attributes), self.draft.ranges
        keys = (self.key(x) for x in ([like] if like else operands) if isinstance(x, Value | str))
        if known := [ranges[key] for key in keys if key in ranges]:
            seen = max(known, key=lambda found: found.peak * found.headroom)
            size = max(found.size or 0 for found in known)
            size = -(-size // USUAL_ROW) if op.startswith("Reduce") and not like else size
            numbers = [abs(number) for number in operands if isinstance(number, float) and not like]
            seen = seen._replace(peak=max([seen.peak * factor, *numbers]), size=size or None)
            ranges[self.key(name)] = seen if peak is None else seen._replace(peak=peak, headroom=1)
        if safe:
            self.draft.safe.add(self.key(name))
        return name

    def replace(self, op: str, *operands: Value | Operand, **attributes: Any) -> None:
        super().replace(op, *map(name_of, operands), **attributes)

    def constant(self, values: float | np.ndarray) -> str:
        """Each reader gets its own, which can then take that reader's format."""
        name = self.new_constant(values)
        self.draft.safe.add(self.key(name))
        return name

    def move(self, node: Node) -> None:
        """Bring an earlier node here. Nothing in between may go on reading its results."""
        place = self.draft.description.made[node.outputs[0]]
        self.editor.remove(place)
        self.insert(self.editor.node(place))

    def key(self, value: Value | str) -> str:
        return (Value(value, None, scope=self.place.body) if isinstance(value, str) else value).key


def name_of[T](operand: Value | T) -> str | T:
    return operand.name if isinstance(operand, Value) else operand
