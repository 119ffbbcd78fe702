"""Running file conversions here, or as independent tasks on an executor or a Dask cluster."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from narrowcast.errors import FileError, NarrowcastError, UsageError
from narrowcast.formats.checkpoints.conversion import Job, Outcome, convert_file
from narrowcast.options import Options
from narrowcast.storage.progress import Progress, silent

if TYPE_CHECKING:
    from concurrent.futures import Executor

STAGE = "Converting"
CONNECT_SECONDS = 10


def run_jobs(jobs: Sequence[Job], options: Options, scratch: Path) -> list[Outcome]:
    """The outcomes in order. `scratch` is a folder on the outputs' disk that the caller removes."""
    if options.tensors.executor:
        return _submit(jobs, options, scratch)
    if len(jobs) == 1:
        return [convert_file(jobs[0], options.progress, options.progress)]
    marks = [0, *accumulate(job.contents.path.stat().st_size for job in jobs)]
    return [
        convert_file(job, silent, _part_of(options.progress, start, end, marks[-1]))
        for job, start, end in zip(jobs, marks, marks[1:], strict=False)
    ]


@contextmanager
def executor_for(address: str) -> Iterator[Executor]:
    """A Dask cluster. Its workers need narrowcast, and all files under the same paths."""
    try:
        from distributed import Client
        from distributed.comm.addressing import resolve_address
    except ImportError:
        raise UsageError("--scheduler needs Dask: pip install 'narrowcast[dask]'") from None
    try:
        resolve_address(address)  # a Client takes long to fail on these, and prints a traceback
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except ValueError, TypeError:
        raise UsageError(f"--scheduler {address!r} is no address such as tcp://HOST:8786") from None
    except OSError:
        raise FileError(f"{address}: no Dask scheduler answers; check the address") from None
    with client:
        yield client.get_executor(pure=False)  # type: ignore[no-untyped-call]


def attempt(job: Job, scratch: Path) -> Outcome:
    """A task that can be killed, retried or run twice at once: its output appears whole."""
    assert job.output
    if not scratch.is_dir():
        raise FileError(
            f"{job.contents.path}: a worker cannot see the output; all must share a file system"
        )
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        own = Path(folder, job.output.name)
        outcome = convert_file(replace(job, output=own), silent, silent)
        own.replace(job.output)
    return outcome


def _submit(jobs: Sequence[Job], options: Options, scratch: Path) -> list[Outcome]:
    from concurrent.futures import Future, as_completed, wait

    assert options.tensors.executor
    futures: dict[Future[Outcome], Job] = {}
    job = jobs[0]
    try:
        for job in jobs:
            futures[options.tensors.executor.submit(attempt, job, scratch)] = job
        for done, future in enumerate(as_completed(futures), 1):
            job = futures[future]
            future.result()
            options.progress(STAGE, done, len(jobs))
        return [future.result() for future in futures]
    except NarrowcastError, OSError:
        raise
    except Exception as error:  # each executor has its own errors for a lost worker
        raise NarrowcastError(
            f"{job.contents.path}: the executor failed ({type(error).__name__}); "
            "check its workers' logs"
        ) from error
    finally:
        wait([future for future in futures if not future.cancel()])


def _part_of(progress: Progress, start: int, end: int, whole: int) -> Progress:
    return lambda _, done, total: progress(
        STAGE, start + done * (end - start) // max(total, 1), whole
    )
