"""The real client, against a hub that the test serves itself."""

import hashlib
import json
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import unquote, urlparse

import numpy as np
import pytest
from huggingface_hub import constants, hf_api
from safetensors.numpy import save
from support.tensor_files import assert_same, tree, weights

import narrowcast
from narrowcast import FileError, MissingFileError, UsageError
from narrowcast.api.hub import _needed

COMMIT = "1" * 40
STATE = {"a": weights(4, 4), "b": weights(3)}
FILES = {
    "config.json": b'{"dtype": "float32"}',
    "model.safetensors": save(STATE),
    "pytorch_model.bin": b"bin",
    "onnx/model.onnx": b"onnx",
    "original/other[1].safetensors": save({"c": weights(2)}),
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, status = unquote(urlparse(self.path).path), 200
        name = path.partition("/resolve/")[2].partition("/")[2]
        headers = {"X-Repo-Commit": COMMIT}
        if "/org/tiny" not in path:
            body, status, headers = b"{}", 404, {"X-Error-Code": "RepoNotFound"}
        elif name:
            body = FILES[name]
            self.server.fetched |= {name} if self.command == "GET" else set()
        elif "/tree/" in path:
            entry = lambda n, data: {"type": "file", "path": n, "size": len(data), "oid": tag(data)}  # noqa: E731
            body = json.dumps([entry(*file) for file in FILES.items()]).encode()
        else:
            siblings = [{"rfilename": name} for name in FILES]
            body = json.dumps({"id": "org/tiny", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(status)
        for key, value in (headers | {"ETag": tag(body), "Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        body = body[:1] if name == self.server.cut else body
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def tag(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched, server.cut = set(), None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        (tmp_path / "work").mkdir()
        monkeypatch.chdir(tmp_path / "work")
        yield server
        server.shutdown()


def test_every_command_takes_an_address_and_fetches_one_format(hub, tmp_path, monkeypatch):
    report = narrowcast.convert("hf://org/tiny")
    assert "onnx/model.onnx, original/other[1].safetensors, pytorch_model.bin" in report.notes[-1]
    assert hub.fetched == {"config.json", "model.safetensors"}
    assert sorted(tree(tmp_path / "work/tiny-fp16")) == ["config.json", "model.safetensors"]
    assert_same(narrowcast.load("tiny-fp16"), {n: x.astype(np.float16) for n, x in STATE.items()})
    assert narrowcast.compare("hf://org/tiny@main/", "tiny-fp16").passed
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert len(narrowcast.inspect("hf://org/tiny").tensors) == 2


def test_the_command_fetches_in_a_process_of_its_own(hub, tmp_path):
    variables = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    variables["HF_HUB_CACHE"] = constants.HF_HUB_CACHE
    command = [sys.executable, "-m", "narrowcast", "convert", "hf://models/org/tiny"]
    subprocess.run(command, env=os.environ | variables, check=True)
    assert "model.safetensors" in tree(tmp_path / "work/tiny-fp16")


def test_one_file_and_a_cache_that_holds_more_than_is_needed(hub, tmp_path):
    narrowcast.convert("hf://org/tiny/original/other[1].safetensors")
    assert hub.fetched == {"original/other[1].safetensors"}
    assert list(tree(tmp_path / "work")) == ["other[1].fp16.safetensors"]
    out = narrowcast.convert("hf://org/tiny", "out/").destination
    assert out.name == "tiny-fp16" and sorted(tree(out)) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("address", "kind", "cause"),
    [
        ("hf://org/absent", MissingFileError, "check the name"),
        ("hf://org/tiny/absent", MissingFileError, "no such file"),
        ("hf://org", UsageError, "OWNER/NAME"),
        ("hf://org/tiny/../x", UsageError, "OWNER/NAME"),
    ],
)
def test_a_wrong_address(hub, address, kind, cause):
    with pytest.raises(kind, match=cause):
        narrowcast.convert(address)


def test_a_download_that_was_cut_is_not_used_offline(hub, monkeypatch):
    hub.cut = "config.json"
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between the client's retries
    with pytest.raises(FileError, match="try again"):
        narrowcast.convert("hf://org/tiny")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(FileError, match="unset HF_HUB_OFFLINE"):
        narrowcast.convert("hf://org/tiny")
    hub.cut = None
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert "config.json" in tree(narrowcast.convert("hf://org/tiny").destination)


@pytest.mark.parametrize(
    ("inner", "result"), [("", "tiny-fp16"), ("model.safetensors", "model.fp16.safetensors")]
)
def test_no_default_result_goes_into_the_cache(hub, tmp_path, monkeypatch, inner, result):
    narrowcast.inspect("hf://org/tiny")
    snapshot = tmp_path / "cache/models--org--tiny/snapshots" / COMMIT
    before = tree(tmp_path / "cache")
    assert narrowcast.convert(snapshot / inner).destination.resolve() == tmp_path / "work" / result
    monkeypatch.chdir(snapshot)
    with pytest.raises(UsageError, match="pass -o"):
        narrowcast.convert(inner or ".")
    narrowcast.convert(inner or ".", f"{tmp_path}/")
    assert (tmp_path / result).exists() and tree(tmp_path / "cache") == before


def test_offline_without_a_copy(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(FileError, match="cannot be fetched"):
        narrowcast.convert("hf://org/tiny")


@pytest.mark.parametrize(
    ("inner", "needed", "needless"),
    [
        (
            "",
            "config.json model-1-of-2.safetensors model.safetensors.index.json 1_Pool/config.json",
            "pytorch_model.bin pytorch_model.bin.index.json consolidated.safetensors tf_model.h5 "
            "onnx/config.json onnx/model.onnx original/params.json original/consolidated.pth "
            "openvino/openvino_model.bin openvino/openvino_model.xml",
        ),
        ("", "config.json pytorch_model.bin", "flax_model.msgpack optimizer.pt"),
        (
            "",
            "model_index.json unet/config.json unet/diffusion_pytorch_model.safetensors",
            "whole.safetensors unet/diffusion_pytorch_model.fp16.safetensors",
        ),
        (
            "onnx",
            "tokenizer.json onnx/model.onnx onnx/model.onnx_data",
            "model.safetensors onnx/model_q4f16.onnx onnx/model_fp16.onnx "
            "onnx/model_fp16.onnx_data onnx/model_qint8_avx512.onnx",
        ),
        ("onnx/a.onnx", "config.json onnx/a.onnx onnx/a.onnx.data", "README.md onnx/b.onnx"),
        (
            "",
            "config.json model.safetensors head.pt vocoder/w.safetensors vad.onnx small.tflite",
            "model.onnx whole.gguf",
        ),
        ("", "config.json onnx/model.onnx onnx/tail_q4.onnx voices/af.bin", "onnx/model_q4.onnx"),
        ("m.ncnn.param", "m.ncnn.param m.ncnn.bin", "n.ncnn.bin"),
    ],
)
def test_what_is_needed(inner, needed, needless):
    names = map(PurePosixPath, f"{needed} {needless}".split())
    names = {name: 1 if "small" in name.name else 100 for name in names}
    assert sorted(map(str, _needed(names, PurePosixPath(inner)))) == sorted(needed.split())
