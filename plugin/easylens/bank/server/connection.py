"""Requests to a Qdrant server: bounded retries, translation of its errors, and its strict mode limits."""

import json
import random
import re
import ssl
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple

import grpc
import httpx
from qdrant_client import QdrantClient, models
from qdrant_client.common.client_exceptions import QdrantException
from qdrant_client.http.exceptions import ResponseHandlingException, UnexpectedResponse

from easylens.bank.parts import CorruptionError
from easylens.bank.server.address import Address
from easylens.errors import BankError, BankUnavailableError, InputError

RETRY_DELAYS_SECONDS = (0.1, 0.3, 0.9)  # before the second, third and fourth attempt
RATE_LIMIT_TIMEOUT_SECONDS = 120  # Qdrant's rate limits are per minute
UNLIMITED = 2**31
HTTP_STATUS_BY_GRPC_CODE = {
    grpc.StatusCode.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    grpc.StatusCode.PERMISSION_DENIED: HTTPStatus.FORBIDDEN,
    grpc.StatusCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    grpc.StatusCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    grpc.StatusCode.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
}
# Qdrant reports errors as JSON, except for these authentication errors.
AUTH_ERROR_PATTERN = re.compile(
    r"Must provide an API key.*|Invalid (API key or )?JWT.*|(Expired|Immature|Invalid)[A-Z]\w+"
)
DISK_FULL_MESSAGES = ("No space left", "Disk usage is at", "Not enough space")
# The client parses every successful response as JSON, and asserts that it has a result.
PARSE_ERRORS = (json.JSONDecodeError, UnicodeDecodeError, AssertionError)
REQUEST_ERRORS = (grpc.RpcError, UnexpectedResponse, ResponseHandlingException, QdrantException, *PARSE_ERRORS)


class RequestFailure(NamedTuple):
    """A failed gRPC or REST request."""

    status: int  # as an HTTP status
    detail: str
    from_other_service: bool = False  # the response came from a proxy or another service, not from Qdrant


class CollectionNotFoundError(CorruptionError):
    """The server has no collection with the requested name."""


class RequestLimits(NamedTuple):
    """What strict mode allows in one request."""

    max_results: int  # of a query or a scroll
    max_queries: int
    max_read_points: int
    max_written_points: int
    max_filter_values: int  # in one condition
    allows_exact_search: bool

    @classmethod
    def from_strict_mode(cls, config: models.StrictModeConfigOutput | None) -> RequestLimits:
        if config is None or not config.enabled:
            config = models.StrictModeConfigOutput()
        # A request must cost less than the per-minute rate limit, and filters add to its cost.
        read_budget = (config.read_rate_limit or UNLIMITED) // 8 or 1
        write_budget = (config.write_rate_limit or UNLIMITED) // 8 or 1
        return cls(
            max_results=config.max_query_limit or UNLIMITED,
            max_queries=min(config.search_max_batchsize or UNLIMITED, read_budget),
            max_read_points=read_budget,
            max_written_points=min(config.upsert_max_batchsize or UNLIMITED, write_budget),
            max_filter_values=config.condition_max_size or UNLIMITED,
            allows_exact_search=config.search_allow_exact is not False,
        )


class Connection:
    """A REST client, and the retry policy of both REST and gRPC requests."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._limits_by_collection: dict[str, RequestLimits] = {}
        try:
            verify = ssl.create_default_context(cafile=address.ca_file) if address.ca_file else address.tls
        except OSError as error:
            raise InputError(f"EASYLENS_CA_FILE, {address.ca_file}, can't be used: {error}") from error
        self.client = QdrantClient(
            address.url,
            port=None,
            headers=address.headers,
            timeout=address.timeout_seconds,
            check_compatibility=False,
            cloud_inference=True,  # skips the client's scan of every request for text to embed
            verify=verify,
            trust_env=not address.is_loopback,  # a proxy would take the key off this machine
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
        )

    def send_request[T](self, request: Callable[[], T]) -> T:
        """Call `request`, which must be idempotent. Retry transient failures, and raise any other as a `BankError`."""
        start_time = time.monotonic()
        retry_delays = iter(RETRY_DELAYS_SECONDS)
        while True:
            try:
                return request()
            except REQUEST_ERRORS as request_error:
                failure = _parse_failure(request_error)
            error = self._build_error(*failure)
            elapsed_seconds = time.monotonic() - start_time
            if failure.status == HTTPStatus.TOO_MANY_REQUESTS and elapsed_seconds < RATE_LIMIT_TIMEOUT_SECONDS:
                delay_seconds = min(0.5 + elapsed_seconds / 2, 10)
            elif isinstance(error, BankUnavailableError) and elapsed_seconds < self.address.timeout_seconds:
                delay_seconds = next(retry_delays, 0)
            else:
                delay_seconds = 0
            if not delay_seconds:
                self._limits_by_collection = {}  # the limits may have changed
                raise error
            time.sleep(delay_seconds * random.uniform(0.75, 1.25))

    def send_write(self, request: Callable[[], models.UpdateResult]) -> None:
        """Send a write request, and raise unless the server has applied it."""
        self.check_write_completed(self.send_request(request).status == models.UpdateStatus.COMPLETED)

    def check_write_completed(self, completed: bool) -> None:
        if not completed:
            raise self._build_error(HTTPStatus.REQUEST_TIMEOUT, "it accepted a write but didn't apply it in time")

    def get_limits(self, collection: str) -> RequestLimits:
        cached_limits = self._limits_by_collection  # another thread may replace the attribute
        if collection not in cached_limits:
            config = self.send_request(lambda: self.client.get_collection(collection)).config
            cached_limits[collection] = RequestLimits.from_strict_mode(config.strict_mode_config)
        return cached_limits[collection]

    def list_collections(self) -> set[str]:
        return {collection.name for collection in self.send_request(self.client.get_collections).collections}

    def _build_error(self, status: int, detail: str, from_other_service: bool = False) -> BankError:
        """Return an error that tells the user what to do. The API key is redacted from `detail`."""
        server = f"The server at {self.address.url}"
        api_key = self.address.api_key
        if api_key:
            detail = detail.replace(api_key, "<key>")
        detail = " ".join(detail.split()).rstrip(".")[:400]
        if from_other_service:
            return BankUnavailableError(
                f"{server} is unavailable: something other than Qdrant answered, with status {status} and "
                f"{detail[:120]!r}. Check the URL, and any proxy in front of Qdrant and the key that it requires."
            )
        if detail == "ExpiredSignature":
            return BankUnavailableError(f"{server} is unavailable to this process: QDRANT_API_KEY has expired.")
        if any(message in detail for message in DISK_FULL_MESSAGES):
            return BankError(
                f"{server} can't store more: its disk is full. Free some space, then run this again. ({detail})"
            )
        if "CERTIFICATE_VERIFY_FAILED" in detail:
            return BankError(
                f"{server} has an untrusted certificate. If it is your own, "
                f"set EASYLENS_CA_FILE to the certificate of its authority. ({detail})"
            )
        if status == HTTPStatus.UNAUTHORIZED or AUTH_ERROR_PATTERN.fullmatch(detail):
            reason = "rejected QDRANT_API_KEY" if api_key else "needs a key in QDRANT_API_KEY"
            return BankError(f"{server} {reason}.")
        if status == HTTPStatus.FORBIDDEN and "Access to collection" in detail:
            bank_name = self.address.bank_name
            return BankError(
                f"{server} denies QDRANT_API_KEY access to part of the bank. The key needs the collections "
                f"{bank_name}.log, {bank_name}.blobs and every {bank_name}.vectors-WIDTH. ({detail})"
            )
        if status == HTTPStatus.FORBIDDEN:
            return BankError(
                f"{server} doesn't allow this with QDRANT_API_KEY. "
                f"Changing a bank needs the write key, not the read-only one. ({detail})"
            )
        if status == HTTPStatus.NOT_FOUND:
            return CollectionNotFoundError(f"{server} lacks a collection of the bank ({detail}).")
        if status >= 500 or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS):
            return BankUnavailableError(f"{server} is unavailable: {detail}.")
        return BankError(f"{server} refused a request: {detail}.")


def _parse_failure(error: Exception) -> RequestFailure:
    """Convert an exception of either protocol to an HTTP status and the server's message."""
    if isinstance(error, grpc.RpcError):
        status: int = HTTP_STATUS_BY_GRPC_CODE.get(error.code(), HTTPStatus.SERVICE_UNAVAILABLE)
        detail = error.details() or error.code().name
        return RequestFailure(status, detail, from_other_service="http2 header with status" in detail)
    if isinstance(error, UnexpectedResponse):
        status = error.status_code or HTTPStatus.SERVICE_UNAVAILABLE
        try:
            return RequestFailure(status, str(error.structured()["status"]["error"]))
        except ValueError, KeyError, TypeError:
            detail = error.content.decode(errors="replace") or error.reason_phrase
            return RequestFailure(status, detail, from_other_service=not AUTH_ERROR_PATTERN.fullmatch(detail))
    if isinstance(error, ResponseHandlingException):
        return RequestFailure(HTTPStatus.SERVICE_UNAVAILABLE, str(error.source) or type(error.source).__name__)
    if isinstance(error, QdrantException):
        return RequestFailure(HTTPStatus.TOO_MANY_REQUESTS, str(error))
    return RequestFailure(HTTPStatus.OK, "a page with no result", from_other_service=True)
