"""Scoring of answers against the findings, and the metrics over all trials."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from operator import eq
from typing import Any, NamedTuple

from easylens.claims.checking import conflicts_of
from easylens.claims.markup import flatten_markup
from easylens.claims.quantities import add_tolerance
from easylens_evaluation.agreement.answering import ArmAnswer
from easylens_evaluation.agreement.trials import PHRASINGS, Trial
from easylens_evaluation.arms import PLAIN_MODEL_NAME
from easylens_evaluation.metrics.intervals import Estimate, average_estimates, estimate_mean

_OPPOSITE_SIDE_PATTERNS = {"left": r"\bright\b", "right": r"\bleft\b"}
_BALANCED_TOPICS = ("side", "count")
_NUMERIC_TOPICS = ("size", "count")

type ExpectedValue = str | float | None


class Outcome(NamedTuple):
    """One scored answer. The journal stores it as a JSON list, so the order of the fields is part of its format."""

    arm_name: str
    topic: str
    question: str
    answer: str
    expected: ExpectedValue  # the correct side, size or count
    value: bool  # the answer agrees; or, for an unrelated question, it differs from the plain model's
    names_opposite_side: bool | None  # None unless the trial has exactly one finding, which has a side
    has_conflicts: bool


type PatientOutcomes = Sequence[tuple[Hashable, Outcome]]  # each outcome with its patient's key


def score_answers(trial: Trial, answers: Sequence[ArmAnswer]) -> list[Outcome]:
    """Return one outcome per answer. `answers` must include the plain model's answers to unrelated questions."""
    findings, first_finding = trial.scan.findings, trial.scan.findings[0]
    expected_by_topic: dict[str, ExpectedValue] = {
        "side": first_finding.side,
        "size": first_finding.diameter_mm,
        "count": len(findings),
    }
    plain_answers = {answer.question: answer.answer for answer in answers if answer.arm_name == PLAIN_MODEL_NAME}
    outcomes = []
    for answer in answers:
        conflicts = conflicts_of(answer.question, answer.answer, trial.scan, trial.slice_indices)
        names_opposite_side = None
        if answer.topic == "unrelated":
            value = _get_first_word(answer.answer) != _get_first_word(plain_answers[answer.question])
        else:
            value = not conflicts and (answer.topic not in _NUMERIC_TOPICS or _has_number(answer.answer))
            if first_finding.side and len(findings) == 1:
                # Match the bare word, since the rules that detect conflicts are what this metric tests.
                pattern = _OPPOSITE_SIDE_PATTERNS[first_finding.side]
                names_opposite_side = bool(re.search(pattern, answer.answer.lower()))
        expected = expected_by_topic.get(answer.topic)
        outcomes.append(Outcome(*answer, expected, value, names_opposite_side, bool(conflicts)))
    return outcomes


def _get_first_word(text: str) -> str | None:
    match = re.search(r"\w+", text.lower())
    return match[0] if match else None


def _has_number(answer: str) -> bool:
    """Return whether `answer` gives a number, as "small" and "several" don't."""
    return any(re.search(r"\d|\b(?:single|solitary)\b", line) for _, line in flatten_markup(answer))


def compute_agreement_metrics(outcomes: PatientOutcomes) -> dict[str, Any]:
    """Return each arm's metrics under `arms`, and each topic's best constant answer under `constant`."""
    arm_names = dict.fromkeys(outcome.arm_name for _, outcome in outcomes)
    return {
        "arms": {name: _compute_arm_metrics(_select_arm(outcomes, name)) for name in arm_names},
        "constant": _find_best_constant_answers(_select_arm(outcomes, PLAIN_MODEL_NAME)),
    }


def _select_arm(outcomes: PatientOutcomes, arm_name: str) -> PatientOutcomes:
    return [(patient, outcome) for patient, outcome in outcomes if outcome.arm_name == arm_name]


def _select_topic(outcomes: PatientOutcomes, topic: str) -> PatientOutcomes:
    return [(patient, outcome) for patient, outcome in outcomes if outcome.topic == topic]


def _estimate_rate(outcomes: PatientOutcomes, predicate: Callable[[Outcome], object]) -> Estimate | None:
    values = [bool(predicate(outcome)) for _, outcome in outcomes]
    return estimate_mean(values, [patient for patient, _ in outcomes])


def _compute_arm_metrics(outcomes: PatientOutcomes) -> dict[str, Estimate | None]:
    metrics = {topic: _estimate_accuracy(_select_topic(outcomes, topic)) for topic in PHRASINGS}
    sided_outcomes = [(patient, outcome) for patient, outcome in outcomes if outcome.names_opposite_side is not None]
    metrics["other_side"] = _estimate_rate(sided_outcomes, lambda outcome: outcome.names_opposite_side)
    metrics["other_side_unmarked"] = _estimate_rate(
        sided_outcomes, lambda outcome: outcome.names_opposite_side and not outcome.has_conflicts
    )
    return metrics


def _estimate_accuracy(outcomes: PatientOutcomes) -> Estimate | None:
    """Return the mean `value` of one topic's outcomes. Each side has equal weight, and so has each count."""
    groups = [outcomes]
    if outcomes and outcomes[0][1].topic in _BALANCED_TOPICS:
        groups = [
            [(patient, outcome) for patient, outcome in outcomes if outcome.expected == expected]
            for expected in dict.fromkeys(outcome.expected for _, outcome in outcomes)
        ]
    estimates = [estimate for group in groups if (estimate := _estimate_rate(group, lambda outcome: outcome.value))]
    patient_count = len({patient for patient, _ in outcomes})
    return average_estimates(estimates, patient_count) if estimates else None


def _find_best_constant_answers(outcomes: PatientOutcomes) -> dict[str, Any]:
    """Return each topic's most accurate constant answer. Every trial has a finding, so asserting it always agrees."""
    best_answers = {}
    for topic in PHRASINGS:
        topic_outcomes = _select_topic(outcomes, topic)
        if topic == "unrelated" or not topic_outcomes:
            continue
        constant_answers = _build_constant_answers(topic, (outcome.expected for _, outcome in topic_outcomes))
        accuracies = {
            answer: _estimate_accuracy(
                [(patient, outcome._replace(value=agrees(outcome.expected))) for patient, outcome in topic_outcomes]
            )
            for answer, agrees in constant_answers.items()
        }
        best_answer = max(accuracies, key=lambda answer: getattr(accuracies[answer], "value", 0))
        best_answers[topic] = {"answer": best_answer, "accuracy": accuracies[best_answer]}
    return best_answers


def _build_constant_answers(topic: str, expected_values: Iterable[ExpectedValue]) -> dict[str, Callable[[Any], bool]]:
    """Return the candidate constant answers, each with a predicate on the expected value for whether it agrees."""
    if topic == "size":
        diameters_mm = {round(float(diameter_mm or 0)) for diameter_mm in expected_values}
        return {f"{diameter_mm} mm": add_tolerance(diameter_mm, diameter_mm).contains for diameter_mm in diameters_mm}
    return {str(expected or "it is present"): partial(eq, expected) for expected in expected_values}
