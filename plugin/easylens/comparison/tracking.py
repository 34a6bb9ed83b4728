"""Following each flagged lesion from one scan to the other, and deciding how it has changed."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from easylens.comparison.counterparts import Counterpart, Direction, Sphere, find_blob
from easylens.comparison.paired_measurement import measure_pair
from easylens.comparison.registration import Registration
from easylens.comparison.volume_change import measure_volume_change
from easylens.detection.volume.model import VolumeModel
from easylens.measurement.laterality import estimate_midline
from easylens.measurement.matching import match_lesions
from easylens.results.lesion_changes import Change, LesionChange
from easylens.results.lesion_mask import LesionMask
from easylens.results.study_findings import StudyFinding, round_position
from easylens.results.study_scan import StudyScan
from easylens.retrieval.version import LoadedVersion

PRIOR, CURRENT = 0, 1
SCAN_NAMES = "prior", "current"
MATCH_MARGIN_MM = 2.0  # added to the larger radius, and to half the slice spacing
MIN_CORRELATION = 0.6  # of the tissue around a lesion
MIN_PRESENT_FILL, MAX_ABSENT_FILL = 0.5, 0.35
MAX_BACKGROUND_CHANGE = 0.3
MAX_SHARED_FRACTION = 0.5  # of a mask, with that of another lesion


class _Detection(NamedTuple):
    side: int  # `PRIOR` or `CURRENT`
    finding: StudyFinding
    counterpart: Counterpart

    @property
    def name(self) -> str:
        return self.finding.name


@dataclass(frozen=True)
class LesionTracker:
    """Compares the lesions of two registered scans. `models` has the version's 3-D models, by finding name."""

    version: LoadedVersion
    models: Mapping[str, VolumeModel]
    scans: tuple[StudyScan, StudyScan]
    registration: Registration
    interval_days: int | None

    def track_lesions(self) -> list[LesionChange]:
        """Return a change for each lesion that either scan flags."""
        midlines = estimate_midline(self.scans[PRIOR].study), estimate_midline(self.scans[CURRENT].study)
        changes: list[LesionChange] = []
        for detection, partner in self._pair_detections():
            change = self._compare_lesion(detection, partner, midlines)
            if any(_shares_mask(change, earlier) for earlier in changes):
                change = self._build_change(detection, None, "not_comparable", "It touches another lesion in one scan.")
            changes.append(change)
        return changes

    @property
    def _slice_mm(self) -> float:
        return max(scan.study.slice_spacing_mm or 0 for scan in self.scans)

    def _pair_detections(self) -> Iterator[tuple[_Detection, StudyFinding | None]]:
        """Yield each flagged lesion once, with the other scan's finding or candidate at its position, if any."""
        registration = self.registration
        directions = (
            Direction(registration.prior, registration.current, registration.map_to_current, registration.rotation.T),
            Direction(registration.current, registration.prior, registration.map_to_prior, registration.rotation),
        )
        unpaired = [
            [_Detection(side, finding, directions[side].inspect_finding(finding)) for finding in scan.flagged_findings]
            for side, scan in enumerate(self.scans)
        ]
        pairs = match_lesions(
            unpaired[CURRENT], unpaired[PRIOR], lambda own, other: self._measure_distance(own, other.finding)
        ).pairs
        yield from ((unpaired[CURRENT][own], unpaired[PRIOR][other].finding) for own, other in pairs.items())
        for side, paired in ((CURRENT, set(pairs)), (PRIOR, set(pairs.values()))):
            detections = [detection for index, detection in enumerate(unpaired[side]) if index not in paired]
            candidates = self.scans[1 - side].candidates
            partners = match_lesions(detections, candidates, self._measure_distance).pairs
            for index, detection in enumerate(detections):
                yield detection, candidates[partners[index]] if index in partners else None

    def _measure_distance(self, detection: _Detection, other: StudyFinding) -> float | None:
        distance_mm = float(np.linalg.norm(detection.counterpart.match.position_mm - np.array(other.position_mm)))
        radius_mm = max(detection.finding.diameter_mm or 0, other.diameter_mm or 0) / 2
        return distance_mm if distance_mm <= radius_mm + MATCH_MARGIN_MM + self._slice_mm / 2 else None

    def _compare_lesion(
        self, detection: _Detection, partner: StudyFinding | None, midlines: tuple[float | None, float | None]
    ) -> LesionChange:
        side, finding, counterpart = detection
        if reason := self._find_obstacle(detection, partner):
            return self._build_change(detection, partner, "not_comparable", reason)
        target = partner or self._find_undetected_lesion(detection)
        if target is None:
            if counterpart.fill <= MAX_ABSENT_FILL:
                return self._build_change(detection, None, "new" if side == CURRENT else "resolved")
            reason = f"It is unclear whether the {SCAN_NAMES[1 - side]} scan shows it."
            return self._build_change(detection, None, "not_comparable", reason)

        studies = self.scans[side].study, self.scans[1 - side].study
        measured = measure_pair(self.version, studies, finding, target, (midlines[side], midlines[1 - side]))
        if measured is None:
            return self._build_change(
                detection, partner, "not_comparable", "It can't be segmented alike in both scans."
            )
        rotation = self.registration.rotation if side == CURRENT else self.registration.rotation.T
        centers_mm = np.array(finding.position_mm), counterpart.match.position_mm
        volume_change = measure_volume_change(studies, measured, centers_mm, rotation)
        (own, other), log_limit = volume_change
        log_growth = volume_change.log_ratio if side == PRIOR else -volume_change.log_ratio
        change: Change = "stable" if abs(log_growth) <= log_limit else "grown" if log_growth > 0 else "shrunk"
        lesion = self._build_change(detection._replace(finding=own), other, change)
        return replace(
            lesion, repeatability_percent=round(100 * abs(math.expm1(math.copysign(log_limit, log_growth))), 1)
        )

    def _find_obstacle(self, detection: _Detection, partner: StudyFinding | None) -> str | None:
        """Return why the lesion can't be compared, or None."""
        other_scan, other_name = self.scans[1 - detection.side], SCAN_NAMES[1 - detection.side]
        counterpart = detection.counterpart
        if other_scan.status == "foreign":
            return f"The {other_name} scan is out of distribution for the bank."
        if not counterpart.is_covered:
            return "One of the scans doesn't cover all of it."
        # A lesion that both scans detect needs no match of its surroundings, which its own growth may have changed.
        if partner is None and counterpart.match.correlation < MIN_CORRELATION:
            return "The scans register poorly around it."
        if counterpart.background_change > MAX_BACKGROUND_CHANGE and not (partner and counterpart.fill > 0):
            return "The tissue around it has changed too much."
        return None

    def _find_undetected_lesion(self, detection: _Detection) -> Sphere | None:
        """Return what the other scan shows at the lesion's position: a lesion-like blob, or similar tissue."""
        side, finding, counterpart = detection
        expected = Sphere(counterpart.match.position_mm, finding.diameter_mm or 0)
        model = self.models.get(finding.name)
        blob = find_blob(model, self.scans[1 - side].study, expected) if model else None
        if counterpart.fill >= MIN_PRESENT_FILL:
            return expected._replace(center_mm=blob.center_mm) if blob else expected
        return blob

    def _build_change(
        self, detection: _Detection, other: StudyFinding | None, change: Change, reason: str | None = None
    ) -> LesionChange:
        """Return the change of `detection`, which is `other` in the other scan. It has its first detection's id."""
        side, own, counterpart = detection
        lesion_id = (other and other.id if side == CURRENT else None) or own.id
        assert lesion_id
        expected = counterpart.match.position_mm
        other_grid = self.registration.prior if side == CURRENT else self.registration.current
        expected_mm = (
            round_position(tuple(expected.tolist())) if other_grid.covers_positions(expected[None])[0] else None
        )
        findings = replace(own, id=lesion_id), other and replace(other, id=lesion_id)
        positions = own.position_mm, other.position_mm if other else expected_mm
        return LesionChange(
            id=lesion_id,
            change=change,
            prior=findings[side],
            current=findings[1 - side],
            prior_position_mm=positions[side],
            current_position_mm=positions[1 - side],
            interval_days=self.interval_days,
            reason=reason,
        )


def _shares_mask(first: LesionChange, second: LesionChange) -> bool:
    """Return whether two lesions were segmented as one in either scan, as when they have merged."""
    for own, other in ((first.prior, second.prior), (first.current, second.current)):
        if own and other and own.name == other.name:
            masks = LesionMask.from_planes(own.region), LesionMask.from_planes(other.region)
            if masks[0].count_overlap(masks[1]) > MAX_SHARED_FRACTION * min(mask.voxels.sum() for mask in masks):
                return True
    return False
