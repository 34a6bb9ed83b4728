"""The vector search interface. Tagging and amplifying access a table of points only through it."""

from typing import NamedTuple, Protocol

import numpy as np


class Neighbors(NamedTuple):
    """Search results by descending similarity, then by row. Padded with row -1 and similarity -inf."""

    rows: np.ndarray  # [queries, limit] int64
    similarity: np.ndarray  # [queries, limit] float32


class Index(Protocol):
    """One table of one version, searched by Qdrant. Thread-safe."""

    def find_nearest(self, queries: np.ndarray, limit: int, filter_values: np.ndarray | None = None) -> Neighbors:
        """Return the exact `limit` nearest points of each query, by dot product.

        Args:
            queries: [queries, width].
            limit: The number of neighbors per query.
            filter_values: [queries]. Query `i` matches only points whose filter column equals `filter_values[i]`.
        """

    def get_vectors(self, rows: np.ndarray) -> np.ndarray:
        """Return the stored vectors, [rows, width]."""
