"""The short summaries that the command prints."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from narrowcast.report.text import counted, printable, size
from narrowcast.results import Comparison, Decision, Difference, Report, Verification

NAMES_SHOWN = 3
INTEGER_NAMES_SHOWN = 20  # a runtime may refuse each one that remains
DIFFERENCES_SHOWN = 12


def conversion(report: Report) -> str:
    ratio = report.size_after / max(report.size_before, 1)
    lines = [
        f"{report.source} -> {report.destination or 'not written'}",
        f"Size: {size(report.size_before)} -> {size(report.size_after)} ({ratio:.0%})",
        *_shares(report.decisions),
        *_kept(report.decisions),
        *_verification(report.verification),
        *report.notes,
    ]
    return "\n".join(map(printable, lines))


def comparison(result: Comparison) -> str:
    verdict = "Within" if result.passed else "Not within"
    lines = [
        f"{result.second} against {result.first}",
        f"{verdict} the tolerance of {result.tolerance:g}{result.method and ', '}{result.method}",
        *_differences(result.differences),
        *result.notes,
    ]
    if point := result.first_divergence:
        lines.append(
            f"First goes wrong at {point.name} ({point.op}, {point.type}): "
            f"error {point.error:.2g}, values up to {point.peak:.3g}"
        )
    return "\n".join(map(printable, lines))


def _shares(decisions: list[Decision]) -> Iterator[str]:
    for after in dict.fromkeys(d.after for d in decisions if d.converted):
        sources = {d.before for d in decisions if d.after == after and d.converted}
        related = [d for d in decisions if d.before in sources]
        tensors = [d for d in related if d.kind == "tensor"]
        nodes = [d for d in related if d.kind == "node"]
        parts = [
            f"{len({d.name for d in group if d.converted}):,} of "
            + counted(len({d.name for d in group}), noun)
            for noun, group in (
                ("tensor", tensors),
                ("MatMul-like node", [d for d in nodes if d.heavy]),
                ("other node", [d for d in nodes if not d.heavy]),
            )
            if group
        ]
        if total := sum(d.elements for d in tensors):
            share = sum(d.elements for d in tensors if d.converted) / total
            parts[0] += f" ({int(share * 1000) / 10:g}% of stored values)"
        yield f"Now {after}: {', '.join(parts) or 'the interface'}"


def _kept(decisions: list[Decision]) -> Iterator[str]:
    groups: dict[str, dict[str, list[Decision]]] = defaultdict(lambda: defaultdict(list))
    for decision in decisions:
        if not decision.converted:
            groups[decision.before][decision.reason].append(decision)
    for before, reasons in groups.items():
        shown = INTEGER_NAMES_SHOWN if "int" in before else NAMES_SHOWN
        yield f"Still {before}:"
        for reason, kept in sorted(reasons.items(), key=lambda item: -_weight(item[1])):
            kept.sort(key=lambda d: -_weight([d]))
            names = list(dict.fromkeys(d.name for d in kept))
            more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
            yield f"  {reason}: {', '.join(names[:shown])}{more}"


def _weight(decisions: list[Decision]) -> int:
    """What users care about comes first: large tensors and MatMul-like nodes."""
    return sum(d.elements + 10_000 * d.heavy + 1 for d in decisions)


def _verification(verification: Verification | None) -> Iterator[str]:
    if verification is None:
        return
    if verification.status == "skipped":
        yield f"Not verified: {verification.reason}"
        return
    verdict = "Verified" if verification.status == "passed" else "Failed verification"
    batches = counted(verification.batches, "batch", "batches")
    tolerance = f"tolerance {verification.tolerance:g}"
    yield f"{verdict} on {batches} of {verification.inputs} inputs, {tolerance}:"
    yield from _differences(verification.outputs)


def _differences(differences: Iterable[Difference]) -> Iterator[str]:
    worst_first = sorted(differences, key=lambda d: -d.error)
    for d in worst_first[:DIFFERENCES_SHOWN]:
        parts = [d.problem or f"error {d.error:.2g}"]
        if d.centered_error is not None:
            parts.append(f"{d.centered_error:.2g} less the mean")
        if d.top1_agreement is not None:
            parts.append(f"top-1 agreement {d.top1_agreement:.1%}")
        yield f"  {d.name}: {', '.join(parts)}"
    if rest := worst_first[DIFFERENCES_SHOWN:]:
        yield f"  and {len(rest):,} more, with errors up to {rest[0].error:.2g}"
