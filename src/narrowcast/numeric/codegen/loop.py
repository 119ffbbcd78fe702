"""The loop of every compiled kernel: whole vectors first, then the rest one value at a time."""

import ctypes
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_uint64, c_void_p
from itertools import accumulate
from typing import Any

import numpy as np
import numpy.typing as npt
from llvmlite import ir

from narrowcast.numeric.codegen.cpu import Cpu
from narrowcast.numeric.codegen.lanes import HISTOGRAM, TOTALS, Combine, Lanes, Loop, Step
from narrowcast.numeric.codegen.vectors import INDEX, Vector, vector_type
from narrowcast.numeric.operands import PLAIN, Access, Array, address

BYTE, WORD = ir.IntType(8), ir.IntType(64)
POINTER = ir.PointerType()
ENTRY, EACH_RUN = "kernel", "each_run"
CACHE_LINE = 64
PREFETCH_DISTANCE = 2048  # values
SHORT_RUN = 4096  # values; converting fewer is quicker than releasing the GIL and taking it back
# A kernel takes: source, destination, count, the key of the random stream, where to write its
# totals, and an extra operand, which is the two strides or the scales.
SIGNATURE = ir.FunctionType(ir.VoidType(), [POINTER, POINTER, WORD, WORD, POINTER, POINTER])
PROTOTYPE = (None, c_void_p, c_void_p, c_uint64, c_uint64, c_void_p, c_void_p)
# EACH_RUN takes: source, item size, the edges of the runs, their number, and a table of totals.
EACH_RUN_SIGNATURE = ir.FunctionType(ir.VoidType(), [POINTER, WORD, POINTER, WORD, POINTER])
EachRun = ctypes.CFUNCTYPE(None, c_void_p, c_uint64, c_void_p, c_uint64, c_void_p)
SOURCE, DESTINATION = 0, 1
OneTotal = c_uint64 * 1


class Compiled:
    """A step, compiled to run over a buffer."""

    def __init__(
        self, step: Step, width: int, cpu: Cpu, access: tuple[Access, ...] = PLAIN
    ) -> None:
        module, self._record = build(step, width, cpu, access)
        self._engine = cpu.compile(module)
        self.address: int = self._engine.get_function_address(ENTRY)
        self._holding_gil = ctypes.PYFUNCTYPE(*PROTOTYPE)(self.address)
        self._releasing_gil = ctypes.CFUNCTYPE(*PROTOTYPE)(self.address)
        self._each_run = EachRun(self._engine.get_function_address(EACH_RUN))

    def convert(self, source: int, destination: int, count: int, key: int) -> int:
        """Convert `count` values between these addresses, and return the number of overflows."""
        totals = OneTotal()
        function = self._holding_gil if count < SHORT_RUN else self._releasing_gil
        function(source, destination, count, key, totals, None)
        return int(totals[0])

    def run(self, source: int, destination: int, count: int, extra: int = 0) -> tuple[Any, ...]:
        """Run on `count` values, and return all totals."""
        table = np.empty(1, self._record)
        self._releasing_gil(source, destination, count, 0, address(table), extra)
        return tuple(table.item())

    def measure(self, source: int, itemsize: int, counts: Sequence[int]) -> Array:
        """A record of totals for each of some runs of values that lie back to back."""
        table = np.empty(len(counts), self._record)
        edges = array("Q", accumulate(counts, initial=0))
        self._each_run(source, itemsize, edges.buffer_info()[0], len(counts), address(table))
        return table


class VectorLoop(Loop):
    def __init__(
        self, cpu: Cpu, access: tuple[Access, ...], emit: ir.IRBuilder, index: ir.Value, width: int
    ) -> None:
        self.converts_halves, self._access = cpu.converts_halves, access
        self._builder, self._index, self.width = emit, index, width
        *self._bases, _, self._key, _, self._extra = emit.function.args
        self._totals: dict[str, tuple[ir.Value, np.dtype[Any], Combine]] = {}

    def load(self, dtype: npt.DTypeLike, packed: int = 1) -> Lanes:
        """The source's next elements, each of which holds `packed` values."""
        emit, vector = self._builder, vector_type(np.dtype(dtype), self.width // packed)
        if self._access[SOURCE].strided:
            value = vector(ir.Undefined)
            for lane, place in self._lane_places(SOURCE):
                element = emit.load(place, align=1, typ=vector.element)
                value = emit.insert_element(value, element, lane)
        else:
            place = self._place(self._bases[SOURCE], vector)
            if self._access[SOURCE].whole:
                self._prefetch(place, np.dtype(dtype).itemsize, vector.count)
            value = emit.load(place, align=1, typ=vector)
        return Vector(emit, value, np.dtype(dtype))

    def scale(self, *, shared: bool = False) -> Lanes:
        """A float32 from the extra operand, which has one for each vector, or one `shared`."""
        vector = vector_type(np.dtype(np.float32), 1)
        place = self._extra if shared else self._place(self._extra, vector)
        return Vector(self._builder, self._builder.load(place, typ=vector), np.dtype(np.float32))

    def store(self, lanes: Lanes) -> None:
        emit, value = self._builder, lanes.value
        if self._access[DESTINATION].strided:
            for lane, place in self._lane_places(DESTINATION):
                emit.store(emit.extract_element(value, lane), place, align=1)
        else:
            emit.store(value, self._place(self._bases[DESTINATION], value.type), align=1)

    def histogram(self, bins: Lanes) -> None:
        emit = self._builder
        for lane in range(self.width):
            slot = emit.extract_element(bins.value, INDEX(lane))
            slot = emit.add(slot, slot.type(lane % HISTOGRAM[0] * HISTOGRAM[1]))
            cell = emit.gep(self._bases[DESTINATION], [slot], source_etype=INDEX)
            emit.store(emit.add(emit.load(cell, typ=INDEX), INDEX(1)), cell)

    def positions(self) -> Lanes:
        vector = ir.VectorType(WORD, self.width)
        first = self._builder.add(self._index, self._key)
        seeded = self._builder.insert_element(vector(ir.Undefined), first, INDEX(0))
        spread = Vector(self._builder, seeded, np.dtype(np.uint64)).shuffled([0] * self.width)
        return spread + spread.constants(range(self.width))

    def branch(self, mask: Lanes, rare: Callable[[], None], usual: Callable[[], None]) -> None:
        packed = self._builder.bitcast(mask.value, ir.IntType(self.width))
        is_rare = self._builder.icmp_unsigned("!=", packed, packed.type(0))
        with self._builder.if_else(is_rare, likely=False) as blocks:
            for block, emit in zip(blocks, (rare, usual), strict=True):
                with block:
                    emit()

    def total(self, name: str, lanes: Lanes, reduction: str, initial: float) -> None:
        combine: Combine = getattr(Lanes, reduction)
        if name not in self._totals:
            with self._builder.goto_entry_block():
                slot = self._builder.alloca(lanes.value.type)
                self._builder.store(lanes.like(initial).value, slot)
            self._totals[name] = slot, lanes.dtype, combine
        self._builder.store(combine(self._running(name), lanes).value, self._totals[name][0])

    def results(self) -> dict[str, tuple[Lanes, Combine]]:
        """Each total, folded into one 64-bit lane."""
        results = {}
        for name, (_, dtype, combine) in self._totals.items():
            results[name] = self._running(name).astype(f"{dtype.kind}8").fold(combine), combine
        return results

    def _prefetch(self, place: ir.Value, itemsize: int, count: int) -> None:
        signature = ir.FunctionType(ir.VoidType(), [POINTER, INDEX, INDEX, INDEX])
        prefetch = self._builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
        to_read, keep_near, data = INDEX(0), INDEX(3), INDEX(1)
        for line in range(itemsize * count // CACHE_LINE):
            distance = WORD(itemsize * PREFETCH_DISTANCE + line * CACHE_LINE)
            ahead = self._builder.gep(place, [distance], source_etype=BYTE)
            self._builder.call(prefetch, [ahead, to_read, keep_near, data])

    def _running(self, name: str) -> Lanes:
        slot, dtype, _ = self._totals[name]
        return Vector(self._builder, self._builder.load(slot), dtype)

    def _place(self, base: ir.Value, vector: ir.VectorType) -> ir.Value:
        """Where this iteration's vector lies. It may have fewer elements than there are lanes."""
        index = self._builder.udiv(self._index, WORD(self.width // vector.count))
        return self._builder.gep(base, [index], source_etype=vector.element)

    def _lane_places(self, side: int) -> Iterator[tuple[ir.Value, ir.Value]]:
        emit = self._builder
        stride = emit.load(emit.gep(self._extra, [WORD(side)], source_etype=WORD), typ=WORD)
        place = emit.gep(self._bases[side], [emit.mul(self._index, stride)], source_etype=BYTE)
        for lane in range(self.width):
            yield INDEX(lane), place
            place = emit.gep(place, [stride], source_etype=BYTE)


def build(
    step: Step, width: int, cpu: Cpu, access: tuple[Access, ...] = PLAIN
) -> tuple[ir.Module, np.dtype[Any]]:
    """A kernel that runs `step` over a buffer, and the record of the totals that it writes.

    Those are TOTALS up to the last one that the step uses.
    """
    module = ir.Module()
    module.triple = cpu.triple
    builder = new_function(module, SIGNATURE, ENTRY)
    function = builder.function
    count, totals = function.args[2], function.args[4]

    def repeat(start: ir.Value, stop: ir.Value, lanes: int) -> dict[str, tuple[Lanes, Combine]]:
        with _counting(builder, start, stop, lanes) as index:
            step(loop := VectorLoop(cpu, access, builder, index, lanes))
        return loop.results()

    whole = builder.and_(count, WORD(-width))
    body = repeat(WORD(0), whole, width)
    tail = {} if access[SOURCE].in_blocks else repeat(whole, count, 1)
    fields = []
    for position, name in enumerate(TOTALS[: 1 + max(map(TOTALS.index, body), default=0)]):
        lanes, combine = body.get(name, (None, None))
        if lanes and combine and tail:
            lanes = combine(lanes, tail[name][0])
        place = builder.gep(totals, [WORD(position)], source_etype=WORD)
        builder.store(lanes.value if lanes else WORD(0), place)
        fields.append((name, lanes.dtype if lanes else np.uint64))
    builder.ret_void()
    if access[SOURCE].in_runs:
        _add_each_run(function, len(fields))
    return module, np.dtype(fields)


def new_function(module: ir.Module, signature: ir.FunctionType, name: str) -> ir.IRBuilder:
    function = ir.Function(module, signature, name)
    function.attributes.add("nounwind")
    return ir.IRBuilder(function.append_basic_block())


def _add_each_run(kernel: ir.Function, totals: int) -> None:
    """A file may hold 100,000 small tensors, and a call from Python costs more than each."""
    emit = new_function(kernel.module, EACH_RUN_SIGNATURE, EACH_RUN)
    source, itemsize, edges, runs, table = emit.function.args
    with _counting(emit, WORD(0), runs, 1) as run:
        places = (emit.gep(edges, [at], source_etype=WORD) for at in (run, emit.add(run, WORD(1))))
        start, end = (emit.load(place, typ=WORD) for place in places)
        values = emit.gep(source, [emit.mul(start, itemsize)], source_etype=BYTE)
        record = emit.gep(table, [emit.mul(run, WORD(totals))], source_etype=WORD)
        emit.call(
            kernel, [values, POINTER(None), emit.sub(end, start), WORD(0), record, POINTER(None)]
        )
    emit.ret_void()


@contextmanager
def _counting(emit: ir.IRBuilder, start: ir.Value, stop: ir.Value, step: int) -> Iterator[ir.Value]:
    """A loop like `range`'s. What is emitted inside is its body."""
    before = emit.block
    test, body, after = (emit.append_basic_block() for _ in range(3))
    emit.branch(test)
    emit.position_at_end(test)
    index = emit.phi(WORD)
    index.add_incoming(start, before)
    emit.cbranch(emit.icmp_unsigned("<", index, stop), body, after)
    emit.position_at_end(body)
    yield index
    index.add_incoming(emit.add(index, WORD(step)), emit.block)
    emit.branch(test)
    emit.position_at_end(after)
