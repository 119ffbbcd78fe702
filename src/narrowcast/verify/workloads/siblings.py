"""What a model takes from another of its export: an encoder's outputs, or its first state."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from narrowcast.ir.feedback import stem
from narrowcast.storage.tensor import Array
from narrowcast.verify.workloads.costs import output_bytes
from narrowcast.verify.workloads.episodes import Feeds, Input, Step
from narrowcast.verify.workloads.feeds import Feeder, Recipe
from narrowcast.verify.workloads.interface import InputKind, Interface, dims_of, is_foreign, named
from narrowcast.verify.workloads.samples import as_type
from narrowcast.verify.workloads.sizes import Sizes, past_length
from narrowcast.verify.workloads.stepping import likeliest

ROLE = r"(cached_|uncached_)?(decoder?|joiner)(_with_past)?"
FIRST_DECODER = "decoder_with_past", "decoder", "with_past"
REMEMBERED_BYTES = 1 << 27

_recent: dict[object, list[Step]] = {}


def source_of(interface: Interface) -> Path | None:
    """The model that runs before this one."""
    if interface.is_later_decoder:
        return interface.near.sibling(*FIRST_DECODER)
    return interface.near.sibling(ROLE, "encoder") if interface.has_encoder else None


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


def following(feeder: Feeder, before: Step) -> Recipe:
    """The call that comes after one of the model in `source_of`."""
    interface, later = feeder.interface, feeder.interface.is_later_decoder
    outputs = {name: x for name, x in before.result.outputs.items() if isinstance(x, np.ndarray)}
    by_stem = {stem(name): x for name, x in outputs.items()}
    known: Feeds = {}
    pools: Feeds = {}
    for one in interface.inputs:
        kind, options = interface.kinds[one.name], []
        if kind is InputKind.ENCODED or (
            kind is InputKind.STATE and (later or one.name not in interface.state)
        ):
            options = [
                outputs.get(one.name),
                by_stem.get(stem(one.name)),
                before.feeds.get(one.name),
            ]
        if kind is InputKind.ENCODED and not named("decoder_out", one.name):
            options += [x for x in outputs.values() if x.dtype.kind == "f" and x.ndim > 1]
        if kind is InputKind.MASK and is_foreign(one):
            options = [before.feeds.get(one.name), before.feeds.get("attention_mask")]
        present = [x for x in options if x is not None]
        if (fitting := next((x for x in present if _fits(x, one)), None)) is not None:
            known[one.name] = as_type(fitting, one.dtype, strict=False)
        elif kind is InputKind.ENCODED:  # a joiner takes single frames
            alike = [x for x in present if x.shape[-1:] == dims_of(one)[-1:]]
            pools |= {one.name: alike[0]} if alike else {}
    batches = (
        x.shape[_batch_axis(one)]
        for one in interface.inputs
        if (x := known.get(one.name)) is not None and x.ndim
    )
    recipe = Recipe(sizes=Sizes(batch=next(batches, 1)), known=known, pools=pools)
    if later and interface.driver and (ids := likeliest(feeder, before)) is not None:
        seen = past_length(interface, {name: x.shape for name, x in known.items()})
        return replace(
            recipe,
            known=known | {interface.driver.name: feeder.from_ids(interface.driver, ids)},
            seen=seen,
        )
    return recipe


def _fits(array: Array, one: Input) -> bool:
    pairs = zip(array.shape, dims_of(one), strict=False)
    return one.dims is None or (
        array.ndim == len(one.dims) and all(isinstance(d, str) or d == n for n, d in pairs)
    )


def _batch_axis(one: Input) -> int:
    return next((axis for axis, dim in enumerate(dims_of(one)) if named("batch|n_audio", dim)), 0)
