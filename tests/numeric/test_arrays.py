import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from narrowcast import InputError, RangeError, UsageError, cast
from narrowcast.numeric import threads

pytestmark = pytest.mark.usefixtures("backend")

BASE = np.random.default_rng(0).standard_normal((6, 300, 401), np.float32)
BASE.flags.writeable = False
LAYOUTS = {
    "contiguous": BASE,
    "fortran": BASE.T,
    "permuted": BASE.transpose(1, 2, 0),
    "stepped": BASE[:, :, ::2],
    "reversed": BASE[::-1, :, ::-1],
    "long rows": BASE.reshape(2, -1)[:, 1:],
    "broadcast": np.broadcast_to(BASE[0, 0], (7, 401)),
    "big-endian": BASE.astype(">f4"),
    "unaligned": np.frombuffer(b"x" + BASE.tobytes(), np.float32, offset=1),
    "field": np.rec.fromarrays([BASE[0, 0] > 0, BASE[0, 0]])["f1"],
    "empty": BASE[:, :0],
    "empty big-endian": np.empty((3, 0), ">f4"),
    "0-d": np.array(0.56, np.float32),
    "0-d big-endian": np.array(0.56, ">f8"),
}


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_layout(name):
    values = LAYOUTS[name]
    result = cast(values, "float16")
    np.testing.assert_array_equal(result, values.astype(np.float16), strict=True)
    plain = np.array(values, values.dtype.newbyteorder("="), order="C")
    lucky = [cast(x, "bf16", rounding="stochastic", seed=3).tobytes() for x in (values, plain)]
    assert lucky[0] == lucky[1]


def test_random_views_into_random_views():
    random = np.random.default_rng(1)
    for _ in range(200):
        shape = random.integers(1, 9, random.integers(1, 5))
        index = tuple(slice(None, None, random.choice([-2, -1, 1, 1, 3])) for _ in shape)
        values = random.standard_normal(shape)[index].transpose(random.permutation(len(shape)))
        frame = np.full([2 * size for size in values.shape], 7, random.choice(["<f2", ">f2"]))
        window = tuple(
            slice(0, None, 2) if random.random() < 0.5 else slice(n) for n in values.shape
        )
        expected, out = frame.copy(), frame[window]
        expected[window] = values
        assert cast(values, np.float16, out=out) is out
        assert (frame == expected).all()


@pytest.mark.parametrize("rounding", ["nearest-even", "stochastic"])
@pytest.mark.parametrize(("source", "target"), [("f4", "f2"), ("i8", "i1"), ("f2", "f8")])
def test_large_views_into_large_views(source, target, rounding):
    random = np.random.default_rng(3)

    def view(shape, dtype):
        order, steps = random.permutation(len(shape)), random.choice([-2, -1, 1, 1], len(shape))
        frame = np.zeros([2 * shape[axis] for axis in order], random.choice(["<", ">"]) + dtype)
        whole = frame.transpose(np.argsort(order))[tuple(slice(None, None, s) for s in steps)]
        return frame, whole[tuple(map(slice, shape))]

    for shape in [(100_003,), (301, 333), (33_000, 3), (7, 130, 1, 111)] * 3:
        (_, values), (frame, out) = view(shape, source), view(shape, target)
        values[...] = random.uniform(2, 120, shape)
        expected = cast(np.array(values, source, order="C"), np.dtype(target), rounding=rounding)
        cast(values, np.dtype(target), rounding=rounding, out=out)
        assert (out == expected).all()
        assert np.count_nonzero(frame) == out.size


def test_a_seed_of_none_draws_a_new_one():
    first, second = (cast(BASE[0], "fp16", rounding="stochastic", seed=None) for _ in range(2))
    assert (first != second).any()


@pytest.mark.parametrize("name", ["FLOAT8E4M3FN", "fp8_e4m3fn", "F8_E4M3", "e4m3"])
def test_names_of_a_float8(name):
    assert cast(1, name).dtype == ml_dtypes.float8_e4m3fn


@pytest.mark.parametrize("value", [0.56, np.float32(0.56), [0.56, 2], ((1, 2),), True, [], 3])
def test_scalars_and_lists(value):
    np.testing.assert_array_equal(cast(value, "HALF"), np.array(value, np.float16), strict=True)


def test_big_endian_bfloat16():
    values = BASE[0, 0].astype(ml_dtypes.bfloat16)
    swapped = values.view("<u2").astype(">u2").view(values.dtype.newbyteorder(">"))
    assert (cast(swapped, "float32") == values.astype(np.float32)).all()


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(BASE[0], requires_grad=True).T
    for dtype in (torch.float32, torch.bfloat16, torch.float8_e4m3fn):
        given = tensor.to(dtype)
        for target in (torch.float16, torch.bfloat16, torch.float8_e5m2, torch.float64):
            result, expected = cast(given, target), given.detach().to(target)
            assert result.dtype is target and torch.equal(result.double(), expected.double())
    scalar = cast(torch.tensor(0.5, dtype=torch.bfloat16), "float32")
    assert (scalar.shape, scalar.item()) == ((), 0.5)
    assert cast(torch.empty(0, 3), "e4m3").shape == (0, 3)
    out = torch.zeros(4, dtype=torch.bfloat16)
    assert cast([1.0, 2.0], "bfloat16", out=(view := out[::2])) is view
    assert out.tolist() == [1, 0, 2, 0]
    with pytest.raises(InputError, match="meta"):
        cast(torch.empty(2, device="meta"), "float16")


def test_tensors_that_speak_only_dlpack():
    class Foreign:
        values = BASE[0, 0].copy()

        def __dlpack__(self, **options):
            return self.values.__dlpack__(**options)

    assert (cast(Foreign(), "float16") == Foreign.values.astype(np.float16)).all()


def test_out_may_overlap():
    memory = BASE.ravel().copy()
    halves = cast(memory, "float16", out=memory.view(np.float16)[5 : 5 + memory.size])
    assert (halves == BASE.ravel().astype(np.float16)).all()
    assert (cast(halves, "float32", out=memory) == BASE.ravel().astype(np.float16)).all()


def test_an_error_in_place_leaves_the_values():
    memory = np.array([1, 1e9], np.float32)
    with pytest.raises(RangeError):
        cast(memory, "float16", out=memory.view(np.float16)[:2])
    assert memory.tolist() == [1, 1e9]


@pytest.mark.parametrize("order", "CF")
def test_overflow_names_the_count_and_the_first(order):
    values = BASE.copy(order)
    values[0, 0, 0], values[2, 299, 7], values[3, 0, 0], values[5, 9, 9] = np.inf, -65520, 1e9, 1e9
    message = r"^3 of 721800 values do not fit float16.*-65520\.0 at index \(2, 299, 7\)"
    with pytest.raises(OverflowError, match=message):
        cast(values, "float16")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"to": "float17"}, UsageError, "unknown type"),
        ({"to": "int8"}, UsageError, "quantization"),
        ({"rounding": "nearest"}, UsageError, "nearest-even"),
        ({"overflow": "clip"}, UsageError, "saturate"),
        ({"rounding": "stochastic", "seed": 1.5}, UsageError, "integer"),
        ({"x": [1j]}, InputError, "complex"),
        ({"x": [[1], [1, 2]]}, InputError, "as an array"),
        ({"x": b"ab"}, InputError, "from_bytes"),
        ({"x": np.zeros(1, "V2")}, InputError, "from_bits"),
        ({"x": np.ma.array([1.0])}, InputError, "mask"),
        ({"out": np.zeros(1, np.uint16)}, UsageError, "uint16"),
        ({"out": np.zeros(2, np.float16)}, InputError, r"\(2,\).*\(1,\)"),
        ({"out": np.frombuffer(b"ab", np.float16)}, UsageError, "writable"),
    ],
)
def test_refusals(arguments, error, message):
    with pytest.raises(error, match=message):
        cast(**{"x": [1.0], "to": "float16"} | arguments)


def test_stochastic_rounding_depends_on_the_seed_and_not_on_threads(monkeypatch):
    results = set()
    for cores in (1, 2, 7):
        monkeypatch.setattr(threads, "core_count", lambda cores=cores: cores)
        threads._pool.cache_clear()
        results |= {cast(BASE, "fp16", rounding="stochastic", seed=1).tobytes() for _ in range(20)}
    threads._pool.cache_clear()
    assert len(results) == 1
    assert cast(BASE, "fp16", rounding="stochastic", seed=2).tobytes() not in results


@pytest.mark.parametrize("strided", [False, True])
def test_several_threads(strided):
    flat = BASE.ravel()[::-1] if strided else BASE.ravel()
    expected = flat.astype(np.float16).view(np.uint16)

    def agrees(size):
        return (cast(flat[:size], "float16").view(np.uint16) == expected[:size]).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, np.random.default_rng(2).integers(0, flat.size, 600)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_after_fork_and_at_exit():
    code = """
import atexit, os, warnings, numpy as np
from narrowcast import cast
warnings.simplefilter("ignore")
x = np.ones(4_000_000, "f4")
works = lambda to: bool((cast(x, to) == 1).all() and (cast(x[::2], to) == 1).all())
works("float16")
if not os.fork():
    os._exit(not (works("float16") and works("float64")))
atexit.register(lambda: print(works("float16")))
print(os.wait()[1])
"""
    assert python(code).split() == ["0", "True"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forks_while_another_thread_casts_for_the_first_time():
    code = """
import os, signal, threading, warnings, numpy as np
from narrowcast import cast
warnings.simplefilter("ignore")
x = np.ones(2_000_000, "f4")
cast(x[:1], "float16")
other = threading.Thread(target=lambda: [cast(x, to) for to in ("float16", "bfloat16")])
other.start()
children = 0
while other.is_alive() and children < 8:
    if not os.fork():
        signal.alarm(40)
        os._exit(not all(cast(x, to).view("u2").all() for to in ("float16", "bfloat16")))
    children += 1
print(sum(os.wait()[1] for _ in range(children)))
"""
    assert python(code) == "0"


def test_a_first_cast_while_the_interpreter_exits():
    imports = "import atexit, numpy as np; from narrowcast import cast"
    call = "print(cast(np.ones(4_000_000), 'float16').all())"
    assert python(f"{imports}; atexit.register(lambda: {call})") == "True"


def test_a_small_cast_loads_nothing_heavy():
    heavy = "{'onnx', 'llvmlite', 'ml_dtypes', 'PIL', 'torch'}"
    code = f"import sys, narrowcast as n; n.cast([0.1], 'fp16'); print({heavy} & {{*sys.modules}})"
    assert python(code) == "set()"


def test_swapped_values_survive_an_error_in_an_out_that_overlaps_them():
    values = np.array([1, 2, 1e9, 4], ">f4")
    with pytest.raises(RangeError):
        cast(values, "float16", out=values.view(np.float16)[:4])
    assert values.tolist() == [1, 2, 1e9, 4]
