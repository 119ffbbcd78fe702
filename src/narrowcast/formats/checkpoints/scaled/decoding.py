"""Computing any part of a weight from its codes and scales."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from narrowcast.errors import InputError
from narrowcast.numeric.encodings import Encoding
from narrowcast.numeric.formats import FLOAT32, Format
from narrowcast.numeric.scaling import decode_scales, dequantize
from narrowcast.storage.tensor import Array, Computed, Tensor
from narrowcast.storage.workers import Workspace


class _Rows(Computed):
    """Values that are computed a window at a time. Rows are counted through all leading axes."""

    shape: tuple[int, ...]

    def read_into(self, space: Workspace, out: memoryview, start: int) -> None:
        values, columns = np.frombuffer(out, np.float32), self.shape[-1]
        row, column = divmod(start // FLOAT32.itemsize, columns or 1)
        while values.size:  # the end of a row, whole rows, and the start of a row
            rows = 1 if column else max(values.size // columns, 1)
            width = min(columns - column, values.size)
            self.window(space, values[: rows * width].reshape(rows, width), row, column)
            values, row, column = values[rows * width :], row + rows, 0

    def read_box(self, space: Workspace, out: memoryview, box: tuple[slice, ...]) -> None:
        *outer, rows, columns = (range(cut.start, cut.stop) for cut in box)
        windows = np.frombuffer(out, np.float32).reshape(-1, len(rows), len(columns))
        for window, index in zip(windows, product(*outer), strict=True):
            first = int(np.ravel_multi_index((*index, rows.start), self.shape[:-1]))
            self.window(space, window, first, columns.start)

    def window(self, space: Workspace, out: Array, row: int, column: int) -> None:
        """Fill a matrix with the values from this row and column on."""
        raise NotImplementedError


@dataclass(eq=False)
class Decoded(_Rows):
    """A stack of matrices, each with a grid of scales."""

    origin: Tensor
    format: Format  # of the codes
    shape: tuple[int, ...]
    stack: tuple[int, int, int]  # the shape as matrices, rows in each, and columns
    scales: Tensor
    scale_format: Format
    block: tuple[int, int]  # 0 means all
    factor: float = 1.0  # a global scale is one of these two
    divisor: float = 1.0

    def __post_init__(self) -> None:
        self.encoding = Encoding(self.format, self.block, self.scale_format)
        self.size = math.prod(self.stack) * FLOAT32.itemsize
        self.stored_bytes = self.origin.nbytes + self.scales.nbytes

    def window(self, space: Workspace, out: Array, row: int, column: int) -> None:
        (count, length), (_, rows, columns) = out.shape, self.stack
        height, width = self.block[0] or rows, self.block[1] or columns
        first = column - column % width
        stop = min(column + length + -(column + length) % width, columns)

        matrices, inner = np.divmod(np.arange(row, row + count), rows)
        scale_rows = matrices * -(-rows // height) + inner // height
        lowest, across = int(scale_rows[0]), -(-columns // width)
        stored = _rows(space, self.scales, lowest, int(scale_rows[-1]) + 1 - lowest, across)
        scales = decode_scales(stored, self.scale_format).reshape(-1, across)
        with np.errstate(all="ignore"):
            scales = scales[:, first // width : -(-stop // width)] * np.float32(self.factor)
            scales /= np.float32(self.divisor)
        if not np.isfinite(scales).all():
            raise InputError(
                f"the scales {self.scales.name!r} hold NaN or infinity; "
                "download the checkpoint again, or start from the unquantized model"
            )

        bits = self.format.bits
        codes = _rows(space, self.origin, row, count, columns * bits // 8)
        codes = np.ascontiguousarray(codes[:, first * bits // 8 : stop * bits // 8])
        whole = out if stop - first == length else np.empty((count, stop - first), np.float32)
        scales = scales if height == 1 else scales[scale_rows - lowest]
        dequantize(codes, self.format, stop - first, scales, width, whole)
        if whole is not out:
            out[...] = whole[:, column - first : column - first + length]


class Stacked(_Rows):
    """Weights of one shape, one below another."""

    def __init__(self, parts: Sequence[Decoded], shape: tuple[int, ...]) -> None:
        self._parts, self.shape = parts, shape
        self.origin, self.encoding = parts[0].origin, parts[0].encoding
        self.size = sum(part.size for part in parts)
        self.stored_bytes = sum(part.stored_bytes for part in parts)

    def window(self, space: Workspace, out: Array, row: int, column: int) -> None:
        height = self._parts[0].stack[1]
        while len(out):
            part, first = divmod(row, height)
            self._parts[part].window(space, out[: height - first], first, column)
            out, row = out[height - first :], row + height - first


def _rows(space: Workspace, tensor: Tensor, first: int, count: int, length: int) -> Array:
    """Rows of `length` elements, as bytes."""
    size = length * tensor.itemsize
    data = space.buffer("stored", count * size)
    assert not isinstance(tensor.data, Computed)
    space.read_into(data, tensor.data, first * size)
    return np.frombuffer(data, np.uint8).reshape(count, size)
