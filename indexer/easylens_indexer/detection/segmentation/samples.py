"""Training voxels of one annotated lesion, under simulated prompts that are as inexact as a detector's."""

import numpy as np

from easylens.imaging import Study
from easylens.measurement.mask_features import LesionPrior, compute_mask_features
from easylens.measurement.priors import build_region_prior, build_sphere_prior, compute_equivalent_diameter
from easylens.measurement.segmenter import PromptKind
from easylens.results.lesion_mask import LesionMask

VOXELS_PER_PROMPT = 96
CENTER_DEVIATION = 0.08  # per axis, as a fraction of the diameter
LOG_DIAMETER_DEVIATION = 0.2
REGION_NOISE_DEVIATION = 0.12
REGION_THRESHOLD_RANGE = (0.15, 0.75)  # as a fraction of the blurred mask's maximum
MIN_SAMPLING_WEIGHT = 0.08


def simulate_prior(study: Study, lesion: LesionMask, kind: PromptKind, generator: np.random.Generator) -> LesionPrior:
    """Return a prompt of `kind` for `lesion`, with random errors. For a disc, `lesion` has one slice."""
    is_planar = kind == "disc"
    diameter = compute_equivalent_diameter(study, lesion, is_planar=is_planar)
    if kind == "region":
        return build_region_prior(study, _perturb_region(build_region_prior(study, lesion), generator))
    voxel_size = np.array([np.inf if is_planar else study.slice_spacing_mm, *(study.spacing_mm or (1, 1))])
    center_index = lesion.centroid + generator.normal(0, CENTER_DEVIATION * diameter, 3) / voxel_size
    diameter *= generator.lognormal(0, LOG_DIAMETER_DEVIATION)
    return build_sphere_prior(study, center_index, diameter, is_planar=is_planar)


def sample_voxels(
    prior: LesionPrior, lesion: LesionMask, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return [VOXELS_PER_PROMPT, features] rows, and the fraction of each voxel that is in `lesion`.

    Voxels near the prompt or the threshold segmentation are preferred. The choice doesn't depend on the labels, so the
    ridge's scores remain probabilities.
    """
    features = compute_mask_features(prior)
    threshold_volume = np.zeros(prior.extent.shape, np.float32)
    threshold_volume[features.is_searched] = features.threshold_scores
    proximity = prior.grid.blur(
        threshold_volume + (prior.extent <= 1), max(0.2 * prior.radius, prior.grid.spacing.min())
    )
    proximity = proximity[features.is_searched].astype(float).clip(0, 2) / 2
    weights = MIN_SAMPLING_WEIGHT + np.sqrt(proximity * (1 - proximity))
    indices = generator.choice(
        len(weights), VOXELS_PER_PROMPT, len(weights) < VOXELS_PER_PROMPT, weights / weights.sum()
    )
    labels = prior.grid.downsample(lesion.get_block(prior.grid.crop))[features.is_searched]
    return features.rows[indices], labels[indices]


def _perturb_region(exact_prior: LesionPrior, generator: np.random.Generator) -> LesionMask:
    """Return the prior's region, smoothed, with noise on its surface, and shrunk or grown."""
    grid = exact_prior.grid
    sigma = max(grid.spacing[1:].mean(), 0.2 * exact_prior.radius)
    coverage = grid.blur((exact_prior.extent <= 1).astype(np.float32), sigma)
    noise = grid.blur(generator.standard_normal(coverage.shape, np.float32), 1.5 * sigma)
    scores = grid.upsample(
        coverage / coverage.max() * np.exp(noise * (3 * REGION_NOISE_DEVIATION / (noise.std() + 1e-6)))
    )
    block = scores >= min(generator.uniform(*REGION_THRESHOLD_RANGE), scores.max())
    return LesionMask.from_block(block, grid.origin, grid.plane_shape)
