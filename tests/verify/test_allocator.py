"""The allocator, on a graph whose errors are given by a table and not by a runtime."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from narrowcast.ir.graph import Graph, Role, Value
from narrowcast.numeric.encodings import SCALED
from narrowcast.numeric.formats import FLOAT16, FLOAT32
from narrowcast.options import Policy
from narrowcast.planning.analysis import Analysis
from narrowcast.planning.planner import Planner
from narrowcast.reasons import Why
from narrowcast.storage.tensor import Tensor
from narrowcast.verify import allocator
from narrowcast.verify.trials import Trial
from narrowcast.verify.units import Units
from narrowcast.verify.workloads.episodes import Episode, Result, Step


def chain(length, operators=("MatMul",)):
    graph = Graph({FLOAT32: FLOAT16})
    value = graph.add_input(Value("x", FLOAT32))
    for index in range(length):
        tensor = Tensor(f"w{index}", FLOAT32, (8, 8), np.ones(64, "f4").tobytes())
        weight = graph.add_stored(Value(tensor.name, FLOAT32, tensor=tensor))
        node = graph.add_node(f"n{index}", operators[index % len(operators)], Role.PRODUCT)
        variable = graph.add_variable(node, "T", FLOAT32)
        node.read(value, variable), node.read(weight, variable)
        value = node.write(Value(f"v{index}", FLOAT32), variable)
    graph.add_output(value)
    return graph


class Table:
    """Stands in for the judge. Each trial has the error that converting each name adds."""

    scorer = SimpleNamespace(tolerance=0.01)

    def __init__(self, *errors, jumps=(), binding=True):
        episodes = (Episode("given", [Step({}, Result({}))]) for _ in errors)
        trials = (Trial(episode, binding=binding) for episode in episodes)
        self.errors, self.jumps, self.plans = dict(zip(trials, errors, strict=True)), jumps, set()

    def error(self, plan, trials):
        self.plans.add(plan.key)
        scales = {
            v.name: plan.encodings[v].tolerance / v.encodings[0].tolerance
            for v in plan.graph.variables
            if plan.converts(v)
        }
        # A narrow node rounds its weight, however that is stored.
        scales = {f"w{name[1:]}": 1 for name in scales if name[0] == "n"} | scales
        tables = (self.errors[trial] for trial in trials)
        return max(math.hypot(*(t[n] * scales[n] for n in t if n in scales)) for t in tables)

    def worst(self, plan, trials):
        return max(trials, key=lambda trial: self.error(plan, [trial]))

    def local_errors(self, plan, trial):
        return {value: 0.5 for value in plan.graph.values() if value.name in self.jumps}


def allocated(judge, graph, progress=lambda *_: None, **policy):
    planner = Planner(Analysis(graph, Policy(targets={FLOAT32: FLOAT16}, **policy)))
    units = Units(planner.plan(), {}, lambda choices, _: planner.plan(choices))
    return allocator.allocate(units, judge, list(judge.errors), progress)


def widened(judge, length=64, operators=("MatMul",), **settings):
    plan = allocated(judge, chain(length, operators), **settings)
    return {v.name for v, choice in plan.choices.items() if choice.reason.kind is Why.TOLERANCE}


def test_a_plan_within_the_margin_takes_one_run():
    judge = Table({"n3": 0.65})
    assert (widened(judge), len(judge.plans)) == (set(), 1)


@pytest.mark.parametrize("error", [0.8, 3, math.inf])
def test_one_node_is_found_and_its_weight_stays_narrow(error):
    assert widened(Table({"n37": error})) == {"n37"}


def test_a_weight_that_matters_is_wide_with_its_reader():
    assert widened(Table({"w37": 3})) == {"w37", "n37"}


def test_weights_stay_narrow_as_far_as_the_margin():
    errors = {f"{kind}{i}": size for i in range(64) for kind, size in (("n", 3), ("w", 0.06))}
    assert not any(name.startswith("w") for name in widened(Table(errors)))


def test_a_jump_in_the_error_is_suspected_first(monkeypatch):
    monkeypatch.setattr(allocator, "MOST_RUNS", 2)
    assert widened(Table({"n700": 3}, jumps=["v700"]), 1000) <= {"n699", "n700"}


def test_each_trial_that_misses_gets_a_round():
    assert widened(Table({"n5": 3}, {"n50": 2})) == {"n5", "n50"}


def test_a_near_miss_that_no_measurement_explains_is_not_chased():
    spread = {f"n{index}": 0.1 for index in range(64)}
    assert widened(Table({"n5": 3}, spread)) == {"n5"}


def test_errors_that_do_not_add_up_are_not_put_where_there_are_none():
    class Chaotic(Table):
        """The fault is in the last layer, and shows more the more else is narrow."""

        def error(self, plan, trials):
            return super().error(plan, trials) * (1 + sum(map(plan.converts, nodes)) / 8)

    graph = chain(64)
    nodes = [variable for variable in graph.variables if variable.node]
    plan = allocated(Chaotic({"n63": 0.5}), graph)
    assert not plan.converts(nodes[63]) and all(map(plan.converts, nodes[:48]))


def test_an_error_in_every_block_is_traced_to_its_operator():
    errors = {f"n{index}": 2 for index in range(2, 64, 4)}
    assert widened(Table(errors), operators=("MatMul", "Gemm", "Conv", "Einsum")) == errors.keys()


def test_an_even_error_gets_just_the_dose_that_it_needs():
    assert 32 < len(widened(Table({f"n{index}": 0.125 for index in range(64)}))) <= 38


def test_an_error_that_no_option_removes_is_set_aside():
    assert widened(Table({"x": 0.8, "n5": 3, "n50": 0.1}), io="convert") == {"n5"}


@pytest.mark.parametrize("binding", [True, False])
def test_nothing_is_spent_on_a_trial_that_no_plan_passes(binding):
    judge = Table({"x": 2, "n5": 3}, binding=binding)
    assert (widened(judge, io="convert"), len(judge.plans)) == (set(), 3)


def test_each_weight_gets_the_narrowest_encoding_that_the_error_allows():
    graph = chain(8)
    for value in graph.stored:
        value.variable.encodings = SCALED["mxfp4"], SCALED["mxfp8"], *value.variable.encodings
    plan = allocated(Table({"w1": 1, "w6": 20}), graph, weights_only=True)
    chosen = {d.name: d.after for d in plan.decisions({}) if d.kind == "tensor"}
    assert chosen == dict.fromkeys(chosen, "mxfp4") | {"w1": "mxfp8", "w6": "float16"}


@pytest.mark.parametrize("seed", range(20))
def test_any_errors_end_within_the_margin_in_few_runs(seed):
    random = np.random.default_rng(seed)
    names = [f"{kind}{index}" for kind in "nw" for index in range(300)]
    sizes = (np.exp(random.normal(-5, random.uniform(0.5, 3), len(names))) for _ in range(3))
    judge = Table(*(dict(zip(names, errors, strict=True)) for errors in sizes))
    plan = allocated(judge, chain(300))
    assert len(judge.plans) < 3 * allocator.MOST_RUNS
    assert judge.error(plan, judge.errors) <= allocator.MARGIN


def test_progress_shows_the_error_and_the_size():
    stages = []
    widened(Table({"n37": 3}), progress=lambda stage, *_: stages.append(stage))
    assert stages[0] == "Repairing: error 0.03 at 50% of the size"
