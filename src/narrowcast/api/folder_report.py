"""One report for a folder, from those of its models."""

from pathlib import Path

from msgspec.structs import replace

from narrowcast.results import Report, Verification, combined

CHECKPOINT = "checkpoint"  # the name of the part that all shards make up


def folder_report(source: Path, parts: list[Report]) -> Report:
    """Without sizes, which also count the files that belong to no model."""
    if [part.part for part in parts] == [CHECKPOINT]:
        return replace(parts[0], source=source, part="")
    converted = [part for part in parts if not part.copied]
    graphs = [part for part in converted if part.part != CHECKPOINT]
    counted = [part for part in graphs if part.traffic_before and part.traffic_after]
    unrun = Verification("skipped", "it was not run")
    checks = {part.part: part.verification or unrun for part in graphs or converted}
    verdict = combined(checks) if checks else Verification("skipped", "no model changed")
    return replace(
        Report("folder", source, None, 0, 0, [], verdict),
        traffic_before=sum(part.traffic_before or 0 for part in counted) or None,
        traffic_after=sum(part.traffic_after or 0 for part in counted) or None,
        parts=sorted(parts, key=lambda part: part.part),
    )
