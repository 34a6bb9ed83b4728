"""Tiles and crops, which are never scored or edited, because the bank's positions refer to the whole image."""

from copy import copy

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from easylens.backbones import check_adapter, create_backbone
from models.model_fixture import TALL_SIZE, WIDE_SIZE, create_clean_image, create_spot_image, find_changed_rows

TOKENS_PER_VIEW = 64
PAN_AND_SCAN_OPTIONS = {
    "do_pan_and_scan": True,
    "pan_and_scan_min_crop_size": 32,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


@pytest.mark.parametrize(
    ("family", "options", "view_count", "edited_views"),
    [("idefics3", {"use_tiles": True}, 20, [9, 14, 19]), ("gemma3", PAN_AND_SCAN_OPTIONS, 8, [3, 6, 7])],
)
def test_apply_edits_only_whole_images(model_fixture_factory, family, options, view_count, edited_views):
    model_fixture = model_fixture_factory(family)
    prompts = (
        [create_clean_image(size=TALL_SIZE), create_spot_image(3, WIDE_SIZE), create_spot_image(4)],
        [create_spot_image(5)],
    )
    inputs = model_fixture.build_inputs(*prompts, **options)
    baseline_tokens = model_fixture.compute_visual_tokens(inputs)
    lens_tokens, scans = model_fixture.call_with_lens(model_fixture.compute_visual_tokens, inputs)

    assert len(baseline_tokens) == view_count * TOKENS_PER_VIEW
    assert sorted({row // TOKENS_PER_VIEW for row in find_changed_rows(baseline_tokens, lens_tokens)}) == edited_views
    _, untiled_scans = model_fixture.generate_with_lens(model_fixture.build_inputs(*prompts))
    assert [(scan.status, scan.study_size) for scan in scans] == [
        (scan.status, scan.study_size) for scan in untiled_scans
    ]
    assert [scan.peak for scan in scans[1:]] == [scan.peak for scan in untiled_scans[1:]]
    assert model_fixture.generate_with_lens(inputs)[1] == scans


@pytest.mark.parametrize(
    "processor_class_name", ["Idefics3ImageProcessor", "SmolVLMImageProcessor", "Idefics3ImageProcessorPil"]
)
@pytest.mark.parametrize("use_tiles", [True, False])
@pytest.mark.parametrize("shape", [(96, 96), (70, 151), (70, 151, 3), (301, 260, 3)], ids=str)
def test_idefics3_prepare_matches_processor_whole_view(idefics3, processor_class_name, use_tiles, shape):
    processor = copy(idefics3.processor)
    sizes = {"size": {"longest_edge": 384}, "max_image_size": {"longest_edge": 128}}
    processor.image_processor = getattr(transformers, processor_class_name)(**sizes, do_image_splitting=use_tiles)
    backbone = create_backbone(idefics3.model.config, processor)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
    expected_pixels = processor.image_processor(images=[image], return_tensors="pt")["pixel_values"]
    assert torch.equal(backbone.prepare(image)["pixel_values"], expected_pixels[:, -1:])


@pytest.mark.parametrize(
    ("processor_class_name", "settings", "expected_frame"),
    [
        ("CLIPImageProcessor", {}, (0.25, 0, 0.75, 1)),
        ("LlavaImageProcessor", {"do_pad": True}, (0, -0.5, 1, 1.5)),
        ("CLIPImageProcessor", {"size": {"shortest_edge": 160}}, (0.3, 0.1, 0.7, 0.9)),
        ("CLIPImageProcessor", {"size": {"height": 128, "width": 128}}, (0, 0, 1, 1)),
    ],
    ids=["cropped", "padded", "cropped on all sides", "resized"],
)
def test_llava_frame_matches_crop_and_padding(
    model_fixture_factory, monkeypatch, processor_class_name, settings, expected_frame
):
    model_fixture = model_fixture_factory("llava")
    settings = {"size": {"shortest_edge": 128}, "crop_size": {"height": 128, "width": 128}, **settings}
    monkeypatch.setattr(
        model_fixture.processor, "image_processor", getattr(transformers, processor_class_name)(**settings)
    )
    assert model_fixture.backbone.frame((200, 100)) == pytest.approx(expected_frame)
    assert check_adapter(model_fixture.model, model_fixture.processor)
