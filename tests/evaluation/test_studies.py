"""Matching of a study's detections to its reference lesions."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from easylens.imaging import Study
from easylens.imaging.geometry import Geometry
from easylens.measurement.lesions import measure_lesion
from easylens.results.study_findings import StudyFinding
from easylens.results.study_scan import StudyScan
from easylens_evaluation import studies

SHAPE = (3, 40, 40)
STUDY = Study(
    Path("ct"), np.zeros(SHAPE, np.uint8), None, Geometry.from_regular_grid(np.zeros(3), np.eye(3)[::-1], SHAPE)
)


def make_detection(name, score, column):
    box = (column, 10, column + 1, 11)
    return StudyFinding(name, score, None, 1, (1,), box, box, STUDY.position_mm(1, column + 0.5, 10.5), None)


@pytest.fixture
def match_detections(monkeypatch):
    """A function that matches detections to two 3-pixel nodules, at columns 10 and 16."""
    monkeypatch.setattr(studies, "is_whole_study", lambda case: True)
    mask = np.zeros(SHAPE[1:], bool)
    mask[9:12, 9:12] = mask[9:12, 15:18] = True
    labels = SimpleNamespace(lesions={"nodule": {1: mask}}, ignore={})
    case = SimpleNamespace(read_for=("nodule", "cyst"))

    def match(detections, bank_findings=("nodule", "cyst")):
        result = StudyScan(study=STUDY, bank_version=1, status="flagged", findings=detections)
        matched = studies.match_study(result, case, labels, bank_findings)
        return [lesion.score for lesion in matched.lesions], matched.false_positive_scores

    return match


def test_match_study_counts_duplicate_as_neither_hit_nor_false_positive(match_detections):
    detections = [make_detection("nodule", 3, 11), make_detection("nodule", 2, 10), make_detection("nodule", 1, 35)]
    assert match_detections(detections) == ([3, None], [1])


def test_match_study_requires_center_within_radius_of_drawn_lesion(match_detections):
    assert match_detections([make_detection("nodule", 3, 18), make_detection("nodule", 2, 9)]) == ([2, None], [3])


def test_match_study_scores_outlined_lesion_by_overlap(monkeypatch):
    monkeypatch.setattr(studies, "is_whole_study", lambda case: True)
    reference, tip, elsewhere = np.zeros((3, *SHAPE[1:]), bool)
    reference[5:35, 5:9] = reference[5:9, 5:35] = reference[31:35, 5:35] = True  # a "C" of 328 pixels
    tip[31:35, 25:40] = True  # 60 pixels, of which 40 overlap
    elsewhere[18:22, 14:19] = True  # 20 pixels, at the reference's centroid
    findings = [
        measure_lesion(STUDY, {1: plane}, None, name="", score=score) for plane, score in ((elsewhere, 3), (tip, 2))
    ]
    result = StudyScan(study=STUDY, bank_version=1, status="flagged", findings=findings)
    labels = SimpleNamespace(lesions={"": {1: reference}}, ignore={})
    matched = studies.match_study(result, SimpleNamespace(read_for=()), labels, [""])
    (lesion,) = matched.lesions
    assert (lesion.score, matched.false_positive_scores) == (2, [3])
    assert (lesion.dice, lesion.volume_error, matched.dice) == pytest.approx((80 / 388, 268 / 328, 80 / 408))


def test_match_study_counts_wrong_name_as_false_positive(match_detections):
    assert match_detections([make_detection("cyst", 3, 10)]) == ([None, None], [3])


def test_match_study_accepts_any_name_for_lesion_that_bank_does_not_name(match_detections):
    assert match_detections([make_detection("cyst", 3, 10)], bank_findings=("cyst",)) == ([3, None], [])
