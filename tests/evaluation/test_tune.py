"""The `tune` command."""

import shutil

import pytest

from easylens import Lens
from easylens.bank.bank import Bank
from easylens_evaluation.arms import pinned
from easylens_evaluation.metrics.intervals import Estimate
from easylens_evaluation.tuning import Tuning, build_grid_arms, stage_tuned_version
from spots import write_cases

GRID = "--grid", "strength=0.25", "--grid", "supports=8", "--grid", "seeds=16"


@pytest.fixture
def disabled_bank(tiny_bank, tmp_path):
    """A bank whose staged version 2 has a strength of 0."""
    bank_directory = shutil.copytree(tiny_bank(), tmp_path / "bank")
    with Bank.open(bank_directory) as bank:
        stage_tuned_version(
            bank,
            bank.open_snapshot(),
            Tuning("report", {}, {"strength": 0}, [], None, None, Estimate(1, 1, 1, 1, 1), []),
        )
    return bank_directory


def test_tune_stages_significant_gain(run_command, disabled_bank, tmp_path, asked_questions):
    cases_path = write_cases(tmp_path / "cases", 18, seed=1, healthy_count=12)
    record = run_command("tune", cases_path, "--bank", disabled_bank, *GRID, "--json")
    assert (record["staged_version"], record["default"]["strength"], record["best"]["strength"]) == (3, 0, 0.25)
    assert " ".join(record) == "task default best searched default_score best_score gain notes preset staged_version"
    assert record["gain"]["low"] > 0 and record["gain"]["count"] == 15
    with Lens.open(disabled_bank) as current, Lens.open(disabled_bank, version=3) as staged:
        assert (current.version, current.settings.strength) == (1, 0.5)
        assert (staged.settings.strength, staged.settings.supports) == (0.25, 8)
        assert staged.using("count").settings == current.using("count").settings
    arms = run_command(
        "evaluate", cases_path, "--bank", f"{disabled_bank}@3", "--tasks", "bank", "--sample", 1, "--json"
    )["arms"]
    assert (arms["bank@3"]["staged"], arms["bank@3"]["settings"]["supports"]) == (True, 8)


def test_tune_keeps_default_for_insignificant_gain(run_command, disabled_bank, cases_path, asked_questions):
    assert "not significantly above 0, so the default is kept" in run_command(
        "tune", cases_path, "--bank", disabled_bank, *GRID
    )
    with Bank.open(disabled_bank) as bank:
        assert len(bank.read_state().versions) == 2


def test_tune_prefers_default_in_tie(run_command, tiny_bank, cases_path, asked_questions):
    assert "No operating point scored above" in run_command("tune", cases_path, "--bank", tiny_bank(), *GRID)


def test_build_grid_arms_starts_with_default_and_has_no_duplicates(tiny_bank):
    with Bank.open(tiny_bank()) as bank:
        default = pinned(bank, None, "count", {})
    arms = build_grid_arms(default, {})
    assert arms[0].settings == default.settings
    assert len(arms) == len({arm.settings for arm in arms}) == 4 * 5 * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--task", "bank"], "can't be tuned"),
        (["--grid", "false_alarm_rate=0.5"], "can't be tuned"),
        (["--grid", "strength=much"], "Bad setting"),
        (["--grid", "strength="], "no values"),
        (["--set", "strength=1"], "--grid strength=1"),
        (["--sample", "1"], "at least 2 patients"),
    ],
)
def test_tune_rejects_invalid_options(run_command, tiny_bank, cases_path, arguments, message):
    assert message in run_command("tune", cases_path, "--bank", tiny_bank(), *arguments, code=1)


def test_tune_rejects_cases_in_bank(run_command, tiny_bank, tmp_path):
    assert "2 of these 2 cases" in run_command("tune", write_cases(tmp_path / "same", 2), "--bank", tiny_bank(), code=1)
