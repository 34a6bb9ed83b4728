"""A withdrawal matches its patient, removes no other patient's case, and succeeds despite corruption."""

import hashlib
import unicodedata
from copy import replace

import pytest

from bank.corruption import corrupt_part
from easylens import BankError
from easylens.bank.bank import Bank
from easylens.names import normalize_patient_id
from easylens.user_cache import get_cache_directory
from easylens_indexer.building import rebuild
from easylens_indexer.cases import case_manifest, read_cases
from easylens_indexer.updating import add, remove
from easylens_indexer.versions.maintenance import prune, rollback, verify
from spots import write_cases


def create_case(directory, patient, seed=1):
    (case,) = read_cases(write_cases(directory, 1, seed=seed))
    return replace(case, patient=patient)


def hash_patient_in_format_1(salt, patient):
    text = unicodedata.normalize("NFKC", patient).strip().casefold()
    return int.from_bytes(hashlib.scrypt(text.encode(), salt=salt.encode(), n=2**12, r=8, p=1, dklen=8)) >> 1


@pytest.mark.parametrize(
    "spelling", ["Doe  John", " DOE\tjohn\n", "Doe\u00a0John", "\ufeffDoe John\u200b", "\uff24oe John"]
)
def test_normalize_patient_id_ignores_case_spacing_and_invisible_characters(spelling):
    assert normalize_patient_id(spelling) == "doe john"


def test_normalize_patient_id_keeps_distinct_ids_distinct():
    assert len({normalize_patient_id(patient_id) for patient_id in ("007", "7", "7.0", "0 07", "00-7")}) == 5


def test_remove_matches_id_as_written_in_cases_file(bank, source, tmp_path):
    path = write_cases(tmp_path, 1, seed=1)
    path.write_text(path.read_text().replace("P1-0", "Doe  John"))
    add(bank, read_cases(path), source)
    assert remove(bank, patient="Doe  John").removed == 1
    assert add(bank, [create_case(tmp_path, "doe\tjohn", seed=2)], source).withdrawn == 1


@pytest.mark.parametrize(
    ("added", "written", "typed"),
    [
        ("Doe  John", "Doe  John", "Doe John"),
        ("A      B\u200b", "A      B\u200b", "A      B\u200b"),
        ("Müller-7".encode().decode("latin-1"), "Müller-7", "Müller-7"),
    ],
)
def test_remove_withdraws_format_1_hash(bank, source, tmp_path, monkeypatch, added, written, typed):
    with monkeypatch.context() as patch:
        patch.setattr(case_manifest, "hash_patient", hash_patient_in_format_1)
        add(bank, [create_case(tmp_path, added)], source)
    later_case = create_case(tmp_path, written, seed=2)
    assert case_manifest.find_overlapping_cases(bank.open_snapshot(), [later_case]) == [later_case]
    assert remove(bank, patient=typed).removed == 1
    stored_hash = hash_patient_in_format_1(bank.read_state().salt, added)
    (entry,) = case_manifest.build_manifest_entries([later_case], bank.read_state().salt)
    assert stored_hash in bank.read_state().withdrawn_patients
    assert entry.is_withdrawn(replace(bank.read_state(), withdrawn_patients=(stored_hash,)))


@pytest.mark.parametrize("pruned", [False, True])
def test_remove_keeps_case_reassigned_to_other_patient(bank, source, tmp_path, pruned):
    corrected = create_case(tmp_path, "someone else", seed=0)
    assert add(bank, [corrected], source).replaced == 1
    if pruned:
        prune(bank, keep=0)
    change = remove(bank, patient="P0-0")
    assert (change.version, change.removed, bank.read_state().withdrawn_cases) == (None, 0, ())
    assert "STAY in the bank: 1" in change.notes[0] and "version 2" in change.notes[0]
    assert add(bank, [corrected, create_case(tmp_path, "P0-0")], source).withdrawn == 1
    assert remove(bank, patient="someone else").removed == 1


def test_remove_withdraws_case_whose_id_was_dropped(bank, source, tmp_path):
    add(bank, [create_case(tmp_path, None, seed=0)], source)
    assert remove(bank, patient="P0-0").removed == 1


def test_remove_is_idempotent_after_prune(bank, source, tmp_path):
    add(bank, [create_case(tmp_path, "new")], source)
    remove(bank, patient="new")
    for _ in range(2):
        head, change = bank.store.get_latest_entry(), remove(bank, patient="NEW")
        assert (change.version, change.notes[0]) == (None, "That patient has been withdrawn already.")
        assert bank.store.get_latest_entry() == head
        prune(bank, keep=0)


@pytest.mark.parametrize("part", ["manifest", "ledger"])
def test_remove_succeeds_with_corrupt_old_version(bank, part):
    remove(bank, case=int(bank.open_snapshot().read_group("ledger")["case"][0]))
    corrupt_part(bank, part, 1)
    with Bank.open(bank.location) as reopened:
        changes = [remove(reopened, patient=patient) for patient in ("P0-1", "only in version 1")]
        assert ["check its spelling" in change.notes[0] for change in changes] == [False, True]
        assert (changes[0].removed, len(reopened.read_state().withdrawn_patients)) == (1, 2)
        prune(reopened)
        assert verify(reopened) == []


def test_remove_refits_corrupt_derived_group(bank):
    corrupt_part(bank, "detector_0")
    assert remove(Bank.open(bank.location), patient="P0-1").removed == 1


def test_remove_records_withdrawal_with_corrupt_current_version(bank, source, tmp_path):
    add(bank, [create_case(tmp_path, "new")], source)
    corrupt_part(bank, "manifest")
    with pytest.raises(BankError, match="withdrawal is recorded, but readers may still have"):
        remove(bank, patient="P0-1")
    assert rollback(bank).case_count == 39
    assert "withdrawn already" in remove(bank, patient="P0-1").notes[0]


def test_rebuild_replaces_corrupt_projection(bank, source, tmp_path):
    corrupt_part(bank, "projection_0")
    rebuild(Bank.open(bank.location), read_cases(write_cases(tmp_path, 40)), source)
    assert [problem[:9] for problem in verify(bank)] == ["Version 1"]


def test_add_recomputes_corrupt_checkpoint(bank, source, tmp_path, monkeypatch, encode_calls):
    def interrupt_encoding(stage, done_count, total_count):
        if stage == "Encoding cases" and done_count == 3:
            raise KeyboardInterrupt

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    cases = read_cases(write_cases(tmp_path, 0, healthy_count=4, seed=1))
    with pytest.raises(KeyboardInterrupt):
        add(bank, cases, source, progress=interrupt_encoding)
    min(get_cache_directory().rglob("*.safetensors")).write_bytes(b"")
    encode_calls.clear()
    assert add(bank, cases, source).added == 4
    assert len(encode_calls) == 2
