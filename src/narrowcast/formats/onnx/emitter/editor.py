"""Changes to a copy of a described model. Insertions wait until the end, so places stay valid."""

from collections import defaultdict
from collections.abc import Iterable, MutableSequence

from onnx import FunctionProto, GraphProto, NodeProto

from narrowcast.formats.onnx.files.model import (
    OnnxModel,
    bodies,
    body_opsets,
    defined_names,
    nested,
    opsets,
    roots,
)
from narrowcast.formats.onnx.importer.scopes import BOUNDARY, Description, Place
from narrowcast.ir.graph import Value

# For a body that has no standard operator until a Cast is added.
DEFAULT_OPSET, DEFAULT_IR_VERSION = 13, 7


class Editor:
    def __init__(self, description: Description) -> None:
        self.description, self.model = description, description.model.copy()
        self.bodies = bodies(self.model.proto)
        self._roots: list[int] = []  # the main graph or function that each body lies in
        for root in roots(self.model.proto):
            self._roots += [len(self._roots)] * len(list(nested(root)))
        self.opsets = body_opsets(self.model.proto)
        # The position and the result of each node that a `Builder` has added, by body and signature
        self.added: dict[tuple[int, object], tuple[int, str]] = {}
        self._taken: dict[int, dict[str, int]] = defaultdict(dict)
        for root_index, body in zip(self._roots, self.bodies, strict=True):
            names = defined_names(body).union(node.name for node in body.node)
            self._taken[root_index].update(dict.fromkeys(names, 0))
        # By body. Slot 2p is just before node p, and slot 2p - 1 just after the node before it.
        self._inserted: dict[int, dict[int, list[NodeProto]]] = defaultdict(dict)
        self._removed: set[tuple[int, int]] = set()
        # After `finish`: where each node of the main graph now starts, with what was put before it.
        self.starts: list[int] = list(range(len(self.bodies[0].node)))

    def node(self, place: Place) -> NodeProto:
        return self.bodies[place.body].node[place.node]

    def fresh(self, body: int, name: str) -> str:
        """A name like `name` that no value or node near the body has."""
        taken, unique = self._taken[self._roots[body]], name
        while unique in taken:
            taken[name] += 1
            unique = f"{name}_{taken[name]}"
        taken[unique] = 0
        return unique

    def insert(self, body: int, position: int, nodes: Iterable[NodeProto]) -> None:
        """Add nodes before the node at `position`."""
        self._inserted[body].setdefault(2 * position, []).extend(nodes)

    def insert_behind(self, body: int, position: int, nodes: Iterable[NodeProto]) -> None:
        self._inserted[body].setdefault(2 * position + 1, []).extend(nodes)

    def insert_after(self, value: Value, nodes: Iterable[NodeProto]) -> None:
        """Add nodes where the value exists. For a weight that is as late as possible."""
        place, first_read = self.description.made[value], self.description.first_read
        if value in first_read:
            self.insert(place.body, first_read[value], nodes)
        else:
            self.insert_behind(place.body, place.node, nodes)

    def remove(self, place: Place) -> None:
        self._removed.add((place.body, place.node))
        self.insert(place.body, place.node, [])

    def rename_output(self, place: Place, name: str) -> None:
        _rename(node := self.node(place), node.output, place.slot, name)

    def redirect(self, place: Place, name: str) -> None:
        """Make a node's input, or a body's output, read another value."""
        body = self.bodies[place.body]
        if place.node != BOUNDARY:
            _rename(node := self.node(place), node.input, place.slot, name)
        elif isinstance(body, GraphProto):
            body.output[place.slot].name = name
        else:
            body.output[place.slot] = name

    def finish(self) -> OnnxModel:
        for index in sorted(self._inserted, reverse=True):  # children first, as parents get copied
            body, inserted = self.bodies[index], self._inserted[index]
            nodes, starts = list(inserted.get(-1, ())), []
            for position, node in enumerate(body.node):
                starts.append(len(nodes))
                nodes += inserted.get(2 * position, ())
                if (index, position) not in self._removed:
                    nodes.append(node)
                nodes += inserted.get(2 * position + 1, ())
            nodes += inserted.get(2 * len(body.node), ())
            self.starts = self.starts if index else starts
            del body.node[:]
            body.node.extend(nodes)
            self._import_standard_operators(self.bodies[self._roots[index]])
        return self.model

    def _import_standard_operators(self, root: GraphProto | FunctionProto) -> None:
        proto = self.model.proto
        for owner in (proto, root if isinstance(root, FunctionProto) else proto):
            if "" not in opsets(owner):
                owner.opset_import.add(domain="", version=opsets(proto).get("", DEFAULT_OPSET))
                proto.ir_version = max(proto.ir_version, DEFAULT_IR_VERSION)


def _rename(node: NodeProto, names: MutableSequence[str], slot: int, name: str) -> None:
    """Sharding specs refer to a node's inputs and outputs by name, so they follow."""
    old, names[slot] = names[slot], name
    for configuration in node.device_configurations:
        specs = configuration.sharding_spec
        for index in [index for index, spec in enumerate(specs) if spec.tensor_name == old]:
            if old in node.input or old in node.output:  # another slot still has that name
                specs.append(specs[index])
            specs[index].tensor_name = name
