"""Evaluation of the plain model, each bank and each ablation on the same cases and questions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from easylens.errors import InputError
from easylens.journal import Journal
from easylens.loading import ModelSource
from easylens.progress import Progress
from easylens_evaluation.agreement.task import check_gated_bank_present, evaluate_agreement
from easylens_evaluation.arms import PLAIN_MODEL_NAME, Arm
from easylens_evaluation.images import (
    EvaluationImage,
    build_evaluation_images,
    check_held_out,
    count_images,
    sample_cases,
)
from easylens_evaluation.metrics.answers import MULTIPLE_CHOICE_TASKS, TaskScorer
from easylens_evaluation.metrics.bank import ScoredImage, compute_bank_metrics, mark_as_flagged
from easylens_evaluation.notes import collect_notes
from easylens_evaluation.questions import build_questions, build_topics, check_tasks
from easylens_evaluation.runner import Runner
from easylens_evaluation.studies import evaluate_studies
from easylens_indexer.cases import Case
from easylens_indexer.cases.validation import adapt_cases
from easylens_indexer.features.crops import is_volume


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`."""

    figures: dict[str, Any]  # with the keys in docs/evaluation.md; each metric is an `Estimate` or None
    scored_images: dict[Arm, list[ScoredImage]]  # by bank
    runner: Runner


def load_evaluation_images(cases: Sequence[Case], source: ModelSource, progress: Progress) -> list[EvaluationImage]:
    """Read the masks of `cases`, and return the ground truth of each of their images."""
    images = []
    for case_number, case in enumerate(cases, 1):
        images += build_evaluation_images(case, source.backbone.frame)
        progress("Reading masks", case_number, len(cases))
    return images


def build_task_scorer(task: str, images: Sequence[EvaluationImage], banks: Sequence[Arm]) -> TaskScorer:
    """Return the scorer of `task`, with its questions about `images`."""
    finding_names = [name for bank in banks for name in bank.snapshot.description.findings]
    return TaskScorer(task, build_questions(task, build_topics(images, finding_names)))


def evaluate(
    cases: Sequence[Case],
    banks: Sequence[Arm],
    source: ModelSource,
    *,
    tasks: Sequence[str],
    ablations: Sequence[Arm] = (),
    sample: int | None = None,
    journal: Journal,
    progress: Progress,
) -> Evaluation:
    """Score the banks, and the model's answers with each of them, against the cases' masks.

    Args:
        cases: From `read_cases`. They are rejected if a bank contains any of their patients, or has another window.
        banks: From `arms.pinned`.
        source: The model that the banks were built with.
        tasks: Names from `questions.TASKS`.
        ablations: From `arms.build_ablation_arms`. They change only the answers.
        sample: The number of cases to use, chosen deterministically. None uses all.
        journal: Stores each image's results, so that an interrupted run resumes.
        progress: Called with each stage's name, completed count and total count.
    """
    tasks = check_tasks(tasks)
    source = source.for_bank(banks[0].recipe)
    cases = adapt_cases(cases, banks[0].recipe.window)
    question_tasks = [task for task in tasks if task not in ("bank", "studies", "agreement")]
    if ablations and not question_tasks:
        raise InputError(
            "Ablations change only answers about single images, so they need a task besides bank, studies and "
            f"agreement; got tasks {', '.join(tasks)}."
        )
    if "agreement" in tasks:
        check_gated_bank_present(banks)
    check_held_out(banks, cases)

    cases = sample_cases(cases, sample)
    images = load_evaluation_images(cases, source, progress)
    scorers = [build_task_scorer(task, images, banks) for task in question_tasks]
    questions = [question for scorer in scorers for question in scorer.questions]
    detection_arms = banks if "bank" in tasks else []
    arms = [*banks, *ablations]
    runner = Runner(source, banks, journal, progress, needs_language_model=bool(questions) or "agreement" in tasks)
    runner.run(images, detection_arms, questions, [None, *arms])

    scored_images = {bank: [_get_scored_image(runner, image, bank) for image in images] for bank in detection_arms}
    task_metrics: dict[str, Any] = {}
    if scored_images:
        bank_metrics = {bank.name: compute_bank_metrics(bank, scored) for bank, scored in scored_images.items()}
        task_metrics["bank"] = {"arms": bank_metrics}
    for scorer in scorers:
        task_metrics[scorer.task] = _compute_task_metrics(scorer, arms, runner)
    study_arguments = cases, banks, lambda: runner.encoder, runner.identity, journal, progress
    if "studies" in tasks and any(map(is_volume, cases)):
        task_metrics["studies"] = evaluate_studies(*study_arguments)
    if "agreement" in tasks:
        task_metrics["agreement"] = evaluate_agreement(*study_arguments)

    figures = {
        "model": source.name,
        "dtype": str(source.dtype).removeprefix("torch."),
        "quantise": source.quantise,
        "data": count_images(images),
        "arms": {arm.name: _describe_arm(arm) for arm in arms},
        "tasks": task_metrics,
        "notes": collect_notes(images, banks, scored_images),
    }
    return Evaluation(figures, scored_images, runner)


def _get_scored_image(runner: Runner, image: EvaluationImage, bank: Arm) -> ScoredImage:
    detection = runner.get_detection(image, bank)
    return ScoredImage(image, detection if bank.is_thresholded else mark_as_flagged(detection))


def _compute_task_metrics(scorer: TaskScorer, arms: Sequence[Arm], runner: Runner) -> dict[str, Any]:
    questions = scorer.questions
    plain_answers = [runner.get_answer(question, None) for question in questions]
    answers_by_arm = {arm.name: [runner.get_answer(question, arm) for question in questions] for arm in arms}
    if scorer.task != "unrelated":  # which is scored against the plain answers themselves
        answers_by_arm = {PLAIN_MODEL_NAME: plain_answers} | answers_by_arm
    metrics: dict[str, Any] = {
        "questions": len(questions),
        "example": questions[0].text if questions else None,
        "arms": {name: scorer.compute_metrics(answers, plain_answers) for name, answers in answers_by_arm.items()},
    }
    if scorer.task in MULTIPLE_CHOICE_TASKS:
        metrics["constant"] = scorer.compute_constant_baselines()
    return metrics


def _describe_arm(arm: Arm) -> dict[str, Any]:
    return {
        "version": arm.snapshot.number,
        "staged": arm.snapshot.version.staged,
        "digest": arm.snapshot.digest,
        "method": arm.recipe.method,
        "rewrite_layer": arm.recipe.rewrite_layer,
        "true_masks": arm.true_masks,
        "settings": arm.settings.model_dump(),
    }
