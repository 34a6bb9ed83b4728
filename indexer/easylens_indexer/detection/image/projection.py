"""Fitting a finding's `Projection`: the whitening of normal tissue, the linear screen and the key space."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from easylens.detection.image.discriminant import CANDIDATE_COUNT, Projection
from easylens.errors import InputError
from easylens.numerics.tensors import compute_dot_products, map_grid_cells, resample_grid
from easylens.results.image_scan import Grid
from easylens_indexer.detection.image.candidates import (
    NORMAL_MARGIN,
    rank_patches,
    select_lesion_patches,
    select_normal_patches,
)
from easylens_indexer.features.encoding import EncodedImage

COVARIANCE_REGULARIZATION = 1e-3  # times the mean eigenvalue
MAX_COVARIANCE_TOKEN_COUNT = 2**17
KEY_WIDTH = 384
EIGENVALUE_EXPONENT = 0.25  # each principal direction is scaled by this power of its eigenvalue


class Whitening(NamedTuple):
    """The statistics of one layer's normal tokens."""

    means: Tensor  # [locations, width]
    matrix: Tensor  # [width, width], symmetric


def fit_whitening(images: Sequence[EncodedImage], layer: int, grid: Grid) -> Whitening:
    """Return the mean normal token at each location, and the inverse square root of the pooled covariance."""
    location_count, width = grid[0] * grid[1], images[0].tokens[layer].shape[1]
    sums, counts = torch.zeros(location_count, width), torch.zeros(location_count, 1)
    for image in images:
        is_normal = torch.from_numpy(image.compute_normal_mask(NORMAL_MARGIN))[map_grid_cells(grid, image.grid), None]
        sums.addcmul_(resample_grid(image.tokens[layer], image.grid, grid), is_normal)
        counts += is_normal
    # The overall mean counts as one more image, for the locations that are normal in few images.
    means = (sums + sums.sum(0) / counts.sum().clamp(min=1)) / (counts + 1)

    scatter, token_count = torch.zeros(width, width, dtype=torch.float64), 0
    for image in images:
        normal_indices = np.flatnonzero(image.compute_normal_mask(NORMAL_MARGIN))
        shuffled = np.random.default_rng(image.seed).permutation(normal_indices)
        patch_indices = shuffled[: MAX_COVARIANCE_TOKEN_COUNT // len(images)]
        residuals = _compute_residuals(image, layer, patch_indices, means, grid).T.contiguous()
        scatter += compute_dot_products(residuals, residuals)
        token_count += len(patch_indices)
    if not token_count:
        raise InputError(
            "A finding's cases have no patch of normal tissue: their masks cover the whole of every image, or they are "
            "small crops, or partly read. Add a whole image or study with that finding, and read=full."
        )
    eigenvalues, eigenvectors = torch.linalg.eigh(scatter / token_count)
    scales = (eigenvalues.clamp(min=0) + COVARIANCE_REGULARIZATION * eigenvalues.mean() + 1e-12).rsqrt()
    return Whitening(means, (eigenvectors * scales @ eigenvectors.T).float())


def fit_projection(
    images: Sequence[EncodedImage],
    finding_name: str,
    whitenings: Mapping[int, Whitening],
    grid: Grid,
    skip_candidates: bool,
) -> Projection:
    """Fit the screen to the finding's lesions, and the key space to those and the highest-ranked normal patches.

    Args:
        images: The sampled images that are annotated for the finding.
        finding_name: The finding.
        whitenings: By scoring layer.
        grid: The bank's patch grid.
        skip_candidates: Fit the key space to each image's next best normal patches, which calibration never sees.
    """
    lesions = {}  # by image index: patch indices and targets
    for index, image in enumerate(images):
        if finding_name in image.lesions and len((selection := select_lesion_patches(image, finding_name))[0]):
            lesions[index] = selection
    if not lesions:
        raise InputError(
            f"Every mask of {finding_name or 'the lesion'!r} lies outside the part of its image that the model sees."
        )

    def stack_residuals(image: EncodedImage, patch_indices: np.ndarray) -> Tensor:
        """Return [layers, patches, width]."""
        return torch.stack(
            [
                _compute_residuals(image, layer, patch_indices, whitening.means, grid)
                for layer, whitening in whitenings.items()
            ]
        )

    matrices = torch.stack([whitening.matrix for whitening in whitenings.values()])  # [layers, width, width]
    means = torch.stack([whitening.means for whitening in whitenings.values()], 1).flatten(1)  # [locations, features]
    # Each image counts once, however large its lesions are.
    lesion_means = [
        torch.from_numpy(targets / targets.sum()) @ stack_residuals(images[index], patch_indices)
        for index, (patch_indices, targets) in lesions.items()
    ]
    screen_weights = (matrices @ (matrices @ torch.stack(lesion_means).mean(0)[..., None]))[..., 0]
    screen = Projection(screen_weights, means @ screen_weights.flatten(), torch.empty(0), means[:, :1])  # no keys yet

    first_rank = CANDIDATE_COUNT if skip_candidates else 0
    residuals = []
    for index, image in enumerate(images):
        ranking = rank_patches(screen.resample(grid, image.grid), [image.tokens[layer] for layer in whitenings])
        patch_indices = select_normal_patches(image, ranking)[first_rank : first_rank + CANDIDATE_COUNT]
        if index in lesions:
            patch_indices = np.concatenate([patch_indices, lesions[index][0]])
        residuals.append(stack_residuals(image, patch_indices))
    layer_residuals = zip(matrices, torch.cat(residuals, 1), strict=True)
    whitened = torch.cat([compute_dot_products(matrix, rows) for matrix, rows in layer_residuals])  # [features, rows]
    eigenvalues, eigenvectors = torch.linalg.eigh(compute_dot_products(whitened, whitened) / whitened.shape[1])
    basis = eigenvectors[:, -KEY_WIDTH:] * eigenvalues[-KEY_WIDTH:].clamp(min=1e-6) ** EIGENVALUE_EXPONENT
    key_weights = (matrices @ basis.reshape(*matrices.shape[:2], -1)).flatten(0, 1).T.contiguous()
    key_offsets = compute_dot_products(means, key_weights).contiguous()
    return Projection(screen_weights, screen.screen_offsets, key_weights, key_offsets)


def _compute_residuals(image: EncodedImage, layer: int, patch_indices: np.ndarray, means: Tensor, grid: Grid) -> Tensor:
    rows = torch.from_numpy(patch_indices)
    return image.tokens[layer][rows].float() - resample_grid(means, grid, image.grid)[rows]
