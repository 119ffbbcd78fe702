"""A notice board on which threads share one kernel call, block by block, without the GIL.

Handing work over in Python takes as long as converting a million values, so this is native code.
"""

import ctypes
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llvmlite import ir

from narrowcast.numeric.cpu import host
from narrowcast.numeric.jit import Kernel, load
from narrowcast.numeric.loop import POINTER, SIGNATURE, WORD

# 64-bit words. The leader writes the job; a thread may read it only while it holds a block.
JOB = ("kernel", "source", "destination", "count", "key", "block", "source_size", "target_size")
FIELDS = (*JOB, "blocks", "unclaimed", "unfinished", "overflowed")
POSTING = struct.Struct(f"{len(JOB) + 1}Q")

IDLE_YIELDS = 500  # how long a helper looks for the next job: a fraction of a millisecond
BUSY_WAITS = 1 << 20  # how long the leader waits for a helper before it gives way to it


class Board:
    """One thread at a time may `lead`, and any number may `assist`."""

    def __init__(self) -> None:
        self._words = (ctypes.c_uint64 * len(FIELDS))()
        module = ir.Module()
        module.triple = host().triple
        for name, emit in (("lead", _Code.lead), ("assist", _Code.assist)):
            emit(_Code(module, name, ctypes.addressof(self._words)))
        self._engine = load(module, host())
        prototype = ctypes.CFUNCTYPE(ctypes.c_uint64)
        self._lead: Callable[[], int] = prototype(self._engine.get_function_address("lead"))
        self.assist: Callable[[], int] = prototype(self._engine.get_function_address("assist"))

    def lead(
        self, kernel: Kernel, source: int, destination: int, count: int, key: int, blocks: int
    ) -> int:
        """Convert with whoever assists, and return the number of overflows when all is done."""
        block = (count // blocks // 64 + 1) * 64  # whole vectors and cache lines
        job = (kernel.address, source, destination, count, key, block, *kernel.itemsizes)
        POSTING.pack_into(self._words, 0, *job, -(-count // block))
        return self._lead()


class _Code:
    """Emits one of the board's two functions."""

    def __init__(self, module: ir.Module, name: str, words: int) -> None:
        function = ir.Function(module, ir.FunctionType(WORD, []), name)
        function.attributes.add("nounwind")
        self.emit = ir.IRBuilder(function.append_basic_block())
        self.rounds, self.totals = self.emit.alloca(WORD), self.emit.alloca(WORD)
        self.emit.store(WORD(0), self.rounds)
        self.places = {
            field: self.emit.inttoptr(WORD(words + 8 * position), WORD.as_pointer())
            for position, field in enumerate(FIELDS)
        }

    def lead(self) -> None:
        blocks = self.read("blocks")
        for field, value in (
            ("overflowed", WORD(0)),
            ("unfinished", blocks),
            ("unclaimed", blocks),
        ):
            self.emit.store_atomic(value, self.places[field], "release", 8)
        with self.repeat(lambda: self.exceeds(self.read("unfinished"), 0)):
            self.work_if_any()
            with self.emit.if_then(self.exceeds(self.next_round(), BUSY_WAITS)):
                self.give_way()
        self.emit.ret(self.read("overflowed"))

    def assist(self) -> None:
        with self.repeat(lambda: self.emit.not_(self.exceeds(self.next_round(), IDLE_YIELDS))):
            self.work_if_any()
            with self.emit.if_then(self.emit.not_(self.exceeds(self.read("unclaimed"), 0))):
                self.give_way()
        self.emit.ret(WORD(0))

    def work_if_any(self) -> None:
        with self.emit.if_then(self.exceeds(self.read("unclaimed"), 0)):
            ticket = self.add("unclaimed", WORD(-1))
            with self.emit.if_then(self.exceeds(ticket, 0)):
                self.convert(self.emit.sub(self.read("blocks"), ticket))
                self.add("unfinished", WORD(-1))
                self.emit.store(WORD(0), self.rounds)

    def convert(self, number: ir.Value) -> None:
        emit, job = self.emit, {field: self.read(field) for field in JOB}
        start = emit.mul(number, job["block"])
        left = emit.sub(job["count"], start)
        count = emit.select(emit.icmp_unsigned("<", left, job["block"]), left, job["block"])
        source, destination = (
            emit.inttoptr(emit.add(job[base], emit.mul(start, job[size])), POINTER)
            for base, size in (("source", "source_size"), ("destination", "target_size"))
        )
        kernel = emit.inttoptr(job["kernel"], SIGNATURE.as_pointer())
        emit.call(kernel, [source, destination, count, emit.add(job["key"], start), self.totals])
        self.add("overflowed", emit.load(self.totals))

    def give_way(self) -> None:
        """Let another thread have this core, so that waiting never holds up real work."""
        if sys.platform == "win32":
            function = ctypes.windll.kernel32.SwitchToThread
        else:
            function = ctypes.CDLL(None).sched_yield
        address = WORD(ctypes.cast(function, ctypes.c_void_p).value)
        signature = ir.FunctionType(ir.VoidType(), [])
        self.emit.call(self.emit.inttoptr(address, signature.as_pointer()), [])

    def read(self, field: str) -> ir.Value:
        return self.emit.load_atomic(self.places[field], "acquire", 8)

    def add(self, field: str, amount: ir.Value) -> ir.Value:
        """Add atomically, and return the value before."""
        return self.emit.atomic_rmw("add", self.places[field], amount, "acq_rel")

    def exceeds(self, value: ir.Value, limit: int) -> ir.Value:
        return self.emit.icmp_signed(">", value, WORD(limit))

    def next_round(self) -> ir.Value:
        """Count the rounds since this thread last had work."""
        rounds = self.emit.add(self.emit.load(self.rounds), WORD(1))
        self.emit.store(rounds, self.rounds)
        return rounds

    @contextmanager
    def repeat(self, condition: Callable[[], ir.Value]) -> Iterator[None]:
        test = self.emit.append_basic_block()
        self.emit.branch(test)
        self.emit.position_at_end(test)
        with self.emit.if_then(condition()):
            yield
            self.emit.branch(test)
