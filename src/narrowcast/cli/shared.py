"""Options and the progress display that several subcommands use."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from narrowcast.storage.progress import Progress, silent


def _shape(text: str) -> tuple[int, ...]:
    return tuple(int(size) for size in text.lower().replace("x", ",").split(",") if size.strip())


inputs_option = click.option(
    "--inputs",
    metavar="FILE",
    multiple=True,
    help="Sample inputs: .npz by name, .npy, or a folder of those or of .pb files. Repeatable.",
)
tolerance_option = click.option(
    "--tolerance",
    type=float,
    metavar="X",
    help="Largest relative L2 error of any output.  [default: 1e-2; 5e-2 for bfloat16]",
)
dtype_option = click.option(
    "--dtype", metavar="TYPE", help="The type in a raw buffer, or in a .npy that says only 'void'."
)
shape_option = click.option(
    "--shape", type=_shape, metavar="N,N,...", help="The shape of a raw buffer."
)
report_option = click.option("--report", metavar="FILE", help="Write a .json or .html report.")
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace existing outputs.")


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Show progress on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield silent
        return
    from rich import console, progress

    stage = progress.TextColumn("{task.description}", markup=False)
    columns = (progress.SpinnerColumn(), stage, progress.BarColumn(), progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Reading", total=None)

        def show(stage: str, done: int, total: int) -> None:
            # A finished task would stop the clock, and another stage may follow.
            bar.update(task, description=stage, completed=done, total=total + 1)

        yield show
