"""Conversion of review decisions to the rows of a cases file."""

import csv
import io
from collections.abc import Iterable

from easylens_review.decisions import Annotation, StudyRecord

type CaseRow = dict[str, object]  # by column name

MAX_REJECTED_DIAMETER_MM = 10.0  # a larger hard negative could include a lesion that the reader never examined
COLUMNS = (
    *("image", "series", "patient", "read", "read_for", "role", "finding"),
    *("x_mm", "y_mm", "z_mm", "diameter_mm", "slice", "x", "y", "diameter"),
)


def build_case_rows(records: Iterable[StudyRecord]) -> list[CaseRow]:
    """Return the rows of the records that are cases, sorted by image path."""
    sorted_records = sorted(records, key=lambda record: (record.image_path, record.case_id))
    return [row for record in sorted_records if record.is_case for row in _build_study_rows(record)]


def format_cases_csv(records: Iterable[StudyRecord]) -> str:
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, COLUMNS, lineterminator="\n")
    writer.writeheader()
    writer.writerows(build_case_rows(records))
    return buffer.getvalue()


def _build_study_rows(record: StudyRecord) -> list[CaseRow]:
    """Return one row per annotation, or a single row for a study without annotations."""
    study_cells: CaseRow = {
        "image": record.image_path,
        "series": record.series,
        "patient": record.reading.patient_id,
        "read": "full" if record.reading.is_complete else "partial",
        "read_for": "|".join(filter(None, record.finding_names)),
    }
    annotations = _collect_annotations(record)
    rows = [study_cells | _build_annotation_cells(annotation, record.pixel_mm) for annotation in annotations]
    return rows or [study_cells]


def _collect_annotations(record: StudyRecord) -> list[Annotation]:
    """Return the reader's annotations and, if any tissue is labeled normal, an `ignore` for each undecided finding."""
    annotations = list(record.reading.annotations)
    if record.reading.is_complete or any(annotation.role == "rejected" for annotation in annotations):
        matches = record.match_annotations(record.findings)
        undecided = [location for index, location in enumerate(record.findings) if index not in matches]
        annotations += [Annotation(location=location, role="ignore") for location in undecided]
    return annotations


def _build_annotation_cells(annotation: Annotation, pixel_mm: float | None) -> CaseRow:
    location = annotation.location
    diameter = location.diameter
    if annotation.role == "rejected" and pixel_mm:
        diameter = min(diameter, MAX_REJECTED_DIAMETER_MM)
    if location.position_mm:
        x_mm, y_mm, z_mm = location.position_mm
        geometry = {"x_mm": x_mm, "y_mm": y_mm, "z_mm": z_mm, "diameter_mm": diameter}
    else:
        diameter_pixels = diameter / (pixel_mm or 1)
        geometry = {"slice": round(location.slice), "x": location.x, "y": location.y, "diameter": diameter_pixels}
    rounded_geometry = {column: round(value, 2) for column, value in geometry.items()}
    return {"role": annotation.role, "finding": location.name, **rounded_geometry}
