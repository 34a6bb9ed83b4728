"""Image-level detection metrics of a bank, without the language model."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from easylens_evaluation.arms import Arm
from easylens_evaluation.images import EvaluationImage
from easylens_evaluation.metrics.detection import STUDY_SIZES, ImageDetection
from easylens_evaluation.metrics.intervals import Estimate, estimate_mean

FROC_RATES = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8)  # false positives per image
DIAMETER_BIN_EDGES = (0, 4, 8, 16, 32, 64, 128, np.inf)  # in millimeters, or in pixels if any spacing is unknown


class ScoredImage(NamedTuple):
    """An image's ground truth, with one bank's detection on it."""

    image: EvaluationImage
    detection: ImageDetection


def mark_as_flagged(detection: ImageDetection) -> ImageDetection:
    """Return `detection` flagged at every study size. The `paper` method edits every image, which counts as a flag."""
    return replace(detection, flagged=[True] * len(STUDY_SIZES))


def compute_bank_metrics(bank: Arm, scored_images: Sequence[ScoredImage]) -> dict[str, Any]:
    """Return the metrics of the `bank` task by JSON key."""
    positives = [scored for scored in scored_images if scored.image.has_lesion]
    negatives = [scored for scored in scored_images if not scored.image.has_lesion]
    has_spacing = all(scored.image.pixel_mm for scored in positives)
    false_positive_scores = sorted(
        (score for scored in scored_images for score in scored.detection.false_positive_scores), reverse=True
    )
    thresholds = [_find_threshold(false_positive_scores, rate * len(scored_images)) for rate in FROC_RATES]

    def get_diameters(image: EvaluationImage) -> np.ndarray:
        return np.array(image.diameters) * (image.pixel_mm if has_spacing and image.pixel_mm else 1)

    def compute_froc(min_diameter: float, max_diameter: float) -> list[dict[str, Any]]:
        scores, patients = [], []
        for image, detection in positives:
            for score, diameter in zip(detection.lesion_scores, get_diameters(image), strict=True):
                if min_diameter <= diameter < max_diameter:
                    scores.append(-np.inf if score is None else score)
                    patients.append(image.patient)
        return [
            {"false_marks": rate, "sensitivity": estimate_mean([score > threshold for score in scores], patients)}
            for rate, threshold in zip(FROC_RATES, thresholds, strict=True)
        ]

    metrics_by_size = []
    for low, high in pairwise(DIAMETER_BIN_EDGES):
        if subset := [scored for scored in positives if low <= get_diameters(scored.image).max() < high]:
            size_range = {"from": low, "below": None if high == np.inf else high}
            metrics_by_size.append({**size_range, **_compute_localization(subset), "froc": compute_froc(low, high)})
    metrics_by_finding = {
        name: _compute_localization([scored for scored in positives if name in scored.image.regions])
        for name in sorted({name for scored in positives for name in scored.image.regions})
    }
    return {
        "gated": bank.is_thresholded,
        **_compute_localization(positives),
        "false_alarms": _estimate_image_mean(negatives, lambda detection: detection.flagged[0]),
        "found_at_equal_rate": _estimate_sensitivity_at_rate(bank.settings.false_alarm_rate, positives, negatives),
        "statuses": dict(Counter(scored.detection.status for scored in scored_images)),
        "by_study_size": [
            _compute_study_size_metrics(index, positives, negatives) for index in range(len(STUDY_SIZES))
        ],
        "size_unit": "mm" if has_spacing else "pixels",
        "by_size": metrics_by_size,
        "by_finding": metrics_by_finding,
        "froc": compute_froc(0, np.inf),
    }


def select_worst_errors(scored_images: Sequence[ScoredImage], count: int) -> dict[str, list[ScoredImage]]:
    """Return the `count` false negatives with the largest lesions, and the `count` top-scoring false positives."""
    false_negatives = [
        scored
        for scored in scored_images
        if scored.image.has_lesion and not (scored.detection.hit and scored.detection.flagged[0])
    ]
    false_positives = [
        scored for scored in scored_images if not scored.image.has_lesion and scored.detection.flagged[0]
    ]
    false_negatives.sort(key=lambda scored: -max(scored.image.diameters) * (scored.image.pixel_mm or 1))
    false_positives.sort(key=lambda scored: -scored.detection.score)
    return {"false_negatives": false_negatives[:count], "false_positives": false_positives[:count]}


def _estimate_image_mean(
    scored_images: Sequence[ScoredImage], get_value: Callable[[ImageDetection], float]
) -> Estimate | None:
    values = [get_value(scored.detection) for scored in scored_images]
    return estimate_mean(values, [scored.image.patient for scored in scored_images])


def _compute_localization(positives: Sequence[ScoredImage]) -> dict[str, Estimate | None]:
    return {
        "hit": _estimate_image_mean(positives, lambda detection: detection.hit),
        "found": _estimate_image_mean(positives, lambda detection: detection.hit and detection.flagged[0]),
        "patch_average_precision": _estimate_image_mean(positives, lambda detection: detection.average_precision or 0),
    }


def _compute_study_size_metrics(
    size_index: int, positives: Sequence[ScoredImage], negatives: Sequence[ScoredImage]
) -> dict[str, Any]:
    return {
        "study_size": STUDY_SIZES[size_index],
        "found": _estimate_image_mean(positives, lambda detection: detection.hit and detection.flagged[size_index]),
        "false_alarms": _estimate_image_mean(negatives, lambda detection: detection.flagged[size_index]),
        "extrapolated": any(scored.detection.extrapolated[size_index] for scored in [*positives, *negatives]),
    }


def _estimate_sensitivity_at_rate(
    false_positive_rate: float, positives: Sequence[ScoredImage], negatives: Sequence[ScoredImage]
) -> Estimate | None:
    """Return the sensitivity at a threshold set on `negatives`, which makes differently calibrated banks comparable."""
    if not negatives:
        return None
    negative_scores = sorted((scored.detection.score for scored in negatives), reverse=True)
    threshold = _find_threshold(negative_scores, false_positive_rate * len(negatives))
    return _estimate_image_mean(positives, lambda detection: detection.hit and detection.score > threshold)


def _find_threshold(descending_scores: Sequence[float], max_count: float) -> float:
    """Return the lowest threshold that at most `max_count` of the scores exceed."""
    return descending_scores[int(max_count)] if int(max_count) < len(descending_scores) else -np.inf
