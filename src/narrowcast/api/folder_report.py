"""One report for a folder, from those of its models."""

from pathlib import Path

from msgspec.structs import replace

from narrowcast.results import Report, Verification, worst_of

CHECKPOINT = "checkpoint"  # the name of the part that all shards make up


def folder_report(source: Path, parts: list[Report]) -> Report:
    """Without sizes, which also count the files that belong to no model."""
    if [part.part for part in parts] == [CHECKPOINT]:
        return replace(parts[0], source=source, part="")
    converted = [part for part in parts if not part.copied]
    graphs = [part for part in converted if part.part != CHECKPOINT]
    counted = [part for part in graphs if part.traffic_before and part.traffic_after]
    return replace(
        Report("folder", source, None, 0, 0, [], _overall(graphs or converted)),
        traffic_before=sum(part.traffic_before or 0 for part in counted) or None,
        traffic_after=sum(part.traffic_after or 0 for part in counted) or None,
        parts=sorted(parts, key=lambda part: part.part),
    )


def _overall(reports: list[Report]) -> Verification:
    """The verdict on the whole is the worst of its parts'."""
    checks = {r.part: r.verification or Verification("skipped", "it was not run") for r in reports}
    if not checks:
        return Verification("skipped", "no model changed")
    name = worst_of(checks)
    worst, every = checks[name], checks.values()
    reasons = {check.reason for check in every}
    return Verification(
        worst.status,
        worst.reason and (f"{name}: {worst.reason}" if len(reasons) > 1 else worst.reason),
        "made-up" if any(check.inputs == "made-up" for check in every) else worst.inputs,
        max(check.batches for check in every),
        worst.tolerance,
        [replace(d, name=f"{part}/{d.name}") for part, c in checks.items() for d in c.outputs],
        device=worst.device,
        steps=max(check.steps for check in every),
        narrow_sum_error=max(filter(None, (c.narrow_sum_error for c in every)), default=None),
    )
