"""What a job found and did, as plain data. `narrowcast.report` renders it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from narrowcast.reasons import Reason

CENTERED_ALLOWANCE = 3  # the centered error may be this many times the tolerance
# In place of a measure, where a run went on with the original's choice and so cannot differ
TAKEN_OVER = "judged by the scores and choices behind it"


class Decision(Struct):
    """The type given to one stored tensor, one type variable of a node, or one input or output."""

    kind: Literal["tensor", "node", "input", "output"]
    name: str
    before: str
    after: str
    cause: Reason | None = None  # why it kept its type, or why it moved against the rules
    op: str = ""
    variable: str = ""  # which of the node's types, such as T1
    elements: int = 0  # of a stored tensor
    heavy: bool = False  # a MatMul-like node
    traffic: int = 0  # bytes of activations that a node reads and writes in this type, at `before`
    error: float | None = None  # relative L2, of a converted tensor in a file of weights

    @property
    def reason(self) -> str:
        return str(self.cause or "")

    @property
    def converted(self) -> bool:
        return self.before != self.after


class Rewrite(Struct, frozen=True):
    """A change to a graph that leaves its function as it is, and makes 16 bits safe or cheap."""

    kind: str
    subject: str  # the name of the value that it is anchored at
    figure: float | None = None  # such as a scale

    @property
    def phrase(self) -> str:
        """What it does, for a reader who does not know the kinds."""
        return next((text for text, kinds in _REWRITES.items() if self.kind in kinds), self.kind)


_REWRITES = {
    "attention masks brought into range": ("clamped mask", "selected mask", "shifted mask"),
    "attention masks that hide nothing removed": ("empty mask",),
    "normalizations merged into one operator": ("LayerNormalization", "RMSNormalization"),
    "GELUs merged into one operator": ("Gelu",),
    "needless reads of a normalization's values removed": ("isolated norm",),
    "normalizations given a smaller input to square": ("norm",),
    "large values scaled down by a power of two": ("scale",),
    "long sums split into parts": ("split",),
    "arithmetic on shapes simplified": ("fixed shape", "size before transpose"),
    "opset raised": ("opset",),
}


class Difference(Struct, frozen=True):
    """How far one output or tensor is from its reference."""

    name: str
    error: float  # by `measure`; infinite where shapes, NaNs or infinities differ
    centered_error: float | None = None  # the same, less the mean along the last axis
    top1_agreement: float | None = None
    problem: str = ""  # what makes the error infinite
    measure: str = "relative L2 error"  # in words
    tolerance: float | None = None  # if the user gave this output one of its own

    @property
    def severity(self) -> float:
        """The one figure to hold against the tolerance."""
        return max(self.error, (self.centered_error or 0) / CENTERED_ALLOWANCE)

    def allowed(self, tolerance: float) -> float:
        """Its own tolerance, or else the general one."""
        return tolerance if self.tolerance is None else self.tolerance


class TracePoint(Struct, frozen=True):
    """One node's output, in the order of execution."""

    name: str
    op: str
    type: str
    peak: float  # the largest finite magnitude in the reference
    error: float | None = None  # relative L2, estimated from a sample of the elements


class TradeOff(Struct, frozen=True):
    """What a larger tolerance would give."""

    size: float  # of the stored tensors, as a share of the original's
    tolerance: float


class ProviderRun(Struct, frozen=True):
    """What a real onnxruntime provider did with the result."""

    name: str
    fallbacks: list[str]  # the nodes that ran on the CPU instead
    seconds_before: float | None = None
    seconds_after: float | None = None


class Verification(Struct):
    status: Literal["passed", "failed", "skipped"]
    reason: str = ""  # why it was skipped or failed
    inputs: Literal["given", "made-up"] | None = None
    batches: int = 0
    tolerance: float | None = None
    outputs: list[Difference] = []
    trace: list[TracePoint] = []
    device: str | None = None  # that the verdict holds for
    steps: int = 0  # calls in the longest episode
    narrow_sum_error: float | None = None  # to expect where sums are kept in 16 bits, as on WebGPU
    trade_off: TradeOff | None = None  # given if the tolerance costs much
    provider: ProviderRun | None = None


def combined(verdicts: Mapping[str, Verification]) -> Verification:
    """The verdict on several models is the worst of theirs. The main one may have no name."""
    order = ("failed", "skipped", "passed")
    name = min(verdicts, key=lambda name: order.index(verdicts[name].status))
    worst, every = verdicts[name], verdicts.values()
    is_its_own = name and worst.reason and any(v.reason != worst.reason for v in every)
    outputs = ((part, found) for part, verdict in verdicts.items() for found in verdict.outputs)
    return Verification(
        worst.status,
        f"{name}: {worst.reason}" if is_its_own else worst.reason,
        "made-up" if any(v.inputs == "made-up" for v in every) else worst.inputs,
        max(v.batches for v in every),
        worst.tolerance,
        [replace(d, name=f"{part}/{d.name}" if part else d.name) for part, d in outputs],
        device=worst.device,
        steps=max(v.steps for v in every),
        narrow_sum_error=max(filter(None, (v.narrow_sum_error for v in every)), default=None),
    )


class Report(Struct):
    """The result of `convert`."""

    format: str
    source: Path | None  # None for a model in memory
    destination: Path | None  # None if nothing was written
    size_before: int  # bytes, all files together
    size_after: int
    decisions: list[Decision]  # one for everything that a target applies to
    verification: Verification | None = None  # None for files that cannot be run
    notes: list[str] = []  # whole sentences that the user should read
    settings: dict[str, Any] = {}  # the options that a replay needs
    model: Any = None  # the new onnx.ModelProto, if one was given
    rewrites: list[Rewrite] = []
    overridable: list[str] = []  # inputs that have a default, on whose values nothing relies
    traffic_before: int | None = None  # bytes of activations that one call moves
    traffic_after: int | None = None
    parts: list[Report] = []  # of a folder: one for each model
    part: str = ""  # its name among a folder's parts
    copied: str = ""  # why a part was copied, and not converted
    refusal: str = ""  # the message of the error that came with this report

    def __repr__(self) -> str:
        """Without the model, which would spell out every weight."""
        return Struct.__repr__(replace(self, model=None))

    @property
    def verified(self) -> bool:
        return self.verification is not None and self.verification.status == "passed"


class Comparison(Struct):
    """The result of `compare`."""

    first: Path | None
    second: Path | None
    tolerance: float
    differences: list[Difference]
    passed: bool
    method: str = ""  # how two models were run, and on what
    first_divergence: TracePoint | None = None
    trace: list[TracePoint] = []
    notes: list[str] = []
    provider: ProviderRun | None = None
    parts: list[Comparison] = []  # of two folders: one for each model
    part: str = ""  # its name among them
