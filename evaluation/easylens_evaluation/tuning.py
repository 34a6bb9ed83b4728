"""Grid search for settings on half of the patients, validated on the other half."""

from collections.abc import Mapping, Sequence
from copy import replace
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

from easylens.bank.bank import Bank
from easylens.bank.schema import Content, State, Version
from easylens.bank.snapshot import Snapshot
from easylens.errors import BankError, InputError
from easylens.journal import Journal
from easylens.loading import ModelSource
from easylens.progress import Progress
from easylens_evaluation.arms import TOKEN_BUDGETS, Arm, pinned
from easylens_evaluation.evaluation import build_task_scorer, load_evaluation_images
from easylens_evaluation.images import check_held_out, get_patient_key, sample_cases
from easylens_evaluation.metrics.answers import TaskScorer
from easylens_evaluation.metrics.intervals import Estimate
from easylens_evaluation.runner import Runner
from easylens_indexer.cases import Case
from easylens_indexer.versions.publish import iterate_promotable_versions, publish_version

TASK_PRESETS = {"presence": "report", "count": "count", "select": "select", "probe": "report", "report": "report"}
TUNABLE_SETTINGS = ("strength", "token_budget", "seeds", "supports")
DEFAULT_GRID = {"strength": (0.25, 0.5, 0.75, 1.0), "supports": (16, 64)}
MAX_GRID_POINT_COUNT = 1000
UNBALANCED_NOTE = "Half of the patients have only images with lesions, or only without, so the score rewards a bias."

GridPoint = dict[str, Any]  # values of TUNABLE_SETTINGS


@dataclass(frozen=True)
class Tuning:
    """The result of `tune`."""

    task: str
    default: GridPoint
    best: GridPoint
    searched: list[dict[str, Any]]  # each point's "settings", and its "score" on the search split
    default_score: Estimate | None  # this, `best_score` and `gain` are on the validation split
    best_score: Estimate | None
    gain: Estimate | None
    notes: list[str]

    @property
    def is_improvement(self) -> bool:
        """Whether the whole confidence interval of the gain is above 0."""
        return self.gain is not None and self.gain.low > 0


def get_task_preset(task: str) -> str:
    """Return the name of the preset that tuning `task` changes."""
    if task not in TASK_PRESETS:
        raise InputError(f"The task {task!r} can't be tuned. Choose from: {', '.join(TASK_PRESETS)}.")
    return TASK_PRESETS[task]


def build_default_arm(bank: Bank, task: str, overrides: Mapping[str, Any]) -> Arm:
    """Return the arm of the version that a staged version would build on, with the task's preset."""
    for name in TUNABLE_SETTINGS:
        if name in overrides:
            raise InputError(f"To fix {name} while tuning, use --grid {name}={overrides[name]}.")
    base_version = next((version.number for version in iterate_promotable_versions(bank, bank.read_state())), None)
    return pinned(bank, base_version, get_task_preset(task), overrides)


def build_grid_arms(bank: Arm, grid: Mapping[str, Sequence[Any]]) -> list[Arm]:
    """Return `bank`, followed by an arm for each other grid point.

    Args:
        bank: From `build_default_arm`.
        grid: Values by setting, which replace those of DEFAULT_GRID. `token_budget` and `seeds` take the pairs of
            TOKEN_BUDGETS, unless `grid` has either.
    """
    if unknown_names := sorted(set(grid).difference(TUNABLE_SETTINGS)):
        raise InputError(f"{', '.join(unknown_names)} can't be tuned. Choose from: {', '.join(TUNABLE_SETTINGS)}.")
    for name, values in grid.items():
        if not values:
            raise InputError(f"The grid has no values for {name}.")
    axes: list[list[GridPoint]] = [
        [{name: value} for value in values] for name, values in {**DEFAULT_GRID, **grid}.items()
    ]
    if grid.keys().isdisjoint(("token_budget", "seeds")):
        axes.append([{"token_budget": budget, "seeds": seed_count} for budget, seed_count in TOKEN_BUDGETS])
    if (point_count := prod(map(len, axes))) > MAX_GRID_POINT_COUNT:
        raise InputError(f"The grid has {point_count:,} points; the limit is {MAX_GRID_POINT_COUNT:,}.")
    points = ({name: value for axis_point in point for name, value in axis_point.items()} for point in product(*axes))
    arms = [bank, *(bank.override_settings(bank.name, point) for point in points)]
    return list({arm.settings: arm for arm in arms}.values())


def split_by_patient(cases: Sequence[Case]) -> tuple[list[Case], list[Case]]:
    """Return the search and validation splits.

    Patients alternate between the two in the order of their cases' hashes, starting with those that have a lesion-free
    case.
    """
    ordered_cases = sorted(cases, key=lambda case: (bool(case.findings), case.id))
    patients = list(dict.fromkeys(map(get_patient_key, ordered_cases)))
    if len(patients) < 2:
        raise InputError(f"Tuning needs at least 2 patients, for a search and a validation split; got {len(patients)}.")
    search_patients = set(patients[::2])
    search_cases = [case for case in cases if get_patient_key(case) in search_patients]
    validation_cases = [case for case in cases if get_patient_key(case) not in search_patients]
    return search_cases, validation_cases


def tune(
    cases: Sequence[Case],
    arms: Sequence[Arm],
    source: ModelSource,
    *,
    task: str,
    sample: int | None = None,
    journal: Journal,
    progress: Progress,
) -> Tuning:
    """Select the best of `arms`, which come from `build_grid_arms`. The other arguments are as in `evaluate`."""
    default_arm = arms[0]
    check_held_out([default_arm], cases)
    cases = sample_cases(cases, sample)
    source = source.for_bank(default_arm.recipe)
    runner = Runner(source, [default_arm], journal, progress, needs_language_model=True)
    search_scorer, validation_scorer = (
        build_task_scorer(task, load_evaluation_images(split, source, progress), [default_arm])
        for split in split_by_patient(cases)
    )
    if not (search_scorer.questions and validation_scorer.questions):
        raise InputError(f"These cases give too few {task} questions for a search and a validation split.")

    search_grades = _grade_arms(runner, search_scorer, arms, "Searching")
    scores = {arm: search_scorer.compute_score(grades) for arm, grades in search_grades.items()}
    best_arm = max(arms, key=lambda arm: score.value if (score := scores[arm]) else 0)  # the default wins a tie
    validated_arms = list(dict.fromkeys([default_arm, best_arm]))
    validation_grades = _grade_arms(runner, validation_scorer, validated_arms, "Validating")
    return Tuning(
        task=task,
        default=_get_grid_point(default_arm),
        best=_get_grid_point(best_arm),
        searched=[{"settings": _get_grid_point(arm), "score": score} for arm, score in scores.items()],
        default_score=validation_scorer.compute_score(validation_grades[default_arm]),
        best_score=validation_scorer.compute_score(validation_grades[best_arm]),
        gain=validation_scorer.compute_score(validation_grades[best_arm], validation_grades[default_arm]),
        notes=[] if search_scorer.is_balanced and validation_scorer.is_balanced else [UNBALANCED_NOTE],
    )


def stage_tuned_version(bank: Bank, tuned_snapshot: Snapshot, tuning: Tuning) -> Version | None:
    """Stage a version that differs from its base only in the task's preset. Return None without an improvement."""
    preset = get_task_preset(tuning.task)

    def build_content(base: Snapshot | None, state: State) -> Content:
        if base is None or base.description.recipe != tuned_snapshot.description.recipe:
            raise BankError("The bank was rebuilt while it was being tuned, so nothing was staged. Tune it again.")
        presets = base.description.presets
        presets = presets | {preset: presets.get(preset, {}) | tuning.best}
        return replace(base.read_content(), description=replace(base.description, presets=presets))

    return publish_version(bank, "tune", build_content, stage=True) if tuning.is_improvement else None


def _grade_arms(runner: Runner, scorer: TaskScorer, arms: Sequence[Arm], stage_name: str) -> dict[Arm, list[float]]:
    """Answer the scorer's questions with each arm, and return the grades."""
    questions = scorer.questions
    images = list(dict.fromkeys(question.image for question in questions))
    runner.run(images, [], questions, arms, stage_name)
    return {arm: scorer.grade_answers([runner.get_answer(question, arm) for question in questions]) for arm in arms}


def _get_grid_point(arm: Arm) -> GridPoint:
    return {name: getattr(arm.settings, name) for name in TUNABLE_SETTINGS}
