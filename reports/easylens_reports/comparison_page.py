"""The HTML page that `compare` writes, with each lesion's prior and current views side by side."""

from pathlib import Path
from typing import NamedTuple

from easylens.imaging.study import Point, Study
from easylens.results.lesion_changes import LesionChange
from easylens.results.study_comparison import StudyComparison
from easylens.results.study_findings import StudyFinding
from easylens_reports import cards, comparison_text, multiplanar_views
from easylens_reports.html import write_page

MAX_CARD_COUNT = 100


class ScanColumn(NamedTuple):
    """One scan's half of a lesion's card."""

    heading: str
    facts: list[str]
    planes: list[cards.CloseUp]


class ChangeCard(NamedTuple):
    title: str
    facts: list[str]
    columns: tuple[ScanColumn, ScanColumn]


def write_comparison_report(path: Path, name: str, introduction: str, comparison: StudyComparison) -> None:
    """Write a self-contained page. `name` says which two scans were compared."""
    lesions = comparison.lesions
    write_page(
        path,
        "comparison.html",
        title="EasyLens comparison",
        name=name,
        introduction=introduction,
        summary=comparison_text.format_comparison_summary(comparison),
        tables=comparison_text.build_change_tables(comparison),
        change_cards=[_build_card(comparison, *item) for item in enumerate(lesions[:MAX_CARD_COUNT], 1)],
        omitted_card_count=max(len(lesions) - MAX_CARD_COUNT, 0),
    )


def _build_card(comparison: StudyComparison, number: int, lesion: LesionChange) -> ChangeCard:
    diameter_mm = max(finding.diameter_mm or 0 for finding in (lesion.prior, lesion.current) if finding)
    growth = [f"{heading.lower()} {value}" for heading, value in comparison_text.format_growth(lesion).items() if value]
    subject = ", ".join(filter(None, [lesion.name or "lesion", lesion.finding.side]))
    return ChangeCard(
        title=f"{number}. {subject}: {comparison_text.format_change(lesion)}",
        facts=[*growth, *filter(None, [lesion.reason]), f"id {lesion.id}"],
        columns=(
            _build_column("Prior", comparison.prior.study, lesion.prior, lesion.prior_position_mm, diameter_mm),
            _build_column("Current", comparison.current.study, lesion.current, lesion.current_position_mm, diameter_mm),
        ),
    )


def _build_column(
    name: str, study: Study, finding: StudyFinding | None, position_mm: Point | None, diameter_mm: float
) -> ScanColumn:
    """Both columns get one `diameter_mm`, so that they have one scale."""
    heading = f"{name}, {study.study_date}" if study.study_date else name
    if finding:
        facts = [*cards.describe_measurements(study, finding), *cards.describe_location(study, finding.slice)]
        center = multiplanar_views.compute_view_center(study, finding)
        return ScanColumn(heading, facts, cards.render_close_ups(study, center, diameter_mm, finding))
    if position_mm and (point := multiplanar_views.locate_position(study, position_mm)):
        facts = ["the matching position", *cards.describe_location(study, round(point.slice))]
        return ScanColumn(heading, facts, cards.render_close_ups(study, point, diameter_mm))
    return ScanColumn(heading, ["outside this scan"], [])
