"""Keeping an output as private as its sources, and as what it replaces."""

import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from narrowcast.storage.names import is_weights
from narrowcast.storage.paths import exists

OWNER, GROUP, OTHERS = stat.S_IRWXU, stat.S_IRWXG, stat.S_IRWXO

type Access = set[tuple[int, int]]  # the distinct modes and groups of some files


def copy_file(source: Path, destination: Path) -> None:
    """Copy a file with its permissions, though not set-user-ID and the like."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.copy(destination)
    _chmod(destination, source.stat().st_mode & (OWNER | GROUP | OTHERS))


def inherit(output: Path, sources: Sequence[Path], replaced: Path) -> None:
    """Restrict a new file, or each entry of a new folder that is made from the source folder."""
    root = next((source for source in sources if source.is_dir()), None)
    if not (root and output.is_dir()):
        restrict(output, access_of([*sources, replaced]))
        return
    names = [path.relative_to(output) for path in (output, *output.rglob("*"))]
    # A file under a new name may come from any of those whose names are gone, or from any weights.
    same = {root / name for name in names}
    of_new_names = access_of(s for s in sources if s not in same or is_weights(s.name))
    for name in names:
        path, origin = output / name, root / name
        if path.is_dir() and origin.is_dir():
            _chmod(path, origin.stat().st_mode | OWNER)
        limits = access_of([origin]) or (set() if path.is_dir() else of_new_names)
        restrict(path, limits | access_of([replaced / name]))


def access_of(paths: Iterable[Path]) -> Access:
    """Of those that exist."""
    return {(status.st_mode, status.st_gid) for status in map(Path.stat, filter(exists, paths))}


def restrict(path: Path, limits: Access) -> None:
    """Take from `path` every access that one of the limits denies to others."""
    own = path.stat()
    mode, group = own.st_mode, own.st_gid
    for limit, _ in limits:
        mode &= limit | ~(GROUP | OTHERS)
    if mode & GROUP & ~(mode << 3):  # the group may do more than others, so which one it is matters
        groups = {owner for _, owner in limits} or {group}
        if len(groups) == 1 and group not in groups:
            with suppress(OSError):
                os.chown(path, -1, *groups)
                [group] = groups
        if groups != {group}:
            mode &= mode << 3 | ~GROUP
    if mode != own.st_mode:
        _chmod(path, mode)


def _chmod(path: Path, mode: int) -> None:
    with suppress(PermissionError):  # FAT and some network disks have no permissions
        path.chmod(stat.S_IMODE(mode))
