"""The kernels in use, each compiled on first need. Only then is LLVM imported."""

import os
import threading
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

from narrowcast.errors import UsageError
from narrowcast.numeric.formats import Format
from narrowcast.numeric.modes import Mode

if TYPE_CHECKING:
    from narrowcast.numeric.jit import Kernel

# Threads that want the same kernel wait for one build, and a fork never splits a build.
_building = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_building.acquire,
        after_in_parent=_building.release,
        after_in_child=_building.release,
    )


def converter(source: Format, target: Format, mode: Mode) -> "Kernel":
    _refuse_quantization(source, target)
    with _building:
        return _converter(source, target, replace(mode, seed=0))


def measurer(source: Format, target: Format) -> "Kernel":
    _refuse_quantization(source, target)
    with _building:
        return _measurer(source, target)


@cache
def _converter(source: Format, target: Format, mode: Mode) -> "Kernel":
    from narrowcast.numeric import cpu, jit, steps

    step = partial(steps.convert, source, target, mode)
    return jit.compile_kernel(step, cpu.host().register_bits // 16, cpu.host())


@cache
def _measurer(source: Format, target: Format) -> "Kernel":
    from narrowcast.numeric import cpu, jit, steps

    step = partial(steps.measure, source, target)
    return jit.compile_kernel(step, cpu.host().register_bits // max(source.bits, 32), cpu.host())


def _refuse_quantization(source: Format, target: Format) -> None:
    if source.is_float and not target.is_float:
        raise UsageError(f"{source} to {target} is quantization, which is not supported")
