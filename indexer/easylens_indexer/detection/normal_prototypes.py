"""The paper's normal prototypes for each location: equations 22 to 24.

The sample fixes each location's clusters. Every image then adds its normal tokens to the nearest cluster's running sum.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from easylens.bank.schema import Arrays, Points
from easylens.numerics.tensors import map_grid_cells, normalize_vectors
from easylens.progress import Progress
from easylens.results.image_scan import Grid
from easylens_indexer.detection.clustering import cluster_vectors, fit_sketch_basis
from easylens_indexer.features.encoding import EncodedImage
from easylens_indexer.options import IndexOptions

CHUNK_BYTES = 2**28  # of the sample's tokens in memory at once
BATCH_BYTES = 2**24  # clustered together: about the size of a processor's cache


def fit_normal_centers(
    images: Sequence[EncodedImage], grid: Grid, options: IndexOptions, progress: Progress
) -> np.ndarray:
    """Return the cluster centers of each location's normal tokens, as float16 [locations, prototypes, width]."""
    layer, location_count = options.rewrite_layer, grid[0] * grid[1]
    token_bytes = images[0].tokens[layer][0].nbytes
    chunk_size = max(1, CHUNK_BYTES // (len(images) * token_bytes))
    is_normal = torch.stack(
        [_find_normal_patches(image, options)[map_grid_cells(grid, image.grid)] for image in images], 1
    )
    sketch_locations = torch.arange(0, location_count, max(1, location_count // 64))
    basis = fit_sketch_basis(normalize_vectors(_gather_tokens(sketch_locations, images[:64], layer, grid)))
    centers = []
    for locations in torch.arange(location_count).split(chunk_size):
        tokens = _gather_tokens(locations, images, layer, grid)
        centers.append(cluster_locations(tokens, is_normal[locations], basis, options))
        progress("Clustering normal patches", int(locations[-1]) + 1, location_count)
    return torch.cat(centers).half().numpy()


def cluster_locations(tokens: Tensor, is_normal: Tensor, basis: Tensor, options: IndexOptions) -> Tensor:
    """Return [locations, prototypes, width] centers of the [locations, images, width] tokens that are normal."""
    batch_size = max(1, BATCH_BYTES // (4 * tokens[0].numel()))
    centers = [
        cluster_vectors(normalize_vectors(batch), mask, options.normal_prototypes, basis, options.seed)
        for batch, mask in zip(tokens.split(batch_size), is_normal.split(batch_size), strict=True)
    ]
    return torch.cat(centers)


def assign_tokens(image: EncodedImage, centers: Tensor, grid: Grid, options: IndexOptions) -> Arrays:
    """Return one row: the image's unit token at each location, and its cluster there, or -1 if it isn't normal."""
    patch_indices = map_grid_cells(grid, image.grid)
    tokens = normalize_vectors(image.tokens[options.rewrite_layer][patch_indices].to(centers.device))
    cosines = (tokens[:, None] @ centers.mT)[:, 0]
    nearest_clusters = cosines.where(cosines != 0, -2).argmax(1).cpu()  # an unused center is all zeros
    clusters = nearest_clusters.where(_find_normal_patches(image, options)[patch_indices], -1)
    return {
        "case": np.array([image.entry.case.id]),
        "tokens": tokens.half().cpu().numpy()[None],
        "joins": clusters.numpy()[None],
    }


def sum_assigned_tokens(assignments: Sequence[Arrays], centers_shape: Sequence[int]) -> Arrays:
    """Return each cluster's sum and count of tokens, over rows from `assign_tokens`."""
    location_count, cluster_count, width = centers_shape
    sums = torch.zeros(location_count * cluster_count, width)
    counts = torch.zeros(location_count * cluster_count, dtype=torch.int64)
    for rows in assignments:
        for tokens, clusters in zip(torch.from_numpy(rows["tokens"]), torch.from_numpy(rows["joins"]), strict=True):
            normal_locations = (clusters >= 0).nonzero()[:, 0]
            flat_indices = normal_locations * cluster_count + clusters[normal_locations]
            sums.index_add_(0, flat_indices, tokens[normal_locations].float())
            counts[flat_indices] += 1
    return {"vectors": sums.view(*centers_shape).numpy(), "counts": counts.view(location_count, cluster_count).numpy()}


def build_normal_points(sums: Arrays) -> Points:
    """Return the table `normals`: the unit mean of each non-empty cluster, filtered by location."""
    locations, clusters = np.nonzero(sums["counts"])
    vectors = normalize_vectors(torch.from_numpy(sums["vectors"][locations, clusters])).numpy()
    return Points(vectors, {"patch": locations, "count": sums["counts"][locations, clusters]}, "patch")


def _find_normal_patches(image: EncodedImage, options: IndexOptions) -> Tensor:
    """Return the [patches] mask of equation 14, less the ignored patches."""
    lesion_masks = [occupancy > options.occupancy for occupancy in image.lesions.values()]
    return torch.from_numpy(~np.any([image.ignored, *lesion_masks], 0).ravel())


def _gather_tokens(locations: Tensor, images: Sequence[EncodedImage], layer: int, grid: Grid) -> Tensor:
    """Return [locations, images, width]."""
    first_tokens = images[0].tokens[layer]
    tokens = first_tokens.new_empty(len(locations), len(images), first_tokens.shape[1])
    for index, image in enumerate(images):
        tokens[:, index] = image.tokens[layer][map_grid_cells(grid, image.grid)[locations]]
    return tokens
