"""Running two TOSA graphs on the same inputs, in the reference model."""

from contextlib import ExitStack
from pathlib import Path

from narrowcast.errors import InputError
from narrowcast.options import Options
from narrowcast.precision.bench import CannotRun
from narrowcast.precision.metrics import severity
from narrowcast.results import Comparison
from narrowcast.tosa.conversion import open_bench
from narrowcast.tosa.describe import Description
from narrowcast.tosa.model import format_of_tensor, read


def compare_graphs(a: Path, b: Path, options: Options) -> Comparison:
    models, running = (read(a), read(b)), a
    with ExitStack() as cleanup:
        try:
            bench = open_bench(Description(models[0], options), cleanup)
            running = b
            differences = bench.against(models[1])
        except CannotRun as cause:
            what = str(cause).removeprefix(f"{running}: ")
            raise InputError(
                f"{running}: {what}; without --inputs, the stored tensors are compared"
            ) from None
    tensors = (t for model in models for block in model.blocks for t in block.tensors.values())
    tolerance = options.tolerance_for(map(format_of_tensor, tensors))
    passed = severity(differences) <= tolerance
    method = "in the TOSA reference model, on given inputs"
    return Comparison(None, None, tolerance, differences, passed, method)
