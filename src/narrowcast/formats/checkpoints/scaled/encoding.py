"""Writing weights as codes and scales, in the layout of compressed-tensors."""

import math
from itertools import product

import numpy as np

from narrowcast.formats.checkpoints.scaled import experts
from narrowcast.numeric.encodings import Encoding
from narrowcast.numeric.formats import BYTE, E8M0, FLOAT32, FLOAT64
from narrowcast.numeric.scaling import quantize
from narrowcast.storage.pieces import Piece, Reserved
from narrowcast.storage.tensor import Tensor
from narrowcast.storage.tiles import CHUNK, read_tile
from narrowcast.storage.workers import Workspace, run

TRANSPOSED_ROWS = 512  # taken at once from a transposed weight, to read it in long runs


class Encoded:
    """What is stored for one weight. Writing the pieces computes them, and `error` with them."""

    def __init__(self, weight: Tensor, encoding: Encoding, global_scale: float) -> None:
        assert encoding.block and weight.format
        self._weight, self.encoding, self._global_scale = weight, encoding, global_scale
        self.tensors: list[Tensor] = []
        self.pieces: list[Piece] = []
        self.error = math.nan  # relative L2
        self._outputs: list[tuple[experts.Matrix, Reserved, Reserved]] = []
        columns, (height, width) = weight.shape[-1], encoding.block
        scale = encoding.scale or weight.format
        scale = {E8M0: BYTE, FLOAT64: FLOAT32}.get(scale, scale)
        for matrix in experts.matrices(weight):
            name, rows = matrix.name, len(matrix.rows)
            codes = Tensor(name, encoding.format, (rows, columns), b"")
            if encoding.format.bits < 8:
                codes = Tensor(f"{name}_packed", BYTE, (rows, codes.nbytes // rows), b"")
            grid = (-(-rows // height), -(-columns // (width or columns)))
            scales = Tensor(f"{name}_scale", scale, grid, b"")
            self._outputs.append((matrix, self._reserve(codes), self._reserve(scales)))
            if encoding.global_scale:
                self.tensors.append(Tensor(f"{name}_global_scale", FLOAT32, (1,), b""))
                self.pieces.append(np.float32(global_scale).tobytes())

    def _reserve(self, tensor: Tensor) -> Reserved:
        self.tensors.append(tensor)
        self.pieces.append(room := Reserved(tensor.nbytes, self._fill))
        return room

    def _fill(self) -> None:
        weight, encoding = self._weight, self.encoding
        assert encoding.block
        columns, height = weight.shape[-1], encoding.block[0]
        step = height * max(2 * CHUNK // (height * columns), 1)
        step = max(step, TRANSPOSED_ROWS) if weight.order else step
        squares: list[tuple[float, float]] = []

        def work(space: Workspace, job: tuple[int, int]) -> int:
            assert weight.format
            (matrix, code_room, scale_room), first = self._outputs[job[0]], job[1]
            rows = matrix.rows[first : first + step]
            box = (*matrix.outer, slice(rows.start, rows.stop), slice(0, columns))
            data, shape = read_tile(space, weight, box), (len(rows), columns)
            row_bytes = columns * encoding.format.bits // 8
            codes = space.buffer("out", len(rows) * row_bytes)
            result = quantize(data, weight.format, shape, codes, encoding, self._global_scale)
            for place, out, start in (
                (code_room.place, codes, first * row_bytes),
                (scale_room.place, result.scales.data, first // height * result.scales[0].nbytes),
            ):
                space.write_at(place.path, out.cast("B"), place.offset + start)
            squares.append((result.squared_norm, result.squared_error))
            return 0

        firsts = range(0, len(self._outputs[0][0].rows), step)
        run(product(range(len(self._outputs)), firsts), work)
        norm, error = map(math.fsum, zip(*squares, strict=True))
        self.error = math.sqrt(error / norm) if norm else 0.0
