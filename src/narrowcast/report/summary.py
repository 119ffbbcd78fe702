"""The summaries that the command prints. Each starts with the outcome, and fits one screen."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator

from narrowcast.report import findings
from narrowcast.report.text import counted, printable, shortened, size
from narrowcast.results import Comparison, Difference, Report

WIDTH, HEIGHT = 100, 24
OUTPUTS_SHOWN, DIFFERENCES_SHOWN, PARTS_SHOWN = 3, 10, 6
FEWEST_REASONS, MOST_REASONS = 2, 6  # as the other lines leave room
SHORTEST_NAME, LONGEST_NAME = 16, 72


def conversion(report: Report, address: str | None = None) -> str:
    """The `address` of a source on the hub stands for its long path in the cache."""
    check = report.verification
    head = [
        findings.outcome(report)[1],
        f"{address or report.source} -> {report.destination or 'not written'}",
        _change("Size", report.size_before, report.size_after),
    ]
    if report.traffic_before and report.traffic_after is not None:
        head.append(_change("Activation traffic", report.traffic_before, report.traffic_after))
    if shares := findings.shares(report):
        counts = (f"{s.converted:,} of {counted(s.total, s.label)}" for s in shares)
        head.append(f"Converted: {', '.join(counts)}")
    head += _parts(report.parts)
    if check and check.outputs:
        head.append(f"{findings.evidence(check)}:")
        head += _differences(check.outputs, check.tolerance, OUTPUTS_SHOWN)
    tail = _wrapped(findings.remarks(report))
    room = HEIGHT - len(head) - len(tail) - 2
    return "\n".join(map(printable, [*head, *_costs(report, room), *tail]))


def comparison(result: Comparison) -> str:
    method = result.method or next((part.method for part in result.parts), "")
    lines = [
        f"{'Within' if result.passed else 'Not within'} the tolerance of {result.tolerance:g}"
        + (method and f", {method}"),
        f"{result.second} against {result.first}",
        *_differences(result.differences, result.tolerance, DIFFERENCES_SHOWN),
        *_wrapped(findings.comparison_remarks(result)),
    ]
    return "\n".join(map(printable, lines))


def _change(label: str, before: int, after: int) -> str:
    return f"{label}: {size(before)} -> {size(after)} ({after / max(before, 1):.0%})"


def _parts(parts: list[Report]) -> Iterator[str]:
    converted = sorted((p for p in parts if not p.copied), key=lambda part: -part.size_before)
    for part in converted[:PARTS_SHOWN]:
        line = _change(shortened(part.part, LONGEST_NAME), part.size_before, part.size_after)
        yield f"  {line}, {findings.status(part)}"
    if converted[PARTS_SHOWN:]:
        yield f"  and {counted(len(converted) - PARTS_SHOWN, 'more model')}"
    copied = defaultdict(list)
    for part in parts:
        if part.copied:
            copied[part.copied].append(part.part)
    for reason, names in copied.items():
        yield from _wrapped([_listing(f"  Copied, {reason}: ", names)], "    ")


def _costs(report: Report, room: int) -> Iterator[str]:
    costs = findings.costs(findings.decisions_of(report))
    limit = min(max(room, FEWEST_REASONS), MOST_REASONS)
    shown = costs[:limit] if costs[limit + 1 :] else costs  # the last line would only count one
    if shown:
        yield f"Still {' or '.join(dict.fromkeys(c.type for c in costs))}, the costliest first:"
    for cost in shown:
        amount = f" ({cost.amount})" if cost.amount else ""
        yield _listing(f"  {cost.reason}{amount}: ", cost.places)
    if rest := costs[len(shown) :]:
        yield f"  and {counted(len(rest), 'lesser reason')}; --report lists everything"


def _differences(
    differences: list[Difference], tolerance: float | None, limit: int
) -> Iterator[str]:
    groups = findings.alike(findings.as_judged(differences, tolerance))
    for name, worst in groups[:limit]:
        line = f"  {shortened(name, LONGEST_NAME)}: {findings.figure(worst)}"
        yield from _wrapped([line], "    ")
    if rest := groups[limit:]:
        yield f"  and others, with errors up to {rest[0][1].error:.2g}"


def _listing(start: str, names: list[str]) -> str:
    """As many of the names as fit the line, and at least one."""
    room = WIDTH - len(start) - len(f" and {len(names):,} more" if names[1:] else "")
    if names[1:] and room < min(len(names[0]), SHORTEST_NAME):  # the name tells more than a count
        return f"{start}{shortened(names[0], max(WIDTH - len(start) - 5, SHORTEST_NAME))}, ..."
    line = start + shortened(names[0], max(room, SHORTEST_NAME))
    for index, name in enumerate(names[1:], 1):
        more = f" and {len(names) - index:,} more"
        if len(f"{line}, {name}{more if names[index + 1 :] else ''}") > WIDTH:
            return line + more
        line += f", {name}"
    return line


def _wrapped(sentences: Iterable[str], indent: str = "  ") -> list[str]:
    wrapper = textwrap.TextWrapper(
        WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    return [line for sentence in sentences for line in wrapper.wrap(printable(sentence))]
