"""Loading of a full or trimmed model by name, and its error messages."""

import shutil
from unittest.mock import Mock

import pytest
import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file, save_file

from easylens import InputError, ModelError
from easylens.backbones.encoder import Encoder
from easylens.loading import ModelSource
from models.model_fixture import WIDE_SIZE, create_spot_image


def test_load_trimmed_model_is_small_silent_and_equivalent(tiny_model, family, device, capfd):
    checkpoint = tiny_model(family)
    capfd.readouterr()
    source = ModelSource(checkpoint, device, "float32")
    trimmed_model, full_model = source.load(2), source.load()
    assert capfd.readouterr() == ("", "")

    assert len(source.backbone.blocks(trimmed_model)) == 2
    assert trimmed_model.num_parameters() < full_model.num_parameters() / 2
    inputs = source.backbone.prepare(create_spot_image(size=WIDE_SIZE))
    trimmed_tokens, grid = Encoder(trimmed_model, source.backbone).encode(inputs, [0, 1])
    full_tokens, _ = Encoder(full_model, source.backbone).encode(inputs, [0, 1])
    assert trimmed_tokens[1].shape == (grid[0] * grid[1], 64)
    assert torch.equal(trimmed_tokens[1], full_tokens[1])


def test_encode_stops_after_last_requested_block(idefics3):
    inputs = idefics3.backbone.prepare(create_spot_image())
    block_hook = Mock(return_value=None)
    with idefics3.backbone.blocks(idefics3.model)[3].register_forward_pre_hook(block_hook):
        tokens, _ = Encoder(idefics3.model, idefics3.backbone).encode(inputs, [2])
    assert list(tokens) == [2]
    block_hook.assert_not_called()


def test_load_with_auto_device_supports_apply(idefics3):
    source = ModelSource(idefics3.checkpoint, "auto", "float32")
    model = source.load()
    with idefics3.lens.apply(model, source.backbone.processor) as run:
        model(**idefics3.build_inputs([create_spot_image()]).to(source.device))
    assert run.scans[0].flagged


def test_model_source_explains_gated_model(monkeypatch):
    gated_error = GatedRepoError("401", response=Mock(status_code=401, headers={}))
    monkeypatch.setattr(transformers.utils.hub, "hf_hub_download", Mock(side_effect=gated_error))
    with pytest.raises(ModelError, match=r"gated.*https://huggingface\.co/some/gated-model.*hf auth login"):
        ModelSource("some/gated-model")


def test_model_source_rejects_unsupported_model_before_loading_weights(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="'gpt2' are not supported"):
        ModelSource(tmp_path)


def test_model_source_rejects_llava_without_clip(tiny_model, tmp_path):
    shutil.copytree(tiny_model("llava"), tmp_path, dirs_exist_ok=True)
    transformers.LlavaConfig(vision_config={"model_type": "siglip_vision_model"}).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="CLIP vision encoder"):
        ModelSource(tmp_path)


def test_model_source_error_names_empty_directory(tmp_path):
    with pytest.raises(ModelError, match=f"Can't load the model {tmp_path}"):
        ModelSource(tmp_path)


@pytest.mark.parametrize(("family", "block_count"), [("gemma3", 2), ("qwen2_5_vl", 2), ("idefics3", None)])
def test_load_rejects_corrupt_checkpoint(tiny_model, family, tmp_path, block_count):
    weights_path = shutil.copytree(tiny_model(family), tmp_path / "model") / "model.safetensors"
    source, tensors = ModelSource(weights_path.parent), load_file(weights_path)
    del tensors[next(name for name in tensors if ".1.mlp" in name and "vis" in name)]
    save_file(tensors, weights_path)
    with pytest.raises(ModelError, match=r"lacks weights, such as .*\.1\.mlp"):
        source.load(block_count)
    weights_path.write_bytes(weights_path.read_bytes()[:1000])
    with pytest.raises(ModelError, match="Can't load the model"):
        source.load(block_count)


@pytest.mark.parametrize("options", [{"device": "cuda:99"}, {"device": "gpu"}, {"dtype": "int4"}], ids=str)
def test_model_source_error_names_invalid_device_or_dtype(tiny_model, options):
    with pytest.raises(InputError, match=next(iter(options.values()))):
        ModelSource(tiny_model("idefics3"), **options)


def test_load_disables_hub_kernels(tiny_model, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    assert not ModelSource(tiny_model("idefics3")).load().use_kernels
