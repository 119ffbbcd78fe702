"""Outputs that appear whole or not at all, and never at the cost of a source."""

import ctypes
import errno
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from narrowcast.errors import DestinationError, FileError, NarrowcastError

STAGING_PREFIX = ".narrowcast-partial-"
RENAME_EXCHANGE = 2  # on macOS too, as RENAME_SWAP
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def check_destinations(
    destinations: Sequence[Path], sources: Iterable[Path], *, overwrite: bool
) -> None:
    """Refuse a destination that exists, or whose writing would change a source."""
    own = {_identity(source): source for source in sources}
    own.pop(None, None)
    around = {_identity(folder): source for folder, source in _folders_around(own.values()).items()}
    if len({_real(destination) for destination in destinations}) < len(destinations):
        raise DestinationError(f"{destinations[0]}: two outputs share a name; choose another")
    for destination in destinations:
        place = _place(destination)
        identity = _identity(place)
        clashes = [
            ("is the source", own.get(identity)),
            ("holds the source", identity and around.get(identity)),
            *(("lies in the source", own.get(_identity(f))) for f in _folders_around([place])),
        ]
        for relation, source in clashes:
            if source:
                raise DestinationError(
                    f"{destination}: the destination {relation} {source}; choose another"
                )
        if place.is_dir() and Path.cwd().is_relative_to(place):
            raise DestinationError(f"{destination}: holds the current folder; choose another")
        if identity and not (place.is_file() or place.is_dir()):
            raise DestinationError(f"{destination}: not a regular file; choose another destination")
        if os.path.lexists(place) and not overwrite:
            raise DestinationError(f"{destination}: exists already; --overwrite replaces it")


@contextmanager
def staged(
    destinations: Sequence[Path], sources: Iterable[Path], *, overwrite: bool
) -> Iterator[list[Path]]:
    """Yield a path to write for each destination, and move them into place on success.

    Temporaries have their final names, in a hidden folder beside the destination, so files that
    refer to each other work there. The first destination is the last to appear.
    """
    check_destinations(destinations, sources, overwrite=overwrite)
    places = [_place(destination) for destination in destinations]
    with ExitStack() as cleanup:
        try:
            stages = {parent: _stage(parent, cleanup) for parent in {p.parent for p in places}}
        except OSError as error:
            raise _unwritable(destinations[0], error) from error
        moves = [(stages[place.parent] / place.name, place) for place in places]
        try:
            yield [temporary for temporary, _ in moves]
            moves = [move for move in moves if move[0].exists()]
            check_destinations([place for _, place in moves], (), overwrite=overwrite)
            _publish(moves)
        except OSError as error:
            ours = error.errno in NO_ROOM or STAGING_PREFIX in str(error.filename)
            if isinstance(error, NarrowcastError) or not ours:
                raise
            raise _unwritable(destinations[0], error) from error


def _unwritable(destination: Path, error: OSError) -> FileError:
    advice = "free some space or " if error.errno in NO_ROOM else ""
    failure = FileError(
        f"{destination}: cannot be written ({error.strerror}); {advice}choose another destination"
    )
    failure.errno = error.errno
    return failure


def _stage(parent: Path, cleanup: ExitStack) -> Path:
    """A new empty folder in `parent`. Folders made on the way go again if they stay empty."""
    for folder in reversed([parent, *parent.parents]):
        if not folder.exists():
            folder.mkdir(exist_ok=True)
            cleanup.callback(_remove_if_empty, folder)
    stage = _unused(parent)  # not mkdtemp, whose private permissions files inherit on Windows
    cleanup.callback(shutil.rmtree, stage, ignore_errors=True)
    stage.mkdir()
    return stage


def _unused(folder: Path) -> Path:
    return folder / f"{STAGING_PREFIX}{os.urandom(8).hex()}"


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _publish(moves: list[tuple[Path, Path]]) -> None:
    for temporary, place in moves:
        if place.is_dir() and not temporary.is_dir():
            raise DestinationError(f"{place}: is a folder; name a file as the destination")
    if len(moves) == 1 and moves[0][0].is_file():
        moves[0][0].replace(moves[0][1])
        return
    if len(moves) == 1 and _exchange(*moves[0]):
        return
    # Old files step aside first, so that old and new parts of a model are never seen together.
    aside = [
        (place, _unused(temporary.parent)) for temporary, place in moves if os.path.lexists(place)
    ]
    with ExitStack() as undo:
        for origin, goal in [*aside, *reversed(moves)]:
            undo.callback(_move_back, origin, goal)
            origin.rename(goal)
        undo.pop_all()


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step, where the system can. No rename replaces a full folder."""
    system = ctypes.CDLL(None) if os.name == "posix" else None
    a, b = bytes(first), bytes(second)
    if linux := getattr(system, "renameat2", None):
        return not linux(0, a, 0, b, RENAME_EXCHANGE)  # absolute paths need no folder handles
    macos = getattr(system, "renamex_np", None)
    return macos is not None and not macos(a, b, RENAME_EXCHANGE)


def _move_back(origin: Path, goal: Path) -> None:
    if not os.path.lexists(origin):
        goal.rename(origin)


def _place(path: Path) -> Path:
    """Where a destination is. If it is itself a link, the link is replaced and not followed."""
    return _real(path) if path.name in ("", "..") else _real(path.parent) / path.name


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike Path.resolve, this never fails on a loop of links


def _identity(path: Path) -> tuple[int, int] | None:
    """What all names of a file share: links of both kinds, and other spellings."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _folders_around(paths: Iterable[Path]) -> dict[Path, Path]:
    """Every folder above a path or above what it links to, with one of the paths that it holds."""
    nearest = {folder: path for path in paths for folder in (path.parent, _real(path).parent)}
    return {
        folder: path
        for near, path in nearest.items()
        for folder in (_real(near), *_real(near).parents)
    }
