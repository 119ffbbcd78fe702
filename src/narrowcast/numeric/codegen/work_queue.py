"""A native work queue, through which threads share one kernel call without the GIL.

Waking a thread from Python takes as long as converting a million values. So workers spin on an
atomic counter for a moment after each job, and take blocks of the next one from it.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_char_p, c_uint64

from llvmlite import ir

from narrowcast.numeric.codegen.cpu import host
from narrowcast.numeric.codegen.loop import POINTER, SIGNATURE, WORD, new_function
from narrowcast.numeric.operands import DATA_OFFSET

# A job is these 64-bit words, and then those of each axis from the innermost out. The source and
# the destination are the `id` of two arrays: reading their data pointers is quicker here.
HEAD = ("kernel", "source", "destination", "key", "count")
AXIS = ("length", "source_stride", "destination_stride")
# The queue's words. The caller writes the first two; a worker reads them after claiming a block.
FIELDS = ("job", "block", "front", "back", "unclaimed", "unfinished", "overflowed")

IDLE_SPINS = 500  # how long a worker polls for the next job: a fraction of a millisecond
BUSY_SPINS = 1 << 20  # how long the caller waits for a worker before it yields its core


class WorkQueue:
    """One thread at a time may `submit`, and any number may `poll`. `walk` needs no queue."""

    def __init__(self) -> None:
        self._words = (c_uint64 * len(FIELDS))()
        module = ir.Module()
        module.triple = host().triple
        words = ctypes.addressof(self._words)
        for name, arguments in (("walk", 3), ("submit", 2), ("poll", 0)):
            emit = new_function(module, ir.FunctionType(WORD, [WORD] * arguments), name)
            emit.ret(getattr(_Routines(emit, words), name)(*emit.function.args))
        self._engine = host().compile(module)
        self.walk = self._function("walk", c_char_p, c_uint64, c_uint64)
        self.submit = self._function("submit", c_char_p, c_uint64)
        self.poll = self._function("poll")

    def _function(self, name: str, *arguments: type[c_char_p | c_uint64]) -> Callable[..., int]:
        return ctypes.CFUNCTYPE(c_uint64, *arguments)(self._engine.get_function_address(name))


class _Routines:
    """Emits `walk`, `submit` or `poll`, with the variables and loops that llvmlite lacks."""

    def __init__(self, emit: ir.IRBuilder, words: int) -> None:
        self.emit = emit
        self.spins, self.queue = self.variable(WORD(0)), self.places(WORD(words), FIELDS)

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

    def minimum(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.emit.select(self.emit.icmp_unsigned("<", a, b), a, b)

    @contextmanager
    def repeat(self, condition: Callable[[], ir.Value]) -> Iterator[None]:
        test = self.emit.append_basic_block()
        self.emit.branch(test)
        self.emit.position_at_end(test)
        with self.emit.if_then(condition()):
            yield
            self.emit.branch(test)

    def walk(self, job: ir.Value, first: ir.Value, count: ir.Value) -> ir.Value:
        """Convert `count` values from the index `first` on, a row at a time. Count overflows."""
        emit = self.emit
        head, inner = self.record(job, HEAD), emit.add(job, WORD(8 * len(HEAD)))
        kernel = emit.inttoptr(head["kernel"], SIGNATURE.as_pointer())
        length = self.record(inner, AXIS)["length"]
        stop = self.minimum(emit.add(first, count), head["count"])
        position, overflowed, totals = map(self.variable, (first, WORD(0), WORD(0)))
        with self.repeat(lambda: emit.icmp_unsigned("<", emit.load(position), stop)):
            start = emit.load(position)
            run = self.minimum(emit.sub(length, emit.urem(start, length)), emit.sub(stop, start))
            places, key = self.locate(head, inner, start), emit.add(head["key"], start)
            strides = emit.inttoptr(emit.add(inner, WORD(8)), POINTER)
            emit.call(kernel, [*places, run, key, totals, strides])
            self.increase(overflowed, emit.load(totals))
            self.increase(position, run)
        return emit.load(overflowed)

    def locate(self, head: dict[str, ir.Value], inner: ir.Value, index: ir.Value) -> list[ir.Value]:
        """Where the value of this index lies in the source and in the destination."""
        emit, axis, rest = self.emit, self.variable(inner), self.variable(index)
        places = {
            side: self.variable(self.record(emit.add(head[side], WORD(DATA_OFFSET)), ["at"])["at"])
            for side in ("source", "destination")
        }
        with self.repeat(lambda: self.exceeds(emit.load(rest), 0)):
            words, left = self.record(emit.load(axis), AXIS), emit.load(rest)
            steps = emit.urem(left, words["length"])
            for side, place in places.items():
                self.increase(place, emit.mul(steps, words[f"{side}_stride"]))
            emit.store(emit.udiv(left, words["length"]), rest)
            self.increase(axis, WORD(8 * len(AXIS)))
        return [emit.inttoptr(emit.load(place), POINTER) for place in places.values()]

    def submit(self, job: ir.Value, blocks: ir.Value) -> ir.Value:
        """Convert along with any workers, and return the number of overflows when all is done."""
        emit = self.emit
        share = emit.udiv(self.record(job, HEAD)["count"], blocks)
        block = emit.add(emit.or_(share, WORD(63)), WORD(1))  # whole vectors and cache lines
        state = {"job": job, "block": block, "front": WORD(0), "back": emit.sub(blocks, WORD(1))}
        state["overflowed"] = WORD(0)
        for field, value in (*state.items(), ("unfinished", blocks), ("unclaimed", blocks)):
            emit.store_atomic(value, self.queue[field], "release", 8)
        with self.repeat(lambda: self.exceeds(self.read("unfinished"), 0)):
            self.work_if_any("front", 1)
            with emit.if_then(self.exceeds(self.next_spin(), BUSY_SPINS)):
                self.yield_core()
        return self.read("overflowed")

    def poll(self) -> ir.Value:
        with self.repeat(lambda: self.emit.not_(self.exceeds(self.next_spin(), IDLE_SPINS))):
            self.work_if_any("back", -1)
            with self.emit.if_then(self.emit.not_(self.exceeds(self.read("unclaimed"), 0))):
                self.yield_core()
        return WORD(0)

    def work_if_any(self, end: str, step: int) -> None:
        """The caller and the workers start at opposite ends, so values stay in one core's cache."""
        emit = self.emit
        with emit.if_then(self.exceeds(self.read("unclaimed"), 0)):
            ticket = self.add("unclaimed", WORD(-1))
            with emit.if_then(self.exceeds(ticket, 0)):
                block = self.read("block")
                first = emit.mul(self.add(end, WORD(step)), block)
                walk = emit.module.get_global("walk")
                self.add("overflowed", emit.call(walk, [self.read("job"), first, block]))
                self.add("unfinished", WORD(-1))
                emit.store(WORD(0), self.spins)

    def yield_core(self) -> None:
        """Let another thread have this core, so that waiting never holds up real work."""
        if sys.platform == "win32":
            function = ctypes.windll.kernel32.SwitchToThread
        else:
            function = ctypes.CDLL(None).sched_yield
        address = WORD(ctypes.cast(function, ctypes.c_void_p).value)
        signature = ir.FunctionType(ir.VoidType(), [])
        self.emit.call(self.emit.inttoptr(address, signature.as_pointer()), [])

    def read(self, field: str) -> ir.Value:
        return self.emit.load_atomic(self.queue[field], "acquire", 8)

    def add(self, field: str, amount: ir.Value) -> ir.Value:
        """Add atomically, and return the value before."""
        return self.emit.atomic_rmw("add", self.queue[field], amount, "acq_rel")

    def next_spin(self) -> ir.Value:
        """Count the spins since this thread last had work."""
        self.increase(self.spins, WORD(1))
        return self.emit.load(self.spins)
