"""The result for a whole study. The results for its slices are derived from it."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from easylens.bank.schema import LesionSizes
from easylens.results.boxes import FULL_FRAME
from easylens.results.image_scan import Box, Finding, Grid, Scan, Status
from easylens.results.lesion_changes import LesionChange
from easylens.results.pixel_free_study import SerializableStudy
from easylens.results.slice_projection import SliceInjection, apply_injection, project_to_slices
from easylens.results.study_findings import StudyFinding


@dataclass(frozen=True, kw_only=True)
class StudyScan:
    """What one bank version detected in one study. `easylens.results.schema` saves and loads it without pixels."""

    study: SerializableStudy
    bank_version: int
    status: Status
    findings: list[StudyFinding]  # most confident first
    candidates: list[StudyFinding] = field(default_factory=list)  # the top detections below the threshold
    second_look: tuple[str, ...] = ()  # the names of the findings that were detected in 3-D, not slice by slice
    unexamined: tuple[str, ...] = ()  # sentences on what the result doesn't cover
    study_size: int = 1  # the number of images that share the false-positive rate
    extrapolated: bool = False  # a threshold lies beyond the bank's calibration data
    window_verified: bool | None = None  # False if the study doesn't record its window; None if the bank has none
    known_sizes: dict[str, LesionSizes] = field(default_factory=dict)  # of the bank's lesions, by finding
    frame: Box = FULL_FRAME  # the part of each slice that the model's input shows
    grid: Grid = (1, 1)  # of each slice's heat map
    heat_range: tuple[float, float] = (0.0, 1.0)  # the color range of heat maps that come from 3-D detection alone
    slice_scans: tuple[Scan, ...] = field(default=(), repr=False)  # one per slice, or none without 2-D detection
    changes: tuple[LesionChange, ...] | None = None  # since a prior scan, if it was compared with one
    injections: dict[int, SliceInjection] = field(default_factory=dict, repr=False)  # of the last question, by slice

    @property
    def flagged_findings(self) -> list[StudyFinding]:
        """The findings to state as facts, which excludes the top detections of a bank without a threshold."""
        return self.findings if self.status == "flagged" else []

    @property
    def unseen(self) -> float:
        """The fraction of each slice that 2-D detection missed because the processor crops it away."""
        return max((scan.unseen or 0.0 for scan in self.slice_scans), default=0.0)

    def get_change(self, finding: StudyFinding) -> LesionChange | None:
        """Return a finding's change since the prior scan, or None without a comparison."""
        return next((lesion for lesion in self.changes or () if lesion.id == finding.id), None)

    @cached_property
    def scans(self) -> list[Scan]:
        """One result per slice: that of 2-D detection, with the 3-D detections that cross the slice added."""
        findings = [finding for finding in self.findings if finding.name in self.second_look]
        candidates = [candidate for candidate in self.candidates if candidate.name in self.second_look]
        scans = self.slice_scans or [self._build_empty_scan()] * len(self.study)
        scans = project_to_slices(scans, findings, candidates, self.frame, self.extrapolated)
        for slice_index, injection in self.injections.items():
            scans[slice_index] = apply_injection(scans[slice_index], injection)
        return scans

    def locate_finding(self, slice_index: int, finding: Finding) -> StudyFinding:
        """Convert a finding on one slice to source coordinates."""
        return StudyFinding.from_image_finding(finding, self.study, slice_index, self.frame)

    def key_slices(self, limit: int) -> list[int]:
        """Return up to `limit` slice indices, in anatomical order.

        The findings' key slices are chosen first, then their other slices, the candidates' and the highest-scoring.
        """
        scans = self.scans
        by_score = sorted(range(len(scans)), key=lambda index: (scans[index].status == "foreign", -scans[index].score))
        by_priority = [
            *(finding.slice for finding in self.findings),
            *(index for index in by_score if scans[index].flagged),
            *(candidate.slice for candidate in self.candidates),
            *by_score,
        ]
        return sorted(list(dict.fromkeys(by_priority))[:limit])

    def _build_empty_scan(self) -> Scan:
        """Return the result for a slice that no detection crosses."""
        return Scan(
            bank_version=self.bank_version,
            status="not_flagged" if self.status == "flagged" else self.status,
            score=0.0,
            peak=FULL_FRAME,
            findings=(),
            candidates=(),
            study_size=self.study_size,
            extrapolated=self.extrapolated,
            heat=np.zeros(self.grid, np.float32),
            window_verified=self.window_verified,
            known_sizes=self.known_sizes,
            heat_range=self.heat_range,
        )
