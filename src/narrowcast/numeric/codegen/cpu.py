"""The processor that kernels are built for, and compiling for it."""

from functools import cache

import llvmlite.binding as llvm
from llvmlite import ir
from msgspec import Struct


class Cpu(Struct, frozen=True):
    triple: str
    features: tuple[str, ...] = ()

    @property
    def register_bits(self) -> int:
        if "avx512bw" in self.features:
            return 512
        return 256 if "avx2" in self.features else 128

    @property
    def converts_halves(self) -> bool:
        """Without such instructions LLVM calls a library function, which the JIT may not find."""
        return "f16c" in self.features or self.triple.startswith(("aarch64", "arm64"))

    def machine(self) -> llvm.TargetMachine:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        features = ",".join(f"+{feature}" for feature in self.features)
        return llvm.Target.from_triple(self.triple).create_target_machine(
            features=features, opt=2, jit=True
        )

    def optimize(self, source: ir.Module) -> llvm.ModuleRef:
        """Kernels are vector code already, so two passes suffice."""
        module = llvm.parse_assembly(str(source))
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_loop_rotate_pass()
        passes.run(module, llvm.create_pass_builder(self.machine(), llvm.PipelineTuningOptions()))
        return module

    def compile(self, source: ir.Module) -> llvm.ExecutionEngine:
        """The machine code lives as long as the engine."""
        engine = llvm.create_mcjit_compiler(self.optimize(source), self.machine())
        engine.finalize_object()
        return engine


@cache
def host() -> Cpu:
    """This processor, by its features: its model name may imply some that a hypervisor hides."""
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on every system; the baseline always runs
        features = {}
    return Cpu(llvm.get_process_triple(), tuple(name for name in features if features[name]))
