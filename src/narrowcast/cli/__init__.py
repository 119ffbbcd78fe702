"""The `narrowcast` command. Each subcommand imports the library only when it runs."""

import atexit
import gc
import io
import signal
import sys
from typing import Any

import click

from narrowcast.cli.comparison import compare_command
from narrowcast.cli.conversion import convert_command
from narrowcast.cli.inspection import inspect_command
from narrowcast.cli.pictures import image_command
from narrowcast.errors import NarrowcastError, UsageError
from narrowcast.report.text import printable


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except NarrowcastError as error:
            click.echo(f"Error: {printable(error)}", err=True)
            ctx.exit(2 if isinstance(error, UsageError) else 1)
        except MemoryError:
            raise click.ClickException("out of memory; nothing was written") from None


@click.group(
    cls=_Commands,
    commands=[convert_command, inspect_command, compare_command, image_command],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="narrowcast")
def commands() -> None:
    """Move ML models and tensors to lower precision, and show that the result is still right."""


def main() -> None:
    gc.set_threshold(100_000)  # a graph is many objects that all live on, so looking is wasted
    atexit.register(gc.freeze)  # spares the collections at exit
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not suit the terminal
    commands(prog_name="narrowcast")
