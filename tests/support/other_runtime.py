"""Run a model in a runtime's own environment: other_runtime.py RUNTIME MODEL INPUTS OUTPUTS...

The last three may repeat. Inputs and outputs are .npz files. Old runtimes need Python 3.11.
"""

import sys

import numpy as np


def onnxruntime(model, feeds):
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return session.run(None, feeds)


def openvino(model, feeds):
    import openvino

    # Left to itself it computes in bfloat16 on some processors, the original too.
    compiled = openvino.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return compiled(feeds).to_tuple()


if __name__ == "__main__":
    run, paths = {"onnxruntime": onnxruntime, "openvino": openvino}[sys.argv[1]], sys.argv[2:]
    for model, inputs, outputs in zip(paths[::3], paths[1::3], paths[2::3], strict=True):
        np.savez(outputs, *run(model, dict(np.load(inputs))))
