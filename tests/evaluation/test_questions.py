from collections import Counter
from types import SimpleNamespace

import pytest
from PIL import Image

from easylens.injection.cue import REGION_NAMES
from easylens_evaluation.images import EvaluationImage, build_evaluation_images, sample_cases
from easylens_evaluation.metrics.answers import TaskScorer, find_best_constant_answer
from easylens_evaluation.questions import Question, build_questions, build_topics
from easylens_evaluation.tuning import split_by_patient
from easylens_indexer.cases import read_cases
from spots import spot_image


def make_image(number, regions=(), name="polyp", read_for=None, ignored=()):
    case = SimpleNamespace(id=number, patient=None, read_for=(name,) if read_for is None else read_for)
    return EvaluationImage(case, None, {name: frozenset(regions)} if regions else {}, frozenset(ignored), (), None)


def make_questions(task, images, bank=("polyp",)):
    return build_questions(task, build_topics(images, bank))


def test_build_evaluation_images_numbers_regions_in_row_major_order(tmp_path):
    image, mask = spot_image(0, (150, 90), [(0.9, 0.1), (1 / 3, 0.5)])
    image.save(tmp_path / "a.png")
    Image.fromarray(mask).save(tmp_path / "m.png")
    (tmp_path / "cases.csv").write_text("image,mask,finding\na.png,m.png,spot\n")
    (evaluation_image,) = build_evaluation_images(read_cases(tmp_path / "cases.csv")[0], lambda size: (0, 0, 1, 1))
    assert {REGION_NAMES[region] for region in evaluation_image.regions["spot"]} == {
        "top right",
        "middle left",
        "center",
    }
    assert evaluation_image.diameters == pytest.approx((7.2, 7.2), abs=0.4)


def test_build_questions_balances_letters_with_one_correct_option():
    images = [make_image(number, [(3, 5, 6, 8)[number % 4]]) for number in range(200)]
    questions = make_questions("select", images)
    assert Counter(question.correct_index for question in questions) == dict.fromkeys(range(4), 50)
    for question in questions:
        (region,) = question.image.regions["polyp"]
        assert question.options[question.correct_index] == REGION_NAMES[region]
        assert len(set(question.options)) == 4
        assert f"{question.replies[question.correct_index]}. {REGION_NAMES[region]}\n" in question.text
    # The distractors don't reveal the answer, although five regions never contain a polyp.
    assert find_best_constant_answer(questions)["accuracy"].value < 0.27
    assert questions == make_questions("select", images)


def test_build_questions_offers_fewer_options_for_large_lesions():
    (question,) = make_questions(
        "select", [make_image(0, range(9)), make_image(1, range(7), ignored=[7]), make_image(2)]
    )
    assert len(question.options) == 2
    assert question.options[1 - question.correct_index] == "bottom right"
    counts = make_questions("count", [make_image(0, range(9)), make_image(1)])
    assert [question.options[question.correct_index] for question in counts] == ["9", "0"]


def test_find_best_constant_answer_returns_most_accurate_policy():
    rows = [(("1", "2"), 0), (("2", "1"), 1), (("1", "0"), 1), (("0", "1"), 1)]
    best = find_best_constant_answer(
        [
            Question("count", make_image(index), "", options=options, correct_index=correct_index)
            for index, (options, correct_index) in enumerate(rows)
        ]
    )
    assert (best["answer"], best["accuracy"].value) == ("1", 0.75)


def test_build_questions_covers_each_annotated_finding():
    questions = make_questions("presence", [make_image(0, [1], "ulcer", ("polyp", "ulcer"))])
    assert [(question.finding, question.present) for question in questions] == [("polyp", False), ("ulcer", True)]
    assert "an ulcer" in questions[1].text


def test_build_topics_names_unnamed_masks_after_single_bank_finding():
    unnamed = [make_image(0, [1], "")]
    assert [(question.finding, question.present) for question in make_questions("presence", unnamed)] == [
        ("polyp", True)
    ]
    assert make_questions("presence", unnamed, ("polyp", "ulcer"))[0].finding == "lesion"
    assert len(make_questions("presence", [make_image(0, read_for=())], ("polyp", "ulcer"))) == 2


def test_task_scorer_weights_positives_and_negatives_equally():
    scorer = TaskScorer(
        "presence", make_questions("presence", [make_image(index, [0] * (index < 2)) for index in range(6)])
    )
    metrics = scorer.compute_metrics([0, 0, 0, 1, 1, 1], plain_answers=[0, 1, 0, 0, 1, 1])  # 0 is yes
    values = {name: estimate.value for name, estimate in metrics.items()}
    assert values == {"lesion": 1, "lesion_free": 0.25, "balanced_accuracy": 0.875, "gain": 0.375}


CASES = [
    SimpleNamespace(id=index * 7919 % 101, patient=f"P{index // 5}", findings=("polyp",) * (index < 30))
    for index in range(40)
]


def test_sample_cases_is_stratified_and_nested():
    small, large = sample_cases(CASES, 8), sample_cases(CASES, 20)
    assert [sum(not case.findings for case in sample) for sample in (small, large)] == [2, 5]
    assert all(case in large for case in small)
    assert sample_cases(CASES, 1000) == CASES


def test_split_by_patient_is_disjoint_with_lesion_free_cases_in_both():
    search_cases, validation_cases = split_by_patient(CASES)
    assert len(search_cases) == len(validation_cases) == 20
    assert {case.patient for case in search_cases}.isdisjoint(case.patient for case in validation_cases)
    assert all(any(not case.findings for case in split) for split in (search_cases, validation_cases))
