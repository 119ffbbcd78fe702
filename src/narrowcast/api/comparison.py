"""`narrowcast.compare`."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

from narrowcast.api import arguments
from narrowcast.api.arguments import PathLike, options_of
from narrowcast.api.formats import FOLDER, ONNX, TENSORS, TOSA, Source
from narrowcast.api.reporting import report_writer
from narrowcast.api.tensor_comparison import compare_tensors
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
    inputs: arguments.Inputs = None,
    input_kind: arguments.InputKinds = None,
    input_shape: arguments.InputShapes = None,
    tolerance: arguments.Tolerance = None,
    measure: arguments.Measures = None,
    device: str = "cuda",
    provider: str | None = None,
    custom_ops: arguments.Libraries = None,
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
    options = options_of(locals())
    with file_errors("the models"), watching():
        first, second = Source(a, "a source"), Source(b, "a source")
        handlers = {first.handler, second.handler}
        if handlers == {FOLDER, TENSORS}:  # only the folder's checkpoint has a match
            handlers, first.handler, second.handler = {TENSORS}, TENSORS, TENSORS
        write_report = report_writer(report, chain(first.files(), second.files()), overwrite)
        is_run = handlers in ({ONNX}, {FOLDER}) or (handlers == {TOSA} and options.checks.inputs)
        (first.handler if is_run else TENSORS).refuse_foreign(options)
        if not is_run:
            tensors = first.tensors(options), second.tensors(options)
            result = compare_tensors(*tensors, options, checkpoints=handlers == {TENSORS})
        elif ONNX in handlers:
            from narrowcast.formats.onnx.comparison import compare_models

            result = compare_models(first.data, second.data, options)
        elif TOSA in handlers:
            from narrowcast.formats.tosa import compare_graphs

            result = compare_graphs(first.data, second.data, options)
        else:
            from narrowcast.api import folders

            result = folders.compare(first.data, second.data, options)
        result.first, result.second = first.path, second.path
        write_report(result)
    return result
