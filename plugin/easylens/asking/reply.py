"""A model's answer about a study, with its prompt and its conflicts with the findings."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from easylens.asking.findings_section import MODEL_TEXT_HEADING, format_findings_section
from easylens.asking.prompts import Completion, Turn
from easylens.claims.checking import check_answer
from easylens.claims.questions import parse_question
from easylens.results.answer_check import FINDING_TOPICS, Conflict, Verdict, get_verdict
from easylens.results.image_scan import Finding
from easylens.results.slice_projection import SliceInjection
from easylens.results.study_findings import StudyFinding
from easylens.results.study_scan import StudyScan
from easylens.thinking import split_thinking

MAX_HISTORY_TURN_COUNT = 6


class ModelAnswer(NamedTuple):
    """The generated text, and what the lens injected into the prompt's images."""

    text: str  # with any thinking trace and its markers
    cued_findings: Sequence[Sequence[Finding]]  # per image
    rewritten_patch_count: int  # over all images
    rewritten_patches: Sequence[tuple[int, ...]] = ()  # patch indices per image; a server doesn't report them
    is_truncated: bool = False


@dataclass(frozen=True)
class Reply:
    """The checked answer to one question."""

    question: str
    answer: str  # `model_answer`, after any warning in square brackets, and in a report after the findings section
    plain_answer: str | None  # to the question alone, without the lens; None unless requested
    shown: list[int]  # the indices of the slices in the prompt, in anatomical order
    result: StudyScan  # pass it as the next question's study, to avoid a second scan
    model_answer: str  # the generated text, without a thinking trace
    prompt_text: str | None = None  # the exact text of the question with the findings; None if it was sent alone
    conflicts: list[Conflict] = field(default_factory=list)
    plain_conflicts: list[Conflict] = field(default_factory=list)
    cued: list[StudyFinding] = field(default_factory=list)
    rewritten_patch_count: int = 0
    unverified: list[str] = field(default_factory=list)  # the topics on which the answer is the model's own
    thinking: str | None = None  # the thinking trace, which isn't checked
    truncated: bool = False  # the answer ended at the token limit
    plain_warning: str = ""  # to show before `plain_answer`

    @property
    def verdict(self) -> Verdict:
        return get_verdict(self.conflicts)

    @classmethod
    def from_model_answer(
        cls,
        question: str,
        prompt_text: str | None,
        scan: StudyScan,
        slice_indices: list[int],
        model_answer: ModelAnswer,
        plain_completion: Completion | None,
        finding_names: Collection[str],
    ) -> Self:
        """Check both answers against `scan`, and return the reply. `finding_names` are those that the bank detects."""
        thinking, text = split_thinking(model_answer.text)
        check = check_answer(question, text, scan, slice_indices, finding_names)
        answer = prepend_warning(text, check.format_warning(model_answer.is_truncated))
        if parse_question(question, finding_names).is_report_request:
            answer = f"{format_findings_section(scan)}\n\n{MODEL_TEXT_HEADING}\n{answer}"
        cued_by_slice = dict(zip(slice_indices, model_answer.cued_findings, strict=True))
        patches_by_slice = dict(zip(slice_indices, model_answer.rewritten_patches, strict=False))
        injections = {
            slice_index: SliceInjection(tuple(findings), patches_by_slice.get(slice_index, ()))
            for slice_index, findings in cued_by_slice.items()
        }
        cued = [
            scan.locate_finding(slice_index, finding)
            for slice_index, findings in cued_by_slice.items()
            for finding in findings
        ]
        reply = cls(
            question=question,
            answer=answer,
            plain_answer=None,
            shown=slice_indices,
            result=replace(scan, injections=injections),
            model_answer=text,
            prompt_text=prompt_text,
            conflicts=check.conflicts,
            cued=cued,
            rewritten_patch_count=model_answer.rewritten_patch_count,
            unverified=check.unverified,
            thinking=thinking,
            truncated=model_answer.is_truncated,
        )
        if plain_completion is None:
            return reply
        plain_check = check_answer(question, plain_completion.text, scan, slice_indices, finding_names)
        return replace(
            reply,
            plain_answer=split_thinking(plain_completion.text)[1],
            plain_conflicts=plain_check.conflicts,
            plain_warning=plain_check.format_warning(plain_completion.is_truncated),
        )


def prepend_warning(answer: str, warning: str) -> str:
    """Return `answer` after any `warning`, so that no consumer can forward one without the other."""
    return f"{warning}\n{answer}" if warning else answer


def select_lens_history(replies: Sequence[Reply]) -> list[Turn]:
    """Return the latest turns for the model with the lens, omitting errors about the findings, which it repeats."""
    turns = [
        (reply.question, reply.model_answer)
        for reply in replies
        if reply.model_answer and not any(conflict.topic in FINDING_TOPICS for conflict in reply.conflicts)
    ]
    return turns[-MAX_HISTORY_TURN_COUNT:]


def select_plain_history(replies: Sequence[Reply]) -> list[Turn]:
    """Return the latest turns for the plain model."""
    turns = [(reply.question, reply.plain_answer) for reply in replies if reply.plain_answer]
    return turns[-MAX_HISTORY_TURN_COUNT:]
