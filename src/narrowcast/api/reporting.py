"""The file that --report names."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from narrowcast.api.arguments import PathLike, path_of
from narrowcast.errors import DestinationError, UsageError
from narrowcast.storage.output import check_destinations, staged


def report_writer(
    named: PathLike | None, protected: Iterable[Path], overwrite: bool
) -> Callable[[Any], None]:
    """Check the place before the work starts, and give what writes a result there."""
    if named is None:
        return lambda result: None
    path, protected = path_of(named, "the report"), tuple(protected)
    if path.suffix.lower() == ".html":
        from narrowcast.report.page import page as render
    elif path.suffix.lower() == ".json":
        from narrowcast.report.document import document as render
    else:
        raise UsageError(f"{path}: the name of a report must end in .json or .html")
    if path.is_dir():
        raise DestinationError(f"{path}: is a folder; name a file as the report")
    check_destinations([path], protected, overwrite=overwrite)

    def write(result: Any) -> None:
        with staged([path], protected, overwrite=overwrite) as [temporary]:
            temporary.write_text(render(result), encoding="utf-8", errors="backslashreplace")

    return write
