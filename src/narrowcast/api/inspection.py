"""`narrowcast.inspect`."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from narrowcast.api.arguments import PathLike, path_of, refuse_foreign, several
from narrowcast.api.formats import handler_of
from narrowcast.api.reporting import ReportFile
from narrowcast.inspection import Inspection, TensorFacts, TypeShare
from narrowcast.numeric.exponents import count_exponents
from narrowcast.numeric.fit import Fit, measure_buffer
from narrowcast.numeric.formats import Format, format_of
from narrowcast.options import Options, parse_targets
from narrowcast.precision.survival import objection
from narrowcast.storage.paths import file_errors
from narrowcast.storage.progress import Progress, silent
from narrowcast.storage.stream import scan
from narrowcast.storage.tensor import Tensor

Survey = tuple[Fit, Counter[int]]


def inspect(
    src: PathLike,
    *,
    to: object = "float16",
    dtype: object = None,
    shape: Sequence[int] | None = None,
    report: PathLike | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Inspection:
    """List a file's stored tensors, the worst first, with how each would fit the type `to`.

    Values are read once, in bounded memory. The model is not run, so `convert` may keep more
    tensors wide than have a problem here.
    """
    source = path_of(src, "src")
    options = Options(
        targets=parse_targets(several(to)),
        dtype=None if dtype is None else format_of(dtype),
        shape=None if shape is None else tuple(shape),
        progress=progress,
    )
    with file_errors(source):
        handler = handler_of(source)
        refuse_foreign(options, handler)
        files = handler.module.files(source)
        report_file = ReportFile.at(report, [source, *files], overwrite)
        facts = _facts_of_all(handler.module.tensors(source, options), options)
        result = Inspection(
            source,
            sum(file.stat().st_size for file in files),
            list(dict.fromkeys(target.name for target in options.targets.values())),
            sum(tensor.bytes for tensor in facts),
            sum(map(_bytes_after, facts)),
            _shares(facts),
            sorted(facts, key=_badness, reverse=True),
        )
        report_file.write(result)
    return result


def _facts_of_all(tensors: list[Tensor], options: Options) -> list[TensorFacts]:
    numeric = [(tensor, tensor.format) for tensor in tensors if tensor.format]

    def survey(index: int, data: memoryview) -> Survey:
        format = numeric[index][1]
        fit = measure_buffer(data, format, options.target_of(format) or format)
        return fit, count_exponents(data, format)

    surveys = scan([tensor for tensor, _ in numeric], survey, options.progress)
    read = [_facts(*job, parts, options) for job, parts in zip(numeric, surveys, strict=True)]
    unread = [tensor for tensor in tensors if not tensor.format]
    return read + [TensorFacts(t.name, t.type_name, t.shape, t.count, t.nbytes) for t in unread]


def _facts(tensor: Tensor, format: Format, parts: list[Survey], options: Options) -> TensorFacts:
    fit, exponents = parts[0] if parts else (Fit(), Counter[int]())
    for more_fit, more_exponents in parts[1:]:
        fit += more_fit
        exponents.update(more_exponents)
    facts = TensorFacts(tensor.name, format.name, tensor.shape, tensor.count, tensor.nbytes)
    facts.nonfinite, facts.exponents = fit.nonfinite, dict(sorted(exponents.items()))
    if fit.count > fit.nonfinite:
        facts.lowest, facts.highest = fit.lowest, fit.highest
    if exponents:
        facts.smallest = fit.smallest
    if target := options.target_of(format):
        facts.target, facts.problem = target.name, objection(fit, format, target, options)
        facts.overflowed, facts.vanished = fit.overflowed, fit.vanished
        facts.error = fit.relative_error
    return facts


def _badness(tensor: TensorFacts) -> tuple[float, ...]:
    overflowed = tensor.overflowed / max(tensor.elements, 1)
    return bool(tensor.problem), overflowed, tensor.nonfinite > 0, tensor.error, tensor.bytes


def _bytes_after(tensor: TensorFacts) -> int:
    if tensor.target and not tensor.problem:
        return tensor.elements * format_of(tensor.target).itemsize
    return tensor.bytes


def _shares(facts: list[TensorFacts]) -> list[TypeShare]:
    groups: dict[str, list[TensorFacts]] = defaultdict(list)
    for tensor in facts:
        groups[tensor.type].append(tensor)
    shares = [
        TypeShare(name, len(group), sum(t.elements for t in group), sum(t.bytes for t in group))
        for name, group in groups.items()
    ]
    return sorted(shares, key=lambda share: -share.bytes)
