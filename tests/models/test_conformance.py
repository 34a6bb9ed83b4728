"""Requirements for every family. Expected rows are found by perturbing pixels, independently of the adapter."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from threading import Barrier

import pytest
import torch
from PIL import Image, ImageDraw
from torch.testing import assert_close

from easylens.backbones import check_adapter
from easylens.loading import ModelSource
from models.model_fixture import (
    SPOT_POSITION,
    SQUARE_SIZE,
    TALL_SIZE,
    WIDE_SIZE,
    ModelFixture,
    create_clean_image,
    create_spot_image,
    find_changed_rows,
)
from tiny_models import FAMILIES

parametrize_size = pytest.mark.parametrize("size", [SQUARE_SIZE, WIDE_SIZE, TALL_SIZE], ids=["square", "wide", "tall"])


def find_token_center(model_fixture, size):
    """Return the center of the visual token at `SPOT_POSITION`, as fractions of the model's frame and of the image."""
    (view,) = model_fixture.backbone.views(model_fixture.backbone.prepare(create_clean_image(size=size)))
    frame_position = [
        (int(position * cell_count) + 0.5) / cell_count
        for position, cell_count in zip(SPOT_POSITION, view.token_grid[::-1], strict=True)
    ]
    x0, y0, x1, y1 = model_fixture.backbone.frame(size)
    return frame_position, (x0 + frame_position[0] * (x1 - x0), y0 + frame_position[1] * (y1 - y0))


def record_block_inputs(model_fixture, block_index, inputs):
    """Return the input of vision block `block_index` for each of its calls."""
    recorded_inputs = []
    block = model_fixture.backbone.blocks(model_fixture.model)[block_index]
    norm = next(module for name, module in block.named_children() if name.endswith(("norm1", "input_layernorm")))
    with norm.register_forward_pre_hook(lambda module, args: recorded_inputs.append(args[0].clone())):
        model_fixture.compute_visual_tokens(inputs)
    return recorded_inputs


def find_rows_under_disc(model_fixture, size, position, radius):
    """Return the rows of the vision encoder's input that change when a disc is drawn at `position`."""
    disc_image = create_clean_image(1, size)
    ImageDraw.Draw(disc_image).circle((position[0] * size[0], position[1] * size[1]), radius, fill="white")
    before, after = (
        record_block_inputs(model_fixture, 0, model_fixture.build_inputs([image]))[0]
        for image in (create_clean_image(1, size), disc_image)
    )
    return set(find_changed_rows(before, after))


@parametrize_size
def test_apply_rewrites_only_patches_near_spot(model_fixture, size):
    (x, y), position = find_token_center(model_fixture, size)
    inputs = model_fixture.build_inputs([create_spot_image(1, size, position)])
    (before, after), (scan,) = model_fixture.call_with_lens(partial(record_block_inputs, model_fixture, 2), inputs)

    (finding,) = scan.findings
    assert finding.centre == pytest.approx((x, y), abs=0.04)
    rewritten = set(find_changed_rows(before, after))
    assert len(rewritten) == len(scan.edited)
    assert rewritten & find_rows_under_disc(model_fixture, size, position, 1)
    assert rewritten <= find_rows_under_disc(model_fixture, size, position, 30)


@parametrize_size
def test_apply_starts_cue_at_spot(model_fixture, size):
    _, position = find_token_center(model_fixture, size)
    inputs = model_fixture.build_inputs([create_spot_image(1, size, position)])
    baseline = model_fixture.compute_visual_tokens(inputs)
    cued_tokens, (scan,) = model_fixture.call_with_lens(
        model_fixture.compute_visual_tokens, inputs, rewrite=False, place=False
    )

    start, *following_rows = find_changed_rows(baseline, cued_tokens)
    cue_embeddings = model_fixture.embed_text(" Yes, there is a bright spot.")
    assert following_rows == list(range(start + 1, start + len(cue_embeddings)))
    assert torch.equal(cued_tokens[start : start + len(cue_embeddings)], cue_embeddings)
    assert [finding.cue for finding in scan.cued] == ["bright spot"]
    clean_tokens = model_fixture.compute_visual_tokens(model_fixture.build_inputs([create_clean_image(1, size)]))
    spot_effect = (baseline - clean_tokens).norm(dim=1)
    assert spot_effect[start] > spot_effect.max() / 2


def test_block_replay_equals_single_pass_edit(model_fixture):
    """Replaying blocks must leave no stale values, such as Qwen3-VL's deepstack features."""
    inputs = model_fixture.build_inputs([create_spot_image()])
    (_, rewritten), _ = model_fixture.call_with_lens(partial(record_block_inputs, model_fixture, 2), inputs)
    lens_logits, _ = model_fixture.generate_with_lens(inputs, cue=False)
    rewrite_block = model_fixture.backbone.blocks(model_fixture.model)[1]
    with rewrite_block.register_forward_hook(lambda *_: rewritten, prepend=True):
        assert torch.equal(lens_logits, model_fixture.generate_logits(inputs))
    assert not torch.equal(lens_logits, model_fixture.generate_logits(inputs))


def test_apply_leaves_unflagged_image_bit_identical(model_fixture):
    inputs = model_fixture.build_inputs([create_clean_image()])
    lens_logits, (scan,) = model_fixture.generate_with_lens(inputs)
    assert scan.status == "not_flagged"
    assert torch.equal(lens_logits, model_fixture.generate_logits(inputs))


def test_zero_strength_and_removed_lens_are_bit_identical(model_fixture):
    inputs = model_fixture.build_inputs([create_spot_image()])
    baseline = model_fixture.generate_logits(inputs)
    attributes = [set(vars(module)) for module in model_fixture.model.modules()]
    zero_strength_logits, (scan,) = model_fixture.generate_with_lens(inputs, strength=0)
    assert scan.flagged
    assert torch.equal(zero_strength_logits, baseline)

    handle = model_fixture.lens.attach(model_fixture.model, model_fixture.processor)
    assert not torch.equal(model_fixture.generate_logits(inputs), baseline)
    handle.remove()
    handle.remove()
    assert torch.equal(model_fixture.generate_logits(inputs), baseline)
    assert [set(vars(module)) for module in model_fixture.model.modules()] == attributes


def test_apply_on_mixed_batch_equals_separate_calls(model_fixture):
    prompts = [
        [create_clean_image()],
        [create_clean_image(3, TALL_SIZE), create_spot_image(4, WIDE_SIZE), create_spot_image(5, position=(0.7, 0.2))],
        [create_spot_image()],
    ]
    batch_logits, scans = model_fixture.generate_with_lens(model_fixture.build_inputs(*prompts))
    separate_results = [model_fixture.generate_with_lens(model_fixture.build_inputs(images)) for images in prompts]

    assert [scan.flagged for scan in scans] == [False, False, True, True, True]
    assert [scan.study_size for scan in scans] == [1, 3, 3, 3, 1]
    separate_scans = [scan for _, prompt_scans in separate_results for scan in prompt_scans]
    assert [(scan.peak, scan.edited) for scan in scans] == [(scan.peak, scan.edited) for scan in separate_scans]
    assert_close(batch_logits, torch.cat([logits for logits, _ in separate_results]), atol=1e-4, rtol=1e-4)
    assert torch.equal(batch_logits[0], model_fixture.generate_logits(model_fixture.build_inputs(*prompts))[0])


def test_scan_agrees_with_apply(model_fixture, device):
    image = create_spot_image(size=WIDE_SIZE)
    _, (applied_scan,) = model_fixture.generate_with_lens(model_fixture.build_inputs([image], use_tiles=True))
    encoder = model_fixture.lens.encoder(ModelSource(model_fixture.checkpoint, device, "float32"))
    (direct_scan,) = model_fixture.lens.scan([image], encoder=encoder)
    assert direct_scan.peak == applied_scan.peak
    assert direct_scan.score == pytest.approx(applied_scan.score, rel=1e-3)


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"do_sample": True, "num_return_sequences": 2}], ids=str)
def test_generate_scans_image_once_for_multiple_sequences(model_fixture, options):
    inputs = model_fixture.build_inputs([create_spot_image()], [create_clean_image()])
    greedy_logits, expected = model_fixture.generate_with_lens(inputs)
    sequence_logits, scans = model_fixture.call_with_lens(partial(model_fixture.generate_logits, **options), inputs)
    assert scans == expected
    assert_close(sequence_logits[:, 0], greedy_logits[:, 0].repeat_interleave(2, 0), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:The bank was built in float32")
@pytest.mark.parametrize(
    ("family", "dtype"),
    [*product(FAMILIES, ["bfloat16"]), *product(sorted(set(FAMILIES) - {"gemma3", "gemma4"}), ["float16"])],
)
def test_apply_detects_spot_in_half_precision(model_fixture, device, dtype):
    half_precision = ModelFixture(
        model_fixture.checkpoint, model_fixture.bank_directory, dtype=dtype, device_map=device
    )
    inputs = half_precision.build_inputs([create_spot_image()], [Image.new("RGB", SQUARE_SIZE, "navy")])
    lens_logits, (spot_scan, clean_scan) = half_precision.generate_with_lens(inputs)
    _, (expected,) = model_fixture.generate_with_lens(model_fixture.build_inputs([create_spot_image()]))
    assert spot_scan.cued[0].centre == pytest.approx(expected.cued[0].centre, abs=0.07)
    assert not clean_scan.flagged
    baseline_logits = half_precision.generate_logits(inputs)
    assert [torch.equal(*pair) for pair in zip(lens_logits, baseline_logits, strict=True)] == [False, True]


@pytest.mark.filterwarnings("ignore:The following device_map keys")  # accelerate requires Gemma 4's buffers in it
def test_apply_supports_offloaded_weights(model_fixture, device, tmp_path):
    """The vision blocks and the embedding table are on disk, and accelerate's wrappers must keep working."""
    blocks_path, device_map = model_fixture.backbone.blocks_path, {}
    for name, module in model_fixture.model.named_modules():
        if list(module.parameters(recurse=False)) and not name.startswith(blocks_path):
            device_map[name] = "disk" if name.endswith(("embed_tokens", "lm_head")) else device
    device_map |= {name: device for name, _ in model_fixture.model.named_buffers() if name.endswith("layer_scalar")}
    device_map[blocks_path] = "disk"
    offloaded = ModelFixture(
        model_fixture.checkpoint, model_fixture.bank_directory, device_map=device_map, offload_folder=tmp_path
    )
    assert next(offloaded.backbone.blocks(offloaded.model)[0].parameters()).is_meta

    inputs = model_fixture.build_inputs([create_spot_image()])
    assert_close(offloaded.generate_with_lens(inputs)[0], model_fixture.generate_with_lens(inputs)[0])
    assert_close(offloaded.generate_logits(inputs), model_fixture.generate_logits(inputs))


def test_apply_is_thread_safe(model_fixture):
    jobs = [
        (model_fixture.build_inputs([create_spot_image(seed)] if seed % 2 else [create_clean_image(seed)]), seed / 4)
        for seed in range(1, 5)
    ]
    barrier = Barrier(len(jobs), timeout=60)

    def run_job(job, wait=barrier.wait):
        inputs, strength = job
        with model_fixture.lens.using(strength=strength).apply(model_fixture.model, model_fixture.processor) as run:
            wait()
            return model_fixture.generate_logits(inputs), run.scans

    with ThreadPoolExecutor(len(jobs)) as pool:
        results = list(pool.map(run_job, jobs))
    for job, (logits, scans) in zip(jobs, results, strict=True):
        expected, expected_scans = run_job(job, wait=lambda: None)
        assert_close(logits, expected)
        assert [scan.edited for scan in scans] == [scan.edited for scan in expected_scans]


def test_paper_method_rewrites_every_image_without_cue(model_fixture_factory, family, device):
    model_fixture = model_fixture_factory(family, "paper", device)
    inputs = model_fixture.build_inputs([create_spot_image(size=WIDE_SIZE)], [create_clean_image()])
    lens_logits, scans = model_fixture.generate_with_lens(inputs)
    assert all(scan.edited and not scan.cued for scan in scans)
    assert not any(map(torch.equal, lens_logits, model_fixture.generate_logits(inputs), strict=False))
    separate_logits, _ = model_fixture.generate_with_lens(model_fixture.build_inputs([create_clean_image()]))
    assert_close(lens_logits[1:], separate_logits, atol=1e-4, rtol=1e-4)
    assert torch.equal(model_fixture.generate_with_lens(inputs, strength=0)[0], model_fixture.generate_logits(inputs))


def test_check_adapter_passes_for_builtin_family(model_fixture):
    assert len(check_adapter(model_fixture.model, model_fixture.processor)) == 5


def test_scan_in_batches_equals_separate_scans(model_fixture, device, monkeypatch):
    """Five images are scanned in batches of two, overriding the CPU's batch size of one."""
    images = [
        create_spot_image(1, WIDE_SIZE),
        create_clean_image(),
        create_clean_image(3, TALL_SIZE),
        create_spot_image(4, TALL_SIZE),
        create_spot_image(),
    ]
    encoder = model_fixture.lens.encoder(ModelSource(model_fixture.checkpoint, device, "float32"))
    separate_scans = [
        next(model_fixture.lens.scan([image], study_size=5, encoder=encoder, tag=True)) for image in images
    ]
    monkeypatch.setattr(encoder, "get_batch_size", lambda grid: 2)
    forward_calls = []
    with model_fixture.backbone.blocks(encoder.model)[0].register_forward_pre_hook(lambda *_: forward_calls.append(1)):
        batched_scans = list(model_fixture.lens.scan(images, encoder=encoder, tag=True))

    assert len(forward_calls) == 3
    assert [scan.flagged for scan in batched_scans] == [True, False, False, True, True]
    assert [scan.heat.shape for scan in batched_scans] == [scan.heat.shape for scan in separate_scans]
    expected_peaks = [scan.peak for scan in separate_scans if scan.flagged]
    assert [scan.peak for scan in batched_scans if scan.flagged] == expected_peaks
    expected_scores = [scan.score for scan in separate_scans]
    assert [scan.score for scan in batched_scans] == pytest.approx(expected_scores, rel=0.02, abs=0.1)
