"""The `.pnnx.bin` file: a ZIP archive whose members are stored as they are."""

import os
import struct
import zlib
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple
from zipfile import ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from narrowcast.errors import InputError
from narrowcast.storage.progress import Progress
from narrowcast.storage.stream import Converted, Piece, size_of, write
from narrowcast.storage.tensor import Extent
from narrowcast.storage.workers import Workspace, run

LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, and the lengths of the name and the extras
LOCAL_SIGNATURE = b"PK\x03\x04"
UTF8_FLAG, ENCRYPTED_FLAG = 0x800, 0x1
READ_BYTES = 1 << 19


class Member(NamedTuple):
    data: Extent
    crc: int


def read_members(path: Path) -> dict[str, Member]:
    """Where each member's bytes are, in the archive's order."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if not size:
            return {}
        try:
            with ZipFile(file) as archive:
                entries = sorted(archive.infolist(), key=lambda entry: entry.header_offset)
        except (BadZipFile, NotImplementedError, ValueError, OverflowError) as error:
            raise _damaged(path, f"not a whole ZIP archive ({error})") from None
        members = {_name(entry): _member(file, path, size, entry) for entry in entries}
    if len(members) < len(entries):
        raise _damaged(path, "two members have the same name")
    for (name, (data, _)), (_, (following, _)) in pairwise(members.items()):
        if data.offset + data.size + LOCAL_HEADER.size > following.offset:
            raise _damaged(path, f"member {name!r} overlaps the next")
    return members


def write_members(
    path: Path,
    members: Mapping[str, Member],
    converted: Mapping[str, Converted],
    progress: Progress,
) -> None:
    """Write `members` with some replaced. `zipfile` alone would write on one thread."""
    entries, pieces, offset = [], list[Piece](), 0
    written: dict[ZipInfo, Extent] = {}
    for name, member in members.items():
        piece = converted.get(name, member.data)
        entry = _entry(name, size_of(piece), member.crc, offset)
        header = entry.FileHeader()
        entries.append(entry)
        pieces += (header, piece)
        if name in converted:
            written[entry] = Extent(path, offset + len(header), entry.file_size)
        offset += len(header) + entry.file_size
    write(path, pieces, progress)
    with path.open("r+b") as file:
        for entry, crc in zip(written, checksums(list(written.values())), strict=True):
            entry.CRC = crc
            file.seek(entry.header_offset)
            file.write(entry.FileHeader())
        file.seek(offset)
        with ZipFile(file, "w") as directory:
            directory.filelist += entries


def check_members(members: Mapping[str, Member]) -> None:
    """Refuse damaged bytes, which a conversion would hide behind a fresh checksum."""
    found = checksums([member.data for member in members.values()])
    for (name, member), crc in zip(members.items(), found, strict=True):
        if crc != member.crc:
            raise _damaged(member.data.path, f"member {name!r} fails its checksum")


def checksums(extents: list[Extent]) -> list[int]:
    crcs = [0] * len(extents)

    def work(space: Workspace, index: int) -> int:
        extent = extents[index]
        for start in range(0, extent.size, READ_BYTES):
            chunk = space.buffer("in", min(READ_BYTES, extent.size - start))
            space.read_into(chunk, extent, start)
            crcs[index] = zlib.crc32(chunk, crcs[index])
        return extent.size

    run(range(len(extents)), work)
    return crcs


def _name(entry: ZipInfo) -> str:
    """pnnx writes UTF-8 names without the flag that says so."""
    if entry.flag_bits & UTF8_FLAG:
        return entry.orig_filename
    return entry.orig_filename.encode("cp437").decode(errors="replace")


def _entry(name: str, size: int, crc: int, offset: int) -> ZipInfo:
    entry = ZipInfo()
    entry.filename = name  # the constructor would rewrite backslashes on Windows
    entry.file_size = entry.compress_size = size
    entry.CRC, entry.header_offset = crc, offset
    return entry


def _member(file: BinaryIO, path: Path, size: int, entry: ZipInfo) -> Member:
    if entry.compress_type != ZIP_STORED or entry.flag_bits & ENCRYPTED_FLAG:
        raise InputError(
            f"{path}: member {_name(entry)!r} is compressed or encrypted, which pnnx does not "
            "read; use the archive as pnnx wrote it, or repack it with `zip -0`"
        )
    if 0 <= entry.header_offset <= size - LOCAL_HEADER.size:
        file.seek(entry.header_offset)
        signature, *lengths = LOCAL_HEADER.unpack(file.read(LOCAL_HEADER.size))
        start = entry.header_offset + LOCAL_HEADER.size + sum(lengths)
        if signature == LOCAL_SIGNATURE and start + entry.file_size <= size:
            return Member(Extent(path, start, entry.file_size), entry.CRC)
    raise _damaged(path, f"member {_name(entry)!r} is not where the archive says")


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path}: {cause}; copy or export the model again")
