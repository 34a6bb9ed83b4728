"""In-process search of a table with Qdrant Edge."""

import errno
import shutil
import tempfile

import numpy as np
import qdrant_edge as edge

from easylens.bank.schema import Points
from easylens.bank.search import Hits, QdrantIndex
from easylens.errors import BankError
from easylens.temporary_directories import create_temporary_directory

UPSERT_BATCH_SIZE = 1024
FILTER_FIELD = "filter_value"
# Disk space to allow in addition to the vectors. Edge uses about 0.2 MB per shard and 220 bytes per point.
SHARD_OVERHEAD_BYTES = 2**22
POINT_OVERHEAD_BYTES = 512


class EdgeIndex(QdrantIndex):
    """An index with a private shard, since Edge allows only one opener per directory.

    The shard's files are deleted as soon as it is built. Its memory maps stay valid, and are released however the
    process ends.
    """

    def __init__(self, points: Points) -> None:
        filter_column = points.columns[points.filter_by] if points.filter_by else None
        super().__init__("A Qdrant Edge shard", len(points), points.vectors.shape[1], filter_column)
        self._vectors = points.vectors
        filter_values = [] if filter_column is None else np.unique(filter_column).tolist()
        self._filters = {
            value: edge.Filter(must=[edge.FieldCondition(FILTER_FIELD, match=edge.MatchValue(value))])
            for value in filter_values
        }
        if len(points):
            try:
                self._shard = _build_shard(points.vectors, filter_column)
            except Exception as error:  # Edge has no exception class of its own
                raise _translate_build_error(error) from error

    def _search(self, queries: np.ndarray, limit: int, filter_values: np.ndarray | None) -> Hits:
        filters = (
            [None] * len(queries)
            if filter_values is None
            else [self._filters[value] for value in filter_values.tolist()]
        )
        requests = [
            edge.QueryRequest(limit, query=edge.Query.Nearest(query.tolist()), filter=query_filter)
            for query, query_filter in zip(queries, filters, strict=True)
        ]
        results = self._shard.query_batch(edge.QueryBatchRequest(requests))
        return Hits(
            counts=np.array([len(result) for result in results]),
            rows=np.array([point.id for result in results for point in result]),
            scores=np.array([point.score for result in results for point in result]),
        )

    def _fetch_vectors(self, rows: np.ndarray) -> np.ndarray:
        return self._vectors[rows]


def _translate_build_error(error: Exception) -> BankError:
    # Edge reports a failed memory map only in its message, as Rust's "(os error N)".
    if isinstance(error, MemoryError) or f"(os error {errno.ENOMEM})" in str(error):
        return BankError(
            f"Can't build a search index: out of memory or address space ({error}). "
            "Raise the process's limits on memory and on address space (`ulimit -v`)."
        )
    return BankError(
        f"Can't build a search index under {tempfile.gettempdir()}: {error}. "
        "Set TMPDIR to a writable directory with enough free space for the bank."
    )


def _build_shard(vectors: np.ndarray, filter_column: np.ndarray | None) -> edge.EdgeShard:
    config = edge.EdgeConfig(edge.EdgeVectorParams(vectors.shape[1], edge.Distance.Dot), wal_enabled=False)
    with create_temporary_directory() as directory:
        # Edge writes through memory maps, so a full disk would kill the process with SIGBUS.
        required_bytes = SHARD_OVERHEAD_BYTES + POINT_OVERHEAD_BYTES * len(vectors) + 2 * vectors.nbytes
        free_bytes = shutil.disk_usage(directory).free
        if free_bytes < required_bytes:
            raise OSError(f"it needs {required_bytes / 1e6:,.0f} MB, and the disk has {free_bytes / 1e6:,.1f} MB free")
        shard = edge.EdgeShard.create(str(directory), config)
        if filter_column is not None:
            shard.update(edge.UpdateOperation.create_field_index(FILTER_FIELD, edge.PayloadSchemaType.Integer))
        for start in range(0, len(vectors), UPSERT_BATCH_SIZE):
            batch = [
                edge.Point(row, vector, None if filter_column is None else {FILTER_FIELD: int(filter_column[row])})
                for row, vector in enumerate(vectors[start : start + UPSERT_BATCH_SIZE].tolist(), start)
            ]
            shard.update(edge.UpdateOperation.upsert_points(batch))
        shard.flush()
    return shard
