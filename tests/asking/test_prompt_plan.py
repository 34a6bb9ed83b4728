"""The prompt plan, and the question flow that executes it on a backend."""

import pytest

from easylens.asking.backends import answer_question
from easylens.asking.findings_prompt import build_findings_prompt
from easylens.asking.prompt_plan import build_prompt_plan
from easylens.asking.prompts import Completion
from easylens.asking.reply import ModelAnswer
from made_scans import make_study_scan

ONE_NODULE = make_study_scan(("left", 7.2))
THREE_NODULES = make_study_scan(("left", 7.2), ("right", 14.0), ("left", 8.0))


class RecordingBackend:
    """Gives fixed answers and records each call. A findings prompt leaves room for two images, and a question for 8."""

    finding_names = ("lung nodule",)
    findings_prompt_enabled = True

    def __init__(self, answer):
        self.answer, self.calls = answer, []

    def check_window(self, window):
        pass

    def compute_image_limit(self, study, text, history):
        return 2 if text.startswith("Findings:") else 8

    def generate_lens_answer(self, plan, history):
        self.calls.append((plan.text, history))
        return ModelAnswer(self.answer, [()] * len(plan.slice_indices), 0)

    def generate_plain_answer(self, plan, history):
        self.calls.append((plan.question, history))
        return Completion("A chest CT.")


@pytest.mark.parametrize(
    ("scan", "question", "enabled", "expected_cue", "expected_rewrite"),
    [
        (ONE_NODULE, "Any nodules?", True, True, True),
        (ONE_NODULE, "Is this an MRI?", True, False, False),
        (make_study_scan(), "Any nodules?", True, False, True),
        (ONE_NODULE, "Any nodules?", False, False, True),
        (ONE_NODULE, "Is this an MRI?", False, False, True),
    ],
)
def test_build_prompt_plan_decides_text_cue_and_rewrite(scan, question, enabled, expected_cue, expected_rewrite):
    plan = build_prompt_plan(scan, question, [0], findings_prompt_enabled=enabled)
    assert (plan.cue, plan.rewrite) == (expected_cue, expected_rewrite)
    assert plan.text == (build_findings_prompt(question, scan, [0]) if expected_cue else question)


def test_answer_question_drops_slices_until_findings_prompt_fits():
    reply = answer_question(RecordingBackend("Three."), THREE_NODULES, "How many nodules are there?")
    assert len(reply.shown) == 2
    assert "Another slice of the scan shows" in reply.prompt_text


@pytest.mark.parametrize(("answer", "is_in_history"), [("Left.", True), ("Right.", False)])
def test_answer_question_omits_conflicting_answers_from_lens_history(answer, is_in_history):
    backend, question = RecordingBackend(answer), "Which lung is it in?"
    first_reply = answer_question(backend, ONE_NODULE, question, compare=True)
    answer_question(backend, first_reply.result, "How large is it?", earlier=[first_reply], compare=True)
    (_, lens_history), plain_call = backend.calls[2:]
    assert lens_history == ([(question, answer)] if is_in_history else [])
    assert plain_call == ("How large is it?", [(question, "A chest CT.")])
