"""Looking for a detected lesion in the other scan, where it may not have been detected."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from easylens.comparison.local_matching import LocalMatch, build_offsets, match_position
from easylens.comparison.scan_grid import ScanGrid
from easylens.comparison.subtraction import BACKGROUND_QUANTILE, UNIT_CORNERS, list_corners, sample_mask
from easylens.detection.volume.model import VolumeModel
from easylens.detection.volume.volume import Volume
from easylens.imaging import Study
from easylens.results.lesion_mask import LesionMask
from easylens.results.study_findings import StudyFinding

MAX_RADIUS_SAMPLES = 8
SURROUND_SAMPLES = 4  # the width of the shell that gives the background
MIN_CONTRAST = 0.01  # of the window
BLOCK_HALF_WIDTH_VOXELS = 24  # of the detector's voxels, around the position
MIN_BLOB_SCORE = 0.35
MIN_COVERED_FRACTION = 0.98  # of a lesion's surface and what lies just outside it


class Sphere(NamedTuple):
    center_mm: np.ndarray  # LPS
    diameter_mm: float  # the long axis

    @classmethod
    def from_finding(cls, finding: StudyFinding) -> Sphere:
        return cls(np.array(finding.position_mm), finding.diameter_mm or 0)


class Counterpart(NamedTuple):
    """What the other scan shows at a lesion's position."""

    match: LocalMatch
    is_covered: bool  # both scans contain the whole lesion
    fill: float  # the other scan's contrast within the lesion's mask, over the lesion's own
    background_change: float  # the difference between the scans' backgrounds, over the lesion's contrast


@dataclass(frozen=True)
class Direction:
    """The registration from one scan to the other."""

    source: ScanGrid
    target: ScanGrid
    map_position: Callable[[np.ndarray], np.ndarray]
    rotation: np.ndarray  # [3, 3], of row vectors

    def inspect_finding(self, finding: StudyFinding) -> Counterpart:
        """Return what the target scan shows at a finding of the source scan."""
        center, diameter_mm = Sphere.from_finding(finding)
        match = match_position(self.source, self.target, self.map_position, center, diameter_mm / 2)
        mask = LesionMask.from_planes(finding.region)
        radius_mm = float(np.linalg.norm(list_corners(self.source.study, mask) - center, axis=1).max())
        step_mm = max(self.source.voxel_mm / 2, radius_mm / MAX_RADIUS_SAMPLES)
        offsets = build_offsets(int(radius_mm / step_mm) + SURROUND_SAMPLES) * step_mm
        positions, target_positions = center + offsets, match.position_mm + offsets @ self.rotation
        inside = sample_mask(self.source.study, mask, positions) > 0
        inside[(len(inside) // 2,) * 3] |= not inside.any()
        near = ndimage.binary_dilation(inside)
        surround = ndimage.binary_dilation(near, iterations=SURROUND_SAMPLES) & ~near
        is_covered = self.source.covers_positions(positions[near]) & self.target.covers_positions(
            target_positions[near]
        )

        own, other = self.source.sample_intensities(positions), self.target.sample_intensities(target_positions)
        sign = 1 if own[inside].mean() >= own[surround].mean() else -1
        own_level, other_level = (np.quantile(sign * values[surround], BACKGROUND_QUANTILE) for values in (own, other))
        contrast = max(sign * own[inside].mean() - own_level, MIN_CONTRAST)
        return Counterpart(
            match,
            is_covered=bool(is_covered.mean() >= MIN_COVERED_FRACTION),
            fill=float((sign * other[inside].mean() - other_level) / contrast),
            background_change=float(abs(other_level - own_level) / contrast),
        )


def find_blob(model: VolumeModel, study: Study, sphere: Sphere) -> Sphere | None:
    """Return the most lesion-like blob centered within `sphere`, however far below the threshold it would score."""
    assert study.geometry
    half_width_mm = BLOCK_HALF_WIDTH_VOXELS * model.spec.voxel_mm
    corners = study.geometry.positions_to_voxels(sphere.center_mm + half_width_mm * (2 * UNIT_CORNERS - 1))
    bounds = zip(corners.min(0).clip(min=0).astype(int), np.ceil(corners.max(0)).astype(int) + 1, strict=True)
    block = study.extract_block(*(slice(start, stop) for start, stop in bounds))
    if not model.supports_study(block):
        return None
    volume = Volume(block, model.spec)
    assert block.geometry
    (center,) = volume.convert_to_positions(block.geometry.positions_to_voxels(sphere.center_mm[None]))
    blobs, scores = model.proposer.score_nearby_blobs(volume, center, max(sphere.diameter_mm / 2, 2 * volume.voxel_mm))
    if not blobs.row_count or scores.max() < MIN_BLOB_SCORE:
        return None
    (index,) = volume.convert_to_indices(blobs.centers[scores.argmax()].numpy()[None])
    return Sphere(block.geometry.voxel_to_position(*index), float(blobs.diameters[scores.argmax()]))
