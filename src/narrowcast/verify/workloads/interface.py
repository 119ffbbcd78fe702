"""The one step that makes a spec for each input.

The user's words count first, then the files beside the model, and then the graph.
"""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec.structs import asdict, replace

from narrowcast.errors import InputError, UsageError
from narrowcast.inspection import Guess
from narrowcast.ir.feedback import agree, feedback
from narrowcast.options import Checks
from narrowcast.planning.weights import listed
from narrowcast.verify.workloads import graph_hints, guessing, pictures
from narrowcast.verify.workloads.episodes import Dims, Input, Original
from narrowcast.verify.workloads.folder import ModelFolder
from narrowcast.verify.workloads.guessing import FORMS, Clues
from narrowcast.verify.workloads.profiles import profile_of
from narrowcast.verify.workloads.specs import (
    DATA,
    DESCRIBING,
    TEXT,
    Axis,
    AxisRole,
    InputKind,
    InputSpec,
)

# How exporters name the models that follow an encoder. optimum exports one decoder for the prompt,
# and another "with past" for the tokens after it.
DECODERS, LATER = r"(cached_|uncached_)?(decoder?|joiner)(_with_past)?", "_with_past"
ORDER = TEXT, DATA, [InputKind.STATE]  # inputs are described by those after them
# The settings that give sizes to the axes of a kind.
SIZED_BY = {InputKind.STATE: guessing.HEADS, InputKind.PICTURE: ("crop_size", "size", "image_size")}


class Interface:
    """Making one runs nothing."""

    def __init__(self, model: Original, checks: Checks) -> None:
        self.folder = ModelFolder(model.path, model.metadata)
        names = [declared.name for declared in model.inputs]
        rows = [graph_hints.table_rows(declared.value) for declared in model.inputs]
        self.profile = profile_of(self.folder.types, names, rows)
        self._kinds = _by_input(checks.input_kinds, names, "--input-kind")
        self._shapes = _by_input(checks.input_shapes, names, "--input-shape")
        clues = {d.name: Clues(d, self._dims(d), self.folder) for d in model.inputs}
        self.state = {before.name: after.name for before, after in feedback(model.graph).items()}
        kinds = {name: self._kind(clues[name], names) for name in names}
        self._pair_stated_state(model)
        self.reads_text = any(kind in TEXT for kind, _ in kinds.values())
        self.streams = bool(self.state) and not self.reads_text
        self.picture_settings = pictures.Settings(self.folder, self.profile)
        # By `AxisRole`. The model may take other sizes too.
        has_pictures = any(kind is InputKind.PICTURE for kind, _ in kinds.values())
        self.stated_sizes = self.picture_settings.exact_size() if has_pictures else {}
        made: dict[str, InputSpec] = {}
        for name in sorted(names, key=lambda n: [kinds[n][0] not in group for group in ORDER]):
            made[name] = self._spec(clues[name], *kinds[name], [*made.values()])
        self.specs = [made[name] for name in names]

        # The tokens that a decoder goes on from, or else the model's first data.
        decoders = [spec for spec in self.of(*TEXT) if guessing.named(guessing.DECODER, spec.name)]
        self.driver = next(iter(decoders + self.of(*TEXT) + self.of(*DATA)), None)
        # An input that is a key/value cache of the model's own tokens, and its axis of those.
        own = (spec for spec in self.of(InputKind.STATE) if not spec.of_encoder)
        pasts = ((s, i) for s in own for i, a in enumerate(s.axes) if a.role is AxisRole.PAST)
        self.cache = next(((spec.name, axis) for spec, axis in pasts if spec.is_open(axis)), None)
        cached = any(spec.of_encoder for spec in self.of(InputKind.STATE))
        self.has_encoder = cached or bool(self.of(InputKind.ENCODED))
        # The tokens that answer an encoder, and so are not the user's text.
        self.answer = self.driver if self.reads_text and (self.has_encoder or decoders) else None
        is_named_later = bool(model.path and LATER in model.path.name)
        self.is_later_decoder = is_named_later and self.reads_text and bool(self.state)

    def of(self, *kinds: InputKind) -> list[InputSpec]:
        return [spec for spec in self.specs if spec.kind in kinds]

    def earlier_model(self) -> Path | None:
        """The one of the same export that runs before this one."""
        if self.is_later_decoder:
            return self.folder.sibling(f"decoder{LATER}", "decoder", but=LATER)
        return self.folder.sibling(DECODERS, "encoder") if self.has_encoder else None

    def past_length(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        """How many tokens a key/value cache of these shapes holds."""
        name, axis = self.cache or ("", 0)
        return shapes[name][axis] if name in shapes else 0

    def guesses(self) -> list[Guess]:
        def shown(axis: Axis) -> int | str:
            usual = self.stated_sizes.get(axis.role, str(axis.role))
            return usual if axis.size is None else axis.size

        return [
            Guess(spec.name, "input", str(spec.kind), tuple(map(shown, spec.axes)), spec.source)
            for spec in self.specs
        ]

    def _dims(self, declared: Input) -> Dims:
        own, stated = declared.dims, self._shapes.get(declared.name)
        if own is None or stated is None:
            return next(dims for dims in (own, stated, ("", "")) if dims is not None)
        pairs = list(zip(own, stated, strict=False))
        fixed = [(a, b) for a, b in pairs if isinstance(a, int) and isinstance(b, int)]
        if len(own) != len(stated) or any(a != b for a, b in fixed):
            spelled = ",".join(str(dim) or "N" for dim in own)
            raise InputError(
                f"--input-shape: the model takes {declared.name!r} as ({spelled}), "
                f"and not as ({','.join(map(str, stated))}); keep its axes and its fixed sizes"
            )
        return tuple(a if isinstance(a, int) else b for a, b in pairs)

    def _kind(self, clues: Clues, names: list[str]) -> tuple[InputKind, str]:
        name = clues.name
        if name in self._kinds:
            return _stated_kind(self._kinds[name], clues), "--input-kind"
        if (kind := self.profile.kinds.get(name)) and clues.allows(kind):
            return kind, f"the {self.profile.name} family"
        if name in self.state:
            return InputKind.STATE, "the output that feeds it"
        return clues.kind([other for other in names if other != name], has_state=bool(self.state))

    def _pair_stated_state(self, model: Original) -> None:
        """State is given back last, so the last such input gets the last output that suits it."""
        for before in reversed(model.graph.inputs):
            if (kind := self._kinds.get(name := before.name)) and kind != InputKind.STATE:
                self.state.pop(name, None)
            elif kind and name not in self.state:
                free = (p.value for p in reversed(model.graph.outputs) if agree(before, p.value))
                output = next((v.name for v in free if v.name not in self.state.values()), None)
                if output is None:
                    cause = f"no output is left that has the type and shape of {name!r}"
                    raise InputError(f"--input-kind: {cause}, so it cannot be state")
                self.state[name] = output

    def _spec(self, clues: Clues, kind: InputKind, source: str, data: list[InputSpec]) -> InputSpec:
        name, declared, subject = clues.name, clues.declared, None
        if kind in DATA:
            axes = clues.data_axes(kind)
        elif kind is InputKind.STATE:
            axes = clues.state_axes(is_fed=name in self.state, reads_text=self.reads_text)
        else:
            subject = guessing.subject_of(name, clues.dims, data)
            axes = clues.other_axes(kind, subject, bool(self.state))
        if name in self._shapes:
            source += "; shape: --input-shape"
            if kind in DATA and 0 in self._shapes[name]:
                raise InputError(f"--input-shape: {name!r} would be empty, and verify nothing")
        elif kind in SIZED_BY and (file := self.folder.file_of(*SIZED_BY[kind])):
            varying = (a for a, dim in zip(axes, clues.dims, strict=True) if isinstance(dim, str))
            if any(axis.size or axis.role in self.stated_sizes for axis in varying):
                source += f"; sizes: {file}"
        usual: tuple[float | tuple[float, ...], ...] = clues.usual
        if (vector := self.profile.vectors.get(name)) and clues.dims == (len(vector),):
            stated = ((self.folder.setting(key), default) for key, default in vector.items())
            usual = (tuple(s if isinstance(s, int | float) else default for s, default in stated),)
        sized = _with_dims(axes, clues.dims, declared.dims, shares=kind is not InputKind.STATE)
        if kind in guessing.BINS and not any(a.role is AxisRole.CHANNELS and a.size for a in sized):
            advice = "give it with --input-shape, as in 1,80,frames"
            raise InputError(f"--input-kind: {name!r} has no number of frequencies; {advice}")
        return InputSpec(
            **asdict(declared),
            kind=kind,
            axes=sized,
            source=source,
            of_encoder=clues.of_encoder,
            fed_from=self.state.get(name, ""),
            subject=subject if kind in DESCRIBING else None,
            usual=usual,
        )


def _with_dims(axes: list[Axis], dims: Dims, own: Dims | None, *, shares: bool) -> tuple[Axis, ...]:
    """The guessed axes, with the stated sizes and labels. Those of state are unreliable."""
    # An axis that the user has sized keeps the model's label, so that other inputs follow it.
    pairs = zip(dims, own or dims, strict=True)
    labels = [next((dim for dim in pair if dim and isinstance(dim, str)), "") for pair in pairs]
    # Some exporters give the batch the label of every other axis.
    batch = {label for label, a in zip(labels, axes, strict=True) if a.role is AxisRole.BATCH}
    unusable = {label for label in batch if labels.count(label) > 1}
    return tuple(
        replace(
            axis,
            size=dim if isinstance(dim, int) else axis.size,
            label=label * (shares and label not in unusable and axis.role is not AxisRole.TOTAL),
        )
        for axis, dim, label in zip(axes, dims, labels, strict=True)
    )


def _by_input[T](said: Mapping[str, T], names: list[str], flag: str) -> dict[str, T]:
    found: dict[str, T] = {}
    for glob, value in said.items():
        hits = [name for name in names if name == glob or fnmatchcase(name, glob)]
        if not hits:
            raise InputError(f"{flag}: no input is named {glob!r}; the model has {listed(names)}")
        found |= dict.fromkeys(hits, value)
    return found


def _stated_kind(word: str, clues: Clues) -> InputKind:
    possible = ", ".join(kind for kind in InputKind if clues.allows(kind))
    if word not in FORMS:
        raise UsageError(f"--input-kind: unknown kind {word!r}; {clues.name!r} can be {possible}")
    if not clues.allows(kind := InputKind(word)):
        form = f"{clues.dtype} with {clues.rank} axes"
        raise InputError(f"--input-kind: {clues.name!r} is {form}, so it can only be {possible}")
    return kind
