"""Study-level metrics: sensitivity against false positives per study, and the quality of the masks."""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from easylens_evaluation.metrics.intervals import TAIL_PROBABILITY, Estimate

FROC_RATES = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8)  # false positives per study; the CPM is the mean sensitivity at these
DIAMETER_BIN_EDGES_MM = (0, 6, 10, 20, np.inf)
BOOTSTRAP_SAMPLE_COUNT = 1000


class MatchedLesion(NamedTuple):
    """A reference lesion, with the detection that was matched to it."""

    diameter_mm: float
    score: float | None  # None if no detection matched
    flagged: bool
    measured_mm: float | None
    dice: float | None = None  # None unless the lesion is outlined and matched
    volume_error: float | None = None  # likewise: the absolute error, as a fraction of the lesion's volume


class MatchedStudy(NamedTuple):
    """The reference lesions and the false positives of one study."""

    lesions: list[MatchedLesion]
    false_positive_scores: list[float] | None  # None for a cropped or partly annotated study, which can't count them
    flagged_false_positive_count: int
    dice: float | None = None  # of all flagged findings against all lesions; None unless the lesions are outlined


class _PatientBootstrap:
    """Study weights from resampling the patients. Resample 0 is the data itself, and gives the point estimate."""

    def __init__(self, patients: Sequence[Hashable]) -> None:
        self._patient_indices = np.unique(list(map(str, patients)), return_inverse=True)[1]  # [studies]
        patient_count = self._patient_indices.max() + 1
        probabilities = np.full(patient_count, 1 / patient_count)
        draws = np.random.default_rng(0).multinomial(patient_count, probabilities, BOOTSTRAP_SAMPLE_COUNT)
        self.weights = np.vstack([np.ones(patient_count), draws])[:, self._patient_indices]  # [resamples, studies]

    def estimate_mean(self, values: np.ndarray, study_indices: np.ndarray) -> Estimate | None:
        """Return the mean of [n] or [resamples, n] `values`, which belong to the studies at [n] `study_indices`."""
        weights = self.weights[:, study_indices]
        with np.errstate(invalid="ignore"):  # a resample may contain none of these studies
            return self._build_estimate((values * weights).sum(1) / weights.sum(1), study_indices)

    def estimate_ratio(
        self, numerators: np.ndarray, denominators: np.ndarray, study_indices: np.ndarray
    ) -> Estimate | None:
        """Return the ratio of the sums of two [n] arrays, which belong to the studies at [n] `study_indices`."""
        if not denominators.any():
            return None
        weights = self.weights[:, study_indices]
        with np.errstate(invalid="ignore"):
            return self._build_estimate((weights @ numerators) / (weights @ denominators), study_indices)

    def estimate_median(self, values: np.ndarray, study_indices: np.ndarray) -> Estimate | None:
        """Return the median of [n] `values`, which belong to the studies at [n] `study_indices`."""
        repeat_counts = self.weights[:, study_indices].astype(int)
        medians = [np.median(values.repeat(counts)) if counts.any() else np.nan for counts in repeat_counts]
        return self._build_estimate(np.array(medians), study_indices)

    def _build_estimate(self, statistics: np.ndarray, study_indices: np.ndarray) -> Estimate | None:
        if not len(study_indices):
            return None
        low, high = np.nanquantile(statistics, [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY]).tolist()
        patient_count = len(np.unique(self._patient_indices[study_indices]))
        return Estimate(float(statistics[0]), low, high, len(study_indices), patient_count)


def compute_study_metrics(studies: Sequence[MatchedStudy], patients: Sequence[Hashable]) -> dict[str, Any]:
    """Return the metrics of the `studies` task by JSON key. A metric that these studies can't give is None.

    Args:
        studies: The matched studies of one arm.
        patients: The patient key of each study.
    """
    bootstrap = _PatientBootstrap(patients)
    lesions = [lesion for study in studies for lesion in study.lesions]
    study_indices = np.repeat(np.arange(len(studies)), [len(study.lesions) for study in studies])  # [lesions]
    scores = np.array([-np.inf if lesion.score is None else lesion.score for lesion in lesions])
    diameters = np.array([lesion.diameter_mm for lesion in lesions])
    is_flagged = np.array([lesion.flagged for lesion in lesions], bool)
    complete_indices = np.flatnonzero([study.false_positive_scores is not None for study in studies])
    thresholds = _compute_thresholds(studies, bootstrap.weights, complete_indices)

    def compute_sensitivities(is_selected: np.ndarray) -> dict[str, Any]:
        def estimate_sensitivity(is_detected: np.ndarray) -> Estimate | None:
            return bootstrap.estimate_mean(is_detected[..., is_selected], study_indices[is_selected])

        detected_by_rate = {rate: scores > threshold[:, None] for rate, threshold in thresholds.items()}
        return {
            "proposed": estimate_sensitivity(np.isfinite(scores)),
            "flagged": estimate_sensitivity(is_flagged),
            "froc": [
                {"false_findings": rate, "sensitivity": estimate_sensitivity(is_detected)}
                for rate, is_detected in detected_by_rate.items()
            ],
            "cpm": estimate_sensitivity(np.mean(list(detected_by_rate.values()), 0)) if thresholds else None,
        }

    false_positive_counts = np.array([study.flagged_false_positive_count for study in studies])
    true_positive_counts = np.bincount(study_indices, is_flagged, len(studies))
    lesion_counts = np.bincount(study_indices, minlength=len(studies))
    f1_terms = np.array([2 * true_positive_counts, true_positive_counts + false_positive_counts + lesion_counts])
    diameter_errors = [lesion.measured_mm and abs(lesion.measured_mm - lesion.diameter_mm) for lesion in lesions]
    volume_errors = [lesion.volume_error for lesion in lesions]
    return compute_sensitivities(np.ones(len(lesions), bool)) | {
        "false_findings": bootstrap.estimate_mean(false_positive_counts[complete_indices], complete_indices),
        "size_error_mm": bootstrap.estimate_median(*_drop_missing(diameter_errors, study_indices)),
        "dice": bootstrap.estimate_mean(*_drop_missing([lesion.dice for lesion in lesions], study_indices)),
        "volume_error": bootstrap.estimate_median(*_drop_missing(volume_errors, study_indices)),
        "study_dice": bootstrap.estimate_mean(
            *_drop_missing([study.dice for study in studies], np.arange(len(studies)))
        ),
        "lesion_f1": bootstrap.estimate_ratio(
            f1_terms[0, complete_indices], f1_terms[1, complete_indices], complete_indices
        ),
        "by_size": [
            {"from": low, "below": None if high == np.inf else high, **compute_sensitivities(is_in_bin)}
            for low, high in pairwise(DIAMETER_BIN_EDGES_MM)
            if (is_in_bin := (low <= diameters) & (diameters < high)).any()
        ],
    }


def _drop_missing(values: Sequence[float | None], study_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the `values` that aren't None, and their `study_indices`."""
    is_present = np.array([value is not None for value in values], bool)
    return np.array(values, float)[is_present], study_indices[is_present]


def _compute_thresholds(
    studies: Sequence[MatchedStudy], weights: np.ndarray, complete_indices: np.ndarray
) -> dict[float, np.ndarray]:
    """Return, by rate, the [resamples] lowest thresholds that allow at most that many false positives per study."""
    if not len(complete_indices):
        return {}
    false_positives = sorted(
        ((score, index) for index in complete_indices for score in studies[index].false_positive_scores or ()),
        reverse=True,
    )
    descending_scores = np.array([score for score, _ in false_positives] + [-np.inf])
    cumulative_counts = weights[:, [index for _, index in false_positives]].cumsum(1)  # [resamples, false positives]
    study_counts = weights[:, complete_indices].sum(1, keepdims=True)
    return {rate: descending_scores[(cumulative_counts <= rate * study_counts).sum(1)] for rate in FROC_RATES}
