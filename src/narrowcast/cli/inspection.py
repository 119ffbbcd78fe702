"""`narrowcast inspect`."""

from typing import Any

import click

from narrowcast.cli import shared
from narrowcast.cli.process import say
from narrowcast.cli.progress import progress_line


@click.command("inspect")
@click.argument("src")
@click.option(
    "--to",
    metavar="[FROM:]TYPE",
    multiple=True,
    default=["float16"],
    help="The type to measure against. Repeatable.  [default: float16]",
)
@click.option("--all", "everything", is_flag=True, help="List every tensor, not only the worst.")
@click.option("--json", "as_json", is_flag=True, help="Print everything as JSON.")
@shared.input_kind_option
@shared.input_shape_option
@shared.measure_option
@shared.dtype_option
@shared.shape_option
@shared.report_option
@shared.overwrite_option
def inspect_command(everything: bool, as_json: bool, **arguments: Any) -> None:
    """Show what would not fit a type, and what inputs and outputs are taken for."""
    from narrowcast.api.inspection import inspect
    from narrowcast.report.document import document
    from narrowcast.report.inspection import text

    with progress_line() as progress:
        result = inspect(**arguments, progress=progress)
    say(document(result).rstrip() if as_json else text(result, everything=everything))
