"""Checks on a user's files, and on paths named in them, which must not lead elsewhere."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from narrowcast.errors import FileError, InputError, MissingFileError, NarrowcastError
from narrowcast.storage.sources import note

LFS_POINTER = b"version https://git-lfs"
# The only hidden places that a link may lead into: where git-annex, Git LFS and DVC keep weights
STORES = (".git/annex/objects", ".git/lfs/objects", ".dvc/cache")


class PrivateFileError(InputError):
    """A path leads to a hidden file, such as `.git/config`, which may hold a secret."""


class NotFetchedError(InputError):
    """A file is only Git LFS's stand-in for the data."""


def is_hidden(name: str) -> bool:
    """`.gitattributes` does not count: the hub needs it to take large files."""
    return name.startswith(".") and name != ".gitattributes"


def exists(path: Path) -> bool:
    """Unlike `Path.exists`, this raises if it cannot tell, as when access is denied."""
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError:
        return False
    return True


def member(folder: Path, name: str, named_by: Path) -> Path:
    """The existing file or folder that `named_by` calls `name`, relative to `folder`."""
    # Windows' rules are the wider ones: both separators, and drives as well as roots.
    spelled = PureWindowsPath(name)
    if not name or "\0" in name or spelled.anchor or ".." in spelled.parts:
        raise InputError(
            f"{named_by}: the path {name!r} leaves the folder; only files inside it are read"
        )
    path = folder / name
    if not os.path.lexists(path):
        path = folder.joinpath(*spelled.parts)  # as written on Windows
    real, home = Path(os.path.realpath(path)), Path(os.path.realpath(folder))
    # A snapshot links into its repository's blobs, and those may link on to the whole cache's.
    blobs = [repo / "blobs", repo.parent / "blobs"] if (repo := hub_repository(home)) else []
    if not any(map(real.is_relative_to, (home, *blobs))):
        raise InputError(
            f"{named_by}: {name!r} is a link that leads outside the folder; "
            "replace it with a copy of the file"
        )
    inner = real.relative_to(home) if real.is_relative_to(home) else Path()
    if any(map(is_hidden, inner.parts)) and not any(map(inner.is_relative_to, STORES)):
        raise PrivateFileError(
            f"{named_by}: {name!r} is a hidden file or links to one, so it is not read; "
            "export the model again under a plain name"
        )
    if not exists(real):
        raise MissingFileError(
            f"{named_by}: needs {name!r}, which is missing from {folder}; copy it there"
        )
    if not (real.is_file() or real.is_dir()):
        raise InputError(f"{named_by}: {name!r} is not a regular file; remove or replace it")
    note([path])
    return path


def refuse_pointer(path: Path) -> None:
    """Refuse the stand-in that Git leaves for a large file that was not fetched."""
    note([path])  # this is the first look that a reader takes
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise NotFetchedError(f"{path}: a Git LFS pointer, not the data; run `git lfs pull`")


@contextmanager
def file_errors(subject: object) -> Iterator[None]:
    """Turn the operating system's errors into ours."""
    try:
        yield
    except NarrowcastError:
        raise
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        failure = kind(f"{error.filename or subject}: {error.strerror or error}")
        failure.errno = error.errno
        raise failure from error


def hub_repository(path: Path) -> Path | None:
    """For a path in `CACHE/models--OWNER--NAME/snapshots/` of Hugging Face, the folder above."""
    homes = (above.parent for above in (path, *path.parents) if above.name == "snapshots")
    return next((home for home in homes if "--" in home.name), None)
