"""Staging, promotion, rollback and withdrawal. This logic doesn't depend on the store."""

import threading

import numpy as np
import pytest

from bank.synthetic import (
    add_cases,
    get_patient_hash,
    make_case_content,
    make_content,
    publish_content,
    read_case_ids,
    rebuild_bank,
    remove_withdrawn_cases,
    withdraw_case,
)
from easylens.bank.log import append_entry, read_latest_entry
from easylens.bank.schema import Points
from easylens.errors import BankError, InputError
from easylens_indexer.versions.maintenance import promote, prune, rollback
from easylens_indexer.versions.publish import publish_version
from qdrant_server import wait_until


@pytest.fixture
def bank(directory_bank):
    add_cases(directory_bank, 1, 2)
    return directory_bank


@pytest.fixture(autouse=True)
def synthetic_rollbacks(monkeypatch):
    monkeypatch.setattr("easylens_indexer.versions.assemble.assemble_without_withdrawn", remove_withdrawn_cases)


def test_publish_version_without_content_commits_only_withdrawals(bank):
    head = bank.store.get_latest_entry()
    assert add_cases(bank, 1) is None
    assert bank.store.get_latest_entry() == head
    observed_states = []
    assert (
        publish_version(bank, "remove", lambda base, state: observed_states.append(state), withdraw_cases=np.array([9]))
        is None
    )
    assert observed_states[0].withdrawn_cases == bank.read_state().withdrawn_cases == (9,)


def test_staged_versions_accumulate_until_promoted(bank):
    add_cases(bank, 3, stage=True)
    add_cases(bank, 4, stage=True)
    assert read_case_ids(bank.open_snapshot()) == [1, 2]
    assert read_case_ids(bank.open_snapshot(3)) == [1, 2, 3, 4]
    assert prune(bank, keep=0).removed == ()
    assert not promote(bank, 2).staged
    assert promote(bank).number == promote(bank, 3).number == bank.read_state().current == 3


def test_promote_is_idempotent(bank):
    with pytest.raises(BankError, match="No version is staged"):
        promote(bank)
    add_cases(bank, 3, stage=True)
    add_cases(bank, 4)
    add_cases(bank, 5, stage=True)
    promoted = promote(bank)
    head = bank.store.get_latest_entry()
    assert promote(bank) == promoted
    assert promote(bank, 4) == promoted
    assert bank.store.get_latest_entry() == head
    add_cases(bank, 6, stage=True)
    withdraw_case(bank, 6)
    with pytest.raises(BankError, match="bring back"):
        promote(bank)


def test_promote_rejects_superseded_staged_version(bank):
    add_cases(bank, 3, stage=True)
    add_cases(bank, 4)
    with pytest.raises(BankError, match="could lose cases"):
        promote(bank)
    with pytest.raises(BankError, match="is staged"):
        rollback(bank, 2)
    assert read_case_ids(bank.open_snapshot(add_cases(bank, 5, stage=True).number)) == [1, 2, 4, 5]
    assert prune(bank).removed == (2,)


def test_promote_rejects_staged_version_with_withdrawn_patient(bank):
    add_cases(bank, 3, stage=True)
    withdraw_case(bank, 3)
    with pytest.raises(BankError, match="bring back"):
        promote(bank)
    assert read_case_ids(bank.open_snapshot(add_cases(bank, 4, stage=True).number)) == [1, 2, 4]


def test_rollback_and_promote_move_through_history(bank):
    add_cases(bank, 3)
    add_cases(bank, 4)
    assert [rollback(bank).number for _ in range(2)] == [2, 1]
    with pytest.raises(BankError, match="nothing to roll back to"):
        rollback(bank)
    assert promote(bank, 3).number == 3
    with pytest.raises(BankError, match="easylens rollback 1"):
        promote(bank, 1)
    rollback(bank, 2)
    assert prune(bank).kept == (1, 2)
    assert add_cases(bank, 5).number == 4


def test_withdrawn_patient_cannot_be_readded_or_restored(bank):
    add_cases(bank, 3)
    withdraw_case(bank, 2)
    assert bank.read_state().withdrawn_patients == (get_patient_hash(2),)
    with pytest.raises(BankError, match="holds a withdrawn"):
        add_cases(bank, 2)

    restored = rollback(bank, 1)
    assert restored.number == 4
    assert restored.action == "rollback"
    assert read_case_ids(bank.open_snapshot()) == [1]

    rebuild_bank(bank, 1, 3)
    for version in (1, 4):
        with pytest.raises(BankError, match="traces"):
            rollback(bank, version)
    assert bank.read_state().current == 5


def test_prune_keeps_traces_only_in_current_version(bank):
    rebuild_bank(bank, 1)
    add_cases(bank, 3)
    withdraw_case(bank, 3)
    result = prune(bank, keep=9)
    assert result.kept == (1, 2, 4)
    assert result.traces_remain is True
    rebuild_bank(bank, 1)
    result = prune(bank, keep=9)
    assert result.kept == (1, 2, 5)
    assert result.traces_remain is False
    patient_hash_bytes = np.int64(get_patient_hash(3)).tobytes()
    assert not any(patient_hash_bytes in bank.store.get_blob(name) for name in bank.store.list_parts())


@pytest.mark.parametrize("options", [{"keep": -1}, {"grace": -1}, {"grace": float("nan")}])
def test_prune_rejects_invalid_options(bank, options):
    with pytest.raises(InputError):
        prune(bank, **options)


def test_commit_state_grants_lease_to_slow_writer(bank):
    finished = threading.Event()
    busy_cases, lease_flags = [], []

    def add_continuously():
        while not finished.is_set():
            busy_cases.append(100 + len(busy_cases))
            add_cases(bank, busy_cases[-1])

    def build_slowly(base, state):
        lease_flags.append(bank.read_state().lease_seconds > 0)
        if not lease_flags[-1]:  # without a lease, force a conflict
            wait_until(lambda: bank.read_state().current != state.current, "the busy writer")
        return make_case_content([*read_case_ids(base), 3])

    thread = threading.Thread(target=add_continuously)
    thread.start()
    try:
        publish_version(bank, "add", build_slowly)
    finally:
        finished.set()
        thread.join()
    assert any(lease_flags)
    assert read_case_ids(bank.open_snapshot()) == [1, 2, 3, *busy_cases]


def test_commit_state_proceeds_after_lease_expires(bank):
    entry = read_latest_entry(bank.store)
    assert append_entry(bank.store, entry.number + 1, entry.fields | {"turn": 0.05})
    assert add_cases(bank, 3).number == 2
    assert bank.read_state().lease_seconds == 0


def test_publish_version_retries_when_base_is_pruned(bank):
    attempts = []

    def build_content(base, state):
        attempts.append(base.number)
        if len(attempts) == 1:
            add_cases(bank, 3)
            prune(bank, keep=0)
        return make_case_content([*read_case_ids(bank.open_snapshot_at(state)), 4])

    publish_version(bank, "add", build_content)
    assert attempts == [1, 2]
    assert read_case_ids(bank.open_snapshot()) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (Points(np.ones((2, 3)), {}), "float32"),
        (Points(np.full((2, 3), np.inf, np.float32), {}), "finite"),
        (Points(np.ones((2, 3), np.float32), {"short": np.arange(1)}), "'short'"),
        (Points(np.ones((2, 3), np.float32), {}, "patch"), "'patch'"),
    ],
)
def test_publish_version_rejects_invalid_table(bank, points, message):
    with pytest.raises((ValueError, BankError), match=message):
        publish_content(bank, make_content(points={"table": points}))
    assert bank.read_state().current == 1
