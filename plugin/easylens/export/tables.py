"""Findings as a CSV file for spreadsheets, and as a markups file for 3D Slicer."""

import csv
import json
from pathlib import Path

from easylens.export.contents import build_result_statement, format_label, get_score
from easylens.measurement.intensity import get_intensity_unit
from easylens.private_files import write_private_file
from easylens.results.study_findings import StudyFinding
from easylens.results.study_scan import StudyScan

CSV_COLUMNS = (
    "image",
    "status",
    "rank",
    "name",
    "score",
    "false_findings",
    "side",
    "diameter_mm",
    "slice",
    "instance",
    "left_mm",
    "posterior_mm",
    "superior_mm",
    "x",
    "y",
    "bank_version",
    "note",
    "short_axis_mm",
    "volume_mm3",
    "mean_intensity",
    "intensity_unit",
)
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_MARKUPS_SCHEMA = (
    "https://raw.githubusercontent.com/Slicer/Slicer/main/Modules/Loadable/Markups/Resources/Schema/"
    "markups-schema-v1.0.3.json#"
)


def write_csv(path: Path, result: StudyScan, source: str) -> None:
    """Write a row for each finding. A study without findings gets one row with no rank, to show that it was scanned."""
    study_cells = {
        "image": source,
        "status": result.status,
        "bank_version": result.bank_version,
        "note": build_result_statement(result),
        "intensity_unit": get_intensity_unit(result.study),
    }
    finding_rows = [_build_finding_cells(rank, finding) for rank, finding in enumerate(result.findings, 1)] or [{}]
    with (
        write_private_file(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        writer = csv.DictWriter(file, CSV_COLUMNS, quoting=csv.QUOTE_STRINGS, restval=None)
        writer.writeheader()
        for finding_cells in finding_rows:
            writer.writerow({column: _escape_formula(cell) for column, cell in (study_cells | finding_cells).items()})


def _build_finding_cells(rank: int, finding: StudyFinding) -> dict[str, object]:
    x0, y0, x1, y1 = finding.box
    left_mm, posterior_mm, superior_mm = finding.position_mm or (None, None, None)
    return {
        "rank": rank,
        "name": finding.name or "lesion",
        "score": get_score(finding),
        "false_findings": finding.false_findings,
        "side": finding.side,
        "diameter_mm": finding.diameter_mm,
        "short_axis_mm": finding.short_axis_mm,
        "volume_mm3": finding.volume_mm3,
        "mean_intensity": finding.mean_intensity,
        "slice": finding.slice,
        "instance": finding.instance,
        "left_mm": left_mm,
        "posterior_mm": posterior_mm,
        "superior_mm": superior_mm,
        "x": (x0 + x1) / 2,
        "y": (y0 + y1) / 2,
    }


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_PREFIXES) else cell


def write_markups(path: Path, result: StudyScan) -> None:
    """Write a locked control point at each finding's center. The study must have a geometry."""
    control_points = [
        {
            "label": format_label(rank, finding),
            "description": _describe_finding(finding),
            "position": finding.position_mm,
            "positionStatus": "defined",
            "locked": True,
        }
        for rank, finding in enumerate(result.findings, 1)
    ]
    markup = {"type": "Fiducial", "coordinateSystem": "LPS", "coordinateUnits": "mm", "controlPoints": control_points}
    with write_private_file(path) as temporary_path:
        temporary_path.write_text(json.dumps({"@schema": _MARKUPS_SCHEMA, "markups": [markup]}, indent=2))


def _describe_finding(finding: StudyFinding) -> str:
    size = f"{finding.diameter_mm:g} mm" if finding.diameter_mm else None
    score = None if get_score(finding) is None else f"score {finding.score:.2f}"
    return ", ".join(filter(None, (finding.side, size, score, "research only")))
