"""A scan's values around one lesion, on a grid whose voxel count doesn't depend on the lesion's size."""

import math
from collections.abc import Sequence

import numpy as np

from easylens.imaging import Study
from easylens.imaging.windows import AUTO_WINDOW, get_window_ranges

MAX_SIDE_COUNT = 36  # the side of a cubic grid; a grid of another shape has as many voxels
MAX_PLANAR_SIDE_COUNT = 128


def get_voxel_coordinates(study: Study) -> list[np.ndarray]:
    """Return the position of each slice, row and column along its axis: in millimeters, or pixels without a spacing."""
    (width, height), (row_spacing, column_spacing) = study.size, study.spacing_mm or (1.0, 1.0)
    depths = study.geometry.depths if study.geometry else np.arange(len(study), dtype=float)
    return [depths - depths[0], np.arange(height) * row_spacing, np.arange(width) * column_spacing]


def convert_to_coordinates(study: Study, index: np.ndarray) -> np.ndarray:
    """Return the [3] coordinates of a fractional (slice, row, column), clipped to the scan."""
    axes = get_voxel_coordinates(study)
    return np.array([np.interp(value, np.arange(len(axis)), axis) for value, axis in zip(index, axes, strict=True)])


def has_depth(study: Study) -> bool:
    """Return whether `study` has several slices at known distances, so that a lesion can be segmented in 3-D."""
    return study.is_volume and study.geometry is not None


class LesionGrid:
    """A crop of a study. It keeps the scan's own voxels, except along an axis on which it would have too many.

    Attributes:
        crop: The index into the study's [slices, rows, columns].
        coordinates: For each axis, the position of each grid voxel, as in `get_voxel_coordinates`.
        spacing: [3], the typical distance between grid voxels.
        values: [slices, rows, columns] in [0, 1], over the study's window but not quantized.
    """

    def __init__(self, study: Study, low: np.ndarray, high: np.ndarray) -> None:
        """Crop `study` to the box between the [3] coordinates `low` and `high`, which contains a voxel."""
        axes = get_voxel_coordinates(study)
        self.crop = tuple(map(_find_index_range, axes, low, high, strict=True))
        source_axes = [axis[index_range] for axis, index_range in zip(axes, self.crop, strict=True)]
        source_spacing = np.array([study.slice_spacing_mm or 1.0, *(study.spacing_mm or (1.0, 1.0))])
        is_planar = len(source_axes[0]) == 1
        max_voxel_count = MAX_PLANAR_SIDE_COUNT**2 if is_planar else MAX_SIDE_COUNT**3
        counts = _limit_voxel_counts(np.array([len(axis) for axis in source_axes]), source_spacing, max_voxel_count)

        self.coordinates = [
            axis if count == len(axis) else np.linspace(axis[0], axis[-1], count)
            for axis, count in zip(source_axes, counts, strict=True)
        ]
        self.spacing = np.array(
            [
                np.ptp(axis) / (len(axis) - 1) if len(axis) > 1 else spacing
                for axis, spacing in zip(self.coordinates, source_spacing, strict=True)
            ]
        )
        self.plane_shape = study.size[1], study.size[0]
        self.origin = np.array([index_range.start for index_range in self.crop])
        self._source_axes = source_axes
        self.values = self.downsample(_read_normalized_values(study, self.crop))

    def downsample(self, block: np.ndarray) -> np.ndarray:
        """Average an array of the study's voxels in `crop` onto the grid."""
        return self._interpolate(block, self._source_axes, self.coordinates)

    def upsample(self, values: np.ndarray) -> np.ndarray:
        """Interpolate an array on the grid onto the study's voxels in `crop`."""
        return self._interpolate(values, self.coordinates, self._source_axes)

    def blur(self, values: np.ndarray, sigma: float | Sequence[float]) -> np.ndarray:
        """Return the Gaussian blur of an array on the grid. `sigma` is a length, or one per axis."""
        weights = [
            np.exp(-0.5 * np.minimum(((axis[:, None] - axis) / axis_sigma) ** 2, 60)) if axis_sigma else None
            for axis, axis_sigma in zip(self.coordinates, np.broadcast_to(sigma, 3), strict=True)
        ]
        return _apply_separable_weights(values, weights)

    def _interpolate(self, values: np.ndarray, sources: list[np.ndarray], targets: list[np.ndarray]) -> np.ndarray:
        weights = [
            None if source is target else np.maximum(1 - abs(target[:, None] - source) / spacing, 1e-9)
            for source, target, spacing in zip(sources, targets, self.spacing, strict=True)
        ]
        return _apply_separable_weights(values.astype(np.float32, copy=False), weights)


def _find_index_range(coordinates: np.ndarray, low: float, high: float) -> slice:
    """Return the indices from the last of the ascending `coordinates` at or below `low` to the first at `high`."""
    start = max(int(np.searchsorted(coordinates, low, side="right")) - 1, 0)
    return slice(start, min(int(np.searchsorted(coordinates, high)) + 1, len(coordinates)))


def _limit_voxel_counts(counts: np.ndarray, spacing: np.ndarray, max_voxel_count: int) -> np.ndarray:
    """Return [3] counts whose product is at most `max_voxel_count`, reducing the finest axes first."""
    limited_counts, min_spacing = counts, spacing.min()
    while math.prod(limited_counts.tolist()) > max_voxel_count:
        min_spacing *= 1.05
        limited_counts = np.minimum(counts, np.ceil(counts * spacing / min_spacing).clip(min=2).astype(int))
    return limited_counts


def _read_normalized_values(study: Study, crop: tuple[slice, ...]) -> np.ndarray:
    values = study.get_values(*crop)
    window = None if study.window == AUTO_WINDOW else study.window
    limits = np.array(get_window_ranges(window) if window else study.display_range)
    low, high = float(limits.min()), float(limits.max())
    return np.clip(((values.mean(axis=3) if values.ndim == 4 else values) - low) / (high - low), 0, 1)


def _apply_separable_weights(values: np.ndarray, weights: Sequence[np.ndarray | None]) -> np.ndarray:
    """Take weighted means along each axis, with its [outputs, inputs] weights. None leaves an axis unchanged."""
    slice_weights, row_weights, column_weights = (
        None if matrix is None else (matrix / matrix.sum(axis=1, keepdims=True)).astype(np.float32)
        for matrix in weights
    )
    if column_weights is not None:
        values = (values.reshape(-1, values.shape[2]) @ column_weights.T).reshape(*values.shape[:2], -1)
    if row_weights is not None:
        values = row_weights @ values
    if slice_weights is not None:
        values = (slice_weights @ values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])
    return values
