"""Merging 2-D detections across slices, so that one lesion becomes one finding."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from scipy.cluster.hierarchy import DisjointSet

from easylens.imaging import Study
from easylens.results.image_scan import Box, Scan
from easylens.results.study_findings import StudyFinding

MAX_GAP_MM = 5.0  # a lesion may be undetected over this distance, or over its own radius, and remain one finding


def merge_slices(
    study: Study, scans: Sequence[Scan], frame: Box, max_candidate_count: int
) -> tuple[list[StudyFinding], list[StudyFinding]]:
    """Return the study's findings, and its top candidates that belong to none of them, by descending score.

    Args:
        study: The scanned study.
        scans: One per slice.
        frame: The part of each slice that the model's input shows.
        max_candidate_count: The limit on the candidates.
    """
    slice_findings, slice_candidates = [], []
    for index, scan in enumerate(scans):
        slice_findings += [StudyFinding.from_image_finding(finding, study, index, frame) for finding in scan.findings]
        slice_candidates += [StudyFinding.from_image_finding(other, study, index, frame) for other in scan.candidates]
    findings = _merge_detections(study, slice_findings)

    def is_separate(candidate: StudyFinding) -> bool:
        return not any(
            _is_overlapping(candidate, finding) and _is_within_gap(study, finding, candidate.slice)
            for finding in findings
        )

    candidates = filter(is_separate, _merge_detections(study, slice_candidates))
    return findings, list(islice(candidates, max_candidate_count))


def _merge_detections(study: Study, detections: list[StudyFinding]) -> list[StudyFinding]:
    """Merge detections that overlap on nearby slices into their top-scoring one. They are sorted by slice."""
    groups = DisjointSet(range(len(detections)))
    for index, detection in enumerate(detections):
        for later_index in range(index + 1, len(detections)):
            later = detections[later_index]
            if not _is_within_gap(study, detection, later.slice):
                break
            if detection.slice != later.slice and _is_overlapping(detection, later):
                groups.merge(index, later_index)
    merged = []
    for group in groups.subsets():
        members = [detections[index] for index in sorted(group)]
        top_member = max(members, key=lambda member: member.score)
        merged.append(replace(top_member, slices=tuple(sorted({member.slice for member in members}))))
    return sorted(merged, key=lambda detection: -detection.score)


def _is_within_gap(study: Study, detection: StudyFinding, slice_index: int) -> bool:
    """Return whether the detected lesion could extend to `slice_index`."""
    nearest_index = min(detection.slices, key=lambda index: abs(index - slice_index))
    if abs(nearest_index - slice_index) <= 1:
        return True
    if study.geometry is None:
        return False
    x0, y0, x1, y1 = detection.box
    radius_mm = max(x1 - x0, y1 - y0) / 2 * (study.pixel_mm or 0)
    gap_mm = abs(study.geometry.depths[nearest_index] - study.geometry.depths[slice_index])
    return bool(gap_mm <= max(MAX_GAP_MM, radius_mm) + 1e-3)


def _is_overlapping(first: StudyFinding, second: StudyFinding) -> bool:
    """Return whether two detections have one name, and boxes that overlap or touch in the slice plane."""
    return first.name == second.name and all(
        first.box[axis] <= second.box[axis + 2] and second.box[axis] <= first.box[axis + 2] for axis in (0, 1)
    )
