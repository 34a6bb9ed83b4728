"""The one decision on how a question reaches the model: its text, and whether the images are rewritten and cued."""

from collections.abc import Sequence
from dataclasses import dataclass

from easylens.asking.findings_prompt import build_findings_prompt, is_unrelated_question
from easylens.results.study_scan import StudyScan


@dataclass(frozen=True)
class PromptPlan:
    """What the model receives for one question. `rewrite` and `cue` never enable what the lens's settings disable."""

    scan: StudyScan
    question: str
    slice_indices: list[int]  # of the prompt's images, in the prompt's order
    findings_prompt: str | None  # the question with the findings; None if the question is sent alone
    rewrite: bool  # rewrite the vision tokens at the findings

    @property
    def cue(self) -> bool:
        """Whether to write the cue. It accompanies the findings prompt, since both state the findings."""
        return self.findings_prompt is not None

    @property
    def text(self) -> str:
        """The text of the user's message."""
        return self.findings_prompt or self.question


def build_prompt_plan(
    scan: StudyScan,
    question: str,
    slice_indices: Sequence[int],
    *,
    findings_prompt_enabled: bool = True,
    dictate_opening: bool = True,
) -> PromptPlan:
    """Return the plan for a question about these slices of `scan`.

    | Case                                    | Findings prompt and cue | Rewrite |
    |-----------------------------------------|-------------------------|---------|
    | The question may concern the findings   | yes                     | yes     |
    | The question is about something else    | no                      | no      |
    | Nothing is flagged                      | no                      | yes     |
    | `findings_prompt_enabled` is False      | no                      | yes     |
    """
    slice_indices = list(slice_indices)
    if not findings_prompt_enabled:
        return PromptPlan(scan, question, slice_indices, findings_prompt=None, rewrite=True)
    return PromptPlan(
        scan,
        question,
        slice_indices,
        findings_prompt=build_findings_prompt(question, scan, slice_indices, dictate_opening=dictate_opening),
        rewrite=not is_unrelated_question(question, scan),
    )
