"""Scanning a whole study: out-of-distribution test, detection, segmentation, measurement and retrieval."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from easylens.backbones.encoder import Encoder
from easylens.backbones.fingerprint import check_model_matches_bank
from easylens.detection.base import Detection, DetectionRequest, StudyDetector
from easylens.detection.image.slice_detector import SliceDetector
from easylens.detection.study_distribution import select_in_distribution_findings
from easylens.detection.volume.requirements import FORMAT_1_NOTE
from easylens.errors import InputError
from easylens.imaging import Study
from easylens.lens import Lens
from easylens.measurement.laterality import estimate_midline
from easylens.measurement.lesions import drop_duplicate_findings, measure_lesion
from easylens.measurement.segmenter import Segmenter
from easylens.results.image_scan import Scan, Status
from easylens.results.study_findings import StudyFinding
from easylens.results.study_scan import StudyScan
from easylens.retrieval.similar import MAX_SIMILAR_COUNT, find_similar_cases
from easylens.retrieval.version import LoadedVersion
from easylens.settings import DEFAULT_CANDIDATE_COUNT, check_study_size

MAX_CANDIDATE_COUNT = 1000
# Across detectors. One uncalibrated finding keeps the whole study from being `not_flagged`.
STATUS_PRIORITY: tuple[Status, ...] = ("flagged", "uncalibrated", "not_flagged")


def scan_study(
    lens: Lens,
    study: Study,
    encoder: Encoder | None = None,
    *,
    study_size: int | None = None,
    candidates: int = DEFAULT_CANDIDATE_COUNT,
    similar: int = 0,
    progress: Callable[[int, int], None] | None = None,
) -> StudyScan:
    """Detect, segment and measure a study's lesions, on one version of the bank.

    A finding is detected in 3-D if the bank and the study allow it, and otherwise slice by slice.

    Args:
        lens: The bank and its settings.
        study: From `read_study`, with the bank's window.
        encoder: The model's first vision blocks. For several studies, pass one `lens.encoder()` to them all.
        study_size: The number of images that share the false-positive rate. By default, the study's.
        candidates: How many detections below the threshold to list.
        similar: How many of the bank's lesions, and of its hard negatives, to list with each detection.
        progress: Called with the number of slices done and their total. An exception from it cancels the scan.
    """
    _check_count("candidates", candidates, MAX_CANDIDATE_COUNT)
    _check_count("similar", similar, MAX_SIMILAR_COUNT)
    check_study_size(study_size)
    lens = lens.held()
    encoder = encoder or lens.encoder()
    steps, settings = lens.get_state()
    version, finding_names = steps.version, steps.version.description.findings
    version.recipe.resolve_window(study.window)
    study = study if version.recipe.window else study.native_study
    check_model_matches_bank(encoder.model, encoder.backbone, version.recipe)

    def report_progress(done: int, total: int) -> None:
        if progress:
            progress(len(study) * done // total, len(study))

    def scan_slices(request: DetectionRequest, false_positive_rate: float) -> Iterable[Scan]:
        return lens.using(false_alarm_rate=false_positive_rate).scan(
            study, study_size=request.study_size, encoder=encoder, finding_indices=request.finding_indices
        )

    finding_indices = select_in_distribution_findings(version, study, encoder)
    request = DetectionRequest(
        study=study,
        encoder=encoder,
        finding_indices=finding_indices,
        false_positive_rate=settings.false_alarm_rate / (len(finding_indices or ()) or 1),
        study_size=study_size or len(study),
        max_candidate_count=candidates,
        report_progress=report_progress,
    )
    volume_detectors = [steps.volume_detector] if settings.second_look else []
    assignments = _assign_findings([*volume_detectors, SliceDetector(version, scan_slices)], request)
    for detector in assignments.keys() & volume_detectors:
        volume_rate = settings.study_false_alarm_rate / len(finding_indices or ())
        assignments[detector] = replace(assignments[detector], false_positive_rate=volume_rate)
    results = [detector.detect_lesions(detector_request) for detector, detector_request in assignments.items()]

    finding_detections = _rank_detections([result.findings for result in results])
    candidate_detections = _rank_detections([result.candidates for result in results])[:candidates]
    measured = _measure_detections([*finding_detections, *candidate_detections], study, version, similar)
    flagged = drop_duplicate_findings(measured[: len(finding_detections)])

    statuses = {result.status for result in results}
    status: Status = next((status for status in STATUS_PRIORITY if status in statuses), "foreign")
    volume_indices = {
        index
        for detector in volume_detectors
        if detector in assignments
        for index in assignments[detector].finding_indices or ()
    }
    # A finding whose 3-D detector exists, but was passed over for this study.
    has_fallback = any(
        detector.has_finding(index)
        for detector in volume_detectors
        for index in (finding_indices or set()) - volume_indices
    )
    unexamined = _describe_skipped_findings(status, finding_names, finding_indices, has_fallback)
    if study.is_volume and settings.second_look:
        unexamined = chain(unexamined, _describe_missing_volume_detection(version, finding_indices or frozenset()))
    return StudyScan(
        study=study,
        bank_version=version.number,
        status=status,
        findings=flagged,
        candidates=drop_duplicate_findings([*flagged, *measured[len(finding_detections) :]])[len(flagged) :],
        second_look=tuple(finding_names[index] for index in sorted(volume_indices)),
        unexamined=(*unexamined, *(sentence for result in results for sentence in result.unexamined), *study.notes),
        study_size=request.study_size,
        extrapolated=any(result.extrapolated for result in results),
        window_verified=None if version.recipe.window is None else study.window is not None,
        known_sizes=version.description.lesion_sizes,
        frame=encoder.backbone.frame(study.size),
        grid=version.recipe.grid,
        heat_range=next((result.heat_range for result in results if result.heat_range), (0.0, 1.0)),
        slice_scans=tuple(scan for result in results for scan in result.slice_scans),
    )


def _check_count(parameter: str, value: int, maximum: int) -> None:
    if not 0 <= value <= maximum:
        raise InputError(f"{parameter} must be in [0, {maximum:,}], got {value}.")


def _assign_findings(
    detectors: Sequence[StudyDetector], request: DetectionRequest
) -> dict[StudyDetector, DetectionRequest]:
    """Give each of the request's findings to the first detector that supports it. The last supports all."""
    if request.finding_indices is None:
        return {detectors[-1]: request}
    assignments = {}
    unassigned = request.finding_indices
    for detector in detectors:
        if supported := frozenset(index for index in unassigned if detector.supports_study(request.study, index)):
            assignments[detector] = replace(request, finding_indices=supported)
            unassigned -= supported
    return assignments


def _rank_detections(rankings: Sequence[list[Detection]]) -> list[Detection]:
    """Merge the detectors' rankings by expected false positives, since their scores aren't comparable."""
    if len(rankings) == 1:
        return rankings[0]

    def get_sort_key(detection: Detection) -> tuple[float, float]:
        rate = detection.false_positives_per_study
        return math.inf if rate is None else rate, -detection.score

    return sorted((detection for ranking in rankings for detection in ranking), key=get_sort_key)


def _measure_detections(
    detections: Sequence[Detection], study: Study, version: LoadedVersion, similar_count: int
) -> list[StudyFinding]:
    """Segment and measure each detection, and retrieve `similar_count` similar cases of each kind."""
    midline_mm = estimate_midline(study) if detections else None
    findings = []
    for detection in detections:
        name = version.description.findings[detection.finding_index]
        prompt = detection.prompt
        mask = prompt.segment_lesion(study, Segmenter.from_groups(version.arrays, detection.finding_index))
        finding = measure_lesion(study, mask, midline_mm, name=name, score=detection.score, peak=prompt.detection_peak)
        finding = replace(finding, chance=detection.p_value, false_findings=detection.false_positives_per_study)
        if similar_count and (query := detection.similarity_query):
            cases = find_similar_cases(
                version, query.tables, query.compute_key(), detection.finding_index, similar_count
            )
            finding = replace(finding, similar=cases)
        findings.append(finding)
    return findings


def _describe_missing_volume_detection(version: LoadedVersion, finding_indices: frozenset[int]) -> Iterator[str]:
    """Yield sentences on the findings for which the bank has volumes, or may have, but no 3-D detection."""
    description = version.description
    for name in (description.findings[index] for index in sorted(finding_indices)):
        if reason := description.volume_skip_reasons.get(name):
            yield f"3-D detection of {name or 'lesions'} is off, so each slice was scanned separately: {reason}."
    if finding_indices and not version.recipe.dtype:
        yield FORMAT_1_NOTE


def _describe_skipped_findings(
    status: Status, finding_names: Sequence[str], finding_indices: frozenset[int] | None, has_fallback: bool
) -> Iterator[str]:
    """Yield sentences on the findings that weren't searched for, or were searched for in 2-D in place of 3-D."""
    if status == "foreign":
        yield "Nothing was examined, since the scan is unlike the bank's."
    elif finding_indices is not None:
        skipped_names = [name for index, name in enumerate(finding_names) if index not in finding_indices]
        if skipped_names:
            yield f"It wasn't searched for {' or '.join(skipped_names)}, whose scans in the bank are unlike it."
    if has_fallback:
        yield "Its slices are too few or too far apart for 3-D detection, so each was scanned separately."
