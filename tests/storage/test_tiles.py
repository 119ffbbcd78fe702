import numpy as np
import pytest

from narrowcast.numeric.formats import FLOAT32, FLOAT64
from narrowcast.numeric.modes import Mode
from narrowcast.storage import stream, tiles
from narrowcast.storage.pieces import Converted
from narrowcast.storage.tensor import Extent, Tensor


@pytest.mark.parametrize("seed", range(4))
def test_any_permutation_is_written_in_c_order(seed, tmp_path, monkeypatch):
    for name, size in {"CHUNK": 64, "LARGEST_TILE": 256, "LONG_RUN": 32}.items():
        monkeypatch.setattr(tiles, name, size)
    random = np.random.default_rng(seed)
    for _ in range(25):
        rank = random.integers(2, 5)
        shape = tuple(random.integers(1, [0, 0, 70, 20, 10][rank], rank).tolist())
        values, axes = random.random(shape, np.float32), random.permutation(rank).tolist()
        values.tofile(tmp_path / "in")
        place = Extent(tmp_path / "in", 0, values.nbytes)
        tensor = Tensor("t", FLOAT32, shape, place).transposed(axes)
        stream.write(tmp_path / "out", [b"odd", Converted(tensor, FLOAT64, Mode()), b"end"])
        expected = values.transpose(axes).astype(np.float64).tobytes()
        assert (tmp_path / "out").read_bytes() == b"odd" + expected + b"end"
