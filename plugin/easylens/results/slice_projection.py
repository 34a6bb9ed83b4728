"""Projection of a study's result onto its slices, so that each slice's result agrees with the study's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from easylens.results.boxes import compute_bounding_box, convert_to_model_box
from easylens.results.image_scan import Box, Finding, Scan
from easylens.results.study_findings import StudyFinding


@dataclass(frozen=True)
class SliceInjection:
    """What one prompt injected into one slice's tokens."""

    cued: tuple[Finding, ...] = ()
    edited: tuple[int, ...] = ()  # the rewritten patch indices


def project_to_slices(
    scans: Sequence[Scan],
    findings: Sequence[StudyFinding],
    candidates: Sequence[StudyFinding],
    frame: Box,
    extrapolated: bool,
) -> list[Scan]:
    """Return `scans`, one per slice, with each 3-D detection added to the slices that its mask crosses."""
    projected = [replace(scan, extrapolated=True) if extrapolated else scan for scan in scans]
    for slice_index, finding in _iterate_cross_sections(findings, frame):
        scan = _include_score(projected[slice_index], finding)
        projected[slice_index] = replace(scan, status="flagged", findings=(*scan.findings, finding))
    for slice_index, candidate in _iterate_cross_sections(candidates, frame):
        scan = _include_score(projected[slice_index], candidate)
        projected[slice_index] = replace(scan, candidates=(*scan.candidates, candidate))
    return projected


def apply_injection(scan: Scan, injection: SliceInjection) -> Scan:
    """Return `scan` with the rewritten patches of `injection`, and with each finding's cue."""

    def find_cue(x: float, y: float) -> str | None:
        for finding in injection.cued:
            x0, y0, x1, y1 = finding.box
            if x0 <= x <= x1 and y0 <= y <= y1:
                return finding.cue
        return None

    findings = tuple(replace(finding, cue=find_cue(*finding.centre)) for finding in scan.findings)
    return replace(scan, edited=injection.edited, findings=findings)


def _iterate_cross_sections(detections: Sequence[StudyFinding], frame: Box) -> Iterator[tuple[int, Finding]]:
    for detection in detections:
        for slice_index, mask in detection.region.items():
            box = convert_to_model_box(compute_bounding_box(mask), frame, mask.shape[::-1])
            yield slice_index, Finding(detection.name, detection.score, box=box, peak=box, chance=None)


def _include_score(scan: Scan, finding: Finding) -> Scan:
    """Return `scan` with its heat map, and its top score, raised to the finding's score."""
    edges = np.clip(finding.box, 0, 1) * np.tile(scan.heat.shape[::-1], 2)
    (x0, y0), (x1, y1) = np.floor(edges[:2]).astype(int), np.ceil(edges[2:]).astype(int)
    heat = scan.heat.copy()
    heat[y0:y1, x0:x1] = heat[y0:y1, x0:x1].clip(min=finding.score)
    if finding.score > scan.score:
        return replace(scan, heat=heat, score=finding.score, peak=finding.box)
    return replace(scan, heat=heat)
