"""A comparison of two scans as text and a table, the same on the terminal and in a report."""

from collections import Counter

from easylens.results.lesion_changes import LesionChange
from easylens.results.study_comparison import StudyComparison
from easylens.results.study_findings import StudyFinding
from easylens_reports.formatting import Table, format_count
from easylens_reports.text import build_table


def format_comparison_summary(comparison: StudyComparison) -> str:
    """Return the count of each change, followed by the interval and what the scans don't cover."""
    counts = Counter(map(format_change, comparison.lesions))
    outcome = ", ".join(f"{count:,} {change}" for change, count in counts.items())
    if not outcome:
        is_assessed = comparison.prior.status == comparison.current.status == "not_flagged"
        outcome = "nothing is flagged in either scan" if is_assessed else "the bank can't assess both scans"
    interval_days = comparison.interval_days
    interval = [] if interval_days is None else [f"The scans are {format_count(interval_days, 'day')} apart."]
    return " ".join(
        [f"{outcome}.", *interval, *comparison.unexamined, f"Bank version {comparison.current.bank_version}."]
    )


def format_change(lesion: LesionChange) -> str:
    return lesion.change.replace("_", " ")


def format_growth(lesion: LesionChange) -> dict[str, str]:
    """Return the change in volume and what it is judged by, by heading. One that doesn't apply is empty."""
    percent, limit, days = lesion.volume_change_percent, lesion.repeatability_percent, lesion.doubling_time_days
    return {
        "Volume change": "" if percent is None else f"{percent:+.0f}%",
        "Repeatability": "" if limit is None else f"{limit:.0f}%",
        "Doubling time": "" if days is None else format_count(round(days), "day"),
    }


def build_change_tables(comparison: StudyComparison) -> list[Table]:
    """Return a table of the lesions, and one of the reasons why some aren't comparable."""
    lesions = dict(enumerate(comparison.lesions, 1))
    rows = [
        {
            "#": str(number),
            "Name": lesion.name or "lesion",
            "Side": lesion.finding.side or "",
            "Change": format_change(lesion),
            "Prior": _format_size(lesion.prior),
            "Current": _format_size(lesion.current),
            **format_growth(lesion),
        }
        for number, lesion in lesions.items()
    ]
    reasons = [{"#": str(number), "Reason": lesion.reason} for number, lesion in lesions.items() if lesion.reason]
    return [table for table in (build_table(rows, "Lesions"), build_table(reasons, "Not comparable")) if table.rows]


def _format_size(finding: StudyFinding | None) -> str:
    return f"{finding.diameter_mm:.1f} mm, slice {finding.slice}" if finding else ""
