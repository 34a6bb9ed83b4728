"""Counts of detected lesions and false positives, from a study's findings and labels."""

from collections.abc import Sequence
from typing import NamedTuple

from easylens.measurement.components import split_mask
from easylens.measurement.matching import match_lesions
from easylens.results.lesion_mask import LesionMask, Planes
from easylens.results.study_findings import StudyFinding
from easylens_indexer.cases.labels import Labels


class DetectionCounts(NamedTuple):
    lesions: int
    detected: int
    false_positives: int  # findings in a rejected region, or in unannotated tissue of a fully read study
    unlabeled: int  # the remaining findings that match no lesion


class _ReferenceLesion(NamedTuple):
    name: str
    mask: LesionMask


def count_detections(findings: Sequence[StudyFinding], labels: Labels) -> DetectionCounts:
    """Count `findings` against `labels`. A lesion is detected if a finding of its name overlaps it."""
    lesions = [
        _ReferenceLesion(name, component) for name, mask in labels.lesions.items() for component in split_mask(mask)
    ]
    matching = match_lesions(findings, lesions, _compute_overlap_cost)
    unmatched_findings = [findings[index] for index in matching.spurious_indices]
    false_positive_count = sum(_is_false_positive(finding, labels) for finding in unmatched_findings)
    return DetectionCounts(
        lesions=len(lesions),
        detected=int(matching.eligible.any(axis=0).sum()),
        false_positives=false_positive_count,
        unlabeled=len(unmatched_findings) - false_positive_count,
    )


def _is_false_positive(finding: StudyFinding, labels: Labels) -> bool:
    if _count_overlap(finding.region, labels.rejected):
        return True
    return labels.complete and not _count_overlap(finding.region, labels.ignore)


def _compute_overlap_cost(finding: StudyFinding, lesion: _ReferenceLesion) -> float | None:
    return -_count_overlap(finding.region, lesion.mask) or None


def _count_overlap(first: Planes, second: Planes) -> int:
    return LesionMask.from_planes(first).count_overlap(LesionMask.from_planes(second))
