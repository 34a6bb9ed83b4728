"""The study routes inside vLLM, on a tiny Idefics3 that `easylens serve` starts."""

import json
import os
import subprocess
import sys

import httpx
import openai
import pytest

from easylens_cli.main import main
from servers import API_KEY, SINGLE_VIEW_FLAGS, build_messages, start_lens_server
from service_nodes import zip_directory
from spot_studies import WINDOW, write_series
from spots import spot_image

QUESTION = "How large is the bright spot?"


@pytest.fixture(scope="module")
def server(tiny_bank, tmp_path_factory):
    log_path = tmp_path_factory.mktemp("studies") / "log"
    with start_lens_server(tiny_bank(), log_path, f"--window={WINDOW}", *SINGLE_VIEW_FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def series_directory(tmp_path_factory):
    return write_series(tmp_path_factory.mktemp("series") / "ct")


def run_curl(server, path, *arguments):
    command = ["curl", "-sS", "--noproxy", "*", "-H", f"Authorization: Bearer {API_KEY}"]
    return json.loads(subprocess.check_output([*command, *map(str, arguments), server.url + path]))


@pytest.fixture(scope="module")
def job(server, series_directory):
    series_directory.with_suffix(".zip").write_bytes(zip_directory(series_directory))
    return run_curl(server, "/v1/studies?wait=900", "-X", "POST", "-T", series_directory.with_suffix(".zip"))


@pytest.fixture(scope="module")
def reply(server, job):
    body = json.dumps({"question": QUESTION, "max_new_tokens": 3})
    return run_curl(server, f"/v1/studies/{job['id']}/questions", "--json", body)


def create_study_completion(server, job_id, **arguments):
    return server.client.chat.completions.create(
        model=server.model,
        messages=[{"role": "user", "content": QUESTION}],
        max_tokens=3,
        temperature=0,
        extra_body={"easylens": {"study": job_id}},
        **arguments,
    )


def test_question_route_gives_the_reply_of_local_ask(job, reply, series_directory, tiny_bank, capsys):
    assert job["result"]["status"] == "flagged"
    options = f"--bank={tiny_bank()}", f"--window={WINDOW}", "--max-new-tokens=3", "--json"
    with pytest.raises(SystemExit, match="0"):
        main(["ask", str(series_directory), QUESTION, *options])
    local_reply = json.loads(capsys.readouterr().out)
    assert reply["cued"]
    for key in local_reply.keys() - {"image", "scans"}:
        assert reply[key] == local_reply[key], key


def test_ask_command_uploads_without_torch_and_deletes_its_job(server, job, reply, series_directory):
    script = "import sys; sys.modules['torch'] = None; from easylens_cli.main import main; main()"
    arguments = "ask", series_directory, "--server", server.url, "--max-new-tokens=3", "--compare"
    environment = os.environ | {"VLLM_API_KEY": API_KEY}
    conversation = f"{QUESTION}\nIs this an MRI?\n"
    output = subprocess.check_output(
        [sys.executable, "-c", script, *arguments], input=conversation, env=environment, text=True
    )
    assert reply["findings_section"] in output
    assert output.count("Question: ") == 2
    assert [summary["id"] for summary in run_curl(server, "/v1/studies")] == [job["id"]]


def test_chat_completion_about_study_is_checked(server, job, reply):
    response = create_study_completion(server, job["id"])
    report = response.easylens
    assert (report["verdict"], report["study"]["slices"]) == (reply["verdict"], reply["slices"])
    assert [image["status"] for image in report["images"]] == ["flagged"] * len(reply["slices"])
    assert response.choices[0].message.content.startswith(report["checks"][0]["warning"])
    assert report["verdict"] != "no_conflict"  # the random model never states the size


def test_stream_about_study_ends_with_verdict(server, job, reply):
    *chunks, last_chunk = create_study_completion(server, job["id"], stream=True)
    assert last_chunk.easylens["verdict"] == reply["verdict"]
    assert last_chunk.choices[0].delta.content.endswith(last_chunk.easylens["checks"][0]["warning"])
    assert not any("verdict" in getattr(chunk, "easylens", {}) for chunk in chunks)


def test_answer_about_flagged_image_is_checked(server):
    request = {"messages": build_messages(spot_image(910, spots=[(0.6, 0.4)])[0], question=QUESTION), "max_tokens": 3}
    assert server.client.chat.completions.create(model=server.model, **request).easylens["verdict"] == "unconfirmed"
    *_, last_chunk = server.client.chat.completions.create(
        model=server.model, **request, stream=True, stream_options={"include_usage": True}
    )
    assert (last_chunk.easylens["verdict"], last_chunk.usage.completion_tokens > 0) == ("unconfirmed", True)


def test_study_routes_share_the_servers_key_metrics_and_document(server, job):
    chat_body = {"messages": [{"role": "user", "content": QUESTION}], "easylens": {"study": job["id"]}}
    for path in ("/v1/studies", "/v1/chat/completions"):
        assert server.post_json(path, chat_body, key="other").status_code == 401
    with pytest.raises(openai.NotFoundError, match="no such job"):
        create_study_completion(server, "nonesuch")
    assert server.fetch_metrics()["easylens_study_scan_seconds_count"] >= 1
    assert "/v1/studies" in httpx.get(f"{server.url}/openapi.json", timeout=600, trust_env=False).json()["paths"]
    assert job["id"] not in server.log_path.read_text()
