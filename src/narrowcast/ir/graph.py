"""Values, the nodes between them, and the type variables that a plan decides."""

from collections.abc import Iterator, Mapping
from enum import Enum, IntEnum, auto
from typing import Literal, NamedTuple

from msgspec import Struct

from narrowcast.numeric.encodings import Encoding
from narrowcast.numeric.formats import Format
from narrowcast.reasons import Reason
from narrowcast.storage.tensor import Tensor


class Role(IntEnum):
    """What an operator does to the size and precision of its values.

    The rules look roles up in sets all the time, and integers hash fastest.
    """

    PRODUCT = auto()  # MatMul-like; the first two data inputs are the factors
    MOVE = auto()  # rearranges, joins or selects elements
    LOOKUP = auto()  # picks elements by index
    CARRY = auto()  # hands a loop's state to the next iteration
    CAST = auto()
    SHAPE = auto()  # gives sizes or positions, whatever the values
    RANGE = auto()
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    MODULO = auto()
    POWER = auto()
    SIGN = auto()  # negates, or takes the magnitude
    MINIMUM = auto()
    MAXIMUM = auto()
    CLIP = auto()  # keeps a value or replaces it by a bound, as ReLU does
    ROOT = auto()
    RECIPROCAL = auto()  # of the value or of its root
    EXP = auto()
    LOG = auto()
    SUM = auto()
    MEAN = auto()
    GROWTH = auto()  # squares, exponentiates or multiplies many elements inside
    ROUND = auto()
    PERIODIC = auto()
    BOUNDED = auto()  # tanh, sigmoid and the like
    COMPARE = auto()
    RANK = auto()  # chooses positions by score
    SOFTMAX = auto()
    NORMALIZE = auto()  # with statistics in float32, unless the device's table says otherwise
    NORMALIZE_IN_PLACE = auto()  # with statistics in its own type
    INTEGER_PRODUCT = auto()  # a quantized product, before its scale is applied
    QUANTIZE = auto()
    DEQUANTIZE = auto()
    OTHER = auto()


class Operation(Enum):
    """Which function a node computes, where a rule or a pattern needs more than its role."""

    MATMUL = auto()
    CONVOLUTION = auto()
    TRANSPOSED_CONVOLUTION = auto()
    DFT = auto()
    STFT = auto()
    IDENTITY = auto()  # also the edge of a function, a branch or a loop
    VIEW = auto()  # gives a buffer another shape, or reads only its shape
    TRANSPOSE = auto()
    SELECT = auto()  # takes each element from one of two values, by a condition
    FILL = auto()  # moves elements, and fills other places with a number
    FILTER = auto()  # keeps the elements, or gives the places, at which a condition holds
    NEGATE = auto()
    RUNNING_SUM = auto()
    AXIS_MEAN = auto()  # over the axes that it names, unlike a pool
    MAX_POOL = auto()
    TIE_TEST = auto()  # a comparison that is true for equal operands
    BATCH_NORM = auto()
    LAYER_NORM = auto()
    RAMP = auto()  # an activation made of straight lines, other than a CLIP
    TANH = auto()
    SIGMOID = auto()
    ERF = auto()
    OTHER = auto()


class Use(Enum):
    """What a node needs from one input."""

    DATA = auto()
    INDEX = auto()  # must lie inside a tensor
    BOUND = auto()  # an index that is clamped, so any large number means "the end"
    SIZE = auto()
    COORDINATE = auto()
    SCALE = auto()  # of quantization
    SETTING = auto()  # a threshold, rate or exponent
    VARIANCE = auto()
    MASK = auto()  # added to attention scores inside the node


class _Linked(Struct, eq=False):
    """These refer to each other, so a generated `repr` would print the whole graph."""

    __repr__ = object.__repr__


class TypeVariable(_Linked):
    """One choice of format: for a stored tensor, an input, an output or a node's type parameter."""

    kind: Literal["tensor", "node", "input", "output"]
    name: str  # with `kind` and `parameter`, unique in the graph
    source: Format
    target: Format
    parameter: str = ""
    pin: Reason | None = None  # why the file format allows no change
    node: Node | None = None
    value: Value | None = None  # of a tensor, an input or an output
    only_type: bool = False  # the specification allows nothing but the source format here
    leader: TypeVariable | None = None
    encodings: tuple[Encoding, ...] = ()  # to choose from: the narrowest first, the source's last

    def __post_init__(self) -> None:
        self.encodings = self.encodings or (Encoding(self.target), Encoding(self.source))

    @property
    def tensor(self) -> Tensor | None:
        """The stored values whose format this decides."""
        return self.value.tensor if self.value and self.kind == "tensor" else None

    @property
    def elements(self) -> int:
        return self.tensor.count if self.tensor else 0

    @property
    def root(self) -> TypeVariable:
        """The variable that stands for all that are tied to this one."""
        variable = self
        while variable.leader:
            variable.leader = variable.leader.leader or variable.leader
            variable = variable.leader
        return variable


class Value(_Linked):
    name: str
    format: Format | None  # of its elements; None for booleans, strings and unknown types
    size: int = 1  # elements, roughly; weighs the cost of a Cast
    variable: TypeVariable | None = None  # decides the format that it is produced or stored in
    node: Node | None = None  # None for inputs and stored tensors
    tensor: Tensor | None = None
    holder: tuple[str, str] | None = None  # name and operator of a node that only holds the tensor
    shape: tuple[int | None, ...] | None = None
    uses: list[Port] = []
    boolean: bool = False
    safe: bool = False  # a rewrite has made it fit 16 bits, so the static rules' hazards end here
    scope: int = 0  # the number of the body that defines it; 0 is the main graph
    overridable: bool = False  # the tensor is a default, and the caller may pass another

    @property
    def fixed(self) -> Tensor | None:
        """The stored tensor, if the value holds just that on every call. Proofs rest on this."""
        return None if self.overridable else self.tensor

    @property
    def key(self) -> str:
        """Unique in the graph, and the same in a rewritten or converted copy of it."""
        return f"{self.scope}:{self.name}" if self.scope else self.name


class Port(_Linked):
    """A place where a value is read. A Cast goes in front if it is read in another format."""

    value: Value
    variable: TypeVariable | None  # None: takes the value in whatever format it has
    use: Use = Use.DATA
    node: Node | None = None  # None for an output of the model


class Schema(NamedTuple):
    """The definition of an operator that a node follows. Devices list their kernels by it."""

    domain: str
    op: str
    version: int


class Node(_Linked):
    name: str
    op: str
    role: Role
    operation: Operation = Operation.OTHER
    inputs: list[Port] = []
    outputs: list[Value] = []
    variables: list[TypeVariable] = []
    # How many terms a PRODUCT, SUM, MEAN or SOFTMAX adds for each result, or how many elements a
    # LOOKUP picks among. None if that is not known, or depends on the inputs.
    terms: int | None = None
    opaque: bool = False  # computes in exactly its declared types, which nothing can emulate
    schema: Schema | None = None
    binding: tuple[tuple[str, Format], ...] = ()  # the source format of each type parameter
    permutation: tuple[int, ...] = ()  # of a Transpose's axes
    modes: tuple[str, ...] = ()  # its attributes that are text, such as a Resize's "cubic"

    @property
    def data(self) -> list[Value]:
        return [port.value for port in self.inputs if port.use is Use.DATA]

    def is_a(self, *kinds: Role | Operation) -> bool:
        return self.role in kinds or self.operation in kinds

    def read(self, value: Value, variable: TypeVariable | None, use: Use = Use.DATA) -> Port:
        port = Port(value, variable, use, self)
        self.inputs.append(port)
        value.uses.append(port)
        return port

    def write(self, value: Value, variable: TypeVariable | None) -> Value:
        value.node, value.variable = self, variable
        self.outputs.append(value)
        return value


class Graph:
    """Built by an importer. Nodes come in the order of execution, nested bodies included.

    Only the formats in `targets` get type variables.
    """

    def __init__(self, targets: Mapping[Format, Format]) -> None:
        self.targets = {source: to for source, to in targets.items() if to is not source}
        self.may_flush = False  # whether a runtime is allowed to take subnormal numbers for zero
        self.nodes: list[Node] = []
        self.variables: list[TypeVariable] = []
        self.inputs: list[Value] = []
        self.outputs: list[Port] = []
        self.stored: list[Value] = []
        self.scales: list[Value] = []  # of quantization, that the model names beside its nodes
        self._names: dict[tuple[str, str], int] = {}

    @property
    def stored_bytes(self) -> int:
        return sum(value.tensor.nbytes for value in self.stored if value.tensor)

    def values(self) -> Iterator[Value]:
        yield from self.inputs
        yield from self.stored
        for node in self.nodes:
            yield from node.outputs

    def nodes_of(self, *kinds: Role | Operation) -> list[Node]:
        return [node for node in self.nodes if node.role in kinds or node.operation in kinds]

    def add_node(
        self, name: str, op: str, role: Role, operation: Operation = Operation.OTHER
    ) -> Node:
        self.nodes.append(Node(self._unique("node", name), op, role, operation))
        return self.nodes[-1]

    def add_variable(
        self, node: Node, parameter: str, source: Format | None, pin: Reason | None = None
    ) -> TypeVariable | None:
        """One of a node's type variables. A format without a target needs no variable."""
        if not (source and (target := self.targets.get(source))):
            return None
        variable = TypeVariable("node", node.name, source, target, parameter, pin, node)
        self.variables.append(variable)
        node.variables.append(variable)
        return variable

    def add_input(self, value: Value) -> Value:
        value.variable = self._own_variable("input", value)
        self.inputs.append(value)
        return value

    def add_stored(self, value: Value) -> Value:
        value.variable = self._own_variable("tensor", value)
        self.stored.append(value)
        return value

    def add_output(self, value: Value) -> Port:
        port = Port(value, self._own_variable("output", value))
        value.uses.append(port)
        self.outputs.append(port)
        return port

    @staticmethod
    def tie(first: TypeVariable | None, second: TypeVariable | None) -> None:
        """Make two variables of one source format decide together."""
        if first and second and first.root is not second.root:
            second.root.leader = first.root

    def _own_variable(
        self, kind: Literal["tensor", "input", "output"], value: Value
    ) -> TypeVariable | None:
        if not (value.format and (target := self.targets.get(value.format))):
            return None
        name = self._unique(kind, value.name)
        self.variables.append(TypeVariable(kind, name, value.format, target, value=value))
        return self.variables[-1]

    def _unique(self, kind: str, name: str) -> str:
        count = self._names[kind, name] = self._names.get((kind, name), 0) + 1
        return name if count == 1 else self._unique(kind, f"{name}#{count}")
