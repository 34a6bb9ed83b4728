"""The study routes inside vLLM's API process, which loads this middleware through --middleware."""

import asyncio
import json
import logging
import os
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from anyio import to_thread
from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from easylens.errors import EasyLensError
from easylens.serving.answer_checks import CHAT_PATH, CONTEXT_SCOPE_KEY
from easylens.serving.remote import API_KEY_VARIABLE
from easylens_service.access import ROUTE_PREFIXES, check_bind_address, exclude_routes_from_access_log, is_authorized
from easylens_service.app import build_error_response, build_unauthorized_error, create_app
from easylens_service.config import CONFIG_VARIABLE, ServiceConfig
from easylens_service.errors import ServiceError
from easylens_service.questions import connect_model
from easylens_service.routes import router
from easylens_service.runner import StudyService
from easylens_service.study_chat import STUDY_KEY, expand_study_request, get_study_id

MIDDLEWARE_PATH = f"{__name__}.StudyMiddleware"
logger = logging.getLogger("easylens")


def add_study_routes(build_config: Callable[[int], ServiceConfig], args: Namespace) -> None:
    """Add the middleware to vLLM's `args`, directly outside the lens's. `build_config` takes the port."""
    if not args.uds:
        check_bind_address(args.host, _get_api_keys(args))
    config = build_config(args.port)
    if config.worker_count and (args.api_server_count or 1) > 1:
        logger.warning("The study routes are disabled, since --api-server-count is above 1.")
    elif config.worker_count:
        changes = {"model": args.model_tag, "trust_remote_code": bool(args.trust_remote_code)}
        os.environ[CONFIG_VARIABLE] = config.model_copy(update=changes).model_dump_json()
        args.middleware.insert(1, MIDDLEWARE_PATH)


def _get_api_keys(args: Namespace) -> list[str]:
    return [key for key in args.api_key or [os.environ.get(API_KEY_VARIABLE)] if key]


class StudyMiddleware:
    """Passes the study routes to their own application, and expands a chat completion that names a study.

    vLLM installs this outside its API key check, so it checks the same keys before it reads a body.
    """

    _study_app: FastAPI  # both are set at startup
    _api_keys: list[str]

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._handle_lifespan(scope, receive, send)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if path.startswith(ROUTE_PREFIXES):
            return await self._study_app(scope, receive, send)
        if path == CHAT_PATH and scope.get("method") == "POST" and self._has_key(scope):
            return await self._handle_chat(scope, receive, send)
        return await self._app(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        return not self._api_keys or is_authorized(Headers(scope=scope), self._api_keys)

    async def _handle_lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        vllm_app, service = scope["app"], StudyService(ServiceConfig.model_validate_json(os.environ[CONFIG_VARIABLE]))
        self._api_keys = _get_api_keys(vllm_app.state.args)
        self._study_app = create_app(service, self._api_keys, vllm_app)
        vllm_app.include_router(router)  # only for its OpenAPI document
        exclude_routes_from_access_log()
        try:
            service.start()
        except (EasyLensError, OSError) as error:  # uvicorn would treat an exception as "lifespan unsupported"
            return await send({"type": "lifespan.startup.failed", "message": str(error)})

        async def receive_event() -> Message:
            message = await receive()
            if message["type"] == "lifespan.shutdown":
                await asyncio.to_thread(service.close)
            return message

        return await self._app(scope, receive_event, send)

    async def _handle_chat(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            content = await request.body()
            if f'"{STUDY_KEY}"'.encode() in content and get_study_id(body := _parse_json(content)) is not None:
                if not is_authorized(request.headers, self._api_keys):
                    raise build_unauthorized_error(self._api_keys)
                limiter = self._study_app.state.slow_limiter
                scope, content = await to_thread.run_sync(self._expand_request, request, body, limiter=limiter)
        except (ServiceError, EasyLensError, OSError, ClientDisconnect) as error:
            return await build_error_response(error)(scope, receive, send)
        pending_messages: list[Message] = [{"type": "http.request", "body": content}]

        async def replay_body() -> Message:
            return pending_messages.pop() if pending_messages else await receive()

        return await self._app(scope, replay_body, send)

    def _expand_request(self, request: Request, body: dict[str, Any]) -> tuple[Scope, bytes]:
        state = self._study_app.state
        with connect_model(state.model_app, request.headers.get("authorization", "")) as model:
            body, context = expand_study_request(state.service, model.description, body)
        content, headers = json.dumps(body).encode(), request.headers.mutablecopy()
        headers["content-length"] = str(len(content))
        return {**request.scope, "headers": headers.raw, CONTEXT_SCOPE_KEY: context}, content


def _parse_json(content: bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError, RecursionError:
        return None  # vLLM reports it
