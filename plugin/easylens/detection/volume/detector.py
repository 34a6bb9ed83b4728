"""The `StudyDetector` that searches a volume in 3-D."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from easylens.detection.base import Detection, DetectionRequest, DetectionResult, SimilarityQuery
from easylens.detection.volume.model import VolumeLesion, VolumeModel
from easylens.detection.volume.regions import convert_to_mask
from easylens.detection.volume.requirements import FORMAT_2_GAINS, has_volume_model
from easylens.detection.volume.suppression import MIN_SEPARATION_MM
from easylens.detection.volume.volume import Volume
from easylens.imaging import Study
from easylens.measurement.segmentation import LesionPrompt, RegionPrompt, SpherePrompt
from easylens.numerics.knn_margin import query_knn_margin
from easylens.numerics.nms import apply_nms
from easylens.retrieval.version import LoadedVersion

LOOKUP_TABLES = ("lesions_3d", "look_alikes_3d")


class _RankedLesion(NamedTuple):
    is_flagged: bool
    false_positives: float  # per study, at its score or above
    finding_index: int
    lesion: VolumeLesion
    center_index: np.ndarray  # the study's fractional (slice, row, column)
    volume: Volume
    region_labels: np.ndarray | None


class VolumeDetector:
    """A bank version's 3-D models. `models` has one for each finding with 3-D detection, by finding index."""

    def __init__(self, version: LoadedVersion) -> None:
        self._finding_names = version.description.findings
        self.models = {
            index: VolumeModel.from_groups(version.arrays, index)
            for index in range(len(self._finding_names))
            if has_volume_model(version.arrays, index)
        }
        self._tables = {name: version.open_table(name, torch.device("cpu")) for name in LOOKUP_TABLES if self.models}

    def has_finding(self, finding_index: int) -> bool:
        """Return whether the bank has 3-D detection for the finding."""
        return finding_index in self.models

    def supports_study(self, study: Study, finding_index: int) -> bool:
        return finding_index in self.models and self.models[finding_index].supports_study(study)

    def detect_lesions(self, request: DetectionRequest) -> DetectionResult:
        study, volumes = request.study, {}
        lesions: list[_RankedLesion] = []
        notes: list[str] = []
        allowed_count = request.false_positive_rate * len(study) / request.study_size
        thresholds, typical_scores, is_extrapolated = [], [], False
        request.report_progress(0, 1)
        for index in sorted(request.finding_indices or ()):
            model = self.models[index]
            if model.spec not in volumes:
                volumes[model.spec] = Volume(study, model.spec, request.encoder.device)
            volume = volumes[model.spec]
            thresholds.append(model.compute_threshold(allowed_count, volume))
            typical_scores.append(model.calibration.compute_threshold(1 / volume.length_mm))
            lesions += self._rank_lesions(index, volume, thresholds[-1], request)
            supported_count = model.calibration.min_empirical_rate * volume.length_mm
            is_extrapolated |= allowed_count < supported_count
            notes += self._describe_limits(index, study, allowed_count, supported_count)
        request.report_progress(1, 1)
        lesions = _suppress_across_findings(lesions)
        flagged_count = sum(lesion.is_flagged for lesion in lesions)
        listed = lesions[: flagged_count + request.max_candidate_count]
        detections = [self._build_detection(lesion, study) for lesion in listed]
        return DetectionResult(
            status="flagged" if flagged_count else "not_flagged",
            findings=detections[:flagged_count],
            candidates=detections[flagged_count:],
            extrapolated=is_extrapolated,
            unexamined=tuple(notes),
            heat_range=(min(*typical_scores, min(thresholds) - 1e-3), min(thresholds)),
        )

    def _rank_lesions(
        self, finding_index: int, volume: Volume, threshold: float, request: DetectionRequest
    ) -> Iterator[_RankedLesion]:
        model, (positives, negatives) = self.models[finding_index], self._tables.values()
        compute_margins = partial(
            query_knn_margin, positives=positives, negatives=negatives, finding_index=finding_index
        )
        lesions, labels = model.find_lesions(
            volume, request.encoder, compute_margins, threshold, request.report_progress
        )
        for lesion in lesions:
            false_positives = model.calibration.estimate_false_positives_per_mm(lesion.score) * volume.length_mm
            (center_index,) = volume.convert_to_indices(lesion.center[None])
            yield _RankedLesion(
                lesion.score > threshold, false_positives, finding_index, lesion, center_index, volume, labels
            )

    def _describe_limits(
        self, finding_index: int, study: Study, allowed_count: float, supported_count: float
    ) -> Iterator[str]:
        name, model = self._finding_names[finding_index] or "lesions", self.models[finding_index]
        if allowed_count < supported_count:
            yield (
                f"For {name}, the bank's whole studies support a rate of {supported_count:.2g} false positives per "
                f"study. The threshold for {allowed_count:.2g} is extrapolated from an upper confidence bound."
            )
        if (study.slice_spacing_mm or 0) > model.max_calibrated_spacing_mm:
            yield (
                f"Its slices are {study.slice_spacing_mm:.3g} mm apart, and the bank's for {name} at most "
                f"{model.max_slice_spacing_mm:.3g} mm. Expect more false positives, and more missed small lesions."
            )
        if model.spec.reads_display_pixels:
            yield f"3-D detection of {name} covers round lesions only. It was built in format 2: {FORMAT_2_GAINS}."

    def _build_detection(self, ranked: _RankedLesion, study: Study) -> Detection:
        lesion = ranked.lesion
        prompt: LesionPrompt = SpherePrompt(ranked.center_index, lesion.diameter_mm)
        if lesion.region_label and ranked.region_labels is not None:
            region = convert_to_mask(ranked.volume, ranked.region_labels == lesion.region_label, study)
            prompt = RegionPrompt(region)
        return Detection(
            finding_index=ranked.finding_index,
            score=lesion.score,
            prompt=prompt,
            false_positives_per_study=ranked.false_positives,
            similarity_query=SimilarityQuery(self._tables, lesion.key.copy),
        )


def _suppress_across_findings(lesions: list[_RankedLesion]) -> list[_RankedLesion]:
    """Sort the lesions, flagged ones first, and keep the most confident where several findings report one structure."""
    lesions = sorted(lesions, key=lambda ranked: (not ranked.is_flagged, ranked.false_positives, -ranked.lesion.score))
    centers = np.reshape([ranked.lesion.center for ranked in lesions], (-1, 3))
    radii = np.array([ranked.lesion.diameter_mm / 2 for ranked in lesions])
    finding_indices = np.array([ranked.finding_index for ranked in lesions])
    is_near = (
        np.linalg.norm(centers[:, None] - centers, axis=-1) < np.minimum(radii[:, None], radii) + MIN_SEPARATION_MM
    )
    return [lesions[row] for row in apply_nms(is_near & (finding_indices[:, None] != finding_indices))]
