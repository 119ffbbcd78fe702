"""The command in a real process, with closed streams, signals and limits."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs sh, signals and /dev/full")

HANG_UP = """
import os, signal
from narrowcast.cli import main
from narrowcast.storage import output
inherit = output.inherit
output.inherit = lambda *arguments: (os.kill(os.getpid(), signal.SIGHUP), inherit(*arguments))
main()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("t.npy", np.ones(4, "f4"))


def shell(line, **streams):
    line = line.replace("narrowcast ", '"$0" -m narrowcast ')
    argv = ["sh", "-c", line, sys.executable, HANG_UP]
    result = subprocess.run(argv, text=True, stderr=subprocess.PIPE, check=False, **streams)
    assert "Traceback" not in result.stderr and "Exception" not in result.stderr
    return result.returncode, result.stderr


def names():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize("streams", ["2>&-", "<&- >&- 2>&-", "2>/dev/full"])
def test_the_work_needs_no_streams(streams):
    assert shell(f"narrowcast convert t.npy {streams}") == (0, "")
    assert np.load("t.fp16.npy").tolist() == [1] * 4
    assert shell(f"narrowcast convert t.npy --to nothing {streams}") == (2, "")


@pytest.mark.parametrize("line", ["convert t.npy", "inspect t.npy --json", "--help"])
def test_a_full_standard_output_gets_one_line(line):
    status, message = shell(f"narrowcast {line} >/dev/full")
    assert (status, message.count("\n")) == (1, 1) and "No space" in message


def test_a_reader_that_has_gone_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    assert shell("narrowcast convert t.npy", stdout=writer) == (0, "")


def test_a_hang_up_cleans_up_unless_it_is_ignored():
    assert shell('env --default-signal=HUP "$0" -c "$1" convert t.npy')[0] == 1
    assert names() == ["t.npy"]
    assert shell('trap "" HUP; "$0" -c "$1" convert t.npy')[0] == 0


def test_exit_handlers_of_the_job_still_run():
    code = (
        "import atexit, os; from narrowcast.cli import main; from narrowcast.storage import output;"
        "output.inherit = lambda *_: atexit.register(os.mkdir, 'done'); main()"
    )
    subprocess.run([sys.executable, "-c", code, "convert", "t.npy"], check=True)
    assert names() == ["done", "t.fp16.npy", "t.npy"]


def test_a_low_address_space_limit_is_named():
    status, message = shell("ulimit -v 60000; narrowcast convert t.npy")
    assert status == 1 and "ulimit -v" in message and names() == ["t.npy"]


@pytest.mark.parametrize(
    "line", ['convert ""', 'convert t.npy -o ""', 'inspect ""', 'compare t.npy ""']
)
def test_an_empty_path_is_not_the_current_folder(line):
    status, message = shell(f"narrowcast {line}")
    assert status == 2 and "empty path" in message
