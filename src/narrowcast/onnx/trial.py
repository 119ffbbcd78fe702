"""One way to run one model: plainly, or with real rounding after every 16-bit operator.

onnxruntime's CPU provider computes most float16 operators in float32 and drops the Casts between
them, which hides overflow. So the emulation widens the whole model, and rounds each value itself.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from onnx import ValueInfoProto, helper

from narrowcast.numeric.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from narrowcast.onnx.applying import apply
from narrowcast.onnx.choices import Choice
from narrowcast.onnx.describing import describe
from narrowcast.onnx.description import BOUNDARY, Description
from narrowcast.onnx.editor import Editor
from narrowcast.onnx.model import CODES, INLINE_BYTES, MARKER, Model, cast_node
from narrowcast.onnx.operators import RANDOM
from narrowcast.onnx.probes import Probes
from narrowcast.onnx.runtime import CPU, Session
from narrowcast.options import Options
from narrowcast.precision.graph import Role, Unit, Value
from narrowcast.precision.metrics import Array
from narrowcast.precision.plan import Plan
from narrowcast.precision.samples import Feeds, as_type

HALVES = (FLOAT16, BFLOAT16)
WIDENING = Options(targets=dict.fromkeys(HALVES, FLOAT32), io="convert")
EXACT_ROLES = (Role.MOVE, Role.LOOKUP, Role.CARRY)


def for_trials(model: Model) -> Description:
    return describe(model, WIDENING)


def _is_weight(unit: Unit) -> bool:
    shared = unit.value and any(port.node is None for port in unit.value.uses)
    return unit.tensor is not None and unit.tensor.nbytes >= INLINE_BYTES and not shared


@dataclass(frozen=True)
class Result:
    outputs: dict[str, Any]
    scores: list[Array]  # that the model's choices were made from
    chosen: list[Array]
    probed: dict[Value, Array]


class Trial:
    """`rounded` names the formats to emulate; None runs the model as it is, on `provider`.

    With `follow`, the model takes a reference's choices in place of its own.
    """

    def __init__(
        self,
        description: Description,
        rounded: Collection[Format] | None = HALVES,
        *,
        choices: Sequence[Choice] = (),
        follow: bool = False,
        peaks: bool = False,
        sampled: bool = False,
        optimize: bool = False,
        provider: str = CPU,
    ) -> None:
        self.description, self.follow, self.rounded = description, follow, rounded or ()
        self.editor, graph = Editor(description), description.graph
        # Weights are widened by Casts as they are needed, so no float32 copy of them all exists.
        units = (u for u in graph.units if u.fixed or rounded is None or _is_weight(u))
        self.plan = Plan(graph, {unit.root: "" for unit in units})
        if self.plan.kept.keys() < {unit.root for unit in graph.units}:
            apply(self.editor, self.plan, drop_casts=False)
        self.scores = [value for choice in choices for value in choice.scores]
        self.chosen = [value for choice in choices for value in choice.results]
        self.followed = set(self.chosen if follow else ())
        self.draws = self._seed()
        self._round()
        self._expose_choices()
        self.probes = Probes(self.editor, sampled=sampled) if peaks or sampled else None
        self.session = Session(self.editor.finish(), optimize=optimize, provider=provider)

    def run(self, feeds: Feeds, reference: Result | None, seconds: float | None) -> Result:
        graph = self.description.graph
        given = {value: feeds[value.name] for value in graph.inputs}
        if self.followed and reference:
            given |= dict(zip(self.chosen, reference.chosen, strict=True))
        found = self.session.run({v.name: self._fed(v, x) for v, x in given.items()}, seconds)
        if self.draws:
            self.session.restart()
        return Result(
            {port.value.name: found[port.value.name] for port in graph.outputs},
            [found[value.name] for value in self.scores],
            [] if self.follow else [found[value.name] for value in self.chosen],
            self.probes.read(found[self.probes.output]) if self.probes else {},
        )

    def _fed(self, value: Value, array: Array) -> Array:
        """The array as a caller of this model would pass it, in the type that the session takes."""
        for row in (value.format, self.plan.produced(value)):
            array = as_type(array, row.dtype, strict=False) if row else array
        return array

    def _seed(self) -> bool:
        """Give each random node the same seed on both sides. True if any of them still draws."""
        random = [node for node in self.description.graph.nodes if node.op in RANDOM]
        random = [node for node in random if node.op != "Dropout" or node.inputs[2:]]
        for number, node in enumerate(random, 1):
            attributes = self.editor.node(self.description.made[node.outputs[0]]).attribute
            if all(attribute.name != "seed" for attribute in attributes):
                seed = number if node.op == "Dropout" else float(number)
                attributes.append(helper.make_attribute("seed", seed))
        return any(node.outputs[0] not in self.followed for node in random)

    def _round(self) -> None:
        editor, description = self.editor, self.description
        for value, place in description.made.items():
            computed = value.node and value.node.role not in EXACT_ROLES and place.node != BOUNDARY
            widened = self.plan.converts(value.unit) and value not in description.containers
            if computed and widened and value.format in self.rounded and value not in self.followed:
                assert value.format
                name = editor.node(place).output[place.slot]
                exact, narrow = (editor.fresh(place.body, f"{MARKER}{kind}") for kind in "en")
                editor.rename_output(place, exact)
                pair = cast_node(exact, narrow, value.format), cast_node(narrow, name, FLOAT32)
                editor.insert_after(value, pair)

    def _expose_choices(self) -> None:
        main, editor = self.editor.model.proto.graph, self.editor
        present = {output.name for output in main.output}
        for value in self.scores + ([] if self.follow else self.chosen):
            if value.name not in present:
                main.output.append(ValueInfoProto(name=value.name))
                present.add(value.name)
        for value in self.chosen if self.follow else ():
            editor.rename_output(self.description.made[value], editor.fresh(0, MARKER))
            row = self.plan.produced(value)
            code = CODES[row] if row else self.description.codes[value]
            main.input.append(helper.make_tensor_value_info(value.name, code, None))
