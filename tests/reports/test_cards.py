import math
import re
from copy import replace
from pathlib import Path

import numpy as np
import pytest
from pydantic import TypeAdapter

from easylens.asking.prompts import Completion
from easylens.asking.reply import ModelAnswer, Reply
from easylens.imaging import Study, read_study
from easylens.imaging.geometry import Geometry
from easylens.imaging.shapes import Ellipsoid
from easylens.lens import Lens
from easylens.measurement.lesions import measure_lesion
from easylens.results.boxes import FULL_FRAME
from easylens.results.study_findings import SimilarCase
from easylens.studies import scan_study
from easylens_indexer.cases import read_cases
from easylens_indexer.cases.lookup import CaseSource
from easylens_reports import contours, multiplanar_views, overlays
from easylens_reports.scan_page import Section, build_reply_section, build_study_section, write_report
from spot_studies import SHORT_LESION_CENTER_MM, WINDOW, write_series
from spots import spot_image

ROTATED_STEPS = np.array([[0, 0, 1.5], [np.sin(0.3), np.cos(0.3), 0], [np.cos(0.3), -np.sin(0.3), 0]])


@pytest.mark.parametrize("steps", [np.eye(3)[::-1], -np.eye(3), ROTATED_STEPS])
def test_sample_planes_uses_patient_axes_for_any_stored_orientation(steps):
    center = np.array([5.0, -7.0, 90.0])
    geometry = Geometry.from_regular_grid(center - 20 * steps.sum(0), steps, (41, 41, 41))
    positions = geometry.origins[0] + np.moveaxis(np.indices(geometry.shape), 0, -1) @ steps
    study = Study(Path("ramp"), (positions - center) @ [1, 10, 100], "lung", geometry)

    axial, coronal, sagittal = multiplanar_views.sample_planes(
        study, multiplanar_views.locate_position(study, tuple(center)), 19.2, (1, 0, 0)
    )
    assert (axial.edges, coronal.edges, sagittal.edges) == ("RLAP", "RLSI", "APSI")
    for plane, gradient_per_mm in ((axial, (10, 1)), (coronal, (-100, 1)), (sagittal, (-100, 10))):
        assert [np.diff(plane.values, axis=axis).mean() / 0.1 for axis in (0, 1)] == pytest.approx(
            gradient_per_mm, abs=0.01
        )
    assert (axial.values.mean(), coronal.values.mean()) == pytest.approx((100, 0), abs=0.01)


def test_sample_planes_returns_nan_outside_study(tmp_path):
    study = read_study(write_series(tmp_path / "ct"), WINDOW)
    axial, coronal, _ = multiplanar_views.sample_planes(study, multiplanar_views.SlicePoint(11, 0, 48), 48)
    assert np.isnan(axial.values[:, :96]).all()
    assert np.isfinite(axial.values[:, 96:]).all()
    assert np.isnan(coronal.values[:90]).all()


def test_sample_planes_returns_one_rgb_plane_for_color_image():
    study = Study(Path("spot"), np.asarray(spot_image(1, spots=[(0.25, 0.75)], colour=(255, 0, 0))[0])[None])
    (plane,) = multiplanar_views.sample_planes(study, multiplanar_views.SlicePoint(0, 24, 72), 48)
    assert (plane.render_image(study).getpixel((96, 96)), plane.edges) == ((255, 0, 0), "")


def test_render_heat_map_leaves_lesion_free_image_nearly_unchanged(tiny_bank):
    images = [spot_image(901, spots=[(0.28, 0.72)])[0], *(spot_image(seed)[0] for seed in range(902, 907))]
    with Lens.open(tiny_bank(), false_alarm_rate=0.001) as lens:
        scans = list(lens.scan(images))
    lesion_difference, *normal_differences = (
        abs(
            np.asarray(overlays.render_heat_map(image, scan, FULL_FRAME), int) - overlays.resize_for_report(image)
        ).max()
        for image, scan in zip(images, scans, strict=True)
    )
    assert lesion_difference > 100
    assert max(normal_differences) < 25


def test_build_study_section_renders_thumbnails_only_for_referenced_cases(tiny_bank, tmp_path):
    named, unnamed = (write_series(tmp_path / name, seed) for name, seed in (("named", 8), ("unnamed", 9)))
    (tmp_path / "cases.csv").write_text(f"image,mask\n{named},\n{unnamed},")
    cases = read_cases(tmp_path / "cases.csv", window=WINDOW)
    similar = (
        SimilarCase("lesion", 0.91, 4.0, f"{cases[0].id:016x}", SHORT_LESION_CENTER_MM),
        SimilarCase("look_alike", 0.4, None, "0" * 16, None),
    )
    with Lens.open(tiny_bank()) as lens:
        encoder = lens.encoder()
        result = scan_study(lens, read_study(write_series(tmp_path / "ct"), WINDOW), encoder)
        result = replace(result, findings=[replace(finding, similar=similar) for finding in result.findings])
        section = build_study_section(
            "ct", result, {}, lens, encoder, {case.id: CaseSource(case.source, None, WINDOW) for case in cases}
        )
    assert TypeAdapter(Section).validate_json(TypeAdapter(Section).dump_json(section)) == section

    write_report(tmp_path / "report.html", "Title", "", [section])
    page = (tmp_path / "report.html").read_text()
    cards = re.findall('<article class="card finding".*?</article>', page, re.S)
    assert len(cards) == len(result.findings) == 2
    assert any("slice 10 · instance 90" in card for card in cards)
    for card in cards:
        assert re.findall(r'alt="(\w+)', card) == ["Axial", "Coronal", "Sagittal", "Axial"]
        assert "Similarity 0.91, 4.0 mm" in card
        assert "hard negatives" in card
        assert f"{tmp_path.name}/named" in card
        assert re.search(r"size [\d.]+ x [\d.]+ mm · volume \d+ mm³ · mean intensity \d+ HU", card)
        assert (card.count('class="outline"') >= 3, card.count('class="long-axis"')) == (True, 1)
    candidate_labels = re.findall(r'"card candidate">\s*<h3>(\w+)', page)
    assert candidate_labels == [row[0] for row in section.tables[1].rows] == ["C1", "C2", "C3", "C4", "C5"]


def test_build_reply_section_shows_prompt_and_marks_conflict(tiny_bank, tmp_path):
    with Lens.open(tiny_bank()) as lens:
        result = scan_study(lens, read_study(write_series(tmp_path / "ct"), WINDOW))
    denial, prompt_text = ModelAnswer("No.", [[], []], 0), "Findings:\n<b>two</b>"
    reply = Reply.from_model_answer(
        "Is there a bright spot?", prompt_text, result, [3, 10], denial, Completion("Yes."), ["bright spot"]
    )
    write_report(tmp_path / "report.html", "Title", "", [build_reply_section("ct", reply, {})])
    page = (tmp_path / "report.html").read_text()
    assert re.findall('class="card conflicting"><h3>(.*?)</h3><p>(.{24})', page) == [
        ("With the lens", "[This answer contradicts")
    ]
    assert "&gt; Findings:\n&gt; &lt;b&gt;two&lt;/b&gt;" in page
    assert "The bank flagged" in page


@pytest.mark.parametrize("steps", [np.diag([1.0, 0.5, 0.8])[:, ::-1], ROTATED_STEPS])
def test_build_plane_overlay_draws_mask_and_long_axis_to_scale(steps):
    geometry = Geometry.from_regular_grid(np.zeros(3), steps, (21, 61, 61))
    study = Study(Path("blank"), np.zeros(geometry.shape, np.int16), "lung", geometry)
    region = Ellipsoid(tuple(np.array([10, 30, 30]) @ steps), (10, 5, 4)).draw(study)
    finding = measure_lesion(study, region, None, name="", score=1)
    center = multiplanar_views.compute_view_center(study, finding)
    axial, coronal, sagittal = (
        contours.build_plane_overlay(plane, finding) for plane in multiplanar_views.sample_planes(study, center, 40)
    )
    for overlay, expected_extent_mm in ((axial, (20, 10)), (coronal, (20, 8)), (sagittal, (10, 8))):
        (outline,) = np.array(overlay.outlines) * 40
        assert np.ptp(outline, axis=0) == pytest.approx(expected_extent_mm, abs=1.5)
        assert (outline.min(0) + outline.max(0)) / 2 == pytest.approx((20, 20), abs=0.5)
    assert 40 * math.dist(*axial.long_axis) == pytest.approx(finding.diameter_mm, abs=0.1)
    assert coronal.long_axis == sagittal.long_axis == []
    shifted_plane, *_ = multiplanar_views.sample_planes(study, center, 40, (2, 0, 0))
    assert contours.build_plane_overlay(shifted_plane, finding).long_axis == []
