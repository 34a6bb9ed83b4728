"""Text formatting that the terminal and the HTML pages share."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from easylens.bank.schema import LesionSizes


class Table(NamedTuple):
    """A table of formatted cells."""

    headings: list[str]
    rows: list[list[str]]
    title: str


def format_list(values: Iterable[object]) -> str:
    """Return `values` separated by commas, or "none"."""
    return ", ".join(map(str, values)) or "none"


def format_count(count: int, noun: str) -> str:
    """Return a phrase such as "1 case" or "1,200 cases"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_false_positive_rate(rate: float) -> str:
    """Return a number of false positives per study, to two significant digits or as an integer."""
    if rate < 0.01:
        return "under 0.01"
    return f"{rate:.2g}" if rate < 10 else f"{rate:.0f}"


def format_candidate_label(rank: int) -> str:
    """Return "C1" for the first candidate, so that a bare number always means a finding."""
    return f"C{rank}"


def format_known_sizes(sizes_by_finding: Mapping[str, LesionSizes]) -> str:
    """Return the range of a bank's lesion sizes for each finding, such as "3.5 to 42 mm (lung nodule)"."""
    return "; ".join(
        f"{_format_size_range(sizes)} ({name})" if name else _format_size_range(sizes)
        for name, sizes in sizes_by_finding.items()
    )


def _format_size_range(sizes: LesionSizes) -> str:
    if sizes.mm:
        return "{:.3g} to {:.3g} mm".format(*sizes.mm)
    return "{:.1%} to {:.1%} of an image's width".format(*sizes.of_width or (0, 0))
