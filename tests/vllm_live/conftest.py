import json
import re
from functools import cache

import pytest

from tiny_models import save_tiny

pytest.register_assert_rewrite("load", "parity", "servers")

UNNESTED_VISION_PREFIX = r"vision_tower\.(?!vision_model)"


def pytest_configure(config):
    config.addinivalue_line("markers", "smolvlm: the server that runs the real SmolVLM-256M, which CI starts")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return cache(lambda family="idefics3": save_servable_model(family, tmp_path_factory.mktemp(family)))


def save_servable_model(family, directory):
    """Save a tiny model, adding what vLLM reads from the published checkpoints and transformers doesn't need."""
    from safetensors.torch import load_file, save_file
    from transformers import AutoModelForImageTextToText, AutoProcessor

    save_tiny(family, directory)
    if family == "gemma3":
        model = AutoModelForImageTextToText.from_pretrained(directory)
        processor = AutoProcessor.from_pretrained(directory)
        processor.tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
        model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
        model.save_pretrained(directory)
        processor.save_pretrained(directory)
    if family == "qwen3_vl":
        config = json.loads((directory / "config.json").read_text())
        config["text_config"]["rope_parameters"]["mrope_interleaved"] = True
        (directory / "config.json").write_text(json.dumps(config))
    if family == "gemma4":
        return directory
    weights_path = directory / "model.safetensors"
    weights = {
        re.sub(UNNESTED_VISION_PREFIX, "vision_tower.vision_model.", name): value.clone()
        for name, value in load_file(weights_path).items()
    }
    save_file(weights, weights_path, {"format": "pt"})
    return directory
