"""What the command does about the process that it runs in: streams, signals and limits."""

import atexit
import errno
import gc
import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from narrowcast.errors import FileError

LEAST_ADDRESSES = 112 << 20  # bytes, in which Python and NumPy fit
STOP_SIGNALS = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGXCPU", "SIGBREAK")  # no system has them all
REUSED_BLOCK = 4 << 20  # bytes


def prepare() -> None:
    gc.set_threshold(1_000_000)  # a model is many long-lived objects, so collecting finds nothing
    # glibc gives memory back, to fault it in again, unless a larger block has been freed before.
    bytes(REUSED_BLOCK)
    # NumPy's threads otherwise spin for their first 0.1 s, on cores that the job could use.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")  # as a power of two, in clock cycles
    if addresses := _limits().get("-v"):  # OpenBLAS ends the process if it cannot reserve its own
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        if addresses < LEAST_ADDRESSES:
            sys.exit(f"Error: {lack_of_memory(MemoryError('NumPy cannot be loaded'))}")
    for name in STOP_SIGNALS:
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) is signal.SIG_DFL:  # `nohup` asks to ignore one
            signal.signal(number, signal.default_int_handler)  # clean up as after Ctrl-C
    # An output file must not get the number of a closed stream, to which libraries write logs.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stderr = sys.stderr or io.StringIO()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not suit the terminal


@contextmanager
def quick_exit() -> Iterator[None]:
    """Skip the interpreter's teardown, which frees every object and is a tenth of a small job.

    Exit handlers run in reverse order, so those that the job registers still come first.
    """
    status = None
    atexit.register(lambda: isinstance(status, int) and os._exit(status))
    try:
        yield
    except SystemExit as request:
        status = request.code
        raise


def say(text: str, *, err: bool = False) -> None:
    """Print a line. A reader that has gone, as `head` does, is no error."""
    try:
        click.echo(text, err=err)
    except OSError as error:
        silence(2 if err else 1)
        if not err and error.errno != errno.EPIPE:
            raise FileError(
                f"the work is done, but standard output cannot be written ({error.strerror}); "
                "send it elsewhere"
            ) from error


def silence(descriptor: int) -> None:
    """Drop what a broken stream still holds, which Python would try again to write at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _limits() -> dict[str, int]:
    """On this process's memory, in bytes, by the option of `ulimit` that sets each."""
    if sys.platform == "win32":
        return {}
    import resource

    kinds = {"-v": resource.RLIMIT_AS, "-d": resource.RLIMIT_DATA}
    limits = {flag: resource.getrlimit(kind)[0] for flag, kind in kinds.items()}
    return {flag: limit for flag, limit in limits.items() if limit != resource.RLIM_INFINITY}


def lack_of_memory(error: Exception) -> str | None:
    """The message for an error that too little memory explains.

    Under a limit, that comes in many forms: a library that does not load, or a thread that does
    not start.
    """
    for flag, limit in _limits().items():
        lines = str(error).strip().splitlines() or [type(error).__name__]
        return (
            f"probably out of memory under the limit of {limit >> 20:,} MiB "
            f"({lines[-1]}); raise it with `ulimit {flag}`"
        )
    if isinstance(error, MemoryError):
        return "out of memory; close other programs, or try smaller --inputs or --weights-only"
    return None
