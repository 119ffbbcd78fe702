"""The kernels in use, each compiled on first need. Only then is LLVM imported."""

import os
import threading
from functools import cache, partial
from typing import TYPE_CHECKING

from narrowcast.numeric.formats import Format, refuse_quantization
from narrowcast.numeric.modes import Mode, Overflow, Rounding
from narrowcast.numeric.operands import PLAIN, Access

if TYPE_CHECKING:
    from narrowcast.numeric.jit import Kernel

FEW_LANES = 8  # for rows, which may be short, and for lanes that each need an address

# Threads that want the same kernel wait for one build, and a fork never splits a build.
building = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=building.acquire,
        after_in_parent=building.release,
        after_in_child=building.release,
    )


def converter(
    source: Format, target: Format, mode: Mode, access: tuple[Access, ...] = PLAIN
) -> "Kernel":
    refuse_quantization(source, target)
    with building:
        return _converter(
            source, target, mode.rounding, mode.overflow, mode.flush_subnormals, access
        )


def measurer(source: Format, target: Format) -> "Kernel":
    refuse_quantization(source, target)
    with building:
        return _measurer(source, target)


def tallier(source: Format) -> "Kernel":
    with building:
        return _tallier(source)


def stream_key(seed: int) -> int:
    """Where a seed starts in the random stream. Nearby seeds start far apart."""
    return int(seed) * 0xD1342543DE82EF95 % 2**64


@cache
def _converter(
    source: Format,
    target: Format,
    rounding: Rounding,
    overflow: Overflow,
    flush: bool,
    access: tuple[Access, ...],
) -> "Kernel":
    from narrowcast.numeric import cpu, jit, steps

    step = partial(steps.convert, source, target, Mode(rounding, overflow, flush))
    host = cpu.host()
    wide = all(side.whole and not side.strided for side in access)
    lanes = host.register_bits // 16 if wide else FEW_LANES
    return jit.Kernel(step, lanes, host, access)


@cache
def _measurer(source: Format, target: Format) -> "Kernel":
    from narrowcast.numeric import cpu, jit, steps

    step, host = partial(steps.measure, source, target), cpu.host()
    return jit.Kernel(step, host.register_bits // max(source.bits, 32), host)


@cache
def _tallier(source: Format) -> "Kernel":
    from narrowcast.numeric import cpu, jit, steps

    return jit.Kernel(partial(steps.tally_exponents, source), 8, cpu.host())
