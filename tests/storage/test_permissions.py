import os
import stat

import numpy as np
import onnx
import pytest
from support.onnx_models import dense, normal
from support.tensor_files import make_checkpoint, weights

import narrowcast
from narrowcast.storage.output import staged
from narrowcast.storage.permissions import copy_file

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs permission bits")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def test_a_folder_and_its_files_stay_private(tmp_path):
    model = make_checkpoint(tmp_path / "m", [{"a": weights(40)}])
    (model / "keys").mkdir(0o710)
    (model / "keys/names.txt").touch(0o600)
    model.chmod(0o700)
    out = narrowcast.convert(model).destination
    for path in (model, *model.rglob("*")):
        assert mode(out / path.relative_to(model)) == mode(path)


@pytest.mark.parametrize(
    ("source", "replaced", "expected"),
    [(0o644, 0o644, 0o644), (0o600, 0o644, 0o600), (0o644, 0o600, 0o600), (0o440, 0o666, 0o640)],
)
def test_a_file_is_as_private_as_its_source_and_what_it_replaces(
    tmp_path, source, replaced, expected
):
    np.save(path := tmp_path / "t.npy", weights(4))
    path.chmod(source)
    for name in ("out.npy", "r.json"):
        (tmp_path / name).touch()
        (tmp_path / name).chmod(replaced)
    narrowcast.convert(path, tmp_path / "out.npy", report=tmp_path / "r.json", overwrite=True)
    assert mode(tmp_path / "out.npy") == mode(tmp_path / "r.json") == expected


def test_private_external_data_makes_the_model_private(tmp_path):
    model = dense("y = MatMul(x, W)", W=normal(32, 32))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="data")
    (tmp_path / "data").chmod(0o600)
    assert mode(narrowcast.convert(tmp_path / "m.onnx", verify=False).destination) == 0o600


@pytest.mark.parametrize("may_change_group", [True, False])
def test_another_group_gains_nothing(tmp_path, monkeypatch, may_change_group):
    np.save(path := tmp_path / "t.npy", weights(4))
    path.chmod(0o640)
    try:
        os.chown(path, -1, path.stat().st_gid + 1)
    except PermissionError:
        pytest.skip("needs a second group")
    if not may_change_group:
        monkeypatch.setattr(os, "chown", lambda *_: os.stat(tmp_path / "absent"))  # noqa: PTH116
    out = narrowcast.convert(path).destination
    assert mode(out) == (0o640 if may_change_group else 0o600)
    assert (out.stat().st_gid == path.stat().st_gid) == may_change_group


def test_renamed_files_copies_and_the_unfinished_output(tmp_path):
    (source := tmp_path / "m").mkdir()
    (source / "old.bin").touch(0o600)
    (source / "run.sh").touch(0o755)
    with staged([tmp_path / "out"], [source, *source.iterdir()], overwrite=False) as [folder]:
        assert mode(folder.parent) == 0o700
        folder.mkdir()
        (folder / "new.bin").touch()
        copy_file(source / "run.sh", folder / "run.sh")
    assert [mode(tmp_path / "out" / name) for name in ("new.bin", "run.sh")] == [0o600, 0o755]
