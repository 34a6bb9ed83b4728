"""`RemoteModel` against a mock transport. tests/vllm_live uses a real server."""

import json
import subprocess
import sys
from functools import partial

import httpx
import pytest

from easylens import InputError, ModelError
from easylens.serving.remote import RemoteModel
from made_scans import make_study_scan

URL = "http://127.0.0.1:8000"


@pytest.fixture
def mock_server(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.delenv("EASYLENS_ALLOW_CLEARTEXT_KEY", raising=False)
    return lambda handle_request: monkeypatch.setattr(
        httpx, "Client", partial(httpx.Client, transport=httpx.MockTransport(handle_request))
    )


def test_remote_model_ask_marks_answer_with_wrong_side(mock_server):
    bodies = []

    def handle_request(request):
        if request.content:
            bodies.append(json.loads(request.content))
        responses = {
            "/v1/easylens": {"window": None, "max_images": 999, "findings": ["lung nodule"]},
            "/v1/models": {"data": [{"id": "a-model"}]},
            "/v1/chat/completions": {
                "choices": [{"message": {"content": " Right."}}],
                "easylens": {"images": [{"findings": [], "edited_patches": 4}]},
            },
        }
        return httpx.Response(200, json=responses[request.url.path])

    mock_server(handle_request)
    with RemoteModel(f"{URL}/v1/") as remote:
        reply = remote.ask(make_study_scan(("left", 7.2)), "Which lung is it in?", compare=True)
        remote.ask(make_study_scan(("left", 7.2)), "Is this an MRI?")
    *bodies, unrelated_body = bodies
    assert [list(map(len, body["easylens"]["findings"])) for body in (bodies[0], unrelated_body)] == [[1], [0]]
    assert (reply.verdict, reply.model_answer, reply.rewritten_patch_count) == ("contradicts", "Right.", 4)
    texts = [body["messages"][0]["content"][-1]["text"] for body in bodies]
    assert texts == [reply.prompt_text, "Which lung is it in?"]
    assert [body["easylens"]["enabled"] for body in bodies] == [True, False]


@pytest.mark.parametrize(
    ("message", "finish_reason", "expected"),
    [
        ({"content": "<unused94>thought\nRight?<unused95>Left."}, "stop", ("Right?", "Left.", False, [10])),
        ({"content": "Left.", "reasoning": "Right?"}, "stop", ("Right?", "Left.", False, [10])),
        ({"content": None, "reasoning": "Right?"}, "length", ("Right?", "", True, [10, 2058])),
        ({"content": "Left, and"}, "length", (None, "Left, and", True, [10])),
    ],
)
def test_remote_model_ask_separates_thinking_and_reports_truncation(mock_server, message, finish_reason, expected):
    token_limits = []

    def handle_request(request):
        if request.content:
            body = json.loads(request.content)
            assert body["skip_special_tokens"] is False
            token_limits.append(body["max_tokens"])
        responses = {
            "/v1/easylens": {"window": None, "max_images": 999, "findings": ["lung nodule"]},
            "/v1/models": {"data": [{"id": "a-model"}]},
            "/v1/chat/completions": {
                "choices": [{"message": message, "finish_reason": finish_reason}],
                "easylens": {"images": [{"findings": [], "edited_patches": 4}]},
            },
        }
        return httpx.Response(200, json=responses[request.url.path])

    mock_server(handle_request)
    with RemoteModel(URL) as remote:
        reply = remote.ask(make_study_scan(("left", 7.2)), "Which lung is it in?", max_new_tokens=10)
    assert (reply.thinking, reply.model_answer, reply.truncated, token_limits) == expected


@pytest.mark.parametrize(
    ("status", "expected_message"), [(401, "VLLM_API_KEY"), (404, "no EasyLens"), (200, "no EasyLens"), (503, "busy")]
)
def test_remote_model_explains_error_response(mock_server, status, expected_message):
    mock_server(lambda request: httpx.Response(status, text="busy"))
    with pytest.raises(ModelError, match=expected_message):
        RemoteModel(URL)


@pytest.mark.parametrize(
    "url", ["host:8000", "http://user:secret@localhost", "http://localhost/?key=secret", "http://gpu.example"]
)
def test_remote_model_never_prints_key_or_sends_it_in_clear_text(mock_server, monkeypatch, url):
    mock_server(lambda request: pytest.fail("No request may be sent."))
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    with pytest.raises(InputError) as error:
        RemoteModel(url)
    assert "secret" not in str(error.value)


def test_remote_module_imports_neither_torch_nor_vllm():
    script = "import sys, easylens.serving.remote; print(sorted({'torch', 'vllm'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
