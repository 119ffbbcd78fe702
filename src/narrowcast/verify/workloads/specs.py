"""What an input of a model is taken to be. Only `guessing.py` goes by names."""

from enum import StrEnum, auto

from msgspec import Struct

from narrowcast.verify.workloads.episodes import Input

type Shape = tuple[int, ...]


class InputKind(StrEnum):
    """The values are what --input-kind takes."""

    TOKENS = auto()
    EMBEDDINGS = auto()  # tokens that another model has looked up
    PICTURE = auto()
    WAVEFORM = auto()
    SPECTRUM = auto()  # frames of a Fourier transform
    MEL = auto()
    ENCODED = auto()  # the output of an encoder
    FEATURES = auto()
    INTEGERS = auto()
    STRINGS = auto()
    # The kinds above are data. Those below follow from the data, or are settings.
    STATE = auto()
    MASK = auto()  # marks the data
    PADDING = auto()  # marks what is not data
    POSITIONS = auto()
    SEGMENTS = auto()
    LENGTH = auto()
    PAST_LENGTH = "past-length"
    TOTAL_LENGTH = "total-length"
    LAST_POSITION = "last-position"
    RATE = auto()
    CACHE_SWITCH = "cache-switch"  # chooses the branch of a merged decoder
    SWITCH = auto()
    SETTING = auto()
    STYLE = auto()  # of a voice


DATA = tuple(InputKind)[: tuple(InputKind).index(InputKind.STATE)]
TEXT = (InputKind.TOKENS, InputKind.EMBEDDINGS)
SOUND = (InputKind.WAVEFORM, InputKind.SPECTRUM, InputKind.MEL)
MASKS = (InputKind.MASK, InputKind.PADDING)
LENGTHS = (InputKind.LENGTH, InputKind.PAST_LENGTH, InputKind.TOTAL_LENGTH, InputKind.LAST_POSITION)
DESCRIBING = (*MASKS, *LENGTHS, InputKind.POSITIONS, InputKind.SEGMENTS)


class AxisRole(StrEnum):
    BATCH = auto()
    LENGTH = auto()
    HEIGHT = auto()
    WIDTH = auto()
    DEPTH = auto()  # of a volume, or the frames of a video
    SAMPLES = auto()  # of a waveform
    FRAMES = auto()  # of a spectrogram
    PAST = auto()  # along which a cache grows
    TOTAL = auto()  # the past and the length together
    HEAD_SIZE = auto()
    CHANNELS = auto()  # colours, frequencies, heads or features, whose number is always known


class Axis(Struct, frozen=True):
    role: AxisRole
    size: int | None = None  # None if it may vary
    label: str = ""  # axes of one label have one size, in all inputs
    times: int = 1  # of a batch that is folded with the attention heads


class InputSpec(Input, frozen=True, eq=False, kw_only=True):
    """`dims` stays what the model declares, and `axes` is what is made up for it."""

    kind: InputKind
    axes: tuple[Axis, ...]
    source: str  # what the guess rests on, in words
    of_encoder: bool = False  # it belongs to the encoder's sequence, and not to the model's own
    fed_from: str = ""  # the output that gives state its next value
    subject: InputSpec | None = None  # what a mask, a length or the like describes
    usual: tuple[float | tuple[float, ...], ...] = ()  # values of a setting, taken in turn

    def axis(self, *roles: AxisRole) -> int | None:
        return next((i for i, axis in enumerate(self.axes) if axis.role in roles), None)

    def is_open(self, axis: int) -> bool:
        """Whether the model leaves its size open, whatever is made up for it."""
        return self.dims is None or isinstance(self.dims[axis], str)

    @property
    def time_axis(self) -> int:
        """Along which its tokens, sound or other sequence run."""
        if (time := self.axis(AxisRole.SAMPLES, AxisRole.FRAMES)) is not None:
            return time
        varying = (i for i, axis in enumerate(self.axes) if axis.size is None and i)
        return next(varying, min(len(self.axes) - 1, 1))

    def length(self, shape: Shape) -> int:
        return shape[min(self.time_axis, len(shape) - 1)] if shape else 1

    def accepts(self, shape: Shape) -> bool:
        """Whether the model's declaration allows an array of that shape."""
        return self.dims is None or (
            len(shape) == len(self.dims)
            and all(isinstance(d, str) or d == n for d, n in zip(self.dims, shape, strict=True))
        )
