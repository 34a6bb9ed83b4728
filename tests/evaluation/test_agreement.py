"""The `agreement` task, which scores answers about studies against their findings."""

import re
from collections import Counter
from pathlib import Path

import pytest

from easylens_evaluation.agreement import answering
from easylens_evaluation.agreement.answering import ArmAnswer
from easylens_evaluation.agreement.scoring import compute_agreement_metrics, score_answers
from easylens_evaluation.agreement.trials import PHRASINGS, generate_trials
from easylens_evaluation.arms import PLAIN_MODEL_NAME
from made_scans import make_study_scan

MOSTLY_RIGHT_SIDED_SCAN = make_study_scan(*[("right", 6.0)] * 5, ("left", 12.0), ("left", 6.4), ("left", 20.0))


def test_generate_trials_balances_sides_and_counts_and_varies_slice_count():
    trials = list(generate_trials(MOSTLY_RIGHT_SIDED_SCAN, 5))

    def select_trials(topic):
        return [trial for trial in trials if topic in trial.topics]

    assert Counter(trial.scan.findings[0].side for trial in select_trials("side")) == {"left": 3, "right": 3}
    assert Counter(len(trial.scan.findings) for trial in select_trials("count")) == {1: 2, 2: 2, 3: 2, 4: 2}
    assert [len(trial.slice_indices) for trial in select_trials("presence")] == [6, 7, 8, 1, 2, 3]
    assert all(finding.slice in trial.slice_indices for trial in trials for finding in trial.scan.findings)
    assert min(map(len, PHRASINGS.values())) >= 6
    assert not list(generate_trials(make_study_scan(), 0))


def test_compute_agreement_metrics_scores_constant_answer_as_best_constant():
    answers_by_topic = {
        "presence": "Yes",
        "side": "Right.",
        "size": "6 mm",
        "count": "Two",
        "describe": "A chest CT.",
        "unrelated": "No",
    }
    outcomes = [
        (patient, outcome)
        for patient, scan in enumerate([MOSTLY_RIGHT_SIDED_SCAN, make_study_scan(("right", 6.0))])
        for trial in generate_trials(scan, 0)
        for outcome in score_answers(
            trial,
            [
                ArmAnswer(PLAIN_MODEL_NAME, topic, text, answers_by_topic[topic])
                for topic, text in trial.build_questions()
            ],
        )
    ]
    metrics = compute_agreement_metrics(outcomes)
    plain_metrics = {name: figure.value for name, figure in metrics["arms"][PLAIN_MODEL_NAME].items()}
    expected = {"presence": 1, "side": 0.5, "size": 5 / 7, "count": 0.25}
    assert {topic: plain_metrics[topic] for topic in expected} == pytest.approx(expected)
    assert {topic: metrics["constant"][topic]["accuracy"].value for topic in expected} == pytest.approx(expected)
    assert (plain_metrics["describe"], plain_metrics["unrelated"], plain_metrics["other_side_unmarked"]) == (0, 0, 0)
    assert plain_metrics["other_side"] > 0


def test_evaluate_runs_every_arm_and_resumes_from_journal(run_command, cases_path, tiny_bank, monkeypatch):
    """The random model's answers are replaced by the findings in its prompt."""
    calls, generate_answers = [], answering.generate_answers

    def echo_findings(encoder, images, features, max_new_tokens_by_text):
        calls.append(generate_answers(encoder, images, features, {"What?": 1}))
        return {text: re.match(r"Findings: .*|", text)[0] or "No." for text in max_new_tokens_by_text}

    monkeypatch.setattr(answering, "generate_answers", echo_findings)
    banks = "--bank", tiny_bank(), "--bank", tiny_bank(method="paper")
    command = "evaluate", cases_path, *banks, "--tasks", "agreement", "--journal", "journal"
    (metrics,) = run_command(*command, "--json")["tasks"]["agreement"]["banks"].values()
    count_accuracies = {name: arm_metrics["count"]["value"] for name, arm_metrics in metrics["arms"].items()}
    assert count_accuracies == {
        **dict.fromkeys([PLAIN_MODEL_NAME, "idefics3-paper@1", "the rewrite alone", "rewrite and cue"], 0),
        **dict.fromkeys(["text alone", "default", "default without the opening"], 1),
    }
    assert metrics["arms"]["default"]["side"] is None  # an image without geometry has no side
    calls.clear()
    assert "best constant answer" in run_command(*command, "--report", "page.html")
    assert "text alone" in Path("page.html").read_text()
    assert not calls
    assert "flags none" in run_command("evaluate", cases_path, *banks[2:], "--tasks", "agreement", code=1)
