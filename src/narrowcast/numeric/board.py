"""A notice board on which threads share one kernel call, block by block, without the GIL.

Handing work over in Python takes as long as converting a million values, so this is native code.
"""

import ctypes
import sys
from collections.abc import Callable
from ctypes import c_char_p, c_uint64

from llvmlite import ir

from narrowcast.numeric.cpu import host
from narrowcast.numeric.jit import load
from narrowcast.numeric.loop import WORD
from narrowcast.numeric.routine import Routine
from narrowcast.numeric.walk import HEAD, Walk

# The board's words. The leader writes the first three; others read them only with a block in hand.
FIELDS = ("job", "block", "blocks", "unclaimed", "unfinished", "overflowed")

IDLE_YIELDS = 500  # how long a helper looks for the next job: a fraction of a millisecond
BUSY_WAITS = 1 << 20  # how long the leader waits for a helper before it gives way to it


class Board:
    """One thread at a time may `lead`, and any number may `assist` or `walk`."""

    def __init__(self) -> None:
        self._words = (c_uint64 * len(FIELDS))()
        module = ir.Module()
        module.triple = host().triple
        words = ctypes.addressof(self._words)
        Walk(module, "walk", 3).define()
        _Sharing(module, "lead", 2, words).define()
        _Sharing(module, "assist", 0, words).define()
        self._engine = load(module, host())
        self.walk = self._function("walk", c_char_p, c_uint64, c_uint64)
        self.lead = self._function("lead", c_char_p, c_uint64)
        self.assist = self._function("assist")

    def _function(self, name: str, *arguments: type[c_char_p | c_uint64]) -> Callable[..., int]:
        return ctypes.CFUNCTYPE(c_uint64, *arguments)(self._engine.get_function_address(name))


class _Sharing(Routine):
    def __init__(self, module: ir.Module, name: str, arguments: int, words: int) -> None:
        super().__init__(module, name, arguments)
        self.rounds, self.board = self.variable(WORD(0)), self.places(WORD(words), FIELDS)

    def lead(self, job: ir.Value, blocks: ir.Value) -> ir.Value:
        """Convert with whoever assists, and give the number of overflows when all is done."""
        emit = self.emit
        share = emit.udiv(self.record(job, HEAD)["count"], blocks)
        block = emit.add(emit.or_(share, WORD(63)), WORD(1))  # whole vectors and cache lines
        posting = {"job": job, "block": block, "blocks": blocks, "overflowed": WORD(0)}
        for field, value in (*posting.items(), ("unfinished", blocks), ("unclaimed", blocks)):
            emit.store_atomic(value, self.board[field], "release", 8)
        with self.repeat(lambda: self.exceeds(self.read("unfinished"), 0)):
            self.work_if_any()
            with emit.if_then(self.exceeds(self.next_round(), BUSY_WAITS)):
                self.give_way()
        return self.read("overflowed")

    def assist(self) -> ir.Value:
        with self.repeat(lambda: self.emit.not_(self.exceeds(self.next_round(), IDLE_YIELDS))):
            self.work_if_any()
            with self.emit.if_then(self.emit.not_(self.exceeds(self.read("unclaimed"), 0))):
                self.give_way()
        return WORD(0)

    def work_if_any(self) -> None:
        emit = self.emit
        with emit.if_then(self.exceeds(self.read("unclaimed"), 0)):
            ticket = self.add("unclaimed", WORD(-1))
            with emit.if_then(self.exceeds(ticket, 0)):
                block = self.read("block")
                first = emit.mul(emit.sub(self.read("blocks"), ticket), block)
                walk = emit.module.get_global("walk")
                self.add("overflowed", emit.call(walk, [self.read("job"), first, block]))
                self.add("unfinished", WORD(-1))
                emit.store(WORD(0), self.rounds)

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
        return self.emit.load_atomic(self.board[field], "acquire", 8)

    def add(self, field: str, amount: ir.Value) -> ir.Value:
        """Add atomically, and return the value before."""
        return self.emit.atomic_rmw("add", self.board[field], amount, "acq_rel")

    def next_round(self) -> ir.Value:
        """Count the rounds since this thread last had work."""
        self.increase(self.rounds, WORD(1))
        return self.emit.load(self.rounds)
