"""The processor that kernels are built for."""

from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Cpu:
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


@cache
def host() -> Cpu:
    """This processor, described by features: a name would promise what a hypervisor hides."""
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on every system; the baseline always runs
        features = {}
    return Cpu(llvm.get_process_triple(), tuple(name for name in features if features[name]))
