"""Which synthetic episodes a model gets, and each one's share of the budget."""

from msgspec import Struct

from narrowcast.verify.workloads import graph_hints
from narrowcast.verify.workloads.feeds import Feeder
from narrowcast.verify.workloads.interface import SOUND, InputKind, dims_of
from narrowcast.verify.workloads.sizes import Sizes


class Variation(Struct, frozen=True):
    share: float
    sizes: dict[str, int] = {}  # wanted, by their names in `Sizes`
    outlier: int | None = None
    needed: bool = False  # whatever it costs


def variations(feeder: Feeder) -> list[Variation]:
    """The first is needed too. Sizes shrink to fit the share."""
    interface = feeder.interface
    if not interface.inputs:
        return [Variation(1)]
    if interface.streams:
        # A model that branches on the sample rate has a second network for telephone speech.
        branches = any(graph_hints.is_compared(one.value) for one in interface.of(InputKind.RATE))
        telephone = [Variation(0.15, {"rate": 8000}, needed=True)] * branches
        return [Variation(0.55), Variation(0.3), *telephone]
    large = [
        {"height": 320, "width": 320, "samples": 65_536, "frames": 384},
        {"height": 288, "width": 384, "samples": 49_152, "frames": 256},
        {"height": 256, "width": 256, "samples": 32_768, "frames": 192},
    ]
    if interface.reads_text:
        return _for_text(feeder, large)
    if interface.of(InputKind.PICTURE, *SOUND):
        return [
            Variation(share, sizes) for share, sizes in zip((0.4, 0.35, 0.25), large, strict=True)
        ]
    # Near-ties and rare values show only among many rows.
    rows = all(len(dims_of(one)) <= 2 for one in interface.inputs)
    return [Variation(0.1, {"batch": count if rows else 2}) for count in (256, 32, 2)]


def _for_text(feeder: Feeder, large: list[dict[str, int]]) -> list[Variation]:
    interface = feeder.interface
    assert interface.driver
    tokenizer = feeder.texts[interface.driver.name].tokenizer
    if tokenizer and tokenizer.phonetic:
        return [Variation(0.5, {"length": 96}), Variation(0.5, {"length": 64})]
    if interface.state:
        found = [Variation(0.45, large[0]), Variation(0.35, {"length": 128} | large[1])]
    else:
        found = [
            Variation(0.3, {"batch": 2} | large[0]),
            Variation(0.25, {"length": 128} | large[1]),
        ]
    count = max(len(text.outliers) for text in feeder.texts.values())
    if interface.has_encoder:  # first on its own, and then after words that are put in its mouth
        words = {"length": Sizes().length}
        outliers = count > 0 and not interface.is_later_decoder
        return [Variation(0.4), Variation(0.3, words), *[Variation(0, words, 0, True)] * outliers]
    batch, *others = dims_of(interface.driver)
    if isinstance(batch, str) and others and not interface.of(InputKind.PICTURE, *SOUND):
        return found + [Variation(0, {"batch": count, "length": 6}, 0, needed=True)] * bool(count)
    return found + [Variation(0, {}, first, needed=not first) for first in range(count)]
