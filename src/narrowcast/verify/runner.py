"""What the verifier asks of a file format that can be run."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol, Self

import numpy as np

from narrowcast.ir.graph import Graph, Node, Role, Value
from narrowcast.options import OutputKind
from narrowcast.planning.plan import Plan
from narrowcast.results import ProviderRun
from narrowcast.storage.tensor import Array
from narrowcast.verify.workloads.episodes import Feeds, Original, Result

ELEMENT_WORK = 10  # multiply-adds take about as long as writing one element


class RunMode(Enum):
    """How a plan is run."""

    EMULATED = auto()  # rounding after every operator, and summing as the device does
    NARROW_SUMS = auto()  # the same, on a device that keeps its sums in 16 bits
    PLAIN = auto()  # loaded as a user does, with the runtime's optimizations, on the CPU
    PROVIDER = auto()  # on the real device that the user named


class Selection(NamedTuple):
    """A ranking, threshold or random draw, whose result can differ however small the error is.

    A converted model goes on with the original's result, so that what follows stays comparable.
    Its scores, and how often its own result differs, are judged instead.
    """

    name: str
    scores: list[Value]
    results: list[Value]
    axis: int | None = None  # of the scores, if the one result holds indices along it
    peaks: bool = False  # whether it compares a map with its own maximum, its two scores
    random: bool = False


def score_key(selection: int, slot: int) -> str:
    """In `Result.inner`. Selections go by number, as conversions may rename their values."""
    return f"{selection} score {slot}"


def result_key(selection: int, slot: int) -> str:
    return f"{selection} result {slot}"


class Call(NamedTuple):
    feeds: Feeds
    reference: Result | None = None  # whose selections to go on with
    key: Hashable = None  # calls with the same key have the same feeds and reference


# Runs calls that do not depend on each other. Raises `CannotRun`.
type Program = Callable[[Sequence[Call]], list[Result]]


class Runner(Protocol):
    """What the judge needs."""

    @property
    def graph(self) -> Graph: ...

    @property
    def selections(self) -> Sequence[Selection]: ...

    @property
    def output_kinds(self) -> Mapping[str, OutputKind]:
        """What the loader knows its outputs to be."""

    def load(self, plan: Plan, mode: RunMode, *, sampled: bool = False) -> Program:
        """With `sampled`, results hold some elements of every inner value."""


class GraphRunner(Runner, Original, Protocol):
    """Of a model with nodes, whose workload is made from its graph."""

    method: str  # how `RunMode.EMULATED` runs a model, for reports

    def modes(self, plan: Plan) -> Sequence[RunMode]:
        """Those that can run the plan here, `EMULATED` first."""

    def on_provider(self, plan: Plan, feeds: Feeds, before: Self) -> ProviderRun | None:
        """What the user's provider, if any, does with the plan and with the model `before`."""


def work_of(graph: Graph, sizes: Mapping[str, int]) -> float:
    """About how many multiply-adds a call takes whose values have these sizes."""
    return ELEMENT_WORK * sum(sizes.values()) + sum(
        sizes.get(node.outputs[0].key, 0) * terms_of(node, lambda v: sizes.get(v.key, v.size))
        for node in graph.nodes
        if node.role is Role.PRODUCT and node.outputs
    )


def terms_of(product: Node, size: Callable[[Value], int]) -> float:
    """Of each of its sums. If the graph does not say, the sizes do: M*K times K*N, over M*N."""
    factors = math.prod(map(size, product.data[:2]))
    return product.terms or math.sqrt(factors / max(size(product.outputs[0]), 1)) or 1


def finite_peak(values: Array) -> float:
    sizes = np.abs(values if values.dtype == np.float32 else values.astype(np.float64))
    return float(sizes.max(initial=0, where=np.isfinite(sizes)))
