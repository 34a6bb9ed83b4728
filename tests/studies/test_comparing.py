"""Comparison of two scans of a phantom, through Python, the command line, the review page and the study service."""

import base64
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pydicom
import pytest
from highdicom.sr import MeasurementReport
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect, sync_playwright

from easylens import InputError, compare_studies, read_study, scan_study
from easylens.asking.findings_prompt import build_findings_prompt
from easylens.asking.findings_section import format_findings_section
from easylens.claims.checking import check_answer
from easylens.comparison.pairing import register_pair
from easylens.comparison.volume_change import measure_volume_change
from easylens.imaging import Study
from easylens.imaging.geometry import Geometry
from easylens.measurement.prompted import measure_lesion_at
from easylens.results.schema import build_comparison_record, dump_study_scan, load_study_scan
from easylens_cli.main import main
from easylens_cli.phantoms import generate_phantom_study
from lesion_phantoms import build_study, draw_ellipsoid
from review_client import InProcessReview
from scan_pairs import DIAMETERS_MM, SHIFT_MM, draw_pair, map_to_current, write_dicom, write_nifti
from service_nodes import Node, zip_directory

INTERVAL_DAYS = 182


@pytest.fixture(scope="module")
def phantom_pair():
    return draw_pair(200)


@pytest.fixture(scope="module")
def paths(phantom_pair, tmp_path_factory):
    directory, (prior, current, _) = tmp_path_factory.mktemp("pair"), phantom_pair
    return (
        write_dicom(directory / "prior", prior, StudyDate="20240101"),
        write_dicom(directory / "current", current, SHIFT_MM, StudyDate="20240701", PatientID=" p1"),
    )


@pytest.fixture(scope="module")
def scans(lens, encoder, paths):
    return [scan_study(lens, read_study(path), encoder) for path in paths]


@pytest.fixture(scope="module")
def comparison(lens, scans):
    return compare_studies(lens, *scans)


def find_lesion(comparison, center_mm):
    (lesion,) = (
        lesion
        for lesion in comparison.lesions
        if lesion.prior_position_mm and np.linalg.norm(np.subtract(lesion.prior_position_mm, center_mm)) < 3
    )
    return lesion


def test_compare_studies_classifies_and_locates_each_change(comparison, phantom_pair):
    assert [lesion.change for lesion in comparison.lesions] == list(DIAMETERS_MM)
    for change, center_mm in phantom_pair[2].items():
        lesion, (prior_mm, current_mm) = find_lesion(comparison, center_mm), DIAMETERS_MM[change]
        assert (lesion.change, lesion.prior is None, lesion.current is None) == (change, not prior_mm, not current_mm)
        assert np.linalg.norm(lesion.current_position_mm - map_to_current(center_mm)) < 2
        if prior_mm and current_mm:
            assert 1 + lesion.volume_change_percent / 100 == pytest.approx((current_mm / prior_mm) ** 3, rel=0.15)
            assert (abs(lesion.volume_change_percent) > lesion.repeatability_percent) == (change != "stable")


def test_compare_studies_gives_doubling_time_only_for_change(comparison):
    days = {lesion.change: lesion.doubling_time_days for lesion in comparison.lesions}
    assert comparison.interval_days == INTERVAL_DAYS
    grown = comparison.lesions[1]
    assert grown.prior.volume_mm3 * 2 ** (INTERVAL_DAYS / days["grown"]) == pytest.approx(
        grown.current.volume_mm3, rel=1e-3
    )
    assert days["shrunk"] < 0
    assert days["new"] is days["stable"] is days["resolved"] is None


def test_compare_studies_finds_lesions_that_one_scan_did_not_detect(lens, scans, comparison):
    missed = replace(scans[0], status="not_flagged", findings=[], candidates=[])
    changes = [lesion.change for lesion in compare_studies(lens, missed, scans[1]).lesions]
    assert changes == [lesion.change for lesion in comparison.lesions if lesion.current]


def test_compare_studies_keeps_ids_of_prior_scan(comparison, scans):
    assert {lesion.id for lesion in comparison.lesions if lesion.prior} == {finding.id for finding in scans[0].findings}
    assert len({lesion.id for lesion in comparison.lesions}) == len(DIAMETERS_MM)


def test_compare_studies_marks_lesions_beyond_shorter_scan(lens, encoder, scans, phantom_pair, tmp_path):
    _, current, centers = phantom_pair
    highest_mm = max((center for change, center in centers.items() if change != "new"), key=lambda center: center[2])
    short = read_study(write_nifti(tmp_path / "short.nii", current[: int(highest_mm[2] / 1.5) - 5], SHIFT_MM))
    comparison = compare_studies(lens, scans[0], short, encoder)
    lesion = find_lesion(comparison, highest_mm)
    assert (lesion.change, lesion.current_position_mm, comparison.interval_days) == ("not_comparable", None, None)
    assert "cover" in lesion.reason


def test_compare_studies_refuses_other_anatomy(lens, scans, tmp_path):
    other = read_study(write_nifti(tmp_path / "other.nii", generate_phantom_study(201, 2).voxels))
    with pytest.raises(InputError, match=r"anatomy of .*prior and .*other\.nii doesn't register"):
        compare_studies(lens, scans[0], other)


def test_register_pair_refuses_other_patient_id_unless_overridden(paths):
    prior, current = map(read_study, paths)
    current.patient = "Secret-id"
    with pytest.raises(InputError, match="different patient ids") as error_info:
        register_pair(prior, current)
    assert "Secret" not in str(error_info.value)
    position_mm = np.array([70.0, 10.0, 35.0])
    mapped_mm = register_pair(prior, current, same_patient=True).map_to_current(position_mm)
    assert np.linalg.norm(mapped_mm - map_to_current(position_mm)) < 2


def test_compare_studies_refuses_swapped_dates_and_single_image(lens, scans):
    with pytest.raises(InputError, match=r"from 2024-07-01.*Swap them"):
        compare_studies(lens, *scans[::-1])
    with pytest.raises(InputError, match=r"a\.png can't be compared"):
        compare_studies(lens, Study(Path("a.png"), np.zeros((1, 64, 64), np.uint8)), scans[1])


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.floats(6, 16), st.sampled_from([1, 2, 4]), st.sampled_from([1 / 1.6, 1, 1.6]), st.sampled_from([1, -1]))
def test_measure_volume_change_is_independent_of_slice_spacing(diameter_mm, slice_mm, ratio, sign):
    def draw_scan(radius_mm, thickness):
        coverage = draw_ellipsoid((48, 48, 48), (1, 1, 1), (23.3, 24, 24), [radius_mm] * 3).astype(np.float32)
        values = -300 + sign * 500 * (coverage.reshape(-1, thickness, 48, 48).mean(1) - 0.5)
        layout = build_study(values, (thickness, 1, 1))
        origins = layout.geometry.origins + layout.geometry.normal * (thickness - 1) / 2
        study = Study(layout.path, values, layout.window, Geometry(origins, layout.geometry.steps, values.shape))
        center = ((23.3 - (thickness - 1) / 2) / thickness, 24, 24)
        return study, measure_lesion_at(None, study, center, 2.3 * radius_mm, name="")

    studies, findings = zip(
        draw_scan(diameter_mm / 2, 1), draw_scan(diameter_mm / 2 * ratio ** (1 / 3), slice_mm), strict=True
    )
    change = measure_volume_change(studies, findings, (np.array(findings[0].position_mm),) * 2, np.eye(3))
    assert change.log_ratio == pytest.approx(np.log(ratio), abs=0.2)
    assert (abs(change.log_ratio) > change.log_repeatability) == (ratio != 1)


def test_compared_scan_states_changes_and_checks_them_after_saving(comparison):
    scan = load_study_scan(json.loads(json.dumps(dump_study_scan(comparison.current))))
    prompt = build_findings_prompt("Has any nodule grown?", scan, [0])
    for text in (prompt, format_findings_section(scan)):
        assert all(words in text for words in ("is new", "has grown, by", "has shrunk", "has resolved", "is stable"))
    assert check_answer("Is there a new nodule?", "No.", scan).verdict == "contradicts"
    assert check_answer("Is there a new nodule?", "Yes.", scan).verdict == "no_conflict"


def run_command(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        main(list(map(str, arguments)))
    return json.loads(capsys.readouterr().out)


def test_compare_command_writes_json_report_and_tracked_reports(study_bank, paths, comparison, tmp_path, capsys):
    outputs = "--json", "--report", tmp_path / "r.html", "--export", tmp_path / "out"
    record = run_command(capsys, "compare", *paths, "--bank", study_bank, *outputs)
    assert record.items() >= build_comparison_record(comparison).model_dump(mode="json").items()
    page = (tmp_path / "r.html").read_text()
    assert page.count("Prior, 2024-01-01") == page.count("Current, 2024-07-01") == len(DIAMETERS_MM)

    def read_tracking_uids(name):
        (path,) = tmp_path.glob(f"out/{name}-*/sr.dcm")
        groups = MeasurementReport.from_sequence([pydicom.dcmread(path)]).get_volumetric_roi_measurement_groups()
        return [group.tracking_uid for group in groups]

    uids = {name: read_tracking_uids(name) for name in ("prior", "current")}
    shared = [lesion for lesion in record["lesions"] if lesion["prior"] and lesion["current"]]
    assert len(set(uids["prior"]) & set(uids["current"])) == len(shared) == 3
    for lesion in shared:
        assert uids["prior"][lesion["prior"]["rank"] - 1] == uids["current"][lesion["current"]["rank"] - 1]


def test_ask_command_gives_model_changes_since_prior(study_bank, paths, capsys):
    arguments = "--prior", paths[0], "--bank", study_bank, "--json", "--max-new-tokens", 2, "--slices", 1
    record = run_command(capsys, "ask", paths[1], "Is there a new nodule?", *arguments)
    assert "is new" in record["prompt_text"]
    assert [lesion["change"] for lesion in record["lesions"]] == list(DIAMETERS_MM)


def test_review_page_shows_prior_planes_at_matching_position(study_bank, source, paths, phantom_pair, tmp_path):
    priors = {str(paths[1]): str(paths[0])}
    review = InProcessReview(study_bank, source, tmp_path / "review", paths[1:], window=None, priors=priors)
    try:
        slice_index, row, column = read_study(paths[1]).geometry.positions_to_voxels(
            map_to_current(phantom_pair[2]["resolved"])
        )
        query = {"slice": slice_index, "x": column + 0.5, "y": row + 0.5, "span": 4, "offsets": "0,0,0"}
        levels = [
            np.frombuffer(
                base64.b64decode(review.get(f"studies/0/{route}", **query, **extra)["planes"][0]["values"]), "<f4"
            ).mean()
            for route, extra in (("prior-planes", {"diameter": 10}), ("planes", {}))
        ]
        assert levels[0] > 170 > 120 > levels[1]
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.goto(review.url)
            expect(page.locator("#prior-planes .corner.top").first).to_have_text("Prior axial", timeout=60_000)
            expect(page.locator("#planes canvas")).to_have_count(3, timeout=60_000)
    finally:
        review.close()


def test_study_service_compares_with_prior_job(study_bank, paths, comparison, tmp_path):
    with Node(study_bank, tmp_path / "node") as node:
        node.wait_until_ready()
        prior = node.scan_upload(zip_directory(paths[0]))
        result = node.scan_upload(zip_directory(paths[1]), prior=prior["id"])["result"]
        assert prior["result"]["lesions"] is None
        assert result["lesions"] == build_comparison_record(comparison).model_dump(mode="json")["lesions"]
        assert node.client.post("/v1/studies", content=b"x", params={"prior": "0" * 32}).status_code == 404
