"""How long jobs tell their caller where they are."""

from collections.abc import Callable

type Progress = Callable[[str, int, int], None]  # stage, work done, work in all


def silent(stage: str, done: int, total: int) -> None:
    """Report nothing."""
