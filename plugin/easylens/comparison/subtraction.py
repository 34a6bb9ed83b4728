"""A lesion's change in volume, from the difference of two scans' intensities around it.

Counting a mask's voxels is imprecise where a lesion spans few slices. The sum of its intensities doesn't depend on
the slice thickness or the kernel, and attached vessels and walls cancel in the difference.
"""

import math
from itertools import product

import numpy as np
from scipy import ndimage

from easylens.comparison.local_matching import build_offsets
from easylens.comparison.scan_grid import THICKNESS_SIGMA
from easylens.detection.volume.volume import read_intensities
from easylens.imaging import Study
from easylens.results.lesion_mask import LesionMask

MAX_RADIUS_SAMPLES = 20
MARGIN_PIXELS, RING_PIXELS = 2, 6  # around the masks: what is summed, and then what aligns the scans
MIN_WEIGHT = 0.05  # of a blurred mask, within the sum
BACKGROUND_QUANTILE = 0.3  # not the median, since the ring may include a wall that resembles the lesion
SHIFT_PENALTY = 30  # times the variance of the differences, for a ring with no structure to align
MIN_RATIO = 0.05
UNIT_CORNERS = np.array(list(product((0, 1), repeat=3)))


def estimate_log_ratio(
    studies: tuple[Study, Study],
    masks: tuple[LesionMask, LesionMask],
    centers_mm: tuple[np.ndarray, np.ndarray],
    rotation: np.ndarray,
) -> float:
    """Return the log of a lesion's volume in the second study over that in the first, whose slices aren't thicker.

    Args:
        studies: Two volumes with one window.
        masks: The lesion in each.
        centers_mm: A pair of matching LPS positions, at the lesion.
        rotation: [3, 3]: an offset in the first study, times this, is the offset in the second.
    """
    thin_mm, thick_mm = (study.slice_spacing_mm or 0 for study in studies)
    pixel_mm = max(study.pixel_mm or 1 for study in studies)
    extent_mm = max(
        abs(list_corners(study, mask) - center).max()
        for study, mask, center in zip(studies, masks, centers_mm, strict=True)
    )
    step_mm = max(pixel_mm, extent_mm / MAX_RADIUS_SAMPLES)
    offsets = build_offsets(math.ceil((extent_mm + thick_mm) / step_mm) + MARGIN_PIXELS + RING_PIXELS) * step_mm
    positions = centers_mm[0] + offsets, centers_mm[1] + offsets @ rotation
    assert studies[1].geometry
    thickness_sigma = THICKNESS_SIGMA * math.sqrt(max(thick_mm**2 - thin_mm**2, 0)) / step_mm
    sigmas = np.hypot(0.7, thickness_sigma * abs(rotation @ studies[1].geometry.normal)), 0.7
    first, second = (
        ndimage.gaussian_filter(_sample_values(study, points), sigma)
        for study, points, sigma in zip(studies, positions, sigmas, strict=True)
    )
    weights, other_weights = (
        ndimage.gaussian_filter(sample_mask(study, mask, points, order=1), sigma)
        for study, mask, points, sigma in zip(studies, masks, positions, sigmas, strict=True)
    )
    is_lesion = np.maximum(weights / weights.max(), other_weights / other_weights.max()) > MIN_WEIGHT
    distances = ndimage.distance_transform_edt(~is_lesion)
    is_summed, is_ring = distances <= MARGIN_PIXELS, (distances > MARGIN_PIXELS) & (distances <= RING_PIXELS)
    if np.average(first, weights=weights) < first[is_ring].mean():
        first, second = -first, -second  # a dark lesion
    background = np.quantile(first[is_ring], BACKGROUND_QUANTILE)
    contrast = max((weights * (first - background)).sum() / (weights**2).sum(), 1e-3)

    # What the ring's difference owes to a small shift, and to another background level, as after a deeper breath.
    background_fraction = (1 - (first - background) / contrast).clip(0, 1)
    terms = np.stack([*np.gradient((first + second) / 2), background_fraction], -1)
    differences, ring_terms = second - first, terms[is_ring]
    penalty = np.diag([*[differences[is_ring].var() * SHIFT_PENALTY] * 3, 0]) + 1e-9 * np.eye(4)
    coefficients = np.linalg.solve(ring_terms.T @ ring_terms + penalty, ring_terms.T @ differences[is_ring])
    added = (differences - terms @ coefficients)[is_summed].sum()
    return math.log(max(1 + added / (contrast * weights.sum()), MIN_RATIO))


def list_corners(study: Study, mask: LesionMask) -> np.ndarray:
    """Return the [8, 3] LPS corners of the mask's bounding box."""
    assert study.geometry
    indices = np.array(mask.origin) - 0.5 + UNIT_CORNERS * mask.voxels.shape
    return np.array([study.geometry.voxel_to_position(*index) for index in indices])


def sample_mask(study: Study, mask: LesionMask, positions_mm: np.ndarray, order: int = 0) -> np.ndarray:
    """Interpolate `mask` at [..., 3] LPS positions, with a spline of `order`."""
    assert study.geometry
    indices = np.moveaxis(study.geometry.positions_to_voxels(positions_mm) - mask.origin, -1, 0)
    return ndimage.map_coordinates(mask.voxels.astype(float), indices, order=order, mode="grid-constant")


def _sample_values(study: Study, positions_mm: np.ndarray) -> np.ndarray:
    """Interpolate the windowed scan at [side, side, side, 3] LPS positions. Its edge voxels repeat beyond it."""
    assert study.geometry
    indices = study.geometry.positions_to_voxels(positions_mm).clip(0, np.array(study.geometry.shape) - 1)
    first, last = indices.min((0, 1, 2)).astype(int), indices.max((0, 1, 2)).astype(int)
    block = read_intensities(study, *map(slice, first, last + 2, strict=True))
    return ndimage.map_coordinates(block, np.moveaxis(indices - first, -1, 0), float, order=1, mode="nearest")
