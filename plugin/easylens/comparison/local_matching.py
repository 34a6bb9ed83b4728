"""The position in one scan that corresponds to a lesion of the other, refined by matching the tissue around it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import signal

from easylens.comparison.scan_grid import ScanGrid

CONTEXT_VOXELS = 7  # of tissue on each side of a lesion
SEARCH_VOXELS = 3
MAX_RADIUS_VOXELS = 6  # a larger lesion is sampled more coarsely
EXCLUDED_RADII = 1.2  # of the lesion, which may have changed
MIN_SAMPLE_COUNT = 200


class LocalMatch(NamedTuple):
    position_mm: np.ndarray  # in the other scan
    jacobian: np.ndarray  # [3, 3]: an offset from the lesion, times this, is the offset in the other scan
    correlation: float  # of the surrounding tissue in the two scans


def match_position(
    source: ScanGrid,
    target: ScanGrid,
    map_position: Callable[[np.ndarray], np.ndarray],
    position_mm: np.ndarray,
    radius_mm: float = 0,
) -> LocalMatch:
    """Return the match in `target` of a position in `source`.

    Args:
        source: The scan that `position_mm` is in.
        target: The other scan.
        map_position: The registration from `source` to `target`, which is accurate to a few voxels.
        position_mm: In LPS coordinates.
        radius_mm: Of a lesion at the position. It is left out of the match.
    """
    step_mm = max(source.voxel_mm, radius_mm / MAX_RADIUS_VOXELS)
    half_width = CONTEXT_VOXELS + round(radius_mm / step_mm)
    # The local affine map is fitted well outside the lesion, whose growth the registration absorbs.
    probes = half_width * step_mm * np.concatenate([np.eye(3), -np.eye(3)])
    mapped = np.array([map_position(position_mm + probe) for probe in probes])
    center, jacobian = mapped.mean(0), (mapped[:3] - mapped[3:]) / (2 * half_width * step_mm)

    offsets = build_offsets(half_width) * step_mm
    distances = np.linalg.norm(offsets, axis=-1)
    weights = np.exp(-2 * (distances / (half_width * step_mm)) ** 2) * (distances >= EXCLUDED_RADII * radius_mm)
    flat_offsets = offsets.reshape(-1, 3)
    is_covered = source.covers_positions(position_mm + flat_offsets)
    weights *= (is_covered & target.covers_positions(center + flat_offsets @ jacobian)).reshape(weights.shape)
    if np.count_nonzero(weights) < MIN_SAMPLE_COUNT:
        return LocalMatch(center, jacobian, 0.0)
    template = source.sample_intensities(position_mm + offsets)
    block = target.sample_intensities(center + build_offsets(half_width + SEARCH_VOXELS) * step_mm @ jacobian)
    correlations = correlate_blocks(block.astype(float), template, weights / weights.sum())
    peak = np.array(np.unravel_index(correlations.argmax(), correlations.shape))
    shift = (peak - SEARCH_VOXELS + _interpolate_peak(correlations, peak)) * step_mm
    return LocalMatch(center + shift @ jacobian, jacobian, float(correlations.max()))


def build_offsets(half_width: int) -> np.ndarray:
    """Return the [side, side, side, 3] integer offsets of a cube."""
    return np.moveaxis(np.indices((2 * half_width + 1,) * 3), 0, -1) - half_width


def correlate_blocks(block: np.ndarray, template: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted correlation coefficient of `template` at each position within the larger `block`."""
    centered = template - (weights * template).sum()
    covariances, means, squares = (
        signal.correlate(values, kernel, "valid", "fft")
        for values, kernel in ((block, weights * centered), (block, weights), (block**2, weights))
    )
    return np.asarray(covariances / np.sqrt((squares - means**2).clip(min=0) * (weights * centered**2).sum() + 1e-14))


def _interpolate_peak(values: np.ndarray, peak: np.ndarray) -> np.ndarray:
    """Return the [3] offset of the vertex of a parabola through the maximum, which is 0 at the array's border."""
    shifts = np.zeros(3)
    for axis, step in enumerate(np.eye(3, dtype=int)):
        if 0 < peak[axis] < values.shape[axis] - 1:
            before, center, after = values[*peak - step], values[*peak], values[*peak + step]
            shifts[axis] = (after - before) / max(2 * (2 * center - before - after), 1e-9)
    return shifts
