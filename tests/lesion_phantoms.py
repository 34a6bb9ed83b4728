"""Small synthetic volumes with one lesion of a known mask."""

from pathlib import Path

import numpy as np
from scipy import ndimage

from easylens.imaging import Study
from easylens.imaging.geometry import Geometry
from easylens.results.lesion_mask import LesionMask


def build_study(values, spacing=(1, 1, 1), window="-1000:400"):
    steps = np.diag(np.array(spacing, float))[:, ::-1]
    return Study(Path("ct"), values, window, Geometry.from_regular_grid(np.zeros(3), steps, values.shape))


def convert_to_mask(block):
    return LesionMask.from_block(block, np.zeros(3), block.shape[1:])


def draw_ellipsoid(shape, spacing, center_mm, radii_mm):
    offsets = np.moveaxis(np.indices(shape), 0, -1) * spacing - center_mm
    return np.linalg.norm(offsets / radii_mm, axis=-1) <= 1


def draw_lobulated_lesion(seed, shape=(24, 24, 24)):
    """Return three overlapping spheres near the center, about 10 voxels across."""
    centers = np.array(shape) / 2 + 2.2 * np.eye(3) + np.random.default_rng(seed).uniform(-1.3, 0, (3, 3))
    return np.logical_or.reduce([draw_ellipsoid(shape, 1, center, 3.2) for center in centers])


def render_lesion(block, contrast=700, seed=0):
    """Return values in which the lesion is slightly blurred, on a noisy background."""
    noise = np.random.default_rng(seed).normal(0, abs(contrast) / 25, block.shape)
    return (-300 + contrast * (ndimage.gaussian_filter(block.astype(float), 0.5) - 0.5) + noise).astype(np.float32)
