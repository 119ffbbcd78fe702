"""What a result is for: each device's kernels, how they accumulate, and what they get wrong.

The planner and the emulator both read these records. A new device is one more record, and a
kernel table from scripts/kernel_tables.py.
"""

from msgspec import Struct

from narrowcast.devices.kernel_table import Binding, kernels


class Device(Struct, frozen=True):
    name: str
    provider: str  # onnxruntime's name for it
    computes_narrow: bool = True  # false where 16 bits are only worth having as storage
    narrow_sums: frozenset[str] = frozenset()  # operators that add or subtract in their 16-bit type
    wide_statistics: frozenset[str] = frozenset()  # normalize in float32, whatever the schema says
    # Operators' type parameters that must be float32, although the kernel's entry allows more
    float32_only: frozenset[tuple[str, str]] = frozenset()
    faulty: frozenset[str] = frozenset()  # `operator` or `operator:mode`, unusable in 16 bits
    also: tuple[Device, ...] = ()  # other devices on which a result must at least run

    def has_kernel(self, domain: str, op: str, version: int, binding: Binding = ()) -> bool:
        """`version` is that of the operator's schema. Variables left out may take any type."""
        pairs = list(binding)
        return any(
            kernel.serves(version) and all(kernel.accepts(*pair) for pair in pairs)
            for kernel in kernels(self.name, domain, op)
        )


def _operators(names: str) -> frozenset[str]:
    return frozenset(names.split())


WEBGPU = Device(
    "webgpu",
    "WebGpuExecutionProvider",
    narrow_sums=_operators(
        """MatMul Gemm Conv FusedConv ConvTranspose Einsum Softmax CumSum ReduceSum ReduceMean
        ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp GlobalAveragePool
        AveragePool Attention MultiHeadAttention GroupQueryAttention MatMulNBits
        Erf Tanh Elu Softplus Sinh Gelu BiasGelu FastGelu QuickGelu
        BatchNormalization RMSNormalization SimplifiedLayerNormalization SkipLayerNormalization
        SkipSimplifiedLayerNormalization"""
    ),
    wide_statistics=_operators("InstanceNormalization"),
    # Some shaders do not compile for float16. Others overflow inside, or lose most digits.
    faulty=_operators("ThresholdedRelu Resize:cubic Resize:tf_crop_and_resize Asinh Acosh Atanh"),
)
CUDA = Device(
    "cuda",
    "CUDAExecutionProvider",
    narrow_sums=_operators("CumSum"),
    float32_only=frozenset({("GroupNorm", "M"), ("SkipGroupNorm", "M")}),  # gamma and beta
    wide_statistics=_operators("InstanceNormalization"),
    also=(WEBGPU,),  # the default result
)
CPU = Device("cpu", "CPUExecutionProvider", computes_narrow=False)
DEVICES = {device.name: device for device in (CUDA, WEBGPU, CPU)}
