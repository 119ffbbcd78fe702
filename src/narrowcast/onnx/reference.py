"""The original model's results on sample inputs, and how far another model is from them."""

import time
from collections.abc import Collection
from functools import cached_property
from typing import Any, Literal

import numpy as np

from narrowcast.numeric.formats import Format
from narrowcast.onnx.choices import choices, results, scores
from narrowcast.onnx.description import Description
from narrowcast.onnx.inputs import model_inputs, read_test_data
from narrowcast.onnx.model import Model
from narrowcast.onnx.probes import only_rearranged
from narrowcast.onnx.runtime import Endless, RunFailure
from narrowcast.onnx.trial import Result, Trial, for_trials
from narrowcast.options import Options
from narrowcast.precision import made_up
from narrowcast.precision.graph import Node, Value
from narrowcast.precision.metrics import Array, difference, worst_by_name
from narrowcast.precision.samples import Feeds, Input, read_samples
from narrowcast.precision.verification import CannotRun
from narrowcast.results import Difference

# A made-up input, or rounding, may send a loop on for ever.
LOOP_SECONDS = 5
WEIGHTS_PER_SECOND = 1e6  # larger models get more time
PATIENCE = 20  # times the reference's time, for a converted model

Run = tuple[Feeds, Result]
Key = tuple[int, str]  # a value's body and name, which a conversion leaves as they are


class Reference:
    """Runs the model when it is made, with 16-bit rounding in the `rounded` formats."""

    def __init__(self, model: Model, options: Options, rounded: Collection[Format]) -> None:
        self.description, self.rounded, self.options = for_trials(model), rounded, options
        self.choosers = choices(self.description)
        self.inputs: Literal["given", "made-up"] = "given" if options.inputs else "made-up"
        self.seconds = 0.0  # of the slowest run
        self.loops = any(node.op == "Loop" for node in self.description.graph.nodes)
        wanted = model_inputs(self.description)
        given = read_samples(options.inputs, wanted, lambda path: read_test_data(path, wanted))
        for peaks in (True, False):  # a model that trips over the probes may still run
            cause = f"onnxruntime cannot load {model.name}"
            try:
                trial = Trial(self.description, rounded, choosers=self.choosers, peaks=peaks)
                cause = f"{model.name} does not run on the given inputs"
                if not given:
                    cause = f"{model.name} takes no made-up inputs, so it needs --inputs"
                runs = self._run(trial, given) if given else self._run_made_up(trial, wanted)
            except RunFailure as error:
                if isinstance(error, Endless) or not peaks:
                    raise CannotRun(f"{cause}: {error}") from error
            else:
                break
        self.batches, self.results = [feeds for feeds, _ in runs], [result for _, result in runs]
        if all(map(_only_nan, self.results)):
            raise CannotRun(f"{model.name} gives nothing but NaN on the {self.inputs} inputs")

    def _run(self, trial: Trial, batches: list[Feeds], seconds: float | None = None) -> list[Run]:
        runs = []
        for number, feeds in enumerate(batches):
            self.options.progress("Running the original", number, len(batches))
            start = time.perf_counter()
            runs.append((feeds, trial.run(feeds, None, seconds)))
            self.seconds = max(self.seconds, time.perf_counter() - start)
        return runs

    def _run_made_up(self, trial: Trial, wanted: list[Input]) -> list[Run]:
        """The first inputs that the model takes, or the next if those give NaN."""
        weights = sum(v.tensor.count for v in self.description.graph.stored if v.tensor)
        seconds = LOOP_SECONDS + weights / WEIGHTS_PER_SECOND if self.loops else None
        with_nan: list[Run] = []
        failures = []
        for batches in made_up.attempts(wanted):
            runs = []
            for feeds in batches:
                try:
                    runs += self._run(trial, [feeds], seconds)
                except Endless:
                    raise
                except RunFailure as error:
                    failures.append(error)
            if runs and not any(_has_nan(result) for _, result in runs):
                return runs
            if runs and with_nan:
                break
            with_nan = with_nan or runs
        if not with_nan:
            raise failures[0] if failures else RunFailure("they would be too large")
        return with_nan

    def peaks(self) -> dict[Key, float]:
        """The largest finite magnitude of each float value, input and output."""
        graph, found = self.description.graph, dict[Value, float]()
        for feeds, result in zip(self.batches, self.results, strict=True):
            seen = {value: numbers[:1] for value, numbers in result.probed.items()}
            seen |= {value: feeds[value.name] for value in graph.inputs}
            seen |= {
                p.value: result.outputs[p.value.name] for p in graph.outputs if p.value not in seen
            }
            for value, array in seen.items():
                if value.format and isinstance(array, np.ndarray):
                    found[value] = max(found.get(value, 0.0), _peak(array))
        for value in graph.values():
            if value.node and only_rearranged(value) and value.node.data[0] in found:
                found.setdefault(value, found[value.node.data[0]])
        return {key_of(self.description, value): peak for value, peak in found.items()}

    def trial(self, other: Description, **settings: Any) -> Trial:
        """A trial of another model that follows this one's choices, if it makes the same ones."""
        theirs = choices(other)
        alike = list(map(_outline, theirs)) == list(map(_outline, self.choosers))
        return Trial(other, choosers=theirs if alike else (), follow=True, **settings)

    def differences(self, trial: Trial, expected: list[Result] | None = None) -> list[Difference]:
        found = []
        labels = [f"{node.name} (scores)" for node in self.choosers for _ in scores(node)]
        for feeds, wanted in zip(self.batches, expected or self.results, strict=True):
            got = trial.run(feeds, wanted, self.patience)
            names = wanted.outputs if wanted.outputs.keys() <= got.outputs.keys() else got.outputs
            pairs = zip(names, wanted.outputs.items(), strict=False)
            found += [difference(name, got.outputs[theirs], x) for theirs, (name, x) in pairs]
            found += [
                difference(*triple)
                for triple in zip(labels, got.scores, wanted.scores, strict=False)
            ]
        return worst_by_name(found)

    @property
    def patience(self) -> float | None:
        return LOOP_SECONDS + PATIENCE * self.seconds if self.loops else None

    def local_errors(self, other: Description, **settings: Any) -> dict[Key, float]:
        """The relative error of each inner value that has the same name in both models."""
        try:
            ours = self._samples
            theirs = self._sampled(other, self.trial(other, sampled=True, **settings))
        except RunFailure:
            return {}
        return {key: _local_error(theirs[key], ours[key]) for key in ours if key in theirs}

    @cached_property
    def _samples(self) -> dict[Key, Array]:
        trial = Trial(self.description, self.rounded, sampled=True)
        return self._sampled(self.description, trial)

    def _sampled(self, description: Description, trial: Trial) -> dict[Key, Array]:
        pairs = zip(self.batches, self.results, strict=True)
        runs = [trial.run(feeds, result, self.patience).probed for feeds, result in pairs]
        found = {value: np.concatenate([run[value] for run in runs]) for value in runs[0]}
        return {key_of(description, value): numbers for value, numbers in found.items()}


def key_of(description: Description, value: Value) -> Key:
    return description.made[value].body, value.name


def _outline(node: Node) -> tuple[str, int, int]:
    return node.op, len(scores(node)), len(results(node))


def _is_float_array(output: object) -> bool:
    return isinstance(output, np.ndarray) and output.dtype.kind == "f" and output.size > 0


def _has_nan(result: Result) -> bool:
    return any(_is_float_array(x) and np.isnan(x).any() for x in result.outputs.values())


def _only_nan(result: Result) -> bool:
    return all(_is_float_array(x) and np.isnan(x).all() for x in result.outputs.values())


def _peak(array: Array) -> float:
    sizes = np.abs(array.astype(np.float64))
    return float(sizes.max(initial=0, where=np.isfinite(sizes)))


def _local_error(got: Array, expected: Array) -> float:
    usable = np.abs(expected) < 1e30  # not where a mask has been added
    error = difference("", got[usable], expected[usable]).error
    return error if np.any(expected[usable]) or np.isnan(got[usable]).any() else min(error, 0.0)
