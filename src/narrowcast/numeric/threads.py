"""Helper threads for large arrays, kept between calls because starting one costs a whole cast."""

import os
import threading
import time
from contextlib import suppress
from functools import cache

from narrowcast.numeric.kernels import building

MOST_THREADS = 16  # enough to saturate memory
# Sizes are bytes read and written.
SMALLEST_BLOCK = 3 << 16
WORTH_WAKING = 1 << 22  # less is over before a sleeping thread wakes
LARGEST_BLOCK = 1 << 24
BLOCKS_A_THREAD = 4  # so that a late helper still finds some
BURST_SECONDS = 1e-4  # calls this close together keep helpers awake, and are worth waking them


@cache
def core_count() -> int:
    """How many threads are worth running."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, MOST_THREADS)


class Crew:
    """The caller always works too, and never waits for a helper that has not begun."""

    def __init__(self) -> None:
        from narrowcast.numeric.board import Board

        self._board, self._leading, self._last_call = Board(), threading.Lock(), 0.0
        self._bells = [threading.Lock() for _ in range(core_count() - 1)]  # release one to ring it
        with suppress(RuntimeError):  # no thread can start, as when the interpreter exits
            for bell in self._bells:
                threading.Thread(None, self._help, "narrowcast", [bell], daemon=True).start()

    def convert(self, job: bytes, count: int, size: int) -> int:
        """Do a job of `count` values and `size` bytes on all cores, and count the overflows."""
        if self._leading.locked():  # the cores are busy with another thread's cast
            return self._board.walk(job, 0, count)
        with self._leading:
            previous, self._last_call = self._last_call, time.perf_counter()
            bells = self._bells[: size // SMALLEST_BLOCK - 1]
            if size >= WORTH_WAKING or self._last_call - previous < BURST_SECONDS:
                for bell in bells:
                    if bell.locked():
                        bell.release()
            blocks = len(bells) + 1
            if size >= WORTH_WAKING:
                blocks = max(blocks * BLOCKS_A_THREAD, size // LARGEST_BLOCK)
            return self._board.lead(job, blocks)

    def _help(self, bell: threading.Lock) -> None:
        while bell.acquire():
            self._board.assist()


def crew() -> Crew:
    with building:
        return _crew()


_crew = cache(Crew)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_crew.cache_clear)  # threads do not survive a fork
