"""The verdict in a chat completion's response, from scripted ASGI messages."""

import asyncio
import json

import pytest

from easylens.serving.answer_checks import AnswerContext, CheckingSender, build_image_context
from made_scans import make_study_scan

QUESTION = "Which lung is the nodule in?"
CONTEXT = AnswerContext(QUESTION, make_study_scan(("left", 7.2)), [0], ["lung nodule"])


def send_response(context, content_type, body, chunk_size):
    messages = []

    async def record_message(message):
        messages.append(message)

    async def send_messages():
        send = CheckingSender(record_message, lambda: context)
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", content_type)]})
        for offset in range(0, len(body), chunk_size):
            await send({"type": "http.response.body", "body": body[offset : offset + chunk_size], "more_body": True})
        await send({"type": "http.response.body", "body": b""})

    asyncio.run(send_messages())
    return dict(messages[0]["headers"]), b"".join(message["body"] for message in messages[1:])


@pytest.mark.parametrize("job_id", [None, "a-job"])
def test_response_has_check_per_choice_and_only_study_content_is_edited(job_id):
    choices = [{"index": index, "message": {"content": text}} for index, text in enumerate(["Left.", "Right."])]
    body = json.dumps({"choices": choices, "easylens": {"enabled": True}}).encode()
    headers, body = send_response(CONTEXT._replace(job_id=job_id), b"application/json", body, 50)
    response = json.loads(body)
    report = response["easylens"]
    assert (report["enabled"], report["verdict"]) == (True, "contradicts")
    assert [check["verdict"] for check in report["checks"]] == ["no_conflict", "contradicts"]
    expected_text = f"{report['checks'][1]['warning']}\nRight." if job_id else "Right."
    assert response["choices"][1]["message"]["content"] == expected_text
    assert int(headers[b"content-length"]) == len(body)


@pytest.mark.parametrize("chunk_size", [7, 1000])
@pytest.mark.parametrize("usage_events", [[], [{"choices": [], "usage": {"total_tokens": 3}}]])
def test_stream_has_verdict_in_its_last_event(usage_events, chunk_size):
    events = [
        {"choices": [{"index": 0, "delta": {"content": text}, "finish_reason": reason}]}
        for text, reason in (("Rig", None), ("ht.", "stop"))
    ] + usage_events
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode() + b"data: [DONE]\n\n"
    assert send_response(None, b"text/event-stream", body, chunk_size)[1] == body
    *lines, last_line = send_response(CONTEXT, b"text/event-stream", body, chunk_size)[1].strip().split(b"\n\n")
    received_events = [json.loads(line.removeprefix(b"data: ")) for line in lines]
    assert received_events[-1].pop("easylens")["verdict"] == "contradicts"
    assert (received_events, last_line) == (events, b"data: [DONE]")


def test_build_image_context_counts_a_lesion_on_consecutive_images_once():
    def build_report(*left_edges):
        boxes = [(left, 0.5, left + 0.1, 0.6) for left in left_edges]
        findings = [{"name": "lung nodule", "score": 1.0, "box": box, "peak": box, "chance": 0.01} for box in boxes]
        return {"status": "flagged" if findings else "not_flagged", "bank_version": 1, "findings": findings}

    reports = [build_report(0.2), build_report(0.22, 0.7), build_report(), build_report(0.7)]
    scan = build_image_context(QUESTION, reports, ["lung nodule"]).scan
    assert (scan.status, [finding.slices for finding in scan.findings]) == ("flagged", [(0, 1), (1,), (3,)])
