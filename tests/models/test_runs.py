"""The lifecycle of `apply` and `attach`, under the supported ways of calling a model."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import transformers
from torch.testing import assert_close

from easylens import Lens
from models.model_fixture import ModelFixture, create_clean_image, create_spot_image


def test_apply_accumulates_scans_and_attach_keeps_latest(idefics3):
    batches = (
        idefics3.build_inputs([create_spot_image()]),
        idefics3.build_inputs([create_clean_image()]),
        idefics3.build_inputs([]),
    )
    with idefics3.lens.apply(idefics3.model, idefics3.processor) as run:
        for inputs in batches:
            idefics3.generate_logits(inputs)
    assert [scan.flagged for scan in run.scans] == [True, False]

    flags_by_call = []
    with idefics3.lens.attach(idefics3.model, idefics3.processor) as handle:
        for inputs in batches:
            idefics3.generate_logits(inputs)
            flags_by_call.append([scan.flagged for scan in handle.scans])
    assert flags_by_call == [[True], [False], []]


def test_apply_restores_model_after_exception(idefics3):
    inputs = idefics3.build_inputs([create_spot_image()])
    baseline = idefics3.generate_logits(inputs)
    with pytest.raises(ValueError, match="no_such_option"), idefics3.lens.apply(idefics3.model, idefics3.processor):
        idefics3.generate_logits(inputs, no_such_option=1)
    assert torch.equal(idefics3.generate_logits(inputs), baseline)


def test_apply_accepts_explicit_study_size(idefics3):
    inputs = idefics3.build_inputs([create_spot_image(), create_clean_image()])
    _, scans = idefics3.generate_with_lens(inputs, study_size=30)
    assert [scan.study_size for scan in scans] == [30, 30]


def test_apply_covers_streamer_thread(idefics3):
    inputs = idefics3.build_inputs([create_spot_image()])
    with ThreadPoolExecutor(1) as pool:
        threaded_logits, (scan,) = idefics3.call_with_lens(
            lambda inputs: pool.submit(idefics3.generate_logits, inputs).result(), inputs
        )
    assert scan.cued
    assert torch.equal(threaded_logits, idefics3.generate_with_lens(inputs)[0])


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_forward_agrees_with_generate(model_fixture, grad_mode):
    inputs = model_fixture.build_inputs([create_spot_image()])
    original_inputs = {name: value.clone() for name, value in inputs.items()}
    with grad_mode():
        logits, (scan,) = model_fixture.call_with_lens(lambda inputs: model_fixture.model(**inputs).logits, inputs)
    assert scan.cued
    assert_close(logits[:, -1], model_fixture.generate_with_lens(inputs)[0][:, 0], atol=1e-4, rtol=1e-4)
    assert all(torch.equal(inputs[name], value) for name, value in original_inputs.items())


@pytest.mark.parametrize("options", [{"use_cache": False}, {"cache_implementation": "static"}], ids=str)
def test_generate_scans_image_once_with_any_cache(idefics3, options):
    inputs = idefics3.build_inputs([create_spot_image()])
    logits, scans = idefics3.call_with_lens(lambda inputs: idefics3.generate_logits(inputs, **options), inputs)
    assert len(scans) == 1
    assert_close(logits, idefics3.generate_with_lens(inputs)[0], atol=1e-4, rtol=1e-4)


def test_apply_supports_eager_attention(model_fixture_factory, family):
    model_fixture = model_fixture_factory(family)
    inputs = model_fixture.build_inputs([create_clean_image()], [create_spot_image()])
    expected, _ = model_fixture.generate_with_lens(inputs)
    model_fixture.model.set_attn_implementation("eager")
    try:
        assert_close(model_fixture.generate_with_lens(inputs)[0], expected, atol=1e-3, rtol=1e-3)
    finally:
        model_fixture.model.set_attn_implementation("sdpa")


def test_apply_supports_pipeline(idefics3):
    pipeline = transformers.pipeline(
        "image-text-to-text", model=idefics3.model, processor=idefics3.processor, device="cpu"
    )
    content = [{"type": "image", "image": create_spot_image()}, {"type": "text", "text": "A spot?"}]
    chat = [{"role": "user", "content": content}]
    _, (scan,) = idefics3.call_with_lens(lambda chat: pipeline(text=chat, max_new_tokens=1), chat)
    assert scan.cued


def test_apply_supports_autocast(idefics3):
    with torch.autocast("cpu", torch.bfloat16):
        _, scans = idefics3.generate_with_lens(idefics3.build_inputs([create_spot_image()], [create_clean_image()]))
    assert [len(scan.cued) for scan in scans] == [1, 0]


def test_cue_preserves_tokenizer_padding(idefics3):
    """Another thread may be padding a batch."""
    inputs = idefics3.build_inputs([create_spot_image()], padding="max_length", max_length=100)
    _, (scan,) = idefics3.generate_with_lens(inputs)
    assert scan.cued
    assert idefics3.processor.tokenizer.backend_tokenizer.padding["length"] == 100
    assert len(idefics3.backbone.encode(" bright spot")) == 2


def test_cue_zeroes_qwen3_deepstack_features(model_fixture_factory):
    model_fixture = model_fixture_factory("qwen3_vl")
    inputs = model_fixture.build_inputs([create_spot_image()])
    pixels = inputs["pixel_values"], inputs["image_grid_thw"]
    output, _ = model_fixture.call_with_lens(
        lambda pixels: model_fixture.model.model.get_image_features(*pixels), pixels, place=False
    )
    cue_length = len(model_fixture.embed_text(" Yes, there is a bright spot."))
    assert [int((~level[0].any(1)).sum()) for level in output.deepstack_features] == [cue_length, cue_length]


def test_database_lookup_agrees_with_cached_lookup(idefics3):
    inputs = idefics3.build_inputs([create_spot_image()], [create_clean_image()])
    expected, scans = idefics3.generate_with_lens(inputs)
    with (
        Lens.open(idefics3.bank_directory, lookup="database") as lens,
        lens.apply(idefics3.model, idefics3.processor) as run,
    ):
        assert_close(idefics3.generate_logits(inputs), expected, atol=1e-4, rtol=1e-4)
    assert [scan.edited for scan in run.scans] == [scan.edited for scan in scans]


def test_apply_counts_study_size_per_chat_turn(model_fixture_factory, family):
    model_fixture = model_fixture_factory(family)

    def build_user_message(*images):
        parts = [
            part for image in images for part in ({"type": "image", "image": image}, {"type": "text", "text": "a"})
        ]
        return {"role": "user", "content": parts}

    def scan_chat(*chat):
        inputs = model_fixture.processor.apply_chat_template(
            list(chat), tokenize=True, return_dict=True, return_tensors="pt"
        )
        return model_fixture.generate_with_lens(inputs)[1]

    reply = {"role": "assistant", "content": [{"type": "text", "text": "Yes"}]}
    (single_turn_scan,) = scan_chat(build_user_message(create_spot_image()))
    first_scan, *later_scans = scan_chat(
        build_user_message(create_spot_image()),
        reply,
        build_user_message(create_clean_image(), create_clean_image(3)),
        build_user_message(create_clean_image(4)),
    )
    assert [scan.study_size for scan in (first_scan, *later_scans)] == [1, 3, 3, 3]
    assert (first_scan.edited, first_scan.cued[0].cue) == (single_turn_scan.edited, single_turn_scan.cued[0].cue)


@pytest.fixture
def compilable_llava(model_fixture_factory):
    model_fixture = model_fixture_factory("llava")
    yield ModelFixture(model_fixture.checkpoint, model_fixture.bank_directory)
    torch.compiler.reset()


def test_static_cache_compiles_one_graph_across_runs(compilable_llava):
    model_fixture, graphs = compilable_llava, []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph.forward

    config = transformers.CompileConfig(backend=record_graph, mode=None, fullgraph=True)
    config._compile_all_devices = True  # as on a GPU
    inputs = model_fixture.build_inputs([create_spot_image()])
    expected, _ = model_fixture.generate_with_lens(inputs)
    for _ in range(3):
        logits, _ = model_fixture.call_with_lens(
            partial(model_fixture.generate_logits, cache_implementation="static", compile_config=config), inputs
        )
        assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    assert len(graphs) == 1


@pytest.mark.parametrize("module_path", ["model.vision_tower", ""], ids=["vision encoder", "full model"])
def test_apply_edits_compiled_model_identically(compilable_llava, module_path):
    model_fixture, inputs = compilable_llava, compilable_llava.build_inputs([create_spot_image()])
    expected, scans = model_fixture.call_with_lens(model_fixture.compute_visual_tokens, inputs)
    model_fixture.model.get_submodule(module_path).compile(backend="eager")
    model_fixture.compute_visual_tokens(inputs)  # compile without the lens first
    tokens, compiled_scans = model_fixture.call_with_lens(model_fixture.compute_visual_tokens, inputs)
    assert_close(tokens, expected)
    assert compiled_scans == scans
