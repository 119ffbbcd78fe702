import tracemalloc

import numpy as np
import pytest
from support.tensor_files import assert_same, weights

from narrowcast import InputError, RangeError, cast
from narrowcast.numeric.formats import FLOAT16, FLOAT32
from narrowcast.numeric.modes import Mode
from narrowcast.numeric.stats import measure_buffer
from narrowcast.storage.pieces import Converted
from narrowcast.storage.stream import measure, write
from narrowcast.storage.tensor import Extent, Tensor
from narrowcast.storage.tiles import CHUNK


def stored(path, arrays):
    """Tensors back to back in a file, from an odd offset."""
    path.write_bytes(b"x" + b"".join(array.tobytes() for array in arrays))
    offsets = np.cumsum([1, *(array.nbytes for array in arrays)]).tolist()
    return [
        Tensor(f"t{i}", FLOAT32, array.shape, Extent(path, offsets[i], array.nbytes))
        for i, array in enumerate(arrays)
    ]


def assorted(seed):
    sizes = [0, 0, 1, 3, 100, 5000, 16000, 20000, CHUNK, 2 * CHUNK + 1]
    return [weights(n, seed=n) for n in np.random.default_rng(seed).choice(sizes, 40)]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("rounding", ["nearest-even", "stochastic"])
def test_any_mix_of_pieces_is_written_in_order(tmp_path, seed, rounding):
    arrays, rng = assorted(seed), np.random.default_rng(seed)
    pieces, expected = [], []
    for tensor, array in zip(stored(tmp_path / "in", arrays), arrays, strict=True):
        choice = rng.integers(8)
        unconverted = [tensor.data, tensor, array.tobytes(), array.data]
        converted = Converted(tensor, FLOAT16, Mode(rounding))
        pieces.append(unconverted[choice] if choice < 4 else converted)
        expected.append(array if choice < 4 else cast(array, "float16", rounding=rounding))
    write(tmp_path / "out", pieces)
    assert (tmp_path / "out").read_bytes() == b"".join(array.tobytes() for array in expected)


@pytest.mark.parametrize("seed", range(4))
def test_joining_and_cutting_leave_each_fit_as_it_is(tmp_path, seed):
    arrays = assorted(seed) + [weights(3, seed=n) for n in range(500)]
    tensors, start = stored(tmp_path / "in", arrays), 13 * seed
    for i in (*range(start, start + 20), *range(100, 300), *range(400, 500, 2)):  # in memory
        tensors[i] = Tensor("", FLOAT32, arrays[i].shape, arrays[i].data)
    fits = measure([(tensor, FLOAT16) for tensor in tensors])
    for fit, array in zip(fits, arrays, strict=True):
        whole = measure_buffer(array, FLOAT32, FLOAT16)
        assert (fit.count, fit.peak) == (array.size, np.abs(array).max(initial=0))
        assert fit.relative_error == pytest.approx(whole.relative_error, rel=1e-3)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((1500, 1100), (1, 0)),
        ((2, 3, 400, 500), (0, 2, 3, 1)),
        ((2, 400, 500, 3), (0, 3, 1, 2)),
        ((300, 256, 3, 3), (2, 3, 1, 0)),
        ((600, 32, 64), (1, 2, 0)),
        ((1, 5, 1), (2, 1, 0)),
        ((4, 0, 2), (2, 0, 1)),
    ],
)
@pytest.mark.parametrize("rounding", ["nearest-even", "stochastic"])
def test_permuting_in_tiles_equals_casting_the_transpose(tmp_path, shape, axes, rounding):
    array = weights(*shape)
    tensor = stored(tmp_path / "in", [array])[0].transposed(axes)
    moved = np.ascontiguousarray(array.transpose(axes))
    expected, piece = (
        cast(moved, "float16", rounding=rounding),
        Converted(tensor, FLOAT16, Mode(rounding)),
    )
    write(tmp_path / "out", [b"ab", piece, tensor])
    assert (tmp_path / "out").read_bytes() == b"ab" + expected.tobytes() + moved.tobytes()
    assert_same(piece.read(), expected)
    assert_same(tensor.read(), moved)


def test_overflow_names_the_tensor(tmp_path):
    [tensor] = stored(tmp_path / "in", [np.float32([1, 1e6])])
    with pytest.raises(RangeError, match="'t0'"):
        write(tmp_path / "out", [Converted(tensor, FLOAT16, Mode())])


def test_a_source_that_shrinks_is_an_error(tmp_path):
    [tensor] = stored(tmp_path / "in", [weights(3 * CHUNK)])
    (tmp_path / "in").write_bytes(bytes(CHUNK))
    for use in (tensor.read, lambda: write(tmp_path / "out", [tensor])):
        with pytest.raises(InputError, match="the source changed"):
            use()


def test_work_goes_on_where_no_thread_can_start(tmp_path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("threading.Thread.start", refuse)
    [tensor] = stored(tmp_path / "in", [array := weights(5 * CHUNK)])
    write(tmp_path / "out", [tensor])
    assert (tmp_path / "out").read_bytes() == array.tobytes()


def test_memory_does_not_follow_the_size(tmp_path, monkeypatch):
    monkeypatch.setattr("narrowcast.storage.workers.core_count", lambda: 2)
    size = 128 << 20
    with (tmp_path / "in").open("wb") as file:
        file.truncate(size)
    flat = Tensor("t", FLOAT32, (8192, 4096), Extent(tmp_path / "in", 0, size))
    tracemalloc.start()
    write(
        tmp_path / "out", [Converted(t, FLOAT16, Mode()) for t in (flat, flat.transposed((1, 0)))]
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 4
