import subprocess
import sys
from pathlib import Path

import onnxruntime as ort
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from narrowcast.devices import CPU, CUDA, DEVICES, WEBGPU, kernel_table
from narrowcast.numeric.formats import BFLOAT16, BY_NAME, FLOAT16, FLOAT32


@pytest.mark.parametrize(
    ("device", "op", "version", "binding", "expected"),
    [
        (CUDA, "Conv", 22, {"T": BFLOAT16}, True),
        (CUDA, "Conv", 11, {"T": BFLOAT16}, False),
        (CUDA, "LeakyRelu", 16, {"T": BFLOAT16}, False),
        (CUDA, "BatchNormalization", 15, {"T": FLOAT16, "T1": FLOAT16}, True),
        (CUDA, "BatchNormalization", 15, {"T": FLOAT16, "T1": FLOAT32}, False),
        (CUDA, "MaxPool", 12, {}, True),
        (CUDA, "MaxPool", 22, {}, False),  # its last kernel is for version 12, with no end
        (WEBGPU, "LSTM", 14, {"T": FLOAT32}, True),
        (WEBGPU, "LSTM", 14, {"T": FLOAT16}, False),
        (CPU, "NoSuchOperator", 1, {}, False),
    ],
)
def test_lookup(device, op, version, binding, expected):
    assert device.has_kernel("", op, version, binding.items()) is expected


def test_cpu_table_holds_what_the_provider_registers():
    header = (Path(kernel_table.__file__).parent / "kernels/cpu.tsv").read_text()
    if f"onnxruntime {ort.__version__}." not in header.splitlines()[0]:
        pytest.skip("the table is of another release of onnxruntime")
    checked = 0
    for kernel in runtime.get_all_opkernel_def():
        if kernel.provider == CPU.provider and kernel.domain in ("", "com.microsoft"):
            for variable, types in kernel.type_constraints.items():
                for format in filter(None, (BY_NAME.get(text[7:-1]) for text in types)):
                    operator = kernel.domain, kernel.op_name, kernel.version_range[0]
                    assert CPU.has_kernel(*operator, [(variable, format)]), operator
                    checked += 1
    assert checked > 3000


def test_tables_load_without_onnx_or_onnxruntime():
    code = (
        "import sys; from narrowcast.devices import DEVICES;"
        f"assert all(DEVICES[d].has_kernel('', 'Add', 14) for d in {list(DEVICES)});"
        "assert not {'onnx', 'onnxruntime'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
