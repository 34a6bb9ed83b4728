"""Metrics of the model's answers."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from easylens_evaluation.metrics.assertions import asserts_finding
from easylens_evaluation.metrics.intervals import Estimate, average_estimates, estimate_mean, estimate_paired_difference
from easylens_evaluation.metrics.text import compute_text_scores
from easylens_evaluation.questions import OPTION_LETTERS, YES_NO, Answer, Question

MULTIPLE_CHOICE_TASKS = ("count", "select")


class TaskScorer:
    """The questions of one task, and the scoring of answers to them."""

    def __init__(self, task: str, questions: Sequence[Question]) -> None:
        self.task = task
        self.questions = questions
        self._finding_names = {question.finding for question in questions}
        self._patients = [question.image.patient for question in questions]
        self._all_indices = list(range(len(questions)))
        self._positive_indices = [index for index, question in enumerate(questions) if question.present]
        self._negative_indices = [index for index, question in enumerate(questions) if not question.present]

    @property
    def is_balanced(self) -> bool:
        """Whether a constant yes or no can't score well."""
        return self.task in MULTIPLE_CHOICE_TASKS or bool(self._positive_indices and self._negative_indices)

    def grade_answers(self, answers: Sequence[Answer]) -> list[float]:
        """Return a grade in [0, 1] for each answer: a choice's correctness, or else the affirmation of the finding."""
        return [self._grade_answer(question, answer) for question, answer in zip(self.questions, answers, strict=True)]

    def compute_score(self, grades: Sequence[float], baseline: Sequence[float] | None = None) -> Estimate | None:
        """Return the accuracy of a multiple-choice task, or else the balanced accuracy.

        Args:
            grades: From `grade_answers`.
            baseline: Grades of other answers. If given, the result is the paired difference from them.
        """
        if self.task in MULTIPLE_CHOICE_TASKS:
            return self._estimate_subset_mean(grades, self._all_indices, baseline)
        sensitivity = self._estimate_subset_mean(grades, self._positive_indices, baseline)
        negated_baseline = None if baseline is None else [1 - grade for grade in baseline]
        negated_grades = [1 - grade for grade in grades]
        specificity = self._estimate_subset_mean(negated_grades, self._negative_indices, negated_baseline)
        estimates = [estimate for estimate in (sensitivity, specificity) if estimate]
        return average_estimates(estimates, len(set(self._patients))) if estimates else None

    def compute_metrics(self, answers: Sequence[Answer], plain_answers: Sequence[Answer]) -> dict[str, Any]:
        """Return one arm's metrics by JSON key. The plain model's arm passes `plain_answers` itself as `answers`."""
        if self.task == "unrelated":
            changed = [answer != plain for answer, plain in zip(answers, plain_answers, strict=True)]
            return {"changed": self._estimate_subset_mean(changed, self._all_indices)}
        grades = self.grade_answers(answers)
        gain = None
        if self.is_balanced and answers is not plain_answers:
            gain = self.compute_score(grades, self.grade_answers(plain_answers))
        metrics = {
            "lesion": self._estimate_subset_mean(grades, self._positive_indices),
            "lesion_free": self._estimate_subset_mean(grades, self._negative_indices),
        }
        if self.task in MULTIPLE_CHOICE_TASKS:
            return {"accuracy": self.compute_score(grades), "gain": gain, **metrics}
        if self.task != "probe":
            metrics |= {"balanced_accuracy": self.compute_score(grades) if self.is_balanced else None, "gain": gain}
        if self.task == "report":
            metrics |= self._compute_text_metrics(answers)
        return metrics

    def compute_constant_baselines(self) -> dict[str, Any]:
        """Return the best image-independent answer of a multiple-choice task, overall and on images with a lesion."""
        subsets = {"accuracy": self._all_indices, "lesion": self._positive_indices}
        return {
            key: find_best_constant_answer([self.questions[index] for index in indices])
            for key, indices in subsets.items()
            if indices
        }

    def _grade_answer(self, question: Question, answer: Answer) -> float:
        match self.task:
            case "presence":
                return float(answer == YES_NO.index("Yes"))
            case "probe":
                return float(answer)
            case "report":
                return float(asserts_finding(str(answer), question.finding, self._finding_names))
            case _:
                return float(answer == question.correct_index)

    def _estimate_subset_mean(
        self, grades: Sequence[float], indices: Sequence[int], baseline: Sequence[float] | None = None
    ) -> Estimate | None:
        subset = [grades[index] for index in indices]
        patients = [self._patients[index] for index in indices]
        if baseline is None:
            return estimate_mean(subset, patients)
        return estimate_paired_difference(subset, [baseline[index] for index in indices], patients)

    def _compute_text_metrics(self, answers: Sequence[Answer]) -> dict[str, Estimate | None]:
        """Return the text overlap scores. A volume's report is the reference only for its lesion slices, if any."""
        reports = {
            image: str(answer)
            for question, answer in zip(self.questions, answers, strict=True)
            if (image := question.image).case.report and image.has_lesion == bool(image.case.findings)
        }
        if not reports:
            return {}
        references = [image.case.report or "" for image in reports]
        return compute_text_scores(list(reports.values()), references, [image.patient for image in reports])


def find_best_constant_answer(questions: Sequence[Question]) -> dict[str, Any]:
    """Return the most accurate image-independent policy, and its accuracy.

    A policy picks one letter always, or one option wherever it is offered and otherwise the most often correct option.
    """
    correct_options = [question.options[question.correct_index or 0] for question in questions]
    offered_counts = Counter(option for question in questions for option in question.options)
    correct_counts = Counter(correct_options)

    def grade_option_policy(preferred_option: str) -> list[bool]:
        def compute_priority(option: str) -> tuple[bool, float, str]:
            return option == preferred_option, correct_counts[option] / offered_counts[option], option

        return [
            max(question.options, key=compute_priority) == correct_option
            for question, correct_option in zip(questions, correct_options, strict=True)
        ]

    grades_by_policy = {option: grade_option_policy(option) for option, _ in correct_counts.most_common()}
    for index, letter in enumerate(OPTION_LETTERS):
        grades_by_policy[letter] = [question.correct_index == index for question in questions]
    best_policy = max(grades_by_policy, key=lambda policy: sum(grades_by_policy[policy]))
    patients = [question.image.patient for question in questions]
    return {"answer": best_policy, "accuracy": estimate_mean(grades_by_policy[best_policy], patients)}
