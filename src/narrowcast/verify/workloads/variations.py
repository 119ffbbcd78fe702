"""Which synthetic episodes a model gets, and each one's share of the budget."""

from msgspec import Struct

from narrowcast.verify.workloads import graph_hints
from narrowcast.verify.workloads.feeds import Feeder
from narrowcast.verify.workloads.sizes import Sizes
from narrowcast.verify.workloads.specs import SOUND, AxisRole, InputKind

LARGE = (
    {"height": 320, "width": 320, "samples": 65_536, "frames": 384},
    {"height": 288, "width": 384, "samples": 49_152, "frames": 256},
    {"height": 256, "width": 256, "samples": 32_768, "frames": 192},
)


class Variation(Struct, frozen=True):
    share: float
    sizes: dict[str, int] = {}  # wanted, by their names in `Sizes`
    outlier: int | None = None
    needed: bool = False  # whatever it costs
    rate: int | None = None


def variations(feeder: Feeder) -> list[Variation]:
    """The first is needed too. Sizes shrink to fit the share."""
    interface = feeder.interface
    if not interface.specs:
        return [Variation(1)]
    if interface.streams:
        # A model that branches on the sample rate has a second network for telephone speech.
        branches = any(graph_hints.is_compared(spec.value) for spec in interface.of(InputKind.RATE))
        telephone = [Variation(0.15, needed=True, rate=8000)] * branches
        return [Variation(0.55), Variation(0.3), *telephone]
    if interface.reads_text:
        return _for_text(feeder)
    if interface.of(InputKind.PICTURE, *SOUND):
        return list(map(Variation, (0.4, 0.35, 0.25), LARGE, strict=True))
    if any(len(spec.axes) > 2 for spec in interface.specs):
        return [Variation(0.1, {"batch": 2})] * 3
    # Near-ties and rare values show only among many rows.
    batched = any(spec.axis(AxisRole.BATCH) == 0 for spec in interface.specs)
    return [Variation(0.1, {"batch" if batched else "length": count}) for count in (256, 32, 2)]


def _for_text(feeder: Feeder) -> list[Variation]:
    interface, driver = feeder.interface, feeder.interface.driver
    assert driver
    if feeder.texts[driver.name].is_phonetic:
        return [Variation(0.5, {"length": 96}), Variation(0.5, {"length": 64})]
    count = max(len(text.outliers) for text in feeder.texts.values())
    if interface.has_encoder:  # first on its own, and then after words that are put in its mouth
        words = {"length": Sizes().length}
        outliers = count > 0 and not interface.is_later_decoder
        return [Variation(0.4), Variation(0.3, words), *[Variation(0, words, 0, True)] * outliers]
    short, long = LARGE[0], LARGE[1] | {"length": 128}
    found = [Variation(0.45, short), Variation(0.35, long)]
    if not interface.state:
        found = [Variation(0.3, short | {"batch": 2}), Variation(0.25, long)]
    batch, *others = driver.axes
    if batch.size is None and others and not interface.of(InputKind.PICTURE, *SOUND):
        return found + [Variation(0, {"batch": count, "length": 6}, 0, needed=True)] * bool(count)
    return found + [Variation(0, {}, first, needed=not first) for first in range(count)]
