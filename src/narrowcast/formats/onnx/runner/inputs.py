"""What a model takes as inputs, and ONNX's own kind of test data."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from onnx import GraphProto, TensorProto, helper, numpy_helper

from narrowcast.errors import InputError
from narrowcast.formats.onnx.importer.scopes import Description
from narrowcast.storage.tensor import Array
from narrowcast.verify.workloads.episodes import CannotRun, Input

TEST_INPUT = re.compile(r"input_(\d+)\.pb", re.IGNORECASE)


def model_inputs(description: Description) -> list[Input]:
    declared = {value.name: value.type for value in description.model.proto.graph.input}
    found, scalers = [], _scalers(description.model.proto.graph)
    for value in description.graph.inputs:
        kind = declared[value.name]
        tensor = (
            kind.optional_type.elem_type if kind.HasField("optional_type") else kind
        ).tensor_type
        if tensor.elem_type not in helper.get_all_tensor_dtypes():
            raise CannotRun(f"its input {value.name!r} is not a tensor")
        sizes = (d.dim_value if d.HasField("dim_value") else -1 for d in tensor.shape.dim)
        names = (str(d.dim_param).strip("?") for d in tensor.shape.dim)
        dims = tuple(size if size >= 0 else name for size, name in zip(sizes, names, strict=True))
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        shape = dims if tensor.HasField("shape") else None
        found.append(Input(value, dtype, shape, scalers.get(value.name)))
    return found


def _scalers(graph: GraphProto) -> dict[str, tuple[Array, Array]]:
    """scikit-learn's scalers keep their means and factors in attributes."""
    found = {}
    for node in reversed(graph.node):
        if node.op_type == "Scaler" and node.input:
            stated = {attribute.name: np.array(attribute.floats) for attribute in node.attribute}
            mean, factor = stated.get("offset", np.zeros(1)), stated.get("scale", np.ones(1))
            found[node.input[0]] = mean, 1 / np.where(factor, factor, 1)
        elif node.op_type in ("Cast", "Imputer") and found.keys() & node.output:
            found |= dict.fromkeys(node.input, found[node.output[0]])
    return found


def read_test_data(place: Path, inputs: Sequence[Input]) -> dict[str, Array] | None:
    """A `.pb` file, or a folder's `input_N.pb` files, by their own names or else in order."""
    files = [(0, place)] if place.suffix.lower() == ".pb" else []
    if place.is_dir():
        matches = ((TEST_INPUT.fullmatch(path.name), path) for path in place.iterdir())
        files = sorted((int(match[1]), path) for match, path in matches if match)
    names, batch = [one.name for one in inputs], {}
    for number, path in files:
        try:
            tensor = TensorProto.FromString(path.read_bytes())
            if tensor.data_location == TensorProto.EXTERNAL:
                raise ValueError("external data")
            array = numpy_helper.to_array(tensor)
        except (DecodeError, ValueError, TypeError, KeyError) as error:
            raise InputError(
                f"{path}: not a self-contained ONNX tensor; give the arrays in a .npz file"
            ) from error
        by_order = names[number] if number < len(names) else path.name
        batch[tensor.name if tensor.name in names else by_order] = array
    return batch or None
