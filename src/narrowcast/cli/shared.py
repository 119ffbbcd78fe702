"""Options that several subcommands use."""

import click


def _shape(text: str) -> tuple[int, ...]:
    return tuple(int(size) for size in text.lower().replace("x", ",").split(",") if size.strip())


def _tolerance(text: str) -> tuple[str, float]:
    output, _, number = text.rpartition("=")
    try:
        return output or "*", float(number)
    except ValueError:
        raise ValueError(f"{text!r} is neither a number nor OUTPUT=NUMBER") from None


def _named(text: str) -> tuple[str, str]:
    name, _, value = text.rpartition("=")
    return name or "*", value


inputs_option = click.option(
    "--inputs",
    metavar="FILE",
    multiple=True,
    help="Samples: text, sound, pictures, .npz, .npy, .pb, or a folder of those. Repeatable.",
)
input_kind_option = click.option(
    "--input-kind",
    type=_named,
    metavar="INPUT=KIND",
    multiple=True,
    callback=lambda _context, _option, pairs: dict(pairs),
    help="Say what an input is, such as tokens, picture or state; `inspect` shows the guesses.",
)
input_shape_option = click.option(
    "--input-shape",
    type=_named,
    metavar="INPUT=1,3,H,W",
    multiple=True,
    callback=lambda _context, _option, pairs: dict(pairs),
    help="The sizes to make an input up in. A word stands for one that may vary.",
)
tolerance_option = click.option(
    "--tolerance",
    type=_tolerance,
    metavar="[OUTPUT=]X",
    multiple=True,
    callback=lambda _context, _option, pairs: dict(pairs),
    help="Largest error of any output, or of one. Repeatable.  [default: 1e-2; 5e-2 for bfloat16]",
)
measure_option = click.option(
    "--measure",
    type=_named,
    metavar="OUTPUT=KIND",
    multiple=True,
    callback=lambda _context, _option, pairs: dict(pairs) or None,
    help="Say what an output is, such as sound, tokens or boxes; `inspect` shows the guesses.",
)
device_option = click.option(
    "--device",
    metavar="cuda|webgpu|cpu",
    default="cuda",
    help="What the result is for.  [default: cuda]",
)
provider_option = click.option(
    "--provider", metavar="NAME", help="Run the result on this onnxruntime provider, unemulated."
)
library_option = click.option(
    "--custom-ops",
    metavar="LIBRARY",
    multiple=True,
    help="Load this library of onnxruntime operators. Repeatable.",
)
dtype_option = click.option(
    "--dtype", metavar="TYPE", help="The type in a raw buffer, or in a .npy that says only 'void'."
)
shape_option = click.option(
    "--shape", type=_shape, metavar="N,N,...", help="The shape of a raw buffer."
)
report_option = click.option("--report", metavar="FILE", help="Write a .json or .html report.")
overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Replace an earlier result or report."
)
