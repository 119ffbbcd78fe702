"""TOSA 1.0 and 1.1 graphs, as flatbuffers."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from narrowcast.errors import InputError, UsageError
from narrowcast.formats import refuse_other_targets
from narrowcast.formats.tosa.emitter import Emitter
from narrowcast.formats.tosa.importer import Description
from narrowcast.formats.tosa.model import read
from narrowcast.formats.tosa.operators import FLOATS
from narrowcast.formats.tosa.schema import TYPE_CODES
from narrowcast.inspection import Guess
from narrowcast.numeric.formats import FLOAT16, FLOAT32
from narrowcast.options import Options
from narrowcast.results import Comparison, Report
from narrowcast.storage.output import check_destinations, staged
from narrowcast.storage.pieces import size_of
from narrowcast.storage.stream import write
from narrowcast.storage.tensor import Tensor
from narrowcast.verify.decision import decide
from narrowcast.verify.workloads.episodes import CannotRun

if TYPE_CHECKING:
    from narrowcast.formats.tosa.runner import TosaRunner


def convert(source: Path, destination: Path, options: Options) -> Report:
    if options.accumulate not in (None, FLOAT16, FLOAT32):
        raise UsageError(f"--accumulate takes float32 or float16, not {options.accumulate}")
    refuse_other_targets(source, options, TYPE_CODES, FLOATS)
    description = Description(read(source), options)
    check_destinations([destination], [source], overwrite=options.overwrite)
    with TemporaryDirectory(prefix="narrowcast-") as folder:
        outcome = decide(description.graph, options, lambda: _runner(description, folder))
    pieces = description.model.encoded(Emitter(description, outcome.plan).tables)
    if outcome.writable:
        with staged([destination], [source], overwrite=options.overwrite) as [temporary]:
            write(temporary, pieces, options.progress)
    sizes = source.stat().st_size, sum(map(size_of, pieces))
    report = Report("tosa", source, destination if outcome.writable else None, *sizes, [])
    if options.accumulate is FLOAT16 and FLOAT16 not in options.policy.targets.values():
        report.notes.append("TOSA lets only float16 accumulate in float16; the rest uses float32.")
    return outcome.concluded(report)


def compare_graphs(a: Path, b: Path, options: Options) -> Comparison:
    """Run both on the same inputs, in the reference model."""
    from narrowcast.verify.comparison import compare

    with TemporaryDirectory(prefix="narrowcast-") as folder:
        try:
            first, second = (_runner(Description(read(x), options), folder) for x in (a, b))
            return compare(first, second, options)
        except CannotRun as cause:
            advice = "without --inputs, the stored tensors are compared"
            raise InputError(f"{a}: {cause}; {advice}") from None


def tensors(source: Path, options: Options) -> list[Tensor]:
    return read(source).constants()


def guesses(source: Path, options: Options) -> list[Guess]:
    from narrowcast.formats.tosa.runner import TosaRunner
    from narrowcast.verify.outputs import guesses_for

    # Nothing is run, so the reference model and a folder for it are not needed.
    return guesses_for(
        lambda: TosaRunner(Description(read(source), options), Path(), True), options.checks
    )


def files(source: Path) -> list[Path]:
    return [source]


def _runner(description: Description, folder: str) -> TosaRunner:
    from narrowcast.formats.tosa.runner import REFERENCE_MODEL, TosaRunner

    if not shutil.which(REFERENCE_MODEL):
        raise CannotRun(f"{REFERENCE_MODEL} is not on PATH (pip install tosa-tools)")
    return TosaRunner(description, Path(folder), bool(description.options.checks.inputs))
