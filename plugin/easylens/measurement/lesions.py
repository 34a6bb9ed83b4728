"""A lesion's mask as a finding: its position, size, intensity, side and outline."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from contourpy import contour_generator

from easylens.imaging import Study
from easylens.measurement.diameter import measure_axes, select_key_slice
from easylens.measurement.laterality import classify_side
from easylens.results.boxes import PixelBox, compute_bounding_box
from easylens.results.lesion_mask import LesionMask, Planes
from easylens.results.study_findings import StudyFinding, round_position

MAX_OVERLAP_FRACTION = 0.5  # of a finding's voxels, with a finding of the same name that ranks higher
INTENSITY_DIGIT_COUNT = 4  # significant digits, since the unit depends on the modality


class DetectionPeak(NamedTuple):
    """The highest-scoring patch of a 2-D detection."""

    slice: int
    box: PixelBox


def measure_lesion(
    study: Study,
    region: Planes,
    midline_mm: float | None,
    *,
    name: str,
    score: float,
    peak: DetectionPeak | None = None,
) -> StudyFinding:
    """Return the finding for a mask. Every measurement is read from the mask and the scan's values.

    Args:
        study: The scan.
        region: The lesion's mask, which is not empty.
        midline_mm: From `estimate_midline`.
        name: The finding's name.
        score: The detection's score.
        peak: A 2-D detection's peak. Without one, the finding's `peak` is its box.
    """
    mask = LesionMask.from_planes(region)
    key_slice = select_key_slice(mask, study, peak.slice if peak else None)
    axes = measure_axes(mask.get_pixel_indices(key_slice), study)
    key_plane = mask[key_slice]
    box = compute_bounding_box(key_plane)
    center_slice, row, column = mask.centroid
    center_mm = study.position_mm(center_slice, column + 0.5, row + 0.5)
    volume_mm3 = compute_volume(mask, study)
    mean_intensity = study.get_values(*mask.crop)[mask.voxels].mean(dtype=float)
    return StudyFinding(
        name=name,
        score=score,
        chance=None,
        slice=key_slice,
        slices=mask.slice_indices,
        box=box,
        peak=peak.box if peak else box,
        position_mm=round_position(center_mm),
        cue=None,
        diameter_mm=round(axes.long_axis, 1) if study.spacing_mm else None,
        short_axis_mm=round(axes.short_axis, 1) if study.spacing_mm else None,
        volume_mm3=volume_mm3 and round(volume_mm3, 1),
        mean_intensity=float(f"{mean_intensity:.{INTENSITY_DIGIT_COUNT}g}"),
        long_axis=tuple((round(x, 2), round(y, 2)) for x, y in axes.end_points),
        side=classify_side(center_mm, midline_mm),
        instance=study.instances[key_slice].number if study.instances else None,
        outline=_trace_outline(key_plane, box),
        id=_compute_finding_id(study, name, key_slice, box),
        region=mask,
    )


def drop_duplicate_findings(findings: Sequence[StudyFinding]) -> list[StudyFinding]:
    """Return the ranked `findings` without those that were segmented as the same lesion as an earlier one."""
    kept: list[tuple[StudyFinding, LesionMask]] = []
    for finding in findings:
        mask = LesionMask.from_planes(finding.region)
        max_overlap = MAX_OVERLAP_FRACTION * mask.voxels.sum()
        neighbors = (
            other for earlier, other in kept if earlier.name == finding.name and not other.keys().isdisjoint(mask)
        )
        if all(mask.count_overlap(other) <= max_overlap for other in neighbors):
            kept.append((finding, mask))
    return [finding for finding, _ in kept]


def compute_volume(mask: LesionMask, study: Study) -> float | None:
    """Return the volume in cubic millimeters, or None unless `study` is a volume with patient coordinates.

    Each slice extends halfway to its neighbors, so uneven spacing and overlapping slices are accounted for.
    """
    if study.geometry is None or not study.is_volume:
        return None
    pixel_area_mm2 = np.linalg.norm(np.cross(*study.geometry.steps[1:]))
    slice_depths_mm = np.gradient(study.geometry.depths)[mask.crop[0]]
    return float(mask.voxels.sum(axis=(1, 2)) @ slice_depths_mm * pixel_area_mm2)


def _compute_finding_id(study: Study, name: str, key_slice: int, box: PixelBox) -> str:
    """Return 16 hexadecimal digits that depend only on the key slice's pixels, and on the finding's name and box."""
    digest = hashlib.sha256(study.get_grayscale(key_slice).tobytes())
    digest.update(repr((name, key_slice, *map(int, box))).encode())
    return digest.hexdigest()[:16]


def _trace_outline(plane: np.ndarray, box: PixelBox) -> tuple[tuple[float, float], ...]:
    """Return the longest contour of a [rows, columns] mask, as a closed polygon of (x, y) in source pixels."""
    x0, y0, x1, y1 = box
    padded = np.pad(plane[y0:y1, x0:x1], 1).astype(float)
    contours = map(np.asarray, contour_generator(z=padded, line_type="Separate").lines(0.5))
    longest = max(contours, key=lambda contour: contour.shape[0])
    return tuple((x, y) for x, y in (longest + np.array([x0, y0]) - 0.5).tolist())
