"""A corrupt part is never reused, and doesn't block maintenance of the rest of the bank."""

import pytest

from bank.corruption import corrupt_part
from bank.synthetic import (
    add_cases,
    assert_same_content,
    get_patient_hash,
    make_case_content,
    read_verified_cases,
    rebuild_bank,
    withdraw_case,
)
from easylens.bank.bank import Bank
from easylens.bank.mirror import write_mirror
from easylens.errors import BankError
from easylens_indexer.versions.maintenance import copy, promote, prune, rollback, verify

parametrize_part_kinds = pytest.mark.parametrize("part", ["manifest", "whitening", "normal"])


@parametrize_part_kinds
def test_copy_replaces_corrupt_part(bank, directory_bank, part):
    add_cases(directory_bank, 1)
    add_cases(directory_bank, 2)
    copy(directory_bank, bank, grace=0)
    before = bank.store.list_parts()
    corrupted = corrupt_part(bank, part, 1)
    copy(directory_bank, bank, grace=0)
    assert verify(bank) == []
    replaced = {name for name in before - bank.store.list_parts() if "json" not in name}
    assert part == "manifest" or replaced == {corrupted}
    with Bank.open(bank.location) as reader:
        assert_same_content(reader.open_snapshot(1).read_content(), make_case_content([1]))


@parametrize_part_kinds
def test_write_mirror_repairs_corrupt_part(directory_bank, tmp_path, part):
    add_cases(directory_bank, 1)
    write_mirror(directory_bank.open_snapshot(), tmp_path / "restart")
    corrupt_part(restart := Bank.open(tmp_path / "restart"), part)
    write_mirror(directory_bank.open_snapshot(), tmp_path / "restart")
    assert verify(restart) == []


@pytest.mark.parametrize("part", ["whitening", "normal"])
def test_publish_version_does_not_share_corrupt_part(bank, part):
    add_cases(bank, 1)
    corrupt_part(bank, part)
    rebuild_bank(bank, 1)
    with Bank.open(bank.location) as reader:
        assert_same_content(reader.open_snapshot().read_content(), make_case_content([1]))
    prune(bank, keep=0, grace=0)
    assert verify(bank) == []


@pytest.mark.parametrize("part", ["manifest", "ledger"])
@pytest.mark.parametrize("staged", [False, True], ids=["old", "staged"])
def test_copy_and_prune_propagate_withdrawal_despite_corrupt_version(bank, tmp_path, caplog, part, staged):
    add_cases(bank, 1, 2)
    copy(bank, tmp_path / "earlier")
    withdraw_case(bank, 2)
    corrupted = add_cases(bank, 3, stage=True).number if staged else 1
    corrupt_part(bank, part, corrupted)
    with Bank.open(bank.location) as reopened:
        for target, versions in (("new", {1, 2} - {corrupted}), ("earlier", {1, 2})):
            state = copy(reopened, tmp_path / target)
            assert {version.number for version in state.versions} == versions
            assert state.withdrawn_patients == (get_patient_hash(2),)
            assert verify(Bank.open(tmp_path / target)) == []
        assert f"Version {corrupted} can't be read" in caplog.text
        assert prune(reopened, keep=9, grace=0).kept == (2,)
        assert verify(reopened) == []


@parametrize_part_kinds
def test_copy_rejects_corrupt_current_version(directory_bank, tmp_path, part):
    add_cases(directory_bank, 1)
    corrupt_part(directory_bank, part)
    with pytest.raises(BankError, match="easylens verify"):
        copy(directory_bank.location, tmp_path / "backup")
    assert Bank.open(tmp_path / "backup").read_state().versions == ()


def test_rollback_recovers_from_corrupt_current_version(bank):
    add_cases(bank, 1, 2)
    withdraw_case(bank, 2)
    add_cases(bank, 3)
    corrupt_part(bank, "manifest")
    with pytest.raises(BankError, match="nothing was pruned"):
        prune(bank, keep=0, grace=0)
    assert rollback(bank).number == 2
    assert prune(bank, grace=0).removed == (1, 3)
    assert read_verified_cases(bank.open_snapshot()) == [1]
    assert verify(bank) == []


def test_rollback_and_promote_reject_corrupt_version(bank):
    add_cases(bank, 1)
    add_cases(bank, 2)
    add_cases(bank, 3, stage=True)
    for number, switch_version in ((1, rollback), (3, promote)):
        corrupt_part(bank, "support", number)
        with pytest.raises(BankError, match=f"Version {number} is damaged"):
            switch_version(bank)
    assert bank.read_state().current == 2
