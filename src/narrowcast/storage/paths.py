"""Checks on a user's files, and on paths named in them, which must not lead elsewhere."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from narrowcast.errors import FileError, InputError, MissingFileError, NarrowcastError
from narrowcast.storage.sources import note

LFS_POINTER = b"version https://git-lfs"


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
    if not any(real.is_relative_to(root) for root in (home, *_blob_folders(home))):
        raise InputError(
            f"{named_by}: {name!r} is a link that leads outside the folder; "
            "replace it with a copy of the file"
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
            raise InputError(f"{path}: a Git LFS pointer, not the data; run `git lfs pull`")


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


def _blob_folders(folder: Path) -> list[Path]:
    """Hugging Face's `CACHE/REPO/snapshots/...` link into `REPO/blobs`, and on to `CACHE/blobs`."""
    repos = [above.parent for above in folder.parents if above.name == "snapshots"]
    caches = [repo.parent for repo in repos if "--" in repo.name]
    return [home / "blobs" for home in (*repos, *caches)]
