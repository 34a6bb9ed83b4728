"""The HTTP API, on a tiny Idefics3 that is started with the plain vLLM flags."""

import json

import httpx
import openai
import pytest
from PIL import Image

from easylens.imaging.stamps import stamped
from easylens.serving.client import encode_image_part, study_request
from parity import Reference, check_server_matches_library
from servers import QUESTION, build_lens_flags, build_messages, start_vllm_server
from spots import spot_image

SPOT, HEALTHY = spot_image(910, spots=[(0.6, 0.4)])[0], spot_image(901)[0]
CHAT_PATH = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(tiny_model, tiny_bank, tmp_path_factory):
    flags = build_lens_flags("Idefics3ForConditionalGeneration", bank=str(tiny_bank(window="lung")))
    log_path = tmp_path_factory.mktemp("api") / "log"
    with start_vllm_server(tiny_model(), log_path, "--dtype", "float32", *flags) as server:
        yield server


def test_server_matches_library_with_tiles(server, tiny_bank):
    check_server_matches_library(server, Reference(tiny_bank()))


def test_cache_hit_has_same_report_as_first_answer(server):
    image = spot_image(911, spots=[(0.2, 0.2)])[0]
    first = server.ask_question(image)
    encoded_count = server.fetch_metrics()["easylens_lens_seconds_count"]
    repeated, other_question = server.ask_question(image), server.ask_question(image, question="Describe it.")
    assert server.fetch_metrics()["easylens_lens_seconds_count"] == encoded_count
    assert first.report == repeated.report == other_question.report
    assert first.report["bank_version"] == 1
    assert first.report["images"][0]["cued"] == ["bright spot"]


def test_stream_reports_before_first_token(server):
    stream = server.client.chat.completions.create(
        model=server.model, messages=build_messages(HEALTHY, SPOT), max_tokens=4, stream=True, n=2
    )
    first, *rest = stream
    assert first.easylens == server.ask_question(HEALTHY, SPOT).report
    assert not first.choices[0].delta.content
    assert rest


def test_study_size_defaults_to_prompt_image_count(server):
    def get_first_image_report(*images, **options):
        return server.ask_question(*images, **options).report["images"][0]

    assert [get_first_image_report(SPOT)["study_size"], get_first_image_report(SPOT, HEALTHY)["study_size"]] == [1, 2]
    assert get_first_image_report(SPOT, study_size=4) == get_first_image_report(SPOT, HEALTHY, HEALTHY, study_size=4)


def test_study_size_is_counted_per_chat_turn(server):
    chat = [*build_messages(SPOT), {"role": "assistant", "content": "Yes"}, *build_messages(HEALTHY, HEALTHY)]
    images = server.post_json(CHAT_PATH, {"messages": chat, "max_tokens": 1}).json()["easylens"]["images"]
    assert [image["study_size"] for image in images] == [1, 2, 2]
    assert images[:1] == server.ask_question(SPOT).report["images"]


def test_image_window_is_verified_rejected_or_unknown(server):
    answer = server.ask_question(stamped(SPOT.copy(), "lung"), stamped(SPOT.convert("L"), "lung"), SPOT)
    images = answer.report["images"]
    assert [image["window_verified"] for image in images] == [True, True, False]
    with pytest.raises(openai.BadRequestError, match="built with the window lung"):
        server.ask_question(stamped(SPOT.copy(), "-1350:150"))


def test_text_only_prompt_reports_bank_version(server):
    assert server.ask_question().report == {"enabled": True, "bank_version": 1, "images": []}


def test_other_endpoints_include_report(server):
    url = encode_image_part(SPOT)["image_url"]["url"]
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    input_image = {"type": "input_image", "image_url": url, "detail": "auto"}
    bodies = {
        "/v1/responses": {"input": [{"role": "user", "content": [input_image]}], "max_output_tokens": 2},
        "/v1/messages": {"messages": [{"role": "user", "content": [{"type": "image", "source": source}]}]},
        f"{CHAT_PATH}/batch": {"messages": [build_messages(SPOT)]},
    }
    for path, body in bodies.items():
        response = server.post_json(path, {"model": server.model, "max_tokens": 2} | body)
        assert response.json()["easylens"] == server.ask_question(SPOT).report, path


@pytest.mark.parametrize(
    "extra_body",
    [
        {"easylens": {"preset": "nonesuch"}},
        {"easylens": {"study_size": 0}},
        {"easylens": {"strength": 4}},
        {"easylens": {"do_image_splitting": False}},
        {"easylens": "off"},
        {"mm_processor_kwargs": {"do_image_splitting": False}},
    ],
    ids=json.dumps,
)
@pytest.mark.parametrize("stream", [False, True])
def test_server_rejects_unsupported_request_options(server, extra_body, stream):
    response = server.post_json(
        CHAT_PATH, {"messages": build_messages(SPOT), "max_tokens": 1, "stream": stream} | extra_body
    )
    assert response.status_code == 400, response.text


def test_server_survives_malformed_and_unusual_images(server):
    broken = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]}]
    assert 400 <= server.post_json(CHAT_PATH, {"messages": broken}).status_code < 500
    for image in (Image.new("RGB", (96, 96)), Image.new("RGBA", (7, 300), "white"), Image.new("1", (2, 2))):
        assert server.ask_question(image).statuses == ["foreign"]
    assert server.ask_question(SPOT).statuses == ["flagged"]


def test_server_reveals_nothing_without_api_key(server):
    body = {"messages": build_messages(SPOT), "max_tokens": 1, "easylens": {"preset": "nonesuch"}}
    unauthorized_response = server.post_json(CHAT_PATH, body, key="wrong")
    assert (unauthorized_response.status_code, unauthorized_response.json()) == (401, {"error": "Unauthorized"})
    assert httpx.get(f"{server.url}/v1/easylens", trust_env=False).status_code == 401
    with pytest.raises(openai.AuthenticationError):
        study_request(server.client.with_options(api_key="wrong"), "unread.png", QUESTION)
    # vLLM requires no API key at this path.
    image_response = server.post_json("/invocations", {"messages": build_messages(SPOT), "max_tokens": 1}, key="wrong")
    assert image_response.status_code == 400
    text_response = server.post_json("/invocations", {"messages": build_messages(), "max_tokens": 1}, key="wrong")
    assert "easylens" not in text_response.json()


def test_study_request_is_accepted_by_server(server, tmp_path):
    SPOT.save(tmp_path / "spot.png")
    request = study_request(server.client, tmp_path / "spot.png", QUESTION, cue=False)
    (image,) = server.client.chat.completions.create(**request, max_tokens=1).easylens["images"]
    assert (image["status"], image["cued"]) == ("flagged", [])


def test_metrics_count_images_and_report_bank_version(server):
    before = server.fetch_metrics()
    blank = Image.new("RGB", (50, 50))
    assert server.ask_question(SPOT, blank, blank, study_size=5).statuses == ["flagged", "foreign", "foreign"]
    after = server.fetch_metrics()
    metric_names = (
        "images_total",
        "images_flagged_total",
        "images_foreign_total",
        "lens_seconds_count",
        "failures_total",
    )
    assert [after[f"easylens_{name}"] - before[f"easylens_{name}"] for name in metric_names] == [3, 1, 2, 2, 0]
    assert after["easylens_bank_version"] == 1
    assert after["easylens_bank_version_age_seconds"] > before["easylens_bank_version_age_seconds"] > 0
