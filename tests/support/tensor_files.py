"""Tensor files written and read by outside libraries, or by hand where those refuse."""

import json

import ml_dtypes  # noqa: F401 (gives NumPy the names of its types)
import numpy as np
import safetensors
from safetensors.numpy import save_file

CODES = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "BOOL": "bool", "C64": "complex64"}
KINDS = {"F": "float", "I": "int", "U": "uint"}


def weights(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng(seed).normal(0, 0.5, shape)).astype(dtype)


def assert_same(got, expected):
    """Bit for bit, in type, shape and values; for dicts, in their names too."""
    if isinstance(expected, dict):
        assert sorted(got) == sorted(expected)
        for name in expected:
            assert_same(got[name], expected[name])
    else:
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert got.tobytes() == expected.tobytes()


def read_safetensors(path):
    return {
        name: np.frombuffer(
            bytes(entry["data"]),
            CODES.get(entry["dtype"]) or KINDS[entry["dtype"][0]] + entry["dtype"][1:],
        ).reshape(entry["shape"])
        for name, entry in safetensors.deserialize(path.read_bytes())
    }


def read_npz(path):
    with np.load(path) as archive:
        return dict(archive)


def header_of(path):
    data = path.read_bytes()
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])


def safetensors_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def npy_bytes(text, data=b""):
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text.encode() + data


def make_checkpoint(folder, shards, config=None):
    """A folder as transformers saves it, from a list of dicts of arrays."""
    folder.mkdir(parents=True)
    places = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file(shard, folder / name, {"format": "pt"})
        places |= dict.fromkeys(shard, name)
    total = sum(array.nbytes for shard in shards for array in shard.values())
    index = {"metadata": {"total_parameters": 7, "total_size": total}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config or {"dtype": "float32"}))
    return folder


def tree(folder):
    """Everything below a folder: each file's bytes, and None for a folder."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }
