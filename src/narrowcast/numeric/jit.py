"""Turns LLVM modules into machine code that Python can call."""

import ctypes
from collections.abc import Iterable, Iterator
from ctypes import c_uint64, c_void_p
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from narrowcast.numeric.cpu import Cpu
from narrowcast.numeric.loop import ENTRY, Step, build
from narrowcast.numeric.operands import PLAIN, Access

PROTOTYPE = (None, c_void_p, c_void_p, c_uint64, c_uint64, c_void_p, c_void_p)
SHORT_RUN = 4096  # values; to win back the GIL from another thread would take longer than these
OneTotal = c_uint64 * 1


class Kernel:
    """A step, compiled to run over a buffer."""

    def __init__(
        self, step: Step, width: int, cpu: Cpu, access: tuple[Access, ...] = PLAIN
    ) -> None:
        module, self._layout = build(step, width, cpu, access)
        self._engine = load(module, cpu)  # owns the code
        self.address: int = self._engine.get_function_address(ENTRY)
        self._holding_gil = ctypes.PYFUNCTYPE(*PROTOTYPE)(self.address)
        self._releasing_gil = ctypes.CFUNCTYPE(*PROTOTYPE)(self.address)

    def convert(self, source: int, destination: int, count: int, key: int) -> int:
        """Convert `count` values between these addresses, and return the number of overflows."""
        totals = OneTotal()
        function = self._holding_gil if count < SHORT_RUN else self._releasing_gil
        function(source, destination, count, key, totals, None)
        overflowed: int = totals[0]
        return overflowed

    def measure(
        self, source: int, itemsize: int, counts: Iterable[int]
    ) -> Iterator[tuple[Any, ...]]:
        """The totals of each of some runs of values that lie back to back."""
        totals = ctypes.create_string_buffer(self._layout.size)
        for count in counts:
            function = self._holding_gil if count < SHORT_RUN else self._releasing_gil
            function(source, 0, count, 0, totals, None)
            yield self._layout.unpack(totals)
            source += count * itemsize


def lower(source: ir.Module, cpu: Cpu) -> llvm.ModuleRef:
    """Prepare for code generation. Kernels are vector code already, so two passes suffice."""
    module = llvm.parse_assembly(str(source))
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(cpu.machine(), llvm.PipelineTuningOptions()))
    return module


def load(source: ir.Module, cpu: Cpu) -> llvm.ExecutionEngine:
    engine = llvm.create_mcjit_compiler(lower(source, cpu), cpu.machine())
    engine.finalize_object()
    return engine
