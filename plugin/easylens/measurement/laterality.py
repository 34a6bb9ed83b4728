"""The side of the patient that a position lies on. The midline is the body's plane of mirror symmetry."""

import numpy as np
from scipy import ndimage

from easylens.imaging import Study
from easylens.imaging.study import Point
from easylens.imaging.windows import is_ct_window
from easylens.results.study_findings import Side

MIDLINE_MM = 8.0  # a position this near the midline has no side
MIN_BODY_WIDTH_MM = 130.0  # anything narrower, such as a limb, has a midline that isn't the patient's
MIN_HEAD_WIDTH_MM = 110.0  # of a body that is elongated like a brain
MIN_HEAD_ELONGATION = 1.1  # its longest extent over its width
MIN_MIRRORED_WIDTH_MM = 180.0  # of the part of a truncated body whose mirror image is in the field of view
MIN_MIRRORED_FRACTION = 0.55  # of the body, for a plane to be a candidate
MAX_ASYMMETRY = 0.35
MIN_ASYMMETRY_RATIO = 1.25  # of every plane that is at least RIVAL_DISTANCE_MM away, to the best plane
RIVAL_DISTANCE_MM = 20.0
MAX_OUTLINE_OFFSET_MM = 12.0  # from the center of the body's outline, for it to settle a tie between planes
SAMPLED_SLICE_COUNT = 9
MAX_SAMPLES_PER_AXIS = 160
MIN_TISSUE_HU, MIN_BONE_HU = -500, 200
BONE_WEIGHT = 3.0  # a lung's outline is symmetric about its own center too, but the skeleton isn't


def estimate_midline(study: Study) -> float | None:
    """Return the LPS x of the body's midline, which needn't be the scanner's, or None if it is in doubt.

    Symmetry is measured only where the field of view shows both sides, so an arm or a truncation doesn't shift it.
    """
    geometry = study.geometry
    if geometry is None or not study.has_orientation or _is_paired_body_part(study):
        return None
    voxel_mm = np.linalg.norm(geometry.steps, axis=1)
    lateral_axis = int(abs(geometry.steps[:, 0] / voxel_mm).argmax())
    indices = _select_samples(study, lateral_axis)
    steps_mm = voxel_mm * [np.ptp(axis) / max(len(axis) - 1, 1) for axis in indices]
    tissue, bone = _segment_tissue_and_bone(study, indices)
    if not tissue.any():
        return None
    silhouette = _compute_silhouette(tissue, lateral_axis)
    voxels = np.argwhere(silhouette)
    bounds = np.quantile(voxels, [0.002, 0.998], axis=0)

    weighted_masks = [(tissue, 1.0), (silhouette, 1.0), (bone, BONE_WEIGHT)]
    asymmetry, mirrored_fraction = _compute_asymmetry(weighted_masks, _compute_field_of_view(tissue), lateral_axis)
    is_candidate = mirrored_fraction >= MIN_MIRRORED_FRACTION
    plane = _select_plane(asymmetry, is_candidate, bounds[:, lateral_axis].mean(), steps_mm[lateral_axis])
    if plane is None or not _spans_both_sides(bounds, steps_mm, lateral_axis, plane, tissue.shape[lateral_axis]):
        return None
    center = voxels.mean(0)
    center[lateral_axis] = plane
    center_index = [np.interp(value, np.arange(len(axis)), axis) for value, axis in zip(center, indices, strict=True)]
    return float(geometry.voxel_to_position(*center_index)[0])


def classify_side(position_mm: Point | None, midline_mm: float | None) -> Side | None:
    """Return the patient's side at an LPS position, or None if either is unknown or it is near the midline."""
    if position_mm is None or midline_mm is None or abs(position_mm[0] - midline_mm) <= MIDLINE_MM:
        return None
    return "left" if position_mm[0] > midline_mm else "right"


def _is_paired_body_part(study: Study) -> bool:
    """Return whether the DICOM header says that the scan shows one of a pair, such as a knee."""
    return study.header is not None and study.header.get("Laterality") in ("L", "R")


def _select_samples(study: Study, lateral_axis: int) -> list[np.ndarray]:
    """Return the slice, row and column indices to sample. Sagittal slices are sampled as densely as pixels."""
    width, height = study.size
    stride = 1 + (max(width, height) - 1) // MAX_SAMPLES_PER_AXIS
    slice_indices = np.unique(np.linspace(0, len(study) - 1, SAMPLED_SLICE_COUNT).round().astype(int))
    if lateral_axis == 0:
        slice_indices = np.arange(0, len(study), 1 + len(study) // MAX_SAMPLES_PER_AXIS)
    return [slice_indices, np.arange(0, height, stride), np.arange(0, width, stride)]


def _segment_tissue_and_bone(study: Study, indices: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks of the samples. Tissue omits small objects such as the table. Only CT has bone."""
    is_ct = study.window is not None and is_ct_window(study.window)
    read_slice = study.get_values if is_ct else study.get_grayscale
    values = np.stack([read_slice(index)[np.ix_(*indices[1:])] for index in indices[0].tolist()])
    tissue = values > (MIN_TISSUE_HU if is_ct else 0.5 * values.mean())
    for plane in tissue:
        labels, _ = ndimage.label(ndimage.binary_opening(plane))
        sizes = np.bincount(labels.ravel())
        plane[:] = (labels > 0) & (sizes[labels] >= 0.2 * sizes[1:].max(initial=0))
    bone = ndimage.maximum_filter((values > MIN_BONE_HU) & is_ct, (1, 3, 3))
    return tissue, bone & tissue


def _compute_silhouette(tissue: np.ndarray, lateral_axis: int) -> np.ndarray:
    """Fill `tissue` between its first and last voxel along an in-plane axis, which closes even a truncated lung."""
    axis = 2 if lateral_axis == 1 else 1
    after_first = np.logical_or.accumulate(tissue, axis)
    return np.asarray(after_first & np.flip(np.logical_or.accumulate(np.flip(tissue, axis), axis), axis))


def _compute_field_of_view(tissue: np.ndarray) -> np.ndarray:
    """Return the reconstruction circle if it contains all the tissue, and otherwise the whole array."""
    _, row_count, column_count = tissue.shape
    radii = np.hypot(np.linspace(-1, 1, row_count)[:, None], np.linspace(-1, 1, column_count))
    is_circular = row_count == column_count and not tissue[:, radii > 1.03].any()
    return np.broadcast_to(radii < (0.97 if is_circular else np.inf), tissue.shape)


def _compute_asymmetry(
    weighted_masks: list[tuple[np.ndarray, float]], is_visible: np.ndarray, lateral_axis: int
) -> tuple[np.ndarray, np.ndarray]:
    """Compare the masks with their mirror images, for a mirror plane at every half index along `lateral_axis`.

    Returns:
        For each plane, 1 - Dice of the voxels whose mirror image is visible, and their fraction of all voxels.
    """

    def to_lines(mask: np.ndarray) -> np.ndarray:
        lines = np.moveaxis(mask & is_visible, lateral_axis, -1)
        return lines.reshape(-1, lines.shape[-1]).astype(np.float32)

    def count_mirrored_pairs(lines: np.ndarray, other_lines: np.ndarray) -> np.ndarray:
        pair_counts = lines.T @ other_lines  # [i, j], whose mirror plane lies at (i + j) / 2
        return np.bincount(np.indices(pair_counts.shape).sum(0).ravel(), pair_counts.ravel())

    lines = np.concatenate([to_lines(mask) for mask, _ in weighted_masks])
    visible_lines = np.concatenate([to_lines(is_visible)] * len(weighted_masks))
    weights = np.repeat([weight for _, weight in weighted_masks], len(lines) // len(weighted_masks))
    weighted_lines = lines * weights[:, None].astype(np.float32)
    mirrored_counts = count_mirrored_pairs(weighted_lines, visible_lines)
    dice = count_mirrored_pairs(weighted_lines, lines) / np.maximum(mirrored_counts, 1)
    return 1 - dice, mirrored_counts / max(weighted_lines.sum(), 1)


def _select_plane(
    asymmetry: np.ndarray, is_candidate: np.ndarray, outline_center: float, step_mm: float
) -> float | None:
    """Return the fractional index of the midline among the candidate planes, or None if it is ambiguous.

    The least asymmetric plane must clearly win. Otherwise, a nearly as good one must agree with `outline_center`.
    """
    planes = np.arange(len(asymmetry)) / 2
    is_central = is_candidate & (abs(planes - outline_center) * step_mm <= MAX_OUTLINE_OFFSET_MM)
    if not is_candidate.any():
        return None
    best = np.flatnonzero(is_candidate)[asymmetry[is_candidate].argmin()]
    max_asymmetry = MIN_ASYMMETRY_RATIO * asymmetry[best]
    distances_mm = abs(planes - planes[best]) * step_mm
    is_rival = (distances_mm >= RIVAL_DISTANCE_MM) & (is_candidate | (distances_mm < 1.5 * RIVAL_DISTANCE_MM))
    if (asymmetry[is_rival] <= max_asymmetry).any():
        if not is_central.any():
            return None
        best = np.flatnonzero(is_central)[asymmetry[is_central].argmin()]
        neighbors = asymmetry[abs(planes - planes[best]) * step_mm <= MIDLINE_MM]
        if not neighbors.min() == asymmetry[best] < neighbors.max():  # a local minimum
            return None
    return float(planes[best]) if asymmetry[best] <= min(max_asymmetry, MAX_ASYMMETRY) else None


def _spans_both_sides(
    bounds: np.ndarray, steps_mm: np.ndarray, lateral_axis: int, plane: float, column_count: int
) -> bool:
    """Return whether a body with the index `bounds` [2, 3] is too wide about `plane` for a limb or a one-sided crop."""
    first, last = bounds
    sizes_mm = (last - first + 1) * steps_mm
    width_mm, step_mm = sizes_mm[lateral_axis], steps_mm[lateral_axis]
    if first[lateral_axis] < 1 or last[lateral_axis] > column_count - 2:  # the field of view truncates it
        mirrored_width_mm = 2 * step_mm * min(plane - first[lateral_axis], last[lateral_axis] - plane)
        return bool(mirrored_width_mm >= MIN_MIRRORED_WIDTH_MM)
    is_head = width_mm >= MIN_HEAD_WIDTH_MM and sizes_mm[1:].max() >= MIN_HEAD_ELONGATION * width_mm
    return bool(is_head or width_mm >= MIN_BODY_WIDTH_MM)
