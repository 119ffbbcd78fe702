"""Tensor files to and from arrays in memory."""

import os
from collections.abc import Mapping, Sequence
from itertools import dropwhile
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from msgspec.structs import replace

from narrowcast.errors import InputError, RangeError, UsageError
from narrowcast.formats.checkpoints import kinds, models_in, npy, roles
from narrowcast.formats.checkpoints.contents import FOREIGN, NPY, RAW, Contents
from narrowcast.formats.checkpoints.in_memory import array_of, dtype_of, tensor_of
from narrowcast.formats.checkpoints.layout import Layout
from narrowcast.numeric.formats import format_of
from narrowcast.numeric.modes import Mode, Overflow, Rounding
from narrowcast.options import Options, Policy, TensorOptions, parse_targets
from narrowcast.planning.representability import overflows
from narrowcast.planning.weights import listed
from narrowcast.storage.output import staged
from narrowcast.storage.paths import file_errors
from narrowcast.storage.pieces import Converted, as_tensor, fill, overflow_error
from narrowcast.storage.progress import silent
from narrowcast.storage.sources import watching
from narrowcast.storage.stream import measure
from narrowcast.storage.tensor import Array, Tensor


def load(
    path: str | os.PathLike[str],
    to: object = None,
    *,
    layout: str | None = None,
    out: Array | None = None,
    name: str | None = None,
    dtype: object = None,
    shape: int | Sequence[int] | None = None,
    rounding: Rounding = "nearest-even",
    overflow: Overflow = "raise",
    flush_subnormals: bool = False,
    seed: int = 0,
) -> Any:
    """Read a tensor file, converting to the type `to` and permuting by `layout` on the way.

    A `.npy` or raw file gives an array. Other files and folders give a dict of arrays, where `to`
    applies as in `convert`, or the one array that `name` picks. `dtype` and `shape` describe a raw
    file. No memory is needed beyond the result.

    `out` is filled and returned. It sets the type, may have any strides, and may differ from the
    tensor by leading axes of 1. Nothing outside it is written, and nothing at all on an overflow.
    """
    source, order = Path(path), Layout.parse(layout)
    mode = Mode(rounding, overflow, flush_subnormals, seed)
    options = Options(
        tensors=TensorOptions(
            dtype=None if dtype is None else format_of(dtype),
            shape=None if shape is None else tuple(np.atleast_1d(shape).tolist()),
        )
    )
    with file_errors(source), watching():
        stored = (tensor for model in models_in(source, options) for tensor in model.qualified)
        held = [tensor for tensor in stored if tensor.type_name != FOREIGN]
        kinds.refuse_needless(source, held, options)
        named = source.is_dir() or kinds.kind_of(source) not in (NPY, RAW)
        try:
            if out is not None:
                return _fill(out, _pick(held, name), to, order, mode)
            if name is not None or not named:
                return array_of(_piece(order.apply(_pick(held, name)), to, mode))
            pieces = _pieces([order.apply(tensor) for tensor in held], to, mode)
            return {as_tensor(piece).name: array_of(piece) for piece in pieces}
        except (InputError, RangeError) as error:
            raise type(error)(f"{source}: {error}") from None


def save(
    path: str | os.PathLike[str],
    x: npt.ArrayLike | Mapping[str, npt.ArrayLike],
    to: object = None,
    *,
    layout: str | None = None,
    rounding: Rounding = "nearest-even",
    overflow: Overflow = "raise",
    flush_subnormals: bool = False,
    seed: int = 0,
    overwrite: bool = True,
) -> None:
    """Write an array, or a dict of arrays, in the format that the suffix names.

    `to` and `layout` apply as in `load`. The file appears whole or not at all. An array that is
    not contiguous is copied first.
    """
    destination, order = Path(path), Layout.parse(layout)
    mode = Mode(rounding, overflow, flush_subnormals, seed)
    kind = kinds.kind_named(destination)
    arrays = x if isinstance(x, Mapping) else {destination.stem: x}
    held = [order.apply(tensor_of(name, values)) for name, values in arrays.items()]
    pieces = _pieces(held, to, mode) if arrays is x else [_piece(held[0], to, mode)]
    with file_errors(destination), staged([destination], [], overwrite=overwrite) as [output]:
        kinds.write(kind, output, Contents(destination, kind, held), pieces, silent)


def _pick(held: list[Tensor], name: str | None) -> Tensor:
    found = [tensor for tensor in held if name in (None, tensor.name)]
    if len(found) != 1:
        names = listed([tensor.name for tensor in held]) or "no tensor"
        raise InputError(f"holds {names}; pick one of its tensors with name=")
    return found[0]


def _piece(tensor: Tensor, to: object, mode: Mode) -> Tensor | Converted:
    """A single tensor gets the format that is asked for, whichever kind it has."""
    if isinstance(to, str) and (":" in to or to.lower() == "keep"):
        to = Policy(targets=parse_targets([to])).target_of(tensor.format)
    target = None if to is None else format_of(to)
    if target is None or target is tensor.format:
        return tensor
    if tensor.format is None:
        raise InputError(
            f"tensor {tensor.name!r} is {tensor.type_name}, which cannot become {target}; "
            "leave out the type"
        )
    return Converted(tensor, target, mode)


def _pieces(held: list[Tensor], to: object, mode: Mode) -> list[Tensor | Converted]:
    specs = to if isinstance(to, list | tuple) else [] if to is None else [to]
    policy = Policy(targets=parse_targets(specs))
    pins = roles.pins(held, policy)
    return [_piece(t, None if t.name in pins else policy.target_of(t.format), mode) for t in held]


def _fill(out: Array, tensor: Tensor, to: object, order: Layout, mode: Mode) -> Array:
    if not isinstance(out, np.ndarray) or not out.flags.writeable:
        raise UsageError("out must be a NumPy array that can be written to")
    to = npy.type_of(out.dtype)[0] if to is None else to
    piece = _piece(_fitted(tensor, order, out.shape), to, mode)
    if dtype_of(piece) != (out.dtype.newbyteorder("=") if tensor.format else out.dtype):
        raise UsageError(f"out is {out.dtype}, but the values are {dtype_of(piece)}")
    fitted = as_tensor(piece)
    if isinstance(piece, Converted) and mode.overflow == "raise":
        [fit] = measure([(fitted, piece.target)])
        if overflows(fit, piece.target, Policy(rounding=mode.rounding)):
            raise overflow_error(fitted, piece.target)
    fill(np.asarray(out).reshape(fitted.shape), piece)  # only axes of 1 differ, so this is a view
    return out


def _fitted(tensor: Tensor, order: Layout, shape: tuple[int, ...]) -> Tensor:
    """As in Arm Compute Library, leading axes of 1 that the destination lacks go first."""
    extra = max(len(tensor.shape) - len(shape), 0)
    drop = min(extra, len(tensor.shape) - len(_without_ones(tensor.shape)))
    axes = tuple(axis - drop for axis in tensor.order if axis >= drop)
    for candidate in (replace(tensor, shape=tensor.shape[drop:], order=axes), tensor):
        if _without_ones((moved := order.apply(candidate)).shape) == _without_ones(shape):
            return moved
    permuted = f", or {moved.shape} once permuted," if order.moves(tensor) else ","
    raise InputError(f"the tensor has shape {tensor.shape}{permuted} but out has shape {shape}")


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(dropwhile(lambda size: size == 1, shape))
