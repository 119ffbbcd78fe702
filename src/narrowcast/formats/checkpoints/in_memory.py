"""Tensors from arrays in memory, and as NumPy's and torch's arrays."""

from typing import Any

import numpy as np

from narrowcast.errors import InputError, UsageError
from narrowcast.formats.checkpoints import npy
from narrowcast.formats.checkpoints.contents import FOREIGN
from narrowcast.numeric.operands import as_array, is_torch, to_torch
from narrowcast.storage.pieces import Converted, fill
from narrowcast.storage.tensor import Array, Tensor


def tensor_of(name: str, values: Any) -> Tensor:
    array = as_array(values.cpu() if is_torch(values) else values)
    array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    known, type_name = npy.type_of(array.dtype)
    if type_name == FOREIGN or not isinstance(name, str):
        raise UsageError(f"{name!r} must be a text name for an array of numbers, not of objects")
    return Tensor(name, known, array.shape, array.reshape(-1).view(np.uint8).data, type_name)


def dtype_of(piece: Tensor | Converted) -> np.dtype[Any]:
    if isinstance(piece, Converted):
        return piece.target.dtype
    if piece.format:
        return piece.format.dtype
    if (descr := npy.descr_of(piece.type_name)) is None:
        raise InputError(
            f"tensor {piece.name!r} is {piece.type_name}, which NumPy lacks; use name="
        )
    return np.lib.format.descr_to_dtype(descr)


def array_of(piece: Tensor | Converted) -> Array:
    if isinstance(piece, Converted):
        return piece.read()
    return fill(np.empty(piece.shape, dtype_of(piece)), piece)


def torch_of(piece: Tensor | Converted) -> Any:
    import torch

    format = piece.target if isinstance(piece, Converted) else piece.format
    return to_torch(array_of(piece), format) if format else torch.from_numpy(array_of(piece))
