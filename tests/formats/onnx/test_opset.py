import pytest
from support.onnx_models import dense

from narrowcast.devices import CUDA
from narrowcast.formats.onnx.files.model import OnnxModel, bodies
from narrowcast.formats.onnx.opset import raised

BRANCHES = """h = MatMul(x, W) y = If (c) <
    then_branch = a () => (float[N,32] t) { t = Relu(h) },
    else_branch = b () => (float[N,32] e) { e = Tanh(h) }>"""


def test_annotations_survive_at_every_depth():
    model = dense(BRANCHES, opset=17, c=True)
    model.ir_version = 11
    model.configuration.add(name="pair", num_devices=2)
    for node in (node for body in bodies(model) for node in body.node):
        node.metadata_props.add(key="origin", value=node.op_type)
        configuration = node.device_configurations.add(configuration_id="pair", pipeline_stage=1)
        configuration.sharding_spec.add(tensor_name=node.input[0], device=[0, 1])
    result = raised(OnnxModel(model), 22).proto
    assert result.opset_import[0].version == 22 and result.configuration == model.configuration

    def annotations(proto):
        nodes = (node for body in bodies(proto) for node in body.node)
        return {n.op_type: [*n.metadata_props, *n.device_configurations] for n in nodes}

    assert annotations(result) == annotations(model)


def test_a_lost_kernel_is_named():
    model = OnnxModel(
        dense("y = MaxPool <kernel_shape = [1]> (x)", "float[1,2,4] y", "float[1,2,4] x")
    )
    assert raised(model, 22).proto.opset_import[0].version == 22
    with pytest.raises(ValueError, match="no MaxPool there for cuda"):
        raised(model, 22, CUDA)
