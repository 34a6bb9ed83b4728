"""The contrast method's scoring steps for one finding. The indexer calibrates with these same functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from easylens.bank.schema import Arrays
from easylens.detection.image_arrays import ProjectionArrays
from easylens.numerics.kernel_ridge import compute_spherical_kernel
from easylens.numerics.tensors import compute_dot_products, normalize_vectors, resample_grid
from easylens.results.image_scan import Grid

CANDIDATE_COUNT = 32  # patches per image that pass the linear screen
LOOKUP_COUNT = 8  # the best candidates, whose k-NN margins are looked up in Qdrant
KERNEL_CONCENTRATION = 3.0


@dataclass(frozen=True)
class Projection:
    """Per-location mean subtraction and whitening, folded into two affine maps of the raw tokens."""

    screen_weights: Tensor  # [layers, width]
    screen_offsets: Tensor  # [locations]
    key_weights: Tensor  # [key width, layers * width]
    key_offsets: Tensor  # [locations, key width]

    @classmethod
    def from_arrays(cls, arrays: Arrays, device: torch.device) -> Self:
        """Load a stored `projection_INDEX` group onto `device`."""
        stored = ProjectionArrays.from_arrays(arrays)
        maps = stored.screen_weights, stored.screen_offsets, stored.key_weights, stored.key_offsets
        return cls(*(torch.tensor(array, device=device) for array in maps))

    def resample(self, source: Grid, target: Grid) -> Self:
        """Return the projection for images on the `target` grid, given that it was fitted on `source`."""
        return replace(
            self,
            screen_offsets=resample_grid(self.screen_offsets, source, target),
            key_offsets=resample_grid(self.key_offsets, source, target),
        )

    def compute_screen_scores(self, layer_tokens: Sequence[Tensor]) -> Tensor:
        """Return each whitened patch's dot product with the mean whitened lesion, as [patches]."""
        layer_scores = [
            tokens.float() @ weights for tokens, weights in zip(layer_tokens, self.screen_weights, strict=True)
        ]
        return torch.stack(layer_scores).sum(0) - self.screen_offsets

    def compute_keys(self, layer_tokens: Sequence[Tensor], patch_indices: Tensor) -> Tensor:
        """Return the unit vectors by which the patches are compared, as [patch_indices, key width]."""
        features = torch.cat([tokens[patch_indices] for tokens in layer_tokens], 1).float()
        return normalize_vectors(compute_dot_products(features, self.key_weights) - self.key_offsets[patch_indices])


def compute_key_kernel(keys: Tensor, landmarks: Tensor) -> Tensor:
    """Return the ridge's kernel, as [keys, landmarks]."""
    return compute_spherical_kernel(keys, landmarks, KERNEL_CONCENTRATION)


def pool_adjacent_scores(scores: Tensor, rows: Tensor, columns: Tensor, weight: float) -> Tensor:
    """Add the positive scores of adjacent candidates, since a lesion often straddles patches.

    All tensors are [..., candidates]. A diagonal neighbor counts half.
    """
    row_offsets = rows[..., None] - rows[..., None, :]
    column_offsets = columns[..., None] - columns[..., None, :]
    squared_distances = row_offsets**2 + column_offsets**2
    adjacency = (squared_distances == 1) + 0.5 * (squared_distances == 2)
    return scores + weight * (adjacency * scores.clamp(min=0)[..., None, :]).sum(-1)


def add_knn_margins(scores: Tensor, get_margins: Callable[[Tensor], Tensor], weight: float) -> Tensor:
    """Add the k-NN margin to the best LOOKUP_COUNT scores. The others get the lowest of those margins, or 0 if less.

    Args:
        scores: [..., candidates].
        get_margins: Maps indices along the last axis of `scores` to their margins.
        weight: The margins' factor.
    """
    top_indices = scores.topk(min(LOOKUP_COUNT, scores.shape[-1])).indices
    margins = get_margins(top_indices)
    default_margins = margins.amin(-1, keepdim=True).clamp(max=0).expand_as(scores)
    return scores + weight * default_margins.scatter(-1, top_indices, margins)
