"""A plan emitted for running: with its rounding emulated, and its selections laid open.

onnxruntime's CPU provider computes most float16 operators in float32 and drops the Casts between
them, which hides overflow. So an emulation carries 16-bit values in float32 tensors, and rounds
each one through a pair of Casts.
"""

from collections.abc import Collection, Sequence

from msgspec import Struct
from onnx import TensorProto, ValueInfoProto, helper

from narrowcast.devices import Device
from narrowcast.formats.onnx.emitter.editor import Editor
from narrowcast.formats.onnx.emitter.emitter import Emitter, Type
from narrowcast.formats.onnx.files.model import CODES, MARKER, cast_node
from narrowcast.formats.onnx.importer.operators import RANDOM
from narrowcast.formats.onnx.importer.scopes import BOUNDARY, Description, Place
from narrowcast.formats.onnx.runner.accumulation import emulate
from narrowcast.formats.onnx.runner.weights import Payloads
from narrowcast.ir.graph import Node, Role, Value
from narrowcast.numeric.formats import FLOAT16, FLOAT32, HALVES, Format
from narrowcast.planning.plan import Plan
from narrowcast.verify.runner import Selection, result_key, score_key

EXACT_ROLES = (Role.MOVE, Role.LOOKUP, Role.CARRY)


class Emulation(Struct, frozen=True):
    rounded: Collection[Format] = HALVES  # the other 16-bit formats are simply widened
    device: Device | None = None  # whose float16 kernels are emulated too


class Candidate(Emitter):
    """Without an `emulation`, the types are those of the file that would be written.

    The results of the `followed` selections become inputs, and the model's own become outputs.
    """

    def __init__(
        self,
        description: Description,
        plan: Plan,
        payloads: Payloads,
        emulation: Emulation | None,
        selections: Sequence[Selection],
        followed: Collection[Value],
    ) -> None:
        self.emulation, self.selections, self.followed = emulation, selections, followed
        super().__init__(description, plan)
        self.payloads, self.editor.model.payloads = payloads, payloads.pieces
        self.inner: dict[str, str] = {}  # the output for each key of `Result.inner`
        self.given: dict[str, tuple[str, Value]] = {}  # the key and value for each added input
        self.draws = False  # whether a random node's own result is used
        self._own: dict[Value, str] = {}

    def type_at(self, node: Node | None, format: Format | None) -> Type:
        if self.emulation is None or format not in HALVES or (node and node.opaque):
            return Type(format, format)
        return Type(format if format in self.emulation.rounded else FLOAT32, FLOAT32)

    def store(self, value: Value, proto: TensorProto) -> None:
        format, carrier = self.produced(value)
        assert format and carrier
        self.payloads.store(proto, value, format, CODES[carrier], self.plan.mode(value))

    def define(self, value: Value, place: Place, name: str) -> None:
        format, carrier = self.produced(value)
        computed = value.node and value.node.role not in EXACT_ROLES and place.node != BOUNDARY
        own, narrow = f"{name}{MARKER}own", f"{name}{MARKER}narrow"
        if value in self.followed:
            self._own[value] = own
            nodes = [helper.make_node("Identity", [f"{own}{MARKER}"], [name])]
        elif (
            format
            and format is not carrier
            and computed
            and value not in self.description.containers
        ):
            nodes = [cast_node(own, narrow, format), cast_node(narrow, name, FLOAT32)]
        else:
            super().define(value, place, name)
            return
        self.editor.rename_output(place, own)
        self.editor.insert_after(value, nodes)

    def apply(self) -> Editor:
        super().apply()
        self._seed()
        self._open_selections()
        device = self.emulation and self.emulation.device
        for node in self.plan.graph.nodes:
            effect = device and device.emulated(node)
            if effect and self.produced(node.outputs[0]) == (FLOAT16, FLOAT32):
                emulate(self.editor, node, effect)
        return self.editor

    def keep_activations_exact(self) -> None:
        """On the CPU, `accuracy_level` rounds activations to 8 bits, which would drown all else."""
        for node in (node for node in self.plan.graph.nodes if node.op == "MatMulNBits"):
            for attribute in self.editor.node(self.description.made[node.outputs[0]]).attribute:
                if attribute.name == "accuracy_level":
                    attribute.i = 0

    def _seed(self) -> None:
        """Give each random node the same seed on both sides."""
        random = [node for node in self.plan.graph.nodes if node.op in RANDOM]
        random = [node for node in random if node.op != "Dropout" or node.inputs[2:]]
        for number, node in enumerate(random, 1):
            attributes = self.editor.node(self.description.made[node.outputs[0]]).attribute
            if all(attribute.name != "seed" for attribute in attributes):
                seed = number if node.op == "Dropout" else float(number)
                attributes.append(helper.make_attribute("seed", seed))
        self.draws = any(node.outputs[0] not in self.followed for node in random)

    def _open_selections(self) -> None:
        main = self.editor.model.proto.graph
        for number, selection in enumerate(self.selections):
            for slot, value in enumerate(selection.scores):
                self.inner[score_key(number, slot)] = self.name_of(value)
            for slot, value in enumerate(selection.results):
                key = result_key(number, slot)
                self.inner[key] = self._own.get(value) or self.name_of(value)
                if value in self._own:
                    name, carrier = f"{self._own[value]}{MARKER}", self.produced(value).carrier
                    code = CODES[carrier] if carrier else self.description.codes[value]
                    main.input.append(helper.make_tensor_value_info(name, code, None))
                    self.given[name] = key, value
        present = {output.name for output in main.output}
        fresh = (name for name in dict.fromkeys(self.inner.values()) if name not in present)
        main.output.extend(ValueInfoProto(name=name) for name in fresh)
