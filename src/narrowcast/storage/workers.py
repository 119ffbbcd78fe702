"""Threads that share a list of jobs, each with its own buffers and open files."""

import threading
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from io import BufferedRandom
from itertools import chain, islice
from pathlib import Path
from typing import cast

import numpy as np
from msgspec import Struct

from narrowcast.errors import SourceChangedError
from narrowcast.numeric.threads import core_count

MAX_OPEN_FILES = 4  # for each thread: a model may have thousands of data files
SMALL_BUFFER = 512  # buffered files retry short reads and writes; larger ones would read ahead


class Extent(Struct, frozen=True):
    """A run of bytes in a file."""

    path: Path
    offset: int
    size: int
    owner: object = None  # keeps a scratch file alive


class Workspace:
    """One thread's buffers and files. With a handle of its own, it can seek on any system."""

    def __init__(self) -> None:
        self._buffers: dict[str, memoryview] = {}
        self._files: dict[Path, BufferedRandom] = {}

    def buffer(self, role: str, size: int) -> memoryview:
        """Scratch memory, valid until the next request for the same role."""
        held = self._buffers.get(role)
        if held is None or len(held) < size:
            held = self._buffers[role] = np.empty(size, np.uint8).data
        return held[:size]

    def file(self, path: Path, mode: str = "rb") -> BufferedRandom:
        if (file := self._files.get(path)) is None:
            if len(self._files) == MAX_OPEN_FILES:
                self._files.pop(next(iter(self._files))).close()
            file = self._files[path] = cast(BufferedRandom, path.open(mode, SMALL_BUFFER))
        return file

    def read_into(self, out: memoryview, data: Extent | bytes | memoryview, start: int) -> None:
        if not isinstance(data, Extent):
            out[:] = memoryview(data).cast("B")[start : start + len(out)]
            return
        file = self.file(data.path)
        file.seek(data.offset + start)
        if file.readinto(out) < len(out):  # readers check every extent against the file's size
            raise SourceChangedError(
                f"{data.path}: the source changed while it was read; run again"
            )

    def write_at(self, path: Path, data: memoryview, offset: int) -> None:
        file = self.file(path, "r+b")
        file.seek(offset)
        file.write(data)

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


def run[Job](
    jobs: Iterable[Job],
    work: Callable[[Workspace, Job], int],
    report: Callable[[int], None] = lambda done: None,
) -> None:
    """Do all jobs, and `report` the sum of what `work` has returned, on the calling thread.

    Jobs are drawn one at a time, so there may be any number. The first failure stops the rest.
    """
    rest = iter(jobs)
    first = list(islice(rest, core_count()))
    pending, lock = chain(first, rest), threading.Lock()
    failures: list[BaseException] = []
    done = 0

    def drain(report: Callable[[int], None]) -> None:
        nonlocal done
        amount = 0
        try:
            with closing(Workspace()) as space:
                while not failures:
                    with lock:
                        done += amount
                        job = next(pending, None)
                    if job is None:
                        return
                    report(done)
                    amount = work(space, job)
        except BaseException as error:
            failures.append(error)

    helpers = [threading.Thread(target=drain, args=(lambda done: None,)) for _ in first[1:]]
    try:
        with suppress(RuntimeError):  # a cap on memory or threads leaves the work to fewer
            for helper in helpers:
                helper.start()
        drain(report)
        for helper in filter(threading.Thread.is_alive, helpers):
            helper.join()
    except BaseException as error:  # Ctrl-C: no thread may still write when the caller cleans up
        failures.insert(0, error)
        for helper in filter(threading.Thread.is_alive, helpers):
            helper.join()
    if failures:
        raise failures[0]
    report(done)
