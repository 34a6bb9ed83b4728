"""The lens's ASGI middleware in the API process, which vLLM loads through --middleware."""

from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from typing import Any

import vllm

from easylens.errors import BankUnavailableError, EasyLensError, ModelError
from easylens.serving.answer_checks import CHAT_PATH, CONTEXT_SCOPE_KEY, CheckingSender
from easylens.serving.config_checks import check_config, check_release
from easylens.serving.exchange import Exchange, Message, Receive, Send, current_exchange
from easylens.serving.ipc import IpcMethod, WorkerConnection
from easylens.serving.options import EXTENSION_KEY

check_release(vllm.__version__)

from easylens.serving import metrics  # noqa: E402
from easylens.serving.vllm_patches import patch_engine  # noqa: E402

# vLLM requires its --api-key under this prefix. Elsewhere, as at /invocations, the lens neither runs nor reports.
AUTHENTICATED_PATH_PREFIX = "/v1/"


class LensMiddleware:
    """Gives each request an `Exchange`.

    vLLM installs this outside its API key check, so it never responds itself or reads a body before vLLM does.
    """

    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._handle_lifespan(scope, receive, send)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if path.rstrip("/") == "/metrics":
            with suppress(BankUnavailableError):
                metrics.update_bank_gauges(await _fetch_bank_description())
        if scope.get("method") != "POST" or not path.startswith(AUTHENTICATED_PATH_PREFIX):
            return await self._app(scope, receive, send)
        if path == CHAT_PATH:
            send = CheckingSender(send, lambda: scope.get(CONTEXT_SCOPE_KEY) or exchange.get_answer_context())
        with closing(Exchange(receive, send)) as exchange, current_exchange.set(exchange):
            try:
                await self._app(scope, exchange.receive, exchange.send)
            finally:
                metrics.record_request_metrics(exchange)

    async def _handle_lifespan(self, scope: Message, receive: Receive, send: Send) -> None:
        """Check the server, add GET /v1/easylens, and keep the engine patched until shutdown."""
        engine = scope["app"].state.engine_client
        try:
            check_config(engine.vllm_config)
            await _check_registry_running()
        except EasyLensError as error:  # uvicorn would treat an exception as "lifespan unsupported", and continue
            return await send({"type": "lifespan.startup.failed", "message": str(error)})
        image_limit = engine.model_config.multimodal_config.get_limit_per_prompt("image")

        async def describe_server() -> dict[str, Any]:
            return await _fetch_bank_description() | {"max_images": image_limit}

        scope["app"].add_api_route(AUTHENTICATED_PATH_PREFIX + EXTENSION_KEY, describe_server, name=EXTENSION_KEY)
        with patch_engine(engine):
            await self._app(scope, receive, send)


async def _fetch_bank_description() -> dict[str, Any]:
    with closing(WorkerConnection()) as connection:
        return dict(await connection.call(IpcMethod.DESCRIBE_BANK))


async def _check_registry_running() -> None:
    try:
        await _fetch_bank_description()
    except BankUnavailableError:
        raise ModelError(
            "The lens is not loaded in the worker. It needs a --load-format that reads the checkpoint's own weights."
        ) from None
