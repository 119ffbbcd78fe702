import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.tensor_files import assert_same, make_checkpoint, read_safetensors, tree, weights

import narrowcast
from narrowcast import DestinationError, InputError, MissingFileError

INDEX = "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
SHARDS = [{"a.weight": weights(4, 3), "ids": np.arange(3)}, {"b.weight": weights(5, seed=1)}]


@pytest.fixture
def model(tmp_path):
    return make_checkpoint(tmp_path / "m", SHARDS)


def document(path):
    return json.loads(path.read_bytes())


def test_shards_index_config_and_other_files(tmp_path):
    config = {
        "torch_dtype": "float32",
        "text_config": {"dtype": "float32"},
        "vision_config": {"dtype": None},
    }
    model = make_checkpoint(tmp_path / "m", SHARDS, config)
    for name in (
        "tokenizer.json",
        "pytorch_model.bin",
        "training_args.bin",
        f"._{FIRST}",
        ".git/HEAD",
        "tf/m.h5",
    ):
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(name)
    before = tree(model)
    report = narrowcast.convert(model, to="bf16")
    out = tmp_path / "m-bf16"
    assert tree(model) == before
    assert set(tree(out)) == set(before) - {".git", ".git/HEAD", f"._{FIRST}"}
    assert tree(out)["tokenizer.json"] == b"tokenizer.json"
    assert_same(read_safetensors(out / SECOND), {"b.weight": weights(5, seed=1, dtype="bfloat16")})
    assert document(out / INDEX)["metadata"] == {"total_parameters": 7, "total_size": 24 + 24 + 10}
    assert document(out / "config.json") == json.loads(
        json.dumps(config).replace("float32", "bfloat16")
    )
    assert report.notes == [
        "Copied but not converted: pytorch_model.bin, tf/m.h5.",
        f"Left out, as no part of a model: ._{FIRST}, .git.",
    ]


def test_the_config_never_makes_a_loader_overflow(tmp_path):
    model = make_checkpoint(tmp_path / "m", [{"w": weights(9)}, {"huge": np.float32([1e6])}])
    report = narrowcast.convert(model)
    assert document(report.destination / "config.json") == {"dtype": "float32"}
    assert "'huge'" in report.notes[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(model, encoding):
    for name in (INDEX, "config.json"):
        text = json.dumps(document(model / name), indent=1).replace("\n", "\r\n")
        (model / name).write_bytes(text.encode(encoding))
    out = narrowcast.convert(model, to="bf16").destination
    assert document(out / "config.json") == {"dtype": "bfloat16"}


def test_float16_computation_is_never_asked_for_without_a_run(model):
    report = narrowcast.convert(model, verify=False)
    assert document(report.destination / "config.json") == {"dtype": "float32"}
    assert "keeps float32" in report.notes[0] and report.verification.status == "skipped"


@pytest.mark.parametrize("to", ["float16", "float8_e4m3fn"])
@pytest.mark.parametrize(
    ("config", "key"),
    [({"model_type": "unknown"}, "dtype"), ({"torch_dtype": None}, "torch_dtype")],
)
def test_a_config_without_a_type_gets_the_sources(tmp_path, to, config, key):
    model = make_checkpoint(tmp_path / "m", [{"w": weights(8, 8, dtype="bfloat16")}], config)
    out = narrowcast.convert(model, to=to, verify=False).destination
    assert document(out / "config.json") == config | {key: "bfloat16"}


@pytest.mark.parametrize("to", ["float16", "bfloat16"])
def test_another_librarys_config_gets_no_new_key(tmp_path, to):
    """sentence-transformers passes each key of a Dense module's config to its constructor."""
    model = make_checkpoint(tmp_path / "m", SHARDS, {"in_features": 4, "out_features": 3})
    out = narrowcast.convert(model, to=to).destination
    assert tree(out)["config.json"] == tree(model)["config.json"]


def test_the_type_of_the_onnx_files_is_not_ours_to_change(tmp_path):
    config = {"dtype": "float32", "transformers.js_config": {"dtype": "fp32"}}
    out = narrowcast.convert(make_checkpoint(tmp_path / "m", SHARDS, config), to="bf16").destination
    assert document(out / "config.json") == config | {"dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("before", "to", "after"),
    [
        ({".fp16": "f2"}, "bf16", {".bf16": "bfloat16"}),
        ({"": "f4", ".fp16": "f2"}, "bf16", {"": "bfloat16", ".fp16": "f2"}),
        ({"": "f4", ".fp16": "f2"}, "fp16", {"": "f2", ".fp16": "f2"}),
        ({".fp32": "f4", ".bf16": "bfloat16"}, "fp16", {".fp16": "f2", ".bf16": "bfloat16"}),
    ],
)
def test_the_names_of_variants_stay_true(tmp_path, before, to, after):
    (folder := tmp_path / "m").mkdir()
    for variant, dtype in before.items():
        save_file({"w": weights(9, dtype=dtype)}, folder / f"model{variant}.safetensors")
    out = narrowcast.convert(folder, to=to).destination
    types = {path.name: read_safetensors(path)["w"].dtype for path in out.iterdir()}
    assert types == {f"model{v}.safetensors": np.dtype(dtype) for v, dtype in after.items()}


def test_a_sharded_variant_is_renamed_with_its_index(tmp_path):
    (folder := tmp_path / "m").mkdir()
    save_file({"w": weights(9, dtype="f2")}, folder / (name := "model.fp16-1-of-1.safetensors"))
    index = json.dumps({"weight_map": {"w": name}})
    (folder / "model.safetensors.index.fp16.json").write_text(index)
    out = narrowcast.convert(folder, to="bf16").destination
    [name] = document(out / "model.safetensors.index.bf16.json")["weight_map"].values()
    assert name == "model.bf16-1-of-1.safetensors" and len(tree(out)) == 2 and name in tree(out)


def test_an_index_may_list_a_tied_head_that_no_shard_stores(model):
    index = document(model / INDEX)
    index["weight_map"]["lm_head.weight"] = SECOND
    (model / INDEX).write_text(json.dumps(index))
    out = narrowcast.convert(model).destination
    assert document(out / INDEX)["weight_map"] == index["weight_map"]
    (model / "config.json").write_text('{"tie_word_embeddings": false}')
    with pytest.raises(InputError, match="lm_head"):
        narrowcast.convert(model, overwrite=True)


def test_nested_models_are_told_apart(tmp_path):
    for part in ("unet", "vae", "text_encoder"):
        make_checkpoint(tmp_path / "p" / part, SHARDS)
    report = narrowcast.convert(tmp_path / "p", to="bf16", keep=["vae/*", "b.weight"])
    assert [d.name for d in report.decisions if d.converted] == [
        "text_encoder/a.weight",
        "unet/a.weight",
    ]
    assert (
        tree(report.destination / "vae")["config.json"] == tree(tmp_path / "p/vae")["config.json"]
    )
    assert document(report.destination / "unet/config.json") == {"dtype": "bfloat16"}


def test_scales_are_kept_when_their_codes_are_in_another_shard(tmp_path):
    model = make_checkpoint(
        tmp_path / "m",
        [{"l.qweight": np.ones(2, "i4"), "norm": weights(4)}, {"l.scales": weights(2)}],
    )
    assert_same(
        read_safetensors(narrowcast.convert(model).destination / SECOND), {"l.scales": weights(2)}
    )


def test_a_folder_of_npy_files(tmp_path):
    (folder := tmp_path / "w").mkdir()
    np.save(folder / "conv.npy", weights(2, 3, 4, 5))
    np.save(folder / "huge.npy", np.float32([1e6]))
    out = narrowcast.convert(folder, layout="OIHW:OHWI").destination
    assert_same(np.load(out / "conv.npy"), weights(2, 3, 4, 5).astype("f2").transpose(0, 2, 3, 1))
    assert_same(np.load(out / "huge.npy"), np.float32([1e6]))


def test_a_snapshot_in_the_cache_is_read_through_its_links(tmp_path, model):
    repo = tmp_path / "hub/models--org--m"
    for folder in (
        snapshot := repo / "snapshots/abc",
        repo / "blobs",
        shared := tmp_path / "hub/blobs/ab",
    ):
        folder.mkdir(parents=True)
    for number, file in enumerate(model.iterdir()):
        shutil.copy(file, repo / f"blobs/{number}")
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    (repo / "blobs/0").rename(shared / "abcd")
    (repo / "blobs/0").symlink_to("../../blobs/ab/abcd")
    out = narrowcast.convert(snapshot, tmp_path / "out").destination
    assert tree(out) == tree(narrowcast.convert(model).destination)
    assert not any(path.is_symlink() for path in out.iterdir())
    with pytest.raises(DestinationError, match="the source"):
        narrowcast.convert(snapshot, repo / "blobs", overwrite=True)
    (tmp_path / "hub/token").write_text("secret")
    (snapshot / "README.md").symlink_to("../../../token")
    with pytest.raises(InputError, match="outside the folder"):
        narrowcast.convert(snapshot, tmp_path / "other")


def test_the_index_of_a_variant_that_is_absent_is_copied(model):
    text = json.dumps({"weight_map": {"w": "absent.safetensors"}})
    (model / "model.safetensors.index.fp32.json").write_text(text)
    assert (
        tree(narrowcast.convert(model).destination)["model.safetensors.index.fp32.json"]
        == text.encode()
    )


def write_index(model, file):
    (model / INDEX).write_text(json.dumps({"weight_map": {"a.weight": FIRST, "b.weight": file}}))


def only_pickles(model):
    for path in list(model.glob("model*")):
        path.unlink()
    (model / "pytorch_model.bin").write_bytes(b"\x80\x02")


FAULTS = {
    "is missing": lambda model: (model / SECOND).unlink(),
    "leaves the folder": lambda model: write_index(model, "../outside.safetensors"),
    "is not in": lambda model: write_index(model, FIRST),
    "not a map": lambda model: write_index(model, 3),
    "outside the folder": lambda model: (model / "x.txt").symlink_to("../outside.safetensors"),
    "holds it": lambda model: (model / "loop").symlink_to("."),
    "folders deep": lambda model: (model / ("d/" * 40)).mkdir(parents=True),
    "LFS": lambda model: (model / FIRST).write_text("version https://git-lfs.github.com/spec/v1\n"),
    "empty": lambda model: (model / FIRST).write_text(""),
    "not valid JSON": lambda model: (model / "config.json").write_text("[" * 100_000),
    "levels deep": lambda model: (model / "config.json").write_text('{"a":' * 99 + "1" + "}" * 99),
    "pytorch_model.bin": only_pickles,
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_folder_is_refused_and_nothing_is_left(tmp_path, model, cause):
    save_file(SHARDS[1], tmp_path / "outside.safetensors")
    FAULTS[cause](model)
    with pytest.raises((InputError, MissingFileError), match=cause):
        narrowcast.convert(model)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m", "outside.safetensors"]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such names")
def test_a_subfolder_whose_name_looks_like_a_drive(tmp_path):
    (inner := tmp_path / "m" / "a:b").mkdir(parents=True)
    narrowcast.save(inner / "w.safetensors", {"w": np.float32([1])})
    assert narrowcast.convert(tmp_path / "m").decisions[0].name == "a:b/w"
