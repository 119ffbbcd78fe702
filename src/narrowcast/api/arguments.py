"""The public functions' loose arguments, as checked values."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.api.formats import FOLDER, HANDLERS, Handler
from narrowcast.devices import DEVICES
from narrowcast.errors import UsageError
from narrowcast.numeric.formats import format_of
from narrowcast.options import Checks, Measure, Options, Sample, TensorOptions

type PathLike = str | os.PathLike[str]
type Names = str | Iterable[str] | None
type Inputs = PathLike | Sample | Iterable[PathLike | Sample] | None
type Tolerance = float | Mapping[str, float] | None  # by output; the key "*" stands for all others
type Measures = Measure | Mapping[str, str] | None  # the user's own, or kinds by output
type InputKinds = Mapping[str, str] | None
type InputShapes = Mapping[str, str | Sequence[int | str | None]] | None  # such as "1,3,H,W"
type Libraries = PathLike | Iterable[PathLike] | None

# How the command spells the options whose fields have other names.
FLAGS = {
    "executor": "--scheduler",
    "input_kinds": "--input-kind",
    "input_shapes": "--input-shape",
    "libraries": "--custom-ops",
    "measure": "measure=",
    "output_kinds": "--measure",
    "scaled": "--to with a scaled format",
    "tolerances": "--tolerance",
}
ADVICE = {
    "scaled": "convert the model's checkpoint",
    "variant": "give a folder of ONNX models or a checkpoint",
}


def several(given: Any) -> tuple[Any, ...]:
    """A repeatable option takes one value or many."""
    if given is None:
        return ()
    single = isinstance(given, str | Mapping | np.ndarray | type) or not isinstance(given, Iterable)
    return (given,) if single else tuple(given)


def checks(
    inputs: Inputs, tolerance: Tolerance, measure: Measures, libraries: Libraries, **more: Any
) -> Checks:
    kinds: dict[str, Any] = {}
    if isinstance(measure, Mapping):
        kinds, measure = {name: str(kind).lower() for name, kind in measure.items()}, None
    elif not (measure is None or callable(measure)):
        raise UsageError('measure= takes a function, or kinds by output, as in {"audio": "sound"}')
    tolerances: dict[str, Any] = (
        dict(tolerance) if isinstance(tolerance, Mapping) else {"*": tolerance}
    )
    samples = (
        path_of(x, "inputs") if isinstance(x, str | os.PathLike) else x for x in several(inputs)
    )
    return Checks(
        inputs=tuple(samples),
        tolerance=tolerances.pop("*", None),
        tolerances=tolerances,
        measure=measure,
        output_kinds=kinds,
        libraries=tuple(path_of(library, "custom_ops") for library in several(libraries)),
        **more,
    )


def input_words(kinds: InputKinds, shapes: InputShapes) -> dict[str, Any]:
    """The fields of `Checks` for what the user says of a model's inputs."""
    for keyword, given, example in (("kind", kinds, "picture"), ("shape", shapes, "1,3,H,W")):
        if not isinstance(given, Mapping | None):
            raise UsageError(f'input_{keyword}= takes a mapping, as in {{"x": "{example}"}}')
    return {
        "input_kinds": {name: str(kind).strip().lower() for name, kind in (kinds or {}).items()},
        "input_shapes": {name: _dims(shape) for name, shape in (shapes or {}).items()},
    }


def _dims(shape: object) -> tuple[int | str, ...]:
    """Other tools spell a size that varies as None, -1 or ?, and put a shape in brackets."""
    if isinstance(shape, str):
        shape = re.findall(r"[^\s,()\[\]]+", re.sub(r"(?<=\d)x|x(?=\d)", ",", shape))
    dims: list[int | str] = []
    for text in map(str, several(shape)):
        if text in ("None", "-1", "?"):
            dims.append("")
        elif text.isidentifier() or re.fullmatch(r"[0-9]{1,12}", text):
            dims.append(text if text.isidentifier() else int(text))
        else:
            raise UsageError(f"--input-shape: {text!r} is neither a size nor a word, as in 1,3,H,W")
    return tuple(dims)


def device_named(name: str) -> str:
    if str(name).lower() not in DEVICES:
        raise UsageError(f"unknown device {name!r}; choose from {', '.join(DEVICES)}")
    return name.lower()


def tensor_options(dtype: object, shape: Iterable[int] | None, **more: Any) -> TensorOptions:
    format = None if dtype is None else format_of(dtype)
    return TensorOptions(dtype=format, shape=None if shape is None else tuple(shape), **more)


def path_of(given: object, role: str) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"{role} must be a path, not {type(given).__name__}")
    if not os.fspath(given):  # Path("") is the current folder, which an unset variable never means
        raise UsageError(f"{role} is an empty path; name a file or folder")
    return Path(given)


def source_of(given: object, role: str) -> Path:
    """A path, or the place of what is fetched from an address on the hub."""
    if is_remote(given):
        from narrowcast.api import hub

        return hub.fetch(str(given)).path
    return path_of(given, role)


def is_remote(given: object) -> bool:
    return isinstance(given, str) and given.lower().startswith("hf://")


def refuse_foreign(options: Options, handler: Handler, allowed: Iterable[str] = ()) -> None:
    """An option that the format would ignore is a misunderstanding, so say so."""
    foreign = {name for other in (*HANDLERS, FOLDER) for name in other.options}
    foreign -= {*handler.options, *allowed}
    for group in (
        options,
        options.policy,
        options.policy.overrides,
        options.checks,
        options.tensors,
    ):
        default = type(group)()
        for name in sorted(foreign.intersection(group.__struct_fields__)):
            if getattr(group, name) == getattr(default, name):
                continue
            flag = FLAGS.get(name, "--" + name.replace("_", "-"))
            advice = ADVICE.get(name, "leave it out")
            raise UsageError(f"{flag} does not apply to {handler.title}; {advice}")
