"""A bank of each released format opens completely. Never change these directories; a new format adds one.

Each bank was indexed with the tiny Idefics3. Next to it are the results of its release, in `expected.json`.

- `format-1`: 28 images of spots.
- `format-1-phantoms` and `format-2`: 30 phantom slices, of which "phantom-0" was then withdrawn.
- `format-3`: `format-2`, migrated.
- `format-2-studies`: phantom studies 0 to 4 and one with a mass, of which "study-0" was then withdrawn. It has a
  3-D detector and chunked groups.

The results are for the tokens in `image.safetensors` or, in `format-2-studies`, for two generated phantom studies.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from easylens import Lens, read_study, scan_study
from easylens.bank.bank import Bank
from easylens.bank.schema import FORMAT
from easylens.detection.image.base import ImageTokens
from easylens.errors import BankError
from easylens.export.records import ranked_records
from easylens.injection.step import StepCache
from easylens.injection.version_poller import VersionPoller
from easylens.loading import ModelSource
from easylens.settings import Settings
from easylens_cli.phantoms import generate_phantom_study, write_phantoms, write_volume
from easylens_indexer.cases import read_cases
from easylens_indexer.updating import add, remove
from easylens_indexer.versions.maintenance import copy, verify
from easylens_migrations import migrate
from qdrant_server import server_bank  # noqa: F401

FIXTURE_DIRECTORY = Path(__file__).parent
IMAGE_BANKS = [
    ("format-1/contrast", "P0-3"),
    ("format-1/paper", "P0-3"),
    ("format-1-phantoms/contrast", "Doe John"),  # hashed with two spaces, as format 1 did for a DICOM patient id
    ("format-2/contrast", "Doe John"),
    ("format-3/contrast", "Doe John"),
]
STUDY_BANK = "format-2-studies/contrast"


def assert_image_result_unchanged(name, step_cache):
    bank_directory = FIXTURE_DIRECTORY / name
    expected = json.loads((bank_directory.parent / "expected.json").read_text())[bank_directory.name]
    image = ImageTokens(
        {1: load_file(bank_directory.parent / "image.safetensors")["tokens"].float()}, (16, 16), Settings(), 1
    )
    ((scan, rewritten),) = step_cache.get_step(torch.device("cpu")).run([image])
    assert [scan.status, list(scan.peak), len(scan.edited)] == [expected[key] for key in ("status", "peak", "edited")]
    assert scan.score == pytest.approx(expected["score"], abs=0.01)
    if expected["edited"]:
        assert float(rewritten.norm()) == pytest.approx(expected["rewritten_length"], rel=0.01)


def test_every_format_has_released_bank():
    assert {Bank.open(FIXTURE_DIRECTORY / name).read_state().format for name, _ in IMAGE_BANKS} == set(
        range(1, FORMAT + 1)
    )


@pytest.mark.parametrize(("name", "patient"), IMAGE_BANKS)
def test_migrate_preserves_image_results_and_allows_changes(tmp_path, name, patient):
    with Bank.open(shutil.copytree(FIXTURE_DIRECTORY / name, tmp_path / "bank")) as bank:
        old_state = bank.read_state()
        assert_image_result_unchanged(name, StepCache(bank.open_snapshot(), "cached"))
        migrate(bank.location)
        assert bank.read_state() == old_state.model_copy(update={"format": FORMAT})
        assert verify(bank) == []
        for lookup in ("database", "cached"):
            assert_image_result_unchanged(name, StepCache(bank.open_snapshot(), lookup))
        assert remove(bank, patient=patient).version.case_count == old_state.get_version().case_count - 1


@pytest.mark.parametrize("store", ["directory", "server"])
def test_migrate_upgrades_format_1_under_running_poller(request, tmp_path, store):
    name = "format-1-phantoms/contrast"
    restart_directory = tmp_path / "restart"
    location = request.getfixturevalue("server_bank") if store == "server" else tmp_path / "bank"
    copy(FIXTURE_DIRECTORY / name, location)
    poller = VersionPoller(location, None, "database", restart_directory)
    with Bank.open(location) as bank:
        with pytest.raises(BankError, match="has format 1, which this release reads but doesn't change"):
            remove(bank, patient="phantom-2")
        assert bank.read_state().format == 1
        assert Bank.open(restart_directory).read_state().format == 1
        assert_image_result_unchanged(name, step_cache := poller.step_cache)

        assert [step[0] for step in migrate(location)] == [str(number) for number in range(2, FORMAT + 1)]
        poller.refresh()
        assert poller.step_cache is step_cache
        assert_image_result_unchanged(name, step_cache)
        assert Bank.open(restart_directory).read_state().format == FORMAT
        assert "withdrawn already" in remove(bank, patient="phantom-0").notes[0]

        published = remove(bank, patient="phantom-2").version
        poller.refresh()
        assert poller.step_cache.version.number == published.number
        assert verify(bank) == []
    poller.close()


def scan_nodule_study(location, tmp_path, tiny_model):
    study = read_study(write_volume(tmp_path / "study.nii", generate_phantom_study(100, 3).voxels))
    with Lens.open(location, false_alarm_rate=0.05) as lens:
        encoder = lens.encoder(ModelSource(str(tiny_model()), "cpu", "float32"))
        return scan_study(lens, study, encoder, candidates=0, similar=1)


def assert_same_nodules(result, *, compare_scores):
    expected = json.loads((FIXTURE_DIRECTORY / STUDY_BANK).with_name("expected.json").read_text())["nodules"]
    assert (result.status, list(result.second_look)) == (expected["status"], expected["second_look"])
    assert any("built in format 2: a rebuild adds" in sentence for sentence in result.unexamined)
    records = json.loads(json.dumps(ranked_records(result)))["study_findings"]
    by_position = (
        sorted(items, key=lambda record: record["position_mm"]) for items in (records, expected["study_findings"])
    )
    for record, expected_record in zip(*by_position, strict=True):
        assert (record["name"], record["side"]) == (expected_record["name"], expected_record["side"])
        assert record["position_mm"] == pytest.approx(expected_record["position_mm"], abs=1)
        assert record["diameter_mm"] == pytest.approx(expected_record["diameter_mm"], abs=1.5)
        if compare_scores:
            assert record["score"] == pytest.approx(expected_record["score"], abs=0.01)
            assert [case["case"] for case in record["similar"]] == [case["case"] for case in expected_record["similar"]]


@pytest.mark.parametrize("store", ["directory", "server"])
def test_migrate_keeps_study_results_and_remove_drops_landmarks(request, tmp_path, tiny_model, store):
    location = request.getfixturevalue("server_bank") if store == "server" else tmp_path / "bank"
    copy(FIXTURE_DIRECTORY / STUDY_BANK, location)
    with Bank.open(location) as bank:
        old_state, old_embedding = bank.read_state(), bank.open_snapshot().read_group("embedding_0")
        assert old_state.format == 2
        migrate(location)
        assert (bank.read_state(), verify(bank)) == (old_state.model_copy(update={"format": FORMAT}), [])
        assert_same_nodules(scan_nodule_study(location, tmp_path, tiny_model), compare_scores=True)

        change = remove(bank, patient="study-1")
        assert change.version.case_count == old_state.get_version().case_count - 1
        assert any("built in format 2: a rebuild adds" in note for note in change.notes)
        snapshot = bank.open_snapshot()
        assert {"masses", "mass_gate_0", "large_blobs_0"}.isdisjoint([*snapshot.tables, *snapshot.groups])
        for key in ("coarse_landmarks", "fine_landmarks"):
            distances = torch.cdist(
                torch.tensor(old_embedding[key]), torch.tensor(snapshot.read_group("embedding_0")[key])
            )
            assert distances.min() > 0.01
        assert_same_nodules(scan_nodule_study(location, tmp_path, tiny_model), compare_scores=False)


def test_add_extends_migrated_study_bank(tmp_path, tiny_model):
    location = shutil.copytree(FIXTURE_DIRECTORY / STUDY_BANK, tmp_path / "bank")
    migrate(location)
    (case,) = read_cases(write_phantoms(tmp_path, (), studies=[7]))
    with Bank.open(location) as bank:
        add(bank, [case], ModelSource(str(tiny_model()), "cpu", "float32"))
        assert (bank.open_snapshot().read_columns("lesions_3d")["case"] == case.id).sum() == 5
    assert_same_nodules(scan_nodule_study(location, tmp_path, tiny_model), compare_scores=False)
