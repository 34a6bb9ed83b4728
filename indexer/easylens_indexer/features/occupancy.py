"""Masks on the patch grid: equation 13."""

import numpy as np

from easylens.results.image_scan import Box, Grid


def compute_occupancy(mask: np.ndarray, grid: Grid, frame: Box = (0, 0, 1, 1)) -> np.ndarray:
    """Return the fraction of each patch that `mask` covers. The grid spans `frame`, which may crop or pad the mask."""
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    row_overlaps = _compute_overlaps(rows, grid[0], frame[1] * mask.shape[0], frame[3] * mask.shape[0])
    column_overlaps = _compute_overlaps(columns, grid[1], frame[0] * mask.shape[1], frame[2] * mask.shape[1])
    # einsum avoids the BLAS threads, which would compete with the model's.
    row_occupancy = np.einsum("ri,ij->rj", row_overlaps, mask[np.ix_(rows, columns)].astype(np.float32))
    return np.einsum("rj,cj->rc", row_occupancy, column_overlaps)  # type: ignore[no-any-return]


def _compute_overlaps(pixels: np.ndarray, cell_count: int, start: float, end: float) -> np.ndarray:
    """Return the fraction of each cell that each pixel covers along one axis, as [cells, pixels]."""
    edges = np.linspace(start, end, cell_count + 1)[:, None]
    lengths = np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)
    return (np.where(lengths > 1e-6, lengths, 0) * cell_count / (end - start)).astype(np.float32)
