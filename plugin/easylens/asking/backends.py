"""The question flow, and the interface of the models that it runs on.

The implementations are `easylens.asking.local.LocalBackend` and `easylens.serving.remote.RemoteBackend`.
"""

from collections.abc import Collection, Sequence
from typing import Protocol

from easylens.asking.findings_prompt import select_slices
from easylens.asking.prompt_plan import PromptPlan, build_prompt_plan
from easylens.asking.prompts import Completion, Turn, validate_question
from easylens.asking.reply import ModelAnswer, Reply, select_lens_history, select_plain_history
from easylens.imaging import Study
from easylens.progress import Progress, ignore_progress
from easylens.results.study_scan import StudyScan


class AnswerBackend(Protocol):
    """A model with a lens, which executes a `PromptPlan`."""

    @property
    def finding_names(self) -> Collection[str]:
        """The names of the findings that the bank detects."""

    @property
    def findings_prompt_enabled(self) -> bool:
        """Whether the settings allow the findings prompt and the cue."""

    def check_window(self, window: str | None) -> None:
        """Raise `InputError` if `window` differs from the bank's."""

    def compute_image_limit(self, study: Study, text: str, history: Sequence[Turn]) -> int:
        """Return how many slices of `study` fit in a prompt with `text` and `history`."""

    def generate_lens_answer(self, plan: PromptPlan, history: Sequence[Turn]) -> ModelAnswer:
        """Return the answer to `plan.text`, with the rewrite and the cue as `plan` specifies."""

    def generate_plain_answer(self, plan: PromptPlan, history: Sequence[Turn]) -> Completion:
        """Return the answer to `plan.question` on the same slices, without the lens."""


def answer_question(
    backend: AnswerBackend,
    scan: StudyScan,
    question: str,
    *,
    earlier: Sequence[Reply] = (),
    compare: bool = False,
    slice_count: int | None = None,
    progress: Progress = ignore_progress,
) -> Reply:
    """Plan the prompt, generate the answer, and check it against the findings of `scan`.

    Args:
        backend: The model that answers.
        scan: The scanned study.
        question: Plain text.
        earlier: The conversation's previous replies.
        compare: Also generate the plain model's answer.
        slice_count: The number of slices in the prompt. By default, as `select_slices` chooses.
        progress: Called before the first answer and after each.
    """
    question, history = validate_question(question), select_lens_history(earlier)
    backend.check_window(scan.study.window)
    plan = _fit_prompt_plan(backend, scan, question, history, slice_count)

    answer_count = 2 if compare else 1
    progress("Answering", 0, answer_count)
    model_answer = backend.generate_lens_answer(plan, history)
    progress("Answering", 1, answer_count)
    plain_answer = None
    if compare:
        plain_answer = backend.generate_plain_answer(plan, select_plain_history(earlier))
        progress("Answering", 2, answer_count)
    return Reply.from_model_answer(
        question, plan.findings_prompt, scan, plan.slice_indices, model_answer, plain_answer, backend.finding_names
    )


def _fit_prompt_plan(
    backend: AnswerBackend, scan: StudyScan, question: str, history: Sequence[Turn], slice_count: int | None
) -> PromptPlan:
    """Return a plan that fits the model's context. The findings prompt takes tokens too, so slices may be dropped."""
    image_limit = backend.compute_image_limit(scan.study, question, history)
    while True:
        slice_indices = select_slices(scan, image_limit, slice_count)
        plan = build_prompt_plan(scan, question, slice_indices, findings_prompt_enabled=backend.findings_prompt_enabled)
        if plan.findings_prompt is not None:
            image_limit = backend.compute_image_limit(scan.study, plan.findings_prompt, history)
        if len(slice_indices) <= image_limit:
            return plan
