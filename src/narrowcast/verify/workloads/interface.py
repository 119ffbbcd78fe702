"""What each input of a model is for, judged by its name, its shape and the nodes that read it.

A wrong guess makes a sample less realistic. It never changes a model.
"""

import re
from enum import Enum, auto
from functools import cached_property

from narrowcast.ir.feedback import feedback
from narrowcast.verify.workloads import graph_hints
from narrowcast.verify.workloads.episodes import Input, Original
from narrowcast.verify.workloads.surroundings import Surroundings


class InputKind(Enum):
    TOKENS = auto()
    EMBEDDED = auto()  # tokens that another model has looked up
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
    MASK = auto()
    POSITIONS = auto()
    SEGMENTS = auto()
    LENGTH = auto()
    RATE = auto()
    CACHE_SWITCH = auto()  # chooses the branch of a merged decoder
    SWITCH = auto()
    SETTING = auto()


DATA = tuple(kind for kind in InputKind if kind.value < InputKind.STATE.value)
TEXT = (InputKind.TOKENS, InputKind.EMBEDDED)
SOUND = (InputKind.WAVEFORM, InputKind.SPECTRUM, InputKind.MEL)

INTEGER_NAMES = {
    InputKind.RATE: r"^sr$|sampl\w*_?rate",
    InputKind.POSITIONS: r"position|pos_ids|^offset$|(start|input|cur\w*)_pos",
    InputKind.SEGMENTS: r"token_type|segment_id|type_ids",
    InputKind.LENGTH: r"length|_lens?$|seqlen",
}
WORDS = r"input_ids|tokens?$|token_ids|phone|text"
AUDIO = r"input_values|audio|wav|speech|signal|pcm|samples"
MEL = r"input_features|mel|fbank|feat|speech|audio|input_values|^x$"
CHANNELS = (1, 3, 4)
MEL_BANDS = (40, 64, 80, 128)
FREQUENCY_BINS = (129, 161, 201, 241, 257, 481, 513, 1025, 2049)  # of the usual window lengths
LONG = 8000  # a lone axis of this size is sound


def named(pattern: str, *names: object) -> bool:
    return any(re.search(pattern, str(name), re.IGNORECASE) for name in names)


def dims_of(one: Input) -> tuple[int | str, ...]:
    return ("", "") if one.dims is None else one.dims


def is_foreign(one: Input) -> bool:
    """Whether the input belongs to the encoder's sequence, and not to the model's own."""
    return named(r"encoder|cross|^enc_|^memory$", one.name)


def channel_axis(one: Input) -> int | None:
    """Where an input of a picture's shape keeps its colours."""
    dims = dims_of(one)
    if len(dims) not in (3, 4, 5):
        return None
    wanted = (3,) if len(dims) != 4 else CHANNELS
    for axis in (len(dims) - 3, len(dims) - 1):
        if named("chan", dims[axis]) or dims[axis] in wanted:
            return axis if len(dims) == 4 or dims[axis] == 3 else None
    channels = (graph_hints.first_filter(one.value) or (0, 0))[1]
    return 1 if len(dims) == 4 and (channels == 3 or named("pixel|image|img", one.name)) else None


def frequency_axis(one: Input, sizes: tuple[int, ...]) -> int | None:
    """The axis that has one of the sizes, if no more than a time axis lies beside it."""
    dims = dims_of(one)
    for axis in reversed(range(1, len(dims)) if len(dims) >= 3 else ()):
        others = [dim for dim in dims[1:axis] + dims[axis + 1 :] if dim not in (1, 2)]
        if dims[axis] in sizes and len(others) <= 1:
            return axis
    return None


def time_axis(one: Input, kind: InputKind) -> int:
    """The axis along which a sound runs."""
    dims = dims_of(one)
    bins = frequency_axis(one, MEL_BANDS if kind is InputKind.MEL else FREQUENCY_BINS)
    axes = [axis for axis in range(len(dims) > 1, len(dims)) if axis != bins] or [0]
    if kind is InputKind.SPECTRUM and dims[-1] == 2:  # real and imaginary parts
        axes = axes[:-1] or [0]
    return max(axes, key=lambda a: (dim if isinstance(dim := dims[a], int) else 3, a))


class Interface:
    def __init__(self, model: Original) -> None:
        self.model, self.inputs = model, model.inputs
        self.near = Surroundings(model.path, model.metadata)
        self.state = {before.name: after.name for before, after in feedback(model.graph).items()}
        self.kinds = {one.name: self._kind(one) for one in self.inputs}

    def of(self, *kinds: InputKind) -> list[Input]:
        return [one for one in self.inputs if self.kinds[one.name] in kinds]

    @cached_property
    def driver(self) -> Input | None:
        """The tokens that a decoder goes on from, or else the model's first data."""
        text = self.of(*TEXT)
        return next(
            iter([t for t in text if named("decoder", t.name)] + text + self.of(*DATA)), None
        )

    @cached_property
    def reads_text(self) -> bool:
        return self.driver in self.of(*TEXT)

    @cached_property
    def has_encoder(self) -> bool:
        """Whether it goes on from what another model has encoded."""
        return any(map(is_foreign, self.of(InputKind.STATE))) or bool(self.of(InputKind.ENCODED))

    @cached_property
    def is_later_decoder(self) -> bool:
        """optimum exports one decoder for the prompt, and another for the tokens after it."""
        path = self.model.path
        return bool(path and "_with_past" in path.name and self.reads_text and self.state)

    @cached_property
    def streams(self) -> bool:
        return bool(self.state) and not self.reads_text

    def subject(self, one: Input) -> Input | None:
        """The data that a mask, a length or positions describe."""
        data = self.of(*DATA)
        if is_foreign(one):
            return next(filter(is_foreign, data + self.of(InputKind.STATE)), None)
        prefix, axes = one.name.split("_")[0], set(dims_of(one)[1:]) - {""}
        alike = [other for other in data if other.name.split("_")[0] == prefix]
        alike += [o for o in data if any(isinstance(d, str) and d in axes for d in dims_of(o))]
        return next(iter(alike + self.of(*TEXT) + data), None)

    def _kind(self, one: Input) -> InputKind:
        dims, name, code = dims_of(one), one.name, one.dtype.kind
        single = all(dim == 1 for dim in dims)
        cache = named(r"past_key|^past[._]\d", name) and len(dims) >= 3 and len(self.inputs) > 1
        if name in self.state or cache:
            return InputKind.STATE
        if code in "OSU":
            return InputKind.STRINGS
        if code == "b" and single:
            return InputKind.CACHE_SWITCH if named("cache|past", name) else InputKind.SWITCH
        if code == "b" or (named("mask", name) and dims):
            return InputKind.MASK
        if code in "iu" and (kind := self._integer_kind(one)):
            return kind
        few = all(isinstance(dim, int) and dim <= 4 for dim in dims)
        if len(dims) <= 1 and (few or named("timestep|speed|_scale$", name)):
            return InputKind.SETTING
        return self._signal_kind(one)

    def _integer_kind(self, one: Input) -> InputKind | None:
        dims = dims_of(one)
        for kind, pattern in INTEGER_NAMES.items():
            if named(pattern, one.name) and (kind is not InputKind.LENGTH or len(dims) <= 1):
                return kind
        if named(WORDS, one.name) and dims:
            return InputKind.TOKENS
        if graph_hints.table_rows(one.value):
            return InputKind.TOKENS if len(dims) == 2 else InputKind.INTEGERS
        picture = one.dtype.itemsize == 1 and channel_axis(one) is not None
        return None if picture or (one.dtype == "int16" and dims) else InputKind.INTEGERS

    def _signal_kind(self, one: Input) -> InputKind:
        dims, name = dims_of(one), one.name
        if named("inputs?_embeds", name) and len(dims) == 3:
            return InputKind.EMBEDDED
        if is_foreign(one) or named("decoder_out|image_embeddings", name):
            return InputKind.ENCODED
        # diffusers calls both the latents and the pictures `sample`.
        latent = name == "sample" and 3 not in (
            *dims[1:2],
            *(graph_hints.first_filter(one.value) or ())[1:2],
        )
        if latent or named("hidden|embed|latent|noise|state|cache", name):
            return InputKind.FEATURES
        if (bins := frequency_axis(one, FREQUENCY_BINS)) and (
            bins == len(dims) - 1 or dims[-1] in (1, 2) or isinstance(dims[-1], str)
        ):
            return InputKind.SPECTRUM
        bands = frequency_axis(one, MEL_BANDS if name != "x" else (80,))
        if bands and named(MEL, name):
            return InputKind.MEL
        if channel_axis(one) is not None:
            return InputKind.PICTURE
        along = [dim for dim in dims[len(dims) > 1 :] if dim not in (1, 2)]
        if len(along) == 1 and len(dims) <= 3:
            rated = any(named(INTEGER_NAMES[InputKind.RATE], other.name) for other in self.inputs)
            long = (
                isinstance(along[0], int) and along[0] >= LONG and not graph_hints.width(one.value)
            )
            filtered = any(
                p.node and p.node.op in ("Conv", "STFT") for p in graph_hints.readers(one.value)
            )
            if rated or long or named(AUDIO, name, along[0]) or (filtered and self.state):
                return InputKind.WAVEFORM
        return InputKind.FEATURES
