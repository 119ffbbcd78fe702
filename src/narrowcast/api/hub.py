"""Sources on the Hugging Face hub, as `hf://OWNER/NAME[@REVISION][/PATH]`."""

import glob
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from narrowcast.errors import FileError, MissingFileError, UsageError
from narrowcast.storage.folders import is_weights

Name = PurePosixPath  # of a file in a repository

ADDRESS = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@(refs/pr/\d+|[^/]+))?(?:/(.*))?", re.IGNORECASE)
CHECKPOINTS = ((".safetensors",), (".bin", ".pt", ".pth", ".ckpt"))  # the better format first
OTHER_MODELS = ((".onnx",), (".npy", ".npz"))
# Copies of a model in other types, and the state of its training.
SPARE = re.compile(r"[._-](quantized|q?u?int\d|q\d\w*|b?fp?(16|32)|bnb4|non_ema)(\b|_)|^optimizer")
MAIN = re.compile(r"(diffusion_)?(pytorch_)?model[-.]")
SETTINGS = (".json", ".txt", ".model", ".jinja")  # what verification reads beside an ONNX model


def local(address: str) -> Path:
    """Fetch what a command needs into the hub's cache, and give its place there."""
    import huggingface_hub as hub
    from huggingface_hub import constants, errors

    repository, revision, inner = _parsed(address)
    try:
        if constants.HF_HUB_OFFLINE:
            cached = Path(hub.snapshot_download(repository, revision=revision, allow_patterns=[]))
            names, revision = _cached(cached), cached.name
        else:
            info = hub.model_info(repository, revision=revision)
            names = {Name(file.rfilename) for file in info.siblings or ()}
        if not (wanted := _needed(names, inner)):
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
        raise FileError(
            f"{address}: cannot be fetched ({cause}); check the connection, or set "
            "HF_HUB_OFFLINE=1 to use what is in the cache"
        ) from error
    return (root if inner in names else _only(root, wanted)) / inner


def folder_name(address: str) -> str:
    """What to call a folder that is fetched from this address."""
    repository, _, inner = _parsed(address)
    return "-".join([repository.partition("/")[2], *inner.parts])


def _parsed(address: str) -> tuple[str, str | None, Name]:
    match = ADDRESS.fullmatch(address)
    if not match or ".." in (inner := Name((match[3] or "").strip("/"))).parts:
        raise UsageError(f"{address}: not an address such as hf://OWNER/NAME[@REVISION][/PATH]")
    return match[1], match[2] and unquote(match[2]), inner


def _needed(names: Collection[Name], inner: Name) -> set[Name]:
    """The files of one model, in one format, and the small files that describe it."""
    if inner in names:
        models, others = {inner}, set()
    else:
        below = [name for name in names if inner in name.parents]
        models = set(_models(below))
        homes = {name.parent for name in models} | {inner}
        unused = {name.parent for name in below if is_weights(name.name)} - homes
        others = {
            name
            for name in below
            if not is_weights(name.name) and ".index." not in name.name
            if not unused.intersection(name.parents) or name.parent in homes
        }
    if not models:
        return set()
    if any(model.suffix == ".onnx" for model in models):
        homes = {home for model in models for home in (model.parent, model.parent.parent)}
        others |= {n for n in names if n.parent in homes and n.suffix in SETTINGS}
        others -= {name for name in others if ".index." in name.name}
    return models | others | {n for n in names for model in models if _belongs(n, model, inner)}


def _models(names: list[Name]) -> Iterator[Name]:
    """In each folder, the files of the best format. ONNX counts only without any checkpoint."""
    homes = defaultdict(list)
    for name in names:
        if is_weights(name.name):
            homes[name.parent].append(name)
    configured = {name.parent for name in names if name.name == "config.json"}
    exported = {name.parent for name in names if name.suffix in (".onnx", ".xml")}
    for formats in (CHECKPOINTS, OTHER_MODELS):
        chosen = {home: best for home, held in homes.items() if (best := _best(held, formats))}
        for home in exported if formats is CHECKPOINTS else ():  # where .bin is no PyTorch file
            if home in chosen and not (MAIN.match(chosen[home][0].name) or home in configured):
                del chosen[home]
        if chosen:
            # Beside folders with a configuration, others hold the same weights for other tools.
            main = configured.intersection(chosen) or chosen
            yield from (name for home in main for name in chosen[home])
            return


def _best(held: list[Name], formats: tuple[tuple[str, ...], ...]) -> list[Name]:
    for suffixes in formats:
        if found := [name for name in held if name.suffix.lower() in suffixes]:
            found = [name for name in found if not SPARE.search(name.name)] or found
            if formats is CHECKPOINTS and any(MAIN.match(name.name) for name in found):
                return [name for name in found if not name.name.startswith("consolidated")]
            return found
    return []


def _belongs(name: Name, model: Name, inner: Name) -> bool:
    """Whether a file is the data, the other half or the index of a model's file."""
    if name.parent != model.parent:
        return False
    if model.suffix == ".onnx":
        endings = r"(\.onnx)?[._](data(_\d+)?|weights|bin|pb)"
        return bool(re.fullmatch(re.escape(model.stem) + endings, name.name))
    if {name.suffix, model.suffix} == {".param", ".bin"}:
        return name.stem == model.stem
    if model == inner or ".index." not in name.name:
        return False
    words = re.sub(r"-\d+-of-\d+", "", model.name).split(".")
    return set(name.name.split(".")) == {*words, "index", "json"}


def _cached(root: Path) -> set[Name]:
    found = (Name(path.relative_to(root).as_posix()) for path in root.rglob("*") if path.is_file())
    return {name for name in found if ".cache" not in name.parts}


def _only(root: Path, wanted: set[Name]) -> Path:
    """A folder of just these files, so that a result does not depend on what else is cached."""
    if _cached(root) == wanted:
        return root
    key = hashlib.sha256(repr(sorted(wanted)).encode()).hexdigest()[:16]
    view = root / ".cache" / "narrowcast" / key
    for name in wanted:
        (view / name).parent.mkdir(parents=True, exist_ok=True)
        link = os.symlink if (root / name).is_symlink() else os.link  # as the cache itself does
        with suppress(FileExistsError):
            link((root / name).resolve(), view / name)
    return view
