"""The change in a lesion's volume, and the repeatability that it must exceed. docs/comparison.md has the method."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from easylens.comparison.subtraction import estimate_log_ratio
from easylens.detection.volume.volume import read_intensities
from easylens.imaging import Study
from easylens.measurement.lesions import measure_lesion
from easylens.results.lesion_mask import LesionMask
from easylens.results.study_findings import StudyFinding

MIN_RESOLVED_DIAMETER_MM, MIN_RESOLVED_SLICE_COUNT = 13.0, 3
MAX_SUBTRACTION_LOG_RATIO = 0.7  # beyond it, the lesion has changed too much for its first mask to scale the difference
MAX_UNCHANGED_LOG_RATIO = 0.06  # by subtraction; below it, a difference of a resolved lesion's masks is their error
MIN_LOG_REPEATABILITY = 0.22  # 25%, the usual limit for a nodule's volume
# Repeatability grows with the slice spacing over the diameter, by these factors.
MASK_SLOPE, SUBTRACTION_SLOPE = 0.9, 0.15
RESIZE_MARGIN_VOXELS = 3


class VolumeChange(NamedTuple):
    findings: tuple[StudyFinding, StudyFinding]
    log_repeatability: float  # the absolute log ratio of their volumes that is no change

    @property
    def log_ratio(self) -> float:
        """Of the second volume to the first."""
        return _compute_log_ratio(self.findings)

    def reverse(self) -> VolumeChange:
        return self._replace(findings=self.findings[::-1])


def measure_volume_change(
    studies: tuple[Study, Study],
    findings: tuple[StudyFinding, StudyFinding],
    centers_mm: tuple[np.ndarray, np.ndarray],
    rotation: np.ndarray,
) -> VolumeChange:
    """Return a lesion's findings in two studies, with volumes whose ratio is the best estimate of its change.

    Where subtraction is more precise than the masks, the mask on the thicker slices is resized to agree with it.
    `centers_mm` and `rotation` are as in `estimate_log_ratio`.
    """
    first_slice_mm, slice_mm = (study.slice_spacing_mm or 0 for study in studies)
    if first_slice_mm > slice_mm:
        return measure_volume_change(studies[::-1], findings[::-1], centers_mm[::-1], rotation.T).reverse()
    masks = LesionMask.from_planes(findings[0].region), LesionMask.from_planes(findings[1].region)
    log_ratio = estimate_log_ratio(studies, masks, centers_mm, rotation)
    diameter_mm = math.cbrt(6 * (findings[0].volume_mm3 or 1) / math.pi)
    is_resolved = diameter_mm >= max(MIN_RESOLVED_DIAMETER_MM, MIN_RESOLVED_SLICE_COUNT * slice_mm)
    slope = MASK_SLOPE
    if abs(log_ratio) <= (MAX_UNCHANGED_LOG_RATIO if is_resolved else MAX_SUBTRACTION_LOG_RATIO):
        mask = _resize_mask(studies[1], masks[1], math.exp(log_ratio - _compute_log_ratio(findings)))
        resized = measure_lesion(studies[1], mask, None, name=findings[1].name, score=findings[1].score)
        findings, slope = (
            (findings[0], replace(copy_evidence(findings[1], resized), side=findings[1].side)),
            SUBTRACTION_SLOPE,
        )
    return VolumeChange(findings, math.hypot(MIN_LOG_REPEATABILITY, slope * slice_mm / diameter_mm))


def copy_evidence(detection: StudyFinding, measured: StudyFinding) -> StudyFinding:
    """Return `measured` with the id and the scores of `detection`."""
    return replace(measured, **{key: getattr(detection, key) for key in ("id", "score", "chance", "false_findings")})


def _compute_log_ratio(findings: tuple[StudyFinding, StudyFinding]) -> float:
    return math.log((findings[1].volume_mm3 or 1) / (findings[0].volume_mm3 or 1))


def _resize_mask(study: Study, mask: LesionMask, factor: float) -> LesionMask:
    """Return the mask with `factor` times its voxels. Those nearest to it, and most like it, are added or kept."""
    crop = tuple(
        slice(max(side.start - RESIZE_MARGIN_VOXELS, 0), min(side.stop + RESIZE_MARGIN_VOXELS, size))
        for side, size in zip(mask.crop, (len(study), *study.size[::-1]), strict=True)
    )
    inside, values = mask.get_block(crop), read_intensities(study, *crop)
    if inside.all():
        return mask
    core, background = values[inside].mean(), values[~inside].mean()
    likeness = ((values - background) / (core - background or 1)).clip(0, 1.5)
    sigmas = (study.pixel_mm or 1) / np.array([study.slice_spacing_mm, *(study.spacing_mm or ())])
    scores = ndimage.gaussian_filter(inside.astype(float), 1.5 * sigmas, mode="constant") * (0.3 + likeness)
    ranks = np.argsort(-scores, axis=None, kind="stable").argsort().reshape(inside.shape)
    block = ranks < max(round(factor * inside.sum()), 1)
    return LesionMask.from_block(block, np.array([side.start for side in crop]), mask.plane_shape)
