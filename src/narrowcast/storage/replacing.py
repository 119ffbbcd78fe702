"""Moving finished outputs into place, without losing anything that they do not replace."""

import ctypes
import errno
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from narrowcast.errors import DestinationError
from narrowcast.storage import STAGING_PREFIX
from narrowcast.storage.names import is_weights, listing, unsharded
from narrowcast.storage.permissions import access_of, restrict

type Move = tuple[Path, Path]  # a finished output, and its place

RENAME_EXCHANGE = 2  # on macOS too, as RENAME_SWAP
# What loaders read if they find it beside a model: configs, templates, code and vocabularies
SETTINGS = re.compile(r"\.(json|jinja|model|spm|tiktoken|py)$|^(vocab|merges)|tokens\.txt$")
FOUND_IN_SUBFOLDERS = (".onnx", ".jinja")
REPORT = re.compile(rb'\{\s*"version": \d+,\s*"kind"')  # how one of ours starts


def unused_name(folder: Path) -> Path:
    return folder / f"{STAGING_PREFIX}{os.urandom(8).hex()}"


def publish(moves: list[Move]) -> None:
    """Make all moves or none. What is replaced ends up beside the temporaries."""
    stages = {place: temporary.parent for temporary, place in moves}
    replacing = any(os.path.lexists(place) for place in stages)
    steps = [step for move in moves for step in _steps(*move)]
    if replacing:  # else a power cut could leave the old files gone, and the new ones empty
        for temporary, _ in moves:
            for path in (*temporary.rglob("*"), temporary):
                _sync(path)
    _take(steps, stages)
    for folder in {place.parent for _, place in steps} if replacing else ():
        _sync(folder)


def _steps(new: Path, old: Path) -> Iterator[tuple[Path | None, Path]]:
    """What goes to each place. None clears a place. A folder with the user's files in it stays."""
    if old.is_symlink() or not old.exists() or (new.is_file() and old.is_file()):
        yield new, old
        return
    if new.is_dir() != old.is_dir():
        kinds = ("file", "folder") if new.is_dir() else ("folder", "file")
        raise DestinationError("{}: is a {}, and the result a {}; name another".format(old, *kinds))
    names = {path.name for path in new.iterdir()}
    left = {path.name for path in old.iterdir()} - names
    models = set(map(unsharded, names))
    old_shards = {name for name in left if unsharded(name) in models and (old / name).is_file()}
    if others := [found for name in sorted(left - old_shards) for found in _loadable(old / name)]:
        raise DestinationError(
            f"{old}: holds {listing(path.relative_to(old) for path in others)}, which the result "
            "lacks and a loader could take for a part of it; move that away, or choose another "
            "destination"
        )
    steps = [step for name in sorted(names) for step in _steps(new / name, old / name)]
    if left == old_shards and all(place.parent == old for _, place in steps):
        yield new, old
    else:
        restrict(old, access_of([new]))
        yield from steps
        yield from ((None, old / name) for name in old_shards)


def _loadable(path: Path) -> Iterator[Path]:
    """The files here that would change what the folder around them loads as."""
    if path.name.startswith("."):
        return
    if path.is_dir():
        yield from (inner for inner in path.rglob("*") if inner.suffix in FOUND_IN_SUBFOLDERS)
    elif is_weights(path.name):
        yield path
    elif SETTINGS.search(path.name) and path.is_file():
        with path.open("rb") as file:
            if not REPORT.match(file.read(64)):
                yield path


def _take(steps: list[tuple[Path | None, Path]], stages: dict[Path, Path]) -> None:
    moves = [(new, place) for new, place in steps if new]
    if len(steps) == 1 and moves[0][0].is_file():
        moves[0][0].replace(moves[0][1])
        return
    if len(steps) == 1 and _exchange(*moves[0]):
        return
    # Old files step aside first, so that old and new parts of a model are never seen together.
    aside = [
        (place, unused_name(next(stages[p] for p in stages if place.is_relative_to(p))))
        for _, place in steps
        if os.path.lexists(place)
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


def _sync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    except PermissionError:  # Windows opens neither folders nor read-only copies for this
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # the disk has no such thing
            raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        os.close(descriptor)
