"""Outputs that appear whole or not at all, and never at the cost of a source."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from narrowcast.errors import DestinationError, FileError, NarrowcastError
from narrowcast.storage import STAGING_PREFIX
from narrowcast.storage.names import Name, is_weights, model_of
from narrowcast.storage.permissions import inherit
from narrowcast.storage.replacing import publish, unused_name
from narrowcast.storage.sources import note, reserve, settle

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def check_destinations(
    destinations: Sequence[Path], sources: Iterable[Path], *, overwrite: bool
) -> None:
    """Before the work: refuse a destination that exists, cannot be written or harms a source."""
    with ExitStack() as cleanup:
        _prepare(destinations, list(sources), overwrite, cleanup)


def _refuse_clashes(destinations: Sequence[Path], sources: Iterable[Path], overwrite: bool) -> None:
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


def _refuse_other_folder(destination: Path, sources: list[Path]) -> None:
    """A folder is replaced only by a folder, and only if it holds one of the same models."""
    if destination.is_symlink() or not destination.is_dir():
        return
    if not (root := next((source for source in sources if source.is_dir()), None)):
        raise DestinationError(
            f"{destination}: is a folder; name a file, or end the name in {os.sep} to write inside"
        )
    models = {model_of(Name(s.relative_to(root))) for s in sources if root in s.parents}
    held = (
        home / path.name
        for home in {model.parent for model in models}
        for path in (destination / home).glob("*")
        if is_weights(path.name)
    )
    if any(destination.iterdir()) and models.isdisjoint(map(model_of, held)):
        raise DestinationError(
            f"{destination}: holds other files than an earlier result, so it is not replaced; "
            f"-o {destination}{os.sep} puts the result inside it"
        )


@contextmanager
def staged(
    destinations: Sequence[Path], sources: Iterable[Path], *, overwrite: bool
) -> Iterator[list[Path]]:
    """Yield a path to write for each destination, and move them into place on success.

    Temporaries have their final names, in a hidden folder beside the destination, so files that
    refer to each other work there. The first destination is the last to appear. For a folder,
    `sources` are the source folder and its files. Outputs are never more readable than these.
    """
    sources = list(sources)
    with ExitStack() as cleanup:
        moves = _prepare(destinations, sources, overwrite, cleanup)
        try:
            yield [temporary for temporary, _ in moves]
            moves = [move for move in moves if move[0].exists()]
            _refuse_clashes([place for _, place in moves], (), overwrite)
            if not any(STAGING_PREFIX in str(place) for _, place in moves):  # else more will follow
                settle()
            for temporary, place in moves:
                inherit(temporary, sources, place)
            publish(moves)
        except OSError as error:
            ours = error.errno in NO_ROOM or STAGING_PREFIX in str(error.filename)
            if isinstance(error, NarrowcastError) or not ours:
                raise
            raise _unwritable(destinations[0], error) from error


def _prepare(
    destinations: Sequence[Path], sources: list[Path], overwrite: bool, cleanup: ExitStack
) -> list[tuple[Path, Path]]:
    """Check the destinations, and give a temporary and the real place for each."""
    note(sources)
    try:
        _refuse_clashes(destinations, sources, overwrite=True)
        for destination in destinations:
            _refuse_other_folder(destination, sources)
        _refuse_clashes(destinations, (), overwrite)
        places = [_place(destination) for destination in destinations]
        stages = {parent: _stage(parent, cleanup) for parent in {p.parent for p in places}}
        for place in places:
            with suppress(FileNotFoundError):  # other errors, such as a name too long, show now
                place.lstat()
    except NarrowcastError:
        raise
    except OSError as error:
        raise _unwritable(destinations[0], error) from error
    reserve(destinations)
    return [(stages[place.parent] / place.name, place) for place in places]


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
    stage = unused_name(parent)
    cleanup.callback(shutil.rmtree, stage, ignore_errors=True)
    stage.mkdir(0o700 if os.name == "posix" else 0o777)  # on Windows, files would stay private
    return stage


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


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
