"""The kernels in use. Each is interpreted until it has had enough work to be worth compiling."""

import os
import threading
from collections.abc import Buffer, Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from narrowcast.numeric.codegen import steps
from narrowcast.numeric.codegen.interpreter import Interpreted
from narrowcast.numeric.codegen.lanes import Step
from narrowcast.numeric.formats import Format, refuse_quantization
from narrowcast.numeric.modes import Mode
from narrowcast.numeric.operands import PLAIN, Access, Array, address

if TYPE_CHECKING:
    from narrowcast.numeric.codegen.loop import Compiled

FEW_LANES = 8  # for rows, which may be short, and for lanes that each need an address
# When to compile. Interpreting 5 million values takes as long as loading LLVM and compiling.
INTERPRETED_WORK = 2_000_000  # values; a job mostly needs two kernels
CALL_COST = 8_000  # the overhead of an interpreted call, in values
LONG_RUN = 1 << 18  # values in one call: that is a chunk of a large tensor, so more will follow

# Threads that want the same kernel wait for one build, and a fork never interrupts a build.
building = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=building.acquire,
        after_in_parent=building.release,
        after_in_child=building.release,
    )


class Kernel:
    """A step that runs over buffers. `lanes` gives a vector's width from a register's bits."""

    def __init__(
        self, step: Step, lanes: Callable[[int], int], access: tuple[Access, ...] = PLAIN
    ) -> None:
        self._step, self._lanes, self._access = step, lanes, access
        self._work = 0
        self._compiled: Compiled | None = None
        self.address = 0  # of the machine code, once there is any
        # Takes two addresses, a count and a key, and counts the overflows. Compiling replaces it.
        self.convert: Callable[[int, int, int, int], int] = self._convert

    def compiled(self) -> Compiled:
        if self._compiled:
            return self._compiled
        with building:
            if not self._compiled:
                from narrowcast.numeric.codegen import cpu, loop

                width = self._lanes(cpu.host().register_bits)
                self._compiled = loop.Compiled(self._step, width, cpu.host(), self._access)
                self.convert, self.address = self._compiled.convert, self._compiled.address
            return self._compiled

    def measure(self, source: int, itemsize: int, counts: Sequence[int]) -> Array:
        """A record of totals for each of some runs of values that lie back to back."""
        return self._for(sum(counts)).measure(source, itemsize, counts)

    def _convert(self, source: int, destination: int, count: int, key: int) -> int:
        return self._for(count).convert(source, destination, count, key)

    def _for(self, values: int) -> Compiled | Interpreted:
        self._work += values + CALL_COST
        if self._compiled or values >= LONG_RUN or self._work > INTERPRETED_WORK:
            return self.compiled()
        return Interpreted(self._step)


@cache
def converter(
    source: Format, target: Format, mode: Mode, access: tuple[Access, ...] = PLAIN
) -> Kernel:
    """Leave the mode's seed out: it comes with each call. Only PLAIN access is interpreted."""
    refuse_quantization(source, target)
    step = partial(steps.convert, source, target, mode)
    wide = all(side.whole and not side.strided for side in access)
    return Kernel(step, lambda bits: bits // 16 if wide else FEW_LANES, access)


@cache
def measurer(source: Format, target: Format) -> Kernel:
    refuse_quantization(source, target)
    step, access = partial(steps.measure, source, target), Access(whole=True, in_runs=True)
    return Kernel(step, lambda bits: bits // max(source.bits, 32), (access, access))


@cache
def exponent_counter(source: Format) -> Kernel:
    return Kernel(partial(steps.count_exponents, source), lambda bits: FEW_LANES)


@cache
def block_kernel(step: Callable[..., None], width: int, *formats: object) -> Kernel:
    """A step of `codegen.blocks`, for groups of `width` values. It must be compiled."""
    return Kernel(partial(step, *formats), lambda bits: width, (Access(in_blocks=True),) * 2)


def stream_key(seed: int) -> int:
    """Where a seed starts in the random stream. Nearby seeds start far apart."""
    return int(seed) * 0xD1342543DE82EF95 % 2**64


def convert_buffer(
    data: Buffer, source: Format, out: Buffer, target: Format, mode: Mode, start: int = 0
) -> int:
    """Convert `data` into the front of `out`, on this thread and without the GIL.

    Returns the number of overflows, and never raises for them. `start` is the index of the first
    value in its tensor, which makes stochastic rounding the same however that is cut up.
    """
    values, results = np.frombuffer(data, np.uint8), np.frombuffer(out, np.uint8)
    count = values.size // source.itemsize
    assert results.flags.writeable and results.size >= count * target.itemsize
    kernel = converter(source, target, replace(mode, seed=0) if mode.seed else mode)
    key = stream_key(mode.seed) + start if mode.rounding == "stochastic" else 0
    return kernel.convert(address(values), address(results), count, key)
