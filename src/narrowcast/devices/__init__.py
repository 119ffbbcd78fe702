"""What a result is for: each device's kernels, and what they do in 16 bits.

The planner and the emulator both read these records. A new device is one more record, its rows in
effects.py, and a kernel table from scripts/kernel_tables.py.
"""

from functools import cached_property

from msgspec import Struct

from narrowcast.devices import effects
from narrowcast.devices.effects import AVOIDED, Effect, Row
from narrowcast.devices.kernel_table import kernels
from narrowcast.ir.graph import Node
from narrowcast.numeric.formats import FLOAT32, Format

type Binding = tuple[tuple[str, Format], ...]  # a format for each of a schema's type variables


class Device(Struct, frozen=True, eq=False, dict=True):
    name: str
    provider: str  # onnxruntime's name for it
    rows: tuple[Row, ...]
    computes_narrow: bool = True  # false where 16 bits are only worth having as storage
    shapes_on_cpu: bool = False  # arithmetic on shapes leaves the device, and stalls it
    # Operators' type parameters that must be float32, although the kernel's entry allows more
    float32_only: frozenset[tuple[str, str]] = frozenset()
    also: tuple[Device, ...] = ()  # other devices on which a result must be free of gross errors
    requirement: str = ""  # what a result that computes in 16 bits needs there, for the summary

    def has_kernel(self, domain: str, op: str, version: int, binding: Binding = ()) -> bool:
        """`version` is that of the operator's schema. Variables left out may take any type."""
        if any((op, name) in self.float32_only and f is not FLOAT32 for name, f in binding):
            return False
        return any(
            all(name not in types or f.short_name in types[name] for name, f in binding)
            for types in kernels(self.name, domain, op, version)
        )

    def effects(self, node: Node) -> list[Effect]:
        """What the node's float16 kernel does, besides rounding its result."""
        if node.op not in self._effects or not (node.schema and node.outputs):
            return []
        names = {node.op, *(f"{node.op}:{mode}" for mode in node.modes)}
        names.update(f"{value.node.op}+{node.op}" for value in node.data[:1] if value.node)
        return [effect for name, effect in self._effects[node.op] if name in names]

    def emulated(self, node: Node) -> Effect | None:
        """The one effect that a run must reproduce, if the node is float16."""
        return next((effect for effect in self.effects(node) if effect not in AVOIDED), None)

    @cached_property
    def _effects(self) -> dict[str, list[tuple[str, Effect]]]:
        """By the bare operator, each name in the rows with its effect."""
        found: dict[str, list[tuple[str, Effect]]] = {}
        for row in self.rows:
            for name in row.operators.split():
                op = name.rpartition("+")[2].partition(":")[0]
                found.setdefault(op, []).append((name, row.effect))
        return found


WEBGPU = Device(
    "webgpu",
    "WebGpuExecutionProvider",
    effects.WEBGPU,
    shapes_on_cpu=True,
    requirement="The result needs WebGPU's shader-f16 feature. "
    "To a browser without it, serve a result of --device cpu.",
)
CUDA = Device(
    "cuda",
    "CUDAExecutionProvider",
    effects.CUDA,
    float32_only=frozenset({("GroupNorm", "M"), ("SkipGroupNorm", "M")}),  # gamma and beta
    also=(WEBGPU,),  # it is the default, and so its results reach browsers too
)
CPU = Device("cpu", "CPUExecutionProvider", effects.CPU, computes_narrow=False)
DEVICES = {device.name: device for device in (CUDA, WEBGPU, CPU)}
