"""Converting whole models, whose shards share overrides, rules and scales."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from narrowcast.errors import InputError, UsageError
from narrowcast.formats.checkpoints import kinds, roles
from narrowcast.formats.checkpoints.config import Config
from narrowcast.formats.checkpoints.contents import SAFETENSORS
from narrowcast.formats.checkpoints.conversion import Job, Outcome
from narrowcast.formats.checkpoints.folder import ShardedModel
from narrowcast.formats.checkpoints.jobs import run_jobs
from narrowcast.formats.checkpoints.layout import Layout
from narrowcast.formats.checkpoints.runner import architecture_of
from narrowcast.options import Options, Policy
from narrowcast.planning.weights import Constraints, constraints_for
from narrowcast.reasons import Reason
from narrowcast.results import Decision
from narrowcast.storage.names import Name
from narrowcast.verify.workloads.episodes import CannotRun

if TYPE_CHECKING:
    from narrowcast.formats.checkpoints.scaled import Encoder


class Result(Struct):
    """What became of some models."""

    decisions: list[Decision] = []
    notes: list[str] = []
    unmoved: list[str] = []
    outcomes: dict[Name, Outcome] = {}
    configs: dict[Name | None, Config] = {}  # that describe their scales


def prepared(model: ShardedModel, policy: Policy) -> ShardedModel:
    return model.dequantized() if policy.dequantize else model


def convert_models(
    models: Sequence[ShardedModel],
    outputs: Mapping[Name, Path | None],
    options: Options,
    scratch: Path,
    pins: Mapping[str, Reason] = {},
) -> Result:
    """Write each shard to its place in `outputs`. `pins` name further tensors to keep wide."""
    policy, layout, result = options.policy, Layout.parse(options.tensors.layout), Result()
    shards = [shard for model in models for shard in model.shards]
    alone = len(shards) == 1 and len(shards[0].contents.tensors) == 1 and not policy.scaled
    constraints = _constraints(models, policy, pins)
    jobs = []
    for model in models:
        encoder = _encoder(model, [constraints[shard.name] for shard in model.shards], options)
        result.configs[model.config_name] = encoder.config if encoder else model.config
        if encoder and not encoder.encodings and model is max(models, key=_rank):
            raise _nothing_to_encode(model, encoder, policy)
        for shard in model.shards:
            output, contents = outputs[shard.name], shard.contents
            kind = kinds.kind_for(output, contents.kind) if output else SAFETENSORS
            if encoder and (layout.axes or not output or kind != SAFETENSORS):
                raise UsageError(
                    f"{policy.scaled} needs a .safetensors destination, and no --layout"
                )
            jobs.append(
                Job(contents, output, kind, constraints[shard.name], layout, encoder, alone)
            )
    for shard, outcome in zip(shards, run_jobs(jobs, options, scratch), strict=True):
        result.outcomes[shard.name] = outcome
        for decision in outcome.decisions if shard.prefix else ():
            decision.name = shard.prefix + decision.name
        result.decisions += outcome.decisions
        result.notes += outcome.notes
        result.unmoved += (shard.prefix + name for name in outcome.unmoved)
    return result


def _encoder(model: ShardedModel, shares: list[Constraints], options: Options) -> Encoder | None:
    if not options.policy.scaled:
        return None
    from narrowcast.formats.checkpoints.scaled import KnownLayers, encoder

    tensors, executor, known = model.tensors, options.tensors.executor, KnownLayers()
    forced = {name for share in shares for name in share.forced}
    pins = {t.name: reason for t, reason in roles.named(tensors) if t.name not in forced}
    pins |= {name: reason for share in shares for name, reason in share.pins.items()}
    if options.checks.verify:
        with suppress(CannotRun):  # the verdict will say why
            known = architecture_of(model, options.policy).known_layers(t.name for t in tensors)
    try:
        mapping = executor.map if executor else map
        return encoder(tensors, model.config, options.policy, pins, forced, known, mapping)
    except InputError as error:
        raise type(error)(f"{model.shards[0].contents.path}: {error}") from None


def _rank(model: ShardedModel) -> tuple[bool, int]:
    """A folder's main model has the highest. The others may get no scales."""
    return bool(model.config_name or not model.config), sum(t.count for t in model.tensors)


def _nothing_to_encode(model: ShardedModel, encoder: Encoder, policy: Policy) -> InputError:
    cause = "no matrix has a name that ends in '.weight'"
    matrices = (t.name for t in model.tensors if t.shape[1:] and t.name.endswith(".weight"))
    if reasons := {name: encoder.pins[name] for name in matrices if name in encoder.pins}:
        [(reason, _)] = Counter(reasons.values()).most_common(1)
        name = next(name for name in reasons if reasons[name] == reason)
        cause = f"all its matrices stay wide, such as {name!r} ({reason})"
    return InputError(
        f"{model.shards[0].contents.path}: nothing can become {policy.scaled}: {cause}; "
        "choose a type without scales, such as bfloat16"
    )


def _constraints(
    models: Sequence[ShardedModel], policy: Policy, pins: Mapping[str, Reason]
) -> dict[Name, Constraints]:
    """Each shard's share of the constraints. A glob may give a name with its prefix or without."""
    shards, rules = [shard for model in models for shard in model.shards], dict(pins)
    for model in models:
        found = roles.pins(model.tensors, policy)
        for shard in model.shards if found else ():
            pinned = (tensor.name for tensor in shard.contents.tensors if tensor.name in found)
            rules |= {shard.prefix + name: found[name] for name in pinned}
    names = {s.name: {s.prefix + t.name: t.name for t in s.contents.tensors} for s in shards}
    aliases = {full: name for own in names.values() for full, name in own.items()}
    whole = constraints_for(aliases, policy, rules, aliases=aliases)
    return {
        shard: Constraints(
            policy,
            {name: whole.pins[full] for full, name in own.items() if full in whole.pins},
            frozenset(own[full] for full in whole.forced & own.keys()),
        )
        for shard, own in names.items()
    }
