"""The `narrowcast` command. Each subcommand imports the library only when it runs."""

import errno
import sys
import warnings
from contextlib import ExitStack
from typing import Any

import click

from narrowcast.cli import process
from narrowcast.cli.options import COMPARE, CONVERT, IMAGE, INSPECT, OVERWRITE, given
from narrowcast.cli.process import say
from narrowcast.cli.progress import progress_line
from narrowcast.errors import NarrowcastError, ResultError, UsageError
from narrowcast.report.text import printable


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except NarrowcastError as error:
            cause = error.__cause__
            vague = isinstance(cause, OSError) and cause.errno in (None, errno.ENOMEM)
            message = (vague and process.lack_of_memory(error)) or error
            say(f"Error: {printable(message)}", err=True)
            ctx.exit(2 if isinstance(error, UsageError) else 1)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="narrowcast")
def commands() -> None:
    """Move ML models and tensors to lower precision, and show that the result is still right."""


@commands.command("convert", params=[click.Argument(["src"]), *CONVERT, OVERWRITE])
def convert_command(src: str, scheduler: str | None, **arguments: Any) -> None:
    """Convert a model, tensor file or folder, and verify the result.

    SRC is an ONNX, TOSA, pnnx or ncnn model; a .safetensors, PyTorch, .npy, .npz or raw file; a
    folder of ONNX models or a checkpoint folder; or hf://OWNER/NAME[/PATH].
    """
    from narrowcast.api.arguments import is_remote
    from narrowcast.api.conversion import convert
    from narrowcast.report import summary

    address = src if is_remote(src) else None
    try:
        with ExitStack() as stack:
            if scheduler:
                from narrowcast.formats.checkpoints.jobs import executor_for

                arguments["executor"] = stack.enter_context(executor_for(scheduler))
            report = convert(src, **given(arguments), progress=stack.enter_context(progress_line()))
    except ResultError as refusal:
        if refusal.report:
            say(summary.conversion(refusal.report, address))
        raise
    say(summary.conversion(report, address))


@commands.command("inspect", params=[click.Argument(["src"]), *INSPECT, OVERWRITE])
def inspect_command(everything: bool, as_json: bool, **arguments: Any) -> None:
    """Show what would not fit a type, and what inputs and outputs are taken for."""
    from narrowcast.api.inspection import inspect
    from narrowcast.report.document import document
    from narrowcast.report.inspection import text

    with progress_line() as progress:
        result = inspect(**given(arguments), progress=progress)
    say(document(result).rstrip() if as_json else text(result, everything=everything))


@commands.command("compare", params=[*COMPARE, OVERWRITE])
@click.argument("a")
@click.argument("b")
def compare_command(**arguments: Any) -> None:
    """Measure how far B is from A.

    Two ONNX models, or two folders of them, are run with real 16-bit rounding. Other files are
    compared tensor by tensor. The exit status is 1 past the tolerance.
    """
    from narrowcast.api.comparison import compare
    from narrowcast.report import summary

    with progress_line() as progress:
        result = compare(**given(arguments), progress=progress)
    say(summary.comparison(result))
    if not result.passed:
        # No tolerance makes up for a missing tensor, another shape or a NaN.
        advice = "" if any(d.problem for d in result.differences) else "; --tolerance sets it"
        raise click.ClickException(f"B is not within the tolerance of {result.tolerance:g}{advice}")


@commands.command("image", params=[*IMAGE, OVERWRITE])
@click.argument("pictures", metavar="PICTURE...", nargs=-1, required=True)
def image_command(**arguments: Any) -> None:
    """Turn pictures into a model's input tensor.

    Each value is (level * scale - mean) / std, with levels from 0 to 255. --mean and --std take
    one number, or one for each channel in the tensor's order.
    """
    from narrowcast.api.pictures import image

    # Pillow warns of pictures that are merely large, and of metadata that is not used here.
    warnings.filterwarnings("ignore", module="PIL")
    batch = image(**given(arguments))
    say(printable(f"{arguments['dst']}: {batch.dtype} of shape {batch.shape}"))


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
        say(f"Error: {printable(message)}", err=True)
        sys.exit(1)
