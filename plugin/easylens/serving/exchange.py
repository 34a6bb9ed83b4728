"""The lens's state for one HTTP request: the options from its body, and the report for its response."""

import json
import re
from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any

from easylens.errors import BankUnavailableError, InputError
from easylens.serving.answer_checks import AnswerContext, build_image_context, get_message_text
from easylens.serving.images import PromptImage
from easylens.serving.ipc import IpcMethod, WorkerConnection
from easylens.serving.options import EXTENSION_KEY, RequestOptions

# ASGI's types.
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_EVENT_OBJECT_START = re.compile(rb"^data: \{", re.MULTILINE)
_JSON_OBJECT_START = re.compile(rb"\A\{")


class Exchange:
    """Wraps a request's ASGI `receive` and `send`.

    The body is recorded only as vLLM reads it, so no work is done before vLLM has checked the API key.
    """

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._body_chunks: list[bytes] = []
        self._worker = WorkerConnection()
        self._deferred_start: Message | None = None  # a JSON response's start, until its new content-length is known
        self._insertion_pattern: re.Pattern[bytes] | None = None  # the report follows its match; None once inserted
        self.cache_keys: set[str] = set()  # under which this request's images may reach the engine
        self.report: dict[str, Any] | None = None
        self.step_seconds: list[float] = []  # the lens step's duration for each image that was encoded
        self.failed = False
        self._question = ""  # the text of a chat's last user message
        self._finding_names: Sequence[str] = ()
        self._answer_context: AnswerContext | None = None

    async def receive(self) -> Message:
        message = await self._receive()
        self._body_chunks.append(message.get("body", b""))
        return message

    @cached_property
    def options(self) -> RequestOptions:
        body = json.loads(b"".join(self._body_chunks))
        option_values = body.get(EXTENSION_KEY)
        options = RequestOptions.from_dict({} if option_values is None else option_values)
        if options.enabled and body.get("background"):
            raise InputError("A background response can't report the lens's findings. Omit `background`.")
        user_messages = [
            message
            for message in body.get("messages") or ()
            if isinstance(message, dict) and message.get("role") == "user"
        ]
        self._question = get_message_text(user_messages[-1]) if user_messages else ""
        self._body_chunks.clear()
        return options

    async def register_images(self, images: Sequence[PromptImage]) -> list[str]:
        """Register one prompt's images with the worker, and return their cache keys."""
        cache_keys: list[str] = await self._call_worker(IpcMethod.REGISTER_IMAGES, images, self.options.model_dump())
        self.cache_keys.update(cache_keys)
        return cache_keys

    async def fetch_report(self, cache_keys: Sequence[str]) -> None:
        """Update `report`, once the model has produced output for the images with `cache_keys`.

        Raises:
            BankUnavailableError: The model received one of the images without the lens.
        """
        report = await self._call_worker(IpcMethod.BUILD_REPORT, cache_keys)
        self.step_seconds += report["seconds"]
        self._finding_names = report["finding_names"]
        if report["failure"]:
            raise self._record_failure(report["failure"])
        if all(report["images"]):  # in a batch, other prompts may still be pending
            self.report = {
                "enabled": self.options.enabled,
                "bank_version": report["bank_version"],
                "images": report["images"],
            }

    def get_answer_context(self) -> AnswerContext | None:
        """Return the server's own detections, once reported. A client that sends `findings` checks for itself."""
        if not self._answer_context and self.report and self.report["images"] and self.options.findings is None:
            self._answer_context = build_image_context(self._question, self.report["images"], self._finding_names)
        return self._answer_context

    async def send(self, message: Message) -> None:
        """Forward `message`, inserting the report into a JSON body or into a stream's first event after it exists."""
        if message["type"] == "http.response.start" and message["status"] == 200:
            content_type = dict(message["headers"]).get(b"content-type", b"")
            if content_type.startswith(b"text/event-stream"):
                self._insertion_pattern = _EVENT_OBJECT_START
            elif content_type.startswith(b"application/json") and self.report:
                self._insertion_pattern, self._deferred_start = _JSON_OBJECT_START, message
                return
        elif self._insertion_pattern and self.report and (match := self._insertion_pattern.search(message["body"])):
            self._insertion_pattern = None
            json_member = f'"{EXTENSION_KEY}":{json.dumps(self.report, separators=(",", ":"))},'.encode()
            body, offset = message["body"], match.end()
            message = {**message, "body": body[:offset] + json_member + body[offset:]}
            if self._deferred_start:
                await self._send(_increase_content_length(self._deferred_start, len(json_member)))
        await self._send(message)

    def close(self) -> None:
        self._worker.close()

    async def _call_worker(self, method: IpcMethod, *arguments: Any) -> Any:
        try:
            return await self._worker.call(method, *arguments)
        except BankUnavailableError as error:
            raise self._record_failure(str(error)) from None

    def _record_failure(self, cause: str) -> BankUnavailableError:
        """Mark the request as failed, and return the error to raise."""
        self.failed, self.report = True, None
        return BankUnavailableError(f"The lens could not examine this request's images, so it has no answer. {cause}")


def _increase_content_length(response_start: Message, byte_count: int) -> Message:
    headers = [
        (name, b"%d" % (int(value) + byte_count) if name == b"content-length" else value)
        for name, value in response_start["headers"]
    ]
    return {**response_start, "headers": headers}


current_exchange: ContextVar[Exchange | None] = ContextVar("exchange", default=None)
