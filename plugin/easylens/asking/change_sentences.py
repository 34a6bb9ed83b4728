"""Sentences on how the lesions have changed since a prior scan, for the prompt and the findings section."""

from collections.abc import Iterator, Sequence

from easylens.claims.wording import format_finding
from easylens.results.lesion_changes import Change, LesionChange

_PREDICATES: dict[Change, str] = {
    "new": "is new",
    "grown": "has grown",
    "shrunk": "has shrunk",
    "resolved": "has resolved",
    "stable": "is stable",
    "not_comparable": "can't be compared",
}


def describe_changes(changes: Sequence[LesionChange]) -> Iterator[str]:
    """Yield a sentence such as "The 9 mm lung nodule in the left lung has grown, by 52% of its volume." for each."""
    for lesion in changes:
        amount = ""
        if lesion.change in ("grown", "shrunk") and lesion.volume_change_percent:
            amount = f", by {abs(lesion.volume_change_percent):.0f}% of its volume"
        yield f"The {format_finding(lesion.finding)} {_PREDICATES[lesion.change]}{amount}."
