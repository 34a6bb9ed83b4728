"""Errors for a mismatched model, an unsupported model, or a forward pass that the lens can't edit."""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
import torch
import transformers

from easylens import InputError, ModelError
from models.model_fixture import create_clean_image, create_spot_image


def test_apply_rejects_different_family(idefics3, model_fixture_factory):
    gemma3 = model_fixture_factory("gemma3")
    with pytest.raises(ModelError, match="its family is gemma3, not idefics3") as exception_info:
        idefics3.lens.apply(gemma3.model, gemma3.processor)
    assert str(idefics3.checkpoint) in str(exception_info.value)
    assert str(gemma3.checkpoint) in str(exception_info.value)


def test_apply_rejects_different_vision_weights(model_fixture):
    modified_model = deepcopy(model_fixture.model)
    next(model_fixture.backbone.blocks(modified_model)[3].mlp.parameters()).data *= 1.02
    with pytest.raises(ModelError, match=r"vision weights differ \(3\.mlp"):
        model_fixture.lens.apply(modified_model, model_fixture.processor)


def test_apply_rejects_different_preprocessing(idefics3, monkeypatch):
    monkeypatch.setattr(idefics3.processor.image_processor, "image_mean", (0.4, 0.4, 0.4))
    with pytest.raises(ModelError, match=r"its processor has image_mean=\[0.4"):
        idefics3.lens.apply(idefics3.model, idefics3.processor)


def test_apply_rejects_tokenizer_as_processor(idefics3):
    with pytest.raises(ModelError, match="AutoProcessor"):
        idefics3.lens.apply(idefics3.model, idefics3.processor.tokenizer)


def test_apply_rejects_model_without_language_head(idefics3):
    with pytest.raises(ModelError, match="AutoModelForImageTextToText"):
        idefics3.lens.apply(idefics3.model.model, idefics3.processor)


def test_apply_rejects_unsupported_model(idefics3):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1))
    with pytest.raises(ModelError, match=r"'gpt2' are not supported\. Supported: gemma3, "):
        idefics3.lens.apply(model, idefics3.processor)


def test_run_raises_if_vision_blocks_are_bypassed(idefics3, monkeypatch):
    encoder = idefics3.model.model.vision_model.encoder
    output_class = transformers.modeling_outputs.BaseModelOutput
    monkeypatch.setattr(encoder, "forward", lambda inputs_embeds, **_: output_class(last_hidden_state=inputs_embeds))
    with pytest.raises(ModelError, match="never ran: vision block 3 was not called"):
        idefics3.generate_with_lens(idefics3.build_inputs([create_spot_image()]))


def test_run_raises_if_features_method_is_bypassed(idefics3, monkeypatch):
    base_model, inputs = idefics3.model.model, idefics3.build_inputs([create_spot_image()])
    get_image_features, forward = base_model.get_image_features, base_model.forward

    def forward_with_unwrapped_features(pixel_values, pixel_attention_mask, mm_encoder_outputs, **kwargs):
        return forward(mm_encoder_outputs={"image": get_image_features(pixel_values)}, **kwargs)

    monkeypatch.setattr(base_model, "forward", forward_with_unwrapped_features)
    with pytest.raises(ModelError, match=r"never ran: the model didn't call model\.get_image_features"):
        idefics3.call_with_lens(idefics3.compute_visual_tokens, inputs)


def test_run_rejects_pre_encoded_images(idefics3):
    inputs = idefics3.build_inputs([create_spot_image()])
    encoded = {"image": idefics3.model.model.get_image_features(inputs["pixel_values"])}
    with pytest.raises(ModelError, match="mm_encoder_outputs are already encoded"):
        idefics3.generate_with_lens({"input_ids": inputs["input_ids"], "mm_encoder_outputs": encoded})


def test_run_rejects_tiles_without_input_ids(idefics3):
    with pytest.raises(ModelError, match="needs input_ids"):
        idefics3.call_with_lens(
            idefics3.model.get_image_features,
            idefics3.build_inputs([create_spot_image()], use_tiles=True)["pixel_values"],
        )


def test_run_rejects_too_few_image_tokens(idefics3):
    inputs = idefics3.build_inputs([create_spot_image(), create_clean_image()])
    with pytest.raises(ModelError, match="image tokens don't match"):
        idefics3.generate_with_lens({"input_ids": inputs["input_ids"][:, :80], "pixel_values": inputs["pixel_values"]})


def test_run_rejects_video(model_fixture_factory):
    model_fixture = model_fixture_factory("qwen3_vl")
    with pytest.raises(ModelError, match="can't edit video"):
        model_fixture.generate_with_lens(
            {**model_fixture.build_inputs([create_clean_image()]), "pixel_values_videos": torch.zeros(4, 384)}
        )


def test_run_raises_on_overflow(idefics3):
    inputs = idefics3.build_inputs([create_spot_image()])
    inputs["pixel_values"][..., 0, 0] = torch.inf
    with pytest.raises(ModelError, match="not numbers"):
        idefics3.generate_with_lens(inputs)


@pytest.mark.parametrize("study_size", [0, -1, 2.5, 10**6])
def test_apply_rejects_invalid_study_size(idefics3, study_size):
    with pytest.raises(InputError, match="study size"):
        idefics3.lens.apply(idefics3.model, idefics3.processor, study_size=study_size)


def test_attach_rejects_second_lens_in_same_thread(idefics3):
    with idefics3.lens.apply(idefics3.model, idefics3.processor) as run:
        with pytest.raises(ModelError, match="already has a lens"):
            idefics3.lens.attach(idefics3.model, idefics3.processor)
        idefics3.generate_logits(idefics3.build_inputs([create_spot_image()]))
    assert len(run.scans) == 1


def test_run_raises_for_thread_without_lens_among_multiple_runs(idefics3):
    with (
        ThreadPoolExecutor(1) as lens_thread,
        ThreadPoolExecutor(1) as calling_thread,
        idefics3.lens.apply(idefics3.model, idefics3.processor),
    ):
        handle = lens_thread.submit(idefics3.lens.attach, idefics3.model, idefics3.processor).result()
        with handle, pytest.raises(ModelError, match="Several threads"):
            calling_thread.submit(idefics3.generate_logits, idefics3.build_inputs([create_clean_image()])).result()
