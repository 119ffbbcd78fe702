"""The file formats. Each is a package that fits `FormatModule`, with a row in api/formats.py."""

from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from narrowcast.inspection import Guess
    from narrowcast.options import Options
    from narrowcast.results import Report
    from narrowcast.storage.tensor import Tensor


class FormatModule(Protocol):
    def convert(self, source: Path, destination: Path, options: Options) -> Report:
        """Write the result through `storage.output.staged`, and say what was done."""

    def tensors(self, source: Path, options: Options) -> list[Tensor]:
        """The stored tensors, not yet read, for `inspect` and `compare`."""

    def files(self, source: Path) -> list[Path]:
        """Every file that belongs to the source, so that no output replaces one."""


class RunnableFormat(FormatModule, Protocol):
    def guesses(self, source: Path, options: Options) -> list[Guess]:
        """What the model's inputs are taken for, for `inspect`."""
