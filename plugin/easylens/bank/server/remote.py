"""A table's points on a server: their ids and payloads, and searching and fetching them."""

import hashlib
import math
import zlib
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from easylens.bank.index import Neighbors
from easylens.bank.parts import CorruptionError, TableSpec
from easylens.bank.schema import Arrays
from easylens.bank.search import Hits, QdrantIndex
from easylens.bank.server.connection import Connection
from easylens.bank.server.transport import SearchRequest, SearchResponse, Transport

MAX_POINTS_PER_REQUEST = 4096  # regardless of the vector width
SAMPLED_VALUE_COUNT = 2**13  # floats fetched and verified after each search
# Stored payload keys.
PART_KEY = "part"
COLUMNS_KEY = "columns"
FILTER_KEY = "among"


def build_point_ids(part_name: str, rows: Iterable[int]) -> list[str]:
    """Return UUIDs of 96 bits from `part_name` and 32 from the row, so that a part's ids are contiguous."""
    prefix = _build_id_prefix(part_name)
    return [f"{prefix}{row:08x}" for row in rows]


def build_payloads(part_name: str, filter_by: str | None, columns: Arrays, rows: range) -> list[dict[str, Any]]:
    """Return the payloads of `rows`, without non-finite values.

    `FILTER_KEY` combines the part name and the filter value, so a search's cost doesn't grow with the version count.
    """
    column_values = {name: column[rows.start : rows.stop].tolist() for name, column in columns.items()}
    payloads = []
    for offset in range(len(rows)):
        row_values = {name: values[offset] for name, values in column_values.items() if math.isfinite(values[offset])}
        payload: dict[str, Any] = {PART_KEY: part_name, COLUMNS_KEY: row_values}
        if filter_by:
            payload[FILTER_KEY] = f"{part_name}={column_values[filter_by][offset]}"
        payloads.append(payload)
    return payloads


class RemoteTable(QdrantIndex):
    """An index of one part in a server's collection."""

    def __init__(
        self,
        connection: Connection,
        transport: Transport,
        collection: str,
        part_name: str,
        table: TableSpec,
        columns: Arrays,
    ) -> None:
        label = f"Part {part_name} in {collection} at {connection.address.url}"
        super().__init__(label, table.row_count, table.width, columns.get(table.filter_by or ""))
        self._connection = connection
        self._transport = transport
        self._collection = collection
        self._part_name = part_name
        self._max_batch_size = min(transport.max_floats_per_request // max(table.width, 1) or 1, MAX_POINTS_PER_REQUEST)

    def _search(self, queries: np.ndarray, limit: int, filter_values: np.ndarray | None) -> Hits:
        limits = self._connection.get_limits(self._collection)
        if filter_values is None:
            field, values = PART_KEY, [self._part_name] * len(queries)
        else:
            field, values = FILTER_KEY, [f"{self._part_name}={value}" for value in filter_values.tolist()]
        batch_size = min(self._max_batch_size, limits.max_queries)
        page_size = min(limit, limits.max_results)
        combined = SearchResponse([], [], [])
        for start in range(0, len(queries), batch_size):
            batch = slice(start, start + batch_size)
            request = SearchRequest(queries[batch], field, values[batch], page_size, limits.allows_exact_search)
            response = self._transport.search(self._collection, request)
            if limit > limits.max_results:
                response = self._fetch_remaining_pages(request, response, limit)
            combined.extend(response)
        return Hits(np.array(combined.counts), self._parse_rows(combined.ids), np.array(combined.scores))

    def _fetch_remaining_pages(self, request: SearchRequest, first_page: SearchResponse, limit: int) -> SearchResponse:
        """Page past strict mode's result limit by excluding the ids seen. Offsets could skip or repeat tied points."""
        combined = SearchResponse([], [], [])
        start = 0
        for query_index, count in enumerate(first_page.counts):
            ids = first_page.ids[start : start + count]
            scores = first_page.scores[start : start + count]
            start += count
            while count == request.limit and len(ids) < limit:
                page_request = request._replace(
                    queries=request.queries[query_index : query_index + 1],
                    values=[request.values[query_index]],
                    excluded_ids=ids,
                )
                page = self._transport.search(self._collection, page_request)
                count, ids, scores = page.counts[0], ids + page.ids, scores + page.scores
            combined.extend(SearchResponse([min(len(ids), limit)], ids[:limit], scores[:limit]))
        return combined

    def _parse_rows(self, ids: list[str]) -> np.ndarray:
        """Return the rows that point ids encode, and raise if an id doesn't belong to this table."""
        hex_digits = "".join(ids).replace(_build_id_prefix(self._part_name), "")
        if len(hex_digits) == 8 * len(ids):
            rows = np.frombuffer(bytes.fromhex(hex_digits), ">u4")
            if (rows < self._row_count).all():
                return rows
        raise CorruptionError(f"{self._label} has extra points.")

    def _fetch_vectors(self, rows: np.ndarray) -> np.ndarray:
        vectors = np.empty((len(rows), self._width), np.float32)
        batch_size = min(self._max_batch_size, self._connection.get_limits(self._collection).max_read_points)
        for start in range(0, len(rows), batch_size):
            ids = build_point_ids(self._part_name, rows[start : start + batch_size].tolist())
            vectors_by_id = self._transport.fetch_vectors(self._collection, ids)
            if len(vectors_by_id) != len(ids) or any(len(vector) != self._width for vector in vectors_by_id.values()):
                raise CorruptionError(f"{self._label} has missing points.")
            vectors[start : start + batch_size] = [vectors_by_id[point_id] for point_id in ids]
        return vectors


class VerifiedTable(RemoteTable):
    """A remote table that detects changes to the server's vectors.

    It verifies every vector that it fetches against a per-row checksum. A search returns no vectors, so each search
    is followed by a fetch of evenly spaced rows, at an offset that rotates.
    """

    def set_expected_vectors(self, vectors: np.ndarray) -> Self:
        """Record the checksums of `vectors`, which must have been verified against the table's digest."""
        self._checksums = _compute_row_checksums(vectors)
        self._sample_stride = min(math.ceil(vectors.size / SAMPLED_VALUE_COUNT), len(vectors))
        self._sample_offset = 0
        return self

    def find_nearest(self, queries: np.ndarray, limit: int, filter_values: np.ndarray | None = None) -> Neighbors:
        neighbors = super().find_nearest(queries, limit, filter_values)
        if self._sample_stride:
            self._fetch_vectors(np.arange(self._sample_offset, self._row_count, self._sample_stride))
            # A failed check leaves the offset unchanged, so every later search fails too.
            self._sample_offset = (self._sample_offset + 1) % self._sample_stride
        return neighbors

    def _fetch_vectors(self, rows: np.ndarray) -> np.ndarray:
        vectors = super()._fetch_vectors(rows)
        if not np.array_equal(_compute_row_checksums(vectors), self._checksums[rows]):
            raise CorruptionError(f"{self._label} has vectors that have changed since it was opened.")
        return vectors


def _compute_row_checksums(vectors: np.ndarray) -> np.ndarray:
    return np.fromiter((zlib.crc32(row.data) for row in vectors), np.uint32, len(vectors))


def _build_id_prefix(part_name: str) -> str:
    digits = hashlib.sha256(part_name.encode()).hexdigest()
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:24]}"
