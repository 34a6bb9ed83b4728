"""A lesion's long and short axes on one slice, as radiologists measure them."""

from typing import NamedTuple

import numpy as np

from easylens.imaging import Study
from easylens.results.lesion_mask import LesionMask

ANGLE_COUNT = 32

type PixelPoint = tuple[float, float]  # (x, y) in source pixels; (0, 0) is the top-left pixel's top-left corner


class SliceAxes(NamedTuple):
    """Lengths are in millimeters, or in pixels if the study has no spacing."""

    long_axis: float
    short_axis: float  # the longest chord perpendicular to the long axis
    end_points: tuple[PixelPoint, PixelPoint]  # of the long axis, `long_axis` apart


def compute_longest_diameter(pixel_indices: np.ndarray, study: Study) -> float:
    """Return the longest diameter of [n, 2] pixels of one slice: in millimeters, or in pixels without a spacing."""
    spacing = _get_spacing(study)
    return float(np.linalg.norm(np.subtract(*_find_farthest_pair(pixel_indices * spacing))) + spacing.mean() / 2)


def measure_axes(pixel_indices: np.ndarray, study: Study) -> SliceAxes:
    """Return the axes of [n, 2] pixels, as (row, column), of one slice.

    An axis joins two pixel centers and is extended by a quarter of a pixel at each end, which on average reaches the
    boundary of the digitized shape.
    """
    spacing = _get_spacing(study)
    points, extension = pixel_indices * spacing, spacing.mean() / 4
    start, end = _find_farthest_pair(points)
    distance = np.linalg.norm(end - start)
    direction = (end - start) / distance if distance else np.array([0.0, 1.0])

    # A chord is a band one pixel wide, perpendicular to the long axis.
    bands = np.rint((points - start) @ direction / spacing.max())
    offsets = points @ np.array([-direction[1], direction[0]])
    width = max(np.ptp(offsets[bands == band]) for band in np.unique(bands))

    (y0, x0), (y1, x1) = (
        np.array([start - extension * direction, end + extension * direction]) / spacing + 0.5
    ).tolist()
    return SliceAxes(float(distance + 2 * extension), float(min(width, distance) + 2 * extension), ((x0, y0), (x1, y1)))


def select_key_slice(mask: LesionMask, study: Study, preferred_slice: int | None = None) -> int:
    """Return the slice with the longest diameter.

    Ties go to the larger area, then to the slice nearest `preferred_slice`, which by default is the central one.
    """
    center = mask.origin[0] + (len(mask.voxels) - 1) / 2 if preferred_slice is None else preferred_slice

    def get_sort_key(slice_index: int) -> tuple[float, int, float]:
        pixel_indices = mask.get_pixel_indices(slice_index)
        return round(compute_longest_diameter(pixel_indices, study), 3), len(pixel_indices), -abs(slice_index - center)

    return max(mask, key=get_sort_key)


def _get_spacing(study: Study) -> np.ndarray:
    return np.array(study.spacing_mm or (1.0, 1.0))


def _find_farthest_pair(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the two of [n, 2] points that are farthest apart along any of `ANGLE_COUNT` directions."""
    angles = np.linspace(0, np.pi, ANGLE_COUNT, endpoint=False)
    projections = np.array([np.cos(angles), np.sin(angles)]).T @ points.T  # [angles, n]
    starts, ends = points[projections.argmin(axis=1)], points[projections.argmax(axis=1)]
    farthest = np.linalg.norm(ends - starts, axis=1).argmax()
    return starts[farthest], ends[farthest]
