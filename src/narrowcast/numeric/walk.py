"""Native code that takes a kernel along the rows of two arrays of any strides."""

from llvmlite import ir

from narrowcast.numeric.loop import POINTER, SIGNATURE, WORD
from narrowcast.numeric.routine import Routine

# A job is these words, and then those of each axis from the innermost out.
HEAD = ("kernel", "source", "destination", "key", "count")
AXIS = ("length", "source_stride", "destination_stride")


class Walk(Routine):
    def walk(self, job: ir.Value, first: ir.Value, count: ir.Value) -> ir.Value:
        """Convert `count` values from the index `first` on, a row at a time. Count overflows."""
        emit = self.emit
        head, inner = self.record(job, HEAD), emit.add(job, WORD(8 * len(HEAD)))
        kernel = emit.inttoptr(head["kernel"], SIGNATURE.as_pointer())
        length = self.record(inner, AXIS)["length"]
        stop = self.least(emit.add(first, count), head["count"])
        position, overflowed, totals = map(self.variable, (first, WORD(0), WORD(0)))
        with self.repeat(lambda: emit.icmp_unsigned("<", emit.load(position), stop)):
            start = emit.load(position)
            run = self.least(emit.sub(length, emit.urem(start, length)), emit.sub(stop, start))
            places, key = self.locate(head, inner, start), emit.add(head["key"], start)
            strides = emit.inttoptr(emit.add(inner, WORD(8)), POINTER)
            emit.call(kernel, [*places, run, key, totals, strides])
            self.increase(overflowed, emit.load(totals))
            self.increase(position, run)
        return emit.load(overflowed)

    def locate(self, head: dict[str, ir.Value], inner: ir.Value, index: ir.Value) -> list[ir.Value]:
        """Where the value of this index lies in the source and in the destination."""
        emit, axis, rest = self.emit, self.variable(inner), self.variable(index)
        places = {side: self.variable(head[side]) for side in ("source", "destination")}
        with self.repeat(lambda: self.exceeds(emit.load(rest), 0)):
            words, left = self.record(emit.load(axis), AXIS), emit.load(rest)
            steps = emit.urem(left, words["length"])
            for side, place in places.items():
                self.increase(place, emit.mul(steps, words[f"{side}_stride"]))
            emit.store(emit.udiv(left, words["length"]), rest)
            self.increase(axis, WORD(8 * len(AXIS)))
        return [emit.inttoptr(emit.load(place), POINTER) for place in places.values()]
