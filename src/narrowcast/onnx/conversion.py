"""A model's one trip: read, describe, decide, apply, write."""

from pathlib import Path

from onnx import ModelProto

from narrowcast.numeric.formats import BFLOAT16
from narrowcast.onnx import functions, writer
from narrowcast.onnx.applying import apply
from narrowcast.onnx.describing import describe
from narrowcast.onnx.description import Description
from narrowcast.onnx.editor import Editor
from narrowcast.onnx.model import Model
from narrowcast.onnx.opset import upgraded
from narrowcast.onnx.reader import read
from narrowcast.onnx.tidying import tidy
from narrowcast.options import Options
from narrowcast.precision.bench import Bench
from narrowcast.precision.verification import decide
from narrowcast.results import Report
from narrowcast.storage.output import check_destinations

BFLOAT16_NOTE = "onnxruntime's CPU provider cannot run bfloat16; use a GPU, or --weights-only."


def convert(source: Path | ModelProto, destination: Path | None, options: Options) -> Report:
    model = read(source)
    if destination:
        check_destinations([destination], model.files, overwrite=options.overwrite)
    size = sum(file.stat().st_size for file in model.files) or writer.size(model)
    tidy(model)
    original = model
    model, notes = upgraded(original, options)
    functions.specialize(model)
    description = describe(model, options)
    outcome = decide(
        description.graph, lambda: _bench(description, None if model is original else original)
    )
    editor = Editor(description)
    apply(editor, outcome.plan)
    result = editor.finish()
    functions.merge(result)

    converted = (unit for unit in description.graph.units if outcome.plan.converts(unit))
    if any(unit.target is BFLOAT16 and unit.node for unit in converted):
        notes.append(BFLOAT16_NOTE)
    report = Report("onnx", next(iter(model.files), None), None, size, 0, [], notes=notes)
    if outcome.writable and destination:
        report.size_after = writer.write(result, destination, model.files, options)
        report.destination = destination
    else:
        report.size_after = writer.size(result)
    if outcome.writable and isinstance(source, ModelProto):
        report.model = writer.to_proto(result)
    return outcome.concluded(report)


def _bench(description: Description, original: Model | None) -> Bench:
    from narrowcast.onnx.bench import OnnxBench  # onnxruntime is not loaded unless it is to run

    return OnnxBench(description, original)
