"""`narrowcast.compare`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from narrowcast.api.arguments import (
    InputKinds,
    Inputs,
    InputShapes,
    Libraries,
    Measures,
    PathLike,
    Tolerance,
    checks,
    device_named,
    input_words,
    refuse_foreign,
    source_of,
    tensor_options,
)
from narrowcast.api.formats import FOLDER, ONNX, TENSORS, TOSA, handler_of, tensors_of
from narrowcast.api.reporting import ReportFile
from narrowcast.api.tensor_comparison import compare_tensors
from narrowcast.errors import UsageError
from narrowcast.options import Options, Policy
from narrowcast.results import Comparison
from narrowcast.storage.paths import file_errors
from narrowcast.storage.progress import Progress, silent
from narrowcast.storage.sources import watching

if TYPE_CHECKING:
    import onnx


def compare(
    a: PathLike | onnx.ModelProto | Mapping[Any, Any],
    b: PathLike | onnx.ModelProto | Mapping[Any, Any],
    *,
    inputs: Inputs = None,
    input_kind: InputKinds = None,
    input_shape: InputShapes = None,
    tolerance: Tolerance = None,
    measure: Measures = None,
    device: str = "cuda",
    provider: str | None = None,
    custom_ops: Libraries = None,
    dtype: object = None,
    shape: Sequence[int] | None = None,
    report: PathLike | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Comparison:
    """Measure how far `b` is from the reference `a`.

    Two ONNX models are run and their outputs compared, and so are two TOSA graphs with `inputs`.
    Anything else is compared tensor by tensor.
    A difference past the tolerance is a result, not an error: see `Comparison.passed`.
    """
    options = Options(
        policy=Policy(device=device_named(device)),
        checks=checks(
            inputs,
            tolerance,
            measure,
            custom_ops,
            provider=provider,
            **input_words(input_kind, input_shape),
        ),
        tensors=tensor_options(dtype, shape),
        progress=progress,
    )
    sides: list[Any] = [
        source_of(x, "a source") if isinstance(x, str | os.PathLike) else x for x in (a, b)
    ]
    with file_errors(sides[0] if isinstance(sides[0], Path) else "the model"), watching():
        handlers = [
            handler_of(x) if isinstance(x, Path) else TENSORS if isinstance(x, Mapping) else ONNX
            for x in sides
        ]
        if TENSORS in handlers:  # of a folder with ONNX models too, only the checkpoint has a match
            handlers = [TENSORS if handler is FOLDER else handler for handler in handlers]
        paths = [(x, h) for x, h in zip(sides, handlers, strict=True) if isinstance(x, Path)]
        protected = (file for path, h in paths for file in (path, *h.module.files(path)))
        report_file = ReportFile.at(report, protected, overwrite)
        traced = replace(options, checks=replace(options.checks, trace=report_file.is_page))
        if handlers == [ONNX, ONNX]:
            from narrowcast.formats.onnx.comparison import compare_models

            refuse_foreign(options, ONNX)
            result = compare_models(sides[0], sides[1], traced)
        elif handlers == [FOLDER, FOLDER]:
            from narrowcast.api import folders

            refuse_foreign(options, FOLDER)
            result = folders.compare(sides[0], sides[1], traced)
        elif handlers == [TOSA, TOSA] and options.checks.inputs:
            from narrowcast.formats.tosa.comparison import compare_graphs

            refuse_foreign(options, TOSA)
            result = compare_graphs(sides[0], sides[1], options)
        elif all(isinstance(side, Path | Mapping) for side in sides):
            refuse_foreign(options, TENSORS)
            first, second = (
                tensors_of(x, h, options) for x, h in zip(sides, handlers, strict=True)
            )
            result = compare_tensors(first, second, options, checkpoints=handlers == [TENSORS] * 2)
        else:
            raise UsageError("a model in memory can be compared only with another ONNX model")
        result.first, result.second = (x if isinstance(x, Path) else None for x in sides)
        report_file.write(result)
    return result
