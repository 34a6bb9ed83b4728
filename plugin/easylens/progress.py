"""The callback through which long operations report their progress."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # takes the stage's name, the units done and their total


def ignore_progress(stage: str, done: int, total: int) -> None:
    """Discard a progress report."""
