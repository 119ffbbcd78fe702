"""Calling a model again and again as its user would, with its state fed back."""

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np
from msgspec.structs import replace

from narrowcast.storage.tensor import Array
from narrowcast.verify.workloads.episodes import Feeds, Input, Step
from narrowcast.verify.workloads.feeds import Feeder, Recipe
from narrowcast.verify.workloads.interface import DATA, InputKind, Interface, dims_of, is_foreign
from narrowcast.verify.workloads.sizes import past_length, sequence_length

FOLLOWING = (
    InputKind.MASK,
    InputKind.POSITIONS,
    InputKind.SEGMENTS,
    InputKind.LENGTH,
)  # these describe the data


def steps_after(
    feeder: Feeder, recipe: Recipe, last: Step, given: Sequence[Recipe] = ()
) -> Iterator[Step]:
    """The calls that follow the first: on the given inputs, and then on likely ones.

    A decoder gets its own likeliest token, up to the end of its text. A stream gets further chunks.
    """
    interface = feeder.interface
    driver = interface.driver
    assert driver
    length = sequence_length(interface, driver, last.feeds[driver.name].shape)
    # A model that takes a fixed number of tokens, or has had no prompt, reads on in the text.
    prompted = bool(recipe.known) or length > 1
    generates = interface.reads_text and prompted and (length == 1 or takes_any_length(driver))
    if interface.reads_text:
        sizes = replace(recipe.sizes, length=1, batch=_rows(last.feeds[driver.name]))
        recipe = replace(recipe, sizes=sizes, lengths=(), shapes={}, outlier=None)
    kept = {name: last.feeds[name] for name in _unchanging(interface)}
    sources: dict[str, tuple[int, str]] = {}
    seen = tokens_seen(interface, last.feeds)
    for number in count(1):
        for one in interface.of(InputKind.STATE):
            output = interface.state.get(one.name)
            # A merged decoder gives the encoder's keys and values once, and placeholders later.
            if output and not (one.name in sources and is_foreign(one)):
                sources[one.name] = number - 1, output
                kept[one.name] = last.result.outputs[output]
        fresh = given[number - 1].known if number <= len(given) else {}
        if not fresh and generates and (ids := likeliest(feeder, last)) is not None:
            if number > 1 and _ends(interface, ids):
                return
            fresh = {driver.name: feeder.from_ids(driver, ids)}
        feeds = feeder.feeds(replace(recipe, known=kept | fresh, step=number, seen=seen))
        _keep_padding(interface, last.feeds, feeds, kept)
        last = Step(feeds, interface.model.run(feeds), dict(sources))
        seen += sequence_length(interface, driver, feeds[driver.name].shape)
        yield last


def takes_any_length(tokens: Input) -> bool:
    return any(isinstance(dim, str) for dim in dims_of(tokens)[:2][-1:])


def _unchanging(interface: Interface) -> list[str]:
    """The inputs that stay as they are from call to call, such as settings and an encoder's."""
    data = [interface.driver] if interface.reads_text else interface.of(*DATA)
    following = [one for one in interface.of(*FOLLOWING) if interface.subject(one) in data]
    changing = [*data, *following, *interface.of(InputKind.CACHE_SWITCH)]
    return [one.name for one in interface.inputs if one not in changing or is_foreign(one)]


def tokens_seen(interface: Interface, feeds: Feeds) -> int:
    """How many tokens, or frames, the state holds after a call."""
    assert interface.driver
    shapes = {name: array.shape for name, array in feeds.items()}
    switches = (feeds[one.name] for one in interface.of(InputKind.CACHE_SWITCH))
    past = past_length(interface, shapes) if all(switch.all() for switch in switches) else 0
    return past + sequence_length(interface, interface.driver, shapes[interface.driver.name])


def likeliest(feeder: Feeder, step: Step) -> Array | None:
    """The next token of each row, if the model scores its vocabulary."""
    interface = feeder.interface
    driver = interface.driver
    assert driver
    rows, batch = feeder.texts[driver.name].rows, _rows(step.feeds[driver.name])
    for name, scores in step.result.outputs.items():
        if (
            not (isinstance(scores, np.ndarray) and scores.ndim and scores.size)
            or name in interface.state.values()
        ):
            continue
        scored = scores.shape[-1] == rows or ("logits" in name and scores.shape[-1] > rows / 2)
        if scored and scores.dtype.kind == "f" and scores[..., 0].size % batch == 0:
            final = scores.reshape(batch, -1, scores.shape[-1])[:, -1:, : rows or None]
            return np.asarray(final.argmax(-1))
    return None


def _rows(tokens: Array) -> int:
    return max(len(tokens), 1) if tokens.ndim > 1 else 1


def _ends(interface: Interface, ids: Array) -> bool:
    ends = interface.near.setting("eos_token_id")
    return all(
        token in (ends if isinstance(ends, list) else [ends]) for token in ids.ravel().tolist()
    )


def _keep_padding(interface: Interface, before: Feeds, feeds: Feeds, known: Feeds) -> None:
    """A user's prompt may be padded on the left, which its mask and positions go on showing."""
    for one in interface.of(InputKind.MASK, InputKind.POSITIONS) if interface.reads_text else ():
        old, new = before[one.name], feeds[one.name]
        if one.name in known or not old.ndim == new.ndim == 2 or len(old) != len(new):
            continue
        if interface.kinds[one.name] is InputKind.POSITIONS:
            new += old[:, -1:] + 1 - new[:, :1]
        elif new.shape[1] > old.shape[1]:
            new[:, : old.shape[1]] = old
