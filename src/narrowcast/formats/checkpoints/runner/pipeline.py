"""A checkpoint as a graph and a plan, before the judge and the allocator of every format."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from narrowcast.formats.checkpoints import kinds
from narrowcast.formats.checkpoints.config import CONFIG, read_json
from narrowcast.formats.checkpoints.folder import ShardedModel
from narrowcast.formats.checkpoints.runner.architecture import Architecture
from narrowcast.formats.checkpoints.runner.runner import TransformersRunner
from narrowcast.formats.checkpoints.scaled.layers import alike_group
from narrowcast.ir.graph import Graph, TypeVariable, Value
from narrowcast.numeric.encodings import SCALED, Encoding
from narrowcast.numeric.formats import BY_NAME
from narrowcast.options import Options
from narrowcast.planning.plan import Plan
from narrowcast.planning.representability import ALMOST_NOTHING
from narrowcast.reasons import Reason
from narrowcast.results import Decision, Verification
from narrowcast.storage.names import variant_of
from narrowcast.verify import lossy
from narrowcast.verify.allocator import allocate
from narrowcast.verify.judge import Judge
from narrowcast.verify.runner import RunMode
from narrowcast.verify.scoring import Scorer
from narrowcast.verify.trials import Trial
from narrowcast.verify.units import Units
from narrowcast.verify.verification import verdict
from narrowcast.verify.workloads.episodes import CannotRun

LOADED_FILES = {".safetensors": "model", ".bin": "pytorch_model"}


class Pipeline:
    """`files` are the written shards, and `decisions` are on the tensors that were converted."""

    def __init__(
        self,
        architecture: Architecture,
        source: ShardedModel,
        files: Sequence[Path],
        decisions: Sequence[Decision],
        options: Options,
    ) -> None:
        if not (weights := next(filter(_is_loaded, files), None)):
            raise CannotRun(f"transformers does not look for weights in {files[0].name!r}")
        checks, policy, home = options.checks, options.policy, source.shards[0].path.parent
        graph = _graph(source, decisions)
        self.runner = runner = TransformersRunner(architecture, graph, home, weights, checks)
        self._files, self._progress, self._plan = files, options.progress, Plan(graph, policy, {})
        self._scorer: Scorer
        if encoding := lossy.encoding_of(policy):
            episodes = lossy.pooled(runner.episodes)
            self._scorer = lossy.LossyScorer(runner, episodes, checks, encoding)
        else:
            episodes, tolerance = runner.episodes, checks.tolerance_for(policy.targets.values())
            self._scorer = Scorer(runner, episodes, checks, tolerance, wide=True)
        self.is_lossy, self._trials = bool(encoding), [Trial(e, RunMode.PLAIN) for e in episodes]

    def verdict(self) -> Verification:
        """On the folder as it is now, on the user's samples and on the built-in ones."""
        self._judge = Judge(self.runner, self._scorer)  # a judge would remember its earlier runs
        origins = [episode.origin for episode in self.runner.episodes]
        found = verdict(self._judge, self._plan, self._trials)
        return replace(found, batches=origins.count(origins[0]), steps=0)

    def repair(self) -> dict[str, Reason]:
        """After a verdict that failed: the tensors that must stay wide, if that can help."""
        start, judge = self._plan, self._judge
        if any(found.problem for found in judge.differences(start, self._trials)):
            return {}
        shards = [kinds.read(path, Options()) for path in self._files]
        written = ShardedModel(shards, read_json(self._files[0].with_name(CONFIG)))
        self.runner.decoded = {t.name: t for t in written.seen_through().tensors}
        trials = [replace(trial, mode=RunMode.EMULATED) for trial in self._trials]
        # The loader adds errors of its own, by computing in 16 bits or rounding activations.
        share = min(judge.error(start, trials) / judge.error(start, self._trials), 1)
        trials = [replace(trial, allowance=share or 1) for trial in trials]
        units = Units(start, {}, lambda choices, _: replace(start, choices=choices))
        plan = allocate(units, judge, trials, self._progress)
        if 1 - plan.size < ALMOST_NOTHING * (1 - start.size):
            return {}
        self._plan = plan
        return {v.name: reason for v in plan.graph.variables if (reason := plan.reason(v))}


def _is_loaded(file: Path) -> bool:
    """Whether `from_pretrained` finds the file, by its name or through an index."""
    stem, label = LOADED_FILES.get(file.suffix), f".{variant_of(file.name)}".rstrip(".")
    index = file.with_name(f"{stem}{file.suffix}.index{label}.json")
    return file.name == f"{stem}{label}{file.suffix}" or index.exists()


def _graph(source: ShardedModel, decisions: Sequence[Decision]) -> Graph:
    """Each converted tensor may have its new encoding or its old one."""
    graph, names = Graph({}), source.names
    values = {t.name: graph.add_stored(Value(t.name, t.format, tensor=t)) for t in source.tensors}
    groups: dict[object, TypeVariable] = {}
    for decision in decisions:
        value = values[names[decision.name]]
        old = value.tensor and value.tensor.format
        assert old
        new = SCALED.get(decision.after) or Encoding(BY_NAME[decision.after])
        value.variable = variable = TypeVariable(
            "tensor", value.name, old, new.format, value=value, encodings=(new, Encoding(old))
        )
        graph.variables.append(variable)
        if new.block:
            graph.tie(groups.setdefault(alike_group(value.name), variable), variable)
    return graph
