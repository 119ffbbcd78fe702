"""A model's one trip: read, describe, decide, emit, write."""

from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace
from onnx import ModelProto

from narrowcast.devices import DEVICES
from narrowcast.errors import InputError
from narrowcast.formats.onnx.emitter.emitter import emit
from narrowcast.formats.onnx.files import functions, writer
from narrowcast.formats.onnx.files.model import OnnxModel
from narrowcast.formats.onnx.files.reader import read
from narrowcast.formats.onnx.files.tidying import tidy
from narrowcast.formats.onnx.importer.graphs import describe
from narrowcast.formats.onnx.importer.scopes import Description
from narrowcast.formats.onnx.opset import upgraded
from narrowcast.formats.onnx.rewrites import rewrite
from narrowcast.numeric.formats import BFLOAT16, FLOAT16
from narrowcast.options import Options
from narrowcast.planning.rules.devices import long_axes
from narrowcast.results import Report
from narrowcast.storage.output import check_destinations
from narrowcast.verify.decision import decide

if TYPE_CHECKING:
    from narrowcast.formats.onnx.runner.runner import OnnxRunner

BFLOAT16_NOTE = (
    "onnxruntime's CPU provider cannot load bfloat16 computation; for that, use --device cpu."
)
LONG_AXES_NOTE = (
    "This result is not for {0}, where it is wrong once an axis of a ConvTranspose passes 2,048; "
    "--device {0} avoids that."
)
UPGRADE_TOLERANCE = 1e-3


def convert(source: Path | ModelProto, destination: Path | None, options: Options) -> Report:
    original = read(source)
    if destination:
        check_destinations([destination], original.files, overwrite=options.overwrite)
    size = sum(file.stat().st_size for file in original.files) or writer.size(original)
    tidy(original)
    if options.policy.overrides.plan is not None:  # it may rely on any that it does not list
        original.overridable &= set(options.policy.overrides.overridable)
    model, notes = upgraded(original, options.policy)
    functions.specialize(model)
    description = describe(model, options.policy.targets)
    descriptions = {description.graph: description}
    rewriter = partial(rewrite, description, options.policy, descriptions)
    with ExitStack() as cleanup:

        def open_runner() -> OnnxRunner:
            runner = cleanup.enter_context(closing(_runner(description, options)))
            runner.described = descriptions
            runner.prepare()
            return runner

        outcome = decide(description.graph, options, open_runner, rewriter)
    if model is not original and outcome.verification.status == "passed":
        _require_same_results(original, description, options)
    plan = outcome.plan
    result = emit(descriptions[plan.graph], plan)
    functions.merge(result)
    computed = {v.target for v in plan.graph.variables if v.node and plan.converts(v)}
    if BFLOAT16 in computed:
        notes.append(BFLOAT16_NOTE)
    if FLOAT16 in computed and (requirement := DEVICES[options.policy.device].requirement):
        notes.append(requirement)
    for other in DEVICES[options.policy.device].also:
        if any(plan.converts(variable) for variable, _ in long_axes(plan.graph, other)):
            notes.append(LONG_AXES_NOTE.format(other.name))
            outcome.verification.narrow_sum_error = None  # the emulation does not show that fault
    report = Report("onnx", next(iter(model.files), None), None, size, 0, [], notes=notes)
    report.overridable = sorted(model.overridable)
    if outcome.writable and destination:
        report.size_after = writer.write(result, destination, model.files, options)
        report.destination = destination
    else:
        report.size_after = writer.size(result)
    if outcome.writable and isinstance(source, ModelProto):
        report.model = writer.to_proto(result)
    return outcome.concluded(report)


def _runner(description: Description, options: Options) -> OnnxRunner:
    from narrowcast.formats.onnx.runner.runner import OnnxRunner  # this loads onnxruntime

    return OnnxRunner(description, options)


def _require_same_results(original: OnnxModel, raised: Description, options: Options) -> None:
    """The model at its new opset was the reference, so hold that against the real original."""
    functions.specialize(original)
    from narrowcast.verify.comparison import compare

    checks = replace(
        options.checks,
        tolerance=UPGRADE_TOLERANCE,
        tolerances={},
        measure=None,
        output_kinds={},
        provider=None,
        trace=False,
    )
    options = replace(options, checks=checks, policy=replace(options.policy, weights_only=True))
    with (
        closing(_runner(describe(original, {}), options)) as before,
        closing(_runner(raised, options)) as after,
    ):
        if not compare(before, after, options).passed:
            cause = "raising its opset for bfloat16 changes its results"
            raise InputError(f"{original.name}: {cause}; export it at opset 22, or use float16")
