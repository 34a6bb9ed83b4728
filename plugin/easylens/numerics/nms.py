"""Non-maximum suppression, for lists of detections and for patch grids."""

import numpy as np
from torch import Tensor

from easylens.numerics.tensors import compute_window_max
from easylens.results.image_scan import Grid


def apply_nms(overlap_matrix: np.ndarray) -> list[int]:
    """Return the row indices that greedy non-maximum suppression keeps.

    Args:
        overlap_matrix: [n, n] of bool, with rows sorted by descending score. Entry [i, j] says whether row i, if it
            is kept, suppresses row j.
    """
    is_suppressed = np.zeros(len(overlap_matrix), bool)
    kept_rows = []
    for row, overlaps in enumerate(overlap_matrix):
        if not is_suppressed[row]:
            kept_rows.append(row)
            is_suppressed |= overlaps
    return kept_rows


def apply_grid_nms(scores: Tensor, grid: Grid, radius: int) -> Tensor:
    """Return the [patches] scores, with 0 for each patch that has a higher score within `radius` patches."""
    return scores.where(scores == compute_window_max(scores, grid, radius), 0)
