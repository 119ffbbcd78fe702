"""Turns a step into machine code that Python can call."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

from narrowcast.numeric.cpu import Cpu
from narrowcast.numeric.loop import ENTRY, Step, build

# ctypes releases the GIL for the length of the call.
PROTOTYPE = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint64, ctypes.c_void_p
)


@dataclass(frozen=True)
class Kernel:
    function: Callable[[int, int, int, int, object], None]
    record: type[ctypes.Structure]
    engine: llvm.ExecutionEngine  # owns the code

    def __call__(self, source: int, destination: int, count: int, key: int = 0) -> Any:
        """Run over `count` values at these addresses, and return the step's totals."""
        totals = self.record()
        self.function(source, destination, count, key, ctypes.byref(totals))
        return totals


def lower(step: Step, width: int, cpu: Cpu) -> tuple[llvm.ModuleRef, type[ctypes.Structure]]:
    """The kernel, ready for code generation. It is vector code already, so two passes suffice."""
    source, record = build(step, width, cpu)
    module = llvm.parse_assembly(str(source))
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(cpu.machine(), llvm.PipelineTuningOptions()))
    return module, record


def compile_kernel(step: Step, width: int, cpu: Cpu) -> Kernel:
    module, record = lower(step, width, cpu)
    engine = llvm.create_mcjit_compiler(module, cpu.machine())
    engine.finalize_object()
    return Kernel(PROTOTYPE(engine.get_function_address(ENTRY)), record, engine)
