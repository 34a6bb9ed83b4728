"""The study-level metrics: FROC, measurement errors and mask overlap."""

import pytest

from easylens_evaluation.metrics.froc import MatchedLesion, MatchedStudy, compute_study_metrics


def make_lesion(score, measured_mm=None, **mask_metrics):
    return MatchedLesion(8, score, score is not None and score > 5, measured_mm, **mask_metrics)


def test_compute_study_metrics_counts_false_positives_in_whole_studies_only():
    studies = [
        MatchedStudy([make_lesion(9, 8.5), make_lesion(3.5, 7), make_lesion(None)], [4, 2], 0),
        MatchedStudy([], [6, 3], 1),
        MatchedStudy([make_lesion(5, 11)], None, 7),
    ]
    metrics = compute_study_metrics(studies, ["a", "b", "c"])
    assert [point["sensitivity"].value for point in metrics["froc"]] == [0.25, 0.25, 0.5, 0.75, 0.75, 0.75, 0.75]
    names = ("cpm", "proposed", "flagged", "false_findings", "size_error_mm", "lesion_f1")
    assert [metrics[name].value for name in names] == pytest.approx([4 / 7, 0.75, 0.25, 0.5, 1, 2 / (2 + 1 + 2)])
    assert metrics["cpm"].low < metrics["cpm"].value < metrics["cpm"].high
    assert metrics["dice"] is metrics["volume_error"] is metrics["study_dice"] is None


def test_compute_study_metrics_scores_masks_of_outlined_lesions_only():
    studies = [
        MatchedStudy(
            [make_lesion(9, dice=0.9, volume_error=0.0), make_lesion(3, dice=0.5, volume_error=0.4)], [], 0, 0.7
        ),
        MatchedStudy([make_lesion(9, dice=0.4, volume_error=0.1), make_lesion(None)], [], 0, 0.0),
        MatchedStudy([make_lesion(9)], [], 0),
    ]
    metrics = compute_study_metrics(studies, ["a", "b", "c"])
    assert [metrics[name].value for name in ("dice", "volume_error", "study_dice")] == pytest.approx([0.6, 0.1, 0.35])
    assert (metrics["dice"].count, metrics["study_dice"].count) == (3, 2)
