"""Why something kept its type, or lost it against the rules, as a value that code can compare."""

from enum import Enum
from typing import NamedTuple


class ReasonKind(Enum):
    """A kind of reason. Its value is the wording for reports, with `{subject}` and `{figure}`.

    A file format may list reasons of its own in a subclass.
    """


class Why(ReasonKind):
    # The user's overrides
    KEEP = "--keep"
    KEEP_OP = "--keep-op"
    FORCE = "--force"
    PLAN = "{subject}"  # the reason that a replayed plan gives
    INTERFACE = "the interface is kept (see --io)"
    WEIGHTS_ONLY = "--weights-only"
    FORCED_UNDERFLOW = "values underflow {subject}, as --force allows"
    FORCED_INEXACT = "values are not exact in {subject}, as --force allows"
    FORCED_OVERFLOW = "values overflow {subject}, as --force allows"
    ALLOWED_OVERFLOW = "values overflow {subject}, as --overflow allows"
    CLAMPED = "values are clamped to the range of {subject}, as --overflow allows"

    # Limits of a file format
    UNKNOWN_OPERATOR = "nothing is known of the operator"
    TYPED_OPERATOR = "the operator's types are part of its meaning"
    ONE_TYPE = "the specification fixes it as {subject}"
    NO_FORM = "the operator has no {subject} form at this opset"
    NO_CAST = "this opset has no Cast to {subject} that is known"
    DEPENDS_ON_TYPE = "its result depends on the type"
    ATTRIBUTE = "an attribute overflows {subject}"
    PARAMETER = "a parameter overflows {subject}"
    TRAINED = "the model's training graph reads it"
    VARIABLE = "the state of a variable"
    FLOAT32_ONLY = "{subject} reads these only as float32"

    # Limits of a device
    NO_KERNEL = "onnxruntime cannot run the operator in {subject}"
    QUIRK = "onnxruntime {subject}"
    FAULTY_KERNEL = "onnxruntime's 16-bit kernel for the operator fails on {subject}"
    UNEMULATED_KERNEL = "the error of the operator's 16-bit kernel on {subject} is not known"
    LONG_AXIS = "an axis may pass 2,048, where the float16 kernel on {subject} loses its place"
    NO_FASTER = "--device {subject} computes no faster in 16 bits"

    # Stored values
    OVERFLOW = "values overflow {subject}"
    UNDERFLOW = "values underflow {subject}"
    INEXACT = "values are not exact in {subject}"
    DIVISOR = "a divisor underflows {subject}"
    SUBNORMAL = "a backend may flush values this small to zero in {subject}"
    CODES = "codes of a quantized tensor"
    SCALES = "scales of a quantized tensor"
    TIED = "shares its storage with {subject}"

    # Static rules
    INDEX = "decides a shape or an index"
    COORDINATE = "sampling coordinates"
    SCALE = "quantization scale"
    ANGLE = "angle of a sine or cosine"
    LENGTH = "predicts a length, which any rounding can change"
    PITCH = "predicts a pitch, whose errors add up to a wrong phase"
    POSITION = "arithmetic on shapes or positions"
    CONSTANT = "arithmetic on constants"
    QUANTIZED = "quantized already"
    UPCAST = "the model casts up here on purpose"
    MASK = "additive mask"
    SQUARE = "square, exponential or epsilon, up to its division"
    LONG_SUM = "long sum, up to its division"
    VARIANCE = "its variance may overflow float16 on {subject}"
    PROBABILITY = "probability, up to its logarithm"
    LOOP = "accumulates over a loop"
    RECURRENCE = "accumulates over steps"
    EXTREME = "follows a constant of extreme size"
    RAW_INPUT = "prepares an input of unknown scale"
    DISTANCE = "a distance made of large terms that cancel"
    TIE = "rounding would create ties"
    LAST_NODES = "one of the last few nodes before an output or a choice"
    WIDE_INTEGER = "values need {subject}"
    UNBOUNDED_INTEGER = "values are not known to fit {subject}"
    INTEGER_RESULT = "the result could differ in {subject}"
    FEEDS_ONE_TYPE = "feeds only inputs that must be {subject}"

    # Runs of the model, and the solver
    MEASURED_LARGE = "measured values near or past the limit of {subject}"
    MEASURED_SMALL = "measured values too small for {subject}"
    TOLERANCE = "needed to meet the tolerance"
    FUSED = "onnxruntime fuses it with a node that stays wide"
    FEWER_CASTS = "converting it would only add Casts"


class Reason(NamedTuple):
    kind: ReasonKind
    subject: str = ""  # mostly the name of a number format
    figure: float | None = None

    def __str__(self) -> str:
        return str(self.kind.value.format(subject=self.subject, figure=self.figure))
