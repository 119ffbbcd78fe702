"""The file formats. Each is a package that fits `FormatModule`, with a row in api/formats.py."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from narrowcast.errors import InputError
from narrowcast.numeric.formats import Format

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


def refuse_other_targets(
    path: Path, options: Options, stored: Iterable[Format], choices: Collection[Format]
) -> None:
    """Of the types that a file format can store, only the `choices` convert, to each other."""
    for source in stored:
        target = options.policy.target_of(source)
        if target and not (source in choices and target in choices):
            raise InputError(
                f"{path}: this format cannot go from {source} to {target}; "
                f"it converts between {', '.join(map(str, choices))}"
            )
