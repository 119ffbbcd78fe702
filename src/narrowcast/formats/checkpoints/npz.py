"""NumPy's `.npz`: a ZIP archive of `.npy` files. Other members pass through."""

from collections.abc import Sequence
from contextlib import closing
from io import BytesIO
from pathlib import Path

from msgspec.structs import replace

from narrowcast.errors import InputError
from narrowcast.formats.checkpoints import npy
from narrowcast.formats.checkpoints.contents import FOREIGN, NPZ, Contents
from narrowcast.options import Options
from narrowcast.storage.archive import (
    BUFFER,
    Member,
    Scratch,
    read_members,
    small_members,
    unpacked,
    write_members,
)
from narrowcast.storage.pieces import Piece
from narrowcast.storage.progress import Progress
from narrowcast.storage.tensor import Extent, Tensor
from narrowcast.storage.workers import Workspace

SUFFIX = ".npy"
MAX_NAME_BYTES = 0xFFFF - len(SUFFIX)
MANY = 100  # members
MAC_FORKS = "__MACOSX/"  # where Finder adds a false .npy for each real one


def read(path: Path, options: Options, scratch: Path | None = None) -> Contents:
    members = read_members(path)
    found = _small_arrays(path, members, options, scratch) if len(members) > MANY else {}
    rest = {name: member for name, member in members.items() if name not in found}
    with closing(Workspace()) as space:
        for member, whole in unpacked(rest, scratch, options.progress).items():
            found[member] = Tensor(member, None, (whole.size,), whole, FOREIGN)
            if _is_array(member):
                name, where = member.removesuffix(SUFFIX), f"{path}: member {member!r}"
                tensor = npy.read_tensor(
                    space.file(whole.path), whole, name, options.tensors.dtype, where
                )
                found[member] = found[member] if tensor.type_name == FOREIGN else tensor
    tensors: dict[str, Tensor] = {}
    for tensor in map(found.__getitem__, members):
        if tensors.setdefault(tensor.name, tensor) is not tensor:
            raise InputError(f"{path}: two members go by the name {tensor.name!r}; rename one")
    if tensors and not any(member.endswith(SUFFIX) for member in members):
        raise InputError(f"{path}: a ZIP archive without any .npy member; save it with np.savez")
    deflated = frozenset(found[name].name for name, member in members.items() if member.deflated)
    return Contents(path, NPZ, list(tensors.values()), deflated=deflated)


def _is_array(member: str) -> bool:
    return member.endswith(SUFFIX) and not member.startswith(MAC_FORKS)


def _small_arrays(
    path: Path, members: dict[str, Member], options: Options, parent: Path | None
) -> dict[str, Tensor]:
    """Copy their values back to back into a scratch file, where they are converted together."""
    found, scratch, offset = {}, Scratch(parent), 0
    like, header, length = None, b"", -1  # of the last array: the next one mostly has the same
    with scratch.path.open("wb", BUFFER) as file:
        for member, data in small_members({n: m for n, m in members.items() if _is_array(n)}):
            if like is None or len(data) != length or not data.startswith(header):
                whole, where = Extent(path, 0, len(data)), f"{path}: member {member!r}"
                like = npy.read_tensor(BytesIO(data), whole, "", options.tensors.dtype, where)
                assert isinstance(like.data, Extent)
                header, length, size = data[: like.data.offset], len(data), like.data.size
            if like.type_name == FOREIGN:
                continue
            place = Extent(scratch.path, offset, size, scratch)
            offset += file.write(data[len(header) : len(header) + size])
            found[member] = replace(like, name=member.removesuffix(SUFFIX), data=place)
    return found


def write(path: Path, contents: Contents, pieces: Sequence[Piece], progress: Progress) -> None:
    members: dict[str, list[Piece]] = {}
    deflate = set()
    for tensor, piece in zip(contents.tensors, pieces, strict=True):
        if "\0" in tensor.name or len(tensor.name.encode()) > MAX_NAME_BYTES:
            raise InputError(
                f"{contents.path}: an archive cannot hold the name {tensor.name[:80]!r}; "
                "write .safetensors"
            )
        is_copied = tensor.type_name == FOREIGN and not contents.pickled
        member = tensor.name if is_copied else tensor.name + SUFFIX
        members[member] = (
            [piece] if is_copied else [npy.header(tensor, piece, contents.path), piece]
        )
        if tensor.name in contents.deflated:
            deflate.add(member)
    write_members(path, members, progress, deflate)
