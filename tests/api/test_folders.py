"""What holds for every folder, whether its model is ONNX or a checkpoint."""

import json
import os

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file
from support.onnx_models import dense, normal
from support.tensor_files import make_checkpoint, read_safetensors, tree, weights

import narrowcast
from narrowcast import DestinationError, InputError, MissingFileError, NoGainError, UsageError
from narrowcast.storage import permissions

SHARDS = [{"a": weights(16, 32)}, {"b": weights(16, 32, seed=1)}]


def graph(path, source="x"):
    path.parent.mkdir(parents=True, exist_ok=True)
    model = dense(f"y = MatMul({source}, W)", inputs=f"float[N,32] {source}", W=normal(32, 32))
    onnx.save(model, path)


@pytest.fixture(params=["onnx", "checkpoint", "both"])
def folder(request, tmp_path):
    if request.param != "onnx":
        make_checkpoint(tmp_path / "m", SHARDS)
    if request.param != "checkpoint":
        graph(tmp_path / "m/onnx/model.onnx")
    return tmp_path / "m"


def put(folder, *names, text="SECRET"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_secrets_are_left_out_and_named(folder):
    put(folder, ".env", ".netrc", ".huggingface/token", ".git/config", "deploy/id_rsa", "a.pem")
    put(folder, ".gitattributes", "tokens.txt", "README.md", text="public")
    (folder / "notes.txt").symlink_to(".git/config")
    report = narrowcast.convert(folder, verify=False)
    result = tree(report.destination)
    assert b"SECRET" not in result.values()
    assert {".gitattributes", "tokens.txt", "README.md"} <= result.keys()
    assert report.notes[-1].endswith(
        ": .env, .git, .huggingface, .netrc, a.pem, deploy/id_rsa, notes.txt."
    )


def test_weights_that_git_annex_holds_are_read(folder):
    expected = tree(narrowcast.convert(folder, folder.with_name("plain"), verify=False).destination)
    (store := folder / ".git/annex/objects").mkdir(parents=True)
    for path in [*folder.glob("*.safetensors"), *folder.glob("onnx/*")]:
        path.symlink_to(path.move_into(store))
    assert tree(narrowcast.convert(folder, verify=False).destination) == expected


def test_a_model_cannot_name_a_hidden_file_as_its_data(tmp_path):
    model = dense("y = MatMul(x, W)", W=normal(32, 32))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location=".env")
    with pytest.raises(InputError, match="hidden"):
        narrowcast.convert(tmp_path / "m.onnx")


def test_an_unfinished_download_is_refused(folder):
    put(folder, "vocoder.safetensors.crdownload")
    with pytest.raises(InputError, match="unfinished"):
        narrowcast.convert(folder)


def test_the_main_model_is_not_just_copied_unless_that_is_asked_for(folder):
    put(folder, "main.gguf", text="x" * 100_000)
    with pytest.raises(NoGainError, match=r"pass --keep main\.gguf"):
        narrowcast.convert(folder)
    assert "main.gguf" in tree(narrowcast.convert(folder, keep="main.gguf").destination)


@pytest.mark.parametrize("name", ["llm.pt", "text/pytorch_model.bin"])
def test_main_weights_in_pytorchs_format_convert_beside_other_models(folder, name):
    (folder / name).parent.mkdir(exist_ok=True)
    narrowcast.save(folder / name, {"w": weights(99, 99)})
    narrowcast.save(folder / "voice.pt", {"w": weights(2, 2)})
    out = narrowcast.convert(folder, verify=False).destination
    assert narrowcast.load(out / name)["w"].dtype == np.float16
    assert tree(out)["voice.pt"] == tree(folder)["voice.pt"]


@pytest.mark.parametrize(("present", "missing"), [((1, 3), 2), ((0, 1), 2), ((1, 2), 3)])
def test_a_missing_shard_is_refused_without_an_index(folder, present, missing):
    for number in present:
        save_file({f"w{number}": weights(4)}, folder / f"tower-0{number}-of-03.safetensors")
    with pytest.raises(MissingFileError, match=f"shard {missing} of 3"):
        narrowcast.convert(folder)


def test_an_index_without_its_shards_is_refused_beside_other_weights(tmp_path):
    folder = make_checkpoint(tmp_path / "m", SHARDS)
    for path in folder.glob("*.safetensors"):
        path.replace(folder / "head.safetensors")
    with pytest.raises(MissingFileError, match="model-00001"):
        narrowcast.convert(folder)


def test_a_damaged_model_is_copied_only_if_that_is_asked_for(folder):
    graph(folder / "second.onnx")
    os.truncate(folder / "second.onnx", 2000)
    with pytest.raises(InputError, match=r"--keep second\.onnx"):
        narrowcast.convert(folder)
    out = narrowcast.convert(folder, keep="second.onnx").destination
    assert tree(out)["second.onnx"] == tree(folder)["second.onnx"]


def test_samples_and_a_tolerance_need_not_suit_every_model(folder, tmp_path):
    graph(folder / "a.onnx", "u")
    graph(folder / "b.onnx", "v")
    (samples := tmp_path / "samples").mkdir()
    for name in "uvz":
        np.savez(samples / f"{name}.npz", **{name: normal(2, 32)})
    report = narrowcast.convert(folder, inputs=samples, tolerance=0.02)
    given = {part.part for part in report.parts if part.verification.inputs == "given"}
    assert report.verified and given == {"a.onnx", "b.onnx"}
    assert any("none of the models" in note and "z.npz" in note for note in report.notes)


@pytest.mark.parametrize("name", ["tokenizer.json", "plan.json"])
def test_a_report_never_replaces_a_file_that_the_job_read(tmp_path, name):
    table = dense("y = Gather(W, input_ids)", "float[N,S,32] y", "int64[N,S] input_ids")
    onnx.save(table, model := tmp_path / "m.onnx")
    put(tmp_path, "tokenizer.json", "config.json", text="{}")
    narrowcast.convert(model, tmp_path / "first.onnx", report=tmp_path / "plan.json")
    before = tree(tmp_path)
    with pytest.raises(DestinationError, match="reads that file"):
        plan = tmp_path / "plan.json"
        narrowcast.convert(model, plan=plan, report=tmp_path / name, overwrite=True)
    assert tree(tmp_path) == before


@pytest.mark.parametrize(("dtype", "scale", "helps"), [("f4", 1e30, True), ("f8", 1e200, False)])
def test_bfloat16_is_advised_only_where_it_helps(tmp_path, dtype, scale, helps):
    huge = weights(8, 8, dtype=dtype) * scale
    folder = make_checkpoint(tmp_path / "m", [{"a": huge, "b": huge.copy()}])
    with pytest.raises(NoGainError) as refusal:
        narrowcast.convert(folder)
    assert ("--to bfloat16" in str(refusal.value)) == helps
    followed = narrowcast.convert(folder, **({"to": "bfloat16"} if helps else {"force": "*"}))
    assert all(decision.converted for decision in followed.decisions)


def test_compare_and_inspect_notice_a_wrong_checksum(tmp_path):
    narrowcast.save(good := tmp_path / "good.pt", {"w": (values := weights(8, 8))})
    data = bytearray(good.read_bytes())
    data[data.index(values.tobytes())] ^= 1
    (bad := tmp_path / "bad.pt").write_bytes(data)
    for job in (lambda: narrowcast.compare(good, bad), lambda: narrowcast.inspect(bad)):
        with pytest.raises(InputError, match="checksum"):
            job()


def test_renamed_shards_take_linear_work(tmp_path, monkeypatch):
    (folder := tmp_path / "m").mkdir()
    for number in range(1, 41):
        narrowcast.save(folder / f"pytorch_model-{number}-of-40.bin", {f"w{number}": weights(4)})
    looks, exists = [], permissions.exists
    monkeypatch.setattr(permissions, "exists", lambda path: looks.append(path) or exists(path))
    narrowcast.convert(folder, safetensors=True)
    assert 40 <= len(looks) < 5 * 40


def test_a_new_format_keeps_the_names_of_side_files_and_drops_mistrals_copy(tmp_path):
    (folder := tmp_path / "m").mkdir()
    for name in ("pytorch_model.bin", "head.pt", "consolidated.00.pth"):
        narrowcast.save(folder / name, {"layers.0.fc.weight": weights(64, 64)})
    report = narrowcast.convert(folder, to="fp8-channel")
    assert tree(report.destination).keys() == {"model.safetensors", "head.pt"}
    assert any("consolidated.00.pth" in note for note in report.notes)


def test_a_variant_leaves_the_source_files_as_they_are(folder):
    report = narrowcast.convert(folder, to="bfloat16", variant=True, verify=False)
    before, after = tree(folder), tree(report.destination)
    assert before.items() < after.items()
    assert all("bf16" in name for name in after.keys() - before.keys())
    for options in ({"to": "nvfp4"}, {"to": "int32"}):
        with pytest.raises(UsageError, match="--variant"):
            narrowcast.convert(folder, variant=True, **options)


@pytest.mark.parametrize("variant", [False, True])
def test_a_checkpoints_earlier_variant_gives_way_to_the_result(tmp_path, variant):
    folder = make_checkpoint(tmp_path / "m", SHARDS)
    save_file({"stale": weights(4, dtype="f2")}, folder / "model.fp16.safetensors")
    out = narrowcast.convert(folder, variant=variant).destination
    places = json.loads((out / "model.safetensors.index.fp16.json").read_text())["weight_map"]
    assert places["b"] == "model.fp16-00002-of-00002.safetensors"
    assert (
        read_safetensors(out / places["b"])["b"].tobytes() == SHARDS[1]["b"].astype("f2").tobytes()
    )
    assert "model.fp16.safetensors" not in tree(out)
    plain = read_safetensors(out / "model-00002-of-00002.safetensors")["b"]
    assert plain.dtype == (np.float32 if variant else np.float16)
