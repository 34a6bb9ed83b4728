"""`scan` by whole studies: its record, the selection of series, a DICOMweb query and worker isolation."""

import subprocess
import sys
from pathlib import Path

import pytest
from pydicom import dcmread

from easylens.worker_process import WorkerProcess
from easylens_cli import scanning
from orthanc_server import open_authenticated_relay, run_orthanc
from service_nodes import create_killable_processor
from spot_studies import WINDOW, write_series

STUDY_FORMAT = "--json-format", "study", f"--window={WINDOW}"


def write_study_series(directory, number, study_uid="1.2.3", **attributes):
    for path in write_series(Path(directory, str(number))).iterdir():
        dataset = dcmread(path)
        dataset.update({"StudyInstanceUID": study_uid, "SeriesNumber": number, "StudyDate": "20260314"} | attributes)
        dataset.save_as(path)
    return Path(directory, str(number))


def test_scan_selects_suitable_series_and_explains_the_others(run_cli, bank):
    write_study_series("study", 1, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_study_series("study", 2)
    write_study_series("study", 3, ImageType=["DERIVED", "SECONDARY", "REFORMATTED"])
    write_study_series("study", 4, Modality="MR")
    write_study_series("study", 5, ImagePositionPatient=[0, 0, 0])
    record, alone = run_cli("scan", "study", "study/2", "--bank", bank, *STUDY_FORMAT).lines
    assert [series["status"] for series in record["series"]] == ["skipped", "flagged", *["skipped"] * 3]
    for sentence, cause in zip(record["unexamined"][-4:], ("localizer", "reformat", "MR", "one position"), strict=True):
        assert cause in sentence
    assert (record["study_uid"], record["study_date"], record["status"]) == ("1.2.3", "2026-03-14", "flagged")
    assert record["findings"] == alone["findings"]
    assert record["findings"][0]["series_uid"] == record["series"][1]["series_uid"] == record["series_uid"]


@pytest.mark.parametrize("attributes", [{"study_uid": "1.2.4"}, {"PatientID": "other"}])
def test_scan_never_merges_two_studies(run_cli, bank, attributes):
    write_study_series("mixed", 1)
    write_study_series("mixed", 2, **attributes)
    record = run_cli("scan", "mixed", "--bank", bank, *STUDY_FORMAT, code=1).json
    assert (record["status"], record["findings"]) == ("failed", [])
    assert "--series" in record["error"]


def test_scan_query_resumes_after_its_own_export(run_cli, bank):
    with run_orthanc() as orthanc, open_authenticated_relay(orthanc) as relay:
        orthanc.upload_series(write_study_series("march", 1))
        orthanc.upload_series(write_study_series("may", 1, "1.2.4", StudyDate="20260501"))
        options = "--bank", bank, *STUDY_FORMAT, "--journal", "night.sqlite", "--export", relay.url
        query = "--query", "Modality=CT", "--query"
        first_run = run_cli("scan", *query, "StudyDate=20260301-20260331", *options)
        second_run = run_cli("scan", *query, "StudyDate=20260301-", *options)
        assert "No study" in run_cli("scan", *query, "StudyDate=19990101", *options).err
        assert "YYYYMMDD" in run_cli("scan", *query, "StudyDate=2026-03-01", *options, code=1).err
        assert len(orthanc.download_instances("SR")) == 2
    assert (first_run.json["image"], first_run.json["status"]) == (f"{relay.url}/studies/1.2.3", "flagged")
    assert [record["study_uid"] for record in second_run.lines] == ["1.2.3", "1.2.4"]
    assert second_run.lines[0] == first_run.json
    assert "1 of 2 results" in second_run.err


def test_scan_continues_after_study_kills_its_worker(run_cli, bank, images, monkeypatch):
    monkeypatch.setattr(scanning, "WorkerProcess", WorkerProcess)
    monkeypatch.setattr(scanning, "_create_processor", create_killable_processor)
    Path("clear.png").rename("fatal.png")
    failed, scanned = run_cli("scan", "fatal.png", "spot.png", "--bank", bank, "--json-format", "study", code=1).lines
    assert (failed["status"], scanned["status"]) == ("failed", "flagged")
    assert "signal 9" in failed["error"]
    assert failed.keys() == scanned.keys()


def test_client_and_parent_processes_import_no_torch():
    modules = "easylens_cli.main, easylens_cli.remote_asking, easylens_cli.scanning, easylens_service.scan_only"
    script = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
