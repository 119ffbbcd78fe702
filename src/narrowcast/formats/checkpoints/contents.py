"""What a tensor file holds, whichever kind it is."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from narrowcast.errors import InputError
from narrowcast.numeric.formats import Format
from narrowcast.results import Decision
from narrowcast.storage.pieces import Converted, Piece
from narrowcast.storage.tensor import MAX_RANK, Array, Tensor

if TYPE_CHECKING:
    from narrowcast.formats.checkpoints.pickles import Pickled

SAFETENSORS, PYTORCH, NPY, NPZ, RAW = "safetensors", "pytorch", "npy", "npz", "raw"  # the kinds
FOR_PYTORCH = {"format": "pt"}  # the safetensors metadata that PyTorch's loaders look for
MAX_ELEMENTS = 1 << 56
FOREIGN = "file"  # the type name of an archive's member that is no tensor


class Bundle(Struct, frozen=True):
    """The small tensors that one flat tensor stands for. See `bundles`."""

    names: list[str]
    shapes: list[tuple[int, ...]]
    counts: Array
    errors: Array  # relative L2, of rounding each


class Contents(Struct, frozen=True):
    path: Path
    kind: str
    tensors: list[Tensor]  # in the order of their data, each with a name of its own
    metadata: Mapping[str, str] | None = None
    listing: tuple[str, ...] = ()  # the keys of a safetensors header, in its order
    deflated: frozenset[str] = frozenset()  # the tensors that an archive holds compressed
    pickled: Pickled | None = None  # what surrounds the tensors of a PyTorch file
    ties: Sequence[Sequence[int]] = ()  # the indices of tensors that are views of one storage
    bundles: Mapping[str, Bundle] = {}  # by the name of a flat tensor
    prefix: str = ""  # sets its tensors' names apart from those of other models in a folder

    @property
    def qualified(self) -> list[Tensor]:
        """The tensors under their full names."""
        if not self.prefix:
            return self.tensors
        return [replace(tensor, name=self.prefix + tensor.name) for tensor in self.tensors]

    def for_each_tensor(self, decisions: list[Decision]) -> Iterator[Decision]:
        """A decision for each tensor of a bundle, in place of the bundle's."""
        for d in decisions:
            if not (bundle := self.bundles.get(d.name)):
                yield d
                continue
            errors = bundle.errors.tolist() if d.converted else [None] * len(bundle.names)
            for name, n, error in zip(bundle.names, bundle.counts.tolist(), errors, strict=True):
                yield Decision("tensor", name, d.before, d.after, d.cause, elements=n, error=error)


def is_shape(shape: object) -> bool:
    """Whether a header's value is a shape that an array could have."""
    if not isinstance(shape, list | tuple) or len(shape) > MAX_RANK:
        return False
    are_sizes = all(type(size) is int and size >= 0 for size in shape)
    return are_sizes and math.prod(filter(None, shape)) <= MAX_ELEMENTS


def written_type(tensor: Tensor, piece: Piece) -> Format | str:
    return piece.target if isinstance(piece, Converted) else tensor.format or tensor.type_name


def only_tensor(contents: Contents, kind: str) -> Tensor:
    if len(contents.tensors) != 1 or contents.tensors[0].type_name == FOREIGN:
        raise InputError(
            f"{contents.path}: does not hold exactly one tensor, as {kind} must; "
            "write .npz or .safetensors"
        )
    return contents.tensors[0]
