"""The parent's side of `worker.py`."""

import os
import pickle
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from tempfile import TemporaryDirectory
from typing import Any

from narrowcast.formats.onnx.files import writer
from narrowcast.formats.onnx.files.model import OnnxModel
from narrowcast.formats.onnx.runner import worker
from narrowcast.formats.onnx.runner.session import failure
from narrowcast.options import Options
from narrowcast.verify.workloads.episodes import CannotRun, Endless

# glibc would give each segment's memory back, only to fault it in again for the next one.
REUSE_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}


def can_start_python() -> bool:
    """In a frozen or embedding application, `sys.executable` starts the application again."""
    is_python = Path(sys.executable or "").name.lower().startswith(("python", "pypy"))
    return is_python and not getattr(sys, "frozen", False) and Path(worker.__file__).is_file()


class Process:
    """Holds one model at a time. Where Python cannot be started, that is in this process."""

    def __init__(self, libraries: Sequence[Path]) -> None:
        self._libraries = [str(library) for library in libraries]
        self._child: Popen[bytes] | None = None
        self._local: worker.Worker | None = None
        self._folder: TemporaryDirectory[str] | None = None
        self.loaded: OnnxModel | None = None

    def start(self) -> None:
        """Calling this early hides the time that it takes."""
        if not can_start_python():
            self._local = self._local or worker.Worker()
        elif not self._child:
            command = [sys.executable, "-P", worker.__file__]
            environment = REUSE_MEMORY | os.environ
            self._child = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=environment)
            assert self._child.stdin
            pickle.dump(sys.path, self._child.stdin)
            self._child.stdin.flush()

    def load(self, model: OnnxModel, provider: str | None) -> list[str]:
        """Write the model to a file and load that. Returns the nodes that fell back to the CPU."""
        self._remove_files()
        self._folder = TemporaryDirectory(prefix="narrowcast-", ignore_cleanup_errors=True)
        path = Path(self._folder.name, "model.onnx")
        writer.write(model, path, (), Options())
        fallbacks: list[str] = self.ask("load", str(path), provider, self._libraries)
        self.loaded = model
        return fallbacks

    def ask(self, method: str, *arguments: Any, seconds: float | None = None) -> Any:
        self.start()
        if self._local:
            error, result = self._local.answer(method, arguments)
        else:
            error, result = self._exchange((method, arguments), seconds)
        if error:
            raise failure(error)
        return result

    def close(self) -> None:
        if child := self._child:
            child.kill()
            with suppress(OSError), child:
                pass
        self._child = self._local = None
        self._remove_files()

    def _remove_files(self) -> None:
        if self._folder:
            self._folder.cleanup()
        self._folder = self.loaded = None

    def _exchange(self, request: object, seconds: float | None) -> Any:
        child = self._child
        assert child and child.stdin and child.stdout
        with ThreadPoolExecutor(1) as thread:
            try:
                pickle.dump(request, child.stdin, pickle.HIGHEST_PROTOCOL)
                child.stdin.flush()
                return thread.submit(pickle.load, child.stdout).result(seconds)
            except BaseException as error:
                child.kill()
                thread.shutdown()
                self.close()
                if isinstance(error, TimeoutError):
                    raise Endless(f"no result after {seconds:.0f} s") from None
                if isinstance(error, OSError | EOFError | pickle.UnpicklingError):
                    raise CannotRun("onnxruntime crashes on it") from None
                raise
