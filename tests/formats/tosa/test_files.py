"""Reading and writing, against Arm's schema, and files that must be refused."""

import json
import re
import shutil
import struct
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
from support.damage import convert_damaged, damaged_copies
from support.tosa_graphs import Builder, convnet, error, run, tool

import narrowcast
from narrowcast.errors import InputError
from narrowcast.formats.tosa import schema, writer
from narrowcast.formats.tosa.model import MAX_NESTING, read


@pytest.fixture
def arm_schema():
    if not (flatc := shutil.which("flatc")):
        pytest.skip("flatc is not on PATH")
    found = Path(flatc).resolve().parents[1].glob("lib/*/site-packages/tosa_tools/bin/tosa.fbs")
    return next(found, None) or pytest.skip("flatc is not the one of tosa-tools")


def convert(source, **options):
    return narrowcast.convert(source, verify=False, overwrite=True, **options).destination


def test_our_tables_are_those_of_the_schema(arm_schema):
    text = re.sub("//.*", "", arm_schema.read_text())
    bodies = dict(re.findall(r"(?:table|enum|union) (\w+)[^{]*{([^}]*)}", text))
    names = {key: re.findall(r"[A-Z]\w*", bodies[key]) for key in ("Op", "Attribute", "DType")}
    assert (names["Op"], len(names["DType"])) == (schema.OPERATORS, len(schema.TYPE_NAMES))
    kinds = {
        "int32": "int",
        "[int32]": "[int]",
        "[ubyte]": "data",
        "bool": "bool",
        "string": "string",
    }
    for op, table in zip(schema.OPERATORS[1:], names["Attribute"], strict=True):
        fields = re.findall(r"(\w+): ?([\[\]\w]+)[^;]*;", bodies[table])
        assert list(schema.TABLES[op].items()) == [(f, kinds.get(k, "uint")) for f, k in fields]


def test_a_copy_loses_nothing(tmp_path, arm_schema):
    release = {"_major": 2026, "_minor": 2, "_micro": 1, "_modifier": "rc"}
    scaled = {"scale_type": "FP8UE8M0", "scale_data": [127], "block_shape": "BLOCK_SHAPE_32"}
    custom = {"operator_name": "mine", "domain_name": "é", "implementation_attrs": [1, 2, 3]}
    block = {
        "name": "main",
        "operators": [
            {"op": "CONST", "inputs": [], "outputs": ["w"], "location": {"text": "a.py:1"}},
            {"op": "CUSTOM", "attribute_type": "CustomAttribute", "attribute": custom}
            | {"inputs": ["w", "v"], "outputs": ["y"]},
        ],
        "tensors": [
            {"name": "w", "shape": [32], "type": "FP4E2M1", "data": list(range(16)), **scaled},
            {"name": "v", "type": "FP32", "data": [1] * 4, "variable": True, "variable_name": "s"},
            {"name": "y", "type": "INT48", "is_unranked": True},
        ],
        "outputs": ["y"],
        "shapes": [{"name": "s", "rank": 1, "data": [4, 0, 0, 0, 0, 0, 0, 0]}],
    }
    graph = {
        "version": {"_major": 1, "_minor": 1, "_patch": 0, "_draft": False},
        "regions": [{"name": "main", "blocks": [block]}],
        "software_version": release,
        "compatibility": {"min_reader_version": release, "features": 2},
    }
    (tmp_path / "m.json").write_text(json.dumps(graph))
    tool("flatc", "-b", "-o", tmp_path, arm_schema, tmp_path / "m.json")
    copy = convert(tmp_path / "m.tosa")
    tool("flatc", "--json", "--strict-json", "-o", tmp_path, arm_schema, "--", copy)
    assert json.loads(copy.with_suffix(".json").read_text()) == graph


def test_data_moves_out_of_a_large_buffer_and_stays_there(tmp_path, monkeypatch):
    graph, inputs = convnet()
    inline = graph.save(tmp_path / "m.tosa", "y")
    with monkeypatch.context() as patch:
        patch.setattr(writer, "MAX_INLINE_BYTES", 100)
        outside = convert(inline, to="keep")
    result = convert(outside)
    weight = read(result).blocks[0].tensors["weight"]
    assert (weight["offset"] % 8, weight["size"]) == (0, 272)
    assert narrowcast.compare(inline, result).passed
    assert np.array_equal(run(outside, inputs), run(inline, inputs))
    assert error(run(result, inputs), run(inline, inputs)) < 1e-2


@pytest.mark.parametrize("version", [(0, 80), (1, 2), (2, 0)])
def test_other_versions_are_refused(tmp_path, version):
    with pytest.raises(InputError, match=f"version {version[0]}.{version[1]} "):
        convert(convnet()[0].save(tmp_path / "m.tosa", "y", version=version))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda g: g.tensors["weight"].update(shape=[2**20, 2**20]), "its shape needs"),
        (lambda g: g.tensors["weight"].update(shape=[-1]), "impossible shape"),
        (lambda g: g.tensors["weight"].update(type=99), "not in the TOSA 1.1 schema"),
        (lambda g: g.block["operators"][-1].update(op=999), "not in the TOSA 1.1 schema"),
        (lambda g: g.block["operators"][-1].update(inputs=["y"]), "cycle through 'y'"),
        (lambda g: g.block["operators"][-1].update(inputs=["z"]), "'z' is used, but never"),
        (lambda g: g.add("ABS", ["x"], ["y"]), "'y' is produced twice"),
        (lambda g: g.add("COND_IF", [], [], then_graph="gone"), "'gone' does not exist"),
        (lambda g: g.add("COND_IF", [], [], then_graph="main", else_graph="main"), "body of two"),
    ],
)
def test_malformed_graphs_are_refused(tmp_path, spoil, message):
    graph, _ = convnet()
    spoil(graph)
    with pytest.raises(InputError, match=message):
        convert(graph.save(tmp_path / "m.tosa", "y"))
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("depth", [MAX_NESTING, MAX_NESTING + 1])
def test_nesting_has_a_limit(tmp_path, depth):
    blocks = [Builder(f"level{level}") for level in range(depth + 1)]
    blocks[0].input("c", (), "bool")
    for level, block in enumerate(blocks[:-1]):
        block.add("COND_IF", ["c"], [], then_graph=f"level{level + 1}", else_graph=f"else{level}")
    bodies = [b.region() for b in blocks[1:] + [Builder(f"else{level}") for level in range(depth)]]
    source = blocks[0].save(tmp_path / "m.tosa", bodies=bodies)
    if depth > MAX_NESTING:
        with pytest.raises(InputError, match="more than 64 deep"):
            convert(source)
    else:
        assert len(read(convert(source)).blocks) == 2 * depth + 1


@pytest.mark.parametrize(("size", "message"), [(548, "overlaps"), (2**42, "past the end")])
def test_offsets_are_checked(tmp_path, size, message):
    graph, _ = convnet()
    for tensor in graph.tensors.values():
        tensor.update({"offset": 2, "size": 1} if "data" in tensor else {})
    source = graph.save(tmp_path / "m.tosa", "y")
    source.write_bytes(source.read_bytes().replace(struct.pack("<Q", 544), struct.pack("<Q", size)))
    with pytest.raises(InputError, match=message):
        convert(source)


def test_shared_tables_cannot_unfold_into_a_huge_graph(tmp_path):
    builder = flatbuffers.Builder()

    def table(*references):
        builder.StartObject(len(references))
        for slot, reference in enumerate(references):
            builder.PrependUOffsetTRelativeSlot(slot, reference, 0)
        return builder.EndObject()

    def thousand(item):
        builder.StartVector(4, 1000, 4)
        for _ in range(1000):
            builder.PrependUOffsetTRelative(item)
        return builder.EndVector()

    builder.StartObject(1)
    builder.PrependInt32Slot(0, 1, -1)
    version = builder.EndObject()
    regions = thousand(table(0, thousand(table(0, thousand(table())))))
    builder.Finish(table(version, regions), b"TOSA")
    (tmp_path / "m.tosa").write_bytes(builder.Output())
    with pytest.raises(InputError, match="past the limit"):
        convert(tmp_path / "m.tosa")


def test_damage_gives_our_errors_or_a_readable_result(tmp_path):
    source, readable = convnet()[0].save(tmp_path / "m.tosa", "y"), 0
    for data in damaged_copies(source.read_bytes(), 300):
        source.write_bytes(data)
        if result := convert_damaged(source, verify=False):
            assert read(result).blocks
            readable += 1
    assert 0 < readable < 300
