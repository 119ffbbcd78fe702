"""Noticing that a source changed while it was in use, or that an output would replace it.

Weights are read once to verify them and again to write them, so a change in between would give a
result that was never run. Readers `note` each file first, and outputs appear only after `settle`.
"""

import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from narrowcast.errors import DestinationError, SourceChangedError
from narrowcast.storage import STAGING_PREFIX

type Stamp = tuple[int, ...] | None

_noted: ContextVar[dict[Path, Stamp]] = ContextVar("noted")
_reserved: ContextVar[set[Path]] = ContextVar("reserved")


@contextmanager
def watching() -> Iterator[None]:
    """Fail if a noted file changes. That error replaces any other, which it probably caused."""
    with _noted.set({}), _reserved.set(set()):
        try:
            yield
        except SourceChangedError:
            raise
        except Exception:
            settle()
            raise
        settle()


def note(paths: Iterable[Path]) -> None:
    """Remember the state of files that are about to be read, unless it is known already."""
    noted = _noted.get({})
    for path in paths:
        if path not in noted and STAGING_PREFIX not in str(path):
            noted[path] = _stamp(path)


def reserve(paths: Iterable[Path]) -> None:
    """Remember where outputs will go. Which files a job reads is known only when it ends."""
    _reserved.get(set()).update(paths)


def settle() -> None:
    """Check the noted files for the last time: all reading is done."""
    noted = _noted.get({})
    outputs = {stamp[:2]: path for path in _reserved.get(set()) if (stamp := _stamp(path))}
    for path, stamp in noted.items():
        if stamp and (output := outputs.get(stamp[:2])):
            raise DestinationError(
                f"{output}: this job reads that file, so nothing was written; choose another name"
            )
        if _stamp(path) != stamp:
            raise SourceChangedError(
                f"{path}: the source changed while it was being read, so nothing was written; "
                "try again when nothing else writes to it"
            )
    noted.clear()


def _stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except OSError, ValueError:
        return None
    identity = status.st_dev, status.st_ino
    if stat.S_ISDIR(status.st_mode):  # its times change with any neighbour's temporary file
        return identity
    # Tools such as `cp -p` set the modification time back, but cannot do so with the change time.
    return *identity, status.st_size, status.st_mtime_ns, status.st_ctime_ns
