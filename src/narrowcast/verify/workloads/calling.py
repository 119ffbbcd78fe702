"""Finding a first call that the model takes, and making it as large as is affordable."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from narrowcast.verify.workloads.costs import Costs
from narrowcast.verify.workloads.episodes import CannotRun, Endless, Step
from narrowcast.verify.workloads.feeds import CallSpec, Feeder
from narrowcast.verify.workloads.sizes import Sizes, ladder, stated, towards
from narrowcast.verify.workloads.specs import DATA

WORTH_A_RUN = 1.3  # times larger inputs
ADVICE = "`inspect` shows what the inputs were taken for; --input-kind and --input-shape correct it"


class Attempt(Struct, frozen=True):
    """A first call that ran."""

    call: CallSpec
    step: Step


class Caller:
    def __init__(self, feeder: Feeder, costs: Costs) -> None:
        self.feeder, self.interface, self.costs = feeder, feeder.interface, costs
        self.stated = stated(self.interface)
        self._largest: Attempt | None = None  # the best guide to what larger inputs cost
        self._refused: set[int] = set()  # of the forms that `towards` gives

    def attempt(self, call: CallSpec) -> Attempt:
        feeds = self.feeder.feeds(call)
        return Attempt(call, Step(feeds, self.feeder.model.run(feeds)))

    def at_all_sizes(self, call: CallSpec) -> Iterator[CallSpec]:
        own = [call.sizes] * (call.sizes != Sizes())
        return (replace(call, sizes=s) for s in (*own, *self.stated, *ladder(self.interface)))

    def first_accepted(self, calls: Iterable[CallSpec], *, made_up: bool) -> Attempt:
        """Made-up values that the model refuses, or answers with NaN, give way to small ones."""
        failures, tried, with_nan = [], [], None
        for call in calls:
            known = {name: x.ravel()[:8].tolist() for name, x in call.known.items()}
            if (form := (self.feeder.shapes(call), known, call.rate)) in tried:
                continue
            tried.append(form)
            for variant in (call, replace(call, small_positive=True))[: 1 + made_up]:
                try:
                    attempt = self.attempt(variant)
                except Endless:
                    raise
                except CannotRun as error:
                    failures.append(error)
                    continue
                if not (made_up and attempt.step.has_nan):
                    return attempt
                with_nan = with_nan or attempt
            if with_nan and with_nan.call.sizes != call.sizes:
                break
        if with_nan:
            return with_nan
        if failures[1:] and len(set(map(str, failures))) == 1:  # the inputs are not the cause
            raise failures[0]
        data = (f"{spec.name!r} of {tried[0][0][spec.name]}" for spec in self.interface.of(*DATA))
        cause = f"with {' and '.join(data) or 'these inputs'}, {failures[0]}"
        raise CannotRun(f"{cause} ({ADVICE})" if made_up else cause)

    def grown(
        self, first: Attempt, base: CallSpec, wanted: Sizes, allowance: float
    ) -> Attempt | None:
        """`base`, as near to the sizes wanted as the allowance and memory let it get.

        Each run shows how much larger the next may be. `first` is the call that was accepted.
        """
        found = first if base.number == first.call.number else None
        while True:
            guide = self._largest or first
            room = self.costs.headroom(guide.step, allowance) * self._volume(guide.call)
            least = WORTH_A_RUN * self._volume(found.call) if found else 0
            for form, call in self._within(base, wanted, max(room, self._volume(first.call))):
                if self._volume(call) < least:
                    return found
                if attempt := self._usable(call, first):
                    found = attempt
                    self._largest = max(guide, found, key=lambda a: self._volume(a.call))
                    break
                self._refused.add(form)
            else:
                return found or self._usable(base, first)

    def _within(
        self, base: CallSpec, wanted: Sizes, volume: float
    ) -> Iterator[tuple[int, CallSpec]]:
        """For each form that has not been refused, its largest call of at most that volume."""
        forms = [[wanted]] if self.interface.streams else towards(base.sizes, wanted)
        for form, descending in enumerate(forms):
            calls = (replace(base, sizes=sizes) for sizes in descending)
            fitting = (c for c in calls if base.outlier is not None or self._volume(c) <= volume)
            if form not in self._refused and (call := next(fitting, None)):
                yield form, call

    def _usable(self, call: CallSpec, first: Attempt) -> Attempt | None:
        """None if the model refuses it, or gives NaN although it need not."""
        with suppress(CannotRun):
            for variant in (call, replace(call, small_positive=True)):
                attempt = self.attempt(variant)
                if first.step.has_nan or not attempt.step.has_nan:
                    return attempt
        return None

    def _volume(self, call: CallSpec) -> int:
        shapes = self.feeder.shapes(call)
        return max(sum(math.prod(shapes[spec.name]) for spec in self.interface.of(*DATA)), 1)
