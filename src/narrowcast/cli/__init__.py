"""The `narrowcast` command. Each subcommand imports the library only when it runs."""

import errno
import sys
from typing import Any

import click

from narrowcast.cli import process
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
            cause = error.__cause__
            vague = isinstance(cause, OSError) and cause.errno in (None, errno.ENOMEM)
            message = (vague and process.lack_of_memory(error)) or error
            process.say(f"Error: {printable(message)}", err=True)
            ctx.exit(2 if isinstance(error, UsageError) else 1)


@click.group(
    cls=_Commands,
    commands=[convert_command, inspect_command, compare_command, image_command],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="narrowcast")
def commands() -> None:
    """Move ML models and tensors to lower precision, and show that the result is still right."""


@process.quick_exit()
def main() -> None:
    process.prepare()
    try:
        commands(prog_name="narrowcast")
    except Exception as error:
        message = process.lack_of_memory(error)
        if isinstance(error, OSError):  # from printing help or "Aborted!"; the API wraps all others
            process.silence(1)
            message = message or str(error)
        if not message:
            raise
        process.say(f"Error: {printable(message)}", err=True)
        sys.exit(1)
