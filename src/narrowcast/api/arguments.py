"""The public functions' loose arguments, as checked values."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from narrowcast.devices import DEVICES
from narrowcast.errors import UsageError
from narrowcast.numeric.formats import format_of
from narrowcast.options import (
    Checks,
    Measure,
    Options,
    Overrides,
    Policy,
    Sample,
    TensorOptions,
    parse_targets,
)

type PathLike = str | os.PathLike[str]
type Names = str | Iterable[str] | None
type Inputs = PathLike | Sample | Iterable[PathLike | Sample] | None
type Tolerance = float | Mapping[str, float] | None  # by output; the key "*" stands for all others
type Measures = Measure | Mapping[str, str] | None  # the user's own, or kinds by output
type InputKinds = Mapping[str, str] | None
type InputShapes = Mapping[str, str | Sequence[int | str | None]] | None  # such as "1,3,H,W"
type Libraries = PathLike | Iterable[PathLike] | None


def several(given: Any) -> tuple[Any, ...]:
    """A repeatable option takes one value or many."""
    if given is None:
        return ()
    single = isinstance(given, str | Mapping | np.ndarray | type) or not isinstance(given, Iterable)
    return (given,) if single else tuple(given)


def options_of(keywords: Mapping[str, Any], replay: Overrides | None = None) -> Options:
    """From a public function's keywords, most of which are fields of the same name."""
    get = keywords.get
    tolerance, measure, shape = get("tolerance"), get("measure"), get("shape")
    tolerances = dict(tolerance) if isinstance(tolerance, Mapping) else {"*": tolerance}
    if not (measure is None or callable(measure) or isinstance(measure, Mapping)):
        raise UsageError('measure= takes a function, or kinds by output, as in {"audio": "sound"}')
    for keyword, example in (("input_kind", "picture"), ("input_shape", "1,3,H,W")):
        if not isinstance(get(keyword), Mapping | None):
            raise UsageError(f'{keyword}= takes a mapping, as in {{"x": "{example}"}}')
    if (device := str(get("device", "cuda")).lower()) not in DEVICES:
        raise UsageError(f"unknown device {get('device')!r}; choose from {', '.join(DEVICES)}")
    fields = {
        **keywords,
        **asdict(replay or Overrides()),
        **{name: several(get(name)) for name in ("keep", "keep_op", "force")},
        **{name: format_of(get(name)) for name in ("dtype", "accumulate") if get(name) is not None},
        "targets": parse_targets(several(get("to"))),
        "device": device,
        "inputs": tuple(map(_sample, several(get("inputs")))),
        "tolerance": tolerances.pop("*", None),
        "tolerances": tolerances,
        "measure": measure if callable(measure) else None,
        "output_kinds": _kinds(None if callable(measure) else measure),
        "input_kinds": _kinds(get("input_kind")),
        "input_shapes": {name: _dims(dims) for name, dims in (get("input_shape") or {}).items()},
        "libraries": tuple(path_of(path, "custom_ops") for path in several(get("custom_ops"))),
        "trace": str(get("report")).lower().endswith(".html"),
        "shape": None if shape is None else tuple(shape),
    }

    def group[Group: Struct](kind: type[Group], **inner: Struct) -> Group:
        own = {name: fields[name] for name in kind.__struct_fields__ if name in fields}
        return kind(**own, **inner)

    policy = group(Policy, overrides=group(Overrides))
    return group(Options, policy=policy, checks=group(Checks), tensors=group(TensorOptions))


def _sample(given: Any) -> Sample:
    return path_of(given, "inputs") if isinstance(given, str | os.PathLike) else given


def _kinds(given: Mapping[str, object] | None) -> dict[str, str]:
    return {name: str(kind).strip().lower() for name, kind in (given or {}).items()}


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


def path_of(given: object, role: str) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"{role} must be a path, not {type(given).__name__}")
    if not os.fspath(given):  # Path("") is the current folder, which an unset variable never means
        raise UsageError(f"{role} is an empty path; name a file or folder")
    return Path(given)


def is_remote(given: object) -> bool:
    return isinstance(given, str) and given.lower().startswith("hf://")
