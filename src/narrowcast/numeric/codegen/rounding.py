"""Rounding to any float format, written once from the format's parameters.

A *code* is a pattern without its sign. Codes count up through a format's values, so rounding is
a shift to the right, and a carry out of the mantissa steps into the next exponent by itself.
"""

from msgspec import Struct

from narrowcast.numeric.codegen import floats
from narrowcast.numeric.codegen.floats import CARRIERS, code_of, magnitude_of, max_code, sign_bit
from narrowcast.numeric.codegen.lanes import Lanes, Loop, Operand, unsigned
from narrowcast.numeric.formats import FLOAT16, FLOAT32, FLOAT64, Format
from narrowcast.numeric.modes import Mode


class Rounder(Struct, frozen=True):
    """Emits the rounding of one vector. Results are the target's patterns."""

    loop: Loop
    target: Format
    mode: Mode

    def in_range(self, value: Lanes) -> Lanes:
        """Round float lanes that are known not to overflow: by a shortcut, where there is one."""
        carrier, target = CARRIERS[value.bits], self.target
        pattern = value.view(unsigned(value.bits))
        if target.bits >= carrier.bits:
            if self.mode.flush_subnormals:
                value = self._flushed(value.astype(target.dtype))
            return value.astype(target.dtype).view(unsigned(target.bits))
        if not self.mode.flush_subnormals:
            if self._is_native():
                narrower = _to_odd_float32(value) if carrier.bits > 2 * target.bits else value
                return narrower.astype(target.dtype).view(unsigned(target.bits))
            if floats.is_prefix(target, carrier):
                rounded = self._shifted(pattern, carrier.bits - target.bits, _is_negative(pattern))
                return rounded.astype(unsigned(target.bits))
            if self.mode.rounding == "nearest-even" and target.bits <= 8:
                code, _ = round_by_adding(magnitude_of(value).view(value.dtype), target)
                return self._signed(code, _is_negative(pattern))
        return self._signed(self._float_code(pattern, carrier), _is_negative(pattern))

    def any_float(self, value: Lanes) -> Lanes:
        """Round float lanes to a narrower format, whatever they hold, and count overflows."""
        carrier, target = CARRIERS[value.bits], self.target
        pattern, magnitude = value.view(unsigned(value.bits)), magnitude_of(value)
        negative = _is_negative(pattern)
        infinity, beyond = max_code(carrier) + 1, max_code(target) + 1
        finite, nan = magnitude < infinity, magnitude > infinity

        code = self._float_code(pattern, carrier)
        can_overflow = finite if target.specials == "ieee" else ~nan
        code = self._bounded(code, (code >= beyond) & can_overflow, negative)
        if target.specials == "ieee":
            # As hardware does: keep the top of a NaN's payload, and make it quiet.
            top = magnitude >> (carrier.mantissa_bits - target.mantissa_bits)
            special = top & (sign_bit(target) - 1)
            special = special.replaced(nan, special | floats.quiet_bit(target))
            code = code.replaced(~finite, special)
        else:
            code = code.replaced(nan if self.mode.overflow == "saturate" else ~finite, beyond)
        return self._signed(code, negative)

    def any_integer(self, magnitude: Lanes, negative: Lanes) -> Lanes:
        """Round 64-bit integers, which no float carries exactly, and count overflows."""
        target = self.target
        # The exponent as a float gives the top bit. With the next bit cleared, no carry reaches it.
        sparse = ((magnitude & ~(magnitude >> 1)) | 1).astype(FLOAT64.dtype)
        zeros = (63 + FLOAT64.bias) - (sparse.view(unsigned(64)) >> FLOAT64.mantissa_bits)
        normalized = magnitude << zeros
        significand = (normalized >> 1) | (normalized & 1)  # makes room for the carry
        exponent = (62 + target.bias) - zeros
        rounded = self._shifted(significand, 62 - target.mantissa_bits, negative)
        code = ((exponent << target.mantissa_bits) + rounded).replaced(magnitude.equals(0), 0)
        return self._signed(self._bounded(code, code > max_code(target), negative), negative)

    def _is_native(self) -> bool:
        halves = self.target is FLOAT16 and self.loop.converts_halves
        return self.mode.rounding == "nearest-even" and (halves or self.target is FLOAT32)

    def _float_code(self, pattern: Lanes, carrier: Format) -> Lanes:
        """The rounded code, as if the target's exponent had no upper limit."""
        target = self.target
        magnitude = pattern & (sign_bit(carrier) - 1)
        # Each exponent below the target's lowest drops one more bit.
        lowest = carrier.bias - target.bias + 1
        exponent = (magnitude >> carrier.mantissa_bits).maximum(1).minimum(lowest)
        rebiased = magnitude - ((exponent - 1) << carrier.mantissa_bits)
        wanted = (lowest + carrier.mantissa_bits - target.mantissa_bits) - exponent
        dropped = wanted.minimum(carrier.bits - 1)
        if self.mode.rounding == "stochastic":  # the chance must shrink with the value
            rebiased = rebiased >> (wanted - dropped).minimum(carrier.bits - 1)
        code = self._shifted(rebiased, dropped, _is_negative(pattern))
        if self.mode.flush_subnormals:
            return code.replaced(code < (1 << target.mantissa_bits), 0)
        return code

    def _shifted(self, value: Lanes, dropped: Operand, negative: Lanes) -> Lanes:
        """Shift right, after adding what makes the dropped bits carry when they should."""
        ones = (value.like(1) << dropped) - 1
        match self.mode.rounding:
            case "nearest-even":
                increment = (ones >> 1) + ((value >> dropped) & 1)
            case "nearest-away":
                increment = (ones >> 1) + 1
            case "toward-zero":
                increment = value.like(0)
            case "up":
                increment = ones.replaced(negative, 0)
            case "down":
                increment = ones.replaced(~negative, 0)
            case "stochastic":
                increment = ones & _scrambled(self.loop.positions()).astype(value.dtype)
        return (value + increment) >> dropped

    def _bounded(self, code: Lanes, overflowed: Lanes, negative: Lanes) -> Lanes:
        """Apply the overflow policy. By IEEE 754, rounding toward zero stops at the maximum."""
        self.loop.count("overflowed", overflowed)
        largest = max_code(self.target)
        limit = code.like(largest + 1)
        if self.mode.overflow == "saturate" or self.mode.rounding == "toward-zero":
            limit = code.like(largest)
        elif self.mode.rounding in ("up", "down"):
            limit = limit.replaced(negative if self.mode.rounding == "up" else ~negative, largest)
        return code.minimum(limit)

    def _signed(self, code: Lanes, negative: Lanes) -> Lanes:
        if self.target.specials == "fnuz":
            negative = negative & (code > 0)
        pattern = code.replaced(negative, code | sign_bit(self.target))
        return pattern.astype(unsigned(self.target.bits))

    def _flushed(self, value: Lanes) -> Lanes:
        pattern = value.view(unsigned(value.bits))
        subnormal = magnitude_of(value) < (1 << self.target.mantissa_bits)
        return pattern.replaced(subnormal, pattern & sign_bit(self.target)).view(value.dtype)


def round_by_adding(size: Lanes, target: Format) -> tuple[Lanes, Lanes]:
    """The codes and the values of magnitudes in the target's range, rounded to nearest even.

    Adding a power of two whose last bit weighs one step of the target makes the processor do the
    rounding. The sum's mantissa is then the number of steps.
    """
    carrier = CARRIERS[size.bits]
    bits, spare = unsigned(size.bits), carrier.mantissa_bits - target.mantissa_bits
    lowest = code_of(target.smallest_normal, carrier)
    binade = (size.view(bits) & (max_code(carrier) + 1)).maximum(lowest)
    addend = (binade + (spare << carrier.mantissa_bits)).view(size.dtype)
    total = size + addend
    steps = total.view(bits) - addend.view(bits)
    return steps + ((binade - lowest) >> spare), total - addend


def _is_negative(pattern: Lanes) -> Lanes:
    return pattern.view(f"int{pattern.bits}") < 0


def _to_odd_float32(value: Lanes) -> Lanes:
    """Round float64 to odd in float32. What underflows float32 is zero in float16 too."""
    rest = (1 << (FLOAT64.mantissa_bits - FLOAT32.mantissa_bits)) - 1
    pattern = value.view(unsigned(64))
    odd = (pattern | ((pattern & rest) + rest)) & ~rest
    return odd.view(value.dtype).astype(FLOAT32.dtype)


def _scrambled(position: Lanes) -> Lanes:
    """SplitMix64's output at each position, so a value's random bits depend on its index alone."""
    state = position * 0x9E3779B97F4A7C15
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return state ^ (state >> 31)
