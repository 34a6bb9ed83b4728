"""Lesions of any shape, and exact updates, on small synthetic organs with 2 mm voxels."""

import shutil

import nibabel
import numpy as np
import pytest
from scipy import ndimage

from easylens import Lens, read_study, scan_study
from easylens.bank.bank import Bank
from easylens_cli.phantoms import write_phantoms
from easylens_indexer.building import index
from easylens_indexer.cases import read_cases
from easylens_indexer.detection.volume.derivation import derive_volume_models
from easylens_indexer.detection.volume.proposer_fitting import PatientFolds, drop_unreliable_negatives
from easylens_indexer.detection.volume.rows import Role
from easylens_indexer.features.feature_tables import convert_from_groups, merge_tables
from easylens_indexer.options import IndexOptions
from easylens_indexer.updating import add, remove
from easylens_indexer.versions.advice import explain_volume_detection

SHAPE = (28, 56, 56)
GRID = np.moveaxis(np.indices(SHAPE), 0, -1)
LESION_CENTERS = [(14, 18, 18), (14, 18, 38), (14, 38, 18), (14, 38, 38)]
OPTIONS = IndexOptions(copies=False, score_layers=(1,))


def generate_organ(seed, contrast=70, lesion_count=4):
    """Return a textured ellipsoid's voxels, and the labels of its lesions, each of which is a random walk."""
    random = np.random.default_rng(seed)
    labels = np.zeros(SHAPE, np.uint8)
    for label, center in enumerate(LESION_CENTERS[:lesion_count], 1):
        steps = random.integers(-1, 2, (random.integers(4, 60), 3))
        path = np.zeros(SHAPE, bool)
        path[*(center + random.integers(-2, 3, 3) + steps.cumsum(0).clip(-4, 4)).T] = True
        labels[ndimage.binary_dilation(path)] = label
    texture = ndimage.gaussian_filter(random.normal(0, 110, SHAPE), 1.3) + random.normal(0, 3, SHAPE)
    is_organ = np.linalg.norm((GRID - np.array(SHAPE) / 2) / (20, 26, 26), axis=-1) < 1
    voxels = is_organ * (120 + texture + contrast * ndimage.gaussian_filter((labels > 0) * 1.0, 0.5))
    return voxels.clip(0, 255).astype(np.uint8), labels


def write_nifti(path, voxels):
    nibabel.save(nibabel.Nifti1Image(voxels.astype(np.uint8).T, np.diag([-2.0, -2, 2, 1])), path)
    return path


def write_cases(directory, seeds, contrast=70, finding="lesion"):
    rows = ["image,mask,finding,patient"]
    for seed in seeds:
        voxels, labels = generate_organ(seed, contrast)
        write_nifti(directory / f"{seed}.nii", voxels)
        write_nifti(directory / f"{seed}-mask.nii", labels > 0)
        rows.append(f"{seed}.nii,{seed}-mask.nii,{finding},patient-{seed}")
    (directory / "organs.csv").write_text("\n".join(rows))
    return sorted(read_cases(directory / "organs.csv"), key=lambda case: case.patient)


def scan_organ(location, directory, seed=100, **organ_options):
    voxels, labels = generate_organ(seed, **organ_options)
    with Lens.open(location, lookup="cached") as lens:
        return scan_study(lens, read_study(write_nifti(directory / "scan.nii", voxels))), labels


def assert_each_lesion_detected(result, labels, min_dice=0.7):
    detected_labels = []
    for finding in result.findings:
        predicted = np.zeros(SHAPE, bool)
        for slice_index, plane in finding.region.items():
            predicted[slice_index] = plane
        detected_labels.append(np.bincount(labels[predicted]).argmax())
        reference = labels == detected_labels[-1]
        assert 2 * (predicted & reference).sum() / (predicted.sum() + reference.sum()) > min_dice
    assert sorted(detected_labels) == list(range(1, labels.max() + 1))


@pytest.fixture(scope="module")
def organ_cases(tmp_path_factory):
    return write_cases(tmp_path_factory.mktemp("organs"), range(6))


@pytest.fixture(scope="module")
def organ_bank(organ_cases, source, tmp_path_factory):
    location = tmp_path_factory.mktemp("banks") / "organs"
    index(location, organ_cases, source, options=OPTIONS)
    return location


@pytest.fixture
def bank(organ_bank, tmp_path):
    with Bank.open(shutil.copytree(organ_bank, tmp_path / "bank")) as opened:
        yield opened


def test_scan_study_segments_irregular_lesions(organ_bank, tmp_path):
    assert_each_lesion_detected(*scan_organ(organ_bank, tmp_path))


def test_remove_leaves_no_row_of_patient_in_any_array(bank, organ_cases):
    def collect_landmarks(snapshot):
        arrays = {**snapshot.read_group("proposer_0"), **snapshot.read_group("scorer_0")}
        return {row.tobytes() for key, rows in arrays.items() if key.endswith("landmarks") for row in rows}

    old_snapshot, case = bank.open_snapshot(), organ_cases[0]
    old_landmarks = collect_landmarks(old_snapshot)
    remove(bank, patient=case.patient)
    snapshot = bank.open_snapshot()
    for arrays in (*map(snapshot.read_group, snapshot.groups), *map(snapshot.read_columns, snapshot.tables)):
        assert case.id not in arrays.get("case", ())
    assert old_landmarks.isdisjoint(collect_landmarks(snapshot))
    assert set(snapshot.read_group("volume_spec_0")) == {
        "voxel_mm",
        "max_intensity",
        "context_octave",
        "block",
        "token_sketch",
    }


def test_remove_undoes_add_exactly(bank, source, tmp_path):
    old_snapshot = bank.open_snapshot()
    (case,) = write_cases(tmp_path, [50])
    add(bank, [case], source)
    remove(bank, patient=case.patient)
    for group in ("proposer_0", "scorer_0"):
        np.testing.assert_equal(bank.open_snapshot().read_group(group), old_snapshot.read_group(group))


def test_remove_says_when_3d_detection_turns_off(bank, organ_cases, tmp_path):
    for case in organ_cases[:4]:
        change = remove(bank, patient=case.patient)
    assert any("3-D detection of 'lesion' is off" in note and "8 of the 10 lesions" in note for note in change.notes)
    result, _ = scan_organ(bank.location, tmp_path)
    assert not result.second_look
    assert any("3-D detection of lesion is off" in sentence for sentence in result.unexamined)


def test_add_of_unlike_lesions_detects_both_kinds_at_stated_rate(bank, source, tmp_path):
    add(bank, write_cases(tmp_path, range(20, 23), contrast=-70), source)
    for contrast in (70, -70):
        assert_each_lesion_detected(*scan_organ(bank.location, tmp_path, contrast=contrast))
    results = [scan_organ(bank.location, tmp_path, seed, lesion_count=0)[0] for seed in range(101, 109)]
    assert sum(len(result.findings) for result in results) <= 1.5 * 0.25 * len(results)


def test_add_enables_3d_detection_for_finding_that_arrives_in_parts(organ_cases, source, tmp_path):
    index(tmp_path / "bank", read_cases(write_phantoms(tmp_path, range(4))), source, options=OPTIONS)
    with Bank.open(tmp_path / "bank") as bank:
        reasons = []
        for case in organ_cases[:3]:
            add(bank, [case], source)
            reasons.append(explain_volume_detection(bank.open_snapshot())["lesion"])
    assert ["4 of the 10" in reasons[0], "8 of the 10" in reasons[1], reasons[2]] == [True, True, None]
    assert_each_lesion_detected(*scan_organ(tmp_path / "bank", tmp_path))


def test_full_table_calibrates_only_on_studies_that_it_keeps(bank):
    snapshot = bank.open_snapshot()
    groups = {name: snapshot.read_group(name) for name in snapshot.groups}
    rows = groups["candidate_rows_0"]
    capacity = int((rows["priority"] < 1).sum() * 0.75) // 4  # the table's limit is four times the capacity
    tables = merge_tables([convert_from_groups(groups)], capacity)
    derived = derive_volume_models(tables, groups, ["lesion"], seed=0)
    stored_count = len(np.unique(tables["candidate_rows_0"]["case"]))
    assert stored_count < 6
    assert derived.groups["scorer_0"]["gate_finest"][0] >= np.log(4) / (stored_count * 2 * SHAPE[0]) - 1e-9


def test_index_accepts_lesions_without_contrast(source, tmp_path):
    change = index(tmp_path / "bank", write_cases(tmp_path, range(3), contrast=0), source, options=OPTIONS)
    assert change.added == 3


def test_patient_folds_are_balanced_and_keep_patient_together():
    patients = np.arange(20) // 2
    cases = {"case": np.arange(20)[::-1], "patient": patients, "lesion_count": np.ones(20), "length_mm": np.ones(20)}
    folds = PatientFolds.from_cases(cases)
    assert folds.get_folds(patients).bincount().tolist() == [4] * 5
    assert (folds.get_fold(3), folds.get_fold(99)) == (int(folds.get_folds(patients)[7]), None)


def test_drop_unreliable_negatives_drops_those_of_crops_that_may_overlap():
    cases = np.arange(3)
    tables = drop_unreliable_negatives(
        {
            "volume_cases": {
                "case": cases,
                "patient": np.array([7, 7, 8]),
                "lesion_count": np.ones(3),
                "is_crop": cases >= 0,
            },
            "screen_rows": {"case": cases, "is_lesion": np.array([True, False, False])},
            "candidate_rows": {"case": cases, "role": np.array([Role.NEGATIVE, Role.REJECTED, Role.NEGATIVE])},
        }
    )
    assert (tables["screen_rows"]["case"].tolist(), tables["candidate_rows"]["case"].tolist()) == ([0, 2], [1, 2])
