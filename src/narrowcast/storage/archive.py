"""ZIP archives whose members are runs of a file.

Not `zipfile`, which cannot share a member among threads, and spends longer on the entry of a small
member than it takes to convert it. The layouts are those of PKWARE's APPNOTE.TXT, section 4.3.
"""

import os
import shutil
import struct
import tempfile
import weakref
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path
from typing import BinaryIO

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

# Signature, version, flags, method, time, date, checksum, both sizes, lengths of name and extras
LOCAL = struct.Struct("<4s5H3L2H")
# The same after the maker's version, and then the comment's length, attributes and the offset
ENTRY = struct.Struct("<4s6H3L3H4x2L")
ENTRY_READ = struct.Struct("<4s4x2H4x3L3H8xL")  # without the versions, the time and the attributes
END = struct.Struct("<4s4x2H2L2x")  # the count twice, and the directory's size and offset
END64, LOCATOR = struct.Struct("<4sQ2H8x4Q"), struct.Struct("<4s4xQL")
LOCAL_MARK, ENTRY_MARK, END_MARK = b"PK\3\4", b"PK\1\2", b"PK\5\6"
END64_MARK, LOCATOR_MARK = b"PK\6\6", b"PK\6\7"
EXTRA = struct.Struct("<HH")  # the id and the length of an extra field
ZIP64_ID, PADDING_ID = 1, 0x4246  # PyTorch pads with the latter
SEE_ZIP64 = 0xFFFFFFFF
VERSION, VERSION64, UNIX, FIRST_DATE = 20, 45, 3 << 8, 0x21
UTF8_FLAG, ENCRYPTED_FLAG = 0x800, 0x1
STORED, DEFLATED = 0, 8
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
    members = {}
    with path.open("rb", BUFFER) as file:
        try:
            for name, member in _members(file, path):
                if name in members:
                    raise _damaged(path, "two members have the same name")
                members[name] = member
        except struct.error:
            raise _damaged(path, "not a whole ZIP archive") from None
    in_place = sorted(members.items(), key=lambda item: item[1].data.offset)
    for (name, member), (_, following) in pairwise(in_place):
        if member.data.offset + member.data.size + LOCAL.size > following.data.offset:
            raise _damaged(path, f"member {name!r} overlaps the next")
    return members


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
    places = {name: member.data for name, member in members.items()} | _room(members, scratch)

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

    wanted = set(members if checked is None else checked)
    names = [name for name, member in members.items() if member.deflated or name in wanted]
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


class _Entry(Struct):
    """A member that is being written."""

    name: bytes
    size: int
    method: int
    flags: int
    packed_size: int = 0
    crc: int = 0
    offset: int = 0  # of its local header
    padding: bytes = b""

    def place(self, offset: int, alignment: int) -> None:
        self.offset, self.packed_size = offset, self.size
        if alignment > 1:
            count = -(offset + len(self.local()) + EXTRA.size) % alignment
            self.padding = EXTRA.pack(PADDING_ID, count) + bytes(count)

    def local(self) -> bytes:
        name, packed, size, extra = self.name, self.packed_size, self.size, self.padding
        version = VERSION
        if size >= ZIP64_FROM:
            extra += _zip64(size, packed)
            packed, size, version = SEE_ZIP64, SEE_ZIP64, VERSION64
        start = LOCAL.pack(
            LOCAL_MARK, version, self.flags, self.method, 0, FIRST_DATE, self.crc, packed, size,
            len(name), len(extra),
        )  # fmt: skip
        return start + name + extra

    def central(self) -> bytes:
        name, packed, size, offset = self.name, self.packed_size, self.size, self.offset
        extra, version = b"", VERSION
        if size >= ZIP64_FROM or offset >= ZIP64_FROM:
            extra, version = _zip64(size, packed, offset), VERSION64
            packed = size = offset = SEE_ZIP64
        start = ENTRY.pack(
            ENTRY_MARK, UNIX | version, version, self.flags, self.method, 0, FIRST_DATE, self.crc,
            packed, size, len(name), len(extra), 0, 0o644 << 16, offset,
        )  # fmt: skip
        return start + name + extra


def write_members(
    path: Path,
    members: Mapping[str, Sequence[Piece]],
    progress: Progress = silent,
    deflate: Container[str] = (),
    alignment: int = 1,
) -> None:
    """Create an archive with no data descriptors and fixed dates."""
    entries = [
        _Entry(
            name.encode(),
            sum(map(size_of, pieces)),
            DEFLATED if name in deflate else STORED,
            0 if name.isascii() else UTF8_FLAG,
        )
        for name, pieces in members.items()
    ]
    mostly_small = sum(entry.size for entry in entries) < SMALL * len(entries)
    packed = any(entry.method for entry in entries)
    writer = _write_by_copying if mostly_small or packed else _write_in_place
    start = writer(path, [*zip(entries, members.values(), strict=True)], alignment, progress)
    directory, count = b"".join(map(_Entry.central, entries)), len(entries)
    size, end = len(directory), start + len(directory)
    if count >= 0xFFFF or end >= ZIP64_FROM:
        fields = (END64.size - 12, VERSION64, VERSION64, count, count, size, start)
        directory += END64.pack(END64_MARK, *fields) + LOCATOR.pack(LOCATOR_MARK, end, 1)
    count = min(count, 0xFFFF)
    with path.open("ab") as file:
        file.write(directory + END.pack(END_MARK, count, count, size, min(start, SEE_ZIP64)))


type Planned = list[tuple[_Entry, Sequence[Piece]]]


def _write_in_place(path: Path, members: Planned, alignment: int, progress: Progress) -> int:
    """Write on all cores, and fill in the checksums afterwards. Returns where the members end."""
    pieces, offset = list[Piece](), 0
    for entry, own in members:
        entry.place(offset, alignment)
        pieces += (header := entry.local(), *own)
        offset += len(header) + entry.size
    write(path, pieces, progress)

    def sign(space: Workspace, entry: _Entry) -> int:
        for block in _blocks(space, Extent(path, entry.offset + len(entry.local()), entry.size)):
            entry.crc = zlib.crc32(block, entry.crc)
        return 0

    run((entry for entry, _ in members), sign)
    with path.open("r+b") as file:
        for entry, _ in members:
            file.seek(entry.offset)
            file.write(entry.local())
    return offset


def _write_by_copying(path: Path, members: Planned, alignment: int, progress: Progress) -> int:
    """Convert into a scratch file, where small tensors lie back to back, and copy from there."""
    scratch = Scratch(path.parent)
    stored = (piece for _, own in members for piece in own if not isinstance(piece, bytes))
    write(scratch.path, stored, progress)
    offset = 0
    with scratch.path.open("rb", BUFFER) as plain, path.open("wb", BUFFER) as file:
        for entry, own in members:
            entry.place(offset, alignment)
            if entry.size < SMALL and not entry.method:
                data = b"".join(
                    [p if isinstance(p, bytes) else plain.read(size_of(p)) for p in own]
                )
                entry.crc = zlib.crc32(data)
                offset += file.write(entry.local() + data)
                continue
            start = offset + file.write(entry.local())
            deflater = zlib.compressobj(LEVEL, wbits=RAW_DEFLATE) if entry.method else None
            for block in _read_pieces(plain, own):
                entry.crc = zlib.crc32(block, entry.crc)
                file.write(deflater.compress(block) if deflater else block)
            file.write(deflater.flush() if deflater else b"")
            offset = file.tell()
            entry.packed_size = offset - start
            file.seek(entry.offset)
            file.write(entry.local())
            file.seek(offset)
    return offset


def _read_pieces(plain: BinaryIO, pieces: Iterable[Piece]) -> Iterator[bytes]:
    for piece in pieces:
        if isinstance(piece, bytes):
            yield piece
        else:
            yield from (plain.read(min(left, BLOCK)) for left in range(size_of(piece), 0, -BLOCK))


def _zip64(*numbers: int) -> bytes:
    return EXTRA.pack(ZIP64_ID, 8 * len(numbers)) + struct.pack(f"<{len(numbers)}Q", *numbers)


def _directory(file: BinaryIO) -> tuple[bytes, int]:
    """The central directory, and how many bytes precede the archive in its file."""
    whole = file.seek(0, os.SEEK_END)
    start = file.seek(max(whole - 0xFFFF - END.size - LOCATOR.size - END64.size, 0))
    tail = file.read()
    if (at := tail.rfind(END_MARK, 0, len(tail) - END.size + len(END_MARK))) < 0:
        raise struct.error
    *_, size, offset = END.unpack_from(tail, at)
    if at >= LOCATOR.size + END64.size and tail.startswith(LOCATOR_MARK, at - LOCATOR.size):
        at -= LOCATOR.size + END64.size
        *_, size, offset = END64.unpack_from(tail, at)
    if size > start + at:
        raise struct.error
    shift = file.seek(start + at - size) - offset
    return file.read(size), shift


def _members(file: BinaryIO, path: Path) -> Iterator[tuple[str, Member]]:
    (directory, shift), whole, at = _directory(file), file.seek(0, os.SEEK_END), 0
    while at < len(directory):
        fields = ENTRY_READ.unpack_from(directory, at)
        mark, flags, method, crc, packed, size, named, extra, comment, offset = fields
        if mark != ENTRY_MARK:
            raise struct.error
        extras = at + ENTRY.size + named
        # pnnx and `zip` write UTF-8 names without the flag that says so.
        name = directory[at + ENTRY.size : extras].decode(errors="replace")
        at = extras + extra + comment
        if SEE_ZIP64 in (size, packed, offset):
            size, packed, offset = _widened(
                directory[extras : extras + extra], size, packed, offset
            )
        if flags & ENCRYPTED_FLAG or method not in (STORED, DEFLATED):
            raise InputError(
                f"{path}: member {name!r} is encrypted, or packed by a method other than "
                "deflate; repack the archive with `zip -0`"
            )
        if size > MAX_DEFLATE_RATIO * packed if method else size != packed:
            raise _damaged(path, f"member {name!r} cannot hold the size that it states")
        mark, start = b"", offset + shift + LOCAL.size
        if LOCAL.size <= start <= whole:
            file.seek(offset + shift)
            local = LOCAL.unpack(file.read(LOCAL.size))
            mark, start = local[0], start + local[-2] + local[-1]
        if mark != LOCAL_MARK or start + packed > whole:
            raise _damaged(path, f"member {name!r} is not where the archive says")
        yield name, Member(Extent(path, start, packed), crc, size, method == DEFLATED)


def _widened(extras: bytes, *numbers: int) -> Iterator[int]:
    """The numbers, with those that were too large for their fields taken from the extra field."""
    at = 0
    while (field := EXTRA.unpack_from(extras, at))[0] != ZIP64_ID:
        at += EXTRA.size + field[1]
    at += EXTRA.size
    for number in numbers:
        if number == SEE_ZIP64:
            [number], at = struct.unpack_from("<Q", extras, at), at + 8
        yield number


def _room(members: Mapping[str, Member], parent: Path | None) -> dict[str, Extent]:
    """A place in a scratch file for each deflated member."""
    packed = {name: member for name, member in members.items() if member.deflated}
    if not packed:
        return {}
    scratch = Scratch(parent)
    offsets = [0, *accumulate(member.size for member in packed.values())]
    if offsets[-1] > shutil.disk_usage(scratch.path).free:
        raise FileError(
            f"{next(iter(packed.values())).data.path}: unpacks to {offsets[-1]:,} bytes; "
            f"free some space in {parent.parent if parent else tempfile.gettempdir()}"
        )
    return {
        name: Extent(scratch.path, offset, member.size, scratch)
        for (name, member), offset in zip(packed.items(), offsets, strict=False)
    }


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
