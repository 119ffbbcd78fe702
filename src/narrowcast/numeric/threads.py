"""Worker threads for large arrays, kept between calls: starting one takes as long as a cast."""

import os
import threading
from contextlib import suppress
from functools import cache
from time import perf_counter

from narrowcast.numeric.kernels import building

MAX_THREADS = 16  # enough to saturate memory
# Sizes are bytes read and written.
SMALLEST_BLOCK = 3 << 16
WORTH_WAKING = 1 << 22  # a smaller job ends before a sleeping thread wakes
LARGEST_BLOCK = 1 << 24
BLOCKS_PER_THREAD = 4  # so that a worker that wakes late still finds work
BURST_SECONDS = 1e-4  # if calls come this close together, woken workers help with the next


@cache
def core_count() -> int:
    """How many threads are worth running."""
    return min(os.process_cpu_count() or 1, MAX_THREADS)


class ThreadPool:
    """The caller always works too, and never waits for a worker that has not begun."""

    def __init__(self) -> None:
        from narrowcast.numeric.codegen.work_queue import WorkQueue

        self._queue, self._busy, self._last_call = WorkQueue(), threading.Lock(), 0.0
        self._wakeups = [threading.Lock() for _ in range(core_count() - 1)]  # released to wake
        with suppress(RuntimeError):  # no thread can start, as when the interpreter exits
            for wakeup in self._wakeups:
                threading.Thread(None, self._work, "narrowcast", [wakeup], daemon=True).start()

    def convert(self, job: bytes, count: int, size: int) -> int:
        """Do a job of `count` values and `size` bytes on all cores, and count the overflows."""
        if self._busy.locked():  # the cores are busy with another thread's cast
            return self._queue.walk(job, 0, count)
        with self._busy:
            previous, self._last_call = self._last_call, perf_counter()
            wakeups = self._wakeups[: size // SMALLEST_BLOCK - 1]
            if size >= WORTH_WAKING or self._last_call - previous < BURST_SECONDS:
                for wakeup in wakeups:
                    if wakeup.locked():
                        wakeup.release()
            blocks = len(wakeups) + 1
            if size >= WORTH_WAKING:
                blocks = max(blocks * BLOCKS_PER_THREAD, size // LARGEST_BLOCK)
            return self._queue.submit(job, blocks)

    def _work(self, wakeup: threading.Lock) -> None:
        while wakeup.acquire():
            self._queue.poll()


_pool = cache(ThreadPool)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # threads do not survive a fork


def thread_pool() -> ThreadPool:
    with building:
        return _pool()
