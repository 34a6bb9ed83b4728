"""The text of the findings prompt."""

import re
from dataclasses import replace

import pytest

from easylens.asking.findings_prompt import build_findings_prompt, is_unrelated_question
from easylens.claims.checking import conflicts_of
from easylens.claims.wording import pluralize_name
from easylens_evaluation.agreement.trials import PHRASINGS
from made_scans import make_study_scan

ONE_NODULE = make_study_scan(("left", 7.2))
THREE_NODULES = make_study_scan(("left", 7.2), ("right", 14.0), ("left", 8.0))


@pytest.mark.parametrize(
    ("scan", "question", "expected_fact"),
    [
        (ONE_NODULE, "Any nodules?", "There is one lung nodule."),
        (ONE_NODULE, "Should I be worried?", "There is one lung nodule."),
        (ONE_NODULE, "Is there anything abnormal?", "There is one lung nodule."),
        (ONE_NODULE, "Gibt es einen Rundherd?", "There is one lung nodule."),
        (ONE_NODULE, "Describe the findings as JSON.", "There is one lung nodule."),
        (ONE_NODULE, "Is it on the right?", "The lung nodule is on the patient's left side. Side (laterality): left."),
        (ONE_NODULE, "Can you tell me its size?", "The lung nodule's diameter is 7 mm."),
        (THREE_NODULES, "How many are there?", "The total count of lung nodules (lesions) is 3."),
        (THREE_NODULES, "How big are they?", "The lung nodules measure 7 mm, 14 mm and 8 mm."),
        (
            THREE_NODULES,
            "How many nodules on the left?",
            "Of the lung nodules, two are in the left lung and one is in the right lung.",
        ),
        (make_study_scan((None, None)), "Which lung is it in?", "The patient's side is not known."),
    ],
)
def test_build_findings_prompt_repeats_requested_fact_before_question(scan, question, expected_fact):
    assert build_findings_prompt(question, scan, [0, 1, 2]).splitlines()[1:] == [expected_fact, f"Question: {question}"]


@pytest.mark.parametrize(
    ("scan", "question", "answer_prefix"),
    [
        (ONE_NODULE, "Is it on the left or the right?", "The lung nodule is in the left lung."),
        (THREE_NODULES, "Which side is the biggest nodule on?", "The largest lung nodule is in the right lung."),
        (
            THREE_NODULES,
            "Where are they?",
            "Of the lung nodules, two are in the left lung and one is in the right lung.",
        ),
    ],
)
def test_build_findings_prompt_gives_side_question_conflict_free_prefix(scan, question, answer_prefix):
    assert build_findings_prompt(question, scan, [0, 1, 2]).endswith(
        f'{question}\nStart your answer with "{answer_prefix}"'
    )
    assert conflicts_of(question, answer_prefix, scan) == []


def test_build_findings_prompt_names_image_of_each_finding():
    facts, question, instruction = build_findings_prompt(
        "Could you describe the scan?", THREE_NODULES, [1, 2]
    ).splitlines()
    assert facts == (
        "Findings: There are three lung nodules. The first image shows a 14 mm nodule in the right lung. "
        "The second image shows an 8 mm nodule in the left lung. "
        "Another slice of the scan shows a 7 mm nodule in the left lung."
    )
    assert (question, instruction) == (
        "Could you describe the scan?",
        'Start your answer with "The scan shows three lung nodules."',
    )


@pytest.mark.parametrize(
    "question", ["Is there a fracture?", "Is this an MRI?", "What plane is this?", "How large is the heart?"]
)
def test_build_findings_prompt_returns_none_for_unrelated_question(question):
    assert build_findings_prompt(question, ONE_NODULE, [0]) is None


@pytest.mark.parametrize("question", PHRASINGS["unrelated"])
def test_is_unrelated_question_requires_flagged_finding(question):
    assert is_unrelated_question(question, ONE_NODULE)
    assert not is_unrelated_question(question, make_study_scan())


def test_build_findings_prompt_omits_unknown_facts_and_never_states_absence():
    assert build_findings_prompt("Describe the findings.", make_study_scan(), [0]) is None
    unmeasured_prompt = build_findings_prompt("Describe the findings.", make_study_scan((None, None)), [0])
    assert not re.search(r"left|right|mm", unmeasured_prompt)
    assert not re.search(
        r"\b(no|0|zero|only)\b", build_findings_prompt("How many nodules are on the right?", ONE_NODULE, [0])
    )


@pytest.mark.parametrize(
    "scan", [ONE_NODULE, THREE_NODULES, make_study_scan(("right", 0.4), (None, None), name="renal cyst")]
)
def test_build_findings_prompt_facts_have_no_conflicts(scan):
    facts = build_findings_prompt("Describe the findings.", scan, [0, 1, 2]).splitlines()[0]
    assert conflicts_of("Describe the findings.", facts, scan, [0, 1, 2]) == []


def test_build_findings_prompt_states_volume_and_mean_intensity():
    findings = [replace(finding, volume_mm3=180.4, mean_intensity=-35.0) for finding in THREE_NODULES.findings]
    for scan in (replace(ONE_NODULE, findings=findings[:1]), replace(THREE_NODULES, findings=findings)):
        facts = build_findings_prompt("Describe the findings.", scan, [0]).splitlines()[0]
        assert facts.count("Its volume is 180 mm\u00b3 and its mean intensity is -35.") == len(scan.findings)
        assert conflicts_of("Describe the findings.", facts, scan) == []


@pytest.mark.parametrize("topic", ["presence", "side", "size", "count", "describe"])
def test_build_findings_prompt_dictates_opening_only_on_request(topic):
    for template in PHRASINGS[topic]:
        question = template.format(name="lung nodule", a_name="a lung nodule", names="lung nodules")
        assert ("Start your" in build_findings_prompt(question, ONE_NODULE, [0])) == (topic in ("side", "describe"))
        assert "Start your" not in build_findings_prompt(question, ONE_NODULE, [0], dictate_opening=False)
        answer = {"presence": "Yes.", "side": "Left.", "size": "7 mm", "count": "1"}.get(topic, "There is a nodule.")
        assert conflicts_of(question, answer, ONE_NODULE) == []


def test_pluralize_name_inflects_finding_names():
    names = ["mass", "metastasis", "opacity", "fracture of the rib", "embolus", "GGO", "gallstones"]
    assert list(map(pluralize_name, names)) == [
        "masses",
        "metastases",
        "opacities",
        "fractures of the rib",
        "emboli",
        "GGOs",
        "gallstones",
    ]
