"""Every error that narrowcast raises. A message names the file, the cause and the way out."""


class NarrowcastError(Exception):
    """The base of all errors below."""


class UsageError(NarrowcastError, ValueError):
    """An argument is wrong, whatever the files hold. The command exits with status 2."""


class InputError(NarrowcastError, ValueError):
    """A file or array is malformed, past a limit, or does not suit the request."""


class RangeError(NarrowcastError, OverflowError):
    """Values do not fit the target type."""


class ToleranceError(NarrowcastError, ValueError):
    """The converted model's outputs are too far from the original's."""

    report: object = None  # the Report of the conversion that missed


class FileError(NarrowcastError, OSError):
    """A file cannot be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A file that is needed does not exist."""


class DestinationError(FileError, FileExistsError):
    """The destination exists already, or is part of the source."""
