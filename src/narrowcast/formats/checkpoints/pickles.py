"""Pickles as plain data. Nothing that a pickle names is imported or called.

A call comes back as a description of it, and can be written out again. Even dictionaries are only
lists of their keys and values: hashing a crafted key can take for ever, or overflow the stack.
"""

import pickle
import pickletools
import warnings
from collections.abc import Callable
from io import BytesIO
from typing import Any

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


SET, FROZENSET = Global("__builtin__", "set"), Global("__builtin__", "frozenset")
BYTEARRAY, ENCODE = Global("__builtin__", "bytearray"), Global("_codecs", "encode")
OPCODES: dict[bytes, tuple[str, Any]] = {
    opcode.code.encode("latin1"): (opcode.name, opcode.arg and opcode.arg.reader)
    for opcode in pickletools.opcodes
}
PUTS, GETS = {"PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"}, {"GET", "BINGET", "LONG_BINGET"}
CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
LITERALS = {  # the opcodes that push their own argument
    opcode.name
    for opcode in pickletools.opcodes
    if opcode.arg and not opcode.stack_before and opcode.stack_after
    if opcode.stack_after[0] is not pickletools.anyobject and opcode.name != "BYTEARRAY8"
}
# The opcodes that replace values on the stack by a new one: how many, or None for all since a mark.
MAKERS: dict[str, tuple[int | None, Callable[..., Any]]] = {
    "TUPLE1": (1, lambda *items: items),
    "TUPLE2": (2, lambda *items: items),
    "TUPLE3": (3, lambda *items: items),
    "TUPLE": (None, lambda *items: items),
    "EMPTY_LIST": (0, list),
    "LIST": (None, lambda *items: list(items)),
    "EMPTY_DICT": (0, Object),
    "DICT": (None, lambda *items: Object(items=list(items))),
    "EMPTY_SET": (0, lambda: Object(SET, ([],))),
    "FROZENSET": (None, lambda *items: Object(FROZENSET, (list(items),))),
    "REDUCE": (2, lambda maker, arguments: _call(maker, arguments, is_new=False)),
    "NEWOBJ": (2, lambda maker, arguments: _call(maker, arguments, is_new=True)),
    "BINPERSID": (1, Persistent),
    "STACK_GLOBAL": (2, lambda module, name: _global(module, name)),
}
# The opcodes that put values into the one below them, and the list that takes those.
FILLERS: dict[str, tuple[int | None, Callable[[Any], list[Any]]]] = {
    "APPEND": (1, lambda target: target if isinstance(target, list) else target.appended),
    "APPENDS": (None, lambda target: target if isinstance(target, list) else target.appended),
    "SETITEM": (2, lambda target: target.items),
    "SETITEMS": (None, lambda target: target.items),
    "ADDITEMS": (None, lambda target: target.arguments[0]),
}


def load(data: bytes) -> tuple[Any, set[Global]]:
    """The value in a pickle, and all that it names. Raises ValueError if it is malformed."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of bad escapes in old text opcodes
            return _load(data)
    except LookupError, AttributeError, TypeError, OverflowError, MemoryError:
        raise ValueError("its pickle is malformed") from None
    except ValueError as error:
        raise ValueError(f"its pickle cannot be read ({str(error)[:80]!a})") from None


def _load(data: bytes) -> tuple[Any, set[Global]]:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    names = set()

    def take(count: int | None) -> list[Any]:
        start = marks.pop() if count is None else len(stack) - count
        if not 0 <= start <= len(stack):
            raise IndexError
        taken = stack[start:]
        del stack[start:]
        return taken

    stream = BytesIO(data)
    while True:  # as pickletools.genops does, in half the time
        name, read_argument = OPCODES[stream.read(1)]
        argument = read_argument and read_argument(stream)
        if name in PUTS:
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in LITERALS:
            stack.append(argument)
        elif name in GETS:
            stack.append(memo[argument])
        elif name == "MARK":
            marks.append(len(stack))
        elif name in CONSTANTS:
            stack.append(CONSTANTS[name])
        elif name in MAKERS or name == "GLOBAL":
            if name == "GLOBAL":
                stack.append(_global(*argument.split(" ", 1)))
            else:
                count, make = MAKERS[name]
                stack.append(make(*take(count)))
            if isinstance(stack[-1], Global):
                names.add(stack[-1])
        elif name in FILLERS:
            count, holder = FILLERS[name]
            values = take(count)
            holder(stack[-1]).extend(values)
        elif name == "BUILD":
            [stack[-1].state] = take(1)
        elif name == "BYTEARRAY8":
            stack.append(Object(BYTEARRAY, (bytes(argument),)))
        elif name in ("POP", "POP_MARK"):
            take(1 if name == "POP" else None)
        elif name == "STOP":
            return stack.pop(), names
        elif name not in ("PROTO", "FRAME"):
            raise ValueError(f"it has the opcode {name}")


def _global(module: Any, name: Any) -> Global:
    if not all(part.isidentifier() for part in (module + "." + name).split(".")):
        raise ValueError("it has an impossible name")
    return Global("__builtin__" if module == "builtins" else module, name)  # as protocol 2 has it


def _call(maker: Any, arguments: Any, *, is_new: bool) -> Object:
    if not isinstance(maker, Global | Object) or not isinstance(arguments, tuple):
        raise TypeError
    return Object(maker, arguments, is_new)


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
