"""The migration runner."""

import json

import pytest

from bank.synthetic import add_cases
from easylens.bank.schema import FORMAT
from easylens.errors import BankError
from easylens_migrations import migrate, open_or_create_bank, runner
from easylens_migrations.runner import Step, load_steps


def test_load_steps_ends_at_current_format():
    assert [step.number for step in load_steps()] == list(range(1, FORMAT + 1))


def test_migrate_applies_steps_in_order_and_resumes(directory_bank, monkeypatch):
    add_cases(directory_bank, 1)
    calls = []

    def make_step(number):
        def upgrade_state(store, entry_number, state):
            calls.append(number)
            if calls == [FORMAT + 1, FORMAT + 2]:
                raise KeyboardInterrupt
            return state | {"applied_steps": [*state.get("applied_steps", []), number]}

        return Step(number, "Synthetic step.", upgrade_state)

    future_steps = [make_step(FORMAT + 1), make_step(FORMAT + 2)]
    monkeypatch.setattr(runner, "load_steps", lambda: [*load_steps(), *future_steps])
    monkeypatch.setattr("easylens.bank.commit.FORMAT", FORMAT + 2)
    location = directory_bank.location
    with pytest.raises(BankError, match="Run `easylens migrate`"):
        add_cases(open_or_create_bank(location), 2)
    assert migrate(location, dry_run=True) == [str(step) for step in future_steps]
    assert calls == []

    with pytest.raises(KeyboardInterrupt):
        migrate(location)
    assert migrate(location) == [f"{FORMAT + 2}: Synthetic step."]
    state = json.loads(directory_bank.store.get_latest_entry()[1])
    assert state["format"] == FORMAT + 2
    assert state["applied_steps"] == [FORMAT + 1, FORMAT + 2]
    assert state["current"] == 1


def test_apply_steps_retries_step_after_conflict(directory_bank):
    def upgrade_state(store, entry_number, state):
        add_cases(directory_bank, 1)
        return state

    runner.apply_steps(directory_bank.store, [*load_steps(), Step(FORMAT + 1, "Synthetic step.", upgrade_state)])
    state = json.loads(directory_bank.store.get_latest_entry()[1])
    assert state["format"] == FORMAT + 1
    assert state["current"] == 1


@pytest.mark.parametrize("name", ["notes.txt", "parts/engine.stl", "log/today.txt"])
def test_open_or_create_bank_leaves_nonempty_directory_unchanged(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
    before = set(tmp_path.rglob("*"))
    with pytest.raises(BankError, match="neither empty nor a bank"):
        open_or_create_bank(tmp_path)
    with pytest.raises(BankError, match="Can't create"):
        open_or_create_bank(tmp_path / name)
    assert set(tmp_path.rglob("*")) == before
