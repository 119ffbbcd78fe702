"""Finding a first call that the model takes, and making it as large as is affordable."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from narrowcast.verify.workloads.costs import Costs
from narrowcast.verify.workloads.episodes import CannotRun, Endless, Step
from narrowcast.verify.workloads.feeds import Feeder, Recipe
from narrowcast.verify.workloads.interface import DATA
from narrowcast.verify.workloads.sizes import Sizes, ladder, stated, towards

WORTH_A_RUN = 1.3  # times larger inputs


class Attempt(Struct, frozen=True):
    """A first call that ran."""

    recipe: Recipe
    step: Step


class Caller:
    def __init__(self, feeder: Feeder, costs: Costs) -> None:
        self.feeder, self.interface, self.costs = feeder, feeder.interface, costs
        self.stated = stated(self.interface)
        self._largest: Attempt | None = None  # the best guide to what larger inputs cost
        self._refused: set[int] = set()  # of the forms that `towards` gives

    def call(self, recipe: Recipe) -> Attempt:
        feeds = self.feeder.feeds(recipe)
        return Attempt(recipe, Step(feeds, self.interface.model.run(feeds)))

    def at_all_sizes(self, recipe: Recipe) -> Iterator[Recipe]:
        own = [recipe.sizes] * (recipe.sizes != Sizes())
        for sizes in (*own, *self.stated, *ladder(self.interface)):
            batch = recipe.sizes.batch if recipe.known else sizes.batch
            yield replace(recipe, sizes=replace(sizes, batch=batch))

    def first_accepted(self, recipes: Iterable[Recipe], *, tames: bool) -> Attempt:
        """If the model refuses a recipe, or gives NaN, it may be tried with tamer values."""
        failures, tried, with_nan = [], [], None
        for recipe in recipes:
            known = {name: x.ravel()[:8].tolist() for name, x in recipe.known.items()}
            form = self.feeder.shapes(recipe), known, recipe.sizes.rate
            if form in tried:
                continue
            tried.append(form)
            for variant in (recipe, replace(recipe, tame=True))[: 1 + tames]:
                try:
                    attempt = self.call(variant)
                except Endless:
                    raise
                except CannotRun as error:
                    failures.append(error)
                    continue
                if not (tames and attempt.step.has_nan):
                    return attempt
                with_nan = with_nan or attempt
            if with_nan and with_nan.recipe.sizes != recipe.sizes:
                break
        if with_nan:
            return with_nan
        raise failures[0]

    def grown(
        self, first: Attempt, base: Recipe, wanted: Sizes, allowance: float
    ) -> Attempt | None:
        """`base`, as near to the sizes wanted as the allowance and memory let it get.

        Each run shows how much larger the next may be. `first` is the call that was accepted.
        """
        found = first if base.number == first.recipe.number else None
        while True:
            guide = self._largest or first
            room = self.costs.headroom(guide.step, allowance) * self._volume(guide.recipe)
            least = WORTH_A_RUN * self._volume(found.recipe) if found else 0
            for form, recipe in self._within(base, wanted, max(room, self._volume(first.recipe))):
                if self._volume(recipe) < least:
                    return found
                if attempt := self._usable(recipe, first):
                    found = attempt
                    self._largest = max(guide, found, key=lambda a: self._volume(a.recipe))
                    break
                self._refused.add(form)
            else:
                return found or self._usable(base, first)

    def _within(self, base: Recipe, wanted: Sizes, volume: float) -> Iterator[tuple[int, Recipe]]:
        """For each form that has not been refused, its largest recipe of at most that volume."""
        forms = [[wanted]] if self.interface.streams else towards(base.sizes, wanted)
        for form, descending in enumerate(forms):
            recipes = (replace(base, sizes=sizes) for sizes in descending)
            fitting = (r for r in recipes if base.outlier is not None or self._volume(r) <= volume)
            if form not in self._refused and (recipe := next(fitting, None)):
                yield form, recipe

    def _usable(self, recipe: Recipe, first: Attempt) -> Attempt | None:
        """None if the model refuses it, or gives NaN although it need not."""
        with suppress(CannotRun):
            for variant in (recipe, replace(recipe, tame=True)):
                attempt = self.call(variant)
                if first.step.has_nan or not attempt.step.has_nan:
                    return attempt
        return None

    def _volume(self, recipe: Recipe) -> int:
        shapes = self.feeder.shapes(recipe)
        return max(sum(math.prod(shapes[one.name]) for one in self.interface.of(*DATA)), 1)
