"""Scanning the series of a study that the bank suits, and recording why the others are skipped."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from easylens.errors import DicomwebError, InputError
from easylens.imaging import Study
from easylens.imaging.dicom.directories import is_container, iterate_instances
from easylens.imaging.dicom.series import get_identifier, read_dataset
from easylens.imaging.dicom.stack import group_series
from easylens.imaging.files import translate_read_errors
from easylens.imaging.sources import is_url
from easylens.imaging.windows import is_ct_window
from easylens.results.series_results import SeriesResult
from easylens.results.study_scan import StudyScan

if TYPE_CHECKING:
    from easylens.lens import Lens
    from easylens.scanner import StudyScanner

LOCALIZER_REASON = "It is a localizer or a screenshot."
_REFORMAT_PATTERN = re.compile(r"DERIVED.*\b(REFORMATTED|MPR|MIP|MINIP|PROJECTION IMAGE)\b")  # in ImageType


def scan_suitable_series(
    scanner: StudyScanner,
    lens: Lens,
    source: str,
    scan_series: Callable[[Study], StudyScan],
    *,
    allow_several: bool = True,
) -> Iterator[SeriesResult]:
    """Yield a result for each image series of `source`. Raise `InputError` at the end if none could be scanned.

    Args:
        scanner: Reads the series. If its options name one, no other is considered.
        lens: Pinned to the version that `scan_series` uses.
        source: A path, or the DICOMweb URL of a series or a study.
        scan_series: Scans one series that has been read.
        allow_several: If False, a source with several series is an error, as in `read_study`.
    """
    selector, window = scanner.options.series, scanner.resolve_window(lens)
    results = _list_series(source, selector, window) if allow_several else [SeriesResult(source=source)]
    is_only_choice = sum(result.skip_reason is None for result in results) == 1
    skip_reasons, has_scan, has_suitable_scan = [], False, False
    for result in results:
        if result.skip_reason is None:
            try:
                study = scanner.read_study(lens, result.source, result.selector)
            except InputError as error:
                if is_only_choice or isinstance(error, DicomwebError):  # a failed transfer is worth a retry
                    raise
                result = replace(result, skip_reason=str(error))
            else:
                result = replace(_add_identifiers(result, study), window=window)
                if not is_only_choice and (skip_reason := _find_skip_reason(study, has_suitable_scan)):
                    result = replace(result, skip_reason=skip_reason)
                else:
                    result = replace(result, scan=scan_series(study))
                del study
        if result.scan:
            has_scan, is_suitable = True, result.scan.status != "foreign"
            has_suitable_scan |= is_suitable
            if not (is_suitable or is_only_choice):
                result = replace(result, skip_reason="It is out of distribution for the bank.")
        skip_reasons.append(f"{result.label}: {result.skip_reason}")
        yield result
    if not has_scan:
        raise InputError(f"No series of {source} can be scanned. {' '.join(skip_reasons)}")


def _list_series(source: str, selector: str | None, window: str | None) -> list[SeriesResult]:
    """Return the series, with a `skip_reason` where the headers rule one out and another remains."""
    if is_url(source):
        results = _list_server_series(source, selector)
    elif selector is None and is_container(Path(source)):
        results = _list_container_series(source)
    else:
        results = []
    if window and is_ct_window(window) and any(result.modality == "CT" for result in results):
        results = [
            result
            if result.modality == "CT"
            else replace(result, skip_reason=f"Its modality is {result.modality or 'unknown'}, and the bank is for CT.")
            for result in results
        ]
    if all(result.skip_reason for result in results):
        results = [replace(result, skip_reason=None) for result in results]
    return results or [SeriesResult(source=source, selector=selector)]


def _list_server_series(source: str, selector: str | None) -> list[SeriesResult]:
    from easylens.imaging.dicom.web_search import is_study_url, search_image_series

    if not is_study_url(source):
        return []
    matches = [match for match in search_image_series(source) if selector in (None, str(match.number))]
    if not matches:
        raise InputError(f"{source} has no series with the number {selector}.")
    return [
        SeriesResult(source=match.url, number=match.number, modality=match.modality, series_uid=match.uid)
        for match in matches
    ]


def _list_container_series(source: str) -> list[SeriesResult]:
    study_keys: dict[str, tuple[str, str]] = {}  # the patient id and the study's UID, by series UID
    instances = []
    with translate_read_errors(Path(source)):
        for instance in filter(None, iterate_instances(Path(source))):
            if instance.series_uid not in study_keys and not instance.is_auxiliary:
                header = instance.dataset or read_dataset(instance.path, include_pixels=False)
                study_keys[instance.series_uid] = instance.patient_id, get_identifier(header, "StudyInstanceUID")
            instances.append(replace(instance, dataset=None))  # a zip archive's instances hold their pixels
    if len(set(study_keys.values())) > 1:
        return []  # several studies never share a record; `read_study` lists the series to choose from
    series_by_number = group_series(instances)
    return [
        SeriesResult(
            source=source,
            selector=str(number) if len(series_by_number) > 1 else None,
            number=number,
            modality=instance.modality,
            series_uid=instance.series_uid or None,
            skip_reason=LOCALIZER_REASON if instance.is_auxiliary else None,
        )
        for number, (instance, *_) in series_by_number.items()
    ]


def _add_identifiers(result: SeriesResult, study: Study) -> SeriesResult:
    if study.header is None:
        return result
    return replace(
        result,
        modality=get_identifier(study.header, "Modality"),
        series_uid=get_identifier(study.header, "SeriesInstanceUID") or None,
        study_uid=get_identifier(study.header, "StudyInstanceUID") or None,
        study_date=study.study_date.isoformat() if study.study_date else None,
    )


def _find_skip_reason(study: Study, has_suitable_scan: bool) -> str | None:
    image_type = "" if study.header is None else get_identifier(study.header, "ImageType")
    if "LOCALIZER" in image_type:
        return LOCALIZER_REASON
    if has_suitable_scan and _REFORMAT_PATTERN.search(image_type):
        return "It is a reformat, and another series was scanned."
    return None
