"""The sample inputs that the user gives: finding them, and checking arrays against the model."""

import re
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
from narrowcast.options import Checks, Sample
from narrowcast.planning.weights import listed
from narrowcast.storage.paths import exists
from narrowcast.storage.sources import note
from narrowcast.storage.tensor import Array
from narrowcast.verify.workloads.episodes import Feeds
from narrowcast.verify.workloads.folder import read_text
from narrowcast.verify.workloads.specs import DATA, InputKind, InputSpec

type Loose = Mapping[str, Any] | Array
type OwnReader = Callable[[Path], Loose | None]  # reads a format's own kind of test data, if any
DAMAGED = (ValueError, EOFError, MemoryError, NotImplementedError, zipfile.BadZipFile, zlib.error)
SUFFIXES = {
    "text": ".txt",
    "sound": ".wav .flac .ogg .oga .opus .mp3 .aif .aiff .au",
    "pictures": ".jpg .jpeg .png .bmp .gif .tif .tiff .webp .ppm .pgm .avif",
}
MEDIA = {suffix: medium for medium, suffixes in SUFFIXES.items() for suffix in suffixes.split()}
KINDS_OF_FILE = ".npz, .npy or .pb arrays, .txt, WAV, FLAC, Ogg or MP3 sound, or pictures"


class Unsuited(InputError):
    """The model has no use for a sample. Another model of the same folder may have."""


class Given(Struct, frozen=True):
    origin: Path | str
    content: Loose | Path  # text, sound and pictures are read once it is known what for
    sample: Sample  # what the user named: this, or a folder that holds it


def find(
    samples: Iterable[Sample], names: Collection[str], read_own: OwnReader | None, notes: list[str]
) -> list[Given]:
    """A sample for each file, mapping or array. The other files of a folder get a note."""
    given, unknown = [], []
    for sample in samples:
        if not isinstance(sample, Path):
            given.append(Given("inputs", sample, sample))
            continue
        found = list(_read(sample, names, read_own, set()))
        usable = [Given(path, content, sample) for path, content in found if content is not None]
        if not usable:
            raise InputError(f"{sample}: holds no sample inputs; give {KINDS_OF_FILE}")
        note(path for path, content in found if content is not None)
        given += usable
        unknown += [path for path, content in found if content is None]
    notes += _passed_over(unknown, "not a kind of file that narrowcast reads")
    return given


def _read(
    path: Path, names: Collection[str], read_own: OwnReader | None, visited: set[Path]
) -> Iterator[tuple[Path, Loose | Path | None]]:
    if not exists(path):
        raise MissingFileError(f"{path}: no such file or folder, for --inputs; check the path")
    if (own := read_own(path) if read_own else None) is not None:
        yield path, own
    elif not path.is_dir():
        yield path, path if path.suffix.lower() in MEDIA else _load(path)
    if path.is_dir() and path.resolve() not in visited:  # links may lead round in a circle
        visited.add(path.resolve())
        members = [member for member in sorted(path.iterdir()) if not member.name.startswith(".")]
        arrays = [member for member in members if member.suffix.lower() == ".npy"]
        if len(names) > 1 and arrays:  # one file for each input, named after it
            yield path, {member.stem: _load(member) for member in arrays}
            members = [member for member in members if member not in arrays]
        for member in members:
            if member.is_dir() or member.suffix.lower() in (".npz", ".npy", *MEDIA):
                yield from _read(member, names, read_own, visited)
            elif own is None or member.suffix.lower() != ".pb":  # those were read, or are outputs
                yield member, None


def suited[T](
    samples: Sequence[Given], prepare: Callable[[Given], T], checks: Checks, notes: list[str]
) -> Iterator[tuple[Given, T]]:
    """Each sample that `prepare` does not find `Unsuited`, with what it makes of it."""
    refusals: list[tuple[Given, Unsuited]] = []
    taken: dict[int, bool] = {}  # for each thing that the user named: whether its arrays were
    tell = checks.on_sample or (lambda *_: None)
    for given in sorted(samples, key=lambda given: isinstance(given.content, Path)):
        is_array = not isinstance(given.content, Path)
        try:
            # Arrays are prepared samples, so what lies beside them is their sources or notes.
            if taken.get(id(given.sample)) and not is_array:
                raise Unsuited(f"{given.origin}: lies beside arrays")
            made = prepare(given)
        except Unsuited as error:
            if is_array and not checks.on_sample:
                raise
            refusals.append((given, error))
            tell(given.sample, str(given.origin), error)
            continue
        taken[id(given.sample)] = is_array
        tell(given.sample, str(given.origin), None)
        yield given, made
    if not checks.on_sample:  # a folder of pictures or sound may hold labels too
        if refused := [error for given, error in refusals if id(given.sample) not in taken]:
            raise refused[0]
        notes += _passed_over([given.origin for given, _ in refusals], "the other files were run")


def texts(path: Path) -> list[str]:
    """A sample for each paragraph or, in a file without blank lines, for each line."""
    if not (content := "\n".join(read_text(path).strip().splitlines())):
        raise InputError(f"{path}: holds no text, so it would verify nothing; give some")
    paragraphs = re.split(r"\n\s*\n", content)
    return [part.strip() for part in (paragraphs if paragraphs[1:] else content.splitlines())]


def _passed_over(files: Sequence[object], why: str) -> list[str]:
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


def checked(sample: Given, inputs: Sequence[InputSpec]) -> Feeds:
    """The arrays by name, in the model's types."""
    origin, given, names = sample.origin, sample.content, [spec.name for spec in inputs]
    needed = [s.name for s in inputs if s.kind not in (InputKind.STATE, InputKind.CACHE_SWITCH)]
    arrays = given if isinstance(given, Mapping) else {"arr_0": given}
    if list(arrays) == ["arr_0"]:  # NumPy's name for an array that has none
        if len(needed) != 1:
            raise Unsuited(f"{origin}: one unnamed array, but the model takes {needed}; use .npz")
        arrays = {needed[0]: arrays["arr_0"]}
    if not set(needed) <= set(arrays) <= set(names):
        note = ", and its state, which may be left out" * (needed != names)
        if set(arrays) > set(names):
            note = "; a name with a stored value is a weight, and not fed"
        raise Unsuited(f"{origin}: holds {list(arrays)}, but the model's inputs are {needed}{note}")
    feeds = {s.name: _conformed(origin, arrays[s.name], s) for s in inputs if s.name in arrays}
    if not next((feeds[spec.name].size for spec in inputs if spec.kind in DATA), True):
        raise InputError(f"{origin}: has no rows, so it would verify nothing; give some data")
    return feeds


def _conformed(origin: object, values: Any, wanted: InputSpec) -> Array:
    subject = f"{origin}: input {wanted.name!r}"
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"{subject} is not an array: {error}") from error
    # NumPy's files have no names for bfloat16 and the 8-bit floats, which it saves as bare bytes.
    if array.dtype in ("V1", "V2") and array.dtype.type is np.void:
        bytewide = wanted.dtype.itemsize == 1 and _kind(wanted.dtype) == "f"
        narrow = wanted.dtype if bytewide else "V1"
        array = array.view(BFLOAT16.dtype if array.itemsize == 2 else narrow)
    if not wanted.accepts(array.shape):
        spelled = ", ".join(str(dim) or "?" for dim in wanted.dims or ())
        raise Unsuited(f"{subject} has shape {array.shape}, but the model takes ({spelled})")
    kinds = {_kind(array.dtype), _kind(wanted.dtype)}
    if len(kinds) > 1 and not (kinds == {"b", "i"} and np.isin(array, (0, 1)).all()):
        raise Unsuited(f"{subject} is {array.dtype.name}, but the model takes {wanted.dtype}")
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
