"""The sample inputs that the user gives: finding them, and checking arrays against the model."""

import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from narrowcast.errors import InputError, MissingFileError, RangeError
from narrowcast.numeric.arrays import cast
from narrowcast.numeric.formats import BFLOAT16, BY_NAME
from narrowcast.numeric.modes import Overflow
from narrowcast.options import Sample
from narrowcast.planning.weights import listed
from narrowcast.storage.tensor import Array
from narrowcast.verify.workloads import pictures, sound
from narrowcast.verify.workloads.episodes import Feeds, Input

type Loose = Mapping[str, Any] | Array
type OwnReader = Callable[[Path], Loose | None]  # reads a format's own kind of test data, if any
DAMAGED = (ValueError, EOFError, MemoryError, NotImplementedError, zipfile.BadZipFile, zlib.error)
MEDIA = {".txt": "text"} | dict.fromkeys(sound.SUFFIXES, "sound")
MEDIA |= dict.fromkeys(pictures.SUFFIXES, "pictures")
KINDS_OF_FILE = ".npz, .npy or .pb arrays, .txt, WAV, FLAC, Ogg or MP3 sound, or pictures"


class Unsuited(InputError):
    """The model has no use for a sample. Another model of the same folder may have."""

    sample: Sample | None = None  # as the user gave it


class Given(Struct, frozen=True):
    origin: Path | str
    content: Loose | Path  # text, sound and pictures are read once it is known what for
    sample: Sample  # what the user named: this, or a folder that holds it


def find(
    samples: Iterable[Sample], names: Collection[str], read_own: OwnReader | None
) -> tuple[list[Given], list[Path]]:
    """A sample for each file, mapping or array, and the other files of the folders."""
    given, unknown = [], []
    for sample in samples:
        if not isinstance(sample, Path):
            given.append(Given("inputs", sample, sample))
            continue
        found = list(_read(sample, names, read_own, set()))
        usable = [Given(path, content, sample) for path, content in found if content is not None]
        if not usable:
            raise InputError(f"{sample}: holds no sample inputs; give {KINDS_OF_FILE}")
        given += usable
        unknown += [path for path, content in found if content is None]
    return given, unknown


def _read(
    path: Path, names: Collection[str], read_own: OwnReader | None, visited: set[Path]
) -> Iterator[tuple[Path, Loose | Path | None]]:
    if not path.exists():
        raise MissingFileError(f"{path}: no such file or folder, for --inputs; check the path")
    if read_own and (own := read_own(path)) is not None:
        yield path, own
    elif not path.is_dir():
        yield path, path if path.suffix.lower() in MEDIA else _load(path)
    elif path.resolve() not in visited:  # links may lead round in a circle
        visited.add(path.resolve())
        members = [member for member in sorted(path.iterdir()) if not member.name.startswith(".")]
        arrays = [member for member in members if member.suffix.lower() == ".npy"]
        if len(names) > 1 and arrays:  # one file for each input, named after it
            yield path, {member.stem: _load(member) for member in arrays}
            members = [member for member in members if member not in arrays]
        for member in members:
            if member.is_dir() or member.suffix.lower() in (".npz", ".npy", *MEDIA):
                yield from _read(member, names, read_own, visited)
            else:
                yield member, None


def passed_over(files: Sequence[object], why: str) -> list[str]:
    """The note on files of --inputs that were not run, if there are any."""
    return [f"Of --inputs, passed over {listed(list(map(str, files)))}: {why}."] if files else []


def _load(path: Path) -> Loose:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except DAMAGED as error:
        advice = "save plain arrays with numpy.savez, named as the model's inputs"
        if path.suffix.lower() not in (".npy", ".npz"):
            advice = f"--inputs takes {KINDS_OF_FILE}"
        raise InputError(f"{path}: not a readable .npy or .npz file; {advice}") from error


def checked(sample: Given, inputs: Sequence[Input], optional: Collection[str] = ()) -> Feeds:
    """The arrays by name, in the model's types."""
    origin, given, names = sample.origin, sample.content, [one.name for one in inputs]
    needed = [name for name in names if name not in optional]
    arrays = given if isinstance(given, Mapping) else {"arr_0": given}
    if list(arrays) == ["arr_0"]:  # NumPy's name for an array that has none
        if len(needed) != 1:
            raise Unsuited(f"{origin}: one unnamed array, but the model takes {needed}; use .npz")
        arrays = {needed[0]: arrays["arr_0"]}
    if not set(needed) <= set(arrays) <= set(names):
        advice = "; a name with a stored value is a weight, and not fed" * (
            set(arrays) > set(names)
        )
        advice += ", and its state, which may be left out" * bool(optional and not advice)
        raise Unsuited(
            f"{origin}: holds {list(arrays)}, but the model's inputs are {needed}{advice}"
        )
    return {
        one.name: _conformed(origin, arrays[one.name], one) for one in inputs if one.name in arrays
    }


def _conformed(origin: object, values: Any, wanted: Input) -> Array:
    subject, dims = f"{origin}: input {wanted.name!r}", wanted.dims
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"{subject} is not an array: {error}") from error
    # NumPy's files have no names for bfloat16 and the 8-bit floats, which it saves as bare bytes.
    if array.dtype in ("V1", "V2") and array.dtype.type is np.void:
        bytewide = wanted.dtype.itemsize == 1 and _kind(wanted.dtype) == "f"
        array = array.view(
            BFLOAT16.dtype if array.itemsize == 2 else wanted.dtype if bytewide else "V1"
        )
    if dims is not None:
        pairs = zip(array.shape, dims, strict=False)
        if array.ndim != len(dims) or any(isinstance(d, int) and d != n for n, d in pairs):
            spelled = ", ".join(str(dim) or "?" for dim in dims)
            raise Unsuited(
                f"{subject} has shape {array.shape}, but the model takes ({spelled}); "
                "save it in that shape"
            )
    kinds = {_kind(array.dtype), _kind(wanted.dtype)}
    if len(kinds) > 1 and not (kinds == {"b", "i"} and np.isin(array, (0, 1)).all()):
        raise Unsuited(
            f"{subject} is {array.dtype.name}, but the model takes {wanted.dtype}; "
            "save it in that type"
        )
    try:
        return as_type(array, wanted.dtype)
    except RangeError as error:
        raise InputError(f"{subject} does not fit the model's {wanted.dtype}: {error}") from error


def _kind(dtype: np.dtype[Any]) -> str:
    if format := BY_NAME.get(dtype.name):
        return "f" if format.is_float else "i"
    return "U" if dtype.kind in "OSU" else dtype.kind


def as_type(array: Array, dtype: np.dtype[Any], *, strict: bool = True) -> Array:
    """Round once, as a caller would. Unless strict, what does not fit overflows."""
    kinds = _kind(array.dtype), _kind(dtype)
    if array.dtype == dtype or kinds not in (("f", "f"), ("i", "f"), ("i", "i")):
        return np.asarray(array, dtype, order="C")
    lenient: Overflow = "ieee" if kinds[1] == "f" else "saturate"
    return np.asarray(cast(array, dtype, overflow="raise" if strict else lenient), order="C")
