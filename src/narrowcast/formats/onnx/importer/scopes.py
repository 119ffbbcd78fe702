"""The planner's graph of a model, with the way back to the protobuf for each of its parts."""

import math
from typing import NamedTuple

from msgspec import Struct
from onnx import AttributeProto, NodeProto, TensorProto

from narrowcast.formats.onnx.files.model import FORMATS, Body, OnnxModel
from narrowcast.formats.onnx.importer.inference import ValueType
from narrowcast.ir.graph import Graph, Node, Port, TypeVariable, Value
from narrowcast.reasons import Reason

BOUNDARY = -1  # in place of a node's index: the body's own inputs, outputs and initializers
USUAL_AXIS = 32  # the length assumed for a dynamic axis
USUAL_SIZE = 1 << 15  # the elements assumed where not even the rank is known


class Place(NamedTuple):
    """Where an input or output of a node is, in the model and in any copy of it."""

    body: int  # in `bodies(proto)`
    node: int
    slot: int


class Description(Struct):
    model: OnnxModel
    graph: Graph
    steps: list[list[Node]] = []  # for each node of the main graph
    made: dict[Value, Place] = {}
    read: dict[Port, Place] = {}
    # For an input or a stored tensor, the first node of its own body that reads it
    first_read: dict[Value, int] = {}
    containers: set[Value] = set()  # sequences, optionals and maps
    codes: dict[Value, int] = {}  # ONNX's number for each element type
    # Attributes that hold a type or a tensor, with references to a caller's attributes resolved.
    typed: dict[Value, tuple[Place, AttributeProto]] = {}


class Scope(Struct):
    """One body while it is being described."""

    description: Description
    index: int
    body: Body
    kinds: dict[str, ValueType]
    opsets: dict[str, int]
    # None stands for an optional argument that the caller left out.
    names: dict[str, Value | None] = {}
    parent: Scope | None = None  # whose names a subgraph can read too
    arguments: dict[str, AttributeProto] = {}  # of the call, in a function
    prefix: str = ""  # for the names of nodes in a function
    position: int = BOUNDARY  # of the node that is being described

    @property
    def graph(self) -> Graph:
        return self.description.graph

    def attributes(self, node: NodeProto) -> dict[str, AttributeProto]:
        found = {}
        for attribute in node.attribute:
            if not attribute.ref_attr_name:
                found[attribute.name] = attribute
            elif attribute.ref_attr_name in self.arguments:
                found[attribute.name] = resolved = AttributeProto()
                resolved.CopyFrom(self.arguments[attribute.ref_attr_name])
                resolved.name = attribute.name
        return found

    def owner(self, name: str) -> Scope | None:
        """This scope or the nearest one around it, whichever defines the name."""
        return self if name in self.names else self.parent and self.parent.owner(name)

    def lookup(self, name: str) -> Value | None:
        """The value that a node reads. None if the input is left out."""
        if not name:
            return None
        if (owner := self.owner(name)) is None:
            raise self.description.model.malformed(f"{name!r} is read, but nothing makes it")
        value = owner.names[name]
        if value and value.node is None:
            self.description.first_read.setdefault(value, owner.position)
        return value

    def define(self, name: str, slot: int, kind: ValueType, like: Value | None = None) -> Value:
        """A new value at the current position. Its size is guessed from `like` if need be."""
        if name in self.names:
            raise self.description.model.malformed(f"{name!r} is made twice")
        size = like.size if like else USUAL_SIZE
        if kind.shape is not None:
            size = math.prod([USUAL_AXIS if axis is None else axis for axis in kind.shape])
        shape = None if kind.container else kind.shape
        value = Value(name, FORMATS.get(kind.code), min(size, 1 << 40), shape=shape)
        value.scope, value.boolean = self.index, kind.code == TensorProto.BOOL
        self.names[name] = value
        self.description.made[value] = Place(self.index, self.position, slot)
        self.description.codes[value] = kind.code
        if kind.container:
            self.description.containers.add(value)
        return value

    def store(self, name: str, proto: TensorProto, shape: tuple[int, ...]) -> Value:
        value = self.define(name, 0, ValueType(proto.data_type, shape=shape))
        value.tensor = self.description.model.tensor(proto, name)
        return self.graph.add_stored(value)

    def kind(self, value: Value) -> ValueType:
        description = self.description
        return ValueType(description.codes[value], value in description.containers, value.shape)

    def connect(self, port: Port, slot: int, node: int | None = None) -> None:
        place = Place(self.index, self.position if node is None else node, slot)
        self.description.read[port] = place
        if port.value in self.description.containers:  # no Cast can come in between
            self.graph.tie(port.value.variable, port.variable)

    def pinned(self, node: Node, label: str, value: Value, reason: Reason) -> TypeVariable | None:
        """A new variable of the node, which keeps the value's format."""
        return self.graph.add_variable(node, label, value.format, reason)
