"""Staging, comparison and promotion of a bank version from review decisions."""

import pytest

from easylens_indexer import updating
from easylens_indexer.cases import read_cases
from easylens_indexer.cases.case_manifest import read_case_signatures
from spot_studies import LONG_LESION_CENTER_MM, SHORT_LESION_CENTER_MM, WINDOW, write_series
from spots import spot_image


def write_spot_cases(path, *studies, patient=""):
    """Write a cases file with both spots of each study, and return its path."""
    lines = [
        f"{study},{patient},bright spot,{x},{y},{z},4"
        for study in studies
        for x, y, z in (LONG_LESION_CENTER_MM, SHORT_LESION_CENTER_MM)
    ]
    path.write_text("\n".join(["image,patient,finding,x_mm,y_mm,z_mm,diameter_mm", *lines]))
    return path


@pytest.fixture
def add_study(model_source, tmp_path):
    def add_to_bank(bank, study, stage=False, **columns):
        cases = read_cases(write_spot_cases(tmp_path / "added.csv", study, **columns), window=WINDOW)
        updating.add(bank, cases, model_source, stage=stage)
        return cases[0]

    return add_to_bank


def get_labels_hashes(bank, case, version=None):
    return [labels for case_id, _, labels in read_case_signatures(bank.open_snapshot(version)) if case_id == case.id]


def test_staging_reports_changes_and_only_promotion_makes_version_current(start_review, ct_directory, tmp_path):
    unseen, same_patient = write_series(tmp_path / "unseen", 8, "other"), write_series(tmp_path / "follow-up", 9)
    review = start_review(ct_directory, held_out=write_spot_cases(tmp_path / "held-out.csv", unseen, same_patient))
    assert "no decisions to stage" in review.stage_version()["message"]

    review.post_edit("judge", item=review.find_finding_id(3), role="lesion")
    review.post_edit("judge", item=review.find_finding_id(10), role="rejected")
    staged = review.stage_version()
    assert staged["message"] == "Version 2 is staged, with 41 cases: 1 added."
    (_, [reviewed], _), (_, [held_out], _) = staged["tables"]
    assert reviewed[:3] == [str(ct_directory), "1", "1 → 1"]
    assert reviewed[3].startswith("1 → ")
    assert held_out[:3] == ["1 case", "2", "2 → 2"]
    assert any("Excluded from the held-out set: 1 case" in note for note in staged["notes"])
    assert review.bank.read_state().current == 1

    review.post_edit("undo")
    assert "Stage them again" in review.post("promote", 409, version=2)["error"]
    review.post_edit("redo")
    assert review.stage_version()["version"] == 2
    review.post("promote", version=2)
    assert review.bank.read_state().current == 2
    assert "already matches" in review.stage_version()["message"]

    review = start_review(ct_directory)  # a reading staged by this review is not a conflict
    assert not review.get_reading()["held"]
    review.post_edit("describe", full=True)
    assert review.stage_version()["message"].endswith("1 corrected.")


def test_staging_removes_retracted_decisions(start_review, ct_directory, tmp_path):
    review = start_review(ct_directory, write_series(tmp_path / "second", 8, "other"))
    for study in (0, 1):
        review.post_edit("judge", study, item="proposal-0", role="lesion")
    review.stage_version()
    review.post_edit("undo", 0)
    staged = review.stage_version()
    assert staged["message"].endswith("with 41 cases: 1 added.")
    assert f"{ct_directory} is removed" in staged["notes"][0]


def test_staging_replaces_prior_reading_only_with_consent(start_review, ct_directory, add_study):
    case = add_study(start_review(ct_directory).bank, ct_directory, patient="registry-7")
    review = start_review(ct_directory)
    assert review.post_edit("judge", item=review.find_finding_id(10), role="rejected")["held"]
    assert str(ct_directory) not in review.directory.cases_path.read_text()
    staged = review.stage_version()
    assert staged["version"] is None
    assert "has another reading" in staged["notes"][0]

    review.post_edit("describe", replace=True)
    assert "another patient id" in review.stage_version()["notes"][0]
    review.post_edit("describe", patient="registry-7")
    assert get_labels_hashes(review.bank, case, review.stage_version()["version"]) not in ([], [case.labels_hash])
    assert get_labels_hashes(review.bank, case) == [case.labels_hash]


def test_staging_preserves_and_reports_concurrent_changes(start_review, ct_directory, add_study, tmp_path):
    review = start_review(ct_directory, write_series(tmp_path / "second", 8, "other"))
    for study in (0, 1):
        review.post_edit("judge", study, item="proposal-0", role="lesion")
    case = add_study(review.bank, ct_directory, stage=True)
    staged = review.stage_version()
    assert get_labels_hashes(review.bank, case, staged["version"]) == [case.labels_hash]
    assert "has another reading" in staged["notes"][0]
    assert "earlier staged version's changes to 1 case" in staged["notes"][1]


def test_staging_excludes_withdrawn_patient(start_review, ct_directory, add_study, tmp_path):
    review = start_review(ct_directory)
    add_study(review.bank, write_series(tmp_path / "earlier", 8))
    updating.remove(review.bank, patient="Secret-id")
    review.post_edit("judge", item="proposal-0", role="lesion")
    staged = review.stage_version()
    assert staged["version"] is None
    assert "withdrawn" in staged["notes"][0]


def test_staging_fails_on_missing_study_and_keeps_decisions(start_review, ct_directory):
    review = start_review(ct_directory)
    review.post_edit("judge", item="proposal-0", role="lesion")
    moved_directory = ct_directory.rename(ct_directory.with_name("away"))
    failed = review.stage_version()
    assert (failed["state"], failed["version"]) == ("failed", None)
    assert str(ct_directory) in failed["message"]
    moved_directory.rename(ct_directory)
    assert review.stage_version()["version"] == 2


def test_staging_requires_fully_read_study_for_new_finding_name(start_review, tmp_path):
    spot_image(901, spots=[(0.28, 0.72)])[0].save(tmp_path / "spot.png")
    review = start_review(tmp_path / "spot.png")
    review.post_edit("judge", item=review.find_finding_id(0), name="round spot")
    staged = review.stage_version()
    assert (staged["state"], staged["version"]) == ("done", None)
    assert "'round spot' is new to the bank" in staged["notes"][0]

    review.post_edit("describe", full=True)
    staged = review.stage_version()
    assert staged["message"] == "Version 2 is staged, with 41 cases: 1 added."
    assert review.bank.open_snapshot(staged["version"]).description.findings == ("bright spot", "round spot")
