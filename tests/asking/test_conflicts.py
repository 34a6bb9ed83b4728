"""The answer check, on answers in many phrasings and formats."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from easylens.claims.checking import MAX_ANSWER_LENGTH, check_answer, conflicts_of
from easylens.results.pixel_free_study import remove_pixels
from made_scans import attach_changes, make_study_scan

DESCRIBE, SIDE, SIZE, COUNT = "Describe the findings.", "Which lung is it in?", "How large is it?", "How many nodules?"


ONE, TWO_LEFT = make_study_scan(("left", 7.2)), make_study_scan(("left", 7.2), ("left", 14.0))
BOTH, UNMEASURED, NONE = (
    make_study_scan(("left", 7.2), ("right", 14.0)),
    make_study_scan((None, None)),
    make_study_scan(),
)


def find_conflict_topics(scan, question, answer, contradicts=True):
    conflicts = conflicts_of(question, answer, scan, range(8), ["lung nodule"])
    return {conflict.topic for conflict in conflicts if conflict.contradicts == contradicts}


@pytest.mark.parametrize(
    ("scan", "question", "answer"),
    [
        *(
            (ONE, DESCRIBE, answer)
            for answer in (
                "There is one 7 mm nodule in the left lung.",
                "A 0.7 cm left-sided nodule. The right lung is clear.",
                "A seven-millimetre nodule lies in the left lung, not the right.",
                "The left lung has a solitary nodule, and the right lung has no nodules.",
                "The nodule is on the right side of the image, which is the patient's left.",
                "A sub-centimeter nodule in the LUL, 2 cm from the pleura. No other nodules are seen.",
                "A 6-8 mm nodule. No pleural effusion or mass. The heart is normal and measures 12 cm.",
                "That's right, there is a small nodule in the left lung rather than the right lung.",
                "The nodule measures 7 x 6 mm. The lungs are otherwise clear. The right ventricle is enlarged.",
                "A nodule is seen. No calcified nodule is seen. If left untreated, a nodule can grow.",
                "1. Nodule in the left lung\n2. No lesions in the liver",
                "Left lung: 7 mm nodule\nRight lung: none",
                "There is a nodule. Nodules under 6 mm need no follow-up. Scan again in 6 to 12 months for the nodule.",
                "There is a 7 mm nodule. It is not calcified.",
                "A 7 mm nodule is adjacent to a vessel.",
                "**Lungs**\n\nA 7 mm nodule.\n\n**Chest wall**\n\nNo abnormality.",
                "There is no doubt about the nodule in image 1.",
                "Other than a well-defined 7 mm left lung nodule, no abnormality is seen.",
                "nodule:\n  present: true\n  side: left\n  size_mm: 7",
            )
        ),
        (ONE, SIDE, "Left."),
        (ONE, "Is the nodule on the left or the right?", "Yes, on the left."),
        (ONE, SIZE, "7"),
        (ONE, SIZE, "Less than a centimetre."),
        (ONE, "What is its diameter in cm?", "0.7"),
        (ONE, COUNT, "One."),
        (ONE, COUNT, "There is one nodule. Its mean intensity is 255."),
        (ONE, "How many nodules are in the right lung?", "0"),
        (ONE, "Is the nodule in the right lung?", "No, it is in the left lung."),
        (ONE, "Is there a nodule in the right lung?", "No."),
        (ONE, "Is the lung nodule larger than 1 cm?", "No."),
        (ONE, "Are there two nodules?", "No."),
        (ONE, "Is this scan normal?", "No."),
        (ONE, "Which side of the image is the nodule on?", "Right."),
        (ONE, "Which lung?\nA. right\nB. left", "B"),
        (TWO_LEFT, DESCRIBE, "Both nodules are in the left lung. They measure 7 and 14 mm."),
        (TWO_LEFT, DESCRIBE, "One nodule measures 7 mm, and another is 1.4 cm."),
        (TWO_LEFT, COUNT, "The number of nodules is 2."),
        (TWO_LEFT, "Is there more than one nodule?", "Yes."),
        (BOTH, DESCRIBE, "There are nodules in both lungs."),
        (BOTH, DESCRIBE, "A 7 mm nodule in the left lung and a 14 mm nodule in the right lung."),
        (BOTH, DESCRIBE, "They are 14 mm and 7 mm, in the right and left lung respectively."),
        (BOTH, COUNT, "Two: one in the left lung and one in the right."),
        (BOTH, "Which lung has the largest nodule?", "The right lung."),
        (BOTH, "Is there a nodule in the left lung?", "Yes."),
        (BOTH, "How many nodules are in the left lung?", "One."),
        (UNMEASURED, DESCRIBE, "A small nodule at the right of the image."),
        (NONE, DESCRIBE, "No nodule is seen. This is a CT scan."),
        (NONE, "Is there a lung nodule?", "No."),
    ],
)
def test_conflicts_of_accepts_matching_answer(scan, question, answer):
    assert conflicts_of(question, answer, scan, range(8), ["lung nodule"]) == []


@pytest.mark.parametrize(
    ("scan", "question", "answer"),
    [
        *(
            (ONE, DESCRIBE, answer)
            for answer in (
                "There is a nodule in the right lung.",
                "A right-sided mass.",
                "**RIGHT** upper lobe nodule",
                "Nodule in the RLL.",
                "A nodule in the middle lobe.",
                "There are nodules in both lungs.",
                "Bilateral nodules.",
                "A nodule without calcification in the right lung.",
                "The nodule is not calcified and lies in the right lung.",
                "No calcification in the nodule of the right lung.",
                "I can't rule out a nodule in the right lung.",
                "The nodule isn't in the left lung.",
                "The left lung is clear.",
                "There is a nodule. It is near the heart, on the right.",
                "The nodule is on the left of the image.",
                "The nodule is in the right lung of the image.",
                "The nodule is in the left lung. The nodule is in the right lung.",
                "The nodule in the right lung was not seen on the prior scan.",
                "The right lung is not normal.",
                "No consolidation or effusion, only the right lung nodule.",
                "There is no effusion or pneumothorax in this patient with a right lung nodule.",
                "The right lung nodule is unlikely to be malignant.",
                "Location: R",
                "Der Rundherd liegt in der rechten Lunge.",
                "结节位于右肺。",
            )
        ),
        (ONE, SIDE, "Right."),
        (ONE, SIDE, "No, the right one."),
        (ONE, SIDE, "Both."),
        (ONE, "Which side? 1) left 2) right", "2"),
        (ONE, "Is there a nodule? On which side?", "No."),
        (ONE, "Is the left lung affected?", "Negative."),
        (ONE, "Is the right lung normal?", "No."),
        (ONE, "Is the nodule in the right lung?", "It is."),
        (BOTH, DESCRIBE, "Left lung 14 mm, right lung 7 mm."),
        (ONE, "Is the nodule in the right lung?", "Yes."),
        (ONE, "Is it on the left? Answer yes or no.", "No"),
        (ONE, "The nodule is on the right, correct?", "Correct."),
        (ONE, "Which lung has the nodule? (A) left (B) right", "Answer: B"),
        (ONE, "How large is the nodule in the right lung?", "7 mm."),
        (ONE, "Which side of the heart is the nodule on?", "Right."),
        (BOTH, DESCRIBE, "A 14 mm nodule in the left lung and a 7 mm nodule in the right lung."),
        (BOTH, DESCRIBE, "The first measures 14 mm. It is in the left lung. The other is on the right."),
        (BOTH, DESCRIBE, "They are 7 and 14 mm, in the right and left lung respectively."),
        (BOTH, "Which lung has the largest nodule?", "Left."),
        (BOTH, "Where is the 14 mm nodule?", "In the left lung."),
        (BOTH, "Are the nodules in both lungs?", "No."),
    ],
)
def test_conflicts_of_contradicts_wrong_side(scan, question, answer):
    assert find_conflict_topics(scan, question, answer) & {"side", "presence"}


@pytest.mark.parametrize(
    ("scan", "question", "answer", "topic"),
    [
        (ONE, SIZE, "It measures 7 cm.", "size"),
        (ONE, SIZE, "About one and a half centimetres.", "size"),
        (ONE, SIZE, "Twenty-one millimeters", "size"),
        (ONE, SIZE, "12.", "size"),
        (ONE, DESCRIBE, "A 10x12mm nodule.", "size"),
        (ONE, DESCRIBE, "A large lung mass.", "size"),
        (ONE, "Is the nodule larger than 1 cm?", "Yes.", "size"),
        (ONE, COUNT, "3", "count"),
        (UNMEASURED, DESCRIBE, "There are two nodules on the left.", "count"),
        (ONE, DESCRIBE, "There are multiple small nodules.", "count"),
        (ONE, DESCRIBE, "Two 7 mm nodules are seen.", "count"),
        (TWO_LEFT, COUNT, "There is one 7 mm nodule.", "count"),
        (TWO_LEFT, DESCRIBE, "There is only one nodule of 7 mm.", "count"),
        (TWO_LEFT, DESCRIBE, "A solitary pulmonary nodule.", "count"),
        (BOTH, DESCRIBE, "There are two nodules in the right lung.", "count"),
        (ONE, COUNT, "None.", "presence"),
        (ONE, COUNT, "There are zero nodules.", "presence"),
        (ONE, DESCRIBE, "There is no evidence of a lung nodule.", "presence"),
        (ONE, DESCRIBE, "No effusion, mass or nodule.", "presence"),
        (ONE, DESCRIBE, "Both lungs are clear.", "presence"),
        (ONE, DESCRIBE, "I don't see any abnormalities.", "presence"),
        (ONE, DESCRIBE, "Normal chest CT.", "presence"),
        (UNMEASURED, "Does this image show a lung nodule? Answer yes or no.", "No.", "presence"),
        (ONE, "Can you see any nodules in these slices?", "no", "presence"),
        (ONE, "Is this scan normal?", "Yes.", "presence"),
        (ONE, "Is there anything abnormal?", "No.", "presence"),
    ],
)
def test_conflicts_of_names_topic_of_contradiction(scan, question, answer, topic):
    assert find_conflict_topics(scan, question, answer) == {topic}


@pytest.mark.parametrize(
    ("scan", "question", "answer", "topic"),
    [
        (UNMEASURED, SIDE, "The left lung.", "side"),
        (ONE, SIDE, "On the right side of the image.", "side"),
        (UNMEASURED, SIZE, "5 mm", "size"),
        (NONE, DESCRIBE, "There is a nodule in the right lung.", "presence"),
        (NONE, "Is there a lung nodule?", "Yes.", "presence"),
        (NONE, DESCRIBE, "This is a CT scan.", "presence"),
        (replace(NONE, status="foreign"), "Is there a lung nodule?", "No.", "presence"),
        (BOTH, SIDE, "The left lung.", "side"),
        (BOTH, DESCRIBE, "There is a 7 mm nodule in the left lung.", "presence"),
        (TWO_LEFT, COUNT, "There is a nodule.", "count"),
        *(
            (ONE, DESCRIBE, answer, "presence")
            for answer in (
                "",
                "No calcified nodule is seen.",
                "No effusion, nodule in the right lung.",
                "The right lung shows a dense area surrounded by normal tissue.",
                "The nodule in the right lung is not clearly visible.",
                "Airways of the right lung are distorted.",
                "There is a 7 mm nodule in the thyroid.",
                "Indication: left lung nodule.",
                "A lung nodule is a small growth in the lung.",
                "Akci\u011ferde 7 mm nod\u00fcl izlenmedi.",
            )
        ),
        (ONE, "What follow-up do you recommend?", "No follow-up is needed.", "follow_up"),
        (ONE, "Is it cancer?", "No, it is not cancer.", "malignancy"),
        (ONE, "Is it solid or ground-glass?", "No, it is not solid.", "texture"),
        (ONE, "Is there a calcified nodule?", "No.", "texture"),
        (ONE, "Has it grown since the last scan?", "No, it has not grown.", "growth"),
        (ONE, DESCRIBE, "There is a 7 mm nodule in the left lung. It is benign.", "malignancy"),
        (ONE, "What stage is it?", "The 7 mm nodule in the left lung is stage IA.", "other"),
        (ONE, "Is there a rib fracture?", "No.", "other"),
        (ONE, "Which side is the liver on?", "The right.", "other"),
        (ONE, "How many lungs are there?", "Two.", "other"),
    ],
)
def test_conflicts_of_leaves_unmatched_answer_unconfirmed(scan, question, answer, topic):
    assert find_conflict_topics(scan, question, answer, contradicts=False) == {topic}
    assert find_conflict_topics(scan, question, answer) == set()


LABELLED_CASES = list(map(json.loads, (Path(__file__).parent / "data/answers.jsonl").read_text("utf-8").splitlines()))


@pytest.mark.parametrize("case", LABELLED_CASES, ids=lambda case: str(case["id"]))
def test_conflicts_of_marks_exactly_the_wrong_labelled_answers(case):
    sides_and_sizes = [(finding["side"], finding["diameter_mm"]) for finding in case["findings"]]
    scan = make_study_scan(*sides_and_sizes, name=case["finding_name"])
    conflicts = conflicts_of(case["question"], case["answer"], scan, range(8), [case["finding_name"]])
    assert bool(conflicts) == (case["expected"] != "no_conflict")


def test_check_answer_lists_volunteered_topics_as_unverified():
    answer = "A solid 7 mm nodule in the left upper lobe, suspicious for malignancy. No effusion. Recommend PET."
    check = check_answer(DESCRIBE, answer, replace(ONE, study=remove_pixels(ONE.study)), [0])
    assert check.verdict == "no_conflict"
    assert check.unverified == ["malignancy", "follow_up", "lobe", "texture", "other", "absence"]
    assert check.format_warning().startswith("[The model's own, not the bank's: malignancy, follow-up, lobe")
    assert "absence" not in check_answer(DESCRIBE, answer, ONE, range(8)).unverified
    assert check_answer(DESCRIBE, "A 7 mm nodule in the left lung.", ONE, [0]).format_warning() == ""


@pytest.mark.parametrize(
    ("sentence", "expected_verdict"),
    [
        ("Its volume is 1,200 mm\u00b3 and its mean intensity is -40 HU.", "no_conflict"),
        ("Its volume is 1.2 mL. The short axis is 5 mm.", "no_conflict"),
        ("Its volume is 300 mm3.", "contradicts"),
        ("Its mean intensity is 40 HU.", "contradicts"),
        ("The short axis is 7 mm.", "contradicts"),
    ],
)
def test_check_answer_compares_each_measurement(sentence, expected_verdict):
    finding = replace(ONE.findings[0], short_axis_mm=5.0, volume_mm3=1210.0, mean_intensity=-41.0)
    answer = f"There is a 7 mm nodule. {sentence}"
    assert check_answer(DESCRIBE, answer, replace(ONE, findings=[finding])).verdict == expected_verdict


@pytest.mark.parametrize(
    ("question", "answer", "expected_verdict"),
    [
        ("Has it grown?", "Yes.", "no_conflict"),
        ("Has it grown?", "No, it has not grown.", "contradicts"),
        (DESCRIBE, "The 7 mm nodule has grown.", "no_conflict"),
        (DESCRIBE, "No change in the 7 mm nodule.", "contradicts"),
        (DESCRIBE, "There is a new 7 mm nodule.", "contradicts"),
        (DESCRIBE, "The 7 mm nodule has grown. There are no new nodules.", "no_conflict"),
        ("Is there a new nodule?", "No.", "no_conflict"),
        ("Is there a new nodule?", "Yes.", "contradicts"),
        ("Has the nodule resolved?", "Yes.", "contradicts"),
        ("Has the nodule resolved?", "No.", "no_conflict"),
        ("Has it grown since the prior scan?", "No.", "contradicts"),
    ],
)
def test_check_answer_compares_growth_with_changes(question, answer, expected_verdict):
    check = check_answer(question, answer, attach_changes(ONE, "grown"))
    assert (check.verdict, "growth" in check.unverified) == (expected_verdict, False)


@pytest.mark.parametrize("answer", ["Yes.", "No.", "It is stable.", "It has grown."])
def test_check_answer_leaves_growth_unconfirmed_if_not_comparable(answer):
    assert check_answer("Has it grown?", answer, attach_changes(ONE, "not_comparable")).verdict == "unconfirmed"


def test_check_answer_leaves_growth_unconfirmed_if_answer_states_no_known_change():
    check = check_answer("Has it grown?", "The 7 mm nodule is smaller than before.", attach_changes(ONE, "grown"))
    assert (check.verdict, check.unverified[0]) == ("unconfirmed", "growth")


@pytest.mark.parametrize(("side", "expected_verdict"), [("right", "no_conflict"), ("left", "contradicts")])
def test_check_answer_matches_resolved_lesion(side, expected_verdict):
    scan = attach_changes(make_study_scan(("left", 7.0), ("right", 12.0)), "stable", "resolved")
    answer = f"There is a stable 7 mm nodule in the left lung. The {side} nodule has resolved."
    assert check_answer(DESCRIBE, answer, scan).verdict == expected_verdict


def test_conflicts_of_treats_organ_in_finding_name_as_its_subject():
    scan = make_study_scan(("left", 20.0), name="kidney metastasis")
    assert find_conflict_topics(scan, DESCRIBE, "The right kidney is enlarged.") == {"side"}
    assert [conflict.topic for conflict in conflicts_of(DESCRIBE, "No metastases.", scan)] == ["presence"]


@pytest.mark.parametrize(("text", "count"), [("A 7 mm nodule. ", MAX_ANSWER_LENGTH), ('{"a":', 3000), ("> ", 3000)])
def test_conflicts_of_marks_oversized_or_malformed_answer(text, count):
    assert conflicts_of(DESCRIBE, text * count, ONE)


WORDS = ["no", "not", "left", "right", "nodule", "7", "mm", "x", "both", "and", ",", ".", "image", "?", "|", "\n", "-"]
TEXTS = st.lists(st.sampled_from([*WORDS, ":", "#", "**", '{"a": []}', "A.", "B."])).map(" ".join) | st.text()


@given(TEXTS, TEXTS)
def test_conflicts_of_marks_wrong_side_after_any_text(question, answer):
    assert conflicts_of(question, f"{answer}\n\nThe nodule is in the right lung.", ONE)
