"""The ASGI application of the study routes: their key check, their limits and their error responses."""

from collections.abc import Sequence
from http import HTTPStatus
from importlib.metadata import version

from anyio import CapacityLimiter
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from easylens.errors import EasyLensError, InputError
from easylens.private_files import DISK_FULL_ERRNOS
from easylens_service import metrics
from easylens_service.access import is_authorized
from easylens_service.errors import ServiceError
from easylens_service.routes import MAX_JSON_BYTES, router
from easylens_service.runner import StudyService

MAX_SLOW_REQUEST_COUNT = 64  # for files and questions, each of which holds a thread


def create_app(service: StudyService, api_keys: Sequence[str], model_app: ASGIApp | None = None) -> FastAPI:
    """Return the application. `model_app` is vLLM's, which answers questions."""
    app = FastAPI(
        title="EasyLens",
        version=version("easylens"),
        docs_url=None,  # these two pages load scripts from a CDN
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # spans would record URLs
    )
    app.state.service, app.state.model_app = service, model_app
    app.state.slow_limiter = CapacityLimiter(MAX_SLOW_REQUEST_COUNT)
    app.include_router(router)
    app.add_middleware(_GuardMiddleware, api_keys=api_keys)
    for error_class in (ServiceError, EasyLensError, OSError, HTTPException, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(error_class, _handle_error)
    return app


class _GuardMiddleware:
    """Checks the key under /v1/, and the size of a question, before FastAPI reads a body."""

    def __init__(self, app: ASGIApp, api_keys: Sequence[str]) -> None:
        self._app, self._api_keys = app, api_keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._find_error(scope) if scope["type"] == "http" else None
        await (build_error_response(error) if error else self._app)(scope, receive, send)

    def _find_error(self, scope: Scope) -> ServiceError | None:
        headers = Headers(scope=scope)
        if "/v1/" in scope["path"] and not is_authorized(headers, self._api_keys):
            return build_unauthorized_error(self._api_keys)
        if scope["method"] == "POST" and scope["path"].endswith("/questions"):
            if "transfer-encoding" in headers:
                return ServiceError(HTTPStatus.LENGTH_REQUIRED, "A question needs a Content-Length.")
            if int(headers.get("content-length", 0)) > MAX_JSON_BYTES:
                return ServiceError(HTTPStatus.CONTENT_TOO_LARGE, f"A question's limit is {MAX_JSON_BYTES:,} bytes.")
        return None


def build_unauthorized_error(api_keys: Sequence[str]) -> ServiceError:
    message = "Send the node's key as `Authorization: Bearer KEY`."
    if not api_keys:
        message = "This node has no key, so it refuses requests with an Origin, or with a Host other than loopback."
    return ServiceError(HTTPStatus.UNAUTHORIZED, message, {"WWW-Authenticate": "Bearer"})


def build_error_response(error: Exception) -> Response:
    service_error = _convert_error(error)
    metrics.REJECTION_COUNTER.labels(service_error.status.value).inc()
    return service_error.build_response()


async def _handle_error(request: Request, error: Exception) -> Response:
    return build_error_response(error)


def _convert_error(error: Exception) -> ServiceError:
    match error:
        case ServiceError():
            return error
        case HTTPException():
            return ServiceError(HTTPStatus(error.status_code), error.detail)
        case RequestValidationError():
            problems = [
                f"{'.'.join(map(str, problem['loc'])) or 'body'}: {problem['msg']}." for problem in error.errors()
            ]
            return ServiceError(HTTPStatus.UNPROCESSABLE_CONTENT, " ".join(problems[:10]))
        case InputError() | ClientDisconnect():
            return ServiceError(HTTPStatus.BAD_REQUEST, str(error))
        case FileNotFoundError():
            return ServiceError(HTTPStatus.NOT_FOUND, "The job was deleted during this request.")
        case OSError():
            is_disk_full = error.errno in DISK_FULL_ERRNOS
            status = HTTPStatus.INSUFFICIENT_STORAGE if is_disk_full else HTTPStatus.INTERNAL_SERVER_ERROR
            return ServiceError(status, f"The node's storage failed: {error.strerror}.")
    return ServiceError(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
