"""Telling an outlined lesion from a drawn sphere, ellipsoid or box, which gives a position and a size but no shape."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from scipy.optimize import linprog

from easylens.imaging import Study
from easylens.measurement.lesion_grid import get_voxel_coordinates
from easylens.results.lesion_mask import LesionMask

MIN_DECIDABLE_VOXEL_COUNT = 50  # below this, an outline is often an exact ellipsoid too
MAX_CONSTRAINT_COUNT = 600


def find_outlined_lesions(lesions: Sequence[LesionMask], study: Study) -> list[bool]:
    """Return whether each of one annotation's connected components was outlined, and not drawn as a shape.

    A component too small to tell follows the majority of the others. So do drawn shapes that touch each other.
    """
    is_shape = np.array([_is_box_or_quadric(lesion, study) for lesion in lesions], bool)
    is_drawn = is_shape & np.array([lesion.voxels.sum() >= MIN_DECIDABLE_VOXEL_COUNT for lesion in lesions], bool)
    has_outlines = int(np.count_nonzero(~is_shape)) >= max(int(np.count_nonzero(is_drawn)), 1)
    return [has_outlines and not value for value in is_drawn.tolist()]


def _is_box_or_quadric(lesion: LesionMask, study: Study) -> bool:
    """Return whether the lesion fills its bounding box, or a quadric surface separates it from its surroundings."""
    if lesion.voxels.all():
        return True
    axes = get_voxel_coordinates(study)
    crop = tuple(
        slice(max(side.start - 1, 0), min(side.stop + 1, len(axis)))
        for side, axis in zip(lesion.crop, axes, strict=True)
    )
    block = lesion.get_block(crop)
    is_boundary = ndimage.binary_dilation(block) & ~ndimage.binary_erosion(block, border_value=1)
    indices = np.argwhere(is_boundary)
    indices = indices[np.random.default_rng(0).permutation(len(indices))[:MAX_CONSTRAINT_COUNT]]
    points = np.stack([axis[side][index] for axis, side, index in zip(axes, crop, indices.T, strict=True)], axis=1)
    homogeneous = np.insert((points - points.mean(axis=0)) / np.ptp(points, axis=0).clip(min=1e-6), 3, 1, axis=1)
    left, right = np.triu_indices(4)
    constraints = homogeneous[:, left] * homogeneous[:, right] * np.where(block[*indices.T], 1, -1)[:, None]
    solution = linprog(np.zeros(len(left)), A_ub=constraints, b_ub=-np.ones(len(points)), bounds=(None, None))
    return bool(solution.success)
