"""What is particular to Gemma 4, beyond the conformance suite."""

import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from easylens.backbones import check_adapter
from easylens.backbones.crops import CROP_GRID_SIZE, encode_crops
from easylens.backbones.encoder import Encoder
from easylens.errors import InputError
from easylens.loading import ModelSource
from models.model_fixture import create_spot_image
from tiny_models import GRID_SIZE, save_tiny


def test_check_adapter_passes_with_published_pooling_size(tmp_path):
    source = ModelSource(save_tiny("gemma4", tmp_path, pooling_size=3), "cpu", "float32")
    assert len(check_adapter(source.load(), source.backbone.processor)) == 5


@torch.no_grad()
def test_encode_crops_equals_stock_encoder_on_central_patches(tiny_model):
    source = ModelSource(tiny_model("gemma4"), "cpu", "float32")
    encoder = Encoder(source.load(2), source.backbone)
    pixels = torch.randint(256, (GRID_SIZE * 8,) * 2, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    first_index = (GRID_SIZE - CROP_GRID_SIZE) // 2
    central = slice(first_index * 8, (first_index + CROP_GRID_SIZE) * 8)
    (tokens,) = encode_crops(encoder, pixels[None, None, central, central] / 255, 1)[0]

    inputs = source.backbone.prepare(Image.fromarray(pixels.numpy()))
    position_ids = inputs["image_position_ids"]
    is_central = ((position_ids >= first_index) & (position_ids < first_index + CROP_GRID_SIZE)).all(-1)
    vision_encoder = encoder.model.model.vision_tower
    embeddings = vision_encoder.patch_embedder(inputs["pixel_values"], position_ids, ~is_central)
    expected = vision_encoder.encoder(embeddings, is_central, position_ids).last_hidden_state[is_central]
    assert_close(tokens.flatten(0, 1), expected, atol=1e-4, rtol=1e-4)


def test_apply_rejects_other_token_budget(model_fixture_factory):
    model_fixture = model_fixture_factory("gemma4")
    with pytest.raises(InputError, match="patches"):
        model_fixture.generate_with_lens(model_fixture.build_inputs([create_spot_image()], max_soft_tokens=280))
