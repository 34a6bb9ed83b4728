"""Corruption of the log is reported, and never undoes a withdrawal."""

import shutil

import pytest

from bank.corruption import overwrite_entry, send_collection_request
from bank.synthetic import add_cases, get_patient_hash, read_verified_cases, withdraw_case
from easylens.bank.bank import Bank
from easylens.bank.log import read_latest_entry
from easylens.errors import BankError
from easylens_indexer.versions.maintenance import verify
from easylens_migrations import migrate, open_or_create_bank


def commit_withdrawal(bank):
    add_cases(bank, 1, 2)
    withdraw_case(bank, 2)
    return bank.read_state(), *bank.store.get_latest_entry()


def test_read_latest_entry_reports_every_bit_flip_and_uses_backup(directory_bank):
    state, number, data = commit_withdrawal(directory_bank)
    for position in range(len(data)):
        for bit in range(8):
            overwrite_entry(
                directory_bank, number, data[:position] + bytes([data[position] ^ 1 << bit]) + data[position + 1 :]
            )
            entry = read_latest_entry(directory_bank.store)
            assert entry.problem.startswith(f"Log entry {number} ")
            assert entry.fields == state.model_dump(mode="json")


@pytest.mark.parametrize(
    "corruption", ["current", "salt", "format", "emptied", "deleted", "two deleted", "log deleted"]
)
def test_withdrawal_survives_corrupt_log_entry(bank, corruption):
    state, number, data = commit_withdrawal(bank)
    corrupt_entries = {
        "current": data.replace(b'"current":2', b'"current":1'),
        "salt": data.replace(state.salt.encode(), b"0" * 32),
        "format": data.replace(b'"format":%d' % state.format, b'"format":0'),
        "emptied": b"",
    }
    overwrite_entry(bank, number, corrupt_entries.get(corruption))
    if corruption == "two deleted":
        overwrite_entry(bank, number - 1, None)
    if corruption == "log deleted":
        send_collection_request(bank, "DELETE", "log") if "://" in bank.location else shutil.rmtree(
            bank.store.root / "log"
        )

    with open_or_create_bank(bank.location) as reopened:
        assert reopened.read_state() == state
        assert read_verified_cases(reopened.open_snapshot()) == [1]
    [problem] = verify(bank)
    assert (
        problem.startswith(f"Log entry {number} ")
        and ("damaged" if corruption in corrupt_entries else "missing") in problem
    )
    assert migrate(bank.location) == []
    assert verify(bank) == []
    assert bank.read_state() == state
    with pytest.raises(BankError, match="holds a withdrawn"):
        add_cases(bank, 2)


def test_commit_state_repairs_log_and_keeps_withdrawal(bank, caplog):
    _, number, _ = commit_withdrawal(bank)
    overwrite_entry(bank, number, None)
    add_cases(bank, 3)
    assert caplog.text.count(f"Log entry {number} ") == 1
    assert verify(bank) == []
    assert bank.read_state().withdrawn_patients == (get_patient_hash(2),)


@pytest.mark.parametrize(("data", "condition"), [(b'{"format": 2, "sa', "damaged"), (None, "missing")])
def test_open_fails_when_entry_and_backup_are_corrupt(bank, data, condition):
    _, number, original_data = commit_withdrawal(bank)
    bank.store.put_backup_entry(number, original_data.replace(b'"current":2', b'"current":1'))
    assert verify(bank)[0].startswith(f"The backup of log entry {number} ")
    overwrite_entry(bank, number, data)
    for open_bank in (Bank.open, open_or_create_bank, migrate):
        with pytest.raises(BankError, match=f"Log entry {number} .* is {condition}, and has no intact backup"):
            open_bank(bank.location)


def test_commit_state_writes_backup_missing_after_crash(bank, monkeypatch):
    add_cases(bank, 1, 2)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(bank.store, "put_backup_entry", lambda entry, data: 1 / 0)
        withdraw_case(bank, 2)
    assert verify(bank) == []
    withdraw_case(bank, 2)
    assert bank.store.get_latest_backup_entry() == bank.store.get_latest_entry()
