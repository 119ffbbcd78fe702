"""Running the original model: on the user's samples, and on the synthetic calls that it accepts."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property
from itertools import chain, cycle, islice
from pathlib import Path

from msgspec.structs import replace

from narrowcast.errors import InputError
from narrowcast.options import Checks
from narrowcast.storage.progress import Progress, silent
from narrowcast.verify.workloads import candidates, media
from narrowcast.verify.workloads.costs import BUDGET, Costs, Memory, output_bytes
from narrowcast.verify.workloads.episodes import CannotRun, Endless, Episode, Original, Step
from narrowcast.verify.workloads.feeds import Attempt, CallSpec, Feeder
from narrowcast.verify.workloads.interface import Interface
from narrowcast.verify.workloads.samples import Given, Unsuited, find, suited
from narrowcast.verify.workloads.specs import DATA, LENGTHS, SOUND, InputKind
from narrowcast.verify.workloads.stepping import following, steps_from

STAGE = "Running the original"
ADVICE = "`inspect` shows what the inputs were taken for; --input-kind and --input-shape correct it"
WORTH_A_RUN = 1.3  # times larger inputs
STREAM_STEPS, CACHE_STEPS = 1024, 8  # a recurrence may drift, and a key/value cache does not
LEAST_STEPS = 3  # of the first episode with state, whatever they cost
OUTLIER_ALLOWANCE = 2  # times the tolerance: users do not send texts made of outlier tokens
SIBLING_EPISODES, REMEMBERED_BYTES = 2, 1 << 27

_remembered: dict[object, list[Step]] = {}  # so that an encoder runs once for all its decoders


class Recorder:
    def __init__(self, model: Original, checks: Checks, progress: Progress, depth: int = 0) -> None:
        """A sibling has a `depth`, and makes only the first call of each episode."""
        self.model, self.checks, self.progress, self.depth = model, checks, progress, depth
        self.interface, self.costs = Interface(model, checks), Costs(model.graph)
        self.feeder = Feeder(model, self.interface)
        self.notes: list[str] = []  # on what was given and not run
        self._like_given: list[CallSpec] = []
        self._largest: Attempt | None = None  # the best guide to what larger inputs cost

    def episodes(self, *, beyond: bool = True) -> list[Episode]:
        episodes = list(self.given())
        try:
            return episodes + list(self.synthetic() if beyond or not episodes else ())
        except CannotRun as error:
            if not episodes:
                raise
            self.notes.append(f"Only your samples were run, and no made-up ones: {error}.")
            return episodes

    def given(self) -> Iterator[Episode]:
        names, memory, chunks = [spec.name for spec in self.interface.specs], Memory(), []
        samples = find(self.checks.inputs, names, self.model.read_test_data, self.notes)
        steps: Iterator[Step]
        taken = suited(samples, self._calls, self.checks, self.notes)
        for number, (sample, planned) in enumerate(taken):
            self.progress(STAGE, number, len(samples))
            for call, *later in planned:
                try:
                    first = self._as_given(call)
                    if later or self.interface.streams:  # a stream ends with its data
                        steps = islice(steps_from(self.feeder, first, later), len(later) + 1)
                    else:  # a prompt is answered
                        steps = self._steps(first, 1 / len(samples) / len(planned), LEAST_STEPS)
                    yield Episode("given", list(map(memory.held, steps)))
                except CannotRun as error:
                    raise type(error)(f"on {sample.origin}, {error}") from error
                self._like_given = self._like_given or [self._like(first.step)]
                chunks += [first] * (self.interface.streams and not later)
        if chunks:
            yield Episode("given", list(self._in_a_row(chunks)))

    def synthetic(self) -> Iterator[Episode]:
        first, wanted, spent = self._accepted, candidates.variations(self.feeder), 0.0
        for number, variation in enumerate(wanted):
            self.progress(STAGE, number, len(wanted))
            needed = number == 0 or variation.outlier == 0 or variation.rate
            affordable = spent + self.costs.of(first.step) <= BUDGET
            if (needed or affordable) and (attempt := self._grown(number, variation)):
                least = LEAST_STEPS if number == 0 else 2 if variation.share else 1
                steps = list(self._steps(attempt, variation.share, least))
                spent += sum(map(self.costs.of, steps))
                yield Episode("synthetic", steps, 1 if variation.share else OUTLIER_ALLOWANCE)

    def _first_accepted(self, calls: Iterable[CallSpec], *, made_up: bool = True) -> Attempt:
        """Made-up values that the model refuses, or answers with NaN, give way to small ones."""
        failures: dict[str, CallSpec] = {}
        with_nan: list[Attempt] = []
        for call in calls:
            for variant in (call, replace(call, small_positive=True))[: 1 + made_up]:
                try:
                    feeds = self.feeder.feeds(variant)
                    attempt = Attempt(variant, Step(feeds, self.model.run(feeds)))
                    if not (made_up and attempt.step.has_nan):
                        return attempt
                    with_nan.append(attempt)
                except Endless:
                    raise
                except CannotRun as error:
                    failures.setdefault(str(error), call)
            if len(with_nan) > 2:  # at two sizes, so the model gives NaN whatever it gets
                break
        if with_nan:
            return with_nan[0]
        (cause, call), *others = failures.items()
        if made_up and not others:  # the inputs are not the cause
            raise CannotRun(cause)
        shapes = self.feeder.shapes(call)
        data = " and ".join(f"{s.name!r} of {shapes[s.name]}" for s in self.interface.of(*DATA))
        raise CannotRun(f"with {data or 'these inputs'}, {cause}" + f" ({ADVICE})" * made_up)

    def _as_given(self, call: CallSpec) -> Attempt:
        return self._first_accepted(candidates.at_all_sizes(self.feeder, call), made_up=False)

    @cached_property
    def _accepted(self) -> Attempt:
        """The first small synthetic call that the model takes."""

        def calls() -> Iterator[CallSpec]:
            for context in (*self._synthetic_contexts[:1], CallSpec()):
                options = candidates.at_all_sizes(self.feeder, context)
                # The user's shapes come early, but not first: samples must not take evidence away.
                yield next(options)
                yield from () if context.known else self._like_given
                yield from options
            yield from candidates.with_extents(self.feeder)

        return self._first_accepted(calls())

    def _like(self, step: Step) -> CallSpec:
        """Synthetic values in the shapes of a sample, beside its whole-number settings."""
        interface, feeds = self.interface, step.feeds
        settings = interface.of(InputKind.RATE, InputKind.INTEGERS, InputKind.SETTING, *LENGTHS)
        known = {spec.name: feeds[spec.name] for spec in settings if spec.dtype.kind in "iu"}
        # Sound is made for the axes of its spec, which are a guess if the model declares none.
        sized = (spec for spec in interface.specs if spec.dims or spec.kind not in SOUND)
        return CallSpec(known=known, shapes={s.name: feeds[s.name].shape for s in sized})

    def _grown(self, number: int, variation: candidates.Variation) -> Attempt | None:
        """The accepted call, varied, and as large as its share and memory let it get.

        Each run shows how much larger the next may be.
        """
        first, contexts, volume = self._accepted, self._synthetic_contexts, self.feeder.volume
        base = replace(first.call, number=number, outlier=variation.outlier)
        if contexts and (base.known or base.pools) and not base.shapes:
            other = contexts[number % len(contexts)]
            base = replace(base, known=other.known, pools=other.pools)
        if rate := variation.rate:
            base = replace(base, rate=rate).sized(samples=base.sizes.samples * rate // base.rate)
        wanted = replace(base.sizes, **variation.sizes)
        if base.sizes in candidates.stated(self.interface):
            wanted = replace(base.sizes, batch=wanted.batch)
        forms = candidates.towards(base, wanted)
        # A model with state leaves enough for a second step.
        allowance = variation.share * BUDGET - self.costs.overhead * bool(self.interface.state)
        found = None if number else first
        while True:
            guide = self._largest or first
            room = self.costs.headroom(guide.step, allowance) * volume(guide.call)
            room = max(room, volume(first.call)) if variation.share else math.inf
            least = WORTH_A_RUN * volume(found.call) if found else 0
            largest = (next((c for c in form if volume(c) <= room), base) for form in forms)
            calls = {}
            for call in (*largest, base):  # a form is tried only if those before it are refused
                if volume(call) < least:
                    break
                calls[call.sizes] = call
            try:
                attempt = self._first_accepted(calls.values()) if calls else None
            except CannotRun:
                return found
            if not attempt or (attempt.step.has_nan and not first.step.has_nan):
                return found
            found = attempt
            self._largest = max(guide, found, key=lambda attempt: volume(attempt.call))

    def _steps(
        self, first: Attempt, share: float, least: int, given: Sequence[CallSpec] = ()
    ) -> Iterator[Step]:
        """As many calls as a share of the budget pays for, and at least `least`."""
        most = len(given) + 1 if given else CACHE_STEPS if self.interface.cache else STREAM_STEPS
        steps, left = islice(steps_from(self.feeder, first, given), most), share * BUDGET
        with suppress(CannotRun):  # the end of a cache, or of a table of positions
            for count, step in enumerate(steps, 1):
                if count > 1 and step.has_nan:
                    return
                yield step
                left -= (cost := self.costs.of(step))
                cost = cost if count > 1 else self.costs.overhead  # a prompt is no guide
                if self.depth or (count >= least and left < cost):
                    return

    def _in_a_row(self, chunks: Sequence[Attempt]) -> Iterator[Step]:
        """Single calls of a stream show no drift, so their data also follow one another."""
        names = [spec.name for spec in self.interface.of(*DATA)]
        data = [CallSpec(known={name: c.step.feeds[name] for name in names}) for c in chunks]
        least = max(len(data), LEAST_STEPS)
        # A few frames of sound in a loop are a drone, and the synthetic speech runs for long.
        most = least if self.interface.of(*SOUND) else max(least, STREAM_STEPS // 4)
        return self._steps(chunks[0], 1 / 4, least, list(islice(cycle(data), 1, most)))

    def _calls(self, sample: Given) -> list[media.Calls]:
        """A sample that is not for this model may be for the one that runs before it."""
        try:
            return media.prepared(self.feeder, sample, lambda: self._accepted.call, self.notes)
        except Unsuited:
            with suppress(Unsuited):
                if contexts := self._contexts(sample):
                    return [[call] for call in contexts]
            raise

    @cached_property
    def _synthetic_contexts(self) -> list[CallSpec]:
        with suppress(CannotRun, InputError, OSError):  # a damaged sibling is no reason to stop
            return self._contexts(None)
        return []

    def _contexts(self, sample: Given | None) -> list[CallSpec]:
        """What the model that runs before this one makes of a sample, or of synthetic inputs."""
        if self.depth > 1 or not (earlier := self.interface.earlier_model()):
            return []
        key = _stamp(earlier, sample.origin if sample else earlier)
        if not (steps := _remembered.get(key)):
            with closing(self.model.sibling(earlier)) as model:
                other = Recorder(model, Checks(), silent, self.depth + 1)
                if sample:
                    steps = [other._as_given(call).step for call, *_ in other._calls(sample)]
                else:
                    steps = [e.steps[0] for e in islice(other.synthetic(), SIBLING_EPISODES)]
            _remembered[key] = steps
        while sum(map(output_bytes, chain(*_remembered.values()))) > REMEMBERED_BYTES:
            del _remembered[next(iter(_remembered))]
        opens = bool(self.interface.state or self.depth)
        return [following(self.feeder, step, opens=opens) for step in steps]


def _stamp(model: Path, sample: Path | str) -> object:
    """Changes with all that shapes a model's calls on a sample: settings and its own siblings."""
    if not (isinstance(sample, Path) and sample.is_file()):
        return object()
    files = (sample, *sorted(model.parent.iterdir()), *model.parent.parent.glob("*.json"))
    stamps = ((path.absolute(), path.stat()) for path in files if path.is_file())
    return model, *((path, status.st_size, status.st_mtime_ns) for path, status in stamps)
