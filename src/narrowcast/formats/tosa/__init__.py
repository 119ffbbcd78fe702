"""TOSA 1.0 and 1.1 graphs, as flatbuffers."""

from pathlib import Path

from narrowcast.formats.tosa.model import read
from narrowcast.inspection import Guess
from narrowcast.options import Options
from narrowcast.results import Report
from narrowcast.storage.tensor import Tensor


def convert(source: Path, destination: Path, options: Options) -> Report:
    from narrowcast.formats.tosa.conversion import convert_model

    return convert_model(read(source), destination, options)


def tensors(source: Path, options: Options) -> list[Tensor]:
    return read(source).constants()


def guesses(source: Path, options: Options) -> list[Guess]:
    from narrowcast.formats.tosa.importer import Description
    from narrowcast.formats.tosa.runner import TosaRunner
    from narrowcast.verify.outputs import guesses_for

    # Nothing is run, so the reference model and a folder for it are not needed.
    return guesses_for(
        lambda: TosaRunner(Description(read(source), options), "", Path(), True), options.checks
    )


def files(source: Path) -> list[Path]:
    return [source]
