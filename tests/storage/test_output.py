import errno
import os
from pathlib import Path

import pytest
from support.tensor_files import tree

import narrowcast
from narrowcast import DestinationError, FileError, InputError, MissingFileError
from narrowcast.storage.output import check_destinations, staged
from narrowcast.storage.paths import member


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "model" / "weights"
    path.parent.mkdir()
    path.write_text("source")
    return path


def test_every_name_for_a_source_is_refused(tmp_path, source):
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    (tmp_path / "folder").symlink_to(source.parent)
    for name in (
        "model/weights",
        "soft",
        "hard",
        "folder/weights",
        "model/../model/weights",
        "model",
        ".",
    ):
        with pytest.raises(DestinationError, match="the source"):
            check_destinations([tmp_path / name], [source], overwrite=True)


def test_a_roundabout_name_through_a_missing_folder_is_refused(tmp_path, source):
    with pytest.raises(DestinationError, match="the source"):
        check_destinations([tmp_path / "new/../model/weights"], [source], overwrite=True)


def test_a_place_inside_a_source_folder_is_refused(tmp_path, source):
    (tmp_path / "folder").symlink_to(source.parent)
    for name in ("model/new", "folder/deeper/new"):
        with pytest.raises(DestinationError, match="lies in the source"):
            check_destinations([tmp_path / name], [source.parent], overwrite=True)


def test_an_existing_destination_needs_overwrite(tmp_path, source):
    (tmp_path / "dangling").symlink_to("nowhere")
    for path in (source, tmp_path / "dangling"):
        with pytest.raises(DestinationError, match="--overwrite"):
            check_destinations([path], [], overwrite=False)


def test_a_destination_that_appears_meanwhile_is_kept(tmp_path):
    out = tmp_path / "out"
    with pytest.raises(DestinationError), staged([out], [], overwrite=False) as [temporary]:
        temporary.write_text("ours")
        out.write_text("theirs")
    assert tree(tmp_path) == {"out": b"theirs"}


def test_a_file_never_replaces_a_folder(tmp_path, source):
    before = tree(tmp_path)
    with (
        pytest.raises(DestinationError),
        staged([source.parent], [], overwrite=True) as [temporary],
    ):
        temporary.write_text("new")
    assert tree(tmp_path) == before


def test_files_are_replaced_and_parents_made(tmp_path, source):
    places = [source, tmp_path / "a/b/file", tmp_path / "unused"]
    with staged(places, [], overwrite=True) as [old, file, _]:
        old.write_text("1")
        file.write_text("2")
    assert tree(tmp_path) == {
        "model": None,
        "model/weights": b"1",
        "a": None,
        "a/b": None,
        "a/b/file": b"2",
    }


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space"), FileError)],
)
def test_a_failure_leaves_nothing(tmp_path, source, failure, raised):
    before = tree(tmp_path)
    with pytest.raises(raised), staged([source, tmp_path / "a/b/c"], [], overwrite=True) as paths:
        for path in paths:
            path.write_text("new")
        raise failure
    assert tree(tmp_path) == before


@pytest.mark.parametrize("moves", range(4))
def test_an_interruption_between_moves_restores_the_old_files(tmp_path, monkeypatch, moves):
    places = [tmp_path / "model", tmp_path / "data"]
    for place in places:
        place.write_text("old")
    rename, calls = Path.rename, iter(range(100))

    def interrupted(origin, goal):
        rename(origin, goal)
        if next(calls) == moves:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt), staged(places, [], overwrite=True) as paths:
        for path in paths:
            path.write_text("new")
    assert tree(tmp_path) == {"model": b"old", "data": b"old"}


@pytest.mark.parametrize(
    "name", ["../secret", "a/../../secret", "..\\secret", "C:x", "", "a\0", "link", "up/secret"]
)
def test_a_member_cannot_leave_its_folder(tmp_path, source, name):
    (tmp_path / "secret").write_text("secret")
    (source.parent / "link").symlink_to(tmp_path / "secret")
    (source.parent / "up").symlink_to(tmp_path)
    for spelled in (name, str(tmp_path / "secret")):
        with pytest.raises(InputError, match="the folder"):
            member(source.parent, spelled, source)


def test_a_member_may_be_spelled_as_on_windows(tmp_path, source):
    assert member(tmp_path, "model\\weights", source) == source
    with pytest.raises(MissingFileError):
        member(tmp_path, "model/other", source)


@pytest.mark.skipif(os.name != "posix", reason="the causes are worded by the system")
@pytest.mark.parametrize(("name", "cause"), [("x" * 300, "too long"), ("loop", "symbolic links")])
def test_a_source_that_cannot_be_looked_at_is_not_called_missing(tmp_path, name, cause):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(FileError, match=cause):
        narrowcast.inspect(tmp_path / name)
    with pytest.raises(OSError, match=cause):
        member(tmp_path, name, tmp_path)


@pytest.mark.parametrize("name", [".", ".."])
def test_the_current_folder_is_never_replaced(tmp_path, monkeypatch, name):
    (here := tmp_path / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir(here)
    with pytest.raises(DestinationError, match="current folder"):
        check_destinations([Path(name)], [], overwrite=True)
