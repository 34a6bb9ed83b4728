"""The requests that carry vectors, over gRPC if it is reachable and otherwise over REST."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, cast

import grpc
import numpy as np
from qdrant_client import grpc as messages
from qdrant_client import models
from qdrant_client.conversions.conversion import payload_to_grpc

from easylens.bank.server.connection import Connection

PROBE_TIMEOUT_SECONDS = 3


class SearchRequest(NamedTuple):
    """A batch of queries. Query `i` matches the points whose payload `field` equals `values[i]`."""

    queries: np.ndarray  # [queries, width]
    field: str
    values: Sequence[str]
    limit: int
    exact: bool
    excluded_ids: Sequence[str] = ()


class SearchResponse(NamedTuple):
    """The concatenated results of a batch of queries."""

    counts: list[int]  # per query
    ids: list[str]
    scores: list[float]

    def extend(self, other: SearchResponse) -> None:
        self.counts.extend(other.counts)
        self.ids.extend(other.ids)
        self.scores.extend(other.scores)


class Transport(Protocol):
    max_floats_per_request: int

    def search(self, collection: str, request: SearchRequest) -> SearchResponse: ...

    def upsert(self, collection: str, ids: list[str], vectors: np.ndarray, payloads: list[dict[str, Any]]) -> None: ...

    def fetch_vectors(self, collection: str, ids: list[str]) -> dict[str, np.ndarray]: ...

    def close(self) -> None: ...


def choose_transport(connection: Connection) -> Transport:
    """Return a gRPC transport if the gRPC port belongs to the same server as the REST port, or else a REST one."""
    if connection.address.grpc_target:
        transport = GrpcTransport(connection)
        # The port could belong to another Qdrant, so compare collections. A writer may add one between the requests.
        rest_collections = connection.list_collections()
        grpc_collections = transport.list_collections()
        if grpc_collections is not None and rest_collections <= grpc_collections <= connection.list_collections():
            return transport
        transport.close()
        connection.list_collections()  # raises if the probe failed because of an outage
    return RestTransport(connection)


class GrpcTransport:
    """Uses the generated stubs directly, since the client's conversions take longer than a search."""

    max_floats_per_request = 2**20

    def __init__(self, connection: Connection) -> None:
        address = connection.address
        options = [
            ("grpc.max_send_message_length", -1),
            ("grpc.max_receive_message_length", -1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 500),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", int(not address.is_loopback)),
        ]
        if address.tls:
            credentials = grpc.ssl_channel_credentials(address.ca_file.read_bytes() if address.ca_file else None)
            self._channel = grpc.secure_channel(address.grpc_target, credentials, options)
        else:
            self._channel = grpc.insecure_channel(address.grpc_target, options)
        self._connection = connection
        self._points_stub = messages.PointsStub(self._channel)
        self._metadata = tuple(address.headers.items())

    def list_collections(self) -> set[str] | None:
        """Return the collection names, or None if no Qdrant responds. The key is sent only if the port requires it."""
        stub = messages.CollectionsStub(self._channel)
        for metadata in ((), self._metadata):
            try:
                response = stub.List(
                    messages.ListCollectionsRequest(), timeout=PROBE_TIMEOUT_SECONDS, metadata=metadata
                )
                return {collection.name for collection in response.collections}
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNAUTHENTICATED:
                    break
        return None

    def search(self, collection: str, request: SearchRequest) -> SearchResponse:
        batch = messages.QueryBatchPoints(collection_name=collection)
        template = messages.QueryPoints(collection_name=collection, limit=request.limit)
        template.params.exact = request.exact
        template.filter.must.add().field.key = request.field
        if request.excluded_ids:
            template.filter.must_not.add().has_id.has_id.extend(_build_grpc_ids(request.excluded_ids))
        for value, vector in zip(request.values, _serialize_vectors(request.queries), strict=True):
            query = batch.query_points.add()
            query.CopyFrom(template)
            query.filter.must[0].field.match.keyword = value
            query.query.nearest.dense.MergeFromString(vector)
        results = [response.result for response in self._send_request(self._points_stub.QueryBatch, batch).result]
        points = [point for result in results for point in result]
        return SearchResponse(
            counts=[len(result) for result in results],
            ids=[point.id.uuid for point in points],
            scores=[point.score for point in points],
        )

    def upsert(self, collection: str, ids: list[str], vectors: np.ndarray, payloads: list[dict[str, Any]]) -> None:
        request = messages.UpsertPoints(collection_name=collection, wait=True)
        for point_id, vector, payload in zip(_build_grpc_ids(ids), _serialize_vectors(vectors), payloads, strict=True):
            point = request.points.add(id=point_id, payload=payload_to_grpc(payload))
            point.vectors.vector.dense.MergeFromString(vector)
        status = self._send_request(self._points_stub.Upsert, request).result.status
        self._connection.check_write_completed(status == messages.UpdateStatus.Completed)

    def fetch_vectors(self, collection: str, ids: list[str]) -> dict[str, np.ndarray]:
        request = messages.GetPoints(
            collection_name=collection,
            ids=_build_grpc_ids(ids),
            with_payload=messages.WithPayloadSelector(enable=False),
            with_vectors=messages.WithVectorsSelector(enable=True),
        )
        points = self._send_request(self._points_stub.Get, request).result
        return {point.id.uuid: _deserialize_vector(point.vectors.vector.dense) for point in points}

    def close(self) -> None:
        self._channel.close()

    def _send_request(self, method: Any, request: Any) -> Any:
        timeout_seconds = self._connection.address.timeout_seconds
        return self._connection.send_request(lambda: method(request, timeout=timeout_seconds, metadata=self._metadata))


class RestTransport:
    max_floats_per_request = 2**18  # about 5 MB of JSON; the server's default limit is 32 MB

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._client = connection.client

    def search(self, collection: str, request: SearchRequest) -> SearchResponse:
        exclusions: list[models.Condition] | None = (
            [models.HasIdCondition(has_id=list(request.excluded_ids))] if request.excluded_ids else None
        )
        batch = [
            models.QueryRequest(
                query=models.NearestQuery(nearest=vector),
                filter=models.Filter(must=[build_match_condition(request.field, [value])], must_not=exclusions),
                limit=request.limit,
                params=models.SearchParams(exact=request.exact),
            )
            for value, vector in zip(request.values, request.queries.tolist(), strict=True)
        ]
        results = self._connection.send_request(lambda: self._client.query_batch_points(collection, batch))
        points = [point for result in results for point in result.points]
        return SearchResponse(
            counts=[len(result.points) for result in results],
            ids=[str(point.id) for point in points],
            scores=[point.score for point in points],
        )

    def upsert(self, collection: str, ids: list[str], vectors: np.ndarray, payloads: list[dict[str, Any]]) -> None:
        batch = models.Batch(ids=list(ids), vectors=vectors.tolist(), payloads=list(payloads))
        self._connection.send_write(lambda: self._client.upsert(collection, batch, wait=True))

    def fetch_vectors(self, collection: str, ids: list[str]) -> dict[str, np.ndarray]:
        points = self._connection.send_request(
            lambda: self._client.retrieve(collection, ids, with_payload=False, with_vectors=True)
        )
        return {str(point.id): np.array(cast(list[float], point.vector or []), np.float32) for point in points}

    def close(self) -> None:
        """Do nothing: the connection owns the client."""


def build_match_condition(field: str, values: Sequence[str]) -> models.FieldCondition:
    match = models.MatchValue(value=values[0]) if len(values) == 1 else models.MatchAny(any=list(values))
    return models.FieldCondition(key=field, match=match)


def _build_grpc_ids(ids: Sequence[str]) -> list[Any]:
    return [messages.PointId(uuid=point_id) for point_id in ids]


def _serialize_vectors(vectors: np.ndarray) -> list[bytes]:
    """Serialize each row as a DenseVector message: a header and the raw floats. This avoids creating Python floats."""
    width = vectors.shape[1]
    header = messages.DenseVector(data=[0.0] * width).SerializeToString()[: -4 * width]
    return [header + row.tobytes() for row in vectors.astype("<f4", copy=False)]


def _deserialize_vector(dense_vector: Any) -> np.ndarray:
    data = dense_vector.SerializeToString()
    return np.frombuffer(data, "<f4", offset=len(data) - 4 * len(dense_vector.data))
