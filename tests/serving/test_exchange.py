"""A request's options and its response's report, over a real socket to a real registry."""

import asyncio
import json
import os
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from easylens.errors import BankUnavailableError, InputError
from easylens.serving.exchange import Exchange
from easylens.serving.images import PromptImage
from easylens.serving.ipc import SOCKET_PATH_VARIABLE, reserve_socket_path, start_ipc_server
from easylens.serving.worker.registry import RequestState
from spots import spot_image

SPOT_IMAGE = spot_image(900, spots=[(0.3, 0.7)])[0]
JSON_HEADERS = [(b"content-type", b"application/json"), (b"content-length", b"10")]
STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8")]


@pytest.fixture
def socket_path(monkeypatch):
    environment = {name: value for name, value in os.environ.items() if name != SOCKET_PATH_VARIABLE}
    monkeypatch.setattr(os, "environ", environment)
    reserve_socket_path()
    return Path(os.environ[SOCKET_PATH_VARIABLE])


@pytest.fixture
def listening_worker(start_worker, socket_path):
    worker = start_worker()
    start_ipc_server(partial(RequestState, worker.registry))
    return worker


def simulate_request(worker, request, headers=JSON_HEADERS, chunks=(b'{"id":"a"}',), early_chunks=()):
    """Make vLLM's calls for one request, and return the headers and the body chunks that the client receives.

    If `worker` is None the image is never encoded. A stream sends its start and `early_chunks` before the encoding.
    """
    body, outgoing = json.dumps(request).encode(), asyncio.Queue()

    async def run_exchange():
        incoming = asyncio.Queue()
        with closing(Exchange(incoming.get, outgoing.put)) as exchange:
            for part in (body[:1], body[1:]):
                incoming.put_nowait({"type": "http.request", "body": part})
                await exchange.receive()
            cache_keys = await exchange.register_images([PromptImage("spot")])
            response_start = {"type": "http.response.start", "status": 200, "headers": headers}
            if headers is STREAM_HEADERS:
                await exchange.send(response_start)
                for chunk in early_chunks:
                    await exchange.send({"type": "http.response.body", "body": chunk})
            if worker:
                worker.encode_images(cache_keys, [SPOT_IMAGE])
            await exchange.fetch_report(cache_keys)
            if headers is not STREAM_HEADERS:
                await exchange.send(response_start)
            for chunk in chunks:
                await exchange.send({"type": "http.response.body", "body": chunk})

    asyncio.run(run_exchange())
    start_message, *body_messages = [outgoing.get_nowait() for _ in range(outgoing.qsize())]
    return dict(start_message["headers"]), [message["body"] for message in body_messages]


def test_exchange_adds_report_to_json_response_and_updates_length(listening_worker, socket_path):
    headers, (body,) = simulate_request(listening_worker, {"easylens": {"study_size": 3}})
    response = json.loads(body)
    (image,) = response["easylens"]["images"]
    assert (response["id"], response["easylens"]["bank_version"]) == ("a", 1)
    assert (image["status"], image["cued"], image["study_size"]) == ("flagged", ["bright spot"], 3)
    assert int(headers[b"content-length"]) == len(body)
    assert socket_path.parent.stat().st_mode & 0o077 == 0


def test_exchange_adds_report_only_to_first_stream_event_after_encoding(listening_worker):
    early_chunks = [b'data: {"n":0}\n\n']
    chunks = [b": ping\n\n", b'event: a\ndata: {"n":1}\n\n', b'data: {"n":2}\n\n']
    _, received_chunks = simulate_request(listening_worker, {}, STREAM_HEADERS, chunks, early_chunks)
    early_event, ping, first_event, second_event = received_chunks
    assert [early_event, ping, second_event] == [early_chunks[0], chunks[0], chunks[2]]
    event = json.loads(first_event.removeprefix(b"event: a\ndata: "))
    assert (event["n"], event["easylens"]["images"][0]["status"]) == (1, "flagged")


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ({"easylens": {"preset": "nonesuch"}}, "choose from report"),
        ({"easylens": {"study_size": 0}}, "study_size"),
        ({"easylens": {"study_size": True}}, "study_size"),
        ({"easylens": {"enabled": "no"}}, "enabled"),
        ({"easylens": {"size": 8}}, "size: Extra"),
        ({"easylens": False}, "JSON object"),
        ({"background": True}, "background"),
    ],
)
def test_exchange_rejects_invalid_options_before_calling_worker(body, expected_message):
    with pytest.raises(InputError, match=expected_message):
        simulate_request(None, body)


def test_exchange_fails_if_image_bypassed_lens(listening_worker):
    with pytest.raises(BankUnavailableError, match="could not examine"):
        simulate_request(None, {})


def test_exchange_fails_if_worker_is_unreachable(socket_path):
    with pytest.raises(BankUnavailableError, match="doesn't answer"):
        simulate_request(None, {})
