"""What an input is for and what its axes hold, from its name, its shape and the nodes that read it.

A wrong guess makes a sample less realistic. It never changes a model.
"""

import re
from collections.abc import Sequence

from narrowcast.ir.graph import Operation
from narrowcast.verify.workloads import graph_hints
from narrowcast.verify.workloads.episodes import Dims, Input
from narrowcast.verify.workloads.folder import ModelFolder
from narrowcast.verify.workloads.specs import (
    DATA,
    LENGTHS,
    MASKS,
    SOUND,
    Axis,
    AxisRole,
    InputKind,
    InputSpec,
)

ANY_RANK = range(33)
# The types (bool, integer, float, string) and the numbers of axes that a kind can have.
FORMS: dict[InputKind, tuple[str, Sequence[int]]] = {
    InputKind.TOKENS: ("i", ANY_RANK[1:]),
    InputKind.EMBEDDINGS: ("f", [3]),
    InputKind.PICTURE: ("if", [3, 4, 5]),
    InputKind.WAVEFORM: ("if", [1, 2, 3]),
    InputKind.STRINGS: ("s", ANY_RANK),
    InputKind.STATE: ("bifs", ANY_RANK),
    InputKind.SETTING: ("if", ANY_RANK),
    **dict.fromkeys((InputKind.SPECTRUM, InputKind.MEL), ("f", [2, 3, 4, 5])),
    **dict.fromkeys((InputKind.ENCODED, InputKind.FEATURES, InputKind.STYLE), ("f", ANY_RANK)),
    **dict.fromkeys((InputKind.INTEGERS, InputKind.RATE), ("i", ANY_RANK)),
    **dict.fromkeys((InputKind.POSITIONS, InputKind.SEGMENTS), ("i", ANY_RANK)),
    **dict.fromkeys((InputKind.SWITCH, InputKind.CACHE_SWITCH), ("bi", ANY_RANK)),
    **dict.fromkeys(MASKS, ("bif", ANY_RANK[1:])),
    **dict.fromkeys(LENGTHS, ("i", [0, 1, 2])),
}
ENCODER = r"encoder|cross|^enc_|^memory$"
# Names that settle the kind, if its form fits. The first decides.
NAMES = {
    InputKind.PADDING: r"padding.*mask|mask.*padding|^padding$",
    InputKind.MASK: r"mask",
    InputKind.RATE: r"^sr$|sampl\w*_?rate",
    InputKind.POSITIONS: r"position|pos_ids|^offset$|(start|input|cur\w*)_pos",
    InputKind.SEGMENTS: r"token_type|segment_id|type_ids",
    InputKind.LAST_POSITION: r"seqlens_k",
    InputKind.PAST_LENGTH: r"past.*len",
    InputKind.TOTAL_LENGTH: r"total.*len",
    InputKind.LENGTH: r"length|_lens?$|seqlen",
    InputKind.TOKENS: r"input_ids|tokens?$|token_ids|phone|text",
    InputKind.EMBEDDINGS: r"inputs?_embeds",
    InputKind.ENCODED: f"{ENCODER}|image_embeddings",
    InputKind.FEATURES: r"hidden|embed|latent|noise|state|cache",
}
# Names that count only together with a shape.
CACHE, DECODER = r"past_key|^past[._]\d", r"decoder"
PICTURE = r"pixel|im(a?g)"
AUDIO = r"input_values|audio|wav|speech|signal|pcm|samples"
MEL = r"mel|fbank|feat|speech|audio|input_values"
# Labels of axes.
BATCH, TIME, CHANNELS = r"batch|n_audio", r"seq|time|len|token|frame|sample", r"chan|^c$"
PAST = r"seq|past|len|time"
# Usual values of settings, by name.
SETTINGS: dict[str, tuple[float, ...]] = {
    r"^(speed|length_scale|temperature|repetition_penalty)$": (1,),
    r"^noise_(scale_)?w$": (0.8,),
    r"^noise_scale$": (0.667,),
    r"^f0?_?min$": (50,),
    r"^f0?_?max$": (2000,),
    r"^timesteps?$": (999, 500, 20),
}
BINS = {
    InputKind.MEL: (40, 64, 80, 128),
    InputKind.SPECTRUM: (129, 161, 201, 241, 257, 481, 513, 1025, 2049),  # of the usual windows
}
FILTERS = Operation.CONVOLUTION, Operation.STFT
KALDI_BANDS = 80  # what sherpa-onnx's models take, under the bare name `x`
LONG = 8000  # a lone axis of this size is sound
LONGEST_SETTING = 4  # elements
HEADS = ("num_key_value_heads", "num_attention_heads", "n_head", "num_heads")


def named(pattern: str, *names: object) -> bool:
    return any(re.search(pattern, str(name), re.IGNORECASE) for name in names)


def subject_of(name: str, dims: Dims, specs: Sequence[InputSpec]) -> InputSpec | None:
    """The input that a mask, a length or positions describe. `specs` has text first."""
    if named(ENCODER, name):
        theirs = (spec for spec in specs if spec.kind in (*DATA, InputKind.STATE))
        return next((spec for spec in theirs if spec.of_encoder), None)
    data = [spec for spec in specs if spec.kind in DATA]
    alike = [spec for spec in data if spec.name.split("_")[0] == name.split("_")[0]]
    alike += [spec for spec in data if any(a.label and a.label in dims[1:] for a in spec.axes)]
    return next(iter(alike + data), None)


class Clues:
    """What there is to go by for one input. `dims` are the user's, or else the model's."""

    def __init__(self, declared: Input, dims: Dims, folder: ModelFolder) -> None:
        self.name, self.value, self.dims, self.folder = declared.name, declared.value, dims, folder
        self.declared, self.dtype, self.rank = declared, declared.dtype, len(dims)
        self.type = {"b": "b", "i": "i", "u": "i"}.get(self.dtype.kind, "f")
        self.type = "s" if self.dtype.kind in "OSU" else self.type
        self.of_encoder = named(ENCODER, self.name)
        self.usual = next((v for pattern, v in SETTINGS.items() if named(pattern, self.name)), ())
        self.filter = graph_hints.first_filter(self.value)

    def allows(self, kind: InputKind) -> bool:
        types, ranks = FORMS[kind]
        return self.type in types and self.rank in ranks

    def kind(self, others: Sequence[str], *, has_state: bool) -> tuple[InputKind, str]:
        """With what shows it. `others` are the names of the model's other inputs."""
        name, dims = self.name, self.dims
        if named(CACHE, name) and self.rank >= 3 and others:
            return InputKind.STATE, "its name"
        if self.type == "s":
            return InputKind.STRINGS, "its type"
        if self.type == "b" and all(dim == 1 for dim in dims):
            of_cache = named("cache|past", name)
            return InputKind.CACHE_SWITCH if of_cache else InputKind.SWITCH, "its type"
        few = self.usual or all(isinstance(d, int) and d <= LONGEST_SETTING for d in dims)
        if self.type == "f" and self.rank <= 1 and few and not named(NAMES[InputKind.MASK], name):
            return InputKind.SETTING, "its shape"
        for kind, pattern in NAMES.items():
            if named(pattern, name) and self.allows(kind):
                return kind, "its name"
        if self.type == "b":
            return InputKind.MASK, "its type"
        if self.type == "i" and graph_hints.table_rows(self.value):
            kind = InputKind.TOKENS if self.rank == 2 else InputKind.INTEGERS
            return kind, "the table that it indexes"
        # Pictures may be bytes, and sound may be 16-bit samples.
        if self.type == "f" or self.dtype.itemsize == 1 or self.dtype == "int16":
            streamed = has_state and graph_hints.is_read_by(self.value, *FILTERS)
            heard = streamed or named(NAMES[InputKind.RATE], *others)
            for kind in (InputKind.SPECTRUM, InputKind.MEL, InputKind.PICTURE, InputKind.WAVEFORM):
                if self.allows(kind) and self._is_shaped_as(kind, heard):
                    return kind, "its shape"
        return InputKind.FEATURES if self.type == "f" else InputKind.INTEGERS, "its type"

    def _is_shaped_as(self, kind: InputKind, heard: bool) -> bool:
        dims, name = self.dims, self.name
        if kind is InputKind.PICTURE:
            return self._colour_axis() is not None
        if kind is InputKind.WAVEFORM:
            along = [dim for dim in dims[self.rank > 1 :] if dim not in (1, 2)]
            if len(along) != 1 or self.dtype.itemsize == 1:
                return False
            long = isinstance(along[0], int) and along[0] >= LONG
            long = long and not graph_hints.width(self.value)
            return heard or long or named(AUDIO, name, *along)
        if (bins := self._bin_axis(BINS[kind])) is None or self.rank < 3:
            return False
        if kind is InputKind.MEL:
            return named(MEL, name) or (name, dims[bins]) == ("x", KALDI_BANDS)
        return bins == self.rank - 1 or dims[-1] in (1, 2) or isinstance(dims[-1], str)

    def _colour_axis(self, *, is_picture: bool = False) -> int | None:
        """Four channels are more often a diffusion model's latents than a picture with alpha."""
        is_named, first = is_picture or named(PICTURE, self.name), self.rank - 3
        counts = (3,) if self.rank != 4 else (1, 3, 4) if is_named else (1, 3)
        found = self.filter and self.filter[1]
        for axis in (first, self.rank - 1):
            labelled = self.rank == 4 and named(CHANNELS, self.dims[axis])
            if self.dims[axis] in counts or (labelled and (found or 3) in counts):
                return axis
        return first if self.rank == 4 and (is_named or found == 3) else None

    def _bin_axis(self, sizes: Sequence[int]) -> int | None:
        """The last axis of one of the sizes, if no more than a time axis lies beside it."""
        for axis in reversed(range(self.rank > 2, self.rank)):
            others = [d for d in self.dims[1:axis] + self.dims[axis + 1 :] if d not in (1, 2)]
            if self.dims[axis] in sizes and len(others) <= 1:
                return axis
        return None

    def _is_batch(self, axis: int) -> bool:
        return named(BATCH, self.dims[axis]) if axis else not named(TIME, self.dims[axis])

    def data_axes(self, kind: InputKind) -> list[Axis]:
        """A size in these is a guess, which counts only where none is declared."""
        dims, rank, marked = self.dims, self.rank, dict[int, Axis]()
        if kind is InputKind.PICTURE:
            colours = self._colour_axis(is_picture=True) or rank - 3
            marked[colours] = Axis(AxisRole.CHANNELS, self.filter[1] if self.filter else 3)
            marked |= {0: Axis(AxisRole.BATCH)} if rank > 3 else {}
            plane = (axis for axis in range(rank - 3, rank) if axis != colours)
            marked |= zip(plane, map(Axis, (AxisRole.HEIGHT, AxisRole.WIDTH)), strict=True)
        elif kind in SOUND:
            marked = self._sound_axes(kind)
        elif kind is InputKind.TOKENS and rank == 1 and not named(BATCH, dims[0]):
            marked[0] = Axis(AxisRole.LENGTH)
        return [marked.get(axis) or self._plain_axis(axis) for axis in range(rank)]

    def _sound_axes(self, kind: InputKind) -> dict[int, Axis]:
        dims, marked = self.dims, {}
        if kind in BINS:
            fixed = [dim for dim in dims if isinstance(dim, int) and dim > 2]
            if (bins := self._bin_axis(BINS[kind])) is None:
                bins = self._bin_axis(fixed)  # the user has said that it has some
            marked = {} if bins is None else {bins: Axis(AxisRole.CHANNELS)}
        axes = [axis for axis in range(self.rank > 1, self.rank) if axis not in marked]
        if kind is InputKind.SPECTRUM and dims[-1] == 2:  # real and imaginary parts
            axes = axes[:-1]
        # Sound runs along the longest axis, or else one that varies.
        time = max(axes or [0], key=lambda a: (dim if isinstance(dim := dims[a], int) else 3, a))
        return marked | {time: Axis(AxisRole.FRAMES if kind in BINS else AxisRole.SAMPLES)}

    def _plain_axis(self, axis: int) -> Axis:
        last = axis == self.rank - 1
        if self._is_batch(axis):
            return Axis(AxisRole.BATCH)
        if axis == 1 and self.filter:
            return Axis(AxisRole.CHANNELS, self.filter[1])
        if self.rank > 3 and named(CHANNELS, self.dims[axis]):
            return Axis(AxisRole.CHANNELS, 3)
        if self.rank > 4 and (axis == 1 or named("frames|depth", self.dims[axis])):
            return Axis(AxisRole.DEPTH)
        if self.rank > 3 and axis > 1:
            return Axis(AxisRole.WIDTH if last else AxisRole.HEIGHT)
        width = graph_hints.width(self.value) if last else None
        return Axis(AxisRole.CHANNELS, width) if width else Axis(AxisRole.LENGTH)

    def state_axes(self, *, is_fed: bool, reads_text: bool) -> list[Axis]:
        """A decoder's cache is (batch, heads, past, head size). Other state has a batch."""
        number = self.folder.number
        heads, hidden = number(*HEADS) or 1, number("hidden_size", "n_embd", "d_model") or 0
        derived = hidden // (number(*HEADS[1:]) or hidden + 1)
        head = Axis(AxisRole.HEAD_SIZE, number("head_size", "head_dim", "d_kv") or derived or None)
        # Without an encoder beside the model, its cache is made up.
        past = Axis(AxisRole.LENGTH if self.of_encoder and not is_fed else AxisRole.PAST)

        def guessed(axis: int, dim: int | str) -> Axis:
            if named(PAST, dim):
                return past
            if named("batch.*head", dim):
                return Axis(AxisRole.BATCH, times=heads)
            if self._is_batch(axis) or dim in ("N", "B") or not reads_text or self.rank < 4:
                return Axis(AxisRole.BATCH)
            return {1: head, 2: past}.get(self.rank - axis, Axis(AxisRole.CHANNELS, heads))

        return [guessed(axis, dim) for axis, dim in enumerate(self.dims)]

    def other_axes(self, kind: InputKind, subject: InputSpec | None, cached: bool) -> list[Axis]:
        """Of a mask or the like, which takes the sizes of its subject's axes of the same roles."""
        roles = [AxisRole.BATCH if self._is_batch(a) else AxisRole.LENGTH for a in range(self.rank)]
        if kind is InputKind.POSITIONS and self.rank == 1:
            roles = [AxisRole.LENGTH]
        elif subject and subject.kind is InputKind.PICTURE and self.rank > 2:
            roles[-2:] = AxisRole.HEIGHT, AxisRole.WIDTH
        elif kind in MASKS and cached and not self.of_encoder:
            roles[-1] = AxisRole.TOTAL
        return list(map(Axis, roles))
