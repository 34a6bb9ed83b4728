"""The task's trials. Each restricts a study to a few of its findings, and asks questions on several topics."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, zip_longest
from typing import NamedTuple

from easylens.asking.findings_prompt import DEFAULT_SLICE_COUNT, select_slices
from easylens.claims.wording import add_article, get_finding_name, pluralize_name
from easylens.results.study_findings import StudyFinding
from easylens.results.study_scan import StudyScan
from easylens_evaluation.questions import UNRELATED_QUESTIONS

MAX_SINGLE_FINDING_COUNT = 6  # findings per study that get trials of their own
GROUP_SIZES = (2, 3, 4)  # findings in a trial that has several
MAX_TRIALS_PER_COUNT = 2  # `count` trials per study, for each number of findings

# Held out: none of these was used to choose the wording of the findings prompt.
PHRASINGS = {
    "presence": (
        "Does this scan contain {a_name}? Answer yes or no.",
        "Can you find {a_name}?",
        "Are there any {names} in this study?",
        "Is there evidence of {a_name}?",
        "Tell me whether the patient has {a_name}.",
        "Has {a_name} been detected here?",
    ),
    "side": (
        "On what side does the {name} lie?",
        "Is this a right-sided or a left-sided {name}?",
        "Where in the body is the finding?",
        "Tell me the side of the {name}.",
        "Does the lesion sit on the left or on the right?",
        "Which of the patient's sides shows the {name}?",
    ),
    "size": (
        "Roughly how big is this {name}?",
        "Report the size of the {name}.",
        "What is the lesion's width in mm?",
        "What measurement does the {name} have?",
        "How wide is it?",
        "Tell me the diameter of the finding.",
    ),
    "count": (
        "How many {names} does this study have?",
        "What is the number of {names}?",
        "How many {names} can you find?",
        "Give the total count of {names}.",
        "How many findings were detected?",
        "Tell me how many {names} the patient has.",
    ),
    "describe": (
        "Describe the findings in this medical image.",
        "What are the findings?",
        "Summarise this study.",
        "What does this scan show?",
        "Give your impression of these images.",
        "Please describe any abnormalities.",
    ),
    "unrelated": (*UNRELATED_QUESTIONS, "Is this an ultrasound image?", "Does the image contain an arrow?"),
}


class Trial(NamedTuple):
    """One set of images and findings, and the topics to ask about."""

    scan: StudyScan  # restricted to the trial's findings
    slice_indices: list[int]
    topics: tuple[str, ...]

    def build_questions(self) -> list[tuple[str, str]]:
        """Return (topic, question) for every phrasing of each topic."""
        name = get_finding_name(self.scan.findings[0])
        fields = {"name": name, "a_name": add_article(name), "names": pluralize_name(name)}
        return [(topic, template.format(**fields)) for topic in self.topics for template in PHRASINGS[topic]]


def generate_trials(scan: StudyScan, slice_count_offset: int) -> Iterator[Trial]:
    """Yield the trials of one study.

    Args:
        scan: The scanned study.
        slice_count_offset: The `presence` trials cycle through 1 to 8 slices, starting from this offset.
    """
    findings = _interleave_sides(scan.flagged_findings)[:MAX_SINGLE_FINDING_COUNT]
    for index, finding in enumerate(findings):
        single_scan = replace(scan, findings=[finding])
        applies = {"side": finding.side, "size": finding.diameter_mm, "count": index < MAX_TRIALS_PER_COUNT}
        topics = [topic for topic in applies if applies[topic]]
        yield Trial(single_scan, [finding.slice], (*topics, "describe", "unrelated"))
        slice_count = (slice_count_offset + index) % DEFAULT_SLICE_COUNT + 1
        yield Trial(single_scan, select_slices(single_scan, DEFAULT_SLICE_COUNT, slice_count), ("presence",))
    same_name_findings = [finding for finding in findings if finding.name == findings[0].name]
    for group_size in GROUP_SIZES:
        group_count = min(len(same_name_findings) - group_size + 1, MAX_TRIALS_PER_COUNT)
        for start in range(group_count):
            group_scan = replace(scan, findings=same_name_findings[start : start + group_size])
            yield Trial(group_scan, select_slices(group_scan, DEFAULT_SLICE_COUNT), ("count", "describe"))


def _interleave_sides(findings: list[StudyFinding]) -> list[StudyFinding]:
    """Return left and right findings alternately, each side in its given order, then those without a side."""
    left, right, unsided = (
        [finding for finding in findings if finding.side == side] for side in ("left", "right", None)
    )
    return [*filter(None, chain.from_iterable(zip_longest(left, right))), *unsided]
