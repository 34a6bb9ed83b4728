"""Conversions between source pixels and the model's input, which may be a crop of the source or a padded copy."""

import math

import numpy as np
from scipy import ndimage

from easylens.results.image_scan import Box

PixelBox = tuple[int, int, int, int]  # x0, y0, x1, y1 in source pixels, end exclusive
FULL_FRAME: Box = (0.0, 0.0, 1.0, 1.0)


def convert_to_source_box(box: Box, frame: Box, size: tuple[int, int]) -> PixelBox:
    """Return the source pixels that `box` covers wholly or in part, and at least one.

    Args:
        box: In fractions of the model's input.
        frame: The part of the source that the model's input shows, from `Backbone.frame`.
        size: The source's width and height.
    """

    def convert_axis(axis: int) -> tuple[int, int]:
        frame_start, frame_length = frame[axis], frame[axis + 2] - frame[axis]
        low, high = (round((frame_start + box[edge] * frame_length) * size[axis], 6) for edge in (axis, axis + 2))
        start = min(max(math.floor(low), 0), size[axis] - 1)
        return start, min(max(math.ceil(high), start + 1), size[axis])

    (x0, x1), (y0, y1) = convert_axis(0), convert_axis(1)
    return x0, y0, x1, y1


def convert_to_model_box(box: PixelBox, frame: Box, size: tuple[int, ...]) -> Box:
    """Invert `convert_to_source_box`. Pixels outside the model's input map outside [0, 1]."""
    x0, y0, x1, y1 = (
        (pixel / size[axis] - frame[axis]) / (frame[axis + 2] - frame[axis])
        for pixel, axis in zip(box, (0, 1, 0, 1), strict=True)
    )
    return x0, y0, x1, y1


def compute_bounding_box(mask: np.ndarray) -> PixelBox:
    """Return the bounding box of a non-empty [rows, columns] mask."""
    ((rows, columns),) = ndimage.find_objects(mask.astype(np.uint8))
    return columns.start, rows.start, columns.stop, rows.stop


def resample_patch_grid(values: np.ndarray, frame: Box, shape: tuple[int, ...], fill_value: float) -> np.ndarray:
    """Resample [rows, columns] patch values to `shape` cells across the source, with `fill_value` outside `frame`."""
    patches_per_cell = np.array(values.shape) / shape / (frame[3] - frame[1], frame[2] - frame[0])
    offsets = patches_per_cell * (0.5 - np.array([frame[1], frame[0]]) * shape) - 0.5
    return np.asarray(
        ndimage.affine_transform(
            values, patches_per_cell, offsets, shape, order=0, mode="grid-constant", cval=fill_value
        )
    )
