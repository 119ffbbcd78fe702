"""`narrowcast compare`."""

from typing import Any

import click

from narrowcast.cli import shared
from narrowcast.cli.process import say
from narrowcast.cli.progress import progress_line


@click.command("compare")
@click.argument("a")
@click.argument("b")
@shared.inputs_option
@shared.input_kind_option
@shared.input_shape_option
@shared.tolerance_option
@shared.measure_option
@shared.device_option
@shared.provider_option
@shared.library_option
@shared.dtype_option
@shared.shape_option
@shared.report_option
@shared.overwrite_option
def compare_command(**arguments: Any) -> None:
    """Measure how far B is from A.

    Two ONNX models, or two folders of them, are run with real 16-bit rounding. Other files are
    compared tensor by tensor. The exit status is 1 past the tolerance.
    """
    from narrowcast.api.comparison import compare
    from narrowcast.report import summary

    with progress_line() as progress:
        result = compare(**arguments, progress=progress)
    say(summary.comparison(result))
    if not result.passed:
        # No tolerance makes up for a missing tensor, another shape or a NaN.
        advice = "" if any(d.problem for d in result.differences) else "; --tolerance sets it"
        raise click.ClickException(f"B is not within the tolerance of {result.tolerance:g}{advice}")
