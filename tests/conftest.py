import os

import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # tests load onnxruntime before narrowcast does


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail if any test is skipped")


def pytest_sessionfinish(session):
    """CI has every outside program, so a skip there means that one no longer installs."""
    terminal = session.config.pluginmanager.get_plugin("terminalreporter")
    skipped = terminal.stats.get("skipped", []) if terminal else []
    if session.config.getoption("no_skips") and skipped:
        for report in skipped:
            terminal.write_line(f"--no-skips: {report.nodeid}: {report.longrepr[-1]}", red=True)
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
