"""The Hulu-Med and RadFM adapters, on fakes with those models' attribute names, call signatures and patch orders."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn

from easylens import Lens, ModelError
from easylens.backbones import check_adapter, create_model_backbone
from easylens.backbones.crops import encode_crops
from easylens.backbones.encoder import Encoder
from easylens.loading import LoadedModel
from models.model_fixture import SPOT_POSITION, create_clean_image, create_spot_image


def create_container(**children):
    module = nn.Module()
    for name, child in children.items():
        setattr(module, name, child)
    return module


def assert_crop_tokens_localized(model, processor):
    """Assert that a bright region in one view of a crop changes that view's tokens most, at the region's position."""
    crops = torch.full((2, 6, 40, 40), 0.2)
    crops[1, 4, :16, 24:] = 1
    tokens = encode_crops(Encoder(model, create_model_backbone(model, processor)), crops, 1)
    difference = (tokens[1] - tokens[0]).norm(dim=-1)
    view, row, column = torch.unravel_index(difference.argmax(), difference.shape)
    assert (view, row < 2, column > 2) == (4, True, True)


class FakeHuluMed(nn.Module):
    """Patches are packed in square groups of `merge_size` a side, as by Qwen's image processor."""

    def __init__(self, image_token_id):
        super().__init__()
        vision_config = SimpleNamespace(num_hidden_layers=2)
        self.config = SimpleNamespace(model_type="hulumed_qwen2", image_token_index=image_token_id)
        self.config.vision_encoder_config = vision_config
        layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(2))
        encoder = create_container(embeddings=nn.Linear(3 * 14 * 14, 16), encoder=create_container(layers=layers))
        self.model = create_container(vision_encoder=encoder, embed_tokens=nn.Embedding(1000, 16))

    def get_input_embeddings(self):
        return self.model.embed_tokens

    def encode_images(self, pixel_values, grid_sizes, merge_sizes):
        hidden_states = self.model.vision_encoder.embeddings(pixel_values)
        for layer in self.model.vision_encoder.encoder.layers:
            hidden_states = layer(hidden_states)
        return hidden_states.view(-1, int(merge_sizes[0]) ** 2, 16).mean(1)

    def generate(self, input_ids, pixel_values, grid_sizes, merge_sizes):
        return self.encode_images(pixel_values, grid_sizes, merge_sizes)


@pytest.mark.parametrize("merge_size", [1, 2])
def test_hulu_adapter_passes_validation_and_rejects_video(tiny_model, merge_size):
    image_processor = transformers.Qwen2VLImageProcessor(merge_size=merge_size, temporal_patch_size=1)

    def process_images(images, **_):
        pixels, grids = image_processor(images, return_tensors="pt").values()
        return {"pixel_values": pixels, "grid_sizes": grids, "merge_sizes": torch.tensor([merge_size] * len(images))}

    def build_prompt(images):
        inputs = process_images(images)
        return {**inputs, "input_ids": torch.full((1, len(inputs["pixel_values"]) // merge_size**2), 3)}

    process_images.to_dict = image_processor.to_dict
    processor = SimpleNamespace(
        image_processor=process_images, tokenizer=transformers.AutoTokenizer.from_pretrained(tiny_model())
    )
    torch.manual_seed(0)
    model = FakeHuluMed(3)
    assert check_adapter(model, processor, build_prompt)
    assert_crop_tokens_localized(model, processor)
    with pytest.raises(ModelError, match="Pass the slices as images"):
        create_model_backbone(model, processor).views({"grid_sizes": torch.tensor([[5, 8, 8]])})


class FakeTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.ModuleList([nn.Linear(32, 32), nn.Linear(32, 32)]) for _ in range(4))

    def forward(self, hidden_states):
        for attention, feed_forward in self.layers:
            hidden_states = hidden_states + attention(hidden_states)
            hidden_states = hidden_states + feed_forward(hidden_states)
        return hidden_states


class FakeEmbeddingLayer(nn.Module):
    patch_size = 32

    def __init__(self):
        super().__init__()
        self.vision_encoder = create_container(
            to_patch_embedding=nn.Conv2d(3, 32, 8, 32), transformer=FakeTransformer()
        )

    def forward(self, text_input, vision_x):
        patches = self.vision_encoder.to_patch_embedding(vision_x[..., 12:, 12:, 0].flatten(0, 1)).flatten(2).mT
        return self.vision_encoder.transformer(patches).mean(1), None


class MultiLLaMAForCausalLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding_layer = FakeEmbeddingLayer()

    def generate(self, lang_x, vision_x):
        return self.embedding_layer(lang_x, vision_x)[0]


def test_radfm_adapter_indexes_and_rewrites_without_cue(bank_factory):
    torch.manual_seed(0)
    model = MultiLLaMAForCausalLM()
    source = LoadedModel("RadFM", model, None)

    def build_prompt(images):
        return {
            "lang_x": None,
            "vision_x": torch.cat([source.backbone.prepare(image)["vision_x"] for image in images], 1),
        }

    assert check_adapter(model, None, build_prompt)
    assert_crop_tokens_localized(model, None)
    inputs = build_prompt([create_clean_image(), create_spot_image()])
    with Lens.open(bank_factory(source)) as lens, lens.apply(model, None) as run:
        lens_output = model.generate(**inputs)
        with pytest.raises(ModelError, match="3-D input"):
            model.generate(None, torch.zeros(1, 1, 3, 64, 64, 8))
    assert list(map(torch.equal, lens_output, model.generate(**inputs), strict=False)) == [True, False]
    assert [(scan.study_size, scan.cued) for scan in run.scans] == [(2, ()), (2, ())]
    assert run.scans[1].findings[0].centre == pytest.approx(SPOT_POSITION, abs=0.07)
