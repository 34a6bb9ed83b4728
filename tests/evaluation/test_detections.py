"""Image-level detection metrics, on synthetic heat maps."""

from types import SimpleNamespace

import numpy as np
import pytest

from easylens.results.image_scan import Finding, Scan, compute_patch_box
from easylens.settings import Settings
from easylens_evaluation.images import EvaluationImage
from easylens_evaluation.metrics.bank import ScoredImage, compute_bank_metrics, select_worst_errors
from easylens_evaluation.metrics.detection import STUDY_SIZES, score_detection
from easylens_indexer.cases import LabeledImage

GRID, FULL_FRAME = (8, 8), (0, 0, 1, 1)


def make_mask(*patches):
    """Return an 80x160 mask with one pixel set in each of `patches`."""
    mask = np.zeros((80, 160), bool)
    for patch in patches:
        mask[patch // 8 * 10 + 9, patch % 8 * 20] = True
    return mask


def make_detection(scores, lesions=(), ignore=(), frame=FULL_FRAME, unannotated_names=()):
    """Score a heat map whose threshold is 2 for a study of 1 image, 4 for 85 and 6 for 300."""
    heat = np.zeros(64, np.float32)
    heat[list(scores)] = list(scores.values())

    def make_scan(size, threshold):
        boxes = {compute_patch_box([patch], GRID): score for patch, score in scores.items() if score > threshold}
        findings = tuple(Finding("spot", score, box, box, None) for box, score in boxes.items())
        status = "flagged" if findings else "not_flagged"
        return Scan(1, status, heat.max(), FULL_FRAME, findings, (), size, size > 1, heat.reshape(GRID))

    image = LabeledImage(0, None, {"spot": make_mask(*lesions)} if lesions else {}, make_mask(*ignore), None, None)
    return score_detection(
        {size: make_scan(size, threshold) for size, threshold in zip(STUDY_SIZES, (2, 4, 6), strict=True)},
        image,
        frame,
        unannotated_names,
    )


def test_score_detection_hits_when_peak_overlaps_mask():
    detection = make_detection({9: 5, 40: 3, 63: 1}, lesions=[9, 63])
    assert (detection.hit, detection.flagged) == (True, [True, True, False])
    assert detection.average_precision == pytest.approx((1 + 2 / 3) / 2)
    assert (detection.lesion_scores, detection.false_positive_scores) == ([5, 1], [3])


def test_score_detection_misses_when_peak_is_adjacent_to_mask():
    detection = make_detection({10: 5, 9: 4}, lesions=[9])
    assert (detection.hit, detection.average_precision, detection.lesion_scores, detection.false_positive_scores) == (
        False,
        0.5,
        [None],
        [5],
    )


def test_score_detection_excludes_ignored_pixels_and_unannotated_findings():
    assert make_detection({40: 9, 9: 3}, lesions=[9], ignore=[40]).hit
    assert not any(make_detection({40: 9}, ignore=[40]).flagged)
    assert not any(make_detection({40: 9}, unannotated_names=["spot"]).flagged)
    assert all(make_detection({40: 9}).flagged)


def test_score_detection_misses_lesion_outside_frame():
    detection = make_detection({0: 5}, lesions=[0], frame=(0.25, 0, 0.75, 1))
    assert (detection.hit, detection.average_precision, detection.lesion_scores) == (False, 0, [None])


def make_scored_image(case_id, detection, diameter=None):
    case = SimpleNamespace(id=case_id, patient=f"P{case_id}")
    regions, diameters = ({"spot": frozenset([0])}, (diameter,)) if diameter else ({}, ())
    return ScoredImage(EvaluationImage(case, None, regions, frozenset(), diameters, 0.5), detection)


def test_compute_bank_metrics_matches_hand_computed_values():
    images = [
        make_scored_image(0, make_detection({9: 7}, lesions=[9]), 10),
        make_scored_image(1, make_detection({9: 2.5}, lesions=[9]), 10),
        make_scored_image(2, make_detection({9: 1}, lesions=[9]), 10),
        make_scored_image(3, make_detection({9: 3.5, 40: 5}, lesions=[9]), 40),
        make_scored_image(4, make_detection({40: 3})),
        *(make_scored_image(case_id, make_detection({40: 1.5})) for case_id in (5, 6, 7)),
    ]
    metrics = compute_bank_metrics(SimpleNamespace(is_thresholded=True, settings=Settings()), images)
    names = ("hit", "found", "false_alarms", "found_at_equal_rate", "patch_average_precision")
    assert [metrics[name].value for name in names] == [0.75, 0.5, 0.25, 0.25, 0.875]
    by_study_size = [(size["found"].value, size["false_alarms"].value) for size in metrics["by_study_size"]]
    assert by_study_size == [(0.5, 0.25), (0.25, 0), (0.25, 0)]
    # The false positives score 5, 3, 1.5, 1.5 and 1.5, on 8 images.
    assert [point["sensitivity"].value for point in metrics["froc"][:6]] == [0.25, 0.25, 0.5, 0.75, 0.75, 1]
    assert metrics["size_unit"] == "mm"
    assert [(size["from"], size["hit"].value) for size in metrics["by_size"]] == [(4, 1), (16, 0)]
    worst_case_ids = {
        kind: [scored.image.case.id for scored in group] for kind, group in select_worst_errors(images, 5).items()
    }
    assert worst_case_ids == {"false_negatives": [3, 2], "false_positives": [4]}
