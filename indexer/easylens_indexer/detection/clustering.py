"""Seeded spherical k-means, batched over many small problems: equations 18 and 24."""

import torch
from torch import Tensor

from easylens.numerics.tensors import compute_dot_products, normalize_vectors

SKETCH_WIDTH = 48  # principal directions that the iterations run in; a last one at full width gains 0.1% of inertia
SKETCH_SAMPLE_SIZE = 4096
ITERATION_COUNT = 12
TRIAL_COUNT = 4  # per center of the k-means++ initialization


def fit_sketch_basis(vectors: Tensor) -> Tensor:
    """Return the [sketch, width] directions of greatest within-problem variance of [problems, points, width]."""
    residuals = (vectors - vectors.mean(1, keepdim=True)).flatten(0, 1)
    columns = residuals[:: max(1, len(residuals) // SKETCH_SAMPLE_SIZE)].T.contiguous()
    eigenvectors: Tensor = torch.linalg.eigh(compute_dot_products(columns, columns)).eigenvectors
    return eigenvectors[:, -SKETCH_WIDTH:].T.contiguous()


def cluster_vectors(vectors: Tensor, is_present: Tensor, cluster_count: int, basis: Tensor, seed: int) -> Tensor:
    """Return [problems, cluster_count, width] unit centers. The center of an empty cluster is 0.

    Args:
        vectors: [problems, points, width], unit vectors.
        is_present: [problems, points] of bool, the points to cluster.
        cluster_count: The number of clusters per problem.
        basis: From `fit_sketch_basis`.
        seed: The seed of the initialization.
    """
    weights = is_present.float()[:, None]  # [problems, 1, points]
    points = compute_dot_products(vectors.flatten(0, 1), basis).reshape(*vectors.shape[:2], -1)
    points = points - weights @ points / weights.sum(2, keepdim=True).clamp(min=1)
    centers = _initialize_centers(points, weights, cluster_count, torch.Generator().manual_seed(seed))
    columns = points.mT.contiguous()
    for _ in range(ITERATION_COUNT):
        affinities = torch.baddbmm(centers.square().sum(2, keepdim=True) / -2, centers, columns)
        membership = torch.zeros_like(affinities).scatter_(1, affinities.max(1, keepdim=True).indices, weights)
        cluster_sizes = membership.sum(2, keepdim=True)
        centers = (membership @ points / cluster_sizes).where(cluster_sizes > 0, centers)
    return normalize_vectors(membership @ vectors)


def _initialize_centers(points: Tensor, weights: Tensor, cluster_count: int, generator: torch.Generator) -> Tensor:
    """Return [problems, cluster_count, sketch] centers by greedy k-means++."""
    problem_indices = torch.arange(len(points))
    squared_norms = points.square().sum(2)[:, None]
    min_distances = weights * (4 * squared_norms.amax(2, keepdim=True) + 1)  # squared; starts as an upper bound
    centers = []
    for _ in range(cluster_count):
        cumulative_distances = min_distances[:, 0].cumsum(1)
        draws = torch.rand(len(points), TRIAL_COUNT, generator=generator) * cumulative_distances[:, -1:]
        trial_indices = torch.searchsorted(cumulative_distances, draws).clamp(max=points.shape[1] - 1)
        trials = points[problem_indices[:, None], trial_indices]
        distances = torch.baddbmm(squared_norms + trials.square().sum(2, keepdim=True), trials, points.mT, alpha=-2)
        distances = distances.clamp_(min=0).minimum(min_distances)
        best_trials = distances.sum(2).argmin(1)
        min_distances = distances[problem_indices, best_trials][:, None]
        centers.append(trials[problem_indices, best_trials])
    return torch.stack(centers, 1)
