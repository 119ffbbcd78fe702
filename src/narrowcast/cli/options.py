"""The options of the commands. Each becomes the API's keyword of the same name."""

from collections.abc import Callable
from functools import partial
from typing import Any, get_args

import click

from narrowcast.numeric.modes import Overflow, Rounding


def option(names: str, metavar: str | None, help: str, **more: Any) -> click.Option:
    return click.Option(names.split(), metavar=metavar, help=help, **more)


def flag(names: str, help: str) -> click.Option:
    return option(names, None, help, is_flag=True)


def choice(name: str, choices: tuple[str, ...], help: str) -> click.Option:
    return option(name, None, help, type=click.Choice(choices, case_sensitive=False))


def by_name(name: str, metavar: str, help: str, read: Callable[[str], Any] = str) -> click.Option:
    """Repeatable `NAME=VALUE`, as a mapping. A bare value goes by the name `*`."""

    def pair(text: str) -> tuple[str, Any]:
        key, _, value = text.rpartition("=")
        return key or "*", read(value)

    return many(name, metavar, help, type=pair, callback=lambda _c, _o, pairs: dict(pairs) or None)


def shape(text: str) -> list[int]:
    return [int(size) for size in text.lower().replace("x", ",").split(",") if size.strip()]


def number(text: str) -> float:
    numerator, _, denominator = text.partition("/")
    return float(numerator) / (float(denominator or 1) or float("nan"))


def numbers(text: str) -> list[float]:
    return [number(part) for part in text.split(",")]


many = partial(option, multiple=True)

RUNNING = [
    option("--device", "cuda|webgpu|cpu", "What the result is for.  [default: cuda]"),
    many(
        "--inputs",
        "FILE",
        "Samples: text, sound, pictures, .npz, .npy, .pb, or a folder of those. Repeatable.",
    ),
    by_name(
        "--tolerance",
        "[OUTPUT=]X",
        "Largest error of any output, or of one. Repeatable.  [default: 1e-2; 5e-2 for bfloat16]",
        float,
    ),
    option("--provider", "NAME", "Run the result on this onnxruntime provider, unemulated."),
    many("--custom-ops", "LIBRARY", "Load this library of onnxruntime operators. Repeatable."),
]
DESCRIBING = [
    by_name(
        "--input-kind",
        "INPUT=KIND",
        "Say what an input is, such as tokens, picture or state; `inspect` shows the guesses.",
    ),
    by_name(
        "--input-shape",
        "INPUT=1,3,H,W",
        "The sizes to make an input up in. A word stands for one that may vary.",
    ),
    by_name(
        "--measure",
        "OUTPUT=KIND",
        "Say what an output is, such as sound, tokens or boxes; `inspect` shows the guesses.",
    ),
    option("--dtype", "TYPE", "The type in a raw buffer, or in a .npy that says only 'void'."),
    option("--shape", "N,N,...", "The shape of a raw buffer.", type=shape),
]
REPORT = option("--report", "FILE", "Write a .json or .html report.")
OVERWRITE = flag("--overwrite", "Replace an earlier result or report.")

CONVERT = [
    option(
        "-o --output dst",
        "DST",
        "A name, or DIR/ to write inside DIR.  [default: m.onnx gives m.fp16.onnx]",
    ),
    many(
        "--to",
        "[FROM:]TYPE",
        "The target type; int32 means int64:int32. Repeatable. Checkpoints also take fp8-block, "
        "fp8-channel, mxfp8, mxfp4 and nvfp4.  [default: float16]",
    ),
    flag("--dequantize", "Turn a checkpoint's scaled weights into --to."),
    *RUNNING,
    *DESCRIBING,
    option("--verify/--no-verify", None, "Run the model, or use static rules only.", default=True),
    choice(
        "--io",
        ("keep", "state", "convert"),
        "Which inputs and outputs to convert: none, those that are fed back, or all.  "
        "[default: keep]",
    ),
    option("--opset", "N", "Allow raising the ONNX opset up to N.", type=int),
    flag("--weights-only", "Convert stored weights only, and compute as before."),
    many("--keep", "GLOB", "Leave these nodes and tensors alone."),
    many("--keep-op", "OP", "Leave this operator alone."),
    many("--force", "GLOB", "Convert these, whatever the risk."),
    choice("--rounding", get_args(Rounding), "How stored values round.  [default: nearest-even]"),
    choice(
        "--overflow",
        get_args(Overflow),
        "What becomes of stored values that do not fit.  [default: they stay wide]",
    ),
    option("--seed", "N", "The seed of stochastic rounding.", type=int),
    option("--layout", "FROM:TO", "Permute a tensor file, as in NCHW:NHWC."),
    flag("--safetensors", "Write a folder's PyTorch files as safetensors."),
    flag("--variant", "Keep a folder's models, and add the results, as in onnx/model_fp16.onnx."),
    option("--accumulate", "TYPE", "TOSA's accumulators.  [default: float32]"),
    option("--plan", "FILE", "Replay the decisions in a .json report."),
    option("--scheduler", "ADDRESS", "Convert shards on this Dask cluster."),
    REPORT,
]
COMPARE = [*RUNNING, *DESCRIBING, REPORT]
INSPECT = [
    many("--to", "[FROM:]TYPE", "The type to measure against. Repeatable.  [default: float16]"),
    flag("--all everything", "List every tensor, not only the worst."),
    flag("--json as_json", "Print everything as JSON."),
    *DESCRIBING,
    REPORT,
]
IMAGE = [
    option("-o --output dst", "DST", ".npy, or else raw bytes.", required=True),
    option("--like", "MODEL", "Take size, layout and type from an ONNX model."),
    option("--to", "TYPE", "The tensor's type.  [default: float16]"),
    option("--size", "HxW", "Height and width, or one number."),
    option("--layout", "NCHW|NHWC|CHW|HWC", "[default: NCHW]"),
    option("--channels", "RGB|BGR|GREY|RGBA", "[default: RGB]"),
    option("--scale", "X", "[default: 1/255; 1 for integer types]", type=number),
    option("--mean", "X,...", "Subtracted after scaling.", type=numbers),
    option("--std", "X,...", "Divided by, after that.", type=numbers),
    option("--fit", "stretch|crop|pad", "For another aspect.  [default: stretch]"),
    option("--resample", "FILTER", "One of Pillow's.  [default: bilinear]"),
    option("--background", "COLOUR", "Under alpha and padding.  [default: white]"),
]


def given(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those that the user gave, so that the API's defaults hold for the others."""
    return {name: value for name, value in arguments.items() if value not in (None, ())}
