import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from easylens import BankError, InputError, Lens, ModelError
from easylens.bank.bank import Bank
from easylens.loading import ModelSource
from easylens_indexer.building import index, rebuild
from easylens_indexer.cases import read_cases
from easylens_indexer.cases.case_manifest import find_overlapping_cases
from easylens_indexer.cases.patients import hash_patient
from easylens_indexer.options import IndexOptions
from easylens_indexer.updating import add, remove
from easylens_indexer.versions.maintenance import promote, prune, rollback
from spots import spot_image, write_cases

both_methods = pytest.mark.parametrize("bank", ["contrast", "paper"], indirect=True)
RED = (255, 0, 0)


def contains_hash(bank, hash_value):
    """Return whether any array or column of any version contains `hash_value`."""
    contents = [bank.open_snapshot(version.number).read_content() for version in bank.read_state().versions]
    groups = [
        group
        for content in contents
        for group in (*content.arrays.values(), *(points.columns for points in content.points.values()))
    ]
    return any(hash_value in array for group in groups for array in group.values() if array.dtype == np.int64)


@both_methods
def test_add_encodes_only_new_or_corrected_cases(bank, source, tmp_path, encode_calls):
    path, encodes_per_image = (
        write_cases(tmp_path, 43),
        2 if bank.open_snapshot().description.recipe.method == "contrast" else 1,
    )
    Image.fromarray(spot_image(0, spots=[(0.5, 0.5)])[1]).save(tmp_path / "0-7-mask.png")
    path.write_text(path.read_text().replace("P0-8,", "someone else,"))
    change = add(bank, read_cases(path), source)
    assert (change.added, change.replaced, change.unchanged, change.version.case_count) == (3, 2, 38, 43)
    assert len(encode_calls) == 5 * encodes_per_image
    assert add(bank, read_cases(path), source).version is None
    assert remove(bank, patient=" Someone Else").removed == 1


def test_add_then_remove_restores_digest(bank, source, tmp_path):
    (case,) = read_cases(write_cases(tmp_path, 1, seed=5))
    add(bank, [case], source)
    assert remove(bank, case=case.id).version.digest == bank.read_state().get_version(1).digest
    assert add(bank, [case], source).added == 1


@both_methods
def test_add_fits_new_finding(bank, source, tmp_path):
    add(bank, read_cases(write_cases(tmp_path, 45, seed=1, finding="red spot", colour=RED)), source)
    with Lens.open(bank.location) as lens:
        white, red = (spot_image(9, spots=[(0.28, 0.72)], colour=color)[0] for color in ((255,) * 3, RED))
        assert [scan.findings[0].name for scan in lens.scan([white, red], study_size=1)] == ["bright spot", "red spot"]


def test_add_rejects_unnamed_lesions_and_other_model(bank, source, tiny_model, tmp_path):
    with pytest.raises(InputError, match=r"1-0\.png names no finding"):
        add(bank, read_cases(write_cases(tmp_path, 1, seed=1, finding="")), source)
    with pytest.raises(ModelError, match="doesn't match"):
        add(bank, read_cases(write_cases(tmp_path, 1, seed=1)), ModelSource(str(tiny_model("gemma3"))))
    assert bank.read_state().current == 1


def test_add_calibrates_on_lesion_free_cases_and_advises_rebuild(bank, source, tmp_path):
    change = add(bank, read_cases(write_cases(tmp_path, 0, seed=1, healthy_count=41)), source)
    before, after = (bank.open_snapshot(number).read_group("detector_0")["gate_finest"] for number in (1, 2))
    assert after < before / 2
    assert change.notes == ("A rebuild is due: it was fitted on 40 cases and now has 81.",)


def test_concurrent_adds_lose_no_case(bank, source, tmp_path):
    batches = [read_cases(write_cases(tmp_path, 3, seed=seed)) for seed in (1, 2, 3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda cases: add(Bank.open(bank.location), cases, source), batches))
    assert bank.open_snapshot().description.case_count == 49
    assert all(find_overlapping_cases(bank.open_snapshot(), cases) == cases for cases in batches)


@both_methods
def test_withdrawn_patient_is_excluded_and_erased_by_rebuild_and_prune(bank, source, tmp_path):
    path = write_cases(tmp_path, 40)
    cases, patient = read_cases(path), hash_patient(bank.read_state().salt, "P0-3")
    change = remove(bank, patient="P0-3")
    assert "a share of its averages came from them" in change.notes[0]
    assert add(bank, cases, source).withdrawn == 1
    path.write_text(path.read_text().replace("P0-3,", "renamed,"))
    assert add(bank, read_cases(path), source).withdrawn == 1
    assert rollback(bank, 1).case_count == 39
    assert rebuild(bank, cases, source, window=None).notes == ()
    with pytest.raises(BankError, match="traces"):
        rollback(bank)
    assert contains_hash(bank, patient)
    prune(bank)
    assert not contains_hash(bank, patient)
    assert not contains_hash(bank, cases[3].id)


def test_remove_withdraws_patient_of_staged_version(bank, source, tmp_path):
    add(bank, read_cases(write_cases(tmp_path, 1, seed=1)), source, stage=True)
    remove(bank, patient="P1-0")
    with pytest.raises(BankError, match="withdrawn"):
        promote(bank)


def test_remove_raises_if_nothing_matches(bank):
    state = bank.read_state()
    for target in ({"patient": "nobody"}, {"case": 123}):
        with pytest.raises(BankError, match="No case"):
            remove(bank, **target)
    assert bank.read_state() == state


@pytest.mark.parametrize("method", ["contrast", "paper"])
def test_remove_withdraws_last_case(source, tmp_path, method):
    index(tmp_path / "one", read_cases(write_cases(tmp_path, 1)), source, options=IndexOptions(method=method))
    assert remove(Bank.open(tmp_path / "one"), patient="P0-0").version.case_count == 0
    with pytest.raises(BankError, match="no lesions"):
        Lens.open(tmp_path / "one")


def test_find_overlapping_cases_matches_patients_and_pixels(bank, tmp_path):
    write_cases(tmp_path, 1)
    write_cases(tmp_path, 2, seed=1)
    shutil.copy(tmp_path / "0-0.png", tmp_path / "again.png")
    (tmp_path / "test.csv").write_text("image,mask,patient\nagain.png,,new\n1-0.png,,p0-5\n1-1.png,,other\n")
    cases = read_cases(tmp_path / "test.csv")
    assert find_overlapping_cases(bank.open_snapshot(), cases) == cases[:2]
