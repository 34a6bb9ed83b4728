"""A node with the study routes alone, on uvicorn."""

import signal
import sys
from collections.abc import Sequence
from contextlib import closing
from http import HTTPStatus
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from easylens_service.access import check_bind_address, exclude_routes_from_access_log
from easylens_service.app import create_app
from easylens_service.config import ServiceConfig
from easylens_service.errors import ServiceError
from easylens_service.routes import NO_MODEL_MESSAGE
from easylens_service.runner import StudyService

SHUTDOWN_TIMEOUT_SECONDS = 5  # for open requests, such as those with `wait`


def create_scan_only_app(service: StudyService, api_keys: Sequence[str]) -> FastAPI:
    """Return the study routes, with those that vLLM would otherwise add."""
    app = create_app(service, api_keys)

    @app.get("/health", response_class=Response)
    async def check_health() -> Response:
        return Response()

    @app.get("/metrics", response_class=Response)
    def get_metrics() -> Response:
        return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/easylens", include_in_schema=False)
    @app.post("/v1/chat/completions", include_in_schema=False)
    async def refuse_model_request() -> None:
        raise ServiceError(HTTPStatus.NOT_IMPLEMENTED, NO_MODEL_MESSAGE)

    return app


def run_scan_only_node(
    config: ServiceConfig,
    host: str,
    port: int,
    api_keys: Sequence[str],
    certificate_path: Path | None,
    private_key_path: Path | None,
) -> None:
    """Serve until SIGINT or SIGTERM. The port is opened once the workers have loaded the model."""
    check_bind_address(host, api_keys)
    exclude_routes_from_access_log()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # uvicorn raises it again, which would skip `close`
    with closing(StudyService(config)) as service:
        service.start(wait_for_workers=True)
        uvicorn.run(
            create_scan_only_app(service, api_keys),
            host=host,
            port=port,
            workers=1,
            ssl_certfile=certificate_path,
            ssl_keyfile=private_key_path,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
