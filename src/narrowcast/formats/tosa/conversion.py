"""One trip for a TOSA model: describe, decide, apply, write."""

import shutil
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from narrowcast.errors import InputError, UsageError
from narrowcast.formats.tosa.emitter import Emitter
from narrowcast.formats.tosa.importer import Description
from narrowcast.formats.tosa.model import TosaModel
from narrowcast.formats.tosa.operators import FLOATS
from narrowcast.formats.tosa.schema import TYPE_CODES
from narrowcast.formats.tosa.writer import encode
from narrowcast.numeric.formats import FLOAT16, FLOAT32
from narrowcast.options import Options
from narrowcast.results import Report
from narrowcast.storage.output import check_destinations, staged
from narrowcast.storage.pieces import size_of
from narrowcast.storage.stream import write
from narrowcast.verify.decision import decide
from narrowcast.verify.workloads.episodes import CannotRun

if TYPE_CHECKING:
    from narrowcast.formats.tosa.runner import TosaRunner

REFERENCE_MODEL = "tosa_reference_model"


def convert_model(model: TosaModel, destination: Path, options: Options) -> Report:
    _check_options(model.path, options)
    description = Description(model, options)
    check_destinations([destination], [model.path], overwrite=options.overwrite)
    with ExitStack() as cleanup:
        outcome = decide(
            description.graph, options, lambda: open_runner(description, options, cleanup)
        )
    pieces = encode(Emitter(description, outcome.plan).graph())
    if outcome.writable:
        with staged([destination], [model.path], overwrite=options.overwrite) as [temporary]:
            write(temporary, pieces, options.progress)
    sizes = model.path.stat().st_size, sum(map(size_of, pieces))
    written = destination if outcome.writable else None
    report = Report("tosa", model.path, written, *sizes, [])
    if options.accumulate is FLOAT16 and FLOAT16 not in options.policy.targets.values():
        report.notes.append("TOSA lets only float16 accumulate in float16; the rest uses float32.")
    return outcome.concluded(report)


def open_runner(description: Description, options: Options, cleanup: ExitStack) -> TosaRunner:
    if not (program := shutil.which(REFERENCE_MODEL)):
        raise CannotRun(f"{REFERENCE_MODEL} is not on PATH (pip install tosa-tools)")
    from narrowcast.formats.tosa.runner import TosaRunner

    folder = cleanup.enter_context(TemporaryDirectory(prefix="narrowcast-"))
    return TosaRunner(description, program, Path(folder), bool(options.checks.inputs))


def _check_options(path: Path, options: Options) -> None:
    if options.accumulate not in (None, FLOAT16, FLOAT32):
        raise UsageError(f"--accumulate takes float32 or float16, not {options.accumulate}")
    for source in TYPE_CODES:
        target = options.policy.target_of(source)
        if target and not (source in FLOATS and target in FLOATS):
            raise InputError(
                f"{path}: a TOSA graph cannot go from {source} to {target}; "
                "choose --to float16, bfloat16 or float32"
            )
