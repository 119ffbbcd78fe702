"""Running the original model on its workload."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property
from itertools import chain, cycle, islice
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from narrowcast.errors import InputError
from narrowcast.options import Checks, Sample
from narrowcast.storage.progress import Progress, silent
from narrowcast.verify.workloads import extents, media, siblings
from narrowcast.verify.workloads.costs import BUDGET, Costs, output_bytes
from narrowcast.verify.workloads.episodes import CannotRun, Episode, Original, Step
from narrowcast.verify.workloads.feeds import Feeder, Recipe
from narrowcast.verify.workloads.interface import DATA, SOUND, InputKind, Interface
from narrowcast.verify.workloads.samples import Given, Unsuited, find, passed_over
from narrowcast.verify.workloads.sizes import SAMPLE_RATE, Sizes, growing_axes
from narrowcast.verify.workloads.sound import RATES
from narrowcast.verify.workloads.stepping import likeliest, steps_after, takes_any_length
from narrowcast.verify.workloads.trying import Attempt, Caller
from narrowcast.verify.workloads.variations import Variation, variations

type OnSample = Callable[[Sample, str, InputError | None], None]

STAGE = "Running the original"
STREAM_STEPS, CACHE_STEPS = 1024, 8  # a recurrence may drift, and a key/value cache does not
LEAST_STEPS = 3  # of the first episode with state, whatever they cost
SIBLING_EPISODES = 2
GIBBERISH = 2  # times the tolerance, for text that is strewn with outlier tokens
RECORDED_BYTES = 4 << 30  # of the outputs for given samples


def record(
    model: Original, checks: Checks, progress: Progress, *, beyond: bool = True
) -> tuple[list[Episode], list[str]]:
    """The episodes of the given samples, then synthetic ones: beside those only if `beyond`.

    The notes name whatever was given and not run.
    """
    given, unknown = find(checks.inputs, [one.name for one in model.inputs], model.read_test_data)
    recorder = Recorder(model, progress)
    episodes = [Episode("given", steps) for steps in recorder.given(given, checks.on_sample)]
    notes = passed_over(unknown, "not a kind of file that narrowcast reads") + recorder.feeder.notes
    if episodes and not beyond:
        return episodes, notes
    try:
        return episodes + list(recorder.synthetic()), notes
    except CannotRun:
        if not episodes:
            raise
        return episodes, notes


class Recorder:
    def __init__(self, model: Original, progress: Progress, depth: int = 0) -> None:
        """A sibling has a `depth`, and makes only the first call of each episode."""
        self.model, self.progress, self.depth = model, progress, depth
        self.interface, self.costs = Interface(model), Costs(model.graph)
        self.feeder = Feeder(self.interface)
        self.caller = Caller(self.feeder, self.costs)
        self.source = siblings.source_of(self.interface) if depth < 2 else None
        self._hints: list[Recipe] = []

    def given(
        self, samples: Sequence[Given], on_sample: OnSample | None = None
    ) -> list[list[Step]]:
        planned, size = self._planned(samples, on_sample), 0
        episodes: list[list[Step]] = []
        attempts = []
        for number, (sample, (recipe, *later)) in enumerate(planned):
            self.progress(STAGE, number, len(planned))
            try:
                first = self.caller.first_accepted(self.caller.at_all_sizes(recipe), tames=False)
            except CannotRun as error:
                shapes = {name: array.shape for name, array in recipe.known.items()}
                raise type(error)(f"on {sample.origin}, of shape {shapes}, {error}") from error
            attempts.append(first)
            steps: Iterator[Step] = iter(())
            if later and not self.depth:
                steps = islice(
                    steps_after(self.feeder, first.recipe, first.step, later), len(later)
                )
            elif not self.interface.streams:
                steps = self._affordable(first, BUDGET / len(planned), LEAST_STEPS)
            episodes.append([])
            for step in chain([first.step], steps):
                episodes[-1].append(step)
                if (size := size + output_bytes(step.result)) > RECORDED_BYTES:
                    limit = f"the model's outputs pass the limit of {RECORDED_BYTES >> 30} GiB"
                    raise InputError(f"--inputs: {limit}; give fewer or shorter samples")
        self._hints = [self._hint(first.step) for first in attempts[:1]]
        chunks = [
            first for first, (_, calls) in zip(attempts, planned, strict=True) if len(calls) == 1
        ]
        return [*episodes, self._played(chunks)] if self.interface.streams and chunks else episodes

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
                yield Episode("synthetic", steps, 1 if variation.outlier is None else GIBBERISH)

    def _affordable(
        self, first: Attempt, allowance: float, least: int, given: Sequence[Recipe] = ()
    ) -> Iterator[Step]:
        """As many further calls as the allowance pays for."""
        if self.depth or not (self.interface.state and self.interface.driver):
            return
        steps = steps_after(self.feeder, first.recipe, first.step, given)
        most = CACHE_STEPS if any(growing_axes(self.interface)) else STREAM_STEPS
        allowance, cost = allowance - self.costs.of(first.step), self.costs.overhead
        with suppress(CannotRun):  # the end of a cache, or of a table of positions
            for count in range(1, len(given) + 1 if given else most):
                if count >= least and allowance < cost:
                    return
                if (step := next(steps, None)) is None or step.has_nan:
                    return
                yield step
                allowance -= (cost := self.costs.of(step))

    def _played(self, chunks: Sequence[Attempt]) -> list[Step]:
        """Single calls of a stream show no drift, so their data also follow one another."""
        names = [one.name for one in self.interface.of(*DATA)]
        data = [Recipe(known={name: c.step.feeds[name] for name in names}) for c in chunks]
        least = max(len(data), LEAST_STEPS)
        # A few frames of sound in a loop are a drone, and the synthetic speech runs for long.
        most = least if self.interface.of(*SOUND) else max(least, STREAM_STEPS // 4)
        later = list(islice(cycle(data), 1, most))
        return [chunks[0].step, *self._affordable(chunks[0], BUDGET / 4, least, later)]

    def _planned(
        self, samples: Sequence[Given], on_sample: OnSample | None
    ) -> list[tuple[Given, media.Calls]]:
        """For each episode, its sample and the calls that this determines."""
        planned: list[tuple[Given, media.Calls]] = []
        refusals: dict[int, Unsuited] = {}
        taken, with_arrays, unused = set(), set(), []
        # Arrays are prepared samples, so what lies beside them is their sources or notes.
        for one in sorted(samples, key=lambda one: isinstance(one.content, Path)):
            is_array = not isinstance(one.content, Path)
            if not is_array and id(one.sample) in with_arrays:
                unused.append(one.origin)
                continue
            try:
                planned += [(one, calls) for calls in self._calls(one)]
                taken.add(id(one.sample))
                with_arrays.update([id(one.sample)] * is_array)
                if on_sample:
                    on_sample(one.sample, str(one.origin), None)
            except Unsuited as error:
                if on_sample:
                    on_sample(one.sample, str(one.origin), error)
                    continue
                if is_array:
                    raise
                refusals.setdefault(id(one.sample), error)
                unused.append(one.origin)
        # A folder of pictures or sound may hold labels too.
        if refused := [error for sample, error in refusals.items() if sample not in taken]:
            raise refused[0]
        self.feeder.notes += passed_over(unused, "the model runs on the other files")
        return planned

    def _calls(self, sample: Given) -> list[media.Calls]:
        """A sample that is not for this model may be for the one that runs before it."""
        try:
            return media.prepared(self.feeder, sample, lambda: self._accepted.recipe.sizes)
        except Unsuited:
            with suppress(Unsuited):
                if contexts := self._contexts(sample):
                    return [[self._opening(recipe)] for recipe in contexts]
            raise

    def _contexts(self, sample: Given | None) -> list[Recipe]:
        """What the model that runs before this one makes of a sample, or of synthetic inputs."""
        if not (source := self.source):
            return []

        def first_calls() -> list[Step]:
            with closing(self.model.sibling(source)) as model:
                other = Recorder(model, silent, self.depth + 1)
                made = (e.steps for e in islice(other.synthetic(), SIBLING_EPISODES))
                return [steps[0] for steps in (other.given([sample]) if sample else made)]

        steps = siblings.remembered(source, sample.origin if sample else source, first_calls)
        return [siblings.following(self.feeder, step) for step in steps]

    @cached_property
    def _synthetic_contexts(self) -> list[Recipe]:
        with suppress(CannotRun, InputError, OSError):  # a damaged sibling is no reason to stop
            contexts = self._contexts(None)
            return (
                [*map(self._opening, contexts)] if self.interface.state or self.depth else contexts
            )
        return []

    def _opening(self, recipe: Recipe) -> Recipe:
        """A decoder starts from its special tokens, and finds the rest of the text itself."""
        driver = self.interface.driver
        if not (driver and self.interface.reads_text) or driver.name in recipe.known:
            return recipe
        start = self.feeder.texts[driver.name].frame[0]
        if self.interface.state or self.depth or not takes_any_length(driver):
            return replace(recipe, sizes=replace(recipe.sizes, length=len(start)))
        # Without a cache, each token takes a run on all of them. Only the last run is kept.
        ids = np.tile(start, (recipe.sizes.batch, 1))
        for _ in range(CACHE_STEPS):
            known = recipe.known | {driver.name: self.feeder.from_ids(driver, ids)}
            recipe = replace(recipe, known=known)
            if (token := likeliest(self.feeder, self.caller.call(recipe).step)) is None:
                break
            ids = np.hstack([ids, token])
        return recipe

    def _hint(self, step: Step) -> Recipe:
        """Synthetic values in the shapes of a sample, beside its whole-number settings."""
        interface = self.interface
        settings = interface.of(
            InputKind.RATE, InputKind.INTEGERS, InputKind.SETTING, InputKind.LENGTH
        )
        known = {one.name: step.feeds[one.name] for one in settings if one.dtype.kind in "iu"}
        rates = (int(step.feeds[one.name].max(initial=0)) for one in interface.of(InputKind.RATE))
        rate = next((rate for rate in rates if rate in RATES), SAMPLE_RATE)
        shapes = {name: array.shape for name, array in step.feeds.items()}
        return Recipe(sizes=Sizes(rate=rate), known=known, shapes=shapes)

    @cached_property
    def _accepted(self) -> Attempt:
        """The first small call that the model takes."""

        def recipes() -> Iterator[Recipe]:
            for context in (*self._synthetic_contexts[:1], Recipe()):
                options = self.caller.at_all_sizes(context)
                # The user's shapes come early, but not first: samples must not take evidence away.
                yield next(options)
                yield from () if context.known else self._hints
                yield from options
            yield from (Recipe(known=known) for known in extents.guesses(self.model))

        return self.caller.first_accepted(recipes(), tames=True)

    def _varied(self, number: int, variation: Variation) -> Attempt | None:
        start, contexts = self._accepted.recipe, self._synthetic_contexts
        base = replace(start, number=number, outlier=variation.outlier)
        if contexts and (start.known or start.pools) and not start.shapes:
            other = contexts[number % len(contexts)]
            base = replace(base, known=other.known, pools=other.pools, seen=other.seen)
            base = replace(base, sizes=replace(start.sizes, batch=other.sizes.batch))
        wanted = replace(base.sizes, **variation.sizes)
        if base.sizes in self.caller.stated:
            wanted = replace(base.sizes, batch=wanted.batch)
        if base.known:
            wanted = replace(wanted, batch=base.sizes.batch)
        wanted = replace(wanted, samples=wanted.samples * wanted.rate // base.sizes.rate)
        further = self.costs.overhead * bool(self.interface.state)  # for a second step
        allowance = (variation.share * BUDGET or math.inf) - further
        return self.caller.grown(self._accepted, base, wanted, allowance)
