"""The features from which a segmenter decides whether a voxel belongs to the lesion at a prompt.

Intensities are relative to the lesion's core and background, and lengths to its radius, so the same features describe
bright and dark lesions of any size. Banks store these rows: a change to them needs a new array group.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

from easylens.measurement.lesion_grid import LesionGrid

SEARCH_RADIUS = 1.8  # in units of `LesionPrior.extent`
MIN_CONTRAST = 0.01  # of the window
INWARD_FRACTIONS = (0.25, 0.45, 0.62, 0.76, 0.88)  # of the way from the center to the voxel
OUTWARD_DISTANCES = (0.15, 0.3, 0.55, 0.9)  # beyond the voxel, in radii
SHELL_COUNT = 16


class LesionPrior(NamedTuple):
    """What a prompt says about a lesion. Lengths are in the units of the grid's coordinates."""

    grid: LesionGrid
    center: np.ndarray  # [3]
    radius: float
    extent: np.ndarray  # on the grid: 0 at the center, 1 on the prompt's surface, and 2 one radius outside it


class MaskFeatures(NamedTuple):
    is_searched: np.ndarray  # on the grid, of bool: the voxels that may belong to the lesion
    rows: np.ndarray  # [searched voxels, features]; the first column is `threshold_scores`

    @property
    def threshold_scores(self) -> np.ndarray:
        """[searched voxels] in [0, 1]: the segmentation at half the lesion's contrast, which needs no training."""
        return self.rows[:, 0]


def compute_mask_features(prior: LesionPrior) -> MaskFeatures:
    """Return the features of each voxel near the prompt."""
    grid, radius, pixel = prior.grid, prior.radius, float(prior.grid.spacing[1:].mean())
    is_searched = prior.extent <= max(SEARCH_RADIUS, prior.extent.min())
    core, background = _estimate_intensities(prior, is_searched)
    relative = np.clip((grid.values - background) / np.float32(core - background), -1, 2)
    smooth = grid.blur(relative, max(0.5 * pixel, 0.06 * radius))
    saturated = smooth.clip(0, 1)

    axis_offsets = [
        (axis - origin).astype(np.float32) for axis, origin in zip(grid.coordinates, prior.center, strict=True)
    ]
    offsets = np.stack([axis[index] for axis, index in zip(axis_offsets, np.nonzero(is_searched), strict=True)], 1)
    distances = np.linalg.norm(offsets, axis=1)
    directions = offsets / np.maximum(distances, 1e-3 * pixel)[:, None]
    extent = prior.extent[is_searched]

    # Rays from the center: a lesion's voxel is reached without crossing background, and has background beyond it.
    inward = _sample_offsets(prior, smooth, np.multiply.outer(np.float32(INWARD_FRACTIONS), offsets))
    outward = _sample_offsets(
        prior, smooth, offsets + np.multiply.outer(np.float32(OUTWARD_DISTANCES) * radius, directions)
    )
    ray_minimum = np.minimum(inward.min(axis=0), smooth[is_searched])

    def scatter(values: np.ndarray) -> np.ndarray:
        volume = np.zeros(is_searched.shape, np.float32)
        volume[is_searched] = values
        return volume

    # Attached vessels and walls are visible from the center too, but fill only a part of their shell.
    visibility = _apply_soft_threshold(ray_minimum, 0.45)
    occupancy = _compute_shell_means(visibility, extent)
    thick_parts = _open(grid, saturated, 0.3 * radius)
    compact = visibility * _apply_soft_threshold(thick_parts[is_searched], 0.3) * _apply_soft_threshold(occupancy, 0.25)
    compact_volume = scatter(compact)
    compact_blurs = [grid.blur(compact_volume, scale * radius)[is_searched] for scale in (0.15, 0.35)]
    centroid = (compact @ offsets) / (compact.sum() + 1e-3)
    centered_distances = np.linalg.norm(offsets - centroid, axis=1)
    spread = np.sqrt((compact @ centered_distances**2) / (compact.sum() + 1e-3)) + 0.5 * pixel
    (opposite,) = _sample_offsets(prior, grid.blur(scatter(visibility), 0.15 * radius), 2 * centroid - offsets[None])

    threshold_scores = _apply_soft_threshold(relative[is_searched], 0.5) * _apply_soft_threshold(compact_blurs[0], 0.25)
    threshold_scores *= _apply_soft_threshold(1.4 - extent, 0)

    wall = grid.blur(_apply_soft_threshold(grid.blur(saturated, 0.8 * radius), 0.6), 0.3 * radius)
    slice_step = max(round(0.25 * radius / grid.spacing[0]), 1)
    slice_indices = np.arange(len(smooth))
    below, above = (smooth[np.clip(slice_indices + step, 0, len(smooth) - 1)] for step in (-slice_step, slice_step))
    volumes = [
        relative,
        smooth,
        grid.values,
        grid.blur(relative, (0, pixel, pixel)),
        grid.blur(saturated, (0, 0.3 * radius, 0.3 * radius)),
        grid.blur(saturated, 0.2 * radius),
        grid.blur(saturated, 0.45 * radius),
        ndimage.maximum_filter(relative, (1, 3, 3)),
        ndimage.minimum_filter(relative, (1, 3, 3)),
        np.minimum(below, above),
        np.maximum(below, above),
        thick_parts,
        _open(grid, saturated, 0.6 * radius),
        _open(grid, saturated, 1.1 * radius),
        wall,
        grid.blur(compact_volume, (0, 0.4 * radius, 0.4 * radius)),
        grid.blur(scatter(_apply_soft_threshold(ray_minimum, 0.2)), 0.2 * radius),
        grid.blur(scatter(_apply_soft_threshold(ray_minimum, 0.75)), 0.2 * radius),
        grid.blur((prior.extent <= 1).astype(np.float32), max(0.15 * radius, 0.7 * pixel)),
    ]
    lesion_features = [
        np.log(radius),
        pixel / radius,
        min(grid.spacing[0] / radius, 2) if len(smooth) > 1 else 0,
        core,
        background,
        np.log(spread / radius),
        visibility[extent >= min(1.4, extent.max())].mean(),
        _apply_soft_threshold(saturated[is_searched][extent >= min(1.4, extent.max())], 0.5).mean(),
    ]
    columns = [
        threshold_scores,
        *(volume[is_searched] for volume in volumes),
        *inward[1:],
        *outward,
        ray_minimum,
        outward.min(axis=0),
        occupancy,
        _compute_shell_means(saturated[is_searched], extent),
        compact,
        *compact_blurs,
        opposite,
        extent,
        np.minimum(centered_distances / spread, 4),
        np.minimum(abs(offsets[:, 0] - centroid[0]) / spread, 4),
        *lesion_features,
    ]
    rows = np.empty((len(columns), len(extent)), np.float32)
    for index, column in enumerate(columns):
        rows[index] = column
    return MaskFeatures(is_searched, rows.T)


def _estimate_intensities(prior: LesionPrior, is_searched: np.ndarray) -> tuple[float, float]:
    """Return the values of the lesion's core and of its background, which differ by at least `MIN_CONTRAST`."""
    values, extent = prior.grid.values[is_searched], prior.extent[is_searched]
    inside, outside = values[extent <= max(0.55, extent.min())], values[extent >= min(1.2, extent.max())]
    is_bright = inside.mean() >= outside.mean()
    # Not medians: the prompt may include background, and the background a wall that resembles the lesion.
    core = float(np.quantile(inside, 0.75 if is_bright else 0.25))
    background = float(np.quantile(outside, 0.3 if is_bright else 0.7))
    return (max(core, background + MIN_CONTRAST) if is_bright else min(core, background - MIN_CONTRAST)), background


def _apply_soft_threshold(values: np.ndarray, threshold: float) -> np.ndarray:
    """Return a ramp from 0 to 1 that is 0.5 at `threshold`."""
    return np.clip(4 * (values - threshold) + 0.5, 0, 1)


def _open(grid: LesionGrid, values: np.ndarray, half_width: float) -> np.ndarray:
    """Return the grayscale opening by a box, which removes the bright structures that are narrower than the box."""
    size = np.maximum(np.rint(2 * half_width / grid.spacing).astype(int), 1)
    return np.asarray(ndimage.grey_opening(values, size=tuple(size), mode="nearest"))


def _compute_shell_means(values: np.ndarray, extent: np.ndarray) -> np.ndarray:
    """Return, for each of [n] voxels, the mean of `values` over the voxels that have about the same `extent`."""
    shells = np.rint(extent * (SHELL_COUNT / SEARCH_RADIUS)).astype(int)
    sums, counts = (np.convolve(np.bincount(shells, weights), (1, 2, 1))[1:-1] for weights in (values, None))
    return np.asarray((sums / np.maximum(counts, 1))[shells], np.float32)


def _sample_offsets(prior: LesionPrior, values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Interpolate an array on the grid at [samples, n, 3] offsets from the center, and return [samples, n]."""
    grid, shape = prior.grid, np.array(values.shape)
    center = [np.interp(x, axis, np.arange(len(axis))) for x, axis in zip(prior.center, grid.coordinates, strict=True)]
    # `grid_sample` takes (column, row, slice) in [-1, 1].
    transform = np.diag(2 / (grid.spacing * shape))[:, ::-1].astype(np.float32)
    points = offsets.astype(np.float32, copy=False) @ transform + ((2 * np.array(center) + 1) / shape - 1)[::-1].astype(
        np.float32
    )
    samples = functional.grid_sample(
        torch.from_numpy(values)[None, None],
        torch.from_numpy(points)[None, None],
        padding_mode="border",
        align_corners=False,
    )
    return samples[0, 0, 0].numpy()
