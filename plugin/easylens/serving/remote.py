"""Questions to a model that `easylens serve` hosts, about a study that was scanned in this process."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Self

import httpx

from easylens.asking.backends import answer_question
from easylens.asking.prompt_plan import PromptPlan
from easylens.asking.prompts import MAX_THINKING_TOKENS, Completion, Turn
from easylens.asking.reply import ModelAnswer, Reply
from easylens.errors import InputError, ModelError
from easylens.imaging import Study
from easylens.network import check_transport, get_timeout_seconds
from easylens.results.image_scan import Finding
from easylens.results.study_scan import StudyScan
from easylens.serving.client import (
    apply_prompt_plan,
    build_request_messages,
    check_server_window,
    get_server_image_limit,
)
from easylens.serving.options import EXTENSION_KEY, RequestOptions
from easylens.settings import DEFAULT_MAX_NEW_TOKENS
from easylens.thinking import split_thinking

API_KEY_VARIABLE = "VLLM_API_KEY"
ANSWER_TIMEOUT_SECONDS = 1800  # a busy server, or one on a CPU, can take minutes


class RemoteModel:
    """A connection to a server at a URL like https://host:8000. Its API key, if any, is read from VLLM_API_KEY."""

    def __init__(self, url: str, *, transport: httpx.BaseTransport | None = None) -> None:
        self.url = _parse_api_url(url)
        check_transport(str(self.url))
        timeout = httpx.Timeout(get_timeout_seconds(), read=ANSWER_TIMEOUT_SECONDS)
        headers = _build_auth_headers()
        overrides: dict[str, Any] = {"transport": transport} if transport else {}
        self._client = httpx.Client(base_url=self.url, headers=headers, timeout=timeout, trust_env=False, **overrides)
        try:
            # Contact the server now, so that a wrong URL or key fails before any scan.
            self.description = self.send_request("GET", EXTENSION_KEY, timeout=get_timeout_seconds())
            self._model_id = self.send_request("GET", "models")["data"][0]["id"]
        except BaseException:
            self.close()
            raise

    def ask(
        self,
        scan: StudyScan,
        question: str,
        *,
        earlier: Sequence[Reply] = (),
        compare: bool = False,
        slices: int | None = None,
        cue: bool = True,
        preset: str | None = None,
        max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS,
    ) -> Reply:
        """Answer as `ask_study` does for a `StudyScan`. The rewrite uses the server's settings, or its `preset`."""
        backend = RemoteBackend(self, RequestOptions.from_dict({"preset": preset, "cue": cue}), max_new_tokens)
        return answer_question(backend, scan, question, earlier=earlier, compare=compare, slice_count=slices)

    def create_completion(
        self, messages: list[dict[str, Any]], options: RequestOptions, max_new_tokens: int
    ) -> tuple[Completion, dict[str, Any] | None]:
        """Return the greedy answer to `messages`, and the response's lens report if it has one.

        If a thinking trace used up `max_new_tokens`, the request is repeated with `MAX_THINKING_TOKENS` more.
        """
        completion, report = self._request_completion(messages, options, max_new_tokens)
        if completion.is_truncated and split_thinking(completion.text)[0]:
            with suppress(ModelError):  # the server's context may be too short; the answer is then reported as cut off
                return self._request_completion(messages, options, max_new_tokens + MAX_THINKING_TOKENS)
        return completion, report

    def _request_completion(
        self, messages: list[dict[str, Any]], options: RequestOptions, max_new_tokens: int
    ) -> tuple[Completion, dict[str, Any] | None]:
        body = {
            "model": self._model_id,
            "messages": messages,
            "temperature": 0,
            "max_tokens": max_new_tokens,
            "skip_special_tokens": False,  # thinking markers can be special tokens
            "spaces_between_special_tokens": False,
            EXTENSION_KEY: options.model_dump(mode="json"),
        }
        response = self.send_request("POST", "chat/completions", json=body)
        choice = response["choices"][0]
        text = choice["message"]["content"] or ""
        if reasoning := choice["message"].get("reasoning"):  # a server with a reasoning parser removes the trace
            text = f"<think>{reasoning}</think>{text}"
        return Completion(text.strip(), choice.get("finish_reason") == "length"), response.get(EXTENSION_KEY)

    def close(self) -> None:
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def send_request(self, method: str, path: str, **request_arguments: Any) -> Any:
        """Return the JSON body of the response. Raise `ModelError` for any failure."""
        try:
            response = self._client.request(method, path, **request_arguments)
        except httpx.HTTPError as error:
            raise ModelError(f"The server at {self.url} didn't answer: {error or type(error).__name__}") from None
        if response.status_code == HTTPStatus.UNAUTHORIZED:
            raise ModelError(f"The server at {self.url} requires a valid API key. Set {API_KEY_VARIABLE}.")
        if response.status_code == HTTPStatus.NO_CONTENT:
            return None
        is_json = response.headers.get("content-type", "").startswith("application/json")
        if response.status_code == HTTPStatus.NOT_FOUND or (response.is_success and not is_json):
            if path.startswith("studies"):
                raise ModelError(f"The server at {self.url} has no study routes, or no longer has this study.")
            raise ModelError(f"There is no EasyLens server at {self.url}. Start one with `easylens serve`.")
        if not response.is_success:
            raise ModelError(f"The server at {self.url} returned status {response.status_code}: {response.text[:500]}")
        return response.json()


@dataclass(frozen=True)
class RemoteBackend:
    """The `AnswerBackend` for a server. It imports neither torch nor vLLM."""

    server: RemoteModel
    options: RequestOptions
    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS

    @property
    def finding_names(self) -> Collection[str]:
        return list(self.server.description["findings"])

    @property
    def findings_prompt_enabled(self) -> bool:
        return self.options.cue is not False

    def check_window(self, window: str | None) -> None:
        check_server_window(self.server.description, window)

    def compute_image_limit(self, study: Study, text: str, history: Sequence[Turn]) -> int:
        """Return the server's fixed limit, since the client has no tokenizer to measure a prompt."""
        return get_server_image_limit(self.server.description)

    def generate_lens_answer(self, plan: PromptPlan, history: Sequence[Turn]) -> ModelAnswer:
        messages = build_request_messages(
            self.server.description, plan.scan.study, plan.slice_indices, plan.text, history
        )
        options = apply_prompt_plan(self.options, plan)
        completion, report = self.server.create_completion(messages, options, self.max_new_tokens)
        if not report:
            raise ModelError(f"The server at {self.server.url} answered without the lens.")
        return ModelAnswer(
            completion.text,
            is_truncated=completion.is_truncated,
            cued_findings=[_parse_cued_findings(image_report) for image_report in report["images"]],
            rewritten_patch_count=sum(image_report["edited_patches"] for image_report in report["images"]),
        )

    def generate_plain_answer(self, plan: PromptPlan, history: Sequence[Turn]) -> Completion:
        messages = build_request_messages(
            self.server.description, plan.scan.study, plan.slice_indices, plan.question, history
        )
        completion, _ = self.server.create_completion(messages, RequestOptions(enabled=False), self.max_new_tokens)
        return completion


def _parse_cued_findings(image_report: Mapping[str, Any]) -> list[Finding]:
    """Return the findings that have a cue, from one entry of a lens report's `images`."""
    return [
        Finding(
            name=record["name"],
            score=record["score"],
            box=tuple(record["box"]),
            peak=tuple(record["peak"]),
            chance=record["chance"],
            cue=record["cue"],
        )
        for record in image_report["findings"]
        if record["cue"]
    ]


def _parse_api_url(url: str) -> httpx.URL:
    """Return the /v1 base URL of the server at `url`. Errors omit `url`, since it may contain a key."""
    try:
        parsed_url = httpx.URL(url)
    except httpx.InvalidURL:
        parsed_url = httpx.URL()
    if parsed_url.scheme not in ("http", "https") or not parsed_url.host:
        raise InputError("The server's URL must have the form https://host:8000.")
    if parsed_url.userinfo or parsed_url.query or parsed_url.fragment:
        raise InputError(
            f"The server's URL must have no user, password, query or fragment. Put the key in {API_KEY_VARIABLE}."
        )
    return parsed_url.copy_with(path=parsed_url.path.rstrip("/").removesuffix("/v1") + "/v1")


def _build_auth_headers() -> dict[str, str]:
    api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not api_key:
        return {}
    if not (api_key.isascii() and api_key.isprintable()):
        raise InputError(f"{API_KEY_VARIABLE} must contain only printable ASCII characters.")
    return {"Authorization": f"Bearer {api_key}"}
