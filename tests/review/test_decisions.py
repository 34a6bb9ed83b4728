"""Edits, the records that they produce, and the cases file."""

import csv
import shutil

import pytest

from easylens.errors import InputError
from easylens.imaging import read_study
from easylens_indexer.cases.case import hash_study
from easylens_review import directory
from easylens_review.directory import ReviewDirectory
from easylens_review.worklist import validate_study_names
from spot_studies import LONG_LESION_CENTER_MM, SHORT_LESION_CENTER_MM, WINDOW, write_series
from spots import spot_image


def read_case_rows(review):
    with review.directory.cases_path.open() as file:
        return list(csv.DictReader(file))


def get_position_mm(row):
    return [float(row[f"{axis}_mm"]) for axis in "xyz"]


def test_edits_are_written_as_partial_labels(start_review, ct_directory):
    review = start_review(ct_directory)
    assert not read_case_rows(review)
    review.post_edit("judge", item=review.find_finding_id(3), name="Round  Spot", diameter=5)
    review.post_edit("judge", item=review.find_finding_id(10), role="rejected")
    review.post_edit("add", slice=7, x=20.5, y=40.5, diameter=3)

    accepted, rejected, added = read_case_rows(review)
    assert (accepted["role"], accepted["finding"], accepted["diameter_mm"]) == ("lesion", "round spot", "5.0")
    assert get_position_mm(accepted) == pytest.approx(LONG_LESION_CENTER_MM, abs=2.1)
    assert get_position_mm(rejected) == pytest.approx(SHORT_LESION_CENTER_MM, abs=1)
    assert get_position_mm(added) == [-10, -10, 114]
    labels = review.load_labels()
    assert not labels.complete
    assert labels.lesions["round spot"][7][40, 20]
    assert labels.rejected[10][21, 69]
    assert review.directory.cases_path.stat().st_mode & 0o027 == 0
    assert "Secret" not in review.directory.cases_path.read_text()


def test_cases_file_ignores_undecided_findings_of_fully_read_study(start_review, ct_directory):
    review = start_review(ct_directory)
    review.post_edit("describe", full=True)
    labels = review.load_labels()
    assert labels.complete
    assert labels.ignore[10][21, 69]
    assert not labels.lesions

    review.post_edit("add", slice=10, x=60, y=21, diameter=14)  # a large lesion that contains that finding
    labels = review.load_labels()
    assert labels.lesions["bright spot"][10][21, 69]


def test_decisions_and_undo_history_persist_after_restart_and_move(start_review, ct_directory):
    review = start_review(ct_directory)
    review.post_edit("judge", item=review.find_finding_id(3), role="lesion")
    accepted_items = review.get_reading()["items"]
    review.post_edit("judge", item=review.find_finding_id(3), role="rejected")

    review = start_review(moved := ct_directory.rename(ct_directory.with_name("moved")))
    assert [(row["image"], row["role"]) for row in read_case_rows(review)] == [
        (str(moved), "rejected"),
        (str(moved), "ignore"),
    ]
    assert review.post_edit("undo")["items"] == accepted_items
    assert not review.post_edit("undo")["can_undo"]
    assert not read_case_rows(review)
    assert review.post_edit("redo")["items"] == accepted_items


def test_cases_file_uses_pixels_for_2d_image_and_keeps_other_studies(start_review, ct_directory, tmp_path):
    review = start_review(ct_directory)
    review.post_edit("describe", full=True)
    spot_image(901, spots=[(0.28, 0.72)])[0].save(image_path := tmp_path / "spot.png")
    review = start_review(image_path)
    review.post_edit("judge", item="proposal-0", role="lesion")
    *other_rows, row = read_case_rows(review)
    assert {other["image"] for other in other_rows} == {str(ct_directory)}
    assert [float(row[name]) for name in ("x", "y", "diameter")] == pytest.approx([26.9, 69.1, 7.7], abs=1.5)
    assert review.get("studies/0")["edges"] == ""


def test_annotations_do_not_apply_to_different_pixels_at_same_path(start_review, ct_directory):
    start_review(ct_directory).post_edit("judge", item="proposal-0", role="lesion")
    first = ct_directory.rename(ct_directory.with_name("first"))
    assert not read_case_rows(start_review(write_series(ct_directory, seed=8)))
    assert [(row["image"], row["role"]) for row in read_case_rows(start_review(first))] == [(str(first), "lesion")]


def test_rejection_diameter_is_capped(start_review, ct_directory):
    review = start_review(ct_directory)
    review.post_edit("judge", item=review.find_finding_id(3), role="rejected", diameter=120)
    labels = review.load_labels()
    assert max(labels.rejected) <= 6
    assert labels.ignore[10][21, 69]


def test_edit_with_stale_revision_is_rejected(start_review, ct_directory):
    review = start_review(ct_directory)
    review.post_edit("judge", item="proposal-0", role="lesion")
    response = review.post("studies/0/edits", 409, revision=0, edit={"action": "undo"})
    assert "another tab" in response["error"]
    assert [row["role"] for row in read_case_rows(review)] == ["lesion"]


def test_invalid_edits_are_rejected_without_side_effects(start_review, ct_directory):
    review = start_review(ct_directory)
    for action, fields, expected_message in [
        ("judge", {"item": "proposal-0", "name": "=SUM(A1)"}, "letters, digits"),
        ("judge", {"item": "proposal-0", "name": "-A1"}, "must start with"),
        ("judge", {"item": "proposal-0", "name": " "}, "must not be empty"),
        ("judge", {"item": "proposal-0", "diameter": 0}, "diameter"),
        ("judge", {"item": "proposal-99", "role": "lesion"}, "no longer"),
        ("describe", {"patient": "@id"}, "must start with"),
        ("add", {"slice": 12, "x": 1, "y": 1, "diameter": 3}, "outside the scan"),
        ("add", {"slice": 1, "x": -1, "y": 1, "diameter": 3}, "outside the scan"),
    ]:
        assert expected_message in review.post_edit(action, status=400, **fields)["error"]
    assert not review.get_reading()["can_undo"]


def test_interrupted_save_is_recovered_on_restart(start_review, ct_directory, monkeypatch):
    review, original_write = start_review(ct_directory), directory.write_private_text

    def write_or_fail_on_csv(path, text):
        if path.suffix == ".csv":
            raise InputError("The disk is full.")
        original_write(path, text)

    with monkeypatch.context() as patch:
        patch.setattr(directory, "write_private_text", write_or_fail_on_csv)
        review.post_edit("judge", item="proposal-0", role="lesion", status=400)
    assert [row["role"] for row in read_case_rows(start_review(ct_directory))] == ["lesion"]


def test_directory_never_overwrites_external_files(start_review, ct_directory, tmp_path):
    review = start_review(ct_directory)
    review.directory.cases_path.write_text("my own rows")
    review.post_edit("describe", full=True)
    assert review.directory.cases_path.with_name("cases-1.csv").read_text() == "my own rows"
    with pytest.raises(InputError, match="Another review"):
        ReviewDirectory(review.directory.path)

    (tmp_path / "cases.csv").write_text("image,mask")
    with pytest.raises(InputError, match="wasn't written by a review"):
        ReviewDirectory(tmp_path)

    review.close()
    case = hash_study(read_study(ct_directory, WINDOW))[0]
    (review.directory.path / "decisions" / f"{case:016x}.json").write_text("{")
    with pytest.raises(InputError, match=f"{case:016x}.json is damaged"):
        ReviewDirectory(review.directory.path)


def test_unreadable_or_duplicate_study_does_not_affect_others(start_review, ct_directory, tmp_path):
    (broken := tmp_path / "broken.png").write_text("not an image")
    first, second, third = start_review(broken, ct_directory, shutil.copytree(ct_directory, tmp_path / "copy")).studies
    assert "broken.png is damaged" in first["message"]
    assert second["state"] == "ready"
    assert "same pixels" in third["message"]


@pytest.mark.parametrize("name", ["back\\slash.png", "space.png ", "line\nbreak.png"])
def test_validate_study_names_rejects_unstorable_paths(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(InputError, match="can't store"):
        validate_study_names([str(tmp_path / name)])
