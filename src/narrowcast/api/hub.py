"""Sources on the Hugging Face hub, as `hf://OWNER/NAME[@REVISION][/PATH]`."""

import glob
import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub as hub
from huggingface_hub import constants, errors

from narrowcast.errors import FileError, MissingFileError, UsageError
from narrowcast.storage.names import INDEX, OTHER, Name, copies, format_rank, is_weights

ADDRESS = re.compile(
    r"hf://(?:models/)?([\w.-]+/[\w.-]+)(?:@(refs/pr/\d+|[^/]+))?(?:/(.*))?", re.IGNORECASE
)
SETTINGS = (".json", ".txt", ".model", ".jinja")  # what verification reads beside an ONNX model
DATA_ENDING = r"(\.onnx)?[._](data(_\d+)?|weights|bin|pb)"  # of an ONNX model's external data
SMALLEST_COPY = 1 / 8  # of a model's size: its float32 weights in 4 bits


def fetch(address: str) -> tuple[Path, list[Name]]:
    """Fetch what a command needs into the hub's cache. Gives its place, and the weights left."""
    match = ADDRESS.fullmatch(address)
    if not match or ".." in (inner := Name((match[3] or "").strip("/"))).parts:
        raise UsageError(f"{address}: not an address such as hf://OWNER/NAME[@REVISION][/PATH]")
    repository, revision = match[1], match[2] and unquote(match[2])
    try:
        sizes = _files(repository, revision)
        if not (wanted := _needed(sizes, inner)):
            raise MissingFileError(
                f"{address}: the repository has no such file or model; check the path on its page"
            )
        patterns = [glob.escape(str(name)) for name in wanted]
        root = Path(hub.snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except FileError:
        raise
    except errors.HFValidationError:
        raise UsageError(f"{address}: no name that the hub allows; check its spelling") from None
    except errors.RepositoryNotFoundError, errors.RevisionNotFoundError:
        raise MissingFileError(
            f"{address}: not found, private or gated; check the name, or run `hf auth login`"
        ) from None
    except Exception as error:  # the client lets the errors of its HTTP library through
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        advice = "check the connection and try again; a whole copy in the cache is used under "
        advice += "HF_HUB_OFFLINE=1"
        if constants.HF_HUB_OFFLINE:
            advice = "unset HF_HUB_OFFLINE, as the cache has no whole copy"
        raise FileError(f"{address}: cannot be fetched ({cause}); {advice}") from error
    left_out = [n for n in sizes.keys() - wanted if inner in n.parents and is_weights(n.name)]
    return (root if inner in sizes else _only(root, wanted)) / inner, left_out


def _files(repository: str, revision: str | None) -> dict[Name, int]:
    """The size of each file. Offline, the client's stored list shows what the cache lacks."""
    if not constants.HF_HUB_OFFLINE:
        entries = list(hub.list_repo_tree(repository, revision=revision, recursive=True))
    else:
        try:
            entries = list(hub.get_cached_repo_tree(repository, revision=revision))
        except errors.CachedRepoTreeNotFoundError:  # `from_pretrained` stores none
            root = Path(hub.snapshot_download(repository, revision=revision))
            return {name: (root / name).stat().st_size for name in _cached(root)}
    return {Name(file.path): file.size for file in entries if isinstance(file, hub.RepoFile)}


def _needed(sizes: Mapping[Name, int], inner: Name) -> set[Name]:
    """Every model at the address once, with the files that go with it."""
    if inner in sizes:
        stem = re.escape(inner.stem)
        companion = stem + (DATA_ENDING if inner.suffix == ".onnx" else r"\.(param|bin)")
        is_whole = inner.suffix not in (".onnx", ".param", ".bin")
        beside = [] if is_whole else [name for name in sizes if name.parent == inner.parent]
        found = {inner, *(name for name in beside if re.fullmatch(companion, name.name))}
    else:
        below = {name.relative_to(inner) for name in sizes if inner in name.parents}
        found = {inner / n for n in below - copies(below) if not n.name.startswith("optimizer")}
        weights = {name for name in found if is_weights(name.name)}
        foreign = {
            n for n in weights if format_rank(n) == OTHER and n.suffix not in (".npy", ".npz")
        }
        # A format that cannot be converted holds the same model again, unless it is too small to.
        size = sum(sizes[name] for name in weights - foreign)
        found -= {name for name in foreign if sizes[name] >= SMALLEST_COPY * size}
        if weights == foreign:
            return set()
    homes = {home for n in found if n.suffix == ".onnx" for home in (n.parent, n.parent.parent)}
    settings = (name for name in sizes if name.parent in homes and name.suffix in SETTINGS)
    return found | {name for name in settings if not INDEX.search(name.name)}


def _cached(root: Path) -> set[Name]:
    found = (Name(path.relative_to(root)) for path in root.rglob("*") if path.is_file())
    return {name for name in found if ".cache" not in name.parts}


def _only(root: Path, wanted: set[Name]) -> Path:
    """A folder of just these files, so that a result does not depend on what else is cached."""
    if _cached(root) == wanted:
        return root
    view = root / ".cache" / hashlib.sha256(repr(sorted(wanted)).encode()).hexdigest()[:16]
    for name in wanted:
        (view / name).parent.mkdir(parents=True, exist_ok=True)
        link = os.symlink if (root / name).is_symlink() else os.link  # as the cache itself does
        with suppress(FileExistsError):
            link((root / name).resolve(), view / name)
    return view
