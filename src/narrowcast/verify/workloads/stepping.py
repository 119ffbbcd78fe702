"""Calling a model again and again as its user would, with its state fed back."""

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np
from msgspec.structs import replace

from narrowcast.storage.tensor import Array
from narrowcast.verify.workloads.episodes import Feeds, Step, holds_floats
from narrowcast.verify.workloads.feeds import CallSpec, Feeder
from narrowcast.verify.workloads.interface import Interface
from narrowcast.verify.workloads.sizes import past_length
from narrowcast.verify.workloads.specs import DATA, DESCRIBING, MASKS, InputKind, InputSpec


def steps_after(
    feeder: Feeder, call: CallSpec, last: Step, given: Sequence[CallSpec] = ()
) -> Iterator[Step]:
    """The calls that follow the first: on the given inputs, and then on likely ones.

    A decoder gets its own likeliest token, up to the end of its text. A stream gets further chunks.
    """
    interface, driver = feeder.interface, feeder.interface.driver
    assert driver
    shapes = {name: array.shape for name, array in last.feeds.items()}
    length = driver.length(shapes[driver.name])
    # A model that takes a fixed number of tokens, or has had no prompt, reads on in the text.
    prompted = bool(call.known) or length > 1
    generates = interface.reads_text and prompted and (length == 1 or takes_any_length(driver))
    if interface.reads_text:
        call = replace(call, lengths=(), shapes={}, outlier=None)
        call = call.sized(length=1, batch=_rows(last.feeds[driver.name]))
    kept = {name: last.feeds[name] for name in _unchanging(interface)}
    sources: dict[str, tuple[int, str]] = {}
    uses_past = all(last.feeds[s.name].all() for s in interface.of(InputKind.CACHE_SWITCH))
    seen = length + uses_past * past_length(interface, shapes)
    for number in count(1):
        for spec in interface.of(InputKind.STATE):
            # A merged decoder gives the encoder's keys and values once, and placeholders later.
            if spec.fed_from and not (spec.name in sources and spec.of_encoder):
                sources[spec.name] = number - 1, spec.fed_from
                kept[spec.name] = last.result.outputs[spec.fed_from]
        fresh = given[number - 1].known if number <= len(given) else {}
        if not fresh and generates and (ids := likeliest(feeder, last)) is not None:
            if number > 1 and _ends(interface, ids):
                return
            fresh = {driver.name: feeder.from_ids(driver, ids)}
        feeds = feeder.feeds(replace(call, known=kept | fresh, step=number, seen=seen))
        _keep_padding(interface, last.feeds, feeds, kept)
        last = Step(feeds, feeder.model.run(feeds), dict(sources))
        seen += driver.length(feeds[driver.name].shape)
        yield last


def takes_any_length(tokens: InputSpec) -> bool:
    return tokens.axes[:2][-1].size is None


def _unchanging(interface: Interface) -> list[str]:
    """The inputs that stay as they are from call to call, such as settings and an encoder's."""
    data = [interface.driver] if interface.reads_text else interface.of(*DATA)
    describing = [s for s in interface.of(*DESCRIBING) if interface.subjects.get(s.name) in data]
    changing = [*data, *describing, *interface.of(InputKind.CACHE_SWITCH)]
    return [spec.name for spec in interface.specs if spec not in changing or spec.of_encoder]


def likeliest(feeder: Feeder, step: Step) -> Array | None:
    """The next token of each row, if an output is about as wide as the vocabulary."""
    interface, driver = feeder.interface, feeder.interface.driver
    assert driver
    rows, batch = feeder.texts[driver.name].rows, _rows(step.feeds[driver.name])
    candidates = (
        x
        for name, x in step.result.outputs.items()
        if holds_floats(x) and x.ndim and x.size and name not in interface.state.values()
        if x.shape[-1] > rows / 2 and x[..., 0].size % batch == 0
    )
    if (scores := min(candidates, key=lambda x: abs(x.shape[-1] - rows), default=None)) is None:
        return None
    return np.asarray(
        scores.reshape(batch, -1, scores.shape[-1])[:, -1:, : rows or None].argmax(-1)
    )


def _rows(tokens: Array) -> int:
    return max(len(tokens), 1) if tokens.ndim > 1 else 1


def _ends(interface: Interface, ids: Array) -> bool:
    ends = interface.folder.setting("eos_token_id")
    return all(
        token in (ends if isinstance(ends, list) else [ends]) for token in ids.ravel().tolist()
    )


def _keep_padding(interface: Interface, before: Feeds, feeds: Feeds, known: Feeds) -> None:
    """A user's prompt may be padded on the left, which its mask and positions go on showing."""
    for spec in interface.of(*MASKS, InputKind.POSITIONS) if interface.reads_text else ():
        old, new = before[spec.name], feeds[spec.name]
        if spec.name in known or not old.ndim == new.ndim == 2 or len(old) != len(new):
            continue
        if spec.kind is InputKind.POSITIONS:
            new += old[:, -1:] + 1 - new[:, :1]
        elif new.shape[1] > old.shape[1]:
            new[:, : old.shape[1]] = old
