"""Selection of the default device and dtype. A small GPU is simulated by patching its memory budget."""

import warnings

import pytest
import torch

from easylens import devices, loading
from easylens.backbones.fingerprint import check_model_matches_bank
from easylens.loading import ModelSource
from easylens.numerics import tensors
from models.model_fixture import ModelFixture, create_spot_image


@pytest.fixture
def bfloat16_checkpoint(model_fixture_factory, tmp_path):
    """A Gemma 3 checkpoint in bfloat16, the dtype of MedGemma's published weights."""
    model_fixture = model_fixture_factory("gemma3")
    bfloat16_fixture = ModelFixture(model_fixture.checkpoint, model_fixture.bank_directory, dtype=torch.bfloat16)
    bfloat16_fixture.model.save_pretrained(tmp_path)
    model_fixture.processor.save_pretrained(tmp_path)
    return tmp_path


def simulate_hardware(monkeypatch, has_bfloat16, budget_bytes):
    monkeypatch.setattr(loading, "has_bfloat16", lambda device: has_bfloat16)
    monkeypatch.setattr(loading, "get_weight_memory_budget", lambda device: budget_bytes)


def copy_recipe_with_dtype(model_fixture, dtype):
    return model_fixture.lens.description.recipe.model_copy(update={"dtype": dtype})


@pytest.mark.parametrize(
    ("has_bfloat16", "budget_bytes", "expected"),
    [
        (True, 1e9, torch.bfloat16),
        (False, 1e9, torch.float32),
        (False, None, torch.float32),
        (False, 2e6, torch.bfloat16),
    ],
)
def test_model_source_selects_fast_dtype_that_fits(
    bfloat16_checkpoint, monkeypatch, has_bfloat16, budget_bytes, expected
):
    simulate_hardware(monkeypatch, has_bfloat16, budget_bytes)
    assert ModelSource(bfloat16_checkpoint, "cpu").dtype == expected


def test_for_bank_uses_bank_dtype_unless_explicit(idefics3, monkeypatch):
    simulate_hardware(monkeypatch, True, None)
    source = ModelSource(idefics3.checkpoint, "cpu")
    explicit_source = ModelSource(idefics3.checkpoint, "cpu", "float16")
    assert source.for_bank(copy_recipe_with_dtype(idefics3, "float32")).load(2).dtype == torch.float32
    assert source.for_bank(copy_recipe_with_dtype(idefics3, None)).dtype == source.dtype == torch.bfloat16
    assert explicit_source.for_bank(copy_recipe_with_dtype(idefics3, "float32")).dtype == torch.float16


def test_load_keeps_float32_vision_encoder_on_small_gpu(model_fixture_factory, bfloat16_checkpoint, monkeypatch):
    model_fixture = ModelFixture(
        bfloat16_checkpoint, model_fixture_factory("gemma3").bank_directory, dtype=torch.float32
    )
    inputs = model_fixture.build_inputs([create_spot_image()])
    _, expected = model_fixture.generate_with_lens(inputs)
    simulate_hardware(monkeypatch, False, 2e6)
    recipe = copy_recipe_with_dtype(model_fixture, "float32")
    model_fixture.model = ModelSource(bfloat16_checkpoint, "cpu").for_bank(recipe).load()
    assert (model_fixture.model.dtype, model_fixture.model.get_decoder().dtype) == (torch.float32, torch.bfloat16)
    assert model_fixture.generate_with_lens(inputs)[1] == expected
    assert expected[0].cued


def test_check_model_matches_bank_warns_on_dtype_mismatch(idefics3):
    with pytest.warns(UserWarning, match="built in bfloat16, and this model's vision encoder runs in float32"):
        check_model_matches_bank(idefics3.model, idefics3.backbone, copy_recipe_with_dtype(idefics3, "bfloat16"))
    with warnings.catch_warnings(action="error"):
        check_model_matches_bank(idefics3.model, idefics3.backbone, copy_recipe_with_dtype(idefics3, "float32"))


@pytest.mark.parametrize(("accelerator", "expected"), [(torch.device("meta"), "meta"), (None, "cpu")])
def test_resolve_device_defaults_to_accelerator(monkeypatch, accelerator, expected):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: accelerator)
    assert devices.resolve_device(None).type == expected


def test_dot_products_work_without_private_torch_operators(monkeypatch):
    left, right = torch.randn(2, 300, 300, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    assert torch.equal(tensors.compute_dot_products(left, right), left @ right.T)
    assert torch.equal(tensors.prepare_dot_products(right)(left), left @ right.T)
