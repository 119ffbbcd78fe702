"""The values of stored tensors as runs need them, of which a fixed amount stays in memory."""

import math
from collections.abc import Iterable

import numpy as np
from onnx import TensorProto, helper

from narrowcast.formats.onnx.files.model import FORMATS, INLINE_BYTES, OnnxModel, as_buffer, inline
from narrowcast.ir.graph import Value
from narrowcast.numeric.arrays import cast
from narrowcast.numeric.formats import Format
from narrowcast.numeric.kernels import convert_buffer
from narrowcast.numeric.modes import Mode
from narrowcast.storage.parts import Part, cut, share
from narrowcast.storage.pieces import Converted, Piece, as_tensor, size_of
from narrowcast.storage.progress import silent
from narrowcast.storage.tensor import Array, Extent
from narrowcast.storage.tiles import read_run
from narrowcast.storage.workers import Workspace

KEPT_BYTES = 448 << 20  # the rest is read again for each run

type Fed = dict[str, tuple[TensorProto, Piece]]  # weights that have become inputs, by their names


class Payloads:
    """One list of payloads for all candidates of a model, so that equal parts have equal bytes."""

    def __init__(self, model: OnnxModel) -> None:
        self._model = OnnxModel(model.proto, list(model.payloads))
        self.pieces = self._model.payloads
        self._stored: dict[tuple[Value, Format, int, Mode], TensorProto] = {}

    def store(
        self, proto: TensorProto, value: Value, format: Format, code: int, mode: Mode
    ) -> None:
        """Put the value's tensor into `proto`, rounded to `format` and declared as `code`."""
        if (key := (value, format, code, mode)) not in self._stored:
            assert value.tensor
            proto.data_type, piece = code, Converted(value.tensor, format, mode)
            if size_of(piece) < INLINE_BYTES:
                inline(proto, values_of(proto, piece).tobytes())
            else:
                self._model.store(proto, piece)
            self._stored[key] = TensorProto.FromString(proto.SerializeToString())
        proto.CopyFrom(self._stored[key])


def values_of(proto: TensorProto, piece: Piece) -> Array:
    """Flat, and in the type that `proto` declares. That may be wider than the payload's."""
    if isinstance(piece, Converted):
        return np.asarray(cast(piece.read().reshape(-1), FORMATS[proto.data_type].dtype))
    return np.frombuffer(as_buffer(piece), np.uint8)


def is_feedable(proto: TensorProto, piece: Piece) -> bool:
    """Whether NumPy can hand the tensor to onnxruntime as an input."""
    if proto.data_type not in helper.get_all_tensor_dtypes():
        return False
    dtype = helper.tensor_dtype_to_np_dtype(proto.data_type)
    whole = isinstance(piece, Converted) or size_of(piece) == math.prod(proto.dims) * dtype.itemsize
    return whole and dtype.isbuiltin == 1 and not dtype.hasobject


class Weights:
    """Keeps those that come first. Dropping the oldest would keep none through a whole run.

    Arrays are filled again in preference to new ones, as fresh memory is slow to touch.
    """

    def __init__(self) -> None:
        self._kept: dict[int, tuple[Piece, Array]] = {}  # by the identity of the payload
        self._bytes = 0
        self._lent: list[Array] = []
        self._spare: list[Array] = []

    def keep_only(self, pieces: Iterable[Piece]) -> None:
        for key in self._kept.keys() - set(map(id, pieces)):
            self._spare.append(array := self._kept.pop(key)[1])
            self._bytes -= array.nbytes

    def lend(self, fed: Fed) -> dict[str, Array]:
        """The arrays are valid until the next call."""
        self._spare += self._lent
        self._lent = []
        empty: list[tuple[TensorProto, Piece, Array]] = []
        arrays = {}
        for name, (proto, piece) in fed.items():
            dtype = helper.tensor_dtype_to_np_dtype(proto.data_type)
            if isinstance(piece, bytes | memoryview):
                array = np.frombuffer(piece, np.uint8)
            elif id(piece) in self._kept:
                array = self._kept[id(piece)][1]
            else:
                array = self._room(piece, math.prod(proto.dims) * dtype.itemsize)
                empty.append((proto, piece, array))
            arrays[name] = array.view(dtype).reshape(proto.dims)
        try:
            _fill(empty)
        except BaseException:
            self.keep_only(())
            raise
        return arrays

    def _room(self, piece: Piece, size: int) -> Array:
        array = self._buffer(size)
        if self._bytes + size <= KEPT_BYTES:
            self._kept[id(piece)] = piece, array
            self._bytes += size
        else:
            self._lent.append(array)
        return array

    def _buffer(self, size: int) -> Array:
        for index, array in enumerate(self._spare):
            if array.nbytes == size:
                return self._spare.pop(index)
        excess = self._bytes + size + sum(array.nbytes for array in self._spare) - KEPT_BYTES
        while self._spare and excess > 0:
            excess -= self._spare.pop().nbytes
        return np.empty(size, np.uint8)


def _fill(jobs: list[tuple[TensorProto, Piece, Array]]) -> None:
    """Put `values_of` each piece into its bytes, a chunk at a time and on all cores."""
    tensors = [as_tensor(piece) for _, piece, _ in jobs]

    def work(space: Workspace, part: Part) -> None:
        (proto, piece, array), tensor = jobs[part.item], tensors[part.item]
        width = array.size // tensor.count
        out = array[part.start * width : (part.start + part.size) * width].data
        if isinstance(piece, Converted):
            narrow = space.buffer("out", part.size * piece.target.itemsize)
            piece.convert(read_run(space, tensor, part.start, part.size), narrow, part.start)
            convert_buffer(narrow, piece.target, out, FORMATS[proto.data_type], Mode())
        else:
            assert isinstance(piece, Extent)
            space.read_into(out, piece, part.start)

    share(cut(tensors), work, silent, "", tensors)
