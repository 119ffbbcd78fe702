"""`narrowcast convert`."""

from contextlib import ExitStack
from typing import Any, get_args

import click

from narrowcast.cli import shared
from narrowcast.cli.process import say
from narrowcast.cli.progress import progress_line
from narrowcast.errors import ResultError
from narrowcast.numeric.modes import Overflow, Rounding


def _choice(*choices: str) -> click.Choice[str]:
    return click.Choice(choices, case_sensitive=False)


@click.command("convert")
@click.argument("src")
@click.option(
    "-o",
    "--output",
    "dst",
    metavar="DST",
    help="A name, or DIR/ to write inside DIR.  [default: m.onnx gives m.fp16.onnx]",
)
@click.option(
    "--to",
    metavar="[FROM:]TYPE",
    multiple=True,
    default=["float16"],
    show_default=True,
    help="The target type; int32 means int64:int32. Repeatable. Checkpoints also take fp8-block, "
    "fp8-channel, mxfp8, mxfp4 and nvfp4.",
)
@click.option("--dequantize", is_flag=True, help="Turn a checkpoint's scaled weights into --to.")
@shared.device_option
@shared.inputs_option
@shared.input_kind_option
@shared.input_shape_option
@shared.tolerance_option
@shared.measure_option
@shared.provider_option
@shared.library_option
@click.option("--verify/--no-verify", default=True, help="Run the model, or use static rules only.")
@click.option(
    "--io",
    type=_choice("keep", "state", "convert"),
    default="keep",
    show_default=True,
    help="Which inputs and outputs to convert: none, those that are fed back, or all.",
)
@click.option("--opset", type=int, metavar="N", help="Allow raising the ONNX opset up to N.")
@click.option(
    "--weights-only", is_flag=True, help="Convert stored weights only, and compute as before."
)
@click.option("--keep", metavar="GLOB", multiple=True, help="Leave these nodes and tensors alone.")
@click.option("--keep-op", metavar="OP", multiple=True, help="Leave this operator alone.")
@click.option("--force", metavar="GLOB", multiple=True, help="Convert these, whatever the risk.")
@click.option(
    "--rounding",
    type=_choice(*get_args(Rounding)),
    default="nearest-even",
    show_default=True,
    help="How stored values are rounded.",
)
@click.option(
    "--overflow",
    type=_choice(*get_args(Overflow)),
    help="What becomes of stored values that do not fit.  [default: they stay wide]",
)
@click.option("--seed", type=int, default=0, help="The seed of stochastic rounding.")
@click.option("--layout", metavar="FROM:TO", help="Permute a tensor file, as in NCHW:NHWC.")
@shared.dtype_option
@shared.shape_option
@click.option("--safetensors", is_flag=True, help="Write a folder's PyTorch files as safetensors.")
@click.option(
    "--variant",
    is_flag=True,
    help="Keep a folder's models, and add the results beside them, as in onnx/model_fp16.onnx.",
)
@click.option("--accumulate", metavar="TYPE", help="TOSA's accumulators.  [default: float32]")
@click.option("--plan", metavar="FILE", help="Replay the decisions in a .json report.")
@shared.report_option
@click.option("--scheduler", metavar="ADDRESS", help="Convert shards on this Dask cluster.")
@shared.overwrite_option
def convert_command(scheduler: str | None, **arguments: Any) -> None:
    """Convert a model, tensor file or folder, and verify the result.

    SRC is an ONNX, TOSA, pnnx or ncnn model; a .safetensors, PyTorch, .npy, .npz or raw file; a
    folder of ONNX models or a checkpoint folder; or hf://OWNER/NAME[/PATH].
    """
    from narrowcast.api.arguments import is_remote
    from narrowcast.api.conversion import convert
    from narrowcast.report import summary

    address = arguments["src"] if is_remote(arguments["src"]) else None
    try:
        with ExitStack() as stack:
            if scheduler:
                from narrowcast.formats.checkpoints.jobs import executor_for

                arguments["executor"] = stack.enter_context(executor_for(scheduler))
            report = convert(**arguments, progress=stack.enter_context(progress_line()))
    except ResultError as refusal:
        if refusal.report:
            say(summary.conversion(refusal.report, address))
        raise
    say(summary.conversion(report, address))
