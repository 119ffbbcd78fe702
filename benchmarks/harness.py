"""Timing and tables, shared by all benchmarks."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

NARROWCAST = Path(sys.executable).with_name("narrowcast")
CACHE = Path.home() / ".cache" / "narrowcast-benchmarks"

# A child's peak memory starts at its parent's, so a bare interpreter does the launching.
LAUNCHER = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
seconds = time.perf_counter() - start
print(json.dumps([status, seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss]))
"""
RSS_UNITS_PER_MIB = 2**20 if sys.platform == "darwin" else 2**10


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mib: float


@cache
def peer_python(name: str, requirement: str) -> Path:
    """The interpreter of an environment for a peer that pins other libraries than ours."""
    uv, folder = [sys.executable, "-m", "uv", "--quiet"], CACHE / "peers" / name
    subprocess.run([*uv, "venv", "--allow-existing", "-p", sys.executable, folder], check=True)
    # With bytecode, or a peer's first run would be timed with compiling its modules.
    subprocess.run(
        [*uv, "pip", "install", "--compile-bytecode", "-p", folder, requirement], check=True
    )
    return folder / "bin" / "python"


def process(
    argv: Sequence[object], repeats: int = 3, before: Callable[[], object] = lambda: None
) -> Run:
    """The best time and the highest memory of a whole process. `before` is not timed."""
    runs = []
    for _ in range(repeats):
        before()
        command = [sys.executable, "-S", "-c", LAUNCHER, *map(str, argv)]
        launched = subprocess.run(command, capture_output=True, text=True, check=False)
        status, seconds, peak = json.loads(launched.stdout or "[1, 0, 0]")
        if status:
            raise RuntimeError(f"{argv} failed:\n{launched.stderr}")
        runs.append(Run(seconds, peak / RSS_UNITS_PER_MIB))
    return Run(min(run.seconds for run in runs), max(run.peak_mib for run in runs))


def best(
    call: Callable[[], object], repeats: int = 5, before: Callable[[], object] = lambda: None
) -> float:
    """The best time of a call, in seconds. `before` is not timed."""
    times = []
    for _ in range(repeats):
        before()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, with floats to three significant digits."""
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(_cell, row)) + " |", flush=True)


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
