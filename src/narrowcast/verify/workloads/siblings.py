"""What a model takes from another of its export: an encoder's outputs, or its first state."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from narrowcast.ir.feedback import stem
from narrowcast.verify.workloads.costs import output_bytes
from narrowcast.verify.workloads.episodes import Feeds, Step
from narrowcast.verify.workloads.feeds import CallSpec, Feeder
from narrowcast.verify.workloads.samples import as_type
from narrowcast.verify.workloads.sizes import past_length
from narrowcast.verify.workloads.specs import MASKS, InputKind
from narrowcast.verify.workloads.stepping import likeliest

REMEMBERED_BYTES = 1 << 27

_recent: dict[object, list[Step]] = {}


def remembered(model: Path, sample: Path | str, run: Callable[[], list[Step]]) -> list[Step]:
    """The model's calls on a sample. An encoder that serves several decoders runs only once."""
    if not (isinstance(sample, Path) and sample.is_file()):
        return run()
    # The settings and further siblings shape the calls too.
    files = (sample, *sorted(model.parent.iterdir()), *model.parent.parent.glob("*.json"))
    stamps = ((path.absolute(), path.stat()) for path in files if path.is_file())
    key = model, *((path, status.st_size, status.st_mtime_ns) for path, status in stamps)
    steps = _recent[key] = _recent.get(key) or run()
    while sum(output_bytes(s.result) for held in _recent.values() for s in held) > REMEMBERED_BYTES:
        del _recent[next(iter(_recent))]
    return steps


def following(feeder: Feeder, before: Step) -> CallSpec:
    """The call that comes after one of the earlier model."""
    interface, later = feeder.interface, feeder.interface.is_later_decoder
    outputs = {name: x for name, x in before.result.outputs.items() if isinstance(x, np.ndarray)}
    by_stem = {stem(name): x for name, x in outputs.items()}
    known: Feeds = {}
    pools: Feeds = {}
    for spec in interface.specs:
        name, encoded, options = spec.name, spec.kind is InputKind.ENCODED, []
        if encoded or (spec.kind is InputKind.STATE and (later or not spec.fed_from)):
            namesakes = outputs.get(name), by_stem.get(stem(name)), before.feeds.get(name)
            options = [x for x in namesakes if x is not None]
            options += [
                x for x in outputs.values() if encoded and x.dtype.kind == "f" and x.ndim > 1
            ]
        elif spec.kind in MASKS and spec.of_encoder:  # the encoder has it without a prefix
            options = [x for own, x in sorted(before.feeds.items()) if name.endswith(own)][-1:]
        if fitting := [x for x in options if spec.accepts(x.shape)]:
            known[name] = as_type(fitting[0], spec.dtype, strict=False)
        elif encoded and (alike := [x for x in options if x.shape[-1:] == (spec.dims or ())[-1:]]):
            pools[name] = alike[0]  # a joiner takes single frames
    if not (later and interface.driver):
        return CallSpec(known=known, pools=pools)
    if (ids := likeliest(feeder, before)) is not None:
        known[interface.driver.name] = feeder.from_ids(interface.driver, ids)
    seen = past_length(interface, {name: x.shape for name, x in known.items()})
    return CallSpec(known=known, pools=pools, seen=seen)
