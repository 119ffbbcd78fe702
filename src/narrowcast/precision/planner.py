"""From rules, wishes and measurements to a plan. Deciding changes nothing in the graph."""

from collections.abc import Iterable, Iterator, Mapping

from narrowcast.errors import RangeError
from narrowcast.precision.analysis import Analysis, Pin, is_float, is_half
from narrowcast.precision.cut import Net, minimum_cut
from narrowcast.precision.exactness import exact_pins
from narrowcast.precision.graph import Graph, Role, Unit, Value
from narrowcast.precision.hazards import hazard_pins
from narrowcast.precision.integers import Integers, exact_range
from narrowcast.precision.magnitudes import magnitude_pins, misfits
from narrowcast.precision.plan import Plan, is_heavy
from narrowcast.precision.survival import overflows
from narrowcast.precision.wishes import replayed, touching, wishes

SMALL_INLINE = 16  # elements; a Cast node takes more room than halving these saves
FEWER_CASTS = "converting it would only add Casts"


class Planner:
    """Holds what is known about a graph, and makes a plan for any further set of pins.

    `peaks` are the largest magnitudes seen in a run. A value is kept wide if it would not fit at
    `headroom` times that size.
    """

    def __init__(
        self, graph: Graph, peaks: Mapping[Value, float] | None = None, headroom: float = 1
    ) -> None:
        self.graph, options = graph, graph.options
        self.analysis = Analysis(graph)
        self.integers = Integers(self.analysis)
        self.misfits = misfits(self.analysis)
        self.pins = _roots((unit, unit.fixed) for unit in graph.units if unit.fixed)
        wished, self.forced = wishes(graph)
        self.pins = wished | _roots(self._scope_pins()) | self.pins
        self.imposed = frozenset(self.pins)  # by the format or the user, not by the values
        self.forced -= self.imposed
        self.converted = set(self.forced)
        if options.plan is None:
            rules = _roots(self._rule_pins(peaks, headroom))
        else:
            rules, planned = replayed(graph, options.plan)
            self.converted |= planned - self.pins.keys()
            self._refuse_stale_plan()
        self.pins = {u: why for u, why in rules.items() if u not in self.forced} | self.pins
        self._refuse_overflow()

    def plan(self, extra: Mapping[Unit, str] | None = None) -> Plan:
        kept = {u: why for u, why in (extra or {}).items() if u not in self.forced} | self.pins
        sides = {unit.root: True for unit in self.graph.units if self._prefers_target(unit)}
        sides |= dict.fromkeys(self.converted, True) | dict.fromkeys(kept, False)
        followers = [v for v in self.graph.stored if v.unit and v.unit.root not in sides]
        kept |= dict.fromkeys(minimum_cut(self._nets(set(followers)), sides), FEWER_CASTS)
        for value in (*self._cast_results(sides), *followers):
            wide = [kept[p.unit.root] for p in value.uses if p.unit and p.unit.root in kept]
            if wide and value.unit and (value.tensor or len(wide) == len(value.uses)):
                kept.setdefault(value.unit.root, wide[0])
        return Plan(self.graph, kept, frozenset(self.integers.ends), frozenset(self.forced))

    def damaged(self, plan: Plan) -> list[Value]:
        """The tensors whose values change beyond rounding, because the user asked."""
        return [
            value
            for value, fit in self.analysis.fits.items()
            if value.unit and plan.converts(value.unit) and value not in plan.saturated
            if value in self.misfits or overflows(fit, value.unit.target, self.graph.options)
        ]

    def _cast_results(self, decided: Mapping[Unit, bool]) -> Iterator[Value]:
        """A Cast whose readers all stay as they are may as well stay too."""
        casts = (node for node in self.graph.nodes if node.role is Role.CAST)
        return (v for node in casts for v in node.outputs if v.unit and v.unit.root not in decided)

    def _scope_pins(self) -> Iterator[Pin]:
        options = self.graph.options
        for unit in self.graph.units if options.plan is None else ():
            if unit.kind in ("input", "output") and options.io == "keep":
                yield unit, "the interface is kept (see --io)"
            elif unit.kind == "node" and options.weights_only:
                yield unit, "--weights-only"

    def _rule_pins(self, peaks: Mapping[Value, float] | None, headroom: float) -> Iterator[Pin]:
        yield from exact_pins(self.analysis)
        yield from hazard_pins(self.analysis, self.misfits)
        yield from magnitude_pins(self.analysis, self.misfits, measured=peaks is not None)
        yield from self.integers.pins()
        for value, peak in (peaks or {}).items():
            for unit in touching(value):
                if reason := _measured_objection(unit, peak, headroom):
                    yield unit, reason

    def _prefers_target(self, unit: Unit) -> bool:
        if unit.kind == "tensor":
            return not _follows_its_readers(unit)
        if unit.node is None:
            return True
        if unit.node.role is Role.CAST:  # it serves its readers
            return False
        if not unit.source.is_float:
            # The aim is to be rid of the type, not to save traffic.
            made = [value for value in unit.node.outputs if value.unit is unit]
            return not (made and all(value in self.integers.shapes for value in made))
        return is_heavy(unit) or _is_replacement(unit)

    def _nets(self, followers: set[Value]) -> Iterator[Net]:
        for value in self.graph.values():
            if value.unit:
                members = touching(value)[value in followers :]
                yield [unit.root for unit in members], _traffic(value)
        for node in self.graph.nodes:
            if node.role is Role.CAST and node.data and node.outputs:
                yield from _cast_net(node.data[0], node.outputs[0])

    def _refuse_stale_plan(self) -> None:
        """Retrained weights may no longer fit where the old ones did."""
        assert self.graph.options.plan is not None
        was_forced = {d.name for d in self.graph.options.plan if d.reason == "--force"}
        objections = {value.unit: reason for value, reason in self.misfits.items()}
        objections |= {u: why for u, why in self.integers.pins() if u and u.kind == "tensor"}
        for unit, reason in objections.items():
            if unit and unit.root in self.converted and unit.root not in self.forced:
                if unit.name not in was_forced:
                    advice = "convert without the plan, or edit it"
                    raise RangeError(f"--plan converts {unit.name!r}, but {reason}; {advice}")
                self.forced.add(unit.root)

    def _refuse_overflow(self) -> None:
        options = self.graph.options
        for value, fit in self.analysis.fits.items():
            if not value.unit or value in self.integers.ends or options.overflow != "raise":
                continue
            if value.unit.root not in self.pins and overflows(fit, value.unit.target, options):
                raise RangeError(
                    f"{value.name!r} has values up to {fit.peak:g}, past {value.unit.target}; "
                    "without --overflow it stays wide"
                )


def _roots(pins: Iterable[Pin]) -> dict[Unit, str]:
    reasons: dict[Unit, str] = {}
    for unit, reason in pins:
        if unit:
            reasons.setdefault(unit.root, reason)
    return reasons


def _is_replacement(unit: Unit) -> bool:
    """Whether the point of this target is that the runtime lacks the source format."""
    return unit.source.is_float and (not is_half(unit) or unit.target.bits >= unit.source.bits)


def _follows_its_readers(unit: Unit) -> bool:
    value = unit.value
    assert value and value.tensor
    if _is_replacement(unit):
        return False
    scalar = unit.source.is_float and value.tensor.count <= 1
    return scalar or (value.holder is not None and value.tensor.count <= SMALL_INLINE)


def _traffic(value: Value) -> int:
    """Integer tensors are small, so for them it is the number of Casts that counts."""
    return value.size if is_float(value) else 1


def _cast_net(before: Value, after: Value) -> Iterator[Net]:
    """A Cast in the model costs nothing more once both sides have one format."""
    ends: list[Unit | bool] = [value.unit.root for value in (before, after) if value.unit]
    unit = before.unit or after.unit
    if unit and before.format is after.format:
        yield ends, _traffic(after)
    elif unit and unit.target in (before.format, after.format) and len(ends) == 1:
        yield [*ends, True], _traffic(after)


def _measured_objection(unit: Unit, peak: float, headroom: float) -> str:
    target = unit.target
    if not unit.source.is_float:
        return f"values need {unit.source}" if peak > exact_range(target)[1] else ""
    if peak * (headroom if unit.node else 1) > target.max and target.max < unit.source.max:
        return f"measured values near or past the limit of {target}"
    if 0 < peak < target.smallest_normal * (headroom if unit.node else 1):
        return f"measured values too small for {target}"
    return ""
