"""Pickles as plain data. Nothing that a pickle names is imported or called.

A call comes back as a description of it, and can be written out again. Even dictionaries are only
lists of their keys and values: hashing a crafted key can take for ever, or overflow the stack.
"""

import pickle
import pickletools
import re
import warnings
from collections.abc import Callable
from io import BytesIO
from typing import Any, ClassVar

from msgspec import Struct

from narrowcast.storage.tensor import Extent, Tensor


class Global(Struct, frozen=True):
    """A class, function or constant, by name."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


class Object(Struct, eq=False):
    """What calling `maker` would give, or without a maker a `dict`, and what is then put in it."""

    maker: Any = None
    arguments: Any = ()
    is_new: bool = False  # made by `maker.__new__`
    items: list[Any] = []  # keys and values in turn
    appended: list[Any] = []
    state: Any = None

    # The unpickler fills dictionaries, lists and sets through these.
    def __setitem__(self, key: Any, value: Any) -> None:
        self.items += key, value

    def append(self, value: Any) -> None:
        self.appended.append(value)

    def add(self, value: Any) -> None:
        self.arguments[0].append(value)


class View(Struct, frozen=True):
    """A tensor of the file, and the call in the pickle that makes it."""

    tensor: Tensor
    call: Object
    storage: Tensor  # flat, and named by its key
    offset: int
    strides: tuple[int, ...]


class Pickled(Struct):
    root: Any
    names: set[Global] = set()
    records: dict[str, Extent] = {}  # each storage's bytes, by its key
    big_endian: bool = False
    views: dict[str, View] = {}
    others: list[str] = []  # the names of values that are not tensors


class Persistent(Struct, eq=False):
    """A reference to data outside the pickle."""

    key: Any


SET, FROZENSET, BYTEARRAY = (Global("__builtin__", n) for n in ("set", "frozenset", "bytearray"))

# The opcodes that are left to Python: they make or move plain values, or go through methods here.
PLAIN = re.compile(
    r"PROTO|FRAME|STOP|MARK|POP(_MARK)?|MEMOIZE|(LONG_)?(BIN)?(GET|PUT)|NONE|NEWTRUE|NEWFALSE"
    r"|(SHORT_)?(BIN)?(INT|LONG|FLOAT|STRING|UNICODE|BYTES)\d?|(EMPTY_)?(TUPLE\d?|LIST)"
    r"|APPENDS?|SETITEMS?|ADDITEMS|(STACK_)?GLOBAL|BINPERSID"
)
# Those that would call, hash or allocate something push a description. Any other is refused.
DESCRIBED: dict[str, Callable[[Any], Object]] = {
    "EMPTY_DICT": lambda reader: Object(),
    "DICT": lambda reader: Object(items=reader.pop_mark()),
    "EMPTY_SET": lambda reader: Object(SET, ([],)),
    "FROZENSET": lambda reader: Object(FROZENSET, (reader.pop_mark(),)),
    "BYTEARRAY8": lambda reader: Object(BYTEARRAY, (pickletools.read_bytes8(reader),)),
    "REDUCE": lambda reader: _call(reader.stack.pop(), reader.stack.pop(), is_new=False),
    "NEWOBJ": lambda reader: _call(reader.stack.pop(), reader.stack.pop(), is_new=True),
    "BUILD": lambda reader: _with_state(reader.stack.pop(), reader.stack.pop()),
}


def load(data: bytes) -> Pickled:
    """The value in a pickle, and all that it names. Raises ValueError if it is malformed."""
    reader = _Reader(BytesIO(data), encoding="latin1")
    reader.names = set()
    try:
        with warnings.catch_warnings(action="ignore"):  # of bad escapes in old text opcodes
            return Pickled(reader.load(), reader.names)
    except Exception as error:  # the unpickler promises no narrower type
        raise ValueError(f"its pickle is malformed ({ascii(error)[:80]})") from None


def _step(opcode: pickletools.OpcodeInfo) -> Callable[[Any], None]:
    def describe(reader: Any) -> None:
        if opcode.name not in DESCRIBED:
            raise ValueError(f"it has the opcode {opcode.name}")
        value = DESCRIBED[opcode.name](reader)
        reader.append(value)

    return (
        pickle._Unpickler.dispatch[ord(opcode.code)] if PLAIN.fullmatch(opcode.name) else describe
    )


class _Reader(pickle._Unpickler):  # the one in C has no table of opcodes to replace
    dispatch: ClassVar = {ord(opcode.code): _step(opcode) for opcode in pickletools.opcodes}
    names: set[Global]

    def find_class(self, module: str, name: str) -> Global:
        if not all(part.isidentifier() for part in f"{module}.{name}".split(".")):
            raise ValueError("it has an impossible name")
        found = Global("__builtin__" if module == "builtins" else module, name)  # as in protocol 2
        self.names.add(found)
        return found

    def persistent_load(self, key: Any) -> Persistent:
        return Persistent(key)


def _call(arguments: Any, maker: Any, *, is_new: bool) -> Object:
    if not isinstance(maker, Global | Object) or not isinstance(arguments, tuple):
        raise TypeError("it has an impossible call")
    return Object(maker, arguments, is_new)


def _with_state(state: Any, target: Object) -> Object:
    target.state = state
    return target


def dump(root: Any, replaced: Callable[[Any], Any]) -> bytes:
    """Write protocol 2, with each Object and Persistent as `replaced` gives it.

    Raises RecursionError if the value nests too deep.
    """
    writer: Any = _Writer(out := BytesIO(), 2)
    writer.replaced = replaced
    writer.dump(root)
    return out.getvalue()


class _Writer(pickle._Pickler):  # the one in C would import each Global, to check it
    def save(self: Any, value: Any, save_persistent_id: bool = True) -> None:
        if type(value) not in (Global, Object, Persistent) or id(value) in self.memo:
            super().save(value)  # type: ignore[misc]
            return
        match new := self.replaced(value):
            case Global():
                self.write(pickle.GLOBAL + f"{new.module}\n{new.name}\n".encode())
            case Persistent():
                self.save_pers(new.key)
            case Object(maker=None):
                self.write(pickle.EMPTY_DICT)
            case Object():
                self.save(new.maker)
                self.save(new.arguments)
                self.write(pickle.NEWOBJ if new.is_new else pickle.REDUCE)
        if id(value) not in self.memo:  # as it is if its arguments lead back to it
            self.memoize(value)
        if isinstance(new, Object):
            for values, opcode in ((new.appended, pickle.APPENDS), (new.items, pickle.SETITEMS)):
                if values:
                    self.write(pickle.MARK)
                    for inner in values:
                        self.save(inner)
                    self.write(opcode)
            if new.state is not None:
                self.save(new.state)
                self.write(pickle.BUILD)
