"""ZIP archives whose members are runs of a file.

`zipfile` reads and writes the headers and the directory. The contents are handled here, as it
cannot share a member among threads.
"""

import shutil
import struct
import tempfile
import weakref
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from msgspec import Struct

from narrowcast.errors import FileError, InputError
from narrowcast.storage.parts import SMALL
from narrowcast.storage.pieces import Piece, size_of
from narrowcast.storage.progress import Progress, silent
from narrowcast.storage.stream import write
from narrowcast.storage.tensor import Extent
from narrowcast.storage.workers import Workspace, run

try:
    from isal import isal_zlib as zlib
except ImportError:  # it has no wheel for Windows on Arm
    import zlib  # type: ignore[no-redef]

# The layouts are those of PKWARE's APPNOTE.TXT, section 4.3.
LOCAL = struct.Struct("<4s22x2H")  # a member's header: its mark, the lengths of name and extras
LOCAL_MARK = b"PK\3\4"
EXTRA = struct.Struct("<HH")  # the id and the length of an extra field
PADDING_ID = 0x4246  # as PyTorch has it
UTF8_FLAG, ENCRYPTED_FLAG = 0x800, 0x1
RAW_DEFLATE = -15
MAX_DEFLATE_RATIO = 1032  # the most that the format can reach
BLOCK = 1 << 19
BUFFER = 1 << 16  # of a file that is read or written a small member at a time
ZIP64_FROM = 1 << 30  # bytes: so far below the limit that deflating cannot grow a member past it
LEVEL = 2  # with isal, on floats as small as zlib's default and twenty times as fast


class Member(Struct, frozen=True):
    data: Extent  # as it lies in the archive
    crc: int
    size: int  # unpacked
    deflated: bool


class Scratch:
    """A temporary file that goes when nothing refers to it any more."""

    def __init__(self, parent: Path | None) -> None:
        folder = tempfile.mkdtemp(prefix="narrowcast-", dir=parent)
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self.path = Path(folder, "scratch")
        self.path.touch()


def read_members(path: Path) -> dict[str, Member]:
    """Where each member's bytes are, in the archive's order."""
    with path.open("rb", BUFFER) as file:
        try:
            entries = ZipFile(file).infolist()
        except BadZipFile, NotImplementedError, UnicodeError:
            raise _damaged(path, "not a whole ZIP archive") from None
        size = path.stat().st_size
        members = dict(_member(path, file, size, entry) for entry in entries)
    if len(members) < len(entries):
        raise _damaged(path, "two members have the same name")
    in_place = sorted(members.items(), key=lambda item: item[1].data.offset)
    for (name, member), (_, following) in pairwise(in_place):
        if member.data.offset + member.data.size + LOCAL.size > following.data.offset:
            raise _damaged(path, f"member {name!r} overlaps the next")
    return members


def _member(path: Path, file: BinaryIO, file_size: int, entry: ZipInfo) -> tuple[str, Member]:
    name, size, packed = entry.orig_filename, entry.file_size, entry.compress_size
    if not (entry.flag_bits & UTF8_FLAG or name.isascii()):  # pnnx and `zip` omit the flag
        name = name.encode("cp437").decode(errors="replace")
    deflated = entry.compress_type == ZIP_DEFLATED
    if entry.flag_bits & ENCRYPTED_FLAG or not (deflated or entry.compress_type == ZIP_STORED):
        raise InputError(
            f"{path}: member {name!r} is encrypted, or packed by a method other than "
            "deflate; repack the archive with `zip -0`"
        )
    if size > MAX_DEFLATE_RATIO * packed if deflated else size != packed:
        raise _damaged(path, f"member {name!r} cannot hold the size that it states")
    if 0 <= entry.header_offset <= file_size - LOCAL.size:
        file.seek(entry.header_offset)
        mark, *lengths = LOCAL.unpack(file.read(LOCAL.size))
        start = entry.header_offset + LOCAL.size + sum(lengths)
        if mark == LOCAL_MARK and start + packed <= file_size:
            return name, Member(Extent(path, start, packed), entry.CRC, size, deflated)
    raise _damaged(path, f"member {name!r} is not where the archive says")


def unpacked(
    members: Mapping[str, Member],
    scratch: Path | None = None,
    progress: Progress = silent,
    checked: Collection[str] | None = None,
) -> dict[str, Extent]:
    """Each member's plain bytes, checked: a conversion would hide damage behind a fresh checksum.

    Deflated members go to a temporary file in the folder `scratch`, or in the system's.
    `checked` names the stored members to check, if not all.
    """
    places = {name: member.data for name, member in members.items()}
    if deflated := {name: member for name, member in members.items() if member.deflated}:
        room, end = Scratch(scratch), 0
        for name, member in deflated.items():
            places[name], end = Extent(room.path, end, member.size, room), end + member.size
        if end > shutil.disk_usage(room.path).free:
            raise FileError(
                f"{member.data.path}: unpacks to {end:,} bytes; "
                f"free some space in {scratch.parent if scratch else tempfile.gettempdir()}"
            )

    def work(space: Workspace, name: str) -> int:
        member, place, crc, size = members[name], places[name], 0, 0
        for block in (_inflated if member.deflated else _blocks)(space, member.data):
            if size + len(block) > member.size:
                crc = -1
                break
            if member.deflated:
                space.write_at(place.path, block, place.offset + size)
            crc, size = zlib.crc32(block, crc), size + len(block)
        if (crc, size) != (member.crc, member.size):
            raise _damaged(member.data.path, f"member {name!r} fails its checksum")
        return size

    names = dict.fromkeys([*deflated, *(members if checked is None else checked)])
    total = sum(members[name].size for name in names)
    run(names, work, lambda done: progress("Reading", done, total))
    return places


def small_members(members: Mapping[str, Member]) -> Iterator[tuple[str, bytes]]:
    """The plain bytes of those that are small, checked. This is far quicker than `unpacked`."""
    if not (small := [item for item in members.items() if item[1].size < SMALL]):
        return
    with small[0][1].data.path.open("rb", BUFFER) as file:
        for name, member in small:
            place = member.data
            file.seek(place.offset)
            data = file.read(min(place.size, 2 * SMALL))
            if member.deflated:
                with suppress(zlib.error):  # type: ignore[arg-type]
                    data = zlib.decompressobj(RAW_DEFLATE).decompress(data, SMALL)
            if zlib.crc32(data) != member.crc or len(data) != member.size:
                raise _damaged(place.path, f"member {name!r} fails its checksum")
            yield name, data


def write_members(
    path: Path,
    members: Mapping[str, Sequence[Piece]],
    progress: Progress = silent,
    deflate: Container[str] = (),
    alignment: int = 1,
) -> None:
    """Create an archive with no data descriptors and fixed dates."""
    planned = {}
    for name, pieces in members.items():
        planned[entry := ZipInfo(name)] = pieces
        entry.filename = name  # unchanged on Windows too
        entry.file_size = entry.compress_size = sum(map(size_of, pieces))
        entry.compress_type = ZIP_DEFLATED if name in deflate else ZIP_STORED
        entry.flag_bits = 0 if name.isascii() else UTF8_FLAG
        entry.CRC, entry.external_attr = 0, 0o644 << 16
    mostly_small = sum(entry.file_size for entry in planned) < SMALL * len(planned)
    packed = any(entry.compress_type for entry in planned)
    writer = _write_by_copying if mostly_small or packed else _write_in_place
    writer(path, planned, alignment, progress)
    with path.open("ab", BUFFER) as file, ZipFile(file, "w") as directory:
        directory.filelist += planned


type Planned = Mapping[ZipInfo, Sequence[Piece]]


def _header(entry: ZipInfo, alignment: int) -> bytes:
    """Padded so that the contents start at a multiple of `alignment`."""
    header = entry.FileHeader(zip64 := entry.file_size >= ZIP64_FROM)
    if alignment > 1:
        count = -(entry.header_offset + len(header) + EXTRA.size) % alignment
        entry.extra = EXTRA.pack(PADDING_ID, count) + bytes(count)
        header, entry.extra = entry.FileHeader(zip64), b""  # the directory needs no padding
    return header


def _write_in_place(path: Path, members: Planned, alignment: int, progress: Progress) -> None:
    """Write on all cores, and fill in the checksums afterwards."""
    pieces, places, offset = list[Piece](), {}, 0
    for entry, own in members.items():
        entry.header_offset = offset
        pieces += (header := _header(entry, alignment), *own)
        places[entry] = Extent(path, offset + len(header), entry.file_size)
        offset += len(header) + entry.file_size
    write(path, pieces, progress)

    def sign(space: Workspace, entry: ZipInfo) -> int:
        space.file(path, "r+b")  # the one handle must also write
        for block in _blocks(space, places[entry]):
            entry.CRC = zlib.crc32(block, entry.CRC)
        space.write_at(path, memoryview(_header(entry, alignment)), entry.header_offset)
        return 0

    run(members, sign)


def _write_by_copying(path: Path, members: Planned, alignment: int, progress: Progress) -> None:
    """Convert into a scratch file, where small tensors lie back to back, and copy from there."""
    scratch = Scratch(path.parent)
    stored = (piece for own in members.values() for piece in own if not isinstance(piece, bytes))
    write(scratch.path, stored, progress)
    offset = 0
    with scratch.path.open("rb", BUFFER) as plain, path.open("wb", BUFFER) as file:
        for entry, own in members.items():
            entry.header_offset, blocks = offset, _read_pieces(plain, own)
            if entry.file_size < SMALL and not entry.compress_type:  # which saves two seeks
                entry.CRC = zlib.crc32(data := b"".join(blocks))
                offset += file.write(_header(entry, alignment) + data)
                continue
            start = offset + file.write(_header(entry, alignment))
            deflater = zlib.compressobj(LEVEL, wbits=RAW_DEFLATE) if entry.compress_type else None
            for block in blocks:
                entry.CRC = zlib.crc32(block, entry.CRC)
                file.write(deflater.compress(block) if deflater else block)
            file.write(deflater.flush() if deflater else b"")
            offset = file.tell()
            entry.compress_size = offset - start
            file.seek(entry.header_offset)
            file.write(_header(entry, alignment))
            file.seek(offset)


def _read_pieces(plain: BinaryIO, pieces: Sequence[Piece]) -> Iterator[bytes]:
    for piece in pieces:
        if isinstance(piece, bytes):
            yield piece
        else:
            yield from (plain.read(min(left, BLOCK)) for left in range(size_of(piece), 0, -BLOCK))


def _blocks(space: Workspace, data: Extent) -> Iterator[memoryview]:
    for start in range(0, data.size, BLOCK):
        block = space.buffer("in", min(BLOCK, data.size - start))
        space.read_into(block, data, start)
        yield block


def _inflated(space: Workspace, data: Extent) -> Iterator[memoryview]:
    """A block at a time, however well the data was packed. Damage ends the blocks early."""
    inflater = zlib.decompressobj(RAW_DEFLATE)
    with suppress(zlib.error):  # type: ignore[arg-type]
        for block in _blocks(space, data):
            plain = inflater.decompress(block, BLOCK)
            while plain or (inflater.unconsumed_tail and not inflater.eof):
                yield memoryview(plain)
                plain = inflater.decompress(inflater.unconsumed_tail, BLOCK)
            if inflater.eof:
                return


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path}: {cause}; copy or export it again")
