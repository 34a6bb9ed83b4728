"""The mask of the patient's body, without clothing, cables and the table."""

import numpy as np
from scipy import ndimage

FOREGROUND_FRACTION = 0.35  # of the way from the background's intensity to the tissue's
MIN_COMPONENT_FRACTION = 0.15  # of the largest component's size; a second limb exceeds it
MIN_FOREGROUND_FRACTION = 0.01  # of all voxels


def segment_body(intensities: np.ndarray) -> np.ndarray:
    """Return the body's mask for [slices, rows, columns] intensities on voxels of a few millimeters.

    Air inside the body, such as the lungs, is part of it, also where the field of view cuts it open.
    """
    sample = intensities[::2, ::2, ::2]
    background, tissue = np.quantile(sample, 0.02), np.median(sample[sample >= min(sample.mean(), sample.max())])
    foreground = intensities > background + FOREGROUND_FRACTION * (tissue - background)
    # An opening within each slice detaches whatever is thinner than three voxels.
    opened = ndimage.maximum_filter(ndimage.minimum_filter(foreground, (1, 3, 3)), (1, 3, 3))
    if opened.mean() < MIN_FOREGROUND_FRACTION:
        return np.ones(intensities.shape, bool)
    labels, _ = ndimage.label(opened)
    sizes = np.bincount(labels.ravel())
    sizes[0] = 0
    body = (sizes >= MIN_COMPONENT_FRACTION * sizes.max())[labels]
    body |= foreground & ndimage.maximum_filter(body, 3)
    enclosed = _fill_between(body, axis=1)
    if body[:, [0, -1]].any():  # the field of view cuts the body at the top or the bottom of the image
        enclosed |= _fill_between(body, axis=2)
    return enclosed


def _fill_between(mask: np.ndarray, axis: int) -> np.ndarray:
    """Return the voxels that have part of `mask` on both sides along `axis`."""
    backward = np.flip(np.logical_or.accumulate(np.flip(mask, axis), axis), axis)
    return np.asarray(np.logical_or.accumulate(mask, axis) & backward)
