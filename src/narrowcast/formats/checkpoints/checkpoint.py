"""Converting the models of a checkpoint folder, and keeping the files that describe them true."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from narrowcast.errors import InputError, UsageError
from narrowcast.formats.checkpoints import kinds, roles, runner
from narrowcast.formats.checkpoints.config import Config, stated_type, with_type, write_json
from narrowcast.formats.checkpoints.contents import SAFETENSORS
from narrowcast.formats.checkpoints.conversion import Job, Outcome
from narrowcast.formats.checkpoints.folder import (
    SHARD_NUMBER,
    Index,
    Name,
    Shard,
    ShardedModel,
    read_folder,
    weight_files,
)
from narrowcast.formats.checkpoints.jobs import run_jobs
from narrowcast.formats.checkpoints.layout import Layout
from narrowcast.formats.checkpoints.roles import Role
from narrowcast.formats.checkpoints.runner import Verdict
from narrowcast.numeric.formats import BY_NAME, FLOAT16, FLOAT32, Format
from narrowcast.options import Options, Policy
from narrowcast.planning.weights import Constraints, constraints_for, listed
from narrowcast.reasons import Reason, Why
from narrowcast.results import Decision, Verification, worst_of
from narrowcast.storage.folders import is_weights, list_files
from narrowcast.storage.permissions import copy_file
from narrowcast.storage.pieces import size_of
from narrowcast.storage.sources import watching

if TYPE_CHECKING:
    from narrowcast.formats.checkpoints.scaled import Encoder

# The type in a name such as `model.fp16.safetensors`, by which loaders choose a variant.
VARIANT = re.compile(r"\.(fp16|bf16|fp32|fp64|b?float16|float32|(fp8|float8)?_?e\dm\d\w*)(?=[.-])")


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
) -> Result:
    """Write each shard to its place in `outputs`."""
    policy, layout, result = options.policy, Layout.parse(options.tensors.layout), Result()
    shards = [shard for model in models for shard in model.shards]
    alone = len(shards) == 1 and len(shards[0].contents.tensors) == 1 and not policy.scaled
    constraints = dict(zip((s.name for s in shards), _constraints(models, policy), strict=True))
    jobs = []
    for model in models:
        encoder = _encoder(model, [constraints[shard.name] for shard in model.shards], options)
        result.configs[model.config_name] = (
            encoder.config(model.config) if encoder else model.config
        )
        result.notes += encoder.notes if encoder else ()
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
    from narrowcast.formats.checkpoints.scaled import encoder

    tensors, executor = model.tensors, options.tensors.executor
    forced = {name for share in shares for name in share.forced}
    pins = {t.name: reason for t, reason in roles.named(tensors) if t.name not in forced}
    pins |= {name: reason for share in shares for name, reason in share.pins.items()}
    try:
        return encoder(
            tensors, model.config, options.policy, pins, forced, executor.map if executor else map
        )
    except InputError as error:
        raise type(error)(f"{model.shards[0].contents.path}: {error}") from None


def _constraints(models: Sequence[ShardedModel], policy: Policy) -> Iterator[Constraints]:
    """Each shard's share of the constraints. A glob may give a name with its prefix or without."""
    shards = [shard for model in models for shard in model.shards]
    if len(shards) == 1 and not shards[0].prefix:
        tensors = shards[0].contents.tensors
        yield constraints_for((t.name for t in tensors), policy, roles.pins(tensors, policy))
        return
    names = [{s.prefix + t.name: t.name for t in s.contents.tensors} for s in shards]
    rules: dict[str, Reason] = {}
    for model in models:
        pins = roles.pins(model.tensors, policy)
        for shard in model.shards:
            pinned = (tensor.name for tensor in shard.contents.tensors if tensor.name in pins)
            rules |= {shard.prefix + name: pins[name] for name in pinned}
    aliases = {full: name for own in names for full, name in own.items()}
    whole = constraints_for(aliases, policy, rules, aliases=aliases)
    for own in names:
        pins = {name: whole.pins[full] for full, name in own.items() if full in whole.pins}
        yield Constraints(policy, pins, frozenset(own[full] for full in whole.forced & own.keys()))


class FolderConversion:
    """Writes the new folder `output`, and leaves scratch files beside it for the caller."""

    def __init__(self, source: Path, output: Path, options: Options) -> None:
        self.source, self.output, self.options = source, output, options
        spare = _spare_variants(weight_files(source, list_files(source)), options.policy)
        self.folder = read_folder(source, options, output.parent, spare)
        self.models = [prepared(model, options.policy) for model in self.folder.models]

    def write(self) -> Result:
        """All files, but with the configurations as they were."""
        folder, output = self.folder, self.output
        shards = [shard.name for model in self.models for shard in model.shards]
        names = {name: self._renamed(name) for name in (*shards, *(i.name for i in folder.indexes))}
        for name, uses in Counter([*names.values(), *folder.others]).items():
            if uses > 1:
                raise InputError(f"{self.source}: two files would become {str(name)!r}; remove one")
            (output / name.parent).mkdir(parents=True, exist_ok=True)
        outputs = {name: output / names[name] for name in shards}
        result = convert_models(self.models, outputs, self.options, output.parent)
        others = folder.others
        if self.options.policy.dequantize:
            from narrowcast.formats.checkpoints.scaled import SIDE_FILES

            others = [name for name in others if name.name not in SIDE_FILES]
        for name in others:
            copy_file(self.source / name, output / name)
        for index in folder.indexes:
            write_json(output / names[index.name], self._updated(index, result))
        if foreign := [str(name) for name in folder.others if is_weights(name.name)]:
            result.notes.append(
                f"Copied but not converted, being in other formats: {', '.join(foreign)}."
            )
        return result

    def verify(self, result: Result) -> Verification:
        """Run the models that can be run, and give each configuration the type that is right."""
        verdicts = {}
        for model in self.folder.models:
            if not (name := model.config_name):
                continue
            decisions = [d for s in model.shards for d in result.outcomes[s.name].decisions]
            config = result.configs[name]
            verdict = Verdict(Verification("skipped", "none of its weights changed"))
            if any(decision.converted for decision in decisions):
                after = partial(self._written, model, config)
                verdict = runner.verdict(
                    model, after, _main_type(decisions, after=True), self.options
                )
                config, note = _configured(config, decisions, verdict)
                result.notes += [f"{name} {note}"] * bool(note)
            verdicts[name] = verdict.verification
            if config != model.config:
                (self.output / name).unlink()  # the copy may be read-only
                write_json(self.output / name, config)
        if not verdicts and self.options.checks.is_specific:
            raise UsageError(
                f"{self.source}: has no config.json to run by; leave out --inputs and --tolerance"
            )
        return _overall(verdicts)

    def _written(self, model: ShardedModel, config: Config) -> ShardedModel:
        with watching():  # on their own, since these files are no sources
            paths = {shard.name: self.output / self._renamed(shard.name) for shard in model.shards}
            shards = [Shard(name, kinds.read(path, Options())) for name, path in paths.items()]
        return ShardedModel(shards, config)

    def _renamed(self, name: Name) -> Name:
        """A file's name must stay true of its format and of its type."""
        policy, text = self.options.policy, name.name
        if (match := VARIANT.search(text)) and policy.scaled:
            text = text.replace(match[0], "")
        elif match and (target := policy.target_of(BY_NAME.get(match[1]))):
            text = text.replace(match[0], f".{target.short_name}")
        if policy.scaled or self.options.tensors.safetensors:
            text = re.sub(r"\.(bin|pt|pth|ckpt|npy|npz)(?=$|\.index\.)", ".safetensors", text)
            text = re.sub(r"^pytorch_model", "model", text) if text != name.name else text
        return name.with_name(text)

    def _updated(self, index: Index, result: Result) -> dict[str, Any]:
        """With the new size, and the new names of files and tensors."""
        files = {file: str(self._renamed(Name(file))) for file in index.shards}
        before = {s.name: s.contents.tensors for m in self.folder.models for s in m.shards}
        places = {name: files[file] for name, file in index.document["weight_map"].items()}
        stored = {tensor.name for shard in index.shards.values() for tensor in before[shard]}
        outcomes = {file: result.outcomes[shard] for file, shard in index.shards.items()}
        written = {t.name: files[file] for file, done in outcomes.items() for t in done.tensors}
        places = {
            name: file for name, file in places.items() if name in written or name not in stored
        }
        places |= {name: file for name, file in written.items() if name not in stored}
        total = sum(size_of(piece) for done in outcomes.values() for piece in done.written)
        metadata = (index.document.get("metadata") or {}) | {"total_size": total}
        return index.document | {"metadata": metadata, "weight_map": places}


def _spare_variants(names: Iterable[Name], policy: Policy) -> set[Name]:
    """Variants whose type would change, where the folder has a better source for the result."""
    groups = defaultdict(list)
    for name in names:
        match = VARIANT.search(name.name)
        stem = name.with_name(SHARD_NUMBER.sub("", VARIANT.sub("", name.name)))
        groups[stem].append((name, BY_NAME.get(match[1]) if match else None))

    def changes(variant: Format | None) -> bool:
        return bool(variant and (policy.scaled or policy.target_of(variant)))

    spare = set()
    for files in groups.values():
        best = max(files, key=lambda f: (not changes(f[1]), f[1].mantissa_bits if f[1] else 0))[1]
        spare |= {name for name, variant in files if changes(variant) and variant is not best}
    return spare


def _overall(verdicts: Mapping[Name, Verification]) -> Verification:
    """The worst verdict among a folder's models."""
    if len(verdicts) < 2:
        return next(iter(verdicts.values()), Verification("skipped", "it has no config.json"))
    worst = verdicts[name := worst_of(verdicts)]
    outputs = [
        replace(d, name=str(n.parent / d.name)) for n, v in verdicts.items() for d in v.outputs
    ]
    return replace(worst, reason=worst.reason and f"{name.parent}: {worst.reason}", outputs=outputs)


def _main_type(decisions: Iterable[Decision], *, after: bool) -> Format | None:
    """The float format of 16 bits or more that most values had, or that most were converted to."""
    elements = Counter[Format]()
    for decision in decisions:
        format = BY_NAME.get(decision.after if after else decision.before)
        if format and format.is_float and format.bits > 8 and (decision.converted or not after):
            elements[format] += decision.elements
    return max(elements, key=lambda format: (elements[format], format.name), default=None)


def _configured(config: Config, decisions: list[Decision], verdict: Verdict) -> tuple[Config, str]:
    """The configuration with the type to compute in, and what to tell the user of it."""
    stated, target = stated_type(config), _main_type(decisions, after=True)
    # Without a stated type, loaders would take that of the first tensor.
    old = stated or _main_type(decisions, after=False) or FLOAT32
    kept = config if stated else with_type(config, old)
    if verdict.obstacle:
        return kept, f"keeps {old}: {verdict.obstacle}. The verdict is on the stored weights alone."
    if target is None or target is old:
        return kept, ""
    wide = [(d.name, d.cause.kind) for d in decisions if d.cause and not d.converted]
    # A run may never touch a value that loading made infinite, such as one row of an embedding.
    if verdict.computes and all(kind is not Why.OVERFLOW for _, kind in wide):
        return with_type(config, target), f"now says {target}, which the run computed in."
    harmless = (Why.KEEP, Role.VARIANCE, *[Why.UNDERFLOW] * (target is not FLOAT16))
    if target.bits == 16 and (harmed := [name for name, kind in wide if kind not in harmless]):
        cause = f"loading in {target} could damage {listed(harmed)}"
    elif target is FLOAT16:
        cause = f"no run has shown that the model can compute in {target}"
    else:
        return with_type(config, target), ""
    return kept, (
        f'keeps {old}, as {cause}. To load it so all the same, pass dtype="{target}" to '
        "from_pretrained, and check its outputs."
    )
