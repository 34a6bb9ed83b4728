"""A tiny random Gemma 3 in the configurations that MedGemma is used in: with a LoRA, quantized, or both."""

from copy import copy

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from easylens import InputError, Lens, ModelError
from easylens.loading import LoadedModel, ModelSource
from models.model_fixture import ModelFixture, create_clean_image, create_spot_image

LANGUAGE_MODULE_PATTERN = r".*language_model.*\.(q|v)_proj"
# The LoRA options in Google's fine-tuning notebook.
GOOGLE_NOTEBOOK_OPTIONS = {"target_modules": "all-linear", "modules_to_save": ["lm_head", "embed_tokens"]}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::UserWarning:bitsandbytes")


@pytest.fixture
def gemma3(model_fixture_factory):
    return model_fixture_factory("gemma3")


def load_fresh_model(model_fixture, **load_options):
    return transformers.AutoModelForImageTextToText.from_pretrained(model_fixture.checkpoint, **load_options)


def add_adapter(model, trained=True, config=peft.LoraConfig, **options):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        peft_model = peft.get_peft_model(model, config(**options))
        for name, weight in peft_model.named_parameters():
            if trained and ("lora_B" in name or "ia3_l" in name):
                weight.data += 0.02 * torch.randn_like(weight)
    return peft_model.eval()


def compute_scores(model_fixture, model, lens=None):
    """Return the scores of a spot image and a clean image under `model`, and assert that only the first is cued."""
    fixture_copy = copy(model_fixture)
    fixture_copy.model, fixture_copy.lens = model, lens or model_fixture.lens
    inputs = model_fixture.build_inputs([create_spot_image()], [create_clean_image()])
    _, scans = fixture_copy.generate_with_lens(inputs)
    assert [len(scan.cued) for scan in scans] == [1, 0]
    return [scan.score for scan in scans]


def get_expected_scores(model_fixture):
    return pytest.approx(compute_scores(model_fixture, model_fixture.model), abs=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": LANGUAGE_MODULE_PATTERN},
        {"target_modules": ["q_proj", "v_proj"], "trained": False},
        {"target_modules": ["q_proj"], "modules_to_save": ["layer_norm1"], "use_dora": True, "trained": False},
        GOOGLE_NOTEBOOK_OPTIONS | {"trained": False},
    ],
    ids=["language", "untrained", "dora", "notebook"],
)
def test_apply_accepts_adapter_that_preserves_vision_weights(gemma3, options):
    peft_model = add_adapter(load_fresh_model(gemma3), **options)
    assert compute_scores(gemma3, peft_model) == get_expected_scores(gemma3)
    encoder = gemma3.lens.encoder(LoadedModel("finetuned", peft_model, gemma3.processor))
    (scan,) = gemma3.lens.scan([create_spot_image()], encoder=encoder)
    assert scan.score == pytest.approx(compute_scores(gemma3, gemma3.model)[0], abs=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["v_proj"], "use_dora": True},
        {"config": peft.IA3Config, "target_modules": ["v_proj"], "feedforward_modules": []},
    ],
    ids=["lora", "dora", "ia3"],
)
def test_apply_rejects_vision_adapter_unless_disabled(gemma3, options):
    peft_model = add_adapter(load_fresh_model(gemma3), **options)
    with pytest.raises(ModelError, match="adapter 'default' modifies its vision encoder"):
        compute_scores(gemma3, peft_model)
    with peft_model.disable_adapter():
        assert compute_scores(gemma3, peft_model) == get_expected_scores(gemma3)


def test_apply_rejects_vision_adapter_loaded_during_run(gemma3, tmp_path):
    add_adapter(load_fresh_model(gemma3), target_modules="all-linear").save_pretrained(tmp_path)
    model, inputs = load_fresh_model(gemma3), gemma3.build_inputs([create_spot_image()])
    with gemma3.lens.apply(model, gemma3.processor):
        model(**inputs)
        model.load_adapter(str(tmp_path), "chest")
        with pytest.raises(ModelError, match="adapter 'chest'"):
            model(**inputs)


def test_model_source_loads_language_adapter_full_and_trimmed(gemma3, tmp_path):
    peft_model = add_adapter(load_fresh_model(gemma3), target_modules=LANGUAGE_MODULE_PATTERN)
    peft_model.save_pretrained(tmp_path)
    source, inputs = ModelSource(tmp_path, "cpu", "float32"), gemma3.build_inputs([create_spot_image()])
    torch.testing.assert_close(source.load()(**inputs).logits, peft_model(**inputs).logits)
    assert next(gemma3.lens.scan([create_spot_image()], encoder=gemma3.lens.encoder(source))).flagged


def test_adapter_bank_accepts_wrapped_quantized_and_merged_model(gemma3, bank_factory, tmp_path):
    peft_model = add_adapter(load_fresh_model(gemma3), **GOOGLE_NOTEBOOK_OPTIONS)
    peft_model.save_pretrained(tmp_path)
    with Lens.open(bank_factory(ModelSource(tmp_path, "cpu", "float32"))) as lens:
        expected = pytest.approx(compute_scores(gemma3, peft_model, lens), abs=1e-2)
        assert [scan.score for scan in lens.scan([create_spot_image(), create_clean_image()], study_size=1)] == expected
        assert compute_scores(gemma3, ModelSource(tmp_path, "cpu", "float32", quantise=4).load(), lens) == expected
        assert compute_scores(gemma3, peft_model.merge_and_unload(), lens) == expected
        with pytest.raises(ModelError, match="vision weights differ"):
            compute_scores(gemma3, gemma3.model, lens)


def test_load_rejects_adapter_with_missing_weights(gemma3, tmp_path):
    add_adapter(load_fresh_model(gemma3), target_modules="all-linear").save_pretrained(tmp_path)
    weights_path = tmp_path / "adapter_model.safetensors"
    weights = load_file(weights_path)
    save_file({name: weight for name, weight in weights.items() if ".layers.0.mlp.fc1" not in name}, weights_path)
    with pytest.raises(ModelError, match=r"lacks weights, such as .*0\.mlp\.fc1"):
        ModelSource(tmp_path, "cpu", "float32").load(2)


@pytest.mark.parametrize("bits", [4, 8])
def test_apply_rejects_quantized_vision_encoder_with_working_advice(gemma3, bits):
    def load_quantized_model(**options):
        config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, **options)
        return load_fresh_model(gemma3, quantization_config=config, device_map="cpu")

    skipped_modules = ["model.vision_tower", "lm_head"]
    with pytest.raises(ModelError) as exception_info:
        compute_scores(gemma3, load_quantized_model())
    assert f"llm_int8_skip_modules={skipped_modules}" in str(exception_info.value)
    model = load_quantized_model(llm_int8_skip_modules=skipped_modules)
    peft_model = add_adapter(model, trained=False, target_modules="all-linear")
    assert compute_scores(gemma3, peft_model) == get_expected_scores(gemma3)


def test_load_excludes_vision_encoder_from_quantization(model_fixture_factory, family):
    model_fixture = model_fixture_factory(family)
    model = ModelSource(model_fixture.checkpoint, "cpu", "float32", quantise=4).load()
    assert model.get_decoder().layers[0].mlp.up_proj.weight.dtype == torch.uint8
    assert compute_scores(model_fixture, model) == get_expected_scores(model_fixture)


def test_model_source_rejects_unsupported_bit_width(gemma3):
    with pytest.raises(InputError, match="4 or 8 bits, got 3"):
        ModelSource(gemma3.checkpoint, quantise=3)


def test_gemma3_rejects_float16(gemma3):
    message_pattern = "don't support dtype float16. Use float32 or bfloat16"
    with pytest.raises(ModelError, match=message_pattern):
        ModelSource(gemma3.checkpoint, "cpu", "float16")
    half_precision = ModelFixture(gemma3.checkpoint, gemma3.bank_directory, dtype=torch.float16)
    with pytest.raises(ModelError, match=message_pattern):
        half_precision.lens.apply(half_precision.model, half_precision.processor)
    with pytest.raises(ModelError, match=message_pattern), torch.autocast("cpu", torch.float16):
        compute_scores(gemma3, gemma3.model)
