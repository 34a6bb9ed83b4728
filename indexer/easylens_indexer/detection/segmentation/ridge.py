"""The closed-form fit of a `MaskRidge`."""

import numpy as np
import torch
from torch import Tensor

from easylens.measurement.segmenter import MaskRidge
from easylens.numerics.kernel_ridge import compute_gaussian_kernel, compute_gram_matrix, fit_nystrom_ridge

MAX_LANDMARK_COUNT = 384
MIN_ROWS_PER_LANDMARK = 12
DIMENSION_COUNT = 24
METRIC_ROUND_COUNT = 3
METRIC_ROW_COUNT = 20_000
METRIC_LANDMARK_COUNT = 192
METRIC_EXPONENT = 0.3  # of the gradients' covariance, which stretches the features
TOTAL_VARIANCE = 0.5  # of the projected features, which sets the kernel's width
REGULARIZATION = 0.3
JITTER = 1e-3
MIN_DEVIATION = 0.15  # of a feature, so that one that hardly varies in a small bank isn't amplified


def fit_mask_ridge(rows: np.ndarray, labels: np.ndarray) -> MaskRidge:
    """Fit a ridge to [voxels, features] `rows` and their [voxels] `labels`, the fraction of each that is lesion.

    The kernel's metric is learned first: each round fits a small ridge, and stretches the features along the
    directions in which its prediction changes.
    """
    order = np.random.default_rng(0).permutation(len(rows))
    features = torch.from_numpy(rows[order]).float()
    residuals = torch.from_numpy(labels[order]).float() - features[:, 0]
    mean, deviations = features.mean(0), features.std(0).clamp(min=MIN_DEVIATION)
    features = (features - mean) / deviations

    sample, sample_residuals = features[:METRIC_ROW_COUNT], residuals[:METRIC_ROW_COUNT]
    projection = _scale_projection(torch.eye(features.shape[1]), sample)
    for _ in range(METRIC_ROUND_COUNT):
        inputs = sample @ projection
        landmarks, coefficients, design = _fit_ridge(inputs, sample_residuals, METRIC_LANDMARK_COUNT)
        weights = design.mul_(coefficients)
        gradients = (weights @ landmarks - weights.sum(1, keepdim=True) * inputs) @ projection.T
        variances, directions = torch.linalg.eigh(compute_gram_matrix(gradients).double())
        stretch = directions * (variances.clamp(min=0) + 1e-12) ** METRIC_EXPONENT
        projection = _scale_projection(stretch[:, -DIMENSION_COUNT:].float(), sample)

    landmarks, coefficients, _ = _fit_ridge(features @ projection, residuals, MAX_LANDMARK_COUNT)
    return MaskRidge(mean.numpy(), (projection / deviations[:, None]).numpy(), landmarks.numpy(), coefficients.numpy())


def _scale_projection(projection: Tensor, sample: Tensor) -> Tensor:
    return (projection * (TOTAL_VARIANCE / (sample @ projection).var(0).sum().clamp(min=1e-12)).sqrt()).contiguous()


def _fit_ridge(inputs: Tensor, targets: Tensor, max_landmark_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the landmarks, which are the first of the shuffled `inputs`, their coefficients and the design matrix."""
    landmarks = inputs[: min(max_landmark_count, len(inputs) // MIN_ROWS_PER_LANDMARK + 1)].clone()
    design = compute_gaussian_kernel(inputs, landmarks)
    ridge = fit_nystrom_ridge(
        [design],
        [targets],
        design[: len(landmarks)],
        torch.zeros(len(landmarks), dtype=torch.long),
        regularization=REGULARIZATION,
        jitter=JITTER,
    )
    return landmarks, ridge.coefficients, design
