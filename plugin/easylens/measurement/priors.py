"""A sphere or a rough region as a `LesionPrior`."""

import math

import numpy as np
from scipy import ndimage

from easylens.imaging import Study
from easylens.measurement.lesion_grid import LesionGrid, convert_to_coordinates, get_voxel_coordinates, has_depth
from easylens.measurement.mask_features import SEARCH_RADIUS, LesionPrior
from easylens.results.lesion_mask import LesionMask

MIN_RADIUS_PIXELS = 1.5
CONTEXT_MARGIN = 0.2  # radii of the grid beyond the searched voxels


def build_sphere_prior(study: Study, center_index: np.ndarray, diameter: float, *, is_planar: bool) -> LesionPrior:
    """Return the prior of a lesion at a fractional (slice, row, column). A planar one covers the nearest slice only."""
    radius = max(diameter / 2, MIN_RADIUS_PIXELS * (study.pixel_mm or 1))
    center = convert_to_coordinates(study, center_index)
    nearest_depth = convert_to_coordinates(study, np.rint(center_index))[0]
    half_widths = np.full(3, (SEARCH_RADIUS + CONTEXT_MARGIN) * radius)
    if is_planar:
        center[0], half_widths[0] = nearest_depth, 0
    else:  # a thick slice also images the tissue between slice centers
        center[0] = np.clip(center[0], nearest_depth - 0.4 * radius, nearest_depth + 0.4 * radius)
    grid = LesionGrid(study, center - half_widths, center + half_widths)
    offsets = np.ix_(
        *((axis - origin).astype(np.float32) for axis, origin in zip(grid.coordinates, center, strict=True))
    )
    distances = np.sqrt(np.asarray(sum(offset**2 for offset in offsets)))
    return LesionPrior(grid, center, radius, distances / np.float32(radius))


def build_region_prior(study: Study, region: LesionMask) -> LesionPrior:
    """Return the prior of a lesion that roughly fills the non-empty `region` of a volume."""
    radius = max(compute_equivalent_diameter(study, region) / 2, MIN_RADIUS_PIXELS * (study.pixel_mm or 1))
    axes = [axis[index_range] for axis, index_range in zip(get_voxel_coordinates(study), region.crop, strict=True)]
    margin = (SEARCH_RADIUS - 1 + CONTEXT_MARGIN) * radius
    grid = LesionGrid(
        study, np.array([axis[0] - margin for axis in axes]), np.array([axis[-1] + margin for axis in axes])
    )
    coverage = grid.downsample(region.get_block(grid.crop))
    is_inside = coverage >= coverage.max() / 2
    half_voxel = grid.spacing.min() / 2
    depths = ndimage.distance_transform_edt(np.pad(is_inside, 1), grid.spacing)[1:-1, 1:-1, 1:-1] - half_voxel
    distances = ndimage.distance_transform_edt(~is_inside, grid.spacing) - half_voxel
    extent = np.where(is_inside, 1 - depths / depths.max(), 1 + distances / radius).astype(np.float32)
    deepest = np.unravel_index(grid.blur(depths.astype(np.float32) * is_inside, 0.3 * radius).argmax(), extent.shape)
    center = np.array([axis[index] for axis, index in zip(grid.coordinates, deepest, strict=True)])
    return LesionPrior(grid, center, radius, extent)


def compute_equivalent_diameter(study: Study, mask: LesionMask, *, is_planar: bool = False) -> float:
    """Return the diameter of the sphere with the mask's volume, or of the disc with its area if it is planar."""
    area = int(mask.voxels.sum()) * math.prod(study.spacing_mm or (1.0, 1.0))
    if is_planar or not has_depth(study):
        return math.sqrt(4 * area / math.pi)
    return math.cbrt(6 * area * (study.slice_spacing_mm or 1) / math.pi)
