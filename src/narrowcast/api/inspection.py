"""`narrowcast.inspect`."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, cast

from narrowcast.api import arguments
from narrowcast.api.arguments import PathLike, options_of
from narrowcast.api.formats import Source
from narrowcast.api.reporting import report_writer
from narrowcast.formats import RunnableFormat
from narrowcast.inspection import Inspection, TensorFacts, TypeShare
from narrowcast.numeric.formats import Format, format_of
from narrowcast.numeric.stats import RoundingStats, count_exponents, measure_segments
from narrowcast.options import Options
from narrowcast.planning.representability import why_unrepresentable
from narrowcast.storage.parts import MANY_PARTS
from narrowcast.storage.paths import file_errors
from narrowcast.storage.progress import Progress, silent
from narrowcast.storage.sources import watching
from narrowcast.storage.stream import scan_joined
from narrowcast.storage.tensor import Tensor

type Survey = tuple[RoundingStats, dict[int, int]]


def inspect(
    src: PathLike | Mapping[Any, Any],
    *,
    to: object = "float16",
    input_kind: arguments.InputKinds = None,
    input_shape: arguments.InputShapes = None,
    measure: Mapping[str, str] | None = None,
    dtype: object = None,
    shape: Sequence[int] | None = None,
    report: PathLike | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Inspection:
    """List a file's stored tensors, the worst first, with how each would fit the type `to`.

    Values are read once, in bounded memory. The model is not run, so `convert` may keep more
    tensors wide than have a problem here. `guesses` says what inputs and outputs are taken for.
    """
    options = options_of(locals())
    with file_errors("the source"), watching():
        source = Source(src, "src")
        path, handler = source.path, source.handler
        handler.refuse_foreign(options)
        write_report = report_writer(report, source.files(), overwrite)
        files, guesses = handler.module.files(path) if path else [], []
        if path and "input_kinds" in handler.options:
            guesses = cast(RunnableFormat, handler.module).guesses(path, options)
        facts = list(_facts_of_all(source.tensors(options), options))
        result = Inspection(
            path,
            sum(file.stat().st_size for file in files) or sum(tensor.bytes for tensor in facts),
            list(dict.fromkeys(target.name for target in options.policy.targets.values())),
            sum(tensor.bytes for tensor in facts),
            sum(map(_bytes_after, facts)),
            _shares(facts),
            sorted(facts, key=_badness, reverse=True),
            guesses,
        )
        write_report(result)
    return result


def _facts_of_all(tensors: list[Tensor], options: Options) -> Iterator[TensorFacts]:
    numeric = [tensor for tensor in tensors if tensor.format]
    one_at_a_time = threading.Lock()

    def survey(index: int, data: memoryview, counts: list[int]) -> list[Survey]:
        format = cast(Format, numeric[index].format)
        fits = measure_segments(data, counts, format, options.policy.target_of(format) or format)
        with one_at_a_time if len(counts) > MANY_PARTS else nullcontext():
            return list(zip(fits, count_exponents(data, counts, format), strict=True))

    surveys = scan_joined(numeric, (tensor.format for tensor in numeric), survey, options.progress)
    for tensor, chunks in zip(numeric, surveys, strict=True):
        yield _facts(tensor, *_merged(chunks), options)
    for tensor in tensors:
        if not tensor.format:
            yield TensorFacts(
                tensor.name, tensor.type_name, tensor.shape, tensor.count, tensor.nbytes
            )


def _merged(parts: Sequence[Survey]) -> Survey:
    if len(parts) == 1:
        return parts[0]
    exponents = Counter[int]()
    for _, counts in parts:
        exponents.update(counts)
    return sum((fit for fit, _ in parts), RoundingStats()), dict(sorted(exponents.items()))


def _facts(
    tensor: Tensor, fit: RoundingStats, exponents: dict[int, int], options: Options
) -> TensorFacts:
    format = tensor.format
    assert format
    facts = TensorFacts(
        tensor.name, tensor.stored_type, tensor.shape, fit.count, tensor.stored_bytes
    )
    facts.nonfinite, facts.exponents = fit.nonfinite, exponents
    if fit.count > fit.nonfinite:
        facts.lowest, facts.highest = fit.lowest, fit.highest
    if exponents:
        facts.smallest = fit.smallest
    if target := options.policy.target_of(format):
        facts.target = target.name
        facts.problem = str(why_unrepresentable(fit, format, target, options.policy) or "")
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
