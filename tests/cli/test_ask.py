import io
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import ImageColor

from easylens import InputError, Lens, ModelError, read_study, scan_study, studies
from easylens.asking import compute_image_limit, generate_answer, local, prompt
from easylens.asking import prompts as prompt_module
from easylens.asking.prompts import Completion, generate_completion
from easylens.loading import ModelSource
from easylens.results.boxes import FULL_FRAME
from easylens.thinking import split_thinking
from easylens_reports import overlays
from spots import spot_image
from tiny_models import FAMILIES

SHORT_ANSWER_OPTIONS = ("--max-new-tokens", 4)


def test_ask_reports_cues_locations_and_bank_version(run_cli, bank, images):
    question = "Is there a <image> [red]spot</p>?"
    result = run_cli(
        "ask",
        "spot.png",
        question,
        "--bank",
        bank,
        "--compare",
        "--report",
        "r.html",
        "--verbose",
        *SHORT_ANSWER_OPTIONS,
    )
    page = Path("r.html").read_text()
    for phrase in ("Plain model", "With the lens", "Bank version 1", "The prompt was"):
        assert phrase in result.out
        assert phrase in page
    assert 'Cued "bright spot" at [' in result.out
    assert "Is there a &lt;image&gt; [red]spot&lt;/p&gt;?" in page


def test_ask_returns_plain_answer_for_unflagged_image(run_cli, bank, images):
    reply = run_cli(
        "ask", "clear.png", "What?", "--bank", bank, "--compare", "--json", "--study-size", 50, *SHORT_ANSWER_OPTIONS
    ).json
    assert (reply["status"], reply["cued"], reply["model_answer"]) == ("not_flagged", [], reply["plain_answer"])


def test_ask_with_no_cue_and_tiles_rewrites_tokens_of_one_scan(run_cli, bank, images):
    reply = run_cli(
        "ask", "spot.png", "What?", "--bank", bank, "--no-cue", "--tiles", "--json", *SHORT_ANSWER_OPTIONS
    ).json
    (scan,) = reply["scans"]
    assert (reply["status"], reply["cued"], reply["plain_answer"]) == ("flagged", [], None)
    assert scan["edited_patches"]


def test_ask_selects_lesion_slices_in_order_and_uses_full_study_size(run_cli, bank, series_window_option):
    reply = run_cli(
        "ask",
        "ct",
        "What?",
        series_window_option,
        "--bank",
        bank,
        "--set",
        "false_alarm_rate=0.003",
        "--json",
        *SHORT_ANSWER_OPTIONS,
    ).json
    assert reply["slices"][0] in (2, 3, 4)
    assert reply["slices"][1:] == [10]
    assert {cue["slice"] for cue in reply["cued"]} == set(reply["slices"])
    assert [scan["study_size"] for scan in reply["scans"]] == [12, 12]
    assert "The second image shows a" in reply["prompt_text"]


@pytest.fixture
def stub_answer(monkeypatch):
    """Return a function that fixes the model's answer, and returns the list in which each prompt is recorded."""
    prompts = []

    def set_answer(answer_text):
        def generate_stub_answer(model, processor, inputs, max_new_tokens):
            generate_answer(model, processor, inputs, 1)
            prompts.append(processor.decode(inputs["input_ids"][0], skip_special_tokens=True))
            return Completion(answer_text)

        monkeypatch.setattr(local, "generate_completion", generate_stub_answer)
        return prompts

    return set_answer


def test_ask_adds_findings_prompt_only_to_lens_answer(run_cli, bank, images, stub_answer):
    prompts = stub_answer("There is one.")
    reply = run_cli("ask", "spot.png", "How many spots?", "--bank", bank, "--compare", "--json").json
    assert reply["prompt_text"].startswith("Findings: There is one bright spot. Its mean intensity is 255.\n")
    assert reply["prompt_text"] in prompts[0]
    assert "Findings" not in prompts[1]
    assert (reply["answer"], reply["verdict"]) == ("There is one.", "no_conflict")
    assert (
        run_cli("ask", "spot.png", "How many spots?", "--bank", bank, "--no-cue", "--json").json["prompt_text"] is None
    )
    assert "Findings" not in prompts[2]


def test_ask_marks_contradiction_in_text_json_and_report(run_cli, bank, images, stub_answer):
    stub_answer("There are two spots on the left.")
    arguments = "ask", "spot.png", "Describe it.", "--bank", bank, "--compare"
    reply, out = run_cli(*arguments, "--json").json, run_cli(*arguments, "--report", "r.html").out
    assert (reply["verdict"], reply["model_answer"]) == ("contradicts", "There are two spots on the left.")
    assert {(conflict["topic"], conflict["contradicts"]) for conflict in reply["conflicts"]} == {
        ("count", True),
        ("side", False),
    }
    assert reply["answer"].startswith("[This answer contradicts")
    assert "The bank flagged one bright spot:" in out
    assert not {"Cued", "prompt", "repeats"} & set(out.split())
    assert out.count("[This answer contradicts") == Path("r.html").read_text().count("[This answer contradicts") == 2


def test_ask_prints_findings_section_once_before_report(run_cli, bank, images, stub_answer):
    stub_answer("<think>Two?</think>There is one bright spot.")
    out = run_cli("ask", "spot.png", "Write a report.", "--bank", bank).out
    assert out.count("The bank flagged one bright spot:") == 1
    assert out.index("Not examined:") < out.index("THE MODEL'S OWN TEXT") < out.index("There is one bright spot.")
    assert "Two?" not in out


def test_ask_scans_once_for_multiple_questions_and_conversation(
    run_cli, bank, series_window_option, stub_answer, monkeypatch
):
    prompts, scan_spy = stub_answer("Perhaps."), Mock(wraps=studies.scan_study)
    monkeypatch.setattr(studies, "scan_study", scan_spy)
    replies = run_cli("ask", "ct", "First?", "Second?", series_window_option, "--bank", bank, "--json").lines
    assert [reply["question"] for reply in replies] == ["First?", "Second?"]
    assert (scan_spy.call_count, "First?" in prompts[1]) == (1, False)

    monkeypatch.setattr("sys.stdin", io.StringIO("First?\n\nSecond?\n"))
    assert len(run_cli("ask", "ct", series_window_option, "--bank", bank, "--json").lines) == 2
    assert scan_spy.call_count == 2
    assert prompts[3].index("First?") < prompts[3].index("Perhaps.") < prompts[3].index("Second?")
    assert "no question" in run_cli("ask", "ct", series_window_option, "--bank", bank, code=1).err


def test_apply_uses_study_scan_instead_of_per_image_threshold(tiny_model, tiny_bank, series_window_option, tmp_path):
    source = ModelSource(str(tiny_model()), "cpu", "float32")
    model, processor = source.load(), source.backbone.processor
    study = read_study(tmp_path / "ct", "-100:155")
    with Lens.open(tiny_bank(), lookup="cached") as lens:
        scan = scan_study(lens, study)
        moved = replace(scan.findings[0], slice=7, slices=(7,), box=(60, 60, 66, 66), side="left", diameter_mm=7.0)
        scan, inputs = replace(scan, findings=[moved]), prompt(processor, [study.image(3), study.image(7)], "What?")
        with lens.apply(model, processor, scan=scan, slices=[3, 7]) as run:
            generate_answer(model, processor, inputs, 1)
        with pytest.raises(InputError, match="for 1 images"), lens.apply(model, processor, scan=scan, slices=[7]):
            generate_answer(model, processor, inputs, 1)
        with pytest.raises(InputError, match="Give `slices`"):
            lens.apply(model, processor, scan=scan)
    spot_scan, clear = run.scans
    assert (spot_scan.status, spot_scan.edited, spot_scan.cued) == ("not_flagged", (), ())
    assert 10 * 16 + 10 in clear.edited
    assert clear.cued[0].cue.startswith("left-sided bright spot of 7 mm")


def test_generate_answer_raises_on_non_finite_logits(tiny_model):
    source = ModelSource(str(tiny_model()), "cpu", "float32")
    model, processor = source.load(), source.backbone.processor
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * float("inf"))
    with pytest.raises(ModelError, match="not numbers"):
        generate_answer(model, processor, prompt(processor, [spot_image(1)[0]], "What?"), 2)


@pytest.mark.parametrize(
    ("text", "has_stop_token", "expected_text", "is_truncated"),
    [
        ("Left.", True, "Left.", False),
        ("Left. " * 20, False, None, True),
        ("<think>" + "so " * 20 + "</think>Left.", True, "Left.", False),
        ("<think>" + "so " * 200, False, "", True),
    ],
)
def test_generate_completion_extends_limit_only_for_thinking(
    tiny_model, monkeypatch, text, has_stop_token, expected_text, is_truncated
):
    source = ModelSource(str(tiny_model()), "cpu", "float32")
    model, processor = source.load(), source.backbone.processor
    processor.tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    inputs = prompt(processor, [spot_image(1)[0]], "What?")
    model.resize_token_embeddings(max(len(processor.tokenizer), model.lm_head.out_features), mean_resizing=False)
    model.generation_config.eos_token_id = processor.tokenizer.eos_token_id
    token_ids = processor.tokenizer.encode(text, add_special_tokens=False)
    forced_ids = iter([*token_ids, *[processor.tokenizer.eos_token_id] * has_stop_token])

    def force_next_token(module, inputs, logits):
        logits[..., next(forced_ids)] = 1e4

    model.lm_head.register_forward_hook(force_next_token)
    monkeypatch.setattr(prompt_module, "MAX_THINKING_TOKENS", 100)
    completion = generate_completion(model, processor, inputs, 10)
    assert completion.is_truncated == is_truncated
    limited_text = processor.decode(token_ids[:10]).strip()
    assert split_thinking(completion.text)[1] == (limited_text if expected_text is None else expected_text)


def test_ask_passes_requested_slice_count(run_cli, bank, series_window_option):
    result = run_cli(
        "ask",
        "ct",
        "What?",
        series_window_option,
        "--bank",
        bank,
        "--slices",
        4,
        "--lookup",
        "cached",
        "--verbose",
        *SHORT_ANSWER_OPTIONS,
    )
    assert "shown 4 of the slices: 2, 3, 4, 10." in result.out


def test_ask_rejects_slice_count_above_context_length(run_cli, bank, series_window_option):
    result = run_cli(
        "ask", "ct", "What?", series_window_option, "--bank", bank, "--slices", 9, "--max-new-tokens", 3800, code=1
    )
    assert "from 1 to 4 for this model" in result.err


@pytest.mark.parametrize("family", FAMILIES)
def test_prompt_escapes_control_tokens_and_image_limit_is_tight(tiny_model, family):
    source = ModelSource(str(tiny_model(family)), "cpu", "float32")
    processor, config, image = source.backbone.processor, source.backbone.config, spot_image(1)[0]
    control_tokens = processor.tokenizer.added_tokens_decoder
    plain, injected = (prompt(processor, [image], text) for text in ("x", "".join(map(str, control_tokens.values()))))
    control_token_ids = [
        [token_id for token_id in inputs["input_ids"][0].tolist() if token_id in control_tokens]
        for inputs in (plain, injected)
    ]
    assert control_token_ids[0] == control_token_ids[1]
    assert len(source.backbone.views(plain)) == 1
    assert isinstance(generate_answer(source.load(), processor, plain, 2), str)

    limit = compute_image_limit(config, processor, image, "x", 3000)
    length_at_limit, length_above_limit = (
        prompt(processor, [image] * count, "x")["input_ids"].shape[1] for count in (limit, limit + 1)
    )
    assert length_at_limit <= 4096 - 3000 < length_above_limit
    with pytest.raises(InputError, match="the model holds 4,096"):
        compute_image_limit(config, processor, image, "x", 4090)


def test_render_outlines_draws_finding_rewritten_patches_and_mask(tiny_bank):
    image, mask = spot_image(901, spots=[(0.28, 0.72)])
    with Lens.open(tiny_bank(), false_alarm_rate=0.0001) as lens:
        (scan,) = lens.scan([image], tag=True)
    rendered = np.asarray(overlays.render_outlines(image, scan, FULL_FRAME, mask))
    for color in (overlays.FINDING_COLOR, overlays.REWRITTEN_COLOR, overlays.MASK_COLOR):
        center = np.argwhere((rendered == ImageColor.getrgb(color)).all(-1)).mean(0) / overlays.REPORT_IMAGE_SIZE
        assert center == pytest.approx((0.72, 0.28), abs=0.08)
