"""What deciding came to, and what the user is told of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from narrowcast.errors import NoGainError, ResultError
from narrowcast.ir.graph import Graph, Role, Value
from narrowcast.options import Options
from narrowcast.planning.analysis import Analysis, Measurer, Range
from narrowcast.planning.gain import why_no_gain
from narrowcast.planning.plan import Plan, as_it_is
from narrowcast.planning.planner import Planner
from narrowcast.planning.traffic import traffic, variable_traffic
from narrowcast.planning.weights import listed
from narrowcast.results import Report, Rewrite, Verification


class Subject(NamedTuple):
    """A graph to plan for: the original, or one with rewrites made."""

    graph: Graph
    ranges: Mapping[str, Range]  # by `Value.key`; empty if the model was not run
    rewrites: tuple[Rewrite, ...] = ()
    notes: Sequence[str] = ()
    # Into how many parts the allocator may split each contraction, and the graph with some split
    parts: Callable[[], Mapping[str, int]] = dict
    split: Callable[[Mapping[str, int]], Subject] | None = None

    def by_value(self) -> dict[Value, Range]:
        values = self.graph.values() if self.ranges else ()
        return {value: self.ranges[value.key] for value in values if value.key in self.ranges}

    def planner(self, options: Options, measurer: Measurer) -> Planner:
        stats = measurer(self.graph, options.progress)
        analysis = Analysis(self.graph, options.policy, self.by_value(), stats)
        return Planner(analysis, self.rewrites)


type Rewriter = Callable[[Mapping[str, Range]], Subject]


class Outcome(Struct, frozen=True):
    original: Subject
    planner: Planner
    plan: Plan
    verification: Verification
    notes: list[str] = []
    refusal: ResultError | None = None
    writable: bool = True

    def refused(self, refusal: ResultError, *, writable: bool = False) -> Outcome:
        failed = replace(self.verification, status="failed", reason=str(refusal))
        return replace(self, verification=failed, refusal=refusal, writable=writable)

    def if_it_gains(self) -> Outcome:
        """Refused if the result would be as large as the original."""
        verification = self.verification
        if not (found := why_no_gain(self.plan, verified=verification.status == "passed")):
            return self
        cause, advice = found
        if offer := verification.trade_off:
            advice = f"--tolerance {offer.tolerance:g} would give {offer.size:.0%} of the size"
        nothing = "almost nothing could be converted, so nothing was written"
        return self.refused(NoGainError(f"{nothing}; {cause}; {advice}"))

    def concluded(self, report: Report) -> Report:
        """Complete the report, and raise if the user does not get what they asked for."""
        plan, sizes = self.plan, self.planner.analysis.sizes
        report.decisions = plan.decisions(variable_traffic(plan.graph, sizes))
        report.verification, report.rewrites = self.verification, list(plan.rewrites)
        before = {v: seen.size for v, seen in self.original.by_value().items() if seen.size}
        report.traffic_before = traffic(as_it_is(self.original.graph), before)
        report.traffic_after = traffic(plan, sizes)
        report.notes += [*self.notes, *self._remarks()]
        if self.refusal:
            raise type(self.refusal)(f"{report.source or 'the model'}: {self.refusal}", report)
        return report

    def _remarks(self) -> Iterator[str]:
        if damaged := [value.name for value in self.planner.damaged(self.plan)]:
            yield f"In {listed(damaged)}, values that do not fit were converted, as asked."
        graph = self.original.graph
        if not any(v.tensor or (v.node and v.node.role is not Role.CAST) for v in graph.variables):
            sources = " or ".join(format.name for format in graph.targets)
            yield f"Nothing was left to convert: the model neither stores nor computes {sources}."
