"""Access control, and the API's slice, similar case and export routes."""

import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread

from easylens.errors import InputError
from easylens.export.exporting import open_destination
from easylens.imaging import read_study
from easylens.results.study_findings import SimilarCase
from easylens_indexer import updating
from easylens_indexer.cases import read_cases
from easylens_review.server import ReviewServer
from spot_studies import SHORT_LESION_CENTER_MM, WINDOW, write_series


def test_server_requires_token_loopback_host_and_same_origin(start_review, ct_directory):
    review = start_review(ct_directory)
    http, (root, token, _) = review.http, review.url.rsplit("/", 2)
    assert root.startswith("http://127.0.0.1:")
    for path in ("/", "/api/session", "/main.js", f"/{token[:-1]}/api/session", f"/{token}x/", "/é/"):
        assert http.get(root + path).status_code == 403
    for headers in (
        {"Host": "example.org"},
        {"Host": "localhost.example.org"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
    ):
        assert http.get("session", headers=headers).status_code == 403
        assert http.post("stage", json={}, headers=headers).status_code == 403
    assert review.get("session")["teaching"]["state"] == "idle"

    page = http.get(
        review.url, headers={"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    )  # as through an SSH tunnel
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert (page.status_code, page.headers["Cache-Control"]) == (200, "no-store")
    with pytest.raises(InputError, match="--port"):
        ReviewServer(int(root.rpartition(":")[2]))


def test_malformed_requests_return_error_messages(start_review, ct_directory):
    http = start_review(ct_directory).http
    assert http.post("studies/0/edits", content=b"x" * 20_000).status_code == 413
    for response in (
        http.post("studies/0/edits", content=b"[1"),
        http.post("studies/0/edits", json={"revision": 0}),
        http.post("studies/0/export", json={}),
        http.get("studies/0/slices/12"),
        http.get("studies/5/slices/0"),
        http.get("studies/0/planes?slice=nan&x=1&y=1&span=48&offsets=0,0,0"),
    ):
        assert response.status_code in (400, 409)
        assert response.json()["error"]


def test_slice_route_returns_unwindowed_values(start_review, ct_directory, tmp_path):
    float_values = read_study(ct_directory, WINDOW).get_values(10) + 0.25
    Image.fromarray(float_values).save(tmp_path / "fractions.tif")
    review = start_review(ct_directory, tmp_path / "fractions.tif")
    for path, expected_value in (("studies/0/slices/10", 155), ("studies/1/slices/0", 155.25)):
        response = review.http.get(path)
        assert np.frombuffer(response.content, response.headers["Value-Type"]).reshape(96, 96)[21, 69] == expected_value
    study = review.get("studies/0")
    assert (study["slices"][10], study["edges"], study["windows"]["Bank's"]) == (
        "slice 10 · instance 90",
        "RLAP",
        [-100, 155],
    )
    assert "Secret" not in str(study) + str(review.get_reading()) + str(review.get("session"))


def test_similar_route_returns_thumbnails_and_omits_withdrawn_cases(start_review, ct_directory, model_source, tmp_path):
    other = write_series(tmp_path / "other", 8, "P8")
    (path := tmp_path / "bank.csv").write_text(
        f"image,finding,x_mm,y_mm,z_mm,diameter_mm\n{other},bright spot,14.3,-19.7,120,4"
    )
    (case,) = read_cases(path, window=WINDOW)
    similar = [
        SimilarCase("lesion", 0.9, 4.0, f"{case.id:016x}", SHORT_LESION_CENTER_MM),
        SimilarCase("look_alike", 0.5, None, "0" * 16, SHORT_LESION_CENTER_MM),
    ]
    review = start_review(ct_directory, cases=[path], similar=similar)
    updating.add(review.bank, [case], model_source)

    [lesion], [hard_negative] = review.poll_until("studies/0/similar/proposal-0", lambda view: not view["pending"])[
        "groups"
    ].values()
    assert (lesion["caption"], lesion["picture"]["edges"], hard_negative["picture"]) == (
        "Similarity 0.90, 4.0 mm",
        "RLAP",
        None,
    )
    assert (lesion["case"], hard_negative["case"]) == (f"{tmp_path.name}/other", f"case id {'0' * 16}")
    updating.remove(review.bank, patient="P8")
    assert list(review.get("studies/0/similar/proposal-0")["groups"].values()) == [[hard_negative]]


def test_export_contains_only_accepted_lesions(start_review, ct_directory):
    exported_results = []
    review = start_review(ct_directory, export=lambda result, *_: exported_results.append(result))
    review.post_edit("judge", item=review.find_finding_id(3), name="kept")
    assert "has 1 left" in review.post("studies/0/export", 400)["error"]
    review.post_edit("judge", item=review.find_finding_id(10), role="rejected")
    review.post_edit("add", slice=7, x=20.5, y=40.5, diameter=3)
    review.post("studies/0/export")
    kept, added = exported_results[0].findings
    assert (kept.name, kept.slices, exported_results[0].candidates) == ("kept", (2, 3, 4), [])
    assert (added.position_mm, added.instance) == (pytest.approx((-10, -10, 114), abs=0.5), 93)
    assert added.diameter_mm == pytest.approx(3, abs=0.5)  # within a pixel
    assert added.volume_mm3 == sum(plane.sum() for plane in added.region.values()) * 0.5 * 0.5 * 2
    view = review.get("studies/0/measurements/annotation-2")
    assert view["measurements"][0] == f"size {added.diameter_mm} x {added.short_axis_mm} mm"
    assert (list(view["outlines"]), view["key_slice"]) == (list(map(str, added.slices)), 7)
    assert added.region[7][40, 20]
    assert exported_results[0].study.instances == read_study(ct_directory, WINDOW).instances

    review.post_edit("judge", item=review.find_finding_id(3), diameter=10)
    review.post("studies/0/export")
    assert max(plane.sum() for plane in exported_results[1].findings[0].region.values()) == pytest.approx(
        np.pi * 10**2, rel=0.1
    )


def test_export_follows_decisions_and_supersedes_previous_export(start_review, ct_directory, tmp_path):
    def export_study():
        output_directory = Path(review.post("studies/0/export")["message"].partition(" to ")[2])
        rows = csv.DictReader((output_directory / "findings.csv").read_text("utf-8-sig").splitlines())
        report = dcmread(output_directory / "sr.dcm")
        predecessor_uids = [
            document.ReferencedSeriesSequence[0].ReferencedSOPSequence[0].ReferencedSOPInstanceUID
            for document in report.get("PredecessorDocumentsSequence", [])
        ]
        return next(rows), report.SOPInstanceUID, predecessor_uids

    exporter = open_destination(tmp_path / "exported").export
    review = start_review(ct_directory, export=exporter)
    for slice_index in (3, 10):
        review.post_edit("judge", item=review.find_finding_id(slice_index), role="rejected")
    row, first_uid, predecessor_uids = export_study()
    assert (row["status"], predecessor_uids) == ("not_flagged", [])

    review = start_review(ct_directory, export=exporter)
    review.post_edit("add", slice=7, x=20.5, y=40.5, diameter=3)
    row, second_uid, predecessor_uids = export_study()
    assert (row["status"], predecessor_uids) == ("flagged", [first_uid])
    assert export_study()[1] == second_uid

    review.post_edit("undo")
    _, third_uid, predecessor_uids = export_study()
    assert (third_uid != first_uid, predecessor_uids) == (True, [second_uid])

    review.post_edit("judge", item=review.find_finding_id(3), role="ignore")
    row, *_ = export_study()
    assert (row["status"], "unsure: 1 location" in row["note"]) == ("flagged", True)
