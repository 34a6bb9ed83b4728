"""A study's result as text and tables, the same on the terminal and in a report."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from easylens.imaging.study import Point, Study
from easylens.measurement.intensity import get_intensity_unit
from easylens.results.study_findings import SimilarCase, StudyFinding
from easylens.results.study_scan import StudyScan
from easylens_reports.formatting import (
    Table,
    format_candidate_label,
    format_count,
    format_false_positive_rate,
    format_known_sizes,
)

if TYPE_CHECKING:
    from easylens.lens import Lens
    from easylens_indexer.cases.lookup import CaseSource

MAX_TABLE_FINDING_COUNT = 20  # --json has them all
STATUS_NAMES = {
    "flagged": "flagged",
    "not_flagged": "not flagged",
    "foreign": "out of distribution",
    "uncalibrated": "uncalibrated",
}
STATUS_DESCRIPTIONS = STATUS_NAMES | {
    "foreign": "foreign: out of distribution for this bank, so it was not analyzed",
    "uncalibrated": "uncalibrated: this bank has no threshold, so its top detections may be normal tissue",
}
CANDIDATES_TITLE = "Candidates below the threshold"
SIMILAR_KIND_NAMES = {"lesion": "lesion", "look_alike": "hard negative"}


def format_introduction(lens: Lens) -> str:
    """Return the sentence that identifies a report's model and bank."""
    recipe = lens.description.recipe
    case_count = format_count(lens.description.case_count, "case")
    return f"Model {recipe.model}; method {recipe.method}; bank version {lens.version}, with {case_count}."


def format_summary(result: StudyScan) -> str:
    """Return the study's status, followed by sentences on how it was scanned and what the result doesn't cover."""
    sentences = [f"{STATUS_DESCRIPTIONS[result.status]}."]
    if result.study.is_volume:
        method = ", with 3-D detection" if result.second_look else ""
        sentences.append(f"{len(result.study):,} slices, numbered from 0 at the feet{method}.")
    # The 3-D detector states the limits of its own calibration, in `unexamined`.
    if result.slice_scans and result.study_size > 1 and result.status in ("flagged", "not_flagged"):
        sentences.append(f"The false-positive rate is set per study of {result.study_size:,} images, not per image.")
        if result.extrapolated:
            sentences.append("The threshold for it is extrapolated beyond the bank's calibration data.")
    if result.status != "foreign":
        sentences += result.unexamined
    if sizes := format_known_sizes(result.known_sizes):
        sentences.append(f"The bank's lesions measure {sizes}.")
    return " ".join([*sentences, f"Bank version {result.bank_version}."])


def format_measurements(finding: StudyFinding, study: Study) -> dict[str, str]:
    """Return the finding's measurements with their units, by heading. One that the study can't give is empty."""
    axes = " x ".join(f"{length:.1f}" for length in (finding.diameter_mm, finding.short_axis_mm) if length)
    volume, intensity = finding.volume_mm3, finding.mean_intensity
    if intensity is None:
        intensity_text = ""
    else:
        intensity_text = f"{round(intensity)} HU" if get_intensity_unit(study) else f"{intensity:g}"
    return {
        "Size": axes and f"{axes} mm",
        "Volume": f"{volume:,.{0 if volume >= 10 else 1}f} mm³" if volume else "",
        "Mean intensity": intensity_text,
    }


def build_case_names(sources: Mapping[int, CaseSource]) -> dict[str, str]:
    """Return each case's file name and parent directory, by `SimilarCase.case`. A bank stores only those ids."""
    return {f"{case_id:016x}": "/".join(source.path.parts[-2:]) for case_id, source in sources.items()}


def format_case_name(similar: SimilarCase, case_names: Mapping[str, str]) -> str:
    return case_names.get(similar.case, f"case id {similar.case}")


def build_tables(result: StudyScan, case_names: Mapping[str, str] | None = None) -> list[Table]:
    """Return the tables of findings, candidates and similar cases. `case_names` is from `build_case_names`."""
    findings = {str(rank): finding for rank, finding in enumerate(result.findings[:MAX_TABLE_FINDING_COUNT], 1)}
    candidates = {format_candidate_label(rank): candidate for rank, candidate in enumerate(result.candidates, 1)}
    title = "Findings" if result.status == "flagged" else "Top detections"
    if len(findings) < len(result.findings):
        title += f" (the first {len(findings)} of {len(result.findings):,})"
    study = result.study
    tables = [
        build_table([_format_detection_cells(*item, study) for item in findings.items()], title),
        build_table([_format_detection_cells(*item, study) for item in candidates.items()], CANDIDATES_TITLE),
        build_table([_format_location_cells(*item, study) for item in (findings | candidates).items()], "Locations"),
        _build_similar_table(findings, case_names or {}),
    ]
    return [table for table in tables if table.rows]


def build_table(rows: Sequence[Mapping[str, str]], title: str) -> Table:
    """Return `rows`, which are by heading, without the columns that are empty in every row."""
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)] if rows else []
    return Table(headings, [[row[heading] for heading in headings] for row in rows], title)


def _format_detection_cells(label: str, detection: StudyFinding, study: Study) -> dict[str, str]:
    """Return one row's cells by heading. A volume has a false-positive rate, and a single image a p-value."""
    p_value = None if study.is_volume else detection.chance
    rate = detection.false_findings if study.is_volume else None
    measurements = format_measurements(detection, study)
    return {
        "#": label,
        "Name": detection.name or "lesion",
        "Side": detection.side or "",
        "Size, mm": measurements.pop("Size").removesuffix(" mm"),  # so that a row fits in 80 columns
        **measurements,
        "Score": f"{detection.score:.2f}",
        "False-positive rate at this score": "" if p_value is None else _format_percentage(p_value),
        "False positives per study at this score": "" if rate is None else format_false_positive_rate(rate),
    }


def _format_location_cells(label: str, detection: StudyFinding, study: Study) -> dict[str, str]:
    return {
        "#": label,
        "Slice": _format_slice_range(detection) if study.is_volume else "",
        "Instance": "" if detection.instance is None else str(detection.instance),
        "Box": ",".join(map(str, detection.box)),
        "LPS, mm": _format_position(detection.position_mm),
    }


def _build_similar_table(findings: Mapping[str, StudyFinding], case_names: Mapping[str, str]) -> Table:
    rows = [
        {
            "#": label,
            "Kind": SIMILAR_KIND_NAMES[similar.kind],
            "Similarity": f"{similar.similarity:.2f}",
            "Size": f"{similar.diameter_mm} mm" if similar.diameter_mm else "",
            "Case": format_case_name(similar, case_names),
            "LPS, mm": _format_position(similar.position_mm),
        }
        for label, finding in findings.items()
        for similar in finding.similar
    ]
    return build_table(rows, "Similar cases" if case_names else "Similar cases (--cases gives their file names)")


def _format_position(position_mm: Point | None) -> str:
    return ",".join(str(round(coordinate)) for coordinate in position_mm or ())


def _format_slice_range(detection: StudyFinding) -> str:
    if len(detection.slices) > 1:
        return f"{detection.slice} ({detection.slices[0]}-{detection.slices[-1]})"
    return str(detection.slice)


def _format_percentage(fraction: float) -> str:
    if fraction < 1e-4:
        return "under 0.01%"
    return f"{fraction:.0%}" if fraction >= 0.1 else f"{100 * fraction:.2g}%"
