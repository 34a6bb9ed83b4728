"""The slices and the text that present a scanned study's findings to the model.

A small model follows the text that is nearest to the question, so the requested fact is repeated there.
The text never states that a finding is absent.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from easylens.asking.change_sentences import describe_changes
from easylens.asking.findings_section import format_counts, format_intensity, format_number, format_volume
from easylens.claims.checking import select_by_rank
from easylens.claims.questions import Question, parse_question
from easylens.claims.wording import (
    DEFAULT_FINDING_NAME,
    add_article,
    format_finding,
    format_side,
    format_size,
    get_finding_name,
    get_head_noun,
    join_phrases,
    pluralize_name,
)
from easylens.errors import InputError
from easylens.results.study_findings import Side, StudyFinding
from easylens.results.study_scan import StudyScan
from easylens.settings import Settings

ORDINAL_WORDS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")
DEFAULT_SLICE_COUNT = 8  # in the prompt, if nothing is flagged
MAX_LISTED_FINDING_COUNT = 30  # described individually; the stated count covers all findings


def select_slices(scan: StudyScan, image_limit: int, slice_count: int | None = None) -> list[int]:
    """Return the indices of the slices for a prompt.

    By default these are only the findings' key slices, since a small model overlooks findings among more images.
    """
    check_slice_count(slice_count, len(scan.study), image_limit)
    default_count = len({finding.slice for finding in scan.flagged_findings}) or DEFAULT_SLICE_COUNT
    return scan.key_slices(slice_count or min(default_count, image_limit))


def check_slice_count(slice_count: int | None, study_slice_count: int, image_limit: int) -> None:
    """Raise `InputError` if a prompt can't have `slice_count` slices. None stands for the default count."""
    if slice_count is not None and (slice_count < 1 or min(slice_count, study_slice_count) > image_limit):
        raise InputError(f"`slices` must be from 1 to {image_limit} for this model and study, got {slice_count}.")


def is_findings_prompt_enabled(settings: Settings) -> bool:
    """Return whether the prompt may state the findings. The settings that disable the cue disable it too."""
    return settings.cue and settings.strength > 0


def is_unrelated_question(question: str, scan: StudyScan) -> bool:
    """Return whether `scan` has flagged findings and `question` is clearly about something else."""
    finding_names = {finding.name for finding in scan.flagged_findings}
    return bool(finding_names) and not parse_question(question, finding_names).topics


def build_findings_prompt(
    question: str, scan: StudyScan, slice_indices: Sequence[int], *, dictate_opening: bool = True
) -> str | None:
    """Return `question` with the findings around it, or None if there are none or the question is unrelated.

    With `dictate_opening`, a request for a description or for the side is followed by the answer's first sentence.
    """
    findings = scan.flagged_findings
    parsed_question = parse_question(question, {finding.name for finding in findings})
    if not (findings or scan.changes) or not parsed_question.topics:
        return None
    changes = " ".join(describe_changes((scan.changes or ())[:MAX_LISTED_FINDING_COUNT]))
    change_facts = changes and f"Since the prior scan: {changes}"
    if not findings:
        return f"{change_facts}\nQuestion: {question}"
    facts = f"Findings: {' '.join(_describe_findings(scan, slice_indices))}"
    if change_facts and ("growth" in parsed_question.unverifiable_topics or parsed_question.subject.change):
        return f"{facts}\n{change_facts}\nQuestion: {question}"
    facts = "\n".join(filter(None, [facts, change_facts]))
    dictate_opening &= not (parsed_question.has_format or parsed_question.is_closed)
    if dictate_opening and "description" in parsed_question.topics:
        summary = f"one {format_finding(findings[0])}" if len(findings) == 1 else format_counts(findings)
        return f'{facts}\n{question}\nStart your answer with "The scan shows {summary}."'
    subject = _resolve_subject(findings, parsed_question)
    requested_facts = " ".join(_describe_requested_facts(subject, parsed_question))
    is_side_question = parsed_question.topics == {"side"} and not parsed_question.is_about_image_side
    if dictate_opening and is_side_question and (opening := _describe_sides(subject)):
        return f'{facts}\n{requested_facts}\n{question}\nStart your answer with "{opening}"'
    return f"{facts}\n{requested_facts}\nQuestion: {question}"


def _describe_findings(scan: StudyScan, slice_indices: Sequence[int]) -> Iterator[str]:
    """Yield the sentences that state the findings' count, sides, measurements and images."""
    findings = scan.flagged_findings
    yield _describe_count(findings)
    if len(findings) == 1:
        yield from _describe_single_finding(findings[0], slice_indices)
        yield from _describe_volume_and_intensity(findings[0], scan)
        return
    has_details = any(finding.side or finding.diameter_mm or finding.slice not in slice_indices for finding in findings)
    if len(slice_indices) <= 1 and not has_details:
        return

    def get_sort_key(finding: StudyFinding) -> int:
        return _find_image_number(finding, slice_indices) or len(slice_indices) + 1

    has_one_name = len({finding.name for finding in findings}) == 1
    for finding in sorted(findings[:MAX_LISTED_FINDING_COUNT], key=get_sort_key):
        noun = get_head_noun(get_finding_name(finding)) if has_one_name else get_finding_name(finding)
        yield f"{_describe_image(finding, slice_indices)} shows {add_article(format_finding(finding, noun))}."
        yield from _describe_volume_and_intensity(finding, scan)


def _describe_volume_and_intensity(finding: StudyFinding, scan: StudyScan) -> Iterator[str]:
    values = {"volume": format_volume(finding), "mean intensity": format_intensity(finding, scan)}
    if clauses := [f"its {name} is {value}" for name, value in values.items() if value]:
        yield f"I{join_phrases(clauses)[1:]}."


def _describe_single_finding(finding: StudyFinding, slice_indices: Sequence[int]) -> Iterator[str]:
    noun = get_head_noun(get_finding_name(finding))
    if finding.side:
        yield f"The {noun} is {format_side(finding.name, finding.side)}."
    if finding.diameter_mm:
        yield f"The {noun} measures {format_size(finding.diameter_mm)}."
    if len(slice_indices) > 1 or _find_image_number(finding, slice_indices) is None:
        yield f"{_describe_image(finding, slice_indices)} shows it."


def _describe_count(findings: Sequence[StudyFinding]) -> str:
    return f"There {'is' if len(findings) == 1 else 'are'} {format_counts(findings)}."


def _find_image_number(finding: StudyFinding, slice_indices: Sequence[int]) -> int | None:
    """Return the 1-based number of the prompt's image that shows `finding` best, or None if none shows it."""
    for slice_index in (finding.slice, *finding.slices):
        if slice_index in slice_indices:
            return slice_indices.index(slice_index) + 1
    return None


def _describe_image(finding: StudyFinding, slice_indices: Sequence[int]) -> str:
    """Return the noun phrase for the image that shows `finding`, such as "The second image"."""
    image_number = _find_image_number(finding, slice_indices)
    if image_number is None:
        return "Another slice of the scan"
    if len(slice_indices) == 1:
        return "The image"
    return (
        f"The {ORDINAL_WORDS[image_number - 1]} image"
        if image_number <= len(ORDINAL_WORDS)
        else f"Image {image_number}"
    )


class _Subject(NamedTuple):
    """The findings that a question refers to."""

    named_findings: list[StudyFinding]  # those that match by name
    findings: list[StudyFinding]  # those that also match a rank, such as "the largest"
    noun: str
    noun_phrase: str  # such as "The largest lung nodule"

    @property
    def verb(self) -> str:
        return "is" if len(self.findings) == 1 else "are"


def _resolve_subject(findings: list[StudyFinding], question: Question) -> _Subject:
    named_findings = [finding for finding in findings if finding.name in question.subject.names] or findings
    ranked_findings = select_by_rank(named_findings, question.subject.rank)
    names = {get_finding_name(finding) for finding in ranked_findings}
    noun = names.pop() if len(names) == 1 else "finding"
    rank_prefix = f"{question.subject.rank} " if len(ranked_findings) < len(named_findings) else ""
    noun_phrase = f"The {rank_prefix}{pluralize_name(noun) if len(ranked_findings) > 1 else noun}"
    return _Subject(named_findings, ranked_findings, noun, noun_phrase)


def _describe_requested_facts(subject: _Subject, question: Question) -> list[str]:
    """Return one sentence for each topic of the question, or the findings' count if no topic has one."""
    topics, sentences = question.topics, []
    if "side" in topics:
        side, *other_sides = {finding.side for finding in subject.findings}
        if side and not other_sides:
            sentences.append(
                f"{subject.noun_phrase} {subject.verb} on the patient's {side} side. Side (laterality): {side}."
            )
        else:
            sentences.append(_describe_sides(subject) or "The patient's side is not known.")
    if "size" in topics:
        sentences.append(_describe_sizes(subject, question.subject.sides))
    if "count" in topics and not (question.subject.has_attributes or question.unverifiable_topics):
        synonym = "" if subject.noun == DEFAULT_FINDING_NAME else " (lesions)"
        sentences.append(
            f"The total count of {pluralize_name(subject.noun)}{synonym} is {len(subject.named_findings)}."
        )
    return sentences or [_describe_count(subject.named_findings)]


def _describe_sides(subject: _Subject) -> str | None:
    """Return a sentence on the sides of the subject's findings, or None if none has a side."""
    counts = Counter(format_side(finding.name, finding.side) for finding in subject.findings if finding.side)
    if not counts:
        return None
    if list(counts.values()) == [len(subject.findings)]:
        (location,) = counts
        return f"{subject.noun_phrase} {subject.verb} {location}."
    clauses = [
        f"{format_number(count)} {'is' if count == 1 else 'are'} {location}" for location, count in counts.items()
    ]
    return f"Of the{subject.noun_phrase.removeprefix('The')}, {join_phrases(clauses)}."


def _describe_sizes(subject: _Subject, question_sides: Collection[Side]) -> str:
    """Return a sentence on the diameters of the subject's findings, preferring those on `question_sides`."""
    findings = [finding for finding in subject.findings if finding.side in question_sides] or subject.findings
    measured_findings = [finding for finding in findings[:MAX_LISTED_FINDING_COUNT] if finding.diameter_mm]
    if not measured_findings:
        return "The size is not known."
    if len(measured_findings) < len(subject.findings):
        return f"There is {join_phrases([add_article(format_finding(finding)) for finding in measured_findings])}."
    sizes = join_phrases([format_size(finding.diameter_mm or 0) for finding in measured_findings])
    if len(measured_findings) == 1:
        return f"{subject.noun_phrase}'s diameter is {sizes}."
    return f"{subject.noun_phrase} measure {sizes}."
