"""Validation of all cases before indexing starts, with the errors reported in one message."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path

from easylens.errors import InputError, MissingWindowError
from easylens.imaging import normalize_window, read_study
from easylens.imaging.windows import AUTO_WINDOW, NATIVE_WINDOW
from easylens.names import normalize_finding_name, normalize_patient_id
from easylens_indexer.cases.case import (
    Case,
    compute_source_hint,
    group_rows_by_image,
    hash_labels,
    hash_study,
    hash_study_uid,
)
from easylens_indexer.cases.labels import merge_annotations, read_annotation
from easylens_indexer.cases.rows import MAX_ERROR_COUNT, ParsedRows, Row, RowError, list_rows, parse_records
from easylens_indexer.cases.slices import select_required_slices, select_slices

logger = logging.getLogger("easylens")

_SKIP_REASONS = "blank, entirely ignored, or only partly read with no lesion and no rejected region"
_MAX_THREADS = min(4, os.cpu_count() or 1)  # each thread may have a whole volume in memory


@dataclass
class _ValidationResult:
    """The outcome for the rows of one case. With neither a case nor errors, the image is skipped."""

    rows: list[Row]
    case_id: int | None = None  # None if the image couldn't be read
    case: Case | None = None
    birth_year: str = field(default="", repr=False)  # only if the patient id is from the DICOM header
    errors: list[RowError] = field(default_factory=list)


def read_cases(
    path: str | PathLike[str],
    *,
    finding: str | None = None,
    window: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> list[Case]:
    """Read and validate a cases table, or a directory with images/ and masks/. Rows with equal pixels become one case.

    Args:
        path: The table or directory. docs/your-data.md describes both.
        finding: The finding name for annotations that have none.
        window: As in `read_study`.
        progress: Called with the number of images validated so far, and their total.

    Raises:
        InputError: With each invalid row and its line number, up to 50 of them.
    """
    path = Path(path)
    finding = normalize_finding_name(finding) if finding else ""
    return _validate_rows(list_rows(path, finding), str(path), f"{path.name}, line", finding, window, progress)


def build_cases(
    records: Iterable[Mapping[str, object]],
    *,
    source_name: str = "The case list",
    base_directory: Path = Path(),
    finding: str | None = None,
    window: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> list[Case]:
    """Return the cases that `read_cases` would return for a table with the rows `records`.

    Args:
        records: One mapping per row, from column name to value. None or a missing key is an empty cell.
        source_name: The subject of error messages.
        base_directory: The directory that relative paths are resolved against.
        finding: As in `read_cases`.
        window: As in `read_cases`.
        progress: As in `read_cases`.
    """
    finding = normalize_finding_name(finding) if finding else ""
    parsed = parse_records(records, base_directory.absolute(), finding)
    if not parsed.rows and not parsed.errors:
        raise InputError(f"{source_name} has no cases.")
    return _validate_rows(parsed, source_name, "Row", finding, window, progress)


def adapt_cases(cases: Sequence[Case], bank_window: str | None) -> list[Case]:
    """Return `cases`, reading again those whose default display differs from that of a bank with `bank_window`.

    That concerns normalized volumes if the bank has no window, and 8-bit or DICOM-windowed scans if it has "auto".
    """
    if bank_window not in (None, AUTO_WINDOW):
        return list(cases)

    def adapt_case(case: Case) -> Case:
        if case._requested_window or case.window == bank_window:
            return case
        result = _validate_case(list(case._rows), bank_window or NATIVE_WINDOW)
        if result.errors:
            raise InputError(result.errors[0].message)
        return replace(result.case, read_for=case.read_for) if result.case else case

    return list(map(adapt_case, cases))


def _validate_rows(
    parsed: ParsedRows,
    source_name: str,
    line_prefix: str,
    default_finding: str,
    window: str | None,
    progress: Callable[[int, int], None] | None,
) -> list[Case]:
    """Return the cases of `parsed`. In error messages, `line_prefix` precedes a row's line number."""
    window = None if window is None else normalize_window(window)
    results = _validate_images(parsed.rows, window, progress) if len(parsed.errors) <= MAX_ERROR_COUNT else []
    errors = [*parsed.errors, *(error for result in results for error in result.errors)]
    errors += _find_patient_id_collisions(results)
    if errors:
        raise InputError(_format_errors(errors, source_name, line_prefix))

    cases = [result.case for result in results if result.case]
    if not cases:
        raise InputError(f"{source_name} has no usable case: its images are {_SKIP_REASONS}.")
    if skipped_count := sum(len(group_rows_by_image(result.rows)) for result in results if not result.case):
        logger.warning("%s: %d of the images are %s, and are skipped.", source_name, skipped_count, _SKIP_REASONS)

    finding_names = {row.finding for row in parsed.rows if row.has_explicit_finding}
    finding_names.update(name for case in cases for name in case.findings)
    if default_finding:
        finding_names.add(default_finding)
    default_read_for = tuple(sorted(finding_names))
    return [case if case.read_for else replace(case, read_for=default_read_for) for case in cases]


def _format_errors(errors: list[RowError], source_name: str, line_prefix: str) -> str:
    """Return a heading, and one line for each of the first `MAX_ERROR_COUNT` errors."""
    heading = f"{source_name} has {len(errors)} {'problems' if len(errors) > 1 else 'problem'}:"
    if len(errors) > MAX_ERROR_COUNT:
        heading = f"{source_name} has more than {MAX_ERROR_COUNT} problems, so validation stopped at these:"
    details = [
        f"  {line_prefix} {line}: {message}" if line else f"  {message}"
        for line, message in sorted(errors)[:MAX_ERROR_COUNT]
    ]
    return "\n".join([heading, *details])


def _validate_images(
    rows: list[Row], window: str | None, progress: Callable[[int, int], None] | None
) -> list[_ValidationResult]:
    """Validate each image in parallel, and then merge the rows of images that have identical pixels."""
    row_groups = group_rows_by_image(rows)
    results_by_id: dict[object, list[_ValidationResult]] = {}
    error_count = 0
    with ThreadPoolExecutor(_MAX_THREADS) as pool:
        validated = pool.map(partial(_validate_case, window=window), row_groups, buffersize=4 * _MAX_THREADS)
        for completed_count, result in enumerate(validated, 1):
            key = object() if result.case_id is None else result.case_id  # unreadable images are never merged
            results_by_id.setdefault(key, []).append(result)
            if progress:
                progress(completed_count, len(row_groups))
            error_count += len(result.errors)
            if error_count > MAX_ERROR_COUNT:
                break
    return [
        results[0] if len(results) == 1 else _validate_case([row for result in results for row in result.rows], window)
        for results in results_by_id.values()
    ]


def _find_patient_id_collisions(results: list[_ValidationResult]) -> list[RowError]:
    """Return an error for each DICOM patient id with conflicting birth years.

    Some anonymizers assign one id to everyone, which would merge a whole cohort into one patient.
    """
    first_by_patient: dict[str, _ValidationResult] = {}
    errors = []
    for result in results:
        if result.birth_year and result.case and result.case.patient:
            first = first_by_patient.setdefault(normalize_patient_id(result.case.patient), result)
            if first.birth_year != result.birth_year:
                message = (
                    f"{first.rows[0].image} and {result.case.source} have the same DICOM patient id, but different "
                    "years of birth. Identify them in the patient column."
                )
                errors.append(RowError(result.rows[0].line, message))
    return errors


def _validate_case(rows: list[Row], window: str | None) -> _ValidationResult:
    """Decode the files of one case. `Case.read_for` is empty unless a row specifies it."""
    result = _ValidationResult(rows)
    annotations = []
    dicom_patient_id = None
    try:
        for image_rows in group_rows_by_image(rows):
            study = read_study(image_rows[0].image, window, series=image_rows[0].series)
            dicom_patient_id = dicom_patient_id or study.patient
            for row in image_rows:
                try:
                    annotations.append(read_annotation(row, study))
                except InputError as error:
                    result.errors.append(RowError(row.line, str(error)))
        result.case_id, image_ids = hash_study(study)
        if result.errors:
            return result
        labels = merge_annotations(annotations)
        slice_indices = select_slices(study, labels)
        if not slice_indices:
            return result
        patient_ids = {row.patient for row in rows if row.patient}
        patient_count = len(set(map(normalize_patient_id, patient_ids)))
        if patient_count > 1:
            raise InputError(f"{rows[0].image} has the same pixels under {patient_count} different patients.")
    except MissingWindowError:
        raise  # the window is an argument of the whole list, so this isn't an error of one row
    except InputError as error:
        message = str(error)
        if rows[-1].line > rows[0].line:
            lines = [str(row.line) for row in rows[1:11]] + ["and more"] * (len(rows) > 11)
            message += f" (Also line {', '.join(lines)}.)"
        result.errors.append(RowError(rows[0].line, message))
        return result

    if not patient_ids and study.header is not None:
        result.birth_year = str(study.header.get("PatientBirthDate") or "")[:4]
    explicit_read_for = {name for row in rows for name in row.read_for}
    lesion_slices: frozenset[int] = frozenset().union(*labels.lesions.values())
    result.case = Case(
        id=result.case_id,
        labels_hash=hash_labels(labels),
        patient=min(patient_ids, default=dicom_patient_id),
        study_uid_hash=hash_study_uid(study),
        findings=tuple(sorted(labels.lesions)),
        read_for=tuple(sorted(explicit_read_for.union(labels.lesions))) if explicit_read_for else (),
        report="\n".join(dict.fromkeys(row.report for row in rows if row.report)) or None,
        source=rows[0].image,
        source_hint=compute_source_hint(rows[0].image),
        image_ids=tuple(image_ids[index] for index in slice_indices),
        lesion_image_count=len(lesion_slices.intersection(slice_indices)),
        complete=labels.complete,
        extent_mm=study.extent_mm,
        _rows=tuple(rows),
        window=study.window,
        _requested_window=window,
        _slice_indices=tuple(slice_indices),
        _lesion_slices=lesion_slices,
        _required_slices=select_required_slices(labels, slice_indices),
    )
    return result
