"""A pnnx model as an ONNX file that describes its graph, for viewers and graph tools."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, TypeProto, helper, numpy_helper

from narrowcast.formats.onnx.files import model as skeleton
from narrowcast.formats.onnx.files.writer import write
from narrowcast.formats.pnnx import model as pnnx
from narrowcast.formats.pnnx.values import TYPE_OF_FORMAT, TYPES, parameter
from narrowcast.numeric.formats import FLOAT16, FLOAT32
from narrowcast.numeric.modes import Mode
from narrowcast.options import Options
from narrowcast.results import Report
from narrowcast.storage.parampair import ENCODING_ERRORS, Line
from narrowcast.storage.pieces import Converted, unchanged
from narrowcast.storage.tensor import Tensor

DOMAIN = "pnnx"
IR_VERSION, OPSET = 8, 17  # old enough for any viewer, as no standard operator is used
CODES = {row: skeleton.CODES[row.format] for row in TYPE_OF_FORMAT.values() if row.format} | {
    TYPES["bool"]: TensorProto.BOOL,
    TYPES["c32"]: TensorProto.COMPLEX64,
    TYPES["c64"]: TensorProto.COMPLEX64,
    TYPES["c128"]: TensorProto.COMPLEX128,
}
BY_NAME = {row.name: row for row in TYPES.values()}
NOT_RUNNABLE = "The ONNX file describes the graph in pnnx's own operators, and does not run."
WIDENED = "ONNX has no complex32, so c32 became complex64, which holds every value exactly."


def export(model: pnnx.PnnxModel, destination: Path, options: Options, report: Report) -> Report:
    report.size_after = write(_Exporter(model).result, destination, model.files, options)
    report.notes.append(NOT_RUNNABLE)
    type_names = [tensor.type_name for _, tensor in model.weights.values()]
    if "complex32" in type_names + [shape.type.name for shape in model.operands.values()]:
        report.notes.append(WIDENED)
    return report


class _Exporter:
    def __init__(self, model: pnnx.PnnxModel) -> None:
        self._model = model
        proto = onnx.ModelProto(ir_version=IR_VERSION, producer_name="narrowcast")
        proto.doc_string = NOT_RUNNABLE
        proto.opset_import.extend([helper.make_opsetid("", OPSET), helper.make_opsetid(DOMAIN, 1)])
        self.result, self._graph = skeleton.OnnxModel(proto), proto.graph
        self._graph.name = _text(model.files.param.name)
        # ONNX has one set of names where pnnx has several.
        self._taken: set[str] = set()
        weights = {name: self._unique(name) for name in model.weights}
        self._names = {n: self._unique(n) for line in model.operators for n in line.outputs}
        for name, (_, tensor) in model.weights.items():
            self._add_initializer(weights[name], tensor)
        for operator in model.operators:
            self._add_node(operator, weights)
        sinks = (line for line in model.operators if line.type == pnnx.OUTPUT)
        results = dict.fromkeys(name for line in sinks for name in line.inputs)
        for name, exported in self._names.items():
            if name in model.operands and name not in results:
                self._graph.value_info.add(name=exported, type=self._type(name))
        for name in results:
            self._graph.output.add(name=self._names[name], type=self._type(name))

    def _unique(self, name: str) -> str:
        name = _text(name)
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def _add_initializer(self, name: str, tensor: Tensor) -> None:
        data = unchanged(tensor)
        row = BY_NAME[tensor.type_name or str(tensor.format)]
        if converted := self._model.converted.get(tensor.name):
            data, row = converted, TYPE_OF_FORMAT[converted.target]
        elif row is TYPES["c32"]:
            halves = Tensor(name, FLOAT16, (*tensor.shape, 2), tensor.data)
            data = Converted(halves, FLOAT32, Mode())
        proto = self._graph.initializer.add(name=name, dims=tensor.shape, data_type=CODES[row])
        self.result.store(proto, data)

    def _add_node(self, operator: Line, weights: dict[str, str]) -> None:
        node = self._graph.node.add(
            name=_text(operator.name), op_type=_text(operator.type), domain=DOMAIN
        )
        node.input.extend(self._names[name] for name in operator.inputs)
        for name in operator.outputs if operator.type == pnnx.INPUT else ():
            node.input.append(self._unique(operator.name))
            self._graph.input.add(name=node.input[-1], type=self._type(name))
        keys = (key for key in operator.values if key.startswith(pnnx.WEIGHT))
        node.input.extend(weights.get(pnnx.weight_name(operator, key), "") for key in keys)
        node.output.extend(self._names[name] for name in operator.outputs)
        if not (node.input or node.output):
            node.output.append("")  # the checker refuses a node that has neither
        node.attribute.extend(_attributes(operator))
        if roles := [item for item in operator.items if item.startswith(pnnx.ROLE)]:
            node.doc_string = _text(" ".join(roles))

    def _type(self, operand: str) -> TypeProto:
        declared = self._model.operands.get(operand)
        if declared is None or declared.type not in CODES:
            return TypeProto(opaque_type=TypeProto.Opaque(domain=DOMAIN, name="unknown"))
        # A size is a number, a name such as `%batch`, or unknown.
        names = (_text(f"{operand}_{axis}") for axis in range(len(declared.dimensions)))
        dimensions = [
            int(size) if size.isdigit() else size[1:] if size[0] == "%" else name
            for size, name in zip(declared.dimensions, names, strict=True)
        ]
        return helper.make_tensor_type_proto(CODES[declared.type], dimensions)


def _attributes(operator: Line) -> Iterator[AttributeProto]:
    for key, text in operator.values.items():
        if not key or key.startswith((pnnx.WEIGHT, pnnx.OPERAND, pnnx.ROLE)):
            continue
        value = parameter(_text(text))
        if isinstance(value[0] if isinstance(value, list) else value, complex):
            yield helper.make_attribute(_text(key), numpy_helper.from_array(np.array(value, "c8")))
        else:
            yield helper.make_attribute(_text(key), "None" if value is None else value)


def _text(name: str) -> str:
    """Protobuf takes only UTF-8, so stray bytes are spelled out."""
    return name.encode(errors=ENCODING_ERRORS).decode(errors="backslashreplace")
