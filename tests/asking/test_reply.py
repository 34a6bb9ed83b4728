"""A reply's findings section, thinking trace and truncation."""

from dataclasses import replace

import pytest

from easylens.asking.findings_section import FINDINGS_HEADING, MODEL_TEXT_HEADING, format_findings_section
from easylens.asking.prompts import Completion
from easylens.asking.reply import ModelAnswer, Reply
from easylens.thinking import split_thinking
from easylens_reports.replies import describe_provenance
from made_scans import make_study_scan

ONE_NODULE = make_study_scan(("left", 7.2))


def build_reply(question, text, is_truncated=False, plain_completion=None):
    model_answer = ModelAnswer(text, [()], 0, is_truncated=is_truncated)
    return Reply.from_model_answer(question, "Findings: ...", ONE_NODULE, [0], model_answer, plain_completion, [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<unused94>thought\nRight?<unused95>Left.", ("Right?", "Left.")),
        ("<|channel>thought\nRight?<channel|>\nLeft.", ("Right?", "Left.")),
        ("<|channel>thought\n<channel|>Left.", (None, "Left.")),
        ("<think>Right?</think>Left.", ("Right?", "Left.")),
        ("Right?</think>Left.", ("Right?", "Left.")),
        ("<unused94>thought\nLeft, I", ("Left, I", "")),
        ("I thought so.", (None, "I thought so.")),
    ],
)
def test_split_thinking_separates_trace(text, expected):
    assert split_thinking(text) == expected


def test_format_findings_section_lists_measurements_and_unexamined():
    measurements = {"short_axis_mm": 5.04, "volume_mm3": 150.2, "mean_intensity": -35.4, "position_mm": (1.0, 2.0, 3.0)}
    scan = make_study_scan(("left", 7.2))
    scan.study.window = "lung"
    scan = replace(scan, findings=[replace(scan.findings[0], **measurements)], unexamined=("Slice 3 is missing.",))
    lines = format_findings_section(scan).splitlines()
    assert lines[2] == (
        "1. lung nodule: side left, long axis 7.2 mm, short axis 5.0 mm, volume 150 mm\u00b3, mean intensity -35 HU, "
        "slice 0, LPS (1, 2, 3) mm."
    )
    assert (lines[3], lines[-1]) == ("Not examined:", "- Slice 3 is missing.")
    assert "could not assess" in format_findings_section(replace(scan, status="uncalibrated"))
    assert "doesn't rule out" in format_findings_section(make_study_scan())


@pytest.mark.parametrize(
    ("question", "is_report"),
    [
        ("Write a radiology report for this CT", True),
        ("Report, please.", True),
        ("Schreibe einen Befundbericht.", True),
        ("Report the size of the nodule.", False),
        ("Describe the findings.", False),
    ],
)
def test_reply_to_report_request_starts_with_findings_section(question, is_report):
    reply = build_reply(question, "The lungs are clear.")
    assert reply.answer.startswith(FINDINGS_HEADING) == is_report
    assert (f"\n\n{MODEL_TEXT_HEADING}\n[This answer contradicts" in reply.answer) == is_report
    assert reply.answer.endswith("]\nThe lungs are clear.")


def test_reply_checks_answer_without_trace_and_reports_truncation():
    plain_completion = Completion("<think>Left", is_truncated=True)
    reply = build_reply("Which side?", "<think>The right lung?</think>Left, and", True, plain_completion)
    assert (reply.thinking, reply.model_answer, reply.verdict) == ("The right lung?", "Left, and", "no_conflict")
    assert reply.truncated
    assert reply.answer.startswith("[It was cut off")
    assert (reply.plain_answer, "cut off" in reply.plain_warning, bool(reply.plain_conflicts)) == ("", True, True)


def test_describe_provenance_credits_bank_only_for_matched_answer():
    assert describe_provenance(build_reply("Which side?", "Left."))
    assert not describe_provenance(build_reply("Is it cancer?", "No, it is not cancer."))
