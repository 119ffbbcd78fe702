"""From overrides, rules and measurements to a plan. Deciding changes nothing in the graph."""

from collections.abc import Iterable, Iterator, Mapping

from narrowcast.errors import RangeError
from narrowcast.ir.graph import Role, TypeVariable, Value
from narrowcast.planning import fusions, rules
from narrowcast.planning.analysis import Analysis, Pin, is_half
from narrowcast.planning.overrides import Pins, replayed, resolve
from narrowcast.planning.plan import Choices, Plan, is_heavy, pinned
from narrowcast.planning.representability import overflows
from narrowcast.planning.rules import devices
from narrowcast.planning.rules.integers import Integers
from narrowcast.planning.solver import Solver
from narrowcast.reasons import Reason, Why
from narrowcast.results import Rewrite

SMALL_INLINE = 16  # elements; a Cast node takes more room than halving these saves


class Planner:
    """Holds what is known about a graph, and completes any further choices to a plan."""

    def __init__(self, analysis: Analysis, rewrites: tuple[Rewrite, ...] = ()) -> None:
        self.rewrites = rewrites
        self.analysis, self.graph, self.policy = analysis, analysis.graph, analysis.policy
        self.integers = Integers(analysis)
        self._solver = Solver(self.graph, analysis.sizes)
        limits = _by_root((v, v.pin) for v in self.graph.variables if v.pin)
        limits = _by_root(devices.limits(analysis)) | limits
        replay = self.policy.overrides.plan
        scope = _by_root(self._scope_pins()) if replay is None else {}
        self._resolved = resolve(self.graph, self.policy.overrides, scope | limits)
        self.hard_pins = self._resolved.pins  # by the format or the user, not by the values
        self.forced = self._resolved.forced
        if replay is None:
            pins = _by_root(pin for rule in rules.RULES for pin in rule(analysis))
            self.pins, self._converted = self._resolved.over(pins), set(self.forced)
            self._replayed: Choices = {}
        else:
            self._replayed, was_forced = replayed(self.graph, replay, limits)
            self.pins = self._resolved.over(_pins_among(self._replayed))
            self._converted = {v.root for v in self.graph.variables} - self.pins.keys()
            self.forced |= was_forced - self.pins.keys()
            self._refuse_stale_plan()
        self._refuse_overflow()

    def plan(self, chosen: Choices | None = None) -> Plan:
        chosen = {v: c for v, c in (chosen or self._replayed).items() if v not in self.forced}
        pins = _pins_among(chosen) | self.pins
        if self.policy.overrides.plan is None:
            pins = self._resolved.over(fusions.followers(self.graph, pins, self.hard_pins)) | pins
        sides = {v.root: True for v in self.graph.variables if self._prefers_target(v)}
        sides |= dict.fromkeys(self._converted, True) | dict.fromkeys(pins, False)
        followers = [v for v in self.graph.stored if v.variable and v.variable.root not in sides]
        wide = self._solver.wide(sides)
        pins |= dict.fromkeys(wide, Reason(Why.FEWER_CASTS))
        for value in (*self._cast_results(sides), *followers):
            readers = (port.variable.root for port in value.uses if port.variable)
            reasons = [pins[reader] for reader in readers if reader in pins]
            if reasons and value.variable and (value.tensor or len(reasons) == len(value.uses)):
                pins.setdefault(value.variable.root, reasons[0])
        saturated, forced = frozenset(self.integers.ends), frozenset(self.forced)
        return Plan(
            self.graph, self.policy, chosen | pinned(pins), saturated, forced, self.rewrites
        )

    def damaged(self, plan: Plan) -> list[Value]:
        """The tensors whose values change beyond rounding, because the user asked."""
        return [
            value
            for value, stats in self.analysis.stats.items()
            if value.variable and plan.converts(value.variable) and value not in plan.saturated
            if value in self.analysis.unrepresentable
            or overflows(stats, value.variable.target, self.policy)
        ]

    def _cast_results(self, decided: Mapping[TypeVariable, bool]) -> Iterator[Value]:
        """A Cast whose readers all stay as they are may as well stay too."""
        made = (v for node in self.graph.nodes if node.role is Role.CAST for v in node.outputs)
        return (value for value in made if value.variable and value.variable.root not in decided)

    def _scope_pins(self) -> Iterator[Pin]:
        for variable in self.graph.variables:
            if variable.kind in ("input", "output"):
                io = self.policy.io
                if io == "keep" or (io == "state" and variable.value not in self.analysis.state):
                    yield variable, Reason(Why.INTERFACE)
            elif variable.kind == "node" and self.policy.weights_only:
                yield variable, Reason(Why.WEIGHTS_ONLY)

    def _prefers_target(self, variable: TypeVariable) -> bool:
        """Whether the variable converts unless pinned. The solver decides the others."""
        if variable.kind == "tensor":
            return not _follows_its_readers(variable)
        if variable.node is None:
            return True
        if variable.node.role is Role.CAST:  # it should give the format that its readers take
            return False
        if not variable.source.is_float:
            # The aim is to be rid of the type, not to save traffic.
            made = [value for value in variable.node.outputs if value.variable is variable]
            return not (made and all(value in self.integers.shapes for value in made))
        return is_heavy(variable) or _is_replacement(variable)

    def _refuse_stale_plan(self) -> None:
        """Retrained weights may no longer fit where the old ones did."""
        unfit = {value.variable: why for value, why in self.analysis.unrepresentable.items()}
        unfit |= {v: why for v, why in self.integers.pins() if v and v.kind == "tensor"}
        for variable, reason in unfit.items():
            if variable and variable.root in self._converted and variable.root not in self.forced:
                advice = "convert without the plan, or edit it"
                raise RangeError(f"--plan converts {variable.name!r}, but {reason}; {advice}")

    def _refuse_overflow(self) -> None:
        for value, stats in self.analysis.stats.items() if self.policy.overflow == "raise" else ():
            variable = value.variable
            if not variable or value in self.integers.ends or variable.root in self.pins:
                continue
            if overflows(stats, variable.target, self.policy):
                raise RangeError(
                    f"{value.name!r} has values up to {stats.peak:g}, past {variable.target}; "
                    "without --overflow it stays wide"
                )


def _by_root(pins: Iterable[Pin]) -> Pins:
    reasons: Pins = {}
    for variable, reason in pins:
        if variable:
            reasons.setdefault(variable.root, reason)
    return reasons


def _pins_among(choices: Choices) -> Pins:
    return {v: choice.reason for v, choice in choices.items() if choice.encoding == v.encodings[-1]}


def _is_replacement(variable: TypeVariable) -> bool:
    """Whether the point of this target is that the runtime lacks the source format."""
    no_smaller = variable.target.bits >= variable.source.bits
    return variable.source.is_float and (no_smaller or not is_half(variable))


def _follows_its_readers(variable: TypeVariable) -> bool:
    value = variable.value
    assert value and value.tensor
    if _is_replacement(variable):
        return False
    scalar = variable.source.is_float and value.tensor.count <= 1
    return scalar or (value.holder is not None and value.tensor.count <= SMALL_INLINE)
