"""--overwrite replaces an earlier result, and nothing else."""

import os
import sys
from pathlib import Path

import pytest
from support.tensor_files import make_checkpoint, tree, weights

import narrowcast
from narrowcast import DestinationError, FileError


@pytest.fixture
def model(tmp_path):
    return make_checkpoint(tmp_path / "m", [{"a": weights(40)}, {"b": weights(40)}])


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def test_a_trailing_slash_puts_a_folder_inside(tmp_path, model):
    put(models := tmp_path / "models", ".git/HEAD", "other/model.safetensors")
    before = tree(models)
    report = narrowcast.convert(model, f"{models}/", overwrite=True)
    assert report.destination == models / "m-fp16"
    assert before.items() < tree(models).items()


@pytest.mark.parametrize(
    "names",
    [
        [".git/HEAD", "other/model.safetensors"],
        ["config.json"],
        ["config.json", "mine.safetensors"],
        ["model.safetensors", "mine.onnx"],
        ["model.safetensors", "chat_template.jinja"],
        ["model.safetensors", "generation_config.json"],
        ["model.safetensors", "onnx/model_fp16.onnx"],
    ],
)
def test_a_folder_that_is_no_earlier_result_is_refused(tmp_path, model, names):
    put(tmp_path / "out", *names)
    before = tree(tmp_path)
    with pytest.raises(DestinationError):
        narrowcast.convert(model, tmp_path / "out", overwrite=True)
    assert tree(tmp_path) == before


def test_moving_another_models_settings_away_lets_it_be_replaced(tmp_path, model):
    out = narrowcast.convert(model).destination
    put(out, "chat_template.jinja", "vocab.txt", "README.md")
    with pytest.raises(DestinationError, match=r"chat_template\.jinja, vocab\.txt, which"):
        narrowcast.convert(model, overwrite=True)
    for name in ("chat_template.jinja", "vocab.txt"):
        (out / name).move_into(tmp_path)
    assert "README.md" in tree(narrowcast.convert(model, overwrite=True).destination)


def test_a_folder_does_not_replace_a_file(tmp_path, model):
    put(tmp_path, "out")
    with pytest.raises(DestinationError):
        narrowcast.convert(model, tmp_path / "out", overwrite=True)
    assert (tmp_path / "out").read_text() == "out"


@pytest.mark.parametrize("added", [[], [".git/HEAD", "notes.txt", "runs/best.pt"]])
def test_old_shards_go_and_added_files_stay(tmp_path, model, added):
    other = make_checkpoint(tmp_path / "other", [{name: weights(9)} for name in "xyz"])
    out = narrowcast.convert(other, tmp_path / "out").destination
    fresh = narrowcast.convert(model, tmp_path / "fresh").destination
    put(out, *added)
    put(fresh, *added)
    narrowcast.convert(model, out, overwrite=True)
    assert tree(out) == tree(fresh)


def test_a_report_may_lie_in_the_result_but_not_replace_its_files(tmp_path, model):
    for _ in range(2):
        narrowcast.convert(model, tmp_path / "out", report=tmp_path / "out/r.json", overwrite=True)
    with pytest.raises(narrowcast.UsageError, match="a file of the result"):
        narrowcast.convert(model, tmp_path / "new", report=tmp_path / "new/config.json")


@pytest.mark.skipif(sys.platform != "linux", reason="needs an atomic exchange")
def test_a_folder_is_replaced_with_no_moment_between(model, monkeypatch):
    out = narrowcast.convert(model).destination
    before, rename = tree(out), Path.rename

    def guarded(origin, goal):
        assert out not in (origin, goal, *origin.parents)
        return rename(origin, goal)

    monkeypatch.setattr(Path, "rename", guarded)
    narrowcast.convert(model, out, to="bfloat16", overwrite=True)
    assert tree(out).keys() == before.keys() and tree(out) != before


@pytest.mark.skipif(os.name != "posix", reason="needs inode numbers")
def test_new_files_are_on_disk_before_the_old_ones_go(model, monkeypatch):
    out = narrowcast.convert(model).destination
    old, synced = out.stat().st_ino, set()

    def fsync(descriptor):
        if out.stat().st_ino == old:
            synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    narrowcast.convert(model, overwrite=True)
    assert {path.stat().st_ino for path in (out, *out.iterdir())} <= synced


@pytest.mark.parametrize("option", ["dst", "report"])
@pytest.mark.parametrize("name", ["file/new.json", "x" * 300 + ".json"], ids=["parent", "long"])
def test_an_unwritable_place_is_noticed_before_the_work(tmp_path, model, option, name):
    put(tmp_path, "file")
    with pytest.raises(FileError):
        narrowcast.convert(model, **{option: tmp_path / name}, progress=pytest.fail)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "m"]
