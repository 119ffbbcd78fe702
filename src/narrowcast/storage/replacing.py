"""Moving finished outputs into place, without losing anything that they do not replace."""

import ctypes
import errno
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from narrowcast.errors import DestinationError
from narrowcast.storage import STAGING_PREFIX
from narrowcast.storage.folders import is_weights
from narrowcast.storage.permissions import restrict

type Move = tuple[Path, Path]  # a finished output, and its place

RENAME_EXCHANGE = 2  # on macOS too, as RENAME_SWAP
INDEX = ".index.json"  # of a model's shards


def unused_name(folder: Path) -> Path:
    return folder / f"{STAGING_PREFIX}{os.urandom(8).hex()}"


def not_a_result(folder: Path) -> DestinationError:
    return DestinationError(
        f"{folder}: holds other files than an earlier result, so it is not replaced; "
        f"-o {folder}{os.sep} puts the result inside it"
    )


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


def _steps(new: Path, old: Path, top: bool = True) -> Iterator[tuple[Path | None, Path]]:
    """What goes to each place. None clears a place. A folder with strangers in it stays."""
    if old.is_symlink() or not old.exists():
        yield new, old
    elif new.is_dir() != old.is_dir():
        kinds = ("file", "folder") if new.is_dir() else ("folder", "file")
        raise DestinationError("{}: is a {}, and the result a {}; name another".format(old, *kinds))
    elif new.is_file():
        yield new, old
    else:
        if top and any(old.iterdir()) and not _replaces_a_model(new, old):
            raise not_a_result(old)
        yield from _folder_steps(new, old)


def _folder_steps(new: Path, old: Path) -> Iterator[tuple[Path | None, Path]]:
    names = {path.name for path in new.iterdir()}
    left = {path.name for path in old.iterdir()} - names
    stale = left & _parts_of_replaced(old, names)
    if any(map(is_weights, names)) and (other := sorted(filter(is_weights, left - stale))):
        raise DestinationError(
            f"{old}: holds {other[0]}, which is no part of the result and could be loaded in its "
            "place; move it away, or choose another destination"
        )
    steps = [step for name in sorted(names) for step in _steps(new / name, old / name, top=False)]
    if left == stale and all(place.parent == old for _, place in steps):
        yield new, old
    else:
        restrict(old, [new])
        yield from steps
        yield from ((None, old / name) for name in stale)


def _replaces_a_model(new: Path, old: Path) -> bool:
    return any(
        (old / path.relative_to(new)).exists()
        or _parts_of_replaced(old / path.parent.relative_to(new), {path.name})
        for path in new.rglob("*")
        if is_weights(path.name.removesuffix(INDEX))
    )


def _parts_of_replaced(old: Path, names: set[str]) -> set[str]:
    """The files of the models that `names` replace. The earlier one may have other shards."""
    parts = set()
    for model in {name.removesuffix(INDEX) for name in names}:
        if (old / model).is_file():
            parts.add(model)
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            shards = json.loads((old / (model + INDEX)).read_bytes())["weight_map"].values()
            parts |= {model + INDEX, *(s for s in shards if is_weights(s) and (old / s).is_file())}
    return parts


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
