"""What the user asked for, checked once, in one group for each layer."""

import math
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy.typing as npt
from msgspec import Struct

from narrowcast.errors import InputError, UsageError
from narrowcast.numeric.formats import (
    BFLOAT16,
    FLOAT32,
    FORMATS,
    INT64,
    Format,
    format_of,
    refuse_quantization,
)
from narrowcast.numeric.modes import Mode, Overflow, Rounding
from narrowcast.results import Decision, Rewrite
from narrowcast.storage.progress import Progress, silent

if TYPE_CHECKING:
    from concurrent.futures import Executor

type Sample = Path | Mapping[str, npt.ArrayLike] | npt.NDArray[Any]
type Targets = Mapping[Format, Format]  # from a source format to the one that it should become
type Measure = Callable[
    [Mapping[str, Any], Mapping[str, Any]], float
]  # original, converted outputs
Io = Literal["keep", "state", "convert"]
OutputKind = Literal[
    "features",
    "classes",
    "tokens",
    "scores",
    "labels",
    "boxes",
    "columns",
    "level",
    "sound",
    "state",
]

DEFAULT_TOLERANCE, BFLOAT16_TOLERANCE = 1e-2, 5e-2


def parse_targets(specs: Iterable[object]) -> Targets:
    """Read `TYPE` and `FROM:TYPE` entries. `keep` gives no target at all."""
    general: dict[Format, Format] = {}
    specific: dict[Format, Format] = {}
    for spec in specs:
        if isinstance(spec, str) and spec.lower() == "keep":
            continue
        if isinstance(spec, str) and ":" in spec:
            source, target = map(format_of, spec.split(":", 1))
            chosen, sources = specific, [source]
        else:
            target = format_of(spec)
            # 8-bit floats are the codes of a quantized model: they move only when named.
            floats = [format for format in FORMATS if format.is_float and format.bits > 8]
            chosen, sources = general, floats if target.is_float else [INT64]
        for source in sources:
            refuse_quantization(source, target)
            if chosen.setdefault(source, target) is not target:
                raise UsageError(
                    f"two targets for {source}: {chosen[source]} and {target}; give one"
                )
    return general | specific


class Overrides(Struct, frozen=True, kw_only=True):
    """The user's say on single nodes and tensors."""

    keep: tuple[str, ...] = ()
    keep_op: tuple[str, ...] = ()
    force: tuple[str, ...] = ()
    plan: tuple[Decision, ...] | None = None  # the decisions of a report, to replay
    rewrites: tuple[Rewrite, ...] = ()  # and its rewrites
    overridable: tuple[str, ...] = ()  # and the inputs on whose defaults it does not rely
    parts: Mapping[str, Overrides] = {}  # a folder's plan, by model


class Policy(Struct, frozen=True, kw_only=True):
    """What to convert, to what, and for which device. This is all that planning gets."""

    targets: Targets = {}
    scaled: str | None = None  # the name of a scaled encoding, for a checkpoint's linear layers
    dequantize: bool = False
    rounding: Rounding = "nearest-even"
    overflow: Overflow | None = None  # None: what does not fit stays wide
    seed: int = 0
    io: Io = "keep"
    weights_only: bool = False
    device: str = "cuda"
    opset: int | None = None  # how far a model's opset may be raised
    overrides: Overrides = Overrides()

    def __post_init__(self) -> None:
        Mode(self.rounding, self.overflow or "raise")
        if self.dequantize and not (self.scaled or FLOAT32 in self.targets):
            raise UsageError("--dequantize needs a float type for all weights, as in --to bfloat16")
        if self.io not in get_args(Io):
            raise UsageError(f"unknown io {self.io!r}; choose from {', '.join(get_args(Io))}")

    def target_of(self, source: Format | None) -> Format | None:
        """The format that `source` should become, or None if it is to stay."""
        target = self.targets.get(source) if source else None
        return None if target is source else target


class Checks(Struct, frozen=True, kw_only=True):
    """How a result is verified, or two models compared."""

    verify: bool = True
    inputs: tuple[Sample, ...] = ()
    tolerance: float | None = None
    tolerances: Mapping[str, float] = {}  # for single outputs
    measure: Measure | None = None
    output_kinds: Mapping[str, OutputKind] = {}  # by glob
    input_kinds: Mapping[str, str] = {}
    input_shapes: Mapping[str, tuple[int | str, ...]] = {}  # a word stands for a size that varies
    provider: str | None = None
    libraries: tuple[Path, ...] = ()  # of custom operators
    trace: bool = False  # also record each node's range and error, for a page
    # Set where models share the inputs: a file that does not suit this one is then passed over.
    # It is called for each file with the sample that holds it, its name, and why it is unsuited.
    on_sample: Callable[[Sample, str, InputError | None], None] | None = None

    def __post_init__(self) -> None:
        for tolerance in (self.tolerance or 0, *self.tolerances.values()):
            if not 0 <= tolerance < math.inf:
                raise UsageError(f"the tolerance must be finite and not negative, not {tolerance}")
        for kind in self.output_kinds.values():
            if kind not in (kinds := get_args(OutputKind)):
                raise UsageError(f"unknown kind of output {kind!r}; choose from {', '.join(kinds)}")

    @property
    def is_specific(self) -> bool:
        """Whether the user said how to verify, so that not verifying would ignore them."""
        said = self.inputs or self.measure or self.output_kinds or self.tolerances
        return bool(said or self.input_kinds or self.input_shapes) or self.tolerance is not None

    def tolerances_of(self, names: Iterable[str]) -> dict[str, float]:
        """The tolerances that the user gave some of these outputs."""
        names = list(names)
        return {
            name: tolerance
            for glob, tolerance in self.tolerances.items()
            for name in matching([glob], names, "--tolerance")
        }

    def tolerance_for(self, formats: Iterable[Format | None]) -> float:
        """The user's tolerance, or else the one that suits the coarsest of the formats."""
        if self.tolerance is not None:
            return self.tolerance
        return BFLOAT16_TOLERANCE if BFLOAT16 in formats else DEFAULT_TOLERANCE


class TensorOptions(Struct, frozen=True, kw_only=True):
    """What only tensor files take."""

    layout: str | None = None
    dtype: Format | None = None  # of a raw buffer or a void .npy
    shape: tuple[int, ...] | None = None  # of a raw buffer
    executor: Executor | None = None
    safetensors: bool = False  # write a folder's PyTorch files as safetensors


class Options(Struct, frozen=True, kw_only=True):
    """What a file format gets. It hands each layer below it the group that the layer uses."""

    policy: Policy = Policy()
    checks: Checks = Checks()
    tensors: TensorOptions = TensorOptions()
    accumulate: Format | None = None  # of TOSA's sums
    data_files: Mapping[Path, str] = {}  # new places of ONNX external data
    variant: bool = False  # keep a folder's models, and add the results beside them
    overwrite: bool = False
    progress: Progress = silent


def matching(globs: Iterable[str], names: Iterable[str], option: str) -> set[str]:
    """The names that match any glob. A glob that matches nothing is a mistake, so it is refused."""
    known, found = set(names), set[str]()
    for glob in globs:
        hits = {name for name in known if name == glob or fnmatchcase(name, glob)}
        if not hits:
            raise InputError(
                f"{option} {glob!r} matches nothing; `inspect` and --report list the names"
            )
        found |= hits
    return found
