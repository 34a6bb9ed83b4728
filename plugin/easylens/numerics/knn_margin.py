"""The k-NN margin: a query's mean similarity to its k nearest positives, less that to its k nearest negatives."""

from typing import Protocol

import torch
from torch import Tensor

from easylens.numerics.tensors import compute_dot_products

NEIGHBOR_COUNT = 8  # the default k
QUERY_CHUNK_SIZE = 2048


class SimilarityTable(Protocol):
    """The part of `easylens.retrieval.tables.VectorTable` that a margin needs."""

    def compute_mean_similarity(self, queries: Tensor, limit: int, filter_values: Tensor | int | None, /) -> Tensor:
        """Return each query's mean dot product with its `limit` nearest points, as [queries]."""


def average_similarities(similarities: Tensor) -> Tensor:
    """Return the row means of [queries, neighbors], ignoring -inf. A query with no neighbor gets 0."""
    is_present = similarities > -torch.inf
    return similarities.where(is_present, 0).sum(1) / is_present.sum(1).clamp(min=1)


def compute_knn_margin(
    queries: Tensor, positives: Tensor, negatives: Tensor, neighbor_count: int = NEIGHBOR_COUNT
) -> Tensor:
    """Return the [queries] margins against in-memory vectors. All three tensors are [rows, width]."""

    def compute_similarity(chunk: Tensor, vectors: Tensor) -> Tensor:
        nearest = compute_dot_products(chunk, vectors).topk(min(neighbor_count, len(vectors)))
        return average_similarities(nearest.values)

    chunks = queries.split(QUERY_CHUNK_SIZE)
    return torch.cat([compute_similarity(chunk, positives) - compute_similarity(chunk, negatives) for chunk in chunks])


def query_knn_margin(
    queries: Tensor,
    positives: SimilarityTable,
    negatives: SimilarityTable,
    finding_index: int,
    neighbor_count: int = NEIGHBOR_COUNT,
) -> Tensor:
    """Return the [queries] margins against one finding's points in two of a bank's tables."""
    positive_similarity = positives.compute_mean_similarity(queries, neighbor_count, finding_index)
    return positive_similarity - negatives.compute_mean_similarity(queries, neighbor_count, finding_index)
