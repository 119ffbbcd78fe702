"""PyTorch's files. Those tests that need torch as the oracle skip without it."""

import argparse
import json
import pickle
import pickletools
import random
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
from support.damage import convert_damaged
from support.tensor_files import assert_same, read_safetensors, tree, weights

import narrowcast
from narrowcast import InputError
from narrowcast.formats.checkpoints import pickles
from narrowcast.formats.checkpoints.pickles import Global, Object, Persistent

VALUES = weights(24)
ROUNDS = 400


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def view(offset=0, shape=(24,), strides=(1,), key="0"):
    storage = Persistent(("storage", Global("torch", "FloatStorage"), key, "cpu", 24))
    maker = Global("torch._utils", "_rebuild_tensor_v2")
    return Object(maker, (storage, offset, shape, strides, False, None))


def pickled(**entries):
    return pickles.dump(Object(items=[x for pair in entries.items() for x in pair]), lambda x: x)


def archive(path, text, method=zipfile.ZIP_STORED, **more):
    with zipfile.ZipFile(path, "w", method) as file:
        for name, data in ({"data.pkl": text, "data/0": VALUES.tobytes()} | more).items():
            file.writestr(f"m/{name}", data)
    return path


def flat(value, name=""):
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, x in items for k, v in flat(x, f"{name}.{key}".lstrip(".")).items()}
    return {name: value}


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("to", ["float16", "bfloat16", "float8_e4m3fn"])
def test_torch_opens_the_result_with_nesting_views_and_ties(tmp_path, torch, protocol, to):
    base = torch.from_numpy(weights(600, 400))
    state = OrderedDict(w=base, tied=base, t=base.T, rows=base[5:9], columns=base[:, 3:40:2])
    state._metadata = {"": {"version": 1}}
    image = torch.from_numpy(weights(4, 3, 5, 5)).to(memory_format=torch.channels_last)
    saved = {
        "model": state,
        "more": [torch.nn.Parameter(image), (torch.arange(4).expand(2, 4), torch.ones(2) > 0)],
        7: {"epoch": 2**70, "rate": 0.1, "name": "é", "blob": b"\xff", "set": {1}, "no": None},
        "size": torch.Size([2]),
        "empty": torch.zeros(0, 3),
        "u16": torch.ones(3).to(torch.uint16),
    }
    torch.save(saved, tmp_path / "m.pt", pickle_protocol=protocol)
    out = narrowcast.convert(tmp_path / "m.pt", to=to, force="empty").destination
    got = torch.load(out, weights_only=True, mmap=True)
    assert flat(got).keys() == flat(saved).keys() and got["model"]._metadata == state._metadata
    for have, want in zip(flat(got).values(), flat(saved).values(), strict=True):
        assert type(have) is type(want)
        if torch.is_tensor(want):
            expected = want.to(getattr(torch, to)) if want.is_floating_point() else want
            assert (have.dtype, have.stride()) == (expected.dtype, want.stride())
            assert torch.equal(have.double(), expected.double())
        else:
            assert have == want
    assert len({x.untyped_storage().data_ptr() for x in got["model"].values()}) == 1
    assert got["more"][0].data_ptr() % 64 == 0
    assert narrowcast.compare(tmp_path / "m.pt", out).passed


def test_what_is_no_plain_tensor_passes_through(tmp_path, torch):
    saved = {
        "w": torch.ones(3),
        "sparse": torch.eye(3).to_sparse(),
        "conjugate": torch.tensor([1j]).conj(),
        "args": argparse.Namespace(rate=np.float64(2)),
    }
    torch.save(saved, tmp_path / "m.ckpt")
    got = torch.load(narrowcast.convert(tmp_path / "m.ckpt").destination, weights_only=False)
    assert got["w"].dtype == torch.float16 and got["args"] == saved["args"]
    assert torch.equal(got["sparse"].to_dense(), torch.eye(3)) and got["conjugate"].item() == -1j
    with pytest.raises(InputError, match="sparse"):
        narrowcast.convert(tmp_path / "m.ckpt", tmp_path / "m.safetensors")


def test_other_files_become_pytorch_files(tmp_path, torch):
    np.savez(tmp_path / "m.npz", w=np.asfortranarray(weights(3, 4)), flags=np.array([True]))
    got = torch.load(narrowcast.convert(tmp_path / "m.npz", tmp_path / "m.pt").destination)
    expected = {"w": weights(3, 4, dtype="f2"), "flags": np.array([True])}
    assert_same({name: x.numpy() for name, x in got.items()}, expected)


def test_modules_and_the_old_format_are_refused_with_the_way_out(tmp_path, torch):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "module.pt")
    torch.save({"model": torch.nn.Linear(2, 2), "w": torch.ones(1)}, tmp_path / "inner.pt")
    torch.save({"w": torch.ones(1)}, tmp_path / "old.bin", _use_new_zipfile_serialization=False)
    for path in list(tmp_path.iterdir()):
        with pytest.raises(InputError, match=r"(module|before 1\.6).*state.dict"):
            narrowcast.convert(path, tmp_path / "out.safetensors")


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("order", ["little", "big"])
def test_views_become_safetensors(tmp_path, monkeypatch, method, order):
    monkeypatch.setattr("narrowcast.formats.checkpoints.pytorch.GATHERED", 4)
    text = pickled(
        all=view(),
        nested=[view(1, (3, 4), (1, 6)), view(2, (2, 5), (0, 2))],
        epoch=3,
    )
    more = {
        "byteorder": order,
        "data/0": VALUES.astype(">f4" if order == "big" else "<f4").tobytes(),
    }
    source = archive(tmp_path / "m.pth.tar", text, method, **more)
    report = narrowcast.convert(source, tmp_path / "m.safetensors")
    half = VALUES.astype("f2")
    expected = {
        "all": half,
        "nested.0": half.reshape(4, 6)[:, 1:4].T,
        "nested.1": np.tile(half[2:12:2], (2, 1)),
    }
    assert_same(read_safetensors(report.destination), expected)
    assert "'epoch'" in report.notes[0]
    assert_same(narrowcast.load(narrowcast.convert(source).destination), expected)


def test_views_of_one_storage_share_their_type(tmp_path):
    text = pickled(a=view(0, (12,)), b=view(12, (12,)), c=view(key="1"))
    source = archive(tmp_path / "m.pt", text, **{"data/1": VALUES.tobytes()})
    report = narrowcast.convert(source, keep="a")
    assert [d.reason for d in report.decisions] == ["--keep", "shares its storage with 'a'", ""]
    expected = {"a": VALUES[:12], "b": VALUES[12:], "c": VALUES.astype("f2")}
    assert_same(narrowcast.load(report.destination), expected)


@pytest.mark.parametrize("safetensors", [False, True])
def test_a_sharded_folder(tmp_path, safetensors):
    (folder := tmp_path / "m").mkdir()
    places = {f"w{n}": f"pytorch_model-0000{n}-of-00002.bin" for n in (1, 2)}
    for name, file in places.items():
        archive(folder / file, pickled(**{name: view()}))
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "training_args.bin").write_bytes(b"PK\x03\x04")
    out = narrowcast.convert(folder, safetensors=safetensors).destination
    stem, suffix = ("model", "safetensors") if safetensors else ("pytorch_model", "bin")
    assert json.loads((out / f"{stem}.{suffix}.index.json").read_text()) == {
        "weight_map": {f"w{n}": f"{stem}-0000{n}-of-00002.{suffix}" for n in (1, 2)},
        "metadata": {"total_size": 96},
    }
    assert len(tree(out)) == 4
    assert_same(narrowcast.load(out), dict.fromkeys(places, VALUES.astype("f2")))


def test_nothing_that_a_pickle_names_is_called_or_passed_on(tmp_path):
    call = Object(Global("os", "mkdir"), (str(tmp_path / "called"),))
    source = archive(tmp_path / "m.pt", pickled(w=view(), hook=call))
    with pytest.raises(InputError, match=r"os\.mkdir.*safetensors"):
        narrowcast.convert(source)
    narrowcast.convert(source, tmp_path / "m.safetensors")
    assert sorted(tree(tmp_path)) == ["m.pt", "m.safetensors"]


def test_no_opcode_that_calls_or_hashes_is_left_to_python():
    unsafe = {"REDUCE", "BUILD", "INST", "OBJ", "NEWOBJ", "NEWOBJ_EX", "EXT1", "EXT2", "EXT4"}
    unsafe |= {"EMPTY_DICT", "DICT", "EMPTY_SET", "FROZENSET", "BYTEARRAY8", "DUP", "PERSID"}
    ours = {
        opcode.name for opcode in pickletools.opcodes if not pickles.PLAIN.fullmatch(opcode.name)
    }
    assert ours == unsafe | {"NEXT_BUFFER", "READONLY_BUFFER"}


def doubled(times):
    value = [1]
    for _ in range(times):
        value = [value, value]
    return pickle.dumps(value, 2)


BAD = {
    "without end": doubled(60),
    "nest over": b"\x80\x02)" + b"\x85" * 100_000 + b".",
    "opcode INST": b"(ios\ngetcwd\n.",
    "past the end": pickled(w=view(1)),
    "impossible strides": pickled(w=view(23, (24,), (-1,))),
    "impossible shape": pickled(w=view(0, (2**40, 2**40), (0, 0))),
    "times the size": pickled(w=view(0, (2**40,), (0,))),
    "storage is missing": pickled(w=view(key="1")),
    "two tensors": pickled(**{"a.0": view(), "a": [view()]}),
    "opcode EXT1": b"\x80\x02\x82\x01.",
    "malformed": b"\x80\x02j\xff\xff\xff\xff.",
    "pickle is malformed": b"\x80\x04\x8d" + (2**60).to_bytes(8, "little"),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_crafted_pickle_is_refused_quickly(tmp_path, cause):
    with pytest.raises(InputError, match=cause):
        narrowcast.convert(archive(tmp_path / "m.pt", BAD[cause]))


def test_a_flipped_bit_does_not_get_a_fresh_checksum(tmp_path):
    path = archive(tmp_path / "m.pt", pickled(w=view()))
    path.write_bytes(path.read_bytes().replace(VALUES.tobytes()[:4], b"flip"))
    with pytest.raises(InputError, match="checksum"):
        narrowcast.convert(path)


def random_value(rng, depth=0):
    plain = [None, True, -1, 300, 2**80, 0.5, "é\ud800", b"\0\xff", bytearray(b"a"), (), 1j]
    if depth > 3 or rng.random() < 0.3:
        return rng.choice([*plain, {1, 2}, frozenset("a"), argparse.Namespace(a=1)])
    items = [random_value(rng, depth + 1) for _ in range(rng.randrange(4))] * rng.choice([1, 2])
    return rng.choice([list, tuple, lambda x: dict(enumerate(x)), lambda x: OrderedDict(a=x)])(
        items
    )


@pytest.mark.parametrize("protocol", range(2, 6))
def test_pickles_survive_the_round_trip(protocol):
    rng = random.Random(protocol)
    for _ in range(200):
        value = random_value(rng)
        root = pickles.load(pickle.dumps(value, protocol)).root
        assert pickle.loads(pickles.dump(root, lambda x: x)) == value


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_a_damaged_pickle_is_converted_or_refused_cleanly(tmp_path, suffix):
    ordered = Object(Global("collections", "OrderedDict"), items=["v", view(2, (3, 2), (1, 7))])
    good = pickled(a=view(), b=[ordered, (1.5, b"x", None)])
    rng, out = random.Random(0), tmp_path / f"out{suffix}"
    converted = 0
    for _ in range(ROUNDS):
        text = bytearray(good)
        for _ in range(rng.choice([1, 1, 2, 4])):
            at, start = rng.randrange(len(text)), rng.randrange(len(text))
            news = [b"", bytes([rng.randrange(256)]), good[start : start + rng.randrange(1, 9)]]
            text[at : at + rng.randrange(2)] = rng.choice(news)
        if convert_damaged(archive(tmp_path / "m.pt", bytes(text)), out):
            assert narrowcast.compare(tmp_path / "m.pt", out).passed
            out.unlink()
            converted += 1
        assert list(tree(tmp_path)) == ["m.pt"]
    assert 0 < converted < ROUNDS
