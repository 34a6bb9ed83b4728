"""Validation of an image against the bank: its scale, its window and its cropped fraction."""

import json
import shutil

import pytest
import transformers
from PIL import Image

from easylens import InputError, Lens, ModelError
from easylens.backbones.fingerprint import check_model_matches_bank
from easylens.backbones.image_metadata import record_image_metadata
from easylens.backbones.llava import complete_processor
from easylens.imaging.stamps import build_png_info, get_stamped_window, stamped
from easylens.injection.step import check_image_matches_bank
from easylens.loading import LoadedModel, ModelSource
from models.model_fixture import ModelFixture, create_clean_image, create_spot_image


@pytest.fixture(scope="module")
def windowed_llava(tiny_model, tiny_bank):
    return ModelFixture(tiny_model("llava"), tiny_bank("llava", window="lung"))


def scan_directly(model_fixture, *images, processor=None):
    encoder = model_fixture.lens.encoder(LoadedModel("tiny", model_fixture.model, processor or model_fixture.processor))
    return list(model_fixture.lens.scan(images, encoder=encoder))


def scan_with_apply(model_fixture, *images):
    """Call the processor while the lens is applied, and return the scans."""
    with model_fixture.lens.apply(model_fixture.model, model_fixture.processor) as run:
        model_fixture.generate_logits(model_fixture.build_inputs(images))
    return run.scans


def scan_preprocessed_inputs(model_fixture, *images):
    """Preprocess before `apply`, as `prompt` does, and copy the inputs, as a transfer to a GPU does."""
    with record_image_metadata(model_fixture.processor):
        inputs = model_fixture.build_inputs(images)
    return model_fixture.generate_with_lens({name: value.clone() for name, value in inputs.items()})[1]


parametrize_scan_function = pytest.mark.parametrize(
    "scan_images", [scan_directly, scan_with_apply, scan_preprocessed_inputs]
)


@parametrize_scan_function
def test_lens_rejects_image_in_different_window(windowed_llava, scan_images):
    with pytest.raises(InputError, match="window lung, so it can't be used with -1350:150"):
        scan_images(windowed_llava, create_clean_image(), stamped(create_spot_image(), "-1350:150"))


@parametrize_scan_function
def test_window_verified_requires_stamped_image(windowed_llava, idefics3, scan_images):
    scans = scan_images(windowed_llava, stamped(create_spot_image(), "lung"), create_spot_image(3))
    assert [(scan.flagged, scan.window_verified) for scan in scans] == [(True, True), (True, False)]
    assert scan_images(idefics3, stamped(create_spot_image(), "lung"))[0].window_verified is None


@parametrize_scan_function
def test_unseen_reports_cropped_fraction(windowed_llava, idefics3, scan_images):
    scans = scan_images(windowed_llava, create_clean_image(size=(192, 96)), create_clean_image())
    assert [scan.unseen for scan in scans] == [0.5, 0]
    assert scan_images(idefics3, create_clean_image(size=(192, 96)))[0].unseen == 0


def test_scan_reports_unknown_metadata_for_unrecorded_pixels(windowed_llava, idefics3):
    image = stamped(create_clean_image(77, (150, 96)), "lung")
    _, (cropped_scan,) = windowed_llava.generate_with_lens(windowed_llava.build_inputs([image]))
    _, (resized_scan,) = idefics3.generate_with_lens(idefics3.build_inputs([image]))
    assert (cropped_scan.window_verified, cropped_scan.unseen, resized_scan.unseen) == (False, None, 0)


def test_build_png_info_keeps_only_window(tmp_path):
    image = stamped(create_clean_image(), "-160:240")
    image.info["PatientName"] = "someone"
    image.save(tmp_path / "slice.png", pnginfo=build_png_info(image))
    with Image.open(tmp_path / "slice.png") as reloaded:
        assert (get_stamped_window(reloaded.convert("L")), len(reloaded.info)) == ("-160:240", 1)


@pytest.mark.parametrize("image_size", [96, 256])
def test_lens_rejects_qwen_with_different_pixel_limits(model_fixture_factory, image_size):
    model_fixture = model_fixture_factory("qwen2_5_vl")
    size = {"shortest_edge": image_size**2, "longest_edge": image_size**2}
    processor = transformers.AutoProcessor.from_pretrained(model_fixture.checkpoint, size=size)
    message_pattern = f"grid of {image_size // 8}x{image_size // 8} patches.*max_pixels"
    with pytest.raises(InputError, match=message_pattern):
        model_fixture.generate_with_lens(model_fixture.build_inputs([create_spot_image()], size=size))
    with pytest.raises(InputError, match=message_pattern):
        scan_directly(model_fixture, create_spot_image(), processor=processor)


@pytest.mark.parametrize(
    ("grid_range", "accepted_grids", "rejected_grids"),
    [((), [(16, 16), (12, 22)], [(14, 14), (18, 18)]), (((10, 10), (30, 30)), [(9, 9), (33, 33)], [(8, 8), (34, 34)])],
    ids=["format 1", "a range"],
)
def test_check_image_matches_bank_bounds_patch_count(idefics3, grid_range, accepted_grids, rejected_grids):
    recipe = idefics3.lens.description.recipe.model_copy(update={"grid": (16, 16), "grid_range": grid_range})
    for grid in accepted_grids:
        check_image_matches_bank(recipe, grid, None)
    for grid in rejected_grids:
        with pytest.raises(InputError, match="another scale"):
            check_image_matches_bank(recipe, grid, None)


@pytest.mark.parametrize(("setting", "value"), [("resample", 0), ("rescale_factor", 1 / 256), ("do_rescale", False)])
def test_apply_rejects_different_resampling_if_bank_records_it(idefics3, monkeypatch, setting, value):
    monkeypatch.setattr(idefics3.processor.image_processor, setting, value)
    with pytest.raises(ModelError, match=f"its processor has {setting}="):
        idefics3.lens.apply(idefics3.model, idefics3.processor)
    recipe = idefics3.lens.description.recipe
    format_1_preprocessing = {name: stored for name, stored in recipe.preprocessing.items() if name != setting}
    format_1_recipe = recipe.model_copy(update={"preprocessing": format_1_preprocessing})
    check_model_matches_bank(idefics3.model, idefics3.backbone, format_1_recipe)


def test_complete_processor_fills_llava_settings_from_config(tiny_model, tmp_path):
    checkpoint = shutil.copytree(tiny_model("llava"), tmp_path / "older")
    settings = json.loads((checkpoint / "processor_config.json").read_text())
    setting_names = ("patch_size", "vision_feature_select_strategy", "num_additional_image_tokens")
    expected = [settings.pop(name) for name in setting_names]
    (checkpoint / "processor_config.json").write_text(json.dumps(settings))

    standalone_processor = transformers.AutoProcessor.from_pretrained(checkpoint)
    complete_processor(standalone_processor)
    for processor in (standalone_processor, ModelSource(checkpoint).backbone.processor):
        assert [getattr(processor, name) for name in setting_names] == expected


def test_processor_can_be_saved_while_lens_is_applied(idefics3, tmp_path):
    with Lens.open(idefics3.bank_directory) as lens, lens.apply(idefics3.model, idefics3.processor):
        idefics3.processor.save_pretrained(tmp_path)
    reloaded = transformers.AutoProcessor.from_pretrained(tmp_path)
    assert reloaded.image_processor.to_dict() == idefics3.processor.image_processor.to_dict()
