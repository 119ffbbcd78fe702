"""State dicts: mappings of NumPy arrays or torch tensors, which may be nested."""

from collections.abc import Callable, Mapping
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.errors import InputError, UsageError
from narrowcast.formats.checkpoints import kinds
from narrowcast.formats.checkpoints.contents import FOR_PYTORCH, Contents
from narrowcast.formats.checkpoints.folder import ShardedModel
from narrowcast.formats.checkpoints.in_memory import array_of, tensor_of, torch_of
from narrowcast.formats.checkpoints.models import convert_alone
from narrowcast.numeric.operands import is_torch
from narrowcast.options import Options
from narrowcast.planning.weights import listed
from narrowcast.results import Report
from narrowcast.storage.output import staged
from narrowcast.storage.pieces import Converted
from narrowcast.storage.tensor import Tensor

TITLE = Path("the state dict")  # stands for a file's path in messages
MAX_NESTING = 100

type State = Mapping[Any, Any]


def convert(state: State, destination: Path | None, options: Options) -> Report:
    """`Report.model` is the new dict. Values that do not change are shared with the old one."""
    if options.tensors.executor:
        raise UsageError("an executor converts files, not a state dict; leave out executor=")
    values = _flat(state)
    contents = _contents(values)
    report = Report("state dict", None, None, sum(t.nbytes for t in contents.tensors), 0, [])
    if destination is None:
        pieces = convert_alone(contents, None, options, report).pieces
        report.model = _rebuilt(state, values, contents, pieces)
        return report
    kinds.kind_named(destination)
    with staged([destination], [], overwrite=options.overwrite) as [output]:
        pieces = convert_alone(contents, output, options, report).pieces
        if options.policy.scaled:  # codes exist only in the file
            pieces = {tensor.name: tensor for tensor in kinds.read(output, options).tensors}
        report.model = _rebuilt(state, values, contents, pieces)
    if others := [name for name, value in values.items() if not _is_array(value)]:
        report.notes.append(f"Left out of the file, as they are not tensors: {listed(others)}.")
    report.destination = destination
    return report


def seen_through(state: State) -> list[Tensor]:
    return ShardedModel([_contents(_flat(state))]).seen_through().tensors


def _contents(values: State) -> Contents:
    found = [tensor_of(name, value) for name, value in values.items() if _is_array(value)]
    if not found:
        raise InputError(
            f"{TITLE} holds no NumPy array or torch tensor; pass the model's state_dict()"
        )
    return Contents(TITLE, "", found, FOR_PYTORCH if any(map(is_torch, values.values())) else None)


def _rebuilt(
    state: State, values: State, source: Contents, pieces: Mapping[str, Tensor | Converted]
) -> Any:
    held = {tensor.name: tensor for tensor in source.tensors}
    made: dict[object, Any] = {}

    def new(name: str, like: Any) -> Any:
        if (piece := pieces[name]) is held.get(name):
            return like
        if not is_torch(like):
            return array_of(piece)
        # Tied tensors are one view of one storage, and stay so.
        view = (like.device, like.data_ptr(), like.shape, like.stride(), like.dtype)
        key = (view, piece.target) if isinstance(piece, Converted) and name in held else name
        if key not in made:
            made[key] = torch_of(piece).to(like.device)
        return made[key]

    if pieces.keys() != held.keys():  # scales came or went
        like = values[next(iter(held))]
        return {name: new(name, values.get(name, like)) for name in pieces}
    return _mapped(state, lambda name, value: new(name, value) if name in held else value)


def _flat(state: State) -> dict[str, Any]:
    """Each value, by the keys that lead to it."""
    found: dict[str, Any] = {}

    def add(name: str, value: Any) -> None:
        if name in found:
            raise InputError(f"{TITLE}: two values go by the name {name!r}; rename one")
        found[name] = value

    _mapped(state, add)
    return found


def _mapped(value: Any, change: Callable[[str, Any], Any], path: tuple[str, ...] = ()) -> Any:
    """A copy of nested containers, with each value in them changed."""
    if len(path) > MAX_NESTING:
        raise InputError(f"{TITLE} nests over {MAX_NESTING} levels deep; flatten it")
    if isinstance(value, Mapping):
        result = copy(value) if isinstance(value, dict) else {}  # with PyTorch's `_metadata`
        for key, inner in value.items():
            result[key] = _mapped(inner, change, (*path, str(key)))
        return result
    if type(value) in (list, tuple):
        return type(value)(_mapped(x, change, (*path, str(i))) for i, x in enumerate(value))
    return change(".".join(path), value)


def _is_array(value: object) -> bool:
    return not isinstance(value, np.generic) and (hasattr(value, "__array__") or is_torch(value))
