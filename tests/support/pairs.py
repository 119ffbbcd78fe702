"""Small ncnn and pnnx models, written without narrowcast, and ncnn as their judge."""

import zipfile

import numpy as np
import pytest


def param_text(lines):
    outputs = sum(int(line.split()[3]) for line in lines)
    return "".join(f"{line}\n" for line in ("7767517", f"{len(lines)} {outputs}", *lines))


def tagged(values):
    return bytes(4) + raw(values)


def raw(values):
    return np.asarray(values, "<f4").tobytes()


def write_ncnn(folder, lines, data):
    (folder / "m.ncnn.bin").write_bytes(data)
    (folder / "m.ncnn.param").write_text(param_text(lines))
    return folder / "m.ncnn.param"


def write_pnnx(folder, lines, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(folder / "m.pnnx.bin", "w", compression) as archive:
        for name, values in members.items():
            with archive.open(name, "w", force_zip64=True) as member:
                member.write(values.tobytes())
    (folder / "m.pnnx.param").write_text(param_text(lines), "utf-8")
    return folder / "m.pnnx.param"


def run_ncnn(param, inputs, output):
    ncnn = pytest.importorskip("ncnn")
    net = ncnn.Net()
    for option in ("fp16_storage", "fp16_packed", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{option}", False)
    net.opt.num_threads = 1
    assert net.load_param(str(param)) == 0
    assert net.load_model(str(param.with_suffix(".bin"))) == 0
    with net.create_extractor() as extractor:
        for name, values in inputs.items():
            extractor.input(name, ncnn.Mat(values).clone())
        status, result = extractor.extract(output)
        assert status == 0
        return np.array(result)
