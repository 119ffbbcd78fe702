"""One operator on given operands: exact, emulated for a device, or on a real provider."""

from dataclasses import dataclass, field

import numpy as np
import onnxruntime as ort
from onnx import helper

from narrowcast.devices import CPU
from narrowcast.formats.onnx.emitter.editor import Editor
from narrowcast.formats.onnx.files.reader import read
from narrowcast.formats.onnx.importer.graphs import describe
from narrowcast.formats.onnx.runner.accumulation import emulate
from narrowcast.formats.onnx.runner.providers import fallbacks, open_session

RANDOM = np.random.default_rng(0)
CONTRIB = {"domain": "com.microsoft"}


def normal(*shape, mean=0, scale=1):
    return (RANDOM.standard_normal(shape) * scale + mean).astype(np.float16)


def uniform(*shape):
    return RANDOM.random(shape).astype(np.float16)


def full(value, *shape):
    return np.full(shape, value, np.float16)


def error(got, expected):
    assert got.shape == expected.shape
    expected = expected.astype(float)
    distance = np.linalg.norm(got.astype(float) - expected) / (np.linalg.norm(expected) or 1)
    return distance if np.isfinite(distance) else np.inf


@dataclass
class Case:
    """The float16 operands are those whose type a conversion would change."""

    op: str
    inputs: list
    attributes: dict = field(default_factory=dict)
    opset: int = 17
    outputs: tuple = ("y",)

    def exact(self):
        return self.on(CPU.provider, np.float32)

    def on(self, provider, dtype):
        return self._run(self._model(dtype), dtype, provider)

    def effects(self, device):
        return device.effects(describe(read(self._model(np.float32)), {}).graph.nodes[0])

    def emulated(self, device, shapes=True):
        description = describe(read(self._model(np.float32, shapes)), {})
        editor, (node,) = Editor(description), description.graph.nodes
        if effect := device.emulated(node):
            emulate(editor, node, effect)
        with np.errstate(over="ignore"):
            return self._run(editor.finish().proto, np.float32, CPU.provider).astype(np.float16)

    def _feeds(self, dtype):
        given = ((f"x{i}", x) for i, x in enumerate(self.inputs) if x is not None)
        return {name: x.astype(dtype) if x.dtype == np.float16 else x for name, x in given}

    def _model(self, dtype, shapes=True):
        names = ["" if array is None else f"x{i}" for i, array in enumerate(self.inputs)]
        node = helper.make_node(self.op, names, self.outputs, **self.attributes)
        declared = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape if shapes else None
            )
            for name, x in self._feeds(dtype).items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in self.outputs if name]
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph([node], "case", declared, results)
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def _run(self, model, dtype, provider):
        options = ort.SessionOptions()
        if provider == CPU.provider:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = open_session(model.SerializeToString(), options, provider)
        assert not fallbacks(session)
        return session.run(None, self._feeds(dtype))[0]
