"""Helper threads for large arrays, kept between calls because starting one costs a whole cast."""

import os
import threading
import time
from contextlib import suppress
from functools import cache, cached_property
from typing import TYPE_CHECKING

from narrowcast.numeric.kernels import building

if TYPE_CHECKING:
    from concurrent.futures import Executor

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

        self._threads = core_count()
        with building:
            self._board = Board()
        self._leading = threading.Lock()
        self._awake: list[None] = []  # an entry a helper: lists change atomically, counts do not
        self._last_call = 0.0

    def convert(self, job: bytes, count: int, size: int) -> int:
        """Do a job of `count` values and `size` bytes on all cores, and count the overflows."""
        if not self._leading.acquire(False):  # the cores are busy with another thread's cast
            return self._board.walk(job, 0, count)
        try:
            blocks = (
                self._threads if size > self._threads * SMALLEST_BLOCK else size // SMALLEST_BLOCK
            )
            if len(self._awake) < blocks - 1:
                self._wake(blocks - 1, size)
            if size >= WORTH_WAKING:
                blocks = max(blocks * BLOCKS_A_THREAD, size // LARGEST_BLOCK)
            return self._board.lead(job, blocks)
        finally:
            self._leading.release()

    @cached_property
    def _pool(self) -> "Executor":
        from concurrent.futures import ThreadPoolExecutor

        return ThreadPoolExecutor(self._threads - 1, thread_name_prefix="narrowcast")

    def _wake(self, wanted: int, size: int) -> None:
        previous, self._last_call = self._last_call, time.perf_counter()
        if size >= WORTH_WAKING or self._last_call - previous < BURST_SECONDS:
            with suppress(RuntimeError):  # no thread can start, as when the interpreter exits
                for _ in range(wanted - len(self._awake)):
                    self._awake.append(None)
                    self._pool.submit(self._assist)

    def _assist(self) -> None:
        self._board.assist()
        self._awake.pop()


crew = cache(Crew)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=crew.cache_clear)  # threads do not survive a fork
