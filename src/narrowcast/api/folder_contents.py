"""What each file of a folder is: a part of an ONNX model, of the checkpoint, or of neither."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from narrowcast.errors import InputError, MissingFileError
from narrowcast.formats.checkpoints.folder import weight_files
from narrowcast.storage.folders import list_folder, size_of_files
from narrowcast.storage.names import SHARD_NUMBER, Name, is_weights, plain_name, variant_of
from narrowcast.storage.paths import NotFetchedError, refuse_pointer

if TYPE_CHECKING:
    from narrowcast.formats.onnx.folder import Part


class Folder:
    """`keep` are the user's globs. Without `graphs`, ONNX models are kept too, and not read."""

    def __init__(self, path: Path, keep: Collection[str] = (), *, graphs: bool = True) -> None:
        self.path = path
        self.files, self.left_out = list_folder(path)
        # A shard cannot stay apart from the rest of its model.
        whole = [name for name in self.files if not SHARD_NUMBER.search(name.name)]
        self.kept_by = {glob: found for glob in keep if (found := _files_named(glob, whole))}
        self.kept = {name for found in self.kept_by.values() for name in found}
        unread = set() if graphs else {name for name in self.files if ".onnx" in name.name.lower()}
        self.kept |= unread
        names = [name for name in self.files if name not in unread]
        self.shards = [name for name in weight_files(path, names) if name not in self.kept]
        self.parts: list[Part] = []
        self.unreadable: list[Name] = []
        models = [name for name in names if name.suffix.lower() == ".onnx"]
        for name in models:
            self._read(name, is_alone=len(models) == 1 and not self.shards)

    def size(self, names: Iterable[Name]) -> int:
        return size_of_files(self.path, names)

    def files_of(self, models: Collection[Name]) -> set[Name]:
        """These files, and the external data of the ONNX models among them."""
        return {*models, *(f for part in self.parts if part.name in models for f in part.files)}

    def earlier_variants(self, sources: Collection[Name], label: str) -> list[Name]:
        """The files that hold the models of `sources` under this label, as `m_fp16.onnx` may."""
        models = set(map(plain_name, sources))
        found = (n for n in self.files if variant_of(n.name) == label and plain_name(n) in models)
        return [name for name in found if label and name not in sources and name not in self.kept]

    def _read(self, name: Name, *, is_alone: bool) -> None:
        from narrowcast.formats.onnx.folder import part_at

        try:
            refuse_pointer(self.path / name)
            self.parts.append(part_at(self.path, name))
        except (InputError, MissingFileError) as error:
            if is_alone:
                raise
            # People fetch only the weights that they use, and Git leaves stand-ins for the others.
            is_unused = isinstance(error, NotFetchedError) and self.shards
            if not (is_unused or name in self.kept or variant_of(str(name))):
                raise type(error)(f"{error}, or copy it as it is with --keep {name}") from error
            self.unreadable.append(name)


def _files_named(glob: str, names: Collection[Name]) -> list[Name]:
    """A glob names files if it ends as a file of weights does. Others name nodes and tensors."""
    return [
        name
        for name in (names if is_weights(glob) else ())
        if any(text == glob or fnmatchcase(text, glob) for text in (str(name), name.name))
    ]
