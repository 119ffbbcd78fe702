"""Building the nodes that stand for one node, with float16's effects."""

from onnx import NodeProto, TensorProto, helper

from narrowcast.formats.onnx.emitter.builder import Builder, Operand
from narrowcast.formats.onnx.emitter.editor import Editor
from narrowcast.formats.onnx.files.model import MARKER
from narrowcast.ir.graph import Node
from narrowcast.numeric.formats import FLOAT16

# At this many times a number, float32 has the spacing that float16 has at the number itself.
SPACING_RATIO = 2.0**13
END = (1 << 63) - 1


class Replacement(Builder):
    """Calling it adds a node, and gives the name of its result."""

    __call__ = Builder.add

    def __init__(self, editor: Editor, node: Node) -> None:
        result, read = node.outputs[0], editor.description.read
        super().__init__(editor, editor.description.made[result], f"{result.name}{MARKER}")
        self.node = editor.node(self.place)
        self.attributes = {a.name: helper.get_attribute_value(a) for a in self.node.attribute}
        self._shapes = {read[port].slot: port.value.shape for port in node.inputs if port in read}

    def input(self, slot: int) -> str:
        return self.node.input[slot] if slot < len(self.node.input) else ""

    def shape(self, slot: int) -> tuple[int | None, ...] | None:
        return self._shapes.get(slot)

    def length(self, slot: int, axis: int) -> int | None:
        shape = self.shape(slot)
        return shape[axis] if shape and -len(shape) <= axis < len(shape) else None

    def again(self, *inputs: str) -> str:
        """The node itself on other inputs. Any further outputs keep their names."""
        copy = NodeProto()
        copy.CopyFrom(self.node)
        copy.name, copy.input[:], copy.output[0] = "", inputs, self.fresh(copy.op_type)
        self.insert(copy)
        return copy.output[0]

    # Sizes, at run time

    def dimension(self, x: str, axis: int) -> str:
        """A list of one integer."""
        return self.slice(self("Shape", x), 0, axis, axis + 1 or END)

    def terms(self, x: str, axis: int) -> str:
        """The length of an axis, as a float."""
        return self.reduce("ReduceMax", self.real(self.dimension(x, axis)), keepdims=0)

    def real(self, x: str) -> str:
        return self("Cast", x, to=TensorProto.FLOAT)

    def ratio_of_sizes(self, x: str, reduced: str) -> str:
        whole, part = (self.real(self("Size", value)) for value in (x, reduced))
        return self("Div", whole, self.clip(part, 1))

    # float16's effects

    def rounded(self, x: str) -> str:
        return self.real(self("Cast", x, to=TensorProto.FLOAT16))

    def rounding_error(self, x: str) -> str:
        return self("Sub", self.rounded(x), x)

    def with_error(self, x: str, times: Operand) -> str:
        """`x` with so many times its rounding error."""
        return self("Add", x, self("Mul", self.rounding_error(x), times))

    def as_added_to(self, terms: str, sums: Operand, scale: Operand = 1.0) -> str:
        """What is left of each term once it is added to a float16 sum of `sums * scale`."""
        large = self("Mul", sums, self.times(scale, SPACING_RATIO))
        return self("Sub", self("Add", terms, large), large)

    def times(self, x: Operand, y: Operand) -> Operand:
        return self("Mul", x, y) if isinstance(x, str) or isinstance(y, str) else x * y

    def root(self, x: Operand) -> Operand:
        return self("Sqrt", x) if isinstance(x, str) else x**0.5

    def unless_overflow(self, x: str, sums: str) -> str:
        """`x`, but not finite where `sums`, which are not negative, overflow."""
        return self("Mul", x, self.clip(self("Div", self.rounded(sums), FLOAT16.max), 1))
