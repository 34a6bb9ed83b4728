"""Questions about a scanned study, which run the flow of `ask --server` against this process's own chat route."""

from typing import Annotated, Any

import httpx
from anyio import from_thread
from pydantic import BaseModel, ConfigDict, Field
from starlette.types import ASGIApp

from easylens.asking import Reply
from easylens.asking.findings_prompt import select_slices
from easylens.export.replies import build_reply_record
from easylens.results.answer_check import Conflict
from easylens.serving.client import get_server_image_limit
from easylens.serving.remote import RemoteModel
from easylens.settings import DEFAULT_MAX_NEW_TOKENS, MAX_IMAGE_COUNT
from easylens_service.stored_scans import StoredSeries


class EarlierReply(BaseModel):
    """A previous response of the route. Its other keys are ignored."""

    question: str
    model_answer: str
    plain_answer: str | None = None
    conflicts: list[Conflict] = []


class QuestionRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    question: str
    earlier: Annotated[list[EarlierReply], Field(description="The conversation's previous responses.")] = []
    compare: Annotated[bool, Field(description="Also give the answer without the lens.")] = False
    slices: Annotated[int | None, Field(ge=1, le=MAX_IMAGE_COUNT, description="Slices in the prompt.")] = None
    series: Annotated[int | None, Field(description="By default, the series that decides the status.")] = None
    max_new_tokens: Annotated[int, Field(ge=1)] = DEFAULT_MAX_NEW_TOKENS
    preset: str | None = None
    cue: bool = True


class LocalTransport(httpx.BaseTransport):
    """Sends a worker thread's requests to an ASGI application on the event loop, with the client's own key."""

    def __init__(self, app: ASGIApp, authorization: str) -> None:
        self._transport, self._authorization = httpx.ASGITransport(app, raise_app_exceptions=False), authorization

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        request.headers["Authorization"] = self._authorization
        return from_thread.run(self._send_request, request)

    async def _send_request(self, request: httpx.Request) -> httpx.Response:
        response = await self._transport.handle_async_request(request)
        content = b"".join([chunk async for chunk in response.aiter_raw()])
        return httpx.Response(response.status_code, headers=response.headers, content=content)


def connect_model(app: ASGIApp, authorization: str) -> RemoteModel:
    """Return a client for the model that `app` serves. Use it in a thread of `anyio.to_thread`."""
    return RemoteModel("http://127.0.0.1", transport=LocalTransport(app, authorization))


def answer_study_question(
    model: RemoteModel, series: StoredSeries, job_id: str, request: QuestionRequest, is_cue_allowed: bool
) -> dict[str, Any]:
    """Return the record that `ask --json` prints. `is_cue_allowed` is False if the operator disabled the cue."""
    scan = series.scan
    series.render_slices(select_slices(scan, get_server_image_limit(model.description), request.slices))
    reply = model.ask(
        scan,
        request.question,
        earlier=[Reply(answer="", shown=[], result=scan, **dict(earlier)) for earlier in request.earlier],
        compare=request.compare,
        slices=request.slices,
        cue=request.cue and is_cue_allowed,
        preset=request.preset,
        max_new_tokens=request.max_new_tokens,
    )
    return build_reply_record(job_id, reply) | {"plain_warning": reply.plain_warning}
