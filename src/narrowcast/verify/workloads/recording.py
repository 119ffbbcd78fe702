"""Running the original model on its workload."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property
from itertools import chain, cycle, islice

import numpy as np
from msgspec.structs import replace

from narrowcast.errors import InputError
from narrowcast.options import Checks
from narrowcast.storage.progress import Progress, silent
from narrowcast.verify.workloads import extents, media, siblings, sound
from narrowcast.verify.workloads.calling import Attempt, Caller
from narrowcast.verify.workloads.costs import BUDGET, Costs, Memory
from narrowcast.verify.workloads.episodes import CannotRun, Episode, Original, Step
from narrowcast.verify.workloads.feeds import CallSpec, Feeder
from narrowcast.verify.workloads.interface import Interface
from narrowcast.verify.workloads.samples import Given, Unsuited, find, suited
from narrowcast.verify.workloads.sizes import growing_axis
from narrowcast.verify.workloads.specs import DATA, LENGTHS, SOUND, InputKind
from narrowcast.verify.workloads.stepping import likeliest, steps_after, takes_any_length
from narrowcast.verify.workloads.variations import Variation, variations

STAGE = "Running the original"
STREAM_STEPS, CACHE_STEPS = 1024, 8  # a recurrence may drift, and a key/value cache does not
LEAST_STEPS = 3  # of the first episode with state, whatever they cost
SIBLING_EPISODES = 2
OUTLIER_ALLOWANCE = (
    2  # times the tolerance: a text made of outlier tokens is not one that users send
)


class Recorder:
    def __init__(self, model: Original, checks: Checks, progress: Progress, depth: int = 0) -> None:
        """A sibling has a `depth`, and makes only the first call of each episode."""
        self.model, self.checks, self.progress, self.depth = model, checks, progress, depth
        self.interface, self.costs = Interface(model, checks), Costs(model.graph)
        self.feeder = Feeder(model, self.interface)
        self.caller = Caller(self.feeder, self.costs)
        self.notes: list[str] = []  # on what was given and not run
        self._like_given: list[CallSpec] = []

    def episodes(self, *, beyond: bool = True) -> list[Episode]:
        names = [spec.name for spec in self.interface.specs]
        samples = find(self.checks.inputs, names, self.model.read_test_data, self.notes)
        episodes = list(self.given(samples))
        try:
            return episodes + list(self.synthetic() if beyond or not episodes else ())
        except CannotRun as error:
            if not episodes:
                raise
            self.notes.append(f"Only your samples were run, and no made-up ones: {error}.")
            return episodes

    def given(self, samples: Sequence[Given]) -> Iterator[Episode]:
        memory, chunks = Memory(), []
        taken = suited(samples, self._calls, self.checks, self.notes)
        for number, (sample, planned) in enumerate(taken):
            self.progress(STAGE, number, len(samples))
            for call, *later in planned:
                try:
                    first = self.caller.first_accepted(
                        self.caller.at_all_sizes(call), made_up=False
                    )
                    steps = self._further(first, later, BUDGET / len(samples) / len(planned))
                    yield Episode("given", list(map(memory.held, chain([first.step], steps))))
                except CannotRun as error:
                    raise type(error)(f"on {sample.origin}, {error}") from error
                self._like_given = self._like_given or [self._like(first.step)]
                chunks += [first] * (self.interface.streams and not later)
        if chunks:
            yield Episode("given", self._in_a_row(chunks))

    def synthetic(self) -> Iterator[Episode]:
        first, wanted, spent = self._accepted, variations(self.feeder), 0.0
        for number, variation in enumerate(wanted):
            self.progress(STAGE, number, len(wanted))
            if number and not variation.needed and spent + self.costs.of(first.step) > BUDGET:
                continue
            if attempt := self._varied(number, variation):
                least = LEAST_STEPS if number == 0 else 2 if variation.share else 1
                steps = [attempt.step, *self._affordable(attempt, variation.share * BUDGET, least)]
                spent += sum(map(self.costs.of, steps))
                allowance = 1 if variation.outlier is None else OUTLIER_ALLOWANCE
                yield Episode("synthetic", steps, allowance)

    def _further(self, first: Attempt, later: media.Calls, allowance: float) -> Iterator[Step]:
        """The rest of a sample. A prompt is answered, and a stream ends with its data."""
        if later and not self.depth:
            yield from islice(steps_after(self.feeder, first.call, first.step, later), len(later))
        elif not self.interface.streams:
            yield from self._affordable(first, allowance, LEAST_STEPS)

    def _affordable(
        self, first: Attempt, allowance: float, least: int, given: Sequence[CallSpec] = ()
    ) -> Iterator[Step]:
        """As many further calls as the allowance pays for."""
        if self.depth or not (self.interface.state and self.interface.driver):
            return
        steps = steps_after(self.feeder, first.call, first.step, given)
        most = CACHE_STEPS if growing_axis(self.interface) else STREAM_STEPS
        allowance, cost = allowance - self.costs.of(first.step), self.costs.overhead
        with suppress(CannotRun):  # the end of a cache, or of a table of positions
            for count in range(1, len(given) + 1 if given else most):
                if count >= least and allowance < cost:
                    return
                if (step := next(steps, None)) is None or step.has_nan:
                    return
                yield step
                allowance -= (cost := self.costs.of(step))

    def _in_a_row(self, chunks: Sequence[Attempt]) -> list[Step]:
        """Single calls of a stream show no drift, so their data also follow one another."""
        names = [spec.name for spec in self.interface.of(*DATA)]
        data = [CallSpec(known={name: c.step.feeds[name] for name in names}) for c in chunks]
        least = max(len(data), LEAST_STEPS)
        # A few frames of sound in a loop are a drone, and the synthetic speech runs for long.
        most = least if self.interface.of(*SOUND) else max(least, STREAM_STEPS // 4)
        later = list(islice(cycle(data), 1, most))
        return [chunks[0].step, *self._affordable(chunks[0], BUDGET / 4, least, later)]

    def _calls(self, sample: Given) -> list[media.Calls]:
        """A sample that is not for this model may be for the one that runs before it."""
        try:
            return media.prepared(self.feeder, sample, lambda: self._accepted.call, self.notes)
        except Unsuited:
            with suppress(Unsuited):
                if contexts := self._contexts(sample):
                    return [[self._opening(call)] for call in contexts]
            raise

    def _contexts(self, sample: Given | None) -> list[CallSpec]:
        """What the model that runs before this one makes of a sample, or of synthetic inputs."""
        if self.depth > 1 or not (earlier := self.interface.earlier_model()):
            return []

        def first_calls() -> list[Step]:
            with closing(self.model.sibling(earlier)) as model:
                other = Recorder(model, Checks(), silent, self.depth + 1)
                if sample is None:
                    return [e.steps[0] for e in islice(other.synthetic(), SIBLING_EPISODES)]
                calls = (other.caller.at_all_sizes(call) for call, *_ in other._calls(sample))
                return [other.caller.first_accepted(c, made_up=False).step for c in calls]

        origin = sample.origin if sample else earlier
        steps = siblings.remembered(earlier, origin, first_calls)
        return [siblings.following(self.feeder, step) for step in steps]

    @cached_property
    def _synthetic_contexts(self) -> list[CallSpec]:
        with suppress(CannotRun, InputError, OSError):  # a damaged sibling is no reason to stop
            calls = self._contexts(None)
            return [*map(self._opening, calls)] if self.interface.state or self.depth else calls
        return []

    def _opening(self, call: CallSpec) -> CallSpec:
        """A decoder starts from its special tokens, and finds the rest of the text itself."""
        driver = self.interface.driver
        if not (driver and self.interface.reads_text) or driver.name in call.known:
            return call
        start = self.feeder.texts[driver.name].frame[0]
        if self.interface.state or self.depth or not takes_any_length(driver):
            return call.sized(length=len(start))
        # Without a cache, each token takes a run on all of them. Only the last run is kept.
        ids = np.tile(
            start, (self.feeder.shapes(call)[driver.name][0] if driver.axes[1:] else 1, 1)
        )
        for _ in range(CACHE_STEPS):
            call = replace(
                call, known=call.known | {driver.name: self.feeder.from_ids(driver, ids)}
            )
            if (token := likeliest(self.feeder, self.caller.attempt(call).step)) is None:
                break
            ids = np.hstack([ids, token])
        return call

    def _like(self, step: Step) -> CallSpec:
        """Synthetic values in the shapes of a sample, beside its whole-number settings."""
        interface, feeds = self.interface, step.feeds
        settings = interface.of(InputKind.RATE, InputKind.INTEGERS, InputKind.SETTING, *LENGTHS)
        known = {spec.name: feeds[spec.name] for spec in settings if spec.dtype.kind in "iu"}
        rates = (int(feeds[spec.name].max(initial=0)) for spec in interface.of(InputKind.RATE))
        rate = next((rate for rate in rates if rate in sound.RATES), sound.SPEECH_RATE)
        # Sound is made for the axes of its spec, which are a guess if the model declares none.
        sized = (spec for spec in interface.specs if spec.dims or spec.kind not in SOUND)
        return CallSpec(rate=rate, known=known, shapes={s.name: feeds[s.name].shape for s in sized})

    @cached_property
    def _accepted(self) -> Attempt:
        """The first small call that the model takes."""

        def calls() -> Iterator[CallSpec]:
            for context in (*self._synthetic_contexts[:1], CallSpec()):
                options = self.caller.at_all_sizes(context)
                # The user's shapes come early, but not first: samples must not take evidence away.
                yield next(options)
                yield from () if context.known else self._like_given
                yield from options
            yield from (CallSpec(known=known) for known in extents.guesses(self.model))

        return self.caller.first_accepted(calls(), made_up=True)

    def _varied(self, number: int, variation: Variation) -> Attempt | None:
        start, contexts = self._accepted.call, self._synthetic_contexts
        base = replace(start, number=number, outlier=variation.outlier)
        if contexts and (start.known or start.pools) and not start.shapes:
            other = contexts[number % len(contexts)]
            base = replace(base, known=other.known, pools=other.pools, seen=other.seen)
        if rate := variation.rate:
            base = replace(base, rate=rate).sized(samples=base.sizes.samples * rate // base.rate)
        wanted = replace(base.sizes, **variation.sizes)
        if base.sizes in self.caller.stated:
            wanted = replace(base.sizes, batch=wanted.batch)
        further = self.costs.overhead * bool(self.interface.state)  # for a second step
        allowance = (variation.share * BUDGET or math.inf) - further
        return self.caller.grown(self._accepted, base, wanted, allowance)
