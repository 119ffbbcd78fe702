"""Native functions of 64-bit words, with the variables and loops that llvmlite's builder lacks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir

from narrowcast.numeric.loop import WORD


class Routine:
    """Emits a function that takes words and returns one."""

    def __init__(self, module: ir.Module, name: str, arguments: int) -> None:
        function = ir.Function(module, ir.FunctionType(WORD, [WORD] * arguments), name)
        function.attributes.add("nounwind")
        self.emit = ir.IRBuilder(function.append_basic_block())

    def define(self) -> None:
        """Emit the body, which is the method of the function's name."""
        function = self.emit.function
        self.emit.ret(getattr(self, function.name)(*function.args))

    def variable(self, initial: ir.Value) -> ir.Value:
        with self.emit.goto_entry_block():
            slot = self.emit.alloca(WORD)
        self.emit.store(initial, slot)
        return slot

    def increase(self, variable: ir.Value, amount: ir.Value) -> None:
        self.emit.store(self.emit.add(self.emit.load(variable), amount), variable)

    def places(self, base: ir.Value, fields: Sequence[str]) -> dict[str, ir.Value]:
        """Pointers to the words from an address on, by name."""
        return {
            field: self.emit.inttoptr(self.emit.add(base, WORD(8 * position)), WORD.as_pointer())
            for position, field in enumerate(fields)
        }

    def record(self, base: ir.Value, fields: Sequence[str]) -> dict[str, ir.Value]:
        return {field: self.emit.load(place) for field, place in self.places(base, fields).items()}

    def exceeds(self, value: ir.Value, limit: int) -> ir.Value:
        return self.emit.icmp_signed(">", value, WORD(limit))

    def least(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.emit.select(self.emit.icmp_unsigned("<", a, b), a, b)

    @contextmanager
    def repeat(self, condition: Callable[[], ir.Value]) -> Iterator[None]:
        test = self.emit.append_basic_block()
        self.emit.branch(test)
        self.emit.position_at_end(test)
        with self.emit.if_then(condition()):
            yield
            self.emit.branch(test)
