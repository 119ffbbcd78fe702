"""Calling a model again and again as its user would, with its state fed back."""

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np
from msgspec.structs import replace

from narrowcast.ir.feedback import stem
from narrowcast.storage.tensor import Array
from narrowcast.verify.workloads.episodes import Feeds, Step, holds_floats
from narrowcast.verify.workloads.feeds import Attempt, CallSpec, Feeder
from narrowcast.verify.workloads.samples import as_type
from narrowcast.verify.workloads.specs import DATA, MASKS, InputKind


def steps_from(feeder: Feeder, first: Attempt, given: Sequence[CallSpec] = ()) -> Iterator[Step]:
    """The first call, those on the given inputs, and then ones on likely inputs.

    A decoder gets its own likeliest token, up to the end of its text. A stream gets further chunks.
    """
    (call, last), interface, driver = first, feeder.interface, feeder.interface.driver
    yield last
    if not (driver and interface.state):
        return
    length = driver.length(last.feeds[driver.name].shape)
    # A model that takes a fixed number of tokens, or has had no prompt, reads on in the text.
    prompted = bool(call.known) or length > 1
    generates = interface.reads_text and prompted and (length == 1 or not driver.axes[:2][-1].size)
    data, switches = interface.of(*DATA), interface.of(InputKind.CACHE_SWITCH)
    if interface.reads_text:
        data, call = [driver], replace(call, lengths=(), shapes={}, outlier=None)
        call = call.sized(length=1, batch=_rows(last.feeds[driver.name]))
    # Settings, and what an encoder has made, stay as they are.
    followers = [spec for spec in interface.specs if spec.subject in data]
    changing = [spec for spec in data + switches + followers if not spec.of_encoder]
    kept = {spec.name: last.feeds[spec.name] for spec in interface.specs if spec not in changing}
    sources: dict[str, tuple[int, str]] = {}
    uses_past = all(last.feeds[spec.name].all() for spec in switches)
    seen = length + uses_past * interface.past_length({k: x.shape for k, x in last.feeds.items()})
    ends = eos if isinstance(eos := interface.folder.setting("eos_token_id"), list) else [eos]
    for number in count(1):
        for spec in interface.of(InputKind.STATE):
            # A merged decoder gives the encoder's keys and values once, and placeholders later.
            if spec.fed_from and not (spec.name in sources and spec.of_encoder):
                sources[spec.name] = number - 1, spec.fed_from
                kept[spec.name] = last.result.outputs[spec.fed_from]
        fresh = given[number - 1].known if number <= len(given) else {}
        if not fresh and generates and (ids := _likeliest(feeder, last)) is not None:
            if number > 1 and all(token in ends for token in ids.ravel().tolist()):
                return
            fresh = {driver.name: feeder.from_ids(driver, ids)}
        feeds = feeder.feeds(replace(call, known=kept | fresh, step=number, seen=seen))
        for spec in changing if interface.reads_text else ():
            _keep_padding(spec.kind, last.feeds[spec.name], feeds[spec.name])
        last = Step(feeds, feeder.model.run(feeds), dict(sources))
        seen += driver.length(feeds[driver.name].shape)
        yield last


def following(feeder: Feeder, before: Step, *, opens: bool) -> CallSpec:
    """The call that comes after one of the earlier model of an export, such as the encoder.

    If it `opens` a text, a decoder gets only its special tokens, and finds the rest itself.
    """
    interface, later = feeder.interface, feeder.interface.is_later_decoder
    outputs = {name: x for name, x in before.result.outputs.items() if isinstance(x, np.ndarray)}
    by_stem = {stem(name): x for name, x in outputs.items()}
    encodings = [x for x in outputs.values() if x.dtype.kind == "f" and x.ndim > 1]
    known: Feeds = {}
    pools: Feeds = {}
    for spec in interface.specs:
        name, encoded, options = spec.name, spec.kind is InputKind.ENCODED, []
        if encoded or (spec.kind is InputKind.STATE and (later or not spec.fed_from)):
            namesakes = outputs.get(name), by_stem.get(stem(name)), before.feeds.get(name)
            options = [x for x in namesakes if x is not None] + encodings * encoded
        elif spec.kind in MASKS and spec.of_encoder:  # the encoder has it without a prefix
            options = [x for own, x in sorted(before.feeds.items()) if name.endswith(own)][-1:]
        if fitting := [x for x in options if spec.accepts(x.shape)]:
            known[name] = as_type(fitting[0], spec.dtype, strict=False)
        elif encoded and (alike := [x for x in options if x.shape[-1:] == (spec.dims or ())[-1:]]):
            pools[name] = alike[0]  # a joiner takes single frames
    sizes = {}
    if (driver := interface.driver) and interface.reads_text:
        if later and (ids := _likeliest(feeder, before)) is not None:
            known[driver.name] = feeder.from_ids(driver, ids)
        elif opens:
            sizes["length"] = len(feeder.texts[driver.name].frame[0])
    return CallSpec(known=known, pools=pools).sized(**sizes)


def _likeliest(feeder: Feeder, step: Step) -> Array | None:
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
    last = scores.reshape(batch, -1, scores.shape[-1])[:, -1:, : rows or None]
    return np.asarray(last.argmax(-1))


def _rows(tokens: Array) -> int:
    return max(len(tokens), 1) if tokens.ndim > 1 else 1


def _keep_padding(kind: InputKind, old: Array, new: Array) -> None:
    """A user's prompt may be padded on the left, which its mask and positions go on showing."""
    if old.ndim == new.ndim == 2 and len(old) == len(new):
        if kind is InputKind.POSITIONS:
            new += old[:, -1:] + 1 - new[:, :1]
        elif kind in MASKS and new.shape[1] > old.shape[1]:
            new[:, : old.shape[1]] = old
