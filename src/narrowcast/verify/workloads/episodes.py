"""What a workload is: runs of the original model, recorded so that a result can repeat them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol, TypeGuard

import numpy as np
from msgspec import Struct

from narrowcast.ir.graph import Graph, Value
from narrowcast.storage.tensor import Array

type Feeds = dict[str, Array]
type Dims = tuple[int | str, ...]  # an axis that may vary has a label, which may be empty
type Origin = Literal["given", "synthetic", "stress"]


class CannotRun(Exception):
    """A model does not run here. The message says why."""


class Endless(CannotRun):
    """A run took too long. Synthetic inputs, or rounding, may send a loop on for ever."""


def holds_floats(output: object) -> TypeGuard[Array]:
    """To NumPy, bfloat16 and the 8-bit floats are of the kind "V"."""
    return isinstance(output, np.ndarray) and output.dtype.kind in "fV"


class Input(Struct, frozen=True, eq=False):
    """What a model asks of one input."""

    value: Value
    dtype: np.dtype[Any]
    dims: Dims | None
    scaling: tuple[Array, Array] | None = None  # a mean and a deviation that the graph lacks

    @property
    def name(self) -> str:
        return self.value.name


class Result(Struct, frozen=True):
    """What one call of a model gave. Inner values go by their `Value.key`."""

    outputs: Mapping[str, Any]
    inner: Mapping[str, Array] = {}  # the scores and results of choices
    peaks: Mapping[str, float] = {}  # the largest finite magnitudes
    sizes: Mapping[str, int] = {}  # elements
    samples: Mapping[str, Array] = {}  # a few elements of each value
    work: float = 0  # about how many multiply-adds it took, for budgets that need no clock


class Original(Protocol):
    """The model to be converted, as a workload sees it."""

    @property
    def graph(self) -> Graph: ...

    @property
    def inputs(self) -> Sequence[Input]: ...

    @property
    def path(self) -> Path | None:
        """Its file. Tokenizers, configs and the other models of an export lie near it."""

    @property
    def metadata(self) -> Mapping[str, str]:
        """What its exporter noted in the file, such as a sample rate."""

    def run(self, feeds: Feeds) -> Result:
        """Raises `CannotRun`."""

    def sibling(self, path: Path) -> Sibling:
        """Another model of the same file format, such as the encoder beside a decoder."""

    def read_test_data(self, path: Path) -> Mapping[str, Array] | None:
        """The inputs in a file or folder of the format's own kind of test data, if it is one."""


class Sibling(Original, Protocol):
    def close(self) -> None:
        """Free its memory."""


class Step(Struct, frozen=True):
    """One call. A converted model gets the same feeds, but its own outputs for `fed_back`."""

    feeds: Feeds
    result: Result
    fed_back: Mapping[str, tuple[int, str]] = {}  # input: step, output

    @property
    def has_nan(self) -> bool:
        return any(np.isnan(x).any() for x in self.result.outputs.values() if holds_floats(x))


class Episode(Struct, frozen=True):
    """One use of a model: a single call, or many that pass state on."""

    origin: Origin
    steps: Sequence[Step]
    allowance: float = 1  # times the tolerance; more for inputs past what the model may be for

    @property
    def work(self) -> float:
        return sum(step.result.work for step in self.steps)
