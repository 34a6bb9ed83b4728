"""Review directories from earlier releases must open unchanged.

released/23a76d9 was written by that commit, from `write_series` and `spot_image` phantoms. Only the directory prefix of
its image paths was replaced, with /phantoms. Never regenerate it.
"""

import shutil
from pathlib import Path

import pytest

from easylens_indexer.cases import build_cases
from easylens_review.cases_file import build_case_rows
from easylens_review.decisions import Annotation, Location, Reading, StudyRecord
from easylens_review.directory import ReviewDirectory
from spot_studies import WINDOW, write_series

RELEASED_DIRECTORY = Path(__file__).with_name("released") / "23a76d9"
STORED_KEYS = {
    Location: "slice x y position_mm diameter name",
    Annotation: "place role",
    Reading: "marks full patient replaces",
    StudyRecord: "case image series pixel_mm read_for findings inherited staged reading undo redo",
}


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.rglob("*") if path.suffix in (".json", ".csv")}


@pytest.mark.parametrize("model", STORED_KEYS)
def test_record_fields_have_explicit_stored_keys(model):
    assert [field.alias for field in model.model_fields.values()] == STORED_KEYS[model].split()


def test_released_directory_opens_and_saves_without_changes(tmp_path):
    with ReviewDirectory(shutil.copytree(RELEASED_DIRECTORY, tmp_path / "out")) as directory:
        records = sorted(directory.records.values(), key=lambda record: record.image_path)
        for record in records:
            directory.save_record(record)
    assert read_files(directory.path) == read_files(RELEASED_DIRECTORY)

    ct_record, image_record = records
    assert [annotation.role for annotation in ct_record.reading.annotations] == ["lesion", "rejected", "lesion"]
    assert (ct_record.reading.is_complete, ct_record.reading.patient_id) == (True, "phantom-7")
    assert (len(ct_record.undo_stack), len(ct_record.staged_labels_hashes)) == (4, 1)
    assert [reading.annotations[0].role for reading in image_record.redo_stack] == ["ignore"]


def test_released_directory_resumes_with_its_decisions_and_history(start_review, tmp_path):
    shutil.copytree(RELEASED_DIRECTORY, tmp_path / "out")
    review = start_review(write_series(tmp_path / "ct"))
    decisions = {(item["kind"], item["name"], item["role"]) for item in review.get_reading()["items"] if item["role"]}
    assert decisions == {
        ("finding", "round spot", "lesion"),
        ("finding", "bright spot", "rejected"),
        ("mark", "round spot", "lesion"),
    }

    # Equal labels must give the hash that 23a76d9 recorded, or staging would report a conflict with its own reading.
    record = next(record for record in review.directory.records.values() if record.reading.is_complete)
    (case,) = build_cases(build_case_rows([record]), window=WINDOW)
    assert (case.id, (case.labels_hash,)) == (record.case_id, record.staged_labels_hashes)
    assert not review.post_edit("undo")["full"]
