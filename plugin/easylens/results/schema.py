"""The one JSON schema of results.

The record classes are the public keys, which docs/commands.md lists. The `dump_*` and `load_*` functions are a lossless
form for journals and worker processes, which only the same release reads.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, TypeAdapter

from easylens.bank.schema import LesionSizes
from easylens.imaging.study import Point, Study
from easylens.results.boxes import PixelBox, convert_to_source_box
from easylens.results.image_scan import Box, Finding, Scan, Status
from easylens.results.lesion_changes import Change
from easylens.results.series_results import SeriesResult, select_primary_series
from easylens.results.study_comparison import StudyComparison
from easylens.results.study_findings import Side, SimilarCaseKind, StudyFinding
from easylens.results.study_scan import StudyScan


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, from_attributes=True)


class SimilarCaseRecord(_Record):
    kind: SimilarCaseKind
    similarity: float
    diameter_mm: float | None
    case: str
    position_mm: Point | None


class StudyFindingRecord(_Record):
    """A `StudyFinding` without its mask."""

    rank: int = 1
    id: str | None
    name: str
    score: float
    chance: float | None
    slice: int
    slices: tuple[int, ...]
    box: PixelBox
    peak: PixelBox
    position_mm: Point | None
    cue: str | None
    diameter_mm: float | None
    short_axis_mm: float | None
    volume_mm3: float | None
    mean_intensity: float | None
    long_axis: tuple[tuple[float, float], ...]
    side: Side | None
    instance: int | None
    outline: tuple[tuple[float, float], ...]
    false_findings: float | None
    similar: tuple[SimilarCaseRecord, ...]


class ImageFindingRecord(_Record):
    """A finding in one image, in fractions of the model's input."""

    name: str
    score: float
    box: Box
    peak: Box
    chance: float | None
    cue: str | None


class SliceFindingRecord(_Record):
    """A finding on one slice of a study, in source pixels."""

    name: str
    score: float
    chance: float | None
    box: PixelBox
    peak: PixelBox
    position_mm: Point | None
    cue: str | None


class _ScanRecord(_Record):
    bank_version: int
    status: Status
    flagged: bool
    score: float
    study_size: int
    extrapolated: bool
    window_verified: bool | None
    unseen: float | None
    known_sizes: dict[str, LesionSizes]
    edited_patches: int


class ImageRecord(_ScanRecord):
    """One image of a prompt, as a server reports it."""

    peak: Box
    findings: list[ImageFindingRecord]
    candidates: list[ImageFindingRecord]
    set_aside: list[ImageFindingRecord]


class SliceRecord(_ScanRecord):
    """One line of `scan --json`."""

    slice: int | None
    peak: PixelBox
    findings: list[SliceFindingRecord]
    candidates: list[SliceFindingRecord]
    set_aside: list[SliceFindingRecord]
    second_look: tuple[str, ...]
    unexamined: tuple[str, ...]
    study_findings: list[StudyFindingRecord]
    study_candidates: list[StudyFindingRecord]


class SeriesFindingRecord(StudyFindingRecord):
    """A finding with its series. `rank` counts within that series, as in its SEG and SR."""

    series_uid: str | None


class LesionChangeRecord(_Record):
    """A `LesionChange` without its masks."""

    id: str
    name: str
    change: Change
    reason: str | None
    prior: StudyFindingRecord | None
    current: StudyFindingRecord | None
    prior_position_mm: Point | None
    current_position_mm: Point | None
    volume_change_mm3: float | None
    volume_change_percent: float | None
    repeatability_percent: float | None
    doubling_time_days: float | None


class ComparisonRecord(_Record):
    """The output of `compare --json`."""

    bank_version: int
    prior_status: Status
    current_status: Status
    prior_date: date | None
    current_date: date | None
    interval_days: int | None
    lesions: list[LesionChangeRecord]
    unexamined: list[str]


class SeriesRecord(_Record):
    """One image series of a study."""

    number: int | None
    series_uid: str | None
    modality: str | None
    status: Status | Literal["skipped"]
    skip_reason: str | None


class StudyRecord(_Record):
    """The result for one study: a job's `result`, and a line of `scan --json-format study`."""

    status: Status | Literal["failed"]
    findings: list[SeriesFindingRecord] = []
    candidates: list[SeriesFindingRecord] = []
    unexamined: list[str] = []
    extrapolated: bool = False
    bank_version: int
    study_uid: str | None = None
    series_uid: str | None = None  # of the series that decides `status`
    study_date: str | None = None
    series: list[SeriesRecord] = []
    lesions: list[LesionChangeRecord] | None = None  # None unless the study was compared with a prior one
    error: str | None = None


def build_study_record(results: Sequence[SeriesResult]) -> StudyRecord:
    """Return the record of a study, of which at least one series was scanned."""
    primary = select_primary_series(results)
    assert primary.scan
    findings: list[SeriesFindingRecord] = []
    candidates: list[SeriesFindingRecord] = []
    unexamined = []
    for result in sorted(results, key=lambda result: result is not primary):
        if result.skip_reason:
            unexamined.append(f"{result.label} was skipped. {result.skip_reason}")
        elif result.scan:
            prefix = "" if result is primary else f"{result.label}: "
            unexamined += [prefix + sentence for sentence in result.scan.unexamined]
            for records, detections in ((findings, result.scan.findings), (candidates, result.scan.candidates)):
                records += [
                    SeriesFindingRecord(**dict(record), series_uid=result.series_uid)
                    for record in build_finding_records(detections)
                ]
    compared_scans = [result.scan for result in results if result.scan and result.scan.changes is not None]
    return StudyRecord(
        status=primary.scan.status,
        findings=findings,
        candidates=candidates,
        unexamined=unexamined,
        extrapolated=any(result.scan.extrapolated for result in results if result.scan),
        bank_version=primary.scan.bank_version,
        study_uid=primary.study_uid,
        series_uid=primary.series_uid,
        study_date=primary.study_date,
        lesions=build_change_records(compared_scans[0]) if compared_scans else None,
        series=[
            SeriesRecord(
                number=result.number,
                series_uid=result.series_uid,
                modality=result.modality or None,
                status=result.scan.status if result.scan and not result.skip_reason else "skipped",
                skip_reason=result.skip_reason,
            )
            for result in results
        ],
    )


def build_finding_records(findings: list[StudyFinding], slice_index: int | None = None) -> list[StudyFindingRecord]:
    """Return the findings ranked from 1: all of them, or those whose key slice is `slice_index`."""
    return [
        StudyFindingRecord.model_validate(finding).model_copy(update={"rank": rank})
        for rank, finding in enumerate(findings, 1)
        if slice_index in (None, finding.slice)
    ]


def build_change_records(scan: StudyScan) -> list[LesionChangeRecord] | None:
    """Return the changes of a compared scan, or None for another. Each `rank` is that in its study's SEG and SR."""
    if scan.changes is None:
        return None
    prior = iter(build_finding_records([lesion.prior for lesion in scan.changes if lesion.prior]))
    current = iter(build_finding_records([lesion.current for lesion in scan.changes if lesion.current]))
    return [
        LesionChangeRecord.model_validate(lesion).model_copy(
            update={"prior": lesion.prior and next(prior), "current": lesion.current and next(current)}
        )
        for lesion in scan.changes
    ]


def build_comparison_record(comparison: StudyComparison) -> ComparisonRecord:
    prior, current = comparison.prior, comparison.current
    return ComparisonRecord(
        bank_version=current.bank_version,
        prior_status=prior.status,
        current_status=current.status,
        prior_date=prior.study.study_date,
        current_date=current.study.study_date,
        interval_days=comparison.interval_days,
        lesions=build_change_records(current) or [],
        unexamined=comparison.unexamined,
    )


def build_image_record(scan: Scan) -> dict[str, Any]:
    """Return an `ImageRecord` as JSON values."""
    return ImageRecord.model_validate(_get_scan_fields(scan)).model_dump()


def build_slice_record(result: StudyScan, slice_index: int) -> dict[str, Any]:
    """Return a `SliceRecord` as JSON values. Each of the study's findings is listed with its key slice."""
    scan = result.scans[slice_index]

    def locate_findings(findings: tuple[Finding, ...]) -> list[StudyFinding]:
        return [result.locate_finding(slice_index, finding) for finding in findings]

    fields = _get_scan_fields(scan) | {
        "slice": slice_index if result.study.is_volume else None,
        "peak": convert_to_source_box(scan.peak, result.frame, result.study.size),
        "findings": locate_findings(scan.findings),
        "candidates": locate_findings(scan.candidates),
        "set_aside": locate_findings(scan.set_aside),
        "second_look": result.second_look,
        "unexamined": result.unexamined,
        "study_findings": build_finding_records(result.findings, slice_index),
        "study_candidates": build_finding_records(result.candidates, slice_index),
    }
    return SliceRecord.model_validate(fields).model_dump()


def _get_scan_fields(scan: Scan) -> dict[str, Any]:
    return vars(scan) | {"flagged": scan.flagged, "edited_patches": len(scan.edited)}


_SCAN_ADAPTER = TypeAdapter(Scan)
_STUDY_SCAN_ADAPTER = TypeAdapter(StudyScan)
_SERIES_RESULT_ADAPTER = TypeAdapter(SeriesResult)


def dump_scan(scan: Scan) -> Any:
    """Return all of `scan`, including its heat map, as JSON values."""
    return _SCAN_ADAPTER.dump_python(scan)


def load_scan(record: Any) -> Scan:
    """Invert `dump_scan`."""
    return _SCAN_ADAPTER.validate_python(record)


def dump_study_scan(result: StudyScan) -> Any:
    """Return all of `result` as JSON values, with its masks and the study's geometry but no pixels or identifiers."""
    return _STUDY_SCAN_ADAPTER.dump_python(result)


def load_study_scan(record: Any, study: Study | None = None) -> StudyScan:
    """Invert `dump_study_scan`. Without `study`, the result can be printed, but not drawn, exported or asked about."""
    result = _STUDY_SCAN_ADAPTER.validate_python(record)
    return result if study is None else replace(result, study=study)


def dump_series_result(result: SeriesResult) -> Any:
    """Return all of `result` as JSON values, with its UIDs but no pixels."""
    return _SERIES_RESULT_ADAPTER.dump_python(result)


def load_series_result(record: Any) -> SeriesResult:
    """Invert `dump_series_result`."""
    return _SERIES_RESULT_ADAPTER.validate_python(record)
