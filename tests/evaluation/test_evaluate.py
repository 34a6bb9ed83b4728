"""The `evaluate` command."""

import shutil
import stat

import nibabel
import numpy as np
import pytest

from easylens.loading import ModelSource
from easylens_evaluation import answering, runner
from spots import spot_image, write_cases


def get_values(arm, *names):
    return [arm[name] and arm[name]["value"] for name in names]


def test_evaluate_runs_default_tasks_on_two_banks_and_writes_report(
    run_command, cases_path, tiny_bank, tmp_path, monkeypatch
):
    monkeypatch.setattr(answering, "MAX_REPORT_TOKENS", 4)
    markup_named_bank = shutil.copytree(tiny_bank(method="paper"), tmp_path / "<b>$x^$")
    metrics = run_command(
        "evaluate",
        cases_path,
        "--bank",
        tiny_bank(),
        "--bank",
        f"{markup_named_bank}@1",
        "--json",
        "--report",
        "page.html",
    )
    assert list(metrics["tasks"]) == ["bank", "presence", "count", "select", "probe", "report"]
    assert [task["questions"] for task in list(metrics["tasks"].values())[1:]] == [5, 5, 3, 5, 5]
    contrast, paper = metrics["tasks"]["bank"]["arms"].values()
    assert get_values(contrast, "hit", "found", "false_alarms") == [1, 1, 0]
    assert list(contrast["hit"]) == ["value", "low", "high", "count", "patients"]
    assert (paper["gated"], paper["false_alarms"]["value"]) == (False, 1)
    assert any("edits every image" in note for note in metrics["notes"])
    assert list(metrics["tasks"]["select"]["arms"]) == ["plain model", "idefics3-contrast@1", "<b>$x^$@1"]
    page = (tmp_path / "page.html").read_text()
    assert "&lt;b&gt;" in page and "<b>" not in page
    assert "best constant answer" in page and "the top-scoring false positives" in page
    assert page.count("data:image/svg+xml") == 8 and page.count("data:image/jpeg") >= 2
    assert not list((tmp_path / "cache").rglob("*.sqlite"))


def test_evaluate_ablations_isolate_cue_effect(run_command, cases_path, tiny_bank, asked_questions):
    lines = cases_path.read_text().splitlines()
    cases_path.write_text(
        "\n".join([f"{lines[0]},report", *(f"{line},There is a bright spot." for line in lines[1:4])])
    )
    cases_path.write_text("\n".join([cases_path.read_text(), *lines[4:]]))
    arguments = "--tasks", "presence,report", "--ablate", "no-cue,no-rewrite,true-masks", "--json"
    tasks = run_command("evaluate", cases_path, "--bank", tiny_bank(), *arguments)["tasks"]
    for task in tasks.values():
        scores = [get_values(arm, "balanced_accuracy", "gain") for arm in task["arms"].values()]
        assert scores == [[0.5, None], [1, 0.5], [0.5, 0], [1, 0.5], [1, 0.5]]
    plain, lens, *_ = tasks["report"]["arms"].values()
    assert get_values(lens, "bleu_4", "rouge_l") == pytest.approx([1, 1])
    assert get_values(plain, "bleu_1", "rouge_l") == pytest.approx([5 / 6, 4 / 5])
    assert sum(not question.present for question in asked_questions) == 2 * 2  # every arm shares the plain answers


def test_evaluate_bank_task_loads_only_vision_blocks(run_command, cases_path, tiny_bank, monkeypatch):
    loaded_block_counts, load = [], ModelSource.load
    monkeypatch.setattr(
        ModelSource, "load", lambda source, count: loaded_block_counts.append(count) or load(source, count)
    )
    monkeypatch.setenv("EASYLENS_BANK", str(tiny_bank()))
    text = run_command("evaluate", cases_path, "--tasks", "bank", "--sample", 4)
    assert len(loaded_block_counts) == 1 and loaded_block_counts[0] < 6
    assert "on 4 images" in text and "By study size" in text and "Presence" not in text


def test_evaluate_resumes_after_interruption(
    run_command, cases_path, tiny_bank, asked_questions, monkeypatch, tmp_path
):
    command = "evaluate", cases_path, "--bank", tiny_bank(), "--tasks", "bank,presence", "--json"
    uninterrupted_metrics, answer_question = run_command(*command), runner.answer_question
    asked_questions.clear()

    def answer_or_interrupt(model, backbone, question, inputs):
        if not question.present:
            raise KeyboardInterrupt
        return answer_question(model, backbone, question, inputs)

    with monkeypatch.context() as patch:
        patch.setattr(runner, "answer_question", answer_or_interrupt)
        run_command(*command, code=130)
    (journal,) = (tmp_path / "cache").rglob("*.sqlite")
    assert stat.S_IMODE(journal.stat().st_mode) == 0o600
    asked_questions.clear()
    assert run_command(*command) == uninterrupted_metrics
    assert [question.present for question in asked_questions] == [False, False]
    assert not journal.exists()


def test_evaluate_reuses_only_unchanged_journal_entries(run_command, cases_path, tiny_bank, asked_questions):
    def count_questions(*extra_arguments):
        asked_questions.clear()
        run_command(
            "evaluate",
            cases_path,
            "--bank",
            tiny_bank(),
            "--tasks",
            "presence",
            "--journal",
            "kept.sqlite",
            *extra_arguments,
        )
        return len(asked_questions)

    assert [count_questions(), count_questions(), count_questions("--set", "strength=1")] == [8, 0, 5]
    shutil.copy(cases_path.parent / "1-1-mask.png", cases_path.parent / "1-0-mask.png")
    assert count_questions() == 2


def test_evaluate_rejects_cases_in_bank(run_command, cases_path, tiny_bank, tmp_path):
    same_images = write_cases(tmp_path / "same", 2)
    same_images.write_text(same_images.read_text().replace(",P0", ",Q0"))
    assert "2 of these 2 cases" in run_command("evaluate", same_images, "--bank", tiny_bank(), code=1)
    cases_path.write_text(cases_path.read_text().replace("P1-2", "P0-5"))
    error_text = run_command("evaluate", cases_path, "--bank", tiny_bank(), "--sample", 1, code=1)
    assert "1 of these 5 cases" in error_text and "1-2.png" in error_text


def test_evaluate_warns_about_missing_patient_ids_and_lesion_free_images(
    run_command, tiny_bank, tmp_path, asked_questions
):
    cases_path = write_cases(tmp_path / "cases", 2, seed=1, size=(150, 90))
    cases_path.write_text(cases_path.read_text().replace("patient", "other").replace("-1,bright spot", "-1,ulcer"))
    arguments = "--tasks", "bank,presence", "--json", "--report", "page.html"
    metrics = run_command("evaluate", cases_path, "--bank", tiny_bank(), *arguments)
    (bank,) = metrics["tasks"]["bank"]["arms"].values()
    assert bank["false_alarms"] is None and list(bank["by_finding"]) == ["bright spot", "ulcer"]
    assert metrics["tasks"]["presence"]["questions"] == 4
    notes = " ".join(metrics["notes"])
    assert "No image is lesion-free" in notes and "no patient id" in notes and "no finding named 'ulcer'" in notes


def test_evaluate_handles_cases_without_lesions(run_command, tiny_bank, tmp_path, asked_questions):
    cases_path = write_cases(tmp_path / "cases", 0, seed=1, healthy_count=2)
    arguments = "--tasks", "bank,presence,select,unrelated", "--report", "page.html"
    text = run_command("evaluate", cases_path, "--bank", tiny_bank(), *arguments)
    assert "No image has a lesion" in text and "no image allows the question" in text
    assert asked_questions[0].finding == "bright spot"


def test_evaluate_scores_volume_by_slice_in_millimeters(run_command, tiny_bank, tmp_path):
    slices = [spot_image(seed, spots=[(0.3, 0.6)] * (seed == 501)) for seed in range(500, 504)]
    for name, stack in {
        "scan": [image.convert("L") for image, _ in slices],
        "mask": [mask for _, mask in slices],
    }.items():
        volume = np.array(stack, np.uint8).T
        nibabel.save(nibabel.Nifti1Image(volume, np.diag([-2.0, -2.0, 6.0, 1.0])), tmp_path / f"{name}.nii")
    (tmp_path / "cases.csv").write_text("image,mask\nscan.nii,mask.nii\n")
    metrics = run_command(
        "evaluate", "cases.csv", "--bank", tiny_bank(), "--tasks", "bank", "--window", "0:255", "--json"
    )
    assert [metrics["data"][name] for name in ("images", "lesion_images", "patients")] == [4, 1, 1]
    (bank,) = metrics["tasks"]["bank"]["arms"].values()
    assert (bank["hit"]["value"], bank["size_unit"], bank["by_size"][0]["from"]) == (1, "mm", 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tasks", "bank,guess"], "Choose from: bank, studies, presence"),
        (["--ablate", "nothing"], "no ablation 'nothing'"),
        (["--ablate", "layer"], "rewrite_layer"),
        (["--ablate", "seeds=0"], "Bad setting"),
        (["--ablate", "no-cue", "--tasks", "bank"], "a task besides bank"),
        (["--journal", "cases/cases-1.csv"], "Can't keep results in cases/cases-1.csv"),
    ],
)
def test_evaluate_rejects_invalid_options_without_changing_files(
    run_command, cases_path, tiny_bank, arguments, message
):
    before = cases_path.read_bytes(), cases_path.stat().st_mode
    assert message in run_command("evaluate", cases_path, "--bank", tiny_bank(), *arguments, code=1)
    assert (cases_path.read_bytes(), cases_path.stat().st_mode) == before


def test_evaluate_rejects_bank_of_another_model(run_command, cases_path, tiny_bank):
    assert "doesn't match" in run_command(
        "evaluate", cases_path, "--bank", tiny_bank(), "--bank", tiny_bank("qwen3_vl"), code=1
    )
