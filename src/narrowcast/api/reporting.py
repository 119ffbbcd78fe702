"""The file that --report names."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from narrowcast.api.arguments import PathLike, path_of
from narrowcast.errors import DestinationError, UsageError
from narrowcast.storage.output import check_destinations, staged

if TYPE_CHECKING:
    from narrowcast.inspection import Inspection
    from narrowcast.results import Comparison, Report


class ReportFile(Struct, frozen=True):
    """Checked before the work starts, and written when it ends. Without a path it does nothing."""

    path: Path | None
    protected: tuple[Path, ...] = ()
    overwrite: bool = False

    @classmethod
    def at(cls, path: PathLike | None, protected: Iterable[Path], overwrite: bool) -> ReportFile:
        if path is None:
            return cls(None)
        path, protected = path_of(path, "the report"), tuple(protected)
        if path.suffix.lower() not in (".json", ".html"):
            raise UsageError(f"{path}: the name of a report must end in .json or .html")
        if path.is_dir():
            raise DestinationError(f"{path}: is a folder; name a file as the report")
        check_destinations([path], protected, overwrite=overwrite)
        return cls(path, protected, overwrite)

    @property
    def is_page(self) -> bool:
        return self.path is not None and self.path.suffix.lower() == ".html"

    def write(self, result: Report | Comparison | Inspection) -> None:
        if self.path is None:
            return
        if self.is_page:
            from narrowcast.report.page import page as render
        else:
            from narrowcast.report.document import document as render
        with staged([self.path], self.protected, overwrite=self.overwrite) as (temporary,):
            temporary.write_text(render(result), encoding="utf-8", errors="backslashreplace")
