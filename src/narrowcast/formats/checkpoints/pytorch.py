"""PyTorch's files: a ZIP archive of one pickle, and of the storages that its tensors are views of.

A storage is converted as a whole, so offsets, strides and tied tensors stay as they were.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from narrowcast.errors import InputError
from narrowcast.formats.checkpoints import pickles
from narrowcast.formats.checkpoints.contents import (
    FOR_PYTORCH,
    FOREIGN,
    MAX_ELEMENTS,
    PYTORCH,
    Contents,
    is_shape,
    written_type,
)
from narrowcast.formats.checkpoints.pickles import Global, Object, Persistent, Pickled, View
from narrowcast.numeric.formats import BY_NAME
from narrowcast.options import Options
from narrowcast.storage.archive import Scratch, read_members, unpacked, write_members
from narrowcast.storage.pieces import Converted, Piece, as_tensor, size_of, unchanged
from narrowcast.storage.progress import Progress
from narrowcast.storage.tensor import Extent, Tensor
from narrowcast.storage.workers import Workspace

PICKLE = "data.pkl"
MAX_PICKLE_BYTES = 100_000_000
MAX_NESTING = 100
MAX_NAME = 4096  # characters
MAX_REPEATS = 256  # how often tensors may show what is stored once, beyond the first 16 MiB
ALIGNMENT = 64  # of each storage in the file, for torch.load(mmap=True)
GATHERED = 1 << 22  # elements of a strided view that are read at a time

TYPES = {  # later types have no class: their tensors name the type, over untyped bytes
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
}
STORAGES = {type_name: Global("torch", name) for name, type_name in TYPES.items()}
OTHER_SIZES = {"bool": 1, "complex64": 8, "complex128": 16, "float8_e8m0fnu": 1}

ORDERED_DICT = Global("collections", "OrderedDict")
UNTYPED = Global("torch.storage", "UntypedStorage")
V1, V2, V3 = (Global("torch._utils", f"_rebuild_tensor{end}") for end in ("", "_v2", "_v3"))
PARAMETERS = [Global("torch._utils", f"_rebuild_parameter{end}") for end in ("", "_with_state")]
SUBCLASS = Global("torch._tensor", "_rebuild_from_type_v2")
# What a converted file may name: whoever loads it with torch will call these.
DATA_ONLY = re.compile(
    r"torch\.(_utils\._rebuild_\w+|_tensor\._rebuild_from_type_v2|(storage\.|cuda\.)?\w+Storage"
    r"|Size|Tensor|device|nn\.parameter\.Parameter|serialization\._get_layout|per_\w+|bool"
    r"|(b?float|q?u?int|complex|bits)\d\w*|torch_version\.TorchVersion)"
    r"|collections\.(OrderedDict|Counter|defaultdict|deque)|_codecs\.encode|argparse\.Namespace"
    r"|__builtin__\.(set|frozenset|bytes|bytearray|complex|slice|x?range|dict|list|int|long|float)"
    r"|numpy\.(dtype|ndarray|_?core\.multiarray\.(scalar|_reconstruct))"
    r"|pathlib\.(_local\.)?\w*Path|datetime\.(date|time|datetime|timedelta)"
)
SAVE_STATE = "if you trust the file, load it in PyTorch and save the model's state_dict()"


def read(path: Path, options: Options, scratch: Path | None = None) -> Contents:
    members = {name.partition("/")[2]: member for name, member in read_members(path).items()}
    if PICKLE not in members:
        raise InputError(f"{path}: a ZIP archive, but not PyTorch's; name a NumPy archive .npz")
    if "constants.pkl" in members:
        raise InputError(f"{path}: a TorchScript program; {SAVE_STATE}")
    if members[PICKLE].size > MAX_PICKLE_BYTES:
        limit = f"the limit of {MAX_PICKLE_BYTES:,} bytes"
        raise InputError(f"{path}: its pickle is past {limit}; save its tensors alone")
    # torch.save may be told to leave the checksums at zero.
    checked = [name for name, m in members.items() if m.crc]
    places = unpacked(members, scratch, options.progress, checked)
    text = as_tensor(places[PICKLE]).raw().tobytes()
    try:
        pickled = pickles.load(text)
        pickled.records = {n[5:]: place for n, place in places.items() if n.startswith("data/")}
        order = places.get("byteorder", b"")
        pickled.big_endian = size_of(order) == 3 and as_tensor(order).raw().tobytes() == b"big"
        tensors = _Reader(path, pickled, scratch, len(text)).tensors()
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{path}: {error}; download or save it again") from None
    sharing = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if view := pickled.views.get(tensor.name):
            sharing[view.storage.name].append((index, view))
    ties = [[i for i, _ in tie] for tie in sharing.values() if tie[1:] or not _is_whole(tie[0][1])]
    return Contents(path, PYTORCH, tensors, FOR_PYTORCH, pickled=pickled, ties=ties)


class _Reader:
    """Finds the tensors in a pickle's nested values, and names each by the keys that lead to it."""

    def __init__(self, path: Path, pickled: Pickled, scratch: Path | None, size: int) -> None:
        self.path, self.pickled, self.parent = path, pickled, scratch
        self.scratch: Scratch | None = None
        # Values may be shared, so a small pickle can describe an endless tree or tensor.
        self.visits_left = 4 * size + 1000
        stored = sum(record.size for record in pickled.records.values())
        self.bytes_left = MAX_REPEATS * stored + (1 << 24)

    def tensors(self) -> list[Tensor]:
        found: dict[str, Tensor] = {}
        for label, value in self._leaves(self.pickled.root, "", 0):
            name = label or self.path.stem
            view = self._view(name, value)
            if not (view or self._holds_storage(value)):
                self.pickled.others.append(name)
                continue
            if name in found:
                raise InputError(f"{self.path}: two tensors go by the name {name!r}; rename one")
            if view:
                self.pickled.views[name] = view
            # Without a view, it is a sparse or quantized tensor, or an object with tensors in it.
            found[name] = view.tensor if view else Tensor(name, None, (0,), b"", FOREIGN)
        is_all_plain = 0 < len(found) == len(self.pickled.views)
        if not is_all_plain and (foreign := _foreign(self.pickled.names)):
            raise InputError(
                f"{self.path}: holds a whole pickled module or other object ({foreign}), "
                f"whose code is never run; {SAVE_STATE}"
            )
        return list(found.values())

    def _visit(self) -> None:
        self.visits_left -= 1
        if self.visits_left < 0:
            raise ValueError("its values repeat each other without end")

    def _leaves(self, value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
        self._visit()
        if depth > MAX_NESTING or len(name) > MAX_NAME:
            raise ValueError(f"its values nest over {MAX_NESTING} levels, or a name is too long")
        entries: Any
        if isinstance(value, list | tuple):
            entries = enumerate(value)
        elif isinstance(value, Object) and (value.items or value.maker in (None, ORDERED_DICT)):
            entries = zip(value.items[::2], value.items[1::2], strict=True)
            if value.maker == ORDERED_DICT and value.arguments:  # as Python 2 wrote it
                entries = enumerate(value.arguments)
        else:
            yield name, value
            return
        for position, (key, inner) in enumerate(entries):
            label = key if isinstance(key, str | int | float) else position
            text = str(label).encode(errors="replace").decode()
            yield from self._leaves(inner, f"{name}.{text}" if name else text, depth + 1)

    def _holds_storage(self, value: Any) -> bool:
        pending, seen = [value], set()
        while pending:
            self._visit()
            if isinstance(value := pending.pop(), Persistent):
                return True
            if isinstance(value, Object | list | tuple) and id(value) not in seen:
                seen.add(id(value))
                if isinstance(value, Object):
                    value = (value.state, value.items, value.appended, value.arguments)
                pending += reversed(value) if isinstance(value, tuple) else value
        return False

    def _view(self, name: str, call: Any) -> View | None:
        """None for what is no plain tensor."""
        if isinstance(call, Object) and call.maker in PARAMETERS and call.arguments:
            call = call.arguments[0]
        maker, arguments = _rebuilding(call) if isinstance(call, Object) else (None, ())
        if maker not in (V1, V2, V3):
            return None
        match arguments:
            case (Persistent() as reference, int(offset), tuple(shape), tuple(strides), *rest):
                sizes = (*strides, offset)
            case _:
                raise ValueError(f"tensor {name!r} is malformed")
        in_range = all(type(size) is int and 0 <= size <= MAX_ELEMENTS for size in sizes)
        if not (in_range and is_shape(shape) and len(strides) == len(shape)):
            raise ValueError(f"tensor {name!r} has an impossible shape or impossible strides")
        stored, key = _reference(reference, self.pickled)
        if maker == V3 and rest[2:] and isinstance(rest[2], Global):
            type_name = rest.pop(2).name
        else:
            type_name = TYPES.get(stored.name, "")
        format, record = BY_NAME.get(type_name), self.pickled.records[key]
        width = format.itemsize if format else OTHER_SIZES.get(type_name)
        if not width or any(flags is not None for flags in rest[2:]):  # negated or conjugated
            return None
        if (big_endian := self.pickled.big_endian) and width > 1 and not format:
            raise InputError(f"{self.path}: holds big-endian complex numbers; save it again")
        count = record.size // width
        whole = replace(record, size=count * width)
        storage = Tensor(key, format, (count,), whole, "" if format else type_name, big_endian)
        if 0 not in shape and offset + _span(shape, strides) > count:
            raise ValueError(f"tensor {name!r} reaches past the end of its storage")
        self.bytes_left -= math.prod(shape) * width
        if self.bytes_left < 0:
            raise InputError(
                f"{self.path}: its tensors are over {MAX_REPEATS} times the size of the file; "
                f"save {name!r} without expanding it"
            )
        if math.prod(shape) == count and strides == _strides(shape):
            tensor = replace(storage, name=name, shape=shape)
        else:
            tensor = replace(self._tensor(storage, width, offset, shape, strides), name=name)
        return View(tensor, call, storage, offset, strides)

    def _tensor(
        self, storage: Tensor, width: int, offset: int, shape: Sequence[int], strides: Sequence[int]
    ) -> Tensor:
        """A view without gaps is a run of the file. Any other is gathered into a scratch file."""
        axes = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        sides, steps = tuple(shape[axis] for axis in axes), [strides[axis] for axis in axes]
        assert isinstance(storage.data, Extent)
        size = math.prod(shape) * width
        data = replace(storage.data, offset=storage.data.offset + offset * width, size=size)
        dense = zip(sides, steps, _strides(sides), strict=True)
        if size and any(side > 1 and step != plain for side, step, plain in dense):
            self.scratch = self.scratch or Scratch(self.parent)
            with closing(Workspace()) as space, self.scratch.path.open("ab") as file:
                start = file.tell()
                file.writelines(_gathered(space, data, width, 0, sides, steps))
            data = Extent(self.scratch.path, start, size, self.scratch)
        tensor = replace(storage, shape=sides, data=data)
        return tensor if axes == sorted(axes) else tensor.transposed(np.argsort(axes).tolist())


def _gathered(
    space: Workspace, data: Extent, width: int, start: int, shape: Sequence[int], steps: list[int]
) -> Iterator[bytes]:
    """The elements of a strided view in C order, in bounded memory."""
    if max(span := _span(shape, steps), math.prod(shape)) > GATHERED:
        axis = next(axis for axis, side in enumerate(shape) if side > 1)
        half = shape[axis] // 2
        for skipped, side in ((0, half), (half, shape[axis] - half)):
            part = (*shape[:axis], side, *shape[axis + 1 :])
            yield from _gathered(space, data, width, start + skipped * steps[axis], part, steps)
        return
    space.read_into(run := space.buffer("in", span * width), data, start * width)
    strides = [step * width * (side > 1) for side, step in zip(shape, steps, strict=True)]
    yield np.ndarray(shape, f"V{width}", run, strides=strides).tobytes()


def write(path: Path, contents: Contents, pieces: Sequence[Piece], progress: Progress) -> None:
    pickled = contents.pickled or Pickled(Object())
    if foreign := _foreign(pickled.names):
        raise InputError(
            f"{contents.path}: also holds objects that run code when loaded ({foreign}); "
            "write its tensors alone, with -o NAME.safetensors"
        )
    records: dict[object, tuple[Persistent, Piece]] = {}

    def stored(identity: object, type_name: str, count: int, piece: Piece, where: Any) -> Any:
        """The reference to a storage, which is written once however many tensors view it."""
        kind = STORAGES.get(type_name, UNTYPED)
        if kind is UNTYPED and type_name in BY_NAME:
            count *= BY_NAME[type_name].itemsize
        reference = Persistent(("storage", kind, str(len(records)), where, count))
        return records.setdefault(identity, (reference, piece))[0]

    calls: dict[object, Object] = {}
    entries: list[Any] = []
    for tensor, piece in zip(contents.tensors, pieces, strict=True):
        view, type_name = pickled.views.get(tensor.name), str(written_type(tensor, piece))
        if contents.pickled and not view:
            continue
        if type_name not in BY_NAME and type_name not in OTHER_SIZES:
            raise InputError(
                f"{contents.path}: PyTorch's files cannot hold {tensor.name!r}, of type "
                f"{tensor.type_name[:40]}; keep the source's file format"
            )
        identity: tuple[str, str | None]
        arguments: Any = _rebuilding(view.call)[1] if view else ()
        where = arguments[0].key[3] if view else "cpu"
        if view and view.tensor is tensor:
            piece = piece if _is_whole(view) else _of_storage(view.storage, piece)
            identity, count = (view.storage.name, type_name), view.storage.count
            place = view.offset, tensor.shape, view.strides
        else:
            identity, count = (tensor.name, None), tensor.count
            place = 0, tensor.shape, _strides(tensor.shape)
        reference, trainable = stored(identity, type_name, count, piece, where), arguments[4:5]
        new = (reference, *place, trainable == (True,), Object(ORDERED_DICT))  # without hooks
        call = Object(V2, new)
        if type_name not in STORAGES:
            call = Object(V3, (*new, Global("torch", type_name)))
        if view and view.call.maker == SUBCLASS:
            old = view.call.arguments
            call = Object(SUBCLASS, (call.maker, old[1], call.arguments, *old[3:]))
        if view:
            calls.setdefault(view.call, call)
        entries += tensor.name, call
    ours = {reference for reference, _ in records.values()}

    def replaced(value: Any) -> Any:
        if not isinstance(value, Persistent) or value in ours:
            return calls.get(value, value)
        if pickled.big_endian:
            raise ValueError("it holds big-endian data that is no plain tensor")
        _, key = _reference(value, pickled)  # of something that passes through
        copy = Persistent((*value.key[:2], str(len(records)), *value.key[3:]))
        return records.setdefault(key, (copy, pickled.records[key]))[0]

    try:
        text = pickles.dump(pickled.root if contents.pickled else Object(items=entries), replaced)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{contents.path}: {error}; write .safetensors") from None
    members: dict[str, Piece] = {PICKLE: text, "byteorder": b"little"}
    members |= {f"data/{reference.key[2]}": piece for reference, piece in records.values()}
    members["version"] = b"3\n"
    archive = {f"archive/{name}": [piece] for name, piece in members.items()}
    write_members(path, archive, progress, alignment=ALIGNMENT)


def _of_storage(storage: Tensor, piece: Piece) -> Piece:
    """A storage, treated as one of its views is. Parts that no tensor shows may overflow."""
    if not isinstance(piece, Converted):
        return unchanged(storage)
    overflow = "ieee" if piece.mode.overflow == "raise" else piece.mode.overflow
    return Converted(storage, piece.target, replace(piece.mode, overflow=overflow))


def _rebuilding(call: Object) -> tuple[Any, Any]:
    """The function that makes a tensor, and its arguments."""
    match call.arguments:
        case (Global() as maker, _, tuple(arguments), _) if call.maker == SUBCLASS:
            return maker, arguments
    return call.maker, call.arguments


def _reference(reference: Persistent, pickled: Pickled) -> tuple[Global, str]:
    """The class and the key of a storage."""
    match reference.key:
        case ("storage", Global() as kind, str(key), str(), int()) if key in pickled.records:
            return kind, key
    raise ValueError("a storage is missing or malformed")


def _foreign(names: set[Global]) -> str:
    found = sorted(str(name)[:80] for name in names if not DATA_ONLY.fullmatch(str(name)))
    return ", ".join(found[:3]) + " and more" * bool(found[3:])


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((side - 1) * stride for side, stride in zip(shape, strides, strict=True))


def _is_whole(view: View) -> bool:
    return view.tensor.data == view.storage.data and view.strides == _strides(view.tensor.shape)


@lru_cache(maxsize=256)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """In C order."""
    sides = [max(side, 1) for side in shape]
    return tuple(math.prod(sides[axis + 1 :]) for axis in range(len(shape)))
