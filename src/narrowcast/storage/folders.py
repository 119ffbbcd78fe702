"""Walking a model's folder, past what is no part of a model."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from narrowcast.errors import InputError
from narrowcast.storage import STAGING_PREFIX
from narrowcast.storage.names import Name, is_weights
from narrowcast.storage.paths import PrivateFileError, is_hidden, member
from narrowcast.storage.sources import note

MAX_ENTRIES = 100_000
MAX_DEPTH = 32

# Results get uploaded. Most keys and tools' records are hidden files, and these are the others.
PRIVATE = re.compile(
    r"id_(rsa|dsa|ecdsa|ed25519)|_netrc|(hf_)?token|hf_token\.txt|stored_tokens|kaggle\.json"
    r"|(credentials?|secrets?)(\.\w+)?|.*\.(env|pem|p12|pfx|key)|wandb|__pycache__|__MACOSX",
    re.IGNORECASE,
)
UNFINISHED = (".incomplete", ".part", ".crdownload", ".aria2")  # what downloaders add to a name


class Listing(NamedTuple):
    files: list[Name]  # sorted
    left_out: list[Name]  # files and folders


def list_folder(folder: Path) -> Listing:
    """Every file below the folder. A link that leaves it is refused."""
    found, seen = Listing([], []), 0

    def walk(inner: Name, above: tuple[str, ...]) -> None:
        nonlocal seen
        if (real := os.path.realpath(folder / inner)) in above:
            raise InputError(f"{folder}: {str(inner)!r} links to a folder that holds it; remove it")
        if len(above) > MAX_DEPTH:
            raise InputError(f"{folder}: nests over {MAX_DEPTH} folders deep; name a model's own")
        for entry in sorted(os.scandir(real), key=lambda entry: entry.name):
            if (seen := seen + 1) > MAX_ENTRIES:
                raise InputError(f"{folder}: holds over {MAX_ENTRIES:,} files; name a model's own")
            if entry.name.startswith(STAGING_PREFIX):
                continue
            if _is_private(folder, name := inner / entry.name, entry):
                found.left_out.append(name)
            elif name.suffix in UNFINISHED and is_weights(name.stem):
                raise InputError(f"{folder / name}: an unfinished download; finish or remove it")
            elif entry.is_file():
                found.files.append(name)
            else:
                walk(name, (*above, real))

    walk(Name(), ())
    note(folder / name for name in found.files)
    return found


def size_of_files(folder: Path, names: Iterable[Name]) -> int:
    return sum((folder / name).stat().st_size for name in names)


def _is_private(folder: Path, name: Name, entry: os.DirEntry[str]) -> bool:
    if is_hidden(entry.name) or PRIVATE.fullmatch(entry.name):
        return True
    if entry.is_file(follow_symlinks=False) or entry.is_dir(follow_symlinks=False):
        return False
    try:
        real = member(folder, str(name), folder).resolve()
    except PrivateFileError:
        return True
    return bool(PRIVATE.fullmatch(real.name))
