import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.pairs import write_pnnx
from support.pnnx_models import ALL_TYPES, WEIGHT, all_types, linear

import narrowcast


def export(source, **options):
    report = narrowcast.convert(source, source.with_name("m.onnx"), **options)
    onnx.checker.check_model(report.destination, full_check=True)
    assert any("does not run" in note for note in report.notes)
    return onnx.load(report.destination).graph


@pytest.mark.parametrize(("to", "dtype"), [("float16", "f2"), ("keep", "f4")])
def test_the_graph_is_described(tmp_path, to, dtype):
    graph = export(linear(tmp_path), to=to)
    assert [(n.name, n.op_type, n.domain, n.input, n.output) for n in graph.node] == [
        ("in", "pnnx.Input", "pnnx", ["in"], ["0"]),
        ("fc", "nn.Linear", "pnnx", ["0", "fc.weight"], ["1"]),
        ("sum", "pnnx.Expression", "pnnx", ["1", "1"], ["2"]),
        ("out", "pnnx.Output", "pnnx", ["2"], []),
    ]
    assert graph.initializer[0].raw_data == WEIGHT.astype(dtype).tobytes()
    infos = [*graph.input, *graph.value_info, *graph.output]
    assert [info.name for info in infos] == ["in", "0", "1", "2"]
    for tensor in (info.type.tensor_type for info in infos):
        assert helper.tensor_dtype_to_np_dtype(tensor.elem_type) == dtype
        assert [d.WhichOneof("value") for d in tensor.shape.dim] == ["dim_param", "dim_value"]


def test_every_type_and_kind_of_parameter(tmp_path):
    graph = export(all_types(tmp_path), to="keep")
    stored = {t.name.removeprefix("größe.w."): numpy_helper.to_array(t) for t in graph.initializer}
    for code, values in (ALL_TYPES | {"c32": np.array([1j, 2 + 3j, 4 + 5j], "c8")}).items():
        np.testing.assert_array_equal(stored[code], values, strict=True)
    found = {a.name: helper.get_attribute_value(a) for a in graph.node[1].attribute}
    complexes = [numpy_helper.to_array(found.pop(key)).tolist() for key in ("c", "ac")]
    assert complexes == [1 + 2j, [1 + 2j]]
    assert found == {
        **{"n": b"None", "b": 1, "i": 2, "f": 0.5, "s": "é".encode()},
        **{"ai": [1, 2], "af": [0.5, 2.0], "as": [b"x", b"y"]},
    }
    assert graph.input[0].type.opaque_type.name == "unknown"
    assert graph.output[0].type.tensor_type.elem_type == TensorProto.DOUBLE


def test_names_that_only_onnx_would_confuse(tmp_path):
    weight = np.ones(2000, "f4")
    lines = ["pnnx.Input x 0 1 x #x=(1)f32", "Op a 1 1 x a.w @w=(2000)f32", "pnnx.Output y 1 0 a.w"]
    graph = export(write_pnnx(tmp_path, lines, {"a.w": weight}))
    assert (graph.node[1].input, graph.node[1].output) == (["x", "a.w"], ["a.w_"])
    assert graph.initializer[0].raw_data == weight.astype("f2").tobytes()
