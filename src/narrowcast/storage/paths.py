"""Paths named inside a user's files, which must not lead elsewhere on the machine."""

import os
from pathlib import Path, PureWindowsPath

from narrowcast.errors import InputError, MissingFileError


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
    if not os.path.exists(real):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        raise MissingFileError(f"{named_by}: needs {name!r}, which is missing from {folder}")
    if not (real.is_file() or real.is_dir()):
        raise InputError(f"{named_by}: {name!r} is not a regular file; remove or replace it")
    return path


def _blob_folders(folder: Path) -> list[Path]:
    """The Hugging Face cache keeps `REPO/snapshots/REVISION/...` as links into `REPO/blobs`."""
    return [above.parent / "blobs" for above in folder.parents if above.name == "snapshots"]
