"""Merging slices into a study's result, its derived slices, and its serialization."""

import json
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from easylens import InputError
from easylens.detection.image.slice_merging import merge_slices
from easylens.export.nifti import write_heat_map
from easylens.imaging import Study
from easylens.imaging.geometry import Geometry
from easylens.measurement.lesions import measure_lesion
from easylens.measurement.segmentation import BoxPrompt
from easylens.measurement.segmenter import Segmenter
from easylens.results.boxes import FULL_FRAME, convert_to_source_box, resample_patch_grid
from easylens.results.image_scan import Finding, Scan, compute_patch_box
from easylens.results.schema import build_image_record, build_slice_record, dump_study_scan, load_study_scan
from easylens.results.study_findings import SimilarCase
from easylens.results.study_scan import StudyScan

GRID = (16, 16)
CROP = (0.25, 0.0, 0.75, 1.0)
SLICE_COUNT = 40


def make_finding(row, column, score=5.0, name="nodule"):
    box = compute_patch_box([row * 16 + column], GRID)
    return Finding(name, score, box, box, 0.001)


def make_result(findings, candidates=(), foreign=(), spacing=2.5, frame=FULL_FRAME):
    """Return the result for a study with 4 mm patches. `findings` and `candidates` are (slice, finding) pairs."""
    steps = np.array([[0, 0, spacing], [0, 1.0, 0], [1.0, 0, 0]])
    geometry = Geometry.from_regular_grid(np.array([10.0, 20, 30]), steps, (SLICE_COUNT, 64, 64))
    study = Study(Path("ct"), np.zeros(geometry.shape, np.uint8), None, geometry, patient="patient-7")
    scans = []
    for index in range(SLICE_COUNT):
        above = tuple(finding for slice_index, finding in findings if slice_index == index)
        below = tuple(candidate for slice_index, candidate in candidates if slice_index == index)
        status = "foreign" if index in foreign else "flagged" if above else "not_flagged"
        score = 99.0 if index in foreign else max((finding.score for finding in above + below), default=-index)
        heat = np.full(GRID, -SLICE_COUNT, np.float32)
        heat[3, 5] = score
        scans.append(Scan(1, status, score, make_finding(3, 5).box, above, below, SLICE_COUNT, False, heat))

    def measure_all(detections):
        measured = []
        for detection in detections:
            prompt = BoxPrompt(detection.slice, detection.slices, detection.box, detection.peak)
            mask = prompt.segment_lesion(study, Segmenter())
            measured.append(
                measure_lesion(
                    study, mask, None, name=detection.name, score=detection.score, peak=prompt.detection_peak
                )
            )
        return measured

    merged_findings, merged_candidates = map(measure_all, merge_slices(study, scans, frame, 5))
    return StudyScan(
        study=study,
        bank_version=1,
        status="flagged",
        findings=merged_findings,
        candidates=merged_candidates,
        frame=frame,
        grid=GRID,
        slice_scans=tuple(scans),
    )


def make_volume_result():
    """Return a result whose one finding, on slices 10 and 11, was detected in 3-D."""
    result = make_result([(10, make_finding(3, 5)), (11, make_finding(3, 5, 4))])
    finding = replace(result.findings[0], similar=(SimilarCase("lesion", 0.9, 6.0, "0" * 16, (1.0, 2.0, 3.0)),))
    return replace(result, findings=[finding], slice_scans=(), second_look=("nodule",))


@given(st.integers(1, 900), st.integers(1, 900), st.integers(0, 14 * 24 - 1))
def test_convert_to_source_box_returns_smallest_covering_box(width, height, patch_index):
    row, column = divmod(patch_index, 24)
    expected = column * width // 24, row * height // 14, -(-(column + 1) * width // 24), -(-(row + 1) * height // 14)
    assert convert_to_source_box(compute_patch_box([patch_index], (14, 24)), FULL_FRAME, (width, height)) == expected


def test_convert_to_source_box_follows_crop_and_clips_padding():
    assert convert_to_source_box((0, 0, 0.5, 0.25), CROP, (200, 100)) == (50, 0, 100, 25)
    padded = (0.0, -0.5, 1.0, 1.5)
    assert convert_to_source_box((0, 0.25, 0.5, 0.5), padded, (200, 100)) == (0, 0, 100, 50)
    assert convert_to_source_box((0, 0.875, 0.5, 1), padded, (200, 100)) == (0, 99, 100, 100)


def test_resample_patch_grid_aligns_with_source_boxes():
    resampled = resample_patch_grid(np.arange(256.0).reshape(GRID), CROP, (64, 128), -1)
    x0, y0, x1, y1 = convert_to_source_box(make_finding(3, 5).box, CROP, (128, 64))
    assert (resampled[y0:y1, x0:x1] == 53).all()
    assert (resampled == 53).sum() == 16
    assert (resampled[:, :32] == -1).all()
    assert (resampled[:, 32:96] >= 0).all()


def test_merge_slices_bridges_missed_slice():
    result = make_result([(10, make_finding(3, 5, 4)), (11, make_finding(3, 6, 7)), (13, make_finding(4, 6, 5))])
    (lesion,) = result.findings
    assert (lesion.slice, lesion.slices, lesion.score, lesion.box) == (11, (10, 11, 13), 7, (24, 12, 28, 16))
    assert lesion.position_mm == pytest.approx((35.5, 33.5, 58.33))  # the centroid of the three slices


@pytest.mark.parametrize(
    "other", [(14, make_finding(3, 5, 9)), (11, make_finding(3, 9, 9)), (11, make_finding(3, 5, 9, "cyst"))]
)
def test_merge_slices_separates_distant_or_differently_named_lesions(other):
    assert [finding.score for finding in make_result([(10, make_finding(3, 5)), other]).findings] == [9, 5]


def test_merge_slices_joins_only_adjacent_thick_slices():
    result = make_result([(10, make_finding(3, 5)), (11, make_finding(3, 5)), (13, make_finding(3, 5, 4))], spacing=8)
    assert [finding.slices for finding in result.findings] == [(10, 11), (13,)]


def test_merge_slices_drops_candidates_adjacent_to_finding():
    candidates = [(11, make_finding(3, 5, 3)), (20, make_finding(9, 9, 1)), (21, make_finding(9, 9, 2))]
    result = make_result([(10, make_finding(3, 5))], candidates)
    assert [(candidate.slice, candidate.slices) for candidate in result.candidates] == [(21, (20, 21))]


def test_key_slices_covers_each_lesion_first_and_foreign_slices_last():
    large_lesion = [(index, make_finding(3, 5, index)) for index in range(20, 26)]
    result = make_result([(5, make_finding(9, 9, 4)), *large_lesion], [(33, make_finding(1, 1, 2))], foreign=[0, 39])
    assert result.key_slices(2) == [5, 25]
    assert result.key_slices(9) == [1, 5, 20, 21, 22, 23, 24, 25, 33]
    assert result.key_slices(38) == list(range(1, 39))


@pytest.mark.parametrize("frame", [FULL_FRAME, CROP])
def test_write_heat_map_peaks_at_finding_position(tmp_path, frame):
    result = make_result([(10, make_finding(3, 5))], foreign=[0], frame=frame)
    write_heat_map(tmp_path / "heat.nii", result)
    heat = nibabel.load(tmp_path / "heat.nii")
    peak_index = np.argwhere(heat.get_fdata() == heat.get_fdata().max()).mean(0)
    position = nibabel.affines.apply_affine(heat.affine, peak_index) * (-1, -1, 1)
    assert position == pytest.approx(result.findings[0].position_mm)


def test_scans_derives_slices_from_volume_findings():
    result = make_volume_result()
    assert [index for index, scan in enumerate(result.scans) if scan.flagged] == [10, 11]
    assert (result.scans[10].score, result.scans[10].heat[3, 5], result.scans[9].status) == (5, 5, "not_flagged")
    assert not any(scan.flagged for scan in replace(result, findings=[]).scans)


@pytest.mark.parametrize("result", [make_volume_result(), make_result([(10, make_finding(3, 5))], foreign=[0])])
def test_load_study_scan_restores_records_without_pixels(result):
    text = json.dumps(dump_study_scan(result))
    loaded = load_study_scan(json.loads(text))
    for index in range(SLICE_COUNT):
        assert build_slice_record(loaded, index) == build_slice_record(result, index)
        assert np.array_equal(loaded.scans[index].heat, result.scans[index].heat)
    assert np.array_equal(loaded.findings[0].region[10], result.findings[0].region[10])
    assert "patient-7" not in text
    with pytest.raises(InputError, match="without pixels"):
        loaded.study.image(0)
    assert load_study_scan(json.loads(text), result.study).study is result.study


def test_records_keep_released_keys():
    result = make_volume_result()
    slice_record, image_record = build_slice_record(result, 10), build_image_record(result.scans[10])
    image_keys = {"bank_version", "status", "flagged", "score", "peak", "study_size", "extrapolated", "unseen"}
    image_keys |= {"window_verified", "findings", "candidates", "set_aside", "known_sizes", "edited_patches"}
    finding_keys = {"name", "score", "chance", "box", "peak", "cue"}
    study_finding_keys = finding_keys | {"rank", "slice", "slices", "position_mm", "diameter_mm", "side", "instance"}
    study_finding_keys |= {"outline", "false_findings", "similar"}
    study_finding_keys |= {"short_axis_mm", "volume_mm3", "mean_intensity", "long_axis", "id"}
    (study_finding,) = slice_record["study_findings"]
    assert image_record.keys() == image_keys
    assert image_record["findings"][0].keys() == finding_keys
    assert slice_record.keys() == image_keys | {
        "slice",
        "second_look",
        "unexamined",
        "study_findings",
        "study_candidates",
    }
    assert slice_record["findings"][0].keys() == finding_keys | {"position_mm"}
    assert study_finding.keys() == study_finding_keys
    assert study_finding["similar"][0].keys() == {"kind", "similarity", "diameter_mm", "case", "position_mm"}
