"""The check of a chat completion's answers, which is added to its response or to the last event of its stream."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from starlette.datastructures import MutableHeaders
from starlette.types import Message, Send

from easylens.claims.checking import check_answer
from easylens.imaging import Study
from easylens.results.answer_check import AnswerCheck, get_verdict
from easylens.results.boxes import FULL_FRAME
from easylens.results.image_scan import Finding, Status
from easylens.results.study_findings import StudyFinding
from easylens.results.study_scan import StudyScan
from easylens.serving.options import EXTENSION_KEY

CHAT_PATH = "/v1/chat/completions"
CONTEXT_SCOPE_KEY = "easylens.answer_context"  # the ASGI scope's `AnswerContext`, if the request names a study
_NOMINAL_IMAGE_SIZE = 1000  # pixels; a report's boxes are fractions
_STATUS_ORDER: tuple[Status, ...] = ("flagged", "uncalibrated", "foreign", "not_flagged")


class AnswerContext(NamedTuple):
    """What the answers to one request are checked against."""

    question: str
    scan: StudyScan
    slice_indices: Sequence[int]
    finding_names: Collection[str]
    job_id: str | None = None  # of the study that the request names


def get_message_text(message: Mapping[str, Any]) -> str:
    """Return the text parts of a chat message."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(str(part.get("text", "")) if isinstance(part, dict) else str(part) for part in content).strip()


def build_image_context(
    question: str, image_reports: Sequence[Mapping[str, Any]], finding_names: Collection[str]
) -> AnswerContext:
    """Treat a prompt's images as a study. Detections that overlap on consecutive images count as one finding."""
    study = Study(Path("images"), np.broadcast_to(np.uint8(0), (len(image_reports), *[_NOMINAL_IMAGE_SIZE] * 2)))
    findings: list[StudyFinding] = []
    for image_index, report in enumerate(image_reports):
        for record in report["findings"] if report["status"] == "flagged" else ():
            finding = StudyFinding.from_image_finding(Finding(**record), study, image_index, FULL_FRAME)
            index = next((index for index, other in enumerate(findings) if _continues_finding(finding, other)), None)
            if index is None:
                findings.append(finding)
            else:
                findings[index] = replace(finding, slices=(*findings[index].slices, image_index))
    status = min((report["status"] for report in image_reports), key=_STATUS_ORDER.index)
    scan = StudyScan(study=study, bank_version=image_reports[0]["bank_version"], status=status, findings=findings)
    return AnswerContext(question, scan, range(len(study)), finding_names)


def _continues_finding(finding: StudyFinding, earlier: StudyFinding) -> bool:
    overlaps = all(
        finding.box[axis] < earlier.box[axis + 2] and earlier.box[axis] < finding.box[axis + 2] for axis in (0, 1)
    )
    return overlaps and finding.name == earlier.name and finding.slice == earlier.slice + 1


class CheckingSender:
    """Wraps the ASGI `send` of a chat completion.

    Args:
        send: The next layer's.
        get_context: Returns what to check against, or None to leave the response unchanged.
    """

    def __init__(self, send: Send, get_context: Callable[[], AnswerContext | None]) -> None:
        self._send, self._get_context = send, get_context
        self._json_start: Message | None = None  # held until the new content-length is known
        self._is_stream = False
        self._buffer = b""
        self._texts: dict[int, str] = defaultdict(str)  # by choice index
        self._checks: dict[int, tuple[AnswerCheck, str]] = {}  # each with its warning
        self._held_event: dict[str, Any] | None = None  # it may be the stream's last

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start" and message["status"] == 200:
            content_type = dict(message["headers"]).get(b"content-type", b"")
            self._is_stream = content_type.startswith(b"text/event-stream")
            if content_type.startswith(b"application/json") and self._get_context():
                self._json_start = message
                return
        elif self._json_start or self._is_stream:
            self._buffer += message.get("body", b"")
            is_last = not message.get("more_body")
            if self._is_stream:
                message = {**message, "body": await self._process_events(is_last)}
            elif not is_last:
                return
            elif self._json_start:
                message = {**message, "body": await self._process_response()}
                MutableHeaders(scope=self._json_start)["content-length"] = str(len(message["body"]))
                await self._send(self._json_start)
        await self._send(message)

    async def _process_response(self) -> bytes:
        response = json.loads(self._buffer)
        for choice in response["choices"]:
            text = choice["message"].get("content") or ""
            if warning := await self._check_choice(choice, text):
                choice["message"]["content"] = f"{warning}\n{text}"
        return json.dumps(self._add_verdict(response)).encode()

    async def _process_events(self, is_last: bool) -> bytes:
        """Return the complete events in the buffer, except one that may be the last, which gets the verdict."""
        if not self._get_context():  # the lens reports on a request's images before its first token
            output, self._buffer = self._buffer, b""
            return output
        *raw_events, self._buffer = self._buffer.split(b"\n\n")
        output = b""
        for raw_event in raw_events:
            event = json.loads(raw_event[len(b"data: ") :]) if raw_event.startswith(b"data: {") else None
            if self._held_event and (event or raw_event.startswith(b"data: [DONE]")):
                output += _encode_event(self._held_event if event else self._add_verdict(self._held_event))
                self._held_event = None
            if event and await self._process_event(event):
                self._held_event = event
            else:
                output += raw_event + b"\n\n"
        if is_last and self._held_event:
            output += _encode_event(self._add_verdict(self._held_event))
        return output + (self._buffer if is_last else b"")

    async def _process_event(self, event: dict[str, Any]) -> bool:
        """Record the event's text, and return whether it finishes a choice or only reports the usage."""
        choices = event.get("choices")
        for choice in choices or ():
            text = choice["delta"].get("content") or ""
            self._texts[choice["index"]] += text
            if choice.get("finish_reason") and (
                warning := await self._check_choice(choice, self._texts[choice["index"]])
            ):
                choice["delta"]["content"] = f"{text}\n{warning}"
        return choices is not None and (not choices or any(choice.get("finish_reason") for choice in choices))

    async def _check_choice(self, choice: Mapping[str, Any], text: str) -> str:
        """Check one answer. Return the warning for its content, which is edited only if the request names a study."""
        context = self._get_context()
        assert context
        check = await asyncio.to_thread(
            check_answer, context.question, text, context.scan, context.slice_indices, context.finding_names
        )
        warning = check.format_warning(choice.get("finish_reason") == "length")
        self._checks[choice["index"]] = check, warning
        return warning if context.job_id else ""

    def _add_verdict(self, response: dict[str, Any]) -> dict[str, Any]:
        context = self._get_context()
        assert context
        checks = [self._checks[index] for index in sorted(self._checks)]
        if not checks:  # the stream failed
            return response
        additions: dict[str, Any] = {
            "verdict": get_verdict([conflict for check, _ in checks for conflict in check.conflicts]),
            "checks": [
                {
                    "verdict": check.verdict,
                    "conflicts": list(map(asdict, check.conflicts)),
                    "unverified": check.unverified,
                    "warning": warning,
                }
                for check, warning in checks
            ],
        }
        if context.job_id:
            scan, slice_indices = context.scan, list(context.slice_indices)
            additions["study"] = {"id": context.job_id, "bank_version": scan.bank_version, "slices": slice_indices}
        return response | {EXTENSION_KEY: response.get(EXTENSION_KEY, {}) | additions}


def _encode_event(event: Mapping[str, Any]) -> bytes:
    return f"data: {json.dumps(event)}\n\n".encode()
