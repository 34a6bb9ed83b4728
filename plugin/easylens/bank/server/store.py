"""A bank's store as collections of a Qdrant server: `NAME.log`, `NAME.blobs` and one `NAME.vectors-WIDTH` per width."""

import base64
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
from qdrant_client import models

from easylens.bank.index import Index
from easylens.bank.parts import CorruptionError, TableSpec
from easylens.bank.schema import Arrays, Points
from easylens.bank.server.address import Address
from easylens.bank.server.connection import CollectionNotFoundError, Connection
from easylens.bank.server.remote import (
    COLUMNS_KEY,
    FILTER_KEY,
    MAX_POINTS_PER_REQUEST,
    PART_KEY,
    RemoteTable,
    VerifiedTable,
    build_payloads,
    build_point_ids,
)
from easylens.bank.server.transport import Transport, build_match_condition, choose_transport
from easylens.errors import BankError, BankUnavailableError

MIN_SERVER_VERSION = (1, 17)  # older servers ignore `insert_only`, and would overwrite log entries
MAX_REPLICA_COUNT = 3
BLOB_CHUNK_BYTES = 2**19  # per point
MAX_BLOB_CHUNK_COUNT = 2**16
BLOB_CHUNKS_PER_REQUEST = 8
PARTS_PER_DELETE = 256
QUORUM_WINDOW = 8  # log entries to read with a quorum, on each side of one replica's latest entry
# Backup entries are points of the blobs collection. Their ids descend, so that a scroll returns the latest first.
BACKUP_ENTRY_IDS = range(2**53, 2**52, -1)
# Despite the names, QUORUM reads from a majority of the replicas, and MAJORITY needs all of them.
QUORUM = models.ReadConsistencyType.QUORUM
KEYWORD_INDEX = models.KeywordIndexParams(type=models.KeywordIndexType.KEYWORD)
INTEGER_INDEX = models.IntegerIndexParams(type=models.IntegerIndexType.INTEGER, lookup=False, range=True)


class ServerStore:
    """Implements `Store` on a Qdrant server."""

    grace_seconds = 30.0  # readers have no write access, so they can't register the parts that they use
    searches_parts = True

    def __init__(self, location: str) -> None:
        address = Address.parse(location)
        self.location = f"{address.url}/{address.bank_name}"
        self._log_collection = f"{address.bank_name}.log"
        self._blob_collection = f"{address.bank_name}.blobs"
        self._vector_collection_prefix = f"{address.bank_name}.vectors-"
        self._connection = Connection(address)
        self._client = self._connection.client
        self._send_request = self._connection.send_request
        self._transport: Transport | None = None
        self._transport_lock = threading.Lock()
        self._is_version_checked = False

    @property
    def transport(self) -> Transport:
        with self._transport_lock:
            self._transport = self._transport or choose_transport(self._connection)
            return self._transport

    def create_layout(self) -> None:
        self._check_server_version()
        self._ensure_collection(self._blob_collection, None, {PART_KEY: KEYWORD_INDEX})
        self._ensure_collection(self._log_collection, None, {"entry": INTEGER_INDEX})

    def get_latest_entry(self) -> tuple[int, bytes] | None:
        order = models.OrderBy(key="entry", direction=models.Direction.DESC)
        scroll = partial(self._client.scroll, self._log_collection, limit=1, order_by=order, with_payload=False)
        try:
            points, _ = self._send_request(scroll)
        except CollectionNotFoundError:
            return None
        except BankError as error:
            if "No range index" not in str(error):  # a new bank's collection is created before its payload index
                raise
            points = []
        return self._find_quorum_entry(int(points[0].id) if points else 0)

    def append_entry(self, entry_number: int, data: bytes) -> bool:
        self._check_server_version()
        point = models.PointStruct(id=entry_number, vector={}, payload={"entry": entry_number, "state": data.decode()})
        self._connection.send_write(
            lambda: self._client.upsert(
                self._log_collection,
                [point],
                update_mode=models.UpdateMode.INSERT_ONLY,
                ordering=models.WriteOrdering.STRONG,
            )
        )
        stored_entries = self._read_entries([entry_number])
        if not stored_entries:
            raise BankUnavailableError(
                f"The replicas of {self.location} don't agree on its log entry {entry_number} yet."
            )
        return stored_entries[entry_number] == data  # a rejected insert also reports success

    def get_latest_backup_entry(self) -> tuple[int, bytes] | None:
        scroll = partial(
            self._client.scroll, self._blob_collection, limit=1, offset=BACKUP_ENTRY_IDS[-1], with_payload=["state"]
        )
        try:
            points, _ = self._send_request(scroll)
        except CollectionNotFoundError:
            return None
        if not (points and _is_backup_entry_id(points[0].id)):
            return None
        return BACKUP_ENTRY_IDS.index(int(points[0].id)), str((points[0].payload or {}).get("state")).encode()

    def put_backup_entry(self, entry_number: int, data: bytes) -> None:
        point = models.PointStruct(id=BACKUP_ENTRY_IDS[entry_number], vector={}, payload={"state": data.decode()})
        self._connection.send_write(partial(self._client.upsert, self._blob_collection, [point]))

    def put_blob(self, name: str, data: bytes) -> None:
        chunks = [
            base64.b64encode(data[start : start + BLOB_CHUNK_BYTES]).decode()
            for start in range(0, len(data) or 1, BLOB_CHUNK_BYTES)
        ]
        points = [
            models.PointStruct(id=point_id, vector={}, payload={PART_KEY: name, "chunks": len(chunks), "data": chunk})
            for point_id, chunk in zip(build_point_ids(name, range(len(chunks))), chunks, strict=True)
        ]
        batch_size = min(BLOB_CHUNKS_PER_REQUEST, self._connection.get_limits(self._blob_collection).max_written_points)
        for batch in batched(points, batch_size, strict=False):
            self._connection.send_write(partial(self._client.upsert, self._blob_collection, list(batch)))

    def get_blob(self, name: str) -> bytes:
        try:
            [first_id] = build_point_ids(name, [0])
            payloads = self._read_payloads(self._blob_collection, [first_id])
            ids = build_point_ids(name, range(min(payloads[first_id]["chunks"], MAX_BLOB_CHUNK_COUNT)))
            for batch in batched(ids[1:], BLOB_CHUNKS_PER_REQUEST, strict=False):
                payloads |= self._read_payloads(self._blob_collection, batch)
            return b"".join(base64.b64decode(payloads[point_id]["data"]) for point_id in ids)
        except KeyError, TypeError, ValueError:
            raise CorruptionError(f"Part {name} of {self.location} is missing or incomplete.") from None

    def put_points(self, name: str, points: Points) -> None:
        if not len(points):
            return
        width = points.vectors.shape[1]
        transport = self.transport
        collection = self._get_vector_collection(width)
        self._ensure_collection(collection, width, {PART_KEY: KEYWORD_INDEX, FILTER_KEY: KEYWORD_INDEX})
        batch_size = min(
            transport.max_floats_per_request // width or 1,
            MAX_POINTS_PER_REQUEST,
            self._connection.get_limits(collection).max_written_points,
        )
        for start in range(0, len(points), batch_size):
            batch = slice(start, start + batch_size)
            rows = range(len(points))[batch]
            payloads = build_payloads(name, points.filter_by, points.columns, rows)
            transport.upsert(collection, build_point_ids(name, rows), points.vectors[batch], payloads)

    def get_vectors(self, name: str, table: TableSpec) -> np.ndarray:
        collection = self._get_vector_collection(table.width)
        remote_table = RemoteTable(self._connection, self.transport, collection, name, table, {})
        vectors = remote_table.get_vectors(np.arange(table.row_count))
        if not table.matches_vectors(vectors):
            raise CorruptionError(f"Part {name} of {self.location} has vectors that don't match its digest.")
        return vectors

    def check_payloads(self, name: str, table: TableSpec, columns: Arrays) -> None:
        rows = range(table.row_count)
        payloads = build_payloads(name, table.filter_by, columns, rows)
        expected = dict(zip(build_point_ids(name, rows), payloads, strict=True))
        actual = {
            point.id: _round_columns_to_float32(point.payload or {})
            for point in self._scroll_points(name, table, with_payload=True)
        }
        counts = {
            "missing": len(expected.keys() - actual.keys()),
            "extra": len(actual.keys() - expected.keys()),
            "with a damaged payload": sum(actual.get(key, payload) != payload for key, payload in expected.items()),
        }
        if problems := ", ".join(f"{count} {problem}" for problem, count in counts.items() if count):
            raise CorruptionError(f"Part {name} of {self.location} should have {table.row_count} points: {problems}.")

    def open_index(self, name: str, table: TableSpec, columns: Arrays, load_vectors: Callable[[], np.ndarray]) -> Index:
        collection = self._get_vector_collection(table.width)
        if table.row_count and self._connection.get_limits(collection).allows_exact_search:
            part_filter = _build_part_filter([name])
            point_count = self._send_request(lambda: self._client.count(collection, part_filter, exact=True)).count
        else:
            point_count = sum(1 for _ in self._scroll_points(name, table, with_payload=False))
        if point_count != table.row_count:
            raise CorruptionError(
                f"Part {name} of {self.location} has {point_count} points, expected {table.row_count}."
            )
        verified_table = VerifiedTable(self._connection, self.transport, collection, name, table, columns)
        return verified_table.set_expected_vectors(load_vectors())

    def pin_parts(self, names: Iterable[str]) -> ServerStore:
        return self

    def list_parts(self) -> set[str]:
        return {name for collection in self._list_part_collections() for name in self._scan_part_names(collection)}

    def delete_parts(self, names: Iterable[str]) -> None:
        sorted_names = sorted(names)
        for collection in self._list_part_collections():
            batch_size = min(PARTS_PER_DELETE, self._connection.get_limits(collection).max_filter_values)
            for batch in batched(sorted_names, batch_size, strict=False):
                self._connection.send_write(partial(self._client.delete, collection, _build_part_filter(batch)))

    def close(self) -> None:
        if self._transport:
            self._transport.close()
        self._client.close()

    def _find_quorum_entry(self, hint: int) -> tuple[int, bytes] | None:
        """Return the latest entry that a majority has. `hint` is from one replica, which may be behind or ahead."""
        entries = self._read_entries(range(hint, hint + QUORUM_WINDOW))
        if not entries:
            entries = self._read_entries(range(max(hint - QUORUM_WINDOW, 0), hint + 1))
        if not entries and hint > QUORUM_WINDOW:
            raise BankUnavailableError(f"The replicas of {self.location} don't agree on its state yet.")
        latest = max(entries.items(), default=None)
        if latest and latest[0] == hint + QUORUM_WINDOW - 1:  # later entries may lie beyond the window
            return self._find_quorum_entry(latest[0])
        return latest

    def _read_entries(self, entry_numbers: Sequence[int]) -> dict[int, bytes]:
        payloads = self._read_payloads(self._log_collection, entry_numbers)
        return {number: str(payload.get("state")).encode() for number, payload in payloads.items()}

    def _read_payloads(self, collection: str, ids: Sequence[int | str]) -> dict[Any, dict[str, Any]]:
        points = self._send_request(lambda: self._client.retrieve(collection, list(ids), consistency=QUORUM))
        return {point.id: point.payload or {} for point in points}

    def _scroll_points(self, name: str, table: TableSpec, with_payload: bool) -> Iterator[models.Record]:
        collection = self._get_vector_collection(table.width)
        part_filter = _build_part_filter([name])
        offset = None
        has_next_page = table.row_count > 0
        while has_next_page:
            limit = self._get_page_size(collection, MAX_POINTS_PER_REQUEST)
            page, offset = self._send_request(
                partial(self._client.scroll, collection, part_filter, limit, offset=offset, with_payload=with_payload)
            )
            yield from page
            has_next_page = offset is not None

    def _scan_part_names(self, collection: str) -> Iterator[str]:
        """Scan ids in order, skipping to the end of each part. This finds even a crashed writer's single point."""
        offset: Any = 0
        limit = self._get_page_size(collection, 32)
        while offset is not None:
            scroll = partial(self._client.scroll, collection, limit=limit, offset=offset, with_payload=[PART_KEY])
            page, offset = self._send_request(scroll)
            if _is_backup_entry_id(offset):
                offset = BACKUP_ENTRY_IDS[0] + 1
            for point in page:
                if _is_backup_entry_id(point.id):
                    continue
                name = str((point.payload or {}).get(PART_KEY))
                first_id, last_id = build_point_ids(name, [0, 2**32 - 1])
                yield name if first_id <= str(point.id) <= last_id else f"point {point.id} of {collection}"
                if offset is not None and first_id <= str(offset) < last_id:
                    offset = last_id

    def _get_page_size(self, collection: str, max_size: int) -> int:
        limits = self._connection.get_limits(collection)
        return min(max_size, limits.max_results, limits.max_read_points)

    def _get_vector_collection(self, width: int) -> str:
        return f"{self._vector_collection_prefix}{width}"

    def _list_part_collections(self) -> list[str]:
        names = sorted(self._connection.list_collections())
        return [self._blob_collection, *(name for name in names if name.startswith(self._vector_collection_prefix))]

    def _ensure_collection(
        self, collection: str, width: int | None, payload_indexes: dict[str, models.PayloadSchemaParams]
    ) -> None:
        """Create a collection and its payload indexes where missing. Safe under races and after a crash."""
        if collection not in self._connection.list_collections():
            try:
                self._create_collection(collection, width)
            except BankError:
                if collection not in self._connection.list_collections():
                    raise
        existing_indexes = self._send_request(lambda: self._client.get_collection(collection)).payload_schema
        for field in sorted(payload_indexes.keys() - existing_indexes.keys()):
            create_index = partial(self._client.create_payload_index, collection, field, payload_indexes[field])
            self._connection.send_write(create_index)

    def _create_collection(self, collection: str, width: int | None) -> None:
        cluster_status = self._send_request(self._client.cluster_status)
        replica_count = min(len(getattr(cluster_status, "peers", [])) or 1, MAX_REPLICA_COUNT)
        # No HNSW graph is ever built, so search is exact. Its `m` stays above 0, as strict mode may require.
        optimizers_config = models.OptimizersConfigDiff(
            indexing_threshold=0,
            default_segment_number=2 if width else 1,
            deleted_threshold=0.01,
            vacuum_min_vector_number=100,
        )
        self._send_request(
            lambda: self._client.create_collection(
                collection,
                models.VectorParams(size=width, distance=models.Distance.DOT) if width else {},
                shard_number=1,
                replication_factor=replica_count,
                write_consistency_factor=replica_count // 2 + 1,
                optimizers_config=optimizers_config,
                wal_config=models.WalConfigDiff(wal_capacity_mb=8),
            )
        )

    def _check_server_version(self) -> None:
        if self._is_version_checked:
            return
        version = self._send_request(self._client.info).version
        if tuple(int(number) for number in version.split(".")[:2]) < MIN_SERVER_VERSION:
            min_version = ".".join(map(str, MIN_SERVER_VERSION))
            raise BankError(f"{self.location} is on Qdrant {version}; writing a bank needs {min_version} or later.")
        self._is_version_checked = True


def _is_backup_entry_id(point_id: object) -> bool:
    return isinstance(point_id, int) and point_id in BACKUP_ENTRY_IDS


def _build_part_filter(part_names: Sequence[str]) -> models.Filter:
    return models.Filter(must=[build_match_condition(PART_KEY, part_names)])


def _round_columns_to_float32(payload: dict[str, Any]) -> dict[str, Any]:
    """Round a payload's floats to float32, since JSON parsers may change the last digit of a float64."""
    with suppress(KeyError, AttributeError):
        columns = {
            name: float(np.float32(value)) if isinstance(value, float) else value
            for name, value in payload[COLUMNS_KEY].items()
        }
        return payload | {COLUMNS_KEY: columns}
    return payload
