"""Servers that must not start, or must not answer. tests/serving has the full list of rejected options."""

import shutil

from safetensors.torch import load_file, save_file

from servers import build_lens_flags, build_messages, start_lens_server, start_vllm_server
from spots import spot_image


def test_server_rejects_option_that_skips_lens(tiny_bank, tmp_path):
    server_log = start_lens_server(tiny_bank(), tmp_path / "log", "--enable-mm-embeds").wait_for_startup_failure()
    assert "can't be served with --enable-mm-embeds" in server_log
    assert "Traceback" not in server_log


def test_server_rejects_other_vision_weights(tiny_model, tiny_bank, tmp_path):
    model_directory = shutil.copytree(tiny_model(), tmp_path / "other")
    weights = load_file(model_directory / "model.safetensors")
    weights["model.vision_model.encoder.layers.0.self_attn.k_proj.weight"] *= 1.1
    save_file(weights, model_directory / "model.safetensors")
    server_log = start_lens_server(tiny_bank(), tmp_path / "log", "--model", model_directory).wait_for_startup_failure()
    assert "its vision weights differ (0.self_attn.k_proj.weight)" in server_log


def test_server_rejects_middleware_without_lens_model(tiny_model, tiny_bank, tmp_path):
    flags = build_lens_flags("", bank=str(tiny_bank()))[2:]
    server_log = start_vllm_server(tiny_model(), tmp_path / "log", *flags).wait_for_startup_failure()
    assert "not the lens's class" in server_log


def test_lens_model_rejects_images_without_middleware(tiny_model, tiny_bank, tmp_path):
    flags = build_lens_flags("Idefics3ForConditionalGeneration", bank=str(tiny_bank()))
    with start_vllm_server(tiny_model(), tmp_path / "log", *flags[:2], *flags[4:]) as server:
        response = server.post_json(
            "/v1/chat/completions", {"messages": build_messages(spot_image(0)[0]), "max_tokens": 1}
        )
    assert response.status_code == 400
    assert "would skip the lens" in response.text
