"""Search logic shared by Qdrant Edge and the server: validation, padding, and deterministic tie-breaking by row."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from easylens.bank.index import Neighbors
from easylens.bank.parts import CorruptionError
from easylens.errors import InputError

TIE_SEARCH_GROWTH = 8  # factor by which the search limit grows while a tie extends past it


class Hits(NamedTuple):
    """The concatenated results of a batch of queries."""

    counts: np.ndarray  # [queries]
    rows: np.ndarray  # [hits]
    scores: np.ndarray  # [hits]


class QdrantIndex(ABC):
    """Implements `Index` on two primitives. `label` identifies the table in error messages."""

    def __init__(self, label: str, row_count: int, width: int, filter_column: np.ndarray | None) -> None:
        self._label = label
        self._row_count = row_count
        self._width = width
        self._sorted_filter_column = None if filter_column is None else np.sort(filter_column)

    @abstractmethod
    def _search(self, queries: np.ndarray, limit: int, filter_values: np.ndarray | None) -> Hits: ...

    @abstractmethod
    def _fetch_vectors(self, rows: np.ndarray) -> np.ndarray: ...

    def find_nearest(self, queries: np.ndarray, limit: int, filter_values: np.ndarray | None = None) -> Neighbors:
        queries = np.ascontiguousarray(queries, np.float32)
        if queries.ndim != 2 or queries.shape[1] != self._width or not np.isfinite(queries).all():
            raise InputError(f"queries must be finite and have shape (n, {self._width}), got shape {queries.shape}.")
        filter_values = None if filter_values is None else np.asarray(filter_values, np.int64)
        match_counts = self._count_matches(len(queries), filter_values)
        neighbors = _create_empty_neighbors(len(queries), limit)
        pending = np.flatnonzero((match_counts > 0) & (limit > 0))  # query indices
        if filter_values is not None:  # Qdrant shares work between consecutive queries with equal filters
            pending = pending[np.argsort(filter_values[pending], kind="stable")]
        # Qdrant truncates a tie arbitrarily, so search past `limit` until the score drops.
        search_limit = limit + 1
        while len(pending):
            pending_filter_values = None if filter_values is None else filter_values[pending]
            hits = self._search(queries[pending], search_limit, pending_filter_values)
            if not np.array_equal(hits.counts, np.minimum(match_counts[pending], search_limit)):
                raise CorruptionError(f"{self._label} returned the wrong number of points for a search.")
            rows, similarity = _rank_hits(hits, search_limit)
            neighbors.rows[pending] = rows[:, :limit]
            neighbors.similarity[pending] = similarity[:, :limit]
            ends_in_tie = similarity[:, limit - 1] == similarity[:, -1]
            pending = pending[(match_counts[pending] > search_limit) & ends_in_tie]
            search_limit *= TIE_SEARCH_GROWTH
        return neighbors

    def get_vectors(self, rows: np.ndarray) -> np.ndarray:
        unique_rows, inverse = np.unique(np.asarray(rows, np.int64), return_inverse=True)
        if not len(unique_rows):
            return np.empty((0, self._width), np.float32)
        if unique_rows[0] < 0 or unique_rows[-1] >= self._row_count:
            raise IndexError(f"rows must be in [0, {self._row_count}), got {unique_rows[0]} to {unique_rows[-1]}.")
        return self._fetch_vectors(unique_rows)[inverse]

    def _count_matches(self, query_count: int, filter_values: np.ndarray | None) -> np.ndarray:
        """Return the number of points that pass each query's filter, [queries]."""
        if filter_values is None:
            return np.full(query_count, self._row_count)
        column = self._sorted_filter_column
        if column is None:
            raise InputError("filter_values requires a table with a filter column.")
        if filter_values.shape != (query_count,):
            raise InputError(f"filter_values must have shape ({query_count},), got {filter_values.shape}.")
        return np.searchsorted(column, filter_values, "right") - np.searchsorted(column, filter_values, "left")


def _create_empty_neighbors(query_count: int, limit: int) -> Neighbors:
    shape = (query_count, limit)
    return Neighbors(np.full(shape, -1, np.int64), np.full(shape, -np.inf, np.float32))


def _rank_hits(hits: Hits, limit: int) -> Neighbors:
    """Pad each query's hits to `limit`, and sort them by descending score, then by row."""
    rows, similarity = _create_empty_neighbors(len(hits.counts), limit)
    has_hit = np.arange(limit) < hits.counts[:, None]
    rows[has_hit] = hits.rows
    similarity[has_hit] = hits.scores
    order = np.lexsort((rows, -similarity))
    return Neighbors(np.take_along_axis(rows, order, 1), np.take_along_axis(similarity, order, 1))
