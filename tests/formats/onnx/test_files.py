"""Reading and writing: every way to store a weight, and every kind of bad file."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.damage import convert_damaged
from support.onnx_models import HALF, SINGLE, build, dense, error, normal, run

import narrowcast
from narrowcast.formats.onnx.files import writer

X = {"x": normal(4, 32)}
WEIGHTS = normal(32, 32, scale=0.2, seed=1)


def save(model, path, **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.ModelProto.FromString(model.SerializeToString()), path, **settings)
    return path


def save_external(path, **entries):
    save(dense("y = MatMul(x, W)"), path, save_as_external_data=True, location="w.bin")
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = str(entries.get(entry.key, entry.value))
    path.write_bytes(model.SerializeToString())
    return path


def test_every_kind_of_storage_gives_the_same_bytes(tmp_path):
    typed = dense("y = MatMul(x, W)")
    typed.graph.initializer[0].CopyFrom(helper.make_tensor("W", SINGLE, [32, 32], WEIGHTS.ravel()))
    sources = [
        save(dense("y = MatMul(x, W)"), tmp_path / "raw.onnx"),
        save(typed, tmp_path / "typed.ONNX", format="protobuf"),
        save_external(tmp_path / "external.onnx"),
    ]
    results = [narrowcast.convert(source).destination for source in sources]
    results.append(narrowcast.convert(results[0]).destination)
    assert len({path.read_bytes() for path in results}) == 1
    assert results[1].name == "typed.fp16.ONNX"
    got = numpy_helper.to_array(onnx.load(results[0]).graph.initializer[0])
    assert got.tobytes() == WEIGHTS.astype(np.float16).tobytes()


def test_large_tensors_in_constants_and_subgraphs(tmp_path):
    model = dense("""s = ReduceSum <keepdims=0> (x) c = Equal(s, s) h = MatMul(x, K)
        y = If (c) <then_branch = t () => (float[N,32] a) { a = MatMul(h, V) },
                    else_branch = e () => (float[N,32] b) { b = Identity(h) }>""")
    model.graph.node[-1].attribute[0].g.initializer.append(numpy_helper.from_array(WEIGHTS, "V"))
    constant = helper.make_node("Constant", [], ["K"], value=numpy_helper.from_array(WEIGHTS))
    model.graph.node.insert(0, constant)
    report = narrowcast.convert(save(model, tmp_path / "m.onnx"))
    assert report.verified and report.size_after == report.destination.stat().st_size
    assert report.size_after < 0.6 * report.size_before
    assert error(run(report.destination, X), run(model, X)) < 1e-2


def test_a_result_too_large_for_one_file_gets_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "LARGEST_FILE", 2000)
    model = dense("h = MatMul(x, W) y = MatMul(h, V)", V=WEIGHTS)
    result = narrowcast.convert(save(model, tmp_path / "m.onnx")).destination
    assert {p.name for p in tmp_path.iterdir()} == {"m.onnx", "m.fp16.onnx", "m.fp16.onnx.data"}
    onnx.checker.check_model(result, full_check=True)
    assert {t.data_type for t in onnx.load(result).graph.initializer} == {HALF}
    assert error(run(result, X), run(model, X)) < 1e-2


def test_a_hugging_face_cache_works(tmp_path):
    blobs, snapshot = tmp_path / "models--a--b/blobs", tmp_path / "models--a--b/snapshots/1/onnx"
    save_external(blobs / "m.onnx").rename(blobs / "aa")
    (blobs / "w.bin").rename(blobs / "bb")
    snapshot.mkdir(parents=True)
    (snapshot / "m.onnx").symlink_to("../../../blobs/aa")
    (snapshot / "w.bin").symlink_to("../../../blobs/bb")
    assert narrowcast.convert(snapshot / "m.onnx", tmp_path / "out.onnx").verified


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../w.bin"}, "leaves the folder"),
        ({"location": "/w.bin"}, "leaves the folder"),
        ({"location": "absent.bin"}, "missing"),
        ({"offset": 8}, "cut short"),
        ({"offset": -8}, "malformed"),
        ({"length": 2**42}, "cut short"),
        ({"length": 16}, "does not suit its shape"),
    ],
)
def test_bad_external_data(tmp_path, entries, message):
    with pytest.raises(narrowcast.NarrowcastError, match=message):
        narrowcast.convert(save_external(tmp_path / "m.onnx", **entries))
    assert {path.name for path in tmp_path.iterdir()} == {"m.onnx", "w.bin"}


def test_external_tensors_may_be_tied_but_not_overlap(tmp_path):
    source = save_external(tmp_path / "m.onnx")
    model = onnx.load(source, load_external_data=False)
    twin = model.graph.initializer.add()
    twin.CopyFrom(model.graph.initializer[0])
    twin.name = "twin"
    source.write_bytes(model.SerializeToString())
    assert narrowcast.convert(source).verified
    twin.dims[0], twin.external_data[-1].value = 16, "2048"
    source.write_bytes(model.SerializeToString())
    with pytest.raises(narrowcast.InputError, match="overlap"):
        narrowcast.convert(source, overwrite=True)


def test_the_data_file_is_no_destination(tmp_path):
    source = save_external(tmp_path / "m.onnx")
    (tmp_path / "link.onnx").symlink_to("w.bin")
    for name in ("w.bin", "link.onnx", "m.onnx"):
        with pytest.raises(FileExistsError, match="is the source"):
            narrowcast.convert(source, tmp_path / name, overwrite=True)


def deeply_nested(depth):
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "g", [], [])
    data = graph.SerializeToString()
    for _ in range(depth):
        for number in (6, 5, 1):  # a graph in an attribute, in a node, in a graph
            data = writer.wire.header(number, len(data)) + data
    return writer.wire.header(7, len(data)) + data


def promising_terabytes():
    model = dense("y = MatMul(x, W)")
    model.graph.initializer[0].dims[:] = [2**20, 2**20]
    return model.SerializeToString()


RECURSIVE = """g (float[1] x) => (float[1] y) { y = local.F(x) }
    <domain: "local", opset_import: ["local" : 1]> F (a) => (b) { b = local.F(a) }"""
BAD_FILES = {
    "empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "cut short": dense("y = MatMul(x, W)").SerializeToString()[:2000],
    "another format": b"\x93NUMPY\x01\x00" + bytes(200),
    "no graph": b"\x08\x07",
    "more than 30 deep": deeply_nested(500),
    "does not suit its shape": promising_terabytes(),
    "cycle": dense("a = Add(x, y) y = Relu(a)").SerializeToString(),
    "nothing makes it": dense("y = Add(x, absent)").SerializeToString(),
    "made twice": dense("y = Relu(x) y = Tanh(x)").SerializeToString(),
    "call themselves": build(RECURSIVE, domains=["local"]).SerializeToString(),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_files_get_a_one_line_cause(tmp_path, cause):
    (tmp_path / "m.onnx").write_bytes(BAD_FILES[cause])
    with pytest.raises(narrowcast.InputError, match=rf"^\S*m\.onnx: [^\n]*{cause}[^\n]*$"):
        narrowcast.convert(tmp_path / "m.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def test_damaged_bytes_never_give_a_traceback(tmp_path):
    body = "h = MatMul(x, W) s = Shape(h) z = ConstantOfShape(s) a = Add(h, z) y = Softmax(a)"
    intact, random = dense(body, W=WEIGHTS[:8]).SerializeToString(), np.random.default_rng(0)
    refused = 0
    for _ in range(300):
        data = bytearray(intact)
        for place in random.integers(-120, 200, 2):
            data[place] = random.integers(256)
        (tmp_path / "m.onnx").write_bytes(data)
        refused += convert_damaged(tmp_path / "m.onnx", verify=False) is None
    assert 0 < refused < 300
