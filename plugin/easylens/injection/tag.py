"""Selection of the patches to rewrite, from patch scores and shape priors: equations 30 to 33 and 37."""

from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from easylens.numerics.tensors import select_top_indices
from easylens.results.image_scan import Grid
from easylens.settings import Settings, scale_budget


class Tags(NamedTuple):
    """The patches to rewrite."""

    patches: Tensor  # [tagged], in row-major order
    weights: Tensor  # [tagged]: w in equation 37
    prototypes: Tensor  # [tagged]: the nearest prototype of the candidate that gives each patch its weight


def tag_patches(
    confidence: Tensor,
    seed_indices: Tensor,
    find_prototypes: Callable[[Tensor], Tensor],
    priors: Tensor,
    grid: Grid,
    settings: Settings,
) -> Tags:
    """Return the region that grows from the seed patches under the shape priors of their nearest prototypes.

    Args:
        confidence: [patches]: a in equation 29.
        seed_indices: [seeds]: the patches that the region grows from.
        find_prototypes: Maps patch indices to the indices of their nearest lesion prototypes (equation 31).
        priors: [prototypes, window, window]: the shape prior of each prototype.
        grid: The rows and columns of patches.
        settings: The morphology settings, the token budget and the minimum weight.
    """
    if not settings.morphology:
        priors = priors.new_ones(len(priors), 1, 1)
    seed_priors = priors[find_prototypes(seed_indices)]
    seed_support, _ = _propagate_scores(seed_indices, confidence[seed_indices], seed_priors, grid)
    calibrated_scores = confidence + settings.morphology_weight * seed_support  # equation 32
    candidate_count = scale_budget(settings.token_budget, len(confidence))
    candidates = select_top_indices(calibrated_scores, candidate_count)  # equation 33
    prototypes = find_prototypes(candidates)
    weights, sources = _propagate_scores(candidates, calibrated_scores[candidates], priors[prototypes], grid)  # eq. 37
    patches = (weights > settings.min_support).nonzero()[:, 0]
    return Tags(patches, weights[patches], prototypes[sources[patches]])


def merge_tags(primary: Tags, secondary: Tags) -> Tags:
    """Return the union of two findings' tags. A patch that is in both keeps its values from `primary`."""
    is_new = ~torch.isin(secondary.patches, primary.patches)
    merged = Tags(*(torch.cat([first, second[is_new]]) for first, second in zip(primary, secondary, strict=True)))
    order = merged.patches.argsort()
    return Tags(*(values[order] for values in merged))


def _propagate_scores(source_indices: Tensor, scores: Tensor, priors: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Spread each source patch's score over its neighborhood, weighted by its prior, and take the maximum.

    Args:
        source_indices: [sources]: patch indices.
        scores: [sources].
        priors: [sources, window, window].
        grid: The rows and columns of patches.

    Returns:
        [patches] of the largest score times prior, and [patches] of the position in `source_indices` of the first
        source that attains it.
    """
    window_size = priors.shape[-1]
    targets = _get_neighbor_indices(grid, window_size, source_indices.device)[source_indices].flatten()
    contributions = (scores[:, None, None] * priors).flatten()
    # The extra last element collects the contributions that fall outside the grid.
    weights = contributions.new_zeros(prod(grid) + 1).scatter_reduce_(0, targets, contributions, "amax")

    last_position = len(contributions) - 1
    positions = torch.arange(len(contributions), device=contributions.device)
    maximal_positions = positions.where(contributions == weights[targets], last_position)
    first_positions = targets.new_full(weights.shape, last_position)
    first_positions.scatter_reduce_(0, targets, maximal_positions, "amin")
    return weights[:-1], first_positions[:-1] // window_size**2


@lru_cache(maxsize=16)
def _get_neighbor_indices(grid: Grid, window_size: int, device: torch.device) -> Tensor:
    """Return [patches, window_size**2]: each patch's neighborhood. Outside the grid, the index is the patch count."""
    patch_count = prod(grid)
    patch_indices = torch.arange(patch_count, device=device).view(grid)
    padded_indices = functional.pad(patch_indices, (window_size // 2,) * 4, value=patch_count)
    return padded_indices.unfold(0, window_size, 1).unfold(1, window_size, 1).reshape(patch_count, -1)
