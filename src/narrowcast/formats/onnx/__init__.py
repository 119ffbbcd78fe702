"""ONNX models."""

import os
from pathlib import Path

from narrowcast.errors import InputError
from narrowcast.formats.onnx.conversion import convert
from narrowcast.formats.onnx.files.model import FORMATS, named_tensors, stored_names
from narrowcast.formats.onnx.files.reader import read
from narrowcast.formats.onnx.importer.inference import kind_of
from narrowcast.inspection import Guess
from narrowcast.numeric.formats import Format
from narrowcast.options import Options
from narrowcast.storage.tensor import Tensor

__all__ = ["convert", "files", "first_input", "guesses", "tensors"]

# onnxruntime is imported later. Unless told not to, it then records usage data for its makers.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def tensors(source: Path, options: Options) -> list[Tensor]:
    model = read(source)
    return [model.tensor(proto, name) for name, proto in named_tensors(model.proto)]


def files(source: Path) -> list[Path]:
    return read(source).files


def guesses(source: Path, options: Options) -> list[Guess]:
    from narrowcast.formats.onnx.runner.runner import open_runner
    from narrowcast.verify.outputs import guesses_for

    return guesses_for(lambda: open_runner(source, options), options.checks)


def first_input(source: Path) -> tuple[Format, tuple[int | None, ...]]:
    """The type and shape of the input that takes a picture: the first with three or four axes."""
    graph = read(source).proto.graph
    stored = set(stored_names(graph))
    for kind in (kind_of(value.type) for value in graph.input if value.name not in stored):
        if kind.code in FORMATS and kind.shape and len(kind.shape) in (3, 4):
            return FORMATS[kind.code], kind.shape
    raise InputError(
        f"{source}: no input has the three or four axes of a picture; leave out --like"
    )
