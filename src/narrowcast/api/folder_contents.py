"""What each file of a folder is: a part of an ONNX model, of the checkpoint, or of neither."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from narrowcast.errors import InputError, MissingFileError
from narrowcast.formats.checkpoints.folder import weight_files
from narrowcast.storage.folders import list_folder
from narrowcast.storage.names import SHARD_NUMBER, Name, is_weights, variant_of
from narrowcast.storage.paths import NotFetchedError, refuse_pointer

if TYPE_CHECKING:
    from narrowcast.formats.onnx.folder import Part


class Folder:
    """Without `graphs`, ONNX models count as any other files. `keep` are the user's globs."""

    def __init__(self, path: Path, keep: Collection[str] = (), *, graphs: bool = True) -> None:
        self.path = path
        self.files, self.left_out = list_folder(path)
        graph_names = [name for name in self.files if name.suffix.lower() == ".onnx"]
        shards = weight_files(path, self.files if graphs else {*self.files} - {*graph_names})
        # A shard cannot stay apart from the rest of its model.
        whole = [name for name in self.files if not SHARD_NUMBER.search(name.name)]
        self.kept_by = {glob: found for glob in keep if (found := _files_named(glob, whole))}
        self.kept = {name for found in self.kept_by.values() for name in found}
        self.shards = [name for name in shards if name not in self.kept]
        self.parts: list[Part] = []
        self.unreadable: list[Name] = []
        for name in graph_names if graphs else ():
            self._read(name, is_alone=not (graph_names[1:] or self.shards))

    def _read(self, name: Name, *, is_alone: bool) -> None:
        from narrowcast.formats.onnx.folder import part_at

        try:
            refuse_pointer(self.path / name)
            self.parts.append(part_at(self.path, name))
        except (InputError, MissingFileError) as error:
            # People fetch only the weights that they use, and Git leaves stand-ins for the others.
            is_unused = isinstance(error, NotFetchedError) and self.shards
            if is_alone:
                raise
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
