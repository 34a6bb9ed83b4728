"""Backup copies and restart directories."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from bank.synthetic import add_cases, get_patient_hash, read_case_ids, read_verified_cases, rebuild_bank, withdraw_case
from easylens.bank.bank import Bank
from easylens.bank.mirror import write_mirror
from easylens.errors import BankError
from easylens_indexer.versions.maintenance import copy, prune, verify
from easylens_migrations import open_or_create_bank


@pytest.fixture
def source(directory_bank):
    add_cases(directory_bank, 1, 2)
    return directory_bank


@pytest.fixture
def backup(source, tmp_path):
    copy(source, tmp_path / "backup")
    return Bank.open(tmp_path / "backup")


def test_copy_refreshes_target_and_drops_pruned_versions(source, backup):
    head = backup.store.get_latest_entry()
    parts = backup.store.list_parts()
    copy(source, backup)
    assert backup.store.get_latest_entry() == head

    withdraw_case(source, 2)
    rebuild_bank(source, 1)
    prune(source)
    state = copy(source, backup)
    assert [version.number for version in state.versions] == [3]
    assert state.withdrawn_patients == (get_patient_hash(2),)
    assert len(backup.store.list_parts()) == len(source.store.list_parts())
    assert len(parts & backup.store.list_parts()) == 3  # the whitening, and the columns and vectors of `normal`
    assert verify(backup) == []


def test_copy_resumes_after_interruption(source, tmp_path, monkeypatch):
    target = open_or_create_bank(tmp_path / "target")
    with monkeypatch.context() as patch:
        patch.setattr(target.store, "append_entry", lambda entry, data: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            copy(source, target)
    assert target.read_state().versions == ()
    truncated_name = min(name for name in target.store.list_parts() if "vectors" in name)
    target.store.put_blob(truncated_name, b"truncated")

    written, put_blob = [], target.store.put_blob
    monkeypatch.setattr(target.store, "put_blob", lambda name, data: (written.append(name), put_blob(name, data)))
    assert copy(source, target).get_version().manifest == written[-1]
    assert written[:-1] == [truncated_name]
    assert verify(target) == []


def test_copy_rejects_different_bank(source, tmp_path):
    other = open_or_create_bank(tmp_path / "other")
    add_cases(other, 1, 2)
    with pytest.raises(BankError, match="a different bank"):
        copy(source, other)


def test_copy_rejects_diverged_target_after_prune(source, backup):
    add_cases(backup, 3)
    add_cases(source, 4)
    add_cases(source, 5)
    prune(source, keep=0)
    with pytest.raises(BankError, match="versions that the source never had"):
        copy(source, backup)
    assert read_case_ids(backup.open_snapshot()) == [1, 2, 3]


def test_copy_rejects_target_with_newer_withdrawal(source, backup):
    withdraw_case(backup, 9)
    with pytest.raises(BankError, match="has withdrawn"):
        copy(source, backup)


def test_write_mirror_keeps_one_version_and_rejects_writes(source, tmp_path):
    directory = tmp_path / "restart"
    write_mirror(source.open_snapshot(), directory)
    mirror_bank = Bank.open(directory)
    first = mirror_bank.open_snapshot()
    add_cases(source, 3)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_mirror, [source.open_snapshot()] * 4, [directory] * 4))

    assert [(version.number, version.digest) for version in mirror_bank.read_state().versions] == [
        (2, source.open_snapshot().digest)
    ]
    assert read_verified_cases(first) == [1, 2]
    assert read_verified_cases(mirror_bank.open_snapshot()) == [1, 2, 3]
    assert len(mirror_bank.store.list_parts()) == 7
    for write in (lambda: add_cases(mirror_bank, 4), lambda: prune(mirror_bank), lambda: copy(source, mirror_bank)):
        with pytest.raises(BankError, match="restart directory"):
            write()


def test_copy_restores_mirror_only_to_empty_bank(source, tmp_path):
    write_mirror(source.open_snapshot(), tmp_path / "restart")
    with pytest.raises(BankError, match="isn't empty"):
        copy(tmp_path / "restart", source)
    copy(tmp_path / "restart", tmp_path / "restored")
    assert add_cases(Bank.open(tmp_path / "restored"), 3).number == 2


def test_write_mirror_rejects_occupied_directory(source, backup, tmp_path):
    other = open_or_create_bank(tmp_path / "other")
    add_cases(other, 7)
    write_mirror(other.open_snapshot(), tmp_path / "restart")
    expected_messages = {
        backup.location: "a regular bank",
        tmp_path / "restart": "another bank",
        tmp_path: "neither empty",
    }
    for directory, message in expected_messages.items():
        with pytest.raises(BankError, match=message):
            write_mirror(source.open_snapshot(), directory)
