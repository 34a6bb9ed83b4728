"""The interface between `scan_study` and its detectors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from easylens.backbones.encoder import Encoder
from easylens.imaging import Study
from easylens.measurement.segmentation import LesionPrompt
from easylens.results.image_scan import Scan, Status
from easylens.retrieval.tables import VectorTable


class SimilarityQuery(NamedTuple):
    """How to look up a detection's similar cases."""

    tables: Mapping[str, VectorTable]  # by name: the lesions, then the hard negatives
    compute_key: Callable[[], np.ndarray]  # returns the detection's unit vector, [key width]


@dataclass(frozen=True, kw_only=True)
class Detection:
    """One lesion, after non-maximum suppression and before segmentation."""

    finding_index: int
    score: float
    prompt: LesionPrompt
    false_positives_per_study: float | None  # expected at this score or above; None if uncalibrated
    p_value: float | None = None  # the fraction of lesion-free slices that score as high, for a 2-D detection
    similarity_query: SimilarityQuery | None = None  # None if the method keeps no cases


@dataclass(frozen=True, kw_only=True)
class DetectionRequest:
    study: Study
    encoder: Encoder
    # The findings to detect, for which the study is in distribution. None has each image tested for each finding.
    finding_indices: frozenset[int] | None
    false_positive_rate: float  # per `study_size` images: for each of `finding_indices`, or for all findings if None
    study_size: int
    max_candidate_count: int
    report_progress: Callable[[int, int], None]  # takes the work done and its total; may raise to cancel the scan


@dataclass(frozen=True, kw_only=True)
class DetectionResult:
    status: Status
    findings: list[Detection]  # above the threshold, most confident first
    candidates: list[Detection]  # below it, most confident first
    extrapolated: bool  # a threshold lies beyond the bank's calibration data
    unexamined: tuple[str, ...] = ()  # sentences on what the detector didn't cover
    heat_range: tuple[float, float] | None = None  # from a 3-D detector: a typical top score, and the threshold
    slice_scans: tuple[Scan, ...] = ()  # from a 2-D detector: one per slice


class StudyDetector(Protocol):
    def supports_study(self, study: Study, finding_index: int) -> bool:
        """Return whether this detector can search `study` for the finding."""

    def detect_lesions(self, request: DetectionRequest) -> DetectionResult:
        """Return one detection per lesion, for findings that this detector supports in the study."""
