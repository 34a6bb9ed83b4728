"""Exact nearest-neighbor search in a table of points, through Qdrant or on the device. Ties go to the lower row."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from easylens.bank.index import Index
from easylens.bank.schema import Points
from easylens.numerics.knn_margin import average_similarities
from easylens.numerics.tensors import compute_dot_products, prepare_dot_products

MAX_UNBATCHED_GROUP_COUNT = 256  # up to this, a filtered search takes one product per group; above, one batched product

# The value of the table's filter column to search in: one for all queries, [queries] values, or None for no filter.
type FilterValues = Tensor | int | None


class VectorTable(Protocol):
    """A searchable table. A group is the set of rows that have one value in the filter column."""

    def find_nearest(self, queries: Tensor, limit: int, filter_values: FilterValues = None) -> tuple[Tensor, Tensor]:
        """Return rows and dot products, each [queries, limit], nearest first and padded with -1 and -inf."""

    def compute_mean_similarity(self, queries: Tensor, limit: int, filter_values: FilterValues = None) -> Tensor:
        """Return the mean of the dot products that `find_nearest` gives, as [queries]."""

    def blend_vectors(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Return the weighted sum of each query's vectors. Row -1 must have weight 0."""


class DatabaseTable:
    """A table in which every lookup is a Qdrant query."""

    def __init__(self, index: Index) -> None:
        self._index = index

    def find_nearest(self, queries: Tensor, limit: int, filter_values: FilterValues = None) -> tuple[Tensor, Tensor]:
        groups = None if filter_values is None else torch.as_tensor(filter_values).cpu().expand(len(queries)).numpy()
        neighbors = self._index.find_nearest(queries.cpu().numpy(), limit, groups)
        rows, similarities = torch.from_numpy(neighbors.rows), torch.from_numpy(neighbors.similarity)
        return rows.to(queries.device), similarities.to(queries.device)

    def compute_mean_similarity(self, queries: Tensor, limit: int, filter_values: FilterValues = None) -> Tensor:
        _, similarities = self.find_nearest(queries, limit, filter_values)
        return average_similarities(similarities)

    def blend_vectors(self, rows: Tensor, weights: Tensor) -> Tensor:
        unique_rows, vector_indices = rows.clamp(min=0).unique(return_inverse=True)
        vectors = torch.from_numpy(self._index.get_vectors(unique_rows.cpu().numpy())).to(weights.device)
        return functional.embedding_bag(vector_indices, vectors, per_sample_weights=weights, mode="sum")


class CachedTable:
    """A whole table on the model's device. Its rows must be sorted by the filter column, as the indexer writes them."""

    def __init__(self, points: Points, device: torch.device) -> None:
        self._vectors = torch.as_tensor(points.vectors, device=device)
        filter_column = torch.tensor(points.columns[points.filter_by] if points.filter_by else [], dtype=torch.long)
        # The last group is empty, and serves every filter value that has no points.
        group_sizes = functional.pad(filter_column.bincount(), (0, 1))
        group_ends = group_sizes.cumsum(0)
        group_starts = group_ends - group_sizes
        self._group_starts = group_starts.to(device)
        self._group_slices = [slice(*bounds) for bounds in zip(group_starts.tolist(), group_ends.tolist(), strict=True)]
        self._max_group_size = int(group_sizes.max())
        self._padded_groups, self._group_multipliers = None, []
        if len(group_sizes) > MAX_UNBATCHED_GROUP_COUNT:
            slots = torch.arange(self._max_group_size, device=device)
            rows = (self._group_starts[:, None] + slots).clamp(max=len(points) - 1)
            padding_bias = torch.where(slots < group_sizes.to(device)[:, None], 0, -torch.inf)
            self._padded_groups = self._vectors[rows], padding_bias  # [groups, slots, width], [groups, slots]
        else:
            self._group_multipliers = [prepare_dot_products(self._vectors[rows]) for rows in self._group_slices]

    def find_nearest(self, queries: Tensor, limit: int, filter_values: FilterValues = None) -> tuple[Tensor, Tensor]:
        first_rows, similarities = self._compute_similarities(queries, filter_values)
        if (missing_count := limit - similarities.shape[1]) > 0:
            similarities = functional.pad(similarities, (0, missing_count), value=-torch.inf)
        offsets = similarities.argmax(1, keepdim=True) if limit == 1 else _rank_top_columns(similarities, limit)
        similarities = similarities.gather(1, offsets)
        return (offsets + first_rows).masked_fill_(similarities == -torch.inf, -1), similarities

    def compute_mean_similarity(self, queries: Tensor, limit: int, filter_values: FilterValues = None) -> Tensor:
        _, similarities = self._compute_similarities(queries, filter_values)
        return average_similarities(_select_top_values(similarities, limit))

    def blend_vectors(self, rows: Tensor, weights: Tensor) -> Tensor:
        return functional.embedding_bag(rows.clamp(min=0), self._vectors, per_sample_weights=weights, mode="sum")

    def _compute_similarities(self, queries: Tensor, filter_values: FilterValues) -> tuple[Tensor | int, Tensor]:
        """Return the first row of each query's group, and its dot products with that group, padded with -inf."""
        if filter_values is None:
            return 0, compute_dot_products(queries, self._vectors)
        empty_group = len(self._group_slices) - 1
        if not isinstance(filter_values, Tensor):
            group = min(filter_values, empty_group)
            rows = self._group_slices[group]
            if self._group_multipliers:
                return rows.start, self._group_multipliers[group](queries)
            return rows.start, compute_dot_products(queries, self._vectors[rows])

        groups = filter_values.clamp(max=empty_group)
        first_rows = self._group_starts[groups, None]
        if self._padded_groups is not None:
            is_identity = torch.equal(groups, torch.arange(len(groups), device=groups.device))
            selection = slice(len(groups)) if is_identity else groups  # a slice avoids a copy
            vectors, padding_bias = (tensor[selection] for tensor in self._padded_groups)
            return first_rows, (queries[:, None] @ vectors.mT)[:, 0] + padding_bias
        similarities = queries.new_full((len(queries), self._max_group_size), -torch.inf)
        queries_by_group = groups.argsort().split(groups.bincount().tolist())
        for query_indices, multiply in zip(queries_by_group, self._group_multipliers, strict=False):
            if len(query_indices):
                products = multiply(queries.index_select(0, query_indices))
                similarities[:, : products.shape[1]].index_copy_(0, query_indices, products)
        return first_rows, similarities


def _select_top_values(values: Tensor, limit: int) -> Tensor:
    """Return each row's `limit` largest values, unsorted."""
    if values.shape[1] <= limit:
        return values
    if limit == 1:
        return values.amax(1, keepdim=True)
    if values.is_cpu:
        return torch.from_numpy(np.partition(values.numpy(), -limit)[:, -limit:])
    return values.topk(limit, sorted=False).values


def _rank_top_columns(values: Tensor, limit: int) -> Tensor:
    """Return the columns of each row's `limit` largest float32 values, in descending order.

    Each value becomes an int64 sort key whose low 32 bits are its column, so that ties go to the lower column.
    """
    bits = (values + 0.0).view(torch.int32)  # adding 0 turns -0 into 0
    sort_keys = (bits >> 31).bitwise_and_(2**31 - 1).bitwise_xor_(bits).bitwise_not_().long()
    sort_keys.bitwise_left_shift_(32).add_(torch.arange(values.shape[1], device=values.device))
    if sort_keys.is_cpu:  # NumPy's vectorized partition is several times as fast as topk
        sort_keys.numpy().partition(limit - 1)
        smallest_keys = torch.from_numpy(np.sort(sort_keys.numpy()[:, :limit]))
    else:
        smallest_keys = sort_keys.topk(limit, largest=False).values
    return smallest_keys & (2**32 - 1)
